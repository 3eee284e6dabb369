"""Patches of a sky, and the comparison of descriptors."""

import healpy as hp
import numpy as np
import pytest
from learn.populations import APART, fields, skies
from numpy.testing import assert_allclose, assert_array_equal

import skyscat
from skyscat import InputError, SkyClassifier
from skyscat.learn.comparison import Rivals, compare, contenders
from skyscat.learn.patches import Patches, Slices, patch_directions, patches_of
from skyscat.pipeline import as_field


@pytest.mark.parametrize(("cells", "cell"), [(1, 0), (1, 5), (4, 100)])
def test_a_patch_has_the_area_of_its_cell_and_mostly_covers_it(cells, cell):
    directions = patch_directions(cells, cell, 200)
    steps = np.gradient(directions, axis=(1, 2))
    areas = np.linalg.norm(np.cross(*steps, axis=0), axis=0)
    assert areas.sum() == pytest.approx(hp.nside2pixarea(cells), rel=0.01)
    assert areas[hp.vec2pix(cells, *directions, nest=True) == cell].sum() > 0.8 * areas.sum()


def test_a_patch_shows_the_sky_where_it_says():
    direction = np.array([0.3, -0.5, 0.8])
    sky = as_field(direction @ hp.pix2vec(32, np.arange(12288), nest=True), "healpix", nest=True)
    for cell, patch in zip(range(12), patches_of(sky, 1), strict=True):
        expected = np.tensordot(direction, patch_directions(1, cell, 32), 1)
        assert_allclose(patch.scalar.components[0], expected, atol=5e-3)


def rivals_of(field):
    descriptors = contenders("healpix", ["scatcov", "angular-power-spectrum"])
    descriptors["planar"] = Patches(skyscat.PowerSpectrum())
    return Rivals(descriptors, {name: d.table(field.grid, 1) for name, d in descriptors.items()})


def test_every_descriptor_loses_the_same_cells_and_sees_nothing_under_the_mask():
    sky = skies(APART, 4)[0][0].values
    weights = abs(hp.pix2ang(32, np.arange(12288), nest=True, lonlat=True)[1]) < 60
    given = [as_field(np.where(weights, sky, v), "healpix", mask=weights, nest=True) for v in (1, 1e9)]
    first, second = (rivals_of(field).describe(field, 1).values for field in given)
    assert_array_equal(first, second)
    for column in (0, -1):  # the equatorial base pixels end at 42 degrees
        assert np.flatnonzero(np.isfinite(first[:, column])).tolist() == [4, 5, 6, 7]


def test_the_sphere_reads_nothing_past_a_cells_edge():
    sky, other = (each.values for each in skies(APART, 1)[0])
    changed = np.where(np.isin(np.arange(12288) // 1024, [0, 1, 8, 9, 4, 6]), other, sky)  # around cell 5
    given = [as_field(values, "healpix", nest=True) for values in (sky, changed)]
    first, second = (rivals_of(field).describe(field, 1).values[5, :60] for field in given)
    assert np.isfinite(first).sum() > 30
    assert_allclose(first, second, atol=2e-3)


@pytest.mark.parametrize("cells", [None, 1])
def test_a_descriptor_of_images_classifies_skies_through_patches(cells, tmp_path):
    SkyClassifier(Patches(skyscat.PowerSpectrum()), cells).fit(*skies(APART, 4)).save(tmp_path / "m.nc")
    maps, labels = skies(APART, 1, seed=1)
    assert skyscat.load(tmp_path / "m.nc").score(maps, labels, mask=skyscat.galactic_cut(maps[0], 5)) > 0.85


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


def test_cells_that_one_class_lacks_are_dropped_from_all():
    maps, labels = skies(APART, 4)
    north = maps[0].with_values(1.0 * (hp.pix2ang(32, np.arange(12288), nest=True, lonlat=True)[1] < 60))
    descriptors = contenders("healpix", ["scatcov", "power-spectrum"])
    result = compare(maps, labels, "healpix", descriptors, masks=[north] * 4 + [None] * 4)
    assert result.evened
    assert [score.held_out.confusion.sum(axis=1).tolist() for score in result.scores] == [[32, 32]] * 2
