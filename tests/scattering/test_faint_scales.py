"""Scales and cells with very little power, with none, or with hardly any sky."""

import healpy as hp
import numpy as np
import pytest
from fields import SHAPES, assert_identical, gaussian_skies, skewed, worst_error

from skyscat import InputError, ScatCov
from skyscat.scattering import estimates

LATITUDE = hp.pix2ang(32, np.arange(12 * 32**2), nest=True, lonlat=True)[1]


@pytest.mark.parametrize("brightness", [1e3, 1e4, 1e5, 1e7, 1e9])
@pytest.mark.parametrize("masked", [False, True])
def test_faint_cells_beside_a_bright_band(brightness, masked):
    x = skewed(LATITUDE.shape) ** 0.2 * np.where(abs(LATITUDE - 10) < 4, brightness, 1)
    call = {"cells": 2, "mask": LATITUDE > -60 if masked else None}
    usual, exact = (ScatCov(nest=True, dtype=dtype)(x, **call) for dtype in ("float32", "float64"))
    assert np.isfinite(usual.S2).mean() > 0.8
    assert worst_error(usual, exact) < 0.01


def test_only_a_map_that_needs_float64_gets_it(monkeypatch):
    ordinary = gaussian_skies(32, 1, slope=4)[0]
    bright = skewed(LATITUDE.shape) * np.where(LATITUDE > 80, 1e8, 1)
    scat, passes, scatter = ScatCov(nest=True), [], estimates.shared_scatter

    def counted(batch, kernels):
        passes.append((batch.plan.geometry.dtype, len(batch.places)))
        return scatter(batch, kernels)

    monkeypatch.setattr(estimates, "shared_scatter", counted)
    together = scat([ordinary, bright], cells=2)
    assert passes == [("float32", 2), ("float64", 1)]
    assert_identical(together[0], scat(ordinary, cells=2))

    needs = []
    monkeypatch.setattr(estimates.memory, "require", lambda size, job, _: needs.append((job, size)))
    scat(bright, cells=2)
    assert "float64" in needs[-1][0] and needs[-1][1] > 5 * bright.nbytes


@pytest.mark.parametrize("geometry", SHAPES)
def test_a_constant_field_has_no_coefficients(geometry):
    c = ScatCov(geometry, nest=True)(np.full(SHAPES[geometry], 3.0))
    assert c.S0[0] == 3
    assert all(np.isnan(getattr(c, name)).all() for name in ("S1", "S2", "S3", "S4"))


@pytest.mark.parametrize("wavelet", ["sharp", "uniform", "foscat"])
def test_a_flat_cell_is_nan(wavelet):
    c = ScatCov(nest=True, wavelet=wavelet, scales=2)(np.maximum(LATITUDE - 20, 0) + 7, cells=2)
    height = hp.pix2ang(2, np.arange(48), nest=True, lonlat=True)[1]
    assert np.isnan(c.S2[height < -30]).all() and np.isnan(c.S4[height < -30]).all()
    assert (c.S2[height > 10] > 0).all()


def test_a_cell_of_which_a_pixel_or_two_is_left_is_nan():
    mask = np.ones(12 * 32**2)
    mask[2:256] = 0  # these two pixels border on whole cells
    c = ScatCov(nest=True)(skewed(len(mask)), mask=mask, cells=2)
    assert np.isnan(c.S2[0]).all() and not c.sky_fraction[0].any()
    assert np.isfinite(c.S2[4:]).all()


def test_low_weights_do_not_count_as_little_sky():
    mask = np.where(np.arange(12 * 32**2) < 256, 0.003, 1)
    assert np.isfinite(ScatCov(nest=True)(skewed(len(mask)), mask=mask, cells=2).S2[0, 0]).all()


def test_a_footprint_of_a_few_pixels_is_refused():
    with pytest.raises(InputError, match="no sky"):
        ScatCov("2d")(skewed((32, 32)), mask=np.pad(np.ones((3, 3)), (10, 19)))


def test_the_coarse_scales_of_plain_noise_take_no_second_pass(monkeypatch):
    """Differences of noise fall as fast along a series as noise itself does on the sphere."""
    series = np.diff(np.random.default_rng(0).normal(size=2**16 + 1))
    exact = ScatCov("1d", scales=14, dtype="float64")(series)
    assert 1e-10 < exact.S2.min() / series.var() < 1e-8
    monkeypatch.delattr(estimates, "_in_float64")
    np.testing.assert_allclose(ScatCov("1d", scales=14)(series).S2, exact.S2, rtol=0.01)
