"""The simulators, against closed forms and healpy."""

import healpy
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kurtosis, skew

from skyscat import InputError, SkyMap
from skyscat.simulate import gaussian_sky, lognormal_sky, phase_randomised
from skyscat.sphere import healpix
from skyscat.sphere.smoothing import smoothed

BANDS = [slice(4, 12), slice(12, 24), slice(24, 48)]


def spectrum(values):
    return healpy.anafast(healpy.reorder(values - values.mean(), n2r=True), lmax=64)


@pytest.mark.parametrize(("slope", "contrast"), [(2.0, 0.5), (3.0, 2.0)])
def test_the_logarithm_has_the_stated_power_law(slope, contrast):
    l = np.arange(1, 96)
    expected = np.r_[np.nan, l**-slope * np.log1p(contrast**2) / ((2 * l + 1) @ l**-slope / (4 * np.pi))]
    maps = [lognormal_sky(32, slope=slope, contrast=contrast, seed=seed) for seed in range(40)]
    ratio = np.mean([spectrum(np.log(sky.values)) for sky in maps], axis=0) / expected[:65]
    np.testing.assert_allclose([ratio[band].mean() for band in BANDS], 1, atol=0.02)


@pytest.mark.parametrize(("make", "skewness"), [(lognormal_sky, 0.5**3 + 3 * 0.5), (gaussian_sky, 0)])
def test_mean_contrast_and_skewness(make, skewness):
    values = np.concatenate([make(32, slope=1.0, contrast=0.5, seed=seed).values for seed in range(40)])
    assert values.mean() == pytest.approx(1, abs=0.005)
    assert values.std() == pytest.approx(0.5, rel=0.01)
    assert skew(values) == pytest.approx(skewness, abs=0.05)


def test_the_gaussian_twin_has_the_lognormal_skys_spectrum():
    lognormal, gaussian = (
        np.mean(
            [spectrum(make(32, slope=2.0, contrast=0.8, seed=seed).values) for seed in range(100)], axis=0
        )
        for make in (lognormal_sky, gaussian_sky)
    )
    np.testing.assert_allclose([(gaussian / lognormal)[band].mean() for band in BANDS], 1, atol=0.06)


@given(seed=st.integers(0, 2**32), slope=st.floats(0, 10), contrast=st.floats(0.01, 100))
def test_a_seed_fixes_the_sky(seed, slope, contrast):
    first, again, other = (
        lognormal_sky(4, slope=slope, contrast=contrast, seed=s).values for s in (seed, seed, seed + 1)
    )
    assert (first > 0).all()
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_random_phases_keep_the_spectrum_and_lose_the_shape():
    sky = lognormal_sky(32, slope=2.0, seed=0)
    copy = phase_randomised(sky, seed=1)
    np.testing.assert_allclose(spectrum(copy.values)[1:40], spectrum(sky.values)[1:40], rtol=0.01)
    assert copy.values.mean() == pytest.approx(sky.values.mean(), abs=0.01)
    assert copy.values.std() == pytest.approx(sky.values.std(), rel=0.02)
    assert kurtosis(sky.values) > 5 and abs(kurtosis(copy.values)) < 0.5
    assert abs(np.corrcoef(sky.values, copy.values)[0, 1]) < 0.3


def test_random_phases_leave_missing_pixels_missing():
    values = lognormal_sky(8, seed=0).values
    values[100:300] = np.nan
    copy = phase_randomised(SkyMap(values, nest=True), seed=0)
    np.testing.assert_array_equal(np.isnan(copy.values), np.isnan(values))


def test_a_beam_damps_a_harmonic_by_its_gaussian_factor():
    x, y, _ = healpix.vectors(32, np.arange(12288)).T
    sectoral, fwhm = ((x + 1j * y) ** 12).real, np.radians(8)
    expected = healpy.gauss_beam(fwhm, 12)[12] * sectoral + 5
    np.testing.assert_allclose(smoothed(sectoral + 5, fwhm), expected, atol=1e-5)


def test_a_beam_does_not_dim_a_masks_edge_or_change_a_map_when_tiny():
    values = np.where(np.arange(12288) % 1024 < 300, np.nan, 3.0)
    np.testing.assert_allclose(smoothed(values, np.radians(6)), values)
    noise = np.random.default_rng(0).normal(size=12288)
    np.testing.assert_allclose(smoothed(noise, 1e-5), noise, atol=1e-5)


@pytest.mark.parametrize("wrong", [{"nside": 12}, {"contrast": 0}, {"slope": np.nan}, {"contrast": np.inf}])
def test_impossible_skies_are_refused(wrong):
    for make in (lognormal_sky, gaussian_sky):
        with pytest.raises(InputError, match=next(iter(wrong))):
            make(**{"nside": 8} | wrong)
