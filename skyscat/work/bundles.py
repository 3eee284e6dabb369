"""Named arrays as bytes: for the work folder, for messages between ranks, and for tables that are mapped.

A bundle is a line of JSON that lists the arrays, their bytes, and a checksum. No bundle outlives the
version that wrote it. NumPy's .npz cannot be mapped, and takes ten times as long over a small result.
"""

import json
import zlib
from collections.abc import Iterator, Mapping

import numpy as np

from skyscat.arrays import Array, Arrays
from skyscat.work.threads import by_blocks

_ALIGNMENT = 64  # bytes: a cache line, and the widest vector that a kernel loads
_WORD = np.dtype("<u8")


def streamed(arrays: Mapping[str, Array], note: object = None) -> Iterator[bytes | memoryview]:
    """Yield the bytes of a bundle, without copying a contiguous array."""
    layout, blocks, offset = [], [], 0
    for name, array in arrays.items():
        if array.dtype.kind in "OV":
            raise TypeError(f"a bundle holds plain numbers and text, and {name} does not")
        layout.append((name, array.dtype.str, array.shape, offset))
        raw = np.frombuffer(np.ascontiguousarray(array).reshape(-1), np.uint8)
        whole = len(raw) // _ALIGNMENT * _ALIGNMENT
        rest = raw[whole:].tobytes().ljust(_ALIGNMENT, b"\0")
        blocks += [raw[:whole].view(_WORD), np.frombuffer(rest, _WORD)]
        offset += whole + _ALIGNMENT
    text = json.dumps([layout, note])
    header = f"{text}{' ' * (-(len(text) + 1) % _ALIGNMENT)}\n".encode()
    yield header
    yield from (block.data for block in blocks)
    yield _checksum(header, blocks)


def unpacked(header: bytes, body: Array) -> tuple[Arrays, object]:
    """Give views of the arrays of a bundle, and its note, from its first line and the bytes that follow.

    Raises
    ------
    ValueError
        If it is torn or damaged.

    """
    words = body.view(_WORD)
    if words[-1:].tobytes() != _checksum(header, [words[:-1]]):
        raise ValueError("the bundle is damaged")
    layout, note = json.loads(header)
    arrays = {name: np.ndarray(shape, dtype, body, offset) for name, dtype, shape, offset in layout}
    return arrays, note


def _checksum(header: bytes, blocks: list[Array]) -> bytes:
    """Add up the words, at the speed of memory: gigabytes of tables are checked on every run."""
    length = sum(map(len, blocks))
    sums = (int(part) for block in blocks for part in by_blocks(np.add.reduce, block))
    total = zlib.crc32(header) + length + sum(sums)
    return (total % 2**64).to_bytes(_WORD.itemsize, "little")


def as_bytes(arrays: Mapping[str, Array]) -> bytes:
    """Give a bundle whole."""
    return b"".join(streamed({name: np.asarray(array) for name, array in arrays.items()}))


def from_bytes(content: bytes) -> Arrays:
    """Undo `as_bytes`. Each array is a copy, so that one which is kept does not hold the others' memory."""
    start = content.index(b"\n") + 1
    arrays, _ = unpacked(content[:start], np.frombuffer(content, np.uint8, offset=start))
    return {name: array.copy() for name, array in arrays.items()}
