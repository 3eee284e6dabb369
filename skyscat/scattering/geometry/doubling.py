"""Doubling the resolution, which comes first for series and for the sphere's larger kernel.

A fine pixel is a weighted mean of the coarse ones that are present, and has its parent's weight.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.geometry.base import Geometry
from skyscat.scattering.geometry.sphere import Sphere
from skyscat.scattering.kernels.lanes import LANES
from skyscat.scattering.kernels.runtime import frozen, jobs, kernel, run
from skyscat.scattering.kernels.tables import Stencil

_PIECE = 2**16  # samples in one thread's job


def double(values: Array, weight: Array | None, fine: Geometry) -> Array:
    """Interpolate `values` ``[map, pixel]`` onto `fine`, in float64. A sphere must be NESTED.

    `weight` is ``[map or 1, pixel]``; pixels of zero weight are not read.
    """
    present = np.ones((1, values.shape[1]), bool) if weight is None else weight > 0
    if not isinstance(fine, Sphere):
        out = np.empty((len(values), 2 * values.shape[1]))
        run(_double_series, frozen(values), present, out, work=values.size)
        return out
    out = np.zeros((len(values), 4 * values.shape[1]))
    norm = np.zeros((len(present), out.shape[1]))
    for tables in _bands(fine):
        _spread(frozen(values), present, *tables, out, norm)
    return np.divide(out, norm, out, where=norm > 0)


def double_back(slopes: Array, weight: Array | None, fine: Geometry) -> Array:
    """Transpose `double`."""
    out = np.zeros((len(slopes), slopes.shape[1] // (4 if isinstance(fine, Sphere) else 2)))
    present = np.ones((1, out.shape[1]), bool) if weight is None else weight > 0
    if isinstance(fine, Sphere):
        norm = np.zeros((len(present), slopes.shape[1]))
        for tables in _bands(fine):
            _spread(frozen(present.astype(float)), present, *tables, norm, norm[:0])
        slopes = np.divide(slopes, norm, np.zeros_like(slopes), where=norm > 0)
        for tables in _bands(fine):
            _spread_back(slopes, *tables, out)
    else:
        before, after = slopes[:, ::2], slopes[:, 1::2]
        exchange = (before[:, 1:] - after[:, :-1]) / 4 * (present[:, 1:] & present[:, :-1])
        out += before + after
        out[:, :-1] += exchange
        out[:, 1:] -= exchange
    return out * present


def _bands(fine: Sphere) -> Iterator[tuple[Array, Stencil, Array]]:
    """Yield the NESTED pixels that each band's way down computes, that stencil, and the pixels it reads.

    The stencil's weights are ``[kind, tap, lane or 1]``.
    """
    fine = dataclasses.replace(fine, nest=True)
    for band in range(fine.bands(0)):
        patch = fine.patch(0, band)
        assert patch.down
        weights = patch.down.weights.reshape(*patch.down.taps.shape, -1)
        yield fine.coarse_pixels(band), patch.down._replace(weights=weights), patch.sources


@kernel
def _double_series(counter: Array, values: Array, present: Array, out: Array) -> None:
    """Put two fine samples in each step between coarse ones, a quarter of the way in from its ends."""
    steps = values.shape[1] - 1
    pieces = steps // _PIECE + 1
    for job in jobs(counter, len(values) * pieces):
        which, start = job // pieces, job % pieces * _PIECE
        series, seen, fine = values[which], present[which % len(present)], out[which]
        if not start:
            fine[0], fine[-1] = series[0] if seen[0] else 0, series[-1] if seen[-1] else 0
        series, seen, fine = series[start:], seen[start:], fine[2 * start + 1 :]
        for i in range(min(_PIECE, steps - start)):
            here = np.float64(series[i]) if seen[i] else 0.0
            after = np.float64(series[i + 1]) if seen[i + 1] else 0.0
            quarter = (after - here) / 4 if seen[i] & seen[i + 1] else 0.0
            fine[2 * i], fine[2 * i + 1] = here + quarter, after - quarter


@kernel
def _spread(
    values: Array, present: Array, coarse: Array, down: Stencil, fine: Array, out: Array, norm: Array
) -> None:
    """Apply the transpose of the way down to the values, and to their presence."""
    kinds, shifts = down.kind, down.shift
    length, taps, weights = down.length, down.taps, down.weights
    for which in range(len(values)):
        for lane in range(LANES):
            own = lane % weights.shape[2]
            for entry in range(len(coarse)):
                pixel, kind = coarse[entry, lane], kinds[entry]
                if pixel < 0 or not present[which % len(present), pixel]:
                    continue
                value = np.float64(values[which, pixel])
                for tap in range(length[kind]):
                    target = fine[taps[kind, tap] + shifts[entry], lane]
                    if target >= 0:
                        out[which, np.uint32(target)] += weights[kind, tap, own] * value
                        if which < len(norm):
                            norm[which, np.uint32(target)] += weights[kind, tap, own]


@kernel
def _spread_back(slopes: Array, coarse: Array, down: Stencil, fine: Array, out: Array) -> None:
    kinds, shifts = down.kind, down.shift
    length, taps, weights = down.length, down.taps, down.weights
    for which, entry, lane in np.ndindex(len(slopes), len(coarse), LANES):
        pixel, kind = coarse[entry, lane], kinds[entry]
        for tap in range(length[kind] if pixel >= 0 else 0):
            target = fine[taps[kind, tap] + shifts[entry], lane]
            if target >= 0:
                out[which, pixel] += weights[kind, tap, lane % weights.shape[2]] * slopes[which, target]
