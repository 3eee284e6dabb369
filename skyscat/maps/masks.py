"""Masks on the sphere: weights, with 0 for missing, as a `SkyMap`."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol, SupportsFloat

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.maps.missing import as_weights
from skyscat.maps.skymap import Origin, SkyMap, Spin2
from skyscat.sphere import healpix, resampling
from skyscat.sphere.healpix import check_frame, rotation
from skyscat.sphere.resampling import Pixels
from skyscat.work.threads import by_blocks, for_each

Like = SkyMap | Spin2 | Mapping[str, SkyMap | Spin2] | int

_RUNS = 1024  # of pixels, that a thread paints at a time


def _grid(like: Like, frame: str | None) -> tuple[int, str | None, Array | None]:
    """Give a mask's nside and frame, and its pixels if it is for a small part of a fine sky."""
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
    listed = like.pixels is not None and resampling.worth_listing(len(like.pixels), like.nside)
    return like.nside, like.frame or frame, like.pixels if listed else None


def _or_all(pixels: Array | None, nside: int) -> Array | range:
    return range(healpix.count(nside)) if pixels is None else pixels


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
        1 where the sky is kept, and 0 where it is masked. For a small partial map above nside 1024, it
        has only that map's pixels.

    Examples
    --------
    >>> float(skyscat.galactic_cut(64, 30, frame="icrs").values.mean().round(2))
    0.5

    """
    nside, frame, pixels = _grid(like, frame)
    return _mask(cut_weights(nside, frame, _degrees(degrees), _or_all(pixels, nside)), nside, frame, pixels)


def cut_weights(nside: int, frame: str | None, degrees: float, pixels: Array | range) -> Array:
    """Give the weights of `galactic_cut` for some pixels."""
    if frame is None:
        raise InputError("a Galactic cut needs the map's frame, which is not stated; give `frame=`")
    check_cut(degrees)
    pole = rotation("galactic", frame)[:, 2]
    radius = math.radians(90 - degrees) + 1e-12  # so that a ring at just that latitude is kept
    weights = np.zeros(len(pixels), np.float32)
    for direction in (pole, -pole):
        _paint(weights, pixels, healpix.disc(nside, *healpix.angles(direction), radius), 1)
    return weights


def _paint(weights: Array, pixels: Array | range, runs: Array, weight: float) -> None:
    """Set the weight of the pixels whose numbers lie in `runs` ``[run, (first, end)]``."""
    places = (runs - pixels.start).clip(0) if isinstance(pixels, range) else pixels.searchsorted(runs)

    def paint(first: int) -> None:
        for start, stop in places[first : first + _RUNS].tolist():
            weights[start:stop] = weight

    for_each(paint, range(0, len(places), _RUNS))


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
        1 where the sky is kept, and 0 where it is masked. For a small partial map above nside 1024, it
        has only that map's pixels.

    Examples
    --------
    >>> float(skyscat.disc_mask(64, [(280, -33, 60)]).values.mean().round(2))
    0.75

    """
    nside, frame, pixels = _grid(like, frame)
    return _mask(disc_weights(nside, discs, _or_all(pixels, nside)), nside, frame, pixels)


