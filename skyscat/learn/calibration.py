"""Fitting a discriminant to a dataset, and calibrating and scoring it on held-out groups."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, check_choice, check_count
from skyscat.learn.dataset import Dataset, Rows, class_moments, drawn, one_blas_thread, shrunk
from skyscat.learn.discriminant import METHODS, VIEWS, Discriminant, Scores, scores_by_instrument
from skyscat.work.ranks import World

PLANE_POINTS = 1500

_SHARPNESSES = 10 ** np.linspace(-8, 2, 101)
_BORROWED = 10  # samples' worth of the pooled covariance in each class's core covariance
_SHARE_STEPS = 8  # of the sky, for each of which the covariances are factored anew
_MASK_WEIGHT = 0.3  # of a covariance that few probes have shown: the best on held-out snapshots
_SURE = 0.9  # a probability
_MINORITY = 0.15  # of a sky's cells; of a sky of one class, far fewer are sure of another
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
    exact_accuracy
        That of a model which takes the instrument of the training to be exact; None if this one does.
    trial_accuracy
        In a comparison, this model's on skies with a beam and noise that it was not told of.

    """

    confusion: Array
    interval: tuple[float, float]
    groups: int
    folds: int
    plane: Array
    exact_accuracy: float | None = None
    trial_accuracy: float | None = None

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
        text = (
            f"held-out accuracy {self.accuracy:.1%} (95% interval {low:.1%} to {high:.1%}; "
            f"chance {self.chance:.1%}; {self.confusion.sum()} samples in {self.groups} groups)"
        )
        if self.exact_accuracy is None or round(self.exact_accuracy, 3) == round(self.accuracy, 3):
            return text
        return f"{text}; {self.exact_accuracy:.1%} for an exactly known instrument"


class Judgement(NamedTuple):
    """Probabilities ``[row, class]``, novelties, and places ``[row, 2]`` on the plane of `HeldOut`.

    The novelty is how many deviations a row lies beyond the typical distance, in the worse view, for
    the class where this is least.
    """

    probabilities: Array
    novelty: Array
    plane: Array

    def softened(self, trust: float) -> "Judgement":
        """Weigh the evidence by `trust`, which is below 1."""
        weights = self.probabilities.clip(np.finfo(float).tiny) ** trust
        return self._replace(probabilities=weights / weights.sum(axis=1, keepdims=True))

    def is_mixed(self) -> bool:
        """Tell whether a map's cells clearly differ in class, so that their mean stands for none."""
        sure = (self.probabilities > _SURE).sum(axis=0)
        return bool(sure.sum() - sure.max() > _MINORITY * np.isfinite(self.novelty).sum())


class Tolerance(NamedTuple):
    """Covariances of the features that the training rows do not show.

    Attributes
    ----------
    instrument
        That of an instrument which is not known exactly.
    wide
        That of one which is far from the training's; or None.
    mask
        That of a map of which little is seen, scaled to the `exposure` of the training; or None.

    """

    instrument: Array
    wide: Array | None = None
    mask: Array | None = None
    exposure: float = 1.0


