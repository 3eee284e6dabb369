"""Bringing one channel of a sphere, with its weights, to a coarser nside or into another frame."""

import dataclasses

import numpy as np

from skyscat.arrays import Array
from skyscat.maps.channel import Channel
from skyscat.maps.grid import Grid
from skyscat.maps.missing import where_seen
from skyscat.maps.trust import trusted
from skyscat.maps.weights import rotated_weights
from skyscat.sphere import healpix, resampling
from skyscat.sphere.resampling import Pixels
from skyscat.work.threads import blockwise

_REGION = 64  # new pixels that say how much of one is typically observed; fewer may hold only an edge
_MOST_REGIONS = 12 * 256**2  # so that their sums stay small for a footprint of any nside


def degraded(channel: Channel, grid: Grid, nside: int, weighted: bool, judges: bool) -> tuple[Channel, Grid]:
    """Average a channel down, as `Field.degraded` does, and give its new grid."""
    components, pixels, own = channel.components, grid.pixels, grid.sphere_nside
    if channel.spin:
        q, u = components
        aligned = resampling.aligned_to_parents(q + 1j * u, pixels, own, nside, grid.span.start)
        components = aligned.real, aligned.imag
    each = (own // nside) ** 2
    parents = None if pixels is None else grid.touched(healpix.count(nside))
    coarse = dataclasses.replace(grid, shape=(healpix.count(nside),), pixels=parents)
    if not weighted:
        means = tuple(resampling.averaged(part, pixels, own, nside)[0] for part in components)
        coarse = dataclasses.replace(coarse, averaged_from=max(own, grid.averaged_from))
        return dataclasses.replace(channel, components=means, weights=None), coarse

    def mean(values: Array) -> Array:
        return resampling.summed(values, pixels, each)[0] / each

    fine = channel.footprint
    norm = mean(fine)
    observed = norm if channel.weights is None else mean(fine > 0)
    # A pixel at an edge is an average of the wrong place. One among scattered holes is as good as any.
    size = max(_REGION, healpix.count(nside) // _MOST_REGIONS)
    regions = resampling.at_pixels(lambda _, numbers: numbers // size, coarse.held, int)
    sums = [np.bincount(regions, observed**power, healpix.count(nside) // size) for power in (1, 2)]
    area, squares = grid.ranks.sum(np.array(sums))
    is_inside = 2 * observed * area[regions] >= squares[regions]
    weights = np.where(is_inside, norm, 0).astype(fine.dtype)
    weights = trusted(weights, coarse) if judges else weights
    norm = where_seen(norm, weights)
    means = tuple(mean(blockwise(_weighted, part, fine)) / norm for part in components)
    return dataclasses.replace(channel, components=means, weights=weights), coarse


def _weighted(values: Array, weights: Array) -> Array:
    return np.asarray(np.where(weights > 0, values, 0) * weights)


def rotated(channel: Channel, grid: Grid, turn: Array) -> tuple[Channel, Array | None]:
    """Turn a channel, which may be a batch, and give its new pixels."""
    nside, weights = grid.sphere_nside, channel.weights
    values = channel.components[0] + 1j * channel.components[1] if channel.spin else channel.components[0]
    turned = [resampling.rotated(one, grid.pixels, nside, turn) for one in values.reshape(-1, len(grid.held))]
    maps, (pixels, *_) = zip(*turned, strict=True)
    values = np.reshape(maps, (*values.shape[:-1], -1))
    if weights is not None:
        wanted = grid.span if pixels is None else pixels
        weights = np.apply_along_axis(
            lambda one: rotated_weights(Pixels(one, grid.pixels, nside), nside, wanted, turn), -1, weights
        )
    components = (values.real, values.imag) if channel.spin else (values,)
    return dataclasses.replace(channel, components=components, weights=weights), pixels
