"""The covariances that make a model tolerate what its training rows do not show, from measured shifts."""

from collections.abc import Iterable, Sequence

import numpy as np

from skyscat.arrays import Array
from skyscat.learn.alterations import CUT, LEAST_CUTS, SEAM, TOLERATED, WIDE
from skyscat.learn.classification import Tolerance
from skyscat.learn.table import Table
from skyscat.work.ranks import World

_VARIANCE = 0.7  # of a tolerated shift, over its square at the nominal amount: that is then 1.2 deviations
_WIDE_VARIANCE = 15  # times that, for four times the shift, is added to what the few wide alterations show
_OF_CELLS = 0.3  # of that variance, for one cell: the mean cell shows an instrument, and widens the verdict
_UNFORESEEN = 0.02  # of each feature's tolerated variance, for beams and noise of other shapes
_CUT_SHRINKAGE = 0.4  # towards the diagonal; about Ledoit and Wolf's for so few samples


def tolerance_of(table: Table) -> Tolerance | None:
    """Give that of a table's samples, or None for an exact model."""
    if table.instrument.exact:
        return None
    instrument = _tolerated([_of_kind(table, kind)[0] for kind in TOLERATED])
    wide = _of_kind(table, WIDE)[0] + _WIDE_VARIANCE * instrument
    if table.sampler.cells:
        instrument = _OF_CELLS * instrument
    cut, counts = _of_kind(table, CUT)
    measured = counts >= LEAST_CUTS / 2  # a feature may fit into only one of the two cuts
    if not measured.any():
        return Tolerance(instrument, wide)
    # What a cut leaves no room for is missing under such a mask anyway, and may have any variance.
    variances = np.where(measured, cut.diagonal(), np.nanvar(table.means.features, axis=0))
    mask = (1 - _CUT_SHRINKAGE) * cut * np.outer(measured, measured) + _CUT_SHRINKAGE * np.diag(variances)
    return Tolerance(instrument, wide, mask, float(np.median(table.means.exposure)))


def tolerance_of_means(table: Table, kinds: Sequence[str] = TOLERATED) -> Tolerance | None:
    """Give that of a map's mean cell to these `kinds` of nuisance, or None for an exact model."""
    if table.instrument.exact:
        return None
    shifts = (table.means.shift[table.means.kind == kind] for kind in kinds)
    return Tolerance(_tolerated([_mean_square([own], len(table.columns), World())[0] for own in shifts]))


def seam_of(table: Table) -> Array | None:
    """Give the covariance of the shifts of cells that a seam crosses, or None if there was none."""
    mean_square, counts = _of_kind(table, SEAM)
    return mean_square if counts.any() else None


def _tolerated(mean_squares: list[Array]) -> Array:
    """Give the covariance that the tolerated amounts of some nuisances add."""
    covariance = _VARIANCE * np.sum(mean_squares, axis=0)
    return covariance + _UNFORESEEN * np.diag(covariance.diagonal())


def _of_kind(table: Table, kind: str) -> tuple[Array, Array]:
    shifts = (block.features[:, table.columns] for block in table.spools[kind])
    return _mean_square(shifts, len(table.columns), table.world)


def _mean_square(shifts: Iterable[Array], width: int, world: World) -> tuple[Array, Array]:
    """Give the mean outer product of all ranks' blocks ``[row, feature]``, and the count of each feature."""
    products, counts = np.zeros((width, width)), np.zeros(width)
    for block in shifts:
        known = np.nan_to_num(block)
        products += known.T @ known
        counts += np.isfinite(block).sum(axis=0)
    counts = world.sum(counts)
    return world.sum(products) / np.sqrt(np.outer(counts, counts).clip(1)), counts
