"""What all the baselines have in common."""

import json
import subprocess
import sys

import numpy as np
import pytest
from baselines.samples import holes, lognormal
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import skyscat
from skyscat import (
    RWST,
    WST2D,
    WST3D,
    AngularPowerSpectrum,
    DeltaVariance,
    InputError,
    PowerSpectrum,
    Statistics,
    ThreePCF,
)
from skyscat.results.registry import descriptor_class, descriptor_name, descriptor_names

CASES = [
    (WST2D(3, 4), (24, 31)),
    (WST2D(3, 4, periodic=True), (21, 26)),
    (RWST(), (32, 35)),
    (WST3D(2, 2), (9, 12, 10)),
    (ThreePCF([1, 2, 4], 3), (17, 20)),
    (DeltaVariance(), (24, 31)),
    (DeltaVariance(periodic=True), (24, 31)),
    (PowerSpectrum(), (24, 31)),
    (AngularPowerSpectrum(nest=True), (768,)),
]
every = pytest.mark.parametrize(("descriptor", "shape"), CASES, ids=[repr(case[0]) for case in CASES])


def batch(shape, count):
    return np.array([lognormal(shape, seed) for seed in range(count)])


def assert_same(one, other):
    assert (type(one), one.settings, one.names) == (type(other), other.settings, other.names)
    assert one.arrays.keys() == other.arrays.keys()
    for name, array in one.arrays.items():
        assert_array_equal(array, other.arrays[name], strict=True)


@every
def test_no_value_under_the_mask_affects_any_bit(descriptor, shape):
    field, mask = lognormal(shape), holes(shape, 3, 3)
    expected = descriptor(field, mask=mask)
    assert not np.allclose(expected.flatten(), descriptor(field).flatten())
    for hidden in (1e30, -7, np.nan, np.inf):
        assert_same(descriptor(np.where(mask, field, hidden), mask=mask), expected)
    for hidden in (np.nan, -1.6375e30):
        assert_same(descriptor(np.where(mask, field, hidden)), expected)
    assert_same(descriptor(np.ma.array(field, mask=mask == 0)), expected)
    assert_same(descriptor(field, mask=np.ones(shape, bool)), descriptor(field))
    assert_allclose(descriptor(field, mask=mask / 4).features(), expected.features(), atol=1e-5)


@every
@given(exponent=st.integers(-30, 30), offset=st.floats(-1e6, 1e6), masked=st.booleans())
def test_features_ignore_units_and_zero_level(descriptor, shape, exponent, offset, masked):
    field, mask = lognormal(shape), holes(shape, 2, 3) if masked else None
    features = descriptor.transform((field + offset) * 10.0**exponent, mask=mask)
    assert features.dtype == float and np.isfinite(features).all()
    assert_allclose(features, descriptor.transform(field, mask=mask), atol=1e-4)


@pytest.mark.parametrize("name", ["WST2D", "RWST", "ThreePCF", "DeltaVariance", "PowerSpectrum", "WST3D"])
def test_the_amplitude_is_one_more_feature(name):
    field = np.random.default_rng(0).lognormal(size=(8, 8, 8) if name == "WST3D" else (32, 32))
    plain, kept = (getattr(skyscat, name)(amplitude=amplitude) for amplitude in (False, True))
    features = kept.fit_transform([field, 8 * field])
    assert kept.get_feature_names_out()[-1] == "amplitude"
    assert_allclose(features[:, -1], np.log2(field.std()) + np.array([0, 3]))
    assert_allclose(features[:, :-1], plain.transform([field, field]), atol=1e-5)


@every
def test_batches_equal_their_fields(descriptor, shape):
    fields, masks = batch(shape, 3), np.array([np.ones(shape), holes(shape, 2, 3)])
    result = descriptor(fields, mask=masks[:, None])
    assert result.batch_shape == (2, 3)
    for i, j in np.ndindex(2, 3):
        assert_allclose(
            result[i, j].flatten(), descriptor(fields[j], mask=masks[i]).flatten(), rtol=1e-5, atol=1e-7
        )
    assert_same(Statistics.stack(list(result)), result)
    assert_same(result[..., 1], Statistics.stack([result[0, 1], result[1, 1]]))


@pytest.mark.parametrize(
    ("descriptor", "shape"),
    [(WST2D(5), (96, 96)), (RWST(5), (96, 96)), (WST3D(4, 1), (32,) * 3), (PowerSpectrum(), (96, 96))],
    ids=repr,
)
def test_a_scale_wider_than_what_a_mask_leaves_is_nan(descriptor, shape):
    fields, mask = batch(shape, 2), np.zeros(shape)
    mask[(slice(8, 20),) * len(shape)] = 1
    result = descriptor(fields[0], mask=mask)
    empty = result.coverage == 0
    assert empty.any() and not empty.all() and "NaN where" in repr(result)
    by_scale = result.arrays[next(name for name in result.COEFFICIENTS if name != "S0")]
    assert np.isnan(by_scale[empty]).all() and np.isfinite(by_scale[~empty]).all()
    expected = np.where(
        np.isnan(result.features()), descriptor.fit_transform(fields).mean(axis=0), result.features()
    )
    assert_allclose(descriptor.transform(fields[0], mask=mask), expected)


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    jobs = [
        (WST2D(4), lognormal((128, 128))),
        (ThreePCF([1, 2, 4], 1), lognormal((200, 200))),
        (WST3D(2, 2), lognormal((32,) * 3)),
    ]
    for descriptor, field in jobs:
        monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
        expected = descriptor(field)
        monkeypatch.setenv("NUMBA_NUM_THREADS", "1")
        assert_same(descriptor(field), expected)


