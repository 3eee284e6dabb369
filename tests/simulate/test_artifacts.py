"""Stripes, gaps and beams."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter

from skyscat import InputError
from skyscat.simulate.artifacts import with_beam, with_gaps, with_stripes

IMAGES = np.random.default_rng(0).lognormal(size=(3, 64, 48))


def test_stripes_are_a_plane_wave_of_the_given_amplitude_and_period():
    added = with_stripes(IMAGES, amplitude=(0.2, 0.2), period=(9, 9), seed=1) - IMAGES
    assert not np.allclose(added[0] / added[0].std(), added[1] / added[1].std())
    for wave, image in zip(added, IMAGES, strict=True):
        assert wave.std() * np.sqrt(2) == pytest.approx(0.2 * np.ptp(image), rel=0.02)
        # Along any axis, a sinusoid has w[i - 1] + w[i + 1] = 2 cos(k) w[i].
        k = [np.arccos(np.median((w[2:] + w[:-2]) / w[1:-1]) / 2) for w in (wave, wave.T)]
        assert 2 * np.pi / np.hypot(*k) == pytest.approx(9)


def test_gaps_take_the_expected_share_and_leave_the_rest():
    images = np.broadcast_to(IMAGES[0], (200, 64, 48))
    gappy = with_gaps(images, amplitude=(0.2, 0.2), seed=0)
    assert np.isnan(gappy).mean() == pytest.approx(1 / 3, abs=0.01)
    assert_array_equal(np.where(np.isnan(gappy), images, gappy), images)
    assert_array_equal(gappy, with_gaps(images, amplitude=(0.2, 0.2), seed=0))


def test_a_beam_along_the_axes_is_scipys_filter():
    expected = gaussian_filter(IMAGES, (0, 2, 4), mode="wrap", truncate=8)
    assert_allclose(with_beam(IMAGES, 4, aspect=2, periodic=True), expected, rtol=1e-6)
    sums = [gaussian_filter(a, (0, 3, 3), mode="constant", truncate=8) for a in (IMAGES, 0 * IMAGES + 1)]
    assert_allclose(with_beam(IMAGES, 3), sums[0] / sums[1], rtol=1e-6)


def test_a_turned_beam_has_the_turned_covariance():
    point = np.zeros((65, 65))
    point[32, 32] = 1
    beam = with_beam(point, 4, aspect=2, angle=30, periodic=True)
    rows, columns = np.indices(point.shape).reshape(2, -1)
    variances, axes = np.linalg.eigh(np.cov(columns, rows, aweights=beam.ravel().clip(0), bias=True))
    assert_allclose(variances, [4, 16], rtol=1e-5)
    assert np.degrees(np.arctan(axes[1, 1] / axes[0, 1])) == pytest.approx(30)


def test_missing_pixels_stay_missing_and_do_not_spread():
    holed = with_gaps(np.full((2, 40, 40), 7.0), amplitude=(0.2, 0.2), seed=0)
    assert_allclose(with_beam(holed, 2, aspect=2), holed)
    assert_array_equal(with_stripes(holed, seed=0), holed)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: with_stripes(np.ones(9)), "two axes"),
        (lambda: with_stripes(IMAGES, amplitude=0.2), "amplitude"),
        (lambda: with_gaps(IMAGES, period=(1, 5)), "period"),
        (lambda: with_beam(IMAGES, 0), "sigma"),
        (lambda: with_beam(IMAGES, 2, aspect=0.5), "aspect"),
        (lambda: with_beam(IMAGES, 1e6), "wider"),
    ],
)
def test_bad_calls(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
