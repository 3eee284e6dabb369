import definition
import numpy as np
import pytest
from fields import skewed, worst_error

from skyscat import ScatCov


def without_mean(c):
    return {name: array for name, array in c.statistics.items() if name != "S0"}


@pytest.mark.parametrize("orientations", [1, 2, 3, 4, 5, 8])
def test_foscat_wavelet_follows_the_definition(orientations):
    x = skewed(12 * 16**2)
    c = ScatCov(nest=True, wavelet="foscat", orientations=orientations)(x)
    assert worst_error(without_mean(c), definition.statistics(x, orientations=orientations, scales=5)) < 2e-5
    np.testing.assert_allclose(c.S0, [x.mean(), x.std() / np.sqrt(len(x))])


def test_double_precision_is_exact_to_rounding():
    x, y = skewed((2, 12 * 16**2))
    c = ScatCov(nest=True, wavelet="foscat", dtype="float64")(x, y)
    assert worst_error(without_mean(c), definition.statistics(x, y, scales=5)) < 1e-7
    np.testing.assert_allclose(c.S0[0], definition.root(x * y).mean())


@pytest.mark.parametrize("wavelet", ["sharp", "uniform"])
def test_kriged_wavelets_follow_the_definition(wavelet):
    x = skewed(12 * 4**2)
    c = ScatCov(nest=True, wavelet=wavelet, orientations=2, scales=2)(x)
    expected = definition.statistics(x, orientations=2, scales=2, wavelet=wavelet)
    assert worst_error(without_mean(c), expected) < 1e-3


@pytest.mark.parametrize("cells", [1, 2, 4])
def test_cells_are_means_over_each_cell(cells):
    x, y = skewed((2, 12 * 16**2))
    c = ScatCov(nest=True, wavelet="foscat", scales=3)(x, y, cells=cells)
    assert worst_error(without_mean(c), definition.statistics(x, y, scales=3, cells=cells)) < 1e-3
    np.testing.assert_allclose(c.S0[:, 0], definition.root(x * y).reshape(12 * cells**2, -1).mean(axis=1))
