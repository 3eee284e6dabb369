"""The ways in which a pixel can be marked as missing, and the weights that a mask gives.

Where a function takes `ranks`, each of them passes its own part of one sky.
"""

import functools
from typing import Any

import numpy as np

from skyscat.arrays import Array, refuse_tensor
from skyscat.errors import InputError, remark
from skyscat.work import memory
from skyscat.work.ranks import ALONE, World
from skyscat.work.threads import blockwise, by_blocks

UNSEEN = -1.6375e30
UNSEEN_SINGLE = float(np.float32(UNSEEN))

_LEAST_MARKER = 1e17  # below UNSEEN in any unit down to 1e-12 of the map's own
# How far a marker must stand from the data. Real maps have bright sources, but no such deep pits.
_APART_BELOW, _APART_ABOVE = 1e6, 1e15
_SAMPLE = 1024  # values that tell a map's level and kind
_RUN = 8  # zeros in a row that make a region; a power of two
_LEAST_LEVELS = 16  # distinct values, without which a field is a pattern and its zeros are data
_COMMONEST = 0.02  # the share of one value above which a field holds counts, in whatever unit
_NEGLIGIBLE = 1e-3  # of the typical weight: such pixels add nothing to a mean, but feed their neighbours
_OVERSHOOT = 0.25  # of the greatest weight: ringing at a sharp edge stays within this below zero


def is_missing(values: Array) -> Array:
    """Find NaN, infinity, and HEALPix's UNSEEN at either precision."""
    missing: Array = ~np.isfinite(values)
    missing |= values == UNSEEN_SINGLE
    if values.dtype != np.float32:
        missing |= values == UNSEEN
    return missing


def present_in(*components: Array) -> Array:
    """Find the pixels that none of some arrays lacks."""
    return ~functools.reduce(np.logical_or, map(is_missing, components))


def where_seen(values: Array, weights: Array) -> Array:
    """Put NaN where there is no weight."""
    return np.where(weights > 0, values, np.nan)


def as_floats(data: Any) -> Array:
    """Give float32 or float64 that hold `data` exactly, with NaN where it is a masked array's mask.

    The result may be `data` itself. A list of astropy quantities is brought to the first one's unit.
    """
    refuse_tensor(data)
    try:
        if isinstance(data, list | tuple) and data and not np.isscalar(data[0]):
            return _stacked(data)
        array = np.ma.asarray(data) if isinstance(data, list | tuple) else np.asanyarray(data)
    except InputError:
        raise
    except ValueError:
        raise InputError("the fields of a batch must all have one shape") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"the values must be real numbers, not {array.dtype.name}")
    values, dtype = np.asarray(array), np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
    if values.dtype != dtype:
        values = blockwise(lambda block: block.astype(dtype), values.reshape(-1)).reshape(values.shape)
    hidden = getattr(array, "mask", False)
    return np.where(hidden, np.nan, values) if np.any(hidden) else values


def _stacked(items: Any) -> Array:
    if hasattr(first := items[0], "to_value"):
        if not all(hasattr(item, "to_value") and item.unit.is_equivalent(first.unit) for item in items):
            raise InputError(f"the quantities of a batch must all convert to {first.unit}")
        items = [item.to(first.unit) for item in items]
    return np.stack([as_floats(item) for item in items])


def with_nan(data: Any, ranks: World = ALONE) -> Array:
    """Give one field as `as_floats` does, with NaN for every kind of missing value."""
    values = as_floats(data)
    flat = values.reshape(-1)
    if not ranks.any(any(by_blocks(may_hold_markers, flat))):
        return values
    flat = blockwise(lambda block: np.where(is_missing(block), np.nan, block), flat)
    return _without_altered_unseen(flat, ranks).reshape(values.shape)


def may_hold_markers(values: Array) -> bool:
    """Tell whether any value is infinite, or as large as UNSEEN may be."""
    return max(map(abs, _extremes(values))) >= _LEAST_MARKER


def _extremes(values: Array) -> tuple[float, float]:
    """Give the least and the greatest of the values and of zero, passing over NaN."""
    return float(np.fmin.reduce(values, None, initial=0)), float(np.fmax.reduce(values, None, initial=0))


