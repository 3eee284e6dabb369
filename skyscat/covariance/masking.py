"""What a mask leaves of each scale.

Missing pixels are never read. Those next to present ones are bridged by a local average, so
that a stencil which lacks a little still gives a coefficient; that coefficient then counts for
less, and for nothing once the stencil lacks too much. Moduli are treated in the same way, or a
hole in them would pass for non-Gaussianity.

The sharp wavelet judges a coarse pixel against its neighbours. One that was observed less than
they were lies at an edge, and is an average of the wrong place. One that was observed as little as
they were lies among scattered holes, and is a fair average, only of fewer values. The other
wavelets ask for a fixed cover, so that scattered holes leave them nothing.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.geometry.base import Geometry
from skyscat.kernels.averages import average, reliability, settle_cover
from skyscat.kernels.devices import NUMBA, Kernels
from skyscat.kernels.lanes import LANES, load, select, spread, store, total
from skyscat.kernels.packing import copy_rows, pack
from skyscat.kernels.runtime import jobs, kernel, run
from skyscat.kernels.tables import (
    FIELD,
    MODULI,
    TRUST,
    WEIGHTS,
    Patch,
    Stencil,
    Workspace,
    chunk_count,
    empty_fields,
    fetch_ahead,
    locate,
)
from skyscat.kernels.wavelets import cost
from skyscat.parallel import for_each

PRESENT = 0.2  # cover above which a coarse pixel has a value of its own
COMPLETE = 0.7  # cover from which that value is fully trusted
LEAST_ENERGY = 0.7  # share of a wavelet's energy that must fall on trusted pixels

# The sharp wavelet's rules, set by the biases that benchmarks/accuracy.py measures.
SHARP_COMPLETE = 0.85
SHARP_LEAST_ENERGY = 0.87
LEAST_COVER = 0.02  # below which a coarse pixel has no value of its own
EDGE = 0.6  # share of its neighbours' cover below which a pixel lies beyond an edge
# These two keep the bias from scattered holes under 10% on a lensing map, whose spectrum is shallow.
DENSE = 0.83  # the least cover of the neighbours that counts as whole
MOST_GAIN = 1.45  # of cover from one scale to the next
LEAST_KEPT = 0.2  # share of the observed sky that must be trusted at a scale, or at a finer one

_BLOCK_ROWS = 8192  # half a megabyte of one channel: long beside the Python around it
_MODULI = range(MODULI, MODULI + 1)
_WORKSPACE = Workspace()


def covered_patches(
    geometry: Geometry, scales: int, weights: Array | None
) -> Iterator[tuple[int, int, Patch, Array]]:
    """Yield the scale, band, tables and cover of every patch, finest first.

    `weights` is ``[mask, weighting, pixel]``. The weightings of a mask are zero at the same pixels.
    """
    no_cover = np.empty((0, 1, 1, LANES), geometry.dtype)
    finer = coarse = no_cover
    for scale in range(scales):
        if weights is not None:
            masks, channels = len(weights), range(WEIGHTS + weights.shape[1])
            finer = coarse
            if scale:
                geometry.complete(scale, [finer])
            if scale + 1 < scales:
                rows = geometry.store_rows(scale + 1)
                coarse = empty_fields(masks, rows, len(channels), geometry.dtype, geometry.partial)
        for band in range(geometry.bands(scale)):
            patch = geometry.patch(scale, band)
            if weights is None:
                yield scale, band, patch, no_cover
                continue
            cover = _WORKSPACE.fields(masks, patch.rows, len(channels), geometry.dtype)
            if scale:
                copy_rows(finer, channels, patch.sources, cover)
            else:
                as_is = np.full((masks, 2), (0.0, 1.0))
                for k in range(weights.shape[1]):
                    pack(
                        geometry.near(band, weights[:, k]), patch.sources, as_is, no_cover, cover, WEIGHTS + k
                    )
            if geometry.wavelet == "sharp":
                _judge_against_neighbours(cover, scale == 0, patch)
            else:
                _judge_by_fixed_cover(cover, scale == 0, patch)
            yield scale, band, patch, cover
            if scale + 1 < scales and patch.down:
                average(cover, channels, no_cover, FIELD, patch.down, coarse)
            del cover  # before the next one takes its memory


def _judge_by_fixed_cover(cover: Array, finest: bool, patch: Patch) -> None:
    """Settle which pixels of the field and the moduli have values, and how far coefficients are trusted."""
    settle_cover(cover, finest, PRESENT, COMPLETE)
    _pad(cover, patch)
    reliability(cover, FIELD, patch.envelope, COMPLETE, LEAST_ENERGY)
    copy_rows(cover, _MODULI, patch.cover_ghosts, cover)
    reliability(cover, MODULI, patch.envelope, COMPLETE, LEAST_ENERGY)


def _judge_against_neighbours(cover: Array, finest: bool, patch: Patch) -> None:
    """Settle the same for the sharp wavelet.

    The field's cover stays the share that was observed. That of the moduli is relative to its
    neighbours', so that among scattered holes it grows to 1 within a few scales.
    """
    if finest:
        settle_cover(cover, finest, PRESENT, COMPLETE)
        _drop_moduli_beyond_bridges(cover, patch)
        reliability(cover, MODULI, patch.envelope, SHARP_COMPLETE, SHARP_LEAST_ENERGY)
        return
    # The neighbours' cover is weighted by itself, so that those beyond an edge hardly lower it.
    averaged = empty_fields(len(cover), patch.rows, MODULI + 1, cover.dtype, clear=True)
    average(cover, _MODULI, cover, MODULI, patch.envelope, averaged)
    copy_rows(averaged, _MODULI, patch.cover_ghosts, averaged)
    # In blocks, which threads share and the processor's cache holds.
    blocks = [
        (cover[:, start : start + _BLOCK_ROWS], averaged[:, start : start + _BLOCK_ROWS, MODULI])
        for start in range(0, patch.rows, _BLOCK_ROWS)
    ]
    for_each(lambda block: _relate_to_neighbours(*block), blocks)
    _drop_moduli_beyond_bridges(cover, patch)
    reliability(cover, MODULI, patch.envelope, SHARP_COMPLETE, SHARP_LEAST_ENERGY)
    for_each(lambda block: _gain_among_holes(*block), blocks)


def _relate_to_neighbours(cover: Array, around: Array) -> None:
    """Drop the pixels beyond an edge, and take the moduli's cover relative to that `around` them."""
    own = cover[:, :, MODULI].copy()
    cover[:, :, FIELD] *= own > LEAST_COVER
    own *= own > np.maximum(EDGE * around, LEAST_COVER)
    cover[:, :, MODULI] = own / np.maximum(around, DENSE)


