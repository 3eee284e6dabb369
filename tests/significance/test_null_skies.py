"""Null skies go through what the sky did: resampling, uneven noise, counting and weights."""

import healpy
import numpy as np
import pytest

import skyscat
from skyscat import InputError, SkyMap, Spin2, null_test
from skyscat.cli import main
from skyscat.simulate import gaussian_like, gaussian_sky
from skyscat.simulate.depth import noise_on
from skyscat.simulate.noise import shot_noise

HEIGHT = healpy.pix2vec(16, np.arange(3072), nest=True)[2]
RMS = np.exp(1.5 * HEIGHT)
ROUGH = np.random.default_rng(2).uniform(0.2, 1, 3072)


def sky(values):
    return SkyMap(np.asarray(values, float), nest=True)


def signal(seed):
    values = gaussian_sky(16, slope=1, seed=seed).values
    return (values - values.mean()) / values.std()


def noisy(seed):
    return sky(signal(seed) + np.random.default_rng([seed, 1]).normal(0, RMS))


def largest(test):
    return test.features["deviation"].abs().max()


def test_interpolation_is_allowed_for_and_heavy_tails_are_not():
    random = np.random.default_rng(0)
    turned = healpy.Rotator(coord="CG").rotate_map_pixel(random.normal(size=12 * 64**2))
    test = null_test(SkyMap(turned, nest=False), draws=19)
    row = test.features.loc["sparsity[0,0]"]
    assert row["value"] - row["expected"] > 6 * row["scatter"] and abs(row["deviation"]) < 2
    assert null_test(sky(random.standard_t(6, 4 * 3072)), draws=99).p_value <= 0.05


def test_draws_are_transformed_as_the_sky_is():
    test = null_test(gaussian_sky(32, slope=3, seed=0), transform="asinh", draws=19)
    assert test.features["deviation"].filter(like="sparsity").abs().max() < 3


def test_uneven_noise_passes_once_it_is_stated_or_weighted():
    assert largest(null_test(noisy(0), draws=99)) > 10
    stated = null_test(noisy(0), noise=sky(RMS), draws=19)
    weighted = null_test(noisy(0), mask=sky(RMS**-2), draws=19)
    assert largest(stated) < 5 and "uneven noise" in stated.summary()
    assert largest(weighted) < 5 and "follows the weights" in weighted.summary()
    assert null_test(sky(signal(0)), mask=sky(RMS**-2), draws=19).against == "Gaussian skies"


def test_noise_is_averaged_down_with_the_sky_at_the_rim_of_a_footprint():
    rms = np.where(healpy.pix2vec(32, np.arange(12288), nest=True)[0] > 0.3, 2.0, np.nan)
    observed = sky(rms * np.random.default_rng(0).normal(size=len(rms)))
    assert largest(null_test(observed, noise=sky(rms), nside=16, draws=19)) < 5
    counts = np.isfinite(rms).reshape(-1, 4).sum(axis=1)
    found, _ = noise_on(observed.degraded(16).to_field().grid, sky(rms), None, None)
    np.testing.assert_allclose(found[counts > 0], 2 / np.sqrt(counts[counts > 0]))


def test_noise_is_averaged_down_with_the_skys_weights():
    rms = np.tile([1.0, 1, 10, 10], 3072)
    observed = sky(rms * np.random.default_rng(0).normal(size=len(rms)))
    test = null_test(observed, mask=sky(rms**-2), noise=sky(rms), nside=16, draws=19)
    assert largest(test) < 5  # a plain mean would have 25 times the variance, and be refused


def test_twins_have_the_signal_and_the_noise_of_each_pixel():
    twins = np.array([twin.values for twin in gaussian_like(noisy(1), count=40, noise=sky(RMS))])
    for zone in (HEIGHT < -0.5, HEIGHT > 0.5):
        np.testing.assert_allclose(twins[:, zone].var(), np.mean(1 + RMS[zone] ** 2), rtol=0.06)


def test_counts_get_poisson_draws_and_a_rounded_map_does_not():
    random = np.random.default_rng(0)
    twin = gaussian_like(sky(random.poisson(0.5, 3072)), keep_zeros=True)[0].values
    assert np.array_equal(twin, twin.round()) and np.mean(twin == 0) == pytest.approx(np.exp(-0.5), abs=0.04)
    test = null_test(sky(random.poisson(0.2, 4 * 3072)), nside=16, keep_zeros=True, draws=19)
    assert "Poisson counts" in test.summary() and largest(test) < 5
    assert (gaussian_like(sky(np.round(1000 + 10 * signal(0))))[0].values % 1).any()


@pytest.mark.parametrize("bits", [6, 12])
def test_a_sky_packed_into_integers_is_not_taken_for_counts(bits):
    values = gaussian_sky(64, slope=0, seed=0).values
    packed = np.round((values - values.min()) / np.ptp(values) * 2**bits)
    assert shot_noise(sky(0.37 * packed).to_field()) is None


