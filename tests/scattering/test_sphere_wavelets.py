"""What each scale measures on the sphere, and that it measures the same everywhere."""

import functools

import healpy as hp
import numpy as np
import pytest
from fields import gaussian_skies, harmonics
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from skyscat import InputError, ScatCov

NSIDE = 16
ELL = np.arange(3 * NSIDE)
every_wavelet = pytest.mark.parametrize("wavelet", ["sharp", "uniform", "foscat"])
both_sizes = pytest.mark.parametrize("size", [3, 5])


@functools.cache
def responses(nside, wavelet="sharp", size=3, scales=None, cells=None):
    """Give ``[l, ...]``: the mean S2 of skies with C_l = 1 at one l, as a sum over its harmonics."""
    scat = ScatCov(nest=True, wavelet=wavelet, kernel_size=size, scales=scales)
    ell = np.arange(1, 3 * nside)
    powers = scat(np.concatenate([harmonics(nside, l) for l in ell]), cells=cells, keep_zeros=True).S2
    return np.add.reduceat(np.nan_to_num(powers), ell**2 - 1)  # a symmetric harmonic may have no power


def described(nside, wavelet="sharp", size=3):
    """Give some coefficients, for their windows."""
    sky = np.random.default_rng(0).standard_normal(12 * nside**2)
    return ScatCov(nest=True, wavelet=wavelet, kernel_size=size)(sky)


@every_wavelet
@both_sizes
def test_the_window_predicts_the_mean_power(wavelet, size):
    ell = np.arange(1, 24)
    window = described(8, wavelet, size).window(ell)
    for slope in (0, 2, 3, 4):
        spectrum = ell ** -float(slope)
        expected = spectrum @ responses(8, wavelet, size).mean(axis=-1)
        np.testing.assert_allclose(window @ ((2 * ell + 1) * spectrum / (4 * np.pi)), expected, rtol=0.015)


@every_wavelet
@both_sizes
def test_the_multipoles_are_where_the_windows_peak(wavelet, size):
    c = described(64, wavelet, size)
    np.testing.assert_allclose(c.multipoles, c.window(np.arange(192)).argmax(axis=1), rtol=0.015, atol=0.8)


@pytest.mark.parametrize("ell", [[-1], [np.nan], [10**9], [[2, 3]], ["2"]])
def test_a_window_needs_multipoles(ell):
    with pytest.raises(InputError, match="multipoles"):
        described(4).window(ell)


@both_sizes
@pytest.mark.parametrize(("slope", "most"), [(3, 0.1), (4, 0.25)])
def test_little_power_comes_from_three_times_the_wavelength(size, slope, most):
    c, ell = described(64, size=size), np.arange(2, 192)
    power = c.window(ell) * (2 * ell + 1) * ell ** -float(slope)
    leak = (power * (ell < c.multipoles[:, None] / 3)).sum(axis=1) / power.sum(axis=1)
    assert (leak < most).all()


@pytest.mark.parametrize(
    ("wavelet", "slope", "scales", "most"),
    [("sharp", 2, 2, 0.01), ("sharp", 3, 2, 0.01), ("sharp", 4, 2, 0.011), ("sharp", 0, 1, 0.02)]
    + [("uniform", slope, 1, 0.02) for slope in (0, 2, 3)],
)
def test_expected_power_is_alike_in_every_cell(wavelet, slope, scales, most):
    power = np.tensordot(ELL[1:] ** -float(slope), responses(NSIDE, wavelet, scales=2, cells=2), axes=1)
    np.testing.assert_allclose((power / power.mean(axis=(0, 2), keepdims=True))[:, :scales], 1, atol=most)


@pytest.mark.parametrize(("slope", "most"), [(2, 0.02), (3, 0.02), (4, 0.03)])
def test_doubling_leaves_little_of_the_grid(slope, most):
    power = np.tensordot(np.arange(1, 24) ** -float(slope), responses(8, size=5, scales=2, cells=2), axes=1)
    np.testing.assert_allclose(power / power.mean(axis=(0, 2), keepdims=True), 1, atol=most)


@pytest.mark.parametrize(("wavelet", "contrast"), [("sharp", 500), ("uniform", 10)])
@pytest.mark.parametrize("scale", [0, 1, 2])
def test_latitude_stripes_have_a_direction(wavelet, contrast, scale):
    theta, _ = hp.pix2ang(64, np.arange(12 * 64**2), nest=True)
    stripes = np.cos(1.6 * theta / hp.nside2resol(64 >> scale))
    power = ScatCov(nest=True, wavelet=wavelet)(stripes).S2[scale]
    assert power.argmax() == 0 and power[0] > contrast * power[2]


def test_position_cannot_be_told_from_a_cell():
    cells = ScatCov(nest=True, scales=3)(gaussian_skies(32, 400), cells=2)
    height = abs(hp.pix2vec(2, np.arange(48), nest=True)[2])
    chosen = (height > 0.9) | (height < 0.1)
    features = np.log(np.concatenate([cells.S1, cells.S2], axis=2))[:, chosen].reshape(2, -1, 24)
    polar = np.tile(height[chosen] > 0.9, 200)
    guess = LinearDiscriminantAnalysis(priors=[0.5, 0.5]).fit(features[0], polar).predict(features[1])
    assert (guess[polar].mean() + (~guess[~polar]).mean()) / 2 < 0.6
