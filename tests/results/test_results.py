"""What every descriptor and every result does alike."""

import json

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import skyscat
from skyscat import AngularPowerSpectrum, InputError, ScatCov, SkyMap, ThreePCF
from skyscat.cli import main
from skyscat.results.result import Result

PIXELS = 3072
CASES = [
    (ScatCov(nest=True, scales=3), (PIXELS,)),
    (AngularPowerSpectrum(nest=True), (PIXELS,)),
    (ThreePCF([1, 2, 4], 2), (16, 16)),
]
every = pytest.mark.parametrize(("descriptor", "shape"), CASES, ids=lambda case: type(case).__name__)


def lognormal(*shape, seed=0):
    return np.random.default_rng(seed).lognormal(size=shape)


@every
def test_batches_have_named_axes(descriptor, shape, tmp_path):
    batches = [descriptor(lognormal(4, *shape, seed=seed)) for seed in range(3)]
    result = type(batches[0]).stack(batches, ["a", "b", "c"], axis="model")
    assert (len(result), result.batch_axes, result[1].batch_axes) == (3, ("model", "map"), ("map",))
    assert result[:, 2].names == ("a", "b", "c") and result[1:].names == ("b", "c")
    flat = np.stack([batch.flatten() for batch in batches])
    assert_allclose(result.mean("map").flatten(), flat.mean(axis=1))
    deviation = flat.real.std(axis=0, ddof=1) + 1j * flat.imag.std(axis=0, ddof=1)
    assert_allclose(result.std("model").flatten(), deviation)
    assert_allclose((2 * result - result[0]).flatten(), 2 * flat - flat[0])
    table = result.to_pandas()
    assert list(table.columns) == result.feature_names()
    assert_array_equal(table.loc["b", 3], flat[1, 3])
    result.save(tmp_path / "result.nc")
    for again in (skyscat.load(tmp_path / "result.nc"), Result.from_arrays(result.to_arrays())):
        assert (again.names, again.batch_axes) == (result.names, result.batch_axes)
        assert_array_equal(again.flatten(), flat)
    with pytest.raises(TypeError):
        len(result[0, 0])


@every
def test_a_member_that_cannot_be_measured_is_nan(descriptor, shape):
    fields, masks = lognormal(3, *shape), np.ones((3, *shape))
    masks[1] = 0
    flat = descriptor(fields, mask=masks).flatten()
    assert np.isnan(flat[1]).all()
    assert_allclose(flat[[0, 2]], descriptor(fields[[0, 2]]).flatten(), rtol=1e-6)
    assert np.isnan(clone(descriptor).transform(fields, mask=masks)[1]).all()


@pytest.mark.parametrize("descriptor", [ScatCov(scales=3), AngularPowerSpectrum()])
def test_results_in_two_units_are_not_mixed(descriptor):
    kelvin, micro, same = (
        descriptor(SkyMap(lognormal(PIXELS), nest=True, unit=u)) for u in ("K", "uK", "1000 mK")
    )
    for call in (lambda: kelvin - micro, lambda: kelvin / micro, lambda: type(kelvin).stack([kelvin, micro])):
        with pytest.raises(InputError, match="in K and in uK"):
            call()
    assert not np.nan_to_num((kelvin - same).flatten()).any()


def test_errors_carry_through_differences_and_ratios():
    x, noise = np.random.default_rng(0).normal(size=(2, 12 * 32**2))
    scat = ScatCov(nest=True, scales=2)
    first, double, other = (scat(field, jackknife=2) for field in (x, 2 * x, noise))
    assert_allclose((double - first).errors.S2, 3 * first.errors.S2, rtol=1e-4)
    assert (double / first).errors.S2.max() < 1e-5 and double.normalized(first).errors.S2.max() < 1e-5
    assert_allclose((first - other).errors.S2, np.hypot(first.errors.S2, other.errors.S2), rtol=0.35)
    batch = scat([x, noise], jackknife=2)
    assert_allclose((batch - first).errors.S2[1], (other - first).errors.S2, rtol=1e-5)
    with pytest.warns(UserWarning, match="unlike patches"):
        assert (first - scat(noise, jackknife=1)).errors is None


