"""The steps that work out a cover: see `tables` for its channels, and `covariance.masking` for the rules."""

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.kernels.lanes import Vectors, load, select, spread, store, total, zeros
from skyscat.scattering.kernels.runtime import inlined, jobs, kernel, run
from skyscat.scattering.kernels.tables import (
    FIELD,
    MODULI,
    TRUST,
    WEIGHTS,
    Stencil,
    chunk_count,
    fetch_ahead,
    locate,
)
from skyscat.scattering.kernels.wavelets import cost


def settle_cover(cover: Array, finest: bool, present: float, full: float) -> None:
    """Drop the coarse pixels whose cover is below `present`; trust moduli wholly from `full`.

    A pixel of the `finest` scale counts as wholly observed if it has any weight.
    """
    run(_settle_cover, cover, finest, present, full, work=cover.size // 2)


def reliability(cover: Array, of: int, stencil: Stencil, full: float, least: float) -> None:
    """Multiply channel ``of + 1`` by how far a stencil on channel `of` can be trusted, 0 to 1.

    A tap counts wholly from a cover of `full`. The factor is the square of a ramp that rises
    from 0, where the taps that count hold a share `least` of the weights, to 1, where all count.
    It is zero at pixels that have no cover themselves.
    """
    run(_reliability, cover, of, stencil, full, least, work=4 * len(cover) * cost(stencil))


def mark_bridged(cover: Array, stencil: Stencil) -> None:
    """Set the trust to 1 where any tap has some of the field, and to 0 elsewhere."""
    run(_mark_bridged, cover, stencil, work=len(cover) * cost(stencil))


def require_bridged(cover: Array, stencil: Stencil) -> None:
    """Uncover the moduli that have any weight on a tap without trust."""
    run(_require_bridged, cover, stencil, work=4 * len(cover) * cost(stencil))


def relate_to_neighbours(cover: Array, around: Array, least: float, edge: float, dense: float) -> None:
    """Divide the moduli's cover by that `around` them, or by `dense` if that is more.

    Pixels with a cover below `least` are dropped, and so are moduli with under a share `edge` of that around.
    """
    run(_relate_to_neighbours, cover, around, least, edge, dense, work=cover.size // 2)


def gain_among_holes(cover: Array, around: Array, dense: float, most: float) -> None:
    """Raise the moduli's cover by the factor, up to `most`, that would make that `around` them `dense`."""
    run(_gain_among_holes, cover, around, dense, most, work=cover.size // 2)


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
def _larger(a: Vectors, b: Vectors) -> Vectors:
    return select((a, b, a, b))


@inlined
def _lack(cover: Array, which: int, of: int, stencil: Stencil, entry: int, full: float) -> Vectors:
    """Give the weighted sum, over an entry's taps, of how far channel `of` falls short of `full`."""
    kind, shift = stencil.kind[entry], stencil.shift[entry]
    lack = earlier = zeros(cover, 1)
    for tap in range(np.uint64(stencil.length[kind])):  # into two sums in turn, so that neither waits
        gap = _larger(full - load(cover, (which, stencil.taps[kind, tap] + shift, of), 1), 0.0)
        lack, earlier = earlier + spread(stencil.weights, (kind, tap), 1) * gap, lack
    return lack + earlier


@kernel
def _reliability(counter: Array, cover: Array, of: int, stencil: Stencil, full: float, least: float) -> None:
    for job in jobs(counter, len(cover) * chunk_count(len(stencil.rows))):
        which, start, stop = locate(job, len(stencil.rows))
        for entry in range(start, stop):
            fetch_ahead(cover, which, of, of + 2, stencil, entry)
            row = stencil.rows[entry]
            own = trust = load(cover, (which, row, of), 1)
            if total(own) > 0:
                lack = _lack(cover, which, of, stencil, entry, full)
                ramp = _larger(1.0 - lack * (1 / (full * (1 - least))), 0.0)
                trust = select((own, 0.0, ramp * ramp * load(cover, (which, row, of + 1), 1), 0.0))
            store(cover, (which, row, of + 1), trust)


@kernel
def _mark_bridged(counter: Array, cover: Array, stencil: Stencil) -> None:
    rows, kinds, shifts, length, taps, weights = stencil[:6]
    for job in jobs(counter, len(cover) * chunk_count(len(rows))):
        which, start, stop = locate(job, len(rows))
        for entry in range(start, stop):
            fetch_ahead(cover, which, FIELD, TRUST + 1, stencil, entry)
            kind, shift = kinds[entry], shifts[entry]
            nearby = load(cover, (which, rows[entry], FIELD), 1)
            if total(select((nearby, 0.0, 0.0, 1.0))) > 0:
                for tap in range(np.uint64(length[kind])):
                    seen = load(cover, (which, taps[kind, tap] + shift, FIELD), 1)
                    nearby = nearby + spread(weights, (kind, tap), 1) * seen
            store(cover, (which, rows[entry], TRUST), select((nearby, 0.0, 1.0, 0.0)))


@kernel
def _require_bridged(counter: Array, cover: Array, stencil: Stencil) -> None:
    for job in jobs(counter, len(cover) * chunk_count(len(stencil.rows))):
        which, start, stop = locate(job, len(stencil.rows))
        for entry in range(start, stop):
            fetch_ahead(cover, which, MODULI, TRUST + 1, stencil, entry)
            place = which, stencil.rows[entry], MODULI
            moduli = load(cover, place, 1)
            if total(moduli) > 0:
                store(
                    cover, place, select((_lack(cover, which, TRUST, stencil, entry, 1.0), 0.0, 0.0, moduli))
                )


@kernel
def _relate_to_neighbours(
    counter: Array, cover: Array, around: Array, least: float, edge: float, dense: float
) -> None:
    for job in jobs(counter, len(cover) * chunk_count(cover.shape[1])):
        which, start, stop = locate(job, cover.shape[1])
        for row in range(start, stop):
            field, moduli = load(cover, (which, row, FIELD), 1), load(cover, (which, row, MODULI), 1)
            nearby = load(around, (which, row, MODULI), 1)
            inside = select((moduli, _larger(edge * nearby, least), moduli, 0.0))
            store(cover, (which, row, FIELD), select((moduli, least, field, 0.0)))
            store(cover, (which, row, MODULI), inside / _larger(nearby, dense))


@kernel
def _gain_among_holes(counter: Array, cover: Array, around: Array, dense: float, most: float) -> None:
    for job in jobs(counter, len(cover) * chunk_count(cover.shape[1])):
        which, start, stop = locate(job, cover.shape[1])
        for row in range(start, stop):
            nearby = load(around, (which, row, MODULI), 1)
            gain = _larger(nearby, dense) / _larger(nearby, 1 / most)
            raised = gain * load(cover, (which, row, MODULI), 1)
            store(cover, (which, row, MODULI), select((raised, 1.0, 1.0, raised)))
