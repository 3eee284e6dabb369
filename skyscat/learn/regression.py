"""Fitting a regression to a dataset, with error bars and scores from its residuals on held-out groups."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.learn.dataset import Dataset, class_moments, drawn, gaussians, where
from skyscat.learn.folds import label_span
from skyscat.learn.posterior import Likelihood
from skyscat.learn.ridge import Evaluation, Options, Surface, evaluate, fit_surfaces
from skyscat.work.threads import one_blas_thread

_SHOWN_POINTS = 1500  # more would hide each other in a plot, and hardly sharpen a likelihood
_MOST_RESIDUALS = 100_000  # held-out rows that every rank keeps, for the error bars

# Both are choices. The first keeps the error bars nearly equal unless many residuals say otherwise.
_PRIOR = 0.3  # the deviation expected of each term of the log variance, before any residual is seen
_MIXED = 1.7  # the scatter of a sky's cells, in error bars, that means several labels; one label gives 1

_MAPS_A_TERM = 5  # of a quadratic of the labels: with fewer, the best one is mostly chance
_LEAST_VARIANCE = 1e-16  # of the labels' own: gives a perfect fit a logarithm


class Residuals(NamedTuple):
    """Held-out rows. Labels and values are ``[row, target]``, in units of the labels' deviation."""

    number: Array
    truth: Array
    values: Array
    variance: Array
    distance: Array
    exposure: Array
    group: Array
    fold: Array

    @property
    def fitted(self) -> Evaluation:
        """What the surface gave."""
        return Evaluation(self.values, self.variance, self.distance)


def _cues(fitted: Evaluation, exposure: Array) -> Array:
    """Give what the size of an error may depend on: the estimates, the distance and the sky."""
    return np.c_[fitted.values, fitted.distance + np.log(exposure), np.log(exposure)]


def _terms(cues: Array, span: Array) -> Array:
    """Give 1, each cue, and its square and cube. A cue is held to its `span`, then scaled by it."""
    low, high = span
    u = (2 * cues.clip(low, high) - low - high) / (high - low).clip(0.1)
    return np.c_[np.ones(len(u)), 2 * u, 3 * u**2 - 1, 2.5 * u**3 - 1.5 * u]


class ErrorModel(NamedTuple):
    """The variance of an estimate: ``exp(polynomial of its cues) / exposure``, plus that of its `Evaluation`.

    `span` is ``[(low, high), cue]``, and `weights` is ``[term, target]``.
    """

    span: Array
    weights: Array

    def __call__(self, fitted: Evaluation, exposure: Array) -> Array:
        """Give the standard errors ``[row, target]``."""
        variance = np.exp(_terms(_cues(fitted, exposure), self.span) @ self.weights) / exposure[:, None]
        return np.sqrt(variance + fitted.variance)


def _independent(squares: Array, groups: Array) -> Array:
    """Count, for each column, the independent Gaussian residuals whose mean square would be as sure."""
    _, index, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), squares.shape[1]))
    np.add.at(sums, index, squares / squares.mean(axis=0) - 1)
    variance = (sums**2).sum(axis=0) / len(squares) ** 2 * len(sizes) / max(len(sizes) - 1, 1)
    return (2 / variance.clip(1e-12)).clip(len(sizes), len(squares))


def _fit_error_model(residuals: Residuals) -> ErrorModel:
    """Fit the variances by Gaussian likelihood. Few residuals give nearly equal, and wider, error bars."""
    from scipy import special
    from sklearn.linear_model import GammaRegressor

    complete = residuals.variance.max(axis=1) == 0
    residuals = where(residuals, complete) if complete.any() else residuals
    cues = _cues(residuals.fitted, residuals.exposure)
    span = np.quantile(cues, [0.005, 0.995], axis=0)  # so that no stray sample steers a cubic
    squares = (residuals.values - residuals.truth) ** 2 * residuals.exposure[:, None] + _LEAST_VARIANCE
    terms, weights = _terms(cues, span)[:, 1:], []
    for square, count in zip(squares.T, _independent(squares, residuals.group), strict=True):
        fit = GammaRegressor(alpha=2 / (_PRIOR**2 * count), solver="newton-cholesky", tol=1e-8)
        fit.fit(terms, square)
        # Student's t: two error bars must hold 95%, although their own length is uncertain. Folds share
        # their training rows, so a held-out residual is worth about half of an independent one.
        widening = special.stdtrit(max(count / 2, 2), special.ndtr(2)) / 2
        weights.append(np.r_[fit.intercept_ + 2 * np.log(widening), fit.coef_])
    return ErrorModel(span, np.transpose(weights))


