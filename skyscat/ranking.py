"""Scoring a sky and its null skies as equals, each one against all the others.

Every array starts with the axis of the skies, and the observed one is first. No function treats it
differently. So if it comes from the same distribution as the rest, its rank is uniform, whatever that
distribution is and however few the skies are.
"""

from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

from skyscat.arrays import Array

_SHRINKAGE = 0.3  # of the features' correlations, for any number of skies; it grows when they are few
_ROUNDING = 1e-6  # a scatter below this share of a feature's size is that of single precision


def deviations(features: Array, floors: Array, covariates: Array, covariate_floors: Array) -> Array:
    """Give how far each feature lies from what the other skies predict, in units of their scatter.

    Parameters
    ----------
    features
        ``[sky, ..., feature]``. One that is constant, or that any sky lacks, comes out as NaN.
    floors
        ``[feature]``: a systematic error, which adds to the scatter.
    covariates, covariate_floors
        ``[sky, covariate]`` and their own systematic errors. The prediction is linear in them.

    """
    count = len(features)
    flat = features.reshape(count, -1)
    usable = flat.std(axis=0) > _ROUNDING * abs(flat).mean(axis=0)
    centred = np.where(usable, flat - flat.mean(axis=0), 0)

    # A ridge regression, which leans on a covariate less as its floor nears its scatter.
    spread = np.hypot(covariates.std(axis=0), np.finfo(float).tiny)
    design = (covariates - covariates.mean(axis=0)) / spread
    ridge = design.shape[1] + count * (covariate_floors / spread.clip(_ROUNDING * covariate_floors)) ** 2
    solver = np.linalg.solve(design.T @ design + np.diag(ridge), design.T)
    leverages = 1 / count + (design * solver.T).sum(axis=1)
    residuals = centred - design @ (solver @ centred)

    # Leaving a sky out takes exactly its own scaled square from the regression's loss.
    loss = (residuals * centred).sum(axis=0)
    residuals /= np.sqrt(1 - leverages)[:, None]
    variances = (loss - residuals**2).clip(_ROUNDING**2 * loss) / (count - 2)
    errors = np.hypot(np.sqrt(np.where(usable, variances, np.nan)).reshape(features.shape), floors)
    return np.asarray(residuals.reshape(features.shape) / errors)


def largest(scores: Array) -> Array:
    """Give the largest magnitude along the last axis, or zero where there is only NaN."""
    return np.asarray(np.fmax.reduce(abs(scores), axis=-1, initial=0))


def coherent(scores: Array, families: Sequence[str], weights: Array) -> Array:
    """Give ``[sky, ..., family]``: the deviation of each family's weighted sum.

    It finds a weak effect that moves all of a family's features one way.
    """
    members = np.equal.outer(families, np.unique(families)) * weights[:, None]
    sums = np.nan_to_num(scores) @ members
    return deviations(sums, np.zeros(1), np.empty((len(sums), 0)), np.empty(0))


def distances(scores: Array) -> Array:
    """Give a measure that grows with each sky's shrunk Mahalanobis distance from the others."""
    count = len(scores)
    known = scores[:, np.isfinite(scores[0])]
    bounded = known / np.sqrt(1 + known**2 / count)  # in units of the scatter of all skies, its own included
    left, singular, _ = np.linalg.svd(bounded, full_matrices=False)
    ridge = _SHRINKAGE * max(count, known.shape[1])
    return np.asarray(left**2 @ (singular**2 / (singular**2 + ridge)))


def p_value(statistics: Sequence[Array]) -> float:
    """Rank the first sky by its best rank in any statistic. The product of its ranks breaks ties."""
    ranks = rankdata(-np.array(statistics), "max", axis=1)
    best, product = ranks.min(axis=0), ranks.prod(axis=0, dtype=float)
    return float(np.mean((best < best[0]) | ((best == best[0]) & (product <= product[0]))))


def corrected(observed: Array, maxima: Array) -> Array:
    """Give the share of skies whose largest deviation anywhere reaches each `observed` one."""
    reached = len(maxima) - np.searchsorted(np.sort(maxima), abs(observed))
    return np.where(np.isnan(observed), np.nan, reached / len(maxima))
