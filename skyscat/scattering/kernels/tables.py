"""The layout of fields, and the tables through which a geometry talks to the kernels.

Fields are arrays ``[map, row, channel, lane]``. A *slot* is one lane of one row, numbered
``row * LANES + lane``. Each pixel has one slot that *owns* it. Every other slot is a *ghost*:
a copy that lets a stencil read its neighbours as whole rows. Together the ghosts are the *halo*.

A scale is worked through in *patches*, each small enough to bound memory. Between scales,
fields rest in a *store*, which has no ghosts and from which the patches are filled.
"""

import collections
import contextlib
import functools
import math
import weakref
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from skyscat.arrays import Array
from skyscat.scattering.kernels.lanes import CACHE_LINE, LANES, prefetch
from skyscat.scattering.kernels.runtime import helper, inlined, kernel

CHUNK = 128  # rows in one job, and in one sum taken at working precision
NEGLIGIBLE_POWER = 1e-30  # of a standardised field: a modulus this small has no gradient
NEGLIGIBLE_WEIGHT = 1e-30  # under an average's taps: float32 still holds its inverse, with a margin of 1e8

# The channels of a mask, which is laid out as fields are. FIELD and MODULI hold the *coverage* of those:
# how much of each pixel was observed. TRUST says how far its wavelet coefficients can be relied on,
# and the channels from WEIGHTS on hold the user's weights. An array of no masks means that there is none.
FIELD, MODULI, TRUST, WEIGHTS = range(4)

_MOST_FILTERS = 4  # that are applied together: their real and imaginary sums keep the processor busy
_ROUNDING = 1e-15  # of a weight that is zero by symmetry
_MOST_JOBS = 256  # of one sum: enough for the threads of a node, and each has totals of its own
# Bytes of a `Workspace`. The allocator itself reuses smaller blocks, and larger ones are too much to keep.
_LEAST_REUSED, _MOST_REUSED = 2**22, 2**28
_FRONTIER = 6  # taps of the way down in its last three rings; a wavelet moves on by one row only
_AHEAD = 24  # entries between asking for a row and reading it: about the time that memory takes

Block = tuple[int, ...]


class Stencil(NamedTuple):
    """A linear map between rows.

    Its entry e, of kind ``k = kind[e]``, computes for each output o::

        out[rows[e], o] = sum(weights[k, t, o] * field[taps[k, t] + shift[e]] for t < length[k])

    The lanes share their weights, unless those have a fourth axis, of the lanes. In a wavelet, the
    first ``pairs[k]`` taps have the conjugate weights of as many at the other end, in reverse order.
    ``frontier[k]`` has the taps in the last rows, which no earlier entry has read.
    """

    rows: Array
    kind: Array
    shift: Array
    length: Array
    taps: Array
    weights: Array
    pairs: Array
    frontier: Array


class Partition(NamedTuple):
    """Jobs that sum over a wavelet's entries: job i takes ``order[bounds[i] : bounds[i + 1]]``.

    The sum of its lane g belongs to ``region[i, g]``. With one column, lanes are summed too.
    """

    order: Array
    bounds: Array
    region: Array


class SpinStencils(NamedTuple):
    """What a patch needs for Q and U: stencils with complex weights, as `stokes.combine` takes them.

    `separation` gives E and B. `bridge` fills gaps, and `down` is the patch's own with parallel transport.
    """

    separation: Stencil
    bridge: Stencil
    down: Stencil | None
    handedness: Array


