"""The gradients of the moduli and of the sums of products.

Wavelet coefficients are computed again a tile at a time, replaced by their gradients, and spread
back over their taps. The gradient of a modulus is zero where the modulus is. Spreading adds to
the taps, so threads take turns in `sweep`.
"""

import itertools
from collections.abc import Callable

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.kernels.lanes import (
    LANES,
    Vectors,
    inner,
    load,
    load_outputs,
    load_part,
    part_lanes,
    prefetch,
    select,
    split,
    spread_part,
    sqrt,
    store,
    total,
    zeros,
    zeros_part,
)
from skyscat.scattering.kernels.products import EXTRAS, Products
from skyscat.scattering.kernels.runtime import helper, inlined, jobs, kernel, run
from skyscat.scattering.kernels.tables import (
    NEGLIGIBLE_POWER,
    TRUST,
    WEIGHTS,
    Block,
    Partition,
    Patch,
    Stencil,
    fetch_ahead,
)
from skyscat.scattering.kernels.wavelets import (
    TILE,
    Place,
    block_of,
    by_channels,
    chosen_filters,
    convolve,
    cost,
    filtered,
    scratch,
)

_Work = tuple[Array, Array, Array]  # the `matrix` and `roots` of `_fill`, and a spare vector


def write_moduli_back(fields: Array, inputs: int, patch: Patch, slopes: Array) -> None:
    """Add to the first channels of `slopes` what its last ones hold for the moduli."""
    work = 2 * len(fields) * inputs * cost(patch.wavelet)
    sweep(
        _moduli_back, patch.wavelet, block_of(patch), fields, inputs, chosen_filters(patch), slopes, work=work
    )


def add_products_back(
    fields: Array,
    mask: Array,
    patch: Patch,
    parts: Partition,
    wanted: Products,
    totals: Array,
    slopes: Array,
) -> None:
    """Add to `slopes` the gradient of the sums, each weighted by `totals` ``[map, 1, region, position]``."""
    job_of = np.full(len(patch.wavelet.rows), -1, np.int32)
    apart = parts.region.shape[1] > 1
    job_of[parts.order] = np.arange(len(parts.region)).repeat(np.diff(parts.bounds)) if apart else 0
    work = len(fields) * fields.shape[2] * (2 * cost(patch.wavelet) + 16 * len(job_of) * fields.shape[2])
    tables = patch.turns, patch.areas, patch.area_of, job_of, parts.region, wanted
    sweep(_products_back, patch.wavelet, block_of(patch), fields, mask, *tables, totals, slopes, work=work)


@inlined
def _over_root(numerator: Vectors, power: Vectors) -> Vectors:
    """Divide by the root of ``|power|``, or give zero."""
    size = select((power, 0.0, power, 0.0 - power))
    return select((size, NEGLIGIBLE_POWER, numerator / sqrt((size,)), 0.0))


@kernel
def _moduli_back(
    counter: Array,
    spans: Array,
    wavelet: Stencil,
    block: Block,
    fields: Array,
    inputs: int,
    chosen: Array,
    slopes: Array,
) -> None:
    orientations, filters, _ = chosen.shape
    rows, channels = wavelet.rows, fields.shape[2]
    new = channels - inputs * orientations
    for job in jobs(counter, len(fields) * len(spans)):
        which, span = divmod(job, len(spans))
        field, slope = fields[which], slopes[which]
        for entry in range(np.uint64(spans[span, 0]), np.uint64(spans[span, 1])):
            row, later = rows[entry], rows[np.uint64(min(int(entry) + TILE, len(rows) - 1))]
            fetch_ahead(fields, which, 0, inputs, wavelet, entry)
            fetch_ahead(slopes, which, 0, inputs, wavelet, entry)
            for channel in range(new, channels):
                prefetch(slope, (later, channel))
            for x in range(inputs):
                for k in range(0, filters, len(block)):
                    for lane in range(0, LANES, part_lanes(field)):
                        gain = zeros_part(field, block)
                        for l in range(orientations):
                            of_modulus = load_part(slope, (row, new + x * orientations + l, lane), 1)
                            gain = gain + load_part(chosen, (l, k, lane), block) * of_modulus
                        re, im = filtered(field, (entry, x, lane), (0,), wavelet, 2 * k, block)
                        gain = _over_root(gain, re * re + im * im)
                        _spread(gain * re, gain * im, slope, (entry, x, lane), wavelet, 2 * k, block)


@helper
def _weight(totals: Array, regions: Array, position: int, spare: Array) -> Vectors:
    """Give each lane the weight of one sum in its own region."""
    if len(regions) == 1:
        return zeros(spare, 1) + totals[regions[0], position]
    for lane in range(LANES):
        spare[0, 0, 0, lane] = totals[regions[lane], position]
    return load(spare, (0,), 1)


