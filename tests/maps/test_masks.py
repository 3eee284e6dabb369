"""Cuts, discs and mask files, against astropy's coordinates and healpy."""

import healpy as hp
import numpy as np
import pytest
from astropy import units as u
from astropy.coordinates import SkyCoord
from astropy.io import fits
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from skyscat import InputError, SkyMap, disc_mask, galactic_cut
from skyscat.maps.grid import Grid
from skyscat.pipeline import Masking
from skyscat.pipeline.reading import read_mask

FRAMES = {"galactic": "galactic", "icrs": "icrs", "ecliptic": "barycentricmeanecliptic"}


def weights_for(mask, nside, frame):
    return Masking((mask,)).on(Grid.sphere(nside, frame))


def centres(nside, frame="icrs"):
    lon, lat = hp.pix2ang(nside, np.arange(12 * nside**2), nest=True, lonlat=True)
    return SkyCoord(lon * u.deg, lat * u.deg, frame=FRAMES[frame])


@pytest.mark.parametrize("frame", FRAMES)
def test_a_galactic_cut_in_any_frame(frame):
    sky = SkyMap(np.zeros(12 * 128**2), nest=True, frame=frame)
    assert_array_equal(galactic_cut(sky, 20).values, abs(centres(128, frame).galactic.b.deg) >= 20)


@given(lon=st.floats(-360, 720), lat=st.floats(-90, 90), radius=st.floats(0.01, 180))
@example(0.0, 0.0, 138.0)
def test_a_disc(lon, lat, radius):
    distance = centres(16).separation(SkyCoord(lon * u.deg, lat * u.deg)).deg
    masked = disc_mask(16, [(lon, lat, radius)]).values == 0
    assert masked[distance < radius - 1e-9].all()
    # However small it is, it takes the pixel that holds its centre, and no other beyond its rim.
    beyond = distance[masked & (distance > radius + 1e-9)]
    assert masked.any() and len(beyond) <= 1 and (beyond < hp.max_pixrad(16, degrees=True) + 1e-9).all()


def test_angles_in_any_unit():
    with_units = disc_mask(32, [(2 * u.hourangle, 0.5 * u.rad, 600 * u.arcmin)])
    assert_array_equal(with_units.values, disc_mask(32, [(30, np.degrees(0.5), 10)]).values)
    assert_array_equal(
        galactic_cut(8, 1200 * u.arcmin, frame="G").values, galactic_cut(8, 20, frame="G").values
    )


def test_refusals():
    for call, cause in (
        (lambda: galactic_cut(8, 20), "`frame=`"),
        (lambda: galactic_cut(8, 90, frame="G"), "0 to 90"),
        (lambda: galactic_cut(8, np.nan, frame="G"), "0 to 90"),
        (lambda: galactic_cut(SkyMap(np.ones(12), nest=True, frame="C"), 20, frame="G"), "is icrs"),
        (lambda: disc_mask(8, [(0, 91, 1)]), "latitude"),
        (lambda: disc_mask(8, [(0, 0, 0)]), "radius"),
        (lambda: disc_mask(8, [(0, 0)]), "radius"),
        (lambda: weights_for(SkyMap(np.arange(-6, 6), nest=True), 1, None), "not negative"),
    ):
        with pytest.raises(InputError, match=cause):
            call()


def test_another_nside():
    rng = np.random.default_rng(0)
    weights = rng.integers(1, 11, 3072) / 10 * (rng.random(3072) > 0.02)
    mask, order = SkyMap(weights, nest=True), {"order_in": "NESTED"}
    assert_allclose(weights_for(mask, 32, None), hp.ud_grade(weights, 32, **order))
    assert_allclose(weights_for(mask, 4, None), hp.ud_grade(weights, 4, **order))


@pytest.mark.parametrize(("own", "target"), [("galactic", "icrs"), ("icrs", "ecliptic")])
@pytest.mark.parametrize("own_nside", [16, 32])
def test_a_mask_is_rotated_and_loses_no_hole(own, target, own_nside):
    holes = np.random.default_rng(1).choice(12 * own_nside**2, 60)
    mask = SkyMap(~np.isin(np.arange(12 * own_nside**2), holes), nest=True, frame=own)
    masked = weights_for(mask, 32, target) == 0
    sources = centres(own_nside, own)[holes].transform_to(FRAMES[target])
    assert masked[hp.ang2pix(32, sources.data.lon.deg, sources.data.lat.deg, nest=True, lonlat=True)].all()
    _, distance, _ = centres(32, target)[masked].match_to_catalog_sky(sources)
    assert distance.rad.max() < hp.max_pixrad(own_nside) + hp.max_pixrad(32)


@pytest.mark.parametrize("own_nside", [32, 256])
def test_a_finer_mask_is_rotated_into_the_share_that_it_covers(own_nside):
    stars = np.random.default_rng(1).random(12 * own_nside**2) < 0.01
    mask = galactic_cut(own_nside, 20, frame="G").values * ~stars
    found = weights_for(SkyMap(mask, nest=True, frame="G"), 16, "icrs")
    expected = 0.99 * (abs(centres(128).galactic.b.deg) >= 20).reshape(-1, 64).mean(axis=1)
    assert_allclose(found.mean(), mask.mean(), rtol=0.01)
    assert abs(found - expected).mean() < 0.03


@pytest.mark.parametrize("dtype", [np.uint8, bool, np.int32, np.float32])
def test_a_mask_file_of_any_type(tmp_path, dtype):
    kept = np.random.default_rng(2).random(3072) > 0.01
    hp.write_map(tmp_path / "mask.fits", kept.astype(dtype), dtype=dtype)
    mask = read_mask(tmp_path / "mask.fits", nest=True)
    assert_array_equal(mask.ring(), kept)
    assert_array_equal(weights_for(mask, 8, None), hp.ud_grade(kept * 1.0, 8, order_out="NESTED"))


def test_a_mask_of_bits(tmp_path):
    kept = np.random.default_rng(2).random((3, 1024)) > 0.5
    fits.BinTableHDU.from_columns([fits.Column("KEPT", "1024X", array=kept)]).writeto(tmp_path / "mask.fits")
    assert_array_equal(read_mask(tmp_path / "mask.fits", nest=True).values, kept.ravel())


def test_a_column_an_ordering_and_a_frame_after_the_name(tmp_path):
    kept = (np.random.default_rng(3).random((2, 192)) > 0.5) * 1.0
    planck, bare = tmp_path / "12:00 masks.fits", tmp_path / "mask.npy"
    hp.write_map(planck, kept, column_names=["GAL020", "GAL070"], coord="G", dtype=float)
    np.save(bare, kept[0])
    assert_array_equal(read_mask(f"{planck}:gal070").ring(), kept[1])
    mask = read_mask(f"{bare}:RING:ecliptic", nest=True, frame="icrs")
    assert_array_equal(mask.ring(), kept[0])
    assert mask.frame == "ecliptic"
    for name, cause in (
        (planck, "masks.fits:COLUMN: GAL020, GAL070"),
        (f"{planck}:1:icrs", "frame is galactic"),
        (f"{planck}:1:nest", "says RING"),
        (bare, "mask.npy:nest or .*mask.npy:ring"),
        (f"{bare}:nest:ring", "one ordering"),
        (tmp_path / "absent.fits:ring", "No such file"),
    ):
        with pytest.raises(InputError, match=cause):
            read_mask(name)
