"""Local averages: the way down to the next scale, and the bridges over missing pixels."""

from collections.abc import Callable

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.kernels.lanes import load, prefetch, select, spread, store, total, zeros
from skyscat.scattering.kernels.runtime import helper, jobs, kernel, run
from skyscat.scattering.kernels.tables import (
    CHUNK,
    NEGLIGIBLE_WEIGHT,
    Stencil,
    chunk_count,
    fetch_ahead,
    locate,
)
from skyscat.scattering.kernels.wavelets import cost


def average(fields: Array, channels: range, mask: Array, of: int, stencil: Stencil, out: Array) -> None:
    """Set ``out = D(c f) / D(c)`` for each f in `channels`; c is channel `of` of the mask.

    D is the stencil. Where no tap was observed, the average is zero. If `out` is `fields`, only
    the pixels that were not observed are set.
    """
    work = 3 * len(fields) * cost(stencil) * (len(channels) + 1)
    first, end, in_place = channels.start, channels.stop, out is fields
    run(_average, fields, first, end, mask, of, stencil, out, in_place, work=work)


def _averager(width: int) -> Callable[..., None]:
    """Compile an average of `width` channels, at some entries of one map."""

    @helper
    def average_rows(
        fields: Array,
        which: int,
        channel: int,
        mask: Array,
        of: int,
        stencil: Stencil,
        entries: Array,
        out: Array,
        in_place: bool,
    ) -> None:
        rows, kinds, shifts = stencil.rows, stencil.kind, stencil.shift
        length, taps, weights = stencil.length, stencil.taps, stencil.weights
        plane = which % max(len(mask), 1)
        for entry in entries:
            row, kind, shift = rows[entry], kinds[entry], shifts[entry]
            sums, norm = zeros(fields, width), zeros(fields, 1)
            if not in_place:
                fetch_ahead(fields, which, channel, channel + width, stencil, entry)
            if len(mask):
                if not in_place:
                    fetch_ahead(mask, plane, of, of + 1, stencil, entry)
                for tap in range(np.uint64(length[kind])):
                    source = taps[kind, tap] + shift
                    weight = spread(weights, (kind, tap), 1) * load(mask, (plane, source, of), 1)
                    norm = norm + weight
                    sums = sums + weight * load(fields, (which, source, channel), width)
                sums = sums * select((norm, NEGLIGIBLE_WEIGHT, 1.0 / norm, 0.0))
                if in_place:
                    here = load(mask, (plane, row, of), 1)
                    sums = select((here, 0.0, load(fields, (which, row, channel), width), sums))
            else:
                earlier = sums
                for tap in range(np.uint64(length[kind])):  # into two sums in turn, so that neither waits
                    values = load(fields, (which, taps[kind, tap] + shift, channel), width)
                    sums, earlier = earlier + spread(weights, (kind, tap), 1) * values, sums
                sums = sums + earlier
            store(out, (which, row, channel), sums)

    return average_rows


_average_1, _average_4 = _averager(1), _averager(4)


@helper
def _find_bridges(
    fields: Array, first: int, end: int, mask: Array, of: int, stencil: Stencil, job: int, entries: Array
) -> int:
    """List and count a job's entries that have a gap within reach of the sky. Clear the other gaps."""
    rows, kinds, shifts = stencil.rows, stencil.kind, stencil.shift
    length, taps = stencil.length, stencil.taps
    which, start, stop = locate(job, len(rows))
    plane, count = which % len(mask), 0
    for entry in range(start, stop):
        fetch_ahead(mask, plane, of, of + 1, stencil, entry)
        row, kind, shift = rows[entry], kinds[entry], shifts[entry]
        gaps = select((load(mask, (plane, row, of), 1), 0.0, 0.0, 1.0))
        if total(gaps) == 0:
            continue
        nearby = earlier = zeros(mask, 1)
        for tap in range(np.uint64(length[kind])):  # into two sums in turn, so that neither waits
            nearby, earlier = earlier + load(mask, (plane, taps[kind, tap] + shift, of), 1), nearby
        if total(gaps * (nearby + earlier)) > 0:
            entries[count] = entry
            count += 1
            for channel in range(first, end):
                prefetch(fields, (which, stencil.frontier[kind, 0] + shift, channel))
        else:
            for channel in range(first, end):
                kept = select((gaps, 0.0, 0.0, load(fields, (which, row, channel), 1)))
                store(fields, (which, row, channel), kept)
    return count


@kernel
def _average(
    counter: Array,
    fields: Array,
    first: int,
    end: int,
    mask: Array,
    of: int,
    stencil: Stencil,
    out: Array,
    in_place: bool,
) -> None:
    odd, entries = first + (end - first) % 4, np.empty(CHUNK, np.uint32)
    for job in jobs(counter, len(fields) * chunk_count(len(stencil.rows))):
        which, start, stop = locate(job, len(stencil.rows))
        count = stop - start
        if in_place:
            count = _find_bridges(fields, first, end, mask, of, stencil, job, entries)
        else:
            for i in range(count):
                entries[i] = start + i
        for channel in range(odd, end, 4):
            _average_4(fields, which, channel, mask, of, stencil, entries[:count], out, in_place)
        for channel in range(first, odd):
            _average_1(fields, which, channel, mask, of, stencil, entries[:count], out, in_place)
