"""Keeping the noise of a faint region out of the means over a well observed one beside it.

A weight is an inverse variance. Beside a region that is too wide for `maps.trust` to hide, a wavelet reads
more noise than its own weight allows for, and at each scale it does so from twice as far. Only the weights
of the means are changed, so each weighting of a mask is judged alone, and every engine follows.
"""

from collections.abc import Callable

import numpy as np

from skyscat.arrays import Array
from skyscat.maps.trust import EVEN, extremes
from skyscat.scattering.geometry.base import Geometry
from skyscat.scattering.kernels.averages import average
from skyscat.scattering.kernels.packing import copy_rows
from skyscat.scattering.kernels.tables import FIELD, WEIGHTS, Patch, empty_fields
from skyscat.work.threads import for_each

# Of the variance that a coefficient's own weight implies. It reads this much with half of its wavelet
# beyond a step by the factor `EVEN`.
_MOST_NOISE = (1 + EVEN) / 2
_ROWS = 4096  # that stay in the processor's cache from one pass to the next


def are_uneven(geometry: Geometry, weights: Array) -> bool:
    """Tell whether `Variances` could change any of the weights."""
    faintest, high = extremes(weights)
    return geometry.on_any_rank(_MOST_NOISE * faintest < high)


class Variances:
    """The mean variance and the mean weight of each pixel's observed parts, from one scale to the next.

    The first half of the channels hold the variances of the weightings, and the second their weights.
    """

    def __init__(self, geometry: Geometry, masks: int, weightings: int) -> None:
        self._geometry, self._masks, self._weightings = geometry, masks, weightings
        self._channels = range(2 * weightings)
        self._finer = self._coarser = self._new(0)

    def _new(self, rows: int) -> Array:
        return empty_fields(self._masks, rows, len(self._channels), self._geometry.dtype, clear=True)

    def begin(self, scale: int, *, is_last: bool) -> None:
        """Move on to a scale, before its first patch."""
        self._finer = self._coarser
        if scale:
            self._geometry.complete(scale, [self._finer])
        if not is_last:
            self._coarser = self._new(self._geometry.store_rows(scale + 1))

    def discount(self, mask: Array, patch: Patch, *, is_first: bool, is_last: bool) -> None:
        """Lower the weights of a patch wherever their wavelets read an excess of noise."""
        own, around = self._new(patch.rows), self._new(patch.rows)
        weights, (variance, mean_weight) = mask[:, :, WEIGHTS:], np.split(own, 2, axis=2)
        if is_first:
            _by_rows(_invert, weights, variance, mean_weight)
        else:
            copy_rows(self._finer, self._channels, patch.sources, own)
        if patch.down and not is_last:
            average(own, self._channels, mask, FIELD, patch.down, self._coarser)
        average(own, range(self._weightings), mask, FIELD, patch.envelope, around)
        _by_rows(_discount, weights, around[:, :, : self._weightings], mean_weight)


def _invert(weights: Array, variance: Array, mean_weight: Array) -> None:
    mean_weight[:] = own = weights.copy()
    variance[:] = 1 / np.where(own > 0, own, np.inf)


def _discount(weights: Array, variance: Array, mean_weight: Array) -> None:
    """Divide by the square of the excess. Its first power would leave the noise at the worst that is kept."""
    excess = mean_weight * variance / _MOST_NOISE
    if excess.max() > 1:
        weights /= np.square(excess.clip(1))


def _by_rows(work: Callable[..., None], *fields: Array) -> None:
    """Work on runs of rows of some fields, on all threads."""
    starts = range(0, fields[0].shape[1], _ROWS)
    for_each(lambda start: work(*(field[:, start : start + _ROWS] for field in fields)), starts)
