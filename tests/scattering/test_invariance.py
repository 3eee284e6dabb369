import healpy as hp
import numpy as np
import pytest
from fields import SHAPES, assert_identical, gappy, gaussian_skies, skewed, worst_error
from hypothesis import given
from hypothesis import strategies as st

from skyscat import ScatCov, SkyMap
from skyscat.scattering.geometry import sphere

geometries, seeds = st.sampled_from(list(SHAPES)), st.integers(0, 1000)


@given(geometries, seeds, st.integers(-30, 30), st.floats(-1e6, 1e6), st.booleans())
def test_units_and_offset(geometry, seed, exponent, offset, masked):
    scat, x, unit = ScatCov(geometry, nest=True), skewed(SHAPES[geometry], seed), 10.0**exponent
    mask = gappy(x.shape, seed) if masked else None
    expected = {
        name: a * (unit if name == "S1" else unit**2) for name, a in scat(x, mask=mask).statistics.items()
    }
    assert worst_error(scat((x + offset) * unit, mask=mask), expected) < 1e-4


@pytest.mark.parametrize("unit", [2.0**73, 2.0**-60])
def test_single_precision_maps_in_extreme_units(unit):
    scat, x = ScatCov(nest=True), skewed(768).astype(np.float32)
    np.testing.assert_array_equal(scat(x * np.float32(unit)).S4, scat(x).S4 * unit**2)


@given(geometries, seeds, st.sampled_from([(1,), (3,), (2, 2)]), st.sampled_from(["none", "one", "each"]))
def test_a_batch_is_its_members(geometry, seed, leading, masks):
    scat, shape = ScatCov(geometry, nest=True), SHAPES[geometry]
    x = skewed(leading + shape, seed)
    mask = {"none": None, "one": gappy(shape, seed), "each": gappy(x.shape, seed)}[masks]
    batch = scat(x, mask=mask)
    assert batch.batch_shape == leading
    for index in np.ndindex(leading):
        assert_identical(batch[index], scat(x[index], mask=mask[index] if masks == "each" else mask))


@given(
    seeds,
    st.sampled_from([1, 2, 8]),
    st.sampled_from(["sharp", "uniform", "foscat"]),
    st.sampled_from([None, 1]),
)
def test_ordering(seed, nside, wavelet, cells):
    x, mask = skewed(12 * nside**2, seed), np.random.default_rng(seed).uniform(0.1, 1, 12 * nside**2)
    ring, ring_mask = hp.reorder([x, mask], n2r=True)
    expected = ScatCov(nest=True, wavelet=wavelet)(x, mask=mask, cells=cells)
    assert (
        worst_error(ScatCov(nest=False, wavelet=wavelet)(ring, mask=ring_mask, cells=cells), expected) < 1e-5
    )
    as_maps = ScatCov(wavelet=wavelet)(SkyMap(ring, nest=False), mask=SkyMap(mask, nest=True), cells=cells)
    assert_identical(as_maps, expected)


@given(geometries, seeds, st.integers(1, 3))
def test_fewer_scales_are_the_first_of_all(geometry, seed, scales):
    x = skewed(SHAPES[geometry], seed)
    few, more = (ScatCov(geometry, nest=True, scales=n)(x) for n in (scales, 3))
    assert few.S1.shape[0] == scales
    np.testing.assert_array_equal(few.S4, more.S4[: len(few.triples)])


@given(geometries, seeds)
def test_a_field_crossed_with_itself(geometry, seed):
    scat, x = ScatCov(geometry, nest=True), skewed(SHAPES[geometry], seed)
    alone = scat(x)
    assert worst_error(scat(x, x), alone.statistics | {"S3P": alone.S3}) < 1e-4
    np.testing.assert_allclose(scat(x, -x).S1, -alone.S1, rtol=1e-5)


def test_threads_leave_no_trace(monkeypatch):
    x, mask, results = skewed(12 * 64**2), gappy((12 * 64**2,)), []
    for threads in ("1", "3"):
        monkeypatch.setenv("NUMBA_NUM_THREADS", threads)
        results.append(ScatCov(nest=True)(x, mask=mask))
    assert_identical(*results)


@pytest.mark.parametrize("options", [{}, {"wavelet": "foscat"}, {"kernel_size": 5}])
def test_bands_of_rings_give_the_whole_sphere(monkeypatch, options):
    scat, x, mask = ScatCov(nest=True, **options), skewed(12 * 32**2), gappy((12 * 32**2,))
    whole = scat(x, mask=mask)
    monkeypatch.setattr(sphere, "BAND_ROWS", 200)
    assert worst_error(scat(x, mask=mask), whole) < 1e-5


def test_the_callers_arrays_are_left_alone():
    x, mask = skewed((2, 3072))[:, ::4], gappy((768,))
    x[0, 400] = np.nan
    copies = x.copy(), mask.copy()
    x.flags.writeable = mask.flags.writeable = False
    assert_identical(ScatCov(nest=True)(x, mask=mask), ScatCov(nest=True)(copies[0].tolist(), mask=copies[1]))
    np.testing.assert_array_equal(x, copies[0])


def invariants(scat, field):
    return np.r_[scat.transform(field), scat(field).normalized().amplitudes().flatten()]


@pytest.mark.parametrize("wavelet", ["sharp", "uniform", "foscat"])
def test_quarter_turn_of_the_sky(wavelet):
    x, scat = skewed(12 * 16**2), ScatCov(nest=True, wavelet=wavelet)
    turned = np.roll(x.reshape(3, 4, -1), 1, axis=1).ravel()
    np.testing.assert_allclose(invariants(scat, turned), invariants(scat, x), atol=1e-5)


@pytest.mark.parametrize("orientations", [2, 4, 6])
def test_quarter_turn_of_an_image(orientations):
    x, scat = skewed((64, 96)).cumsum(axis=0), ScatCov("2d", orientations=orientations)
    np.testing.assert_allclose(invariants(scat, np.rot90(x)), invariants(scat, x), atol=1e-5, rtol=1e-5)


def test_a_general_rotation_changes_a_smooth_sky_little():
    skies = np.exp(0.15 * gaussian_skies(64, 2, lmax=64))
    alm = hp.map2alm(hp.reorder(skies[0], n2r=True), lmax=128)
    turned = hp.Rotator(rot=(40, 55, 10)).rotate_alm(alm)
    maps = [hp.reorder(hp.alm2map(a, 64), r2n=True) for a in (alm, turned)]
    original, rotated, unrelated = ScatCov(nest=True, scales=4)([*maps, skies[1]]).iso_mean()
    np.testing.assert_allclose(rotated.S2, original.S2, rtol=0.01)
    np.testing.assert_allclose(rotated.S1, original.S1, rtol=0.01)
    change, scatter = (
        np.linalg.norm((c.S4 - original.S4).real.mean(axis=(1, 2))) for c in (rotated, unrelated)
    )
    assert change < 0.3 * scatter
