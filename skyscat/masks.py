"""Masks on the sphere: weights, with 0 for missing, as a `SkyMap`."""

import math
from collections.abc import Iterable, Mapping
from typing import Protocol, SupportsFloat

import numpy as np

from skyscat import healpix
from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.healpix import check_frame, rotation
from skyscat.io.skymap import Origin, SkyMap, Spin2
from skyscat.missing import as_weights

Like = SkyMap | Spin2 | Mapping[str, SkyMap | Spin2] | int


def _grid(like: Like, frame: str | None) -> tuple[int, str | None, Array | None]:
    """Give a mask's nside and frame, and its pixels if a whole sky would be too large."""
    frame = check_frame(frame)
    if isinstance(like, Mapping) and like:
        like = next(iter(like.values()))
    sky = like.q if isinstance(like, Spin2) else like
    if isinstance(sky, SkyMap):
        return _grid_of(sky, frame)
    if not isinstance(sky, int | np.integer):
        raise InputError(f"a mask is made for a SkyMap or an nside, not for a {type(sky).__name__}")
    return healpix.check_nside(int(sky)), frame, None


def _grid_of(like: SkyMap, frame: str | None) -> tuple[int, str | None, Array | None]:
    if like.frame and frame not in (None, like.frame):
        raise InputError(f"the map's frame is {like.frame}, not {frame}")
    return like.nside, like.frame or frame, like.pixels if like.nside >= healpix.MAX_NSIDE else None


def _mask(weights: Array, nside: int, frame: str | None, pixels: Array | None) -> SkyMap:
    return SkyMap(weights, nest=True, frame=frame, pixels=pixels, nside=nside)


def _degrees(angle: SupportsFloat) -> float:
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


def galactic_cut(like: Like, degrees: float, *, frame: str | None = None) -> SkyMap:
    """Mask the Galactic latitudes ``|b| < degrees``, in a map's own frame.

    Parameters
    ----------
    like
        A map, a `Spin2`, a dict of them, or an nside.
    degrees
        A number, or an astropy angle in any unit.
    frame
        Needed unless the map has one.

    Returns
    -------
    SkyMap
        1 where the sky is kept, and 0 where it is masked.

    Examples
    --------
    >>> float(skyscat.galactic_cut(64, 30, frame="icrs").values.mean().round(2))
    0.5

    """
    nside, frame, pixels = _grid(like, frame)
    return _mask(cut_weights(nside, frame, _degrees(degrees), pixels), nside, frame, pixels)


def cut_weights(nside: int, frame: str | None, degrees: float, pixels: Array | None) -> Array:
    """Give the weights of `galactic_cut` for some pixels, or with None for all."""
    if frame is None:
        raise InputError("a Galactic cut needs the map's frame, which is not stated; give `frame=`")
    check_cut(degrees)
    pole = rotation("galactic", frame)[:, 2]
    weights = np.zeros(healpix.count(nside) if pixels is None else len(pixels), np.float32)
    for direction in (pole, -pole):
        _paint(
            weights, pixels, healpix.disc(nside, *_angles(direction), math.radians(90 - degrees) + 1e-12), 1
        )
    return weights


def _angles(direction: Array) -> tuple[float, float]:
    """Give the colatitude and the longitude of a unit vector."""
    x, y, z = direction
    return math.atan2(math.hypot(x, y), z), math.atan2(y, x) % (2 * np.pi)


def _paint(weights: Array, pixels: Array | None, runs: Array, weight: float) -> None:
    """Set the weight of the pixels whose numbers lie in `runs` ``[run, (first, end)]``."""
    for start, stop in (runs if pixels is None else np.searchsorted(pixels, runs)).tolist():
        weights[start:stop] = weight


