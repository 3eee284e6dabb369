"""What surveys leave in their maps and masks, and the one Field that it all becomes."""

import healpy as hp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import skyscat
from skyscat import InputError, ScatCov, SkyMap, Spin2
from skyscat.pipeline import as_field

NSIDE = 16
PIXELS = 12 * NSIDE**2
LATITUDE = hp.pix2ang(NSIDE, np.arange(PIXELS), nest=True, lonlat=True)[1]
SCAT = ScatCov(nest=True, scales=3)


def lognormal(seed=0, shape=PIXELS):
    return np.random.default_rng(seed).lognormal(size=shape)


def missing(data, geometry="healpix", **options):
    return as_field(data, geometry, nest=True, **options).footprint == 0


@given(
    level=st.sampled_from([1e-6, 1, 1e21]),
    gain=st.sampled_from([1e-6, 1, 1e6, -1]),
    edge=st.sampled_from([-60, 0, 70]),
    mix=st.sampled_from(["averaged", "rotated", "printed"]),
)
def test_unseen_stays_missing_whatever_was_done_to_it(level, gain, edge, mix):
    def altered(values):
        if mix == "averaged":
            return values.reshape(-1, 4).mean(axis=1)
        if mix == "printed":
            return np.array([f"{value:.3g}" for value in values], float)
        theta, phi = hp.Rotator(rot=(10, 20))(*hp.pix2ang(NSIDE, np.arange(PIXELS), nest=True))
        donors, weights = hp.get_interp_weights(NSIDE, theta, phi, nest=True)
        return (values[donors] * weights).sum(axis=0)

    if gain < 0 and level > 1:
        return  # bright sources of such a map could be that large
    holes = edge > LATITUDE
    values = gain * altered(np.where(holes, hp.UNSEEN, level * lognormal()))
    share = altered(1.0 * holes)
    found = missing(values)
    assert not found[share == 0].any()
    assert found[share * -hp.UNSEEN > 1e3 * level * np.e ** (4 + 7 * (level <= 1))].all()
    assert_array_equal(np.isnan(SkyMap(values, nest=True).values), found)


@pytest.mark.parametrize("scale", [1e18, 1e30, 1e33])
@pytest.mark.parametrize("sign", [1, -1])
def test_large_values_are_not_taken_for_unseen(scale, sign):
    assert not missing(scale * np.random.default_rng(0).normal(size=PIXELS)).any()
    assert not missing(sign * scale * lognormal() ** 2).any()


@pytest.mark.parametrize("peak", [1e21, -1e21, 1e35])
@pytest.mark.parametrize("width", [2, 5, 12])
def test_a_noiseless_cloud_is_not_taken_for_unseen(peak, width):
    cosine = hp.pix2vec(64, np.arange(49152), nest=True)[0]
    for profile in np.exp((cosine - 1) / np.radians(width) ** 2), (1 + (1 - cosine) * 1e4 / width) ** -6:
        assert not np.isnan(SkyMap(peak * profile, nest=True).values).any()


@given(factor=st.sampled_from([1e-9, 0.05, 4096.0]))
def test_weights_are_relative(factor):
    weights = np.cos(np.radians(LATITUDE)) * (abs(LATITUDE) > 15)
    expected, found = (SCAT(lognormal(), mask=f * weights) for f in (1, factor))
    assert_allclose(found.flatten(), expected.flatten(), rtol=1e-4, atol=1e-7)
    assert_allclose(found.sky_fraction, expected.sky_fraction, rtol=1e-5)


def test_ringing_and_residues_do_not_open_a_mask():
    seen = abs(LATITUDE) > 20
    rings = hp.reorder(hp.alm2map(hp.map2alm(hp.reorder(1.0 * seen, n2r=True), 24), NSIDE), r2n=True)
    assert rings.min() < -0.02 and rings.max() > 1.02
    assert missing(lognormal(), mask=rings)[abs(LATITUDE) < 14].all()
    assert_array_equal(missing(lognormal(), mask=np.maximum(seen, 1e-7)), ~seen)


def test_hit_counts_are_a_mask(data):
    hits = skyscat.read_mask(next(data.rglob("so_hits.fits*")))
    noise = hits.with_values(np.random.default_rng(0).normal(size=len(hits.values)))
    scat = ScatCov(scales=2)
    assert_allclose(scat(noise, mask=hits).S2, scat(noise).S2, rtol=0.15)