def _gain_among_holes(cover: Array, around: Array) -> None:
    """Raise the moduli's cover for the next scale, where that `around` them is not yet dense."""
    gain = np.maximum(around, DENSE) / np.maximum(around, 1 / MOST_GAIN)
    cover[:, :, MODULI] = np.minimum(cover[:, :, MODULI] * gain, 1)


def _drop_moduli_beyond_bridges(cover: Array, patch: Patch) -> None:
    """Uncover the moduli whose wavelet reads a pixel that is neither present nor bridged.

    A pixel may be among another's nearest without that one being among its own. This also starts
    the trust at 1 wherever the field is present or bridged.
    """
    work = len(cover) * cost(patch.envelope)
    run(_mark_bridged, cover, patch.envelope, work=work)
    copy_rows(cover, range(TRUST, TRUST + 1), patch.cover_ghosts, cover)
    run(_require_bridged, cover, patch.envelope, work=work)
    copy_rows(cover, _MODULI, patch.cover_ghosts, cover)


@kernel
def _mark_bridged(counter: Array, cover: Array, stencil: Stencil) -> None:
    """Set the trust to 1 where any tap has some of the field, and to 0 elsewhere."""
    rows, kinds, shifts, length, taps, weights = stencil[:6]
    for job in jobs(counter, len(cover) * chunk_count(len(rows))):
        which, start, stop = locate(job, len(rows))
        for entry in range(start, stop):
            kind, shift = kinds[entry], shifts[entry]
            fetch_ahead(cover, which, FIELD, TRUST + 1, stencil, entry)
            nearby = load(cover, (which, rows[entry], FIELD), 1)
            if total(select((nearby, 0.0, 0.0, 1.0))) > 0:
                for tap in range(np.uint64(length[kind])):
                    seen = load(cover, (which, taps[kind, tap] + shift, FIELD), 1)
                    nearby = nearby + spread(weights, (kind, tap), 1) * seen
            store(cover, (which, rows[entry], TRUST), select((nearby, 0.0, 1.0, 0.0)))


@kernel
def _require_bridged(counter: Array, cover: Array, stencil: Stencil) -> None:
    """Multiply the moduli's cover by the trust of every tap that has any weight."""
    rows, kinds, shifts, length, taps, weights = stencil[:6]
    for job in jobs(counter, len(cover) * chunk_count(len(rows))):
        which, start, stop = locate(job, len(rows))
        for entry in range(start, stop):
            kind, shift = kinds[entry], shifts[entry]
            fetch_ahead(cover, which, MODULI, TRUST + 1, stencil, entry)
            moduli = load(cover, (which, rows[entry], MODULI), 1)
            if total(moduli) > 0:
                for tap in range(np.uint64(length[kind])):
                    trust = load(cover, (which, taps[kind, tap] + shift, TRUST), 1)
                    moduli = moduli * select((spread(weights, (kind, tap), 1), 0.0, trust, 1.0))
                store(cover, (which, rows[entry], MODULI), moduli)


def finer_than_the_gaps(wavelet: str, kept: Array) -> Array:
    """Tell ``[..., scale]``: which scales are too fine to be measured between scattered holes.

    `kept` is each scale's trusted weight, as a share of the weight that was observed. Little of it
    means that even the trusted coefficients lack many pixels, and that the moduli are biased.
    """
    return np.logical_and.accumulate(kept < LEAST_KEPT, axis=-1) & (wavelet == "sharp")


def _pad(cover: Array, patch: Patch) -> None:
    """Count the zeros beyond the ends of a series as observed, as they are without a mask."""
    if patch.cover_ghosts is not patch.ghosts:
        copy_rows(cover, range(cover.shape[2]), patch.cover_ghosts, cover)


def bridge(kernels: Kernels, fields: Any, channels: range, cover: Any, of: int, patch: Patch) -> None:
    """Fill the gaps that channel `of` of the cover leaves in `channels`."""
    if len(cover):
        kernels.average(fields, channels, cover, of, patch.envelope, fields)
        kernels.copy_rows(fields, channels, patch.ghosts, fields)


def bridge_back(kernels: Kernels, slopes: Any, channels: range, cover: Any, of: int, patch: Patch) -> None:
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
