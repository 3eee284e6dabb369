"""Reading images and series."""

import numpy as np

from skyscat._typing import Array, PathLike
from skyscat.errors import InputError, about
from skyscat.io import containers
from skyscat.io.missing import with_nan


def read_field(path: PathLike, *, field: int | str | None = None, hdu: int | str | None = None) -> Array:
    """Read an image or a series from a FITS image, a FITS table's column, or a ``.npy`` file.

    Axes of length one are dropped, and missing values are NaN. The rows of a table count as
    evenly spaced samples.

    Parameters
    ----------
    field
        The column of a table that has several, or the plane of a cube.
    hdu
        The HDU's name or number. Default: the first with data.

    """
    with about(path):
        if containers.is_numpy(path):
            values = containers.read_numpy(path)
        else:
            with containers.open_hdu(path, hdu) as (found, _):
                if not found.is_image:
                    names = found.columns.names
                    if field is None and len(names) > 1:
                        raise InputError(f"choose a column with --field: {', '.join(names)}")
                    return with_nan(containers.read_column(found, names[containers.choose(names, field)])[0])
                values = np.array(with_nan(found.data))
        values = values.squeeze()
        if field is not None and values.ndim > 1:
            values = containers.plane_of(values, field)
        elif field is not None:
            containers.choose(["0"], field)
        if values.ndim not in (1, 2):
            advice = "; choose a plane with --field" if values.ndim == 3 else ""
            raise InputError(f"the shape {values.shape} is neither an image nor a series{advice}")
        return with_nan(values)


def geometry_of(path: PathLike, *, hdu: int | str | None = None, ordered: bool = False) -> str:
    """Tell whether a file holds a "healpix" map, a "2d" image or a "1d" series.

    Anything with HEALPix keywords or as many values as a map counts as a map, so that a map is
    never taken for a series. So does a stack of maps, if an ordering is given (`ordered`).
    """
    if containers.is_numpy(path):
        with containers.parsing(path, "NumPy .npy"):
            shape = np.load(path, mmap_mode="r", allow_pickle=False).shape
    else:
        with containers.open_hdu(path, hdu) as (found, header):
            if {"NSIDE", "ORDERING", "PIXTYPE", "NESTED"} & header.keys():
                return "healpix"
            shape = (
                found.shape
                if found.is_image
                else (
                    header["NAXIS2"]
                    * found.columns[0].dtype.itemsize
                    // found.columns[0].dtype.base.itemsize,
                )
            )
    shape = tuple(n for n in shape if n > 1)
    if ordered or (len(shape) == 1 and shape[0] in 12 * 4 ** np.arange(16)):
        return "healpix"
    return "1d" if len(shape) == 1 else "2d"
