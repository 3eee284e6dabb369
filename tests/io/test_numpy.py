"""Stacks in NumPy's files."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from survey_files import NOISE, peak_bytes

from skyscat import read_field, read_map, read_maps
from skyscat.errors import Remark
from skyscat.pipeline.images import layout_of


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_one_shell_is_read_without_the_rest(save):
    shells = np.arange(100.0)[:, None] + np.zeros(12 * 64**2)
    save("shells.npz", shells=shells, z=np.arange(100), nside=64, nest=True)
    assert (read_map("shells.npz", field="shells[3]").values == 3).all()
    assert peak_bytes(lambda: read_map("shells.npz", field="shells[3]")) < shells.nbytes / 10


def test_a_hundred_small_shells_beside_their_redshifts():
    np.savez("shells.npz", shells=np.arange(100.0)[:, None] + NOISE[0], z=np.arange(100.0))
    assert layout_of("shells.npz", field="shells[3]").geometry == "healpix"
    with pytest.warns(Remark, match="left out: z"):
        assert_array_equal(read_maps("shells.npz", nest=True)["shells[99]"].values, 99 + NOISE[0])
    assert len(read_maps("shells.npz", ["shells"], nest=True)) == 100


@pytest.mark.parametrize("columns", [False, True])
def test_a_few_long_rows_are_series(columns):
    rows = NOISE[:5, :2000]
    np.save("set.npy", rows.T if columns else rows)
    assert (layout_of("set.npy"), layout_of("set.npy", field=3)) == (("1d", (2000,), 5), ("1d", (2000,), 1))
    assert_array_equal(read_field("set.npy", field=3), rows[3])
