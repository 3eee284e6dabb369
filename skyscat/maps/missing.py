"""The values that mark a pixel as missing: NaN, infinity, and HEALPix's UNSEEN, even once it is altered."""

import functools

import numpy as np

from skyscat.arrays import Array, refuse_tensor
from skyscat.errors import InputError
from skyscat.maps.summary import huge_in, pooled
from skyscat.maps.units import converted, unit_of
from skyscat.work.ranks import ALONE, World
from skyscat.work.threads import blockwise

UNSEEN = -1.6375e30
UNSEEN_SINGLE = float(np.float32(UNSEEN))

# How many times the data's size a marker must be. They are chosen, not derived, and differ because real maps
# have very bright sources, but no pits as deep.
_APART_BELOW, _APART_ABOVE = 1e6, 1e15
# Interpolation leaves shares of a marker down to rounding, so the cut lies nearer to the data than to it:
# this share of the way, in logarithms, from the size that `_LEVEL` percent of the data stay below.
_CUT, _LEVEL = 0.2, 90
_SAMPLE = 1024  # values, which give that size well enough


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


def as_floats(data: object) -> Array:
    """Give float32 or float64 that hold `data` exactly, with NaN where it is a masked array's mask.

    The result may be `data` itself. A list of astropy quantities is brought to the first one's unit.
    """
    refuse_tensor(data)
    try:
        if isinstance(data, list | tuple) and data and not np.isscalar(data[0]):
            unit = unit_of(data)
            return np.stack([converted(as_floats(item), unit_of(item), unit) for item in data])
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
    hidden = getattr(array, "mask", np.False_)
    return np.where(hidden, np.nan, values) if hidden.any() else values


def with_nan(data: object, ranks: World = ALONE) -> Array:
    """Give one field, or a rank's part of it, as `as_floats` does, with NaN for every missing value."""
    values = as_floats(data)
    return without_markers(values, ranks) if pooled(huge_in, ranks, values.reshape(-1)).any() else values


def without_markers(values: Array, ranks: World = ALONE) -> Array:
    """Copy one field, or a rank's part of it, with NaN for infinity and UNSEEN."""
    flat = blockwise(lambda block: np.where(is_missing(block), np.nan, block), values.reshape(-1))
    if cut := _where_unseen_begins(flat, ranks):
        flat[flat < np.float64(cut) if cut < 0 else flat > np.float64(cut)] = np.nan
    return flat.reshape(values.shape)


def _where_unseen_begins(values: Array, ranks: World) -> float | None:
    """Give the value beyond which lies UNSEEN that was rescaled, rounded, or mixed into its neighbours.

    In some units real values are as large as UNSEEN, so it is known by the gulf between it and the data. The
    wings of a noiseless cloud span as wide a gulf, but fill it evenly.
    """
    huge = max(pooled(huge_in, ranks, values).tolist(), key=abs)
    if not huge:
        return None
    sizes, marker = abs(values), np.float64(abs(huge))
    bounds = marker / _APART_BELOW ** np.array([0.5, 1])
    near, beyond = ranks.sum(np.array([np.count_nonzero(sizes > bound) for bound in bounds]))
    if beyond - near > near / 2:
        return None
    apart = _APART_BELOW if huge < 0 else _APART_ABOVE
    lesser = sizes[(sizes > 0) & (sizes < marker / apart**0.5)]
    lesser = ranks.strided(lesser, ranks.place(lesser)[1] // _SAMPLE + 1).astype(float)
    data = lesser[lesser < marker / apart]
    if 2 * len(data) <= len(lesser):  # the gulf holds as many: they are one population, in large units
        return None
    level = np.percentile(data, _LEVEL)
    return float(np.copysign(level * (marker / level) ** _CUT, huge))
