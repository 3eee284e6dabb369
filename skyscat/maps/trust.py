"""Trusting a pixel by its weight against its neighbours'.

A weight is an inverse variance. A faint pixel hardly counts in a mean, but the wavelets of its neighbours
read it in full, noise and all. So a pixel is hidden if its noise would outweigh that of half a block around
it: if its weight is under ``2 / n`` of the median in a block of n pixels. The blocks are those of a tree,
from 4 x 4 pixels upwards, so a wide region must be far fainter than a lone pixel before it is hidden, and a
deep field does not judge the sky beyond its rim. A pixel that outweighs half of its smallest block is not
believed either, and gets that block's median.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.maps.grid import Grid
from skyscat.maps.summary import pooled
from skyscat.sphere import healpix, resampling
from skyscat.work.ranks import ALONE, DEALT_NSIDE, World
from skyscat.work.threads import blockwise

_BLOCK = 16  # pixels in the smallest block: about as many as share a wavelet's energy
EVEN = _BLOCK / 2  # weights within this factor of each other are always left as they are
# Of the mean weight. All the fainter pixels together hold less than this share of the weight, which is
# about the precision of a sum in float32. They are what is left of zeros in a mask that was computed.
_NEGLIGIBLE = 1e-5
_SAMPLE = 10_000  # weights, which place a median to within 1% in rank


class _Level(NamedTuple):
    """One level of the tree, whose `weights` each stand for `size` pixels. A sphere may list its `pixels`."""

    weights: Array
    nside: int | None
    pixels: Array | None
    ranks: World
    size: int


def trusted(weights: Array, grid: Grid) -> Array:
    """Hide the pixels that are far fainter than those around them, and level those that are far heavier.

    `weights` may be a batch, and keeps its greatest weight. The result may be `weights` itself.
    """
    faintest, high = extremes(weights, grid.ranks)
    if EVEN * faintest >= high:
        return weights
    if weights.ndim > len(grid.shape):
        return np.stack([trusted(one, grid) for one in weights])
    nested = weights if grid.nest else healpix.reorder(weights, to_nest=True)
    floor = _floor(_Level(nested, grid.nside, grid.pixels, grid.ranks, 1))
    kept = blockwise(_judged, nested, floor)
    if (new_high := extremes(kept, grid.ranks)[1]) < high:
        kept = kept / new_high * high
    return kept if grid.nest else healpix.reorder(kept, to_nest=False)


def _judged(weights: Array, floor: Array) -> Array:
    median = EVEN * floor
    return np.asarray(np.where(weights > EVEN * median, median, weights) * (weights >= floor))


def levelled(weights: Array, ranks: World) -> Array:
    """Count every pixel of at least the median weight as whole, so that a deep field dims no other."""
    faintest, high = extremes(weights, ranks)
    if faintest >= high:
        return weights
    positive = weights[weights > 0]
    median = np.median(ranks.strided(positive, ranks.place(positive)[1] // _SAMPLE + 1))
    return blockwise(lambda block: np.minimum(block / median, 1), weights)


def extremes(weights: Array, ranks: World = ALONE) -> tuple[float, float]:
    """Give the least and the greatest of the weights that are not zero."""

    def of_block(block: Array) -> tuple[float, float]:
        high, is_positive = block.max(initial=0), block > 0
        is_binary = np.count_nonzero(block == high) == np.count_nonzero(is_positive)  # as most blocks are
        return (high or math.inf) if is_binary else block[is_positive].min(initial=math.inf), high

    faintest, high = pooled(of_block, ranks, weights.reshape(-1))
    return float(faintest.min()), float(high.max())


def _floor(level: _Level) -> Array:
    """Give the weight under which a pixel is hidden by the blocks above a level, at each place of it."""
    weights, nside, _, ranks, size = level
    is_finest = size == 1
    side = min(math.isqrt(_BLOCK) if is_finest else 2, nside or _BLOCK)
    if ranks.size > 1 and nside and nside < side * DEALT_NSIDE:  # a block would lie on several ranks
        span = ranks.span(healpix.count(nside))
        return _floor(level._replace(weights=ranks.joined(weights), ranks=ALONE))[span.start : span.stop]
    if not is_finest and (nside or weights.size) == 1:
        return np.zeros_like(weights)
    blocks, parents, spread = _blocks(level, side)
    medians = resampling.by_parents(_medians, blocks, blocks.shape[-1]).reshape(blocks.shape[:-1])
    size = _BLOCK if is_finest else size * blocks.shape[-1]
    above = _floor(_Level(medians, nside and nside // side, parents, ranks, size))
    floor = np.maximum(above, medians * (2 / size))
    if is_finest:  # whose medians no lone weight can move
        total, count = ranks.sum(np.array([medians.sum(dtype=float), np.count_nonzero(medians)])).tolist()
        floor = floor.clip(_NEGLIGIBLE * total / count)
    return spread(floor)


def _medians(blocks: Array) -> Array:
    """Give the lower median of the weights ``[block, pixel]`` that are not zero, or zero if there is none."""
    if (blocks == blocks.flat[0]).all():  # as inside and outside most footprints
        return blocks[:, 0]
    middle = blocks.shape[1] - 1 - np.count_nonzero(blocks, axis=1) // 2
    return np.asarray(np.sort(blocks)[np.arange(len(blocks)), middle])


def _blocks(level: _Level, side: int) -> tuple[Array, Array | None, Callable[[Array], Array]]:
    """Give ``[*block, pixel]``, the blocks' numbers if listed, and the way from blocks back to pixels."""
    weights, pixels = level.weights, level.pixels
    if pixels is not None:
        parents, places = np.unique(pixels // side**2, return_inverse=True)
        blocks = np.zeros((len(parents), side**2), weights.dtype)
        blocks[places, pixels % side**2] = weights
        return blocks, parents, lambda floor: floor[places]
    axes = range(weights.ndim)
    length = side**2 if weights.ndim == 1 else side  # NESTED squares are runs, as a series' blocks are
    counts = [math.ceil(n / length) for n in weights.shape]
    padding = [(0, -n % length) for n in weights.shape]
    padded = np.pad(weights, padding) if np.any(padding) else weights
    split = padded.reshape([n for count in counts for n in (count, length)])
    blocks = np.moveaxis(split, [2 * axis for axis in axes], axes).reshape(*counts, -1)

    def spread(floor: Array) -> Array:
        for axis in axes:
            floor = floor.repeat(length, axis)
        return floor[tuple(map(slice, weights.shape))]

    return blocks, None, spread
