"""Fourier transforms of 16 lines at once, for use inside kernels.

A library's transform reads and writes a whole array for each axis, and the product before it and
the modulus after it do so again. These work on a *line* that stays in the first-level cache, so
that a kernel can do all of that in one pass, and skip the frequencies where a filter is zero. On one
thread, with ducc0's transforms in their place, `WST2D` takes 2.5 times as long on 256^2 pixels, `WST3D`
2.4 times on 64^3, and `ThreePCF` 1.3 times on 256^2.

A line is float32 ``[sample, 2, lane]``: real parts, then imaginary parts.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from skyscat.arrays import Array
from skyscat.scattering.kernels.lanes import LANES, Stack, load, split, spread, store, zeros
from skyscat.scattering.kernels.runtime import allocating_helper, helper, inlined
from skyscat.work.threads import thread_count

_PIXELS_PER_THREAD = 2**16  # fewer do not repay waking a thread
_TILE = 2 * LANES  # the vectors in 16 samples


class Plan(NamedTuple):
    """How to transform a line of n samples.

    Attributes
    ----------
    radices
        The factors of n, one for each pass.
    roots
        ``[k, 2]``: exp(2 pi i k / n).
    places
        ``[k]``: where in the line frequency k must be put, for the result to be in order.

    """

    radices: Array
    roots: Array
    places: Array


@functools.lru_cache(maxsize=256)
def plan(size: int) -> Plan:
    """Plan a transform of any length. Each odd prime factor p costs p operations a sample."""
    twos = (size & -size).bit_length() - 1
    radices, rest = [2] * (twos % 2) + [4] * (twos // 2), size >> twos
    for factor in range(3, rest + 1, 2):
        while rest % factor == 0:
            radices.append(factor)
            rest //= factor
    places = np.zeros(1, np.int64)
    for radix in radices:
        places = (places[:, None] + len(places) * np.arange(radix)).ravel()
    roots = np.exp(2j * np.pi * np.arange(size) / size).astype(np.complex64)
    return Plan(np.array(radices, np.int64), roots.view(np.float32).reshape(size, 2), places)


def fast_size(least: int) -> int:
    """Give the first length from `least` that is 1, 3 or 5 times a power of two."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5))


