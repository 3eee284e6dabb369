"""What the rules for fill and for weights know of a map, however its pixels are shared out.

Each thread of each rank summarises its own blocks, and `pooled` hands every rank all the summaries. A rule
that looks only at a summary therefore decides alike on every rank.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Array
from skyscat.work.ranks import World
from skyscat.work.threads import by_blocks

HUGE = 1e17  # UNSEEN is larger still after a change of unit by 1e-12, the span from pico to none


def pooled(summarise: Callable[..., ArrayLike], ranks: World, *arrays: Array) -> Array:
    """Give ``[..., block]``: what `summarise` makes of each block of the last axis, on any of the ranks."""
    records = np.array(by_blocks(summarise, *arrays), float)
    return ranks.joined(records.transpose(*range(1, records.ndim), 0))


def huge_in(values: Array) -> float:
    """Give the value that lies furthest from zero if it is `HUGE`, and otherwise zero."""
    low, high = float(np.fmin.reduce(values, None, initial=0)), float(np.fmax.reduce(values, None, initial=0))
    furthest = low if -low > high else high
    return furthest if abs(furthest) >= HUGE else 0.0


def may_hold_fill(values: Array, weights: Array | None, ranks: World) -> bool:
    """Tell in one pass whether any of the maps ``[..., pixel]`` has a value that is huge or that repeats."""
    found = pooled(_screened, ranks, *(a for a in (values, weights) if a is not None))
    deepest, highest, zeros, repeats = found.reshape(4, -1).max(axis=1).tolist()
    if repeats or zeros > 1 or max(deepest, highest) >= HUGE:
        return True
    if found.shape[-1] == 1:
        return False
    low, high = -found[0], found[1]
    return found[2].sum(axis=-1).max() > 1 or _extremes_repeat(low, low.min(axis=-1), high, high.max(axis=-1))


def _screened(values: Array, weights: Array | None = None) -> Array:
    """Give ``[4, ...]``: each map's greatest -x and greatest x, its zeros, and whether any value repeats."""
    found = np.zeros((4, *values.shape[:-1]))
    if weights is not None and not weights.min():
        values = np.where(weights > 0, values, np.nan) if weights.max() else values[..., :0]
    low, high = np.fmin.reduce(values, -1, initial=np.inf), np.fmax.reduce(values, -1, initial=-np.inf)
    found[0], found[1] = -low, high
    if np.count_nonzero(zeros := values == 0):
        found[2] = zeros.sum(axis=-1)
    ties = values[..., 1:] == values[..., :-1]
    # A run of three, since rounding often makes two alike.
    has_run = np.count_nonzero(ties) > 1 and (ties[..., 1:] & ties[..., :-1]).any()
    found[3] = has_run or _extremes_repeat(values, low, values, high)
    return found


def _extremes_repeat(lows: Array, low: Array, highs: Array, high: Array) -> bool:
    count = np.count_nonzero(lows == low[..., None]) + np.count_nonzero(highs == high[..., None])
    return bool(count > 2 * np.count_nonzero(low <= high))