def test_stats_converts_units_and_a_result_keeps_its_record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, unit, gain in (("a", "mK_CMB", 1), ("b", "uK_CMB", 1e3), ("c", "MJy/sr", 1)):
        SkyMap(gain * lognormal(PIXELS), nest=True, unit=unit).save(f"{name}.fits")
    assert main(["stats", "a.fits", "c.fits"]) == 1
    assert main(["stats", "a.fits", "c.fits", "--normalize"]) == 0
    assert main(["stats", "a.fits", "b.fits", "-o", "both.nc"]) == 0
    both = skyscat.load("both.nc")
    assert_allclose(both.S2[1], both.S2[0], rtol=1e-5)
    both.iso_mean().save("again.nc")
    inputs = json.loads(skyscat.load("again.nc").to_xarray().attrs["inputs"])
    assert [record["path"] for record in inputs["maps"]] == ["a.fits", "b.fits"]


@every
def test_transform_keeps_the_mask_of_fit(descriptor, shape):
    fields = lognormal(3, *shape)
    mask = np.indices(shape)[0] >= shape[0] // 4
    fitted = clone(descriptor).fit(X=fields, y=[0, 1, 0], mask=mask)
    assert_array_equal(fitted.transform(np.where(mask, fields, 1e6)), fitted.transform(fields, mask=mask))
    with pytest.raises(InputError, match="needs masks too"):
        clone(descriptor).fit(fields, mask=[mask] * 3).transform(fields)
    with pytest.raises(NotFittedError):
        clone(descriptor).get_feature_names_out()


def test_a_pipeline_takes_paths_routes_masks_and_gives_tables(tmp_path):
    paths = pd.Series([str(tmp_path / f"{i}.fits") for i in range(6)], index=list("abcdef"))
    mask = SkyMap(np.arange(PIXELS) > 700, nest=True)
    for i, path in enumerate(paths):
        SkyMap(lognormal(PIXELS, seed=i) ** (0.1 + i % 2), nest=True).save(path)
    with sklearn.config_context(enable_metadata_routing=True):
        scat = ScatCov(scales=2).set_fit_request(mask=True).set_transform_request(mask=True)
        pipeline = clone(make_pipeline(scat, LogisticRegression()).set_output(transform="pandas"))
        pipeline.fit(paths, [0, 1] * 3, mask=mask)
        assert pipeline.predict(paths, mask=mask).tolist() == [0, 1] * 3
        table = pipeline[0].transform(paths)
    assert list(table.index) == list("abcdef") and list(table.columns) == list(
        pipeline[0].get_feature_names_out()
    )
    assert_allclose(table, ScatCov(scales=2).transform([*map(skyscat.read_map, paths)], mask=mask), rtol=1e-6)


def test_amplitudes_are_in_the_unit_of_fit():
    kelvin, micro = (SkyMap(g * lognormal(PIXELS), nest=True, unit=u) for g, u in ((1, "K"), (1e6, "uK")))
    fitted = ScatCov(scales=2, amplitude=True).fit([kelvin])
    assert_allclose(fitted.transform([micro]), fitted.transform([kelvin]), atol=1e-4)


def test_stats_measures_each_row_of_a_set_of_series(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("curves.npy", lognormal(3, 2000))
    assert main(["stats", "curves.npy", "-o", "out.nc"]) == 0
    result = skyscat.load("out.nc")
    assert result.names == ("curves.npy:0", "curves.npy:1", "curves.npy:2")
    assert_allclose(result.S2, ScatCov("1d")(lognormal(3, 2000)).S2, rtol=1e-6)


def test_each_file_may_have_its_own_mask_and_a_dict_of_such_masks_is_not_kept(tmp_path):
    skies = [SkyMap(lognormal(PIXELS, seed=i), nest=True) for i in range(2)]
    masks = [SkyMap(np.arange(PIXELS) > cut, nest=True) for cut in (300, 900)]
    paths = [tmp_path / f"{i}.fits" for i in range(2)]
    for sky, path in zip(skies, paths, strict=True):
        sky.save(path)
    scat = ScatCov(scales=2)
    assert_allclose(scat.transform(paths, mask=masks), scat.transform(skies, mask=masks), rtol=1e-6)
    with pytest.raises(InputError, match="2 maps and 3 masks"):
        scat.transform(paths, mask=masks + masks[:1])
    fields = {"a": skies, "b": skies[::-1]}
    with pytest.raises(InputError, match="needs masks too"):
        scat.fit(fields, mask={"a": masks, "b": None}).transform(fields)
