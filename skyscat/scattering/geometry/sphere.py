"""The HEALPix sphere, folded so that one stencil serves 16 pixels.

The grid repeats under quarter turns and under the east-west and north-south mirrors. Rows are
the pixels of one wedge, ring by ring, and a row's lanes are its pixel's 16 images. Each ring has
ghost rows at both ends, so that a stencil slides along it by a shift of rows. Patches are bands
of rings.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.geometry import stencils
from skyscat.scattering.geometry.base import Geometry, cached
from skyscat.scattering.geometry.rings import Rings, enumerate_runs, rings_of
from skyscat.scattering.geometry.stencils import HANDEDNESS, Filters
from skyscat.scattering.geometry.wavelets import aliased_scales
from skyscat.scattering.kernels import tables
from skyscat.scattering.kernels.lanes import LANES
from skyscat.scattering.kernels.runtime import frozen, jobs, run, summing_kernel
from skyscat.scattering.kernels.tables import Patch, SpinStencils
from skyscat.sphere import healpix

BAND_ROWS = 2**18  # about 100 MB of fields

_BAND_NSIDE = 2048  # above which bands grow with the rings, or they would be mostly halo
_LEAST_ROWS = 2**11  # of a band that a rank takes; a thinner one is mostly halo
_REFLECTIONS = 4  # classes of lanes that differ by more than a quarter turn
_SPREAD = 6  # rings to either side that the way down reads, at most
_EXTENT_NSIDE = 32  # to whose rings an extent is rounded, so that like masks share their tables
_LEAST_SAVING = 0.15  # share of the work that repays tables of its own
_SEARCH_JOBS = 32  # into which the search for an extent is cut: enough for the threads of a node


@dataclass(frozen=True)
class Sphere(Geometry):
    """The `Geometry` of a HEALPix map. Below the finest scale, pixels are NESTED.

    With an `extent`, only those northern rings and their southern images have any weight. The
    patches of a scale can be dealt out evenly to a number of `ranks`.
    """

    nside: int
    nest: bool
    orientations: int
    wavelet: str
    kernel_size: int
    dtype: str
    spin: bool = False
    extent: range | None = None
    ranks: int = 1

    @property
    def partial(self) -> bool:
        return self.extent is not None

    def around(self, weights: Array) -> "Sphere":
        return replace(self, extent=occupied_rings(rings_of(self.nside), self.nest, weights))

    def _bands(self, scale: int) -> list[range]:
        return _bands(self.nside, self.extent, scale, band_rows(self.side(scale)), self.ranks)

    def shape(self, scale: int) -> tuple[int, ...]:
        return (healpix.count(self.side(scale)),)

    def side(self, scale: int) -> int:
        return self.nside >> scale

    def coarsened(self, scale: int) -> "Sphere":
        return replace(self, nside=self.side(scale), nest=self.nest or scale > 0)

    def bands(self, scale: int) -> int:
        return len(self._bands(scale))

    def patch(self, scale: int, band: int) -> Patch:
        nest = None if scale else self.nest
        return _patch(self.side(scale), self._bands(scale)[band], nest, self.filters(scale))

    def filters(self, scale: int) -> Filters:
        """Give all that the stencils of a scale depend on, beside the grid."""
        distinct = min(scale, max(aliased_scales(self.wavelet, self.kernel_size), 1))
        return Filters(self.orientations, self.wavelet, self.kernel_size, self.dtype, self.spin, distinct)

    def store_rows(self, scale: int) -> int:
        return store_of(self.side(scale)).rows

    def pixels(self, scale: int, band: int) -> Array:
        rings = rings_of(self.side(scale))
        images = rings.images(*wedge_pixels(rings, self._bands(scale)[band]))
        return healpix.ring_to_nest(rings.nside, images) if scale or self.nest else images

    def region_numbers(self, divisions: int) -> Array:
        """List the regions, as NESTED pixels of the nside `divisions`."""
        return np.arange(healpix.count(divisions))

    def region_count(self, divisions: int) -> int:
        return len(self.region_numbers(divisions))

    def region_centres(self, divisions: int) -> Array:
        return healpix.vectors(divisions, self.region_numbers(divisions)) / healpix.resolution(1)

    def regions(self, scale: int, pixels: Array, divisions: int) -> Array:
        if not (scale or self.nest):
            pixels = healpix.ring_to_nest(self.nside, pixels)
        return pixels // (self.side(scale) // divisions) ** 2

    def coarse_pixels(self, band: int) -> Array:
        """Give ``[entry, lane]``: the NESTED pixels that the finest patch's `down` computes, or -1.

        They are numbered as in a map of half the nside that covers the same sky as the input.
        """
        coarse = rings_of(self.nside // 2)
        pixels = computed_pixels(coarse, self._bands(0)[band], store_of(coarse.nside))
        return np.where(pixels < 0, -1, healpix.ring_to_nest(coarse.nside, pixels.clip(0)))


@functools.lru_cache(maxsize=1024)
def _bands(nside: int, extent: range | None, scale: int, most: int, ranks: int) -> list[range]:
    """Split a scale's northern rings into bands.

    They hold the `extent` of the finest scale, and all that the way down spreads it over.
    """
    first, end = (extent.start, extent.stop) if extent else (0, 2 * nside)
    for j in range(scale + 1):
        first, end = max(first - _SPREAD, 0) // 2, -(-min(end + _SPREAD, 2 * nside >> j) // 2)
    rings = rings_of(nside >> scale)
    size = band_size(rings.wedge[2 * first : 2 * end].sum(), most, ranks)
    return split_rings(rings, range(2 * first, 2 * end), size)


def band_rows(nside: int) -> int:
    """Give the usual size of a band of the whole sky."""
    return BAND_ROWS * max(nside // _BAND_NSIDE, 1)


def band_size(rows: int, most: int, ranks: int) -> float:
    """Give the size, about `most` or less, of the bands into which `rows` split evenly among `ranks`."""
    most //= min(ranks, 2)  # or a band would take as much of each rank's memory as of a lone one's
    ranks = max(min(ranks, rows // _LEAST_ROWS), 1)
    return rows / (ranks * max(round(rows / most / ranks), 1))


def even_cuts(ends: Array, size: float) -> Array:
    """Give the places at which to cut pieces, whose rows have these `ends`, into patches of about `size`."""
    rows = ends.max(initial=0)
    return np.searchsorted(ends, np.linspace(0, rows, round(rows / size) + 1)[1:-1])


def split_rings(rings: Rings, span: range, size: float) -> list[range]:
    """Split some northern rings, in pairs, into equal bands of about `size` rows."""
    ends = np.cumsum(rings.wedge[span.start : span.stop])[1::2]
    cuts = span.start + 2 * even_cuts(ends, size)
    edges = np.unique([span.start, *cuts, span.stop]).tolist()
    return [range(first, end) for first, end in itertools.pairwise(edges)]


def wedge_pixels(rings: Rings, band: range) -> tuple[Array, Array]:
    """List the ring and the place of the wedge's pixels in a band."""
    ring, place = enumerate_runs(rings.wedge[band.start : band.stop])
    return ring + band.start, place


