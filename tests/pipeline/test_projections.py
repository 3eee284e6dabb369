"""Images follow their headers: the signs of Q and U, units, and where their pixels lie."""

import functools

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from numpy.testing import assert_allclose, assert_array_equal

import skyscat
from skyscat import InputError, ScatCov, SkyMap, Spin2
from skyscat.cli import main
from skyscat.errors import Remark
from skyscat.maps.fill import Fill
from skyscat.pipeline import Reading, as_field

SIDE, STEP = 64, 0.3
SCAT = ScatCov("2d", scales=3)
NOISE = np.random.default_rng(0).normal(size=(8, SIDE, SIDE))
COS, SIN = np.cos(0.6), np.sin(0.6)
GRIDS = {
    "usual": {},
    "mirrored": {"CDELT1": STEP},
    "upside down": {"CDELT2": -STEP},
    "CROTA": {"CROTA2": 25.0},
    "PC": {"PC1_1": COS, "PC1_2": SIN, "PC2_1": -SIN, "PC2_2": COS},
    "CD, mirrored": {"CD1_1": STEP * COS, "CD1_2": -STEP * SIN, "CD2_1": STEP * SIN, "CD2_2": STEP * COS},
    "latitude first": {"CTYPE1": "DEC--TAN", "CTYPE2": "RA---TAN", "CRVAL1": 20.0, "CRVAL2": 40.0},
    "around the pole": {"CTYPE1": "GLON-ZEA", "CTYPE2": "GLAT-ZEA", "CRVAL2": 86.0},
    "across longitude 0": {"CTYPE1": "RA---CAR", "CTYPE2": "DEC--CAR", "CRVAL1": 0.0, "CRVAL2": 0.0},
    "in arcseconds": {"CUNIT1": "arcsec", "CUNIT2": "arcsec", "CDELT1": -1080.0, "CDELT2": 1080.0},
}


def header(**cards):
    usual = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 40.0, "CRVAL2": 20.0}
    steps = {} if "CD1_1" in cards else {"CDELT1": -STEP, "CDELT2": STEP}
    return fits.Header(usual | steps | {"CRPIX1": 32.5, "CRPIX2": 32.5} | cards)


def written(name, values, **cards):
    fits.writeto(name, values, header(**cards), overwrite=True)
    return name


@functools.cache
def harmonics():
    ell = hp.Alm.getlm(200)[0]
    return np.random.default_rng(0).normal(size=(len(ell), 2)) @ [1, 1j] * (ell > 1) / (1.0 + ell)


def cutout(b=0, **cards):
    """Give T, Q and U at an image's pixels, of a sky with E = T and B = b T, in HEALPix's convention."""
    from ducc0.sht import synthesis_general

    wcs, alm = WCS(header(**cards)), harmonics()
    sky = wcs.pixel_to_world(*np.indices((SIDE, SIDE))[::-1]).spherical
    places = np.stack([np.pi / 2 - sky.lat.rad.ravel(), sky.lon.rad.ravel()], axis=1)
    at = functools.partial(synthesis_general, lmax=200, loc=places, epsilon=1e-5)
    stokes = [*at(alm=alm[None], spin=0), *at(alm=np.array([alm, b * alm]), spin=2)]
    return np.reshape(stokes, (3, SIDE, SIDE))


def assert_pure_e(c, intensity="T"):
    assert (c["B"].iso_mean().S2 < 0.01 * c["E"].iso_mean().S2).all()
    assert (c[intensity, "E"].normalized().iso_mean().S2 > 0.95).all()


def stats(line):
    assert main(["stats", *line.split(), "--scales", "3", "-o", "c.nc", "--overwrite"]) == 0
    return skyscat.load("c.nc")


def test_pure_e_stays_pure_on_any_grid_alone_or_in_a_batch():
    skies = []
    for number, cards in enumerate(GRIDS.values()):
        convention, sign = [("COSMO", 1), ("IAU", -1)][number % 2]
        images = cutout(**cards) * [[[1]], [[1]], [[sign]]]
        t, q, u = (
            written(f"{number}{i}.fits", x, POLCCONV=convention, **cards) for i, x in enumerate(images)
        )
        skies.append({"T": t, "P": Spin2(q, u)})
        assert_pure_e(SCAT(skies[-1]))
    assert_pure_e(SCAT([skies[0], skies[3], skies[4], skies[7]]))


