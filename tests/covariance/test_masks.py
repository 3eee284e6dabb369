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


def test_bias_under_a_survey_mask():
    scat, skies = ScatCov(nest=True, scales=4), gaussian_skies(64, 40)
    full, masked = scat(skies).mean(), scat(skies, mask=survey_mask(64)).mean()
    assert abs(masked.S2.mean(axis=1) / full.S2.mean(axis=1) - 1).mean() < 0.05
    same = full.triples[:, 1] == full.triples[:, 2]
    found, expected = (np.einsum("taab->t", c.S4.real[same]) for c in (masked, full))
    assert abs(found / expected - 1).mean() < 0.15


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
        with pytest.raises(InputError, match="mask.fits states no frame"):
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
