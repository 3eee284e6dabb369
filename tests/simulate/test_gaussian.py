"""Gaussian skies like a given one, and skies of several channels, against healpy's spectra."""

import healpy
import numpy as np
import pytest
from scipy.stats import kstest, kurtosis

import skyscat
from skyscat import InputError, ScatCov, SkyMap
from skyscat.cli import main
from skyscat.pipeline import as_field
from skyscat.simulate import gaussian_like, lognormal_bins, lognormal_sky, phase_randomised, polarised_sky
from skyscat.simulate.gaussian import GaussianSkies
from skyscat.simulate.spectra import Spectra

LONGITUDE, LATITUDE = healpy.pix2ang(32, np.arange(12288), nest=True, lonlat=True)
CUT = SkyMap(abs(LATITUDE) > 20, nest=True)
FOOTPRINT = SkyMap((LONGITUDE < 148) & (LATITUDE > -64) & (LATITUDE < -18), nest=True)


def power(sky, mask, scales=2):
    return ScatCov(scales=scales)(sky, mask=mask).iso_mean().S2


def spectra(sky):
    """Give TT, EE, BB, TE, EB and TB, summed from l = 12 to 60."""
    maps = [sky["T"].ring(), sky["P"].q.ring(), sky["P"].u.ring()]
    return healpy.anafast(maps, lmax=60)[:, 12:] @ np.arange(12, 61) ** 2.5


@pytest.mark.parametrize("mask", [None, CUT, FOOTPRINT], ids=["full", "cut", "footprint"])
def test_twins_of_a_sky_with_a_bright_plane_have_its_power_and_are_gaussian(mask):
    sky = lognormal_sky(32, slope=2, seed=0)
    sky = sky.with_values(sky.values * (1 + 30 * np.exp(-abs(LATITUDE) / 8)))
    twins = gaussian_like(sky, mask, count=60)
    np.testing.assert_allclose(power(twins, mask).mean(axis=0), power(sky, mask), rtol=0.03)
    assert abs(np.mean([kurtosis(twin.values) for twin in twins])) < 0.5


def test_a_feature_of_the_spectrum_is_recovered_through_a_mask():
    np.random.seed(0)
    l = np.arange(1.0, 97)
    truth = l**-3 * (1 + 4 * np.exp(-(((l - 50) / 8) ** 2)))
    twins = gaussian_like(SkyMap(healpy.synfast(truth, 32), nest=False), CUT, count=10)
    ratio = np.mean([healpy.anafast(twin.ring()) for twin in twins], axis=0) / truth
    np.testing.assert_allclose(ratio[20:80].reshape(5, 12).mean(axis=1), 1, atol=0.12)


def test_no_masked_value_affects_a_twin_and_more_draws_extend_the_list():
    sky = lognormal_sky(32, seed=0)
    spoilt = SkyMap(np.where(CUT.values, sky.values, 1e20), nest=True, frame="icrs", unit="K")
    one, two = gaussian_like(sky, CUT), gaussian_like(spoilt, CUT, count=2)
    np.testing.assert_array_equal(one[0].values, two[0].values)
    assert (two[0].frame, two[0].unit) == ("icrs", "K") and not np.allclose(two[0].values, two[1].values)


@pytest.mark.parametrize("mask", [None, FOOTPRINT], ids=["full", "footprint"])
def test_random_phases_keep_the_observed_power(mask):
    sky = lognormal_sky(32, slope=1, seed=0)
    twin = phase_randomised(sky, mask=mask, seed=1)
    np.testing.assert_allclose(power(twin, None), power(sky, mask), rtol=0.02)


def test_a_polarised_sky_and_its_twins_have_the_stated_spectra():
    sky = polarised_sky(32, b_over_e=0.3, te=0.5, gaussian=True, seed=0)
    own = tt, ee, bb, te, eb, tb = spectra(sky)
    np.testing.assert_allclose([bb / ee, te / np.sqrt(tt * ee), eb / ee], [0.3, 0.5, 0], atol=0.04)
    twins = np.mean([spectra(twin) for twin in gaussian_like(sky, CUT, count=5)], axis=0)
    np.testing.assert_allclose(twins[:4], own[:4], rtol=0.04)


def test_twins_of_bins_keep_their_correlations_in_any_units():
    bins = lognormal_bins(32, 3, correlation=-0.7, slope=1, contrast=0.3, seed=0)
    logs = np.log([sky.values for sky in bins.values()])
    np.testing.assert_allclose(np.corrcoef(logs)[0], [1, -0.7, 0.49], atol=0.03)
    bins["bin2"] = bins["bin2"].with_values(1e21 * bins["bin2"].values)
    own, twin = (
        np.corrcoef([sky.values for sky in one.values()]) for one in (bins, *gaussian_like(bins, CUT))
    )
    np.testing.assert_allclose(twin, own, atol=0.04)


@pytest.mark.parametrize(("option", "names"), [("--bins=2", ["bin1", "bin2"]), ("--polarised", ["T", "P"])])
def test_the_command_writes_channels(option, names, tmp_path):
    assert main(["simulate", "-o", str(tmp_path), "--nside=8", "-n1", "--slope=2", "--gaussian", option]) == 0
    paths = skyscat.read_catalog(tmp_path / "catalog.csv").paths
    assert [list(skyscat.read_maps(path)) for path in paths] == [names] * 2


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"count": 0}, "count"),
        ({"count": 10**12}, "memory"),
        ({"mask": [CUT, CUT]}, "one sky and one mask"),
        ({"mask": SkyMap(LATITUDE > 88, nest=True)}, "32 observed pixels"),
    ],
)
def test_impossible_twins_are_refused(wrong, cause):
    with pytest.raises(InputError, match=cause):
        gaussian_like(lognormal_sky(32, seed=0), **wrong)


@pytest.mark.parametrize("dip", [1, 0.01], ids=["over the noise", "under the noise"])
def test_draws_are_normal_and_have_their_spectrum(dip):
    l = np.arange(96)
    power = np.where((l >= 5) & (l < 15), dip, 1.0)
    spectra = Spectra(power[:, None, None], np.full((1, 1), 0.5), (0,))
    random = np.random.default_rng(0)
    maps = np.vstack([spectra.draw(random) for _ in range(30)])
    found = np.mean([healpy.anafast(healpy.reorder(one, n2r=True), lmax=64) for one in maps], axis=0)
    np.testing.assert_allclose((found / power[:65])[5:].reshape(6, 10).mean(axis=1), 1, atol=0.03)
    assert kstest(maps.ravel() / maps.std(), "norm").pvalue > 0.01


def test_a_draw_on_the_rings_of_a_footprint_is_the_whole_one_there():
    field = as_field(lognormal_sky(32, seed=0), "healpix", mask=FOOTPRINT)
    skies, seen = GaussianSkies(field, 0), FOOTPRINT.values > 0
    whole, part = (skies.draw(1, whole=whole).scalar.components[0] for whole in (True, False))
    np.testing.assert_allclose(part[seen], whole[seen], atol=1e-5)
    assert not np.allclose(part, whole, atol=0.1)
