"""The pointwise transforms, against SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from skyscat import InputError
from skyscat.maps.transforms import TRANSFORMS, transformed

VALUES = np.random.default_rng(0).lognormal(size=500).round(1) + 0.1  # with ties
EXPECTED = {
    "log": np.log(VALUES),
    "asinh": np.arcsinh((VALUES - np.median(VALUES)) / stats.median_abs_deviation(VALUES)),
    "rank": stats.norm.ppf((stats.rankdata(VALUES) - 0.5) / len(VALUES)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_missing_values_play_no_part(name):
    values = np.r_[np.nan, VALUES, np.nan]
    assert_allclose(transformed(values, name), np.r_[np.nan, EXPECTED[name], np.nan], atol=1e-12)
    assert_array_equal(values[1:-1], VALUES)
    assert np.isnan(transformed(np.full(3, np.nan), name)).all()


@given(name=st.sampled_from(["asinh", "rank"]), exponent=st.integers(-30, 30), offset=st.floats(-100, 100))
def test_units_and_zero_level_do_not_matter(name, exponent, offset):
    assert_allclose(transformed((VALUES + offset) * 10.0**exponent, name), EXPECTED[name], atol=1e-10)


def test_mostly_equal_values():
    assert_allclose(transformed(np.array([0.0, 0, 0, 8]), "asinh"), [0, 0, 0, np.arcsinh(4)])
    assert_array_equal(transformed(np.ones(4), "asinh"), 0)


def test_refusals():
    with pytest.raises(InputError, match="2 are not"):
        transformed(np.array([1, 0, -1, np.nan]), "log")
    with pytest.raises(InputError, match="log, asinh, rank"):
        transformed(VALUES, "sqrt")
