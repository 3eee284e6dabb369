"""Maps whose values contradict the ordering that is claimed for them."""

import healpy as hp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from survey_files import NOISE, NSIDE, patch, table

from skyscat import InputError, read_map, read_maps, read_mask
from skyscat.errors import Remark


def smooth(nside, seed):
    """Give a NESTED sum of plane waves of all lengths."""
    rng, vectors = (
        np.random.default_rng(seed),
        np.array(hp.pix2vec(nside, np.arange(12 * nside**2), nest=True)),
    )
    return sum(np.cos(k * rng.normal(size=3) @ vectors + k) / k**0.5 for k in np.geomspace(1, nside, 20))


@pytest.mark.parametrize("nest", [True, False])
@pytest.mark.parametrize("kind", ["whole", "partial", "mask"])
def test_values_in_the_other_ordering(nest, kind):
    true = smooth(64, 0)
    if kind == "partial":
        true[hp.pix2ang(64, np.arange(true.size), nest=True)[0] > 1.3] = hp.UNSEEN
    true = 1.0 * (true > 0) if kind == "mask" else true
    stored = true if nest else hp.reorder(true, n2r=True)
    hp.write_map("map.fits", stored, nest=not nest, partial=kind == "partial", dtype=float)
    with pytest.raises(InputError, match="neighbours.*`nest=True` or `nest=False`"):
        read_map("map.fits")
    assert_array_equal(read_map("map.fits", nest=nest).values, hp.ma(true).filled(np.nan))
    assert read_map("map.fits", nest=not nest).origin.nest != nest
    if kind == "mask":
        with pytest.raises(InputError, match="map.fits:nest or"):
            read_mask("map.fits")
        assert_array_equal(read_mask("map.fits:nest" if nest else "map.fits:ring").values, true)
        np.save("map.npy", stored)
        with pytest.warns(Remark, match="but its values look"):
            read_map("map.npy", nest=not nest)


def test_a_small_patch_in_the_other_ordering():
    pixels = patch(16384, 0.2)
    path = table(
        {"PIXEL": pixels, "T": np.random.default_rng(0).random(len(pixels))}, ORDERING="RING", NSIDE=16384
    )
    with pytest.raises(InputError, match="neighbours"):
        read_map(path)
    assert_array_equal(read_map(path, nest=True).pixels, pixels)


def test_the_intensity_settles_the_ordering_of_noisy_columns():
    hp.write_map("iqu.fits", [smooth(NSIDE, 0), *NOISE[:2]], nest=False, dtype=float)
    assert_array_equal(read_maps("iqu.fits", nest=True)["P"].u.values, NOISE[1])
    assert_array_equal(read_maps("iqu.fits", {"P": (1, 2)}, nest=True)["P"].q.values, NOISE[0])


@given(
    nside=st.sampled_from([8, 32, 64]), period=st.integers(2, 40), seed=st.integers(0, 99), nest=st.booleans()
)
def test_honest_maps_are_never_refused(nside, period, seed, nest):
    rng, number = np.random.default_rng(seed), np.arange(12 * nside**2)
    noise, nested = rng.normal(size=number.size), number if nest else hp.ring2nest(nside, number)
    ring = np.unique(hp.pix2ang(nside, number, nest=nest)[0], return_inverse=True)[1]
    honest = [
        *(noise, number, number % period, np.sin(number / period), rng.poisson(1 / period, number.size)),
        *(noise * (ring < period), np.where(number % period, np.nan, noise), ring % 2, ring > 2 * nside),
        *(noise[ring], noise[nested // 4 ** (period % 7)], smooth(nside, seed)[nested] + noise / period),
    ]
    for values in honest:
        np.savez("map.npz", map=values, nest=nest)
        assert read_map("map.npz").origin.nest == nest
