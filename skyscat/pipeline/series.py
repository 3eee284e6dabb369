"""The gaps of a series, from the times beside it.

A *clock* is any column or coordinate that runs one way, whatever its name. Dates and a column TIME are
believed first, then real numbers, and last whole numbers, which may only count the rows.
"""

from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, listed
from skyscat.io.stored import Stored
from skyscat.maps.missing import with_nan
from skyscat.work import memory

_JITTER = 0.25  # of a step: half the error at which a sample would be nearer to the next place
_DRIFT = 1e-3  # of a gap: ten times v/c of the Earth's orbit, by which barycentric time runs unevenly
_ONE_WAY = 0.9  # of a clock's ticks, so that runs joined out of order are noticed; noise has a half
_STATED, _REAL, _WHOLE, _VAGUE = range(4)


class _Clock(NamedTuple):
    """A clock's rank, its worst error over that allowed, the rows that it times, and the rows' places."""

    rank: int
    error: float
    timed: Array
    places: Array


def with_gaps(stored: Stored, name: str, values: Array) -> Array:
    """Insert NaN along the last axis, for the steps that the clocks beside the column `name` leave out."""
    beside = [own for own in (*stored.coordinates, *stored.columns) if own != name]
    clocks = {own: clock for own in beside if (clock := _clock(stored, own, values.shape[-1]))}
    if not clocks:
        return values
    places = _believed(clocks).places
    shape = (*values.shape[:-1], int(places[-1]) + 1)
    memory.require(3 * values[..., :1].nbytes * shape[-1], "filling its gaps", "split it at the longest")
    series = np.full(shape, np.nan, values.dtype)
    series[..., places.astype(np.int64)] = values
    return series


def _believed(clocks: dict[str, _Clock]) -> _Clock:
    """Choose the steadiest clock of the first rank. A barycentric correction may run one way too."""
    first = min(clock.rank for clock in clocks.values())
    names = [name for name, clock in clocks.items() if clock.rank == first]
    even = [clocks[name] for name in names if clocks[name].error <= 1]
    if not even:
        advice = "sort and bin it, name the true times TIME, or save the values alone"
        raise InputError(f"column {listed(names)}: is not evenly spaced, as a series must be; {advice}")
    rows = np.flatnonzero(np.all([clock.timed for clock in even], axis=0))
    if len({(np.diff(clock.places[rows]) > np.diff(rows)).tobytes() for clock in even}) > 1:
        raise InputError(f"the columns {listed(names)} show different gaps; name the true times TIME")
    best = min(even, key=lambda clock: clock.error)
    for counter in clocks.values():  # cadence numbers count a long gap exactly
        agrees = np.allclose(np.diff(counter.places[rows]), np.diff(best.places[rows]), rtol=_DRIFT)
        if counter.rank == _WHOLE and counter.error <= 1 and agrees:
            return counter
    return best


def _clock(stored: Stored, name: str, count: int) -> _Clock | None:
    """Read a column as a clock, if it is one."""
    column = stored[name]
    is_real = column.dtype.kind == "f"
    is_split = is_real and column.shape == (count, 2)  # as FITS keeps astropy's Time: two parts, to be added
    if column.size != count and not is_split:
        return None
    times = None if is_real else _dates(column.part().ravel())
    is_stated = times is not None or name.upper() == "TIME" or " since " in (column.unit or "")
    if times is None and column.dtype.kind in "iuf":
        times = with_nan(stored.read(name)).reshape(count, -1).sum(axis=1, dtype=float)
    if times is None or len(rows := np.flatnonzero(~np.isnan(times))) < 2:
        return None
    spans, apart = np.diff(times[rows]), np.diff(rows)
    behind, ahead = sorted([np.mean(spans < 0), np.mean(spans > 0)])
    ticks = ahead > 0.5 and ahead >= _ONE_WAY * (ahead + behind)
    if not (ticks or is_stated):
        return None
    steps = spans / (np.quantile(spans / apart, 0.5, method="lower") or np.nan)
    steps /= np.mean(steps[steps.round() == 1].tolist() or 1)  # months differ in length
    whole, absent = steps.round(), np.zeros(count)
    error = np.max(abs(steps - whole) / (_JITTER + _DRIFT * whole)) if (whole >= apart).all() else np.inf
    absent[rows[1:]] = whole - apart  # a row without a time follows the one before
    rank = _STATED if is_stated else _REAL if is_real else _WHOLE
    if not (ticks or behind) or (rank == _WHOLE and (spans == 1).all()):
        rank = _VAGUE  # a Julian date in single precision, or the rows' own numbers
    return _Clock(rank, error, ~np.isnan(times), np.arange(count) + absent.cumsum())


def _dates(raw: Array) -> Array | None:
    """Turn NumPy's times, ISO text, or dates such as 20240131 or 202401 into numbers that run evenly."""
    if raw.dtype.kind in "Mm":
        return np.where(np.isnat(raw), np.nan, (raw - np.nanmin(raw)).astype(float))

    def seconds(text: str) -> float:
        day = f"{text}-01" if len(text) == len("2024-01") else text
        digits = "%Y%m%d%H%M%S"[: len(text) - 2] if len(text) in range(6, 15, 2) else "%Y%m"
        date = datetime.strptime(text, digits) if text.isdecimal() else datetime.fromisoformat(day)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()

    with suppress(ValueError):
        texts = (str(cell, "ascii") if isinstance(cell, bytes) else str(cell) for cell in raw)
        return np.array([seconds(text.strip()) if text.strip() else np.nan for text in texts])
    return None
