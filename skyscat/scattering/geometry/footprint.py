"""Part of the HEALPix sphere, given as a list of pixels, at the cost of its area.

Each scale holds the footprint and a margin. It is cut into `tiles`, but for the rings nearest the
poles and for coarse scales, where the footprint fills most of the folded sphere's lanes. Both take
the same `stencils`, so the numbers are those of the whole sphere under a mask.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.geometry import sphere, stencils, tiles
from skyscat.scattering.geometry.base import cached
from skyscat.scattering.geometry.rings import rings_of
from skyscat.scattering.geometry.sphere import Sphere, Store
from skyscat.scattering.geometry.stencils import Filters
from skyscat.scattering.geometry.tiles import BlockRows, Tiling
from skyscat.scattering.kernels import tables
from skyscat.scattering.kernels.lanes import LANES
from skyscat.scattering.kernels.tables import Patch
from skyscat.sphere import healpix, resampling

WHOLE_NSIDE = 64  # up to which the whole sphere costs no more than a few blocks of tiles

_MARGIN = 8  # in pixels: the way down spreads a footprint by up to 2, and gaps are bridged over up to 6
_FEW_DIVISIONS = 4  # up to which every region is kept, so that the results of unlike footprints stack
_CHUNK = 2**11  # squares of the margin's side whose pixels are listed at once
# The cost of a tile's row with its frame, and of holding and reading a kind's 16 stencils, in folded rows.
_TILE_COST, _KIND_COST = 1.3, 24


@dataclass(frozen=True)
class PixelList:
    """NESTED pixels in increasing order, kept as the ranges that they fill, so that lists compare quickly."""

    nside: int
    packed_ranges: bytes = dataclasses.field(repr=False)

    @classmethod
    def of(cls, nside: int, pixels: Array) -> "PixelList":
        """Describe an array of pixels."""
        gaps = np.flatnonzero(np.diff(pixels) != 1)
        firsts, lasts = np.r_[pixels[:1], pixels[gaps + 1]], np.r_[pixels[gaps], pixels[-1:]]
        return cls(nside, np.array([firsts, lasts + 1], np.int64).tobytes())

    @property
    def ranges(self) -> Array:
        """``[(start, end), range]``."""
        return np.frombuffer(self.packed_ranges, np.int64).reshape(2, -1)

    @functools.cached_property
    def _before(self) -> Array:
        """The number of pixels before each range, and then of all."""
        return np.r_[0, np.cumsum(self.ranges[1] - self.ranges[0])]

    def __len__(self) -> int:
        return int(self._before[-1])

    def index(self, pixels: Array) -> Array:
        """Give the place of some pixels in the list, or -1."""
        starts, ends = self.ranges
        which = np.searchsorted(starts, pixels, side="right") - 1
        listed = (which >= 0) & (pixels < ends[which])
        return np.where(listed, self._before[which] + pixels - starts[which], -1)

    def parents(self, nside: int) -> Array:
        """List the pixels of a lower nside, or of this one, that hold any of these."""
        first, last = (self.ranges - [[0], [1]]) // (self.nside // nside) ** 2
        first[1:] += first[1:] == last[:-1]
        return resampling.runs(first, last + 1)

    def tiled_size(self) -> int:
        """Estimate the pixels of the tiles that hold these."""
        return len(self.parents(max(self.nside // tiles.WIDTH, 1))) * tiles.WIDTH**2

    def doubled(self) -> "PixelList":
        """List the children of these pixels."""
        return PixelList(2 * self.nside, (4 * self.ranges).tobytes())

    def surroundings(self, nside: int) -> Array:
        """List the `parents` with their neighbours."""
        return healpix.with_neighbours(nside, self.parents(nside))


@dataclass(frozen=True)
class Footprint(Sphere):
    """The `Geometry` of NESTED maps that hold only the `listed` pixels. It always needs weights.

    Unless they are few, its regions are only those in and around the footprint.
    """

    listed: PixelList = dataclasses.field(kw_only=True)

    def around(self, weights: Array) -> "Footprint":
        return self

    def input_pixels(self) -> Array:
        return self.listed.parents(self.nside)

    def _is_whole(self, scale: int) -> bool:
        """Tell whether the scale and the store that feeds it are those of the whole sphere."""
        return scale > 0 and self.side(scale - 1) <= WHOLE_NSIDE

    def _plan(self, scale: int) -> "_Plan":
        return _plan(self.listed, self.side(scale), self.wavelet, self.ranks)

    def bands(self, scale: int) -> int:
        if self._is_whole(scale):
            return super().bands(scale)
        return len(self._plan(scale).patches)

    def patch(self, scale: int, band: int) -> Patch:
        if self._is_whole(scale):
            return super().patch(scale, band)
        return _patch(self.listed, self.side(scale), band, self.filters(scale), self.ranks)

    def store_rows(self, scale: int) -> int:
        if self._is_whole(scale):
            return super().store_rows(scale)
        return self._plan(scale - 1).tiled_store.end

    def pixels(self, scale: int, band: int) -> Array:
        if self._is_whole(scale):
            return super().pixels(scale, band)
        plan = self._plan(scale)
        part, rings = plan.patches[band], plan.tiling.rings
        if isinstance(part, BlockRows):
            return healpix.ring_to_nest(rings.nside, plan.tiling.pixels(part.blocks))
        return healpix.ring_to_nest(rings.nside, rings.images(*sphere.wedge_pixels(rings, part)))

    def coarse_pixels(self, band: int) -> Array:
        plan, coarse = self._plan(0), rings_of(self.nside // 2)
        part = plan.patches[band]
        if isinstance(part, BlockRows):
            pixels = plan.tiling.pixels(part.blocks, zoom=2)
            slots = np.arange(part.origin[0] * LANES, part.end * LANES).reshape(pixels.shape)
            pixels[plan.slots(pixels.ravel()).reshape(pixels.shape) != slots] = -1
        else:
            pixels = sphere.computed_pixels(coarse, part, plan.folded_store)
        first_children = 4 * healpix.ring_to_nest(coarse.nside, pixels.clip(0))
        return np.where(pixels < 0, -1, self.listed.index(first_children) // 4)

    def region_numbers(self, divisions: int) -> Array:
        """List the regions, as NESTED pixels of the nside `divisions`."""
        if divisions <= _FEW_DIVISIONS:
            return np.arange(healpix.count(divisions))
        return _surroundings(self.listed, divisions)

    def regions(self, scale: int, pixels: Array, divisions: int) -> Array:
        numbers = self.region_numbers(divisions)  # a pixel outside them has no weight, and may go anywhere
        return np.searchsorted(numbers, super().regions(scale, pixels, divisions)).clip(max=len(numbers) - 1)


_surroundings = cached(PixelList.surroundings)


class _Plan(NamedTuple):
    """How one scale is laid out.

    Attributes
    ----------
    keys
        All the tiles that hold the footprint, those in folded rings included.
    patches
        For each patch, its band of folded rings, or its blocks with their rows in the next store.
    folded_store, tiled_store
        The first rows of that store, and the rest.

    """

    tiling: Tiling
    keys: Array
    patches: tuple[range | BlockRows, ...]
    folded_store: Store
    tiled_store: BlockRows

    def slots(self, pixels: Array) -> Array:
        """Give the slots in the next store of some RING pixels of half the nside, or -1."""
        store = self.folded_store
        ring, place, symmetry = rings_of(self.tiling.rings.nside // 2).fold(pixels)
        folded = (store.band.start <= ring) & (ring < store.band.stop)
        slots = store.with_corners(np.where(folded, (store.zero[ring] + place) * LANES + symmetry, -1))
        if not len(self.tiled_store.blocks):
            return slots
        keys, down, along = self.tiling.locate(2 * ring, 2 * place, symmetry)
        return np.where(folded, slots, self.tiled_store.slots(keys, down // 2, along // 2))


@cached
def _plan(listed: PixelList, nside: int, wavelet: str, ranks: int) -> _Plan:
    tiling = tiles.tiling_of(nside, wavelet)
    keys, folded = np.empty(0, np.int64), range(2 * nside)
    if nside > WHOLE_NSIDE:
        keys = _tiles_under(tiling, listed.surroundings(nside // _MARGIN))
        folded = _rings_to_fold(tiling, keys, wavelet)
    folded_store = sphere.store_of(nside // 2, range(folded.start // 2, folded.stop // 2))
    tiled = keys[tiling.band_of(keys) * tiles.HEIGHT >= folded.stop]
    total = tiling.rings.wedge[folded.start : folded.stop].sum() + _rows_of(tiling, tiled).sum()
    size = sphere.band_size(total, sphere.BAND_ROWS, ranks)

    patches: list[range | BlockRows] = [*sphere.split_rings(tiling.rings, folded, size)]
    blocks, rows = [np.empty((0, LANES), np.int64)], folded_store.rows
    for group in _split_tiles(tiling, tiled, size):
        part = tiles.store_rows(tiling, tiling.blocks(group), rows)
        patches.append(part)
        blocks.append(part.blocks)
        rows = part.end
    tiled_store = tiles.store_rows(tiling, np.vstack(blocks), folded_store.rows)
    return _Plan(tiling, keys, tuple(patches), folded_store, tiled_store)


def _tiles_under(tiling: Tiling, squares: Array) -> Array:
    """List the tiles that hold the pixels of some NESTED `squares`, or that compute their parents."""
    found = []
    for zoom in (1, 2):
        rings, size = rings_of(tiling.rings.nside // zoom), (_MARGIN // zoom) ** 2
        for start in range(0, len(squares), _CHUNK):
            pixels = squares[start : start + _CHUNK, None] * size + np.arange(size)
            ring, place, symmetry = rings.fold(healpix.nest_to_ring(rings.nside, pixels.ravel()))
            keys, _, _ = tiling.locate(zoom * ring, zoom * place, symmetry)
            found.append(np.unique(keys[np.diff(keys, prepend=-1) != 0]))
    return np.unique(np.concatenate(found))


def _rings_to_fold(tiling: Tiling, keys: Array, wavelet: str) -> range:
    """Choose the rings, from those of the tiles nearest a pole, that cost less folded. They may be none."""
    band = tiling.band_of(keys)
    first, end = band[0], band[-1] + 1
    folded = (
        tiling.rings.wedge[first * tiles.HEIGHT : end * tiles.HEIGHT].reshape(end - first, -1).sum(axis=1)
    )
    widths, shared = tiling.widths[band], stencils.sharing(tiling.rings, band * tiles.HEIGHT, wavelet)
    rows_of_a_kind = np.where(shared.length, shared.length, widths) * (shared.last - shared.first + 1)
    cost = _rows_of(tiling, keys) * (_TILE_COST + _KIND_COST / rows_of_a_kind)
    tiled = np.bincount(band - first, cost)
    last = first + np.r_[0, np.cumsum(folded - tiled)].argmin()
    return range(int(first) * tiles.HEIGHT, int(last) * tiles.HEIGHT)


def _rows_of(tiling: Tiling, keys: Array) -> Array:
    """Give the rows that each tile takes, with the others of its block."""
    return np.asarray(tiling.widths[tiling.band_of(keys)] * tiles.HEIGHT // LANES)


def _split_tiles(tiling: Tiling, keys: Array, size: float) -> list[Array]:
    """Split tiles, between bands, into patches of about `size` rows."""
    band = tiling.band_of(keys)
    cuts = sphere.even_cuts(np.cumsum(_rows_of(tiling, keys)), size)
    return [group for group in np.split(keys, np.searchsorted(band, band[cuts])) if len(group)]


@cached
def _patch(listed: PixelList, nside: int, band: int, filters: Filters, ranks: int) -> Patch:
    plan = _plan(listed, nside, filters.wavelet, ranks)
    part, rings = plan.patches[band], plan.tiling.rings
    finer = None if filters.finest else _plan(listed, 2 * nside, filters.wavelet, ranks)

    def sources(pixels: Array) -> Array:
        """Give the place in the list, or the slot in the store, of RING pixels."""
        found, real = np.full(pixels.shape, -1, np.int32), pixels >= 0
        pixels = pixels[real]
        found[real] = finer.slots(pixels) if finer else listed.index(healpix.ring_to_nest(nside, pixels))
        return found

    def folded_sources(ring: Array, place: Array) -> Array:
        chunks = np.array_split(rings.images(ring, place), 1 + len(ring) // 2**12)
        found = np.concatenate([sources(pixels) for pixels in chunks])
        return found if filters.finest else tables.copies(found, in_place=False)

    if isinstance(part, range):
        return sphere.folded_patch(rings, part, filters, folded_sources, plan.folded_store)
    own, bands = plan.tiling.band_of(part.blocks[part.blocks >= 0]), plan.tiling.band_of(plan.keys)
    apart = np.maximum(own.min() - bands, bands - own.max())
    halo = plan.keys[(apart > 0) & ((apart - 1) * tiles.HEIGHT < filters.halo)]
    return tiles.tiled_patch(plan.tiling, part, halo, filters, sources)