def _pooled_extremes(extremes: list[tuple[float, float]], ranks: World) -> tuple[float, float]:
    """Join the extremes of the blocks of every rank."""
    lows, highs = zip(*extremes, strict=True)
    return -ranks.max(-min(lows)), ranks.max(max(highs))


def _count(flags: Array, ranks: World) -> int:
    return int(ranks.sum(np.array(np.count_nonzero(flags))))


def _sample(values: Array, ranks: World) -> Array:
    _, length = ranks.place(values)
    return ranks.strided(values, length // _SAMPLE + 1)


def _without_altered_unseen(values: Array, ranks: World) -> Array:
    """Put NaN for UNSEEN that was rescaled, rounded, or mixed into its neighbours.

    In some units real values are as large as UNSEEN, so it is known by standing far from the data.
    """
    low, high = _pooled_extremes(by_blocks(_extremes, values), ranks)
    sign, apart = (-1, _APART_BELOW) if -low > high else (1, _APART_ABOVE)
    marker = max(-low, high)
    if marker < _LEAST_MARKER:
        return values
    sizes = abs(values)
    is_data = (sizes > 0) & (sizes < marker / apart)
    is_between = (sizes >= marker / apart) & (sizes < marker / apart**0.5)
    if _count(is_data, ranks) <= _count(is_between, ranks):  # one population, in large units
        return values
    level = float(np.percentile(_sample(sizes[is_data], ranks), 90))
    # Interpolation leaves shares of the marker down to rounding, so cut well nearer to the data.
    return np.where(sign * values > level * (marker / level) ** 0.2, np.nan, values)


def _has_run(zeros: Array) -> bool:
    """Tell whether `_RUN` zeros follow each other along some axis."""
    for axis in range(zeros.ndim):
        runs = np.moveaxis(zeros, axis, 0)
        for step in 2 ** np.arange(_RUN.bit_length() - 1):
            runs = runs[step:] & runs[:-step]
        if runs.any():
            return True
    return False


def _zeros_are_gaps(values: Array, ranks: World) -> bool:
    """Tell a continuous field whose exact zeros form a region, or lie far outside its values."""
    zeros = values == 0
    if not ranks.any(zeros.any()):
        return False
    others = _sample(values[~zeros & ~np.isnan(values)], ranks)
    levels, counts = np.unique(others, return_counts=True)
    if len(levels) < _LEAST_LEVELS or counts.max() > max(_COMMONEST * len(others), 2):
        return False
    if abs(levels).max() < 2**23 and not (levels % 1).any():  # larger float32 are all whole
        return False
    return bool(abs(levels).min() > np.ptp(levels)) or ranks.any(_has_run(zeros))


def _scan_block(values: Array, weights: Array | None = None) -> tuple[bool, int, int]:
    if weights is not None and not weights.max():
        return False, 0, 0
    marked, is_zero = may_hold_markers(values), values == 0
    zeros = int(np.count_nonzero(is_zero))
    if weights is not None and (marked or zeros):
        return _scan_block(values[weights > 0])
    return marked, zeros, zeros and int(np.count_nonzero(is_zero[1:] & is_zero[:-1]))


def _scan(values: Array, weights: Array | None, ranks: World) -> tuple[bool, int, int]:
    """Tell whether the pixels that have weight may hold UNSEEN. Count their zeros, and those after a zero."""
    arrays = (values,) if weights is None else (values, weights)
    blocks = by_blocks(_scan_block, *(array.reshape(-1) for array in arrays))
    marked, zeros, repeats = ranks.sum(np.sum(blocks, axis=0))
    return bool(marked), int(zeros), int(repeats)


def _has_both_signs(values: Array, weights: Array | None, ranks: World) -> bool:
    sample = _sample(values.reshape(-1), ranks)
    if weights is not None:
        sample = sample[_sample(weights.reshape(-1), ranks) > 0]
    low, high = _extremes(sample)
    return low < 0 < high


def without_fill(
    values: Array, weights: Array | None, axes: int, *, keep_zeros: bool, ranks: World = ALONE
) -> Array:
    """Put NaN where a survey has filled the gaps of fields ``[..., *shape]``, with UNSEEN or with zeros.

    The `weights` broadcast against the fields. Only pixels that have weight are looked at. The result
    is `values` itself if nothing changes, and then may still hold UNSEEN.
    """
    memory.require(2 * values.size, f"a field of shape {values.shape}", "cut it into parts")  # to mark pixels
    if values.ndim > axes and not any(_scan(values, None, ranks)):  # a clean batch takes one pass
        return values
    if weights is not None:
        weights = _greatest_weights(weights, values.shape)
    mended = values
    for index in np.ndindex(values.shape[:-axes]):
        field, own = values[index], None if weights is None else weights[index]
        marked, zeros, repeats = _scan(field, own, ranks)
        zeroed = zeros > 0 and not keep_zeros
        no_run = zeros < _RUN or (axes == 1 and not repeats)
        by_chance = zeroed and no_run and _has_both_signs(field, own, ranks)
        if not marked and (by_chance or not zeroed):
            continue
        if own is not None:
            field = blockwise(where_seen, field, own)
        if marked:
            field = with_nan(field, ranks)
        if gaps := zeroed and _zeros_are_gaps(field, ranks):
            remark("a region of exact zeros was taken as missing; `keep_zeros=True` keeps it as data")
            field = np.where(field == 0, np.nan, field)
        if gaps or marked:
            mended = values.copy() if mended is values else mended
            mended[index] = field
    return mended


def _greatest_weights(weights: Array, shape: tuple[int, ...]) -> Array:
    """Give, in the `shape` of some fields, the greatest weight of the masks that each one meets."""
    if weights.ndim > len(shape):
        weights = np.asarray(weights.max(axis=tuple(range(weights.ndim - len(shape)))))
    several = tuple(axis for axis in range(-weights.ndim, 0) if weights.shape[axis] > shape[axis])
    return np.broadcast_to(weights.max(axis=several, keepdims=True) if several else weights, shape)


def _scan_weights(block: Array) -> tuple[float, float, float]:
    """Give the least and the greatest of some weights and of zero, and the least that is positive.

    A NaN makes the first two infinite.
    """
    low, high = float(block.min(initial=0)), float(block.max(initial=0))
    if not low <= high:
        return -np.inf, np.inf, 0
    if not high or np.count_nonzero(block == high) == np.count_nonzero(block > 0):
        return low, high, high or np.inf
    return low, high, float(block[block > 0].min())


def as_weights(mask: Array, axes: int | None = None, ranks: World = ALONE) -> Array:
    """Scale each mask to a greatest weight of 1, with zero for missing and negligible weights.

    One mask has the last `axes` axes, by default all. The result may be `mask` itself.

    Raises
    ------
    InputError
        If a weight is more negative than smoothing can make it.

    """
    if axes is not None and mask.ndim > axes:
        each = [as_weights(one) for one in mask.reshape(-1, *mask.shape[-axes:])]
        return np.stack(each).reshape(mask.shape)

    def extremes(weights: Array) -> tuple[float, float, float]:
        blocks = by_blocks(_scan_weights, weights.reshape(-1))
        faintest = -ranks.max(-min(block[2] for block in blocks))
        return *_pooled_extremes([block[:2] for block in blocks], ranks), faintest

    low, high, faintest = extremes(mask)
    if max(-low, high) >= _LEAST_MARKER:
        mask = blockwise(np.nan_to_num, with_nan(mask, ranks))
        low, high, faintest = extremes(mask)
    if low < -_OVERSHOOT * high:
        raise InputError(
            f"a mask must hold weights that are not negative, and this one runs from {low:.3g} to {high:.3g}"
        )
    if not high:
        return mask
    weights = mask if high == 1 else blockwise(lambda block: block / high, mask)
    if not low and faintest > _NEGLIGIBLE * high:
        return weights
    square, total = ranks.sum(np.sum(by_blocks(_positive_sums, weights.reshape(-1)), axis=0))
    # A mask that rings below zero rings as far above it, over the pixels that it means to hide.
    least = max(_NEGLIGIBLE * square / total, -low / high)
    return blockwise(lambda block: np.where(block > least, block, 0), weights)


def _positive_sums(weights: Array) -> tuple[float, float]:
    """Give the sum of the squares of the positive weights, and their sum."""
    positive = weights.clip(0)
    return float(np.square(positive).sum(dtype=float)), float(positive.sum(dtype=float))
