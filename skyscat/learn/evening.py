"""Keeping masks from telling classes apart."""

import functools
from collections.abc import Callable

import numpy as np

from skyscat.arrays import Array
from skyscat.learn.describing import Description, Survey

_SIGNIFICANCE = 0.01


def masks_tell_classes(footprints: Array, labels: Array) -> bool:
    """Test whether any measure of the maps' footprints differs between classes, by its F ratio."""
    footprints = footprints[:, np.ptp(footprints, axis=0) > 1e-6]
    classes, index, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if not footprints.size or len(labels) == len(classes):
        return bool(footprints.size)
    from scipy.special import fdtrc

    means = (index == np.arange(len(classes))[:, None]) @ footprints / sizes[:, None]
    between = sizes @ (means - footprints.mean(axis=0)) ** 2 / (len(classes) - 1)
    within = ((footprints - means[index]) ** 2).sum(axis=0) / (len(labels) - len(classes))
    chance = fdtrc(len(classes) - 1, len(labels) - len(classes), between / (within + 1e-18))
    return bool(chance.min() * len(chance) < _SIGNIFICANCE)


def evened(survey: Survey, labels: Array, footprints: Array, used: Array) -> Callable[[int], Description]:
    """See each map through a mask drawn from every other class too: then all classes see alike."""
    _, first, kind = np.unique(np.c_[footprints, used], axis=0, return_index=True, return_inverse=True)
    members = [np.flatnonzero(used & (labels == label)) for label in range(labels.max() + 1)]
    partner = functools.lru_cache(maxsize=2 * len(members))(functools.partial(Description, survey))

    def task(index: int) -> Description:
        random = np.random.default_rng(index)
        drawn = {first[kind[random.choice(m)]] for label, m in enumerate(members) if label != labels[index]}
        return Description(survey, index, tuple(map(partner, sorted(drawn))))

    return task
