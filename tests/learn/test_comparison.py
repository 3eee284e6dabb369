"""The comparison of descriptors."""

import healpy as hp
import numpy as np
import pytest
from learn.populations import APART, CLOSE, fields, skies
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import skyscat
from skyscat import InputError, SkyClassifier, SkyRegressor
from skyscat.learn.comparison import are_numbers, compare, contenders
from skyscat.learn.patches import Patches, Slices
from skyscat.work import Runner


def test_each_score_is_that_of_a_classifier_trained_alone():
    images, labels, groups = fields("2d", 24)[0][:24], [0, 1] * 12, np.arange(24) // 4
    result = compare(
        images, labels, "2d", contenders("2d", ["scatcov", "rwst", "delta-variance"]), groups=groups
    )
    assert len(result.scores) == 3
    for score in result.scores:
        alone = SkyClassifier(score.descriptor).fit(images, labels, groups=groups)
        assert_array_equal(score.held_out.confusion, alone.held_out_.confusion)
        assert (score.features, score.held_out.groups) == (len(alone.feature_names_), 6)
        assert score.held_out.interval[0] < 0.5  # the two classes are one population


def test_a_cube_is_the_mean_of_its_slices_and_too_small_a_field_is_named():
    (cubes, labels), spectrum = fields("3d", 3), skyscat.PowerSpectrum()
    assert_allclose(Slices(spectrum).transform(cubes), spectrum.transform(cubes).mean(axis=1), atol=1e-5)
    result = compare(cubes, labels, "3d", contenders("3d", ["power-spectrum", "delta-variance"]))
    assert [score.name for score in result.scores] == ["power-spectrum"]
    assert "too small" in result.left_out["delta-variance"]


def test_parameters_go_to_the_descriptors_that_have_them():
    made = contenders("3d", parameters={"periodic": True, "scales": 2, "rwst.scales": 3})
    assert (made["wst3d"].scales, made["scatcov-2d"].scales, made["rwst"].scales) == (2, 2, 3)
    assert made["3pcf"].periodic
    with pytest.raises(InputError, match="max_degree does not apply"):
        contenders("2d", parameters={"max_degree": 2})
    with pytest.raises(InputError, match="periodic does not apply"):
        contenders("healpix", parameters={"periodic": True})


def test_a_mask_that_one_class_has_goes_to_all_and_leaves_the_cells_that_it_touches():
    maps, labels = skies(APART, 4)
    north = maps[0].with_values(1.0 * (hp.pix2ang(32, np.arange(12288), nest=True, lonlat=True)[1] < 60))
    descriptors = contenders("healpix", ["scatcov", "power-spectrum"])
    result = compare(maps, labels, "healpix", descriptors, masks=[north] * 4 + [None] * 4)
    assert result.evened
    counts = [score.held_out.confusion.sum(axis=1).tolist() for score in result.scores]
    assert counts == [[48, 48]] * 2


def test_masked_cells_score_as_in_training_and_the_paired_interval_is_students():
    (maps, labels), descriptors = skies(CLOSE, 4), contenders("healpix", ["scatcov", "power-spectrum"])
    mask = skyscat.galactic_cut(maps[0], 5)
    result = compare(maps, labels, "healpix", descriptors, mask=mask)
    scores = {score.name: score.held_out for score in result.scores}
    for name, own in [("scatcov", None), ("power-spectrum", Patches(skyscat.PowerSpectrum()))]:
        alone = SkyClassifier(own, cells=1).fit(maps, labels, mask=mask).held_out_
        assert_array_equal(scores[name].confusion, alone.confusion)
        assert (scores[name].interval, scores[name].exact_accuracy) == (alone.interval, alone.exact_accuracy)
    first, second = (score.held_out.by_group[1] / 12 for score in result.scores)
    row = result.standings[0][1]
    expected = stats.ttest_rel(second, first).confidence_interval()
    assert_allclose([row.difference_low, row.difference_high], expected)
    assert row.tied == (expected.high >= 0)


