"""Weighted sums of products of wavelet coefficients, which are never stored."""

import math
from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.kernels.lanes import (
    LANES,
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
from skyscat.kernels.runtime import frozen, helper, jobs, kernel, run
from skyscat.kernels.tables import CHUNK, TRUST, WEIGHTS, Partition, Patch, Stencil
from skyscat.kernels.wavelets import TILE, convolve, cost, scratch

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
    fields: Array, cover: Array, patch: Patch, parts: Partition, wanted: Products, totals: Array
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
        tables = patch.wavelet, patch.turns, patch.areas, patch.area_of, some, wanted
        run(_sum, fields, cover, *tables, sums, work=work * len(some.region) // count)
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
def _add_roots(count: int, gain: Array, pairs: Array, work: Any, plane: int, k: int) -> None:
    """Add filter k of a scaled tile to each pair's sum for S1, and to its power in each row."""
    scaled, power, _, roots, used = work
    for pair in range(len(pairs)):
        x, y = pairs[pair, 0], pairs[pair, 1]
        root = zeros(scaled, 1)
        for i in range(count):
            p = load(scaled, (i, 0, x), 1) * load(scaled, (i, 0, y), 1)
            p = p + load(scaled, (i, 1, x), 1) * load(scaled, (i, 1, y), 1)
            r = sqrt((p,))
            root = root + load(gain, (0, i, plane), 1) * r
            store(power, (0, pair, i), load(power, (0, pair, i), 1) + r * r * load(used, (0, 0, k), 1))
        store(roots, (plane, pair, k), load(roots, (plane, pair, k), 1) + root)


@helper
def _add_extras(count: int, gain: Array, work: Any, plane: int) -> None:
    """Add the powers of a tile's rows to each pair's extras, and clear them."""
    _, power, _, roots, _ = work
    start = roots.shape[2] - EXTRAS
    for pair in range(roots.shape[1]):
        area, first, second = split(load(roots, (plane, pair, start), EXTRAS), EXTRAS)
        for i in range(count):
            factor, p = load(gain, (0, i, plane), 1), load(power, (0, pair, i), 1)
            store(power, (0, pair, i), zeros(power, 1))
            # Squaring a negligible power would give denormal numbers, which are slow.
            p = select((p, 1e-18, p, 0.0))
            area, first, second = area + factor * factor, first + p, second + p * p
        store(roots, (plane, pair, start), area)
        store(roots, (plane, pair, start + 1), first)
        store(roots, (plane, pair, start + 2), second)


@helper
def _add_tile(tile: Array, count: int, gain: Array, wanted: Products, work: Any, plane: int) -> None:
    """Add a tile, times ``gain[i, plane]``, to the running sums of one weighting.

    A block's entries in ``products[plane, filter, block]`` are four real parts, then four
    imaginary parts. ``roots[plane, pair]`` has the sum for S1 of each filter, then the extras.
    ``used[0, 0, filter]`` is 1 in the lanes where the filter is one of the orientations.
    """
    scaled, _, products, _, _ = work
    blocks = wanted.blocks
    for k in range(products.shape[1] // len(blocks)):
        for i in range(count):
            factor = load(gain, (0, i, plane), 1)
            for c in range(0, tile.shape[2], 2):
                store(scaled, (i, 0, c), factor * load(tile, (i, 2 * k, c), 2))
                store(scaled, (i, 1, c), factor * load(tile, (i, 2 * k + 1, c), 2))
        _add_roots(count, gain, wanted.pairs, work, plane, k)
        for block in range(len(blocks)):
            a, b, slot = blocks[block, 0], blocks[block, 1], k * len(blocks) + block
            for lane in range(0, LANES, part_lanes(tile)):
                re = load_part(products, (plane, slot, 0, lane), 4)
                im = load_part(products, (plane, slot, 4, lane), 4)
                for i in range(count):
                    a_re, b_re = load_part(scaled, (i, 0, a, lane), 2), load_part(scaled, (i, 0, b, lane), 2)
                    a_im = load_part(scaled, (i, 1, a, lane), 2)
                    re, im = re + outer(a_re, b_re), im + outer(a_im, b_re)
                    b_im = load_part(scaled, (i, 1, b, lane), 2)
                    re, im = re + outer(a_im, b_im), im - outer(a_re, b_im)
                store(products, (plane, slot, 0, lane), re)
                store(products, (plane, slot, 4, lane), im)
    _add_extras(count, gain, work, plane)


@helper
def _deposit(sums: Array, plane: int, index: int, vector: Any) -> None:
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
    cover: Array,
    wavelet: Stencil,
    turns: Array,
    areas: Array,
    area_of: Array,
    parts: Partition,
    wanted: Products,
    sums: Array,
) -> None:
    order, bounds, _ = parts
    pairs, blocks, terms, _ = wanted
    channels, filters, planes = fields.shape[2], turns.shape[1], sums.shape[2]
    one, even = np.int64(1), channels + channels % 2
    tile, gain = scratch(fields, TILE, wavelet.weights.shape[2], even), scratch(fields, one, TILE, planes)
    products = scratch(fields, planes, filters * len(blocks), 8)
    roots = scratch(fields, planes, len(pairs), filters + EXTRAS)
    used = scratch(fields, one, one, filters)
    for l, k, lane in np.ndindex(turns.shape):
        used[0, 0, k, lane] += abs(turns[l, k, lane])
    work = scratch(fields, TILE, 2, even), scratch(fields, one, len(pairs), TILE), products, roots, used
    entries = np.empty(TILE, np.uint32)
    for job in jobs(counter, len(fields) * sums.shape[1]):
        which, part = divmod(job, sums.shape[1])
        field, mask, out = fields[which], which % max(len(cover), 1), sums[which, part]
        out.fill(0)
        count = pending = np.int64(0)
        for index in range(bounds[part], bounds[part + 1]):
            entry, last = order[index], index == bounds[part + 1] - 1
            share = load(areas, (area_of[entry],), 1)
            if len(cover):
                share = share * load(cover, (mask, wavelet.rows[entry], TRUST), 1)
            if total(share) > 0:
                for plane in range(planes):
                    weight = share
                    if len(cover):
                        weight = weight * load(cover, (mask, wavelet.rows[entry], WEIGHTS + plane), 1)
                    store(gain, (0, count, plane), sqrt((weight,)))
                entries[count] = entry
                count += 1
            if count == TILE or (last and count):
                convolve(field, channels, wavelet, entries, count, tile)
                for plane in range(planes):
                    _add_tile(tile, count, gain, wanted, work, plane)
                count, pending = np.int64(0), pending + count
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