@dataclass(frozen=True, eq=False)
class Classification:
    """Calibrated discriminants: one for each instrument of the training.

    Attributes
    ----------
    sharpness
        Multiplies log likelihoods, as does a sample's exposure.
    typical
        ``[class, view, 2]``: the mean and deviation of the log distance of a class's own samples.
    held_out
        None if some class had only one group.
    tolerance
        Its `instrument` is part of the discriminants' covariances. None for an exact model.

    """

    discriminants: tuple[Discriminant, ...]
    sharpness: float
    typical: Array
    held_out: HeldOut | None
    tolerance: Tolerance | None = None
    _variants: dict[tuple[float, bool], list[Discriminant]] = field(default_factory=dict, init=False)

    @property
    def discriminant(self) -> Discriminant:
        """That of the sharpest and quietest instrument."""
        return self.discriminants[0]

    def arrays(self) -> dict[str, Any]:
        """Give all that `judge` depends on, by name."""
        arrays = {"sharpness": self.sharpness, "typical": self.typical}
        arrays |= self.tolerance._asdict() if self.tolerance else {}
        for index, own in enumerate(self.discriminants):
            arrays |= {f"{name} {index}": value for name, value in vars(own).items() if name[0] != "_"}
        return arrays

    def distance(self, features: Array) -> Array:
        """Give the log of each row's squared Mahalanobis distance from the nearest class, per feature."""
        with one_blas_thread():
            return np.asarray(scores_by_instrument(self.discriminants, features).distance[..., 0].min(axis=1))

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
        beyond = (_distances(scores, exposure) - self.typical[..., 0]) / self.typical[..., 1]
        return Judgement(probabilities, beyond.max(axis=2).min(axis=1), scores.on_plane(self._positions))

    def strict_novelty(self, features: Array, exposure: float) -> Array:
        """Give ``[view]``: the deviations by which a row lies unusually far from its likeliest class."""
        with one_blas_thread():
            scores = scores_by_instrument(self.discriminants, features[None])
        if np.isnan(scores.likelihood).any():
            return np.full(VIEWS, -np.inf)
        likeliest = scores.likelihood.argmax()
        typical, deviation = self.typical[likeliest].T
        # The root of a distance is nearly Gaussian. Over few features its log is not, and hides a large one.
        ratio = np.exp(scores.distance[0, likeliest] + math.log(exposure) - typical)
        return np.asarray((np.sqrt(ratio) - 1) / (deviation / 2))

    def _probabilities(self, features: Array, exposure: Array, likelihood: Array, *, wide: bool) -> Array:
        """Give those of the usual `likelihood`, which is found anew for a `wide` instrument or little sky."""
        if self.tolerance:
            likelihood, shares = likelihood.copy(), np.ones(len(exposure))
            if self.tolerance.mask is not None:
                shares = np.ceil(exposure / self.tolerance.exposure * _SHARE_STEPS) / _SHARE_STEPS
                shares = shares.clip(max=1)
            for share in np.unique(shares[(shares < 1) | wide]):
                rows, adapted = shares == share, self._adapted(share, wide)
                likelihood[rows] = scores_by_instrument(adapted, features[rows], distances=False).likelihood
        return np.exp(self.discriminant.posterior(likelihood, self.sharpness * exposure[:, None]))

    @functools.cached_property
    def _positions(self) -> Array:
        return self.discriminant.class_positions()

    def _adapted(self, share: float, wide: bool) -> list[Discriminant]:
        """Give the models for a `share` of the sky, on which relations that hold for the whole are looser."""
        known = self.tolerance
        assert known
        if (share, wide) not in self._variants:
            added = known.wide if wide and known.wide is not None else 0
            if known.mask is not None:
                # Every likelihood is scaled by the exposure. An instrument's shifts do not grow with that.
                added = added + (1 - share) * (_MASK_WEIGHT * known.mask - known.instrument)
            variants = [replace(own, covariances=own.covariances + added) for own in self.discriminants]
            self._variants[share, wide] = variants
        return self._variants[share, wide]


def _distances(scores: Scores, exposure: Array) -> Array:
    """Allow for the larger scatter of features that come from less sky."""
    with np.errstate(divide="ignore"):
        return np.asarray(scores.distance + np.log(exposure)[:, None, None])


def train(
    data: Dataset,
    core: Array,
    options: Options,
    tolerance: Tolerance | None = None,
    trial: Dataset | None = None,
) -> Classification:
    """Fit a model to the rows of all ranks. With one fold, it is neither calibrated nor scored.

    `core` has a flag for each feature; see `Discriminant`. The rows of `trial` are only scored.
    """
    with one_blas_thread():
        sets, counts = zip(*(_fit_sets(data.copy(k), core, options) for k in range(data.copies)), strict=True)
        can_hold_out = data.fold_count > 1 and bool(np.all(counts))
        exact = [[own[kept if can_hold_out else -1] for own in sets] for kept in range(data.fold_count + 1)]
        tolerant = [[d.widened(tolerance.instrument) for d in own] for own in exact] if tolerance else exact
        *judges, final = tolerant
        varied = data.shifted(tolerance.instrument) if tolerance else data
        sharpness, typical = _calibrate(_scored(varied, judges), counts[0][-1], data.world)
        if not can_hold_out:
            return Classification(tuple(final), 1.0, typical, None, tolerance)
        held_out = replace(
            _evaluate(data, judges, final[0], sharpness),
            exact_accuracy=_accuracy(data, exact[:-1], sharpness) if tolerance else None,
            trial_accuracy=_accuracy(trial, judges, sharpness) if trial else None,
        )
    return Classification(tuple(final), sharpness, typical, held_out, tolerance)


