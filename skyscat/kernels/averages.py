"""Local averages: the way down to the next scale, and the handling of missing pixels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from skyscat.arrays import Array
from skyscat.kernels.lanes import load, select, spread, store, total, zeros
from skyscat.kernels.runtime import helper, inlined, jobs, kernel, run
from skyscat.kernels.tables import FIELD, MODULI, TRUST, WEIGHTS, Stencil, chunk_count, fetch_ahead, locate
from skyscat.kernels.wavelets import cost


def average(fields: Array, channels: range, cover: Array, of: int, stencil: Stencil, out: Array) -> None:
    """Set ``out = D(c f) / D(c)`` for each f in `channels`; c is channel `of` of the cover.

    D is the stencil. Where no tap is covered, the average is zero. If `out` is `fields`, only
    the pixels without cover are set.
    """
    work = 3 * len(fields) * cost(stencil) * (len(channels) + 1)
    first, end, in_place = channels.start, channels.stop, out is fields
    run(_average, fields, first, end, cover, of, stencil, out, in_place, work=work)


def reliability(cover: Array, of: int, stencil: Stencil, full: float, least: float) -> None:
    """Multiply channel ``of + 1`` by how far a stencil on channel `of` can be trusted, 0 to 1.

    A tap counts wholly from a cover of `full`. The factor is the square of a ramp that rises
    from 0, where the taps that count hold a share `least` of the weights, to 1, where all count.
    It is zero at pixels that have no cover themselves.
    """
    run(_reliability, cover, of, stencil, full, least, work=4 * len(cover) * cost(stencil))


def settle_cover(cover: Array, finest: bool, present: float, full: float) -> None:
    """Drop the coarse pixels whose cover is below `present`; trust moduli wholly from `full`.

    A pixel of the `finest` scale counts as wholly observed if it has any weight.
    """
    run(_settle_cover, cover, finest, present, full, work=cover.size // 2)


@kernel
def _settle_cover(counter: Array, cover: Array, finest: bool, present: float, full: float) -> None:
    for job in jobs(counter, len(cover) * chunk_count(cover.shape[1])):
        which, start, stop = locate(job, cover.shape[1])
        for row in range(start, stop):
            if finest:
                field = moduli = select((load(cover, (which, row, WEIGHTS), 1), 0.0, 1.0, 0.0))
            else:
                field, moduli = load(cover, (which, row, FIELD), 1), load(cover, (which, row, MODULI), 1)
                moduli = select((moduli, present, select((moduli, full, 1.0, moduli * (1 / full))), 0.0))
            store(cover, (which, row, FIELD), select((field, present, field, 0.0)))
            store(cover, (which, row, MODULI), moduli)
            store(cover, (which, row, TRUST), zeros(cover, 1) + 1.0)


@inlined
def _beyond_reach(cover: Array, plane: int, of: int, stencil: Stencil, entry: int, here: Any) -> bool:
    """Tell whether no tap has cover, in any lane that has none `here`."""
    kind, shift, nearby = stencil.kind[entry], stencil.shift[entry], zeros(cover, 1)
    for tap in range(np.uint64(stencil.length[kind])):
        nearby = nearby + load(cover, (plane, stencil.taps[kind, tap] + shift, of), 1)
    return total(select((here, 0.0, 0.0, nearby))) == 0


def _averager(width: int) -> Callable[..., None]:
    """Compile an average of `width` channels."""

    @helper
    def average_rows(
        fields: Array,
        channel: int,
        cover: Array,
        of: int,
        stencil: Stencil,
        out: Array,
        in_place: bool,
        job: int,
    ) -> None:
        rows, kinds, shifts, length, taps, weights = stencil[:6]
        which, start, stop = locate(job, len(rows))
        plane = which % max(len(cover), 1)
        for entry in range(start, stop):
            row, kind, shift = rows[entry], kinds[entry], shifts[entry]
            sums, norm, here = zeros(fields, width), zeros(fields, 1), zeros(fields, 1)
            if not in_place:
                fetch_ahead(fields, which, channel, channel + width, stencil, entry)
            if len(cover):
                fetch_ahead(cover, plane, of, of + 1, stencil, entry)
                if in_place:
                    here = load(cover, (plane, row, of), 1)
                    if total(select((here, 0.0, 0.0, 1.0))) == 0:
                        continue
                    fetch_ahead(fields, which, channel, channel + width, stencil, entry)
                    if _beyond_reach(cover, plane, of, stencil, entry, here):
                        kept = select((here, 0.0, load(fields, (which, row, channel), width), 0.0))
                        store(out, (which, row, channel), kept)
                        continue
                for tap in range(np.uint64(length[kind])):
                    source = taps[kind, tap] + shift
                    weight = spread(weights, (kind, tap), 1) * load(cover, (plane, source, of), 1)
                    norm = norm + weight
                    sums = sums + weight * load(fields, (which, source, channel), width)
                sums = sums * select((norm, 1e-30, 1.0 / norm, 0.0))
                if in_place:
                    sums = select((here, 0.0, load(fields, (which, row, channel), width), sums))
            else:
                for tap in range(np.uint64(length[kind])):
                    values = load(fields, (which, taps[kind, tap] + shift, channel), width)
                    sums = sums + spread(weights, (kind, tap), 1) * values
            store(out, (which, row, channel), sums)

    return average_rows


_average_1, _average_4 = _averager(1), _averager(4)


@kernel
def _average(
    counter: Array,
    fields: Array,
    first: int,
    end: int,
    cover: Array,
    of: int,
    stencil: Stencil,
    out: Array,
    in_place: bool,
) -> None:
    odd = first + (end - first) % 4
    for job in jobs(counter, len(fields) * chunk_count(len(stencil.rows))):
        for channel in range(odd, end, 4):
            _average_4(fields, channel, cover, of, stencil, out, in_place, job)
        for channel in range(first, odd):
            _average_1(fields, channel, cover, of, stencil, out, in_place, job)


@kernel
def _reliability(counter: Array, cover: Array, of: int, stencil: Stencil, full: float, least: float) -> None:
    rows, kinds, shifts, length, taps, weights = stencil[:6]
    for job in jobs(counter, len(cover) * chunk_count(len(rows))):
        which, start, stop = locate(job, len(rows))
        for entry in range(start, stop):
            row, kind, shift = rows[entry], kinds[entry], shifts[entry]
            fetch_ahead(cover, which, of, of + 2, stencil, entry)
            lack = zeros(cover, 1)
            if total(load(cover, (which, row, of), 1)) == 0:
                store(cover, (which, row, of + 1), lack)
                continue
            for tap in range(np.uint64(length[kind])):
                gap = full - load(cover, (which, taps[kind, tap] + shift, of), 1)
                lack = lack + spread(weights, (kind, tap), 1) * select((gap, 0.0, gap, 0.0))
            ramp = 1.0 - lack * (1 / (full * (1 - least)))
            trust = select((ramp, 0.0, ramp * ramp, 0.0)) * load(cover, (which, row, of + 1), 1)
            store(cover, (which, row, of + 1), select((load(cover, (which, row, of), 1), 0.0, trust, 0.0)))
