"""The sphere's stencils about any pixels of the wedge, before a geometry lays them out in rows.

Every geometry of the sphere takes them from here, so that all give the same numbers.
"""

from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.geometry import spin as spin2
from skyscat.scattering.geometry.rings import FLIPPED, MIRRORED, QUARTER_TURNS, Rings, rings_of
from skyscat.scattering.geometry.wavelets import down_weights, reach, wavelet_weights
from skyscat.scattering.kernels import tables
from skyscat.scattering.kernels.lanes import LANES
from skyscat.scattering.kernels.tables import Stencil
from skyscat.sphere import healpix

RUNS = 64  # stencils of a kriged wavelet along one polar ring of the wedge, at most
HANDEDNESS = np.where(MIRRORED == FLIPPED, 1, -1)  # of each symmetry: -1 for a mirror image

_DEPTH = 4  # stencils in sequence between a masked field and its products
_MOST_RINGS = 32  # that share a stencil: as many as a tile has
_EDGE = reach(5)  # rings to either side of the edge of a cap whose stencils may straddle it
_LONE_PLACES = 2  # at the start of a polar ring, which have stencils of their own: base pixels meet there


class Filters(NamedTuple):
    """All that the stencils of one scale depend on, beside the grid.

    `scale` counts only as far as the stencils differ, so that coarser scales share their tables.
    """

    orientations: int
    wavelet: str
    kernel_size: int
    dtype: str
    spin: bool
    scale: int

    @property
    def finest(self) -> bool:
        """Whether the stencils read the input, and not what the way down has made of it."""
        return self.scale == 0

    @property
    def halo(self) -> int:
        """The rings beyond a patch's own on which its sums depend. Q and U are bridged, then separated."""
        return _DEPTH * reach(self.kernel_size) + 2 * spin2.REACH * self.spin

    def turns(self) -> Array:
        """Work out which of the wedge's filters each symmetry sees as each orientation: see `Patch`.

        Angles are counted in steps of pi / (2 L). A quarter turn moves foscat's angles by L steps,
        so that an odd L needs twice as many filters.
        """
        half_turn = 2 * self.orientations
        wanted = np.arange(0, half_turn, 2)[:, None, None]
        step = 2
        if self.wavelet == "foscat":
            wanted = (wanted - self.orientations * QUARTER_TURNS) * np.where(FLIPPED, -1, 1)
            step -= self.orientations % 2
        seen = np.arange(0, half_turn, step)[:, None] * np.where(MIRRORED, -1, 1)
        gap = (np.where(FLIPPED, half_turn - seen, seen) - wanted) % (2 * half_turn)
        return np.asarray((gap == 0).astype(int) - (gap == half_turn))


class Sliding(NamedTuple):
    """A stencil whose taps are still pixels: `ring` and `place` are ``[kind, tap]``.

    They are those of the first pixel of the kind's run. An entry's taps lie `shift` places further on.
    """

    kind: Array
    shift: Array
    length: Array
    ring: Array
    place: Array
    weights: Array

    def widen(self, low: Array, high: Array) -> None:
        """Extend each ring's range of places to hold every tap. A kind's entries must be in order."""
        last = np.zeros(len(self.length), np.int64)
        last[self.kind] = self.shift
        np.minimum.at(low, self.ring.ravel(), self.place.ravel())
        np.maximum.at(high, self.ring.ravel(), (self.place + last[:, None]).ravel())

    def stencil(self, rows: Array, zero: Array) -> Stencil:
        """Turn pixels into the rows ``zero[ring] + place``."""
        taps = zero[self.ring] + self.place
        return tables.stencil(rows, self.kind, self.shift, self.length, taps, self.weights)


class Sharing(NamedTuple):
    """Which pixels share a stencil: runs of some `length` along the rings from `first` to `last`.

    A length of 0 stands for a whole ring.
    """

    length: Array
    first: Array
    last: Array

    def starts(self, place: Array) -> Array:
        """Give the first place of the run in which each place lies."""
        start = np.where(place < _LONE_PLACES, place, place - (place - _LONE_PLACES) % self.length.clip(1))
        return np.asarray(start * (self.length > 0))


