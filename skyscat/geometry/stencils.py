"""The sphere's stencils about any pixels of the wedge, before a geometry lays them out in rows.

Every geometry of the sphere takes them from here, so that all give the same numbers.
"""

from typing import NamedTuple

import numpy as np

from skyscat import healpix
from skyscat.arrays import Array
from skyscat.geometry import spin as spin2
from skyscat.geometry.rings import FLIPPED, MIRRORED, QUARTER_TURNS, Rings, rings_of
from skyscat.geometry.wavelets import down_weights, reach, wavelet_weights
from skyscat.kernels import tables
from skyscat.kernels.lanes import LANES
from skyscat.kernels.tables import Stencil

RUNS = 64  # stencils of a kriged wavelet along one polar ring of the wedge, at most
HANDEDNESS = np.where(MIRRORED == FLIPPED, 1, -1)  # of each symmetry: -1 for a mirror image

_DEPTH = 4  # stencils in sequence between a masked field and its products
_LONE_PLACES = 2  # at the start of a polar ring, which have stencils of their own: base pixels meet there


class Filters(NamedTuple):
    """All that the stencils of one scale depend on, beside the grid."""

    orientations: int
    wavelet: str
    kernel_size: int
    dtype: str
    spin: bool
    finest: bool

    @property
    def halo(self) -> int:
        """The rings beyond a patch's own on which its sums depend. Q and U are bridged, then separated."""
        return _DEPTH * reach(self.kernel_size) + 2 * spin2.REACH * self.spin

    @property
    def kriged(self) -> bool:
        """Whether the wavelet keeps its angle to the meridian, so that neighbours can share a stencil."""
        return self.wavelet != "foscat"

    def turns(self) -> Array:
        """Work out which of the wedge's filters each symmetry sees as each orientation: see `Patch`.

        Angles are counted in steps of pi / (2 L). A quarter turn moves foscat's angles by L steps,
        so that an odd L needs twice as many filters.
        """
        half_turn = 2 * self.orientations
        wanted = np.arange(0, half_turn, 2)[:, None, None]
        step = 2
        if not self.kriged:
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


def run_lengths(rings: Rings, ring: Array, *, belt: bool, caps: bool) -> Array:
    """Count the neighbours along each ring that share a stencil; 0 stands for the whole ring.

    In the equatorial `belt` a ring has one stencil, exactly. In the `caps` the grid shears slowly
    with longitude, and a run spans less than 0.7 degrees.
    """
    length = ((rings.wedge[ring] - _LONE_PLACES) // RUNS | 1).clip(1) if caps else np.ones_like(ring)
    return np.where(belt & (ring >= rings.nside + reach(5)), 0, length)


def run_starts(place: Array, length: Array) -> Array:
    """Give the first place of the run in which each place lies, for rings of those `run_lengths`."""
    start = np.where(place < _LONE_PLACES, place, place - (place - _LONE_PLACES) % length.clip(1))
    return np.asarray(start * (length > 0))


class _Runs(NamedTuple):
    """Each entry's `kind` and its `step` into the run; and each kind's middle pixel, whose stencil it has.

    The middle lies `back` places into the run, and stands for its image under `symmetry`.
    """

    kind: Array
    step: Array
    ring: Array
    place: Array
    back: Array
    symmetry: Array


def _runs(rings: Rings, ring: Array, place: Array, length: Array, symmetry: Array | int = 0) -> _Runs:
    start = run_starts(place, length)
    keys = (ring * rings.nside + start) * LANES + symmetry
    keys, first, kind = np.unique(keys, return_index=True, return_inverse=True)
    step, ring, start, length = place - start, ring[first], start[first], length[first]
    end = np.where(start < _LONE_PLACES, start + 1, np.minimum(start + length, rings.wedge[ring]))
    middle = (start + np.where(length > 0, end, rings.wedge[ring]) - 1) // 2
    return _Runs(kind, step, ring, middle, middle - start, keys % LANES)


def _unwrapped(rings: Rings, taps: Array, back: Array) -> tuple[Array, Array]:
    """Give the rings of RING pixels, and their places about the wedge, less `back`."""
    ring, place = rings.locate(taps)
    size = rings.size[ring]
    return ring, np.where(2 * place < size, place, place - size) - back[:, None]


def wavelet(rings: Rings, ring: Array, place: Array, filters: Filters) -> Sliding:
    """Give the wavelets about some pixels."""
    _, name, size, dtype, _, finest = filters
    runs = _runs(rings, ring, place, run_lengths(rings, ring, belt=filters.kriged, caps=filters.kriged))
    count = filters.turns().shape[1]
    length, taps, weights = wavelet_weights(rings, runs.ring, runs.place, name, size, count, dtype, finest)
    return Sliding(runs.kind, runs.step, length, *_unwrapped(rings, taps, runs.back), weights)


def spin(rings: Rings, ring: Array, place: Array, filters: Filters) -> tuple[Sliding, Sliding]:
    """Give the stencils that separate E from B, and that bridge Q and U. They have the same taps."""
    runs = _runs(rings, ring, place, run_lengths(rings, ring, belt=True, caps=True))
    length, tap_ring, tap_place, weights = spin2.sphere_weights(
        rings, runs.ring, runs.place, filters.finest, filters.dtype
    )
    tap_place = tap_place - runs.back[:, None]
    separation = Sliding(runs.kind, runs.step, length, tap_ring, tap_place, weights.separation)
    return separation, separation._replace(weights=weights.bridge)


def down(
    rings: Rings, ring: Array, place: Array, symmetry: Array, *, filters: Filters
) -> tuple[Sliding, ...]:
    """Give the way down to some pixels of half the nside and then, for spin 2, that of Q and U.

    It averages the children of each pixel and of its neighbours, by a Gaussian. That is not
    mirror-symmetric at a corner, which may be given the reflection whose image is meant as its `symmetry`.
    """
    coarse = rings_of(rings.nside // 2)
    runs = _runs(coarse, ring, place, run_lengths(coarse, ring, belt=True, caps=filters.kriged), symmetry)
    centres = healpix.ring_to_nest(coarse.nside, coarse.image(runs.ring, runs.place, runs.symmetry))
    children, weights = down_weights(rings.nside, centres, filters.wavelet)
    weights = weights.astype(filters.dtype)

    taps = healpix.nest_to_ring(rings.nside, children)
    for k in np.flatnonzero(runs.symmetry):  # a reflection undoes itself
        taps[k] = rings.image(*rings.locate(taps[k]), runs.symmetry[k])
    length = np.full(len(taps), taps.shape[1])
    pixels = _unwrapped(rings, taps, 2 * runs.back)
    scalar = Sliding(runs.kind, 2 * runs.step, length, *pixels, weights[..., None])
    if not filters.spin:
        return (scalar,)
    firsts = spin2.angles(coarse, runs.ring[:, None], (runs.place - runs.back)[:, None])
    transport = spin2.transport(spin2.angles(rings, *pixels), firsts)
    return scalar, scalar._replace(weights=spin2.averaging(weights, transport, filters.dtype))
