"""A `Field` as the engines take it: the pairs of channels that are wanted, and flat batches of values."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array, same
from skyscat.maps.fields import Channel, Field
from skyscat.maps.missing import present_in
from skyscat.maps.pairs import Pair, channel_names
from skyscat.work.ranks import World
from skyscat.work.threads import blockwise

_MOST_CHANNELS = 6  # in one pass, which bounds its memory


class Batch(NamedTuple):
    """Fields and masks, each ``[item, pixel]``, and which of them make each result.

    Attributes
    ----------
    fields, spins, units
        One for each scalar, and two in a row for Q and U.
    picks
        For each of `fields`, then for `masks` if there are any, the item of each result.
    leading, shape
        The shape of the batch of results, and of one field.
    pixels
        The NESTED pixels of a partial sky, or None.
    pairs
        The positions in `fields` of each pair to measure. Those of Q and U stand for E and B.
    ranks
        Those that each have a part of the pixels.

    """

    fields: list[Array]
    spins: list[int]
    units: list[str | None]
    masks: Array | None
    picks: list[Array]
    leading: tuple[int, ...]
    shape: tuple[int, ...]
    nest: bool
    frame: str | None
    pixels: Array | None
    pairs: tuple[tuple[int, int], ...]
    ranks: World
    field: Field


def batch_of(field: Field, pairs: Sequence[Pair] = (), leading: tuple[int, ...] | None = None) -> Batch:
    """Flatten a field, under the least of its channels' weights.

    By default the pair is the first channel with the last, and the batch's shape is the field's.
    """
    grid, names = field.grid, list(channel_names(field.spins))
    leading = field.batch_shape if leading is None else leading
    owners = [channel for channel in field.channels for _ in channel.components]
    arrays = [values for channel in field.channels for values in channel.components]
    if masks := {id(c.weights): c.weights for c in field.channels if c.weights is not None}:
        arrays.append(functools.reduce(functools.partial(blockwise, np.minimum), masks.values()))
    batches = [array.shape[: -len(grid.shape)] for array in arrays]
    flat = [array.reshape(-1, math.prod(array.shape[-len(grid.shape) :])) for array in arrays]
    return Batch(
        fields=flat[: len(owners)],
        spins=[channel.spin for channel in owners],
        units=[channel.unit for channel in owners],
        masks=flat[-1] if masks else None,
        picks=[(np.arange(math.prod(b)).reshape(b) + np.zeros(leading, int)).ravel() for b in batches],
        leading=leading,
        shape=grid.shape,
        nest=grid.nest,
        frame=grid.frame,
        pixels=grid.pixels,
        pairs=tuple((names.index(a), names.index(b)) for a, b in pairs) or ((0, len(owners) - 1),),
        ranks=grid.ranks,
        field=field,
    )


def passes(field: Field, pairs: Sequence[Pair], *, apart: bool) -> Iterator[tuple[Field, list[Pair]]]:
    """Group the pairs that one pass of the cascade can take, and give each group the channels it needs.

    A pair is measured where both its channels were observed, so only pairs of one footprint go together.
    With `apart`, only those of the same fields do.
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
        wary = has_gaps and bool(field.channels[a].spin or field.channels[b].spin)  # as E and B must be
        groups.setdefault((footprint, wary, a // block, b // block), []).append(pair)
    for group in groups.values():
        needed = sorted({owners[name] for name in itertools.chain(*group)})
        yield Field(field.grid, tuple(field.channels[position] for position in needed)), group


def _masks_of(field: Field) -> list[frozenset[Hashable]]:
    """Give each channel a token for its weights and one for its missing values. Equal ones share a token."""
    ranks = field.grid.ranks
    weights, gaps = [channel.weights for channel in field.channels], [*map(_gaps, field.channels)]
    found: list[set[Hashable]] = [set() for _ in field.channels]
    for kind, arrays in (("weights", weights), ("gaps", gaps)):
        for tokens, own in zip(found, arrays, strict=True):
            first_alike = next(position for position, other in enumerate(arrays) if same(other, own))
            if ranks.any(own is not None):
                tokens.add((kind, *ranks.joined(np.array([first_alike])).tolist()))
    return [*map(frozenset, found)]


def _gaps(channel: Channel) -> Array | None:
    """Mark, in packed bits, the pixels that have weight but no value. None if there is none."""
    missing = ~blockwise(present_in, *channel.components)
    if channel.weights is not None:
        missing = missing & (channel.weights > 0)
    return np.packbits(missing, axis=-1) if missing.any() else None
