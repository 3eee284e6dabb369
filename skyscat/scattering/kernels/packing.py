"""From maps as users hold them to standardised fields in rows and lanes, and between rows."""

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.kernels.lanes import LANES, load, select, store, take, zeros
from skyscat.scattering.kernels.runtime import frozen, jobs, kernel, run
from skyscat.scattering.kernels.tables import FIELD, chunk_count, locate


def pack(values: Array, pixels: Array, scaling: Array, mask: Array, out: Array, channel: int) -> None:
    """Set a channel of `out` to ``(values[:, pixels] - offset) gain``, and 0 under the mask.

    `scaling` is ``[map, 2]``: the offset and the gain. They are applied in float64.
    """
    work = 2 * len(out) * pixels.size
    run(_pack, frozen(values), pixels, scaling, mask, out, channel, work=work)


def copy_rows(source: Array, channels: range, copies: Array, out: Array) -> None:
    """Apply `copies` to `channels`. `out` may be `source`."""
    work = 8 * len(out) * len(copies) * len(channels)
    run(_copy_rows, source, channels.start, channels.stop, copies, out, work=work)


@kernel
def _pack(
    counter: Array,
    values: Array,
    pixels: Array,
    scaling: Array,
    mask: Array,
    out: Array,
    channel: int,
) -> None:
    for job in jobs(counter, len(out) * chunk_count(len(pixels))):
        which, start, stop = locate(job, len(pixels))
        offset, gain, source, field = scaling[which, 0], scaling[which, 1], values[which], out[which]
        for row in range(np.uint64(start), np.uint64(stop)):
            for lane in range(LANES):
                pixel = pixels[row, lane]
                value = (source[np.uint64(pixel)] - offset) * gain if pixel >= 0 else 0.0
                field[row, np.uint64(channel), lane] = value
        if len(mask):
            for row in range(start, stop):
                seen = load(mask, (which % len(mask), row, FIELD), 1)
                store(field, (row, channel), select((seen, 0.0, load(field, (row, channel), 1), 0.0)))


@kernel
def _copy_rows(counter: Array, source: Array, first: int, end: int, copies: Array, out: Array) -> None:
    for job in jobs(counter, len(out) * chunk_count(len(copies))):
        which, start, stop = locate(job, len(copies))
        # All the copies into one row must fall to one thread.
        while 0 < start < len(copies) and copies[start, LANES] == copies[start - 1, LANES]:
            start += 1
        while stop < len(copies) and copies[stop, LANES] == copies[stop - 1, LANES]:
            stop += 1
        for copy in range(start, stop):
            row, origin = copies[copy, LANES], copies[copy, LANES + 1]
            moved = origin < 0
            for lane in range(LANES):
                moved |= copies[np.uint64(copy), lane] != lane
            for channel in range(first, end):
                new = load(source, (which, origin, channel), 1) if origin >= 0 else zeros(out, 1)
                if moved:
                    new = take(new, copies, (copy,), load(out, (which, row, channel), 1))
                store(out, (which, row, channel), new)