def test_numbers_score_as_in_a_regression_with_a_row_for_each_target():
    random = np.random.default_rng(0)
    labels = random.uniform([2, 0.5], [3, 1], (15, 2))
    maps = [
        skyscat.simulate.lognormal_sky(16, slope=s, contrast=c, seed=i) for i, (s, c) in enumerate(labels)
    ]
    descriptors = contenders("healpix", ["scatcov", "angular-power-spectrum"])
    result = compare(maps, labels, "healpix", descriptors, names=["slope", "contrast"])
    header, *rows = result.rows()
    table = {(r["descriptor"], r["target"]): r for r in (dict(zip(header, row, strict=True)) for row in rows)}
    alone = SkyRegressor().fit(maps, labels).held_out_
    assert len(table) == 4 and result.cells is None
    assert_allclose([table["scatcov", t]["rms"] for t in ("slope", "contrast")], alone.rms, rtol=1e-3)

    # The width of the paired interval, against a bootstrap over the maps.
    squares = {score.name: score.held_out.by_group[1, :, 0] for score in result.scores}
    first, second = result.standings[0]
    draws = random.integers(15, size=(2000, 15))
    rms = [np.sqrt(squares[row.descriptor][draws].mean(axis=1)) for row in (second, first)]
    half = second.difference_high - second.difference
    assert half == pytest.approx(stats.t.ppf(0.975, 14) * np.std(rms[0] - rms[1]), rel=0.25)


@pytest.mark.parametrize(
    ("labels", "numbers"),
    [
        ([1, 3] * 4, False),
        ([2.5, 2.7, 2.9] * 4, False),
        (list(range(12)) * 2, False),
        (list("abcdefghijkl"), False),
        (range(12), True),
        (np.linspace(0, 1, 12).repeat(3), True),
        ([[1, 2], [1, 3]] * 4, True),
    ],
)
def test_numbers_are_told_from_classes(labels, numbers):
    assert are_numbers(labels) is numbers


def test_whole_maps_are_judged_if_asked_for_or_in_a_footprint():
    (maps, labels), descriptors = skies(APART, 3), contenders("healpix", ["scatcov"])
    for options in ({"whole": True}, {"mask": maps[0].with_values(1.0 * (np.arange(12288) < 2048))}):
        result = compare(maps, labels, "healpix", descriptors, **options)
        assert (result.cells, result.scores[0].held_out.confusion.sum()) == (None, 6)


def test_every_descriptor_keeps_to_the_range_of_scales():
    images, labels = fields("2d", 4)
    descriptors = contenders("2d", ["scatcov", "power-spectrum", "delta-variance"])
    for score in compare(images, labels, "2d", descriptors, min_scale=3, max_scale=8).scores:
        assert 3 <= score.wavelengths[0] <= score.wavelengths[1] <= 8
    descriptors["scatcov"].set_params(scales=1)
    reach = {score.name: score.wavelengths[1] for score in compare(images, labels, "2d", descriptors).scores}
    assert len(reach) == 3 and max(reach.values()) <= np.ceil(2 * reach["scatcov"])


@pytest.mark.parametrize(("error", "skip_bad"), [(ZeroDivisionError, False), (InputError, True)])
def test_a_failure_at_one_map_costs_only_its_row(error, skip_bad, monkeypatch):
    (images, labels), describe = fields("2d", 4), skyscat.RWST.describe

    def failing(self, field, cells=None):
        if np.allclose(field.scalar.components[0], images[5]):
            raise error("not this one")
        return describe(self, field, cells)

    monkeypatch.setattr(skyscat.RWST, "describe", failing)
    runner = Runner(skip_bad=skip_bad)
    result = compare(images, labels, "2d", contenders("2d", ["rwst", "scatcov"]), runner=runner)
    assert [(score.name, score.held_out.groups) for score in result.scores] == [("scatcov", 8)]
    assert "not this one" in result.left_out["rwst"] and not runner.skipped


def test_a_second_run_reuses_the_work_and_every_descriptor_takes_the_amplitude(tmp_path):
    images = np.random.default_rng(0).normal(size=(12, 32, 32)) * np.tile([1, 3], 6)[:, None, None]
    runner, descriptors = Runner(tmp_path), contenders("2d", parameters={"amplitude": True})
    assert all(descriptor.amplitude for descriptor in descriptors.values())
    some = {name: descriptors[name] for name in ("power-spectrum", "delta-variance")}
    for reused in (0, 12):
        result = compare(images, [1, 3] * 6, "2d", some, runner=runner)
        assert [score.held_out.accuracy for score in result.scores] == [1, 1] and runner.reused == reused


def test_q_and_u_go_to_the_descriptors_that_take_them():
    (q, labels), (u, _) = skies(APART, 3), skies(APART, 3, seed=1)
    maps = [skyscat.Spin2(*pair) for pair in zip(q, u, strict=True)]
    descriptors = contenders("healpix", ["scatcov", "angular-power-spectrum", "peaks"])
    result = compare(maps, labels, "healpix", descriptors, whole=True, exact=True)
    for score in result.scores:
        alone = SkyClassifier(score.descriptor, exact=True).fit(maps, labels)
        assert_array_equal(score.held_out.confusion, alone.held_out_.confusion)
        assert score.features == len(alone.feature_names_)
    assert list(result.left_out) == ["peaks"]
