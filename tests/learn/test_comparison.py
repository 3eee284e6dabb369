"""Patches of a sky, and the comparison of descriptors."""

import healpy as hp
import numpy as np
import pytest
from learn.populations import APART, fields, skies
from numpy.testing import assert_allclose, assert_array_equal

import skyscat
from skyscat import InputError, SkyClassifier
from skyscat.learn.comparison import compare, contenders
from skyscat.learn.panel import Panel, table_for
from skyscat.learn.patches import clear_patches, patch_wcs


@pytest.mark.parametrize(("cells", "cell"), [(1, 0), (1, 5), (4, 100)])
def test_a_patch_has_the_area_of_its_cell_and_mostly_covers_it(cells, cell):
    pixels = np.arange(hp.nside2npix(128))
    lon, lat = hp.pix2ang(128, pixels, nest=True, lonlat=True)
    x, y = patch_wcs(cells, cell, 16).wcs_world2pix(lon, lat, 0)
    near = hp.ang2vec(lon, lat, lonlat=True) @ hp.pix2vec(cells, cell, nest=True) > 0
    inside, own = near & (abs(x - 7.5) < 8) & (abs(y - 7.5) < 8), pixels // (128 // cells) ** 2 == cell
    assert inside.sum() == pytest.approx(own.sum(), rel=0.03)
    assert (inside & own).sum() > 0.8 * own.sum()


def test_a_patch_shows_the_sky_where_it_says():
    direction = np.array([0.3, -0.5, 0.8])
    patches = clear_patches(direction @ hp.pix2vec(32, np.arange(12288), nest=True), 1)
    for cell, patch in patches.items():
        lon, lat = patch_wcs(1, cell, 32).wcs_pix2world(*np.indices((32, 32))[::-1], 0)
        assert_allclose(
            patch, hp.ang2vec(lon.ravel(), lat.ravel(), lonlat=True).dot(direction).reshape(32, 32), atol=5e-3
        )
    assert len(patches) == 12


def test_every_descriptor_loses_the_same_cells_and_sees_nothing_under_the_mask():
    descriptors = contenders("healpix", ["scatcov", "angular-power-spectrum", "power-spectrum"])
    sky = skies(APART, 4)[0][0]
    panel = Panel(
        "healpix", descriptors, {n: table_for(d, "healpix", (12288,), 1) for n, d in descriptors.items()}
    )
    weights = (abs(hp.pix2ang(32, np.arange(12288), nest=True, lonlat=True)[1]) < 60).astype(float)
    first, second = (
        panel.described(sky.with_values(np.where(weights, sky.values, v)), weights, 1) for v in (0, 1e9)
    )
    assert_array_equal(first["features"], second["features"])
    assert np.flatnonzero(first["sky"]).tolist() == [
        4,
        5,
        6,
        7,
    ]  # the equatorial base pixels end at 42 degrees
    for run, _ in panel.parts():
        assert_array_equal(np.isfinite(first["features"][:, run]).any(axis=1), first["sky"] > 0)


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
    panel = Panel("3d", {"it": spectrum}, {"it": table_for(spectrum, "3d", cubes[0].shape, None)})
    assert_allclose(
        panel.described(cubes[0], None, None)["features"][0],
        spectrum.transform(cubes[0]).mean(axis=0),
        atol=1e-5,
    )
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
