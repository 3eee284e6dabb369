"""Fitting a discriminant to a dataset, and calibrating and scoring it on held-out groups."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, check_choice, check_count
from skyscat.learn.dataset import Dataset, Rows, class_moments, one_blas_thread, shrunk
from skyscat.learn.discriminant import METHODS, VIEWS, Discriminant, Scores
from skyscat.parallel import World

PLANE_POINTS = 1500

_SHARPNESSES = 10 ** np.linspace(-8, 2, 101)
_BORROWED = 10  # samples' worth of the pooled covariance in each class's core covariance
_Z = 1.96  # of a 95% interval


class Options(NamedTuple):
    """The choices that `LDA` and `SkyClassifier` share."""

    method: str
    shrinkage: str | float | None
    pca: int | None

    def check(self) -> None:
        """Refuse an unknown choice."""
        check_choice("method", self.method, METHODS)
        amount = self.shrinkage
        if amount not in ("auto", None) and not (isinstance(amount, Real) and 0 <= float(amount) <= 1):
            raise InputError(f'shrinkage must be "auto", None or from 0 to 1, not {amount!r}')
        if self.pca is not None:
            check_count("pca", self.pca, 1)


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

    """

    confusion: Array
    interval: tuple[float, float]
    groups: int
    folds: int
    plane: Array

    @property
    def accuracy(self) -> float:
        """The share of samples that got their own class."""
        return float(np.trace(self.confusion) / self.confusion.sum())

    @property
    def chance(self) -> float:
        """The accuracy of always naming the largest class."""
        return float(self.confusion.sum(axis=1).max() / self.confusion.sum())

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"held-out accuracy {self.accuracy:.1%} (95% interval {low:.1%} to {high:.1%}; "
            f"chance {self.chance:.1%}; {self.confusion.sum()} samples in {self.groups} groups)"
        )


@dataclass(frozen=True, eq=False)
class Classification:
    """A calibrated discriminant.

    Attributes
    ----------
    sharpness
        Multiplies log likelihoods, as does a sample's exposure.
    typical
        ``[class, view, 2]``: the mean and deviation of the log distance of a class's own samples.
    held_out
        None if some class had only one group.

    """

    discriminant: Discriminant
    sharpness: float
    typical: Array
    held_out: HeldOut | None

    def arrays(self) -> dict[str, Any]:
        """Give all that `judge` depends on, by name."""
        gaussians = {name: value for name, value in vars(self.discriminant).items() if name[0] != "_"}
        return gaussians | {"sharpness": self.sharpness, "typical": self.typical}

    def judge(self, features: Array, exposure: Array) -> tuple[Array, Array]:
        """Give the probabilities ``[row, class]``, and the novelty of each row.

        That is how many deviations it lies beyond the typical distance, in the worse view, for the
        class where this is least.
        """
        with one_blas_thread():
            scores = self.discriminant.scores(features)
        sharpness = self.sharpness * exposure[:, None]
        excess = (_distances(scores, exposure) - self.typical[..., 0]) / self.typical[..., 1]
        probabilities = np.exp(self.discriminant.posterior(scores.likelihood, sharpness))
        return probabilities, excess.max(axis=2).min(axis=1)


def _distances(scores: Scores, exposure: Array) -> Array:
    """Allow for the larger scatter of features that come from less sky."""
    with np.errstate(divide="ignore"):
        return np.asarray(scores.distance + np.log(exposure)[:, None, None])


def train(data: Dataset, core: Array, options: Options) -> Classification:
    """Fit a model to the rows of all ranks. `core` has a flag for each feature; see `Discriminant`.

    With one fold nothing is held out, and the model is neither calibrated nor scored.
    """
    with one_blas_thread():
        moments = class_moments(data)
        if not moments.counts[-1].all():
            raise InputError("a class has no sample with enough sky at every scale")
        covariances = shrunk(moments, options.shrinkage, data)

        def fitted(kept: int) -> Discriminant:
            counts, means, raw = (part[kept] for part in moments)
            priors = counts / counts.sum()
            spread = means - priors @ means
            total = np.tensordot(priors, raw, 1) + (spread.T * priors) @ spread
            own = raw[:, core][:, :, core]
            weight = (counts / (counts + _BORROWED))[:, None, None]
            blended = weight * own + (1 - weight) * np.tensordot(priors, own, 1)
            choices = options.method, options.pca
            return Discriminant(means, covariances[kept], priors, total, core, blended, *choices)

        final = fitted(-1)
        if not final.varying.any():
            raise InputError("every feature is constant: the samples are all alike")
        honest = data.fold_count > 1 and bool(moments.counts.all())
        judges = [fitted(fold) if honest else final for fold in range(data.fold_count)]
        sharpness, typical = _calibrate(_scored(data, judges), moments.counts[-1], data.world)
        if not honest:
            return Classification(final, 1.0, typical, None)
        return Classification(final, sharpness, typical, _evaluate(data, judges, final, sharpness))


