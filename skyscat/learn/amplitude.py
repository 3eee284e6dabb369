"""Whether a model would do better with the maps' amplitude among its features."""

import numpy as np

from skyscat.arrays import Array
from skyscat.learn.dataset import where
from skyscat.learn.table import Table
from skyscat.work.threads import one_blas_thread

_LEAST_MAPS, _MAPS_PER_TARGET = 20, 10  # with fewer, chance would often pass the test
_CLEARLY = 0.4  # of the amplitude's variance that the features leave, which the labels must explain
_PENALTIES = 10.0 ** np.arange(-2, 2)  # for each feature
_ROUNDING = 1e-6  # of float32


def amplitude_helps(table: Table) -> bool:
    """Test whether the maps' amplitudes tell much of what their features leave of their labels.

    A ridge predicts both the labels and the amplitudes of each map from the features of the others.
    """
    means, labels = table.means.plain(), table.strata.targets
    means = where(means, np.unique(means.position, return_index=True)[1])
    count, targets = len(means.position), labels.shape[1]
    is_few = count < max(_LEAST_MAPS, _MAPS_PER_TARGET * targets)
    if is_few or np.ptp(means.amplitude, axis=0).max() < _ROUNDING:
        return False
    x = _standardised(means.features)
    y = _standardised(np.c_[labels[means.position], means.amplitude])
    with one_blas_thread():
        variances, axes = np.linalg.eigh(x.T @ x)
        scores = x @ axes
        tries = []
        for penalty in x.shape[1] * _PENALTIES:
            weighted = scores / (variances + penalty)
            leverage = (weighted * scores).sum(axis=1, keepdims=True) + 1 / count
            tries.append((y - weighted @ (scores.T @ y)) / (1 - leverage))
    best = min(tries, key=lambda left: np.sum(left[:, :targets] ** 2))
    misses, amplitudes = best[:, :targets], best[:, targets:]
    unexplained = amplitudes - misses @ np.linalg.lstsq(misses, amplitudes, rcond=_ROUNDING)[0]
    return bool((np.sum(unexplained**2, axis=0) < (1 - _CLEARLY) * np.sum(amplitudes**2, axis=0)).any())


def _standardised(array: Array) -> Array:
    return (array - array.mean(axis=0)) / array.std(axis=0).clip(1e-12)
