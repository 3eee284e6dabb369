"""The gaps of a series, from the times or the cadence numbers beside it."""

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, about
from skyscat.io.stored import Stored
from skyscat.maps.missing import with_nan
from skyscat.work import memory

_TIMES = ("TIME", "MJD", "JD", "BJD", "BMJD", "BTJD", "BKJD", "HJD", "TIMES")  # in the order of preference
_COUNTER = "CADENCENO"
_JITTER = 0.25  # of a step: half the error at which a sample would be nearer to the next place
_DRIFT = 1e-3  # of a gap: ten times v/c of the Earth's orbit, by which barycentric time runs unevenly


def with_gaps(stored: Stored, name: str, values: Array) -> Array:
    """Insert NaN for the steps that a series leaves out, by the times or the cadence numbers beside it."""
    beside = {
        own.upper(): own
        for own in (*stored.coordinates, *stored.columns)
        if stored[own].size == len(values) and stored[own].dtype.kind in "iuf"
    }
    clock = next((beside[word] for word in _TIMES if word in beside), None)
    counter = beside.get(_COUNTER)
    if name in (clock, counter) or not (clock or counter):
        return values
    with about(f"column {clock or counter}"):
        times = with_nan(stored.read(clock)).ravel() if clock else np.full(len(values), np.nan)
        if counter:
            cadences = with_nan(stored.read(counter)).ravel()
            times = cadences if _keeps_time(cadences, times) else times
        return _on_even_grid(values, times)


def _keeps_time(cadences: Array, times: Array) -> bool:
    """Tell whether cadence numbers, which count a long gap exactly, agree with the times.

    Those of a stitched or cleaned light curve may only count its rows.
    """
    known = ~np.isnan(times + cadences)
    if known.sum() < 2:
        return bool(np.count_nonzero(~np.isnan(times)) < 2)
    counts, spans = np.diff(cadences[known].astype(float)), np.diff(times[known].astype(float))
    if (counts <= 0).any():
        return False
    step = np.median(spans / counts)
    rounding = np.spacing(abs(times[known]).max())  # of a Julian date in single precision, six hours
    return bool((abs(spans - counts * step) <= (_JITTER + _DRIFT * counts) * step + rounding).all())


def _on_even_grid(values: Array, times: Array) -> Array:
    """Insert NaN for the steps that are left out. A row without a time follows the one before."""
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
