"""What a cell's place on the grid does to its features.

HEALPix pixels change shape towards the poles, which moves some features of a cell by up to a tenth:
between two close classes, that would tilt the polar cells towards one of them, so it is subtracted.
"""

import numpy as np

from skyscat.arrays import Array
from skyscat.learn.dataset import finite_mean
from skyscat.sphere import healpix
from skyscat.work.ranks import World

_BAND_EDGES = (0.6, 0.85)  # in |z|: the equatorial belt, the rim of the polar caps, and their centres
_BANDS = len(_BAND_EDGES) + 1
_MOST_OFFSET = 0.15  # the grid does up to 0.12, to S4 of white skies; a larger trend is the skies' own
_PRIOR_CELLS = 100  # with fewer cells in a band, a measured offset is mostly noise


def _latitude_bands(cells: int | None, numbers: Array) -> Array:
    """Give the band of some cells. A whole map is one row, in band 0."""
    if not cells:
        return np.zeros(len(numbers), int)
    return np.digitize(abs(healpix.vectors(cells, numbers)[:, 2]), _BAND_EDGES)


def offsets_at(offsets: Array, cells: int | None, numbers: Array) -> Array:
    """Give ``[cell, feature]``: the `offsets` of the cells with these NESTED `numbers`."""
    return np.asarray(offsets[_latitude_bands(cells, numbers)])


class Departures:
    """How the cells of each place depart from the mean of their map, summed over maps.

    No label is involved, so nothing about a held-out map's class can reach a model this way.
    """

    def __init__(self, cells: int | None, width: int) -> None:
        self._cells = cells
        self._totals, self._counts = np.zeros((2, _BANDS, width))

    def add(self, features: Array, numbers: Array) -> None:
        """Add ``[cell, feature]`` for the cells of one map."""
        finite = np.isfinite(features)
        member = (_latitude_bands(self._cells, numbers) == np.arange(_BANDS)[:, None]).astype(float)
        self._totals += member @ np.where(finite, features - finite_mean(features), 0)
        self._counts += member @ finite

    def offsets(self, world: World) -> Array:
        """Give ``[place, feature]``, from the maps of all ranks."""
        means = world.sum(self._totals) / (world.sum(self._counts) + _PRIOR_CELLS)
        return np.asarray(means.clip(-_MOST_OFFSET, _MOST_OFFSET))
