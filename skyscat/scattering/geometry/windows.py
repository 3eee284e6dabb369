"""Which multipoles each scale measures on the sphere.

A filter with weights w on pixels has, on an isotropic sky, the mean power
``sum(w[a] conj(w[b]) P_l(cos gamma[a, b]))`` for each unit of ``(2 l + 1) C_l / 4 pi``. A scale's
window is that of its wavelets, times that of each step of the way down, all from the stencils
that the transform itself applies.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.scattering.geometry.rings import rings_of
from skyscat.scattering.geometry.wavelets import down_weights, wavelet_weights
from skyscat.sphere import healpix

HIGHEST = 4 * healpix.MAX_NSIDE  # multipole

_SAMPLE = 384  # pixels whose stencils stand for all
_GOLDEN = (5**0.5 - 1) / 2
_BINS = 256  # of the distance between two taps


def window(
    ell: ArrayLike, nside: int, wavelet: str, kernel_size: int, orientations: int, scales: int
) -> Array:
    """Give ``[scale, len(ell)]``, such that mean S2 is ``window @ ((2 ell + 1) C_ell / 4 pi)``.

    S2 is the mean over orientations, and C_ell that of the map's values, so that it includes any
    beam and pixel window. Between whole multipoles the window is interpolated.

    Raises
    ------
    InputError
        If `ell` is not a list of multipoles from 0 to `HIGHEST`.

    """
    ell = np.atleast_1d(ell)
    if ell.ndim > 1 or ell.dtype.kind not in "iuf" or not ((ell >= 0) & (ell <= HIGHEST)).all():
        raise InputError(f"`ell=` must be a list of multipoles from 0 to {HIGHEST}")
    highest = int(np.ceil(ell.max(initial=0)))
    whole = _windows(highest, nside, wavelet, kernel_size, orientations, scales)
    return np.array([np.interp(ell, np.arange(highest + 1), row) for row in whole])


class _Filters(NamedTuple):
    """The NESTED pixels ``[filter, tap]`` and real weights ``[filter, tap, output]`` of some pixels."""

    taps: Array
    weights: Array


@functools.lru_cache(maxsize=16)
def _windows(highest: int, nside: int, wavelet: str, size: int, orientations: int, scales: int) -> Array:
    """Give ``[scale, l]`` for every multipole up to the `highest`."""
    doubled = size > 3
    finest = 2 * nside if doubled else nside

    def power(filters: _Filters, scale: int) -> Array:
        """Give the window of filters on the grid of a scale. The finest may be the map, doubled."""
        if scale == 0 and doubled:
            return _mean_power(_before_doubling(filters, finest, wavelet), nside, highest)
        return _mean_power(filters, finest >> scale, highest)

    windows, way_down = [], np.ones(highest + 1)
    for scale in range(scales):
        side = finest >> scale
        if scale:
            taps, weights = down_weights(2 * side, healpix.ring_to_nest(side, _sample(side)), wavelet)
            way_down = way_down * power(_Filters(taps, weights[..., None]), scale - 1)
        wavelets = _wavelets(side, wavelet, size, orientations, scale)
        windows.append(way_down * power(wavelets, scale) / orientations)
    return np.array(windows)


def _sample(nside: int) -> Array:
    """Choose RING pixels that are spread evenly over the sphere."""
    if healpix.count(nside) <= _SAMPLE:
        return np.arange(healpix.count(nside))
    strata = np.arange(_SAMPLE)
    within = strata * _GOLDEN % 1  # so that they do not line up with the grid
    return ((strata + within) / _SAMPLE * healpix.count(nside)).astype(np.int64)


def _wavelets(nside: int, wavelet: str, size: int, orientations: int, scale: int) -> _Filters:
    """Give the real and imaginary parts of every orientation's wavelet, at a sample of pixels."""
    rings = rings_of(nside)
    places = rings.locate(_sample(nside))
    _, taps, weights = wavelet_weights(rings, *places, wavelet, size, orientations, "float64", scale)
    return _Filters(healpix.ring_to_nest(nside, taps), weights)


def _before_doubling(fine: _Filters, nside: int, wavelet: str) -> _Filters:
    """Turn filters of a doubled map, of that nside, into filters of the map itself."""
    near = [np.setdiff1d(np.c_[own, healpix.neighbours(nside // 2, own)], -1) for own in fine.taps // 4]
    shape = len(near), max(map(len, near))
    coarse = _Filters(np.zeros(shape, int), np.zeros((*shape, fine.weights.shape[-1])))
    for row, (pixels, taps, weights) in enumerate(zip(near, *fine, strict=True)):
        children, down = down_weights(nside, pixels, wavelet)
        shares = ((children == taps[:, None, None]) * down).sum(axis=-1)
        coarse.taps[row] = np.resize(pixels, shape[1])  # the repeats have no weight
        coarse.weights[row, : len(pixels)] = (shares / shares.sum(axis=1, keepdims=True)).T @ weights
    return coarse


def _mean_power(filters: _Filters, nside: int, highest: int) -> Array:
    """Give ``[l]``: the power of the filters at each multipole, summed over outputs and averaged."""
    a, b = np.triu_indices(filters.taps.shape[1])
    square = np.ravel(sum((axis[a] - axis[b]) ** 2 for axis in healpix.vectors(nside, filters.taps).T))
    product = np.ravel(((filters.weights @ filters.weights.mT)[:, a, b] * np.where(a == b, 1, 2)).T)

    # Each pair of taps is shared between two bins so as to keep its squared chord. That keeps the
    # window's fall towards low multipoles, where the products all but cancel.
    bins = square.max() * np.linspace(0, 1, _BINS + 1) ** 2
    below = np.sqrt(square / bins[1]).astype(int)
    share = (square / bins[1] - below**2) / (2 * below + 1)
    binned = np.bincount(below, product * (1 - share), _BINS + 2)
    binned += np.bincount(below + 1, product * share, _BINS + 2)
    legendre = np.polynomial.legendre.legvander(1 - bins / 2, highest)
    return np.asarray(binned[:-1] @ legendre).clip(0) / len(filters.taps)
