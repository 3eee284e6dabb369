"""Which pixels of a sky were observed, in the few numbers that a verdict keeps in order to be drawn."""

import numpy as np

from skyscat.arrays import Array
from skyscat.maps.fields import Field
from skyscat.maps.skymap import SkyMap
from skyscat.sphere import resampling

_MOST_PIXELS = 2**20  # a picture has fewer elements, so more observed pixels than this are sampled


def outline_of(field: Field) -> Array:
    """Give an nside, then the NESTED pixels at which runs of observed ones start and end, in turn."""
    grid, seen = field.grid, field.footprint > 0
    count, step = grid.ranks.joined(np.array([np.count_nonzero(seen)])).sum(), 1
    while count > _MOST_PIXELS * step**2:
        step *= 2
    if grid.pixels is None:
        pixels = np.flatnonzero(grid.ranks.joined(seen[:: step**2]))
    else:
        pixels = grid.pixels[seen & (grid.pixels % step**2 == 0)] // step**2
    return np.r_[grid.sphere_nside // step, np.setxor1d(pixels, pixels + 1, assume_unique=True)]


def footprint_of(outline: Array, frame: str | None) -> SkyMap:
    """Give a map that is 1 within an outline, and missing elsewhere."""
    pixels = resampling.runs(outline[1::2], outline[2::2])
    if not len(pixels):
        return SkyMap(np.full(12, np.nan), nest=True, frame=frame)
    return SkyMap(np.ones(len(pixels)), nest=True, frame=frame, pixels=pixels, nside=int(outline[0]))