@pytest.mark.parametrize("grid", GRIDS)
def test_b_has_healpixs_sign_on_any_grid(grid):
    cards = GRIDS[grid] | {"POLCCONV": "COSMO"}
    t, q, u = (written(f"{i}.fits", x, **cards) for i, x in enumerate(cutout(b=1, **cards)))
    c = SCAT({"T": t, "P": Spin2(q, u)})
    for other in "TE":
        assert (c[other, "B"].normalized().iso_mean().S2 > 0.95).all()


def test_a_mirror_image_has_the_same_coefficients_of_b():
    """The sky is skewed, so that the third order has a sign too."""
    images, found = np.exp(NOISE[:3]), []
    for cards, own in ({}, images), (GRIDS["mirrored"], images[..., ::-1]):
        t, q, u = (written(f"{i}.fits", x, POLCCONV="COSMO", **cards) for i, x in enumerate(own))
        found.append(SCAT({"T": t, "P": Spin2(q, u)}, jackknife=4))
    for pair in ("B", "B"), ("T", "B"), ("B", "E"):
        usual, mirrored = (c[pair].iso_mean() for c in found)
        for name in usual.arrays.keys() & {"S1", "S2", "S3", "S3P"}:
            ours, theirs = (np.sort(c.arrays[name].real) for c in (usual, mirrored))  # by any angle
            assert_allclose(ours, theirs, atol=1e-3 * abs(theirs).max())
        assert_allclose(usual.errors.S2[0], mirrored.errors.S2[0], rtol=0.01)


@pytest.mark.parametrize("place", [0, 2])
def test_a_stokes_axis_names_its_planes_and_follows_the_iau_by_default(place, capsys):
    cards = {key[:-1] + str(int(key[-1]) + (place == 2)): value for key, value in header().items()}
    n = 3 - place
    cards |= {f"CTYPE{n}": "STOKES", f"CRVAL{n}": 1, f"CRPIX{n}": 1, f"CDELT{n}": 1}
    fits.writeto("iqu.fits", np.moveaxis(cutout() * [[[1]], [[1]], [[-1]]], 0, place), fits.Header(cards))
    assert_pure_e(stats("iqu.fits --field I --spin2 Q,U"), "I")
    assert "taken to be IAU" in capsys.readouterr().err
    with pytest.warns(Remark, match="Stokes Q was read alone"):
        SCAT("iqu.fits:1")
    with pytest.warns(Remark, match="Stokes U is as stored"):
        skyscat.read_field("iqu.fits", field="U")


def test_a_radio_cube_takes_a_position_on_each_axis_and_may_have_lost_some():
    cards = {"CTYPE3": "FREQ", "CTYPE4": "STOKES", "CRVAL4": 1, "CRPIX4": 1}
    stokes = cutout() * [[[1]], [[1]], [[-1]]]
    written("cube.fits", np.stack([NOISE[:3], stokes], axis=1), **cards)
    assert_pure_e(stats("cube.fits --field I,1 --spin2 [Q,1],[U,1]"), "I,1")
    assert_array_equal(skyscat.read_field("cube.fits", field=1), stokes[0])
    for field, advice in (None, r"such as \[I,0\]"), ("Q", "lie along 2 axes"):
        with pytest.raises(InputError, match=advice):
            skyscat.read_field("cube.fits", field=field)
    t, q, u = (written(f"{i}.fits", image, **cards) for i, image in enumerate(stokes))
    with pytest.warns(Remark, match="taken to be IAU"):
        assert_pure_e(SCAT({"T": t, "P": Spin2(q, u)}))


