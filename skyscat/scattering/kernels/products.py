"""Weighted sums of products of wavelet coefficients, which are never stored."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.kernels.lanes import (
    LANES,
    Vectors,
    accumulate,
    load,
    load_part,
    outer,
    part_lanes,
    select,
    split,
    sqrt,
    store,
    total,
    zeros,
)
from skyscat.scattering.kernels.runtime import frozen, helper, inlined, jobs, kernel, run
from skyscat.scattering.kernels.tables import (
    CHUNK,
    TRUST,
    WEIGHTS,
    Block,
    Partition,
    Patch,
    Stencil,
    fetch_ahead,
)
from skyscat.scattering.kernels.wavelets import TILE, block_of, convolve, cost, scratch

EXTRAS = 3  # sums that follow those of S1: of the weight w, of w P, and of (w P)^2

_RUN = 2**16  # values in one job of `root_product`
_MOST_SUMS = 2**22  # held at once for a map; small regions make many jobs, each with sums of its own
_LEAST_JOBS = 32  # run at once even so, to keep threads busy


class Products(NamedTuple):
    """Which products to sum, and where to put them; see `products_of`."""

    pairs: Array
    blocks: Array
    terms: Array
    position: Array


def products_of(pairs: Array, l: Array, a: Array, b: Array, position: Array) -> Products:
    """Ask for the sums of ``w (f_a * psi_l) conj(f_b * psi_l)``, for channels a and b.

    `position` gives the place in the totals of the real and imaginary part of each. It goes on,
    for each of the `pairs` ``[pair, 2]`` of channels, with the places of the sums of ``w r(p_l)``
    for each orientation and of the `EXTRAS`. Here r is the signed square root, p_l the real part
    of the pair's product, and P the sum of |p_l| over orientations.
    """
    high, low = np.maximum(a, b), np.minimum(a, b)
    # Products are taken in 2 x 2 blocks of channels, which halves the loads.
    blocks, block = np.unique(np.c_[high // 2 * 2, low // 2 * 2], axis=0, return_inverse=True)
    terms = np.c_[l, block, 2 * (high % 2) + low % 2, np.sign(a - b)]
    return Products(*(np.ascontiguousarray(table, np.int32) for table in (pairs, blocks, terms, position)))


def add_products(
    fields: Array, mask: Array, patch: Patch, parts: Partition, wanted: Products, totals: Array
) -> None:
    """Add the patch's sums to `totals` ``[map, weighting, region, position]``."""
    maps, weightings = totals.shape[:2]
    count, width = parts.region.shape
    each = weightings, len(wanted.position), width
    step = max(_MOST_SUMS // math.prod(each), _LEAST_JOBS)
    work = maps * (cost(patch.wavelet) * fields.shape[2] + 4 * count * len(wanted.position))
    for first in range(0, count, step):
        some = Partition(parts.order, parts.bounds[first : first + step + 1], parts.region[first:][:step])
        sums = np.empty((maps, len(some.region), *each))
        tables = patch.wavelet, block_of(patch), patch.turns, patch.areas, patch.area_of, some, wanted
        run(_sum, fields, mask, *tables, sums, work=work * len(some.region) // count)
        _collect(sums, some.region, wanted.position, totals)


def root_product(x: Array, y: Array) -> Array:
    """Give ``sign(x y) sqrt|x y|`` in float64, for two arrays of one shape."""
    out = np.empty(x.shape)
    run(_root_product, frozen(x).ravel(), frozen(y).ravel(), out.ravel(), work=out.size)
    return out


@kernel
def _root_product(counter: Array, x: Array, y: Array, out: Array) -> None:
    for job in jobs(counter, len(out) // _RUN + 1):
        for i in range(np.uint64(job * _RUN), np.uint64(min((job + 1) * _RUN, len(out)))):
            product = np.float64(x[i]) * np.float64(y[i])
            out[i] = np.copysign(np.sqrt(abs(product)), product)


@helper
def _scale(tile: Array, count: int, gain: Array, in_place: bool, out: Array) -> None:
    """Multiply a tile's rows by ``gain[0, i]``. In place, those whose gain is 1 are left alone."""
    for i in range(count):
        factor = load(gain, (0, i), 1)
        if not in_place or total((factor - 1.0) * (factor - 1.0)) > 0:
            for output in range(tile.shape[1]):
                for channel in range(0, tile.shape[2], 2):
                    store(out, (i, output, channel), factor * load(tile, (i, output, channel), 2))


@helper
def _add_roots(scaled: Array, count: int, gain: Array, pairs: Array, used: Array, roots: Array) -> None:
    """Add a scaled tile to ``roots[pair]``: the sum for S1 of each filter, then the extras.

    ``gain[0, i]`` is what row i was scaled by. ``used[filter]`` is 1 in the lanes where the filter is
    one of the orientations.
    """
    filters = len(used)
    for pair in range(len(pairs)):
        x, y = pairs[pair, 0], pairs[pair, 1]
        area, first, second = split(load(roots, (pair, filters), EXTRAS), EXTRAS)
        for i in range(count):
            factor, power = load(gain, (0, i), 1), zeros(scaled, 1)
            for k in range(filters):
                product = load(scaled, (i, 2 * k, x), 1) * load(scaled, (i, 2 * k, y), 1)
                product = product + load(scaled, (i, 2 * k + 1, x), 1) * load(scaled, (i, 2 * k + 1, y), 1)
                root = sqrt((product,))
                store(roots, (pair, k), load(roots, (pair, k), 1) + factor * root)
                power = power + root * root * load(used, (k,), 1)
            # Squaring a negligible power would give denormal numbers, which are slow.
            power = select((power, 1e-18, power, 0.0))
            area, first, second = area + factor * factor, first + power, second + power * power
        store(roots, (pair, filters), area)
        store(roots, (pair, filters + 1), first)
        store(roots, (pair, filters + 2), second)


def _block_adder(height: int) -> Callable[..., None]:
    """Compile the products of `height` channels from a with two from b, for filter k of a scaled tile.

    A block's `sums` are four real parts, then four imaginary parts.
    """
    size = 2 * height

    @inlined
    def add_block(scaled: Array, count: int, k: int, a: int, b: int, sums: Array) -> None:
        for lane in range(0, LANES, part_lanes(scaled)):
            re, im = load_part(sums, (0, lane), size), load_part(sums, (4, lane), size)
            for i in range(count):
                a_re = load_part(scaled, (i, 2 * k, a, lane), height)
                a_im = load_part(scaled, (i, 2 * k + 1, a, lane), height)
                b_re = load_part(scaled, (i, 2 * k, b, lane), 2)
                re, im = re + outer(a_re, b_re), im + outer(a_im, b_re)
                b_im = load_part(scaled, (i, 2 * k + 1, b, lane), 2)
                re, im = re + outer(a_im, b_im), im - outer(a_re, b_im)
            store(sums, (0, lane), re)
            store(sums, (4, lane), im)

    return add_block


_add_block, _add_half_block = _block_adder(2), _block_adder(1)


@inlined
def _add_diagonal_block(scaled: Array, count: int, k: int, a: int, sums: Array) -> None:
    """Do the same for two channels with themselves: their powers are real, and they have one cross."""
    for lane in range(0, LANES, part_lanes(scaled)):
        power_p, _, cross_re, power_q = split(load_part(sums, (0, lane), 4), 4)
        cross_im = load_part(sums, (6, lane), 1)
        for i in range(count):
            p_re, q_re = split(load_part(scaled, (i, 2 * k, a, lane), 2), 2)
            p_im, q_im = split(load_part(scaled, (i, 2 * k + 1, a, lane), 2), 2)
            power_p, power_q = power_p + p_re * p_re + p_im * p_im, power_q + q_re * q_re + q_im * q_im
            cross_re, cross_im = cross_re + q_re * p_re + q_im * p_im, cross_im + q_im * p_re - q_re * p_im
        store(sums, (0, lane), power_p)
        store(sums, (2, lane), cross_re)
        store(sums, (3, lane), power_q)
        store(sums, (6, lane), cross_im)


@helper
def _add_blocks(scaled: Array, count: int, channels: int, blocks: Array, products: Array) -> None:
    """Add a scaled tile to the running sums ``products[(filter, block)]``."""
    for k in range(len(products) // len(blocks)):
        for block in range(len(blocks)):
            a, b, sums = blocks[block, 0], blocks[block, 1], products[k * len(blocks) + block]
            if a == b:
                _add_diagonal_block(scaled, count, k, a, sums)
            elif a + 1 == channels:
                _add_half_block(scaled, count, k, a, b, sums)
            else:
                _add_block(scaled, count, k, a, b, sums)


@helper
def _deposit(sums: Array, plane: int, index: int, vector: Vectors) -> None:
    if sums.shape[2] == LANES:
        accumulate(sums, (plane, index), vector)
    else:
        sums[plane, np.uint64(index), 0] += total(vector)


@helper
def _flush(products: Array, roots: Array, turns: Array, terms: Array, sums: Array) -> None:
    """Move the running sums to float64, giving each lane's to the orientation they stand for."""
    orientations, filters, _ = turns.shape
    blocks = products.shape[1] // filters
    for plane in range(len(sums)):
        for term in range(len(terms)):
            l, block, entry = terms[term, 0], terms[term, 1], terms[term, 2]
            re = im = zeros(products, 1)
            for k in range(filters):
                turn = load(turns, (l, k), 1)
                re = re + turn * turn * load(products, (plane, k * blocks + block, entry), 1)
                im = im + turn * load(products, (plane, k * blocks + block, entry + 4), 1)
            _deposit(sums, plane, 2 * term, re)
            _deposit(sums, plane, 2 * term + 1, im * terms[term, 3])
        for pair in range(roots.shape[1]):
            start = 2 * len(terms) + pair * (orientations + EXTRAS)
            for l in range(orientations):
                root = zeros(products, 1)
                for k in range(filters):
                    turn = load(turns, (l, k), 1)
                    root = root + turn * turn * load(roots, (plane, pair, k), 1)
                _deposit(sums, plane, start + l, root)
            for i in range(EXTRAS):
                _deposit(sums, plane, start + orientations + i, load(roots, (plane, pair, filters + i), 1))


@kernel
def _sum(
    counter: Array,
    fields: Array,
    mask: Array,
    wavelet: Stencil,
    block: Block,
    turns: Array,
    areas: Array,
    area_of: Array,
    parts: Partition,
    wanted: Products,
    sums: Array,
) -> None:
    order, bounds = parts.order, parts.bounds
    pairs, blocks, terms = wanted.pairs, wanted.blocks, wanted.terms
    channels, filters, planes = fields.shape[2], turns.shape[1], sums.shape[2]
    one, even = np.int64(1), channels + channels % 2
    tile, gain = scratch(fields, TILE, wavelet.weights.shape[2], even), scratch(fields, planes, one, TILE)
    scaled = tile if planes == 1 else scratch(fields, TILE, wavelet.weights.shape[2], even)
    products = scratch(fields, planes, filters * len(blocks), 8)
    roots = scratch(fields, planes, len(pairs), filters + EXTRAS)
    used = scratch(fields, one, one, filters)[0, 0]
    for l, k, lane in np.ndindex(turns.shape):
        used[k, lane] += abs(turns[l, k, lane])
    entries = np.empty(TILE, np.uint32)
    for job in jobs(counter, len(fields) * sums.shape[1]):
        which, part = divmod(job, sums.shape[1])
        field, out = fields[which], sums[which, part]
        which_mask = which % max(len(mask), 1)
        out.fill(0)
        count = pending = np.int64(0)
        for index in range(bounds[part], bounds[part + 1]):
            entry, last = order[index], index == bounds[part + 1] - 1
            fetch_ahead(fields, which, 0, channels, wavelet, entry)
            share = load(areas, (area_of[entry],), 1)
            if len(mask):
                fetch_ahead(mask, which_mask, TRUST, mask.shape[2], wavelet, entry)
                share = share * load(mask, (which_mask, wavelet.rows[entry], TRUST), 1)
            if total(share) > 0:
                for plane in range(planes):
                    weight = share
                    if len(mask):
                        weight = weight * load(mask, (which_mask, wavelet.rows[entry], WEIGHTS + plane), 1)
                    store(gain, (plane, 0, count), sqrt((weight,)))
                entries[count] = entry
                count += 1
            if count == TILE or (last and count):
                convolve(field, wavelet, block, entries, count, tile)
                for plane in range(planes):
                    _scale(tile, count, gain[plane], planes == 1, scaled)
                    _add_roots(scaled, count, gain[plane], pairs, used, roots[plane])
                    _add_blocks(scaled, count, channels, blocks, products[plane])
                pending += count
                count = np.int64(0)
            if pending >= CHUNK or (last and pending):
                _flush(products, roots, turns, terms, out)
                products.fill(0)
                roots.fill(0)
                pending = np.int64(0)


@kernel
def _collect(sums: Array, regions: Array, position: Array, totals: Array) -> None:
    """Add the jobs' sums in their own order, so that threads leave no trace in the result."""
    for which in range(len(sums)):
        for job in range(sums.shape[1]):
            for plane in range(sums.shape[2]):
                for corner in range(0, len(position), CHUNK):
                    for lane in range(sums.shape[4]):
                        region = np.uint32(regions[job, lane])
                        for i in range(corner, min(corner + CHUNK, len(position))):
                            value = sums[which, job, plane, np.uint64(i), lane]
                            totals[which, plane, region, np.uint32(position[i])] += value
