"""The local power and extremes of a whitened sky, which are the same whatever the descriptor.

Whitening gives every mode an equal say. So the local power is the best estimator of a weak
modulation, and an extreme is nearly that of the matched filter for a spot.
"""

from collections.abc import Callable, Iterator

import numpy as np

from skyscat.arrays import Array, Arrays
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.sphere import harmonics, healpix

_PATCHES = 8  # the nside at which a dipole is smooth
_WHOLE_PIXELS = healpix.count(256)  # a small footprint is averaged down until its sphere has no more
_FLOOR = 0.01  # of the power of a white map with the same variance: fainter modes are mostly leakage


def limits(grid: Grid) -> Array:
    """Give the multipoles up to which a sky is looked at: 16, 23, 32 and so on, and all that it holds."""
    top = 3 * _nside(grid) - 1
    return np.r_[np.round(2 ** np.arange(4, np.log2(top) - 0.25, 0.5)), top].astype(int)


def measured(field: Field, cells: int) -> Arrays:
    """Give the weighted "power" and its "peak", ``[channel, limit, patch]``, and each patch's "area"."""
    whole = field.nested().degraded(_nside(field.grid)).whole()
    patches = max(cells, _PATCHES)
    found = [list(_by_limit(channel, limits(field.grid), patches)) for channel in whole.channels]
    power, peak = np.moveaxis(np.array(found), 2, 0)
    area = np.array([pooled(channel.footprint, patches) for channel in whole.channels])
    return {"power": power, "peak": peak, "area": area}


def extremes(power: Array, peak: Array, area: Array, cells: int) -> Array:
    """Give ``[sky, channel, limit, cell]``: the extreme of each cell, over the usual rms there."""
    usual = pooled(power.mean(axis=0), cells).clip(np.finfo(np.float32).tiny)
    return np.asarray(np.sqrt(pooled(peak, cells, np.max) * pooled(area, cells)[:, None] / usual))


def pooled(values: Array, nside: int, reduce: Callable[..., Array] = np.mean) -> Array:
    """Bring NESTED maps to another nside. Finer pixels repeat their parent."""
    count = healpix.count(nside)
    values = values.repeat(max(count // values.shape[-1], 1), axis=-1)
    return reduce(values.reshape(*values.shape[:-1], count, -1), axis=-1)


def _nside(grid: Grid) -> int:
    nside = grid.sphere_nside
    while healpix.count(nside) > max(_WHOLE_PIXELS, 4 * len(grid.held)):
        nside //= 2
    return nside


def _filled(values: Array, weights: Array) -> Array:
    """Give each hidden pixel the mean of the smallest block around it that has any weight."""
    nside = healpix.nside_of(len(weights))
    if weights.all() or nside == 1:
        return values
    sums, coarse = pooled(weights * values, nside // 2), pooled(weights, nside // 2)
    means = _filled(sums / np.where(coarse > 0, coarse, 1), coarse)
    return np.where(weights > 0, values, pooled(means, nside))


def _by_limit(channel: Channel, tops: Array, patches: int) -> Iterator[tuple[Array, Array]]:
    """Yield the power and the peak of the whitened field up to each multipole, in units of its variance."""
    weights = channel.footprint
    nside = healpix.nside_of(len(weights))
    values = np.where(weights > 0, channel.components, 0).astype(float)
    values = _filled(values - np.average(values, -1, weights, keepdims=True), weights)
    values = (values / (values.std() or 1)).squeeze().astype(np.float32)
    alm, l = harmonics.quadrature(values, tops[-1]), harmonics.degrees(tops[-1])
    spectrum = harmonics.cross_spectra(np.atleast_2d(alm), tops[-1]).trace(axis1=1, axis2=2)
    gains = np.r_[0, 0, (spectrum[2:] + _FLOOR * 4 * np.pi / len(weights)) ** -0.5].astype(np.float32)
    for top in tops:
        coarse = min(nside, 2 ** int(np.ceil(np.log2(top))))  # samples a peak within a few percent
        beyond = gains[-1] * (top == tops[-1])  # the last takes in what the pixels hold beyond any multipole
        white = harmonics.synthesis(alm[..., l <= top] * (gains[l[l <= top]] - beyond), coarse, top)
        white = np.atleast_2d(white + beyond * values if beyond else white)
        cover = pooled(weights, coarse)
        square = cover * (white**2).sum(axis=0)
        square /= square.mean() or 1
        yield pooled(cover * square, patches), pooled(square, patches, np.max)
