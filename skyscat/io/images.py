"""Reading images, series and cubes."""

from typing import NamedTuple

import numpy as np

from skyscat import healpix, memory
from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, about, check_choice, listed
from skyscat.io import keywords
from skyscat.io.containers import Choice, Stored, choose, choose_plane, open_stored
from skyscat.io.output import new_file

_NAMES = {1: "a series", 2: "an image", 3: "a cube"}


def read_field(path: PathLike, *, field: Choice = None, hdu: Choice = None, axes: int | None = None) -> Array:
    """Read an image or a series from a FITS, ``.npy``, ``.npz`` or HDF5 file.

    Axes of length one are dropped, and missing values are NaN. The rows of a table count as
    evenly spaced samples, unless a column of times shows gaps, which become NaN.

    Parameters
    ----------
    field
        The column of a table, the array of a ``.npz`` or HDF5 file, or the position along the
        first axis of an array that has one axis too many, such as the plane of a cube.
    hdu
        The HDU's name or number; by default the first with data. It also names the array of a
        ``.npz`` or HDF5 file, which leaves `field` free to choose a plane of that.
    axes
        Insist on a series (1), an image (2) or a cube (3).

    Raises
    ------
    InputError
        If the file is damaged, has another shape, or has several fields and none is chosen.

    """
    check_choice("axes", axes, (None, *_NAMES))
    with open_stored(path, hdu, field) as stored:
        shape, field = stored.shape, stored.field
        axes = axes or (2 if len(shape) > 1 else 1)
        if len(shape) not in (axes, axes + 1):
            found = "a table" if stored.columns else f"an array of shape {shape}"
            raise InputError(f"holds {found}, not {_NAMES[axes]}")
        if names := stored.columns:
            if field is None and len(names) > 1:
                raise InputError(f"choose a column with --field (field=): {listed(names)}")
            return _series(stored, names[choose(names, field)])
        if len(shape) == axes:
            choose_plane(1, field)
            return stored.array()
        if field is None:
            how = "--hdu NAME --field N" if stored.keyed else "--field N (field=)"
            raise InputError(f"the shape {shape} is not {_NAMES[axes]}; choose a plane with {how}")
        return stored.array(choose_plane(shape[0], field))


def _series(table: Stored, name: str) -> Array:
    values, shape = table.column(name), table.shapes[name]
    alike = {own.upper(): own for own in table.columns if table.shapes[own] == shape}
    clock = next((alike[word] for word in TIME_COLUMNS if word in alike), name)
    if clock == name or table.types[clock].kind not in "iuf":
        return values
    with about(f"column {clock}"):
        return on_even_grid(values, table.column(clock))


def read_cube(path: PathLike, *, field: Choice = None, hdu: Choice = None) -> Array:
    """Read an array of three axes, in NumPy's order: FITS's first axis is last. See `read_field`."""
    return read_field(path, field=field, hdu=hdu, axes=3)


class Layout(NamedTuple):
    """A file's geometry, and the shape of one field if its header tells that."""

    geometry: str
    shape: tuple[int, ...] | None


def layout_of(
    path: PathLike, *, hdu: Choice = None, field: Choice = None, geometry: str | None = None
) -> Layout:
    """Tell from its header whether a file holds a "healpix" map, a "2d" image or a "1d" series.

    Unless `geometry` is given, whatever could be a map counts as one, so that a map is never
    taken for a series.
    """
    with open_stored(path, hdu, field) as stored:
        if geometry == "healpix" or (geometry is None and _could_be_map(stored)):
            nside = keywords.stated_nside(stored) or 0
            usable = nside.bit_count() == 1 and not keywords.is_harmonic(stored)
            return Layout("healpix", (healpix.count(nside),) if usable else None)
        geometry = geometry or ("2d" if len(stored.shape) > 1 else "1d")
        axes = 2 if geometry == "2d" else 1
        return Layout(geometry, stored.shape[-axes:] if len(stored.shape) >= axes else None)


def _could_be_map(stored: Stored) -> bool:
    if keywords.is_projected(stored):
        return False
    if keywords.is_healpix(stored) or keywords.is_harmonic(stored) or keywords.index_column(stored):
        return True
    return keywords.pixel_axis(stored.shape) is not None and healpix.is_count(max(stored.shape))


def write_field(path: PathLike, values: Array, *, overwrite: bool = False) -> None:
    """Write an array as ``.npy`` if the name says so, otherwise as a FITS image."""
    with new_file(path, overwrite=overwrite) as draft:
        if draft.suffix == ".npy":
            np.save(draft, values, allow_pickle=False)
        else:
            from astropy.io import fits

            fits.writeto(draft, values)


TIME_COLUMNS = ("CADENCENO", "TIME", "MJD", "JD", "BJD")  # in the order of preference
_JITTER = 0.25  # of a step
_DRIFT = 1e-3  # of a gap: barycentric time runs unevenly


def on_even_grid(values: Array, times: Array) -> Array:
    """Insert NaN for the steps that a table leaves out. A row without a time follows the one before."""
    rows = np.flatnonzero(~np.isnan(times))
    if len(rows) < 2:
        return values
    spans, listed = np.diff(times[rows].astype(float)), np.diff(rows)
    steps = spans / (np.quantile(spans / listed, 0.5, method="lower") or np.nan)
    whole = steps.round()
    if not ((abs(steps - whole) <= _JITTER + _DRIFT * whole) & (whole >= listed)).all():
        raise InputError("is not evenly spaced, as a series must be; bin it, or save the values alone")
    memory.require(3 * values.itemsize * whole.sum(), "filling its gaps", "split the table at the longest")
    absent = np.zeros(len(values), np.int64)
    absent[rows[1:]] = whole - listed
    series = np.full(len(values) + absent.sum(), np.nan, values.dtype)
    series[np.arange(len(values)) + absent.cumsum()] = values
    return series
