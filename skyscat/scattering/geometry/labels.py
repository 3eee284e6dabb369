"""`Labels`: regions of any shape, whose statistics one pass of the cascade keeps apart."""

from dataclasses import dataclass

import numpy as np

from skyscat.arrays import Array
from skyscat.maps.grid import Grid


@dataclass(frozen=True, eq=False)
class Labels:
    """The region, from 0 to `count` - 1, of each pixel of an image, a series or a NESTED sky.

    Wavelets read across the regions' borders, as they do across those of cells.
    """

    grid: Grid
    values: Array
    count: int

    def at(self, shape: tuple[int, ...], pixels: Array) -> Array:
        """Give the region at the centre of some pixels of a finer or coarser grid, which has this `shape`."""
        places = np.unravel_index(pixels.clip(0), shape)
        # In NESTED order, the last quarter of a pixel begins at its centre.
        middle = 0.75 if self.grid.nside else 0.5
        ratios = [2.0 ** round(np.log2(own / side)) for own, side in zip(self.grid.shape, shape, strict=True)]
        own = [((place + middle) * ratio).astype(int) for place, ratio in zip(places, ratios, strict=True)]
        index = np.ravel_multi_index(own, self.grid.shape, mode="clip")
        if self.grid.pixels is not None:  # a pixel that is not listed has no weight, and may go anywhere
            index = np.searchsorted(self.grid.pixels[:-1], index)
        return np.asarray(self.values.ravel()[index])
