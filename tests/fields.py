"""Fields, masks and comparisons that the tests of the transform share."""

import functools

import healpy as hp
import numpy as np
from scipy import special

from skyscat import disc_mask

SHAPES = {"healpix": (12 * 16**2,), "2d": (45, 62), "1d": (700,)}


def skewed(shape, seed=0):
    """Give a non-Gaussian field, so that no statistic vanishes."""
    return np.exp(0.7 * np.random.default_rng(seed).standard_normal(shape))


def gappy(shape, seed=0):
    """Give a mask with one large gap and some single missing pixels."""
    mask = (np.random.default_rng(seed).random(shape) > 0.02).astype(float)
    mask[..., : shape[-1] // 6] = 0
    return mask


def gaussian_skies(nside, count, slope=2.0, seed=0, lmax=None):
    """Give NESTED skies from healpy."""
    random, l = np.random.default_rng(seed), np.arange((lmax or 3 * nside - 1) + 1)
    size, skies = hp.Alm.getsize(l[-1]), []
    for _ in range(count):
        alm = hp.almxfl(random.standard_normal(2 * size).view(complex), np.r_[0, l[1:] ** (-slope / 2)])
        alm[: len(l)] = alm[: len(l)].real * np.sqrt(2)
        skies.append(hp.reorder(hp.alm2map(alm, nside), r2n=True))
    return np.array(skies)


@functools.cache
def harmonics(nside, l):
    """Give the 2 l + 1 orthonormal real harmonics of one multipole, as NESTED maps."""
    theta, phi = hp.pix2ang(nside, np.arange(12 * nside**2), nest=True)
    rings, ring = np.unique(theta, return_inverse=True)
    m = np.arange(l + 1)[:, None]
    waves = special.sph_legendre_p(l, m, rings)[0][:, ring] * np.exp(1j * m * phi)
    return np.concatenate([waves[:1].real, np.sqrt(2) * waves[1:].real, np.sqrt(2) * waves[1:].imag])


def survey_mask(nside, seed=1):
    """Give a footprint of 40% of the sky with 200 holes of one degree."""
    random = np.random.default_rng(seed)
    x, _, z = hp.pix2vec(nside, np.arange(12 * nside**2), nest=True)
    footprint = (z < 0.25) & (abs(0.87 * x + 0.5 * z) > 0.34)
    centres = random.choice(np.flatnonzero(footprint), 200)
    discs = [(*place, 1.0) for place in zip(*hp.pix2ang(nside, centres, nest=True, lonlat=True), strict=True)]
    return footprint * disc_mask(nside, discs).values


def worst_error(found, expected, names=("S1", "S2", "S3", "S3P", "S4")):
    """Give the largest difference, over the largest coefficient of the same scales.

    Each is `Coefficients` or a dictionary of arrays. Both must be NaN at the same places.
    """
    found, expected = (getattr(c, "statistics", c) for c in (found, expected))
    assert found.keys() == expected.keys()
    worst = 0.0
    for name in found.keys() & set(names):
        a, b = found[name], expected[name]
        assert a.shape == b.shape
        np.testing.assert_array_equal(np.isnan(a), np.isnan(b))
        angles = tuple(range(-{"S3": 2, "S3P": 2, "S4": 3}.get(name, 1), 0))
        worst = max(worst, np.nanmax(abs(a - b).max(axis=angles) / abs(b).max(axis=angles)))
    return worst


def assert_identical(a, b):
    """Compare every bit."""
    assert a.statistics.keys() == b.statistics.keys()
    for name in (*a.statistics, "sky_fraction", "effective_pixels"):
        np.testing.assert_array_equal(getattr(a, name), getattr(b, name), strict=True)
