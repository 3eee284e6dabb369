"""The rings of a HEALPix grid, and the grid's 16 symmetries.

A pixel is named here by its ring, from the north, and its place along that ring. The *wedge*
is the northern pixels up to longitude 45 degrees: their images cover the sphere.
"""

import functools
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.kernels.lanes import LANES
from skyscat.scattering.kernels.runtime import helper, inlined, kernel
from skyscat.sphere import healpix

# Lane g of a row holds the image of the row's pixel under symmetry g: longitude is reversed if
# MIRRORED[g], then advanced by QUARTER_TURNS[g], and north and south are swapped if FLIPPED[g].
QUARTER_TURNS = np.arange(LANES) % 4
MIRRORED: Array = np.arange(LANES) // 4 % 2 == 1
FLIPPED: Array = np.arange(LANES) // 8 == 1


class Rings(NamedTuple):
    """For each ring: its first RING pixel, size, colatitude, first longitude, and wedge pixels."""

    nside: int
    resolution: float
    start: Array
    size: Array
    colatitude: Array
    origin: Array
    wedge: Array

    def locate(self, pixels: Array) -> tuple[Array, Array]:
        """Give the ring and the place of RING pixels."""
        ring = np.searchsorted(self.start, pixels, side="right") - 1
        return ring, pixels - self.start[ring]

    def angles(self, ring: Array, place: Array) -> tuple[Array, Array]:
        """Give the colatitude and the longitude of some pixels."""
        return self.colatitude[ring], self.origin[ring] + 2 * np.pi * place / self.size[ring]

    def images(self, ring: Array, place: Array) -> Array:
        """Give ``[pixel, lane]``: the RING pixels that are the images under every symmetry."""
        out = np.empty((len(ring), LANES), np.int32 if self.nside <= healpix.MAX_NSIDE else np.int64)
        _images(self, ring, place % self.size[ring], out)
        return out

    def image(self, ring: Array, place: Array, symmetry: Array) -> Array:
        """Give the RING pixel that is each pixel's image under a symmetry of its own; -1 beyond a pole."""
        arrays = np.broadcast_arrays(ring, place, symmetry)
        out = np.empty(arrays[0].shape, np.int64)
        _image_of_each(self, *(np.array(array, np.int64).ravel() for array in arrays), out.ravel())
        return out

    def fold(self, pixels: Array) -> Array:
        """Give ``[(ring, place, symmetry), pixel]``: the image of the wedge that owns each RING pixel."""
        out = np.empty((3, len(pixels)), np.int64)
        _fold_each(self, np.ascontiguousarray(pixels, np.int64), out)
        return out

    def owners(self, ring: Array, place: Array, zero: Array, held: range) -> Array:
        """Give ``[pixel, lane]``: the slot that owns each image.

        Wedge pixels are in the rows ``zero[ring] + place``. Images that fold onto a ring outside
        `held` get -1.
        """
        out = np.empty((len(ring), LANES), np.int32)
        _owners(self, ring, place % self.size[ring], zero, held.start, held.stop, out)
        return out


@functools.cache
def rings_of(nside: int) -> Rings:
    """Describe the rings at `nside`."""
    info = healpix.ring_geometry(nside)
    start, size = info["ringstart"].astype(np.int64), info["nphi"].astype(np.int64)
    wedge = (size // 4 + 2 - (info["phi0"] > 0)) // 2
    wedge[2 * nside :] = 0
    return Rings(nside, healpix.resolution(nside), start, size, info["theta"], info["phi0"], wedge)


def enumerate_runs(counts: Array) -> tuple[Array, Array]:
    """List every (i, k) with ``k < counts[i]``, as two arrays."""
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) - (np.cumsum(counts) - counts)[which]


@helper
def _image(place: int, size: int, shifted: int, lane: int) -> int:
    image = (size - place - shifted if MIRRORED[lane] else place) + QUARTER_TURNS[lane] * (size // 4)
    return image - size if image >= size else image


@kernel
def _images(rings: Rings, ring_of: Array, place_of: Array, out: Array) -> None:
    for row in range(len(out)):
        ring = ring_of[row]
        size, shifted = rings.size[ring], int(rings.origin[ring] > 0)
        starts = rings.start[ring], rings.start[len(rings.start) - 1 - ring]
        for lane in range(LANES):
            out[row, lane] = starts[lane // 8] + _image(place_of[row], size, shifted, lane)


@kernel
def _image_of_each(rings: Rings, ring_of: Array, place_of: Array, symmetry: Array, out: Array) -> None:
    last = len(rings.start) - 1
    for i, ring in enumerate(ring_of):
        if not 0 <= ring <= last:
            out[i] = -1
            continue
        size, place = rings.size[ring], place_of[i]
        if not 0 <= place < size:
            place %= size
        start = rings.start[last - ring if FLIPPED[symmetry[i]] else ring]
        out[i] = start + _image(place, size, int(rings.origin[ring] > 0), symmetry[i])


@inlined
def _fold(rings: Rings, ring: int, place: int) -> tuple[int, int, int]:
    """Prefer the unreflected lane, so that the equator is northern, as foscat's angles need."""
    equator, quarter = 2 * rings.nside - 1, rings.size[ring] // 4
    folded = min(ring, 2 * equator - ring)
    turns, step = divmod(place, quarter)
    if step >= rings.wedge[folded]:
        turns, step = 4 + (turns + 1) % 4, quarter - step - int(rings.origin[ring] > 0)
    return folded, step, turns + 8 * (ring > equator)


@kernel
def _fold_each(rings: Rings, pixels: Array, out: Array) -> None:
    for i, pixel in enumerate(pixels):
        ring = _ring_of(rings.nside, pixel)
        out[0, i], out[1, i], out[2, i] = _fold(rings, ring, pixel - rings.start[ring])


@inlined
def _ring_of(nside: int, pixel: int) -> int:
    """Give the ring of a RING pixel. The first i rings of a cap hold 2 i (i + 1) pixels."""
    cap, from_south = 2 * nside * (nside - 1), 12 * nside * nside - 1 - pixel
    if min(pixel, from_south) >= cap:
        return nside - 1 + (pixel - cap) // (4 * nside)
    ring = (int(np.sqrt(1 + 2 * min(pixel, from_south))) - 1) // 2
    return ring if pixel < cap else 4 * nside - 2 - ring


@kernel
def _owners(
    rings: Rings, ring_of: Array, place_of: Array, zero: Array, first: int, end: int, out: Array
) -> None:
    equator = 2 * rings.nside - 1
    for row in range(len(out)):
        ring, place = ring_of[row], place_of[row]
        folded = min(ring, 2 * equator - ring)
        size, shifted, wedge = rings.size[ring], int(rings.origin[ring] > 0), rings.wedge[folded]
        for lane in range(LANES):
            if not first <= folded < end:
                out[row, lane] = -1
            elif ring < equator and 0 < place < wedge - 1:
                out[row, lane] = (zero[ring] + place) * LANES + lane
            else:
                its_ring = 2 * equator - ring if FLIPPED[lane] else ring
                _, step, owner = _fold(rings, its_ring, _image(place, size, shifted, lane))
                out[row, lane] = (zero[folded] + step) * LANES + owner
