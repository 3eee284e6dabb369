"""Reading images, series and cubes."""

from typing import NamedTuple

from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, check_choice, listed
from skyscat.io import keywords
from skyscat.io.containers import open_stored
from skyscat.io.stored import Choice, Stored, choose, choose_plane
from skyscat.maps.fields import AXES
from skyscat.maps.missing import with_nan
from skyscat.pipeline.series import with_gaps
from skyscat.pipeline.stacks import is_elongated
from skyscat.sphere import healpix

_NAMES = {1: "a series", 2: "an image", 3: "a cube"}
_MOST_SERIES = 31  # a convention: with more rows, a strip is wide enough to be measured as an image


def read_field(path: PathLike, *, field: Choice = None, hdu: Choice = None, axes: int | None = None) -> Array:
    """Read an image or a series from a FITS, NumPy, HDF5 or netCDF file.

    Parameters
    ----------
    path
        The file. Its content tells its format.
    field
        The column of a table; an array's name; or the position along the first axis of an array that has
        one axis too many, such as the plane of a cube. ``"density[3]"`` gives both name and position.
    hdu
        The HDU's name or number; by default the first with data. It may also name an array.
    axes
        Insist on a series (1), an image (2) or a cube (3).

    Returns
    -------
    numpy.ndarray
        Floats, without the axes of length one, and with NaN where missing. The samples of a series
        are evenly spaced: the gaps that its times show become NaN.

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
        shape, field = stored.shape, stored.field
        one_series = len(shape) < 2 or (field is not None and _series_axis(stored) is not None)
        axes = axes or (1 if one_series else 2)
        if len(shape) not in (axes, axes + 1):
            found = "a table" if stored.columns else f"an array of shape {shape}"
            raise InputError(f"holds {found}, not {_NAMES[axes]}")
        if names := stored.columns:
            if field is None and len(names) > 1:
                raise InputError(f"choose a column with `field=`: {listed(names)}")
            name = choose(names, field)
            return with_gaps(stored, name, with_nan(stored.read(name)).ravel())
        values = with_nan(stored.read("", _plane(stored, axes)))
        return with_gaps(stored, "", values) if axes == 1 else values


def _plane(stored: Stored, axes: int) -> dict[int, int]:
    """Give the position of the chosen field, along the axis that an array has too many."""
    if len(stored.shape) == axes:
        if stored.key and stored.field is not None:
            choose([stored.key], stored.field, "array")
        else:
            choose_plane(1, stored.field)
        return {}
    if stored.field is None:
        example = f", such as {stored.key}[0]" if stored.key else ""
        raise InputError(
            f"the shape {stored.shape} is not {_NAMES[axes]}; choose a plane with `field=`{example}"
        )
    array = stored[""]
    axis = array.axes[_series_axis(stored) or 0]
    return {axis: choose_plane(array.shape[axis], stored.field, array.labels.get(axis, ()))}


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
            cube = len(shape) > 3 or (len(shape) == 3 and not chosen)
            geometry = "3d" if cube else "2d" if len(shape) > 1 else "1d"
        axes = AXES[geometry]
        rows = shape[0] if geometry == "1d" and len(shape) == 2 and not chosen else 1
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