def sharing(rings: Rings, ring: Array, wavelet: str, stencil: str = "wavelet") -> Sharing:
    """Say which pixels of some rings share a `stencil`: the "wavelet", "down" or "spin".

    In the equatorial belt a ring has one stencil, exactly, unless its angles turn with longitude.
    In the caps the grid shears slowly with longitude, and a run spans less than 0.7 degrees. The shear
    changes half as fast from ring to ring, so under the sharp wavelet about as many rings share too.
    """
    length, first, last = ((rings.wedge[ring] - _LONE_PLACES) // RUNS | 1).clip(1), ring, ring
    if wavelet == "sharp":
        length = np.minimum(ring, rings.nside - 1) // (2 * RUNS) | 1
        height = np.where(length > 1, 2 ** np.log2(length + 1).astype(int), 1).clip(max=_MOST_RINGS)
        end_of_cap = rings.nside - 1 - _EDGE
        first = np.where(ring < end_of_cap, ring - ring % height, ring)
        last = np.where(ring < end_of_cap, np.minimum(first + height, end_of_cap) - 1, ring)
    elif wavelet == "foscat" and stencil != "spin":
        length = np.ones_like(ring)
    in_belt = (ring >= rings.nside + _EDGE) & (wavelet != "foscat" or stencil != "wavelet")
    return Sharing(np.where(in_belt, 0, length), first, last)


class _Runs(NamedTuple):
    """Pixels sorted into kinds, each a run along one ring; and the kinds into groups that share a stencil.

    Attributes
    ----------
    kind, step
        For each pixel: its kind, and how many places into the run it lies.
    group, kind_ring, kind_start
        For each kind: its group, and its first pixel.
    ring, place, symmetry
        For each group: the middle pixel, whose stencil it has, and which image of that is meant.

    """

    kind: Array
    step: Array
    group: Array
    kind_ring: Array
    kind_start: Array
    ring: Array
    place: Array
    symmetry: Array

    def sliding(self, length: Array, ring: Array, place: Array, weights: Array, zoom: int = 1) -> Sliding:
        """Move each group's stencil, whose taps are on a grid `zoom` times as fine, to its kinds."""
        group = self.group
        ring = ring[group] + zoom * (self.kind_ring - self.ring[group])[:, None]
        place = place[group] + zoom * (self.kind_start - self.place[group])[:, None]
        return Sliding(self.kind, zoom * self.step, length[group], ring, place, weights[group])


def _runs(
    rings: Rings, ring: Array, place: Array, wavelet: str, stencil: str, symmetry: Array | int = 0
) -> _Runs:
    start = sharing(rings, ring, wavelet, stencil).starts(place)
    keys = (ring * rings.nside + start) * LANES + symmetry
    keys, example, kind = np.unique(keys, return_index=True, return_inverse=True)
    step, ring, start = place - start, ring[example], start[example]

    length, first, last = sharing(rings, ring, wavelet, stencil)
    end = np.where(start < _LONE_PLACES, start + 1, np.minimum(start + length, rings.wedge[last]))
    middle = (start + np.where(length > 0, end, rings.wedge[last]) - 1) // 2
    keys = ((first + last + 1) // 2 * rings.nside + middle) * LANES + keys % LANES
    keys, group = np.unique(keys, return_inverse=True)
    middle_ring, middle_place = np.divmod(keys // LANES, rings.nside)
    return _Runs(kind, step, group, ring, start, middle_ring, middle_place, keys % LANES)


def _unwrapped(rings: Rings, taps: Array) -> tuple[Array, Array]:
    """Give the rings of RING pixels, and their places about the wedge."""
    ring, place = rings.locate(taps)
    size = rings.size[ring]
    return ring, np.where(2 * place < size, place, place - size)


def wavelet(rings: Rings, ring: Array, place: Array, filters: Filters) -> Sliding:
    """Give the wavelets about some pixels."""
    runs = _runs(rings, ring, place, filters.wavelet, "wavelet")
    count = filters.turns().shape[1]
    settings = filters.wavelet, filters.kernel_size, count, filters.dtype, filters.scale
    length, taps, weights = wavelet_weights(rings, runs.ring, runs.place, *settings)
    return runs.sliding(length, *_unwrapped(rings, taps), weights)


def spin(rings: Rings, ring: Array, place: Array, filters: Filters) -> tuple[Sliding, Sliding]:
    """Give the stencils that separate E from B, and that bridge Q and U. They have the same taps."""
    runs = _runs(rings, ring, place, filters.wavelet, "spin")
    which, length, down, along, weights = spin2.sphere_weights(
        rings, runs.ring, runs.place, filters.finest, filters.dtype
    )
    # Several runs of a ring borrow one stencil. As one kind, they make the tables much smaller.
    which = which[runs.group][runs.kind]
    _, first, kind = np.unique(ring * len(length) + which, return_index=True, return_inverse=True)
    which, shift = which[first], place - place[first][kind]
    taps = ring[first, None] + down[which], place[first, None] + along[which]
    separation = Sliding(kind, shift, length[which], *taps, weights.separation[which])
    return separation, separation._replace(weights=weights.bridge[which])


class WayDown(NamedTuple):
    """The stencil that averages scalars and, for spin 2, its weights for Q and U."""

    scalar: Sliding
    spin_weights: Array | None


def down(rings: Rings, ring: Array, place: Array, symmetry: Array, *, filters: Filters) -> WayDown:
    """Give the way down to some pixels of half the nside.

    It averages the children of each pixel and of its neighbours, by a Gaussian. That is not
    mirror-symmetric at a corner, which may be given the reflection whose image is meant as its `symmetry`.
    """
    coarse = rings_of(rings.nside // 2)
    runs = _runs(coarse, ring, place, filters.wavelet, "down", symmetry)
    centres = coarse.images(runs.ring, runs.place)[np.arange(len(runs.ring)), runs.symmetry]
    centres = healpix.ring_to_nest(coarse.nside, centres)
    children, weights = down_weights(rings.nside, centres, filters.wavelet)
    weights = weights.astype(filters.dtype)

    taps = healpix.nest_to_ring(rings.nside, children)
    for k in np.flatnonzero(runs.symmetry):  # a reflection undoes itself
        taps[k] = rings.images(*rings.locate(taps[k]))[:, runs.symmetry[k]]
    length = np.full(len(taps), taps.shape[1])
    pixels = _unwrapped(rings, taps)
    scalar = runs.sliding(length, *pixels, weights[..., None], zoom=2)
    if not filters.spin:
        return WayDown(scalar, None)
    middles = coarse.angles(runs.ring[:, None], runs.place[:, None])
    transport = spin2.transport(rings.angles(*pixels), middles)
    return WayDown(scalar, spin2.averaging(weights, transport, filters.dtype)[runs.group])
