import numpy as np
import pytest
from fields import gaussian_skies, skewed, survey_mask

from skyscat import InputError, ScatCov


@pytest.mark.parametrize("masked", [False, True])
def test_errors_match_the_scatter_between_skies(masked):
    mask = survey_mask(64) if masked else None
    c = ScatCov(nest=True, scales=2)(gaussian_skies(64, 150), mask=mask, jackknife=True).iso_mean()
    for name in ("S1", "S2", "S3", "S4"):
        errors, values = getattr(c.errors, name).real, getattr(c, name).real
        ratio = np.sqrt((errors**2).mean(axis=0) / values.var(axis=0, ddof=1))
        np.testing.assert_allclose(ratio.reshape(len(ratio), -1).mean(axis=1), 1, atol=0.25)


@pytest.mark.parametrize(("geometry", "shape"), [("2d", (128, 160)), ("1d", (4000,))])
def test_errors_of_images_and_series(geometry, shape):
    c = ScatCov(geometry, scales=2)(skewed((150, *shape)), jackknife=True)
    np.testing.assert_allclose(np.sqrt((c.errors.S2**2).mean(axis=0)), c.S2.std(axis=0), rtol=0.25)


def test_equal_regions_give_the_standard_error_of_their_mean():
    scat, x = ScatCov(nest=True, scales=2), skewed(12 * 32**2)
    c, regions = scat(x, jackknife=2), scat(x, cells=2)
    np.testing.assert_allclose(c.S4, scat(x).S4, rtol=1e-4, atol=1e-9)
    np.testing.assert_allclose(c.errors.S2, regions.S2.std(axis=0, ddof=1) / np.sqrt(48), rtol=1e-4)
    expected = np.cov(regions.iso_mean().flatten().T) / 48
    np.testing.assert_allclose(c.iso_mean().covariance()[2:, 2:], expected[2:, 2:], rtol=1e-3, atol=1e-14)


def test_scales_too_large_for_the_regions_have_no_error():
    errors = ScatCov(nest=True)(skewed(12 * 32**2), jackknife=2).errors
    np.testing.assert_array_equal(np.isnan(errors.S2[:, 0]), np.arange(6) > 1)


def test_covariance_needs_a_jackknife():
    with pytest.raises(InputError, match="jackknife"):
        ScatCov(nest=True)(skewed(768)).covariance()