class Patch(NamedTuple):
    """Part of a geometry at one scale.

    Attributes
    ----------
    rows
        The number of rows, ghost rows included.
    sources
        At the finest scale, ``[row, lane]``: the pixel of the input in each slot, or -1 for
        zero. At the others, the `copies` that fill the patch from the store.
    ghosts
        The `copies` that fill the ghost slots.
    mask_ghosts
        The same for a mask. They differ where a field is padded with zeros, which count as
        observed if the pixels next to them are.
    wavelet
        Outputs ``2 k`` and ``2 k + 1`` are the real and imaginary parts of filter k. The
        filters are padded to whole blocks: see `filter_block`.
    turns
        ``[orientation, filter, lane]``: 1 where the filter is that orientation's wavelet in that
        lane, -1 where it is its conjugate, else 0.
    envelope
        The share of the wavelets' energy at each tap.
    down
        Averages the patch into the store of the next scale; None at the coarsest.
    areas, area_of
        ``areas[area_of[e], lane]`` is the weight in the means of each lane of the wavelet's
        entry e: zero in a ghost slot.
    whole
        The entries that count in the means, as one region. The others belong to other patches.
    spin
        None, unless the geometry was made for spin 2.

    """

    rows: int
    sources: Array
    ghosts: Array
    mask_ghosts: Array
    wavelet: Stencil
    turns: Array
    envelope: Stencil
    down: Stencil | None
    areas: Array
    area_of: Array
    whole: Partition
    spin: SpinStencils | None = None


def stencil(rows: Array, kind: Array, shift: Array, length: Array, taps: Array, weights: Array) -> Stencil:
    """Make a stencil with the index types that kernels are compiled for."""
    rows, kind, shift, length, taps = (
        np.ascontiguousarray(indices, np.uint32) for indices in (rows, kind, shift, length, taps)
    )
    weights, pairs = np.ascontiguousarray(weights), np.zeros_like(length)
    is_wavelet = weights.shape[2] % 2 == 0
    frontier = np.sort(taps)[:, -1 if is_wavelet else -_FRONTIER :].copy()
    if is_wavelet:
        _count_pairs(weights.reshape(*weights.shape[:3], -1), length, pairs)
    return Stencil(rows, kind, shift, length, taps, weights, pairs, frontier)


