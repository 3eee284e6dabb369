"""`Batch`, the one form in which maps reach an engine, and how a `Field` is cut into passes and batches."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.missing import present_in
from skyscat.maps.pairs import Pair, channel_names
from skyscat.scattering import summary
from skyscat.scattering.geometry.doubling import double
from skyscat.scattering.plan import Plan
from skyscat.scattering.summary import Moments
from skyscat.work.threads import blockwise

# In one pass. Each adds to every patch, so these bound the memory; they change no result.
_MOST_CHANNELS = 6
_MOST_WEIGHTINGS = 16


class Batch(NamedTuple):
    """Maps that go through the cascade together.

    Attributes
    ----------
    values, moments
        For each of the plan's components, ``[map, pixel]`` and its moments under the first weighting.
    weights
        ``[map or 1, weighting, pixel]``: zero wherever a component is missing. None for all ones.
        The *weightings* of a map are masks that hide the same pixels, and so share its filtering.
    places
        ``[map, weighting]``: where each result belongs in the flattened `batch_shape`.

    """

    plan: Plan
    values: list[Array]
    moments: list[Moments]
    weights: Array | None
    places: Array

    @classmethod
    def of(cls, plan: Plan, values: list[Array], weights: Array | None, places: Array) -> Self:
        """Take the moments of some maps."""
        first = None if weights is None else weights[:, 0]
        moments = [summary.moments(plan.grid, component, first) for component in values]
        for position in plan.stokes:  # an offset, or a gain of its own, in Q or U would mix E and B
            q, u = moments[position : position + 2]
            size = np.hypot.reduce([q.mean, q.deviation, u.mean, u.deviation]) / np.sqrt(2)
            q.mean[:] = u.mean[:] = 0
            q.deviation[:] = u.deviation[:] = size
        return cls(plan, values, moments, weights, places)

    @property
    def first_weights(self) -> Array | None:
        """``[map or 1, pixel]``: the first weighting."""
        return None if self.weights is None else self.weights[:, 0]

    def select(self, chosen: Array) -> "Batch":
        """Keep the maps for which `chosen` is true."""
        maps, weights = np.flatnonzero(chosen), self.weights
        if weights is not None and len(weights) > 1:
            weights = _rows(weights, maps)
        values = [_rows(component, maps) for component in self.values]
        moments = [Moments(*(moment[maps] for moment in each)) for each in self.moments]
        return Batch(self.plan, values, moments, weights, self.places[maps])

    def at_finest_scale(self) -> "Batch":
        """Double the resolution, if the finest scale has twice that of the field."""
        if not self.plan.settings.doubled:
            return self
        values = [double(component, self.first_weights, self.plan.geometry) for component in self.values]
        children = values[0].shape[-1] // self.values[0].shape[-1]
        weights = None if self.weights is None else self.weights.repeat(children, axis=-1)
        return Batch.of(self.plan, values, weights, self.places)


def standardising(moments: Moments) -> Array:
    """Give ``[map, 2]``: the offset and gain that make a map's mean 0 and its deviation 1."""
    each = list(zip(moments.mean.tolist(), moments.deviation.tolist(), moments.area.tolist(), strict=True))
    if any(area > 0 and not math.isfinite(deviation) for _, deviation, area in each):
        raise InputError("the values are too large to be squared in float64; divide them by a constant")
    return np.array([(mean, 1 / deviation) if deviation > 0 else (0.0, 0.0) for mean, deviation, _ in each])


def components_of(plan: Plan, field: Field) -> list[summary.Flattened]:
    """List the values of every channel."""
    components = [values for channel in field.channels for values in channel.components]
    return [summary.flattened(values, plan.grid, plan.batch_shape) for values in components]


def _least_weights(field: Field) -> Array | None:
    masks = {id(c.weights): c.weights for c in field.channels if c.weights is not None}
    return functools.reduce(functools.partial(blockwise, np.minimum), masks.values()) if masks else None


def batches(plan: Plan, field: Field, most: int, *, weightings: bool = False) -> Iterator[Batch]:
    """Cut a field into batches of at most `most` maps or, with `weightings`, of one map under several."""
    components = components_of(plan, field)
    weights = _least_weights(field)
    if weights is None and plan.grid.pixels is not None:  # the edge of a partial sky is a mask's
        weights = np.ones(len(plan.grid.pixels), plan.geometry.dtype)
    masks = None if weights is None else summary.flattened(weights, plan.grid, plan.batch_shape)

    results = np.arange(math.prod(plan.batch_shape))
    groups = [results[start : start + most, None] for start in range(0, len(results), most)]
    if weightings and masks and len(masks.maps) > 1:
        groups = _sharing_masks(components, masks) or groups
    for places in groups:
        values = [_rows(each.maps, each.chosen[places[:, 0]]) for each in components]
        if masks:
            index = masks.chosen[places]
            index = index[:1] if (index == index[0]).all() else index
            weights = _rows(masks.maps, index.ravel()).astype(plan.geometry.dtype, copy=False)
            weights = weights.reshape(*index.shape, -1)
        yield from _unmasked_apart(_without_missing(Batch.of(plan, values, weights, places)))


