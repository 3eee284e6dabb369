"""What a mask leaves of each scale.

Missing pixels are never read. Those next to present ones are bridged by a local average, so
that a stencil which lacks a little still gives a coefficient; that coefficient then counts for
less, and for nothing once the stencil lacks too much. Moduli are treated in the same way, or a
hole in them would pass for non-Gaussianity.

The *relative* rule judges a coarse pixel against its neighbours. One that was observed less than
they were lies at an edge, and is an average of the wrong place. One that was observed as little as
they were lies among scattered holes, and is a fair average, only of fewer values. The sharp wavelet
follows it. The others ask for a *fixed* coverage, but in an image so full of holes that this would
leave nothing. A pixel's coverage is the share of it that was observed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from cachetools.func import ttl_cache
from numpy.typing import DTypeLike

from skyscat.arrays import Array, Shape
from skyscat.scattering.geometry.base import Geometry
from skyscat.scattering.geometry.flat import BORDER
from skyscat.scattering.geometry.store import LEASE_SECONDS
from skyscat.scattering.kernels import masks as kernels
from skyscat.scattering.kernels.averages import average
from skyscat.scattering.kernels.lanes import LANES
from skyscat.scattering.kernels.packing import copy_rows, pack
from skyscat.scattering.kernels.tables import FIELD, MODULI, TRUST, WEIGHTS, Patch, Workspace, empty_fields
from skyscat.scattering.variances import Variances, are_uneven

# The fixed rule's are chosen, not derived. They trade the bias next to a gap against the sky that is lost.
PRESENT = 0.2  # coverage above which a coarse pixel has a value of its own
COMPLETE = 0.7  # coverage from which that value is fully trusted
LEAST_ENERGY = 0.7  # share of a wavelet's energy that must fall on trusted pixels

RIDDLED = 0.4  # share of an image that this rule must trust: it does with 7% empty, and fails soon after

# The relative rule's, set by the biases that benchmarks/measured/statistic.py measures.
RELATIVE_COMPLETE = 0.85
RELATIVE_LEAST_ENERGY = 0.87
LEAST_COVERAGE = 0.02  # below which a coarse pixel has no value of its own
EDGE = 0.6  # share of its neighbours' coverage below which a pixel lies beyond an edge
# These two keep the bias from scattered holes under 10% on a lensing map, whose spectrum is shallow.
DENSE = 0.83  # the least coverage of the neighbours that counts as whole
MOST_GAIN = 1.45  # of coverage from one scale to the next
LEAST_KEPT = 0.2  # share of the observed sky that must be trusted at a scale, or at a finer one

_SPIN_LACK = 0.025  # the share of a wavelet's energy on gaps at which E and B count least
_SPIN_TRUST = 0.05  # what they count for then, so that a sky full of holes still has means

_KEPT_BYTES = 2**25  # of the largest weights whose patches' masks are kept, which take eight times as much
_WORKSPACE = Workspace()


class MaskedPatch(NamedTuple):
    """The tables of one band of one scale, and its `mask` ``[mask, row, channel, lane]``."""

    scale: int
    band: int
    patch: Patch
    mask: Array


def masked_patches(
    geometry: Geometry, scales: int, weights: Array | None, *, spin: bool = False, is_window: bool = False
) -> Iterable[MaskedPatch]:
    """Give every patch, finest first. Those of a small mask are kept, for the next map under it.

    `weights` is ``[mask, weighting, pixel]``. The weightings of a mask are zero at the same pixels.
    """
    if weights is not None and weights.nbytes <= _KEPT_BYTES and geometry.ranks == 1:
        key = _Weights(weights.shape, weights.dtype, geometry.bands(0), weights.tobytes())
        return _kept_patches(geometry, scales, key, spin, is_window)
    return _new_patches(geometry, scales, weights, spin, is_window)


@dataclass(frozen=True)
class _Weights:
    """Weights and their patches, as a key. The bytes are compared, since a hash takes far longer."""

    shape: Shape
    dtype: DTypeLike
    bands: int
    content: bytes = field(hash=False)


@ttl_cache(maxsize=1, ttl=LEASE_SECONDS)
def _kept_patches(
    geometry: Geometry, scales: int, key: _Weights, spin: bool, is_window: bool
) -> list[MaskedPatch]:
    weights = np.frombuffer(key.content, key.dtype).reshape(key.shape)
    return list(_new_patches(geometry, scales, weights, spin, is_window))


def _new_patches(
    geometry: Geometry, scales: int, weights: Array | None, spin: bool, is_window: bool
) -> Iterator[MaskedPatch]:
    no_mask = np.empty((0, 1, 1, LANES), geometry.dtype)
    if weights is None:
        for scale in range(scales):
            for band in range(geometry.bands(scale)):
                yield MaskedPatch(scale, band, geometry.patch(scale, band), no_mask)
        return
    count, channels = len(weights), range(WEIGHTS + weights.shape[1])
    as_is = np.full((count, 2), (0.0, 1.0))
    relative: Array = np.full(count, geometry.wavelet == "sharp")
    is_noisy = not is_window and are_uneven(geometry, weights)
    variances = Variances(geometry, *weights.shape[:2]) if is_noisy else None
    coarse = no_mask
    for scale in range(scales):
        finer, is_last = coarse, scale + 1 == scales
        if variances:
            variances.begin(scale, is_last=is_last)
        if scale:
            geometry.complete(scale, [finer])
        if not is_last:
            rows = geometry.store_rows(scale + 1)
            coarse = empty_fields(count, rows, len(channels), geometry.dtype, geometry.partial)
        for band in range(geometry.bands(scale)):
            patch = geometry.patch(scale, band)
            mask = _WORKSPACE.fields(count, patch.rows, len(channels), geometry.dtype)
            if scale:
                copy_rows(finer, channels, patch.sources, mask)
            else:
                for k, weighting in enumerate(weights.swapaxes(0, 1)):
                    pack(geometry.near(band, weighting), patch.sources, as_is, no_mask, mask, WEIGHTS + k)
            _judge(mask, relative, scale == 0, patch)
            if scale == 0 and _is_image(geometry):  # which has one patch
                relative = _is_riddled(mask, patch)
                if relative.any():
                    _judge(mask, relative, True, patch)
            if spin:
                _distrust_gaps(mask, patch)
            if patch.down and not is_last:
                average(mask, channels, no_mask, FIELD, patch.down, coarse)
            if variances:
                variances.discount(mask, patch, is_first=scale == 0, is_last=is_last)
            yield MaskedPatch(scale, band, patch, mask)
            del mask  # before the next one takes its memory


def _only(channel: int) -> range:
    return range(channel, channel + 1)


def _is_image(geometry: Geometry) -> bool:
    return len(geometry.shape(0)) == 2


def _is_riddled(mask: Array, patch: Patch) -> Array:
    """Tell which masks have so many holes that the fixed rule trusts little of what they show."""
    trusted, observed = (mask[:, patch.wavelet.rows, of].sum(axis=(1, 2)) for of in (TRUST, FIELD))
    return np.asarray(trusted < RIDDLED * observed)


def _judge(mask: Array, relative: Array, finest: bool, patch: Patch) -> None:
    """Settle which pixels of the field and the moduli have values, and how far coefficients are trusted."""
    mixed = relative.any() and not relative.all()
    for part, is_relative in zip(np.split(mask, len(mask) if mixed else 1), relative, strict=False):
        (_judge_against_neighbours if is_relative else _judge_by_fixed_coverage)(part, finest, patch)


def _judge_by_fixed_coverage(mask: Array, finest: bool, patch: Patch) -> None:
    kernels.settle_coverage(mask, finest, PRESENT, COMPLETE)
    _pad(mask, patch)
    kernels.reliability(mask, FIELD, patch.envelope, COMPLETE, LEAST_ENERGY)
    copy_rows(mask, _only(MODULI), patch.mask_ghosts, mask)
    kernels.reliability(mask, MODULI, patch.envelope, COMPLETE, LEAST_ENERGY)


def _judge_against_neighbours(mask: Array, finest: bool, patch: Patch) -> None:
    """Follow the relative rule.

    The field's coverage stays the share that was observed. That of the moduli is relative to its
    neighbours', so that among scattered holes it grows to 1 within a few scales.
    """
    if finest:
        kernels.settle_coverage(mask, finest, PRESENT, COMPLETE)
        _trust_moduli(mask, patch)
        return
    # The neighbours' coverage is weighted by itself, so that those beyond an edge hardly lower it.
    around = empty_fields(len(mask), patch.rows, MODULI + 1, mask.dtype, clear=True)
    average(mask, _only(MODULI), mask, MODULI, patch.envelope, around)
    copy_rows(around, _only(MODULI), patch.mask_ghosts, around)
    kernels.relate_to_neighbours(mask, around, LEAST_COVERAGE, EDGE, DENSE)
    _trust_moduli(mask, patch)
    kernels.gain_among_holes(mask, around, DENSE, MOST_GAIN)


def _trust_moduli(mask: Array, patch: Patch) -> None:
    """Drop the moduli whose wavelet reads a pixel that is neither present nor bridged, and set the trust.

    A pixel may be among another's nearest without that one being among its own.
    """
    kernels.mark_bridged(mask, patch.envelope)
    copy_rows(mask, _only(TRUST), patch.mask_ghosts, mask)
    kernels.require_bridged(mask, patch.envelope)
    copy_rows(mask, _only(MODULI), patch.mask_ghosts, mask)
    kernels.reliability(mask, MODULI, patch.envelope, RELATIVE_COMPLETE, RELATIVE_LEAST_ENERGY)


def _distrust_gaps(mask: Array, patch: Patch) -> None:
    """Keep the means farther from gaps than a scalar's, since a gap turns E into B around it."""
    seen = empty_fields(len(mask), patch.rows, MODULI + 1, mask.dtype, clear=True)
    average(mask, _only(MODULI), mask[:0], MODULI, patch.envelope, seen)
    ramp = (1 - (1 - seen[:, :, MODULI]) / _SPIN_LACK).clip(0, 1)
    mask[:, :, TRUST] *= np.maximum(ramp * ramp, _SPIN_TRUST)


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


