"""Bringing maps onto another NESTED grid: coarser, turned, or from cells of mixed sizes."""

import math

import numpy as np

from skyscat import healpix, memory
from skyscat.arrays import Array
from skyscat.errors import InputError

DEEPEST = 29  # the order at which MOC ranges are counted
_BLOCK = 2**16  # pixels whose directions stay in the processor's cache
_FIRST_UNIQ = 4 * 4 ** np.arange(DEEPEST + 2, dtype=np.uint64)


def cells_of(uniq: Array) -> tuple[Array, Array]:
    """Give the order and the NESTED number of each cell, from ``uniq = 4 * 4**order + number``."""
    if uniq.dtype.kind not in "iu" or uniq.min() < 4 or int(uniq.max()) >= int(_FIRST_UNIQ[-1]):
        raise InputError("its UNIQ column does not hold the numbers of HEALPix cells")
    uniq = uniq.astype(np.uint64)
    orders = np.searchsorted(_FIRST_UNIQ, uniq, side="right") - 1
    return orders, (uniq - _FIRST_UNIQ[orders]).astype(np.int64)


def ranges_of(orders: Array, numbers: Array) -> Array:
    """Give ``[cell, 2]``: the first pixel of the deepest order in each cell, and the first after it."""
    return np.asarray(np.c_[numbers, numbers + 1] << 2 * (DEEPEST - orders)[:, None])


def _empty_map(nside: int, value: float, dtype: type) -> Array:
    size = 3 * healpix.count(nside) * np.dtype(dtype).itemsize
    memory.require(size, f"a map of nside {nside}", "choose a lower nside")
    return np.full(healpix.count(nside), value, dtype)


def scattered(values: Array, index: Array, nside: int) -> Array:
    """Lay out the values of a partial sky, with NaN elsewhere."""
    whole = len(index) == len(values) and not (index % 1).any()
    if not whole or index.min() < 0 or index.max() >= healpix.count(nside):
        raise InputError(f"does not hold pixel numbers of nside {nside}")
    full, index = _empty_map(nside, np.nan, values.dtype.type), index.astype(np.int64)
    full[index] = 0
    if np.count_nonzero(full == 0) < len(index):
        raise InputError("lists a pixel twice")
    full[index] = values
    return full


