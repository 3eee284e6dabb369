"""Labels and groups: checking them, and dealing the groups to the folds that are held out in turn."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Array
from skyscat.errors import InputError

Labels: TypeAlias = Iterable[object]  # text or numbers, one for each sample

FOLDS = 5  # so that a held-out score is that of four fifths of the training
LEAST_GROUPS = 3  # of a regression: each fold's error bars come from the misses of two others

_ROUNDING = 3e-5  # of a signature: float32 with a zero level of a thousand deviations


def numbered(values: Labels, count: int, what: str) -> tuple[Array, Array]:
    """Give the distinct labels or groups, sorted, and the number of each of the `count` values."""
    array = np.array(list(values))
    if array.shape != (count,):
        raise InputError(f"there must be {count} {what}, one for each sample, not {array.shape}")
    if array.dtype == object or (array != array).any():  # noqa: PLR0124
        raise InputError(f"the {what} must be text or numbers, and none may be missing")
    return np.unique(array, return_inverse=True)


def class_numbers(labels: Labels, count: int) -> tuple[Array, Array]:
    """Give the classes, sorted, and the number of each sample's."""
    classes, index = numbered(labels, count, "labels")
    if len(classes) < 2:
        raise InputError("a classifier needs at least two classes, and there is only one class")
    return classes, index


def group_numbers(groups: Labels | None, count: int) -> Array:
    """Give each sample's group as a number. A sample whose group is None is a group of its own."""
    given = [None] * count if groups is None else list(groups)
    if len(given) != count:
        raise InputError(f"there must be {count} groups, one for each sample, not {len(given)}")
    named = np.array([group is not None for group in given])
    numbers = count + np.arange(count)
    numbers[named] = numbered((group for group in given if group is not None), named.sum(), "groups")[1]
    return np.unique(numbers, return_inverse=True)[1]


def numeric(labels: ArrayLike, count: int) -> Array:
    """Check labels, and give them as floats: ``[sample]`` or ``[sample, target]``."""
    try:
        values: Array = np.ma.filled(np.ma.array(labels, subok=False), 0)
        if values.dtype.kind == "c":
            raise TypeError
        values = np.where(np.ma.getmask(labels), np.nan, values.astype(np.float64))
    except (TypeError, ValueError):
        raise InputError("the labels of a regression must be real numbers") from None
    if values.ndim not in (1, 2) or len(values) != count or not values.size:
        raise InputError(f"there must be {count} labels or rows of labels, not the shape {values.shape}")
    if len(bad := np.argwhere(~np.isfinite(values))):
        raise InputError(f"the label of sample {bad[0, 0]} is missing or not finite")
    return values


def label_span(labels: Array) -> Array:
    """Give ``[(least, greatest), target]``, which must differ."""
    span = np.array([labels.min(axis=0), labels.max(axis=0)])
    if (same := span[0] == span[1]).any():
        raise InputError(f"a label is {span[0, same][0]:g} for every sample, so there is nothing to learn")
    return span


def lone_classes(labels: Array) -> list[str]:
    """Describe the classes that have one map, from which no scatter between maps can be learnt."""
    names, counts = np.unique(labels, return_counts=True)
    return [f"the class {name} has only one map, and needs two or more" for name in names[counts == 1]]


def groups_per_class(labels: Array, groups: Array) -> Array:
    """Count the groups that each class appears in."""
    return np.bincount(np.unique(np.c_[groups, labels], axis=0)[:, 1])


def originals(signatures: Array) -> Array:
    """Give one number to the rows ``[map, ...]`` that agree but for rounding. Rows of zeros stay apart."""
    order = np.argsort(signatures[:, 0], kind="stable")
    ordered = signatures[order]
    numbers = np.arange(len(order))
    reach = np.searchsorted(ordered[:, 0], ordered[:, 0] - _ROUNDING)
    for row in np.flatnonzero((reach < numbers) & ordered.any(axis=1)):
        alike = abs(ordered[reach[row] : row] - ordered[row]).max(axis=1) < _ROUNDING
        if alike.any():
            numbers[row] = numbers[reach[row] + alike.argmax()]
    return numbers[np.argsort(order)]


def merged_groups(groups: Array, originals: Array) -> Array:
    """Join the groups that hold copies of one map. `originals` has the same number for all its copies."""
    _, same = np.unique(originals, return_inverse=True)
    merged = groups.copy()
    for original in np.flatnonzero(np.bincount(same) > 1):
        joined = merged[same == original]
        merged[np.isin(merged, joined)] = joined[0]
    # In order of appearance, so that folds do not depend on a file's bytes.
    _, first, index = np.unique(merged, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[index]


def folds_by_class(labels: Array, groups: Array) -> Array:
    """Give each sample's fold. A group goes to the fold that has least of its classes."""
    members = np.unique(np.c_[groups, labels], axis=0)
    count = min(FOLDS, groups_per_class(labels, groups).min())
    fold_of_group = np.zeros(groups.max() + 1, int)
    load = np.zeros((count, labels.max() + 1))
    for part in np.split(members, np.flatnonzero(np.diff(members[:, 0])) + 1):
        group, classes = part[0, 0], part[:, 1]
        fold = np.lexsort((load.sum(axis=1), load[:, classes].sum(axis=1)))[0]
        fold_of_group[group] = fold
        load[fold, classes] += 1
    return fold_of_group[groups]


def folds_by_value(labels: Array, groups: Array) -> Array:
    """Give each sample's fold. Groups are dealt in order of label, so that each fold spans the range."""
    _, index, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < LEAST_GROUPS:
        raise InputError(
            f"a regression needs at least {LEAST_GROUPS} independent groups for its error bars, "
            f"and there are {len(sizes)}"
        )
    order = np.argsort(np.bincount(index, labels[:, 0]) / sizes, kind="stable")
    return np.argsort(order)[index] % FOLDS


class Strata(NamedTuple):
    """Parts of a training set that only the sky may tell apart: their `names`, and each map's `number`.

    `targets` are the labels as numbers ``[map, target]``: a class is 1 in its own column.
    """

    names: list[str]
    number: Array
    targets: Array

    @classmethod
    def of_classes(cls, classes: Array, index: Array) -> "Strata":
        """Make a stratum of each class."""
        return cls([f"the class {name}" for name in classes], index, np.eye(len(classes))[index])

    @classmethod
    def of_values(cls, labels: Array) -> "Strata":
        """Halve the maps by each target of ``[map, target]`` in turn, while three stay in each part."""
        count, targets = labels.shape
        parts = [np.arange(count)]
        for depth in range(np.clip(int(math.log2(count / 3)), 1, 2 if targets <= 2 else 3)):
            ordered = (part[np.argsort(labels[part, depth % targets], kind="stable")] for part in parts)
            parts = [half for part in ordered for half in np.array_split(part, 2)]
        index = np.empty(count, int)
        for number, part in enumerate(parts):
            index[part] = number
        ends = ((labels[part, 0].min(), labels[part, 0].max()) for part in parts)
        return cls([f"the range of labels from {low:g} to {high:g}" for low, high in ends], index, labels)
