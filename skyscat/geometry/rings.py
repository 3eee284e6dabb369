"""The rings of a HEALPix grid, and the grid's 16 symmetries."""

from typing import NamedTuple

import numpy as np

from skyscat import pixels as healpix
from skyscat._typing import Array
from skyscat.kernels.lanes import LANES
from skyscat.kernels.runtime import kernel

# Lane g of a row holds the image of the row's pixel under symmetry g: longitude is reversed if
# MIRRORED[g], then advanced by QUARTER_TURNS[g], and north and south are swapped if FLIPPED[g].
QUARTER_TURNS = np.arange(LANES) % 4
MIRRORED = np.arange(LANES) // 4 % 2 == 1
FLIPPED = np.arange(LANES) // 8 == 1


class Rings(NamedTuple):
    """For each ring from north to south: its first pixel, size, colatitude and first longitude."""

    nside: int
    resolution: float
    start: Array
    size: Array
    colatitude: Array
    origin: Array

    def index(self, pixels: Array) -> tuple[Array, Array]:
        """Give the ring of each RING pixel, and its place in that ring."""
        ring = np.searchsorted(self.start, pixels, side="right") - 1
        return ring, pixels - self.start[ring]

    def position(self, pixels: Array) -> tuple[Array, Array]:
        """Give the ring and the longitude of each RING pixel."""
        ring, place = self.index(pixels)
        return ring, self.origin[ring] + 2 * np.pi * place / self.size[ring]

    def wedge(self) -> Array:
        """List the northern pixels up to longitude 45 degrees: their images cover the sphere."""
        north = slice(0, 2 * self.nside)
        counts = (self.size[north] // 4 + 2 - (self.origin[north] > 0)) // 2
        return np.arange(counts.sum()) + np.repeat(
            self.start[north] - (np.cumsum(counts) - counts), counts
        )

    def images(self, pixels: Array) -> Array:
        """Give ``[pixel, lane]``: the images of RING pixels under every symmetry."""
        out = np.empty((len(pixels), LANES), np.int32)
        _images(self, *self.index(pixels), out)
        return out


def rings_of(nside: int) -> Rings:
    """Describe the rings at `nside`."""
    info = healpix.ring_geometry(nside)
    start, size = info["ringstart"].astype(np.int64), info["nphi"].astype(np.int64)
    return Rings(nside, healpix.resolution(nside), start, size, info["theta"], info["phi0"])


@kernel
def _images(rings: Rings, ring_of: Array, place_of: Array, out: Array) -> None:
    _, _, start, size, _, origin = rings
    for row in range(len(out)):
        ring, place = ring_of[row], place_of[row]
        for lane in range(LANES):
            image = place
            if MIRRORED[lane]:
                image = size[ring] - place - (1 if origin[ring] > 0 else 0)
            image += QUARTER_TURNS[lane] * (size[ring] // 4)
            image -= size[ring] if image >= size[ring] else 0
            out[row, lane] = start[len(start) - 1 - ring if FLIPPED[lane] else ring] + image