def covered(ranges: Array, nside: int) -> Array:
    """Give 1 for the pixels that lie wholly within the union of `ranges`, and 0 for the rest."""
    if (ranges < 0).any() or (ranges > 12 * 4**DEEPEST).any() or (np.diff(ranges) < 0).any():
        raise InputError("its ranges are not those of HEALPix cells")
    starts, stops = np.sort(ranges, axis=0).T
    gaps = np.flatnonzero(starts[1:] > stops[:-1])
    size = 4**DEEPEST // nside**2
    firsts, ends = -(-np.r_[starts[:1], starts[gaps + 1]] // size), np.r_[stops[gaps], stops[-1:]] // size
    whole, steps = firsts < ends, _empty_map(nside, 0, np.float32)
    steps[firsts[whole]] = 1
    steps[ends[whole & (ends < len(steps))]] -= 1
    return np.cumsum(steps, out=steps)


def flattened(orders: Array, numbers: Array, values: Array, nside: int) -> Array:
    """Repeat large cells and average small ones by area. A pixel needs half of its area present."""
    starts, stops = np.sort(ranges_of(orders, numbers), axis=0).T
    if (starts[1:] < stops[:-1]).any():
        raise InputError("its cells overlap")
    full, target = _empty_map(nside, np.nan, np.float64), nside.bit_length() - 1
    for order in np.unique(orders[orders <= target]).tolist():
        full.reshape(12 * 4**order, -1)[numbers[orders == order]] = values[orders == order, None]
    small = (orders > target) & ~np.isnan(values)
    depths = orders[small] - target
    parents, parent = np.unique(numbers[small] >> 2 * depths, return_inverse=True)
    area, total = np.bincount(parent, 0.25**depths), np.bincount(parent, 0.25**depths * values[small])
    full[parents] = np.where(area >= 0.5, total / area, np.nan)
    return full


def resampled(ring: Array, nside: int, *, least: float = 0.5) -> Array:
    """Average a RING map of any nside over NESTED pixels, from samples on a finer grid.

    A pixel needs the share `least` of its samples present.
    """
    own = math.isqrt(len(ring) // 12)
    fine = max(2 << own.bit_length(), nside)
    each = (fine // nside) ** 2
    total, present = _empty_map(nside, 0, np.float64), _empty_map(nside, 0, np.float64)
    for block, directions in healpix.directions(fine):
        sources = healpix.containing(own, directions, nest=False)
        samples = ring[sources].reshape(-1, min(each, len(sources)))
        seen, first = ~np.isnan(samples), block.start // each
        total[first : first + len(samples)] += samples.sum(axis=1, dtype=np.float64, where=seen)
        present[first : first + len(samples)] += seen.sum(axis=1)
    return np.asarray(total / np.where(present >= least * each, present, np.nan))


def averaged(values: Array, pixels: Array | None, own: int, nside: int) -> tuple[Array, Array | None]:
    """Average a map of nside `own` down, and give its new pixels. Each needs half of its area present."""
    each = (own // nside) ** 2
    present = ~np.isnan(values)
    if pixels is None:
        parents, present = None, present.reshape(-1, each)
        count = present.sum(axis=1)
        total = values.reshape(-1, each).sum(axis=1, dtype=np.float64, where=present)
    else:
        parents, first = np.unique(pixels // each, return_index=True)
        count = np.add.reduceat(present, first, dtype=np.int64)
        total = np.add.reduceat(np.where(present, values, 0), first, dtype=np.float64)
    return total / np.where(2 * count >= each, count, np.nan), parents


def aligned_to_parents(spin: Array, pixels: Array | None, own: int, nside: int) -> Array:
    """Refer each Q + iU of a map of nside `own` to the axes of the pixel of `nside` that holds it."""
    aligned = np.empty_like(spin)
    for start in range(0, len(spin), _BLOCK):
        block = slice(start, min(start + _BLOCK, len(spin)))
        children = np.arange(block.start, block.stop) if pixels is None else pixels[block]
        source = healpix.tangents(healpix.vectors(own, children))
        target = healpix.tangents(healpix.vectors(nside, children // (own // nside) ** 2))
        aligned[block] = spin[block] * healpix.spin_phase(source, target)
    return aligned


def _interpolated(values: Array, turn: Array) -> Array:
    """Turn a NESTED map by bilinear interpolation. Complex values are Q + iU."""
    import healpy

    nside = healpix.nside_of(len(values))
    turned = np.empty_like(values)
    for block, directions in healpix.directions(nside):
        donors, weights = healpy.get_interp_weights(nside, *healpy.vec2ang(directions @ turn), nest=True)
        taken = values[donors]
        if np.iscomplexobj(values):
            source = healpix.tangents(healpix.vectors(nside, donors))
            taken = taken * healpix.spin_phase(source, healpix.tangents(directions) @ turn)
        turned[block] = (taken * weights).sum(axis=0)
    return turned


def rotated(values: Array, turn: Array) -> Array:
    """Turn a NESTED map, or one of Q + iU, by the matrix `turn`.

    Interpolation smooths. A trip there and back shows by how much, and half of that loss is added
    beforehand (back and forth error compensation; Dupont and Liu 2003).
    """
    returned = _interpolated(_interpolated(values, turn), turn.T)
    sharpened = values + np.nan_to_num(values - returned) / 2
    if not np.iscomplexobj(values):
        # Beside a bright source the correction would dig a pit, and make positive maps negative.
        lowest = np.fmin.reduce(values)
        sharpened = np.maximum(sharpened, (values + lowest) / 2)
    return _interpolated(sharpened, turn)
