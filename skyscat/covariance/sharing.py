"""The cascade of one map, over many ranks.

Each rank takes some of every scale's patches. If it holds only a part of the map, it first fetches the
pixels that they read. Between two scales, ranks swap the rows of the store along their borders. Every
pixel counts in one patch, so the ranks' sums add up to those of the map.
"""

import dataclasses
import math
import mmap
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from skyscat import healpix
from skyscat.arrays import Array
from skyscat.covariance.cascade import Cascade, Input, scatter
from skyscat.geometry.base import Geometry
from skyscat.geometry.rings import rings_of
from skyscat.geometry.sphere import Sphere, occupied_rings
from skyscat.kernels.devices import NUMBA
from skyscat.kernels.tables import Patch
from skyscat.parallel import for_each
from skyscat.ranks import DEALT_NSIDE, World, team_for

_RUN = 1024  # pixels that are fetched together: a square, which fills a page of memory
_SAMPLED_ROWS = 2**16  # of a patch, that a thread looks through at a time


class _Share:
    """The `Geometry` of one rank: a sphere, less the patches of the others."""

    def __init__(self, sphere: Sphere, team: World) -> None:
        self._sphere = sphere
        self._team = team

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sphere, name)

    def _own(self, scale: int) -> range:
        """Give this rank's bands, which may be none."""
        count, rank, size = self._sphere.bands(scale), self._team.rank, self._team.size
        return range(count * rank // size, count * (rank + 1) // size)

    def around(self, weights: Array) -> "_Share":
        return self

    def bands(self, scale: int) -> int:
        """Count the patches. A rank that has none repeats another's, to keep in step, and adds nothing."""
        return max(len(self._own(scale)), 1)

    def patch(self, scale: int, band: int) -> Patch:
        own = self._own(scale)
        patch = self._sphere.patch(scale, own.start + band)
        return patch if own else patch._replace(areas=np.zeros_like(patch.areas))

    def pixels(self, scale: int, band: int) -> Array:
        return self._sphere.pixels(scale, self._own(scale).start + band)

    def complete(self, scale: int, stores: Sequence[Array]) -> None:
        wanted, held = np.zeros((2, self._sphere.store_rows(scale)), bool)
        for band in range(self.bands(scale)):
            rows = self.patch(scale, band).sources[:, -1]
            wanted[rows[rows >= 0]] = True
        for band in range(self.bands(scale - 1)):
            down = self.patch(scale - 1, band).down
            assert down
            held[down.rows] = True
        offered = held & bool(self._own(scale - 1))
        for target, going, source, coming in _routes(self._team, wanted & ~held, offered):
            for store in stores:
                store[:, coming] = _swapped(self._team, store, going, target, len(coming), source)

    def fetched(self, parts: Sequence[Array]) -> list[Array]:
        """Give whole arrays ``[..., pixel]`` from their parts. Only what this rank reads is filled in."""
        count = healpix.count(self._sphere.nside)
        run, span = min(count // healpix.count(DEALT_NSIDE), _RUN), self._team.span(count)
        wanted, held = self._runs_read(run), np.zeros(count // run, bool)
        held[span.start // run : span.stop // run] = True
        routes = list(_routes(self._team, wanted & ~held, held))
        kept, first = np.flatnonzero(wanted & held), span.start // run
        wholes = []
        for part in parts:
            wholes.append(_untouched((*part.shape[:-1], count), part.dtype))
            own, whole = part.reshape(-1, len(span) // run, run), wholes[-1].reshape(-1, count // run, run)
            _copy_rows(own, kept - first, whole, kept)
            for target, going, source, coming in routes:
                whole[:, coming] = _swapped(self._team, own, going - first, target, len(coming), source)
        return wholes

    def _runs_read(self, run: int) -> Array:
        """Tell which runs of so many pixels the finest patches read."""
        read = np.zeros(healpix.count(self._sphere.nside) // run, bool)
        for band in range(self.bands(0)):
            pixels = self.patch(0, band).sources
            blocks = np.array_split(pixels, len(pixels) // _SAMPLED_ROWS + 1)
            for_each(lambda block: read.put(block // run, True), blocks)
        return read


def _untouched(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Give zeros that take memory only where they are set. NumPy's own would take it in pages of 2 MB."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    return np.ndarray(shape, dtype, memory)


def _copy_rows(source: Array, rows: Array, target: Array, places: Array) -> None:
    def copy(start: int) -> None:
        some = slice(start, start + _RUN)
        target[:, places[some]] = source[:, rows[some]]

    for_each(copy, range(0, len(rows), _RUN))


def _routes(team: World, wanted: Array, offered: Array) -> Iterator[tuple[int, Array, int, Array]]:
    """Plan the exchanges that bring each rank its `wanted` rows, from the ranks that have `offered` them.

    Each is a rank and the rows that go to it, and another and the rows that come from that.
    """
    packed = team.gather(np.packbits([wanted, offered], axis=1).tobytes())
    wants, offers = np.frombuffer(b"".join(packed), np.uint8).reshape(team.size, 2, -1).swapaxes(0, 1)
    for step in range(1, team.size):
        target, source = (team.rank + step) % team.size, (team.rank - step) % team.size
        going = np.flatnonzero(np.unpackbits(offers[team.rank] & wants[target]))
        coming = np.flatnonzero(np.unpackbits(offers[source] & wants[team.rank]))
        yield target, going, source, coming


def _swapped(team: World, array: Array, rows: Array, target: int, count: int, source: int) -> Array:
    """Send some `rows` of an array ``[map, row, ...]`` to one rank, and give `count` rows from another."""
    received = np.empty((len(array), count, *array.shape[2:]), array.dtype)
    team.swap(array.take(rows, axis=1), target, received, source)
    return received


def shared_scatter(cascade: Cascade, ranks: World) -> Array:
    """Do `scatter`, with this rank's team if the map is a large sphere.

    `ranks` are those that each have a part of the cascade's pixels.
    """
    sphere, weights = cascade.geometry, cascade.weights
    if not isinstance(sphere, Sphere) or cascade.kernels is not NUMBA:
        return scatter(cascade)
    team = ranks if ranks.size > 1 else team_for(cascade.inputs[0].values.shape[1])
    if team.size == 1 or not _has_one_map(team, cascade):
        return scatter(cascade)
    if weights is not None:
        sphere = _around(sphere, weights, ranks) if ranks.size > 1 else sphere.around(weights)
    share = _Share(dataclasses.replace(sphere, ranks=team.size), team)
    if ranks.size > 1:
        values, scalings = zip(*cascade.inputs, strict=True)
        wholes = share.fetched(values if weights is None else (*values, weights))
        inputs = [*map(Input, wholes, scalings)]
        cascade = cascade._replace(inputs=inputs, weights=None if weights is None else wholes[-1])
    return team.sum(scatter(cascade._replace(geometry=cast(Geometry, share))))


def _has_one_map(team: World, cascade: Cascade) -> bool:
    """Tell by their means and deviations that ranks have the same maps, as random ones need not be."""
    scalings = np.array([scaling for _, scaling in cascade.inputs])
    return len(set(team.gather(scalings.tobytes()))) == 1


def _around(sphere: Sphere, weights: Array, ranks: World) -> Sphere:
    """Do `Sphere.around` for weights that are in parts, on a coarse map of where there are any."""
    coarse = min(2 * DEALT_NSIDE, sphere.nside)
    zoom = sphere.nside // coarse
    greatest = weights.reshape(-1, weights.shape[-1] // zoom**2, zoom**2).max(axis=(0, 2))
    extent = occupied_rings(rings_of(coarse), True, ranks.joined(greatest))
    return dataclasses.replace(sphere, extent=extent and range(extent.start * zoom, extent.stop * zoom))
