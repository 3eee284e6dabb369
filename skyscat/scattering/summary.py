"""What the scattering needs to know of a whole map: its moments, its outline, and a few of its pixels.

Ranks may each hold a part of the map. Every function here gives all of them the answer for the
whole, so its callers need not know. Only the cascade itself, in `sharing`, also deals with ranks.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array, Shape, same
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.maps.summary import pooled
from skyscat.scattering.geometry.base import Divisions, Geometry, count_regions, labels_of, region_labels
from skyscat.scattering.kernels import moments as kernels
from skyscat.work.ranks import ALONE
from skyscat.work.threads import blockwise, by_blocks


class Moments(NamedTuple):
    """Each map's weighted central moments, its total weight, and its pixels with weight but no value."""

    mean: Array
    deviation: Array
    third: Array
    area: Array
    missing: Array


def moments(grid: Grid, values: Array, weights: Array | None) -> Moments:
    """Give the moments of `values` ``[map, pixel]``, under `weights` ``[map or 1, pixel]``."""
    if weights is None:
        found = pooled(lambda block: kernels.moments(block, None), grid.ranks, values)
    else:
        found = pooled(kernels.moments, grid.ranks, values, weights)
    if found.shape[-1] == 1:
        return Moments(*found[..., 0].T)
    blocks = Moments(*found.swapaxes(0, 1))  # each [map, block]
    seen, area = blocks.area > 0, blocks.area.sum(axis=1)
    # About one block's mean, so that a constant map keeps a deviation of exactly zero.
    pivot = np.take_along_axis(blocks.mean, seen.argmax(axis=1)[:, None], axis=1)
    with np.errstate(invalid="ignore", over="ignore"):
        shares = blocks.area / area[:, None]
        shift = (shares * np.where(seen, blocks.mean - pivot, 0)).sum(axis=1, keepdims=True)
        offsets, variances = blocks.mean - pivot - shift, blocks.deviation**2
        second = np.sum(shares * (variances + offsets**2), axis=1, where=seen)
        third = np.sum(shares * (blocks.third + 3 * variances * offsets + offsets**3), axis=1, where=seen)
    deviation = np.where(area > 0, np.sqrt(second), np.nan)
    return Moments((pivot + shift).ravel(), deviation, third, area, blocks.missing.sum(axis=1))


class Flattened(NamedTuple):
    """`maps` ``[map, pixel]``, and which of them is `chosen` for each result of a batch."""

    maps: Array
    chosen: Array


def flattened(array: Array, grid: Grid, batch_shape: Shape) -> Flattened:
    """Flatten values or weights whose leading axes broadcast to a batch."""
    leading, own = array.shape[: -len(grid.shape)], array.shape[-len(grid.shape) :]
    maps = array.reshape(-1, math.prod(own))
    return Flattened(maps, (np.arange(len(maps)).reshape(leading) + np.zeros(batch_shape, int)).ravel())


def each_map(field: Field) -> list[tuple[Array, Array | None]]:
    """List the flat values and weights of each map in the batch of one scalar field."""
    (values,), weights = field.scalar.components, field.scalar.weights
    maps, chosen = flattened(values, field.grid, field.batch_shape)
    if weights is None:
        return [(maps[i], None) for i in chosen]
    masks, with_each = flattened(weights, field.grid, field.batch_shape)
    return [(maps[i], masks[k]) for i, k in zip(chosen, with_each, strict=True)]


def moments_of(field: Field) -> Moments:
    """Give the moments of one scalar field, each in the shape of its batch."""
    found = [
        moments(field.grid, values[None], None if weights is None else weights[None])
        for values, weights in each_map(field)
    ]
    return Moments(*(np.reshape(each, field.batch_shape) for each in zip(*found, strict=True)))


def regional_sums(
    grid: Grid, values: Array, weights: Array | None, centre: Array, geometry: Geometry, divisions: Divisions
) -> Array:
    """Give ``[map, region, 3]``: the sums of w, w d and w d^2, with d = values - centre[map]."""
    in_parts = grid.ranks.size > 1
    labels = labels_of(geometry, divisions, grid.span) if in_parts else region_labels(geometry, divisions)
    sums = kernels.regional_sums(values, weights, centre, labels, count_regions(geometry, divisions))
    return grid.ranks.sum(sums)


def outline(grid: Grid, array: Array, run: int, reduce: Callable[[Array], Array]) -> Array:
    """Give a number for each `run` of pixels: what `reduce` makes of ``array[..., run, pixel]``."""
    if run == 1:
        return grid.ranks.joined(array)
    found = by_blocks(lambda block: reduce(block.reshape(*block.shape[:-1], -1, run)), array)
    return grid.ranks.joined(np.concatenate(found, axis=-1))


def observed_pixels(field: Field) -> Array:
    """List the places, in the whole map or its list of pixels, at which one map has weight."""
    return field.grid.ranks.joined(field.grid.span.start + np.flatnonzero(field.footprint))


def sample(field: Field, count: int) -> Field:
    """Keep about `count` pixels of a whole sphere, at an odd step, which no NESTED pattern follows."""
    step = field.grid.shape[0] // count | 1
    return field.moved(lambda array, _: field.grid.ranks.strided(array, step), ranks=ALONE)


def selected(field: Field, places: Array, pixels: Array) -> Field:
    """Cut a whole sphere down to the NESTED `pixels`, in order, which lie at `places` in its arrays."""
    ranks, span = field.grid.ranks, field.grid.span
    if ranks.size > 1:
        places = places[(places >= span.start) & (places < span.stop)] - span.start

    def cut_down(array: Array, _: float) -> Array:
        return ranks.joined(blockwise(functools.partial(array.take, axis=-1), places))

    return field.moved(cut_down, pixels=pixels, nest=True, ranks=ALONE)


def readable(field: Field, places: Array) -> tuple[Field, Array]:
    """Give a field in which this rank can read some `places` of the whole, and where it finds them."""
    if field.grid.ranks.size == 1:
        return field, places
    pixels, positions = np.unique(places, return_inverse=True)
    return selected(field, pixels.astype(int), pixels), positions.astype(places.dtype)


def tokens(grid: Grid, arrays: list[Array | None]) -> list[Hashable]:
    """Give equal arrays the same token, and None to those that are None."""
    # An array is told by the first one that is like it, on each rank.
    firsts = [
        -1 if own is None else next(place for place, other in enumerate(arrays) if same(other, own))
        for own in arrays
    ]
    return [tuple(row) if max(row) >= 0 else None for row in grid.ranks.joined(np.c_[firsts]).tolist()]
