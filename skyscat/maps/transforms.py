"""Pointwise transforms that tame bright sources."""

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, check_choice

TRANSFORMS = ("log", "asinh", "rank")


def transformed(values: Array, transform: str | None) -> Array:
    """Transform one field, whose missing pixels are NaN and play no part.

    "log" is the natural logarithm. "asinh" is that of the departure from the median, in units of
    the median absolute departure. "rank" gives each value the Gaussian quantile of its rank.

    Raises
    ------
    InputError
        If "log" meets a value that is not positive.

    """
    if transform is None:
        return values
    check_choice("the transform", transform, TRANSFORMS)
    present = ~np.isnan(values)
    seen = values[present].astype(np.float64)
    result = np.full(values.shape, np.nan)
    if not seen.size:
        return result
    if transform == "log":
        if count := np.count_nonzero(seen <= 0):
            raise InputError(
                f"log needs positive values, and {count} are not; mask them or use asinh or rank"
            )
        np.log(seen, out=seen)
    elif transform == "asinh":
        seen -= np.median(seen)
        seen = np.arcsinh(seen / (np.median(abs(seen)) or abs(seen).mean() or 1))
    else:
        from scipy.special import ndtri

        _, level, counts = np.unique(seen, return_inverse=True, return_counts=True)
        seen = ndtri((counts.cumsum() - counts / 2) / len(seen))[level]
    result[present] = seen
    return result
