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


@pytest.mark.filterwarnings("ignore:B is tested")
def test_what_a_mask_leaks_is_not_taken_for_b():
    def steep(seed, e):
        np.random.seed(seed)
        alm = e * hp.synalm((5.0 + np.arange(NSIDE)) ** -2)
        noisy = hp.alm2map_spin([alm, 0 * alm], NSIDE, 2, NSIDE - 1) + np.random.normal(
            size=(2, 12 * NSIDE**2)
        )
        return skyscat.Spin2(*(skyscat.SkyMap(part, nest=False) for part in noisy))

    mask, noise = skyscat.disc_mask(NSIDE, [(210, 0, 139)]), [steep(seed, 0) for seed in range(19)]
    with pytest.warns(UserWarning, match="mask leaks"):
        features = skyscat.null_test(steep(100, 4.5), noise, mask, channels="B").features
    assert 2 not in features["scale"].values
    assert "amplitude(B)[1,1]" in features.index and "S4(B)[1,1]" not in features.index
    with pytest.raises(skyscat.InputError, match="give the null maps a signal"):
        skyscat.null_test(steep(100, 20), noise, mask, channels="B")
    lensed = skyscat.null_test(steep(100, 20), [steep(seed, 20) for seed in range(19)], mask, channels="B")
    assert lensed.p_value > 0.05 and 2 in lensed.features["scale"].values
