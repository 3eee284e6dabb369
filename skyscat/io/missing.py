"""The ways in which a pixel can be marked as missing."""

from typing import Any

import numpy as np

from skyscat._typing import Array
from skyscat.errors import InputError

UNSEEN = -1.6375e30
UNSEEN_SINGLE = float(np.float32(UNSEEN))


def is_missing(values: Array) -> Array:
    """Find NaN, infinity, and HEALPix's UNSEEN at either precision.

    UNSEEN is matched exactly: in some units, values near it are real.
    """
    missing: Array = ~np.isfinite(values) | (values == UNSEEN) | (values == UNSEEN_SINGLE)
    return missing


def as_floats(data: Any) -> Array:
    """Give float32 or float64 that hold `data` exactly, with NaN where it is a masked array's mask.

    The result may be `data` itself.
    """
    if type(data).__module__.partition(".")[0] == "torch":
        raise InputError("tensors are not supported; pass a NumPy array, such as x.numpy()")
    try:
        array = np.ma.asarray(data) if isinstance(data, list | tuple) else np.asanyarray(data)
    except ValueError:
        raise InputError("the fields of a batch must all have one shape") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"the values must be real numbers, not {array.dtype.name}")
    values = np.asarray(array, np.float32 if np.can_cast(array.dtype, np.float32) else np.float64)
    hidden = getattr(array, "mask", False)
    return np.where(hidden, np.nan, values) if np.any(hidden) else values


def with_nan(data: Any) -> Array:
    """Give `as_floats`, with NaN for every kind of missing value."""
    values = as_floats(data)
    missing = is_missing(values)
    return np.where(missing, np.nan, values) if missing.any() else values
