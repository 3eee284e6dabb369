"""Finding an array in a FITS or NumPy file."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from skyscat._typing import Array, PathLike
from skyscat.errors import InputError, about
from skyscat.io.missing import as_floats


def is_numpy(path: PathLike) -> bool:
    """Tell a ``.npy`` file by its name."""
    return str(path).lower().endswith(".npy")


@contextmanager
def parsing(path: PathLike, kind: str) -> Iterator[None]:
    """Turn a parser's complaints into one line that names the file."""
    with about(path), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            yield
        except (InputError, FileNotFoundError, IsADirectoryError, PermissionError, MemoryError):
            raise
        except Exception as error:
            cause = str(error).split(". ")[0].split(", this")[0].splitlines() or [type(error).__name__]
            raise InputError(f"damaged, cut short or not a {kind} file ({cause[0]})") from error


def read_numpy(path: PathLike) -> Array:
    """Read a ``.npy`` file of numbers."""
    with parsing(path, "NumPy .npy"):
        return as_floats(np.load(path, allow_pickle=False))


@contextmanager
def open_hdu(path: PathLike, hdu: int | str | None) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield an HDU, by default the first with data, and its keywords over the primary header's."""
    from astropy.io import fits

    with parsing(path, "FITS"), open(path, "rb") as stream, fits.open(stream) as file:  # never a URL
        try:
            found = next(h for h in file if h.size) if hdu is None else file[_index_or_name(hdu)]
        except (StopIteration, IndexError, KeyError):
            names = ", ".join(f"{i} {h.name}".strip() for i, h in enumerate(file))
            cause = "no HDU has data" if hdu is None else f"there is no HDU {hdu}"
            raise InputError(f"{cause}; the file has {names}") from None
        if not found.size:
            raise InputError(f"HDU {hdu} has no data")
        yield found, {**_keywords(file[0]), **_keywords(found)}


def _keywords(hdu: Any) -> dict[str, Any]:
    hdu.verify("silentfix+ignore")
    return {key: value for key, value in hdu.header.items() if value not in (None, "")}


def _index_or_name(choice: int | str) -> int | str:
    return int(choice) if str(choice).isdigit() else choice


def choose(names: list[str], field: int | str | None) -> int:
    """Find a field by its name, in any case, or its position. None means the first."""
    choice = _index_or_name(0 if field is None else field)
    for position, name in enumerate(names):
        if choice == position or str(choice).upper() == name.upper():
            return position
    raise InputError(f"there is no field {field}; the file has {', '.join(names[:20]) or 'none'}")


def plane_of(array: Array, field: int | str | None) -> Array:
    """Choose along the first axis."""
    return np.asarray(array[choose([str(i) for i in range(len(array))], field)])


def read_column(table: Any, name: str) -> tuple[Array, str | None]:
    """Give a table's column, flattened and with NaN for its null value, and its unit."""
    column, stored = table.columns[name], table.data[name]
    with about(f"column {name}"):
        values = np.array(as_floats(stored)).ravel()
    if isinstance(column.null, int):
        values[values == column.null * (column.bscale or 1) + (column.bzero or 0)] = np.nan
    return values, column.unit or None