@every
def test_results_are_labelled_saved_and_drawn(descriptor, shape, tmp_path):
    single = descriptor(lognormal(shape))
    named = Statistics.stack([single, descriptor(lognormal(shape, 1))], ["a.fits", "β.fits"])
    assert len(set(single.feature_names())) == single.flatten().size
    assert named[::-1].names == ("β.fits", "a.fits")
    assert "map: 2" in repr(named)
    for i, result in enumerate((single, named)):
        result.save(tmp_path / f"{i}.nc")
        assert_same(skyscat.load(tmp_path / f"{i}.nc"), result)
        assert_same(Statistics.from_arrays(result.to_arrays()), result)
    dataset = named.to_xarray()
    assert set(dataset.dims) <= {*dataset.coords, "pair"}
    with pytest.raises(InputError, match="exists already"):
        single.save(tmp_path / "0.nc")
    assert all(axes.lines for axes in named.plot(tmp_path / "plot.svg").axes)


def test_local_and_normalised_results_are_saved_and_drawn(tmp_path):
    result = WST2D(2, 4)(batch((16, 20), 2), local=True).normalized()
    result.save(tmp_path / "maps.nc")
    assert_same(skyscat.load(tmp_path / "maps.nc"), result)
    assert result[1].S2.shape == (8, 10, 1, 4, 4)
    assert len(result.plot(tmp_path / "maps.png").axes) == 2


@every
def test_in_a_scikit_learn_pipeline(descriptor, shape):
    from sklearn.base import clone
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import SVC

    fields, labels = batch(shape, 16), np.arange(16) % 2
    fields[1::2] = np.random.default_rng(0).standard_normal(fields[1::2].shape)
    model = make_pipeline(clone(descriptor), SVC(kernel="linear", C=100)).fit(fields[:10], labels[:10])
    assert model.score(fields[10:], labels[10:]) > 0.8
    assert len(set(model[0].get_feature_names_out())) == model[0].transform(fields).shape[1]
    rebuilt = descriptor_class(descriptor_name(descriptor))(**json.loads(json.dumps(descriptor.get_params())))
    assert repr(rebuilt) == repr(descriptor)
    assert descriptor_name(descriptor) in descriptor_names(descriptor.geometry)


@every
def test_unusable_fields_are_refused(descriptor, shape):
    field = lognormal(shape)
    for bad, mask, message in [
        (np.full(shape, 0.1), None, "the field is constant"),
        (field, np.zeros(shape), "no pixels left"),
        (field * np.nan, None, "no pixels left"),
        (field, field - field.mean() - 9, "not negative"),
        (field + 0j, None, "real numbers"),
        ("map.fits", None, "No such file"),
        (lognormal((12,) if len(shape) == 1 else (3,) * len(shape)), None, "too small"),
        ([field] * 3, np.ones((2, *shape)), "not (fit|match)"),
    ]:
        with pytest.raises(InputError, match=message):
            descriptor(bad, mask=mask)


@pytest.mark.parametrize(
    ("descriptor", "message"),
    [
        (WST2D(6), "scales.* from 1 to 5"),
        (WST2D(2.0), "whole number"),
        (WST2D(orientations=10**6), "orientations"),
        (WST2D(oversampling=-1), "oversampling"),
        (WST2D(periodic="no"), "periodic"),
        (RWST(orientations=2), "from 3"),
        (WST3D(), "at least 3 axes"),
        (ThreePCF([4, 2]), "increasing"),
        (ThreePCF([1, np.nan]), "increasing"),
        (ThreePCF(features="phase"), "features"),
        (DeltaVariance([2, 100]), "lags"),
        (DeltaVariance(fit_range=[50, 60]), "two lags"),
        (PowerSpectrum([0.001, 0.002]), "no frequency"),
    ],
)
def test_unusable_parameters_are_refused(descriptor, message):
    with pytest.raises(InputError, match=message):
        descriptor(lognormal((32, 32)))


def test_features_of_other_scales_are_refused():
    fitted = WST2D().fit(batch((32, 32), 2))
    assert fitted.transform(lognormal((40, 36))).shape == fitted.get_feature_names_out().shape
    with pytest.raises(InputError, match="cannot be compared: fit had the shape"):
        fitted.transform(lognormal((64, 64)))


def test_the_table_of_descriptors_imports_none_of_them():
    code = "import sys, skyscat.results.registry; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numba", "torch", "skyscat.baselines"} & set(modules.split())
    assert descriptor_names("healpix") == [
        "scatcov",
        "angular-power-spectrum",
        "moments",
        "peaks",
        "minkowski",
    ]
    with pytest.raises(InputError, match="must be one of scatcov, wst2d"):
        descriptor_class("wst")


@pytest.mark.parametrize("name", ["pywst_I_1", "Taurusfwhm5_logNHmap", "gc_bolocam_gps", "l1448_13co"])
def test_real_images_and_a_cube(data, name):
    from astropy.io import fits

    field = fits.getdata(data / "planar" / f"{name}.fits")
    descriptors = (
        [WST3D(2, 2)]
        if field.ndim == 3
        else [RWST(), ThreePCF([1, 2, 4], 2), DeltaVariance([4, 8, 16]), PowerSpectrum()]
    )
    for descriptor in descriptors:
        result = descriptor(field)
        assert np.isfinite(result.flatten()).all() and np.isfinite(result.features()).all()
        assert pytest.approx(np.nanmean(field, dtype=float)) == result.S0
