"""Finding an array or a table in a FITS, NumPy, HDF5 or netCDF file, without yet reading its values."""

import functools
import io
import math
import posixpath
import struct
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, Remark, about, listed
from skyscat.io import keywords
from skyscat.io.fits_reader import open_fits
from skyscat.io.healsparse_maps import healsparse_table
from skyscat.io.stored import Choice, Contents, Header, Index, Stored, Variable, choose, choose_within, find

Attributes = Mapping[str, Any]

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HDF5_STARTS = (0, 512, 1024, 2048)  # a block of the user's may come first
# What netCDF leaves where nothing was written, unless a _FillValue says otherwise.
_FLOAT_FILL = 9.969209968386869e36
_INTEGER_FILLS = {"int16": -32767, "uint16": 65535, "int32": -2147483647, "uint32": 4294967295}
_PACKING = ("scale_factor", "add_offset", "_Unsigned")
_MARKS = ("_FillValue", "missing_value")
_OWN_ONLY = ("UNITS", "_FILLVALUE", "STANDARD_NAME")  # attributes that say nothing of other arrays
_CHUNK = 2**24  # bytes of a compressed array that are unpacked at a time


@contextmanager
def parsing(path: PathLike, kind: str) -> Iterator[None]:
    """Turn a parser's complaints into one line that names the file."""
    with about(path), np.errstate(all="ignore"):
        try:
            yield
        except (InputError, FileNotFoundError, IsADirectoryError, PermissionError, MemoryError, Remark):
            raise
        except Exception as error:
            cause = str(error).split(". ")[0].split(", this")[0].splitlines() or [type(error).__name__]
            raise InputError(f"damaged, cut short or not a {kind} file ({cause[0]})") from error


@contextmanager
def open_file(path: PathLike, hdu: Choice = None) -> Iterator[Contents]:
    """Open a file of any format. `hdu` chooses an HDU, or an array of a file that holds them by name."""
    # An open file, since some of these libraries would download a path that looks like a URL.
    with about(path), open(path, "rb") as stream:
        kind, opener = _format(stream.peek(), Path(path).suffix.lower())
        with parsing(path, kind), opener(stream, hdu) as contents:
            yield Contents(contents.keys, lambda field: _with_values(contents.select(field)))


@contextmanager
def open_stored(path: PathLike, hdu: Choice = None, field: Choice = None) -> Iterator[Stored]:
    """Open the array or table that `hdu` names, or else `field`."""
    with open_file(path, hdu) as contents:
        yield contents.select(field)


def _with_values(stored: Stored) -> Stored:
    if not all(variable.size for variable in stored.variables.values()):
        raise InputError("holds no values")
    return stored


def _format(
    start: bytes, ending: str
) -> tuple[str, Callable[[io.BufferedReader, Choice], AbstractContextManager[Contents]]]:
    """Tell a format by the file's first bytes. The ending only names what a damaged file should have been."""
    if start.startswith((b"SIMPLE", b"\x1f\x8b")):
        return "FITS", open_fits
    if start.startswith(b"CDF"):
        return "netCDF", _netcdf3
    if start.startswith(b"\x93NUMPY"):
        return "NumPy .npy", _npy
    if (start.startswith(b"PK") and b".npy" in start) or ending == ".npz":
        return "NumPy .npz", _npz
    hdf5 = any(start.startswith(_HDF5_SIGNATURE, position) for position in _HDF5_STARTS)
    if hdf5 or ending in (".h5", ".hdf5", ".hdf", ".he5", ".nc", ".nc4"):
        return "valid HDF5 or netCDF", _hdf5
    return ("NumPy .npy", _npy) if ending == ".npy" else ("FITS", open_fits)


