"""Reading images, series and cubes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, check_choice, listed, remark
from skyscat.io import keywords
from skyscat.io.containers import open_stored
from skyscat.io.stored import Choice, Stored, choose, choose_in_stack, choose_plane
from skyscat.maps.fields import AXES, Field
from skyscat.maps.grid import Grid, Origin
from skyscat.maps.missing import with_nan
from skyscat.maps.projections import Projection
from skyscat.pipeline.series import with_gaps
from skyscat.pipeline.stacks import is_elongated
from skyscat.sphere import healpix

_NAMES = {1: "a series", 2: "an image", 3: "a cube"}
_MOST_SERIES = 31  # a convention: with more rows, a strip is wide enough to be measured as an image
_MOST_COMPONENTS = 4  # I, Q, U and V. A last axis so short is no side of an image
_STOKES_CODES = {1: "I", 2: "Q", 3: "U", 4: "V"}


def read_field(path: PathLike, *, field: Choice = None, hdu: Choice = None, axes: int | None = None) -> Array:
    """Read an image or a series from a FITS, NumPy, HDF5 or netCDF file.

    Parameters
    ----------
    path
        The file. Its content tells its format.
    field
        The column of a table; an array's name; or the position along each axis that an array has too
        many, such as ``3`` or ``"Q,3"``. ``"density[3]"`` gives both name and position.
    hdu
        The HDU's name or number; by default the first with data. It may also name an array.
    axes
        Insist on a series (1), an image (2) or a cube (3).

    Returns
    -------
    numpy.ndarray
        Floats, without the axes of length one, and with NaN where missing. The samples of a series
        are evenly spaced: the gaps that its times show become NaN. Q and U are as stored: to have
        them follow the header, give `Spin2` their paths.

    Raises
    ------
    InputError
        If the file is damaged, has another shape, or has several fields and none is chosen.

    Examples
    --------
    >>> np.savez("curve.npz", time=[0.0, 1, 2, 4], flux=[5.0, 6, 7, 9])
    >>> skyscat.read_field("curve.npz", field="flux")
    array([ 5.,  6.,  7., nan,  9.])

    """
    check_choice("axes", axes, (None, *_NAMES))
    with open_stored(path, hdu, field) as stored:
        one_series = len(stored.shape) < 2 or (stored.field is not None and _series_axis(stored) is not None)
        values, _, stokes = _values(stored, axes or (1 if one_series else 2))
    if stokes:
        remark(f"Stokes {stokes} is as stored, against north; `Spin2` turns Q and U if it is given the paths")
    return values


def read_image(path: PathLike, field: Choice, hdu: Choice, geometry: str, *, is_u: bool = False) -> Field:
    """Read an image, a series or a cube with what its header says. `is_u` if it is a pair's second part."""
    with open_stored(path, hdu, field) as stored:
        values, column, stokes = _values(stored, AXES[geometry])
        projection = None
        if geometry == "2d" and (axes := _sky_axes(stored)):
            projection = Projection(keywords.wcs_cards(stored), axes, values.shape, str(path))
            projection.pixel_size()  # which refuses stretched pixels
        convention = keywords.stated_convention(stored, column)
        if is_u and projection and not convention:
            # Radio packages name a Stokes axis, and follow the IAU. Other cutouts mostly come from HEALPix.
            convention = "IAU" if keywords.axes_of_type(stored, "STOKES") else "COSMO"
            advice = "if they are not, add that keyword, or put a minus before U in `spin2=`"
            remark(f"an image states no POLCCONV, so Q and U were taken to be {convention}; {advice}")
        elif is_u and convention and not projection:
            remark("an image has POLCCONV and no WCS, so Q was taken to lie along its last axis, not north")
        origin = Origin(str(path), stokes=stokes, convention=convention)
        grid = Grid(geometry, values.shape, origin=origin, projections=(projection,))
        return Field.of(grid, values, unit=stored[column].unit)


def _values(stored: Stored, axes: int) -> tuple[Array, str, str]:
    """Read the chosen field. Give its column too, and "Q" or "U" if it is known to be that on the sky."""
    if len(stored.shape) < axes:
        found = "a table" if stored.columns else f"an array of shape {stored.shape}"
        raise InputError(f"holds {found}, not {_NAMES[axes]}")
    if names := stored.columns:
        if stored.field is None and len(names) > 1:
            raise InputError(f"choose a column with `field=`: {listed(names)}")
        name = choose(names, stored.field)
        return with_gaps(stored, name, with_nan(stored.read(name)).ravel()), name, ""
    labels = {**stored[""].labels, **_stokes_labels(stored)}
    plane = _plane(stored, axes, labels)
    values = with_nan(stored.read("", plane))
    chosen = (names[plane.get(axis, 0)] for axis, names in labels.items() if axis in plane or len(names) == 1)
    letter = keywords.stokes_of(next(chosen, "")).letter or keywords.stokes_in(stored, "").letter
    stokes = letter.replace("I", "") if _sky_axes(stored) else ""  # a simulation's u is a velocity
    return with_gaps(stored, "", values) if axes == 1 else values, "", stokes


