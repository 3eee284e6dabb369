"""Fitting a discriminant, and calibrating and scoring it on held-out groups."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, check_choice, check_count
from skyscat.learn.discriminant import METHODS, UNLIKE, VIEWS, Discriminant, Scores, one_blas_thread
from skyscat.learn.moments import Labelled, Rows, class_moments, shrunk, total_covariance
from skyscat.learn.samples import Block
from skyscat.parallel import World

FOLDS = 5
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
class Model:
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

    def judge(self, features: Array, exposure: Array) -> tuple[Array, Array]:
        """Give the probabilities ``[row, class]``, and the novelty of each row.

        That is how many deviations it lies beyond the typical distance, in the worse view, for the
        class where this is least. It is unlike every class above `UNLIKE`.
        """
        with one_blas_thread():
            scores = self.discriminant.scores(features)
        sharpness = self.sharpness * exposure[:, None]
        excess = (_distances(scores, exposure) - self.typical[..., 0]) / self.typical[..., 1]
        probabilities = np.exp(self.discriminant.posterior(scores.likelihood, sharpness))
        return probabilities, excess.max(axis=2).min(axis=1)


def is_unlike(novelty: Array) -> Array:
    """Flag the samples that are far from every class."""
    return np.asarray(novelty > UNLIKE)


def _distances(scores: Scores, exposure: Array) -> Array:
    """Allow for the larger scatter of features that come from less sky."""
    with np.errstate(divide="ignore"):
        return np.asarray(scores.distance + np.log(exposure)[:, None, None])


def groups_per_class(labels: Array, groups: Array) -> Array:
    """Count the groups that each class appears in."""
    return np.bincount(np.unique(np.c_[groups, labels], axis=0)[:, 1])


def assign_folds(labels: Array, groups: Array) -> tuple[Array, int]:
    """Deal the groups to folds, class by class. Gives each group's fold, and the number of folds."""
    members = np.unique(np.c_[groups, labels], axis=0)
    count = int(min(FOLDS, groups_per_class(labels, groups).min()))
    folds, load = np.zeros(groups.max() + 1, int), np.zeros((count, labels.max() + 1))
    for part in np.split(members, np.flatnonzero(np.diff(members[:, 0])) + 1):
        fold = np.lexsort((load.sum(axis=1), load[:, part[:, 1]].sum(axis=1)))[0]
        folds[part[0, 0]] = fold
        load[fold, part[:, 1]] += 1
    return folds, count


def train(
    blocks: Callable[[], Iterable[Block]],
    core: Array,
    labels: Array,
    groups: Array | None,
    per_item: int,
    options: Options,
    world: World,
) -> Model:
    """Fit a model to this rank's `blocks` and those of the others.

    Row number n belongs to item ``n // per_item``, of which `labels` and `groups` give the class
    and the group, each numbered from 0, or -1 for an item without rows. Without `groups`, nothing
    is held out. `core` has a flag for each feature; see `Discriminant`.
    """
    used, classes = labels >= 0, labels.max() + 1
    fold_of, folds = (np.zeros(1, int), 1) if groups is None else assign_folds(labels[used], groups[used])
    group_of = np.zeros(len(labels), int) if groups is None else groups

    def rows() -> Iterator[Labelled]:
        for block in blocks():
            item = block.number // per_item
            yield Labelled(*block, labels[item], group_of[item], fold_of[group_of[item]])

    with one_blas_thread():
        moments = class_moments(rows, folds, classes, len(core), world)
        if not moments.counts[-1].all():
            raise InputError("a class has no sample with enough sky at every scale")
        covariances = shrunk(moments, options.shrinkage, rows, world)

        def fitted(kept: int) -> Discriminant:
            counts, means, raw = (part[kept] for part in moments)
            total, priors = total_covariance(counts, means, raw), counts / counts.sum()
            own, weight = raw[:, core][:, :, core], (counts / (counts + _BORROWED))[:, None, None]
            blended = weight * own + (1 - weight) * np.tensordot(priors, own, 1)
            choices = options.method, options.pca
            return Discriminant(means, covariances[kept], priors, total, core, blended, *choices)

        final, honest = fitted(-1), folds > 1 and bool(moments.counts.all())
        if not final.varying.any():
            raise InputError("every feature is constant: the samples are all alike")
        judges = [fitted(fold) if honest else final for fold in range(folds)]
        sharpness, typical = _calibrate(_scored(rows, judges), moments.counts[-1], world)
        if not honest:
            return Model(final, 1.0, typical, None)
        numbers = len(labels) * per_item
        held_out = _evaluate(_scored(rows, judges), final, sharpness, numbers, len(fold_of), folds, world)
    return Model(final, sharpness, typical, held_out)


