"""The transposes of the linear kernels: packing, copying rows, and averaging.

Each adds the gradient of its output to that of its input, and clears what the kernel overwrote.
"""

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.kernels.backward import sweep
from skyscat.scattering.kernels.lanes import LANES, load, select, spread, store, total, zeros
from skyscat.scattering.kernels.runtime import jobs, kernel, run
from skyscat.scattering.kernels.tables import FIELD, NEGLIGIBLE_WEIGHT, Stencil, fetch_ahead
from skyscat.scattering.kernels.wavelets import cost, scratch


def pack_back(values: Array, pixels: Array, mask: Array, out: Array, channel: int) -> None:
    """Transpose `pack`, without its offset and gain."""
    run(_pack_back, values, pixels, mask, out, channel, work=2 * (len(out) - 1) * pixels.size)


def copy_rows_back(source: Array, channels: range, copies: Array, out: Array) -> None:
    """Transpose `copy_rows`."""
    work = 8 * (len(out) - 1) * len(copies) * len(channels)
    run(_copy_rows_back, source, channels.start, channels.stop, copies, out, work=work)


def average_back(fields: Array, channels: range, mask: Array, of: int, stencil: Stencil, out: Array) -> None:
    """Transpose `average`."""
    work = 3 * len(fields) * cost(stencil) * (len(channels) + 1)
    first, end, in_place = channels.start, channels.stop, out is fields
    sweep(_average_back, stencil, fields, first, end, mask, of, out, in_place, work=work)


@kernel
def _pack_back(counter: Array, values: Array, pixels: Array, mask: Array, out: Array, channel: int) -> None:
    for which in jobs(counter, len(out)):
        plane = which % max(len(mask), 1)
        for row in range(len(pixels)):
            for lane in range(LANES):
                pixel = pixels[row, lane]
                if pixel >= 0 and (not len(mask) or mask[plane, row, FIELD, lane] > 0):
                    values[which, np.uint64(pixel)] += out[which, row, np.uint64(channel), lane]


@kernel
def _copy_rows_back(counter: Array, source: Array, first: int, end: int, copies: Array, out: Array) -> None:
    for which in jobs(counter, len(out)):
        for copy in range(len(copies)):
            row, origin = copies[copy, LANES], copies[copy, LANES + 1]
            moved = origin < 0
            for lane in range(LANES):
                moved |= copies[copy, lane] != lane
            if not moved:
                for channel in range(first, end):
                    here, there = (which, row, channel), (which, origin, channel)
                    store(source, there, load(source, there, 1) + load(out, here, 1))
                    store(out, here, zeros(out, 1))
                continue
            target, sink = out[which, row], source[which, max(origin, 0)]
            for lane in range(LANES):
                if copies[copy, lane] >= 0:
                    for channel in range(np.uint64(first), np.uint64(end)):
                        if origin >= 0:
                            sink[channel, np.uint32(copies[copy, lane])] += target[channel, lane]
                        target[channel, lane] = 0


@kernel
def _average_back(
    counter: Array,
    spans: Array,
    stencil: Stencil,
    fields: Array,
    first: int,
    end: int,
    mask: Array,
    of: int,
    out: Array,
    in_place: bool,
) -> None:
    rows, kinds, shifts = stencil.rows, stencil.kind, stencil.shift
    length, taps, weights = stencil.length, stencil.taps, stencil.weights
    values = scratch(fields, np.int64(1), np.int64(1), end)
    for job in jobs(counter, len(fields) * len(spans)):
        which, span = divmod(job, len(spans))
        plane = which % max(len(mask), 1)
        for entry in range(spans[span, 0], spans[span, 1]):
            row, kind, shift = rows[entry], kinds[entry], shifts[entry]
            fetch_ahead(fields, which, first, end, stencil, entry)
            written = gain = zeros(fields, 1) + 1.0
            if len(mask):
                if in_place:
                    written = select((load(mask, (plane, row, of), 1), 0.0, 0.0, 1.0))
                    if total(written) == 0:
                        continue
                norm = zeros(fields, 1)
                for tap in range(np.uint64(length[kind])):
                    seen = load(mask, (plane, taps[kind, tap] + shift, of), 1)
                    norm = norm + spread(weights, (kind, tap), 1) * seen
                gain = select((norm, NEGLIGIBLE_WEIGHT, written / norm, 0.0))
            for channel in range(first, end):
                value = load(out, (which, row, channel), 1)
                store(out, (which, row, channel), value - value * written)
                store(values, (0, 0, channel), value * gain)
            for tap in range(np.uint64(length[kind])):
                source, weight = taps[kind, tap] + shift, spread(weights, (kind, tap), 1)
                if len(mask):
                    weight = weight * load(mask, (plane, source, of), 1)
                for channel in range(np.uint64(first), np.uint64(end)):
                    place = which, source, channel
                    store(fields, place, load(fields, place, 1) + weight * load(values, (0, 0, channel), 1))
