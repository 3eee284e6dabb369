"""Fitting a discriminant to a dataset, and calibrating and scoring it on held-out groups."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from numbers import Real
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, check_choice, check_count
from skyscat.learn.classification import Classification, HeldOut, Tolerance
from skyscat.learn.dataset import Dataset, Labelled, class_moments, drawn, shrunk, where
from skyscat.learn.discriminant import METHODS, Discriminant, Scores, scores_by_instrument
from skyscat.work.threads import one_blas_thread

_PLANE_POINTS = 1500  # more would hide each other in a plot
_RANKED_ROWS = 10_000  # held-out distances, of which a few hundred lie beyond two deviations
_SHARPNESSES = 10 ** np.linspace(-8, 2, 101)  # that are tried
_Z = 1.96  # of a 95% interval


class Options(NamedTuple):
    """The choices that `LDA` and `SkyClassifier` share."""

    method: str = "lda"
    shrinkage: str | float | None = "auto"
    pca: int | None = None

    def check(self) -> None:
        """Refuse an unknown choice."""
        check_choice("method", self.method, METHODS)
        amount = self.shrinkage
        if amount not in ("auto", None) and not (isinstance(amount, Real) and 0 <= float(amount) <= 1):
            raise InputError(f'shrinkage must be "auto", None or from 0 to 1, not {amount!r}')
        if self.pca is not None:
            check_count("pca", self.pca, 1)


def train(
    data: Dataset, options: Options, tolerance: Tolerance | None = None, trial: Dataset | None = None
) -> tuple[Classification, Array]:
    """Fit a model to the rows of all ranks, and give the distances of some that were held out.

    With one fold, it is neither calibrated nor scored. The rows of `trial` are only scored.
    """
    with one_blas_thread():
        sets, counts = zip(*(_fit_sets(data.copy(k), options) for k in range(data.copies)), strict=True)
        can_hold_out = data.fold_count > 1 and bool(np.all(counts))
        exact = [[own[kept if can_hold_out else -1] for own in sets] for kept in range(data.fold_count + 1)]
        tolerant = [[d.widened(tolerance.instrument) for d in own] for own in exact] if tolerance else exact
        *judges, final = tolerant
        varied = data.shifted(tolerance.instrument) if tolerance else data
        sharpness, bare_sharpness, distances = _calibrate(varied, judges, counts[0][-1].sum())
        if not can_hold_out:
            return Classification(tuple(final), 1.0, None, tolerance), distances
        guesses = _guesses(data, judges, sharpness)
        held_out = _held_out(data, guesses, _plane(data, judges, final[0]))
        sizes, hits = _tally(data, guesses)
        if tolerance:
            _, exact_hits = _tally(data, _guesses(data, exact[:-1], sharpness))
            held_out = replace(held_out, exact_accuracy=float(exact_hits.sum() / sizes.sum()))
        if trial and (trial_guesses := _guesses(trial, judges, sharpness)).any():
            # Only some items are tried, so each is set against its own plain score.
            tried, trial_hits = _tally(trial, trial_guesses)
            loss = (tried @ (hits / sizes.clip(1)) - trial_hits.sum()) / tried.sum()
            held_out = replace(held_out, trial_accuracy=float(held_out.accuracy - loss))
    return Classification(tuple(final), sharpness, held_out, tolerance, None, bare_sharpness), distances


def _fit_sets(data: Dataset, options: Options) -> tuple[list[Discriminant], Array]:
    """Give the discriminant of each set, and the counts ``[set, class]`` of its rows."""
    moments = class_moments(data)
    if not moments.counts[-1].all():
        raise InputError("a class has no sample with enough sky at every scale")
    fitted, every_shrunk = [], shrunk(moments, options.shrinkage, data)
    for counts, means, _, covariances, total in zip(*moments, every_shrunk, moments.totals(), strict=True):
        priors = counts / max(counts.sum(), 1)
        fitted.append(Discriminant(means, covariances, priors, total, options.method, options.pca))
    if not fitted[-1].varying.any():
        raise InputError("every feature is constant, or missing in over a fifth of the samples")
    return fitted, moments.counts


_Judges = list[list[Discriminant]]  # for each fold, those of each instrument that left it out


class _Distances(NamedTuple):
    number: Array
    distance: Array


def _scored(
    data: Iterable[Labelled], judges: _Judges, *, distances: bool = True
) -> Iterator[tuple[Labelled, Discriminant, Scores]]:
    """Score each row by the models that left its fold out."""
    for rows in data:
        for fold, own in enumerate(judges):
            chosen = (rows.fold == fold) & (np.isfinite(rows.features) & own[0].varying).any(axis=1)
            if chosen.any():
                part = where(rows, chosen)
                yield part, own[0], scores_by_instrument(own, part.features, distances=distances)


def _calibrate(data: Dataset, judges: _Judges, samples: int) -> tuple[float, float, Array]:
    """Choose the sharpness of least cross-entropy, and the bare one, and give some held-out distances.

    As in Platt's method, a label counts as slightly unsure, so that classes which separate
    perfectly get no more confidence than their number of `samples` supports.
    """
    losses, doubt = np.zeros((2, len(_SHARPNESSES))), 1 / (samples + 2)
    least_log = math.log(doubt) - 10  # so that one wild sample cannot flatten all the probabilities

    def scored_distances() -> Iterator[_Distances]:
        for part, judge, scores in _scored(data, judges):
            is_own = part.label[:, None] == np.arange(len(judge.priors))
            targets = np.where(is_own, 1 - doubt, doubt / (len(judge.priors) - 1)), is_own
            logs = judge.posterior(scores.likelihood * part.exposure[:, None], _SHARPNESSES[:, None, None])
            losses[:] -= np.tensordot(targets, logs.clip(least_log), ((1, 2), (1, 2)))
            yield _Distances(part.number, scores.nearest * np.sqrt(part.exposure))

    distances = drawn(scored_distances(), _Distances, _RANKED_ROWS, data.world).distance
    sharpness, bare = map(_best_sharpness, data.world.sum(losses))
    return sharpness, max(min(bare, 1), sharpness), distances  # classes that never meet would ask for any


def _best_sharpness(loss: Array) -> float:
    """Find the least of a parabola through the three lowest points."""
    best = int(np.clip(loss.argmin(), 1, len(loss) - 2))
    before, at, after = loss[best - 1 : best + 2]
    step = np.clip((before - after) / (2 * max(before - 2 * at + after, 1e-9)), -1, 1)
    return float(_SHARPNESSES[best] * (_SHARPNESSES[1] / _SHARPNESSES[0]) ** step)


def _guesses(data: Dataset, judges: _Judges, sharpness: float) -> Array:
    """Count ``[item, class]``: the held-out samples of each item that are given each class."""
    guesses = np.zeros((len(data.labels), data.labels.max() + 1))
    for part, judge, scores in _scored(data, judges, distances=False):
        guess = judge.posterior(scores.likelihood, sharpness * part.exposure[:, None]).argmax(axis=1)
        np.add.at(guesses, (part.number // data.per_item, guess), 1)
    return data.world.sum(guesses)


def _tally(data: Dataset, guesses: Array) -> tuple[Array, Array]:
    """Count the samples of each item, and those that were given its label."""
    return guesses.sum(axis=1), guesses[np.arange(len(guesses)), data.labels]


def _plane(data: Dataset, judges: _Judges, final: Discriminant) -> Array:
    """Give `HeldOut.plane`."""
    shown, positions = drawn(data, Labelled, _PLANE_POINTS, data.world), final.class_positions()
    scored = _scored([shown], judges)
    return np.vstack([np.c_[part.label, scores.on_plane(positions)] for part, _, scores in scored])


def _held_out(data: Dataset, guesses: Array, plane: Array) -> HeldOut:
    confusion = np.array([np.bincount(data.labels, counts) for counts in guesses.T], int).T
    by_group = np.array([np.bincount(data.groups, counts) for counts in _tally(data, guesses)])
    sizes, hits = by_group[:, by_group[0] > 0]
    return HeldOut(confusion, _interval(sizes, hits), len(sizes), data.fold_count, plane, by_group=by_group)


def _interval(sizes: Array, hits: Array) -> tuple[float, float]:
    """Give Wilson's interval, for as many independent samples as the scatter between groups implies."""
    p, n = hits.sum() / sizes.sum(), len(sizes)
    variance = ((hits - p * sizes) ** 2).sum() / sizes.sum() ** 2 * n / max(n - 1, 1)
    if variance > 0:
        n = np.clip(p * (1 - p) / variance, n, sizes.sum())
    centre, half = p + _Z**2 / (2 * n), _Z * math.sqrt(p * (1 - p) / n + _Z**2 / (4 * n**2))
    low, high = (np.array([centre - half, centre + half]) / (1 + _Z**2 / n)).clip(0, 1)
    return float(low), float(high)