@dataclass(frozen=True, eq=False)
class HeldOutErrors:
    """How a regression did on groups that it was not trained on. The last axis is the target.

    Attributes
    ----------
    rms, bias
        Of the estimates less the labels.
    interval
        ``[(low, high), target]``: a 95% interval for `rms`, which allows for a group's likeness.
    chance
        The rms error of always giving the mean label.
    coverage
        ``[(1, 2), target]``: the share of labels within one and two error bars; ideally 68% and 95%.
    points
        ``[point, (label, estimate, error), target]``: some of the samples, for a plot.
    samples, groups, folds
        How many were scored.
    exact_rms
        About the `rms` of a model which takes the instrument of the training to be exact; None if
        this one does.
    targets
        Their names, if they have any.
    by_group
        ``[(samples, sum of squared misses), group, target]``. A model's file does not keep it.

    """

    rms: Array
    bias: Array
    interval: Array
    chance: Array
    coverage: Array
    points: Array
    samples: int
    groups: int
    folds: int
    exact_rms: Array | None = None
    targets: tuple[str, ...] = ()
    by_group: Array | None = None

    def summaries(self) -> list[str]:
        """Give the scores of each target in a line."""
        columns = zip(self.rms, *self.interval, self.chance, *self.coverage, strict=True)
        lines = [
            f"held-out rms error {rms:.3g} (95% interval {low:.3g} to {high:.3g}; chance {chance:.3g}; "
            f"{one:.0%} and {two:.0%} within 1 and 2 error bars; "
            f"{self.samples} samples in {self.groups} groups)"
            for rms, low, high, chance, one, two in columns
        ]
        if self.exact_rms is None:
            return lines
        pairs = zip(lines, self.exact_rms, strict=True)
        return [f"{line}; about {rms:.2g} for an exactly known instrument" for line, rms in pairs]

    def __repr__(self) -> str:
        names = [f"{target}: " for target in self.targets] or [""] * len(self.rms)
        return "\n".join(name + summary for name, summary in zip(names, self.summaries(), strict=True))


def correlation_of(pulls: Array) -> Array:
    """Give ``[target, target]``: that of residuals ``[row, target]``, each over its error bar."""
    unit = pulls / np.linalg.norm(pulls, axis=0).clip(_LEAST_VARIANCE)
    return unit.T @ unit


def _held_out_errors(
    residuals: Residuals, varied: Residuals, level: Array, scale: Array, groups: int
) -> HeldOutErrors:
    """Score residuals in the labels' units. A fold's error bars are from the others' `varied` ones."""
    from scipy import special

    errors, folds = np.empty_like(residuals.truth), np.unique(residuals.fold)
    for fold in folds:
        own = where(residuals, residuals.fold == fold)
        error_model = _fit_error_model(where(varied, varied.fold != fold))
        errors[residuals.fold == fold] = error_model(own.fitted, own.exposure)
    miss = residuals.values - residuals.truth
    rms, count = np.sqrt(np.mean(miss**2, axis=0)), _independent(miss**2 + _LEAST_VARIANCE, residuals.group)
    points = np.stack([level + scale * residuals.truth, level + scale * residuals.values, scale * errors], 1)
    by_group = np.zeros((2, groups, len(scale)))
    np.add.at(by_group[0], residuals.group, 1)
    np.add.at(by_group[1], residuals.group, (scale * miss) ** 2)
    return HeldOutErrors(
        rms=scale * rms,
        bias=scale * miss.mean(axis=0),
        interval=scale * rms * np.sqrt(count / special.chdtri(count, [[0.025], [0.975]])),
        chance=scale * residuals.truth.std(axis=0),
        coverage=np.array([np.mean(abs(miss) <= bars * errors, axis=0) for bars in (1, 2)]),
        points=points[:_SHOWN_POINTS],
        samples=len(miss),
        groups=len(np.unique(residuals.group)),
        folds=len(folds),
        by_group=by_group,
    )


