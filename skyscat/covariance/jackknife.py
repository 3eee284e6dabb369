"""The regions of a jackknife, and the scaling of its resamples.

Neighbouring regions are correlated: a wavelet reaches across their edge, and on a lognormal sky
large modes set the power of both. So the default is a few large regions, which every scale shares.
"""

import math

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import check_count
from skyscat.geometry.base import Geometry
from skyscat.geometry.sphere import Sphere
from skyscat.healpix import check_nside

LEAST_SIDE = 8  # pixels across a region; narrower ones understate errors by over 25%

# Regions' worth of weight that the default asks for. With 12 the error is itself known to 20%.
# On the sphere the next choice has four times as many, so half of that is taken as enough.
ENOUGH_REGIONS = 12

_SAMPLE = 2**16  # pixels that stand for a footprint


def choose_divisions(geometry: Geometry, wanted: bool | int, weight: Array | None) -> int:
    """Check the number of divisions that make the regions, or choose the fewest that are enough.

    `weight` is ``[pixel]`` and zero where the field is missing, or None for all ones. The
    `geometry` is the finest scale's, so it may have twice the resolution.
    """
    sphere, most = isinstance(geometry, Sphere), max(geometry.side(0) // LEAST_SIDE, 1)
    if wanted is not True:
        count = check_count("jackknife", wanted, 1 if sphere else 2, most)
        return check_nside(count, sparse=True) if sphere else count
    listed = geometry.input_pixels()
    total = math.prod(geometry.shape(0)) if listed is None else len(listed)
    if weight is None:
        weight = np.broadcast_to(1.0, total)
    stride = np.count_nonzero(weight) // _SAMPLE | 1
    pixels = np.flatnonzero(weight[::stride]) * stride
    shares, finer = weight[pixels] / weight[pixels].sum(), pixels * (total // len(weight))
    finer = finer if listed is None else listed[finer]

    def too_few(count: int) -> bool:
        in_regions = np.bincount(geometry.regions(0, finer, count), shares)
        return bool(in_regions @ in_regions * ENOUGH_REGIONS / (2 if sphere else 1) > 1.01)

    count = 1 if sphere else 2
    while (following := 2 * count if sphere else count + 1 + count // 16) <= most and too_few(count):
        count = following
    return count


def scale_divisions(geometry: Geometry, scales: int, divisions: int) -> list[int | None]:
    """Give each scale's divisions: None where the regions are too narrow to estimate an error."""
    return [divisions if geometry.side(j) >= LEAST_SIDE * divisions else None for j in range(scales)]


def departure_factors(areas: Array) -> Array:
    """Give what to multiply each resample's departure by, so that the squares add up to the variance.

    `areas` is ``[..., region, scale]``. For n equal regions this is the usual ``sqrt(1 - 1 / n)``,
    and it stays unbiased for unequal ones. It is NaN where one region has all the weight.
    """
    factors = np.sqrt(1 - areas / areas.sum(axis=-2, keepdims=True))
    return np.where(np.count_nonzero(areas, axis=-2, keepdims=True) > 1, factors, np.nan)
