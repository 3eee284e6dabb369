"""The B-mode test."""

import healpy as hp
import numpy as np
import pytest

import skyscat

NSIDE, FINE = 32, 128


def shear(seed, e=0.0, b=0.0):
    """Give shear that is averaged into its pixels, with unit noise."""
    np.random.seed(seed)
    signal = 0
    if e:
        modes = [size * hp.synalm(1 / (5.0 + np.arange(2 * FINE))) for size in (e, b)]
        signal = hp.ud_grade(hp.alm2map_spin(modes, FINE, 2, 2 * FINE - 1), NSIDE)
    noisy = signal + np.random.normal(size=(2, 12 * NSIDE**2))
    return skyscat.Spin2(*(skyscat.SkyMap(part, nest=False) for part in noisy))


@pytest.mark.filterwarnings("ignore:B is tested")
def test_aliased_e_passes_and_a_real_b_is_found():
    noise = [shear(seed) for seed in range(39)]
    pure = shear(100, e=0.6)
    assert skyscat.null_test(pure, noise, channels="B", lmax=np.inf).deviations.loc["amplitude(B)", 0] > 5
    with pytest.warns(UserWarning, match="alias"):
        assert skyscat.null_test(pure, noise, channels="B").p_value > 0.05
    assert skyscat.null_test(shear(100, e=0.6, b=0.1), noise, channels="B").p_value <= 0.05
