"""From maps as users hold them to standardised fields in rows and lanes."""

from typing import Any

import numpy as np

from skyscat._typing import Array
from skyscat.io.missing import UNSEEN, UNSEEN_SINGLE
from skyscat.kernels.lanes import LANES, load, store, take
from skyscat.kernels.runtime import helper, jobs, kernel, run, summing_kernel
from skyscat.kernels.tables import chunk_count, locate


def moments(values: Array, weight: Array | None) -> Array:
    """Give ``[map, 4]``: the mean, the deviation, the total weight, and the unusable pixels.

    `values` is ``[map, pixel]`` and `weight` ``[map or 1, pixel]``. Unusable pixels have weight
    but no value (NaN, infinite or UNSEEN); they are left out of the moments.
    """
    out = np.empty((len(values), 4))
    work = values.size if len(values) > 1 else 0
    run(_moments, _frozen(values), None if weight is None else _frozen(weight), out, work=work)
    return out


def pack(
    values: Array, pixels: Array, offset: Array, gain: Array, cover: Array | None, out: Array
) -> None:
    """Set channel 0 of `out` to ``(values[:, pixels] - offset) gain``, and 0 without cover."""
    run(_pack, _frozen(values), pixels, offset, gain, cover, out, work=3 * len(out) * pixels.size)


def refresh_ghosts(fields: Array, channels: range, ghosts: Array) -> None:
    """Copy `channels` of each ghost slot from the slot that owns its pixel."""
    _refresh_ghosts(fields, channels.start, channels.stop, ghosts)


def _frozen(array: Array) -> Array:
    """View as read-only, so that one compilation serves writable and read-only arrays."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


@helper
def _usable(value: float) -> bool:
    return (abs(value) < np.inf) & (value != UNSEEN) & (value != UNSEEN_SINGLE)


@summing_kernel
def _sums_about(values: Array, weights: Array | None, plane: int, pivot: float) -> Any:
    area = first = second = unusable = 0.0
    for i in range(len(values)):
        value = np.float64(values[i])
        weight = 1.0 if weights is None else np.float64(weights[plane, i])
        kept = weight if _usable(value) else 0.0
        step = value - pivot if kept > 0 else 0.0
        unusable += 1.0 if kept < weight else 0.0
        area += kept
        first += kept * step
        second += kept * step * step
    return area, first, second, unusable


@kernel
def _moments(counter: Array, values: Array, weights: Array | None, out: Array) -> None:
    for which in jobs(counter, len(values)):
        plane = 0 if weights is None else which % len(weights)
        # Sums are taken about a value of the map, so that a large offset costs no precision.
        pivot = 0.0
        for i in range(values.shape[1]):
            if _usable(values[which, i]) and (weights is None or weights[plane, i] > 0):
                pivot = np.float64(values[which, i])
                break
        area, first, second, unusable = _sums_about(values[which], weights, plane, pivot)
        shift = first / area
        out[which, 0] = pivot + shift
        out[which, 1] = np.sqrt(max(second / area - shift * shift, 0.0))
        out[which, 2] = area
        out[which, 3] = unusable


@kernel
def _pack(
    counter: Array,
    values: Array,
    pixels: Array,
    offset: Array,
    gain: Array,
    cover: Array | None,
    out: Array,
) -> None:
    for job in jobs(counter, len(out) * chunk_count(len(pixels))):
        which, start, stop = locate(job, len(pixels))
        plane = 0 if cover is None else which % len(cover)
        centre, factor = offset[which], gain[which]
        for row in range(start, stop):
            for lane in range(LANES):
                value = (values[which, np.uint64(pixels[row, lane])] - centre) * factor
                if cover is not None:
                    value = value if cover[plane, row, 0, lane] > 0 else 0.0
                out[which, row, 0, lane] = value


@kernel
def _refresh_ghosts(fields: Array, first: int, end: int, ghosts: Array) -> None:
    for which in range(len(fields)):
        for copy in range(len(ghosts)):
            row, source = ghosts[copy, LANES], ghosts[copy, LANES + 1]
            for channel in range(first, end):
                old = load(fields, (which, row, channel), 1)
                new = take(load(fields, (which, source, channel), 1), ghosts, (copy,), old)
                store(fields, (which, row, channel), new)
