"""The moments of maps whose pixels are shared among threads and ranks."""

import math

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.geometry.base import Geometry, region_labels
from skyscat.scattering.kernels.moments import moments, regional_sums
from skyscat.sphere.resampling import at_pixels
from skyscat.work.ranks import World
from skyscat.work.threads import by_blocks


def pooled_moments(values: Array, weights: Array | None, ranks: World) -> Array:
    """Give the `moments` of maps of which each of the `ranks` has a part."""
    blocks = by_blocks(moments, values, weights) if weights is not None else by_blocks(_unweighted, values)
    if len(blocks) == ranks.size == 1:
        return blocks[0]
    means, deviations, areas, unusable = ranks.joined(np.stack(blocks, axis=-1)).swapaxes(0, 1)
    seen, area = areas > 0, areas.sum(axis=1)
    # About one block's mean, so that a constant map keeps a deviation of exactly zero.
    pivot = np.take_along_axis(means, seen.argmax(axis=1)[:, None], axis=1)
    with np.errstate(invalid="ignore", over="ignore"):
        shares = areas / area[:, None]
        shift = (shares * np.where(seen, means - pivot, 0)).sum(axis=1, keepdims=True)
        squares = np.where(seen, deviations**2 + (means - pivot - shift) ** 2, 0)
        deviation = np.sqrt((shares * squares).sum(axis=1))
    return np.column_stack([pivot + shift, deviation, area, unusable.sum(axis=1)])


def _unweighted(values: Array) -> Array:
    return moments(values, None)


def pooled_regional_sums(
    values: Array, weights: Array | None, centre: Array, geometry: Geometry, divisions: int, ranks: World
) -> Array:
    """Give the `regional_sums` of maps of which each of the `ranks` has a part."""
    count = geometry.region_count(divisions)
    if ranks.size == 1:
        return regional_sums(values, weights, centre, region_labels(geometry, divisions), count)
    span, dtype = ranks.span(math.prod(geometry.shape(0))), np.min_scalar_type(max(count, 256))
    labels = at_pixels(lambda _, pixels: geometry.regions(0, pixels, divisions), span, dtype)
    return ranks.sum(regional_sums(values, weights, centre, labels, count))
