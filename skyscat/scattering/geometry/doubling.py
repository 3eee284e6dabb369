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
from skyscat.scattering.kernels.runtime import frozen, kernel
from skyscat.scattering.kernels.tables import Stencil


def double(values: Array, weight: Array | None, fine: Geometry) -> Array:
    """Interpolate `values` ``[map, pixel]`` onto `fine`, in float64. A sphere must be NESTED.

    `weight` is ``[map or 1, pixel]``; pixels of zero weight are not read.
    """
    present = np.ones((1, values.shape[1]), bool) if weight is None else weight > 0
    out = np.zeros((len(values), values.shape[1] * (4 if isinstance(fine, Sphere) else 2)))
    if not isinstance(fine, Sphere):
        _double_series(frozen(values), present, out)
        return out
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
def _double_series(values: Array, present: Array, out: Array) -> None:
    last = values.shape[1] - 1
    for which in range(len(values)):
        series, seen = values[which], present[which % len(present)]
        for i in range(last + 1):
            if seen[i]:
                here, before, after = np.float64(series[i]), max(i - 1, 0), min(i + 1, last)
                out[which, 2 * i] = here + (series[before] - here) / 4 if seen[before] else here
                out[which, 2 * i + 1] = here + (series[after] - here) / 4 if seen[after] else here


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