class Estimate(NamedTuple):
    """What a `Regression` finds of some rows."""

    values: Array  # [row, target]
    errors: Array
    distance: Array  # the rms from the training, in the deviations of a sample with as much sky
    beyond: Array  # the error bars by which an estimate lies outside the labels of the training
    summaries: Array  # what a `Likelihood` takes: the estimates, then that of any `Regression.combination`

    @property
    def border_distance(self) -> Array:
        """As in `Judgement`: numbers have no borders, since they may blend anywhere."""
        return np.full(len(self.distance), np.nan)

    @property
    def regions(self) -> Array:
        """Number the cells so that those of one number are alike. -1 is for those that are like no other."""
        is_one = np.isfinite(self.distance).any() and not self.is_mixed()
        return np.full(len(self.values), 0 if is_one else -1)

    def softened(self, trust: Array) -> "Estimate":
        """Weigh the evidence of each row by its `trust`, which is at most 1."""
        return self._replace(errors=self.errors / np.sqrt(trust)[:, None])

    def is_mixed(self) -> bool:
        """Tell whether a map's cells clearly differ in their labels, so that their mean stands for none."""
        pulls = (self.values - np.nanmedian(self.values, axis=0)) / self.errors
        return bool((np.nanmean(pulls**2, axis=0) > _MIXED**2).any())


@dataclass(frozen=True, eq=False)
class Regression:
    """A calibrated regression.

    Of several labels, the `combination` is the function that the features fix best. The errors of the labels'
    own estimates do not quite cancel along a curved degeneracy, so the posterior needs this one too.
    """

    mean: Array  # of the features
    deviation: Array
    correlation: Array  # without the features of no deviation, which are ignored
    level: Array  # the labels' mean
    scale: Array  # and their deviation
    span: Array  # [(least, greatest), target]
    surface: Surface  # from standardised features to standardised labels
    error_model: ErrorModel
    held_out: HeldOutErrors
    error_correlation: Array  # [target, target]: that of the held-out residuals, each over its error bar
    likelihood: Likelihood
    combination: Surface | None = None
    sway: Array | None = None  # the rms change in each estimate under the tolerated shifts, if there are any

    def distance(self, features: Array) -> Array:
        """Give each row's rms distance from the training, in deviations."""
        return np.exp(self._evaluate(features).distance / 2)

    def departures(self, features: Array) -> Array:
        """Give ``[row, feature]``: each feature less its mean in the training, in deviations."""
        return (features - self.mean) / np.where(self.deviation > 0, self.deviation, np.nan)

    def _evaluate(self, features: Array, surface: Surface | None = None) -> Evaluation:
        x = standardised(features, self.mean, self.deviation)
        with one_blas_thread():
            return evaluate(surface or self.surface, np.zeros(x.shape[1]), self.correlation, x)

    def judge(self, features: Array, exposure: Array, excess: float = 1.0) -> Estimate:
        """Estimate the labels; NaN for a row without features. Tolerated shifts count `excess` times."""
        fitted = self._evaluate(features)
        exposure = np.where(exposure > 0, exposure, np.nan)
        values = self.level + self.scale * fitted.values
        errors = self.scale * self.error_model(fitted, exposure)
        if self.sway is not None:
            errors = np.sqrt(errors**2 + max(excess**2 - 1, 0) * self.sway**2)
        least, greatest = self.span
        beyond = (np.maximum(least - values, values - greatest) / errors).max(axis=1).clip(0)
        further = [self._evaluate(features, self.combination).values] if self.combination else []
        summaries = np.hstack([values, *further])
        return Estimate(values, errors, _rms_distance(fitted, exposure), beyond, summaries)


def _rms_distance(fitted: Evaluation, exposure: Array) -> Array:
    return np.sqrt(np.exp(fitted.distance) * exposure)


