"""The tables and the memory that geometries hand to the kernels."""

import numpy as np
import pytest

from skyscat.scattering.geometry.flat import Flat
from skyscat.scattering.geometry.sphere import Sphere
from skyscat.scattering.kernels.tables import Workspace


@pytest.mark.parametrize(
    ("geometry", "share"),
    [(Sphere(64, True, 4, "sharp", 3, "float32"), 0.85), (Flat((40, 50), 4, "float64"), 1)],
)
def test_most_wavelets_have_all_their_taps_in_pairs(geometry, share):
    wavelet = geometry.patch(0, 0).wavelet
    assert (wavelet.pairs == wavelet.length // 2)[wavelet.kind].mean() >= share


def test_a_workspace_lends_its_memory_again_only_when_no_view_of_it_is_left():
    workspace, shape = Workspace(), (1, 2**15, 4, "float32")
    row = workspace.fields(*shape)[0, 0]
    address = row.ctypes.data
    other = workspace.fields(*shape)
    assert not np.shares_memory(row, other)
    del row
    assert workspace.fields(*shape).ctypes.data == address