_Scored = Iterator[tuple[Rows, Discriminant, Scores]]


def _scored(data: Dataset, judges: list[Discriminant]) -> _Scored:
    """Score each row by the model that left its fold out."""
    for rows in data:
        for fold, judge in enumerate(judges):
            chosen = (rows.fold == fold) & (np.isfinite(rows.features) & judge.varying).any(axis=1)
            if chosen.any():
                part = rows.where(chosen)
                yield part, judge, judge.scores(part.features)


def _calibrate(scored: _Scored, counts: Array, world: World) -> tuple[float, Array]:
    """Choose the sharpness of least cross-entropy, and find each class's typical distance.

    As in Platt's method, a label counts as slightly unsure, so that classes which separate
    perfectly get no more confidence than their number of samples supports.
    """
    classes = len(counts)
    loss, powers = np.zeros(len(_SHARPNESSES)), np.zeros((classes, VIEWS, 3))
    for part, judge, scores in scored:
        own = part.label[:, None] == np.arange(classes)
        doubt = 1 / (counts.sum() + 2)
        target = np.where(own, 1 - doubt, doubt / (classes - 1))
        logs = judge.posterior(scores.likelihood * part.exposure[:, None], _SHARPNESSES[:, None, None])
        loss -= (target * logs.clip(math.log(doubt) - 10)).sum(axis=(1, 2))
        np.add.at(powers, part.label, _distances(scores, part.exposure)[own][..., None] ** np.arange(3))
    loss, (n, first, second) = world.sum(loss), np.moveaxis(world.sum(powers), -1, 0)
    best = int(np.clip(loss.argmin(), 1, len(loss) - 2))
    before, at, after = loss[best - 1 : best + 2]
    step = np.clip((before - after) / (2 * max(before - 2 * at + after, 1e-9)), -1, 1)
    sharpness = _SHARPNESSES[best] * (_SHARPNESSES[1] / _SHARPNESSES[0]) ** step

    # A small class borrows the pooled scatter, and allows for the error of its own mean.
    n = n.clip(1)
    squares = (second - first**2 / n).clip(0)
    pooled = squares.sum(axis=0) / (n - 1).sum(axis=0) if (n > 1).any() else 1.0
    variance = (squares + 3 * pooled) / (n + 2) * (1 + 4 / n)
    return float(sharpness), np.stack([first / n, np.sqrt(variance).clip(0.05)], axis=-1)


def _evaluate(data: Dataset, judges: list[Discriminant], final: Discriminant, sharpness: float) -> HeldOut:
    classes = len(final.priors)
    confusion = np.zeros((classes, classes))
    tally = np.zeros((data.groups.max() + 1, 2))
    numbers = len(data.labels) * data.per_item
    drawn = np.sort(np.random.default_rng(0).choice(numbers, min(PLANE_POINTS, numbers), replace=False))
    plane = np.zeros((len(drawn), 4))
    positions = final.class_positions()
    for part, judge, scores in _scored(data, judges):
        guess = judge.posterior(scores.likelihood, sharpness * part.exposure[:, None]).argmax(axis=1)
        ones = np.ones(len(guess))
        np.add.at(confusion, (part.label, guess), 1)
        np.add.at(tally, part.group, np.c_[ones, guess == part.label])
        points = np.c_[ones, part.label, scores.on_plane(positions)]
        shown = np.isin(part.number, drawn)
        plane[np.searchsorted(drawn, part.number[shown])] = points[shown]
    confusion, tally, plane = map(data.world.sum, (confusion, tally, plane))
    tally = tally[tally[:, 0] > 0]
    plane = plane[plane[:, 0] > 0, 1:]
    return HeldOut(confusion.astype(int), _interval(*tally.T), len(tally), data.fold_count, plane)


def _interval(sizes: Array, hits: Array) -> tuple[float, float]:
    """Give Wilson's interval, for as many independent samples as the scatter between groups implies."""
    p, n = hits.sum() / sizes.sum(), len(sizes)
    variance = ((hits - p * sizes) ** 2).sum() / sizes.sum() ** 2 * n / max(n - 1, 1)
    if variance > 0:
        n = np.clip(p * (1 - p) / variance, n, sizes.sum())
    centre, half = p + _Z**2 / (2 * n), _Z * math.sqrt(p * (1 - p) / n + _Z**2 / (4 * n**2))
    low, high = (np.array([centre - half, centre + half]) / (1 + _Z**2 / n)).clip(0, 1)
    return float(low), float(high)