@dataclass(frozen=True)
class _Archive:
    """Arrays by name, in groups, with attributes that may follow the CF conventions.

    Attributes
    ----------
    attributes
        Those of each array and group, by its name. The file itself is the group "".
    dimensions
        The names of each array's axes, where the file has them.

    """

    arrays: dict[str, Variable]
    attributes: Mapping[str, Attributes]
    dimensions: Mapping[str, tuple[str, ...]]

    def contents(self, hdu: Choice) -> Contents:
        """Offer the array that `hdu` names, or all those that hold fields."""
        if hdu is None:
            return Contents(self.fields, self.select)
        return Contents.of(
            self.stored(find(list(self.arrays), hdu) or choose(self.fields, hdu, "array"), None)
        )

    def select(self, field: Choice) -> Stored:
        """Find the array that `field` names."""
        if field is None and len(self.fields) > 1:
            raise InputError(f"choose an array with `field=`: {listed(self.fields)}")
        if field is not None and not str(field).isdecimal() and (key := find(list(self.arrays), field)):
            return self.stored(key, None)
        if not self.fields:
            raise InputError("holds no array of numbers")
        return self.stored(*choose_within(self.fields, field, "array"))

    @functools.cached_property
    def fields(self) -> list[str]:
        """The arrays of numbers, without those that only describe the others."""
        numeric = [key for key, own in self.arrays.items() if own.size > 1 and own.dtype.kind not in "SUO"]
        helpers = {name for names in self.dimensions.values() for name in names}
        for key in numeric:
            names = f"{self.attribute(key, 'coordinates')} {self.attribute(key, 'bounds')}".split()
            helpers |= {posixpath.join(posixpath.dirname(key), name) for name in names}
            if self.numbers_pixels(key) or _in_header(key):
                helpers.add(key)
        return [key for key in numeric if key not in helpers] or numeric

    def attribute(self, key: str, name: str) -> str:
        """Give one attribute of an array as text, or ""."""
        return str(_plain(self.attributes.get(key, {}).get(name, "")))

    def numbers_pixels(self, key: str) -> bool:
        """Tell pixel numbers, by their name or their attributes."""
        array = self.arrays[key]
        named = len(array.axes) == 1 and keywords.may_number_pixels(posixpath.basename(key), array.dtype)
        return named or self.declares_pixels(key)

    def declares_pixels(self, key: str) -> bool:
        """Tell pixel numbers by their attributes, under the CF conventions or those of xdggs."""
        by_xdggs = self.attribute(key, "grid_name") == "healpix" and self.arrays[key].dtype.kind in "iu"
        return by_xdggs or self.attribute(key, "standard_name") == "healpix_index"

    def stored(self, key: str, field: Choice) -> Stored:
        """Describe one array, with all that the file says about it."""
        array = self.arrays[key]
        near = self.near(key)
        along = [other for other in near if self.runs_along(other, key)]
        index = next(filter(self.declares_pixels, along), None)
        header = self.header(key, near, index)
        unit = header.get("BUNIT") or header.get("UNITS") or header.get("UNIT")
        described = replace(self.decoded(key), unit=unit, labels=self.labels(key, header))
        if "_FillValue" not in self.attributes.get(key, {}):
            described = replace(described, null=header.get("_FILLVALUE", _FLOAT_FILL))
        coordinates = {posixpath.basename(other): self.decoded(other) for other in along}
        variables = _variables(array) if array.dtype.names or array.dtype.hasobject else {"": described}
        return Stored(header, variables, field, key, coordinates, index and posixpath.basename(index))

    def near(self, key: str) -> list[str]:
        """List the other arrays of its group, of those above and of a group "Header"; the nearest last."""
        groups = _groups_above(key)
        others = [other for other in self.arrays if other != key]
        found = [other for other in others if posixpath.dirname(other) in groups or _in_header(other)]
        return sorted(found, key=lambda other: -1 if _in_header(other) else other.count("/"))

    def runs_along(self, other: str, key: str) -> bool:
        """Tell whether `other` has a number for each step along an axis of `key`."""
        own = self.arrays[other]
        if len(own.axes) != 1 or own.dtype.kind not in "iuf":
            return False
        if self.dimensions.get(other) and self.dimensions.get(key):
            return self.dimensions[other][own.axes[0]] in self.dimensions[key]
        return own.size in self.arrays[key].shape

    def header(self, key: str, near: list[str], index: str | None) -> Header:
        """Gather keywords: from groups, single values, the grid's description, and last the array."""
        groups = [*filter(_is_header, self.attributes), *_groups_above(key)]
        singles = {
            posixpath.basename(other): self.arrays[other].part()
            for other in near
            if self.arrays[other].size == 1 and not self.arrays[other].dtype.hasobject
        }
        grids = [other for other in near if self.attribute(other, "grid_mapping_name")]
        named = self.attribute(key, "grid_mapping").replace(":", " ").split()
        grids = [grid for grid in grids if posixpath.basename(grid) in named] or grids * (len(grids) == 1)
        header: Header = {}
        for group in groups:
            header |= _scalars(self.attributes.get(group, {}))
        header |= _scalars(singles)
        for other in (*grids, *filter(None, [index])):
            header |= {k: v for k, v in _scalars(self.attributes[other]).items() if k not in _OWN_ONLY}
        if header.get("COMPONENT_TYPE") == "healpix":  # pyradiosky's default
            header.setdefault("HPX_ORDER", "ring")
        return header | _scalars(self.attributes.get(key, {}))

    def labels(self, key: str, header: Header) -> dict[int, list[str]]:
        """Name the positions along the axes that have a coordinate of text."""
        if "COMPONENT_TYPE" in header and key.endswith("stokes") and self.arrays[key].shape[0] == 4:
            return {0: list("IQUV")}  # pyradiosky's layout
        texts = {
            name: own for name, own in self.arrays.items() if own.dtype.kind in "SU" and len(own.shape) == 1
        }
        return {
            axis: [str(_plain(label)) for label in texts[name].part()]
            for axis, name in enumerate(self.dimensions.get(key, ()))
            if name in texts
        }

    def decoded(self, key: str) -> Variable:
        """Give an array that reads as its attributes say."""
        array, attributes = self.arrays[key], self.attributes.get(key, {})
        if self.numbers_pixels(key):
            return array  # floats could not hold them all
        if self.dimensions.get(key) and array.dtype.name in _INTEGER_FILLS and "_Unsigned" not in attributes:
            attributes = {"_FillValue": _INTEGER_FILLS[array.dtype.name], **attributes}
        return replace(array, raw=lambda index: _unpacked(array.raw(index), attributes))


