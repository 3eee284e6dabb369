"""Flat patches that stand for the cells of a sky."""

import functools
import math
from typing import Any

import numpy as np

from skyscat import healpix
from skyscat.arrays import Array


@functools.lru_cache(maxsize=1024)
def patch_wcs(cells: int, cell: int, side: int) -> Any:
    """Give the gnomonic square of `side` pixels that has a cell's centre and solid angle.

    It stands on a corner, as the cell does. Its frame is called Galactic, whichever the map's is.
    """
    from astropy.wcs import WCS

    # A square of half-width a on the tangent plane subtends 4 asin(a^2 / (1 + a^2)).
    sine = math.sin(math.pi / healpix.count(cells))
    step = math.degrees(2 * math.sqrt(sine / (1 - sine)) / side)
    x, y, z = healpix.vectors(cells, np.array([cell]))[0]
    wcs = WCS(naxis=2)
    wcs.wcs.ctype = "GLON-TAN", "GLAT-TAN"
    wcs.wcs.crval = math.degrees(math.atan2(y, x)) % 360, math.degrees(math.asin(z))
    wcs.wcs.crpix, wcs.wcs.cdelt = [(side + 1) / 2] * 2, (-step, step)
    wcs.wcs.pc = np.array([[1, -1], [1, 1]]) / math.sqrt(2)
    return wcs


def clear_patches(values: Array, cells: int) -> dict[int, Array]:
    """Give a patch for each cell of a NESTED map, unless the cell or the patch touches a NaN.

    A patch has as many pixels as its cell, interpolated bilinearly.
    """
    from reproject import reproject_from_healpix

    side, found = healpix.nside_of(len(values)) // cells, {}
    sky = values.astype(float), "galactic"
    for cell in np.flatnonzero(~np.isnan(values).reshape(-1, side**2).any(axis=1)).tolist():
        patch, _ = reproject_from_healpix(sky, patch_wcs(cells, cell, side), (side, side), nested=True)
        if not np.isnan(patch).any():
            found[cell] = patch
    return found
