"""Wavelet coefficients, a tile at a time, and their moduli."""

from collections.abc import Callable

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.kernels.lanes import (
    LANES,
    WIDE_REGISTERS,
    Vectors,
    inner,
    load,
    load_part,
    outer,
    part_lanes,
    prefetch,
    spread_part,
    sqrt,
    store,
    store_outputs,
    total,
    zeros,
    zeros_part,
)
from skyscat.scattering.kernels.runtime import allocating_helper, helper, inlined, jobs, kernel, run
from skyscat.scattering.kernels.tables import (
    MODULI,
    Block,
    Patch,
    Stencil,
    chunk_count,
    fetch_ahead,
    filter_block,
    locate,
    misalignment,
)

TILE = 16  # rows whose coefficients are held at once, in the processor's nearest caches
_MOST_CHANNELS = 3 if WIDE_REGISTERS else 1  # whose sums for a block of filters fit in the registers

Place = tuple[int, int, int]  # an entry of a stencil, a channel and a lane


def write_moduli(fields: Array, inputs: int, mask: Array, patch: Patch) -> None:
    """Write ``|x * psi_l|`` into the last channels, L for each x of the first `inputs` channels."""
    work = len(fields) * inputs * cost(patch.wavelet)
    run(_moduli, fields, inputs, mask, patch.wavelet, block_of(patch), chosen_filters(patch), work=work)


def block_of(patch: Patch) -> Block:
    """Give the `filter_block` of a patch's wavelets."""
    return filter_block(patch.turns.shape[1])


def cost(stencil: Stencil) -> int:
    """Count the vector operations in applying a stencil to one channel."""
    return len(stencil.rows) * stencil.weights.shape[1] * stencil.weights.shape[2]


@inlined
def filtered(
    field: Array, at: Place, channels: Block, wavelet: Stencil, first: int, filters: Block
) -> tuple[Vectors, Vectors]:
    """Give the real and imaginary parts ``[filter, channel]`` of a block of filters, from output `first`.

    Opposite taps with conjugate weights are added for the one, and subtracted for the other, before they
    are multiplied.
    """
    _, kinds, shifts, length, taps, weights, pairs, _ = wavelet
    entry, channel, lane = at
    kind, shift = kinds[entry], shifts[entry]
    paired, last = np.uint64(pairs[kind]), np.uint64(length[kind] - 1)
    re = im = outer(zeros_part(field, filters), zeros_part(field, channels))
    for tap in range(np.uint64(length[kind] - paired)):
        even = odd = near = load_part(field, (taps[kind, tap] + shift, channel, lane), channels)
        if tap < paired:
            far = load_part(field, (taps[kind, last - tap] + shift, channel, lane), channels)
            even, odd = near + far, near - far
        re = re + outer(spread_part(weights, (kind, tap, first, lane), filters), even)
        im = im + outer(spread_part(weights, (kind, tap, first + 1, lane), filters), odd)
    return re, im


@inlined
def _into_tile(
    field: Array,
    at: Place,
    channels: Block,
    wavelet: Stencil,
    first: int,
    filters: Block,
    tile: Array,
    i: int,
) -> None:
    _, channel, lane = at
    re, im = filtered(field, at, channels, wavelet, first, filters)
    store_outputs(tile, (i, first, channel, lane), filters, re)
    store_outputs(tile, (i, first + 1, channel, lane), filters, im)


def by_channels(step: Callable[..., None]) -> Callable[..., None]:
    """Compile a loop that takes a `step` for some entries, with as many channels as the registers hold.

    It finishes each entry before the next, since the processor fetches a row's channels together.
    """

    @helper
    def loop(field: Array, wavelet: Stencil, filters: Block, entries: Array, count: int, tile: Array) -> None:
        for i in range(count):
            entry = np.uint64(entries[np.uint64(i)])
            for first in range(0, tile.shape[1], 2 * len(filters)):
                for lane in range(0, LANES, part_lanes(field)):
                    for channel in range(0, field.shape[1], _MOST_CHANNELS):
                        at, left = (entry, channel, lane), min(field.shape[1] - channel, _MOST_CHANNELS)
                        if left == 3:
                            step(field, at, (0, 1, 2), wavelet, first, filters, tile, i)
                        elif left == 2:
                            step(field, at, (0, 1), wavelet, first, filters, tile, i)
                        else:
                            step(field, at, (0,), wavelet, first, filters, tile, i)

    return loop


# Sets ``tile[i, output, c] = (field[:, c] * wavelet)[entries[i], output]``, for i < count.
convolve = by_channels(_into_tile)


@allocating_helper
def scratch(like: Array, a: int, b: int, c: int) -> Array:
    """Allocate ``[a, b, c, lane]`` zeros, aligned to a vector."""
    size = a * b * c * LANES
    memory = np.zeros(size + LANES, like.dtype)
    skip = misalignment(memory) // memory.itemsize
    return memory[skip : skip + size].reshape(a, b, c, LANES)


def chosen_filters(patch: Patch) -> Array:
    """Give ``[orientation, filter, lane]``: 1 where a lane takes that orientation from that filter."""
    orientations, filters, _ = patch.turns.shape
    chosen = np.zeros((orientations, patch.wavelet.weights.shape[2] // 2, LANES), patch.turns.dtype)
    np.abs(patch.turns, out=chosen[:, :filters])
    return chosen


@kernel
def _moduli(
    counter: Array, fields: Array, inputs: int, mask: Array, wavelet: Stencil, block: Block, chosen: Array
) -> None:
    orientations, filters, _ = chosen.shape
    rows, channels = wavelet.rows, fields.shape[2]
    new = channels - inputs * orientations
    for job in jobs(counter, len(fields) * chunk_count(len(rows))):
        which, start, stop = locate(job, len(rows))
        field, plane = fields[which], which % max(len(mask), 1)
        for entry in range(np.uint64(start), np.uint64(stop)):
            row, later = rows[entry], rows[np.uint64(min(int(entry) + TILE, len(rows) - 1))]
            fetch_ahead(fields, which, 0, inputs, wavelet, entry)
            for channel in range(new, channels):
                prefetch(field, (later, channel))
            if len(mask):
                fetch_ahead(mask, plane, MODULI, MODULI + 1, wavelet, entry)
            if len(mask) and total(load(mask, (plane, row, MODULI), 1)) == 0:
                for channel in range(new, channels):
                    store(field, (row, channel), zeros(field, 1))
                continue
            for x in range(inputs):
                for k in range(0, filters, len(block)):
                    for lane in range(0, LANES, part_lanes(field)):
                        re, im = filtered(field, (entry, x, lane), (0,), wavelet, 2 * k, block)
                        moduli = sqrt((re * re + im * im,))
                        for l in range(orientations):
                            place = row, new + x * orientations + l, lane
                            modulus = inner(load_part(chosen, (l, k, lane), block), moduli)
                            store(field, place, modulus + load_part(field, place, 1) if k else modulus)
