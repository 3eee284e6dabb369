"""Fill: what a survey has written where it saw nothing, be it UNSEEN or zeros."""

import numpy as np

from skyscat.arrays import Array, Shape
from skyscat.errors import remark
from skyscat.maps.fields import Field, Grid
from skyscat.maps.missing import where_seen, without_markers
from skyscat.maps.summary import ValueSummary
from skyscat.work import memory
from skyscat.work.threads import blockwise

# What a continuous field does not do by chance. The three figures are chosen, not derived.
_RUN = 8  # zeros in a row, which make a region
_LEAST_LEVELS = 16  # distinct values, without which a field is a pattern and its zeros are data
_COMMONEST = 0.02  # the share of one value above which a field holds counts, in whatever unit

_ALL_WHOLE = 2**23  # from here up, every float32 is a whole number


def without_fill(field: Field, *, keep_zeros: bool = False) -> Field:
    """Put NaN for the fill of each map of a field. Only pixels that have weight are looked at."""
    _ = field.batch_shape  # which refuses masks that do not match
    return field.mapped(
        lambda channel: [
            _batch_without_fill(values, channel.weights, field.grid, keep_zeros)
            for values in channel.components
        ]
    )


def _batch_without_fill(values: Array, weights: Array | None, grid: Grid, keep_zeros: bool) -> Array:
    """Settle maps ``[..., *shape]`` one by one. If none has fill, give `values` itself."""
    memory.require(2 * values.size, f"a field of shape {values.shape}", "cut it into parts")  # two flags each
    if weights is not None:
        weights = _greatest_weights(weights, values.shape)
    batch = values.shape[: -len(grid.shape)]
    if not batch:
        return _map_without_fill(values, weights, grid, keep_zeros)
    together = ValueSummary(values)
    if not (together.huge or together.zeros):  # so that a clean batch of small maps takes one pass
        return values
    settled = values
    for index in np.ndindex(batch):
        given = values[index]
        one = _map_without_fill(given, None if weights is None else weights[index], grid, keep_zeros)
        if one is not given:
            settled = values.copy() if settled is values else settled
            settled[index] = one
    return settled


def _map_without_fill(values: Array, weights: Array | None, grid: Grid, keep_zeros: bool) -> Array:
    summary = ValueSummary(values, weights, grid.ranks, ring=not grid.nest)
    if summary.huge:
        seen = values if weights is None else blockwise(where_seen, values, weights)
        values = without_markers(seen, grid.ranks)
        summary = ValueSummary(values, None, grid.ranks, ring=not grid.nest) if summary.zeros else summary
    if not keep_zeros and _zeros_are_fill(summary):
        remark("a region of exact zeros was taken as missing; `keep_zeros=True` keeps it as data")
        values = blockwise(lambda block: np.where(block == 0, np.nan, block), values)
    return values


def _zeros_are_fill(summary: ValueSummary) -> bool:
    """Tell a continuous field whose exact zeros form a region, or lie far outside its values."""
    if not summary.zeros:
        return False
    levels, counts = np.unique(summary.sample(), return_counts=True)
    is_pattern = len(levels) < _LEAST_LEVELS
    if is_pattern or counts.max() > max(_COMMONEST * counts.sum(), 2):  # rounding can make two alike
        return False
    if abs(levels).max() < _ALL_WHOLE and not (levels % 1).any():
        return False
    return bool(abs(levels).min() > np.ptp(levels)) or summary.has_run_of_zeros(_RUN)


def _greatest_weights(weights: Array, shape: Shape) -> Array:
    """Give, in the `shape` of some maps, the greatest weight of the masks that each one meets."""
    if weights.shape == shape:
        return weights
    if weights.ndim > len(shape):
        weights = np.asarray(weights.max(axis=tuple(range(weights.ndim - len(shape)))))
    several = tuple(axis for axis in range(-weights.ndim, 0) if weights.shape[axis] > shape[axis])
    return np.broadcast_to(weights.max(axis=several, keepdims=True) if several else weights, shape)
