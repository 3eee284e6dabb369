"""What a cell's place on the grid does to its features.

HEALPix pixels change shape over the sphere, which moves a cell's features by several of their joint
deviations. That would tilt some places towards one class, so it is measured and subtracted.
"""

import numpy as np

from skyscat.arrays import Array
from skyscat.learn.dataset import finite_mean
from skyscat.sphere import healpix
from skyscat.work.ranks import World

_SHAPES, _TERMS = 6, 9  # the first terms are shares of a cell, which add up to one
_POINTS = 4  # along each side of a cell, at which the grid is looked at
_MOST_OFFSET = 0.6  # what the grid does to the coarsest S4 at a pole; a larger trend is the skies' own
_PRIOR_CELLS = 3  # damps the terms that few cells tell; from 0.1 to 3 the correction is as good
_OLD_BANDS = (0.6, 0.85)  # models of formats 1 and 2 have an offset for each band between these |z|


def place_terms(cells: int | None, numbers: Array) -> Array:
    """Give ``[cell, term]``: how much of each kind of place some NESTED cells hold. A whole map has none.

    In the equatorial belt a pixel's shape depends on its latitude alone, and in a polar cap mostly on its
    longitude within the face: three shapes of each are interpolated. The rows of pixels also bend at the
    seams between polar faces, at the rim of a cap and at a pole, which the cells nearby feel.
    """
    if not cells:
        return np.zeros((len(numbers), _TERMS))
    distinct, index = np.unique(numbers, return_inverse=True)
    points = distinct[:, None] * _POINTS**2 + np.arange(_POINTS**2)
    x, y, z = np.moveaxis(abs(healpix.vectors(cells * _POINTS, points)), -1, 0)
    in_cap = z > 2 / 3
    to_seam = abs(np.arctan2(y, x) * 4 / np.pi - 1)  # 0 in the middle of a polar face, and 1 at its edges
    ring = cells * np.where(in_cap, np.sqrt(3 * (1 - z)), 2 - 1.5 * z)  # rings of cells from the pole

    def near(distance: Array) -> Array:
        return (1 - abs(distance)).clip(0)

    belt = [~in_cap * near(2 * (1.5 * z) ** 2 - knot) for knot in range(3)]
    cap = [in_cap * near(2 * to_seam**2 - knot) for knot in range(3)]
    bends = [in_cap * near((1 - to_seam) * ring), near(ring - cells), near(ring)]
    return np.mean([*belt, *cap, *bends], axis=-1).T[index]


def offsets_at(offsets: Array, cells: int | None, numbers: Array) -> Array:
    """Give ``[cell, feature]``: the `offsets` of the cells with these NESTED `numbers`."""
    if cells and len(offsets) != _TERMS:
        return offsets[np.digitize(abs(healpix.vectors(cells, numbers)[:, 2]), _OLD_BANDS)]
    terms = place_terms(cells, numbers)[:, : len(offsets)]
    return (terms @ offsets).clip(-_MOST_OFFSET, _MOST_OFFSET)


class Departures:
    """The regression on `place_terms` of how cells depart from the mean of their map, summed over maps.

    No label is involved, so nothing about a held-out map's class can reach a model this way.
    """

    def __init__(self, cells: int | None, width: int) -> None:
        self._cells = cells
        self._terms, self._products = np.zeros((2, width, _TERMS))
        self._squares = np.zeros((width, _TERMS, _TERMS))

    def add(self, features: Array, numbers: Array) -> None:
        """Add ``[cell, feature]`` for the cells of one map."""
        if not self._cells:
            return
        finite, terms = np.isfinite(features), place_terms(self._cells, numbers)
        totals = finite.T @ terms
        means = totals / finite.sum(axis=0).clip(1)[:, None]
        self._terms += totals
        self._products += np.where(finite, features - finite_mean(features), 0).T @ terms
        self._squares += np.tensordot(finite.T, terms[:, :, None] * terms[:, None], 1)
        self._squares -= totals[:, :, None] * means[:, None]

    def offsets(self, world: World) -> Array:
        """Give ``[term, feature]``, from the maps of all ranks. Over their cells, the mean offset is zero."""
        squares = world.sum(self._squares) + _PRIOR_CELLS * np.eye(_TERMS)
        offsets = np.linalg.solve(squares, world.sum(self._products)[..., None])[..., 0]
        totals = world.sum(self._terms)
        counts = totals[:, :_SHAPES].sum(axis=1).clip(1)
        offsets[:, :_SHAPES] -= ((totals * offsets).sum(axis=1) / counts)[:, None]
        return offsets.T
