"""Finding an array or a table in a FITS, NumPy or HDF5 file, without yet reading its values."""

import gzip
import io
import math
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

import numpy as np

from skyscat import memory
from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, about, listed
from skyscat.missing import as_floats, is_missing

Choice = int | str | None

MOST_VALUES = 2**30
_COPIES = 3  # of the values while they are read: as stored, converted, and reordered


@dataclass(frozen=True)
class Stored:
    """An array or a table in an open file.

    Attributes
    ----------
    header
        Keywords, in upper case.
    shapes, types
        Those of each column of a table. An array is one column, with the name "".
    raw
        Gives a column, or the part of an array at an index, in its own type.
    field
        The column or plane that was asked for, unless that choice named the array itself.
    units, nulls
        A column's unit, and its value that means missing, if it has one.
    keyed
        Whether the file holds arrays by name.

    """

    header: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]
    types: dict[str, np.dtype[Any]]
    raw: Callable[[Any], Any]
    field: Choice
    units: dict[str, Any]
    nulls: dict[str, Any]
    keyed: bool = False

    @property
    def columns(self) -> list[str]:
        """The names of a table's columns; none for an array."""
        return [name for name in self.shapes if name]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array without its axes of length one, or the length of the first column."""
        if self.columns:
            return (math.prod(self.shapes[self.columns[0]]),)
        return tuple(n for n in self.shapes[""] if n != 1)

    def text(self, keyword: str) -> str:
        """Give a keyword's value in upper case, or "" if it is absent."""
        return str(self.header.get(keyword, "")).strip().upper()

    def column(self, name: str) -> Array:
        """Read a column as one run of floats, with NaN where missing."""
        self._check_size(math.prod(self.shapes[name]), name)
        with about(f"column {name}"):
            return self._floats(self.raw(name), name).ravel()

    def array(self, plane: int | None = None, axis: int = 0) -> Array:
        """Read the array, or one plane along an axis of `shape`, with NaN where missing."""
        index: list[int | slice] = [0 if n == 1 else slice(None) for n in self.shapes[""]]
        size = math.prod(self.shape)
        if plane is not None:
            index[[i for i, part in enumerate(index) if part != 0][axis]] = plane
            size //= self.shape[axis]
        self._check_size(size, "")
        return self._floats(self.raw(tuple(index)), "")

    def _check_size(self, count: int, name: str) -> None:
        if count > MOST_VALUES:
            raise InputError(f"its {count} values are above the limit of {MOST_VALUES}")
        size = _COPIES * count * max(self.types[name].itemsize, 4)
        memory.require(size, f"reading {count} values", "use a machine with more")

    def _floats(self, raw: Array, name: str) -> Array:
        values = as_floats(raw)
        if np.may_share_memory(values, raw):  # which may be the file itself
            values = np.array(values)
        values[is_missing(values)] = np.nan
        for null in (self.nulls.get(name), self.header.get("BAD_DATA")):
            if isinstance(null, str) and null.lstrip("+-")[:1].isdigit():
                null = float(null)
            if isinstance(null, int | float):
                values[values == null] = np.nan
        return values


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


@contextmanager
def open_stored(path: PathLike, hdu: Choice = None, field: Choice = None) -> Iterator[Stored]:
    """Open a file by its ending, as FITS unless that is NumPy's or HDF5's.

    `hdu` chooses an HDU, by default the first with data, or an array of a ``.npz`` or HDF5 file.
    Without it, `field` chooses that array.
    """
    kind, opener = _KINDS.get(Path(path).suffix.lower(), ("FITS", _fits))
    # An open file, since some of these libraries would download a path that looks like a URL.
    with parsing(path, kind), open(path, "rb") as stream, opener(stream, hdu, field) as stored:
        if not all(map(math.prod, stored.shapes.values())):
            raise InputError("holds no values")
        yield stored


