"""The memory that the cascade works in."""

import math

import numpy as np

from skyscat.scattering.geometry.base import Geometry
from skyscat.scattering.geometry.footprint import Footprint
from skyscat.scattering.geometry.sphere import BAND_ROWS, Sphere, band_rows
from skyscat.scattering.kernels.lanes import LANES
from skyscat.scattering.kernels.tables import WEIGHTS

COVER_CHANNELS = WEIGHTS + 1
_STORES = 0.4  # of the finest scale's size: a quarter, and the next store with its further channels


def held_pixels(geometry: Geometry) -> int:
    """Count the pixels of the finest scale, with the overhang of a footprint's tiles."""
    return geometry.listed.tiled_size() if isinstance(geometry, Footprint) else math.prod(geometry.shape(0))


def patch_pixels(geometry: Geometry, pixels: float) -> float:
    """Estimate the largest patch of so many pixels, with its ghosts."""
    if not isinstance(geometry, Sphere):
        return 1.2 * pixels
    rows = BAND_ROWS if isinstance(geometry, Footprint) else band_rows(geometry.nside)
    return min(pixels, 1.5 * rows * LANES)


def working_bytes(geometry: Geometry, pixels: float, spins: list[int]) -> float:
    """Estimate the patches, the stores and the weights of one map, which has fields of these `spins`."""
    channels = len(spins) * (1 + geometry.orientations) + np.count_nonzero(spins)
    in_patch = patch_pixels(geometry, pixels) * (2 * channels + COVER_CHANNELS)
    in_stores = _STORES * pixels * (channels + COVER_CHANNELS)
    return float(np.dtype(geometry.dtype).itemsize * (in_patch + in_stores + pixels))