_Scored = Iterator[tuple[Labelled, Discriminant, Scores]]


def _scored(rows: Rows, judges: list[Discriminant]) -> _Scored:
    """Score each row by the model that left its fold out."""
    for block in rows():
        for fold, judge in enumerate(judges):
            chosen = (block.fold == fold) & (np.isfinite(block.features) & judge.varying).any(axis=1)
            if chosen.any():
                part = Labelled(*(column[chosen] for column in block))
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


def _evaluate(
    scored: _Scored,
    final: Discriminant,
    sharpness: float,
    numbers: int,
    groups: int,
    folds: int,
    world: World,
) -> HeldOut:
    classes, positions = len(final.priors), final.class_positions()
    confusion, tally = np.zeros((classes, classes)), np.zeros((groups, 2))
    drawn = np.sort(np.random.default_rng(0).choice(numbers, min(PLANE_POINTS, numbers), replace=False))
    plane = np.zeros((len(drawn), 4))
    # Scores are comparable between folds where axes are not, and are linear in the coordinates.
    to_axes = np.linalg.pinv(positions - positions.mean(axis=0), 1e-8).T
    offsets = (positions**2).sum(axis=1) / 2
    for part, judge, scores in scored:
        guess = judge.posterior(scores.likelihood, sharpness * part.exposure[:, None]).argmax(axis=1)
        np.add.at(confusion, (part.label, guess), 1)
        np.add.at(tally, part.group, np.c_[np.ones(len(guess)), guess == part.label])
        place = np.c_[(scores.linear + offsets) @ to_axes, scores.distance[..., 0].min(axis=1)]
        points, shown = np.c_[np.ones(len(guess)), part.label, place[:, :2]], np.isin(part.number, drawn)
        plane[np.searchsorted(drawn, part.number[shown])] = points[shown]
    plane, tally = world.sum(plane), world.sum(tally)
    tally, plane = tally[tally[:, 0] > 0], plane[plane[:, 0] > 0, 1:]
    return HeldOut(world.sum(confusion).astype(int), _interval(*tally.T), len(tally), folds, plane)


def _interval(sizes: Array, hits: Array) -> tuple[float, float]:
    """Give Wilson's interval, for as many independent samples as the scatter between groups implies."""
    p, n = hits.sum() / sizes.sum(), len(sizes)
    variance = ((hits - p * sizes) ** 2).sum() / sizes.sum() ** 2 * n / max(n - 1, 1)
    if variance > 0:
        n = np.clip(p * (1 - p) / variance, n, sizes.sum())
    centre, half = p + _Z**2 / (2 * n), _Z * math.sqrt(p * (1 - p) / n + _Z**2 / (4 * n**2))
    low, high = (np.array([centre - half, centre + half]) / (1 + _Z**2 / n)).clip(0, 1)
    return float(low), float(high)


def numbered(values: object, count: int, what: str) -> tuple[Array, Array]:
    """Give the distinct labels or groups, sorted, and the number of each of the `count` values."""
    array = np.array(list(values))  # type: ignore[call-overload]
    if array.shape != (count,):
        raise InputError(f"there must be {count} {what}, one for each sample, not {array.shape}")
    if array.dtype == object or (array != array).any():  # noqa: PLR0124
        raise InputError(f"the {what} must be text or numbers, and none may be missing")
    distinct, index = np.unique(array, return_inverse=True)
    if what == "labels" and len(distinct) < 2:
        raise InputError(f"a classifier needs at least two classes, and there are {len(distinct)}")
    return distinct, index
