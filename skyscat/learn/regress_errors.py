"""Error bars, and the scores of a regression, from its misses on held-out groups."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from skyscat.arrays import Array
from skyscat.learn.regress_surface import Reading

SHOWN_POINTS = 1500

_PRIOR = 0.3  # the deviation expected of each term of the log variance, before any miss is seen
_LEAST_VARIANCE = 1e-16  # of the labels' own


class Misses(NamedTuple):
    """Held-out rows. Labels and readings are ``[row, target]``, in units of the labels' deviation."""

    truth: Array
    reading: Reading
    exposure: Array
    group: Array
    fold: Array

    def where(self, chosen: Array) -> "Misses":
        """Keep some rows."""
        reading = Reading(*(column[chosen] for column in self.reading))
        return Misses(self.truth[chosen], reading, *(column[chosen] for column in self[2:]))


def _cues(reading: Reading, exposure: Array) -> Array:
    """Give what the size of an error may depend on: the estimates, the distance and the sky."""
    return np.c_[reading.values, reading.distance + np.log(exposure), np.log(exposure)]


def _terms(cues: Array, span: Array) -> Array:
    """Give 1, each cue, and its square and cube. A cue is held to its `span`, then scaled by it."""
    low, high = span
    u = (2 * cues.clip(low, high) - low - high) / (high - low).clip(0.1)
    return np.c_[np.ones(len(u)), 2 * u, 3 * u**2 - 1, 2.5 * u**3 - 1.5 * u]


class Spread(NamedTuple):
    """The variance of an estimate: ``exp(polynomial of its cues) / exposure``, plus its doubt.

    `span` is ``[(low, high), cue]``, and `weights` is ``[term, target]``.
    """

    span: Array
    weights: Array

    def __call__(self, reading: Reading, exposure: Array) -> Array:
        """Give the standard errors ``[row, target]``."""
        variance = np.exp(_terms(_cues(reading, exposure), self.span) @ self.weights) / exposure[:, None]
        return np.asarray(np.sqrt(variance + reading.doubt))


def independent(squares: Array, groups: Array) -> Array:
    """Count, for each column, the independent Gaussian misses whose mean square would be as sure."""
    _, index, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), squares.shape[1]))
    np.add.at(sums, index, squares / squares.mean(axis=0) - 1)
    variance = (sums**2).sum(axis=0) / len(squares) ** 2 * len(sizes) / max(len(sizes) - 1, 1)
    return np.asarray((2 / variance.clip(1e-12)).clip(len(sizes), len(squares)))


def fit_spread(misses: Misses) -> Spread:
    """Fit the variances by Gaussian likelihood. Few misses give nearly equal, and wider, error bars."""
    from sklearn.linear_model import GammaRegressor

    complete = misses.reading.doubt.max(axis=1) == 0
    misses = misses.where(complete) if complete.any() else misses
    cues = _cues(misses.reading, misses.exposure)
    span = np.quantile(cues, [0.005, 0.995], axis=0)
    squares = (misses.reading.values - misses.truth) ** 2 * misses.exposure[:, None] + _LEAST_VARIANCE
    terms, weights = _terms(cues, span)[:, 1:], []
    for square, count in zip(squares.T, independent(squares, misses.group), strict=True):
        fit = GammaRegressor(alpha=2 / (_PRIOR**2 * count), solver="newton-cholesky", tol=1e-8)
        fit.fit(terms, square)
        # Student's t: two error bars must hold 95%, although their own length is uncertain. Folds share
        # their training rows, so a held-out miss is worth about half of an independent one.
        widening = special.stdtrit(max(count / 2, 2), special.ndtr(2)) / 2
        weights.append(np.r_[fit.intercept_ + 2 * np.log(widening), fit.coef_])
    return Spread(span, np.transpose(weights))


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

    def summaries(self) -> list[str]:
        """Give the scores of each target in a line."""
        columns = zip(self.rms, *self.interval, self.chance, *self.coverage, strict=True)
        return [
            f"held-out rms error {rms:.3g} (95% interval {low:.3g} to {high:.3g}; chance {chance:.3g}; "
            f"{one:.0%} and {two:.0%} within 1 and 2 error bars; "
            f"{self.samples} samples in {self.groups} groups)"
            for rms, low, high, chance, one, two in columns
        ]

    def __str__(self) -> str:
        return "\n".join(self.summaries())


def evaluate(misses: Misses, level: Array, scale: Array) -> HeldOutErrors:
    """Score the misses in the labels' units. Each fold gets its error bars from the other folds."""
    errors, folds = np.empty_like(misses.truth), np.unique(misses.fold)
    for fold in folds:
        own = misses.where(misses.fold == fold)
        errors[misses.fold == fold] = fit_spread(misses.where(misses.fold != fold))(own.reading, own.exposure)
    miss = misses.reading.values - misses.truth
    rms, count = np.sqrt(np.mean(miss**2, axis=0)), independent(miss**2 + _LEAST_VARIANCE, misses.group)
    points = np.stack(
        [level + scale * misses.truth, level + scale * misses.reading.values, scale * errors], 1
    )
    return HeldOutErrors(
        rms=scale * rms,
        bias=scale * miss.mean(axis=0),
        interval=scale * rms * np.sqrt(count / special.chdtri(count, [[0.025], [0.975]])),
        chance=scale * misses.truth.std(axis=0),
        coverage=np.array([np.mean(abs(miss) <= bars * errors, axis=0) for bars in (1, 2)]),
        points=points[:SHOWN_POINTS],
        samples=len(miss),
        groups=len(np.unique(misses.group)),
        folds=len(folds),
    )