@pytest.fixture(scope="module")
def polarised():
    """Give I, Q and U in the Galactic frame, and healpy's exact rotation of them to the equatorial one."""
    np.random.seed(0)
    ell = np.arange(97.0)
    alm = np.array([hp.synalm(np.r_[0, 0, ell[2:] ** -2.0]) for _ in range(3)])
    turned = hp.Rotator(coord="GC").rotate_alm(alm)
    return [
        [SkyMap(values, nest=False, frame=frame) for values in hp.alm2map(modes, 64)]
        for modes, frame in ((alm, "galactic"), (turned, "icrs"))
    ]


def test_a_rotation_agrees_with_the_harmonic_one_and_keeps_the_power(polarised):
    (i, q, u), expected = polarised
    spin = Spin2(q, u).rotated("icrs")
    for found, exact in zip((i.rotated("icrs"), spin.q, spin.u), expected, strict=True):
        assert (found.values - exact.values).std() < 0.05 * exact.values.std()
    scat = ScatCov(scales=3)
    assert_allclose(scat(i.rotated("icrs")).iso_mean().S2, scat(expected[0]).iso_mean().S2, rtol=0.1)


def test_a_partial_map_is_turned_as_the_masked_sky_is(polarised):
    (i, q, u), _ = polarised
    pixels = np.flatnonzero(skyscat.disc_mask(64, [(0, 80, 20), (123, 27, 9)]).values == 0)
    partial = [SkyMap(m.values[pixels], pixels=pixels, nside=64, nest=True, frame=m.frame) for m in (i, q, u)]
    whole = [SkyMap(m.values, nest=True, frame=m.frame) for m in partial]
    found, expected = ((i.rotated("icrs"), Spin2(q, u).rotated("icrs").u) for i, q, u in (partial, whole))
    for mine, masked in zip(found, expected, strict=True):
        assert_array_equal(mine.pixels, np.flatnonzero(~np.isnan(masked.values)))
        assert_allclose(mine.values, masked.values, atol=1e-12)


def test_a_rotation_reads_no_masked_value_and_keeps_a_map_positive():
    sky = SkyMap(lognormal() ** 4, nest=True, frame="galactic")
    assert sky.rotated("icrs").values.min() > 0
    other, cut = SkyMap(lognormal(1), nest=True, frame="icrs"), skyscat.galactic_cut(sky, 15)
    for mask in (cut, skyscat.galactic_cut(other, 15)):
        junk = sky.with_values(np.where(abs(LATITUDE) < 11, 1e9, sky.values))
        assert_array_equal(SCAT(other, sky, mask=mask).flatten(), SCAT(other, junk, mask=mask).flatten())


def test_two_frames_are_brought_to_one(polarised):
    (galactic, *_), (equatorial, *_) = polarised
    c = ScatCov(scales=3)(galactic, equatorial)
    assert c.settings.frame == "galactic"
    assert_allclose(c.iso_mean().S2, ScatCov(scales=3)(galactic).iso_mean().S2, rtol=0.05)


def test_a_file_of_no_frame_cannot_meet_a_known_one(tmp_path):
    SkyMap(lognormal(), nest=True).save(tmp_path / "silent.fits")
    silent, known = skyscat.read_map(tmp_path / "silent.fits"), SkyMap(lognormal(1), nest=True, frame="icrs")
    for call in (lambda: SCAT(silent, known), lambda: SCAT(known, silent), lambda: SCAT(silent, mask=known)):
        with pytest.raises(InputError, match="silent.fits: states no frame"):
            call()


def test_averaging_q_and_u_down_keeps_a_uniform_field_at_the_pole():
    def along_x(nside):
        theta, phi = hp.pix2ang(nside, np.arange(12 * nside**2), nest=True)
        return (np.cos(theta) * np.cos(phi) - 1j * np.sin(phi)) ** 2

    fine = Spin2(*(SkyMap(part, nest=True) for part in (along_x(64).real, along_x(64).imag)))
    coarse = fine.degraded(16)
    assert_allclose(coarse.q.values + 1j * coarse.u.values, along_x(16), atol=0.01)


