"""The weights that a mask gives: which of them count, and how they pass to other pixels of the sphere."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.maps.missing import without_markers
from skyscat.maps.summary import HUGE, pooled
from skyscat.sphere import healpix, resampling
from skyscat.sphere.resampling import Pixels
from skyscat.work.ranks import ALONE, World
from skyscat.work.threads import blockwise

# Of the typical weight. Such a pixel adds nothing to a mean, yet its neighbours' wavelets read it in full.
# The figure is chosen, not derived.
_NEGLIGIBLE = 1e-3
# Of the greatest weight. Cutting off a step's spectrum makes it ring 9% below zero, and up to 22% beside a
# strip so narrow that it becomes a sinc.
_OVERSHOOT = 0.25


class WeightSummary(NamedTuple):
    """One mask. If it holds a NaN, its range is infinite.

    Attributes
    ----------
    low, high
        The least and the greatest of the weights and of zero.
    faintest
        The least positive weight.
    total, square
        The sum of the positive weights, and of their squares.

    """

    low: float
    high: float
    faintest: float = math.inf
    total: float = 0.0
    square: float = 0.0

    @classmethod
    def of(cls, mask: Array, ranks: World = ALONE) -> "WeightSummary":
        """Summarise a mask, of which each of the `ranks` passes its part."""
        low, high, faintest, total, square = pooled(cls._of_block, ranks, mask.reshape(-1)).tolist()
        return cls(min(low), max(high), min(faintest), sum(total), sum(square))

    @classmethod
    def _of_block(cls, block: Array) -> "WeightSummary":
        low, high = float(block.min(initial=0)), float(block.max(initial=0))
        if math.isnan(low):
            return cls(-math.inf, math.inf)
        if not high:
            return cls(low, high)
        is_positive = block > 0
        count = np.count_nonzero(is_positive)
        if np.count_nonzero(block == high) == count:  # as in most blocks of most masks
            return cls(low, high, high, count * high, count * high * high)
        positive = block[is_positive]
        square = np.einsum("i,i", positive, positive, dtype=float)
        return cls(low, high, float(positive.min()), float(positive.sum(dtype=float)), float(square))


def as_weights(mask: Array, axes: int | None = None, ranks: World = ALONE) -> Array:
    """Scale each mask to a greatest weight of 1, with zero for missing and negligible weights.

    One mask has the last `axes` axes, by default all. The result may be `mask` itself.

    Raises
    ------
    InputError
        If a weight is more negative than smoothing can make it.

    """
    if axes is not None and mask.ndim > axes:
        each = [as_weights(one) for one in mask.reshape(-1, *mask.shape[-axes:])]
        return np.stack(each).reshape(mask.shape)
    summary = WeightSummary.of(mask, ranks)
    if max(-summary.low, summary.high) >= HUGE:
        mask = blockwise(np.nan_to_num, without_markers(mask, ranks))
        summary = WeightSummary.of(mask, ranks)
    floor = _greatest_that_hides(summary)
    if summary.low < 0 or summary.faintest <= floor:
        mask = blockwise(lambda block: np.where(block > floor, block, 0), mask)
    return mask if summary.high in (0, 1) else blockwise(lambda block: block / summary.high, mask)


def _greatest_that_hides(summary: WeightSummary) -> float:
    """Give the weight up to which a pixel counts as masked."""
    if summary.low < -_OVERSHOOT * summary.high:
        span = f"from {summary.low:.3g} to {summary.high:.3g}"
        raise InputError(f"a mask must hold weights that are not negative, and this one runs {span}")
    typical = summary.square / (summary.total or 1)
    # A mask that rings below zero rings as far above it, over the pixels that it means to hide.
    return max(_NEGLIGIBLE * typical, -summary.low)


def resampled_weights(mask: Pixels, nside: int, pixels: Array | range, first: int = 0) -> Array:
    """Give NESTED weights at some pixels of another nside. A mask that lists none begins at pixel `first`.

    A coarser pixel is masked if any part of it is, since its value holds what was masked.
    """
    if not isinstance(pixels, range):
        return resampling.at_pixels(
            lambda _, numbers: _of_children(_children(mask, nside, numbers)), pixels, mask.values.dtype
        )
    finer = mask.nside >= nside
    each = (max(mask.nside, nside) // min(mask.nside, nside)) ** 2
    if (listed := mask.numbers) is not None:
        near = np.unique(listed // each) if finer else resampling.runs(listed * each, (listed + 1) * each)
        return _on_range(lambda some: resampled_weights(mask, nside, some), near, pixels)
    if not finer:
        return resampling.at_pixels(
            lambda _, new: mask.values[new // each - first], pixels, mask.values.dtype
        )
    weights = mask.values[pixels.start * each - first : pixels.stop * each - first]
    return weights if each == 1 else resampling.by_parents(_of_children, weights, each)


def _of_children(weights: Array) -> Array:
    """Give the weights of coarse pixels, from those ``[pixel, child]`` of their parts."""
    return np.asarray(weights.mean(axis=1) * weights.all(axis=1))


def _children(mask: Pixels, nside: int, pixels: Array) -> Array:
    """Give ``[pixel, child]``: the weights within some pixels of `nside`, or the one weight around each."""
    parts = max(mask.nside // nside, 1) ** 2
    wanted = pixels[:, None] * parts // max(nside // mask.nside, 1) ** 2 + np.arange(parts)
    return healpix.looked_up(mask.values, mask.numbers, wanted, 0)


def _on_range(weigh: Callable[[Array], Array], near: Array, pixels: range) -> Array:
    """Give the weights of a range of pixels, of which only those that are `near` can have any."""
    near = near[(near >= pixels.start) & (near < pixels.stop)]
    found = weigh(near)
    weights = np.zeros(len(pixels), found.dtype)
    weights[near - pixels.start] = found
    return weights


def rotated_weights(mask: Pixels, nside: int, pixels: Array | range, turn: Array) -> Array:
    """Turn NESTED weights by a matrix, onto some pixels of any nside.

    Each takes the weight at its centre, or zero if a masked pixel's centre falls in it.
    """
    if mask.numbers is not None and isinstance(pixels, range):
        near = healpix.covering(mask.nside, mask.numbers, turn, nside)
        return _on_range(lambda some: rotated_weights(mask, nside, some, turn), near, pixels)
    coarser = min(mask.nside, nside)

    def at_centres(_: slice, numbers: Array) -> Array:
        sources = healpix.containing(coarser, healpix.vectors(nside, numbers) @ turn)
        return np.asarray(_children(mask, coarser, sources).mean(axis=1))

    weights = resampling.at_pixels(at_centres, pixels, mask.values.dtype)
    for holes in _holes(mask, nside, pixels, turn):
        hit = healpix.containing(nside, healpix.vectors(mask.nside, holes) @ turn.T)
        places = hit - pixels.start if isinstance(pixels, range) else healpix.places(pixels, hit)
        weights[places[(places >= 0) & (places < len(pixels))]] = 0
    return weights


def _holes(mask: Pixels, nside: int, pixels: Array | range, turn: Array) -> Iterator[Array]:
    """Yield blocks of the masked pixels that `turn` may bring into some pixels of `nside`."""
    if isinstance(pixels, range):
        for block in healpix.blocks(range(len(mask.values))):
            yield block.start + np.flatnonzero(mask.values[block.start : block.stop] == 0)
    elif len(pixels):
        near = healpix.covering(nside, pixels, turn.T, mask.nside)
        for run in healpix.blocks(range(len(near))):
            some = near[run.start : run.stop]
            yield some[healpix.looked_up(mask.values, mask.numbers, some, 0) == 0]
