"""The versioned netCDF file that holds coefficients or a model.

xarray reads it, and h5netcdf writes it. xarray cannot append along an axis, as a batch that exceeds the
memory needs, and with it a cold ``skyscat stats`` at nside 64 takes 1.9 s of processor time against 1.55 s.
"""

import io
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, about
from skyscat.io.containers import parsing
from skyscat.io.drafts import draft_beside
from skyscat.io.output import check_new, new_file
from skyscat.work import memory

if TYPE_CHECKING:
    import xarray as xr
    from _typeshed import ReadableBuffer

FORMAT_VERSION = 3


def stamp(content: str) -> dict[str, str | int]:
    """Give the attributes that mark a dataset as skyscat's."""
    from skyscat import __version__

    return {"skyscat_content": content, "skyscat_format": FORMAT_VERSION, "skyscat_version": __version__}


class Contents(NamedTuple):
    """The arguments of an ``xarray.Dataset``.

    A variable or a coordinate is a tuple: its axes and values, then any attributes and encoding.
    """

    variables: Mapping[str, tuple[Any, ...]]
    coordinates: Mapping[str, tuple[Any, ...]]
    attributes: Mapping[str, object]


def write_dataset(path: PathLike, dataset: Contents, *, overwrite: bool) -> None:
    """Write a dataset, whole or not at all, with a checksum on each array of numbers."""
    with Writer(path, overwrite=overwrite) as writer:
        writer.write(dataset)
        writer.finish(dataset.attributes)


class _DeferringFile(io.FileIO):
    """A file that keeps a failure to write, as on a full disk, from HDF5, which does not recover."""

    failure: OSError | None = None

    def write(self, data: "ReadableBuffer") -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = error
            return size or 0


class Writer(ExitStack):
    """A netCDF file in the making, which takes the place of `path` only at `finish`.

    Use it in a ``with`` block, which removes a failed draft. The `growing` axes can be extended.
    """

    def __init__(self, path: PathLike, *, overwrite: bool, growing: tuple[str, ...] = ()) -> None:
        import h5netcdf

        super().__init__()
        check_new(path, overwrite=overwrite)
        self._path = path
        self._overwrite = overwrite
        self._growing = growing
        with about(path), ExitStack() as stack:
            self._draft = stack.enter_context(draft_beside(path))
            self._raw = stack.enter_context(_DeferringFile(self._draft, "w+"))
            self.file = stack.enter_context(h5netcdf.File(self._raw, "w"))
            self.push(stack.pop_all())

    def write(self, contents: Contents) -> None:
        """Write the variables and the coordinates."""
        labels = {name: _axes(axes) for name, (axes, *_) in contents.coordinates.items()}
        for name, (given, values, *options) in {**contents.variables, **contents.coordinates}.items():
            axes, values = _axes(given), np.asarray(values)
            for axis, size in zip(axes, values.shape, strict=True):
                if axis not in self.file.dimensions:
                    self.file.dimensions[axis] = None if axis in self._growing else size
                if axis in self._growing:
                    self.file.resize_dimension(axis, size)
            self._create(name, axes, values.dtype, *options)
            own = [label for label, along in labels.items() if {*along} <= {*axes} and (label,) != along]
            if own and name not in labels:
                self.file[name].attrs["coordinates"] = " ".join(own)
            self._fill(name, tuple(map(slice, values.shape)), values)

    def append(self, contents: Contents, axis: str, count: int) -> None:
        """Add the `count` entries that like contents have along a growing axis."""
        start = self.file.dimensions[axis].size
        self.file.resize_dimension(axis, start + count)
        for name, (given, values, *_) in {**contents.variables, **contents.coordinates}.items():
            if axis in _axes(given):
                index = tuple(slice(start, None) if own == axis else slice(None) for own in _axes(given))
                self._fill(name, index, np.asarray(values))

    def finish(self, attributes: Mapping[str, object]) -> None:
        """Set the file's attributes, and put it in its place."""
        self.file.attrs.update(attributes)
        self.file.close()
        self._raw.close()
        self._check()
        with new_file(self._path, overwrite=self._overwrite) as draft:
            self._draft.replace(draft)

    def _fill(self, name: str, index: tuple[slice, ...], values: Array) -> None:
        self.file[name][index] = values.astype(object) if values.dtype.kind == "U" else values
        self._check()

    def _create(
        self,
        name: str,
        axes: tuple[str, ...],
        dtype: np.dtype[np.generic],
        attributes: Mapping[str, object] | None = None,
        encoding: Mapping[str, object] | None = None,
    ) -> None:
        import h5py

        attributes = dict(attributes or {})
        options: dict[str, object] = {}
        if dtype.kind in "OU":
            dtype = h5py.string_dtype()
        elif axes and all(self.file.dimensions[axis].size for axis in axes):
            options = {"fletcher32": True, "chunks": True, "chunking_heuristic": "h5py"}
            if encoding and encoding.get("zlib"):
                options["compression"] = "gzip"
        if dtype.kind == "b":  # which netCDF lacks; xarray knows this mark
            dtype, attributes["dtype"] = np.dtype(np.int8), "bool"
        self.file.create_variable(name, axes, dtype, **options).attrs.update(attributes)

    def _check(self) -> None:
        if self._raw.failure:
            with about(self._path):
                raise self._raw.failure


def _axes(given: str | tuple[str, ...]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def read_dataset(path: PathLike) -> "xr.Dataset":
    """Read a file that skyscat wrote, into memory."""
    import xarray as xr

    with parsing(path, "skyscat netCDF"), open(path, "rb") as stream:
        _check_header(stream)
        # By its class: given a name, xarray first searches every installed package for others.
        return xr.load_dataset(stream, engine=xr.backends.H5netcdfBackendEntrypoint)


def _check_header(stream: io.BufferedReader) -> None:
    """Look before xarray does, which reads coordinates of any size on opening."""
    import h5py

    with h5py.File(stream) as file:
        if "skyscat_format" not in file.attrs:
            raise InputError("not a file that skyscat wrote")
        if (version := file.attrs["skyscat_format"].item()) > FORMAT_VERSION:
            raise InputError(
                f"format {version} is newer than this skyscat reads ({FORMAT_VERSION}); upgrade it"
            )
        size = sum(array.nbytes for array in file.values() if isinstance(array, h5py.Dataset))
    memory.require(2 * size, "loading it", "open it with xarray, which reads in parts")
    stream.seek(0)
