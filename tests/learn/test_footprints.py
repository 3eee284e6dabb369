"""Training on partial skies at an nside whose whole sphere could not be held."""

import numpy as np

import skyscat
from skyscat import ScatCov, SkyClassifier, SkyMap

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
    skewed = skyscat.load(tmp_path / "m.nc").classify(patch(101)).probabilities[:, 1]
    seen = np.flatnonzero(np.isfinite(skewed))
    np.testing.assert_array_equal(seen, np.unique(mask.pixels // (NSIDE // 512) ** 2))
    assert (skewed[seen] > 0.5).all()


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