def _is_header(group: str) -> bool:
    return group.lower() == "header"


def _in_header(key: str) -> bool:
    return _is_header(posixpath.dirname(key))


def _groups_above(key: str) -> list[str]:
    parts = key.split("/")
    return ["/".join(parts[:depth]) for depth in range(len(parts))]


def _plain(value: Any) -> Any:
    """Give a single value as a Python number or text."""
    value = np.asarray(value).item() if np.size(value) == 1 else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _scalars(attributes: Attributes) -> Header:
    return {name.upper(): _plain(value) for name, value in attributes.items() if np.size(value) == 1}


def _unpacked(stored: Array, attributes: Attributes) -> Array:
    """Apply the CF attributes for packing, missing values and the valid range."""
    packing = {name: _plain(attributes[name]) for name in _PACKING if name in attributes}
    marks = {name: _marks(attributes[name]) for name in _MARKS if name in attributes}
    marks = {name: own for name, own in marks.items() if not np.isnan(own).all()}  # NaN needs no decoding
    values = _cf_decoded(stored, packing | marks)
    low, high = attributes.get("valid_range", (attributes.get("valid_min"), attributes.get("valid_max")))
    for limit, side in ((low, -1), (high, 1)):
        if limit is None:
            continue
        limit = np.atleast_1d(limit)
        if (limit.dtype.kind == "f") == (stored.dtype.kind == "f"):  # then it is packed like the values
            limit = _cf_decoded(limit.astype(stored.dtype), packing)
            side *= np.sign(packing.get("scale_factor", 1))
        values = np.where(values > limit if side > 0 else values < limit, np.nan, values)
    return values


def _marks(attribute: Any) -> Array:
    """Give the numbers that mean missing. Some writers give one as text."""
    if isinstance(text := _plain(attribute), str):
        return np.array(float(text) if text.lstrip("+-")[:1].isdigit() else np.nan)
    return np.asarray(attribute)


def _cf_decoded(stored: Array, attributes: Attributes) -> Array:
    if not attributes:
        return stored
    import xarray

    variable = xarray.DataArray(stored.astype(stored.dtype.newbyteorder("=")), attrs=attributes)
    with warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):
        return np.asarray(xarray.decode_cf(variable.to_dataset(name="values"))["values"])


def _variables(array: Variable) -> dict[str, Variable]:
    """Split an array with named fields into the columns of a table."""
    if not array.dtype.names:
        if array.dtype.hasobject:
            raise InputError("holds Python objects or text, which are never loaded; save an array of numbers")
        return {"": array}

    def column(name: str) -> Variable:
        def raw(index: Index) -> Array:
            return array.raw((slice(None),) * len(array.shape))[name][index]

        return Variable(array.shape + array.dtype[name].shape, array.dtype[name].base, raw)

    return {name: column(name) for name in array.dtype.names}


