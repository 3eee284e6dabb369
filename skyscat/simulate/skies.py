"""Seeded isotropic skies of known statistics: lognormal ones, their Gaussian twins, bins and polarisation."""

import functools
import math

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, check_count
from skyscat.maps.pairs import MOST_CHANNELS
from skyscat.maps.skymap import SkyMap, Spin2
from skyscat.simulate.spectra import Seed, Spectra
from skyscat.sphere import harmonics, healpix
from skyscat.work import memory

# Both are far beyond any real sky, so a larger number is taken for a slip.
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


def _realise(spectrum: Array, nside: int, seed: Seed) -> Array:
    lmax = len(spectrum) - 1
    l = harmonics.degrees(lmax)
    alm = np.random.default_rng(seed).standard_normal(2 * len(l)).view(complex)
    alm[: lmax + 1] = alm[: lmax + 1].real * math.sqrt(2)
    alm *= np.sqrt(spectrum / 2)[l]
    return harmonics.synthesis(alm, nside, lmax)


def _exponential(logs: Array, contrast: float) -> SkyMap:
    """Give the sky of mean 1 whose logarithm departs from its own mean by `logs`."""
    return SkyMap(np.exp(logs - math.log1p(contrast**2) / 2), nest=True, frame="galactic")


def lognormal_sky(nside: int, *, slope: float = 2.5, contrast: float = 1.0, seed: Seed = None) -> SkyMap:
    """Simulate a positive sky of mean 1, whose logarithm is Gaussian.

    Parameters
    ----------
    nside
        The resolution.
    slope
        The logarithm has ``C_l`` proportional to ``l ** -abs(slope)``, for 1 <= l < 3 nside.
    contrast
        The deviation over the mean, in expectation.
    seed
        Anything that ``numpy.random.default_rng`` takes.

    Returns
    -------
    SkyMap
        It is labelled Galactic.

    Examples
    --------
    >>> sky = skyscat.simulate.lognormal_sky(32, slope=1, contrast=0.5, seed=0)
    >>> float(sky.values.std().round(1))
    0.5

    """
    return _exponential(_realise(_log_spectrum(nside, slope, contrast), nside, seed), contrast)


def gaussian_sky(nside: int, *, slope: float = 2.5, contrast: float = 1.0, seed: Seed = None) -> SkyMap:
    """Simulate a Gaussian sky with the mean and the power spectrum of `lognormal_sky`.

    Parameters
    ----------
    nside, slope, contrast, seed
        As for `lognormal_sky`.

    Returns
    -------
    SkyMap
        It is labelled Galactic.

    Examples
    --------
    >>> sky = skyscat.simulate.gaussian_sky(32, slope=1, contrast=0.5, seed=0)
    >>> float(sky.values.std().round(1))
    0.5

    """
    return SkyMap(1 + _realise(_spectrum(nside, slope, contrast), nside, seed), nest=True, frame="galactic")


def check_bins(bins: int, correlation: float) -> None:
    """Refuse bins that cannot be simulated."""
    check_count("`bins=`", bins, 1, MOST_CHANNELS)
    if not -1 <= correlation <= 1:
        raise InputError(f"`correlation=` must be from -1 to 1, not {correlation}")


def lognormal_bins(
    nside: int,
    bins: int = 3,
    *,
    correlation: float = 0.8,
    slope: float = 2.5,
    contrast: float = 1.0,
    seed: Seed = None,
) -> dict[str, SkyMap]:
    """Simulate correlated lognormal skies, like the redshift bins of a survey.

    Parameters
    ----------
    bins
        Their number.
    correlation
        That of the logarithms of two adjacent bins, at every scale. Bins n apart have its n-th power.
    nside, slope, contrast, seed
        As for `lognormal_sky`.

    Returns
    -------
    dict
        A `SkyMap` for each of "bin1", "bin2" and so on.

    Examples
    --------
    >>> bins = skyscat.simulate.lognormal_bins(32, 2, correlation=0.8, slope=1, seed=0)
    >>> float(np.corrcoef(np.log(bins["bin1"].values), np.log(bins["bin2"].values))[0, 1].round(1))
    0.8

    """
    check_bins(bins, correlation)
    spectrum = _log_spectrum(nside, slope, contrast)
    random = np.random.default_rng(seed)
    memory.require(8 * bins * healpix.count(nside), f"simulating {bins} bins", "use a lower resolution")
    skies = {}
    logs = _realise(spectrum, nside, random)
    for number in range(1, bins + 1):
        if number > 1:
            logs = correlation * logs + math.sqrt(1 - correlation**2) * _realise(spectrum, nside, random)
        skies[f"bin{number}"] = _exponential(logs, contrast)
    return skies


def polarised_sky(
    nside: int,
    *,
    slope: float = 2.5,
    contrast: float = 1.0,
    fraction: float = 0.1,
    b_over_e: float = 0.5,
    te: float = 0.35,
    gaussian: bool = False,
    seed: Seed = None,
) -> dict[str, SkyMap | Spin2]:
    """Simulate an intensity and its polarisation, like those of dust.

    Gaussian fields t, E and B are drawn with one slope. The intensity is the lognormal sky of t, and
    it multiplies their Q and U. That makes the polarisation sparse, and mixes some of E with B.

    Parameters
    ----------
    nside, slope, contrast, seed
        As for `lognormal_sky`.
    fraction
        The root mean square of the polarised share of the intensity.
    b_over_e
        The power of the Gaussian B over that of E.
    te
        The correlation coefficient of t and E.
    gaussian
        Give the Gaussian fields themselves, with an intensity of 1 + t. Their spectra are exact.

    Returns
    -------
    dict
        "T", a `SkyMap`, and "P", a `Spin2` in HEALPix's convention.

    Examples
    --------
    >>> sky = skyscat.simulate.polarised_sky(32, b_over_e=0.5, gaussian=True, seed=0)
    >>> c = skyscat.ScatCov(scales=1)(sky)
    >>> float((c["B"].S2.mean() / c["E"].S2.mean()).round(1))
    0.5

    """
    if not (0 < fraction < math.inf and 0 <= b_over_e < math.inf and -1 <= te <= 1):
        raise InputError("`fraction=` must be positive, `b_over_e=` zero or more, and `te=` from -1 to 1")
    logs = _log_spectrum(nside, slope, contrast)
    l = np.arange(len(logs))
    e = logs * (l >= 2)  # a field of spin 2 has no dipole
    e *= fraction**2 / (1 + b_over_e) / ((2 * l + 1) @ e / (4 * np.pi))
    power = np.zeros((len(l), 3, 3))
    power[:, [0, 1, 2], [0, 1, 2]] = np.c_[logs, e, b_over_e * e]
    power[:, 0, 1] = power[:, 1, 0] = te * np.sqrt(logs * e)
    random = np.random.default_rng(seed)
    normals = random.standard_normal((3, len(l) * (len(l) + 1)), np.float32)
    t, q, u = Spectra(power, np.zeros((3, 3)), (0, 2, 2)).draw(random, unit=normals).astype(float)
    intensity = _exponential(t, contrast)
    if gaussian:
        intensity = intensity.with_values(1 + t)
    else:
        q, u = q * intensity.values, u * intensity.values
    return {"T": intensity, "P": Spin2(intensity.with_values(q), intensity.with_values(u))}
