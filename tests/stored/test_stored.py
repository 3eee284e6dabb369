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
WAVELETS = {"format1": "uniform", "format2": "sharp", "format3": "sharp"}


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


def changed_skies(folder):
    """Give the stored skies as they are, smoothed, with noise and under a cut, and then an alien one."""
    random, pixel = np.random.default_rng(0), hp.nside2resol(16)
    rings = [sky.ring().astype(float) for sky in skies(folder)]
    changed = [*rings, *(hp.smoothing(ring, beam * pixel) for ring in rings for beam in (1, 3))]
    changed += [ring + random.normal(0, share * ring.std(), 3072) for ring in rings for share in (0.05, 0.3)]
    changed += [np.where(np.arange(3072) < 2000, rings[0], np.nan), random.random(3072)]
    return [skyscat.SkyMap(values, nest=False, frame="galactic") for values in changed]


@pytest.mark.parametrize("name", ["model.nc", "regressor.nc", "cell_model.nc", "patch_model.nc"])
def test_models_of_the_second_format_give_the_verdicts_of_its_release_even_if_saved_again(name, tmp_path):
    """`verdicts.json` is what that release gave. Of cells, it has the first of each sky."""
    folder = Path(__file__).parent / "format2"
    expected = json.loads((folder / "verdicts.json").read_text())[name]
    skyscat.load(folder / name).save(tmp_path / name)
    for model in map(skyscat.load, (folder / name, tmp_path / name)):
        judge = model.estimate if name == "regressor.nc" else model.classify
        found = judge(changed_skies(folder))
        assert list(found.instruments) == expected["instruments"]
        for key in expected.keys() - {"instruments"}:
            values = getattr(found, key)
            first = values[:, 0] if model.cells and values.ndim > 1 else values
            assert_allclose(first.astype(float), expected[key], rtol=1e-3, atol=1e-4)


def test_a_cell_model_of_the_second_format_takes_weights_as_it_learnt_them():
    folder = Path(__file__).parent / "format2"
    sky = changed_skies(folder)[0]
    weights = np.random.default_rng(0).uniform(0.5, 1, sky.values.size)
    found = skyscat.load(folder / "cell_model.nc").classify(sky, mask=sky.with_values(weights))
    assert 0.7 < found.sky.max() < 0.8  # and 0.9 if they were levelled


def test_a_regressor(folder):
    assert_allclose(skyscat.load(folder / "regressor.nc").predict(skies(folder)), [0, 1], atol=0.05)
