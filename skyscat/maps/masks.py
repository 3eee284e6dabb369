"""Masks that are drawn on the sphere: a Galactic cut, and discs."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.io.keywords import stated_frame, stated_nside
from skyscat.io.xarray_reader import arrays_of, is_labelled, stored_array
from skyscat.maps.fields import turn_between
from skyscat.maps.grid import Grid
from skyscat.maps.skymap import SkyMap, Spin2
from skyscat.maps.units import in_unit
from skyscat.sphere import healpix, resampling
from skyscat.sphere.healpix import check_frame, rotation

Like = SkyMap | Spin2 | Mapping[str, SkyMap | Spin2] | int
Disc = tuple[float, float, float]


def _grid_for(like: Like, frame: str | None) -> Grid:
    """Give a mask's grid, which lists its pixels if it is for a small part of a fine sky."""
    frame = check_frame(frame)
    if isinstance(like, Mapping) and like:
        channels: Mapping[str, Any] = arrays_of(like) if is_labelled(like) else like
        like = next(iter(channels.values()))
    sky = like.q if isinstance(like, Spin2) else like
    if is_labelled(sky) and (nside := stated_nside(stored := stored_array(sky))):
        sky, frame = nside, frame or stated_frame(stored)
    if isinstance(sky, int | np.integer):
        return Grid.sphere(healpix.check_nside(int(sky)), frame=frame)
    if not isinstance(sky, SkyMap):
        raise InputError(f"a mask is made for a SkyMap or an nside, not for a {type(sky).__name__}")
    if sky.frame and frame not in (None, sky.frame):
        raise InputError(f"the map's frame is {sky.frame}, not {frame}")
    listed = sky.pixels is not None and resampling.worth_listing(len(sky.pixels), sky.nside)
    return Grid.sphere(sky.nside, frame=sky.frame or frame, pixels=sky.pixels if listed else None)


def checked_cut(given: float) -> float:
    """Give the latitude of a Galactic cut in degrees."""
    degrees: float = in_unit(given, "deg")
    if not 0 <= degrees < 90:
        raise InputError(f"a Galactic cut must be from 0 to 90 degrees, not {degrees}")
    return degrees


def checked_disc(given: Disc) -> Disc:
    """Give the longitude, the latitude and the radius of a disc in degrees."""
    disc: Disc = in_unit(tuple(given), "deg")
    if not (len(disc) == 3 and math.isfinite(disc[0]) and abs(disc[1]) <= 90 and 0 < disc[2] <= 180):
        needs = "a longitude, a latitude within 90 and a radius from 0 to 180"
        raise InputError(f"the disc {disc} needs {needs}")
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
    grid = _grid_for(like, frame)
    return SkyMap.on(grid, cut_weights(grid, checked_cut(degrees)))


def cut_weights(grid: Grid, degrees: float) -> Array:
    """Give the weights of `galactic_cut` on a NESTED grid."""
    nside, pixels = grid.sphere_nside, grid.held
    if grid.frame is None:
        raise InputError("a Galactic cut needs the map's frame, which is not stated; give `frame=`")
    pole = rotation("galactic", grid.frame)[:, 2]
    radius = math.radians(90 - degrees) + 1e-12  # so that a ring at just that latitude is kept
    weights = np.zeros(len(pixels), np.float32)
    for direction in (pole, -pole):
        _paint(weights, pixels, healpix.disc(nside, *healpix.angles(direction), radius), 1)
    return weights


def _paint(weights: Array, pixels: Array | range, runs: Array, weight: float) -> None:
    """Set the weight of the pixels whose numbers lie in `runs` ``[run, (first, end)]``."""
    places = (runs - pixels.start).clip(0) if isinstance(pixels, range) else pixels.searchsorted(runs)
    for start, stop in places.tolist():
        weights[start:stop] = weight


def disc_mask(like: Like, discs: Iterable[Disc], *, frame: str | None = None) -> SkyMap:
    """Mask discs (longitude, latitude, radius), in degrees in the map's own frame.

    A pixel is masked if its centre is in a disc, or if a disc's centre is in it.

    Parameters
    ----------
    like, frame
        As for `galactic_cut`, but no frame is needed.
    discs
        Each number may be an astropy angle in any unit.

    Returns
    -------
    SkyMap
        As from `galactic_cut`.

    Examples
    --------
    >>> float(skyscat.disc_mask(64, [(280, -33, 60)]).values.mean().round(2))
    0.75

    """
    grid = _grid_for(like, frame)
    return SkyMap.on(grid, disc_weights(grid, map(checked_disc, discs)))


def disc_weights(grid: Grid, discs: Iterable[Disc], frame: str | None = None) -> Array:
    """Give the weights of `disc_mask` on a NESTED grid. `frame` is that of the discs, if not the grid's."""
    nside, pixels, turn = grid.sphere_nside, grid.held, turn_between(frame, grid.frame)
    weights = np.ones(len(pixels), np.float32)
    for longitude, latitude, radius in map(np.radians, discs):
        flat = np.cos(latitude) * np.exp(1j * longitude)
        direction = np.array([flat.real, flat.imag, np.sin(latitude)])
        direction = direction if turn is None else turn @ direction
        _paint(weights, pixels, healpix.disc(nside, *healpix.angles(direction), radius), 0)
        centre = int(healpix.containing(nside, direction))
        _paint(weights, pixels, np.array([[centre, centre + 1]]), 0)
    return weights
