"""The cascade of one map, over many ranks.

Each rank takes some of every scale's patches. If it holds only a part of the map, it fetches the pixels
of each finest patch as it comes to that. Between two scales, ranks swap the rows of the store along their
borders. Every pixel counts in one patch, so the ranks' sums add up to those of the map.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.batches import Batch
from skyscat.scattering.cascade import scatter
from skyscat.scattering.geometry.base import Geometry, clear_cache
from skyscat.scattering.geometry.rings import rings_of
from skyscat.scattering.geometry.sphere import Sphere, occupied_rings
from skyscat.scattering.kernels.devices import NUMBA, Kernels
from skyscat.scattering.kernels.runtime import frozen, kernel
from skyscat.scattering.kernels.tables import Patch
from skyscat.sphere import healpix
from skyscat.work.ranks import DEALT_NSIDE, World, team_for
from skyscat.work.threads import by_blocks

_RUN_BITS = 8  # pixels are fetched in squares of 256: larger ones overhang a band by much


class _Route(NamedTuple):
    """The rows that a rank sends, how many of them go to each rank, and the same for those that come."""

    sent: Array
    going: Array
    received: Array
    coming: Array

    @classmethod
    def of(cls, team: World, wanted: Array, offered: Array) -> "_Route":
        """Plan to bring each rank its `wanted` rows, from the ranks that have `offered` them.

        A rank is asked only for rows between its first and its last, so no message grows with the team.
        """
        own, wants = np.flatnonzero(offered), np.flatnonzero(wanted)
        extents = team.joined(np.c_[[own[0], own[-1] + 1] if len(own) else [0, 0]])
        starts, ends = np.searchsorted(wants, extents)
        asked = np.concatenate([wants[start:end] for start, end in zip(starts, ends, strict=True)])
        one_each, ranks = np.ones(team.size, int), np.arange(team.size)
        asking = ends - starts
        being_asked = team.exchanged(asking, one_each, one_each)
        requests = team.exchanged(asked, asking, being_asked)
        is_sent = offered[requests]
        is_received = team.exchanged(is_sent, being_asked, asking)
        going = np.bincount(ranks.repeat(being_asked)[is_sent], minlength=team.size)
        coming = np.bincount(ranks.repeat(asking)[is_received], minlength=team.size)
        return cls(requests[is_sent], going, asked[is_received], coming)


class _Share:
    """The `Geometry` of one rank: a sphere, less the patches of the others."""

    def __init__(self, sphere: Sphere, team: World) -> None:
        self._sphere = sphere
        self._team = team
        self._routes: dict[int, _Route] = {}

    def __getattr__(self, name: str) -> object:
        return getattr(self._sphere, name)

    def _own(self, scale: int) -> range:
        """Give this rank's bands, which may be none."""
        count, rank, size = self._sphere.bands(scale), self._team.rank, self._team.size
        return range(count * rank // size, count * (rank + 1) // size)

    def _band(self, scale: int, band: int) -> int:
        """Give the sphere's number for a band."""
        return min(self._own(scale).start + band, self._sphere.bands(scale) - 1)

    def around(self, weights: Array) -> "_Share":
        return self

    def bands(self, scale: int) -> int:
        """Count the patches. A rank that has too few does a blank one, to keep in step."""
        return math.ceil(self._sphere.bands(scale) / self._team.size)

    def patch(self, scale: int, band: int) -> Patch:
        patch = self._sphere.patch(scale, self._band(scale, band))
        if band < len(self._own(scale)):
            return patch
        zeros = np.full_like(patch.sources, -1)  # so nothing is fetched for it
        if scale:  # these are `copies`, whose last column alone says where they come from
            zeros[:, :-1] = patch.sources[:, :-1]
        return patch._replace(sources=zeros, areas=np.zeros_like(patch.areas))

    def pixels(self, scale: int, band: int) -> Array:
        return self._sphere.pixels(scale, self._band(scale, band))

    def complete(self, scale: int, stores: Sequence[Array]) -> None:
        if scale not in self._routes:
            computed = self._rows_computed(scale)
            self._routes[scale] = _Route.of(self._team, self._rows_read(scale) & ~computed, computed)
        route = self._routes[scale]
        for store in stores:
            rows = store.swapaxes(0, 1)
            rows[route.received] = self._team.exchanged(rows[route.sent], route.going, route.coming)

    def on_any_rank(self, truth: bool) -> bool:
        return self._team.any(truth)

    def _rows_computed(self, scale: int) -> Array:
        """Tell which rows of the store that feeds a scale this rank has computed."""
        computed = np.zeros(self._sphere.store_rows(scale), bool)
        for band in self._own(scale - 1):
            down = self._sphere.patch(scale - 1, band).down
            assert down
            computed[down.rows] = True
        return computed

    def _rows_read(self, scale: int) -> Array:
        """Tell which of them it reads."""
        read = np.zeros(self._sphere.store_rows(scale), bool)
        for band in range(self.bands(scale)):
            *_, rows = self.patch(scale, band).sources.T  # those that its `copies` come from
            read[rows[rows >= 0]] = True
        return read


class _ShareOfParts(_Share):
    """The same, for inputs of which each rank has a part. Their pixels are fetched in runs."""

    def __init__(self, sphere: Sphere, team: World) -> None:
        super().__init__(sphere, team)
        self._bits = min(2 * (sphere.nside // DEALT_NSIDE).bit_length() - 2, _RUN_BITS)
        self._plan = functools.lru_cache(maxsize=1)(self._new_plan)

    def _new_plan(self, band: int) -> tuple[Patch, _Route]:
        """Give a finest patch whose sources count only the runs that it reads, and the way to get those."""
        patch, runs = super().patch(0, band), healpix.count(self._sphere.nside) >> self._bits
        pixels, read, held = frozen(patch.sources).ravel(), np.zeros(runs, bool), np.zeros(runs, bool)
        by_blocks(lambda some: _mark_runs(some, self._bits, read), pixels)
        places, sources = np.cumsum(read) - 1, np.empty_like(patch.sources)
        by_blocks(lambda some, new: _renumber(some, self._bits, places, new), pixels, sources.ravel())
        span = self._team.span(runs)
        held[span.start : span.stop] = True
        route = _Route.of(self._team, read, held)
        return patch._replace(sources=sources), route._replace(sent=route.sent - span.start)

    def patch(self, scale: int, band: int) -> Patch:
        return super().patch(scale, band) if scale else self._plan(band)[0]

    def _rows_read(self, scale: int) -> Array:
        if scale == 1:  # no other map follows, and the finest tables are on disk
            self._plan.cache_clear()
            clear_cache()
        return super()._rows_read(scale)

    def near(self, band: int, array: Array) -> Array:
        route, runs = self._plan(band)[1], array.reshape(-1, 1 << self._bits)
        return self._team.exchanged(runs.take(route.sent, axis=0), route.going, route.coming).reshape(1, -1)


@kernel
def _mark_runs(pixels: Array, bits: int, read: Array) -> None:
    for pixel in pixels:
        if pixel >= 0:
            read[pixel >> bits] = True


@kernel
def _renumber(pixels: Array, bits: int, places: Array, out: Array) -> None:
    for i, pixel in enumerate(pixels):
        out[i] = (places[pixel >> bits] << bits) + (pixel & (1 << bits) - 1) if pixel >= 0 else -1


def shared_scatter(batch: Batch, kernels: Kernels) -> Array:
    """Do `scatter`, with this rank's team if the map is a large sphere, or if each rank has a part of it."""
    sphere, weights, ranks = batch.plan.geometry, batch.weights, batch.plan.grid.ranks
    if not isinstance(sphere, Sphere) or kernels is not NUMBA:
        return scatter(batch, kernels)
    in_parts = ranks.size > 1
    team = ranks if in_parts else team_for(batch.values[0].shape[-1])
    if team.size == 1 or not (in_parts or _has_one_map(team, batch)):
        return scatter(batch, kernels)
    if weights is not None:
        sphere = _around(sphere, weights, ranks) if in_parts else sphere.around(weights)
    share = (_ShareOfParts if in_parts else _Share)(dataclasses.replace(sphere, ranks=team.size), team)
    plan = dataclasses.replace(batch.plan, geometry=cast(Geometry, share))
    return team.sum(scatter(batch._replace(plan=plan), kernels))


def _has_one_map(team: World, batch: Batch) -> bool:
    """Tell by their moments that ranks have the same maps, as random ones need not be."""
    return len(set(team.gather(np.nan_to_num(batch.moments).tobytes()))) == 1


def _around(sphere: Sphere, weights: Array, ranks: World) -> Sphere:
    """Do `Sphere.around` for weights that are in parts, on a coarse map of where there are any."""
    coarse = min(2 * DEALT_NSIDE, sphere.nside)
    zoom = sphere.nside // coarse
    greatest = weights.reshape(-1, weights.shape[-1] // zoom**2, zoom**2).max(axis=(0, 2))
    extent = occupied_rings(rings_of(coarse), True, ranks.joined(greatest))
    return dataclasses.replace(sphere, extent=extent and range(extent.start * zoom, extent.stop * zoom))
