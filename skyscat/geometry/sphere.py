"""The HEALPix sphere, folded so that one stencil serves 16 pixels.

The grid repeats under quarter turns and under the east-west and north-south mirrors. Rows are
the pixels of one wedge, ring by ring, and a row's lanes are its pixel's 16 images. Each ring has
ghost rows at both ends, so that a stencil slides along it by a shift of rows. Patches are bands
of rings.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from skyscat import healpix
from skyscat.arrays import Array
from skyscat.geometry import spin as spin2
from skyscat.geometry.base import cached
from skyscat.geometry.rings import FLIPPED, MIRRORED, QUARTER_TURNS, Rings, enumerate_runs, rings_of
from skyscat.geometry.wavelets import down_weights, reach, wavelet_weights
from skyscat.kernels import tables
from skyscat.kernels.lanes import LANES
from skyscat.kernels.runtime import frozen, jobs, run, summing_kernel
from skyscat.kernels.tables import Patch, SpinStencils, Stencil

BAND_ROWS = 2**18
RUNS = 64  # stencils of a kriged wavelet along one polar ring of the wedge, at most

_REFLECTIONS = 4  # classes of lanes that differ by more than a quarter turn
_SPREAD = 6  # rings to either side that the way down reads, at most
_DEPTH = 4  # stencils in sequence between a masked field and its products


@dataclass(frozen=True)
class Sphere:
    """The `Geometry` of a HEALPix map. Below the finest scale, pixels are NESTED.

    With an `extent`, only those northern rings and their southern images have any weight.
    """

    nside: int
    nest: bool
    orientations: int
    wavelet: str
    kernel_size: int
    dtype: str
    spin: bool = False
    extent: range | None = None

    @property
    def partial(self) -> bool:
        return self.extent is not None

    def around(self, weights: Array) -> "Sphere":
        return replace(self, extent=occupied_rings(rings_of(self.nside), self.nest, weights))

    def _bands(self, scale: int) -> list[range]:
        return _bands(self.nside, self.extent, scale, BAND_ROWS)

    def shape(self, scale: int) -> tuple[int, ...]:
        return (healpix.count(self.side(scale)),)

    def side(self, scale: int) -> int:
        return self.nside >> scale

    def coarsened(self, scale: int) -> "Sphere":
        return replace(self, nside=self.side(scale), nest=self.nest or scale > 0)

    def bands(self, scale: int) -> int:
        return len(self._bands(scale))

    def patch(self, scale: int, band: int) -> Patch:
        nside, settings = self.side(scale), (self.orientations, self.wavelet, self.kernel_size)
        return _patch(
            nside, self._bands(scale)[band], None if scale else self.nest, *settings, self.dtype, self.spin
        )

    def store_rows(self, scale: int) -> int:
        return _store(self.side(scale)).rows

    def pixels(self, scale: int, band: int) -> Array:
        rings = rings_of(self.side(scale))
        images = rings.images(*_wedge(rings, self._bands(scale)[band]))
        return healpix.ring_to_nest(rings.nside, images) if scale or self.nest else images

    def region_count(self, divisions: int) -> int:
        return healpix.count(divisions)

    def regions(self, scale: int, pixels: Array, divisions: int) -> Array:
        if not (scale or self.nest):
            pixels = healpix.ring_to_nest(self.nside, pixels)
        return pixels // (self.side(scale) // divisions) ** 2

    def coarse_pixels(self, band: int) -> Array:
        """Give ``[entry, lane]``: the RING pixels that the finest patch's `down` computes, or -1."""
        coarse, store = rings_of(self.nside // 2), _store(self.nside // 2)
        ring, place, lane, rows = _coarse_entries(coarse, self._bands(0)[band])
        slots = rows[:, None] * LANES + np.arange(LANES)
        return np.where(store.slots(coarse, ring, place) == slots, coarse.images(ring, place), -1)


@functools.lru_cache(maxsize=1024)
def _bands(nside: int, extent: range | None, scale: int, most: int) -> list[range]:
    """Split a scale's northern rings, in pairs, into bands of about equal size.

    They hold the `extent` of the finest scale, and all that the way down spreads it over.
    """
    first, end = (extent.start, extent.stop) if extent else (0, 2 * nside)
    for j in range(scale + 1):
        first, end = max(first - _SPREAD, 0) // 2, -(-min(end + _SPREAD, 2 * nside >> j) // 2)
    ends = np.cumsum(rings_of(nside >> scale).wedge[2 * first : 2 * end])[1::2]
    cuts = first + np.searchsorted(ends, np.linspace(0, ends[-1], round(ends[-1] / most) + 1)[1:-1])
    edges = (2 * np.unique([first, *cuts, end])).tolist()
    return [range(a, b) for a, b in zip(edges, edges[1:], strict=False)]


def _wedge(rings: Rings, band: range) -> tuple[Array, Array]:
    ring, place = enumerate_runs(rings.wedge[band.start : band.stop])
    return ring + band.start, place


class _Store(NamedTuple):
    """The rows of a store: the wedge, with ``zero[ring] + place`` for a row, then its corners.

    The way down to a corner, where three base pixels meet, is not mirror-symmetric. So each
    corner has one more row for each reflection.
    """

    rows: int
    zero: Array
    corners: tuple[Array, Array]

    def corner_rows(self) -> Array:
        """Give ``[corner, reflection]``."""
        ring, place = self.corners
        extra = np.arange(self.zero[-1], self.rows).reshape(len(ring), -1)
        return np.column_stack([self.zero[ring] + place, extra])

    def pixels(self, rows: Array) -> tuple[Array, Array]:
        """Give the ring and the place of some rows."""
        extra = rows >= self.zero[-1]
        rows = rows.copy()
        rows[extra] = self.corner_rows()[(rows[extra] - self.zero[-1]) // (_REFLECTIONS - 1), 0]
        ring = np.searchsorted(self.zero, rows, side="right") - 1
        return ring, rows - self.zero[ring]

    def slots(self, rings: Rings, ring: Array, place: Array) -> Array:
        """Give ``[pixel, lane]``: where the store holds each image."""
        slots = rings.owners(ring, place, self.zero, range(2 * rings.nside))
        for rows in self.corner_rows():
            found = slots // LANES == rows[0]
            lanes = slots[found] % LANES
            slots[found] = rows[lanes // 4] * LANES + lanes
        return slots


@functools.cache
def _store(nside: int) -> _Store:
    rings = rings_of(nside)
    zero = np.r_[0, np.cumsum(rings.wedge)]
    ring, place = rings.locate(healpix.nest_to_ring(nside, healpix.corners(nside)))
    inside = place < rings.wedge[ring]
    rows = int(zero[-1] + (_REFLECTIONS - 1) * inside.sum())
    return _Store(rows, zero, (ring[inside], place[inside]))


class _Sliding(NamedTuple):
    """A stencil whose taps are still pixels: `ring` and `place` are ``[kind, tap]``.

    They are those of the kind's first entry. An entry's taps lie `shift` places further on.
    """

    kind: Array
    shift: Array
    length: Array
    ring: Array
    place: Array
    weights: Array

    def widen(self, low: Array, high: Array) -> None:
        """Extend each ring's range of places to hold every tap."""
        last = np.zeros(len(self.length), np.int64)
        last[self.kind] = self.shift
        np.minimum.at(low, self.ring.ravel(), self.place.ravel())
        np.maximum.at(high, self.ring.ravel(), (self.place + last[:, None]).ravel())

    def stencil(self, rows: Array, zero: Array) -> Stencil:
        """Turn pixels into the rows ``zero[ring] + place``."""
        taps = zero[self.ring] + self.place
        return tables.stencil(rows, self.kind, self.shift, self.length, taps, self.weights)


def _runs(rings: Rings, ring: Array, place: Array, belt: bool, caps: bool) -> tuple[Array, ...]:
    """Group neighbours along a ring into kinds, which share the stencil of their middle.

    In the equatorial `belt` a ring is one kind, exactly. In the `caps` the grid shears slowly
    with longitude, and a kind spans less than 0.7 degrees. The first two places of a ring stand
    alone, since base pixels meet there. Gives each entry's kind and place within it, and each
    kind's middle entry.
    """
    length = np.ones(len(ring), np.int64)
    if caps:
        length = np.where(place < 2, 1, (rings.wedge[ring] - 2) // RUNS | 1).clip(1)
    step = (place - 2) % length
    if belt:
        step = np.where(ring >= rings.nside + reach(5), place, step)
    starts = np.flatnonzero(step == 0)
    return np.cumsum(step == 0) - 1, step, (starts + np.r_[starts[1:], len(ring)] - 1) // 2


def _unwrapped(rings: Rings, taps: Array, back: Array) -> tuple[Array, Array]:
    """Give the rings of RING pixels, and their places about the wedge, less `back`."""
    ring, place = rings.locate(taps)
    size = rings.size[ring]
    return ring, np.where(2 * place < size, place, place - size) - back[:, None]


def _wavelet(
    rings: Rings, ring: Array, place: Array, filters: int, name: str, size: int, dtype: str, finest: bool
) -> _Sliding:
    kind, step, middle = _runs(rings, ring, place, name != "foscat", name != "foscat")
    length, taps, weights = wavelet_weights(
        rings, ring[middle], place[middle], name, size, filters, dtype, finest
    )
    return _Sliding(kind, step, length, *_unwrapped(rings, taps, step[middle]), weights)


def _coarse_entries(coarse: Rings, band: range) -> tuple[Array, ...]:
    """List the ring, place, symmetry and store row of the coarse pixels centred in a fine band."""
    store, band = _store(coarse.nside), range(band.start // 2, band.stop // 2)
    ring, place = _wedge(coarse, band)
    entries = [(ring, place, np.zeros_like(ring), store.zero[ring] + place)]
    lanes = 4 * np.arange(1, _REFLECTIONS)
    for r, p, rows in zip(*store.corners, store.corner_rows(), strict=True):
        if r in band:
            entries.append((np.full_like(lanes, r), np.full_like(lanes, p), lanes, rows[1:]))
    return tuple(map(np.concatenate, zip(*entries, strict=True)))


def _down(rings: Rings, band: range, wavelet: str, dtype: str) -> tuple[_Sliding, Array]:
    """Average the children of each coarse pixel and of its neighbours, by a Gaussian."""
    coarse = rings_of(rings.nside // 2)
    ring, place, lane, rows = _coarse_entries(coarse, band)
    kind, step, middle = _runs(coarse, ring, place, True, wavelet != "foscat")
    centres = coarse.start[ring[middle]] + place[middle]
    reflected = np.flatnonzero(lane[middle])
    for k in reflected:
        centres[k] = coarse.images(*coarse.locate(centres[k : k + 1]))[0, lane[middle[k]]]
    children, weights = down_weights(rings.nside, healpix.ring_to_nest(coarse.nside, centres), wavelet)
    weights = weights.astype(dtype)[..., None]

    taps = healpix.nest_to_ring(rings.nside, children)
    for k in reflected:  # a reflection undoes itself
        taps[k] = rings.images(*rings.locate(taps[k]))[:, lane[middle[k]]]
    length = np.full(len(taps), taps.shape[1])
    return _Sliding(kind, 2 * step, length, *_unwrapped(rings, taps, 2 * step[middle]), weights), rows


def _spin(
    rings: Rings, ring: Array, place: Array, down: tuple[_Sliding, Array] | None, finest: bool, dtype: str
) -> tuple[_Sliding, Array, Array | None]:
    """Give the stencil that separates E from B, and the weights that bridge Q and U and take them down."""
    kind, step, middle = _runs(rings, ring, place, True, True)
    length, tap_ring, tap_place, (weights, bridge) = spin2.sphere_weights(
        rings, ring[middle], place[middle], finest, dtype
    )
    separation = _Sliding(kind, step, length, tap_ring, tap_place - step[middle, None], weights)
    if down is None:
        return separation, bridge, None
    sliding, rows = down
    coarse = rings_of(rings.nside // 2)
    centres = spin2.angles(coarse, *_store(coarse.nside).pixels(rows[sliding.shift == 0, None]))
    factors = spin2.transport(spin2.angles(rings, sliding.ring, sliding.place), centres)
    return separation, bridge, spin2.averaging(sliding.weights[..., 0], factors, dtype)


def _turns(orientations: int, wavelet: str) -> Array:
    """Work out which of a row's filters each lane sees as each orientation.

    Angles are counted in steps of pi / (2 L). A quarter turn moves foscat's angles by L steps,
    so that an odd L needs twice as many filters.
    """
    half_turn = 2 * orientations
    wanted = np.arange(0, half_turn, 2)[:, None, None]
    step = 2
    if wavelet == "foscat":
        wanted = (wanted - orientations * QUARTER_TURNS) * np.where(FLIPPED, -1, 1)
        step -= orientations % 2
    seen = np.arange(0, half_turn, step)[:, None] * np.where(MIRRORED, -1, 1)
    gap = (np.where(FLIPPED, half_turn - seen, seen) - wanted) % (2 * half_turn)
    return np.asarray((gap == 0).astype(int) - (gap == half_turn))


@cached
def _patch(
    nside: int,
    band: range,
    nest: bool | None,
    orientations: int,
    name: str,
    size: int,
    dtype: str,
    spin: bool,
) -> Patch:
    """Build the patch of a band of rings. `nest` is the input's ordering, or None for a store."""
    rings, turns, halo = rings_of(nside), _turns(orientations, name), _DEPTH * reach(size)
    halo += 2 * spin2.REACH * spin  # Q and U are bridged, then separated
    held = range(max(band.start - halo, 0), min(band.stop + halo, 2 * nside))
    ring, place = _wedge(rings, held)
    wavelet = _wavelet(rings, ring, place, turns.shape[1], name, size, dtype, nest is not None)
    down = _down(rings, band, name, dtype) if nside > 1 else None

    low, high = np.full(len(rings.size), nside), np.full(len(rings.size), -4 * nside)
    low[held.start : held.stop], high[held.start : held.stop] = 0, rings.wedge[held.start : held.stop] - 1
    wavelet.widen(low, high)
    if down:
        down[0].widen(low, high)
    if spin:
        separation, bridge, turning = _spin(rings, ring, place, down, nest is not None, dtype)
        separation.widen(low, high)
    counts = (high - low + 1).clip(0)
    zero = np.cumsum(counts) - counts - low
    row_ring, row_place = enumerate_runs(counts)
    row_place += low[row_ring]

    if nest is None:
        sources = tables.copies(_store(nside).slots(rings, row_ring, row_place), in_place=False)
    else:
        sources = rings.images(row_ring, row_place)
        for block in np.array_split(sources, 1 + len(sources) // 2**14) if nest else ():
            block[:] = healpix.ring_to_nest(nside, block)

    rows, owners = zero[ring] + place, rings.owners(row_ring, row_place, zero, held)
    edge = np.flatnonzero((place == 0) | (place == rings.wedge[ring] - 1) | (ring == 2 * nside - 1))
    owned = owners[rows[edge]] == rows[edge, None] * LANES + np.arange(LANES)
    area_of = np.zeros(len(rows), np.uint32)
    areas, area_of[edge] = np.unique(owned, axis=0, return_inverse=True)
    area_of[edge] += 1
    stencil, ghosts = wavelet.stencil(rows, zero), tables.copies(owners, in_place=True)
    patch = Patch(
        rows=len(owners),
        sources=sources,
        ghosts=ghosts,
        cover_ghosts=ghosts,
        wavelet=stencil,
        turns=turns.astype(dtype),
        envelope=tables.envelope_of(stencil),
        down=down[0].stencil(down[1], zero) if down else None,
        areas=np.vstack([np.ones(LANES), areas]).astype(dtype),
        area_of=area_of,
        whole=tables.partition(np.flatnonzero((band.start <= ring) & (ring < band.stop))),
    )
    if not spin:
        return patch
    stencil = separation.stencil(rows, zero)
    handedness = np.where(MIRRORED == FLIPPED, 1, -1)[None].astype(dtype)
    turned = patch.down._replace(weights=turning) if patch.down else None
    return patch._replace(spin=SpinStencils(stencil, stencil._replace(weights=bridge), turned, handedness))


STEPS = 32  # an extent is rounded to rings of this nside, so that like masks share their tables
LEAST_SAVING = 0.15  # share of the work that repays tables of its own


def occupied_rings(rings: Rings, nest: bool, weights: Array) -> range | None:
    """Give a range of northern rings that, with their images, hold all the weight in ``[..., pixel]``.

    None stands for all of them.
    """
    step = rings.nside // STEPS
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
    return extent if saving > LEAST_SAVING else None


@functools.cache
def _blocks(nside: int, nest: bool) -> tuple[Array, Array, Array]:
    """Cut a map into runs of pixels. Give their bounds, and the first and end ring of each, folded north."""
    coarse = STEPS if nest else nside
    ring, bounds = np.arange(4 * nside - 1), np.r_[rings_of(nside).start, healpix.count(nside)]
    if nest:
        ring, _ = rings_of(coarse).locate(healpix.nest_to_ring(coarse, np.arange(healpix.count(coarse))))
        bounds = np.arange(len(ring) + 1) * (nside // coarse) ** 2
    ring, step = np.minimum(ring, 4 * coarse - 2 - ring), nside // coarse
    return bounds, ring * step, (ring + 2) * step - 1


@summing_kernel
def _any_weight(counter: Array, weights: Array, bounds: Array, found: Array) -> None:
    for job in jobs(counter, STEPS):
        for block in range(job * len(found) // STEPS, (job + 1) * len(found) // STEPS):
            for which in range(len(weights)):
                part = weights[which, bounds[block] : bounds[block + 1]]
                total = part[0]
                for i in range(len(part) if total == 0 else 0):
                    total += part[i]
                found[block] |= total > 0