def choose(names: list[str], field: Choice, what: str = "field") -> int:
    """Find one of `names`, in any letter case, or by its position. None means the first."""
    wanted = str(0 if field is None else field).strip()
    for spellings in (names, [name.upper() for name in names]):
        for spelling in (wanted, wanted.upper()):
            if spelling in spellings:
                return spellings.index(spelling)
    if wanted.isdecimal() and int(wanted) < len(names):
        return int(wanted)
    raise InputError(f"there is no {what} {wanted}; the file has {listed(names) or 'none'}")


def choose_plane(count: int, field: Choice) -> int:
    """Check a position along an axis. None means the first."""
    wanted = str(0 if field is None else field).strip()
    if not (wanted.isdecimal() and int(wanted) < count):
        raise InputError(f"there is no field {wanted}; the file's are numbered from 0 to {count - 1}")
    return int(wanted)


@contextmanager
def _fits(stream: BufferedReader, hdu: Choice, field: Choice) -> Iterator[Stored]:
    from astropy.io import fits

    unpacked = Unpacked(fileobj=stream) if stream.peek(2).startswith(b"\x1f\x8b") else None
    with fits.open(unpacked or stream) as file:
        if hdu is None:
            found = next((candidate for candidate in file if candidate.size), None)
        else:
            found = file[choose([candidate.name or str(i) for i, candidate in enumerate(file)], hdu, "HDU")]
        if found is None or not found.size:
            raise InputError("has no data, or is cut short" if hdu is None else f"HDU {hdu} has no data")
        header = ({} if file[0].size else _keywords(file[0])) | _keywords(found)
        yield _fits_image(found, header, field) if found.is_image else _fits_table(found, header, field)
        if unpacked and "data" in vars(found):  # the values were read
            unpacked.verify()


def _keywords(hdu: Any) -> dict[str, Any]:
    from astropy.io.fits import VerifyError

    try:
        cards = list(hdu.header.items())
    except VerifyError:  # mending takes longer than reading a small map, so it is not done first
        hdu.verify("silentfix+ignore")
        cards = list(hdu.header.items())
    return {key.upper(): value for key, value in cards if value not in (None, "")}


def _null(stored: Any, scale: Any, zero: Any) -> Any:
    return stored * (scale or 1) + (zero or 0) if isinstance(stored, int) else None


def _fits_image(hdu: Any, header: dict[str, Any], field: Choice) -> Stored:
    # astropy leaves BLANK in unsigned images, and does not heed a BLANK of zero.
    null = _null(*map(hdu.header.get, ("BLANK", "BSCALE", "BZERO"))) if header["BITPIX"] > 0 else None
    dtype = np.dtype(f"i{abs(header['BITPIX']) // 8}")
    unit = header.get("BUNIT")
    return Stored(header, {"": hdu.shape}, {"": dtype}, lambda i: hdu.data[i], field, {"": unit}, {"": null})


def _width(column: Any) -> int:
    """Count a column's values in one row. Bits are packed, eight to a byte."""
    return column.format.repeat if column.format.endswith("X") else math.prod(column.dtype.shape)


def _fits_table(hdu: Any, header: dict[str, Any], field: Choice) -> Stored:
    for position, column in enumerate(hdu.columns):
        column.name = column.name or f"COLUMN{position}"  # FITS allows no name, and astropy needs one
    columns = {column.name: column for column in hdu.columns}
    return Stored(
        header,
        shapes={name: (header["NAXIS2"], _width(column)) for name, column in columns.items()},
        types={name: column.dtype.base for name, column in columns.items()},
        raw=lambda name: hdu.data[name],
        field=field,
        units={name: column.unit for name, column in columns.items()},
        nulls={name: _null(column.null, column.bscale, column.bzero) for name, column in columns.items()},
    )


def _plain(
    keywords: Mapping[str, Any], shape: tuple[int, ...], dtype: Any, raw: Callable[[Any], Any], field: Choice
) -> Stored:
    """Describe a NumPy-like array. One with named fields is a table."""
    if dtype.hasobject and not dtype.names:
        raise InputError("holds Python objects or text, which are never loaded; save an array of numbers")
    scalars = {
        key.upper(): np.asarray(value).item() for key, value in keywords.items() if np.size(value) == 1
    }
    header = {key: v.decode(errors="replace") if isinstance(v, bytes) else v for key, v in scalars.items()}
    types = {name: dtype[name] for name in dtype.names} if dtype.names else {"": dtype}
    return Stored(
        header,
        shapes={name: shape + own.shape for name, own in types.items()},
        types={name: own.base for name, own in types.items()},
        raw=raw,
        field=field,
        units={"": header.get("BUNIT") or header.get("UNITS") or header.get("UNIT")},
        nulls={"": header.get("_FILLVALUE")},
    )


