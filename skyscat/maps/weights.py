"""The weights that a mask gives: which of them are zero, and how they pass to other pixels of the sphere."""

from collections.abc import Callable, Iterator

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.maps.missing import without_markers
from skyscat.maps.summary import HUGE, pooled
from skyscat.sphere import healpix, resampling
from skyscat.sphere.resampling import Pixels
from skyscat.work.ranks import ALONE, World
from skyscat.work.threads import blockwise

# Of the greatest weight. Cutting off a step's spectrum makes it ring 9% below zero, and up to 22% beside a
# strip so narrow that it becomes a sinc.
_OVERSHOOT = 0.25
# Faint weights for each negative one. Ringing has about one, and the foot of each edge adds as many again.
_MOST_ABOVE = 4
_SAMPLES = 4  # along each side of a pixel, at which a finer mask is turned: edges then lie within 1/8 pixel


def as_weights(mask: Array, axes: int | None = None, ranks: World = ALONE) -> Array:
    """Scale each mask to a greatest weight of 1, with zero for missing weights and for ringing about zero.

    One mask has the last `axes` axes, by default all. The result may be `mask` itself.

    Raises
    ------
    InputError
        If a weight is more negative than smoothing can make it.

    """
    if axes is not None and mask.ndim > axes:
        each = [as_weights(one) for one in mask.reshape(-1, *mask.shape[-axes:])]
        return np.stack(each).reshape(mask.shape)
    low, high = _range_of(mask, ranks)
    if not max(-low, high) < HUGE:  # as with NaN
        mask = blockwise(np.nan_to_num, without_markers(mask, ranks))
        low, high = _range_of(mask, ranks)
    if low < -_OVERSHOOT * high:
        raise InputError(
            f"a mask must hold weights that are not negative, and this one runs from {low:.3g} to "
            f"{high:.3g}; set them to zero if they mark missing pixels"
        )
    if low < 0:
        floor = -low if _rings(mask, -low, ranks) else 0
        mask = blockwise(lambda block: np.where(block > floor, block, 0), mask)
    return mask if high in (0, 1) else blockwise(lambda block: block / high, mask)


def _range_of(mask: Array, ranks: World) -> tuple[float, float]:
    """Give the least and the greatest of the weights and of zero."""
    low, high = pooled(lambda block: (block.min(initial=0), block.max(initial=0)), ranks, mask.reshape(-1))
    return float(low.min()), float(high.max())


def _rings(mask: Array, depth: float, ranks: World) -> bool:
    """Tell ringing, which goes as far and as often above zero as below it, from a few stray weights."""

    def count(block: Array) -> Array:
        return np.array([np.count_nonzero(block < 0), np.count_nonzero((block > 0) & (block <= depth))])

    below, above = pooled(count, ranks, mask.reshape(-1)).sum(axis=1)
    return bool(above <= _MOST_ABOVE * below)


def resampled_weights(mask: Pixels, nside: int, pixels: Array | range, first: int = 0) -> Array:
    """Give NESTED weights at some pixels of another nside. A mask that lists none begins at pixel `first`.

    A coarser pixel has the mean weight of its parts: under a binary mask, the share that was observed.
    """
    if not isinstance(pixels, range):
        return resampling.at_pixels(lambda _, some: _within(mask, nside, some), pixels, mask.values.dtype)
    values, finer = mask.values, mask.nside >= nside
    each = (max(mask.nside, nside) // min(mask.nside, nside)) ** 2
    if (listed := mask.numbers) is not None:
        near = np.unique(listed // each) if finer else resampling.runs(listed * each, (listed + 1) * each)
        return _on_range(lambda some: resampled_weights(mask, nside, some), near, pixels)
    if not finer:
        return resampling.at_pixels(lambda _, new: values[new // each - first], pixels, values.dtype)
    weights = values[pixels.start * each - first : pixels.stop * each - first]
    return weights if each == 1 else resampling.by_parents(lambda parts: parts.mean(axis=1), weights, each)


def _within(mask: Pixels, nside: int, pixels: Array) -> Array:
    """Give the mean weight within some pixels of `nside`, or the one weight around each."""
    parts = max(mask.nside // nside, 1) ** 2
    wanted = pixels[:, None] * parts // max(nside // mask.nside, 1) ** 2 + np.arange(parts)
    return np.asarray(healpix.looked_up(mask.values, mask.numbers, wanted, 0).mean(axis=1))


def _on_range(weigh: Callable[[Array], Array], near: Array, pixels: range) -> Array:
    """Give the weights of a range of pixels, of which only those that are `near` can have any."""
    near = near[(near >= pixels.start) & (near < pixels.stop)]
    found = weigh(near)
    weights = np.zeros(len(pixels), found.dtype)
    weights[near - pixels.start] = found
    return weights


def rotated_weights(mask: Pixels, nside: int, pixels: Array | range, turn: Array) -> Array:
    """Turn NESTED weights by a matrix, onto some pixels of any nside.

    Each takes the weight at its centre, or zero if a masked pixel's centre falls in it. Of a finer mask it
    takes the mean at the centres of its parts.
    """
    if mask.numbers is not None and isinstance(pixels, range):
        near = healpix.covering(mask.nside, mask.numbers, turn, nside)
        return _on_range(lambda some: rotated_weights(mask, nside, some, turn), near, pixels)
    sampled = min(mask.nside, _SAMPLES * nside)
    parts = max(sampled // nside, 1)

    def at_centres(_: slice, numbers: Array) -> Array:
        centres = (healpix.vectors(nside * parts, numbers * parts**2 + part) for part in range(parts**2))
        sources = (healpix.containing(sampled, centre @ turn) for centre in centres)
        return np.asarray(np.mean([_within(mask, sampled, source) for source in sources], axis=0))

    weights = resampling.at_pixels(at_centres, pixels, mask.values.dtype)
    if mask.nside > nside:
        return weights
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