def test_a_convention_holds_for_the_hdus_that_follow():
    t, q, u = cutout()
    later = [fits.ImageHDU(q, header(), "Q"), fits.ImageHDU(-u, header(), "U")]
    fits.HDUList([fits.PrimaryHDU(t, header(POLCCONV="IAU")), *later]).writeto("iqu.fits")
    assert_pure_e(SCAT({"T": "iqu.fits", "P": Spin2("iqu.fits:Q", "iqu.fits:U")}))


@pytest.mark.parametrize("grid", ["CROTA", "CD, mirrored", "latitude first"])
def test_a_synthesis_is_written_as_its_target_lies(grid):
    cards = GRIDS[grid] | {"RADESYS": "FK4", "BUNIT": "mK"}
    written("qu.fits", NOISE[:2], POLCCONV="IAU", **cards)
    seen = np.hypot(*np.indices((SIDE, SIDE)) - 30) > 3
    np.save("seen.npy", seen)
    line = "synthesize qu.fits --spin2 0,1 --mask seen.npy --fill-holes --scales 1 --iterations 1 -o new.fits"
    assert main(line.split()) == 0
    (q, u), own = fits.getdata("new.fits", header=True)
    assert (own["BUNIT"], own["POLCCONV"]) == ("mK", "COSMO")
    assert_allclose([q[seen], -u[seen]], NOISE[:2, seen], atol=1e-6)
    found, wanted = (WCS(each, naxis=2).pixel_to_world(3, 50) for each in (own, header(**cards)))
    assert found.separation(wanted).arcsec < 1e-3


def test_half_mission_images_must_lie_on_one_grid():
    with pytest.raises(InputError, match="different places"):
        skyscat.separate(
            [written("a.fits", NOISE[0]), written("b.fits", NOISE[1], CRPIX1=3)], descriptor=SCAT
        )


def test_a_model_converts_a_lone_channel_under_any_name():
    maps = [{"dust": written(f"{i}.fits", (1 + i % 2) * x, BUNIT="K")} for i, x in enumerate(NOISE)]
    model = skyscat.SkyClassifier(ScatCov("2d", scales=2, amplitude=True), exact=True).fit(maps, [0, 1] * 4)
    found = model.predict_proba(written("mk.fits", 1000 * NOISE[0], BUNIT="mK"))
    assert_allclose(found, model.predict_proba(maps[0]), atol=1e-4)


def test_a_stated_marker_is_found_before_units_are_converted():
    marked = np.where(NOISE[1] == NOISE[1].max(), 99.0, NOISE[1])
    paths = written("a.fits", NOISE[0], BUNIT="K"), written("b.fits", marked, BUNIT="mK")
    assert_array_equal(as_field(paths, "2d", fill=Fill.of(99)).footprint[1], marked != 99)


def test_components_come_from_hdus_and_may_be_negated():
    t, q, u = cutout()
    parts = {"T": t, "E1": -q, "E2": -u}
    hdus = [fits.ImageHDU(x, header(POLCCONV="COSMO"), name) for name, x in parts.items()]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto("shear.fits")
    assert_pure_e(stats("shear.fits --field T --spin2 -e1,-e2"))
    assert_pure_e(SCAT({"T": "shear.fits:T", "P": Spin2("shear.fits:-e1", "shear.fits:-e2")}))
    with pytest.raises(InputError, match="no field -1"):
        SCAT(written("cube.fits", NOISE) + ":-1")


def test_a_column_of_a_sphere_is_negated_by_the_command_and_by_its_model():
    for number, (q, u) in enumerate(NOISE.reshape(8, 2, -1)[..., :768]):
        hp.write_map(f"{number}.fits", [q, u], nest=True, column_names=["e1", "e2"], dtype=float)
    wanted = ScatCov(scales=3, nest=True)(Spin2(q, -u))
    assert_allclose(stats("7.fits --spin2 e1,-e2")["B"].S2, wanted["B"].S2, rtol=1e-5)
    model = skyscat.SkyClassifier(ScatCov(scales=2), exact=True)
    paths, reading = [f"{number}.fits" for number in range(8)], Reading(spin2=(("e1", "-e2"),))
    model.fit(paths, [0, 1] * 4, reading=reading).save("model.nc")
    found = skyscat.load("model.nc").predict_proba("7.fits")
    assert_allclose(found, model.predict_proba({"P": Spin2(*(SkyMap(x, nest=True) for x in (q, -u)))}))


