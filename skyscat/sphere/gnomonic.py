"""The flat patch of a HEALPix cell: where its pixels lie, and how they are interpolated from the sphere's."""

import functools
import math
import threading

import numpy as np
from cachetools import LRUCache, cached

from skyscat.arrays import Array
from skyscat.sphere import healpix

_CACHED_PIXELS = 2**23  # of the stencils that are kept: 100 MB, which serves nside 256
_CORRECTIONS = 2  # of a place among the pixels, whose rows bend where base pixels meet
# Where a pixel and its `healpix.neighbours` lie along its two axes, counted from 0.
_ALONG, _ACROSS = np.array([[1, 0, 0, 1, 2, 2, 2, 1, 0], [1, 1, 2, 2, 2, 1, 0, 0, 0]])


def patch_directions(cells: int, cell: int, side: int, margin: int = 0) -> Array:
    """Give ``[3, y, x]``: the pixels of the gnomonic square that has a cell's centre and solid angle.

    It is `side` pixels wide, within a further `margin`. It stands on a corner, as the cell does.
    """
    # A square of half-width a on the tangent plane subtends 4 asin(a^2 / (1 + a^2)).
    sine = math.sin(math.pi / healpix.count(cells))
    step = 2 * math.sqrt(sine / (1 - sine)) / side
    centre = healpix.vectors(cells, np.array([cell]))[0]
    east = np.cross([0, 0, 1], centre) / math.hypot(*centre[:2])
    north = np.cross(centre, east)
    offsets = step / math.sqrt(2) * (np.arange(side + 2 * margin) - (side - 1) / 2 - margin)
    points = centre + offsets[:, None, None] * (north - east) - offsets[:, None] * (north + east)
    return np.moveaxis(points / np.linalg.norm(points, axis=-1, keepdims=True), -1, 0)


def alike_together(cells: int, numbers: Array) -> list[int]:
    """Order cells so that those which quarter turns about the pole exchange, and so share a stencil, meet."""
    return sorted(numbers.tolist(), key=functools.partial(unturned, cells))


def unturned(cells: int, cell: int) -> tuple[int, int]:
    """Give a cell's twin in the first quadrant of longitude, and the quarter turns between them."""
    turns = cell // cells**2 % 4
    return cell - turns * cells**2, turns


def stencil(nside: int, cells: int, cell: int, margin: int) -> tuple[Array, Array]:
    """Give the pixels and their shares ``[9, y, x]`` that interpolate a patch, with the nearest first.

    Its rows are those of `patch_directions` reversed: seen from outside the sphere, B keeps HEALPix's sign.
    """
    twin, turns = unturned(cells, cell)
    pixels, shares = _biquadratic(nside, cells, twin, margin)
    quadrant = np.arange(12) % 4
    shifts = ((quadrant + turns) % 4 - quadrant) * nside**2
    return pixels + shifts[pixels // nside**2], shares


def phases(nside: int, cells: int, cell: int, margin: int) -> Array:
    """Give what carries Q + iU from the pixels of a `stencil` onto the patch's axes."""
    twin, _ = unturned(cells, cell)
    pixels, _ = _biquadratic(nside, cells, twin, margin)
    corners = patch_directions(cells, twin, 2)
    up, along = (corner - corners[:, 0, 0] for corner in (corners[:, 1, 0], corners[:, 0, 1]))
    distinct, places = np.unique(pixels, return_inverse=True)
    own = healpix.tangents(healpix.vectors(nside, distinct))
    return healpix.spin_phase(own, along - 1j * up)[places].reshape(pixels.shape)


@cached(LRUCache(_CACHED_PIXELS, lambda kept: kept[0].size), lock=threading.Lock())
def _biquadratic(nside: int, cells: int, cell: int, margin: int) -> tuple[Array, Array]:
    """Interpolate by parabolas along both axes of the nearest pixel, which smooth far less than lines do."""
    targets = np.moveaxis(patch_directions(cells, cell, nside // cells, margin)[:, ::-1], 0, -1)
    nearest = healpix.containing(nside, targets)
    around = np.moveaxis(healpix.neighbours(nside, nearest), -1, 0)
    pixels = np.stack([nearest, *np.where(around < 0, nearest, around)])
    offsets = healpix.vectors(nside, pixels) - targets
    along, across = (offsets[5] - offsets[1]) / 2, (offsets[3] - offsets[7]) / 2
    duals = np.cross([across, -along], targets)
    duals /= (duals[0] * along).sum(axis=-1, keepdims=True)
    place, miss = np.zeros((2, *nearest.shape)), offsets[0]
    for _ in range(1 + _CORRECTIONS):
        place -= np.einsum("ayxi,yxi->ayx", duals, miss)
        parabolas = np.array([place * (place - 1) / 2, 1 - place**2, place * (place + 1) / 2])
        shares = parabolas[_ALONG, 0] * parabolas[_ACROSS, 1]
        miss = np.einsum("nyx,nyxi->yxi", shares, offsets)
    return pixels, shares.astype(np.float32)
