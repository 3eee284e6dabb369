"""The way back from the door: new values on a `Field`'s grid, in the form that a user passed."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from skyscat.arrays import Array, like, namespace
from skyscat.io.xarray_reader import is_labelled
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.skymap import SkyMap, Spin2
from skyscat.pipeline import FieldLike, samples_of
from skyscat.sphere import healpix


def with_components(field: Field, rows: Iterable[Array]) -> Field:
    """Put `rows` in place of the components of all a field's channels, in their order."""
    remaining = iter(rows)
    return field.mapped(lambda channel: [next(remaining) for _ in channel.components])


def by_channel(field: Field, rows: Iterable[Any]) -> Any:
    """Group one row for each component as users do: alone, as a `Spin2`, or in a dict of those."""
    remaining = iter(rows)
    named = {
        channel.name: Spin2(next(remaining), next(remaining)) if channel.spin else next(remaining)
        for channel in field.channels
    }
    return named.get("", named)


def in_own_order(field: Field, values: Array) -> Array:
    """Bring an array or a tensor ``[..., pixel]`` from NESTED order to that of a field."""
    grid = field.grid
    if grid.nest or not grid.nside:
        return values
    return values[..., healpix.ring_to_nest(grid.nside, np.arange(values.shape[-1]))]


def as_given(given: FieldLike, field: Field, values: Array) -> Any:
    """Give values the type, the units and the ordering of what was `given`, which became `field`.

    `values` is ``[component, *shape]``, and on the sphere NESTED. A batch has one more axis
    in front. It gives a list, unless it is a batch of plain arrays or a `Field`.
    """
    grid = dataclasses.replace(field.grid, nest=True)
    if isinstance(given, Field):
        bare = tuple(Channel(c.name, c.components, unit=c.unit) for c in field.channels)
        return with_components(Field(grid, bare), np.moveaxis(values, -1 - len(grid.shape), 0))

    def dressed(row: Array, channel: Channel) -> Any:
        example = _first_map(given, channel.name)
        if grid.nside and (isinstance(example, SkyMap | str | os.PathLike) or is_labelled(example)):
            return SkyMap.on(grid, row, channel.unit)
        return like(in_own_order(field, row), example)

    channels = [channel for channel in field.channels for _ in channel.components]
    if values.ndim == 1 + len(grid.shape):
        return by_channel(field, map(dressed, values, channels))
    members = [as_given(given, field, member) for member in values]
    plain = not isinstance(members[0], SkyMap | Spin2 | Mapping)
    return namespace(members[0]).stack(members) if plain else members


def _first_map(given: object, name: str) -> object:
    """Find one map of a channel, among lists, dicts and `Spin2`."""
    if isinstance(given, Mapping):
        return _first_map(given[name], name)
    if isinstance(given, Spin2):
        return _first_map(given.q, name)
    items = samples_of(given)
    return _first_map(items[0], name) if items else given