@given(seed=st.integers(0, 99), nest=st.booleans())
def test_a_list_of_pixels_is_the_masked_sky(seed, nest):
    random = np.random.default_rng(seed)
    pixels, values = random.permutation(PIXELS)[:2500], lognormal(seed)
    sparse = SkyMap(values[pixels], pixels=pixels, nside=NSIDE, nest=nest, frame="icrs")
    whole = SkyMap(np.where(np.isin(np.arange(PIXELS), pixels), values, np.nan), nest=nest, frame="icrs")
    assert_array_equal(sparse.values, whole.values)
    assert_allclose(sparse.degraded(4).values, whole.degraded(4).values)
    for nside in (8, 16, 32):
        mask = skyscat.disc_mask(nside, [(seed, 10, 30)])
        kept = np.flatnonzero(mask.values)
        for frame in ("icrs", "galactic"):
            mask.frame = frame
            expected = as_field(whole, "healpix", mask=mask).footprint
            listed = SkyMap(mask.values[kept], pixels=kept, nside=nside, nest=True, frame=frame)
            for sky, own in ((sparse, mask), (sparse, listed), (whole, listed)):
                assert_array_equal(as_field(sky, "healpix", mask=own).whole().footprint, expected)


def test_the_maps_of_a_batch_are_put_in_one_unit():
    kelvin = SkyMap(lognormal(), nest=True, unit="K_CMB")
    for unit, gain in (("uK_CMB", 1e6), ("µKcmb", 1e6), ("mK, thermodynamic", 1e3)):
        c = SCAT([kelvin, SkyMap(gain * lognormal(), nest=True, unit=unit)])
        assert c.unit == "K_CMB"
        assert_allclose(c.S2[1], c.S2[0], rtol=1e-5)
    unlike = [kelvin, SkyMap(lognormal(), nest=True, unit="K_RJ")]
    with pytest.raises(InputError, match="K_RJ"):
        SCAT(unlike)
    assert_array_equal(*SCAT.transform(unlike))


def test_what_is_no_field_is_refused():
    sky = SkyMap(lognormal(), nest=True)
    for data, cause in (
        ({}, "at least one"),
        ({"a": {"b": sky}}, "more channels"),
        ([lognormal(), sky], "only SkyMaps or only arrays"),
        ([sky, sky.degraded(8)], "nside 16 and nside 8"),
        ([{"a": sky}, {"b": sky}], "same channels"),
        (Spin2(sky, sky.degraded(8)), "Q and U must have one shape"),
    ):
        with pytest.raises(InputError, match=cause):
            as_field(data, "healpix", nest=True)


def test_paths_are_read_wherever_maps_are_taken(tmp_path):
    skies = [SkyMap(lognormal(seed), nest=True) for seed in range(3)]
    paths = [tmp_path / f"{i}.fits" for i in range(3)]
    for sky, path in zip(skies, paths, strict=True):
        sky.save(path)
    for given_as in (paths, np.array(list(map(str, paths))), pd.Series(paths, index=[7, 8, 9])):
        assert_array_equal(ScatCov()(given_as).S2, ScatCov()(skies).S2)


def test_a_small_footprint_is_drawn_close_up_and_the_right_way_round():
    pixels = hp.query_disc(4096, hp.ang2vec(200, -40, lonlat=True), np.radians(1), nest=True)
    longitude, latitude = hp.pix2ang(4096, pixels, nest=True, lonlat=True)
    pictures = [
        SkyMap(values, pixels=pixels, nside=4096, nest=True).plot().axes[0].images[0].get_array()
        for values in (longitude, latitude)
    ]
    assert 0.5 < pictures[0].count() / pictures[0].size < 0.8
    assert pictures[0][180, 60] > pictures[0][180, 300] and pictures[1][60, 180] < pictures[1][300, 180]


def test_partial_maps_of_different_pixels_stay_partial():
    pixels = np.arange(4096) + 2**30
    first, second = (
        SkyMap(1.0 + own, pixels=own, nside=2**15, nest=True) for own in (pixels[9:], pixels[:-5])
    )
    for data in ([first, second], {"a": first, "b": second}):
        field = as_field(data, "healpix")
        assert_array_equal(field.grid.pixels, pixels)
        values = np.vstack([channel.components[0] for channel in field.channels])
        assert np.isnan(values).sum(axis=1).tolist() == [9, 5]
        assert_array_equal(np.nanmax(values, axis=0), 1.0 + pixels)