def disc_weights(
    nside: int, discs: Iterable[tuple[float, float, float]], pixels: Array | range, turn: Array | None = None
) -> Array:
    """Give the weights of `disc_mask` for some pixels. `turn` rotates the discs."""
    weights = np.empty(len(pixels), np.float32)
    by_blocks(lambda block: block.fill(1), weights)
    for given in discs:
        longitude, latitude, radius = np.radians(check_disc(tuple(map(_degrees, given))))
        flat = np.cos(latitude) * np.exp(1j * longitude)
        direction = np.array([flat.real, flat.imag, np.sin(latitude)])
        direction = direction if turn is None else turn @ direction
        _paint(weights, pixels, healpix.disc(nside, *healpix.angles(direction), radius), 0)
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
    mask: SkyMap,
    nside: int,
    frame: str | None,
    pixels: Array | range | None = None,
    *,
    own_frame: str | None = None,
) -> Array:
    """Bring a mask to a map's resolution and, if both frames are known, to its frame.

    A coarser pixel is missing if any part of it is, since its value holds what was masked.
    With `pixels`, only their weights are given. `own_frame` is that of a mask that states none.
    """
    pixels = range(healpix.count(nside)) if pixels is None else pixels
    own_frame, ranks = mask.frame or own_frame, mask.ranks
    weights = as_weights(mask.listed, ranks=ranks)
    if frame and own_frame and frame != own_frame:
        whole = Pixels(ranks.joined(weights), mask.pixels, mask.nside)
        return _rotated(whole, nside, pixels, rotation(own_frame, frame))
    if mask.pixels is not None or not isinstance(pixels, range):
        listed = Pixels(weights, mask.pixels, mask.nside)
        return _looked_up(listed, nside, pixels)
    held = ranks.span(healpix.count(mask.nside))
    if mask.nside < nside:
        each = (nside // mask.nside) ** 2
        return resampling.at_pixels(lambda _, new: weights[new // each - held.start], pixels, weights.dtype)
    each = (mask.nside // nside) ** 2
    weights = weights[pixels.start * each - held.start : pixels.stop * each - held.start]
    return weights if each == 1 else resampling.by_parents(_of_children, weights, each)


def _of_children(weights: Array) -> Array:
    """Give the weights of coarse pixels, from those ``[pixel, child]`` of their parts."""
    return np.asarray(weights.mean(axis=1) * weights.all(axis=1))


def _children(mask: Pixels, nside: int, pixels: Array) -> Array:
    """Give ``[pixel, child]``: the weights within some pixels of `nside`, or the one weight around each."""
    parts = max(mask.nside // nside, 1) ** 2
    wanted = pixels[:, None] * parts // max(nside // mask.nside, 1) ** 2 + np.arange(parts)
    return healpix.looked_up(mask.values, mask.numbers, wanted, 0)


def _looked_up(mask: Pixels, nside: int, pixels: Array | range) -> Array:
    """Give the weights of some pixels, without laying out a partial mask on the whole sky."""
    if not isinstance(pixels, range):
        return resampling.at_pixels(
            lambda _, numbers: _of_children(_children(mask, nside, numbers)), pixels, mask.values.dtype
        )
    assert mask.numbers is not None
    if mask.nside >= nside:
        near = np.unique(mask.numbers // (mask.nside // nside) ** 2)
    else:
        each = (nside // mask.nside) ** 2
        near = resampling.runs(mask.numbers * each, (mask.numbers + 1) * each)
    return _on_range(lambda some: _looked_up(mask, nside, some), near, pixels)


def _on_range(weigh: Callable[[Array], Array], near: Array, pixels: range) -> Array:
    """Give the weights of a range of pixels, of which only those that are `near` can have any."""
    near = near[(near >= pixels.start) & (near < pixels.stop)]
    found = weigh(near)
    weights = np.zeros(len(pixels), found.dtype)
    weights[near - pixels.start] = found
    return weights


def _rotated(mask: Pixels, nside: int, pixels: Array | range, turn: Array) -> Array:
    """Give each pixel the weight at its centre, or zero if a masked pixel's centre falls in it."""
    if mask.numbers is not None and isinstance(pixels, range):
        near = healpix.covering(mask.nside, mask.numbers, turn, nside)
        return _on_range(lambda some: _rotated(mask, nside, some, turn), near, pixels)
    coarser = min(mask.nside, nside)

    def at_centres(_: slice, numbers: Array) -> Array:
        sources = healpix.containing(coarser, healpix.vectors(nside, numbers) @ turn)
        return np.asarray(_children(mask, coarser, sources).mean(axis=1))

    weights = resampling.at_pixels(at_centres, pixels, mask.values.dtype)
    for holes in _holes(mask, nside, pixels, turn):
        hit = healpix.containing(nside, healpix.vectors(mask.nside, holes) @ turn.T)
        if isinstance(pixels, range):
            weights[hit[(hit >= pixels.start) & (hit < pixels.stop)] - pixels.start] = 0
        else:
            places = pixels.searchsorted(hit).clip(max=len(pixels) - 1)
            weights[places[pixels[places] == hit]] = 0
    return weights


def _holes(mask: Pixels, nside: int, pixels: Array | range, turn: Array) -> Iterator[Array]:
    """Yield blocks of the masked pixels that `turn` may bring into some pixels of `nside`."""
    if isinstance(pixels, range):
        for block in healpix.blocks(range(len(mask.values))):
            yield block.start + np.flatnonzero(mask.values[block.start : block.stop] == 0)
    elif len(pixels):
        near = healpix.covering(nside, pixels, turn.T, mask.nside)
        for run in healpix.blocks(range(len(near))):
            some = near[run.start : run.stop]
            yield some[healpix.looked_up(mask.values, mask.numbers, some, 0) == 0]
