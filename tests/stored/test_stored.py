"""Files that earlier versions wrote still open, and mean what they meant."""

import hashlib
import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import healpy as hp
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import skyscat
from skyscat.io.netcdf import FORMAT_VERSION

LABELS = ["gaussian", "lognormal"]
WAVELETS = {"format1": "uniform", "format2": "sharp", "format3": "sharp"}
MAKE = SimpleNamespace(**runpy.run_path(Path(__file__).with_name("make.py")))
FILES = sorted(Path(__file__).parent.glob("format*/*.nc"))
MODELS = [path for path in FILES if path.stem.endswith(("model", "regressor"))]
RESULTS = [path for path in FILES if path not in MODELS]


def name_of(path):
    return f"{path.parent.name}/{path.stem}"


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


@pytest.mark.parametrize("path", RESULTS, ids=name_of)
def test_a_result_loses_nothing_if_saved_again(path, tmp_path):
    skyscat.load(path).save(tmp_path / "again.nc")
    stored, again = xr.load_dataset(path), xr.load_dataset(tmp_path / "again.nc")
    relabelled = {"wavelength"} if path.parent.name == "format1" else set()  # by the windows' peaks
    for name in stored.variables.keys() - relabelled:
        assert stored.variables[name].equals(again.variables[name]), name
    assert json.loads(again.attrs.get("settings", "{}")) == json.loads(stored.attrs.get("settings", "{}"))
    for name in stored.attrs.keys() - {"skyscat_format", "skyscat_version", "settings"}:
        assert_array_equal(again.attrs[name], stored.attrs[name])


@pytest.mark.parametrize("path", MODELS, ids=name_of)
def test_a_model_gives_the_verdicts_of_its_release_even_if_saved_again(path, tmp_path):
    expected = json.loads(path.with_name("verdicts.json").read_text())[path.name]
    instruments = expected.pop("instruments", None)
    skyscat.load(path).save(tmp_path / "again.nc")
    for model in map(skyscat.load, (path, tmp_path / "again.nc")):
        verdict = MAKE.judged(model, path)
        found = MAKE.numbers(model, verdict)
        assert instruments is None or list(verdict.instruments) == instruments
        for key in expected:
            assert_allclose(found[key], expected[key], rtol=1e-3, atol=1e-4, err_msg=key)


def test_a_cell_model_of_the_second_format_takes_weights_as_it_learnt_them():
    folder = Path(__file__).parent / "format2"
    sky = MAKE.changed_skies(folder)[0]
    weights = np.random.default_rng(0).uniform(0.5, 1, sky.values.size)
    found = skyscat.load(folder / "cell_model.nc").classify(sky, mask=sky.with_values(weights))
    assert 0.7 < found.sky.max() < 0.8  # and 0.9 if they were levelled


def test_a_regressor(folder):
    assert_allclose(skyscat.load(folder / "regressor.nc").predict(skies(folder)), [0, 1], atol=0.05)
