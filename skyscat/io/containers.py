"""Opening a file of any format, without yet reading its values."""

import errno
import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np

from skyscat.arrays import PathLike
from skyscat.errors import InputError, about
from skyscat.io.fits_reader import GZIP_SIGNATURE, open_fits
from skyscat.io.hdf5_reader import open_hdf5, open_netcdf3
from skyscat.io.numpy_reader import open_npy, open_npz
from skyscat.io.stored import Choice, OpenFile, Stored
from skyscat.io.xarray_reader import open_zarr

Reader = Callable[[io.BufferedReader, Choice], AbstractContextManager[OpenFile]]

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HDF5_STARTS = (0, 512, 1024, 2048)  # a block of the user's may come first


@contextmanager
def parsing(path: PathLike, kind: str) -> Iterator[None]:
    """Turn a parser's complaints, which may be of any type, into one line that names the file.

    The failures of an installation or of the system are not the file's, and keep their own words.
    """
    with about(path), np.errstate(all="ignore"):
        try:
            yield
        except (InputError, ImportError, MemoryError, Warning):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # that of a wild seek
                raise
            cause = str(error).split(". ")[0].split(", this")[0].splitlines() or [type(error).__name__]
            raise InputError(f"damaged, cut short or not a {kind} file ({cause[0]})") from error


@contextmanager
def open_file(path: PathLike, hdu: Choice = None) -> Iterator[OpenFile]:
    """Open a file. `hdu` chooses an HDU, or an array of a file that holds them by name.

    The checksums of gzip and zip follow the values, so those are sound only once the block has ended.
    """
    if Path(path).is_dir():
        with parsing(path, "Zarr"):
            yield open_zarr(path).choose(hdu)
        return
    # An open file, since some of these libraries would download a path that looks like a URL.
    with about(path), open(path, "rb") as stream:
        kind, reader = _format(stream.peek(), Path(path).suffix.lower())
        with parsing(path, kind), reader(stream, hdu) as file:
            yield file


@contextmanager
def open_stored(path: PathLike, hdu: Choice = None, field: Choice = None) -> Iterator[Stored]:
    """Open the array or table that `hdu` names, or else `field`."""
    with open_file(path, hdu) as file:
        yield file.select(field)


def _format(start: bytes, ending: str) -> tuple[str, Reader]:
    """Tell a format by the file's first bytes. The ending only names what a damaged file should have been."""
    if start.startswith((b"SIMPLE", GZIP_SIGNATURE)):
        return "FITS", open_fits
    if start.startswith(b"CDF"):
        return "netCDF", open_netcdf3
    if start.startswith(b"\x93NUMPY"):
        return "NumPy .npy", open_npy
    if (start.startswith(b"PK") and b".npy" in start) or ending == ".npz":
        return "NumPy .npz", open_npz
    hdf5 = any(start.startswith(_HDF5_SIGNATURE, position) for position in _HDF5_STARTS)
    if hdf5 or ending in (".h5", ".hdf5", ".hdf", ".he5", ".nc", ".nc4"):
        return "valid HDF5 or netCDF", open_hdf5
    return ("NumPy .npy", open_npy) if ending == ".npy" else ("FITS", open_fits)
