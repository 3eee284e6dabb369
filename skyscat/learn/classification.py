"""A trained classifier's discriminants, its held-out scores, and how it judges samples."""

import functools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.learn.discriminant import Discriminant, by_instrument, scores_by_instrument
from skyscat.work.threads import one_blas_thread

_SHARE_STEPS = 8  # of the sky, for each of which the covariances are factored anew
_MASK_WEIGHT = 0.3  # of a covariance that few cuts have shown: the best on held-out snapshots


@dataclass(frozen=True, eq=False)
class HeldOut:
    """How a model did on groups that it was not trained on.

    Attributes
    ----------
    confusion
        ``[true class, predicted class]``: counts.
    interval
        A 95% interval for `accuracy`, which allows for the likeness of a group's samples.
    groups, folds
        How many there were.
    plane
        ``[point, 3]``: the class and two coordinates of some held-out samples. These are the
        first two LDA axes or, with two classes, the one axis and the log distance.
    exact_accuracy
        That of a model which takes the instrument of the training to be exact; None if this one does.
    trial_accuracy
        In a comparison, this model's on skies with a beam and noise that it was not told of.
    by_group
        ``[(samples, hits), group]``. A model's file does not keep it.

    """

    confusion: Array
    interval: tuple[float, float]
    groups: int
    folds: int
    plane: Array
    exact_accuracy: float | None = None
    trial_accuracy: float | None = None
    by_group: Array | None = None

    @property
    def accuracy(self) -> float:
        """The share of samples that got their own class."""
        return float(np.trace(self.confusion) / self.confusion.sum())

    @property
    def chance(self) -> float:
        """The accuracy of always naming the largest class."""
        return float(self.confusion.sum(axis=1).max() / self.confusion.sum())

    def __repr__(self) -> str:
        low, high = self.interval
        text = (
            f"held-out accuracy {self.accuracy:.1%} (95% interval {low:.1%} to {high:.1%}; "
            f"chance {self.chance:.1%}; {self.confusion.sum()} samples in {self.groups} groups)"
        )
        if self.exact_accuracy is None or round(self.exact_accuracy, 3) == round(self.accuracy, 3):
            return text
        return f"{text}; {self.exact_accuracy:.1%} for an exactly known instrument"


class Judgement(NamedTuple):
    """What a `Classification` finds of some rows."""

    probabilities: Array  # [row, class]
    distance: Array  # that of `Scores.nearest`, in the deviations of a sample with as much sky
    plane: Array  # [row, 2]: the place on the plane of `HeldOut`
    between: Array  # the probability that a border crosses a cell
    border_distance: Array  # of a cell beside a border, from a blend of the two classes

    @property
    def beyond(self) -> Array:
        """As in `Estimate`: no class lies outside the labels of the training."""
        return np.zeros(len(self.distance))

    @property
    def regions(self) -> Array:
        """Number the cells so that those of one number are alike."""
        return np.nan_to_num(self.probabilities).argmax(axis=1)

    def softened(self, trust: Array) -> "Judgement":
        """Weigh the evidence of each row by its `trust`, which is at most 1."""
        weights = self.probabilities.clip(np.finfo(float).tiny) ** trust[:, None]
        return self._replace(probabilities=weights / weights.sum(axis=1, keepdims=True))


class Tolerance(NamedTuple):
    """Covariances of the features that the training rows do not show."""

    instrument: Array  # under an instrument that is not known exactly
    wide: Array | None = None  # under one that is far from the training's
    mask: Array | None = None  # of a map of which little is seen, scaled to the training's `exposure`
    exposure: float = 1.0


@dataclass(frozen=True, eq=False)
class Classification:
    """Calibrated discriminants: one for each instrument of the training."""

    discriminants: tuple[Discriminant, ...]
    sharpness: float  # multiplies log likelihoods, as does a sample's exposure
    held_out: HeldOut | None  # None if some class had only one group
    tolerance: Tolerance | None = None  # whose `instrument` the discriminants' covariances already hold
    seam: Array | None = None  # the covariance that a border adds to the features of a cell
    bare_sharpness: float | None = None  # if the held-out labels count as sure: for evidence yet to be shared
    _variants: dict[tuple[float, bool, float], list[Discriminant]] = field(default_factory=dict, init=False)

    @property
    def discriminant(self) -> Discriminant:
        """That of the sharpest and quietest instrument."""
        return self.discriminants[0]

    def distance(self, features: Array) -> Array:
        """Give each row's rms distance from the nearest class, in deviations."""
        with one_blas_thread():
            logs = scores_by_instrument(self.discriminants, features).distance
        return np.exp(logs.min(axis=1) / 2)

    def judge(self, features: Array, exposure: Array, excess: float = 1.0) -> Judgement:
        """Judge rows, each of which has the share `exposure` of its sky.

        The instrument shifts them by `excess` times what is tolerated. As that goes from 1 to 2, the
        probabilities come to ignore all that a beam or noise far from the training's could do.
        """
        with one_blas_thread():
            scores = scores_by_instrument(self.discriminants, features)
            probabilities = self._probabilities(features, exposure, scores.likelihood, wide=False)
            if (weight := min(excess - 1, 1)) > 0:
                cautious = self._probabilities(features, exposure, scores.likelihood, wide=True)
                probabilities = (1 - weight) * probabilities + weight * cautious
        distance, plane = scores.nearest * np.sqrt(exposure), scores.on_plane(self._positions)
        return Judgement(probabilities, distance, plane, 0 * distance, np.nan * distance)

    def departures(self, features: Array) -> Array:
        """Give `Discriminant.departures`, each row's under its likeliest instrument."""
        departures = np.empty(features.shape)
        with one_blas_thread():
            for rows, own in by_instrument(self.discriminants, features):
                departures[rows] = own.departures(features[rows])
        return departures

    def _probabilities(self, features: Array, exposure: Array, likelihood: Array, *, wide: bool) -> Array:
        """Give those of the usual `likelihood`, which is found anew for a `wide` instrument or little sky."""
        if self.tolerance:
            likelihood, shares = likelihood.copy(), np.ones(len(exposure))
            if self.tolerance.mask is not None:
                shares = np.ceil(exposure / self.tolerance.exposure * _SHARE_STEPS) / _SHARE_STEPS
                shares = shares.clip(max=1)
            for share in np.unique(shares[(shares < 1) | wide]):
                rows, adapted = shares == share, self.adapted(share, wide=wide)
                likelihood[rows] = scores_by_instrument(adapted, features[rows], distances=False).likelihood
        return np.exp(self.discriminant.posterior(likelihood, self.sharpness * exposure[:, None]))

    @functools.cached_property
    def _positions(self) -> Array:
        return self.discriminant.class_positions()

    def adapted(self, share: float = 1, *, wide: bool = False, seam: float = 0) -> list[Discriminant]:
        """Give the models for a `share` of the sky, on which relations that hold for the whole are looser.

        They may allow for a `wide` instrument, and for so many times the covariance of a `seam`.
        """
        if (share, wide, seam) not in self._variants:
            known, added = self.tolerance, 0 if self.seam is None else seam * self.seam
            if known and wide and known.wide is not None:
                added = added + known.wide
            if known and known.mask is not None:
                # Every likelihood is scaled by the exposure. An instrument's shifts do not grow with that.
                added = added + (1 - share) * (_MASK_WEIGHT * known.mask - known.instrument)
            variants = [replace(own, covariances=own.covariances + added) for own in self.discriminants]
            self._variants[share, wide, seam] = variants
        return self._variants[share, wide, seam]
