"""The gaps of a series."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from astropy.time import Time
from numpy.testing import assert_array_equal
from survey_files import table

from skyscat import InputError, read_field
from skyscat.pipeline import MapFile, as_field


@pytest.mark.parametrize("counter", ["rows", "cadences", "restarted"])
def test_times_outrank_a_row_counter(counter):
    steps = np.delete(np.arange(2000), np.s_[100:130])
    counts = {"rows": np.arange(len(steps)), "cadences": 7 + steps, "restarted": steps % 1000}[counter]
    path = table({"CADENCENO": counts, "TIME": 1325 + steps / 720, "FLUX": 1.0 * steps})
    assert_array_equal(np.flatnonzero(np.isnan(read_field(path, field="FLUX"))), np.arange(100, 130))


def test_cadence_numbers_count_a_long_gap_exactly():
    steps = np.r_[0:500, 9000:9500]
    times = (steps + 3 * (steps > 500)) / 1440  # the barycentric correction has moved by three minutes
    path = table({"TIME": times, "CADENCENO": steps, "FLUX": 1.0 * steps})
    assert_array_equal(read_field(path, field="FLUX")[steps], steps)


STEPS = np.r_[0:40, 41:100, 190:300]
FLUX = np.random.default_rng(0).normal(size=300)
GAPPED = np.where(np.isin(np.arange(300), STEPS), FLUX, np.nan)
DAYS, MONTHS = np.datetime64("2019-12-20") + STEPS, np.datetime64("1990-01") + STEPS
CLOCKS = {
    "julian": 2458000 + STEPS / 48,
    "falling": 1420.0 - STEPS / 8,
    "cadence": 105000 + STEPS,
    "seconds": 1_600_000_000 + 30 * STEPS,
    "iso": np.char.add(DAYS.astype(str), "T12:00:00Z"),
    "months": MONTHS.astype("M8[D]").astype(str),
    "bare months": MONTHS.astype(str),
    "yyyymmdd": np.char.replace(DAYS.astype(str), "-", "").astype(int),
    "yyyymm": np.char.replace(MONTHS.astype(str), "-", "").astype(int),
}


@pytest.mark.parametrize("clock", [*CLOCKS, "astropy"])
def test_a_clock_of_any_name_and_type(clock):
    times = Time(58000 + STEPS / 86400, format="mjd") if clock == "astropy" else CLOCKS[clock]
    others = {"ROW": np.arange(len(STEPS)), "SECTOR": STEPS // 150, "EXPTIME": 0.0 * STEPS + 30}
    drift = np.sin(STEPS / 200) if clock not in ("cadence", "seconds") else FLUX[STEPS] ** 2
    path = table({"DRIFT": drift, "WHEN": times, "FLUX": FLUX[STEPS], **others})
    assert_array_equal(read_field(path, field="FLUX"), GAPPED)


@pytest.mark.parametrize("times", [DAYS.astype("M8[ns]"), STEPS.astype("m8[s]"), CLOCKS["iso"], STEPS])
def test_clocks_in_netcdf_numpy_xarray_and_pandas(times):
    array = xr.DataArray(FLUX[STEPS], {"when": times}, name="flux")
    array.to_netcdf("curve.nc", engine="h5netcdf")
    np.savez("curve.npz", when=times, flux=FLUX[STEPS])
    for given in ("curve.nc", MapFile("curve.npz", "flux"), array, array.to_series()):
        assert_array_equal(as_field(given, "1d").scalar.components[0], GAPPED)
    for batch in ([array, array], array.expand_dims(star=2)):
        assert_array_equal(as_field(batch, "1d").scalar.components[0], [GAPPED, GAPPED])


def test_a_change_of_the_clocks_for_summer_is_no_gap():
    hours = pd.date_range("2024-03-25", periods=300, freq="h", tz="Europe/Paris")
    assert_array_equal(as_field(pd.Series(FLUX, hours).iloc[STEPS], "1d").scalar.components[0], GAPPED)


def test_unclear_clocks_are_refused_until_one_is_named():
    rows = np.arange(len(STEPS))
    for clocks, cause in (
        ({"A": STEPS / 7, "B": rows / 7}, "A, B show different gaps"),
        ({"A": np.roll(STEPS, 50) / 7, "N": rows}, "A: is not evenly"),
        ({"A": np.cumsum(FLUX[STEPS] ** 2), "N": STEPS}, "A: is not evenly"),
    ):
        with pytest.raises(InputError, match=f"{cause}.*TIME"):
            read_field(table({"FLUX": FLUX[STEPS], **clocks}), field="FLUX")
        path = table({"FLUX": FLUX[STEPS], "TIME": STEPS / 7, **clocks})
        assert_array_equal(read_field(path, field="FLUX"), GAPPED)


def test_cadence_numbers_stand_in_for_times_in_single_precision():
    columns = {"TIME": np.float32(2458000 + STEPS / 48), "FLUX": FLUX[STEPS]}
    assert_array_equal(read_field(table(columns | {"N": STEPS}), field="FLUX"), GAPPED)
    with pytest.raises(InputError, match="not evenly spaced"):
        read_field(table(columns), field="FLUX")
