"""What a mask leaves of each scale.

Missing pixels are never read. Those next to present ones are bridged by a local average, so
that a stencil which lacks a little still gives a coefficient; that coefficient then counts for
less, and for nothing once the stencil lacks too much. Moduli are treated in the same way, or a
hole in them would pass for non-Gaussianity.

The *relative* rule judges a coarse pixel against its neighbours. One that was observed less than
they were lies at an edge, and is an average of the wrong place. One that was observed as little as
they were lies among scattered holes, and is a fair average, only of fewer values. The sharp wavelet
follows it. The others ask for a *fixed* cover, but in an image so full of holes that this would
leave nothing.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.geometry.base import Geometry
from skyscat.scattering.geometry.flat import BORDER
from skyscat.scattering.kernels import masks as covers
from skyscat.scattering.kernels.averages import average
from skyscat.scattering.kernels.devices import NUMBA, Kernels
from skyscat.scattering.kernels.lanes import LANES
from skyscat.scattering.kernels.packing import copy_rows, pack
from skyscat.scattering.kernels.tables import FIELD, MODULI, TRUST, WEIGHTS, Patch, Workspace, empty_fields

PRESENT = 0.2  # cover above which a coarse pixel has a value of its own
COMPLETE = 0.7  # cover from which that value is fully trusted
LEAST_ENERGY = 0.7  # share of a wavelet's energy that must fall on trusted pixels

RIDDLED = 0.4  # share of an image that this rule must trust: it does with 7% empty, and fails soon after

# The relative rule's, set by the biases that benchmarks/accuracy.py measures.
RELATIVE_COMPLETE = 0.85
RELATIVE_LEAST_ENERGY = 0.87
LEAST_COVER = 0.02  # below which a coarse pixel has no value of its own
EDGE = 0.6  # share of its neighbours' cover below which a pixel lies beyond an edge
# These two keep the bias from scattered holes under 10% on a lensing map, whose spectrum is shallow.
DENSE = 0.83  # the least cover of the neighbours that counts as whole
MOST_GAIN = 1.45  # of cover from one scale to the next
LEAST_KEPT = 0.2  # share of the observed sky that must be trusted at a scale, or at a finer one

_MODULI = range(MODULI, MODULI + 1)
_WORKSPACE = Workspace()


def covered_patches(
    geometry: Geometry, scales: int, weights: Array | None
) -> Iterator[tuple[int, int, Patch, Array]]:
    """Yield the scale, band, tables and cover of every patch, finest first.

    `weights` is ``[mask, weighting, pixel]``. The weightings of a mask are zero at the same pixels.
    """
    no_cover = np.empty((0, 1, 1, LANES), geometry.dtype)
    if weights is None:
        for scale in range(scales):
            for band in range(geometry.bands(scale)):
                yield scale, band, geometry.patch(scale, band), no_cover
        return
    masks, channels = len(weights), range(WEIGHTS + weights.shape[1])
    as_is = np.full((masks, 2), (0.0, 1.0))
    relative: Array = np.full(masks, geometry.wavelet == "sharp")
    coarse = no_cover
    for scale in range(scales):
        finer = coarse
        if scale:
            geometry.complete(scale, [finer])
        if scale + 1 < scales:
            rows = geometry.store_rows(scale + 1)
            coarse = empty_fields(masks, rows, len(channels), geometry.dtype, geometry.partial)
        for band in range(geometry.bands(scale)):
            patch = geometry.patch(scale, band)
            cover = _WORKSPACE.fields(masks, patch.rows, len(channels), geometry.dtype)
            if scale:
                copy_rows(finer, channels, patch.sources, cover)
            else:
                for k, weighting in enumerate(weights.swapaxes(0, 1)):
                    pack(geometry.near(band, weighting), patch.sources, as_is, no_cover, cover, WEIGHTS + k)
            _judge(cover, relative, scale == 0, patch)
            if scale == 0 and _is_image(geometry):  # which has one patch
                relative = _is_riddled(cover, patch)
                if relative.any():
                    _judge(cover, relative, True, patch)
            yield scale, band, patch, cover
            if scale + 1 < scales and patch.down:
                average(cover, channels, no_cover, FIELD, patch.down, coarse)
            del cover  # before the next one takes its memory


def _is_image(geometry: Geometry) -> bool:
    return len(geometry.shape(0)) == 2


def _is_riddled(cover: Array, patch: Patch) -> Array:
    """Tell which masks have so many holes that the fixed rule trusts little of what they show."""
    trusted, observed = (cover[:, patch.wavelet.rows, of].sum(axis=(1, 2)) for of in (TRUST, FIELD))
    return np.asarray(trusted < RIDDLED * observed)


def _judge(cover: Array, relative: Array, finest: bool, patch: Patch) -> None:
    """Settle which pixels of the field and the moduli have values, and how far coefficients are trusted."""
    mixed = relative.any() and not relative.all()
    for part, is_relative in zip(np.split(cover, len(cover) if mixed else 1), relative, strict=False):
        (_judge_against_neighbours if is_relative else _judge_by_fixed_cover)(part, finest, patch)


def _judge_by_fixed_cover(cover: Array, finest: bool, patch: Patch) -> None:
    covers.settle_coverage(cover, finest, PRESENT, COMPLETE)
    _pad(cover, patch)
    covers.reliability(cover, FIELD, patch.envelope, COMPLETE, LEAST_ENERGY)
    copy_rows(cover, _MODULI, patch.mask_ghosts, cover)
    covers.reliability(cover, MODULI, patch.envelope, COMPLETE, LEAST_ENERGY)


def _judge_against_neighbours(cover: Array, finest: bool, patch: Patch) -> None:
    """Follow the relative rule.

    The field's cover stays the share that was observed. That of the moduli is relative to its
    neighbours', so that among scattered holes it grows to 1 within a few scales.
    """
    if finest:
        covers.settle_coverage(cover, finest, PRESENT, COMPLETE)
        _trust_moduli(cover, patch)
        return
    # The neighbours' cover is weighted by itself, so that those beyond an edge hardly lower it.
    around = empty_fields(len(cover), patch.rows, MODULI + 1, cover.dtype, clear=True)
    average(cover, _MODULI, cover, MODULI, patch.envelope, around)
    copy_rows(around, _MODULI, patch.mask_ghosts, around)
    covers.relate_to_neighbours(cover, around, LEAST_COVER, EDGE, DENSE)
    _trust_moduli(cover, patch)
    covers.gain_among_holes(cover, around, DENSE, MOST_GAIN)


def _trust_moduli(cover: Array, patch: Patch) -> None:
    """Uncover the moduli whose wavelet reads a pixel that is neither present nor bridged, and set the trust.

    A pixel may be among another's nearest without that one being among its own.
    """
    covers.mark_bridged(cover, patch.envelope)
    copy_rows(cover, range(TRUST, TRUST + 1), patch.mask_ghosts, cover)
    covers.require_bridged(cover, patch.envelope)
    copy_rows(cover, _MODULI, patch.mask_ghosts, cover)
    covers.reliability(cover, MODULI, patch.envelope, RELATIVE_COMPLETE, RELATIVE_LEAST_ENERGY)


def finer_than_the_gaps(geometry: Geometry, kept: Array) -> Array:
    """Tell ``[..., scale]``: which scales are too fine to be measured between scattered holes.

    `kept` is each scale's trusted weight, as a share of the weight that was observed. Little of it
    means that even the trusted coefficients lack many pixels, and that the moduli are biased.
    """
    if _is_image(geometry):
        within_border = np.prod(1 - 2 * BORDER / np.array(geometry.shape(0)))
        kept = kept / within_border
    elif geometry.wavelet != "sharp":
        return np.zeros(kept.shape, bool)
    return np.logical_and.accumulate(kept < LEAST_KEPT, axis=-1)


def _pad(cover: Array, patch: Patch) -> None:
    """Count the zeros beyond the ends of a series as observed, as they are without a mask."""
    if patch.mask_ghosts is not patch.ghosts:
        copy_rows(cover, range(cover.shape[2]), patch.mask_ghosts, cover)


def bridge(kernels: Kernels, fields: Array, channels: range, cover: Array, of: int, patch: Patch) -> None:
    """Fill the gaps that channel `of` of the cover leaves in `channels`."""
    if len(cover):
        kernels.average(fields, channels, cover, of, patch.envelope, fields)
        kernels.copy_rows(fields, channels, patch.ghosts, fields)


def bridge_back(
    kernels: Kernels, slopes: Array, channels: range, cover: Array, of: int, patch: Patch
) -> None:
    """Transpose `bridge`."""
    if len(cover):
        kernels.copy_rows_back(slopes, channels, patch.ghosts, slopes)
        kernels.average_back(slopes, channels, cover, of, patch.envelope, slopes)


class PixelCover(NamedTuple):
    """One scale's cover of the field and of the moduli, and its weights in the means, as fields."""

    geometry: Geometry
    field: Array
    moduli: Array
    weight: Array