def threads_for(array: Array) -> int:
    """Count the threads that a library's transform of `array` repays."""
    return max(min(thread_count(), array.size // _PIXELS_PER_THREAD), 1)


def padded(size: int) -> int:
    """Round up to whole vectors."""
    return -(-size // LANES) * LANES


@allocating_helper
def new_line(size: int) -> Array:
    """Allocate a line, padded to whole tiles, in which no vector straddles two cache lines."""
    count = -(-size // LANES) * LANES * 2 * LANES
    memory = np.empty(count + LANES, np.float32)
    skip = (LANES - np.int64(memory.ctypes.data) // 4 % LANES) % LANES
    return memory[skip : skip + count].reshape(-1, 2, LANES)


@inlined
def clear(line: Array) -> None:
    """Fill a line with zeros."""
    for i in range(len(line)):
        store(line, (i,), zeros(line, 2))


@inlined
def read(line: Array, i: int) -> Any:
    """Give the real and the imaginary part of a sample."""
    return split(load(line, (i,), 2), 2)


@inlined
def write(line: Array, i: int, real: Any, imag: Any) -> None:
    """Set a sample."""
    store(line, (i, 0), real)
    store(line, (i, 1), imag)


@inlined
def add(line: Array, i: int, real: Any, imag: Any) -> None:
    """Add to a sample."""
    before = read(line, i)
    write(line, i, before[0] + real, before[1] + imag)


@inlined
def _turned(line: Array, i: int, roots: Array, k: int) -> Any:
    real, imag = read(line, i)
    cos, sin = split(spread(roots, (k,), 2), 2)
    return real * cos - imag * sin, real * sin + imag * cos


@inlined
def _pass_of_two(line: Array, size: int) -> None:
    """Join single samples in pairs: it comes first, so it needs no roots."""
    for i in range(0, size, 2):
        a, b = load(line, (i,), 2), load(line, (i + 1,), 2)
        store(line, (i,), a + b)
        store(line, (i + 1,), a - b)


@inlined
def _pass_of_four(line: Array, roots: Array, span: int) -> None:
    """Join transforms of length `span` in fours."""
    groups = len(roots) // (4 * span)
    for group in range(groups):
        for j in range(span):
            i, k = 4 * span * group + j, j * groups
            ar, ai = read(line, i)
            br, bi = _turned(line, i + span, roots, k)
            cr, ci = _turned(line, i + 2 * span, roots, 2 * k)
            dr, di = _turned(line, i + 3 * span, roots, 3 * k)
            write(line, i, (ar + cr) + (br + dr), (ai + ci) + (bi + di))
            write(line, i + span, (ar - cr) - (bi - di), (ai - ci) + (br - dr))
            write(line, i + 2 * span, (ar + cr) - (br + dr), (ai + ci) - (bi + di))
            write(line, i + 3 * span, (ar - cr) + (bi - di), (ai - ci) - (br - dr))


@inlined
def _pass_of_odd(line: Array, roots: Array, span: int, radix: int, spare: Array) -> None:
    """Join `radix` transforms of length `span`. Outputs q and radix - q share their products."""
    size = len(roots)
    groups, unit = size // (radix * span), size // radix
    for group in range(groups):
        for j in range(span):
            i = radix * span * group + j
            first = whole = load(line, (i,), 2)
            for r in range(1, radix // 2 + 1):
                ar, ai = _turned(line, i + r * span, roots, r * j * groups)
                br, bi = _turned(line, i + (radix - r) * span, roots, (radix - r) * j * groups)
                write(spare, r, ar + br, ai + bi)
                write(spare, radix - r, bi - ai, ar - br)
                whole = whole + load(spare, (r,), 2)
            store(line, (i,), whole)
            for q in range(1, radix // 2 + 1):
                even, odd, k = first, zeros(line, 2), 0
                for r in range(1, radix // 2 + 1):
                    k += q * unit - (size if k + q * unit >= size else 0)
                    even = even + load(spare, (r,), 2) * spread(roots, (k, 0), 1)
                    odd = odd + load(spare, (radix - r,), 2) * spread(roots, (k, 1), 1)
                store(line, (i + q * span,), even + odd)
                store(line, (i + (radix - q) * span,), even - odd)


@helper
def transform(line: Array, plan: Plan, spare: Array) -> None:
    """Turn the amplitudes a[k], put at ``plan.places``, into the sums of a[k] exp(2 pi i k x / n).

    `spare` is a line as long as the largest radix.
    """
    span = 1
    for radix in plan.radices:
        if radix == 4:
            _pass_of_four(line, plan.roots, span)
        elif radix == 2:
            _pass_of_two(line, len(plan.roots))
        else:
            _pass_of_odd(line, plan.roots, span, radix, spare)
        span *= radix


def _transposed(_: Any, samples: Any, part: Any) -> Any:
    """Exchange samples and lanes in the real (0) or the imaginary (1) part of 16 samples."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = [builder.extract_value(args[0], 2 * i + part.literal_value) for i in range(LANES)]
        order = ir.VectorType(ir.IntType(32), LANES)
        for bit in (1, 2, 4, 8):  # exchange that bit of the row's number and of the lane's
            low = order([lane - bit + LANES if lane & bit else lane for lane in range(LANES)])
            high = order([lane + LANES if lane & bit else lane + bit for lane in range(LANES)])
            rows = [
                builder.shuffle_vector(rows[i & ~bit], rows[i | bit], high if i & bit else low)
                for i in range(LANES)
            ]
        return cgutils.pack_array(builder, rows)

    return Stack(samples.dtype, LANES)(samples, part), emit


_transposed_part: Any = intrinsic(prefer_literal=True)(_transposed)


@inlined
def transpose(line: Array, first: int, tile: Array) -> None:
    """Set ``tile[part, lane, i]`` to ``line[first + i, part, lane]``, for 16 samples."""
    store(tile, (0,), _transposed_part(load(line, (first,), _TILE), 0))
    store(tile, (1,), _transposed_part(load(line, (first,), _TILE), 1))
