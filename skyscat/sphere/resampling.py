"""Bringing maps onto another NESTED grid: coarser, turned, or from cells of mixed sizes."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.sphere import healpix
from skyscat.work import memory
from skyscat.work.threads import for_each

DEEPEST = 29  # the order at which MOC ranges are counted
_FIRST_UNIQ = 4 * 4 ** np.arange(DEEPEST + 2, dtype=np.uint64)
_CHEAP_NSIDE = 1024  # up to which a whole sky takes 50 MB, and is not worth avoiding
_LISTED_SHARE = 0.25  # of the sky, above which pixel numbers take more memory than the gaps
_STEP = healpix.BLOCK // 8  # pixels that stay in the processor's cache with four donors each
_SIDES = np.array([[[0]], [[1]]])  # the steps along two rings to the donors in the west and in the east


class Pixels(NamedTuple):
    """The values of a map, and their pixel numbers unless they fill the sky in order."""

    values: Array
    numbers: Array | None
    nside: int

    def whole(self, fill: float) -> Array:
        """Give a value for every pixel of the sphere."""
        return self.values if self.numbers is None else scattered(self.values, self.numbers, self.nside, fill)


def scattered(values: Array, numbers: Array, nside: int, fill: float = np.nan) -> Array:
    """Lay out the values of a partial sky on the whole one."""
    full = _empty_map(nside, fill, values.dtype.type)
    full[numbers] = values
    return full


def worth_listing(count: float, nside: int) -> bool:
    """Tell whether `count` pixels are better kept as a list than within a whole sky."""
    small = nside > _CHEAP_NSIDE and 0 < count < _LISTED_SHARE * healpix.count(nside)
    return small or nside > healpix.MAX_NSIDE


def _empty_map(nside: int, value: float, dtype: type) -> Array:
    size = 3 * healpix.count(healpix.check_limit(nside)) * np.dtype(dtype).itemsize
    memory.require(size, f"a map of nside {nside}", "choose a lower `nside=`")
    return np.full(healpix.count(nside), value, dtype)


def runs(firsts: Array, ends: Array) -> Array:
    """List the numbers from each of `firsts` up to its end."""
    lengths = ends - firsts
    total = int(lengths.sum())
    memory.require(4 * 8 * total, f"listing {total} pixels", "choose a lower `nside=`")
    return np.asarray(np.arange(total) + np.repeat(ends - lengths.cumsum(), lengths))


def from_uniq(uniq: Array) -> tuple[Array, Array]:
    """Give the order and the NESTED number of each cell, from ``uniq = 4 * 4**order + number``."""
    if uniq.dtype.kind not in "iu" or uniq.min() < 4 or int(uniq.max()) >= int(_FIRST_UNIQ[-1]):
        raise InputError("its UNIQ column does not hold the numbers of HEALPix cells")
    uniq = uniq.astype(np.uint64)
    orders = np.searchsorted(_FIRST_UNIQ, uniq, side="right") - 1
    return orders, (uniq - _FIRST_UNIQ[orders]).astype(np.int64)


def from_zuniq(zuniq: Array) -> tuple[Array, Array]:
    """Give the same, from ``zuniq = (2 * number + 1) * 4**(29 - order)``."""
    if zuniq.dtype.kind in "iu" and zuniq.min() > 0 and int(zuniq.max()) < 24 * 4**DEEPEST:
        zuniq = zuniq.astype(np.int64)
        zeros = np.bitwise_count((zuniq & -zuniq) - 1).astype(np.int64)
        if not (zeros % 2).any() and zeros.max() <= 2 * DEEPEST:
            return DEEPEST - zeros // 2, zuniq >> zeros + 1
    raise InputError("its zuniq numbers are not those of HEALPix cells")


def ranges_of(orders: Array, numbers: Array) -> Array:
    """Give ``[cell, 2]``: the first pixel of the deepest order in each cell, and the first after it."""
    return np.asarray(np.c_[numbers, numbers + 1] << 2 * (DEEPEST - orders)[:, None])


def covered(ranges: Array, nside: int, wanted: Array | None = None) -> Pixels:
    """Give the share of each pixel that lies within the union of `ranges`. Empty ones may not be listed.

    If some pixels are `wanted`, only those are listed.
    """
    if (ranges < 0).any() or (ranges > 12 * 4**DEEPEST).any() or (np.diff(ranges) < 0).any():
        raise InputError("its ranges are not those of HEALPix cells")
    starts, stops = np.sort(ranges, axis=0).T
    gaps = np.flatnonzero(starts[1:] > stops[:-1])
    starts, stops = np.r_[0, starts[:1], starts[gaps + 1]], np.r_[0, stops[gaps], stops[-1:]]
    size, totals = 4**DEEPEST // nside**2, np.cumsum(stops - starts)

    def area_before(pixels: Array) -> Array:
        last = starts.searchsorted(pixels * size, "right") - 1
        return np.asarray(totals[last] - (stops[last] - pixels * size).clip(0))

    def shares(pixels: Array) -> Array:
        return np.asarray((area_before(pixels + 1) - area_before(pixels)) / size, np.float32)

    if wanted is not None:
        return Pixels(shares(wanted), wanted, nside)
    ends = -(-stops // size)
    firsts = np.maximum(starts // size, np.r_[0, ends[:-1]])  # a pixel that two ranges touch is listed once
    firsts, ends = firsts[firsts < ends], ends[firsts < ends]
    if worth_listing((ends - firsts).sum(), nside):
        if not len(firsts):
            raise InputError("covers no sky")
        numbers = runs(firsts, ends)
        return Pixels(shares(numbers), numbers, nside)
    weights, rims = _empty_map(nside, 0, np.float32), np.r_[firsts, ends - 1]
    weights[firsts] = 1
    weights[ends[ends < len(weights)]] -= 1
    np.cumsum(weights, out=weights)[rims] = shares(rims)
    return Pixels(weights, None, nside)


def flattened(orders: Array, numbers: Array, values: Array, nside: int, *, as_mask: bool = False) -> Pixels:
    """Repeat large cells and average small ones by area.

    A pixel of a map needs half of its area. In a mask, what no cell covers counts as zero.
    """
    starts, stops = np.sort(ranges_of(orders, numbers), axis=0).T
    if (starts[1:] < stops[:-1]).any():
        raise InputError("its cells overlap")
    depths = orders - (nside.bit_length() - 1)
    small = (depths > 0) & ~np.isnan(values)
    parents, parent = np.unique(numbers[small] >> 2 * depths[small], return_inverse=True)
    area = np.bincount(parent, 0.25 ** depths[small])
    total = np.bincount(parent, 0.25 ** depths[small] * values[small])
    means = total if as_mask else np.where(area >= 0.5, total / area, np.nan)

    large = depths <= 0
    sizes = 4 ** -depths[large]
    if worth_listing(sizes.sum() + len(parents), nside):
        children = runs(numbers[large] * sizes, (numbers[large] + 1) * sizes)
        return Pixels(np.r_[values[large].repeat(sizes), means], np.r_[children, parents], nside)
    full = _empty_map(nside, 0 if as_mask else np.nan, np.float64)
    for order in np.unique(orders[large]).tolist():
        full.reshape(12 * 4**order, -1)[numbers[orders == order]] = values[orders == order, None]
    full[parents] = means
    return Pixels(full, None, nside)


def resampled(ring: Array, nside: int, *, least: float = 0.5) -> Pixels:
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
    return Pixels(total / np.where(present >= least * each, present, np.nan), None, nside)


def averaged(values: Array, pixels: Array | None, own: int, nside: int) -> tuple[Array, Array | None]:
    """Average a map of nside `own` down, and give its new pixels. Each needs half of its area present."""
    each = (own // nside) ** 2
    total, parents = summed(values, pixels, each)
    if pixels is None and not np.isnan(total).any():  # most maps have no gap, and need no counts
        return total / each, None
    present = ~np.isnan(values)
    total, _ = summed(np.where(present, values, 0), pixels, each)
    count, _ = summed(present, pixels, each)
    return total / np.where(2 * count >= each, count, np.nan), parents


def summed(values: Array, pixels: Array | None, each: int) -> tuple[Array, Array | None]:
    """Sum a NESTED map over pixels that hold `each` of its own, and list those if it lists any."""
    if pixels is None:
        return by_parents(lambda children: np.einsum("pc->p", children, dtype=float), values, each), None
    parents, first = np.unique(pixels // each, return_index=True)
    return np.add.reduceat(values, first, dtype=np.float64), parents


def by_parents(reduce: Callable[[Array], Array], values: Array, each: int) -> Array:
    """Give ``reduce(values.reshape(-1, each))``, which has a number for each row, on all threads."""
    children, step = values.reshape(-1, each), max(healpix.BLOCK // each, 1)
    result = np.empty(len(children), reduce(children[:1]).dtype)

    def work(start: int) -> None:
        result[start : start + step] = reduce(children[start : start + step])

    for_each(work, range(0, len(children), step))
    return result


def aligned_to_parents(spin: Array, pixels: Array | None, own: int, nside: int, first: int = 0) -> Array:
    """Refer each Q + iU of a map of nside `own` to the axes of the pixel of `nside` that holds it.

    Without `pixels`, the values are those of the pixels from `first` on.
    """

    def aligned(block: slice, children: Array) -> Array:
        source = healpix.tangents(healpix.vectors(own, children))
        target = healpix.tangents(healpix.vectors(nside, children // (own // nside) ** 2))
        return np.asarray(spin[block] * healpix.spin_phase(source, target))

    return at_pixels(aligned, range(first, first + len(spin)) if pixels is None else pixels, spin.dtype)


def at_pixels(compute: Callable[[slice, Array], Array], pixels: Array | range, dtype: DTypeLike) -> Array:
    """Give a value for each pixel. Threads `compute` blocks of them, from their places and their numbers."""
    result = np.empty(len(pixels), dtype)

    def work(start: int) -> None:
        block = slice(start, start + _STEP)
        some = pixels[block]
        result[block] = compute(block, np.arange(some.start, some.stop) if isinstance(some, range) else some)

    for_each(work, range(0, len(pixels), _STEP))
    return result


@functools.lru_cache(maxsize=1)
def _rings(nside: int) -> tuple[Array, Array, Array, Array]:
    """Give each ring's colatitude, length, first pixel and its longitude; and the same beyond each pole."""
    rings = healpix.ring_geometry(nside)
    theta, length, start, phi = (
        np.pad(rings[name], 1, "edge") for name in ("theta", "nphi", "ringstart", "phi0")
    )
    theta[[0, -1]] = -theta[0], 2 * np.pi - theta[-1]
    phi[[0, -1]] += np.pi
    return theta, length.astype(int), start.astype(int), phi


