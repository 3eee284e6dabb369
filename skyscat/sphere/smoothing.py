"""Smoothing NESTED maps by a Gaussian: `smoothed` for data, and `blurred` for weights and variances.

A map is a scalar ``[pixel]``, or Q and U ``[2, pixel]``.
"""

import functools
import math

import numpy as np

from skyscat.arrays import Array
from skyscat.sphere import flatsky, harmonics, healpix, resampling

FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))

_REACH = 5  # deviations, at which a Gaussian has fallen to 4e-6
_FLAT_REACH = 0.2  # radians, within which a plane has the areas of the sphere to 1%
_LEAST_SHARE = 0.05  # of a beam on present pixels: dividing by less would blow up its ringing

_STENCIL = np.array([4, 1] * 4, np.float32) / 25  # the isotropic nine-point Laplacian, over 4
_MOST_VARIANCE = 0.4  # square pixels along an axis in one pass of that stencil: at 0.8 it is unstable
_FINEST = 2.1  # radians a pixel: the wavenumber of the finest wavelet
_NEGLIGIBLE = 1e-3  # of that stencil's square, which then damps the finest wavelet by under 1%


def _beam(sigma: float, lmax: int, spin: int) -> Array:
    """Give ``[l]``: the response of a Gaussian whose deviation is `sigma` radians."""
    l = np.arange(lmax + 1)
    return np.exp(-0.5 * (l * (l + 1) - spin**2).clip(0) * sigma**2)


def _band_limit(nside: int, sigma: float, spin: int) -> int:
    return max(min(3 * nside - 1, math.ceil(_REACH / sigma)), spin)


def _is_patch(pixels: Array, nside: int, sigma: float) -> bool:
    """Tell whether a partial sky is better smoothed on its own than within the whole sphere."""
    if resampling.worth_listing(len(pixels), nside):
        return True
    # The whole sphere takes about as long as the patch would in as many squares as a square has pixels.
    each = max(nside // flatsky.FLAT_NSIDE, 1) ** 2
    squares = np.count_nonzero(np.diff(pixels // each)) + 1
    return bool(squares < min(each, healpix.count(flatsky.FLAT_NSIDE) / 4) and _REACH * sigma < _FLAT_REACH)


def smoothed(
    values: Array,
    fwhm: float,
    pixels: Array | None = None,
    nside: int | None = None,
    *,
    roughly: bool = False,
) -> Array:
    """Convolve a map with a Gaussian beam. NaN pixels are not read, and stay NaN.

    What the grid holds beyond its band limit is damped as the highest multipole is, so that a beam
    much smaller than a pixel leaves the map as it is.

    Parameters
    ----------
    values
        A scalar, or Q and U.
    fwhm
        In radians.
    pixels, nside
        Those of a partial sky.
    roughly
        Average among neighbours, which suits a beam of a pixel or two, and takes no harmonic transform:
        a classifier trains on 12 cut skies of nside 64 in 0.5 s of one core, against 0.9 s.
        Q and U are not turned to each other's axes in that way. Only a partial sky, which is spared
        the whole one, is worth that error, so on a whole sky they are always smoothed exactly.

    """
    nside = nside or healpix.nside_of(values.shape[-1])
    sigma, spin = fwhm / FWHM_PER_SIGMA, harmonics.spin_of(values)
    if roughly and not (spin and pixels is None):
        variance = (sigma / healpix.resolution(nside)) ** 2
        rows = [_diffused(row, variance, pixels, nside) for row in np.atleast_2d(values)]
        return np.stack(rows) if spin else rows[0]
    if pixels is not None and not _is_patch(pixels, nside, sigma):
        whole = np.apply_along_axis(resampling.scattered, -1, values, pixels, nside)
        return smoothed(whole, fwhm)[..., pixels]
    lmax = _band_limit(nside, sigma, spin)

    def convolve(field: Array) -> Array:
        beam = _beam(sigma, lmax, harmonics.spin_of(field))
        excess = beam - beam[-1]
        if pixels is None:
            alm = harmonics.analysis(field, lmax)
            rest = harmonics.synthesis(excess[harmonics.degrees(lmax)] * alm, nside, lmax)
        else:
            rest = flatsky.filtered(field, pixels, nside, excess, _REACH * sigma)
        return np.asarray(beam[-1] * field + rest)

    present = ~np.isnan(np.atleast_2d(values)).any(axis=0)
    level = 0.0 if spin else values.mean(dtype=np.float64, where=present)
    result = convolve(np.where(present, values - level, 0))
    if pixels is not None or not present.all():
        result /= np.where(present, convolve(present.astype(float)).clip(_LEAST_SHARE), np.nan)
    return np.asarray(result + level)


def blurred(values: Array, sigma: float) -> Array:
    """Convolve a whole sky without gaps with a Gaussian whose deviation is `sigma` pixels, at least one.

    This is one transform each way in single precision, where `smoothed` iterates. It is a few
    percent off at the poles, which does not matter to a taper or a local variance. It saves a tenth of
    a separation at nside 32.
    """
    nside, spin = healpix.nside_of(values.shape[-1]), harmonics.spin_of(values)
    sigma *= healpix.resolution(nside)
    lmax = _band_limit(nside, sigma, spin)
    beam = _beam(sigma, lmax, spin).astype(np.float32)
    alm = harmonics.quadrature(values.astype(np.float32), lmax)
    return harmonics.synthesis(alm * beam[harmonics.degrees(lmax)], nside, lmax)


def _diffused(values: Array, variance: float, pixels: Array | None, nside: int) -> Array:
    """Move each pixel towards its neighbours, until a point has spread by `variance` along each axis."""
    present = ~np.isnan(values)
    if pixels is None:
        neighbours = _every_neighbour(nside)
    else:
        neighbours = healpix.neighbour_places(nside, pixels, np.arange(len(pixels)))

    def neighbourhood(array: Array) -> Array:
        padded = np.append(array, array.dtype.type(0))  # for the neighbour -1, which does not exist
        return np.asarray(
            sum(weight * padded.take(row) for weight, row in zip(_STENCIL, neighbours, strict=True))
        )

    weight = neighbourhood(present.astype(values.dtype))

    def laplacian(array: Array) -> Array:
        return np.asarray(present * (neighbourhood(array) - weight * array) * 4)

    passes = math.ceil(variance / _MOST_VARIANCE)
    step = variance / passes / 2
    # A stencil damps short waves less than a narrow Gaussian does. Its square makes up for that.
    response = 2 - 2 * math.cos(_FINEST)
    shortfall = (1 - step * response - math.exp(-step * _FINEST**2)) / response**2
    level = values.mean(where=present, dtype=float)
    result = np.where(present, values - values.dtype.type(level), 0)
    for _ in range(passes):
        curvature = laplacian(result)
        result += step * curvature
        if shortfall > _NEGLIGIBLE:
            result -= shortfall * laplacian(curvature)
    return np.where(present, result + level, np.nan)


@functools.lru_cache(maxsize=1)
def _every_neighbour(nside: int) -> Array:
    """Give ``[8, pixel]``, filled in blocks so that it is never held in 64 bits."""
    table = np.empty((8, healpix.count(nside)), np.int32)
    for block in healpix.blocks(range(healpix.count(nside))):
        table[:, block.start : block.stop] = healpix.neighbours(nside, np.arange(block.start, block.stop)).T
    return table
