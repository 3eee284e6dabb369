"""The steps that work out each scale's mask: see `tables` for its channels, and `masking` for the rules."""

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


def settle_coverage(mask: Array, finest: bool, present: float, full: float) -> None:
    """Drop the coarse pixels whose coverage is below `present`; trust moduli wholly from `full`.

    A pixel of the `finest` scale counts as wholly observed if it has any weight.
    """
    run(_settle_coverage, mask, finest, present, full, work=mask.size // 2)


def reliability(mask: Array, of: int, stencil: Stencil, full: float, least: float) -> None:
    """Multiply channel ``of + 1`` by how far a stencil on channel `of` can be trusted, 0 to 1.

    A tap counts wholly from a coverage of `full`. The factor is the square of a ramp that rises
    from 0, where the taps that count hold a share `least` of the weights, to 1, where all count.
    It is zero at pixels that have no coverage themselves.
    """
    run(_reliability, mask, of, stencil, full, least, work=4 * len(mask) * cost(stencil))


def mark_bridged(mask: Array, stencil: Stencil) -> None:
    """Set the trust to 1 where any tap has some of the field, and to 0 elsewhere."""
    run(_mark_bridged, mask, stencil, work=len(mask) * cost(stencil))


def require_bridged(mask: Array, stencil: Stencil) -> None:
    """Drop the moduli that have any weight on a tap without trust."""
    run(_require_bridged, mask, stencil, work=4 * len(mask) * cost(stencil))


def relate_to_neighbours(mask: Array, around: Array, least: float, edge: float, dense: float) -> None:
    """Divide the moduli's coverage by that `around` them, or by `dense` if that is more.

    Pixels with a coverage below `least` are dropped, and moduli with under a share `edge` of that around.
    """
    run(_relate_to_neighbours, mask, around, least, edge, dense, work=mask.size // 2)


def gain_among_holes(mask: Array, around: Array, dense: float, most: float) -> None:
    """Raise the moduli's coverage by the factor, up to `most`, that would make that `around` them `dense`."""
    run(_gain_among_holes, mask, around, dense, most, work=mask.size // 2)


@kernel
def _settle_coverage(counter: Array, mask: Array, finest: bool, present: float, full: float) -> None:
    for job in jobs(counter, len(mask) * chunk_count(mask.shape[1])):
        which, start, stop = locate(job, mask.shape[1])
        for row in range(start, stop):
            if finest:
                field = moduli = select((load(mask, (which, row, WEIGHTS), 1), 0.0, 1.0, 0.0))
            else:
                field, moduli = load(mask, (which, row, FIELD), 1), load(mask, (which, row, MODULI), 1)
                moduli = select((moduli, present, select((moduli, full, 1.0, moduli * (1 / full))), 0.0))
            store(mask, (which, row, FIELD), select((field, present, field, 0.0)))
            store(mask, (which, row, MODULI), moduli)
            store(mask, (which, row, TRUST), zeros(mask, 1) + 1.0)


@inlined
def _larger(a: Vectors, b: Vectors) -> Vectors:
    return select((a, b, a, b))


@inlined
def _lack(mask: Array, which: int, of: int, stencil: Stencil, entry: int, full: float) -> Vectors:
    """Give the weighted sum, over an entry's taps, of how far channel `of` falls short of `full`."""
    kind, shift = stencil.kind[entry], stencil.shift[entry]
    lack = earlier = zeros(mask, 1)
    for tap in range(np.uint64(stencil.length[kind])):  # into two sums in turn, so that neither waits
        gap = _larger(full - load(mask, (which, stencil.taps[kind, tap] + shift, of), 1), 0.0)
        lack, earlier = earlier + spread(stencil.weights, (kind, tap), 1) * gap, lack
    return lack + earlier


@kernel
def _reliability(counter: Array, mask: Array, of: int, stencil: Stencil, full: float, least: float) -> None:
    for job in jobs(counter, len(mask) * chunk_count(len(stencil.rows))):
        which, start, stop = locate(job, len(stencil.rows))
        for entry in range(start, stop):
            fetch_ahead(mask, which, of, of + 2, stencil, entry)
            row = stencil.rows[entry]
            own = trust = load(mask, (which, row, of), 1)
            if total(own) > 0:
                lack = _lack(mask, which, of, stencil, entry, full)
                ramp = _larger(1.0 - lack * (1 / (full * (1 - least))), 0.0)
                trust = select((own, 0.0, ramp * ramp * load(mask, (which, row, of + 1), 1), 0.0))
            store(mask, (which, row, of + 1), trust)


@kernel
def _mark_bridged(counter: Array, mask: Array, stencil: Stencil) -> None:
    rows, kinds, shifts = stencil.rows, stencil.kind, stencil.shift
    length, taps, weights = stencil.length, stencil.taps, stencil.weights
    for job in jobs(counter, len(mask) * chunk_count(len(rows))):
        which, start, stop = locate(job, len(rows))
        for entry in range(start, stop):
            fetch_ahead(mask, which, FIELD, TRUST + 1, stencil, entry)
            kind, shift = kinds[entry], shifts[entry]
            nearby = load(mask, (which, rows[entry], FIELD), 1)
            if total(select((nearby, 0.0, 0.0, 1.0))) > 0:
                for tap in range(np.uint64(length[kind])):
                    seen = load(mask, (which, taps[kind, tap] + shift, FIELD), 1)
                    nearby = nearby + spread(weights, (kind, tap), 1) * seen
            store(mask, (which, rows[entry], TRUST), select((nearby, 0.0, 1.0, 0.0)))


@kernel
def _require_bridged(counter: Array, mask: Array, stencil: Stencil) -> None:
    for job in jobs(counter, len(mask) * chunk_count(len(stencil.rows))):
        which, start, stop = locate(job, len(stencil.rows))
        for entry in range(start, stop):
            fetch_ahead(mask, which, MODULI, TRUST + 1, stencil, entry)
            place = which, stencil.rows[entry], MODULI
            moduli = load(mask, place, 1)
            if total(moduli) > 0:
                store(mask, place, select((_lack(mask, which, TRUST, stencil, entry, 1.0), 0.0, 0.0, moduli)))


@kernel
def _relate_to_neighbours(
    counter: Array, mask: Array, around: Array, least: float, edge: float, dense: float
) -> None:
    for job in jobs(counter, len(mask) * chunk_count(mask.shape[1])):
        which, start, stop = locate(job, mask.shape[1])
        for row in range(start, stop):
            field, moduli = load(mask, (which, row, FIELD), 1), load(mask, (which, row, MODULI), 1)
            nearby = load(around, (which, row, MODULI), 1)
            inside = select((moduli, _larger(edge * nearby, least), moduli, 0.0))
            store(mask, (which, row, FIELD), select((moduli, least, field, 0.0)))
            store(mask, (which, row, MODULI), inside / _larger(nearby, dense))


@kernel
def _gain_among_holes(counter: Array, mask: Array, around: Array, dense: float, most: float) -> None:
    for job in jobs(counter, len(mask) * chunk_count(mask.shape[1])):
        which, start, stop = locate(job, mask.shape[1])
        for row in range(start, stop):
            nearby = load(around, (which, row, MODULI), 1)
            gain = _larger(nearby, dense) / _larger(nearby, 1 / most)
            raised = gain * load(mask, (which, row, MODULI), 1)
            store(mask, (which, row, MODULI), select((raised, 1.0, 1.0, raised)))
