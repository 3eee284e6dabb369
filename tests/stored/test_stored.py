"""Files that earlier versions wrote still open, and mean what they meant."""

import hashlib
import json
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import skyscat
from skyscat.io.netcdf import FORMAT_VERSION

LABELS = ["gaussian", "lognormal"]
WAVELETS = {"format1": "uniform", "format2": "sharp"}


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def folder(request):
    return Path(__file__).parent / f"format{request.param}"


def skies(folder):
    return [skyscat.read_map(folder / f"{label}.fits") for label in LABELS]


def test_maps(folder):
    for label, sky in zip(LABELS, skies(folder), strict=True):
        assert_array_equal(sky.ring(), hp.read_map(folder / f"{label}.fits"))
        assert (sky.nside, sky.frame, sky.unit) == (16, "galactic", "K")


def test_coefficients(folder):
    c, stored = skyscat.load(folder / "coefficients.nc"), xr.load_dataset(folder / "coefficients.nc")
    assert_array_equal(c.S4, stored.S4_real + 1j * stored.S4_imag)
    assert_allclose(
        c.errors.S2, np.sqrt(((stored.S2_jackknife - stored.S2) ** 2).sum("resample", skipna=False))
    )
    assert (c.settings.nside, c.settings.wavelet, c.settings.unit) == (16, WAVELETS[folder.name], "K")
    kept = abs(hp.pix2ang(16, np.arange(3072), nest=True, lonlat=True)[1]) >= 10
    assert_allclose(c.S0[:, 0], [sky.values[kept].mean() for sky in skies(folder)], rtol=1e-5)
    for name, record in zip(c.names, json.loads(stored.attrs["inputs"])["maps"], strict=True):
        assert record["sha256"] == hashlib.sha256((folder / name).read_bytes()).hexdigest()


def test_compressed_cross_coefficients_of_cells(folder):
    c, stored = skyscat.load(folder / "cells.nc"), xr.load_dataset(folder / "cells.nc")
    assert_array_equal(c.S3P, stored.S3P_real + 1j * stored.S3P_imag)
    assert (c.settings.cells, c.compression) == (1, tuple(stored.harmonic.values))
    assert c.dims("S2") == ("map", "cell", "j", "harmonic")


def test_a_baseline(folder):
    result, stored = skyscat.load(folder / "baseline.nc"), xr.load_dataset(folder / "baseline.nc")
    assert (result.kind, set(result.arrays)) == ("angular-power-spectrum", set(stored.data_vars))
    for name, array in result.arrays.items():
        assert_array_equal(array, stored[name])
    assert_allclose(result.S0, skies(folder)[0].values.mean(), rtol=1e-5)


def test_a_model(folder):
    model = skyscat.load(folder / "model.nc")
    assert list(model.predict(skies(folder))) == LABELS


def test_models_of_the_first_format_give_the_verdicts_of_its_release():
    folder = Path(__file__).parent / "format1"
    classifier, regressor = (skyscat.load(folder / name) for name in ("model.nc", "regressor.nc"))
    verdict, estimates = classifier.classify(skies(folder)), regressor.estimate(skies(folder))
    assert (classifier.descriptor_.wavelet, classifier.exact) == ("uniform", True)
    assert_allclose(verdict.probabilities[:, 0], [0.953782, 0.032571], atol=1e-4)
    assert_allclose(verdict.novelty, [-0.37091, 0.06468], atol=1e-3)
    assert_allclose(
        [estimates.values, estimates.errors], [[-0.00396, 1.00831], [0.01643, 0.02245]], atol=1e-4
    )


def test_a_regressor(folder):
    assert_allclose(skyscat.load(folder / "regressor.nc").predict(skies(folder)), [0, 1], atol=0.3)
