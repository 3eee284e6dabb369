"""Wavelet coefficients, a tile at a time, and their moduli."""

from collections.abc import Callable

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.kernels.lanes import (
    LANES,
    WIDE_REGISTERS,
    Vectors,
    load,
    load_part,
    part_lanes,
    prefetch,
    spread,
    spread_part,
    sqrt,
    store,
    total,
    zeros,
    zeros_part,
)
from skyscat.scattering.kernels.runtime import allocating_helper, helper, inlined, jobs, kernel, run
from skyscat.scattering.kernels.tables import (
    MODULI,
    OUTPUTS,
    Patch,
    Stencil,
    chunk_count,
    fetch_ahead,
    locate,
    misalignment,
)

TILE = 16  # rows whose coefficients are held at once, in the processor's nearest caches

_Four = tuple[Vectors, Vectors, Vectors, Vectors]


def write_moduli(fields: Array, inputs: int, mask: Array, patch: Patch) -> None:
    """Write ``|x * psi_l|`` into the last channels, L for each x of the first `inputs` channels."""
    work = len(fields) * inputs * cost(patch.wavelet)
    run(_moduli, fields, inputs, mask, patch.wavelet, patch.turns, work=work)


def cost(stencil: Stencil) -> int:
    """Count the vector operations in applying a stencil to one channel."""
    return len(stencil.rows) * stencil.weights.shape[1] * stencil.weights.shape[2]


