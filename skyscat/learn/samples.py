"""Rows of features, kept on disk so that memory does not grow with their number."""

import tempfile
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from skyscat.arrays import Array

_BLOCK_BYTES = 2**20


class Block(NamedTuple):
    """Some rows: a number for each, unique among ranks; the sky behind it; and its features."""

    number: Array
    exposure: Array
    features: Array


class Spool:
    """Rows that are written once and read many times, in blocks, from a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BLOCK_BYTES)  # noqa: SIM115
        self._width = 0

    def append(self, block: Block) -> None:
        """Add rows."""
        rows = np.column_stack(block).astype(np.float64)
        self._width = rows.shape[1]
        self._file.write(rows.tobytes())

    def clear(self) -> None:
        """Drop all rows."""
        self._file.seek(0)
        self._file.truncate()

    def __iter__(self) -> Iterator[Block]:
        self._file.seek(0)
        while self._width and (data := self._file.read(_BLOCK_BYTES // (8 * self._width) * 8 * self._width)):
            rows = np.frombuffer(data).reshape(-1, self._width)
            yield Block(rows[:, 0].astype(np.int64), rows[:, 1], rows[:, 2:])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
