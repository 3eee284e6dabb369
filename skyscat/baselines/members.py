"""The members of a batch, one at a time: standardised, and in groups that share their weights."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from skyscat.arrays import Array, Shape, as_numpy, cast, like, namespace, same, stack
from skyscat.baselines.support import Support
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.missing import present_in
from skyscat.maps.pairs import Pair, channel_names
from skyscat.scattering.batches import passes
from skyscat.sphere import gnomonic, healpix

_GROUP_PIXELS = 2**16  # small fields go together, to spread the cost of a call


class Member(NamedTuple):
    """The components of each field, by name; and the weights: zero where missing, or None if all are one."""

    components: dict[str, list[Array]]
    weights: Array | None


class Standardised(NamedTuple):
    """A field ``[component, ...]`` of zero mean and unit deviation, zero where missing; and what it had."""

    values: Array
    mean: float
    deviation: float


Maps: TypeAlias = dict[str, Standardised]  # the fields of one member, by name


class Group(NamedTuple):
    """Standardised scalars ``[field, ...]``, the means and deviations that they had, and their support."""

    values: Array
    mean: Array
    deviation: Array
    support: Support


def members(field: Field, batch_shape: Shape, cells: int | None = None) -> Iterator[Member]:
    """Go through a batch. With `cells`, yield each cell of a member as a sky that is masked elsewhere.

    That sky is turned about the pole until the cell is in the first quadrant, so that four share a mask.
    """

    def spread(values: Array) -> Array:
        return namespace(values).broadcast_to(values, (*batch_shape, *values.shape[-len(field.grid.shape) :]))

    batches = {channel.name: [*map(spread, _values(channel, field))] for channel in field.channels}
    arrays = [spread(values) for channel in field.channels for values in channel.components]
    masks = [spread(channel.weights) for channel in field.channels if channel.weights is not None]
    for index in np.ndindex(batch_shape):
        components = {name: [batch[index] for batch in own] for name, own in batches.items()}
        present = present_in(*(batch[index] for batch in arrays))
        weights = functools.reduce(np.minimum, [mask[index] for mask in masks], present)
        if not cells:
            yield Member(components, None if weights.min() == 1 else weights.astype(float))
            continue
        turned = [
            {name: [_turned_back(sky, turns) for sky in own] for name, own in components.items()}
            for turns in range(4)
        ]
        by_cell = weights.reshape(healpix.count(cells), -1)
        for cell, inside in enumerate(by_cell):
            twin, turns = gnomonic.unturned(cells, cell)
            own = np.zeros(by_cell.shape)
            own[twin] = inside
            yield Member(turned[turns], own.ravel())


def paired(
    field: Field, pairs: Sequence[Pair], cells: int | None = None
) -> Iterator[tuple[int, Maps, Array | None, list[Pair]]]:
    """Yield the place of each of the `members`, its maps, their weights, and the pairs that those make.

    A pair is measured where both its channels were observed, so a member comes once for each footprint.
    """
    owners = channel_names(field.spins)
    for needed, own_pairs in passes(field, pairs):
        for place, (components, weights) in enumerate(members(needed, field.batch_shape, cells)):
            maps = {name: one for name, own in components.items() if (one := standardised(own, weights))}
            if possible := [(a, b) for a, b in own_pairs if owners[a] in maps and owners[b] in maps]:
                yield place, maps, weights, possible


def _values(channel: Channel, field: Field) -> Sequence[Array]:
    """Give a channel's arrays or, if the field has any tensor, tensors of doubles on the processor."""
    if not field.tensors:
        return channel.components
    each = itertools.zip_longest(channel.components, channel.tensors)
    return [like(array if own is None else own, field.tensors[0]).cpu().double() for array, own in each]


def _turned_back(sky: Array, turns: int) -> Array:
    """Turn a NESTED sky westwards by quarter turns, which only exchange its base pixels."""
    return np.roll(sky.reshape(3, 4, -1), -turns, axis=1).ravel()


def standardised(components: Sequence[Array], weights: Array | None) -> Standardised | None:
    """Standardise a scalar, or Q and U. None if the field has no structure."""
    if weights is not None and not (present := weights > 0).all():
        found = (
            standardised([own[present] for own in components], weights[present]) if present.any() else None
        )
        if found is None:
            return None
        values = like(np.zeros((len(components), *weights.shape)), found.values)
        for row, known in enumerate(found.values):
            values[row][present] = known
        return found._replace(values=values)
    if len(components) == 1:
        return _standardised_scalar(*components, weights=weights)
    stokes = cast(stack(components), "float64")
    deviation = namespace(stokes).sqrt(_mean((stokes**2).mean(axis=0), weights))  # Q and U have no zero level
    return Standardised(stokes / deviation, 0.0, deviation) if deviation else None


def _standardised_scalar(values: Array, *, weights: Array | None) -> Standardised | None:
    low, high = float(as_numpy(values).min()), float(as_numpy(values).max())
    if low == high:
        return None
    # In the range 0 to 1, neither the units nor the zero level cost precision.
    result = values - np.float64(low)
    result /= high - low
    mean = _mean(result, weights)
    result -= mean
    deviation = namespace(result).sqrt(_mean(result * result, weights))
    return Standardised(result[None] / deviation, low + mean * (high - low), deviation * (high - low))


def _mean(values: Array, weights: Array | None) -> float:
    """Do as ``np.average``, whose checks cost more than the sums of a small image."""
    if weights is None:
        return values.sum() / math.prod(values.shape)
    return (values * like(weights, values)).sum() / weights.sum()


def groups(
    scalars: Iterable[Member], support_of: Callable[[Array | None], Support]
) -> Iterator[tuple[list[int], Group]]:
    """Group the members that have structure, holding few at once. Yields each group with its places."""
    support = None
    waiting: dict[int, Standardised] = {}

    def release() -> tuple[list[int], Group]:
        assert support is not None
        places = list(waiting)
        fields, means, deviations = zip(*map(waiting.pop, places), strict=True)
        stacked = namespace(fields[0]).concatenate(fields) if len(fields) > 1 else fields[0]
        return places, Group(stacked, stack(means), stack(deviations), support)

    for place, (components, weights) in enumerate(scalars):
        (scalar,) = components.values()
        if (found := standardised(scalar, weights)) is None:
            continue
        if support is None or not same(weights, support.weights):
            if waiting:
                yield release()
            support = support_of(weights)
        waiting[place] = found
        if (len(waiting) + 1) * math.prod(found.values.shape) > _GROUP_PIXELS:
            yield release()
    if waiting:
        yield release()