def _convolver(width: int) -> Callable[..., None]:
    """Compile a convolution of `width` channels, with its accumulators in registers.

    It takes the real parts of four filters, then their imaginary parts. Opposite taps with conjugate
    weights are added for the first, and subtracted for the second, before they are multiplied.
    """
    # One channel has too few accumulators to keep the processor busy with a part at a time.
    whole = width == 1
    start, read, repeat = (zeros, load, spread) if whole else (zeros_part, load_part, spread_part)

    @inlined
    def with_tap(
        sums: _Four, values: Vectors, weights: Array, kind: int, tap: int, outputs: tuple[int, ...], lane: int
    ) -> _Four:
        return (
            sums[0] + repeat(weights, (kind, tap, outputs[0], lane), 1) * values,
            sums[1] + repeat(weights, (kind, tap, outputs[1], lane), 1) * values,
            sums[2] + repeat(weights, (kind, tap, outputs[2], lane), 1) * values,
            sums[3] + repeat(weights, (kind, tap, outputs[3], lane), 1) * values,
        )

    @helper
    def convolve(
        field: Array, channel: int, wavelet: Stencil, entries: Array, count: int, tile: Array
    ) -> None:
        kinds, shifts, pairs = wavelet.kind, wavelet.shift, wavelet.pairs
        length, taps, weights = wavelet.length, wavelet.taps, wavelet.weights
        for i in range(count):
            entry = entries[np.uint64(i)]
            kind, shift = kinds[entry], shifts[entry]
            none, last = np.uint64(0), np.uint64(length[kind] - 1)
            for block in range(0, weights.shape[2], 2 * OUTPUTS):
                # A last block of only two filters takes their four parts at once, tap by tap.
                passes = min((weights.shape[2] - block) // OUTPUTS, 2)
                paired = np.uint64(pairs[kind] * (passes - 1))
                for first in range(block, block + passes):
                    outputs = first, first + passes, first + 2 * passes, first + 3 * passes
                    for lane in range(0, LANES, LANES if whole else part_lanes(field)):
                        nothing = start(field, width)
                        sums = nothing, nothing, nothing, nothing
                        for tap in range(paired if first == block else none):
                            near = read(field, (taps[kind, tap] + shift, channel, lane), width)
                            far = read(field, (taps[kind, last - tap] + shift, channel, lane), width)
                            sums = with_tap(sums, near + far, weights, kind, tap, outputs, lane)
                        for tap in range(none if first == block else paired):
                            near = read(field, (taps[kind, tap] + shift, channel, lane), width)
                            far = read(field, (taps[kind, last - tap] + shift, channel, lane), width)
                            sums = with_tap(sums, near - far, weights, kind, tap, outputs, lane)
                        for tap in range(paired, np.uint64(length[kind] - paired)):
                            lone = read(field, (taps[kind, tap] + shift, channel, lane), width)
                            sums = with_tap(sums, lone, weights, kind, tap, outputs, lane)
                        store(tile, (i, outputs[0], channel, lane), sums[0])
                        store(tile, (i, outputs[1], channel, lane), sums[1])
                        store(tile, (i, outputs[2], channel, lane), sums[2])
                        store(tile, (i, outputs[3], channel, lane), sums[3])

    return convolve


_MOST = 5 if WIDE_REGISTERS else 3  # channels whose accumulators fit in the registers
_convolve_most, _convolve_fewer, _convolve_one = map(_convolver, (_MOST, _MOST - 1, 1))


@helper
def convolve(field: Array, channels: int, wavelet: Stencil, entries: Array, count: int, tile: Array) -> None:
    """Set ``tile[i, output, c] = (field[:, c] * wavelet)[entries[i], output]``, for i < count."""
    channel = np.int64(0)
    while channel < channels:
        left = channels - channel
        if left > -(-left // _MOST) * (_MOST - 1):
            _convolve_most(field, channel, wavelet, entries, count, tile)
            channel += _MOST
        elif left >= _MOST - 1:
            _convolve_fewer(field, channel, wavelet, entries, count, tile)
            channel += _MOST - 1
        else:
            _convolve_one(field, channel, wavelet, entries, count, tile)
            channel += 1


@allocating_helper
def scratch(like: Array, a: int, b: int, c: int) -> Array:
    """Allocate ``[a, b, c, lane]`` zeros, aligned to a vector."""
    size = a * b * c * LANES
    memory = np.zeros(size + LANES, like.dtype)
    skip = misalignment(memory) // memory.itemsize
    return memory[skip : skip + size].reshape(a, b, c, LANES)


@kernel
def _moduli(counter: Array, fields: Array, inputs: int, mask: Array, wavelet: Stencil, turns: Array) -> None:
    orientations, filters, _ = turns.shape
    rows, first = wavelet.rows, fields.shape[2] - inputs * orientations
    tile = scratch(fields, TILE, wavelet.weights.shape[2], inputs)
    entries = np.empty(TILE, np.uint32)
    for job in jobs(counter, len(fields) * chunk_count(len(rows))):
        which, start, stop = locate(job, len(rows))
        field, plane = fields[which], which % max(len(mask), 1)
        for corner in range(start, stop, TILE):
            count = np.int64(0)
            for entry in range(corner, min(corner + TILE, stop)):
                fetch_ahead(fields, which, 0, inputs, wavelet, entry)
                later = rows[np.uint64(min(entry + TILE, len(rows) - 1))]
                for channel in range(first, field.shape[1]):
                    prefetch(field, (later, channel))
                if len(mask):
                    fetch_ahead(mask, plane, MODULI, MODULI + 1, wavelet, entry)
                if len(mask) and total(load(mask, (plane, rows[entry], MODULI), 1)) == 0:
                    for channel in range(first, field.shape[1]):
                        store(field, (rows[entry], channel), zeros(field, 1))
                else:
                    entries[count] = entry
                    count += 1
            convolve(field, inputs, wavelet, entries, count, tile)
            for i in range(count):
                for x in range(inputs):
                    for l in range(orientations):
                        re = im = zeros(field, 1)
                        for k in range(filters):
                            turn = load(turns, (l, k), 1)
                            re = re + turn * load(tile, (i, 2 * k, x), 1)
                            im = im + turn * load(tile, (i, 2 * k + 1, x), 1)
                        channel = first + x * orientations + l
                        store(field, (rows[entries[i]], channel), sqrt((re * re + im * im,)))