def train(data: Dataset, options: Options, tolerance: Array | None = None) -> tuple[Regression, Array]:
    """Fit a model to the rows of all ranks, and give the distances of some that were held out.

    The labels are ``[item, target]``. The estimates resist shifts of the features that have the covariance
    `tolerance`, and the error bars allow for them.
    """
    import scipy.linalg  # noqa: F401  so that its BLAS is limited too

    labels = data.labels[data.folds >= 0]
    span = label_span(labels)
    level, scale = labels.mean(axis=0), labels.std(axis=0)
    with one_blas_thread():
        data, mean, deviation = _standardised_dataset(data)
        data = dataclasses.replace(data, labels=(data.labels - level) / scale)
        means, correlations = gaussians(data)
        if tolerance is not None:
            tolerance = standardised(standardised(tolerance, 0, deviation).T, 0, deviation)
            correlations += tolerance
        residuals_of = functools.partial(_residuals, means=means, covariances=correlations)
        surfaces = fit_surfaces(data, options, tolerance)
        residuals = varied = residuals_of(data, surfaces)
        exact_rms = sway = None
        if tolerance is not None:
            varied = residuals_of(data.shifted(tolerance), surfaces)
            sway = scale * np.sqrt(np.mean((varied.values - residuals.values) ** 2, axis=0))
            exact = residuals_of(data, fit_surfaces(data, options, like=surfaces))
            exact_rms = scale * np.sqrt(np.mean((exact.values - exact.truth) ** 2, axis=0))
        error_model = _fit_error_model(varied)
        held_out = _held_out_errors(residuals, varied, level, scale, data.groups.max() + 1)
        held_out = dataclasses.replace(held_out, exact_rms=exact_rms)
        summaries, combination = level + scale * varied.values, None
        if combined := _best_combination(data, options, tolerance, residuals_of):
            combination, found = combined
            summaries = np.c_[summaries, found.values]
    likelihood = Likelihood((level + scale * varied.truth)[:_SHOWN_POINTS], summaries[:_SHOWN_POINTS])
    pulls = (varied.values - varied.truth) / error_model(varied.fitted, varied.exposure)
    learnt = surfaces[-1], error_model, held_out, correlation_of(pulls), likelihood, combination, sway
    model = Regression(mean, deviation, correlations[-1], level, scale, span, *learnt)
    return model, _rms_distance(varied.fitted, varied.exposure)


def _best_combination(
    data: Dataset, options: Options, tolerance: Array | None, residuals_of: Callable[..., Residuals]
) -> tuple[Surface, Residuals] | None:
    """Fit a plane to the quadratic of several labels that one predicts best. Also gives its held-out rows."""
    first, second = np.triu_indices(data.labels.shape[1])
    terms = np.c_[data.labels, data.labels[:, first] * data.labels[:, second]]
    if data.labels.shape[1] == 1 or _MAPS_A_TERM * terms.shape[1] > len(terms):
        return None

    def fitted(labels: Array) -> tuple[Surface, Residuals]:
        own = dataclasses.replace(data, labels=labels)
        surfaces = fit_surfaces(own, options._replace(centres=0), tolerance)
        varied = own if tolerance is None else own.shifted(tolerance)
        return surfaces[-1], residuals_of(varied, surfaces)

    axes, sizes, _ = np.linalg.svd(terms - terms.mean(axis=0), full_matrices=False)
    white = axes[:, sizes**2 > _LEAST_VARIANCE * sizes[0] ** 2] * np.sqrt(len(terms))
    _, found = fitted(white)
    misses = found.values - found.truth
    return fitted(white @ np.linalg.eigh(misses.T @ misses)[1][:, :1])


def _standardised_dataset(data: Dataset) -> tuple[Dataset, Array, Array]:
    """Standardise the features. Also gives their means, and their deviations: zero for a constant one."""
    moments = class_moments(data.as_one_class())
    if not moments.counts.all():
        raise InputError("fewer than two groups have a sample with every feature")
    mean = moments.means[-1, 0]
    deviation = np.sqrt(moments.covariances[-1, 0].diagonal().clip(0))
    deviation[deviation <= 1e-12 * abs(mean)] = 0
    if not deviation.any():
        raise InputError("every feature is constant, or missing in over a fifth of the samples")
    data = data.changed(lambda block: block._replace(features=standardised(block.features, mean, deviation)))
    return dataclasses.replace(data, width=int(np.count_nonzero(deviation))), mean, deviation


def standardised(features: Array, mean: Array | float, deviation: Array) -> Array:
    """Give the features that vary, with a mean of zero and a deviation of one."""
    varying = deviation > 0
    return (features - mean)[:, varying] / deviation[varying]


def _residuals(data: Dataset, surfaces: list[Surface], means: Array, covariances: Array) -> Residuals:
    """Evaluate each row on the surface that left its fold out."""

    def parts() -> Iterator[Residuals]:
        for rows in data:
            usable = np.isfinite(rows.features).any(axis=1) & (rows.exposure > 0)
            for fold in np.unique(rows.fold[usable]):
                own = where(rows, usable & (rows.fold == fold))
                fitted = evaluate(surfaces[fold], means[fold], covariances[fold], own.features)
                yield Residuals(own.number, own.label, *fitted, own.exposure, own.group, own.fold)

    return drawn(parts(), Residuals, _MOST_RESIDUALS, data.world)
