"""HEALPix pixel arithmetic, and celestial frames. Pixels are NESTED unless a name says otherwise.

This uses ducc0 and ERFA, which import in milliseconds. healpy takes longer than most transforms.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from ducc0.healpix import Healpix_Base

from skyscat.arrays import Array, same
from skyscat.errors import InputError
from skyscat.work import memory
from skyscat.work.threads import for_each, thread_count

MAX_NSIDE = 8192  # of a whole sky, which then takes 3 GB
MAX_SPARSE_NSIDE = 2**17  # of a list of pixels: 1.6 arcseconds, the finest that surveys publish
_KEPT_ORDER_NSIDE = 256  # up to which the table for reordering is worth keeping: 6 MB
BLOCK = 2**16  # pixels whose numbers and directions stay in the processor's cache


def count(nside: int) -> int:
    """Count the pixels of the sphere."""
    return 12 * nside * nside


def resolution(nside: int) -> float:
    """Give the square root of a pixel's area, in radians."""
    return math.sqrt(4 * math.pi / count(nside))


def check_nside(nside: int, *, sparse: bool = False) -> int:
    """Return `nside` if skyscat can work at it: on the whole sky or, if `sparse`, on part of it."""
    if not isinstance(nside, int | np.integer) or nside < 1 or nside & (nside - 1):
        raise InputError(f"nside {nside} is not a power of two")
    return check_limit(nside, sparse=sparse)


def check_limit(nside: int, *, sparse: bool = False) -> int:
    """Return `nside`, a power of two or not, unless it is too high."""
    limit = MAX_SPARSE_NSIDE if sparse else MAX_NSIDE
    if nside > limit:
        raise InputError(f"nside {nside} is above the limit of {limit}")
    return int(nside)


