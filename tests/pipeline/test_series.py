"""The gaps of a series."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from survey_files import table

from skyscat import read_field


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
