"""The ways in which a pixel can be marked as missing, and the weights that a mask gives."""

from typing import Any

import numpy as np

from skyscat import memory
from skyscat.arrays import Array, is_tensor
from skyscat.errors import InputError, remark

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


def as_floats(data: Any) -> Array:
    """Give float32 or float64 that hold `data` exactly, with NaN where it is a masked array's mask.

    The result may be `data` itself. A list of astropy quantities is brought to the first one's unit.
    """
    if is_tensor(data):
        raise InputError("tensors are not supported; pass a NumPy array, such as x.numpy()")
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
    values = np.asarray(array, np.float32 if np.can_cast(array.dtype, np.float32) else np.float64)
    hidden = getattr(array, "mask", False)
    return np.where(hidden, np.nan, values) if np.any(hidden) else values


def _stacked(items: Any) -> Array:
    if hasattr(first := items[0], "to_value"):
        if not all(hasattr(item, "to_value") and item.unit.is_equivalent(first.unit) for item in items):
            raise InputError(f"the quantities of a batch must all convert to {first.unit}")
        items = [item.to(first.unit) for item in items]
    return np.stack([as_floats(item) for item in items])


def with_nan(data: Any) -> Array:
    """Give one field as `as_floats` does, with NaN for every kind of missing value."""
    values = as_floats(data)
    if values.size and max(-values.min(), values.max()) < _LEAST_MARKER:  # false if there is a NaN
        return values
    missing = is_missing(values)
    if missing.any():
        values = np.where(missing, np.nan, values)
    altered = _altered_unseen(values)
    return values if altered is None else np.where(altered, np.nan, values)


def _sample(values: Array) -> Array:
    return values[:: len(values) // _SAMPLE + 1]


def _extremes(values: Array, axis: int | None = None) -> tuple[Array, Array]:
    """Give the least and the greatest of the values and of zero, passing over NaN."""
    return np.fmin.reduce(values, axis, initial=0), np.fmax.reduce(values, axis, initial=0)


def _altered_unseen(values: Array) -> Array | None:
    """Find UNSEEN that was rescaled, rounded, or mixed into its neighbours. None if there is none.

    In some units real values are as large as UNSEEN, so it is known by standing far from the data.
    """
    low, high = _extremes(values)
    sign, apart = (-1, _APART_BELOW) if -low > high else (1, _APART_ABOVE)
    marker = float(max(-low, high))
    if marker < _LEAST_MARKER:
        return None
    sizes = abs(values)
    data = sizes[(sizes > 0) & (sizes < marker / apart)]
    between = np.count_nonzero((sizes >= marker / apart) & (sizes < marker / apart**0.5))
    if data.size <= between:  # one population, in large units
        return None
    level = float(np.percentile(_sample(data), 90))
    # Interpolation leaves shares of the marker down to rounding, so cut well nearer to the data.
    return np.asarray(sign * values > level * (marker / level) ** 0.2)


def _has_run(zeros: Array) -> bool:
    """Tell whether `_RUN` zeros follow each other along some axis."""
    for axis in range(zeros.ndim):
        runs = np.moveaxis(zeros, axis, 0)
        for step in 2 ** np.arange(_RUN.bit_length() - 1):
            runs = runs[step:] & runs[:-step]
        if runs.any():
            return True
    return False


def _zeros_are_gaps(values: Array) -> bool:
    """Tell a continuous field whose exact zeros form a region, or lie far outside its values."""
    zeros = values == 0
    others = _sample(values[~zeros & ~np.isnan(values)])
    levels, counts = np.unique(others, return_counts=True)
    if len(levels) < _LEAST_LEVELS or counts.max() > max(_COMMONEST * len(others), 2):
        return False
    if abs(levels).max() < 2**23 and not (levels % 1).any():  # larger float32 are all whole
        return False
    return bool(abs(levels).min() > np.ptp(levels)) or _has_run(zeros)


def _zeros_are_chance(values: Array, visible: Array) -> bool:
    """Tell, at little cost, a field of both signs in which a few values happen to be zero."""
    count = np.count_nonzero(visible.flat[np.flatnonzero(values == 0)])
    sampled = slice(None, None, values.size // _SAMPLE + 1)
    low, high = _extremes(values.flat[sampled][visible.flat[sampled]])
    return bool(not count or (count < _RUN and low < 0 < high))


def without_fill(values: Array, seen: Array | None, axes: int, *, keep_zeros: bool) -> Array:
    """Put NaN where a survey has filled the gaps of fields ``[..., *shape]``, with UNSEEN or with zeros.

    `seen` has the weights, which broadcast against the fields. Only pixels that have weight are
    looked at. The result is `values` itself if nothing changes, and then may still hold UNSEEN.
    """
    memory.require(2 * values.size, f"a field of shape {values.shape}", "cut it into parts")  # to mark pixels
    leading = values.shape[:-axes]
    rows = values.reshape(-1, *values.shape[-axes:])
    flat = rows.reshape(len(rows), -1)
    low, high = _extremes(flat, axis=1)
    marked = np.maximum(-low, high) >= _LEAST_MARKER
    zeroed = np.zeros(len(rows), bool) if keep_zeros else (flat == 0).any(axis=1)
    if not (marked | zeroed).any():
        return values
    visible = (
        np.broadcast_to(True, values.shape) if seen is None else _seen_through_any(seen > 0, values.shape)
    )
    mended = values
    for index in np.ndindex(leading):
        row = np.ravel_multi_index(index, leading) if leading else 0
        if not marked[row] and (not zeroed[row] or _zeros_are_chance(values[index], visible[index])):
            continue
        field = values[index] if seen is None else np.where(visible[index], values[index], np.nan)
        field = with_nan(field) if marked[row] else field
        gaps = zeroed[row] and (field == 0).any() and _zeros_are_gaps(field)
        if gaps:
            remark("a region of exact zeros was taken as missing; `keep_zeros=True` keeps it as data")
            field = np.where(field == 0, np.nan, field)
        if gaps or marked[row]:
            mended = values.copy() if mended is values else mended
            mended[index] = field
    return mended


def _seen_through_any(seen: Array, shape: tuple[int, ...]) -> Array:
    """Give, in the `shape` of some fields, where any of the masks that each one meets shows it."""
    if seen.ndim > len(shape):
        seen = np.asarray(seen.any(axis=tuple(range(seen.ndim - len(shape)))))
    several = tuple(axis for axis in range(-seen.ndim, 0) if seen.shape[axis] > shape[axis])
    return np.broadcast_to(seen.any(axis=several, keepdims=True) if several else seen, shape)


def as_weights(mask: Array, axes: int | None = None) -> Array:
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
    low, high = mask.min(initial=0), mask.max(initial=0)
    if not -_LEAST_MARKER < low <= high < _LEAST_MARKER:
        mask = np.nan_to_num(with_nan(mask))
        low, high = mask.min(), mask.max()
    if low < -_OVERSHOOT * high:
        raise InputError(
            f"a mask must hold weights that are not negative, and this one runs from {low:.3g} to {high:.3g}"
        )
    if not high:
        return mask
    weights = mask if high == 1 else mask / high
    if not low and np.count_nonzero(weights > 0) == np.count_nonzero(weights > _NEGLIGIBLE):
        return weights
    positive = weights.clip(0)
    typical = np.square(positive).sum(dtype=float) / positive.sum(dtype=float)
    # A mask that rings below zero rings as far above it, over the pixels that it means to hide.
    return np.where(weights > max(_NEGLIGIBLE * typical, -low / high), weights, 0)
