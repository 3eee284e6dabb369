"""The memory that the cascade takes. Its estimates refuse a job or size its batches, and no more."""

import math

import numpy as np

from skyscat.scattering.geometry.base import CACHE_BYTES
from skyscat.scattering.geometry.footprint import Footprint
from skyscat.scattering.geometry.sphere import BAND_ROWS, Sphere, band_rows
from skyscat.scattering.kernels.lanes import LANES
from skyscat.scattering.kernels.tables import WEIGHTS
from skyscat.scattering.plan import Plan
from skyscat.work import memory

_BATCH_BYTES = 2**26  # larger batches leave the processor's cache, and gain nothing
_DOUBLE = 8  # bytes
_MASK_CHANNELS = WEIGHTS + 1
_STORES = 0.4  # of the finest scale's size: a quarter, and the next store with its further channels
_FLAT_PATCH = 1.2  # of an image's size: about that of its patch, with the halo
_LARGEST_BAND = 1.5  # of a usual band's size: about that of the largest, with the halo
_TILE_BYTES, _FOLDED_BYTES = 80, 20  # of tables for each pixel, about: on a footprint, and on the sphere
_TAP_COPIES = 20 / 3  # numbers in foscat's tables for each tap and orientation, as measured


def batch_size(plan: Plan, *, backwards: bool = False) -> int:
    """Choose how many maps to work on at once, or refuse the job if not even one fits in memory."""
    each, rest = needed_bytes(plan)
    if backwards:  # every patch is kept, and the gradient has three copies in float64
        channels = 2 * (len(plan.spins) * (1 + plan.geometry.orientations) + _MASK_CHANNELS)
        each += _pixels(plan)[0] * (channels * np.dtype(plan.geometry.dtype).itemsize + 3 * _DOUBLE)
    memory.require(
        each + rest, "this transform", "use fewer scales, orientations or cells, or a lower resolution"
    )
    return max(int(_BATCH_BYTES // each), 1)


def needed_bytes(plan: Plan) -> tuple[float, float]:
    """Estimate the bytes that each map takes while it is worked on, and all the rest."""
    crossed = any(x != y for x, y in plan.pairs)
    copies = len(plan.spins) * plan.settings.doubled + crossed  # in float64, each with a temporary
    sums = _DOUBLE * sum(layout.size for layout in plan.layouts)
    result = sums * plan.regions
    pixels, _ = _pixels(plan)
    # A map has its sums, their resamples and a temporary.
    each = working_bytes(plan) + 2 * _DOUBLE * pixels * copies + 3 * result
    return each, _table_bytes(plan) + 8 * sums + result * math.prod(plan.batch_shape)


def working_bytes(plan: Plan) -> float:
    """Estimate the patches, the stores and the weights of one map."""
    pixels, in_patch = _pixels(plan)
    channels = len(plan.spins) * (1 + plan.geometry.orientations) + 2 * len(plan.stokes)
    numbers = in_patch * (2 * channels + _MASK_CHANNELS) + _STORES * pixels * (channels + _MASK_CHANNELS)
    return float(np.dtype(plan.geometry.dtype).itemsize * (numbers + pixels))


def _table_bytes(plan: Plan) -> float:
    """Estimate the tables that are cached, and those of the patch that is being built."""
    settings, stencil = plan.settings, 0.0
    if settings.wavelet == "foscat" and settings.nside:  # each pixel has its own
        numbers = _TAP_COPIES * settings.orientations * settings.kernel_size**2
        stencil = numbers * np.dtype(settings.dtype).itemsize
    if plan.grid.pixels is not None:
        cached = building = _TILE_BYTES + stencil
    else:
        cached, building = _FOLDED_BYTES + stencil / LANES, 1.5 * _FOLDED_BYTES + 2 * stencil / LANES
    pixels, in_patch = _pixels(plan)
    return min(CACHE_BYTES, pixels * cached) + in_patch * building


def _pixels(plan: Plan) -> tuple[float, float]:
    """Count the pixels of the finest scale in this process, and those of its largest patch with its halo."""
    geometry = plan.geometry
    if isinstance(geometry, Footprint):  # whose tiles overhang
        pixels, rows = float(geometry.listed.tiled_size()), BAND_ROWS
    else:
        pixels = math.prod(geometry.shape(0)) / plan.grid.ranks.size
        if not isinstance(geometry, Sphere):
            return pixels, _FLAT_PATCH * pixels
        rows = band_rows(geometry.nside)
    return pixels, min(pixels, _LARGEST_BAND * rows * LANES)
