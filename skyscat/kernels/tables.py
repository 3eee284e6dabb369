"""The layout of fields, and the tables through which a geometry talks to the kernels.

Fields are arrays ``[map, row, channel, lane]``. A *slot* is one lane of one row, numbered
``row * LANES + lane``. Each pixel has one slot that *owns* it, among the first rows, which are
the ones that kernels compute. Every other slot is a *ghost*: a copy that lets a stencil read
its neighbours as whole rows.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from skyscat._typing import Array
from skyscat.kernels.lanes import LANES
from skyscat.kernels.runtime import helper, kernel

CHUNK = 128  # rows in one job, and in one sum taken at working precision
OUTPUTS = 4  # stencil outputs that are accumulated together

_CACHE_LINE = 64


class Stencil(NamedTuple):
    """The linear map ``out[r, o] = sum_t weights[kind[r], t, o] * field[taps[r, t]]``.

    Rows of one kind share their weights. The sum runs over ``t < length[kind[r]]``.
    """

    taps: Array
    kind: Array
    length: Array
    weights: Array


class Level(NamedTuple):
    """A geometry at one scale.

    Attributes
    ----------
    pixels
        The number of pixels.
    rows
        The number of rows, ghost rows included.
    owned
        ``[computed row, lane]``: 1 where the slot owns its pixel, else 0.
    ghosts
        The copies that fill the ghost slots; see `ghost_copies`.
    wavelet
        Outputs ``2 k`` and ``2 k + 1`` are the real and imaginary parts of filter k. Their
        number is padded to a multiple of `OUTPUTS`.
    turns
        ``[orientation, filter, lane]``: 1 where the filter is that orientation's wavelet in that
        lane, -1 where it is its conjugate, else 0.
    envelope
        The share of the wavelets' energy at each tap.
    down
        Averages this level into the computed rows of the next; None at the coarsest.

    """

    pixels: int
    rows: int
    owned: Array
    ghosts: Array
    wavelet: Stencil
    turns: Array
    envelope: Stencil
    down: Stencil | None


def empty_fields(maps: int, rows: int, channels: int, dtype: DTypeLike) -> Array:
    """Allocate fields whose vectors do not straddle cache lines."""
    memory = np.empty(maps * rows * channels * LANES + LANES, dtype)
    return np.ndarray((maps, rows, channels, LANES), dtype, memory, misalignment(memory))


@kernel
def misalignment(memory: Array) -> int:
    """Count the bytes from the start of `memory` to the start of a cache line."""
    return -np.int64(memory.ctypes.data) % _CACHE_LINE


def ghost_copies(slots: Array, sources: Array) -> Array:
    """Group the copies from `sources` to ghost `slots` into permutations of rows.

    Each gives the source lane of every lane (-1 to leave it), its row, and the source row.
    """
    rows, copy = np.unique((slots // LANES << 32) + sources // LANES, return_inverse=True)
    copies = np.full((len(rows), LANES + 2), -1, np.int32)
    copies[copy, slots % LANES] = sources % LANES
    copies[:, LANES], copies[:, LANES + 1] = np.divmod(rows, 1 << 32)
    return copies


@helper
def chunk_count(rows: int) -> int:
    """Count the jobs in one map."""
    return (rows + CHUNK - 1) // CHUNK


@helper
def locate(job: int, rows: int) -> Any:
    """Give a job's map, first row and end row."""
    which, chunk = divmod(job, chunk_count(rows))
    return which, chunk * CHUNK, min(rows, (chunk + 1) * CHUNK)
