"""Files of channels that skyscat 0.2.0 wrote: they open whole, and today's have the same layout."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import skyscat
from skyscat import AngularPowerSpectrum, InputError, ScatCov, SkyMap, Spin2, Statistics

FOLDER = Path(__file__).parent / "channel_files"


def fields(unit="K"):
    values = np.random.default_rng(0).lognormal(size=(3, 768))
    t, q, u = (SkyMap(own, nest=True, unit=unit) for own in values)
    return {"T": t, "P": Spin2(q, u)}


SCAT = ScatCov(scales=1, orientations=2, channels=["T", ("T", "E")])
MEASURE = {
    "jackknife": lambda: SCAT(fields(), jackknife=1),
    "cells": lambda: SCAT([fields()] * 2, cells=1),
    "spectra": lambda: AngularPowerSpectrum([2, 8, 16])([fields()] * 2),
}


@pytest.mark.parametrize("name", MEASURE)
def test_a_stored_file_is_what_is_measured_and_written_today(name):
    stored, fresh = skyscat.load(FOLDER / f"{name}.nc"), MEASURE[name]()
    assert type(stored) is type(fresh) and stored.feature_names() == fresh.feature_names()
    assert_allclose(stored["E", "T"].flatten(), fresh["E", "T"].flatten(), rtol=1e-4, atol=1e-7)
    written, raw = fresh.to_xarray(), xr.load_dataset(FOLDER / f"{name}.nc")
    xr.testing.assert_equal(stored.to_xarray(), raw)
    since_format_3 = ["patches(T)", "patches(T,E)"] * (name == "jackknife")
    if name == "jackknife":  # the stored resamples of S0's error also follow their smaller areas
        written["S0(T)_jackknife"][:, 1] = raw["S0(T)_jackknife"][:, 1]
    xr.testing.assert_allclose(written.drop_vars(since_format_3), raw, rtol=1e-4, atol=1e-6)
    assert json.loads(written.attrs["settings"]) == json.loads(raw.attrs["settings"])


def test_the_other_order_of_a_pair_has_its_own_s4_and_errors():
    stored, raw = skyscat.load(FOLDER / "jackknife.nc"), xr.load_dataset(FOLDER / "jackknife.nc")
    assert_array_equal(stored["E", "T"].S4.real, raw["S4(E,T)_real"])
    assert_array_equal(stored["E", "T"].resamples.S3.imag, raw["S3P(T,E)_jackknife_imag"])
    assert stored["E", "T"].settings.spins == (2, 0)


def test_spectra_of_channels_are_statistics_with_an_axis_of_pairs():
    spectra = skyscat.load(FOLDER / "spectra.nc")
    assert isinstance(spectra, Statistics) and spectra.dims("power") == ("map", "channel_pair", "l")
    assert_array_equal(Statistics.stack(list(spectra)).power, spectra.power)
    assert_array_equal((spectra["T", "E"] / spectra["T"]).power, spectra.power[:, 3] / spectra.power[:, 0])
    with pytest.raises(InputError, match="units"):
        spectra - AngularPowerSpectrum([2, 8, 16])(fields() | {"T": fields(None)["T"]})
    in_microkelvin = AngularPowerSpectrum([2, 8, 16])(fields("uK"))
    assert (spectra.unit, in_microkelvin["T"].unit) == ("K", "uK")
    for mine, theirs in ((spectra, in_microkelvin), (spectra["T"], in_microkelvin["T"])):
        with pytest.raises(InputError, match="in K and in uK"):
            mine - theirs


@pytest.mark.parametrize("descriptor", [SCAT, AngularPowerSpectrum([2, 8, 16], channels=["T", ("T", "E")])])
def test_a_table_gives_each_features_formula_and_channels(descriptor):
    table = clone(descriptor).fit([fields()]).table_
    assert set(table.channels) == {("T",), ("T", "E")}
    for name, formula, channels in zip(table.names, table.formulas, table.channels, strict=True):
        assert name.partition("[")[0] == f"{formula}({','.join(channels)})"
