"""HEALPix pixel arithmetic, and celestial frames. Pixels are NESTED unless a name says otherwise.

This uses ducc0 and ERFA, which import in milliseconds. healpy takes longer than most transforms.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from ducc0.healpix import Healpix_Base

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.parallel import for_each, thread_count

MAX_NSIDE = 8192  # of a whole sky, which then takes 3 GB
MAX_SPARSE_NSIDE = 2**17  # of a list of pixels: 1.6 arcseconds, the finest that surveys publish
_KEPT_ORDER_NSIDE = 256  # up to which the table for reordering is worth keeping: 6 MB
_BLOCK = 2**16  # pixels whose numbers and directions stay in the processor's cache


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


def nside_of(pixels: int, *, sparse: bool = False) -> int:
    """Give the nside of a map of that many pixels."""
    if not is_count(pixels):
        raise InputError(f"{pixels} values are not a HEALPix map, which has 12 nside^2")
    return check_nside(math.isqrt(pixels // 12), sparse=sparse)


def _grid(nside: int, nest: bool = True) -> Any:
    return Healpix_Base(nside, "NEST" if nest else "RING")


def _blocks(nside: int) -> Iterator[tuple[slice, Array]]:
    for start in range(0, count(nside), _BLOCK):
        stop = min(start + _BLOCK, count(nside))
        yield slice(start, stop), np.arange(start, stop)


def _indices(pixels: Array) -> Array:
    return np.asarray(pixels, np.int64)


def _threads(pixels: Array) -> int:
    return thread_count() if np.size(pixels) >= _BLOCK else 1


def ring_to_nest(nside: int, pixels: Array) -> Array:
    """Renumber RING pixels as NESTED."""
    return np.asarray(_grid(nside).ring2nest(_indices(pixels), _threads(pixels)))


def nest_to_ring(nside: int, pixels: Array) -> Array:
    """Renumber NESTED pixels as RING."""
    return np.asarray(_grid(nside).nest2ring(_indices(pixels), _threads(pixels)))


@functools.cache
def _order(nside: int, to_nest: bool) -> Array:
    return (nest_to_ring if to_nest else ring_to_nest)(nside, np.arange(count(nside)))


def reorder(values: Array, *, to_nest: bool) -> Array:
    """Reorder the last axis from RING to NESTED, or back."""
    nside = nside_of(values.shape[-1])
    if nside <= _KEPT_ORDER_NSIDE:
        return values.take(_order(nside, to_nest), axis=-1)
    out = np.empty(values.shape, values.dtype)

    def move(start: int) -> None:  # a run of NESTED pixels lies on few rings
        block = slice(start, min(start + _BLOCK, count(nside)))
        rings = _grid(nside).nest2ring(np.arange(block.start, block.stop))
        if to_nest:
            out[..., block] = values.take(rings, axis=-1)
        else:
            out[..., rings] = values[..., block]

    for_each(move, range(0, count(nside), _BLOCK))
    return out


def vectors(nside: int, pixels: Array) -> Array:
    """Give ``[..., 3]``: the unit vectors of pixel centres."""
    return np.asarray(_grid(nside).pix2vec(_indices(pixels)))


def directions(nside: int, *, where: Array | None = None) -> Iterator[tuple[slice, Array]]:
    """Yield runs of pixels that cover the sphere, with the unit vectors of all or some of their centres."""
    for block, pixels in _blocks(nside):
        yield block, vectors(nside, pixels if where is None else pixels[where[block]])


def tangents(directions: Array) -> Array:
    """Give ``e_theta + i e_phi``, the axes of Q and U, at unit vectors ``[..., 3]`` off the poles."""
    x, y, z = np.moveaxis(directions, -1, 0)
    radius = np.hypot(x, y)
    return np.stack([z * x - 1j * y, z * y + 1j * x, -(radius**2)], axis=-1) / radius[..., None]


def spin_phase(source: Array, target: Array) -> Array:
    """Give what multiplies Q + iU to carry it from the `tangents` `source` to the nearby ones `target`."""
    overlap = (source.conj() * target).sum(axis=-1)
    return np.asarray(np.exp(2j * np.angle(overlap)))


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
