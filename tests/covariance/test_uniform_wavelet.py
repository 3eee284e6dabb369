import healpy as hp
import numpy as np
import pytest
from fields import gaussian_skies
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from skyscat import ScatCov


@pytest.fixture(scope="module")
def cells():
    return ScatCov(wavelet="uniform", nest=True, scales=3)(gaussian_skies(32, 400), cells=2)


@pytest.mark.parametrize("scale", [0, 1, 2])
def test_latitude_stripes_have_a_direction(scale):
    theta, _ = hp.pix2ang(64, np.arange(12 * 64**2), nest=True)
    stripes = np.cos(1.6 * theta / hp.nside2resol(64 >> scale))
    power = ScatCov(wavelet="uniform", nest=True)(stripes).S2[scale]
    assert power.argmax() == 0 and power[0] > 10 * power[2]


def test_an_isotropic_sky_has_no_direction(cells):
    power = cells.S2.mean(axis=(0, 1))
    np.testing.assert_allclose(power / power.mean(axis=1, keepdims=True), 1, atol=0.01)


@pytest.mark.parametrize("slope", [0, 2, 3])
def test_expected_power_is_alike_in_every_cell(slope):
    """The expectation is the sum over the columns of a root of the sky's covariance."""
    nside, l = 16, np.arange(1, 48)
    vectors = np.transpose(hp.pix2vec(nside, np.arange(12 * nside**2), nest=True))
    cosines = np.linspace(-1, 1, 200_001)
    correlation = np.polynomial.legendre.legval(cosines, np.r_[0, (2 * l + 1) * l ** -float(slope)])
    covariance = np.interp(vectors @ vectors.T, cosines, correlation)
    modes = np.linalg.cholesky(covariance + 1e-5 * correlation[-1] * np.eye(len(vectors))).T
    power = ScatCov(wavelet="uniform", nest=True, scales=1)(modes, cells=2).S2.sum(axis=0)
    np.testing.assert_allclose(power / power.mean(), 1, atol=0.02)


def test_position_cannot_be_told_from_a_cell(cells):
    height = abs(hp.pix2vec(2, np.arange(48), nest=True)[2])
    chosen = (height > 0.9) | (height < 0.1)
    features = np.log(np.concatenate([cells.S1, cells.S2], axis=2))[:, chosen].reshape(2, -1, 24)
    polar = np.tile(height[chosen] > 0.9, 200)
    guess = LinearDiscriminantAnalysis(priors=[0.5, 0.5]).fit(features[0], polar).predict(features[1])
    assert (guess[polar].mean() + (~guess[~polar]).mean()) / 2 < 0.6