def test_q_and_u_are_not_rotated_as_scalars():
    hp.write_map("iqu.fits", NOISE.reshape(8, -1)[:3, :768], nest=True, coord="G", dtype=float)
    shear = skyscat.read_maps("iqu.fits", {"shear": (0, 1)})["shear"]
    for sky in skyscat.read_map("iqu.fits", field="U"), shear.q, shear.degraded(4).u:
        with pytest.raises(InputError, match="cannot be turned alone"):
            sky.rotated("icrs")
    assert skyscat.read_map("iqu.fits").rotated("icrs").frame == shear.rotated("icrs").u.frame


@pytest.mark.parametrize("pixels", [None, np.arange(100)])
@pytest.mark.parametrize("names", [("kappa", "own"), ("Q", "U")])
def test_each_written_column_keeps_its_convention(names, pixels):
    values = NOISE.reshape(8, -1)[:2, : 768 if pixels is None else 100]
    made = [SkyMap(x, nest=True, pixels=pixels, nside=8) for x in values]
    skyscat.write_map("iau.fits", dict(zip(("g1", "g2"), made, strict=True)))
    fits.setval("iau.fits", "POLCCONV", value="IAU", ext=1)
    skyscat.write_map("copy.fits", dict(zip(names, made, strict=True)) | skyscat.read_maps("iau.fits"))
    copy = skyscat.read_maps("copy.fits", {"made": names, "read": ("g1", "g2")})
    assert_array_equal([copy["made"].u.listed, -copy["read"].u.listed], [values[1]] * 2)


def test_a_marker_is_found_before_q_and_u_are_mixed():
    seen = np.arange(SIDE) > 20
    q, u = (written(f"{i}.fits", NOISE[i] * seen, POLCCONV="IAU", CROTA2=25.0) for i in range(2))
    with pytest.warns(Remark, match="missing"):
        assert_array_equal(as_field(Spin2(q, u), "2d").footprint[0], seen)


def test_a_pair_cannot_lack_the_wcs_that_is_beside_it():
    with pytest.raises(InputError, match="only one of Q and U has a WCS"):
        SCAT(Spin2(written("q.fits", NOISE[0]), NOISE[1]))
    fits.writeto("bare.fits", NOISE[:2])
    with pytest.raises(InputError, match="Q and U lack the WCS"):
        SCAT({"T": "q.fits", "P": Spin2("bare.fits:0", "bare.fits:1")})


def test_units_are_converted_on_every_route():
    paths = written("a.fits", NOISE[0], BUNIT="K"), written("b.fits", 1000 * NOISE[0], BUNIT="mK")
    for c in SCAT(paths), stats("a.fits b.fits"):
        assert_allclose(c.S2[1], c.S2[0], rtol=1e-4)
    with pytest.raises(InputError, match="m into K"):
        SCAT(["a.fits", written("c.fits", NOISE[0], BUNIT="m")])


@pytest.mark.parametrize(
    "cards", [{"CDELT1": STEP}, {"CRPIX1": 33.5}, {"CROTA2": 180.0}, {"CDELT1": -0.31, "CDELT2": 0.31}]
)
def test_channels_and_masks_must_lie_on_one_grid(cards):
    a, b = written("a.fits", NOISE[0]), written("b.fits", abs(NOISE[1]), **cards)
    for field, mask in [({"x": NOISE[2], "a": a, "b": b}, None), ({"x": [a, a], "y": [a, b]}, None), (a, b)]:
        with pytest.raises(InputError, match="(different places on the sky|mirrored).*reproject"):
            SCAT(field, mask=mask)


def test_one_grid_may_be_spelt_in_two_ways_and_a_batch_may_lie_anywhere():
    a, far = written("a.fits", abs(NOISE[0])), written("far.fits", abs(NOISE[1]), CRVAL1=200.0)
    b = written("b.fits", abs(NOISE[1]), CD1_1=-STEP, CD2_2=STEP + 1e-7, CUNIT1="Degree")
    field = as_field({"x": [a, far], "y": [b, far]}, "2d", mask=[b, far])
    assert_array_equal(field.channels[0].components[0], abs(NOISE[:2]))