def _fit_sets(data: Dataset, core: Array, options: Options) -> tuple[list[Discriminant], Array]:
    """Give the discriminant of each set, and the counts ``[set, class]`` of its rows."""
    moments = class_moments(data)
    if not moments.counts[-1].all():
        raise InputError("a class has no sample with enough sky at every scale")
    fitted, every_shrunk = [], shrunk(moments, options.shrinkage, data)
    for counts, means, raw, covariances in zip(*moments, every_shrunk, strict=True):
        priors = counts / max(counts.sum(), 1)
        spread = means - priors @ means
        total = np.tensordot(priors, raw, 1) + (spread.T * priors) @ spread
        own = raw[:, core][:, :, core]
        weight = (counts / (counts + _BORROWED))[:, None, None]
        blended = weight * own + (1 - weight) * np.tensordot(priors, own, 1)
        fitted.append(
            Discriminant(means, covariances, priors, total, core, blended, options.method, options.pca)
        )
    if not fitted[-1].varying.any():
        raise InputError("every feature is constant, or missing in over a fifth of the samples")
    return fitted, moments.counts


_Judges = list[list[Discriminant]]  # for each fold, those of each instrument that left it out
_Scored = Iterator[tuple[Rows, Discriminant, Scores]]


def _scored(data: Dataset, judges: _Judges, *, distances: bool = True) -> _Scored:
    """Score each row by the models that left its fold out."""
    for rows in data:
        for fold, own in enumerate(judges):
            chosen = (rows.fold == fold) & (np.isfinite(rows.features) & own[0].varying).any(axis=1)
            if chosen.any():
                part = rows.where(chosen)
                yield part, own[0], scores_by_instrument(own, part.features, distances=distances)


def _accuracy(data: Dataset, judges: _Judges, sharpness: float) -> float:
    tally = np.zeros(2)
    for part, judge, scores in _scored(data, judges, distances=False):
        guess = judge.posterior(scores.likelihood, sharpness * part.exposure[:, None]).argmax(axis=1)
        tally += (guess == part.label).sum(), len(guess)
    hits, count = data.world.sum(tally)
    return float(hits / max(count, 1))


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
    return _best_sharpness(world.sum(loss)), _typical(*np.moveaxis(world.sum(powers), -1, 0))


def _best_sharpness(loss: Array) -> float:
    """Find the least of a parabola through the three lowest points."""
    best = int(np.clip(loss.argmin(), 1, len(loss) - 2))
    before, at, after = loss[best - 1 : best + 2]
    step = np.clip((before - after) / (2 * max(before - 2 * at + after, 1e-9)), -1, 1)
    return float(_SHARPNESSES[best] * (_SHARPNESSES[1] / _SHARPNESSES[0]) ** step)


def _typical(n: Array, first: Array, second: Array) -> Array:
    """Give `Classification.typical` from the sums of the powers 0, 1 and 2 of the log distances.

    A small class borrows the pooled scatter, and allows for the error of its own mean.
    """
    n = n.clip(1)
    squares = (second - first**2 / n).clip(0)
    pooled = squares.sum(axis=0) / (n - 1).sum(axis=0) if (n > 1).any() else 1.0
    variance = (squares + 3 * pooled) / (n + 2) * (1 + 4 / n)
    return np.stack([first / n, np.sqrt(variance).clip(0.05)], axis=-1)


def _evaluate(data: Dataset, judges: _Judges, final: Discriminant, sharpness: float) -> HeldOut:
    classes = len(final.priors)
    confusion = np.zeros((classes, classes))
    tally = np.zeros((data.groups.max() + 1, 2))  # of each group's samples, and of those that are right
    positions = final.class_positions()

    def counted_points() -> Iterator[tuple[Array, Array]]:
        for part, judge, scores in _scored(data, judges):
            guess = judge.posterior(scores.likelihood, sharpness * part.exposure[:, None]).argmax(axis=1)
            np.add.at(confusion, (part.label, guess), 1)
            np.add.at(tally, part.group, np.c_[np.ones(len(guess)), guess == part.label])
            yield part.number, np.c_[part.label, scores.on_plane(positions)]

    plane = drawn(counted_points(), PLANE_POINTS, 3, data.world)
    confusion, tally = data.world.sum(confusion), data.world.sum(tally)
    tally = tally[tally[:, 0] > 0]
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