@pytest.mark.parametrize("step", [0.01, 0.001])
def test_twins_of_rounded_dust_are_gaussian(data, step):
    dust = skyscat.read_map(data / "sky/dust_ebv_SFD_healpix_lowres.fits")
    rounded = sky(step * np.round(dust.values / step))
    cut = sky(abs(healpy.pix2vec(64, np.arange(49152), nest=True)[2]) > 0.5)
    assert shot_noise(rounded.to_field()) is None
    twin = gaussian_like(rounded, cut, keep_zeros=True)[0]
    assert twin.values.min() < 0  # where counts would stop


def test_counts_keep_their_noise_when_averaged_down_around_holes():
    random = np.random.default_rng(0)
    counts = sky(np.where(random.random(12288) < 0.1, np.nan, random.poisson(5, 12288)))
    test = null_test(counts, nside=16, draws=19)
    assert "Poisson counts" in test.against and largest(test) < 5
    assert shot_noise(counts.to_field().degraded(16)).exposure.max() == pytest.approx(4)


@pytest.mark.parametrize(("empty", "depth"), [(-1, 1.0), (-1, 2 + HEIGHT), (0, 2 + HEIGHT), (-1, ROUGH)])
def test_counts_over_their_expected_number_get_shot_noise(empty, depth):
    expected = 0.7 * depth * (HEIGHT > -0.5)
    counts = np.random.default_rng(1).poisson(expected)
    ratio = sky(np.float32(counts / np.where(expected > 0, expected, np.nan) + empty))
    twin = (gaussian_like(ratio, sky(expected))[0].values - empty) * expected
    np.testing.assert_allclose(twin, twin.round(), atol=1e-4)
    assert np.mean(twin < 0.5) == pytest.approx(np.exp(-expected).mean(), abs=0.04)
    assert largest(null_test(ratio, mask=sky(expected), draws=19)) < 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"noise": sky(1000 * RMS)}, "Check its unit"),
        ({"noise": sky(np.where(HEIGHT > 0, RMS, np.nan))}, "lacks pixels"),
        ({"noise": {"T": sky(RMS)}}, "each channel"),
        ({"noise": sky(RMS), "transform": "rank"}, "does not hold"),
        ({"noise": sky(RMS), "against": [noisy(1)] * 5}, "for Gaussian skies"),
    ],
)
def test_noise_that_cannot_be_the_skys_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        null_test(noisy(0), **arguments)


def test_the_command_takes_a_map_of_noise(tmp_path, capsys):
    noisy(0).save(tmp_path / "sky.fits")
    sky(RMS).save(tmp_path / "rms.fits")
    assert main(["test", f"{tmp_path}/sky.fits", "--noise", f"{tmp_path}/rms.fits", "--draws", "19"]) == 0
    assert repr(null_test(tmp_path / "sky.fits", noise=sky(RMS), draws=19)) in capsys.readouterr().out


@pytest.mark.parametrize("spin", [0, 2])
def test_weights_are_refused_only_if_they_cluster_with_the_sky(spin):
    def observed(seed):
        if not spin:
            return sky(signal(seed))
        alm = healpy.map2alm(healpy.reorder(signal(seed), n2r=True))
        return Spin2(*(SkyMap(part, nest=False) for part in healpy.alm2map([alm, alm, 0 * alm], 16)[1:]))

    simulations = [observed(seed) for seed in range(1, 20)]
    own, other = (np.random.default_rng(0).poisson(25 * np.exp(0.2 * signal(seed))) for seed in (0, 99))
    descriptor = skyscat.ScatCov(scales=2)
    with pytest.raises(InputError, match="expected counts"):
        null_test(observed(0), simulations, sky(own), descriptor)
    with pytest.raises(InputError, match="expected counts"):
        null_test(observed(0), simulations, sky(1 / own), descriptor)
    assert null_test(observed(0), simulations, sky(other), descriptor).count == 19


def test_a_galaxy_is_tested_under_a_window_that_follows_it():
    galaxy = sky(signal(0) + 30 * np.exp(-3 * abs(HEIGHT)))
    simulations = [sky(signal(seed)) for seed in range(1, 20)]
    for window in (1.01 - HEIGHT**2, (2 - 4 * abs(HEIGHT)).clip(0, 1)):
        with pytest.warns(UserWarning, match="mask follows the sky"):
            assert null_test(galaxy, simulations, sky(window), skyscat.ScatCov(scales=2)).p_value == 0.05


def test_a_level_of_noise_is_refused_with_the_remedy():
    with pytest.raises(InputError, match="even noise is part of the spectrum"):
        null_test(noisy(0), noise=1.0, draws=19)
