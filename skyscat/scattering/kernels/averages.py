"""Local averages: the way down to the next scale, and the bridges over missing pixels."""

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.kernels.lanes import load, prefetch, select, spread, store, total, zeros
from skyscat.scattering.kernels.runtime import helper, inlined, jobs, kernel, run
from skyscat.scattering.kernels.tables import (
    CHUNK,
    NEGLIGIBLE_WEIGHT,
    Block,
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


@inlined
def _average_row(
    field: Array,
    at: tuple[int, int],
    channels: Block,
    seen: Array,
    of: int,
    stencil: Stencil,
    out: Array,
    in_place: bool,
) -> None:
    """Average some `channels` at one entry, from one channel on. `seen` is the map's mask, or has no rows."""
    rows, kinds, shifts, length, taps, weights, _, _ = stencil
    entry, channel = at
    row, kind, shift = rows[entry], kinds[entry], shifts[entry]
    sums = earlier = zeros(field, channels)
    norm = zeros(field, 1)
    for tap in range(np.uint64(length[kind])):  # into two sums in turn, so that neither waits
        source, weight = taps[kind, tap] + shift, spread(weights, (kind, tap), 1)
        if len(seen):
            weight = weight * load(seen, (source, of), 1)
            norm = norm + weight
        sums, earlier = earlier + weight * load(field, (source, channel), channels), sums
    sums = sums + earlier
    if len(seen):
        sums = sums * select((norm, NEGLIGIBLE_WEIGHT, 1.0 / norm, 0.0))
    if in_place:
        sums = select((load(seen, (row, of), 1), 0.0, load(field, (row, channel), channels), sums))
    store(out, (row, channel), sums)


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
        plane = which % max(len(mask), 1)
        field, seen, averages = fields[which], mask[plane] if len(mask) else fields[which][:0], out[which]
        count = (
            _find_bridges(fields, first, end, mask, of, stencil, job, entries) if in_place else stop - start
        )
        for i in range(count):
            entry = np.uint64(entries[i] if in_place else start + i)
            if not in_place:
                fetch_ahead(fields, which, first, end, stencil, entry)
                fetch_ahead(mask, plane, of, of + min(len(mask), 1), stencil, entry)
            for channel in range(first, odd):
                _average_row(field, (entry, channel), (0,), seen, of, stencil, averages, in_place)
            for channel in range(odd, end, 4):
                _average_row(field, (entry, channel), (0, 1, 2, 3), seen, of, stencil, averages, in_place)