def is_count(pixels: int) -> bool:
    """Tell whether a sphere of some nside, a power of two or not, has that many pixels."""
    return pixels > 0 and count(math.isqrt(pixels // 12)) == pixels


@functools.cache  # every call asks several times, and few counts are valid
def nside_of(pixels: int, *, sparse: bool = False) -> int:
    """Give the nside of a map of that many pixels."""
    if not is_count(pixels):
        raise InputError(f"{pixels} values are not a HEALPix map, which has 12 nside^2")
    return check_nside(math.isqrt(pixels // 12), sparse=sparse)


def _grid(nside: int, nest: bool = True) -> Any:
    return Healpix_Base(nside, "NEST" if nest else "RING")


def blocks(span: range) -> list[range]:
    """Cut some pixels into runs, each within one square of `BLOCK` pixels."""
    starts = range(span.start - span.start % BLOCK, span.stop, BLOCK)
    return [range(max(start, span.start), min(start + BLOCK, span.stop)) for start in starts]


def _indices(pixels: Array) -> Array:
    return np.asarray(pixels, np.int64)


def _threads(pixels: Array) -> int:
    return thread_count() if np.size(pixels) >= BLOCK else 1


def ring_to_nest(nside: int, pixels: Array) -> Array:
    """Renumber RING pixels as NESTED."""
    return np.asarray(_grid(nside).ring2nest(_indices(pixels), _threads(pixels)))


def nest_to_ring(nside: int, pixels: Array) -> Array:
    """Renumber NESTED pixels as RING."""
    return np.asarray(_grid(nside).nest2ring(_indices(pixels), _threads(pixels)))


@functools.cache
def _order(nside: int, to_nest: bool) -> Array:
    return (nest_to_ring if to_nest else ring_to_nest)(nside, np.arange(count(nside)))


@functools.cache
def _square() -> tuple[Array, Array, Array, Array]:
    """Describe the NESTED pixels of a square of `BLOCK`, across which rings run as diagonals.

    Gives each pixel's ring and its place along that, and the first and the last pixel of each ring.
    """
    side = math.isqrt(BLOCK)
    x, y, _ = _grid(side).pix2xyf(np.arange(BLOCK)).T
    ring, place = x + y, np.minimum(x, side - 1 - y)
    in_order = np.lexsort((place, ring))
    starts = np.flatnonzero(place[in_order] == 0)
    return ring, place, in_order[starts], in_order[np.r_[starts[1:], BLOCK] - 1]


def ring_numbers(nside: int, block: range) -> Array:
    """Renumber one of the `blocks` of NESTED pixels as RING, faster than `nest_to_ring`.

    Reading and measuring a RING map of nside 1024 takes 1.36 s of one core, and 1.52 s with that.
    """
    if nside <= _KEPT_ORDER_NSIDE:
        return _order(nside, True)[block.start : block.stop]
    ring, place, firsts, lasts = _square()
    corner = block.start - block.start % BLOCK
    starts, ends = nest_to_ring(nside, corner + firsts), nest_to_ring(nside, corner + lasts)
    if (ends < starts).any():  # the square lies across longitude 0, where rings start anew
        return np.asarray(_grid(nside).nest2ring(np.arange(block.start, block.stop)))
    within = slice(block.start - corner, block.stop - corner)
    numbers = starts.take(ring[within])
    numbers += place[within]
    return np.asarray(numbers)


def ring_span(nside: int, span: range) -> range:
    """Give a range of RING pixels that holds a range of NESTED ones."""
    if len(span) == count(nside):
        return span
    square = min(nside**2, BLOCK) // 4
    southmost = np.arange(span.start // square * square, span.stop, square)
    numbers = nest_to_ring(nside, np.r_[southmost, southmost + square - 1])
    longest_ring = 4 * nside
    return range(max(numbers.min() - longest_ring, 0), min(numbers.max() + longest_ring, count(nside)))


def reorder(values: Array, *, to_nest: bool) -> Array:
    """Reorder the last axis from RING to NESTED, or back."""
    nside = nside_of(values.shape[-1])
    if nside <= _KEPT_ORDER_NSIDE:
        return values.take(_order(nside, to_nest), axis=-1)
    values, out = np.ascontiguousarray(values), np.empty(values.shape, values.dtype)

    def move(block: range) -> None:
        nested, rings = slice(block.start, block.stop), ring_numbers(nside, block)
        if to_nest:
            out[..., nested] = values.take(rings, axis=-1)
        else:
            out[..., rings] = values[..., nested]

    for_each(move, blocks(range(count(nside))))
    return out


def union(lists: Sequence[Array | None]) -> Array | None:
    """Give the pixels that any of some partial skies holds, or None if one is whole."""
    partial = [pixels for pixels in lists if pixels is not None]
    if len(partial) < len(lists):
        return None
    return functools.reduce(lambda a, b: a if same(a, b) else np.union1d(a, b), partial)


def places(pixels: Array, wanted: Array) -> Array:
    """Give the position of each `wanted` number among the sorted `pixels`, or -1 if it is not there."""
    found = pixels.searchsorted(wanted).clip(max=len(pixels) - 1)
    return np.where(pixels[found] == wanted, found, -1)


def looked_up(values: Array, pixels: Array | None, wanted: Array, outside: float) -> Array:
    """Give the `wanted` pixels of a sky that has `values` at its sorted `pixels`, or with None at all."""
    if pixels is None:
        return values.take(wanted, axis=-1)
    found = places(pixels, wanted)
    return np.where(found >= 0, values[..., found], outside)


def vectors(nside: int, pixels: Array) -> Array:
    """Give ``[..., 3]``: the unit vectors of pixel centres."""
    return np.asarray(_grid(nside).pix2vec(_indices(pixels)))


def directions(nside: int) -> Iterator[tuple[slice, Array]]:
    """Yield runs of pixels that cover the sphere, with the unit vectors of their centres."""
    for block in blocks(range(count(nside))):
        yield slice(block.start, block.stop), vectors(nside, np.arange(block.start, block.stop))


def angles(direction: Array) -> tuple[float, float]:
    """Give the colatitude and the longitude of a unit vector."""
    x, y, z = direction
    return math.atan2(math.hypot(x, y), z), math.atan2(y, x) % (2 * np.pi)


def tangents(directions: Array) -> Array:
    """Give ``e_theta + i e_phi``, the axes of Q and U, at unit vectors ``[..., 3]`` off the poles."""
    x, y, z = np.moveaxis(directions, -1, 0)
    radius = np.hypot(x, y)
    return np.stack([z * x - 1j * y, z * y + 1j * x, -(radius**2)], axis=-1) / radius[..., None]


def spin_phase(source: Array, target: Array) -> Array:
    """Give what multiplies Q + iU to carry it from the `tangents` `source` to the nearby ones `target`."""
    overlap = (source.conj() * target).sum(axis=-1)
    return np.asarray(np.exp(2j * np.angle(overlap)))


def antipodes(nside: int) -> Array:
    """Give the pixel that is opposite each pixel."""
    x, y, face = _grid(nside).pix2xyf(np.arange(nside**2)).T
    mirrored = _grid(nside).xyf2pix(np.c_[nside - 1 - y, nside - 1 - x, face])
    return np.add.outer(nside**2 * np.array([10, 11, 8, 9, 6, 7, 4, 5, 2, 3, 0, 1]), mirrored).ravel()


def containing(nside: int, directions: Array, *, nest: bool = True) -> Array:
    """Give the pixels in which vectors ``[..., 3]`` fall."""
    return np.asarray(_grid(nside, nest).vec2pix(directions))


def disc(nside: int, colatitude: float, longitude: float, radius: float) -> Array:
    """Give ``[run, 2]``: the ranges of pixels whose centres lie in a disc. Angles are radians."""
    if radius > np.pi / 2:  # ducc0 loses NESTED pixels of such a disc, so take what its opposite leaves
        rest = disc(nside, np.pi - colatitude, (longitude + np.pi) % (2 * np.pi), np.pi - radius)
        return np.r_[0, rest.ravel(), count(nside)].astype(np.int64).reshape(-1, 2)
    return np.asarray(_grid(nside).query_disc(np.array([colatitude, longitude]), radius))


def neighbours(nside: int, pixels: Array) -> Array:
    """Give ``[..., 8]``: the neighbours from south-west, clockwise; -1 where there is none."""
    return np.asarray(_grid(nside).neighbors(_indices(pixels)))


def neighbour_places(nside: int, pixels: Array | None, positions: Array) -> Array:
    """Give ``[8, position]``: where the neighbours of some values are in a sky of those `pixels`, or -1."""
    if pixels is None:
        return neighbours(nside, positions).T
    return places(pixels, neighbours(nside, pixels[positions]).T)


def lines_through(nside: int, pixels: Array, reach: int) -> Array:
    """Give ``[line, 2 * reach + 1]``: the grid's two rows through each pixel, which may bend at a face."""
    steps = [np.broadcast_to(pixels, (4, len(pixels)))]
    for _ in range(reach):
        around = neighbours(nside, steps[-1])
        steps.append(np.array([around[side, :, 2 * side] for side in range(4)]))
    rays = np.stack(steps, axis=-1).reshape(2, -1, reach + 1)
    return np.c_[rays[0, :, :0:-1], rays[1]]


def with_neighbours(nside: int, pixels: Array) -> Array:
    """List some pixels and their neighbours, in order."""
    around = np.union1d(pixels, neighbours(nside, pixels))
    return around[around >= 0]


def covering(nside: int, pixels: Array, turn: Array, other: int) -> Array:
    """List pixels of the nside `other` that cover some of `nside`, once those are turned by a matrix."""
    coarse = max(min(nside, other) // 4, 1)  # whose neighbours reach well beyond a pixel of either
    found = [
        np.unique(containing(coarse, vectors(nside, block) @ turn.T))
        for block in np.array_split(pixels, len(pixels) // BLOCK + 1)
    ]
    squares, each = with_neighbours(coarse, np.concatenate(found)), (other // coarse) ** 2
    memory.require(4 * 8 * each * len(squares), "turning it into another frame", "choose a lower `nside=`")
    return np.asarray(squares[:, None] * each + np.arange(each)).ravel()


def corners(nside: int) -> Array:
    """List the pixels that lack a neighbour, because only three base pixels meet there."""
    tips = np.unique(np.arange(12)[:, None] * nside**2 + np.arange(4) * (nside**2 - 1) // 3)
    return np.asarray(tips[(neighbours(nside, tips) < 0).any(axis=1)])


def ring_geometry(nside: int) -> dict[str, Array]:
    """Describe the rings as ducc0's harmonic transforms want them."""
    return dict(_grid(nside, nest=False).sht_info())


_ALIASES = {
    "galactic": ("g", "gal"),
    "icrs": ("c", "q", "cel", "celestial", "eq", "equ", "equatorial", "fk5", "j2000"),
    "ecliptic": ("e", "ecl", "barycentricmeanecliptic"),
}
_J2000 = 2451545.0


def frame_named(text: str) -> str | None:
    """Give "galactic", "icrs" or "ecliptic" for any of their usual names, else None."""
    word = text.strip().lower()
    return next((name for name, others in _ALIASES.items() if word in (name, *others)), None)


def check_frame(frame: str | None) -> str | None:
    """Give the standard name of a frame that a user states."""
    name = None if frame is None else frame_named(str(frame))
    if frame is not None and name is None:
        raise InputError(f"the frame must be one of {', '.join(_ALIASES)}, not {frame!r}")
    return name


@functools.cache
def rotation(source: str, target: str) -> Array:
    """Give the matrix that takes unit vectors from one frame to another."""
    if source == target:
        return np.eye(3)
    import erfa

    from_icrs = {
        "icrs": np.eye(3),
        "galactic": erfa.s2c(*erfa.icrs2g(*erfa.c2s(np.eye(3)))).T,
        "ecliptic": erfa.ecm06(_J2000, 0.0),
    }
    return np.asarray(from_icrs[target] @ from_icrs[source].T)
