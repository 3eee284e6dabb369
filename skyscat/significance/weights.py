"""Weights that follow the sky itself, as observed galaxy counts follow the convergence.

They count a field's peaks for more than its voids, which skews it. Null skies get the weights but not
that tie, so any sky would fail.
"""

import numpy as np
from scipy import stats

from skyscat.arrays import Array
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.sphere import harmonics, healpix
from skyscat.sphere.resampling import scattered

_BLOCK = 16  # pixels, whose mean is taken out: on larger scales a Galactic cut or a depth may follow a sky
_CHANCE = 1e-3  # that weights which owe nothing to the sky are refused


def is_uneven(channel: Channel) -> bool:
    """Tell weights from a footprint."""
    weights = channel.footprint
    return bool(weights.min(where=weights > 0, initial=np.inf) < weights.max())


class Ties:
    """The correlation on small scales between a sky's uneven weights, and it or any other sky."""

    def __init__(self, sky: Field) -> None:
        self._spins = np.array([channel.spin for channel in sky.channels])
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
        """Tell whether the sky's `own` ties stand out among those of ``[null sky, channel]``.

        A scalar's counts only if it is positive, since a tapered mask rightly falls towards bright sources.
        """
        excess, count = own - nulls.mean(axis=0), len(nulls)
        limit = stats.t.isf(_CHANCE, count - 1) * np.sqrt(1 + 1 / count) * nulls.std(axis=0, ddof=1)
        return bool((np.where(self._spins, abs(excess), excess) > limit).any())


def _local(values: Array, pixels: Array) -> Array:
    """Take out the mean of each block of neighbouring pixels."""
    blocks = np.r_[0, np.cumsum(np.diff(pixels // _BLOCK) > 0)]
    return np.asarray(values - (np.bincount(blocks, values) / np.bincount(blocks))[blocks])


def _pattern(channel: Channel, grid: Grid) -> tuple[Array, Array]:
    """Give the observed pixels, and their weights' small scales: for a shear, the Q and U of such an E."""
    places = np.flatnonzero(channel.footprint)
    seen = places if grid.pixels is None else grid.pixels[places]
    local = _local(channel.footprint.ravel()[places], seen)
    if not channel.spin:
        return seen, local[None]
    nside = grid.sphere_nside
    alm = harmonics.quadrature(scattered(local.astype(np.float32), seen, nside, 0), 2 * nside)
    return seen, harmonics.synthesis(np.array([alm, 0 * alm]), nside, 2 * nside)[:, seen]
