"""Stencils with complex weights on Q + iU, and their transposes.

Q and U are the two channels of an array ``[map, row, 2, lane]``. A mirror changes the sign of U, so
a lane that holds a mirror image sees the conjugate weights.
"""

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.kernels.backward import sweep
from skyscat.scattering.kernels.lanes import Vectors, load, select, split, spread, store, total, zeros
from skyscat.scattering.kernels.runtime import helper, jobs, kernel, run
from skyscat.scattering.kernels.tables import FIELD, NEGLIGIBLE_WEIGHT, Stencil, chunk_count, locate
from skyscat.scattering.kernels.wavelets import cost


def combine(stokes: Array, mask: Array, stencil: Stencil, handedness: Array, out: Array, first: int) -> None:
    """Add ``sum(w (Q + iU))`` over each entry's taps to channels `first` and ``first + 1`` of `out`.

    The stencil's outputs are the real and imaginary parts of w. With a mask c, it is an average:
    ``sum(c w (Q + iU)) / sum(c v)``, where v is a third output. If `out` is `stokes`, the average
    replaces the unobserved pixels. `handedness` ``[1, lane]`` is -1 for mirror images, else 1.
    """
    work = 2 * len(stokes) * cost(stencil)
    run(_combine, stencil, stokes, mask, handedness, out, first, out is stokes, work=work)


def combine_back(
    stokes: Array, mask: Array, stencil: Stencil, handedness: Array, out: Array, first: int
) -> None:
    """Transpose `combine`."""
    work = 4 * len(stokes) * cost(stencil)
    sweep(_combine_back, stencil, stokes, mask, handedness, out, first, out is stokes, work=work)


@helper
def _gains(mask: Array, which: int, stencil: Stencil, entry: int, in_place: bool) -> tuple[Vectors, Vectors]:
    """Give 1 in the lanes that an entry leaves as they are, and the factor of its sum in the others."""
    kept = norm = zeros(mask, 1)
    if not len(mask):
        return kept, norm + 1.0
    plane, kind, shift = which % len(mask), stencil.kind[entry], stencil.shift[entry]
    if in_place:
        kept = select((load(mask, (plane, stencil.rows[entry], FIELD), 1), 0.0, 1.0, 0.0))
    if total(1.0 - kept) > 0:
        for tap in range(np.uint64(stencil.length[kind])):
            seen = load(mask, (plane, stencil.taps[kind, tap] + shift, FIELD), 1)
            norm = norm + spread(stencil.weights, (kind, tap, 2), 1) * seen
    return kept, select((norm, NEGLIGIBLE_WEIGHT, (1.0 - kept) / norm, 0.0))


@kernel
def _combine(
    counter: Array,
    stencil: Stencil,
    stokes: Array,
    mask: Array,
    handedness: Array,
    out: Array,
    first: int,
    in_place: bool,
) -> None:
    rows, kinds, shifts = stencil.rows, stencil.kind, stencil.shift
    length, taps, weights = stencil.length, stencil.taps, stencil.weights
    sign = load(handedness, (0,), 1)
    for job in jobs(counter, len(stokes) * chunk_count(len(rows))):
        which, start, stop = locate(job, len(rows))
        plane = which % max(len(mask), 1)
        for entry in range(start, stop):
            kind, shift = kinds[entry], shifts[entry]
            kept, gain = _gains(mask, which, stencil, entry, in_place)
            by_real = by_imaginary = zeros(stokes, 2)
            for tap in range(np.uint64(length[kind] if total(gain) > 0 else 0)):
                source = taps[kind, tap] + shift
                values = load(stokes, (which, source), 2)
                if len(mask):
                    values = values * load(mask, (plane, source, FIELD), 1)
                by_real = by_real + spread(weights, (kind, tap, 0), 1) * values
                by_imaginary = by_imaginary + spread(weights, (kind, tap, 1), 1) * values
            q, u = split(by_real, 2)
            turned_q, turned_u = split(sign * by_imaginary, 2)
            old = load(out, (which, rows[entry], first), 2)
            old_q, old_u = split(old * kept if in_place else old, 2)
            store(out, (which, rows[entry], first), old_q + gain * (q - turned_u))
            store(out, (which, rows[entry], first + 1), old_u + gain * (u + turned_q))


@kernel
def _combine_back(
    counter: Array,
    spans: Array,
    stencil: Stencil,
    stokes: Array,
    mask: Array,
    handedness: Array,
    out: Array,
    first: int,
    in_place: bool,
) -> None:
    rows, kinds, shifts = stencil.rows, stencil.kind, stencil.shift
    length, taps, weights = stencil.length, stencil.taps, stencil.weights
    sign = load(handedness, (0,), 1)
    for job in jobs(counter, len(stokes) * len(spans)):
        which, span = divmod(job, len(spans))
        plane = which % max(len(mask), 1)
        for entry in range(spans[span, 0], spans[span, 1]):
            kind, shift = kinds[entry], shifts[entry]
            kept, gain = _gains(mask, which, stencil, entry, in_place)
            slopes = load(out, (which, rows[entry], first), 2)
            if in_place:
                store(out, (which, rows[entry], first), slopes * kept)
            q, u = split(slopes * gain, 2)
            for tap in range(np.uint64(length[kind] if total(gain) > 0 else 0)):
                source = taps[kind, tap] + shift
                real = spread(weights, (kind, tap, 0), 1)
                imaginary = sign * spread(weights, (kind, tap, 1), 1)
                if len(mask):
                    seen = load(mask, (plane, source, FIELD), 1)
                    real, imaginary = real * seen, imaginary * seen
                old_q, old_u = split(load(stokes, (which, source), 2), 2)
                store(stokes, (which, source, 0), old_q + real * q + imaginary * u)
                store(stokes, (which, source, 1), old_u + real * u - imaginary * q)
