"""Weights that follow the sky itself, as observed galaxy counts follow the convergence.

They count a field's peaks for more than its voids, which skews it. Null skies get the weights but not
that tie, so any sky would fail. A mask or a smooth window may rightly follow the Galaxy or bright sources.
"""

import numpy as np
from scipy.special import stdtrit

from skyscat.arrays import Array
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.simulate.noise import CHECKER
from skyscat.sphere import harmonics, healpix
from skyscat.sphere.resampling import scattered

_BLOCK = 16  # pixels, whose mean is taken out: on larger scales a Galactic cut or a depth may follow a sky
_CHANCE = 1e-3  # that weights which owe nothing to the sky are refused
_ROUGH = 0.03  # of a weight, between neighbours: the shot noise of 500 galaxies. Tapers and hits have less


def is_uneven(channel: Channel) -> bool:
    """Tell weights from a footprint."""
    weights = channel.footprint
    return bool(weights.min(where=weights > 0, initial=np.inf) < weights.max())


def is_rough(channel: Channel, grid: Grid) -> bool:
    """Tell weights that mostly jump from pixel to pixel, as counts do, from a mask or a smooth window."""
    seen, weights = _observed(channel, grid)
    fours = _blocks(seen, 4)
    jumps, means = abs(np.bincount(fours, weights * CHECKER[seen % 4])), np.bincount(fours, weights / 4)
    return bool(np.median(jumps / means) > _ROUGH)


class Ties:
    """The correlation on small scales between a sky's uneven weights, and it or any other sky."""

    def __init__(self, sky: Field) -> None:
        self._patterns = {
            index: _pattern(channel, sky.grid)
            for index, channel in enumerate(sky.channels)
            if is_uneven(channel) and (sky.grid.nside or not channel.spin)
        }

    def of(self, field: Field) -> Array:
        """Give ``[channel]``, in units of the scatter that independent pixels would have."""
        ties = np.zeros(len(field.channels))
        for index, (seen, pattern) in self._patterns.items():
            parts = (part.ravel() for part in field.channels[index].components)
            values = (healpix.looked_up(part, field.grid.pixels, seen, np.nan) for part in parts)
            products = np.nan_to_num(pattern * [_local(part, seen) for part in values])
            ties[index] = products.sum() / (np.linalg.norm(products) or 1)
        return ties

    def stand_out(self, own: Array, nulls: Array) -> bool:
        """Tell whether the sky's `own` ties stand out among those of ``[null sky, channel]``."""
        excess, count = own - nulls.mean(axis=0), len(nulls)
        limit = stdtrit(count - 1, 1 - _CHANCE / 2) * np.sqrt(1 + 1 / count) * nulls.std(axis=0, ddof=1)
        return bool((abs(excess) > limit).any())


def _blocks(pixels: Array, size: int) -> Array:
    """Give the index of the block of neighbours that each of some sorted pixels lies in."""
    return np.r_[0, np.cumsum(np.diff(pixels // size) > 0)]


def _local(values: Array, pixels: Array) -> Array:
    """Take out the mean of each block of neighbouring pixels."""
    blocks = _blocks(pixels, _BLOCK)
    return np.asarray(values - (np.bincount(blocks, values) / np.bincount(blocks))[blocks])


def _observed(channel: Channel, grid: Grid) -> tuple[Array, Array]:
    """Give the pixels that have any weight, and their weights."""
    places = np.flatnonzero(channel.footprint)
    return places if grid.pixels is None else grid.pixels[places], channel.footprint.ravel()[places]


def _pattern(channel: Channel, grid: Grid) -> tuple[Array, Array]:
    """Give the observed pixels, and their weights' small scales: for a shear, the Q and U of such an E."""
    seen, weights = _observed(channel, grid)
    local = _local(weights, seen)
    if not channel.spin:
        return seen, local[None]
    nside = grid.sphere_nside
    alm = harmonics.quadrature(scattered(local.astype(np.float32), seen, nside, 0), 2 * nside)
    return seen, harmonics.synthesis(np.array([alm, 0 * alm]), nside, 2 * nside)[:, seen]
