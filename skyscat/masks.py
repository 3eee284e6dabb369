"""Masks on the sphere: weights from 0 (missing) to 1, as a `SkyMap`."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from skyscat import pixels as healpix
from skyscat._typing import Array
from skyscat.errors import InputError
from skyscat.io.frames import check_frame, rotation
from skyscat.io.missing import is_missing
from skyscat.io.skymap import SkyMap

_ROUNDING = 1e-6
_BLOCK = 2**20


def as_weights(mask: Array) -> Array:
    """Check floating-point weights, and make the missing ones zero."""
    low, high = mask.min(initial=0), mask.max(initial=1)
    if low >= 0 and high <= 1:
        return mask
    mask = np.where(is_missing(mask), 0, mask)
    if mask.min() < -_ROUNDING or mask.max() > 1 + _ROUNDING:
        raise InputError(
            f"a mask must hold weights from 0 to 1, not from {mask.min():.3g} to {mask.max():.3g}"
        )
    return np.asarray(mask.clip(0, 1))


def _grid(like: SkyMap | int, frame: str | None) -> tuple[int, str | None]:
    if isinstance(like, SkyMap):
        return like.nside, like.frame or check_frame(frame)
    return healpix.check_nside(like), check_frame(frame)


def _directions(nside: int) -> Iterator[tuple[slice, Array]]:
    for start in range(0, healpix.count(nside), _BLOCK):
        stop = min(start + _BLOCK, healpix.count(nside))
        yield slice(start, stop), healpix.vectors(nside, np.arange(start, stop))


def galactic_cut(like: SkyMap | int, degrees: float, *, frame: str | None = None) -> SkyMap:
    """Mask the Galactic latitudes ``|b| < degrees``, in a map's own frame.

    `like` is a map, or an nside. `frame` is needed unless the map has one.
    """
    nside, frame = _grid(like, frame)
    if frame is None:
        raise InputError("a Galactic cut needs the map's frame, which is not stated; give --frame (frame=)")
    if not 0 <= degrees < 90:
        raise InputError(f"a Galactic cut must be from 0 to 90 degrees, not {degrees}")
    pole, weights = rotation("galactic", frame)[:, 2], np.empty(healpix.count(nside), np.float32)
    for block, directions in _directions(nside):
        weights[block] = abs(directions @ pole) >= math.sin(math.radians(degrees)) - 1e-12
    return SkyMap(weights, nest=True, frame=frame)


def disc_mask(
    like: SkyMap | int, discs: Iterable[tuple[float, float, float]], *, frame: str | None = None
) -> SkyMap:
    """Mask discs (longitude, latitude, radius), in degrees in the map's own frame.

    A pixel is masked if its centre is in a disc, or if a disc's centre is in it.
    """
    nside, frame = _grid(like, frame)
    weights = np.ones(healpix.count(nside), np.float32)
    for disc in discs:
        longitude, latitude, radius = np.radians(disc)
        if not (math.isfinite(longitude) and abs(disc[1]) <= 90 and 0 < disc[2] <= 180):
            raise InputError(
                f"the disc {tuple(disc)} needs a latitude within 90 degrees and a radius from 0 to 180"
            )
        for start, stop in healpix.disc(nside, np.pi / 2 - latitude, longitude % (2 * np.pi), radius):
            weights[start:stop] = 0
        flat = np.cos(latitude) * np.exp(1j * longitude)
        weights[healpix.containing(nside, np.array([flat.real, flat.imag, np.sin(latitude)]))] = 0
    return SkyMap(weights, nest=True, frame=frame)


def weights_for(mask: SkyMap, nside: int, frame: str | None) -> Array:
    """Bring a mask to a map's resolution and, if both frames are known, to its frame.

    A coarser pixel is missing if any part of it is, since its value holds what was masked.
    """
    weights, own = as_weights(mask.values), mask.nside
    if own > nside:
        weights, own = _coarsened(weights, nside), nside
    if frame and mask.frame and frame != mask.frame:
        # Each pixel looks up its four quarters, so that no hole falls between two pixels.
        turn, turned = rotation(frame, mask.frame), np.empty(healpix.count(nside), weights.dtype)
        for block, directions in _directions(2 * nside):
            quarters = weights[healpix.containing(own, directions @ turn.T)].reshape(-1, 4)
            turned[block.start // 4 : block.stop // 4] = quarters.mean(axis=1) * quarters.all(axis=1)
        return turned
    return weights if own == nside else weights.repeat((nside // own) ** 2)


def _coarsened(weights: Array, nside: int) -> Array:
    parts = weights.reshape(healpix.count(nside), -1)
    return np.asarray(parts.mean(axis=1) * parts.all(axis=1))
