"""Class moments, reduced over ranks in a few passes, for the whole sample and for each fold's complement."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.parallel import World


class Labelled(NamedTuple):
    """Some rows: those of a `Block`, with the class, the group and the fold of each."""

    number: Array
    exposure: Array
    features: Array
    label: Array
    group: Array
    fold: Array


Rows = Callable[[], Iterable[Labelled]]


class Moments(NamedTuple):
    """Each ``[set, class, ...]``. Set f leaves out fold f, and the last leaves out nothing."""

    counts: Array
    means: Array
    covariances: Array


def _cells(rows: Rows) -> Iterator[tuple[int, int, Array]]:
    """Yield the complete rows of each block, by fold and class."""
    for block in rows():
        complete = np.isfinite(block.features).all(axis=1)
        for fold, label in sorted(set(zip(block.fold[complete], block.label[complete], strict=True))):
            yield fold, label, block.features[complete & (block.fold == fold) & (block.label == label)]


def _complements(by_fold: Array) -> Array:
    kept = np.vstack([1 - np.eye(len(by_fold)), np.ones(len(by_fold))])
    return np.asarray(np.tensordot(kept, by_fold, 1))


def class_moments(rows: Rows, folds: int, classes: int, width: int, world: World) -> Moments:
    """Take the moments in two passes, the second about the class means, for precision."""
    sums = np.zeros((folds, classes, 1 + width))
    for fold, label, x in _cells(rows):
        sums[fold, label] += np.r_[len(x), x.sum(axis=0)]
    sums = _complements(world.sum(sums))
    counts = sums[..., 0]
    means = sums[..., 1:] / counts.clip(1)[..., None]

    scatter = np.zeros((folds, classes, width, width))
    for fold, label, x in _cells(rows):
        centred = x - means[-1, label]
        scatter[fold, label] += centred.T @ centred
    shift = (means - means[-1]) * (counts > 0)[..., None]
    covariances = _complements(world.sum(scatter)) / counts.clip(1)[..., None, None]
    return Moments(counts, means, covariances - shift[..., None] * shift[..., None, :])


def total_covariance(counts: Array, means: Array, covariances: Array) -> Array:
    """Give the covariance of one set, all classes together."""
    priors = counts / counts.sum()
    spread = means - priors @ means
    return np.asarray(np.tensordot(priors, covariances, 1) + (spread.T * priors) @ spread)


def shrunk(moments: Moments, shrinkage: str | float | None, rows: Rows, world: World) -> Array:
    """Shrink each class's covariance towards a multiple of the identity, as scikit-learn does.

    With "auto", the features are standardised first, and the amount is Ledoit and Wolf's, which
    takes one more pass.
    """
    counts, means, covariances = moments
    width, amount = means.shape[-1], np.full(counts.shape, 0.0 if shrinkage == "auto" else shrinkage or 0.0)
    variances = np.diagonal(covariances, axis1=-2, axis2=-1)
    scale = np.ones_like(means)
    if shrinkage == "auto":
        constant = variances <= (1e-12 * means) ** 2 + 1e-14 * variances[-1]
        scale = np.sqrt(np.where(constant, 1, variances))
    unit = scale[..., None] * scale[..., None, :]
    covariances = covariances / unit
    level = np.trace(covariances, axis1=-2, axis2=-1) / width
    if shrinkage == "auto":
        fourth = np.zeros(counts.shape)
        for fold, label, x in _cells(rows):
            for kept in set(range(len(counts))) - {fold}:
                lengths = (((x - means[kept, label]) / scale[kept, label]) ** 2).sum(axis=1)
                fourth[kept, label] += lengths @ lengths
        square, n = (covariances**2).sum(axis=(-2, -1)), counts.clip(1)
        noise, departure = (world.sum(fourth) / n - square) / n, square - width * level**2
        amount = np.divide(noise, departure, amount, where=departure > 0).clip(0, 1)
        amount[counts <= 2] = 1  # two points would claim to know their covariance exactly
    target = level[..., None, None] * np.eye(width)
    return np.asarray((covariances + amount[..., None, None] * (target - covariances)) * unit)