@kernel
def _count_pairs(weights: Array, length: Array, pairs: Array) -> None:
    for kind in range(len(length)):
        last = np.int64(length[kind]) - 1
        for tap in range(length[kind] // 2):
            conjugate = True
            for output, lane in np.ndindex(weights.shape[2:]):
                near, far = weights[kind, tap, output, lane], weights[kind, last - tap, output, lane]
                conjugate &= abs(near + far if output % 2 else near - far) < _ROUNDING
            if not conjugate:
                break
            pairs[kind] += 1


def envelope_of(wavelet: Stencil) -> Stencil:
    """Give the stencil of the wavelets' energy, normalised."""
    return wavelet._replace(weights=energies(wavelet.weights))


def energies(weights: Array) -> Array:
    """Give ``[kind, tap, 1]``: each tap's share of the energy of weights ``[kind, tap, output]``."""
    energy = np.einsum("kto,kto->kt", weights, weights)[..., None]
    return np.asarray(energy / energy.sum(axis=1, keepdims=True))


def padded_outputs(filters: int) -> int:
    """Count the outputs of a wavelet stencil with that many complex filters."""
    return 2 * len(filter_block(filters)) * math.ceil(filters / _MOST_FILTERS)


@functools.cache
def filter_block(filters: int) -> Block:
    """Count up to the number of filters that are applied together. Kernels are compiled for that number."""
    return tuple(range(math.ceil(filters / math.ceil(filters / _MOST_FILTERS))))


def partition(entries: Array, regions: Array | None = None) -> Partition:
    """Split `entries` into jobs whose lanes each lie in one of `regions` ``[entry, lane]``."""
    groups, kinds = np.zeros(len(entries), np.intp), np.zeros((1, 1), np.int32)
    if regions is not None:
        changes = np.r_[True, (regions[1:] != regions[:-1]).any(axis=1)]
        kinds, group = np.unique(regions[changes], axis=0, return_inverse=True)
        groups = group[np.cumsum(changes) - 1]
        order = np.argsort(groups, kind="stable")
        entries, groups = entries[order], groups[order]
    # Lanes kept apart make large outputs, so that longer jobs pay.
    size = CHUNK * -(-len(entries) // (CHUNK * _MOST_JOBS)) * (1 if regions is None else 8)
    rank = np.arange(len(entries)) - np.searchsorted(groups, np.arange(len(kinds)))[groups]
    starts = np.flatnonzero(rank % size == 0)
    region = kinds[groups[starts]].astype(np.int32)
    return Partition(entries.astype(np.uint32), np.r_[starts, len(entries)], region)


def copies(sources: Array, *, in_place: bool) -> Array:
    """Group the copies from the slots `sources` ``[row, lane]`` into permutations of rows.

    Each gives the source lane of every lane (-1 to leave it), its row, and the source row (-1 for
    zeros, where the source is negative). In place, slots that are their own source are left.
    """
    sources = np.ascontiguousarray(sources, np.int32)
    out = np.empty((_group(sources, in_place, np.empty((0, LANES + 2), np.int32)), LANES + 2), np.int32)
    _group(sources, in_place, out)
    return out


@kernel
def _group(sources: Array, in_place: bool, out: Array) -> int:
    """Count the copies, and write them unless `out` is empty."""
    count, seen = 0, np.empty(LANES, np.int32)
    for row in range(len(sources)):
        distinct = 0
        for lane in range(LANES):
            source = max(sources[row, lane], -1)
            if in_place and source == row * LANES + lane:
                continue
            i = 0
            while i < distinct and seen[i] != source // LANES:
                i += 1
            if i == distinct:
                seen[i], distinct = source // LANES, distinct + 1
                if len(out):
                    for other in range(LANES):
                        out[count + i, other] = -1
                    out[count + i, LANES], out[count + i, LANES + 1] = row, seen[i]
            if len(out):
                out[count + i, lane] = source % LANES
        count += distinct
    return count


def empty_fields(maps: int, rows: int, channels: int, dtype: DTypeLike, clear: bool = False) -> Array:
    """Allocate fields whose vectors do not straddle cache lines; if `clear`, as zeros."""
    memory = (np.zeros if clear else np.empty)(maps * rows * channels * LANES + LANES, dtype)
    return np.ndarray((maps, rows, channels, LANES), dtype, memory, misalignment(memory))


class Workspace:
    """Memory that one patch after another uses, since fresh pages can cost a fifth of a transform."""

    def __init__(self) -> None:
        self._idle: collections.deque[Array] = collections.deque(maxlen=1)

    def fields(self, maps: int, rows: int, channels: int, dtype: DTypeLike) -> Array:
        """Give `empty_fields`, in the memory of the last ones if nothing refers to those any more."""
        size = maps * rows * channels * LANES * np.dtype(dtype).itemsize + CACHE_LINE
        if not _LEAST_REUSED < size < _MOST_REUSED:
            return empty_fields(maps, rows, channels, dtype)
        memory = np.empty(0, np.uint8)
        with contextlib.suppress(IndexError):
            memory = self._idle.pop()
        if len(memory) < size:
            memory = np.empty(size + size // 8, np.uint8)  # the next patch may be a little larger
        loan = np.frombuffer(memory.data, np.uint8)  # the base of every view
        weakref.finalize(loan, self._idle.append, memory)
        return np.ndarray((maps, rows, channels, LANES), dtype, loan, misalignment(memory))


@kernel
def misalignment(memory: Array) -> int:
    """Count the bytes from the start of `memory` to the start of a cache line."""
    return -np.int64(memory.ctypes.data) % CACHE_LINE  # type: ignore[return-value]


@helper
def chunk_count(rows: int) -> int:
    """Count the jobs in one map."""
    return (rows + CHUNK - 1) // CHUNK


@helper
def locate(job: int, rows: int) -> tuple[int, int, int]:
    """Give a job's map, first row and end row."""
    which, chunk = divmod(job, chunk_count(rows))
    return which, chunk * CHUNK, min(rows, (chunk + 1) * CHUNK)


@inlined
def fetch_ahead(fields: Array, which: int, first: int, end: int, stencil: Stencil, entry: int) -> None:
    """Ask for some channels of the rows that a later entry will be the first to read.

    A stencil's reads hop between rings, so the processor does not foresee them.
    """
    later = np.uint64(min(int(entry) + _AHEAD, len(stencil.rows) - 1))
    kind, shift = stencil.kind[later], stencil.shift[later]
    for tap in range(np.uint64(stencil.frontier.shape[1])):
        for channel in range(first, end):
            prefetch(fields, (which, stencil.frontier[kind, tap] + shift, channel))
