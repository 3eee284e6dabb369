"""Null tests: their calibration, their power, and the command."""

import csv

import healpy
import numpy as np
import pytest
from scipy import stats

import skyscat
from skyscat import InputError, ScatCov, SkyMap, null_test
from skyscat.cli import main
from skyscat.significance import ranking
from skyscat.significance.draws import TRIALS
from skyscat.simulate import gaussian_sky, lognormal_sky, polarised_sky
from skyscat.work import Runner

CUT = skyscat.galactic_cut(16, 20, frame="galactic")


def noise(seed, deviation=1.0, **labels):
    return SkyMap(np.random.default_rng(seed).normal(0, deviation, 3072), nest=True, **labels)


def test_a_deviation_is_that_from_a_fit_to_the_other_skies():
    random = np.random.default_rng(0)
    covariates = random.normal(size=(400, 2))
    features = covariates @ [[3.0], [1.0]] + random.normal(size=(400, 1))
    features[0] += 6
    design = np.c_[np.ones(400), covariates]
    fit, squares, *_ = np.linalg.lstsq(design[1:], features[1:])
    expected = (features[0] - design[0] @ fit) / np.sqrt(squares / 396)
    found = ranking.deviations(features, given=ranking.leading_directions(covariates, np.zeros(2)))[0]
    np.testing.assert_allclose(found, expected, rtol=0.005)


def test_every_rank_is_taken_once_when_each_sky_is_tested_against_the_rest():
    """With more features than skies, and heavy tails."""
    features = np.random.default_rng(0).standard_t(2, size=(20, 50)).cumsum(axis=1)
    found = []
    for shift in range(20):
        rolled = np.roll(features, shift, axis=0)
        scores = ranking.deviations(
            rolled[:, 3:], given=ranking.leading_directions(rolled[:, :3], np.zeros(3))
        )
        largest, distances = ranking.largest(scores), ranking.distances(scores)
        joint = np.maximum(largest, ranking.rescaled(distances, distances, largest))
        found.append(ranking.corrected(joint[0], joint))
    assert (np.sort(found) >= np.arange(1, 21) / 20 - 1e-9).all()
    assert np.mean(found) < 0.56


def test_gaussian_skies_of_a_steep_spectrum_get_uniform_p_values():
    def sky(seed):
        np.random.seed(seed)
        return SkyMap(healpy.synfast(np.r_[0, np.arange(1.0, 48) ** -4], 16), nest=False, frame="galactic")

    found = [null_test(sky(seed), mask=CUT, draws=19).p_value for seed in range(20)]
    assert stats.kstest(np.subtract(found, 0.025), "uniform").pvalue > 0.02


def test_a_lognormal_sky_fails_whatever_its_unit_and_whatever_the_mask_hides():
    sky = lognormal_sky(16, contrast=0.5, seed=0)
    first = null_test(sky, mask=CUT, draws=19)
    again = null_test(sky.with_values(np.where(CUT.values, 1e6 * sky.values - 7, 1e20)), mask=CUT, draws=19)
    assert first.p_value == again.p_value == 0.05 and first.deviations.loc["S3", 1] > first.threshold
    np.testing.assert_allclose(again.features["deviation"], first.features["deviation"], atol=2e-3, rtol=2e-3)


def test_cells_show_where_and_the_verdict_is_drawn(tmp_path):
    values = gaussian_sky(32, slope=1, seed=0).values
    values[4 * 1024 + np.arange(300, 700, 40)] += 12
    test = null_test(SkyMap(values, nest=True), cells=1, draws=39)
    assert test.cell_deviations.values.argmax() == 4 and test.where.values[4] == 0.025
    assert np.median(test.where.values) > 0.5
    np.testing.assert_array_equal(
        test.where.values <= 0.05, test.cell_deviations.values > test.cell_threshold
    )
    figure = test.plot(tmp_path / "test.png")
    cells = next(axes for axes in figure.axes if "each cell" in axes.get_title()).images[0]
    red, _, blue, _ = cells.to_rgba(test.cell_deviations.values).T
    np.testing.assert_array_equal(red > blue, test.where.values <= 0.05)
    assert len(figure.axes) >= 5
    assert len(repr(test).splitlines()) == 5 and "<table" in test._repr_html_()


