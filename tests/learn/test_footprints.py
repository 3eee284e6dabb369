"""Training on partial skies at an nside whose whole sphere could not be held."""

import numpy as np
import pandas as pd
import pytest

import skyscat
from skyscat import ScatCov, SkyClassifier, SkyMap
from skyscat.learn import ridge
from skyscat.learn.dataset import Block, Dataset

NSIDE, SIDE = 2**15, 128
PIXELS = 5 * NSIDE**2 + 12345 * SIDE**2 + np.arange(SIDE**2)


def patch(seed, pixels=PIXELS):
    """Give white noise, which is skewed for an odd seed."""
    values = np.random.default_rng(seed).normal(size=len(pixels))
    return SkyMap(np.exp(values) if seed % 2 else values, pixels=pixels, nside=NSIDE, nest=True)


def test_fine_cells_are_classified_under_a_stored_mask(tmp_path):
    mask = SkyMap(np.ones(3 * SIDE**2 // 4), pixels=PIXELS[SIDE**2 // 4 :], nside=NSIDE, nest=True)
    model = SkyClassifier(ScatCov(scales=2), cells=512, exact=True)
    model.fit([patch(seed) for seed in range(8)], ["plain", "skewed"] * 4, mask=mask).save(tmp_path / "m.nc")
    verdict = skyscat.load(tmp_path / "m.nc").classify(patch(101))
    cells = np.unique(PIXELS // (NSIDE // 512) ** 2)
    np.testing.assert_array_equal(verdict.cell_numbers, cells)
    np.testing.assert_array_equal(verdict.seen, [False, True, True, True])
    assert (verdict.probabilities[1:, 1] > 0.5).all()
    assert len(model.held_out_.plane) == 8 * 3
    for name in ("v.csv", "v.fits"):
        verdict.save(tmp_path / name)
    np.testing.assert_array_equal(pd.read_csv(tmp_path / "v.csv")["cell"], cells[1:])
    written = skyscat.read_map(tmp_path / "v.fits", field="P_1")
    np.testing.assert_array_equal(written.pixels[np.isfinite(written.listed)], cells[1:])


@pytest.mark.parametrize("cells", [1, 10**6])
def test_a_regression_is_as_tolerant_however_few_of_the_cells_have_sky(cells):
    """A feature that shifts by as much as it varies gets half its weight."""
    x = np.random.default_rng(0).normal(size=(500, 1))
    items, block = np.arange(500), Block(np.arange(500) * cells, np.ones(500), x)
    data = Dataset(lambda: [block], 1, x, items, items % 5, per_item=cells)
    surface = ridge.fit_surfaces(data, ridge.Options(0, 1e-6), tolerance=np.eye(1))[-1]
    assert surface.weights[1, 0] == pytest.approx(0.5, abs=0.05)


def test_footprints_that_differ_by_class_are_evened():
    maps = [patch(seed, PIXELS if seed % 2 else PIXELS[: SIDE**2 // 2]) for seed in range(8)]
    model = SkyClassifier(ScatCov(scales=2), exact=True).fit(maps, ["plain", "skewed"] * 4)
    assert model.evened_
    assert list(model.predict([patch(100), patch(101, PIXELS[: SIDE**2 // 2])])) == ["plain", "skewed"]


def test_the_defaults_a_beam_a_depth_and_another_frame_all_keep_to_the_footprint(tmp_path):
    maps, labels = [patch(seed) for seed in range(8)], ["plain", "skewed"] * 4
    for sky in maps:
        sky.frame = "icrs"
    depth = maps[0].with_values(np.linspace(0.1, 0.2, len(PIXELS)))
    mask = maps[0].with_values(np.ones(len(PIXELS))).rotated("galactic")
    for options in ({}, {"beam": 0.15, "noise": depth, "exact": True}):
        SkyClassifier(**options).fit(maps, labels, mask=mask).save(tmp_path / "m.nc", overwrite=True)
        model = skyscat.load(tmp_path / "m.nc")
        assert list(model.predict(model.measured([patch(100), patch(101)], simulated=True))) == labels[:2]
    np.testing.assert_allclose(model.noise.values_on(PIXELS), depth.listed)
