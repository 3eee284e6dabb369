"""The covariances that make a model tolerate what its training rows do not show, from measured shifts."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np

from skyscat.arrays import Array
from skyscat.learn.alterations import CUT, LEAST_CUTS, TOLERATED, WIDE
from skyscat.learn.classification import Tolerance
from skyscat.work.ranks import World

_VARIANCE = 0.7  # of a tolerated shift, over its square at the nominal amount: that is then 1.2 deviations
_WIDE_VARIANCE = 15  # times that, for four times the shift, is added to what the few wide alterations show
_OF_CELLS = 0.3  # of that variance, for one cell: the mean cell shows an instrument, and widens the verdict
_UNFORESEEN = 0.02  # of each feature's tolerated variance, for beams and noise of other shapes
_CUT_SHRINKAGE = 0.4  # towards the diagonal; about Ledoit and Wolf's for so few samples


class MeanSquare(NamedTuple):
    """The mean outer product of some shifts, and how many of them have each feature."""

    products: Array
    counts: Array

    @classmethod
    def of(cls, shifts: Iterable[Array], width: int, world: World) -> Self:
        """Average blocks of ``[row, feature]``, from all ranks."""
        products, counts = np.zeros((width, width)), np.zeros(width)
        for block in shifts:
            known = np.nan_to_num(block)
            products += known.T @ known
            counts += np.isfinite(block).sum(axis=0)
        counts = world.sum(counts)
        return cls(world.sum(products) / np.sqrt(np.outer(counts, counts).clip(1)), counts)


def tolerated(shifts: Mapping[str, MeanSquare]) -> Array:
    """Give the covariance that the tolerated amounts of the nuisances among the `shifts` add."""
    covariance = _VARIANCE * np.sum([shifts[kind].products for kind in TOLERATED if kind in shifts], axis=0)
    return np.asarray(covariance + _UNFORESEEN * np.diag(covariance.diagonal()))


def tolerance_of(
    shifts: Mapping[str, MeanSquare], maps: Array, exposures: Array, *, cells: bool
) -> Tolerance:
    """Give a model's, from the `shifts` of each kind, and the features and `exposures` of some `maps`."""
    instrument = tolerated(shifts)
    wide = shifts[WIDE].products + _WIDE_VARIANCE * instrument
    if cells:
        instrument = _OF_CELLS * instrument
    cut, counts = shifts[CUT]
    measured = counts >= LEAST_CUTS / 2  # a feature may fit into only one of the two cuts
    if not measured.any():
        return Tolerance(instrument, wide)
    # What a cut leaves no room for is missing under such a mask anyway, and may have any variance.
    variances = np.where(measured, cut.diagonal(), np.nanvar(maps, axis=0))
    mask = (1 - _CUT_SHRINKAGE) * cut * np.outer(measured, measured) + _CUT_SHRINKAGE * np.diag(variances)
    return Tolerance(instrument, wide, mask, float(np.median(exposures)))