def test_louder_noise_is_told_from_simulations_in_any_unit():
    simulations = [noise(seed, 1000, unit="mK") for seed in range(39)]
    assert null_test(noise(99, 1.1, unit="K"), simulations).p_value <= 0.05
    assert null_test(noise(99, unit="K"), simulations).p_value > 0.05


@pytest.mark.parametrize("holed", ["sky", "simulations"])
def test_missing_pixels_of_either_side_are_hidden_on_both(holed):
    skies = [noise(seed) for seed in range(20)]
    gappy = [sky.with_values(np.where(CUT.values, sky.values, np.nan)) for sky in skies]
    sky, simulations = (gappy[0], skies[1:]) if holed == "sky" else (skies[0], gappy[1:])
    expected = null_test(gappy[0], gappy[1:]).features["deviation"]
    np.testing.assert_allclose(null_test(sky, simulations).features["deviation"], expected, atol=1e-3)


def test_images_go_through_any_descriptor():
    images = np.random.default_rng(0).normal(size=(20, 32, 32))
    assert null_test(np.exp(images[0]), images[1:], descriptor=skyscat.WST2D(2, 4)).p_value == 0.05
    with pytest.raises(InputError, match="need a HEALPix map"):
        null_test(images[0], descriptor=skyscat.WST2D(2, 4))


def test_polarisation_is_tested_but_not_a_b_that_is_only_leakage():
    assert null_test(polarised_sky(16, seed=0)["P"], draws=19).p_value == 0.05
    with pytest.warns(UserWarning, match="B is not tested"):
        skies = [polarised_sky(16, b_over_e=0, gaussian=True, seed=seed) for seed in range(5)]
        tests = [null_test(sky, mask=CUT, draws=19) for sky in skies]
    assert np.median([test.p_value for test in tests]) > 0.05
    assert "S3(T,E)" in tests[0].deviations.index and "sparsity(B)[0,0]" not in tests[0].features.index


def test_a_rerun_reuses_its_draws_and_another_sky_does_not(tmp_path):
    runner = Runner(tmp_path)
    first = null_test(noise(0), draws=19, runner=runner)
    more = null_test(noise(0), draws=24, runner=runner)
    assert runner.reused == 19 + TRIALS
    np.testing.assert_array_equal(more.samples[:19], first.samples)
    null_test(noise(0, 2), draws=19, runner=runner)
    assert runner.reused == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sky": [noise(0), noise(1)]}, "must be one"),
        ({"sky": SkyMap(np.ones(3072), nest=True)}, "constant"),
        ({"against": "lognormal"}, "list of simulations"),
        ({"against": [noise(1)] * 2}, "at least 4"),
        ({"against": [noise(1).degraded(8)] * 5}, "nside 8"),
        ({"against": [{"a": noise(1)}] * 5}, "channels"),
        ({"against": [noise(1)] * 5, "draws": 5}, "for Gaussian skies"),
        ({"draws": 10**9}, "draws"),
        ({"descriptor": ScatCov}, "descriptor"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        null_test(**{"sky": noise(0)} | arguments)


def test_the_command_agrees_with_python(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = [f"{seed}.fits" for seed in range(20)]
    for seed, name in enumerate(names):
        lognormal_sky(16, seed=seed).save(name)
    options = ["--galactic-cut=20", "--transform=log", "--cells=1", "--where=w.fits", "-o", "out.csv"]
    assert main(["test", names[0], "--against", *names[1:], *options]) == 0
    expected = null_test(names[0], names[1:], CUT, transform="log", cells=1)
    with open("out.csv") as file:
        overall, *rows = csv.DictReader(file)
    deviations = [float(row["deviation"]) for row in rows]
    assert float(overall["p_value"]) == expected.p_value and repr(expected) in capsys.readouterr().out
    np.testing.assert_allclose(deviations, expected.features["deviation"], 1e-4)
    np.testing.assert_allclose(skyscat.read_map("w.fits").values, expected.where.values)
    assert main(["test", *names[:2]]) == main(["test", names[0], "--where", "x.fits"]) == 1


def test_a_simulated_cmb_passes_and_lensing_does_not(data):
    assert null_test(data / "sky/somecmbsimu_hpx_128.fits", nside=64, draws=19).p_value > 0.05
    assert null_test(data / "sky/takahashi_kappa_nside256.fits", nside=32, draws=19).p_value == 0.05
