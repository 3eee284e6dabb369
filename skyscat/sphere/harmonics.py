"""Spherical harmonic transforms of NESTED maps, through ducc0.

A scalar is ``[pixel]``, with coefficients ``[n]``. A field of spin 2 is ``[2, pixel]``, Q and U in
healpy's convention, with coefficients ``[2, n]``, E and B.
"""

import functools
import itertools
import math

import numpy as np
from ducc0 import sht

from skyscat.arrays import Array
from skyscat.sphere import flatsky, healpix, resampling
from skyscat.work.threads import thread_count

_ITERATIONS = 6
_REACH = 5  # deviations of a beam, beyond which it has 4e-6 of its weight
_LEAST_SHARE = 0.05  # of a beam on present pixels: dividing by less would blow up its ringing


@functools.lru_cache(maxsize=4)
def degrees(lmax: int) -> Array:
    """Give the multipole l of each coefficient: m = 0 first, then m = 1, and so on."""
    multipoles = np.concatenate([np.arange(m, lmax + 1, dtype=np.int32) for m in range(lmax + 1)])
    multipoles.flags.writeable = False
    return multipoles


def _spin(array: Array) -> int:
    return 0 if array.ndim == 1 else 2


def synthesis(alm: Array, nside: int, lmax: int) -> Array:
    """Evaluate a real field at the pixel centres, in the precision of `alm`."""
    rings = healpix.ring_geometry(nside)
    values = sht.synthesis(
        alm=np.atleast_2d(alm), lmax=lmax, spin=_spin(alm), nthreads=thread_count(), **rings
    )
    return healpix.reorder(values.reshape(*alm.shape[:-1], -1), to_nest=True)


def quadrature(values: Array, lmax: int) -> Array:
    """Give the coefficients of a full map as sums over its pixels, in the precision of `values`."""
    pixels = values.shape[-1]
    rings = healpix.ring_geometry(healpix.nside_of(pixels))
    ring = np.atleast_2d(healpix.reorder(values, to_nest=False))
    alm = sht.adjoint_synthesis(map=ring, lmax=lmax, spin=_spin(values), nthreads=thread_count(), **rings)
    alm *= 4 * math.pi / pixels
    return np.asarray(alm.reshape(*values.shape[:-1], -1))


def analysis(values: Array, lmax: int) -> Array:
    """Fit coefficients to a full map by least squares."""
    rings = healpix.ring_geometry(healpix.nside_of(values.shape[-1]))
    ring = np.atleast_2d(healpix.reorder(np.asarray(values, np.float64), to_nest=False))
    alm, *_ = sht.pseudo_analysis(
        map=ring,
        lmax=lmax,
        spin=_spin(values),
        nthreads=thread_count(),
        maxiter=_ITERATIONS,
        epsilon=1e-6,
        **rings,
    )
    return np.asarray(alm.reshape(*values.shape[:-1], -1))


def cross_spectra(alm: Array, lmax: int) -> Array:
    """Give ``[l, channel, channel]``: the spectrum C_l of every pair in `alm` ``[channel, n]``."""
    multipoles = degrees(lmax)
    spectra = np.empty((lmax + 1, len(alm), len(alm)))
    for a, b in itertools.combinations_with_replacement(range(len(alm)), 2):
        power = (alm[a] * alm[b].conj()).real.astype(float)
        power[lmax + 1 :] *= 2  # each m > 0 stands for -m too
        spectra[:, a, b] = spectra[:, b, a] = np.bincount(multipoles, power)
    return np.asarray(spectra / (2 * np.arange(lmax + 1) + 1)[:, None, None])


def smoothed(values: Array, fwhm: float, pixels: Array | None = None, nside: int | None = None) -> Array:
    """Convolve a scalar, or Q and U, with a Gaussian beam of `fwhm` radians.

    NaN pixels are not read, and stay NaN. What the grid holds beyond its band limit is damped as the
    highest multipole is, so that a beam much smaller than a pixel leaves the map as it is.
    A partial sky comes with its `pixels` and its `nside`.
    """
    nside = nside or healpix.nside_of(values.shape[-1])
    if pixels is not None and not resampling.worth_listing(len(pixels), nside):
        whole = np.apply_along_axis(resampling.scattered, -1, values, pixels, nside)
        return smoothed(whole, fwhm)[..., pixels]
    present = ~np.isnan(np.atleast_2d(values)).any(axis=0)
    sigma = fwhm / math.sqrt(8 * math.log(2))
    lmax = max(min(3 * nside - 1, math.ceil(6 / sigma)), _spin(values))
    l = np.arange(lmax + 1)

    def convolve(field: Array) -> Array:
        beam = np.exp(-0.5 * (l * (l + 1) - _spin(field) ** 2).clip(0) * sigma**2)
        excess = beam - beam[-1]
        if pixels is None:
            rest = synthesis(excess[degrees(lmax)] * analysis(field, lmax), nside, lmax)
        else:
            rest = flatsky.filtered(field, pixels, nside, excess, _REACH * sigma)
        return np.asarray(beam[-1] * field + rest)

    level = 0.0 if _spin(values) else values.mean(dtype=np.float64, where=present)
    result = convolve(np.where(present, values - level, 0))
    if pixels is not None or not present.all():
        result /= np.where(present, convolve(present.astype(float)).clip(_LEAST_SHARE), np.nan)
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


def polarised_coupling(spectrum: Array, weights: Array, m: int, lmax: int) -> Array:
    """Give ``[2, l]``: the spectra that are seen when the correlation function of a spectrum is weighted.

    `weights` is given as `correlation` gives it. With ``m=0`` the spectrum is of a scalar and E, and the
    second row is zero. With ``m=2`` it is of E and E, and the second row is what turns into B and B.
    """
    top, grid = len(spectrum) - 1, {"mmax": m, "spin": 2, "geometry": "GL"}
    norm = np.sqrt(2 * np.arange(top + 1) + 1)
    alm = np.zeros((2, (m + 1) * (top + 1) - m * (m + 1) // 2), complex)
    alm[0, m - top - 1 :] = (spectrum * norm)[m:]  # at this m, spin harmonics are the Wigner d that we need
    field = sht.synthesis_2d(alm=alm, lmax=top, ntheta=top + 1, nphi=2 * m + 1, **grid)
    e, b = sht.analysis_2d(map=field * weights[:, None], lmax=lmax, **grid)[:, m - lmax - 1 :]
    return np.asarray(np.pad([e.real, abs(b.imag)], ((0, 0), (m, 0))) / norm[: lmax + 1])


def spectrum(correlation: Array, lmax: int) -> Array:
    """Undo `correlation`."""
    alm = sht.analysis_2d(map=correlation[None, :, None], lmax=lmax, mmax=0, spin=0, geometry="GL")[0].real
    return np.asarray(alm / np.sqrt((2 * np.arange(lmax + 1) + 1) / (4 * np.pi)))
