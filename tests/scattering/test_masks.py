import healpy as hp
import numpy as np
import pytest
from fields import SHAPES, assert_identical, gappy, gaussian_skies, skewed, survey_mask, worst_error
from hypothesis import given
from hypothesis import strategies as st

import skyscat
from skyscat import InputError, ScatCov, SkyMap

geometries, seeds = st.sampled_from(list(SHAPES)), st.integers(0, 1000)
junk = st.sampled_from([0.0, -1e30, 1e300, np.nan, np.inf, hp.UNSEEN])


@given(geometries, seeds, junk, st.integers(1, 2))
def test_no_value_under_the_mask_changes_a_bit(geometry, seed, value, sides):
    scat, shape = ScatCov(geometry, nest=True), SHAPES[geometry]
    fields, mask = skewed((sides, *shape), seed), gappy(shape, seed) * skewed(shape).clip(max=1)
    assert_identical(scat(*np.where(mask, fields, value), mask=mask), scat(*fields, mask=mask))


@pytest.mark.parametrize(
    ("options", "call"),
    [({"kernel_size": 5}, {}), ({"wavelet": "foscat"}, {"cells": 2}), ({}, {"jackknife": 1})],
)
def test_the_rule_holds_with_every_option(options, call):
    scat, x, mask = ScatCov(nest=True, **options), skewed(3072), gappy((3072,))
    assert_identical(scat(np.where(mask, x, 1e9), mask=mask, **call), scat(x, mask=mask, **call))


@pytest.mark.parametrize("geometry", SHAPES)
def test_every_way_to_say_missing(geometry):
    scat, x = ScatCov(geometry, nest=True), skewed(SHAPES[geometry]).astype(np.float32)
    mask = gappy(x.shape) > 0
    expected = scat(x, mask=mask)
    for field in (np.where(mask, x, np.nan), np.where(mask, x, hp.UNSEEN), np.ma.array(x, mask=~mask)):
        assert_identical(scat(field), expected)
    assert_identical(scat(x, mask=mask.astype(np.uint8)), expected)


@pytest.mark.parametrize("geometry", SHAPES)
def test_a_mask_of_ones_is_no_mask_and_a_constant_cancels(geometry):
    scat, x = ScatCov(geometry, nest=True), skewed(SHAPES[geometry])
    assert_identical(scat(x, mask=np.ones(x.shape)), scat(x))
    assert worst_error(scat(x, mask=np.full(x.shape, 0.3)), scat(x)) < 1e-4


def test_soft_weights_weight_the_means():
    scat, x = ScatCov(nest=True, scales=1), skewed(3072)
    weights = np.random.default_rng(0).uniform(0.1, 1, 48)
    expected = np.average(scat(x, cells=2).S4, axis=0, weights=weights)
    np.testing.assert_allclose(scat(x, mask=weights.repeat(64)).S4, expected, atol=1e-5 * abs(expected).max())


def test_several_masks_are_separate_calls():
    scat, x, gaps = ScatCov(nest=True), skewed((2, 3072)), gappy((3072,))
    masks = np.array([gaps, gaps * skewed(3072).clip(max=1), gaps[::-1], np.ones(3072), gaps / 2])
    together = scat(x, mask=masks[:, None])
    assert together.batch_shape == (5, 2)
    for mask, found in zip(masks, together, strict=True):
        assert worst_error(found, scat(x, mask=mask), ("S0", "S1", "S2", "S3", "S4")) < 1e-4


def test_a_mask_file_at_another_nside_and_ordering(tmp_path):
    scat, sky, coarse = ScatCov(), SkyMap(skewed(3072), nest=True), gappy((192,))
    expected = scat(sky, mask=SkyMap(coarse.repeat(16), nest=True))
    for name, mask in (("coarse.fits", coarse), ("fine.fits", coarse.repeat(64))):
        hp.write_map(tmp_path / name, hp.reorder(mask, n2r=True), dtype=np.float32)
        assert_identical(scat(sky, mask=tmp_path / name), expected)


def power_in_moduli(c):
    """Give S4's diagonal for each pair of scales, summed over orientations."""
    return np.einsum("taab->t", c.S4.real[c.triples[:, 1] == c.triples[:, 2]])


