import numpy as np
import pytest
from fields import gaussian_skies, skewed, survey_mask

import skyscat
from skyscat import InputError, ScatCov, SkyMap, disc_mask, galactic_cut


def error_over_scatter(c, name):
    errors, values = getattr(c.errors, name).real, getattr(c, name).real
    ratio = np.sqrt((errors**2).mean(axis=0) / values.var(axis=0, ddof=1))
    return ratio.reshape(len(ratio), -1).mean(axis=1)


@pytest.mark.parametrize("masked", [False, True])
def test_errors_match_the_scatter_between_steep_skies(masked):
    mask = survey_mask(64) if masked else None
    c = ScatCov(nest=True, scales=3)(gaussian_skies(64, 150, slope=3), mask=mask, jackknife=True).iso_mean()
    for name in ("S1", "S2", "S4"):
        np.testing.assert_allclose(error_over_scatter(c, name), 1, atol=0.25)
    np.testing.assert_allclose(error_over_scatter(c, "S3")[c.pairs[:, 0] < 2], 1, atol=0.25)


@pytest.mark.parametrize(("slope", "masked"), [(2, False), (2, True), (3, False), (3, True)])
def test_errors_match_the_scatter_between_lognormal_skies(slope, masked):
    logs = gaussian_skies(32, 300, slope)
    mask = galactic_cut(SkyMap(logs[0], nest=True, frame="galactic"), 20).values if masked else None
    c = ScatCov(nest=True, scales=3)(np.exp(0.8 * logs / logs.std()), mask=mask, jackknife=True).iso_mean()
    np.testing.assert_allclose(error_over_scatter(c, "S2"), 1, atol=0.25)


def test_overlapping_patches_are_unbiased_for_independent_pixels():
    c = ScatCov(nest=True, scales=1)(skewed((400, 12 * 8**2)), jackknife=True)
    exact = skewed(10**5).std() / np.sqrt(12 * 8**2)
    np.testing.assert_allclose(np.sqrt((c.errors.S0[:, 0] ** 2).mean()), exact, rtol=0.04)


def test_unequal_regions_give_unbiased_errors():
    """Two regions, one with a quarter of the other's sky: the usual factor would be 46% too high."""
    mask = np.arange(12 * 32**2) < 1.25 * 32**2
    c = ScatCov(nest=True, scales=1)(skewed((300, len(mask))), mask=mask, jackknife=1)
    np.testing.assert_allclose(np.sqrt((c.errors.S0[:, 0] ** 2).mean()), c.S0[:, 0].std(), rtol=0.15)


@pytest.mark.parametrize(("radius", "regions", "scales"), [(180, 48, 5), (80, 48, 5), (20, 192, 3)])
def test_the_default_regions_are_the_largest_that_the_footprint_has_enough_of(radius, regions, scales):
    mask = 1 - disc_mask(128, [(10, 5, radius)]).values
    c = ScatCov(nest=True)(skewed(len(mask)), mask=mask, jackknife=True)
    assert len(c.resamples.S2) == regions
    assert np.isfinite(c.errors.S2).all(axis=1).sum() == scales


@pytest.mark.parametrize(("geometry", "shape"), [("2d", (128, 160)), ("1d", (4000,))])
def test_errors_of_images_and_series(geometry, shape):
    c = ScatCov(geometry, scales=2)(skewed((150, *shape)), jackknife=True)
    np.testing.assert_allclose(np.sqrt((c.errors.S2**2).mean(axis=0)), c.S2.std(axis=0), rtol=0.25)


def test_equal_regions_give_the_standard_error_of_their_mean():
    scat, x = ScatCov(nest=True, scales=2), skewed(12 * 32**2)
    c, regions = scat(x, jackknife=2), scat(x, cells=2)
    np.testing.assert_allclose(c.S4, scat(x).S4, rtol=1e-4, atol=1e-9)
    np.testing.assert_allclose(c.errors.S2, regions.S2.std(axis=0, ddof=1) / np.sqrt(48), rtol=1e-4)
    expected = np.cov(regions.iso_mean()._cells_as_batch().vector(raw=True).T) / 48
    np.testing.assert_allclose(
        c.iso_mean().covariance(raw=True)[1:, 1:], expected[1:, 1:], rtol=1e-3, atol=1e-14
    )


def test_the_deviation_of_white_noise_has_its_known_error():
    c = ScatCov(nest=True, scales=1)(np.random.default_rng(0).normal(size=12288), jackknife=4)
    assert c.covariance(orders=0)[0, 0] == pytest.approx(1 / (2 * 12288), rel=0.3)


def test_scales_too_large_for_the_regions_have_no_error():
    errors = ScatCov(nest=True)(skewed(12 * 32**2), jackknife=2).errors
    np.testing.assert_array_equal(np.isnan(errors.S2[:, 0]), np.arange(6) > 1)


def test_covariance_needs_a_jackknife():
    with pytest.raises(InputError, match="jackknife"):
        ScatCov(nest=True)(skewed(768)).covariance()


def test_each_map_of_a_batch_has_the_errors_that_it_has_alone(tmp_path):
    scat, random = ScatCov("2d", scales=2), np.random.default_rng(0)
    images = random.normal(size=(2, 128, 128))
    images[1, 64:] = np.nan
    masks = np.ones((3, 1, 128, 128))
    masks[1, :, :, 40:] = masks[2] = 0
    scat({"a": images, "b": images**2}, mask=masks, jackknife=True).save(tmp_path / "c.nc")
    batch = skyscat.load(tmp_path / "c.nc")["a", "b"]
    assert len(np.unique(batch.patches[:2])) > 2 and np.isnan(batch.S2[2]).all()
    for mask, image in np.ndindex(2, 2):
        alone = scat(images[image], images[image] ** 2, mask=masks[mask, 0], jackknife=True)
        np.testing.assert_allclose(batch[mask, image].errors.S2, alone.errors.S2, rtol=1e-4)
        assert ((batch[mask, image] - alone).errors.S2[0] < 1e-3 * alone.errors.S2[0]).all()


def test_only_like_patches_are_paired():
    scat, sky = ScatCov(scales=2, nest=True), np.random.default_rng(0).normal(size=12288)
    tapered, plain = scat(sky, jackknife=True), scat(sky, jackknife=2)
    assert len(tapered.resamples) == len(plain.resamples)
    stack = type(plain).stack([tapered, plain])
    for first, second in ((tapered, plain), (stack[0], stack[1]), (stack, plain)):
        with pytest.warns(UserWarning, match="unlike patches"):
            assert (first - second).errors is None and first.normalized(second).errors is None
    assert not (stack[1] - plain).errors.S2.any()
    assert type(plain).stack([plain, scat(sky)]).errors is None and (scat(sky) - plain).errors is None