def _pad(mask: Array, patch: Patch) -> None:
    """Count the zeros beyond the ends of a series as observed, as they are without a mask."""
    if patch.mask_ghosts is not patch.ghosts:
        copy_rows(mask, range(mask.shape[2]), patch.mask_ghosts, mask)


class PixelMask(NamedTuple):
    """One scale's coverage of the field and of the moduli, and its weights in the means, as fields."""

    geometry: Geometry
    field: Array
    moduli: Array
    weight: Array


def pixel_masks(geometry: Geometry, scales: int, weight: Array) -> list[PixelMask]:
    """Unfold each scale of one mask ``[pixel]``, for an engine with its own operators."""
    planes = [np.zeros((3, *geometry.shape(scale)), geometry.dtype) for scale in range(scales)]
    for scale, band, patch, mask in masked_patches(geometry, scales, weight[None, None]):
        entries = patch.whole.order
        rows = mask[0, patch.wavelet.rows[entries]]
        share = patch.areas[patch.area_of[entries]] * rows[:, TRUST] * rows[:, WEIGHTS]
        _unfold(geometry, scale, band, np.stack([rows[:, FIELD], rows[:, MODULI], share]), planes[scale])
    return [PixelMask(geometry.coarsened(scale), *plane) for scale, plane in enumerate(planes)]


