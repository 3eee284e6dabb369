"""FITS files in the forms that surveys publish."""

import gzip
import warnings

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from survey_files import NESTED, NOISE, NSIDE, REGION, assert_lists, patch, peak_bytes, read_mask_for, table

from skyscat import InputError, SkyMap, Spin2, read_field, read_map, read_maps, read_mask, write_map
from skyscat.io.containers import open_stored


@pytest.mark.filterwarnings("ignore:Keyword name")
@pytest.mark.parametrize(
    ("index", "header"),
    [
        ("HPXPIXEL", {"HPXNSIDE": 64, "HPXNEST": False}),
        ("PIXEL", {"HPXNSIDE": 2, "NSIDE": 64, "HPXNEST": "False"}),
        ("PIXEL", {"HEALPIX_NSIDE": 64, "HEALPIX_ORDERING": "ring"}),
        ("PIX", {"PIXTYPE": "HEALPIX", "ORDER": 6, "ORDERING": "RING"}),
        ("HPIX_64", {"SCHEME": "RING"}),
        ("HEALPIX_RING_64", {}),
    ],
)
def test_survey_spellings(index, header):
    path = table({index: hp.nest2ring(64, REGION), "EBV": NOISE[0, REGION]}, **header)
    assert_lists(read_map(path), 64, REGION, NOISE[0, REGION])


def test_a_list_of_pixels_is_a_mask():
    path = table({"PIXEL": REGION[1:]}, **NESTED)
    assert_array_equal(np.flatnonzero(read_mask(path).values), REGION[1:])


@pytest.mark.parametrize("nest", [True, False])
def test_a_patch_never_becomes_a_whole_sky(nest):
    pixels = patch(2**17, 0.02)
    values = np.random.default_rng(0).random(len(pixels))
    write_map("patch.fits", SkyMap(values, pixels=pixels, nside=2**17, nest=True), nest=nest)
    rows = fits.getdata("patch.fits")
    numbers = rows["PIXEL"] if nest else hp.ring2nest(2**17, rows["PIXEL"])
    assert_array_equal(rows["VALUE"], values[pixels.searchsorted(numbers)])
    assert_lists(read_map("patch.fits"), 2**17, pixels, values)
    assert_array_equal(read_mask("patch.fits").pixels, pixels)
    assert peak_bytes(lambda: read_map("patch.fits", nside=4096)) < 1e7


def test_healpy_reads_partial_files_of_several_footprints():
    regions = {"A": REGION, "B": REGION + 99}
    skies = {name: SkyMap(NOISE[0, own], pixels=own, nside=NSIDE, nest=True) for name, own in regions.items()}
    write_map("both.fits", skies, nest=False)
    theirs = hp.read_map("both.fits", field=None, partial=True, nest=True)
    assert_array_equal(hp.ma(theirs).filled(np.nan), [sky.values for sky in skies.values()])


def test_small_cells_at_a_high_nside():
    path = table(
        {"UNIQ": [4**13 + 5, 4**16 + 1, 4**16 + 2, 4**16 + 3], "P": [0.5, 1, 1, 1]}, ORDERING="NUNIQ"
    )
    assert_lists(read_map(path, nside=2**14), 2**14, [0, *range(80, 96)], [1, *[0.5] * 16])
    moc = table({"UNIQ": [4**13 + 5, 4**16 + 1]}, ORDERING="NUNIQ")
    assert_lists(read_mask(moc, nside=2**14), 2**14, [0, *range(80, 96)], [0.25, *np.ones(16)])
    hemisphere = table({"UNIQ": [4, 5, 6, 7, 8, 9]}, ORDERING="NUNIQ")
    edge = 6 * 4**17 + np.arange(-2, 2)
    sky = SkyMap(np.ones(4), pixels=edge, nside=2**17, nest=True, frame="icrs")
    assert_lists(read_mask_for(hemisphere, sky, sky.nside), 2**17, edge, [1, 1, 0, 0])


