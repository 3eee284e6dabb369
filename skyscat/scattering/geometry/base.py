"""What the cascade needs of a geometry, and the cache of its tables."""

import functools
import math
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import cachetools
import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.geometry import store
from skyscat.scattering.geometry.labels import Labels
from skyscat.scattering.kernels.tables import Partition, Patch, partition
from skyscat.sphere.resampling import at_pixels
from skyscat.work.threads import one_blas_thread

CACHE_BYTES = 2**30  # of tables in memory; others are mapped from disk when they are next needed
LEAST_SECONDS = 0.03  # of building, from which tables are worth a file
_MAPPED_DISCOUNT = 64  # of tables in a mapped file, whose pages the system can drop by itself
_DISK_BYTES_A_SECOND = 1e9  # of reading: tables that are built faster than this are not worth a file

Divisions: TypeAlias = int | Labels  # how often each side of the grid is cut, or regions of any shape
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Geometry(Protocol):
    """A grid, its wavelets, and the ever coarser grids below it. It is hashable.

    Scale 0 is the finest. Pixels are numbered as in a whole flattened input at scale 0, and in the
    grid's own order at the others.
    """

    orientations: int
    wavelet: str
    dtype: str  # the working precision
    ranks: int = 1  # that share the patches

    @property
    def partial(self) -> bool:
        """Whether the patches leave out part of the grid, where stores must then hold zeros."""
        return False

    def around(self, weights: Array) -> "Geometry":
        """Give a geometry whose patches may leave out what has no weight in ``[..., pixel]``."""
        return self

    def input_pixels(self) -> Array | None:
        """List the pixels that the input holds, unless it holds all."""
        return None

    def shape(self, scale: int) -> tuple[int, ...]:
        """Give the shape of a whole field."""

    def coarsened(self, scale: int) -> "Geometry":
        """Give the geometry whose finest scale is that one."""

    def bands(self, scale: int) -> int:
        """Count the patches."""

    def patch(self, scale: int, band: int) -> Patch:
        """Give the tables of one patch."""

    def near(self, band: int, array: Array) -> Array:
        """Give the part of an input ``[map, pixel]`` that the finest patch's `sources` refer to."""
        return array

    def store_rows(self, scale: int) -> int:
        """Count the rows of the store that feeds a scale other than the finest."""

    def complete(self, scale: int, stores: Sequence[Array]) -> None:
        """Fill the rows of a scale's stores that other ranks have computed, if they share the patches."""
        return

    def on_any_rank(self, truth: bool) -> bool:
        """Tell whether something is true on any of the ranks that share the patches."""
        return truth

    def pixels(self, scale: int, band: int) -> Array:
        """Give ``[entry, lane]``: the pixels of the entries in ``patch.whole.order``, or -1."""

    def region_count(self, divisions: int) -> int:
        """Count the regions when each side of the grid, or of a base pixel, is cut so often."""

    def regions(self, scale: int, pixels: Array, divisions: int) -> Array:
        """Give the region of each pixel."""

    def region_centres(self, divisions: int) -> Array:
        """Give ``[region, axis]``: where each region lies, in sides of the grid or of a base pixel."""

    def side(self, scale: int) -> int:
        """Count the pixels along the shortest side of the grid, or of a base pixel."""


def _size(tables: object) -> int:
    if isinstance(tables, tuple):
        return sum(map(_size, {id(table): table for table in tables}.values()))
    if not isinstance(tables, np.ndarray):
        return 0
    return tables.nbytes // (_MAPPED_DISCOUNT if store.is_mapped(tables) else 1)


_cache = cachetools.TTLCache[Hashable, object](CACHE_BYTES, store.LEASE_SECONDS, getsizeof=_size)
_lock = threading.Lock()


def cached(function: _Function) -> _Function:
    """Keep the function's tables in memory, in one cache of `CACHE_BYTES`, and on disk if they are slow."""

    @functools.wraps(function)
    def read_or_build(*arguments: object) -> object:
        path = store.path_for(function, arguments)
        if path and (tables := store.read(path)) is not None:
            return tables
        start = time.thread_time()
        with one_blas_thread():  # stencils are many small systems
            tables = function(*arguments)
        if path and time.thread_time() - start > LEAST_SECONDS + _size(tables) / _DISK_BYTES_A_SECOND:
            store.write(path, tables)
        return tables

    return cachetools.cached(_cache, lambda *args: (function, *args), _lock)(read_or_build)  # type: ignore[return-value]


def clear_cache() -> None:
    """Release the memory of all cached tables."""
    with _lock:
        _cache.clear()


def count_regions(geometry: Geometry, divisions: Divisions) -> int:
    """Count the regions whose sums are kept apart."""
    return divisions.count if isinstance(divisions, Labels) else geometry.region_count(divisions)


def _regions(geometry: Geometry, scale: int, pixels: Array, divisions: Divisions) -> Array:
    if isinstance(divisions, Labels):
        return divisions.at(geometry.shape(scale), pixels)
    return geometry.regions(scale, pixels, divisions)


@cached
def regional_partition(geometry: Geometry, scale: int, band: int, divisions: Divisions) -> Partition:
    """Split the sums of a patch among the geometry's regions."""
    regions = _regions(geometry, scale, geometry.pixels(scale, band), divisions)
    return partition(geometry.patch(scale, band).whole.order, regions)


@cached
def region_labels(geometry: Geometry, divisions: Divisions) -> Array:
    """Give the region of each pixel of the input."""
    listed = geometry.input_pixels()
    return labels_of(geometry, divisions, range(math.prod(geometry.shape(0))) if listed is None else listed)


def labels_of(geometry: Geometry, divisions: Divisions, pixels: Array | range) -> Array:
    """Give the region of some pixels of the finest scale, in 16 bits if they fit: one kernel then serves."""
    dtype = np.promote_types(np.min_scalar_type(count_regions(geometry, divisions)), np.uint16)
    return at_pixels(lambda _, some: _regions(geometry, 0, some, divisions), pixels, dtype)
