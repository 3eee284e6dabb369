"""Zooming and smoothing fields, against patterns whose images are known."""

import healpy as hp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from skyscat import SkyMap, Spin2
from skyscat.maps.zooming import zoomed
from skyscat.pipeline import as_field
from skyscat.sphere import harmonics, healpix, resampling, smoothing


@pytest.mark.parametrize("distance", [0.7, 1.4])
@pytest.mark.parametrize(("geometry", "axes"), [("1d", 1), ("2d", 2), ("3d", 3)])
def test_a_wave_keeps_its_height_and_changes_its_length(geometry, axes, distance):
    along = np.indices((48,) * axes)[0] - 23.5
    field = zoomed(as_field(np.cos(0.7 * along), geometry), distance, np.random.default_rng(0))
    inside = abs(distance * along) < 21
    assert_allclose(field.scalar.components[0][inside], np.cos(0.7 * distance * along)[inside], atol=0.05)


@pytest.mark.parametrize("distance", [0.7, 1.4])
def test_a_patch_is_zoomed_about_its_middle_with_its_holes(distance):
    middle = hp.ang2vec(40, 30, lonlat=True)
    pixels = np.sort(hp.query_disc(512, middle, 0.1, nest=True))
    radius = np.arccos(healpix.vectors(512, pixels) @ middle)
    sky = SkyMap(np.where(radius < 0.03, np.nan, radius), pixels=pixels, nside=512, nest=True)
    found = zoomed(as_field(sky, "healpix"), distance, np.random.default_rng(0)).scalar.components[0]
    inside = abs(distance * radius - 0.05) < 0.015
    assert_allclose(found[inside], distance * radius[inside], atol=0.003)
    assert np.isnan(found[distance * radius < 0.025]).all()


def test_a_whole_sky_stays_whole_and_its_e_modes_stay_e():
    np.random.seed(0)
    band = np.exp(-((np.arange(64) - 25.0) ** 2) / 20)
    _, q, u = hp.synfast([band, band, 0 * band, 0 * band], 32, new=True)
    field = as_field(Spin2(SkyMap(q, nest=False), SkyMap(u, nest=False)), "healpix").nested()
    q, u = (
        hp.reorder(v, n2r=True) for v in zoomed(field, 1.2, np.random.default_rng(0)).channels[0].components
    )
    _, ee, bb, *_ = hp.anafast([0 * q, q, u], lmax=63) * (2 * np.arange(64) + 1)
    assert bb.sum() < 0.05 * ee.sum()
    assert np.average(np.arange(64), weights=ee) == pytest.approx(1.2 * 25, rel=0.06)


def test_a_small_patch_is_smoothed_without_the_whole_sky(monkeypatch):
    pixels = np.sort(hp.query_disc(128, hp.ang2vec(10, 30, lonlat=True), 0.15, nest=True))
    values, fwhm = np.random.default_rng(0).normal(size=len(pixels)), 3 * healpix.resolution(128)
    expected = smoothing.smoothed(resampling.scattered(values, pixels, 128), fwhm)[pixels]
    monkeypatch.delattr(harmonics, "analysis")
    assert_allclose(smoothing.smoothed(values, fwhm, pixels, 128), expected, atol=0.01)
