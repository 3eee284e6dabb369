"""Control images."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from skyscat import InputError
from skyscat.simulate.artifacts import phase_randomised_image, smoothed_noise, white_noise


def test_white_noise_is_uniform_and_seeded():
    noise = white_noise((2, 40, 50), seed=0)
    assert noise.shape == (2, 40, 50) and stats.kstest(noise.ravel(), "uniform").pvalue > 0.01
    assert_array_equal(noise, white_noise((2, 40, 50), seed=0))


def test_smoothed_noise_has_a_gaussian_correlation():
    noise = smoothed_noise((200, 64, 64), 2, seed=0) - 0.5
    expected = np.exp(-(np.arange(5) ** 2) / 16) / (12 * 16 * np.pi)
    assert_allclose([np.mean(noise * np.roll(noise, lag, -1)) for lag in range(5)], expected, rtol=0.015)


@pytest.mark.parametrize("shape", [(2, 64, 64), (63, 50), (50, 63)])
def test_random_phases_keep_the_amplitudes_and_lose_the_skewness(shape):
    images = np.random.default_rng(0).lognormal(size=shape)
    copies = phase_randomised_image(images, periodic=True, seed=1)
    assert_allclose(abs(np.fft.fft2(copies)), abs(np.fft.fft2(images)), atol=1e-9)
    assert abs(stats.skew(copies.ravel())) < 0.15 and stats.skew(images.ravel()) > 3


def test_the_taper_keeps_the_power_and_removes_that_of_the_edges():
    noise = white_noise((50, 64, 64), seed=0)
    assert phase_randomised_image(noise, seed=1).var() == pytest.approx(1 / 12, rel=0.02)
    ramp = np.indices((64, 64))[1].astype(float)
    tapered, plain = (abs(np.fft.rfft2(phase_randomised_image(ramp, periodic=p))) for p in (False, True))
    assert (tapered[0, 16:] < 0.15 * plain[0, 16:]).all()


def test_missing_pixels_stay_missing():
    image = np.where(np.eye(16) > 0, np.nan, white_noise((16, 16), seed=0))
    assert_array_equal(np.isnan(phase_randomised_image(image, seed=0)), np.isnan(image))


@pytest.mark.parametrize("shape", [5, (5,), (5, 0), (5, 2.5)])
def test_bad_shapes(shape):
    with pytest.raises(InputError, match="two axes|each side"):
        white_noise(shape)


def test_random_phases_keep_the_variance_of_the_observed_part():
    images = white_noise((20, 32, 32), seed=0)
    images[:, :24] = np.nan
    assert np.nanvar(phase_randomised_image(images, periodic=True, seed=1)) == pytest.approx(1 / 12, rel=0.1)