def _npy_layout(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    return read(stream)


@contextmanager
def _npy(stream: io.BufferedReader, hdu: Choice) -> Iterator[Contents]:
    def raw(index: Index) -> Array:
        return np.load(stream.name, mmap_mode="r", allow_pickle=False)[index]

    if hdu is not None and str(hdu) != "0":
        raise InputError(f"holds one array, so `hdu=` cannot choose {hdu}")
    shape, _, dtype = _npy_layout(stream)
    yield Contents.of(Stored({}, _variables(Variable(shape, dtype, raw))))


@contextmanager
def _npz(stream: io.BufferedReader, hdu: Choice) -> Iterator[Contents]:
    with zipfile.ZipFile(stream) as file:
        members = [member for member in file.infolist() if member.filename.endswith(".npy")]
        arrays = {member.filename.removesuffix(".npy"): _member(stream, file, member) for member in members}
        yield _Archive(arrays, {}, {}).contents(hdu)


def _member(stream: IO[bytes], file: zipfile.ZipFile, member: zipfile.ZipInfo) -> Variable:
    """Describe an array of a ``.npz`` file, of which a part can be read without holding the rest."""
    with file.open(member) as content:
        shape, fortran, dtype = _npy_layout(content)
        start = content.tell()

    def raw(index: Index) -> Array:
        whole = all(isinstance(part, slice) or length == 1 for part, length in zip(index, shape, strict=True))
        with file.open(member) as content:
            if whole or dtype.hasobject:
                return np.lib.format.read_array(content, allow_pickle=False)[index]
            if member.compress_type == zipfile.ZIP_STORED:
                offset = _content_offset(stream, member) + start
                return np.memmap(stream, dtype, "r", offset, shape, "F" if fortran else "C")[index]
            content.seek(start)
            plane = tuple(slice(None) if isinstance(part, slice) else part for part in index)
            if fortran:
                values = _streamed(content, shape[::-1], dtype, plane[::-1]).T
            else:
                values = _streamed(content, shape, dtype, plane)
            return values[tuple(part for part in index if isinstance(part, slice))]

    return Variable(shape, dtype, raw)


def _content_offset(stream: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Find the end of a member's local header: 26 bytes, the lengths of two texts, and those texts."""
    stream.seek(member.header_offset + 26)
    lengths = struct.unpack("<HH", stream.read(4))
    return stream.tell() + sum(lengths)


def _streamed(content: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any], index: Index) -> Array:
    """Read ``array[index]`` from a stream that stands at the start of an array in C order."""
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if isinstance(index[0], int):
        content.seek(index[0] * row_bytes, io.SEEK_CUR)
        return _streamed(content, shape[1:], dtype, index[1:])
    step, parts = max(_CHUNK // row_bytes, 1), []
    for first in range(0, shape[0], step):
        count = min(step, shape[0] - first)
        rows = np.frombuffer(content.read(count * row_bytes), dtype).reshape(count, *shape[1:])
        parts.append(rows[index].copy())
    return np.concatenate(parts)


@contextmanager
def _hdf5(stream: io.BufferedReader, hdu: Choice) -> Iterator[Contents]:
    """Open an HDF5 file, which netCDF-4 files are too."""
    import h5py

    def array(dataset: h5py.Dataset) -> Variable:
        def raw(index: Index) -> Array:
            if dataset.is_virtual:  # whose parts, if absent, would be read as zeros
                raise InputError(f"{dataset.name} is a virtual dataset; give a file that holds the values")
            return np.asarray(dataset[index])

        text = h5py.check_string_dtype(dataset.dtype)
        return Variable(dataset.shape, np.dtype("S") if text else dataset.dtype, raw)

    def axis_names(dataset: h5py.Dataset) -> tuple[str, ...]:
        scales = [dataset] if dataset.is_scale else [axis[0] for axis in dataset.dims if len(axis)]
        return tuple(scale.name.lstrip("/") for scale in scales) if len(scales) == dataset.ndim else ()

    with h5py.File(stream) as file:
        nodes: dict[str, h5py.HLObject] = {"": file}
        file.visititems(nodes.__setitem__)
        if sparse := [posixpath.dirname(key) for key in nodes if key.endswith("/cov_index_map")]:
            yield Contents.of(healsparse_table(stream.name, choose(sparse, hdu, "map")))
            return
        attributes = {key: node.attrs for key, node in nodes.items()}
        datasets = {
            key: node
            for key, node in nodes.items()
            if isinstance(node, h5py.Dataset) and node.shape is not None
            if "not a netCDF variable" not in str(node.attrs.get("NAME"))  # a dimension without values
        }
        arrays = {key: array(dataset) for key, dataset in datasets.items()}
        dimensions = {key: axis_names(dataset) for key, dataset in datasets.items()}
        yield _Archive(arrays, attributes, dimensions).contents(hdu)


@contextmanager
def _netcdf3(stream: io.BufferedReader, hdu: Choice) -> Iterator[Contents]:
    from scipy.io import netcdf_file

    def array(key: str) -> Variable:
        data = file.variables[key].data
        return Variable(data.shape, data.dtype, data.__getitem__)

    if stream.peek().startswith(b"CDF\x05"):
        raise InputError("is in netCDF's format CDF-5; convert it with: nccopy -k nc4 OLD NEW")
    # SciPy warns on closing that arrays still map the file; they are copied before they leave.
    with (
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
        netcdf_file(stream, mmap=True) as file,
    ):
        attributes = {"": file._attributes} | {key: own._attributes for key, own in file.variables.items()}
        dimensions = {key: own.dimensions for key, own in file.variables.items()}
        yield _Archive({key: array(key) for key in file.variables}, attributes, dimensions).contents(hdu)