def _rows(array: Array, index: Array) -> Array:
    """Give ``array[index]``, without a copy if it can."""
    consecutive = len(index) == 1 or (np.diff(index) == 1).all()
    return array[index[0] : index[-1] + 1] if consecutive else array[index]


def _sharing_masks(components: list[summary.Flattened], masks: summary.Flattened) -> list[Array]:
    """Group the results of one map whose masks hide the same pixels. Give no groups if none do."""
    # A mask of ones is no mask, and shares with none.
    supports = [None if mask.min() == 1 else np.packbits(mask > 0).tobytes() for mask in masks.maps]
    groups: dict[Hashable, list[int]] = {}
    for result, mask in enumerate(masks.chosen):
        maps = tuple(each.chosen[result] for each in components)
        groups.setdefault((maps, supports[mask] or result), []).append(result)
    if len(groups) == len(masks.chosen):
        return []
    return [
        places[None]
        for members in groups.values()
        for places in np.array_split(members, math.ceil(len(members) / _MOST_WEIGHTINGS))
    ]


def _without_missing(batch: Batch) -> Batch:
    """Take the weight from every pixel that is missing in any component."""
    if not any(np.count_nonzero(moments.missing) for moments in batch.moments):
        return batch
    present = blockwise(present_in, *batch.values)[:, None]
    if (present[1:] == present[:1]).all():
        present = present[:1]
    if batch.weights is None:
        weights = present.astype(batch.plan.geometry.dtype)
    else:
        weights = blockwise(np.multiply, batch.weights, present)
    return Batch.of(batch.plan, batch.values, weights, batch.places)


def _unmasked_apart(batch: Batch) -> list[Batch]:
    """Drop the weights of the maps that lack nothing, so that no result depends on the rest of its batch."""
    if batch.weights is None or batch.weights.shape[1] > 1 or batch.plan.grid.pixels is not None:
        return [batch]
    whole = batch.moments[0].area == math.prod(batch.plan.grid.shape)
    if not whole.any():
        return [batch]
    unmasked = batch.select(whole)
    unmasked = Batch.of(batch.plan, unmasked.values, None, unmasked.places)
    return [unmasked] if whole.all() else [unmasked, batch.select(~whole)]


def passes(field: Field, pairs: Sequence[Pair], *, apart: bool = False) -> Iterator[tuple[Field, list[Pair]]]:
    """Group the pairs that one pass of the cascade can take, and give each group the channels it needs.

    A pair is measured where both its channels were observed, so only pairs of one footprint go together.
    With `apart`, only those of the same channels do.
    """
    positions = {name: position for position, name in enumerate(field.spins)}
    owners = {name: positions[owner] for name, owner in channel_names(field.spins).items()}
    masks = _masks_of(field) if len(pairs) > 1 else [frozenset[Hashable]()] * len(field.channels)
    block = len(field.channels) if len(field.channels) <= _MOST_CHANNELS else _MOST_CHANNELS // 2
    block = 1 if apart else block
    groups: dict[Hashable, list[Pair]] = {}
    for pair in pairs:
        a, b = sorted(owners[name] for name in pair)
        footprint = masks[a] | masks[b]
        has_gaps = bool(footprint) or field.grid.pixels is not None
        # The means of E and B keep farther from gaps than a scalar's.
        spin_at_gaps = has_gaps and bool(field.channels[a].spin or field.channels[b].spin)
        groups.setdefault((footprint, spin_at_gaps, a // block, b // block), []).append(pair)
    for group in groups.values():
        needed = sorted({owners[name] for name in itertools.chain(*group)})
        yield Field(field.grid, tuple(field.channels[position] for position in needed)), group


def _masks_of(field: Field) -> list[frozenset[Hashable]]:
    """Give each channel a token for its weights and one for its missing values. Equal ones share a token."""
    arrays = [*(channel.weights for channel in field.channels), *map(_gaps, field.channels)]
    tokens, count = summary.tokens(field.grid, arrays), len(field.channels)
    return [frozenset(own) - {None} for own in zip(tokens[:count], tokens[count:], strict=True)]


def _gaps(channel: Channel) -> Array | None:
    """Mark, in packed bits, the pixels that have weight but no value. None if there is none."""
    missing = ~blockwise(present_in, *channel.components)
    if channel.weights is not None:
        missing = missing & (channel.weights > 0)
    return np.packbits(missing, axis=-1) if missing.any() else None