def _key(names: list[str], hdu: Choice, field: Choice) -> tuple[str, Choice]:
    """Choose among a file's arrays, and give what is left of `field` to choose within that."""
    if hdu is not None:
        return names[choose(names, str(hdu).lstrip("/"), "array")], field
    if len(names) == 1 and str(field).lstrip("/").upper() != names[0].upper():
        return names[0], field
    if field is None and names:
        raise InputError(f"choose an array with --field (field=): {listed(names)}")
    return names[choose(names, field and str(field).lstrip("/"), "array")], None


def _npy_layout(stream: IO[bytes]) -> tuple[tuple[int, ...], Any]:
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(stream)
    return shape, dtype


@contextmanager
def _npy(stream: IO[bytes], hdu: Choice, field: Choice) -> Iterator[Stored]:
    def raw(index: Any) -> Any:
        return np.load(stream.name, mmap_mode="r", allow_pickle=False)[index]

    yield _plain({}, *_npy_layout(stream), raw, field)


@contextmanager
def _npz(stream: IO[bytes], hdu: Choice, field: Choice) -> Iterator[Stored]:
    with zipfile.ZipFile(stream) as archive:

        def load(name: str) -> Array:
            return np.lib.format.read_array(archive.open(f"{name}.npy"), allow_pickle=False)

        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        layouts = {name: _npy_layout(archive.open(f"{name}.npy")) for name in names}
        arrays = [name for name in names if math.prod(layouts[name][0]) != 1]
        keywords = {
            name: load(name) for name in names if name not in arrays and not layouts[name][1].hasobject
        }
        key, field = _key(arrays, hdu, field)
        yield replace(_plain(keywords, *layouts[key], lambda index: load(key)[index], field), keyed=True)


@contextmanager
def _hdf5(stream: IO[bytes], hdu: Choice, field: Choice) -> Iterator[Stored]:
    import h5py

    with h5py.File(stream) as file:
        names: list[str] = []
        file.visit(names.append)
        arrays = [
            name for name in names if isinstance(file[name], h5py.Dataset) and (file[name].size or 0) > 1
        ]
        key, field = _key(arrays, hdu, field)
        dataset = file[key]
        if dataset.is_virtual:  # whose parts, if absent, would be read as zeros
            raise InputError(f"{key} is a virtual dataset; give a file that holds the values")
        keywords = {**file.attrs, **dataset.parent.attrs, **dataset.attrs}
        yield replace(_plain(keywords, dataset.shape, dataset.dtype, dataset.__getitem__, field), keyed=True)


_KINDS: dict[str, tuple[str, Any]] = {
    ".npy": ("NumPy .npy", _npy),
    ".npz": ("NumPy .npz", _npz),
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".he5"), ("valid HDF5", _hdf5)),
}


class Unpacked(gzip.GzipFile):
    """A gzip stream that seeks only when it is next read.

    astropy seeks past an HDU's data as soon as it has read the header. On a plain gzip stream that
    unpacks a whole map just to learn its nside, and again to read it.
    """

    _wanted = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Note where the next read starts."""
        self._wanted = offset if whence == io.SEEK_SET else super().seek(self._wanted + offset)
        return self._wanted

    def tell(self) -> int:
        """Give where the next read starts."""
        return self._wanted

    def read(self, size: int | None = -1) -> bytes:
        """Read from the position last sought."""
        super().seek(self._wanted)
        content = super().read(size)
        self._wanted += len(content)
        return content

    def verify(self) -> None:
        """Go on to the end, where gzip keeps its checksum, and raise if that is wrong."""
        super().seek(0, io.SEEK_END)