class Store(NamedTuple):
    """The rows of a store: a `band` of the wedge, with ``zero[ring] + place`` for a row, then its corners.

    The way down to a corner, where three base pixels meet, is not mirror-symmetric. So each
    corner has one more row for each reflection.
    """

    rows: int
    band: range
    zero: Array
    corners: tuple[Array, Array]

    def corner_rows(self) -> Array:
        """Give ``[corner, reflection]``."""
        ring, place = self.corners
        extra = np.arange(self.zero[self.band.stop], self.rows).reshape(len(ring), _REFLECTIONS - 1)
        return np.column_stack([self.zero[ring] + place, extra])

    def slots(self, rings: Rings, ring: Array, place: Array) -> Array:
        """Give ``[pixel, lane]``: where the store holds each image, or -1."""
        return self.with_corners(rings.owners(ring, place, self.zero, self.band))

    def with_corners(self, slots: Array) -> Array:
        """Move those of some `slots` of the wedge that are corners to the rows of their reflections."""
        for rows in self.corner_rows():
            found = slots // LANES == rows[0]
            lanes = slots[found] % LANES
            slots[found] = rows[lanes // 4] * LANES + lanes
        return slots


@functools.lru_cache(maxsize=64)
def store_of(nside: int, band: range | None = None) -> Store:
    """Lay out the store of some northern rings and their images; by default, of all."""
    rings = rings_of(nside)
    band = range(2 * nside) if band is None else band
    zero = np.r_[0, np.cumsum(rings.wedge)]
    zero -= zero[band.start]
    ring, place = rings.locate(healpix.nest_to_ring(nside, healpix.corners(nside)))
    inside = (place < rings.wedge[ring]) & (band.start <= ring) & (ring < band.stop)
    rows = int(zero[band.stop] + (_REFLECTIONS - 1) * inside.sum())
    return Store(rows, band, zero, (ring[inside], place[inside]))


def _coarse_entries(coarse: Rings, band: range, store: Store) -> tuple[Array, ...]:
    """List the ring, place, symmetry and store row of the coarse pixels centred in a fine band."""
    band = range(band.start // 2, band.stop // 2)
    ring, place = wedge_pixels(coarse, band)
    entries = [(ring, place, np.zeros_like(ring), store.zero[ring] + place)]
    lanes = 4 * np.arange(1, _REFLECTIONS)
    for r, p, rows in zip(*store.corners, store.corner_rows(), strict=True):
        if r in band:
            entries.append((np.full_like(lanes, r), np.full_like(lanes, p), lanes, rows[1:]))
    return tuple(map(np.concatenate, zip(*entries, strict=True)))


def computed_pixels(coarse: Rings, band: range, store: Store) -> Array:
    """Give ``[entry, lane]``: the RING pixels that a fine band's way down computes, or -1 for a ghost."""
    ring, place, _, rows = _coarse_entries(coarse, band, store)
    slots = rows[:, None] * LANES + np.arange(LANES)
    return np.where(store.slots(coarse, ring, place) == slots, coarse.images(ring, place), -1)


@cached
def _patch(nside: int, band: range, nest: bool | None, filters: Filters) -> Patch:
    """Build the patch of a band of the whole sky. `nest` is the input's ordering, or None for a store."""
    rings = rings_of(nside)

    def sources(ring: Array, place: Array) -> Array:
        if nest is None:
            return tables.copies(store_of(nside).slots(rings, ring, place), in_place=False)
        pixels = rings.images(ring, place)
        for block in np.array_split(pixels, 1 + len(pixels) // 2**14) if nest else ():
            block[:] = healpix.ring_to_nest(nside, block)
        return pixels

    return folded_patch(rings, band, filters, sources, store_of(nside // 2) if nside > 1 else None)


def folded_patch(
    rings: Rings, band: range, filters: Filters, sources: Callable[[Array, Array], Array], store: Store | None
) -> Patch:
    """Build the patch of a band of rings, whose way down leads to `store`.

    `sources` gives the patch's table of that name, from the ring and the place of each row.
    """
    nside, dtype = rings.nside, filters.dtype
    held = range(max(band.start - filters.halo, 0), min(band.stop + filters.halo, 2 * nside))
    ring, place = wedge_pixels(rings, held)
    wavelet = stencils.wavelet(rings, ring, place, filters)
    separation, bridge = stencils.spin(rings, ring, place, filters) if filters.spin else (None, None)
    down = spin_weights = None
    if store:
        *centres, store_rows = _coarse_entries(rings_of(nside // 2), band, store)
        down, spin_weights = stencils.down(rings, *centres, filters=filters)

    low, high = np.full(len(rings.size), nside), np.full(len(rings.size), -4 * nside)
    low[held.start : held.stop], high[held.start : held.stop] = 0, rings.wedge[held.start : held.stop] - 1
    for sliding in filter(None, (wavelet, separation, down)):
        sliding.widen(low, high)
    counts = (high - low + 1).clip(0)
    zero = np.cumsum(counts) - counts - low
    row_ring, row_place = enumerate_runs(counts)
    row_place += low[row_ring]

    rows, owners = zero[ring] + place, rings.owners(row_ring, row_place, zero, held)
    edge = np.flatnonzero((place == 0) | (place == rings.wedge[ring] - 1) | (ring == 2 * nside - 1))
    owned = owners[rows[edge]] == rows[edge, None] * LANES + np.arange(LANES)
    area_of = np.zeros(len(rows), np.uint32)
    areas, area_of[edge] = np.unique(owned, axis=0, return_inverse=True)
    area_of[edge] += 1
    stencil, ghosts = wavelet.stencil(rows, zero), tables.copies(owners, in_place=True)
    patch = Patch(
        rows=len(owners),
        sources=sources(row_ring, row_place),
        ghosts=ghosts,
        mask_ghosts=ghosts,
        wavelet=stencil,
        turns=filters.turns().astype(dtype),
        envelope=tables.envelope_of(stencil),
        down=down.stencil(store_rows, zero) if down else None,
        areas=np.vstack([np.ones(LANES), areas]).astype(dtype),
        area_of=area_of,
        whole=tables.partition(np.flatnonzero((band.start <= ring) & (ring < band.stop))),
    )
    if not (separation and bridge):
        return patch
    stencil = separation.stencil(rows, zero)
    spin = SpinStencils(
        separation=stencil,
        bridge=stencil._replace(weights=bridge.weights),
        down=patch.down._replace(weights=spin_weights) if patch.down and spin_weights is not None else None,
        handedness=HANDEDNESS[None].astype(dtype),
    )
    return patch._replace(spin=spin)


def occupied_rings(rings: Rings, nest: bool, weights: Array) -> range | None:
    """Give a range of northern rings that, with their images, hold all the weight in ``[..., pixel]``.

    None stands for all of them.
    """
    step = rings.nside // _EXTENT_NSIDE
    if step < 2:
        return None
    bounds, low, high = _blocks(rings.nside, nest)
    found = np.zeros(len(low), bool)
    run(_any_weight, frozen(weights.reshape(-1, bounds[-1])), bounds, found, work=weights.size // 8)
    if not found.any():
        return None
    extent = range(
        low[found].min() // step * step, min(-(-high[found].max() // step) * step, 2 * rings.nside)
    )
    saving = 1 - rings.wedge[extent.start : extent.stop].sum() / rings.wedge.sum()
    return extent if saving > _LEAST_SAVING else None


@functools.cache
def _blocks(nside: int, nest: bool) -> tuple[Array, Array, Array]:
    """Cut a map into runs of pixels. Give their bounds, and the first and end ring of each, folded north."""
    coarse = _EXTENT_NSIDE if nest else nside
    ring, bounds = np.arange(4 * nside - 1), np.r_[rings_of(nside).start, healpix.count(nside)]
    if nest:
        ring, _ = rings_of(coarse).locate(healpix.nest_to_ring(coarse, np.arange(healpix.count(coarse))))
        bounds = np.arange(len(ring) + 1) * (nside // coarse) ** 2
    ring, step = np.minimum(ring, 4 * coarse - 2 - ring), nside // coarse
    return bounds, ring * step, (ring + 2) * step - 1


@summing_kernel
def _any_weight(counter: Array, weights: Array, bounds: Array, found: Array) -> None:
    for job in jobs(counter, _SEARCH_JOBS):
        for block in range(job * len(found) // _SEARCH_JOBS, (job + 1) * len(found) // _SEARCH_JOBS):
            for which in range(len(weights)):
                part = weights[which, bounds[block] : bounds[block + 1]]
                total = part[0]
                for i in range(len(part) if total == 0 else 0):
                    total += part[i]
                found[block] |= total > 0