def disc_mask(like: Like, discs: Iterable[tuple[float, float, float]], *, frame: str | None = None) -> SkyMap:
    """Mask discs (longitude, latitude, radius), in degrees in the map's own frame.

    A pixel is masked if its centre is in a disc, or if a disc's centre is in it.

    Parameters
    ----------
    like
        A map, a `Spin2`, a dict of them, or an nside.
    discs
        Each number may be an astropy angle in any unit.
    frame
        Default: the map's.

    Returns
    -------
    SkyMap
        1 where the sky is kept, and 0 where it is masked.

    Examples
    --------
    >>> float(skyscat.disc_mask(64, [(280, -33, 60)]).values.mean().round(2))
    0.75

    """
    nside, frame, pixels = _grid(like, frame)
    return _mask(disc_weights(nside, discs, pixels), nside, frame, pixels)


def disc_weights(
    nside: int, discs: Iterable[tuple[float, float, float]], pixels: Array | None, turn: Array | None = None
) -> Array:
    """Give the weights of `disc_mask` for some pixels, or with None for all. `turn` rotates the discs."""
    weights = np.ones(healpix.count(nside) if pixels is None else len(pixels), np.float32)
    for given in discs:
        longitude, latitude, radius = np.radians(check_disc(tuple(map(_degrees, given))))
        flat = np.cos(latitude) * np.exp(1j * longitude)
        direction = np.array([flat.real, flat.imag, np.sin(latitude)])
        direction = direction if turn is None else turn @ direction
        _paint(weights, pixels, healpix.disc(nside, *_angles(direction), radius), 0)
        centre = int(healpix.containing(nside, direction))
        _paint(weights, pixels, np.array([[centre, centre + 1]]), 0)
    return weights


class Framed(Protocol):
    """A map or a grid."""

    @property
    def frame(self) -> str | None:
        """Its frame, if that is known."""

    @property
    def origin(self) -> Origin | None:
        """Its file, if it was read."""


def check_frames(first: Framed, second: Framed, *, mask: bool = False) -> None:
    """Refuse two maps of which one states a frame and the other's file does not.

    What was made in memory without a frame is taken to share the other's. So is a `mask`, given
    as `first`, of a map whose frame its user stated.
    """
    if bool(first.frame) == bool(second.frame):
        return
    known, unknown = (first, second) if first.frame else (second, first)
    stated_by_user = known.origin is None or known.origin.frame_given
    if unknown.origin is None or (mask and known is second and stated_by_user):
        return
    name = unknown.origin.path
    other = "icrs" if known.frame == "galactic" else "galactic"
    raise InputError(
        f"{name}: states no frame, and is used with a map or mask that is {known.frame}; "
        f"give `frame={known.frame}` if they share it, or add its own to its name, such as :{other}"
    )


def weights_for(
    mask: SkyMap, nside: int, frame: str | None, pixels: Array | None = None, *, own_frame: str | None = None
) -> Array:
    """Bring a mask to a map's resolution and, if both frames are known, to its frame.

    A coarser pixel is missing if any part of it is, since its value holds what was masked.
    With `pixels`, only their weights are given. `own_frame` is that of a mask that states none.
    """
    own, own_frame = mask.nside, mask.frame or own_frame
    if frame and own_frame and frame != own_frame:
        weights = _rotated(as_weights(mask.values), nside, rotation(own_frame, frame))
        return weights if pixels is None else weights[pixels]
    if pixels is not None:
        return _at_pixels(mask, nside, pixels)
    weights = as_weights(mask.values)
    if own > nside:
        parts = weights.reshape(healpix.count(nside), -1)
        return np.asarray(parts.mean(axis=1) * parts.all(axis=1))
    return weights if own == nside else weights.repeat((nside // own) ** 2)


def _at_pixels(mask: SkyMap, nside: int, pixels: Array) -> Array:
    """Look up the weights of some pixels, without laying out a partial mask on the whole sky."""
    weights = as_weights(mask.listed)
    parts = max(mask.nside // nside, 1) ** 2
    wanted = pixels[:, None] * parts // max(nside // mask.nside, 1) ** 2 + np.arange(parts)
    if mask.pixels is None:
        found = weights[wanted]
    else:
        places = np.searchsorted(mask.pixels, wanted).clip(max=len(weights) - 1)
        found = np.where(mask.pixels[places] == wanted, weights[places], 0)
    return np.asarray(found.mean(axis=1) * found.all(axis=1))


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
