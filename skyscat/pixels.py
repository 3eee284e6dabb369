"""HEALPix pixel arithmetic. Pixels are NESTED unless a name says otherwise.

This uses ducc0, which imports in milliseconds where healpy takes longer than most transforms.
"""

import math
from typing import Any

import numpy as np
from ducc0.healpix import Healpix_Base

from skyscat._typing import Array
from skyscat.errors import InputError

MAX_NSIDE = 8192


def count(nside: int) -> int:
    """Count the pixels of the sphere."""
    return 12 * nside * nside


def resolution(nside: int) -> float:
    """Give the square root of a pixel's area, in radians."""
    return math.sqrt(4 * math.pi / count(nside))


def check_nside(nside: int) -> int:
    """Return `nside` if skyscat can work at it."""
    if not isinstance(nside, int | np.integer) or nside < 1 or nside & (nside - 1):
        raise InputError(f"nside {nside} is not a power of two")
    if nside > MAX_NSIDE:
        raise InputError(f"nside {nside} is above the limit of {MAX_NSIDE}")
    return int(nside)


def nside_of(pixels: int) -> int:
    """Give the nside of a map of that many pixels."""
    nside = math.isqrt(pixels // 12)
    if not nside or count(nside) != pixels:
        raise InputError(f"{pixels} values are not a HEALPix map, which has 12 nside^2")
    return check_nside(nside)


def _grid(nside: int) -> Any:
    return Healpix_Base(nside, "NEST")


def _indices(pixels: Array) -> Array:
    return np.asarray(pixels, np.int64)


def ring_to_nest(nside: int, pixels: Array) -> Array:
    """Renumber RING pixels as NESTED."""
    return np.asarray(_grid(nside).ring2nest(_indices(pixels)))


def nest_to_ring(nside: int, pixels: Array) -> Array:
    """Renumber NESTED pixels as RING."""
    return np.asarray(_grid(nside).nest2ring(_indices(pixels)))


def reorder(values: Array, *, to_nest: bool) -> Array:
    """Reorder the last axis from RING to NESTED, or back."""
    nside = nside_of(values.shape[-1])
    source = nest_to_ring if to_nest else ring_to_nest
    out = np.empty(values.shape, values.dtype)
    for base in np.arange(12) * nside**2:
        out[..., base : base + nside**2] = values[..., source(nside, base + np.arange(nside**2))]
    return out


def vectors(nside: int, pixels: Array) -> Array:
    """Give ``[..., 3]``: the unit vectors of pixel centres."""
    return np.asarray(_grid(nside).pix2vec(_indices(pixels)))


def containing(nside: int, directions: Array) -> Array:
    """Give the pixels in which vectors ``[..., 3]`` fall."""
    return np.asarray(_grid(nside).vec2pix(directions))


def disc(nside: int, colatitude: float, longitude: float, radius: float) -> Array:
    """Give ``[run, 2]``: the ranges of pixels whose centres lie in a disc. Angles are radians."""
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
    return dict(Healpix_Base(nside, "RING").sht_info())