def _plane(stored: Stored, axes: int, labels: Mapping[int, Sequence[str]]) -> dict[int, int]:
    """Give the position of the chosen field, along each axis that an array has too many."""
    if len(stored.shape) == axes:
        if stored.key and stored.field is not None:
            choose([stored.key], stored.field, "array")
        else:
            choose_plane(1, stored.field, [names[0] for names in labels.values() if len(names) == 1])
        return {}
    lengths = {axis: stored[""].shape[axis] for axis in _extra_axes(stored, axes)}
    if stored.field is None:
        first = ",".join(labels.get(axis, "0")[0] for axis in lengths)
        advice = f"choose a plane with `field=`, such as {stored.key}[{first}]"
        raise InputError(f"the shape {stored.shape} is not {_NAMES[axes]}; {advice}")
    positions = np.unravel_index(choose_in_stack(lengths, stored.field, labels), [*lengths.values()])
    return dict(zip(lengths, map(int, positions), strict=True))


def _extra_axes(stored: Stored, axes: int) -> list[int]:
    """Tell along which of an array's axes one field follows another: as a rule, the first."""
    shape, long, on_sky = stored.shape, stored[""].axes, _sky_axes(stored)
    if on_sky and axes > 1:
        long = [axis for axis in long if len(stored[""].shape) - axis not in on_sky]
    elif shape[-1] <= _MOST_COMPONENTS < shape[0] or _series_axis(stored):
        long = long[-1:] + long[:-1]
    return sorted(long[: len(shape) - axes])


def _sky_axes(stored: Stored) -> tuple[int, ...]:
    """Give FITS's numbers for the axes of longitude and latitude, in order, if the array spans both."""
    found = [] if stored.columns else keywords.axes_of_type(stored, keywords.ON_SKY, len(stored[""].shape))
    return tuple(found) if len(found) == 2 and all(stored[""].shape[-n] > 1 for n in found) else ()


def _stokes_labels(stored: Stored) -> dict[int, list[str]]:
    """Name the planes along FITS's Stokes axis."""
    labels, card, shape = {}, stored.header.get, stored[""].shape
    for n in keywords.axes_of_type(stored, "STOKES", len(shape)):
        offsets = np.arange(1, shape[-n] + 1) - card(f"CRPIX{n}", 0)
        codes = card(f"CRVAL{n}", 0) + offsets * card(f"CD{n}_{n}", card(f"CDELT{n}", 1))
        labels[len(shape) - n] = [_STOKES_CODES.get(code, f"{code:g}") for code in codes]
    return labels


def _series_axis(stored: Stored) -> int | None:
    """Find the axis along which series follow each other, in an array of a few long rows or columns."""
    shape = stored.shape
    few_and_long = len(shape) == 2 and min(shape) <= _MOST_SERIES and is_elongated(shape)
    return shape.index(min(shape)) if few_and_long and not keywords.is_projected(stored) else None


def read_cube(path: PathLike, *, field: Choice = None, hdu: Choice = None) -> Array:
    """Read an array of three axes.

    Parameters
    ----------
    path, field, hdu
        As for `read_field`.

    Returns
    -------
    numpy.ndarray
        Floats in NumPy's order, so that FITS's first axis is last, with NaN where missing.

    Examples
    --------
    >>> np.savez("snapshot.npz", density=np.ones((4, 5, 6)), velocity=np.zeros((4, 5, 6)))
    >>> skyscat.read_cube("snapshot.npz", field="density").shape
    (4, 5, 6)

    """
    return read_field(path, field=field, hdu=hdu, axes=3)


class Layout(NamedTuple):
    """A file's geometry, the shape of one field if its header tells that, and the size of a set of series."""

    geometry: str
    shape: tuple[int, ...] | None
    rows: int = 1


def layout_of(
    path: PathLike, *, hdu: Choice = None, field: Choice = None, geometry: str | None = None
) -> Layout:
    """Tell from its header whether a file holds a "healpix" map, a "1d" series, a "2d" image or a "3d" cube.

    Unless `geometry` is given, whatever could be a map counts as one, so that a map is never
    taken for a series.
    """
    with open_stored(path, hdu, field) as stored:
        if geometry == "healpix" or (geometry is None and _could_be_map(stored)):
            nside = keywords.stated_nside(stored) or 0
            usable = nside.bit_count() == 1 and not keywords.is_harmonic(stored)
            return Layout("healpix", (healpix.count(nside),) if usable else None)
        shape, chosen = stored.shape, stored.field is not None
        if geometry in (None, "1d") and _series_axis(stored) is not None:
            return Layout("1d", (max(shape),), 1 if chosen else min(shape))
        if geometry is None:
            left = len(shape) - (len(str(stored.field).split(",")) if chosen else 0)
            geometry = "3d" if left > 2 else "2d" if len(shape) > 1 else "1d"
        axes = AXES[geometry]
        rows = shape[0] if geometry == "1d" and len(shape) == 2 and not chosen else 1
        if chosen and len(shape) > axes:
            shape = tuple(stored[""].shape[n] for n in stored[""].axes if n not in _extra_axes(stored, axes))
        return Layout(geometry, shape[-axes:] if len(shape) >= axes else None, rows)


def _could_be_map(stored: Stored) -> bool:
    if keywords.is_projected(stored):
        return False
    if keywords.is_harmonic(stored):
        return True  # so that it is refused by name, and not measured as a series
    if keywords.is_healpix(stored) and "HPXPIXEL" not in stored.header:  # which marks a survey's tile
        return True
    if not is_elongated(stored.shape):
        return False
    rows = stored[stored.columns[0]].shape[0] if stored.columns else 0
    lengths = rows, max(stored.shape, default=0)
    return bool(keywords.index_columns(stored)) or any(map(healpix.is_count, lengths))
