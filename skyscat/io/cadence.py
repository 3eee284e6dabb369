"""Putting the rows of a light curve on its even grid of times."""

import numpy as np

from skyscat import memory
from skyscat._typing import Array
from skyscat.errors import InputError

TIME_COLUMNS = ("CADENCENO", "TIME", "MJD", "JD", "BJD")  # in the order of preference
_JITTER = 0.25  # of a step
_DRIFT = 1e-3  # of a gap: barycentric time runs unevenly


def on_even_grid(values: Array, times: Array) -> Array:
    """Insert NaN for the steps that a table leaves out. A row without a time follows the one before."""
    rows = np.flatnonzero(~np.isnan(times))
    if len(rows) < 2:
        return values
    spans, listed = np.diff(times[rows].astype(float)), np.diff(rows)
    steps = spans / (np.quantile(spans / listed, 0.5, method="lower") or np.nan)
    whole = steps.round()
    if not ((abs(steps - whole) <= _JITTER + _DRIFT * whole) & (whole >= listed)).all():
        raise InputError("is not evenly spaced, as a series must be; bin it, or save the values alone")
    memory.require(3 * values.itemsize * whole.sum(), "filling its gaps", "split the table at the longest")
    absent = np.zeros(len(values), np.int64)
    absent[rows[1:]] = whole - listed
    series = np.full(len(values) + absent.sum(), np.nan, values.dtype)
    series[np.arange(len(values)) + absent.cumsum()] = values
    return series