@pytest.mark.parametrize(
    ("cards", "cause"),
    [({"CDELT1": STEP}, "is mirrored"), ({"CDELT1": -0.15, "CDELT2": 0.15}, "0.5.* times")],
)
def test_batches_and_models_need_like_pixels(cards, cause, capsys):
    paths = [written(f"{i}.fits", image, CRVAL1=10.0 * i) for i, image in enumerate(NOISE)]
    odd = written("odd.fits", NOISE[0], **cards)
    skyscat.SkyClassifier(SCAT).fit(paths, [0, 1] * 4).save("model.nc")
    for call in SCAT, ScatCov("2d", scales=3).fit, skyscat.load("model.nc").predict:
        with pytest.raises(InputError, match=f"odd.fits: .*{cause}"):
            call([paths[0], odd])
    assert main(["stats", paths[0], odd, "--normalize"])
    assert "against the first image" in capsys.readouterr().err


@pytest.mark.parametrize(
    "cards",
    [
        {"CDELT1": -0.25},
        {"PC1_2": 0.2},
        {"CTYPE1": "RA---CAR", "CTYPE2": "DEC--CAR", "CRVAL2": 0.0, "CRPIX2": -100.0},
        {"CTYPE1": "RA---SFL", "CTYPE2": "DEC--SFL", "CRVAL2": 0.0, "CRPIX1": 150.0, "CRPIX2": -100.0},
        {"CTYPE1": "GLON-MOL", "CTYPE2": "GLAT-MOL", "CRVAL2": 0.0, "CDELT1": -5.0, "CDELT2": 5.0},
        {"CDELT1": -1.5, "CDELT2": 1.5},
    ],
)
def test_stretched_pixels_are_refused_in_any_projection(cards):
    path = written("image.fits", NOISE[0], **cards)
    with pytest.raises(InputError, match="image.fits: its pixels differ.*reproject"):
        SCAT(path)
    assert_array_equal(skyscat.read_field(path), NOISE[0])


def test_a_broken_wcs_is_named():
    with pytest.raises(InputError, match="WCS is not valid"):
        SCAT(written("image.fits", NOISE[0], CTYPE2="DEC--SIN"))


def test_real_cutouts_are_measured_as_they_lie(data):
    for name, plane in [("Taurusfwhm5_logNHmap", 0), ("gc_bolocam_gps", 0), ("l1448_13co", 25)]:
        path = data / f"planar/{name}.fits"
        found = as_field(f"{path}:{plane}", "2d").scalar.components[0]
        assert_array_equal(found, skyscat.read_field(path, field=plane))


def test_dust_in_taurus_has_more_e_than_b_and_positive_te(data):
    t, q, u = (data / f"planar/Taurusfwhm{name}map.fits" for name in ("5_logNH", "10_Q", "10_U"))
    with pytest.warns(Remark, match="taken to be COSMO"):
        c = ScatCov("2d", scales=4)({"T": t, "P": Spin2(q, u)})
    assert (c["T", "E"].normalized().iso_mean().S2[2:] > 0.1).all()
    assert (c["B"].iso_mean().S2 < 0.8 * c["E"].iso_mean().S2)[2:].all()


def test_e_of_ray_traced_shear_is_its_convergence(data):
    shear, kappa = (data / f"planar/ktng_cosmos_{name}360.fits" for name in ("e", "kappa"))
    np.save("seen.npy", fits.getdata(shear).any(axis=-1))
    c = stats(f"{shear} --spin2 0,1 --cross {kappa} --mask seen.npy")
    power = c[kappa.stem].iso_mean().S2
    assert_allclose(c[kappa.stem, "E"].iso_mean().S2 / power, 1, atol=0.08)
    assert_allclose(c[kappa.stem, "B"].iso_mean().S2 / power, 0, atol=0.06)
