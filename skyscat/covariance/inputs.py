"""A `Field` as the engines take it: flat batches of values and weights."""

import math
from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.fields import CROSS, Field, as_field


class Batch(NamedTuple):
    """Fields and masks, each ``[item, pixel]``, and which of them make each result.

    Attributes
    ----------
    fields
        One array, or two for cross statistics.
    picks
        For each of `fields`, then for `masks` if there are any, the item of each result.
    leading, shape
        The shape of the batch of results, and of one field.

    """

    fields: list[Array]
    masks: Array | None
    picks: list[Array]
    leading: tuple[int, ...]
    shape: tuple[int, ...]
    nest: bool
    frame: str | None
    unit: str | None


def batch_of(field: Field) -> Batch:
    """Flatten one scalar channel, or the two of a cross."""
    if any(field.spins.values()) or len(field.channels) > 1 and tuple(field.spins) != CROSS:
        raise InputError("this takes one scalar field, or two for their cross")
    grid, leading = field.grid, field.batch_shape
    masks = {id(c.weights): c.weights for c in field.channels if c.weights is not None}.values()
    arrays = [channel.components[0] for channel in field.channels]
    if masks:
        arrays.append(np.minimum(*masks) if len(masks) > 1 else next(iter(masks)))
    batches = [array.shape[: -len(grid.shape)] for array in arrays]
    picks = [(np.arange(math.prod(b)).reshape(b) + np.zeros(leading, int)).ravel() for b in batches]
    flat = [array.reshape(-1, math.prod(grid.shape)) for array in arrays]
    first, last = field.channels[0].unit, field.channels[-1].unit
    unit = first if first == last else first and last and f"({first} {last})^(1/2)"
    count = len(field.channels)
    return Batch(
        flat[:count], flat[-1] if masks else None, picks, leading, grid.shape, grid.nest, grid.frame, unit
    )


def gather(geometry: str, data: list[Any], mask: Any, nest: bool | None, *, need_nest: bool) -> Batch:
    """Do `as_field` and `batch_of` for one field or two."""
    field = as_field(
        data[0] if len(data) == 1 else dict(zip(CROSS, data, strict=True)), geometry, mask=mask, nest=nest
    )
    return batch_of(field.whole().nested() if need_nest else field.whole())
