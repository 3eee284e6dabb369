"""Scoring a sky and its null skies as equals, each one against all the others.

Scores start with the axis of the skies. The observed one is first, and is scored like any
other. So if it comes from the same distribution as the rest, its rank is uniform, whatever that
distribution is and however few the skies are.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

from skyscat.arrays import Array
from skyscat.errors import remark
from skyscat.results.descriptor import FeatureTable

_SHRINKAGE = 0.3  # of the features' correlations, for any number of skies
_NOISE_SHRINKAGE = 2  # times the features over the skies, squared, is added to that
_ROUNDING = 1e-6  # a scatter below this share of a feature's size is that of single precision
_LEAST_VARIANCE = 0.05  # of a direction of the standardised covariates: less is a repeat, or is all floor
_SKIES_EACH = 5  # for each such direction, so that most skies are left to measure the scatter
_LEAST_B_OVER_E = 0.03  # in power: a mask or the grid leaks a tenth of this, and not as a Gaussian field

# No spectrum says how a map was pixelised. Averaging a Gaussian sky down moves the features of the
# finest scale by up to this much, and those of each next scale by a quarter of that. The odd ones,
# such as S3, are zero for any Gaussian field.
_PIXEL_ERRORS = {"S3": 0.0, "S3P": 0.0, "S3_aligned": 0.0, "skew": 0.0, "skewP": 0.0, "sparsity": 0.002}
_PIXEL_ERROR = 0.025  # of all other families
_TYPICAL_S4 = 0.004  # over S2: that of a pair is no logarithm, so its error is relative to this


def _formulas(table: FeatureTable) -> Array:
    """Give each feature's family, without the channels that may follow it in brackets."""
    return np.array([family.partition("(")[0] for family in table.families])


def _channels(family: str) -> list[str]:
    """Give the channels in a family's brackets."""
    return family.partition("(")[2].removesuffix(")").split(",")


def pixel_errors(table: FeatureTable) -> Array:
    """Give ``[feature]``: how far the pixelisation of a Gaussian sky can move each one."""
    formulas = _formulas(table)
    errors = np.array([_PIXEL_ERRORS.get(formula, _PIXEL_ERROR) for formula in formulas])
    errors[(formulas == "S4") & [len(_channels(family)) > 1 for family in table.families]] *= _TYPICAL_S4
    return np.asarray(errors / 4.0**table.finest)


def faint_b(table: FeatureTable, values: Array) -> set[tuple[str, int]]:
    """List each B channel and scale of a sky whose power may be no more than what leaks from E."""
    faint = np.flatnonzero((_formulas(table) == "B_over_E") & (values < np.log(_LEAST_B_OVER_E)))
    if len(faint):
        remark(f"B is not tested where it has under {_LEAST_B_OVER_E:.0%} of E's power, as E leaks into it")
    return {(_channels(table.families[i])[0], int(table.finest[i])) for i in faint}


def comparable(table: FeatureTable, faint: set[tuple[str, int]]) -> Array:
    """Mark the features in which a Gaussian sky is like draws from its fitted spectra."""
    formulas, channels = _formulas(table), list(map(_channels, table.families))
    of_pixels = formulas == "texture"
    # S4 of a scale with itself tells the spectrum's shape within that scale, and little else.
    of_shape = np.strings.startswith(formulas, "S4") & (table.finest == table.coarsest)
    # The amplitude of a pair has a unit, and adds nothing to its correlation.
    with_unit = (formulas == "amplitude") & [len(names) > 1 for names in channels]
    rows = zip(channels, table.finest, table.coarsest, strict=True)
    leaked = [not faint.isdisjoint(itertools.product(names, scales)) for names, *scales in rows]
    return np.asarray(~(of_pixels | of_shape | with_unit | leaked))


def gaussian_roles(table: FeatureTable, known: Array) -> tuple[Array, Array]:
    """Part the `known` features into those that are tested, and the spectrum, which is taken as given."""
    given = known & table.quadratic & (_formulas(table) != "anisotropy")
    if known.any() and not (known & ~given).any():
        remark("this descriptor sees only the spectrum, which Gaussian skies share with the sky")
        given[:] = False
    return known & ~given, given


def _leading_directions(covariates: Array, floors: Array) -> Array:
    """Give ``[sky, direction]``: an orthonormal basis of what the covariates vary in beyond their floors."""
    count = len(covariates)
    sizes = np.hypot(covariates.std(axis=0), floors).clip(np.finfo(float).tiny)
    basis, strengths, _ = np.linalg.svd((covariates - covariates.mean(axis=0)) / sizes, full_matrices=False)
    return np.asarray(basis[:, strengths**2 > _LEAST_VARIANCE * count][:, : count // _SKIES_EACH])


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

    basis = _leading_directions(covariates, covariate_floors)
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
    sums = np.nan_to_num(scores) @ members
    return deviations(sums, np.zeros(1), np.empty((len(sums), 0)), np.empty(0))


def distances(scores: Array) -> Array:
    """Give a measure that grows with each sky's shrunk Mahalanobis distance from the others."""
    count = len(scores)
    known = scores[:, np.isfinite(scores[0])]
    bounded = known / np.sqrt(1 + known**2 / count)  # in units of the scatter of all skies, its own included
    left, singular, _ = np.linalg.svd(bounded, full_matrices=False)
    # With more features than skies, the correlations are mostly noise, and this is nearly a sum of squares.
    ridge = count * (_SHRINKAGE + (_NOISE_SHRINKAGE * known.shape[1] / count) ** 2)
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


def threshold(maxima: Array, level: float) -> float:
    """Give the deviation beyond which `corrected` is at most `level`, or else the null skies' largest."""
    allowed = max(int(level * len(maxima)), 1)
    return float(np.sort(maxima[1:])[-allowed])
