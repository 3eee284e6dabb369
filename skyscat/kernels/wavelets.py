"""Wavelet moduli, and the Gram matrix of wavelet coefficients."""

from collections.abc import Callable
from typing import Any

import numpy as np

from skyscat._typing import Array
from skyscat.kernels.lanes import (
    LANES,
    load,
    outer,
    select,
    split,
    spread,
    sqrt,
    store,
    total,
    zeros,
)
from skyscat.kernels.runtime import helper, jobs, kernel, run
from skyscat.kernels.tables import CHUNK, OUTPUTS, Level, Stencil, chunk_count, locate, misalignment

TILE = 16  # rows whose coefficients are held at once, in the processor's nearest caches


def write_moduli(fields: Array, level: Level) -> None:
    """Write ``|x * psi_l|`` into the last L channels of `fields`, x being channel 0."""
    work = len(fields) * level.wavelet.taps.size * level.wavelet.weights.shape[2]
    run(_moduli, fields, level.wavelet, level.turns, work=work)


def weighted_sums(fields: Array, weight: Array, level: Level) -> tuple[Array, Array]:
    """Sum products of the wavelet coefficients of every channel, without storing them.

    `weight` is ``[map or 1, row, 1, lane]``, and zero in ghost slots.

    Returns
    -------
    gram
        ``[map, l, a, b]``: the sum of ``weight (f_a * psi_l) conj(f_b * psi_l)``.
    sums
        ``[map, L + 2]``: the sums of ``weight M_l`` for the last L channels, of ``weight``, and
        of ``(weight sum_l M_l^2)^2``.

    """
    maps, _, channels, _ = fields.shape
    wavelet, orientations = level.wavelet, len(level.turns)
    chunks = -(-len(wavelet.taps) // CHUNK)
    gram = np.empty((maps, chunks, orientations, channels, channels), np.complex128)
    sums = np.empty((maps, chunks, orientations + 2))
    work = maps * wavelet.taps.size * wavelet.weights.shape[2] * channels
    run(_gram, fields, weight, wavelet, level.turns, gram, sums, work=work)
    return gram.sum(axis=1), sums.sum(axis=1)


def _convolver(width: int) -> Callable[..., None]:
    """Compile a convolution of `width` channels, with its accumulators in registers."""
    block = OUTPUTS * width

    @helper
    def convolve(
        field: Array, channel: int, wavelet: Stencil, rows: Array, gain: Array, tile: Array
    ) -> None:
        """Set ``tile[i, output, c] = gain[i] (field[:, c] * wavelet)[rows[i], output]``."""
        taps, kinds, length, weights = wavelet
        for i in range(len(rows)):
            row = rows[i]
            kind = kinds[row]
            for output in range(0, weights.shape[2], OUTPUTS):
                sums = zeros(field, block)
                for tap in range(length[kind]):
                    values = load(field, (taps[row, tap], channel), width)
                    sums = sums + outer(spread(weights, (kind, tap, output), OUTPUTS), values)
                a, b, c, d = split(sums * load(gain, (i,), 1), OUTPUTS)
                store(tile, (i, output, channel), a)
                store(tile, (i, output + 1, channel), b)
                store(tile, (i, output + 2, channel), c)
                store(tile, (i, output + 3, channel), d)

    return convolve


_convolve_1, _convolve_4, _convolve_5 = _convolver(1), _convolver(4), _convolver(5)


@helper
def _scratch(like: Array, a: int, b: int, c: int) -> Array:
    """Allocate ``[a, b, c, lane]`` zeros, aligned to a vector."""
    size = a * b * c * LANES
    memory = np.zeros(size + LANES, like.dtype)
    skip = misalignment(memory) // memory.itemsize
    return memory[skip : skip + size].reshape(a, b, c, LANES)


@kernel
def _moduli(counter: Array, fields: Array, wavelet: Stencil, turns: Array) -> None:
    orientations, filters, _ = turns.shape
    computed, first = len(wavelet.taps), fields.shape[2] - orientations
    tile = _scratch(fields, TILE, wavelet.weights.shape[2], 1)
    rows, gain = np.empty(TILE, np.int64), np.ones((TILE, LANES), fields.dtype)
    for job in jobs(counter, len(fields) * chunk_count(computed)):
        which, start, stop = locate(job, computed)
        for corner in range(start, stop, TILE):
            count = min(TILE, stop - corner)
            for i in range(count):
                rows[i] = corner + i
            _convolve_1(fields[which], np.int64(0), wavelet, rows[:count], gain, tile)
            for i in range(count):
                for l in range(orientations):
                    re = im = zeros(fields, 1)
                    for k in range(filters):
                        turn = load(turns, (l, k), 1)
                        re = re + turn * load(tile, (i, 2 * k), 1)
                        im = im + turn * load(tile, (i, 2 * k + 1), 1)
                    store(fields, (which, corner + i, first + l), sqrt((re * re + im * im,)))


@helper
def _add_products(tile: Array, count: int, products: Array) -> None:
    """Add the tile's products to ``products[filter, block, entry]``.

    Blocks are the 2 x 2 blocks of the lower triangle, row by row; a block's entries are four
    real parts, then four imaginary parts.
    """
    for k in range(len(products)):
        block = 0
        for a in range(0, tile.shape[2], 2):
            for b in range(0, a + 1, 2):
                re = im = zeros(tile, 4)
                for i in range(count):
                    a_re, a_im = load(tile, (i, 2 * k, a), 2), load(tile, (i, 2 * k + 1, a), 2)
                    b_re, b_im = load(tile, (i, 2 * k, b), 2), load(tile, (i, 2 * k + 1, b), 2)
                    re = re + outer(a_re, b_re) + outer(a_im, b_im)
                    im = im + outer(a_im, b_re) - outer(a_re, b_im)
                store(products, (k, block, 0), load(products, (k, block, 0), 4) + re)
                store(products, (k, block, 4), load(products, (k, block, 4), 4) + im)
                block += 1


@helper
def _sum_lanes(products: Array, turns: Array, gram: Array) -> None:
    """Give each lane's products to the orientation that they stand for in ``gram[l, a, b]``."""
    for l in range(len(turns)):
        for a in range(gram.shape[1]):
            for b in range(a + 1):
                block, entry = (a // 2) * (a // 2 + 1) // 2 + b // 2, 2 * (a % 2) + b % 2
                re = im = zeros(products, 1)
                for k in range(len(products)):
                    turn = load(turns, (l, k), 1)
                    re = re + turn * turn * load(products, (k, block, entry), 1)
                    im = im + turn * load(products, (k, block, entry + 4), 1)
                real, imaginary = total(re), total(im) if a != b else 0.0
                gram[l, b, a] = complex(real, -imaginary)
                gram[l, a, b] = complex(real, imaginary)


@helper
def _sum_moduli(field: Array, weight: Array, start: int, stop: int, sums: Array) -> None:
    orientations = len(sums) - 2
    first = field.shape[1] - orientations
    for l in range(orientations):
        moduli = zeros(field, 1)
        for row in range(start, stop):
            moduli = moduli + load(weight, (row,), 1) * load(field, (row, first + l), 1)
        sums[l] = total(moduli)
    area = squares = zeros(field, 1)
    for row in range(start, stop):
        share, power = load(weight, (row,), 1), zeros(field, 1)
        for l in range(orientations):
            modulus = load(field, (row, first + l), 1)
            power = power + modulus * modulus
        # Squaring a negligible power would give denormal numbers, which are slow.
        power = select((share * power, 1e-18, share * power, 0.0))
        area, squares = area + share, squares + power * power
    sums[orientations], sums[orientations + 1] = total(area), total(squares)


@kernel
def _gram(
    counter: Array,
    fields: Array,
    weights: Array,
    wavelet: Stencil,
    turns: Array,
    gram: Array,
    sums: Array,
) -> None:
    computed, channels = len(wavelet.taps), fields.shape[2]
    blocks = (channels + 1) // 2
    tile = _scratch(fields, TILE, wavelet.weights.shape[2], 2 * blocks)
    products: Any = _scratch(fields, turns.shape[1], blocks * (blocks + 1) // 2, 8)
    rows, gain = np.empty(TILE, np.int64), np.empty((TILE, LANES), fields.dtype)
    for job in jobs(counter, len(fields) * chunk_count(computed)):
        which, start, stop = locate(job, computed)
        field, weight = fields[which], weights[which % len(weights)]
        count = np.int64(0)
        for row in range(start, stop):
            share = load(weight, (row,), 1)
            if total(share) > 0:
                rows[count] = row
                store(gain, (count,), sqrt((share,)))
                count += 1
            if count == TILE or (row == stop - 1 and count):
                channel = np.int64(0)
                while channel < channels:
                    left = channels - channel
                    if left >= 5 and left % 4:
                        _convolve_5(field, channel, wavelet, rows[:count], gain, tile)
                        channel += 5
                    elif left >= 4:
                        _convolve_4(field, channel, wavelet, rows[:count], gain, tile)
                        channel += 4
                    else:
                        _convolve_1(field, channel, wavelet, rows[:count], gain, tile)
                        channel += 1
                _add_products(tile, count, products)
                count = np.int64(0)
        _sum_lanes(products, turns, gram[which, start // CHUNK])
        _sum_moduli(field, weight, start, stop, sums[which, start // CHUNK])
        products.fill(0)
