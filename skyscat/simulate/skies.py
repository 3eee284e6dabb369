"""Seeded isotropic skies: lognormal ones, their Gaussian twins, and surrogates of a given map."""

import functools
import math
from typing import Any

import numpy as np

from skyscat import harmonics, healpix, memory
from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.io.skymap import SkyMap

MOST_CONTRAST = 100.0
MOST_SLOPE = 10.0


def check_sky(nside: int, slope: float, contrast: float) -> None:
    """Refuse parameters that cannot be simulated."""
    healpix.check_nside(nside)
    if not (abs(slope) <= MOST_SLOPE and 0 < contrast <= MOST_CONTRAST):
        raise InputError(
            f"the slope must be within {MOST_SLOPE:g} of zero and the contrast from 0 to {MOST_CONTRAST:g}"
        )
    memory.require(160 * healpix.count(nside), f"simulating nside {nside}", "use a lower resolution")


def _log_spectrum(nside: int, slope: float, contrast: float) -> Array:
    """Give C_l up to 3 nside - 1, a falling power law whose variance makes the contrast."""
    check_sky(nside, slope, contrast)
    l = np.arange(3 * nside)
    spectrum = np.r_[0, l[1:] ** -abs(float(slope))]
    return np.asarray(spectrum * math.log1p(contrast**2) / ((2 * l + 1) @ spectrum / (4 * np.pi)))


@functools.lru_cache(maxsize=16)
def _spectrum(nside: int, slope: float, contrast: float) -> Array:
    """Give the lognormal sky's own C_l, from its correlation function exp(xi) - 1.

    It goes on beyond the grid's band limit, since a map of point samples holds that power too.
    """
    logs = _log_spectrum(nside, slope, contrast)
    lmax = 2 * len(logs)
    correlation = harmonics.correlation(np.r_[logs, np.zeros(lmax + 1 - len(logs))])
    return harmonics.spectrum(np.expm1(correlation), lmax).clip(0)


def _realise(spectrum: Array, nside: int, seed: Any) -> Array:
    lmax = len(spectrum) - 1
    l = harmonics.degrees(lmax)
    alm = np.random.default_rng(seed).standard_normal(2 * len(l)).view(complex)
    alm[: lmax + 1] = alm[: lmax + 1].real * math.sqrt(2)
    alm *= np.sqrt(spectrum / 2)[l]
    return harmonics.synthesis(alm, nside, lmax)


def lognormal_sky(nside: int, *, slope: float = 2.5, contrast: float = 1.0, seed: Any = None) -> SkyMap:
    """Simulate a positive sky of mean 1, whose logarithm is Gaussian.

    Parameters
    ----------
    slope
        The logarithm has ``C_l`` proportional to ``l ** -abs(slope)``, for 1 <= l < 3 nside.
    contrast
        The deviation over the mean, in expectation.
    seed
        Anything that ``numpy.random.default_rng`` takes.

    """
    logs = _realise(_log_spectrum(nside, slope, contrast), nside, seed)
    return SkyMap(np.exp(logs - math.log1p(contrast**2) / 2), nest=True, frame="galactic")


def gaussian_sky(nside: int, *, slope: float = 2.5, contrast: float = 1.0, seed: Any = None) -> SkyMap:
    """Simulate a Gaussian sky with the mean and the power spectrum of `lognormal_sky`."""
    return SkyMap(1 + _realise(_spectrum(nside, slope, contrast), nside, seed), nest=True, frame="galactic")