def bridged(geometry: Geometry, values: Array, mask: Array) -> Array:
    """Bridge the gaps of fields ``[..., *shape]`` that are not in rows and lanes."""
    flat, out = values.reshape(-1, mask.size), np.empty(values.shape, values.dtype)
    as_is, no_mask = np.full((len(flat), 2), (0.0, 1.0)), np.empty((0, 1, 1, LANES), geometry.dtype)
    for band in range(geometry.bands(0)):
        patch = geometry.patch(0, band)
        seen, fields = (empty_fields(n, patch.rows, 1, geometry.dtype) for n in (1, len(flat)))
        pack(mask.reshape(1, -1), patch.sources, as_is, no_mask, seen, FIELD)
        _pad(seen, patch)
        pack(flat, patch.sources, as_is, seen, fields, 0)
        average(fields, range(1), seen, FIELD, patch.envelope, fields)
        copy_rows(fields, range(1), patch.ghosts, fields)
        _unfold(geometry, 0, band, fields[:, patch.wavelet.rows[patch.whole.order], 0], out)
    return out


def _unfold(geometry: Geometry, scale: int, band: int, slots: Array, out: Array) -> None:
    """Write ``[field, entry, lane]`` to the pixels of `out`. The first slot of a pixel owns it."""
    pixels, owners = np.unique(geometry.pixels(scale, band), return_index=True)
    inside = pixels >= 0
    out.reshape(len(slots), -1)[:, pixels[inside]] = slots.reshape(len(slots), -1)[:, owners[inside]]