@pytest.mark.parametrize("slope", [2, 3])
def test_bias_under_a_survey_mask(slope):
    """Means are linear in the weights, so two masks that hide nothing give those of the footprint."""
    scat, skies, mask = ScatCov(nest=True, scales=3), gaussian_skies(64, 80, slope), survey_mask(64)
    masked, doubled, whole = (scat(skies, mask=weights).mean() for weights in (mask, 1 + mask, None))
    for statistic, tolerance in ((lambda c: c.S2.mean(axis=1), 0.02), (power_in_moduli, 0.05)):
        expected = ((1 + mask.mean()) * statistic(doubled) - statistic(whole)) / mask.mean()
        np.testing.assert_allclose(statistic(masked), expected, rtol=tolerance)


@pytest.mark.parametrize(("empty", "first"), [(0.05, 0), (0.2, 1), (0.4, 2), (0.6, 3)])
@pytest.mark.parametrize("size", [3, 5])
def test_scattered_holes_leave_the_scales_that_they_hardly_bias(empty, first, size):
    skies = np.exp(0.1 * gaussian_skies(64, 4, slope=2.5))
    mask, first = np.random.default_rng(0).random(skies.shape) > empty, first + (size == 5)
    scat = ScatCov(nest=True, kernel_size=size, scales=first + 2)
    masked, whole = scat(skies, mask=mask).mean(), scat(skies).mean()
    measured = np.isfinite(masked.S2).all(axis=1)
    assert measured[first:].all() and (masked.sky_fraction[first:] > 0.3 * (1 - empty)).all()
    np.testing.assert_allclose(masked.S2[measured].mean(axis=1), whole.S2[measured].mean(axis=1), rtol=0.1)
    np.testing.assert_array_equal(
        np.isfinite(masked.S4).all(axis=(1, 2, 3)), measured[masked.triples].all(axis=1)
    )


@pytest.mark.parametrize("empty", [0.2, 0.6, 0.8])
def test_scattered_holes_in_a_lensing_map(data, empty):
    scat, kappa = ScatCov(scales=6), skyscat.read_map(data / "sky/takahashi_kappa_nside256.fits")
    masks = np.random.default_rng(1).random((6, kappa.values.size)) > empty  # each one adds noise of its own
    ratio = (
        scat(kappa, mask=list(map(kappa.with_values, masks))).mean().iso_mean().S2 / scat(kappa).iso_mean().S2
    )
    assert np.nanmax(abs(ratio - 1)) < 0.1


def steep_images(count, side=128):
    k = np.hypot(*np.meshgrid(*[np.fft.fftfreq(side)] * 2)).clip(1 / side)
    return np.fft.ifft2(np.fft.fft2(np.log(skewed((count, side, side)))) / k).real


@pytest.mark.parametrize(("empty", "first"), [(0.2, 1), (0.4, 3)])
def test_scattered_holes_leave_the_coarse_scales_of_an_image(empty, first):
    scat, images = ScatCov("2d", scales=4), steep_images(8)
    masked, whole = scat(images, mask=np.random.default_rng(1).random(images.shape) > empty), scat(images)
    assert np.isnan(masked.S2[:, 0]).all()
    assert (masked.sky_fraction > 0.25 * (1 - empty) * whole.sky_fraction)[:, first:].all()
    np.testing.assert_allclose(*(c.mean().iso_mean().S2[first:] for c in (masked, whole)), rtol=0.1)


def test_a_riddled_image_changes_no_other_of_its_batch():
    scat, images = ScatCov("2d", scales=3), steep_images(2, 64)
    masks = np.random.default_rng(1).random(images.shape) > np.array([0.02, 0.2])[:, None, None]
    for image, mask, found in zip(images, masks, scat(images, mask=masks), strict=True):
        assert_identical(found, scat(image, mask=mask))


def test_each_cell_keeps_the_scales_that_its_own_depth_allows():
    x = gaussian_skies(64, 1)[0]
    shallow = np.arange(len(x)) >= 8 * 64**2
    mask = np.random.default_rng(0).random(len(x)) > 0.6 * shallow
    measured = np.isfinite(ScatCov(nest=True, scales=4)(x, mask=mask, cells=1).S2).all(axis=-1)
    assert measured[:8].all()
    np.testing.assert_array_equal(measured[8:], np.tile([False, False, False, True], (4, 1)))


