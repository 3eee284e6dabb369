"""From the arguments of a call to small groups of standardised fields that share a mask."""

import functools
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.baselines.support import Shape, Support
from skyscat.errors import InputError
from skyscat.io.skymap import SkyMap
from skyscat.masks import as_weights
from skyscat.missing import as_floats, is_missing

LEAST_SIDE = 4
_GROUP_PIXELS = 2**16  # small fields go together, to spread the cost of a call
_CACHED_PIXELS = 2**21


class Fields(NamedTuple):
    """The shapes of a batch and of one field, and each field with its mask or None."""

    leading: Shape
    shape: Shape
    items: Iterable[tuple[Array, Array | None]]


class Group(NamedTuple):
    """Fields ``[field, ...]`` of zero mean and unit deviation, zero where missing; and what they had."""

    values: Array
    mean: Array
    deviation: Array
    support: Support


def _array(data: Any, axes: int, what: str) -> Array:
    if isinstance(data, str | os.PathLike):
        raise InputError(f"{what} is a path; read it first, with read_field")
    if isinstance(data[0] if isinstance(data, list | tuple) and data else data, SkyMap):
        raise InputError(f"{what} is a HEALPix map, and this descriptor is for {axes}-D grids")
    values = as_floats(data)
    if values.ndim < axes or not values.size:
        raise InputError(
            f"{what} must have at least {axes} axes and some values, not the shape {values.shape}"
        )
    return values


def on_grid(field: Any, mask: Any, axes: int) -> Fields:
    """Check images or cubes and their masks, and broadcast their leading axes."""
    values = _array(field, axes, "the field")
    shape, weights = (
        values.shape[-axes:],
        None if mask is None else as_weights(_array(mask, axes, "the mask")),
    )
    if min(shape) < LEAST_SIDE:
        raise InputError(f"a field of shape {shape} is too small: each side needs {LEAST_SIDE} pixels")
    if weights is not None:
        mismatch = InputError(f"a mask of shape {weights.shape} does not fit a field of shape {values.shape}")
        if weights.shape[-axes:] != shape:
            raise mismatch
        try:
            values, weights = np.broadcast_arrays(values, weights)
        except ValueError:
            raise mismatch from None
    leading = values.shape[:-axes]
    return Fields(
        leading, shape, ((values[i], None if weights is None else weights[i]) for i in np.ndindex(leading))
    )


def _standardised(values: Array, weights: Array | None, name: str) -> tuple[Array, float, float]:
    known = values if weights is None else values[weights > 0]
    if not known.size:
        raise InputError(f"{name} has no pixels left: all are masked or missing")
    low, high = float(known.min()), float(known.max())
    if low == high:
        raise InputError(f"{name} is constant, so it has no structure to describe")
    # In the range 0 to 1, neither the units nor the zero level cost precision.
    result = np.subtract(values if weights is None else np.where(weights > 0, values, low), low, dtype=float)
    result /= high - low
    result -= (mean := np.average(result, weights=weights))
    result /= (deviation := math.sqrt(np.average(result * result, weights=weights)))
    if weights is not None:
        result[weights == 0] = 0
    return result, low + mean * (high - low), deviation * (high - low)


@functools.lru_cache(maxsize=4)
def _unmasked(shape: Shape, periodic: bool) -> Support:
    return Support(shape, None, periodic)


def groups(fields: Fields, periodic: bool) -> Iterator[Group]:
    """Go through a batch in order, holding few fields at once."""
    pixels, support = math.prod(fields.shape), None
    members: list[tuple[Array, float, float]] = []

    def release() -> Group:
        assert support is not None
        values, means, deviations = zip(*members, strict=True)
        members.clear()
        stacked = np.stack(values) if len(values) > 1 else values[0][None]
        return Group(stacked, np.array(means), np.array(deviations), support)

    for index, (values, mask) in enumerate(fields.items):
        weights, missing = None, is_missing(values)
        if missing.any() or (mask is not None and mask.min() < 1):
            weights = np.where(missing, 0, 1.0 if mask is None else mask).astype(float)
        if support is None or not _same(weights, support.weights):
            if members:
                yield release()
            shared = weights is None and pixels <= _CACHED_PIXELS
            support = (
                _unmasked(fields.shape, periodic) if shared else Support(fields.shape, weights, periodic)
            )
        members.append(_standardised(values, weights, f"field {index}" if fields.leading else "the field"))
        if (len(members) + 1) * pixels > _GROUP_PIXELS:
            yield release()
    if members:
        yield release()


def _same(one: Array | None, other: Array | None) -> bool:
    return one is other if one is None or other is None else np.array_equal(one, other)
