"""The ways in which a pixel can be marked as missing."""

from typing import Any

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError

UNSEEN = -1.6375e30
UNSEEN_SINGLE = float(np.float32(UNSEEN))
_ROUNDING = 1e-6


def is_missing(values: Array) -> Array:
    """Find NaN, infinity, and HEALPix's UNSEEN at either precision.

    UNSEEN is matched exactly: in some units, values near it are real.
    """
    missing: Array = ~np.isfinite(values)
    missing |= values == UNSEEN_SINGLE
    if values.dtype != np.float32:
        missing |= values == UNSEEN
    return missing


def as_floats(data: Any) -> Array:
    """Give float32 or float64 that hold `data` exactly, with NaN where it is a masked array's mask.

    The result may be `data` itself. A list of astropy quantities is brought to the first one's unit.
    """
    if type(data).__module__.partition(".")[0] == "torch":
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


def unit_of(data: Any) -> str | None:
    """Give the unit of an astropy quantity or column, or of the first of a list."""
    if isinstance(data, list | tuple):
        return unit_of(data[0]) if data else None
    return str(getattr(data, "unit", None) or "") or None


def as_weights(mask: Array) -> Array:
    """Check floating-point weights, and make the missing ones zero."""
    low, high = mask.min(initial=0), mask.max(initial=1)
    if low >= 0 and high <= 1:
        return mask
    mask = np.where(is_missing(mask), 0, mask)
    if mask.min() < -_ROUNDING or mask.max() > 1 + _ROUNDING:
        raise InputError(
            f"a mask must hold weights from 0 to 1, not from {mask.min():.3g} to {mask.max():.3g}"
        )
    return np.asarray(mask.clip(0, 1))


def with_nan(data: Any) -> Array:
    """Give `as_floats`, with NaN for every kind of missing value."""
    values = as_floats(data)
    missing = is_missing(values)
    return np.where(missing, np.nan, values) if missing.any() else values