def test_scales_lost_to_scattered_holes_spoil_no_gradient():
    torch = pytest.importorskip("torch")
    scat, x = ScatCov(nest=True, scales=3, dtype="float64"), skewed(3072)
    mask, step = np.random.default_rng(0).random(3072) > 0.3, 1e-7 * np.log(skewed(3072, 1))
    leaf = torch.tensor(x, requires_grad=True)
    c = scat(leaf, mask=mask)
    assert c.S2[0].isnan().all()
    c.normalized().S4.real.nansum().backward()
    above, below = (np.nansum(scat(x + sign * step, mask=mask).normalized().S4.real) for sign in (1, -1))
    np.testing.assert_allclose(leaf.grad.numpy() @ step, (above - below) / 2, rtol=1e-4)


def test_the_wmap_mask_leaves_usable_scales(data):
    mask = skyscat.read_map(data / "sky/wmap_temperature_analysis_mask_r9_7yr_v4_udgraded32.fits")
    scat, skies = ScatCov(nest=True, scales=3), gaussian_skies(32, 40)
    ratio = scat(skies, mask=mask).iso_mean().S2 / scat(skies).mean().iso_mean().S2
    np.testing.assert_allclose(ratio.mean(axis=0), 1, atol=0.1)
    assert (ratio.std(axis=0) < 0.25).all()


@pytest.mark.parametrize("latitude", [90, 60, 0, -35])
@pytest.mark.parametrize("options", [{}, {"wavelet": "foscat"}, {"kernel_size": 5}])
def test_a_small_footprint_equals_its_share_of_a_batch(latitude, options):
    scat, x = ScatCov(nest=True, **options), skewed(12 * 64**2)
    patch = 1 - skyscat.disc_mask(64, [(30, latitude, 14)]).values
    assert worst_error(scat(x, mask=patch), scat(x, mask=[patch, 1 - patch])[0]) < 1e-4


def test_a_scale_without_sky_is_nan_and_says_so():
    c = ScatCov(nest=True)(skewed(12 * 32**2), mask=1 - skyscat.disc_mask(32, [(0, 20, 15)]).values)
    empty = c.sky_fraction == 0
    assert empty[-1] and not empty[0]
    np.testing.assert_array_equal(np.isnan(c.S2).all(axis=1), empty)
    assert "no sky" in repr(c)


def test_effective_pixels_find_a_bright_source():
    x = np.random.default_rng(0).standard_normal(12 * 32**2)
    even = ScatCov(nest=True)(x).effective_pixels[0]
    x[5000] = 1e4
    assert ScatCov(nest=True)(x).effective_pixels[0] < 20 and even > len(x) / 3


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (np.zeros(768), "no sky"),
        (np.ones(100), "mask"),
        (np.ones((3, 768)), "batch"),
    ],
)
def test_bad_masks(mask, cause):
    with pytest.raises(InputError, match=cause):
        ScatCov(nest=True)(skewed((2, 768)), mask=mask)


def test_a_mask_file_of_no_frame_is_not_taken_to_share_the_maps(tmp_path):
    hp.write_map(tmp_path / "sky.fits", skewed(768), coord="C", dtype=float)
    hp.write_map(path := tmp_path / "mask.fits", gappy((768,)), dtype=float)
    sky = skyscat.read_map(tmp_path / "sky.fits")
    for mask in (path, skyscat.read_map(path), [skyscat.read_mask(path)]):
        with pytest.raises(InputError, match="mask.fits: states no frame"):
            ScatCov()(sky, mask=mask)
    assert_identical(
        ScatCov()(sky, mask=skyscat.read_map(path, frame="icrs")), ScatCov()(sky, mask=f"{path}:icrs")
    )


@pytest.mark.parametrize("size", [3, 5])
def test_a_bright_region_does_not_leak_into_the_edge_of_a_far_mask(size):
    """The map's mean is then far from the faint values, so that no gap may be filled with it."""
    scat, x = ScatCov(nest=True, scales=2, kernel_size=size, dtype="float64"), skewed(12 * 32**2)
    mask = skyscat.disc_mask(32, [(40, -45, 25), (200, -30, 15), (300, -70, 12)]).values
    bright = x * np.where(hp.pix2vec(32, np.arange(len(x)), nest=True)[2] > 0.9, 1e6, 1)
    south = slice(8, 12)
    found, expected = (scat(field, mask=mask, cells=1).S4[south] for field in (bright, x))
    np.testing.assert_allclose(found, expected, atol=1e-6 * abs(expected).max())
