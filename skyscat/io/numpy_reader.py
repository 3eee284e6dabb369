"""Opening NumPy's ``.npy`` and ``.npz`` files."""

import io
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from numpy.lib import format as npy

from skyscat.arrays import Array, Shape
from skyscat.errors import InputError
from skyscat.io.archive import Archive, Member
from skyscat.io.stored import Choice, Index, OpenFile, Stored, Variable
from skyscat.work import memory

_COPIES = 3  # of a stack: as stored, and as maps, whose floats may be twice as wide
_BUFFER_BYTES = 2**18  # unpacked at a time, as NumPy itself does


def _read_header(stream: IO[bytes]) -> tuple[Shape, bool, np.dtype[np.generic]]:
    """Give an array's shape, whether it is in Fortran's order, and its type."""
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    return read(stream)


@contextmanager
def open_npy(stream: io.BufferedReader, hdu: Choice) -> Iterator[Stored]:
    """Open a file of one array."""

    def raw(index: Index) -> Array:
        return np.load(stream.name, mmap_mode="r", allow_pickle=False)[index]

    if hdu is not None and str(hdu) != "0":
        raise InputError(f"holds one array, so `hdu=` cannot choose {hdu}")
    shape, _, dtype = _read_header(stream)
    yield Stored({}, Variable(shape, dtype, raw).columns())


@contextmanager
def open_npz(stream: io.BufferedReader, hdu: Choice) -> Iterator[OpenFile]:
    """Open a zip file of arrays. Those that were read are checked when the block ends."""
    with zipfile.ZipFile(stream) as file:
        names = [name for name in file.namelist() if name.endswith(".npy")]
        arrays = {name.removesuffix(".npy"): _ZippedArray(file, name) for name in names}
        members = {key: Member(Variable(a.shape, a.dtype, a.read)) for key, a in arrays.items()}
        yield Archive(members).choose(hdu)
        for array in arrays.values():
            array.finish()


class _ZippedArray:
    """An array of a ``.npz`` file, of which one plane can be read without holding the others.

    `numpy.load` holds the whole stack: ``skyscat stats`` on one of 100 maps of nside 256 then needs 0.43 GB
    against 0.25 GB. This only reads forward, and on to the end, since `zipfile` checks the CRC there, and
    only if it has seen every byte.
    """

    def __init__(self, file: zipfile.ZipFile, name: str) -> None:
        self._file, self._name = file, name
        self._content: IO[bytes] | None = None
        self._passes = 0
        self._whole: Array | None = None
        with file.open(name) as content:
            self.shape, self._fortran, self.dtype = _read_header(content)
            self._start = content.tell()

    def read(self, index: Index) -> Array:
        """Give ``array[index]``."""
        plane = tuple(slice(None) if isinstance(part, slice) else part for part in index)
        if all(part == slice(None) or length == 1 for part, length in zip(plane, self.shape, strict=True)):
            return npy.read_array(self._at(0), allow_pickle=False)[index]
        # Maps that are interleaved take a pass each. Once that shows, hold the stack if it fits beside them.
        size = math.prod(self.shape) * self.dtype.itemsize
        if self._whole is None and self._passes > 1 and _COPIES * size < memory.available():
            self._whole = npy.read_array(self._at(0), allow_pickle=False)
        if self._whole is not None:
            return self._whole[index]
        if self._fortran:
            values = self._plane(self._start, self.shape[::-1], plane[::-1]).T
        else:
            values = self._plane(self._start, self.shape, plane)
        return values[tuple(part for part in index if isinstance(part, slice))]

    def finish(self) -> None:
        """Read on to the end, where `zipfile` raises if any byte was wrong."""
        while self._content and self._content.read(_BUFFER_BYTES):
            pass

    def _plane(self, start: int, shape: Shape, index: Index) -> Array:
        """Read ``array[index]`` of an array in C order that begins at byte `start`."""
        row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        if isinstance(index[0], int):
            return self._plane(start + index[0] * row_bytes, shape[1:], index[1:])
        content, step, parts = self._at(start), max(_BUFFER_BYTES // row_bytes, 1), []
        for first in range(0, shape[0], step):
            count = min(step, shape[0] - first)
            rows = np.frombuffer(content.read(count * row_bytes), self.dtype).reshape(count, *shape[1:])
            parts.append(rows[index].copy())
        return np.concatenate(parts)

    def _at(self, position: int) -> IO[bytes]:
        """Give the content from a `position`. Planes that are asked for in order take one pass."""
        if self._content is None or self._content.tell() > position:
            self.finish()
            self._content = self._file.open(self._name)
            self._passes += 1
        for first in range(self._content.tell(), position, _BUFFER_BYTES):
            self._content.read(min(_BUFFER_BYTES, position - first))
        return self._content