@functools.lru_cache(maxsize=1)
def _opposites(nside: int) -> tuple[Array, Array]:
    """Give the opposites of the first half; and ``[2, RING pixel]``: its NESTED number and its opposite."""
    pairs = np.array([np.arange(healpix.count(nside)), healpix.antipodes(nside)], np.int32)
    return pairs[1, : pairs.shape[1] // 2].copy(), healpix.reorder(pairs, to_nest=False)


def _donors(nside: int, directions: Array, spin: bool) -> tuple[Array, Array]:
    """Give ``[4, direction]``: two RING pixels above each direction and two below, and their weights.

    With `spin` the weights are complex, and carry Q + iU to the axes at the direction.
    """
    theta, length, start, phi = _rings(nside)
    x, y, z = directions.T
    south, above = np.modf(np.interp(np.arccos(z.clip(-1, 1)), theta, np.arange(len(theta))))
    rings = above.astype(int) + [[0], [1]]
    lengths = length.take(rings)
    along = (np.arctan2(-y, -x) + np.pi - phi.take(rings)) * (lengths / (2 * np.pi))
    before = np.floor(along)
    east, places = along - before, before.astype(int) + _SIDES
    np.remainder(places, lengths, out=places, where=(places < 0) | (places >= lengths))
    weights = np.array([1 - east, east]) * np.array([1 - south, south])
    if spin:
        # The axes turn by the step in longitude, times the sine of the latitude; and Q + iU by twice that.
        turns = np.float32((east - _SIDES) * (4 * np.pi / lengths) * z)
        weights = weights * (np.cos(turns) - 1j * np.sin(turns))
    return (places + start.take(rings)).reshape(4, -1), weights.reshape(4, -1)


def _phase_about(pole: Array, directions: Array) -> Array:
    """Give what multiplies Q + iU to refer it to the axes of a frame with another pole."""
    x, y, z = directions.T
    east, south = x * pole[1] - y * pole[0], z * (x * pole[0] + y * pole[1]) - (x**2 + y**2) * pole[2]
    return np.asarray(np.exp(-2j * np.arctan2(east, south)))


def interpolated(values: Array, pixels: Array | None, wanted: Array | None, nside: int, turn: Array) -> Array:
    """Give the `wanted` pixels of a map that is turned by bilinear interpolation. None stands for all."""
    spin = np.iscomplexobj(values)

    def stencil(numbers: Array) -> tuple[Array, Array]:
        sources = (turn.T @ healpix.vectors(nside, numbers).T).T
        donors, weights = _donors(nside, sources, spin)
        return donors, weights * _phase_about(turn[2], sources) if spin else weights

    def interpolate(_: slice, numbers: Array) -> Array:
        donors, weights = stencil(numbers)
        taken = healpix.looked_up(values, pixels, healpix.ring_to_nest(nside, donors), np.nan)
        return np.asarray((taken * weights).sum(axis=0))

    if wanted is not None:
        return at_pixels(interpolate, wanted, values.dtype)
    opposite, pairs = _opposites(nside)
    result = np.empty_like(values)

    def interpolate_opposites(start: int) -> None:  # which have opposite donors, with the same weights
        numbers = np.arange(start, min(start + _STEP, len(values) // 2))
        donors, weights = stencil(numbers)
        near, far = values.take(pairs.take(donors, axis=1))
        result[numbers] = np.einsum("dp,dp->p", near, weights)
        result[opposite[numbers]] = np.einsum("dp,dp->p", far, weights.conj())

    for_each(interpolate_opposites, range(0, len(values) // 2, _STEP))
    return result


def _turned_pixels(pixels: Array | None, nside: int, turn: Array) -> Array | None:
    """List the pixels of a partial map once it is `rotated`: those that draw only on pixels that it has."""
    if pixels is None:
        return None
    near = healpix.covering(nside, pixels, turn, nside)
    inside = ~np.isnan(interpolated(np.zeros(len(pixels), np.float32), pixels, near, nside, turn))
    if not inside.any():
        raise InputError("is too narrow to be turned into another frame; average it down with `nside=`")
    return np.asarray(near[inside])


def rotated(values: Array, pixels: Array | None, nside: int, turn: Array) -> tuple[Array, Array | None]:
    """Turn a NESTED map, or one of Q + iU, by the matrix `turn`. Give its new values and pixels.

    Interpolation smooths. A trip there and back shows by how much, and half of that loss is added
    beforehand (back and forth error compensation; Dupont and Liu 2003).
    """
    new = _turned_pixels(pixels, nside, turn)
    there = interpolated(values, pixels, new, nside, turn)
    returned = interpolated(there, new, pixels, nside, turn.T)
    sharpened = values + np.nan_to_num(values - returned) / 2
    if not np.iscomplexobj(values):
        # Beside a bright source the correction would dig a pit, and make positive maps negative.
        lowest = np.fmin.reduce(values)
        sharpened = np.maximum(sharpened, (values + lowest) / 2)
    return interpolated(sharpened, pixels, new, nside, turn), new


def zoomed(values: Array, pixels: Array | None, nside: int, centre: Array, distance: float) -> Array:
    """Shrink a NESTED map, or one of Q + iU, by the factor `distance` around the unit vector `centre`.

    The stereographic plane is scaled, which keeps shapes. The factor fades to 1 a quarter turn from the
    centre, and beyond that lies a mirror image. Beside a gap, the nearest pixel is taken.
    """

    def interpolate(_: slice, numbers: Array) -> Array:
        directions = healpix.vectors(nside, numbers)
        height = (directions @ centre)[:, None]
        plane = distance * (directions - height * centre) / (1 + abs(height))
        square = np.einsum("pi,pi->p", plane, plane)[:, None]
        sources = (2 * plane + (1 - square) * centre) / (1 + square)
        donors, weights = _donors(nside, sources, np.iscomplexobj(values))
        taken = healpix.looked_up(values, pixels, healpix.ring_to_nest(nside, donors), np.nan)
        result = np.asarray((taken * weights).sum(axis=0))
        gaps = np.flatnonzero(np.isnan(result))
        nearest = abs(weights[:, gaps]).argmax(axis=0), gaps
        result[gaps] = taken[nearest] * np.sign(weights[nearest])
        if np.iscomplexobj(values):  # Q and U keep their angle to the line from the centre
            result *= _phase_about(centre, sources)
            result = np.where(height[:, 0] < 0, result.conj(), result) / _phase_about(centre, directions)
        return result

    return at_pixels(interpolate, range(len(values)) if pixels is None else pixels, values.dtype)