@helper
def _add(matrix: Array, k: int, a: int, b: int, re: Vectors, im: Vectors) -> None:
    block = (k * matrix.shape[1] + a) // 2
    store(matrix, (block, b, a % 2), load(matrix, (block, b, a % 2), 1) + re)
    store(matrix, (block, b, 2 + a % 2), load(matrix, (block, b, 2 + a % 2), 1) + im)


@helper
def _fill(totals: Array, regions: Array, wanted: Products, turns: Array, work: _Work) -> None:
    """Make, for each filter, the Hermitian matrix H whose product with the coefficients is their gradient.

    ``matrix[(k, a // 2), b]`` has the real parts of H[a, b] for two a, then the imaginary parts.
    ``roots[0, pair, k]`` has the weight of S1.
    """
    pairs, blocks, terms, position = wanted.pairs, wanted.blocks, wanted.terms, wanted.position
    matrix, roots, spare = work
    for term in range(len(terms)):
        l, block, entry = terms[term, 0], terms[term, 1], terms[term, 2]
        a, b = blocks[block, 0] + entry // 2, blocks[block, 1] + entry % 2
        re = _weight(totals, regions, position[2 * term], spare)
        im = _weight(totals, regions, position[2 * term + 1], spare) * terms[term, 3]
        for k in range(turns.shape[1]):
            turn = load(turns, (l, k), 1)
            _add(matrix, k, a, b, turn * turn * re, turn * im)
            _add(matrix, k, b, a, turn * turn * re, 0.0 - turn * im)
    for pair in range(len(pairs)):
        start = 2 * len(terms) + pair * (len(turns) + EXTRAS)
        for l in range(len(turns)):
            weight = _weight(totals, regions, position[start + l], spare)
            for k in range(turns.shape[1]):
                turn = load(turns, (l, k), 1)
                store(roots, (0, pair, k), load(roots, (0, pair, k), 1) + turn * turn * weight)


@inlined
def _times(
    h: tuple[Vectors, Vectors], tile: Array, place: tuple[int, int, int, int], re: Vectors, im: Vectors
) -> tuple[Vectors, Vectors]:
    """Add to a complex sum the product of `h` with a coefficient."""
    i, output, channel, lane = place
    x, y = load_part(tile, place, 1), load_part(tile, (i, output + 1, channel, lane), 1)
    return re + h[0] * x - h[1] * y, im + h[1] * x + h[0] * y


@helper
def _differentiate(
    tile: Array, count: int, channels: int, shares: Array, pairs: Array, work: _Work, out: Array
) -> None:
    """Set `out` to the gradient with respect to the coefficients in `tile`. Two rows share each load of H."""
    matrix, roots, _ = work
    for k in range(roots.shape[2]):
        for a in range(0, channels, 2):
            block = (k * tile.shape[2] + a) // 2
            for i in range(0, count, 2):
                for lane in range(0, LANES, part_lanes(tile)):
                    re = im = next_re = next_im = zeros_part(tile, 2)
                    for b in range(channels):
                        h = split(load_part(matrix, (block, b, 0, lane), 4), 2)
                        re, im = _times(h, tile, (i, 2 * k, b, lane), re, im)
                        next_re, next_im = _times(h, tile, (i + 1, 2 * k, b, lane), next_re, next_im)
                    share, next_share = split(load_part(shares, (0, 0, i, lane), 2), 2)
                    store(out, (i, 2 * k, a, lane), share * re)
                    store(out, (i, 2 * k + 1, a, lane), share * im)
                    store(out, (i + 1, 2 * k, a, lane), next_share * next_re)
                    store(out, (i + 1, 2 * k + 1, a, lane), next_share * next_im)
        for pair in range(len(pairs)):
            x, y = pairs[pair, 0], pairs[pair, 1]
            for i in range(count):
                power = load(tile, (i, 2 * k, x), 1) * load(tile, (i, 2 * k, y), 1)
                power = power + load(tile, (i, 2 * k + 1, x), 1) * load(tile, (i, 2 * k + 1, y), 1)
                slope = _over_root(0.5 * load(roots, (0, pair, k), 1) * load(shares, (0, 0, i), 1), power)
                for part in range(2 * k, 2 * k + 2):
                    store(out, (i, part, x), load(out, (i, part, x), 1) + slope * load(tile, (i, part, y), 1))
                    store(out, (i, part, y), load(out, (i, part, y), 1) + slope * load(tile, (i, part, x), 1))


