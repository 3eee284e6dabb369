"""Masks on the sphere: weights from 0 (missing) to 1, as a `SkyMap`."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from skyscat import healpix
from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.healpix import check_frame, rotation
from skyscat.io.skymap import SkyMap
from skyscat.missing import as_weights as as_weights


def _grid(like: SkyMap | int, frame: str | None) -> tuple[int, str | None]:
    frame = check_frame(frame)
    if not isinstance(like, SkyMap):
        return healpix.check_nside(like), frame
    if like.frame and frame not in (None, like.frame):
        raise InputError(f"the map's frame is {like.frame}, not {frame}")
    return like.nside, like.frame or frame


def _degrees(angle: Any) -> float:
    return float(angle.to_value("deg") if hasattr(angle, "to_value") else angle)


def check_cut(degrees: float) -> None:
    """Refuse a Galactic cut that is no latitude."""
    if not 0 <= degrees < 90:
        raise InputError(f"a Galactic cut must be from 0 to 90 degrees, not {degrees}")


def check_disc(disc: tuple[float, ...]) -> tuple[float, ...]:
    """Return `disc` if it is a longitude, a latitude and a radius in degrees."""
    if not (len(disc) == 3 and math.isfinite(disc[0]) and abs(disc[1]) <= 90 and 0 < disc[2] <= 180):
        raise InputError(
            f"the disc {disc} needs a longitude, a latitude within 90 and a radius from 0 to 180"
        )
    return disc


def galactic_cut(like: SkyMap | int, degrees: float, *, frame: str | None = None) -> SkyMap:
    """Mask the Galactic latitudes ``|b| < degrees``, in a map's own frame.

    `like` is a map, or an nside. `frame` is needed unless the map has one. `degrees` may be an
    astropy angle in any unit.
    """
    (nside, frame), degrees = _grid(like, frame), _degrees(degrees)
    if frame is None:
        raise InputError("a Galactic cut needs the map's frame, which is not stated; give --frame (frame=)")
    check_cut(degrees)
    pole, weights = rotation("galactic", frame)[:, 2], np.zeros(healpix.count(nside), np.float32)
    for x, y, z in (pole, -pole):
        centre = math.atan2(math.hypot(x, y), z), math.atan2(y, x) % (2 * np.pi)
        for start, stop in healpix.disc(nside, *centre, math.radians(90 - degrees) + 1e-12).tolist():
            weights[start:stop] = 1
    return SkyMap(weights, nest=True, frame=frame)


def disc_mask(
    like: SkyMap | int, discs: Iterable[tuple[float, float, float]], *, frame: str | None = None
) -> SkyMap:
    """Mask discs (longitude, latitude, radius), in degrees in the map's own frame.

    A pixel is masked if its centre is in a disc, or if a disc's centre is in it. Each
    number may be an astropy angle in any unit.
    """
    nside, frame = _grid(like, frame)
    weights = np.ones(healpix.count(nside), np.float32)
    for given in discs:
        disc = tuple(map(_degrees, given))
        longitude, latitude, radius = np.radians(check_disc(disc))
        for start, stop in healpix.disc(nside, np.pi / 2 - latitude, longitude % (2 * np.pi), radius):
            weights[start:stop] = 0
        flat = np.cos(latitude) * np.exp(1j * longitude)
        weights[healpix.containing(nside, np.array([flat.real, flat.imag, np.sin(latitude)]))] = 0
    return SkyMap(weights, nest=True, frame=frame)


def check_frames(mask: SkyMap, sky: SkyMap) -> None:
    """Refuse a mask and a map that were read from files, if only one of them states a frame."""
    if sky.origin is None or mask.origin is None or bool(mask.frame) == bool(sky.frame):
        return
    name = mask.origin.path
    if mask.frame:
        raise InputError(
            f"the mask {name} is {mask.frame} and the map states no frame; give --frame (frame=)"
        )
    if not sky.origin.frame_given:
        other = "icrs" if sky.frame == "galactic" else "galactic"
        advice = f"give --frame {sky.frame} if they share it, or add the mask's to its name, such as :{other}"
        raise InputError(f"the map is {sky.frame} and the mask {name} states no frame; {advice} (frame=)")


def weights_for(mask: SkyMap, nside: int, frame: str | None) -> Array:
    """Bring a mask to a map's resolution and, if both frames are known, to its frame.

    A coarser pixel is missing if any part of it is, since its value holds what was masked.
    """
    weights, own = as_weights(mask.values), mask.nside
    if frame and mask.frame and frame != mask.frame:
        return _rotated(weights, nside, rotation(mask.frame, frame))
    if own > nside:
        parts = weights.reshape(healpix.count(nside), -1)
        return np.asarray(parts.mean(axis=1) * parts.all(axis=1))
    return weights if own == nside else weights.repeat((nside // own) ** 2)


def _rotated(weights: Array, nside: int, turn: Array) -> Array:
    """Give each pixel the weight at its centre, or zero if a masked pixel's centre falls in it."""
    own = healpix.nside_of(len(weights))
    means = weights.reshape(healpix.count(nside), -1).mean(axis=1) if own > nside else weights
    turned = np.empty(healpix.count(nside), weights.dtype)
    for block, directions in healpix.directions(nside):
        turned[block] = means[healpix.containing(min(own, nside), directions @ turn)]
    for _, holes in healpix.directions(own, where=weights == 0):
        turned[healpix.containing(nside, holes @ turn.T)] = 0
    return turned