def pixel_covers(geometry: Geometry, scales: int, weight: Array) -> list[PixelCover]:
    """Unfold the covers of one mask ``[pixel]``, for an engine with its own operators."""
    planes = [np.zeros((3, *geometry.shape(scale)), geometry.dtype) for scale in range(scales)]
    for scale, band, patch, cover in covered_patches(geometry, scales, weight[None, None]):
        entries = patch.whole.order
        rows = cover[0, patch.wavelet.rows[entries]]
        share = patch.areas[patch.area_of[entries]] * rows[:, TRUST] * rows[:, WEIGHTS]
        _unfold(geometry, scale, band, np.stack([rows[:, FIELD], rows[:, MODULI], share]), planes[scale])
    return [PixelCover(geometry.coarsened(scale), *plane) for scale, plane in enumerate(planes)]


def bridged(geometry: Geometry, values: Array, cover: Array) -> Array:
    """Apply `bridge` to fields ``[..., *shape]`` that are not in rows and lanes."""
    flat, out = values.reshape(-1, cover.size), np.empty(values.shape, values.dtype)
    as_is, no_cover = np.full((len(flat), 2), (0.0, 1.0)), np.empty((0, 1, 1, LANES), geometry.dtype)
    for band in range(geometry.bands(0)):
        patch = geometry.patch(0, band)
        seen, fields = (empty_fields(n, patch.rows, 1, geometry.dtype) for n in (1, len(flat)))
        pack(cover.reshape(1, -1), patch.sources, as_is, no_cover, seen, FIELD)
        _pad(seen, patch)
        pack(flat, patch.sources, as_is, seen, fields, 0)
        bridge(NUMBA, fields, range(1), seen, FIELD, patch)
        _unfold(geometry, 0, band, fields[:, patch.wavelet.rows[patch.whole.order], 0], out)
    return out


def _unfold(geometry: Geometry, scale: int, band: int, slots: Array, out: Array) -> None:
    """Write ``[field, entry, lane]`` to the pixels of `out`. The first slot of a pixel owns it."""
    pixels, owners = np.unique(geometry.pixels(scale, band), return_index=True)
    inside = pixels >= 0
    out.reshape(len(slots), -1)[:, pixels[inside]] = slots.reshape(len(slots), -1)[:, owners[inside]]
