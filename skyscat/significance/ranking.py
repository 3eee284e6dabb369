"""Scoring a sky and its null skies as equals, each one against all the others.

Scores start with the axis of the skies. The observed one is first, and is scored like any
other. So if it comes from the same distribution as the rest, its rank is uniform, whatever that
distribution is and however few the skies are.
"""

import numpy as np

from skyscat.arrays import Array
from skyscat.results.features import FeatureTable

# A rank is uniform for any shrinkage of the features' correlations, so these two set only the test's power.
_SHRINKAGE = 0.3  # for any number of skies
_NOISE_SHRINKAGE = 2  # times the features over the skies, squared, is added to that
_ROUNDING = 1e-6  # a scatter below this share of a feature's size is that of single precision
_LEAST_VARIANCE = 0.05  # of a direction of the standardised covariates: less is a repeat, or is all floor
_ANCHORS = (0.5, 0.9)  # quantiles at which scores are matched: the highest that 19 null skies can tell
_SKIES_EACH = 5  # for each such direction, so that most skies are left to measure the scatter


def leading_directions(covariates: Array, floors: Array) -> Array:
    """Give ``[sky, direction]``: an orthonormal basis of what the covariates vary in beyond their floors."""
    count = len(covariates)
    sizes = np.hypot(covariates.std(axis=0), floors).clip(np.finfo(float).tiny)
    basis, strengths, _ = np.linalg.svd((covariates - covariates.mean(axis=0)) / sizes, full_matrices=False)
    return np.asarray(basis[:, strengths**2 > _LEAST_VARIANCE * count][:, : count // _SKIES_EACH])


def deviations(features: Array, floors: Array | float = 0, given: Array | None = None) -> Array:
    """Give how far each feature lies from what the other skies predict, in units of their scatter.

    Parameters
    ----------
    features
        ``[sky, ..., feature]``. One that is constant, or that any sky lacks, comes out as NaN.
    floors
        ``[feature]``: a systematic error, which adds to the scatter.
    given
        The `leading_directions` of some covariates, in which the prediction is linear.

    """
    count = len(features)
    flat = features.reshape(count, -1)
    usable = flat.std(axis=0) > _ROUNDING * abs(flat).mean(axis=0)
    centred = np.where(usable, flat - flat.mean(axis=0), 0)

    basis = np.empty((count, 0)) if given is None else given
    leverages = 1 / count + (basis**2).sum(axis=1)
    residuals = centred - basis @ (basis.T @ centred)

    # Leaving a sky out takes exactly its own scaled square from the sum of squares.
    squares = (residuals**2).sum(axis=0)
    residuals /= np.sqrt((1 - leverages).clip(_ROUNDING))[:, None]
    variances = (squares - residuals**2).clip(_ROUNDING**2 * squares) / (count - 2 - basis.shape[1])
    errors = np.hypot(np.sqrt(np.where(usable, variances, np.nan)).reshape(features.shape), floors)
    return np.asarray(residuals.reshape(features.shape) / errors)


def largest(scores: Array) -> Array:
    """Give the largest magnitude along the last axis, or zero where there is only NaN."""
    return np.asarray(np.fmax.reduce(abs(scores), axis=-1, initial=0))


def coherent(scores: Array, table: FeatureTable) -> Array:
    """Give ``[sky, ..., family]``: the deviation of each family's weighted sum.

    It finds a weak effect that moves all of a family's features one way.
    """
    weights = 1 / table.wavelengths[table.coarsest]  # the root of a scale's number of modes
    members = np.equal.outer(table.families, np.unique(table.families)) * weights[:, None]
    # A floor leaves a score less than unit variance. It is a systematic error, and so adds up in a sum.
    floors = np.nan_to_num(np.sqrt((1 - scores.var(axis=0)).clip(0)))
    return deviations(np.nan_to_num(scores) @ members, floors @ members)


def distances(scores: Array) -> Array:
    """Give a measure that grows with each sky's shrunk Mahalanobis distance from the others."""
    count = len(scores)
    known = scores[:, np.isfinite(scores[0])]
    bounded = known / np.sqrt(1 + known**2 / count)  # in units of the scatter of all skies, its own included
    left, singular, _ = np.linalg.svd(bounded, full_matrices=False)
    # With more features than skies, the correlations are mostly noise, and this is nearly a sum of squares.
    ridge = count * (_SHRINKAGE + (_NOISE_SHRINKAGE * known.shape[1] / count) ** 2)
    return np.asarray(left**2 @ (singular**2 / (singular**2 + ridge)))


def rescaled(values: Array, scores: Array, like: Array) -> Array:
    """Take values from the scale of some `scores` ``[sky]`` to that of others, on which they are as rare."""
    (low, high), (start, stop) = np.quantile([scores, like], _ANCHORS, axis=1).T
    slope = max(stop - start, _ROUNDING) / max(high - low, _ROUNDING)
    return np.asarray(start + slope * (values - low) if np.ptp(scores) else np.zeros_like(values))


def corrected(observed: Array, joint: Array) -> Array:
    """Give the share of skies whose `joint` score reaches each of the first sky's `observed` ones."""
    reached = len(joint) - np.searchsorted(np.sort(joint), observed)
    return np.where(np.isnan(observed), np.nan, reached / len(joint))


def threshold(joint: Array, level: float) -> float:
    """Give the score beyond which `corrected` is at most `level`: infinity, if the skies are too few."""
    allowed = int(level * len(joint))
    margin = 1 + _ROUNDING  # so that a tie stays short of it on any scale
    return float(margin * np.sort(joint[1:])[-allowed]) if allowed else np.inf
