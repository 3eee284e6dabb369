"""Bringing one channel of a sphere, with its weights, to a coarser nside or into another frame."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from skyscat.arrays import Array
from skyscat.maps.weights import rotated_weights
from skyscat.sphere import resampling
from skyscat.sphere.resampling import Pixels

if TYPE_CHECKING:
    from skyscat.maps.fields import Channel, Grid


def degraded(channel: "Channel", grid: "Grid", nside: int, weighted: bool) -> tuple["Channel", Array | None]:
    """Average a channel down, and give its new pixels."""
    components, pixels, own = channel.components, grid.pixels, grid.sphere_nside
    if channel.spin:
        q, u = components
        aligned = resampling.aligned_to_parents(q + 1j * u, pixels, own, nside, grid.span.start)
        components = aligned.real, aligned.imag
    means, parents = zip(*(resampling.averaged(part, pixels, own, nside) for part in components), strict=True)
    each = (own // nside) ** 2
    if not weighted:
        weights = None
    elif pixels is None:
        weights = resampling.by_parents(lambda children: children.mean(axis=1), channel.footprint, each)
    else:
        weights = np.add.reduceat(channel.footprint, np.searchsorted(pixels, parents[0] * each)) / each
    return dataclasses.replace(channel, components=means, weights=weights), parents[0]


def rotated(channel: "Channel", grid: "Grid", turn: Array) -> tuple["Channel", Array | None]:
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
