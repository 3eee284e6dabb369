"""Taking the HEALPix grid's imprint out of the features of cells.

Pixels change shape towards the poles, which moves some features by about a percent. Between two
close classes, that would tilt the polar cells towards one of them.
"""

import functools

import numpy as np

from skyscat import healpix
from skyscat.arrays import Array

BANDS = 3
MOST_OFFSET = 0.03  # the grid does less: a larger trend belongs to the training skies, and is kept

_EDGES = (0.6, 0.85)  # in |z|: the equatorial belt, the rim of the polar caps, and their centres
_PRIOR_CELLS = 100  # with fewer cells in a band, a measured offset is mostly noise


@functools.cache
def bands(cells: int | None) -> Array:
    """Give the band of each cell. A whole map is one row, in band 0."""
    if not cells:
        return np.zeros(1, int)
    return np.digitize(abs(healpix.vectors(cells, np.arange(healpix.count(cells)))[:, 2]), _EDGES)


def departures(features: Array, band: Array) -> Array:
    """Give ``[2, band, feature]``: the count and the sum of one map's departures from its own mean.

    No label is involved, so nothing about a held-out map's class can reach a model this way.
    """
    finite, member = np.isfinite(features), (band == np.arange(BANDS)[:, None]).astype(float)
    mean = features.sum(axis=0, where=finite) / finite.sum(axis=0).clip(1)
    return np.stack([member @ finite, member @ np.where(finite, features - mean, 0)])


def offsets(summed: Array) -> Array:
    """Give ``[band, feature]``: what to subtract, from the `departures` of all maps summed."""
    count, total = summed
    return np.asarray((total / (count + _PRIOR_CELLS)).clip(-MOST_OFFSET, MOST_OFFSET))
