"""Local averages: the way down to the next scale, and the handling of missing pixels."""

from collections.abc import Callable

from skyscat._typing import Array
from skyscat.kernels.lanes import load, select, spread, store, total, zeros
from skyscat.kernels.runtime import helper, jobs, kernel, run
from skyscat.kernels.tables import Stencil, chunk_count, locate


def average(
    fields: Array, channels: range, cover: Array | None, stencil: Stencil, out: Array
) -> None:
    """Set ``out = D(cover f) / D(cover)`` for each f in `channels`, D being the stencil.

    `cover` is ``[map or 1, row, 1, lane]``, or None for 1 everywhere. Where no tap is covered,
    the average is zero. If `out` is `fields`, only the pixels without cover are set.
    """
    work = 2 * len(fields) * stencil.taps.size * (len(channels) + 1)
    in_place = out is fields
    run(_average, fields, channels.start, channels.stop, cover, stencil, out, in_place, work=work)


def reliability(cover: Array, stencil: Stencil, full: float, least: float, out: Array) -> None:
    """Set `out` to how far the stencil can be trusted at each pixel, from 0 to 1.

    A tap counts wholly from a cover of `full`. The result is the square of a ramp that rises
    from 0, where the taps that count hold a share `least` of the weights, to 1, where all count.
    It is zero at pixels that have no cover themselves.
    """
    run(_reliability, cover, stencil, full, least, out, work=3 * len(cover) * stencil.taps.size)


def _averager(width: int) -> Callable[..., None]:
    """Compile an average of `width` channels."""

    @helper
    def average_rows(
        fields: Array,
        channel: int,
        cover: Array | None,
        stencil: Stencil,
        out: Array,
        in_place: bool,
        job: int,
    ) -> None:
        taps, kinds, length, weights = stencil
        which, start, stop = locate(job, len(taps))
        plane = 0 if cover is None else which % len(cover)
        for row in range(start, stop):
            here = zeros(fields, 1)
            if cover is not None and in_place:
                here = load(cover, (plane, row), 1)
                if total(select((here, 0.0, 0.0, 1.0))) == 0:
                    continue
            kind, sums, norm = kinds[row], zeros(fields, width), zeros(fields, 1)
            for tap in range(length[kind]):
                weight = spread(weights, (kind, tap), 1)
                if cover is not None:
                    weight = weight * load(cover, (plane, taps[row, tap]), 1)
                    norm = norm + weight
                sums = sums + weight * load(fields, (which, taps[row, tap], channel), width)
            if cover is not None:
                sums = sums * select((norm, 1e-30, 1.0 / norm, 0.0))
                if in_place:
                    sums = select((here, 0.0, load(fields, (which, row, channel), width), sums))
            store(out, (which, row, channel), sums)

    return average_rows


_average_1, _average_4 = _averager(1), _averager(4)


@kernel
def _average(
    counter: Array,
    fields: Array,
    first: int,
    end: int,
    cover: Array | None,
    stencil: Stencil,
    out: Array,
    in_place: bool,
) -> None:
    odd = first + (end - first) % 4
    for job in jobs(counter, len(fields) * chunk_count(len(stencil.taps))):
        for channel in range(odd, end, 4):
            _average_4(fields, channel, cover, stencil, out, in_place, job)
        for channel in range(first, odd):
            _average_1(fields, channel, cover, stencil, out, in_place, job)


@kernel
def _reliability(
    counter: Array, cover: Array, stencil: Stencil, full: float, least: float, out: Array
) -> None:
    taps, kinds, length, weights = stencil
    for job in jobs(counter, len(cover) * chunk_count(len(taps))):
        which, start, stop = locate(job, len(taps))
        for row in range(start, stop):
            kind, lack = kinds[row], zeros(cover, 1)
            for tap in range(length[kind]):
                gap = full - load(cover, (which, taps[row, tap]), 1)
                lack = lack + spread(weights, (kind, tap), 1) * select((gap, 0.0, gap, 0.0))
            ramp = 1.0 - lack * (1 / (full * (1 - least)))
            trust = select((ramp, 0.0, ramp * ramp, 0.0))
            store(out, (which, row), select((load(cover, (which, row), 1), 0.0, trust, 0.0)))
