"""The rings of a HEALPix grid, and the grid's 16 symmetries.

A pixel is named here by its ring, from the north, and its place along that ring. The *wedge*
is the northern pixels up to longitude 45 degrees: their images cover the sphere.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from skyscat import healpix
from skyscat.arrays import Array
from skyscat.kernels.lanes import LANES
from skyscat.kernels.runtime import helper, kernel

# Lane g of a row holds the image of the row's pixel under symmetry g: longitude is reversed if
# MIRRORED[g], then advanced by QUARTER_TURNS[g], and north and south are swapped if FLIPPED[g].
QUARTER_TURNS = np.arange(LANES) % 4
MIRRORED = np.arange(LANES) // 4 % 2 == 1
FLIPPED = np.arange(LANES) // 8 == 1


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

    def images(self, ring: Array, place: Array) -> Array:
        """Give ``[pixel, lane]``: the RING pixels that are the images under every symmetry."""
        out = np.empty((len(ring), LANES), np.int32)
        _images(self, ring, place % self.size[ring], out)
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
def _image(place: int, size: int, shifted: int, lane: int) -> Any:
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
def _owners(
    rings: Rings, ring_of: Array, place_of: Array, zero: Array, first: int, end: int, out: Array
) -> None:
    """Prefer the unreflected lane, so that the equator is northern, as foscat's angles need."""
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
                turns, step = divmod(_image(place, size, shifted, lane), size // 4)
                if step >= wedge:
                    turns, step = 4 + (turns + 1) % 4, size // 4 - step - shifted
                south = ring != equator and (ring > equator) != FLIPPED[lane]
                out[row, lane] = (zero[folded] + step) * LANES + turns + 8 * south