@kernel
def _products_back(
    counter: Array,
    spans: Array,
    wavelet: Stencil,
    block: Block,
    fields: Array,
    mask: Array,
    turns: Array,
    areas: Array,
    area_of: Array,
    job_of: Array,
    regions: Array,
    wanted: Products,
    totals: Array,
    slopes: Array,
) -> None:
    channels, filters, outputs = fields.shape[2], turns.shape[1], wavelet.weights.shape[2]
    one, even = np.int64(1), channels + channels % 2
    tile, out = scratch(fields, TILE, outputs, even), scratch(fields, TILE, outputs, even)
    matrix = scratch(fields, filters * even // 2, even, 4)
    roots = scratch(fields, one, len(wanted.pairs), filters)
    work, shares = (matrix, roots, scratch(fields, one, one, one)), scratch(fields, one, one, TILE)
    entries, filled = np.empty(TILE, np.uint32), (-one, -one)
    for job in jobs(counter, len(fields) * len(spans)):
        which, span = divmod(job, len(spans))
        which_mask, count = which % max(len(mask), 1), np.int64(0)
        for entry in range(spans[span, 0], spans[span, 1]):
            fetch_ahead(fields, which, 0, channels, wavelet, entry)
            fetch_ahead(slopes, which, 0, channels, wavelet, entry)
            part, share = job_of[entry], load(areas, (area_of[entry],), 1)
            if len(mask):
                row = wavelet.rows[entry]
                share = (
                    share
                    * load(mask, (which_mask, row, TRUST), 1)
                    * load(mask, (which_mask, row, WEIGHTS), 1)
                )
            if part >= 0 and total(share) > 0:
                store(shares, (0, 0, count), share)
                entries[count] = entry
                count += 1
            if count == TILE or (count and (entry + 1 == spans[span, 1] or job_of[entry + 1] != part)):
                if filled[0] != which or filled[1] != part:
                    matrix.fill(0)
                    roots.fill(0)
                    _fill(totals[which, 0], regions[part], wanted, turns, work)
                    filled = np.int64(which), np.int64(part)
                convolve(fields[which], wavelet, block, entries, count, tile)
                _differentiate(tile, count, channels, shares, wanted.pairs, work, out)
                _convolve_back(slopes[which], wavelet, block, entries, count, out)
                count = np.int64(0)


_LEAST_ENTRIES = 768  # that are worth four spans
_MOST_SPANS = 64  # enough for the threads of a node


def sweep(function: Callable[..., None], stencil: Stencil, *args: object, work: int) -> None:
    """Run ``function(counter, spans, stencil, *args)`` on spans ``[span, 2]`` of the entries.

    Spans that run together share no tap, and their order does not depend on the threads.
    """
    entries = len(stencil.rows)
    count = min(4 * (entries // _LEAST_ENTRIES), _MOST_SPANS) or 1
    spans = np.array(list(itertools.pairwise(np.arange(count + 1) * entries // count)))
    rounds = _rounds(stencil, spans) if count > 1 else np.zeros(1, int)
    for turn in range(rounds.max() + 1):
        chosen = spans[rounds == turn]
        run(function, chosen, stencil, *args, work=work * len(chosen) // count)


@kernel
def _rounds(stencil: Stencil, spans: Array) -> Array:
    """Give each span the first round in which no other touches its range of rows."""
    kinds, shifts, taps = stencil.kind, stencil.shift, stencil.taps
    low, high = np.full(len(spans), 2**40), np.zeros(len(spans), np.int64)
    rounds, least, most = np.zeros(len(spans), np.int64), np.int64(0), np.int64(0)
    for span in range(len(spans)):
        for entry in range(spans[span, 0], spans[span, 1]):
            if entry == 0 or kinds[entry] != kinds[entry - 1]:
                least, most = np.int64(taps[kinds[entry]].min()), np.int64(taps[kinds[entry]].max())
            low[span] = min(low[span], least + shifts[entry])
            high[span] = max(high[span], most + shifts[entry])
        other = 0
        while other < span:
            clash = rounds[other] == rounds[span] and low[other] <= high[span] and low[span] <= high[other]
            rounds[span] += clash
            other = 0 if clash else other + 1
    return rounds


@inlined
def _spread(
    re: Vectors, im: Vectors, field: Array, at: Place, wavelet: Stencil, first: int, filters: Block
) -> None:
    """Add to `field` the transpose of `filtered`."""
    _, kinds, shifts, length, taps, weights, pairs, _ = wavelet
    entry, channel, lane = at
    kind, shift = kinds[entry], shifts[entry]
    paired, last = np.uint64(pairs[kind]), np.uint64(length[kind] - 1)
    for tap in range(np.uint64(length[kind] - paired)):
        even = inner(spread_part(weights, (kind, tap, first, lane), filters), re)
        odd = inner(spread_part(weights, (kind, tap, first + 1, lane), filters), im)
        near = taps[kind, tap] + shift, channel, lane
        store(field, near, load_part(field, near, even) + (even + odd))
        if tap < paired:
            far = taps[kind, last - tap] + shift, channel, lane
            store(field, far, load_part(field, far, even) + (even - odd))


@inlined
def _out_of_tile(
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
    re = load_outputs(tile, (i, first, channel, lane), filters, channels)
    im = load_outputs(tile, (i, first + 1, channel, lane), filters, channels)
    _spread(re, im, field, at, wavelet, first, filters)


_convolve_back = by_channels(_out_of_tile)  # adds to the field the transpose of `convolve`
