"""Spherical harmonic transforms of NESTED maps, through ducc0."""

import math

import numpy as np
from ducc0 import sht

from skyscat import healpix
from skyscat.arrays import Array
from skyscat.parallel import thread_count

_ITERATIONS = 6


def degrees(lmax: int) -> Array:
    """Give the multipole l of each coefficient: m = 0 first, then m = 1, and so on."""
    return np.concatenate([np.arange(m, lmax + 1, dtype=np.int32) for m in range(lmax + 1)])


def synthesis(alm: Array, nside: int, lmax: int) -> Array:
    """Evaluate a real field at the pixel centres."""
    rings = healpix.ring_geometry(nside)
    values = sht.synthesis(alm=alm[None], lmax=lmax, spin=0, nthreads=thread_count(), **rings)
    return healpix.reorder(values[0], to_nest=True)


def analysis(values: Array, lmax: int) -> Array:
    """Fit coefficients to a full map by least squares."""
    rings = healpix.ring_geometry(healpix.nside_of(len(values)))
    ring = healpix.reorder(np.asarray(values, np.float64), to_nest=False)[None]
    fit = sht.pseudo_analysis(
        map=ring, lmax=lmax, spin=0, nthreads=thread_count(), maxiter=_ITERATIONS, epsilon=1e-6, **rings
    )
    return np.asarray(fit[0][0])


def smoothed(values: Array, fwhm: float) -> Array:
    """Convolve with a Gaussian beam of `fwhm` radians. NaN pixels are not read, and stay NaN.

    What the grid holds beyond its band limit is damped as the highest multipole is, so that a
    beam much smaller than a pixel leaves the map as it is.
    """
    nside, present = healpix.nside_of(len(values)), ~np.isnan(values)
    sigma = fwhm / math.sqrt(8 * math.log(2))
    lmax = min(3 * nside - 1, math.ceil(6 / sigma))
    l = np.arange(lmax + 1)
    beam = np.exp(-0.5 * l * (l + 1) * sigma**2)
    excess = (beam - beam[-1])[degrees(lmax)]

    def convolve(field: Array) -> Array:
        return np.asarray(beam[-1] * field + synthesis(excess * analysis(field, lmax), nside, lmax))

    level = values.mean(dtype=np.float64, where=present)
    result = convolve(np.where(present, values - level, 0))
    if not present.all():
        result /= np.where(present, convolve(present.astype(float)).clip(0.05), np.nan)
    return np.asarray(result + level)


def correlation(spectrum: Array) -> Array:
    """Give the correlation function of a spectrum C_l, at as many Gauss-Legendre nodes."""
    lmax = len(spectrum) - 1
    alm = spectrum * np.sqrt((2 * np.arange(lmax + 1) + 1) / (4 * np.pi))
    return np.asarray(
        sht.synthesis_2d(
            alm=alm[None] + 0j, lmax=lmax, mmax=0, spin=0, geometry="GL", ntheta=lmax + 1, nphi=1
        )[0, :, 0]
    )


def spectrum(correlation: Array, lmax: int) -> Array:
    """Undo `correlation`."""
    alm = sht.analysis_2d(map=correlation[None, :, None], lmax=lmax, mmax=0, spin=0, geometry="GL")[0].real
    return np.asarray(alm / np.sqrt((2 * np.arange(lmax + 1) + 1) / (4 * np.pi)))