@given(
    shape=st.sampled_from([(50,), (4, 6), (1, 3, 4, 5)]),
    dtype=st.sampled_from(["u1", "i1", "i2", "u2", "i4", "i8", "f4", "f8"]),
    text=st.sampled_from(["K", "", "it's / so", "x" * 100]),
    as_table=st.booleans(),
)
def test_mapped_fits_equals_astropy(shape, dtype, text, as_table):
    values = np.random.default_rng(0).uniform(0, 99, shape).astype(dtype)
    hdu = fits.BinTableHDU(Table({"A": values, "B": values // 2})) if as_table else fits.ImageHDU(values)
    with warnings.catch_warnings(action="ignore"):
        hdu.header.update({"BUNIT": text, "A long keyword": 1e-3, "COMMENT": "= 'no'", "FLAG": True})
    fits.HDUList([fits.PrimaryHDU(), hdu]).writeto("data.fits", overwrite=True)
    options = {"field": "B"} if as_table else {"axes": values.squeeze().ndim}
    theirs = fits.getdata("data.fits")
    assert_array_equal(
        read_field("data.fits", **options), theirs["B"].ravel() if as_table else theirs.squeeze()
    )


def test_both_ways_of_reading_fits_give_one_header(data):
    for path in (*data.glob("sky/*.fits"), *data.glob("planar/*.fits")):
        with open(path, "rb") as file, gzip.open("same.fits.gz", "wb", compresslevel=0) as packed:
            packed.write(file.read())
        with open_stored(path) as mapped, open_stored("same.fits.gz") as parsed:
            remarks = ("", "COMMENT", "HISTORY")
            ours, theirs = ({k: v for k, v in s.header.items() if k not in remarks} for s in (mapped, parsed))
            assert (ours, mapped.shape, mapped.columns) == (theirs, parsed.shape, parsed.columns)


@pytest.mark.parametrize("path", ["iqu.fits", "iqu.fits.gz"])
@pytest.mark.parametrize("layout", ["cut sky", "cut sky in turn", "named HDUs", "named columns"])
def test_stokes_parameters_in_separate_hdus(layout, path):
    in_turn, layout = layout.endswith("in turn"), layout.removesuffix(" in turn")
    pixels, hdus = REGION if layout == "cut sky" else np.arange(NOISE.shape[1]), [fits.PrimaryHDU()]
    for name, values in zip(("TEMPERATURE", "Q_POLARISATION", "U_POLARISATION"), NOISE, strict=False):
        columns = {
            "cut sky": {"PIXEL": pixels, "SIGNAL": values[pixels], "N_OBS": 1 + 0 * pixels},
            "named HDUs": {"T": values},  # as healpy calls any lone column
            "named columns": {name: values},
        }[layout]
        hdus.append(
            fits.BinTableHDU(Table(columns), name="" if in_turn or layout == "named columns" else name)
        )
        hdus[-1].header.update(NESTED, POLAR=in_turn)
    fits.HDUList(hdus).writeto(path)
    for maps in read_maps(path), read_maps(path, list("IQU")), read_maps(path, {"T": "I", "P": ("Q", "U")}):
        found = maps["T"].listed, maps["P"].q.listed, maps["P"].u.listed
        assert_array_equal(found, NOISE[:3, pixels])
    assert_array_equal(read_map(path, field="T").listed, NOISE[0, pixels])
    for field in "U", "u" if in_turn else "u_polarisation", "HDU3":
        assert_array_equal(read_map(path, field=field).listed, NOISE[2, pixels])
    assert list(read_maps(path, hdu=1))[1:] == ["N_OBS"] * (layout == "cut sky")


def test_images_are_chosen_by_their_hdus():
    images = NOISE.reshape(6, 48, 64)
    named = zip([*images[1:4], images[4:]], ["STOKES Q", "SCI", "SCI", "CUBE"], strict=True)
    hdus = [fits.ImageHDU(image, name=name) for image, name in named]
    fits.HDUList([fits.PrimaryHDU(images[0]), *hdus]).writeto("many.fits")
    for field, image in zip([None, "Q", "HDU2", "hdu3", "CUBE[0]", "CUBE[1]"], images, strict=True):
        assert_array_equal(read_field("many.fits", field=field), image)
    with pytest.raises(InputError, match="SCI fits several HDUs; choose one of HDU2, HDU3"):
        read_field("many.fits", field="SCI")
    with pytest.raises(InputError, match="no field U; .*the HDU STOKES Q"):
        read_field("many.fits", field="U")


@pytest.mark.parametrize("path", ["named.fits", "named.fits.gz"])
@pytest.mark.parametrize("name", ["κ", "poussière", r"a\u03ba", "температура пыли", "𝛿"])
def test_any_name_and_unit_survive_a_file(name, path):
    a, q, u = (SkyMap(values, nest=True, unit="µK") for values in NOISE[:3])
    write_map(path, {name: a, f"{name}2": Spin2(q, u)})
    found = read_maps(path)
    assert list(found) == [name, f"{name}2"]
    assert found[name].unit == "µK"
    assert_array_equal(found[f"{name}2"].u.values, u.values)
    assert_array_equal(read_map(path, field=name).values, a.values)
