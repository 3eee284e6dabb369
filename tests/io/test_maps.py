"""HEALPix files, written by healpy or astropy and read by skyscat."""

import gzip
import re

import h5py
import healpy as hp
import numpy as np
import pytest
from astropy import units as u
from astropy.io import fits
from astropy.table import Table
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from skyscat import InputError, SkyMap, read_map, write_map
from skyscat.pipeline.reading import read_mask

NSIDE = 16
RING = np.random.default_rng(0).normal(size=12 * NSIDE**2)
NESTED = hp.reorder(RING, r2n=True)
HEALPIX = {"PIXTYPE": "HEALPIX", "ORDERING": "RING", "NSIDE": NSIDE}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "map.fits"


def table(path, columns, **header):
    hdu = fits.BinTableHDU(Table(columns))
    hdu.header.update(header)
    hdu.writeto(path, overwrite=True)
    return path


def refused(path, cause, **options):
    with pytest.raises(InputError, match=cause) as caught:
        read_map(path, **options)
    message = str(caught.value)
    assert message.startswith(f"{path}: ") and message.count(f"{path}: ") == 1 and "\n" not in message


@given(
    nside=st.sampled_from([1, 2, 16, 128]),
    dtype=st.sampled_from(["u1", "i2", "i4", "i8", "f4", "f8"]),
    nest=st.booleans(),
    wide=st.booleans(),
    ending=st.sampled_from([".fits", ".fits.gz", ".FIT"]),
    field=st.integers(0, 2),
)
def test_what_healpy_writes_is_read(tmp_path_factory, nside, dtype, nest, wide, ending, field):
    maps = np.random.default_rng(nside).uniform(0, 255, (3, 12 * nside**2)).astype(dtype)
    path = tmp_path_factory.mktemp("maps") / f"map{ending}"
    hp.write_map(
        path, maps, nest=nest, fits_IDL=wide, dtype=maps.dtype, column_names=list("ABC"), column_units="K"
    )
    theirs = hp.read_map(path, field, nest=True)
    for choice in (field, str(field), "abc"[field]):
        sky = read_map(path, field=choice)
        assert_array_equal(sky.values, theirs)
        assert (sky.nside, sky.unit, sky.frame) == (nside, "K", None)


@pytest.mark.parametrize("word", ["NESTED", "nested", "Nest", " NEST ", "RING", "ring"])
def test_spellings_of_an_ordering(path, word):
    values = RING if word.upper() == "RING" else NESTED
    assert_array_equal(read_map(table(path, {"T": values}, ORDERING=word)).values, NESTED)


@pytest.mark.parametrize("keyword", ["COORDSYS", "FRAME", "SKYCOORD"])
def test_spellings_of_a_frame(path, keyword):
    spellings = {
        "galactic": ["G", "GAL", "Galactic"],
        "icrs": ["C", "Q", "CEL", "EQUATORIAL", "celestial", "ICRS", "fk5"],
        "ecliptic": ["E", "ECLIPTIC"],
        None: ["unknown", "FK4"],
    }
    for frame, words in spellings.items():
        for word in words:
            assert read_map(table(path, {"T": RING}, **HEALPIX, **{keyword: word})).frame == frame


def test_what_is_not_stated_is_asked_for(path):
    table(path, {"HPXPIXEL": np.arange(len(RING)), "A": RING, "B": 2 * RING})
    refused(path, "`field=.*A, B", nest=False)
    refused(path, "`nest=True` or `nest=False`", field="B")
    refused(path, "no field C; the file has A, B", field="C", nest=False)
    assert_array_equal(read_map(path, field=1, nest=False).values, 2 * NESTED)
    refused(table(path, {"T": RING}, ORDERING="XY", NSIDE=NSIDE), "`nest=True` or `nest=False`")


def test_options_may_not_contradict_the_header(path):
    table(path, {"T": RING}, **HEALPIX, COORDSYS="G")
    refused(path, "says RING", nest=True)
    refused(path, "frame is galactic, not icrs", frame="C")
    assert read_map(path, nest=False, frame="GAL").frame == "galactic"


@pytest.mark.parametrize("ending", [".fits", ".fits.gz"])
def test_any_hdu(path, ending):
    path = path.with_suffix(ending)
    hdus = [fits.BinTableHDU(Table({"T": k * RING}), fits.Header(HEALPIX), name=f"M{k}") for k in (1, 2)]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(path)
    for hdu, factor in ((None, 1), (2, 2), ("2", 2), ("m2", 2)):
        assert_array_equal(read_map(path, hdu=hdu).values, factor * NESTED)
    refused(path, "no HDU 3; the file has PRIMARY, M1, M2", hdu=3)
    refused(path, "HDU 0 has no data", hdu=0)


def test_only_an_empty_primary_hdu_lends_its_keywords(path):
    extension = fits.BinTableHDU(Table({"T": RING}))
    fits.HDUList([fits.PrimaryHDU(header=fits.Header(HEALPIX)), extension]).writeto(path)
    assert_array_equal(read_map(path).values, NESTED)
    fits.HDUList([fits.PrimaryHDU(RING, fits.Header(HEALPIX)), extension]).writeto(path, overwrite=True)
    refused(path, "`nest=True` or `nest=False`", hdu=1)


@pytest.mark.parametrize("shape", [(-1,), (1, 1, -1), (3, 1024), (48, 64)])
def test_an_array_in_the_primary_hdu(path, shape):
    fits.writeto(path, RING.reshape(shape), fits.Header({"NSIDE": NSIDE, "NESTED": False, "BUNIT": "mag"}))
    sky = read_map(path)
    assert_array_equal(sky.values, NESTED)
    assert sky.unit == "mag"


def test_a_column_without_a_name(path):
    table(path, {"T": RING}, **HEALPIX)
    path.write_bytes(path.read_bytes().replace(b"TTYPE1  =", b"COMMENT  "))
    assert_array_equal(read_map(path).values, NESTED)


@pytest.mark.parametrize(("scale", "zero"), [(1, 0), (1, 32768), (0.01, -3.3)])
def test_scaled_integers_with_a_null(path, scale, zero):
    stored = np.arange(len(RING), dtype=np.int16) - 100
    table(path, {"T": stored}, ORDERING="NESTED")
    with fits.open(path, "update") as file:
        file[1].header.update(TSCAL1=scale, TZERO1=zero, TNULL1=-7)
    expected = np.where(stored == -7, np.nan, stored.astype(float) * scale + zero)
    assert_allclose(read_map(path).values, expected, rtol=1e-15)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("bad", [-999.9, "-999.9"])
def test_every_mark_of_a_missing_pixel(path, dtype, bad):
    values = NESTED.astype(dtype)
    values[:7] = hp.UNSEEN, np.float32(hp.UNSEEN), np.nan, np.inf, -np.inf, -999.9, -1.6e30
    sky = read_map(table(path, {"T": values}, ORDERING="NESTED", BAD_DATA=bad))
    assert np.isnan(sky.values[:7]).all()
    assert_array_equal(sky.values[7:], values[7:])


@given(nest=st.booleans(), share=st.floats(0.01, 1), seed=st.integers(0, 99))
def test_a_partial_sky(tmp_path_factory, nest, share, seed):
    path = tmp_path_factory.mktemp("maps") / "map.fits"
    seen = np.random.default_rng(seed).random(len(RING)) <= share
    hp.write_map(path, np.where(seen, RING, hp.UNSEEN), nest=nest, partial=True, dtype="f8")
    assert_array_equal(read_map(path).values, hp.ma(hp.read_map(path, nest=True)).filled(np.nan))


def test_a_run_of_pixels(path):
    table(path, {"T": RING[100:300]}, **HEALPIX, FIRSTPIX=100, LASTPIX=299)
    expected = np.full(len(RING), np.nan)
    expected[100:300] = RING[100:300]
    assert_array_equal(read_map(path).ring(), expected)


@pytest.mark.parametrize(
    ("index", "cause"),
    [([0, 1, 1], "twice"), ([0, 1, len(RING)], "pixel numbers"), ([-1, 1, 2], "pixel numbers")],
)
def test_bad_pixel_numbers(path, index, cause):
    refused(table(path, {"PIXEL": index, "T": [1.0, 2, np.nan]}, **HEALPIX), cause)


def test_a_spectral_index_is_a_field(path):
    table(path, {"INDEX": RING, "AMPLITUDE": 2 * RING}, **HEALPIX)
    assert_array_equal(read_map(path).values, NESTED)


def test_averaging_down_keeps_a_byte_map(path):
    values = (RING > -1).astype(np.uint8)
    hp.write_map(path, values, dtype=np.uint8)
    assert_allclose(read_map(path, nside=4).ring(), hp.ud_grade(values.astype(float), 4))
    refused(path, "too coarse", nside=32)
    refused(path, "12 is not a power of two", nside=12)


def test_numpy_and_hdf5_files(tmp_path):
    stack = np.stack([RING, 2 * RING, 3 * RING])
    np.save(tmp_path / "one.npy", RING.astype(">f8"))
    np.save(tmp_path / "rows.npy", stack)
    np.save(tmp_path / "columns.npy", stack.T)
    np.save(tmp_path / "records.npy", np.rec.fromarrays(stack, names="I,Q,U"))
    np.savez(tmp_path / "named.npz", I=RING, Q=2 * RING)
    assert_array_equal(read_map(tmp_path / "one.npy", nest=False).values, NESTED)
    refused(tmp_path / "one.npy", "`nest=True` or `nest=False`")
    for name, field in (("rows.npy", 1), ("columns.npy", 1), ("records.npy", "q"), ("named.npz", "Q")):
        assert_array_equal(read_map(tmp_path / name, field=field, nest=False).values, 2 * NESTED)
        refused(tmp_path / name, "`field=", nest=False)
    np.savez(tmp_path / "stated.npz", sky=NESTED, nest=True, frame="G")
    with h5py.File(tmp_path / "stated.h5", "w") as file:
        file["maps/sky"] = RING
        file["maps/sky"].attrs.update(ordering=np.bytes_("ring"), coordsys="G", nside=NSIDE)
    for name in ("stated.npz", "stated.h5"):
        assert_array_equal(read_map(tmp_path / name).values, NESTED)
        assert read_map(tmp_path / name).frame == "galactic"


def smooth(nside, nest):
    x, y, z = hp.pix2vec(nside, np.arange(12 * nside**2), nest=nest)
    return z + x * y


@pytest.mark.parametrize(("own", "nside"), [(48, 32), (96, 16), (100, 1)])
def test_an_nside_that_is_no_power_of_two(path, own, nside):
    table(path, {"T": smooth(own, False)}, ORDERING="RING", NSIDE=own)
    refused(path, f"nside {own} is not a power of two; resample it with `nside=")
    refused(path, "`nside=", nside=128)
    exact = smooth(256, True).reshape(12 * nside**2, -1).mean(axis=1)
    # The field changes by about one a radian, and a value may be misplaced by part of a pixel.
    assert_allclose(read_map(path, nside=nside).values, exact, atol=hp.nside2resol(own) / 2)
    refused(table(path, {"T": smooth(own, False)}, ORDERING="NESTED"), "cannot be NESTED", nside=nside)


def cells(seed):
    """Tile the sky with cells of orders 1 to 5."""
    rng, orders, numbers, open_cells = np.random.default_rng(seed), [], [], np.arange(48)
    for order in range(1, 6):
        split = rng.random(len(open_cells)) < 0.6 * (order < 5)
        numbers += list(open_cells[~split])
        orders += [order] * (~split).sum()
        open_cells = (4 * open_cells[split, None] + np.arange(4)).ravel()
    shuffled = rng.permutation(len(orders))
    return np.array(orders)[shuffled], np.array(numbers)[shuffled]


def painted(orders, numbers, values, nside):
    """Give ``[pixel, part]``: the cells' values at order 6, one cell at a time."""
    fine = np.zeros(12 * 4**6)
    for order, number, value in zip(orders, numbers, values, strict=True):
        fine[number * 4 ** (6 - order) : (number + 1) * 4 ** (6 - order)] = value
    return fine.reshape(12 * nside**2, -1)


@given(seed=st.integers(0, 99), nside=st.sampled_from([1, 4, 8, 32, 64]))
def test_a_multi_order_map(tmp_path_factory, seed, nside):
    path, (orders, numbers) = tmp_path_factory.mktemp("maps") / "map.fits", cells(seed)
    values = np.random.default_rng(seed).uniform(0.1, 1, len(orders)) * (numbers % 7 > 0)
    table(path, {"UNIQ": 4 * 4**orders + numbers, "P": values}, ORDERING="NUNIQ")
    parts = painted(orders, numbers, values, nside)
    assert_allclose(read_map(path, nside=nside).values, parts.mean(axis=1))
    weights = parts.mean(axis=1) / values.max()
    assert_allclose(read_mask(path, nside=nside).values, weights)
    refused(path, "multi-order.*to 32.*`nside=")


@given(seed=st.integers(0, 99), nside=st.sampled_from([4, 8, 32, 64]), ranged=st.booleans())
def test_a_coverage_map(tmp_path_factory, seed, nside, ranged):
    path, (orders, numbers) = tmp_path_factory.mktemp("maps") / "moc.fits", cells(seed)
    orders, numbers = orders[len(orders) // 9 :], numbers[len(orders) // 9 :]
    if ranged:
        ranges = np.c_[numbers, numbers + 1] * 4 ** (29 - orders[:, None])
        table(path, {"RANGE": ranges.ravel()}, ORDERING="RANGE", MOCDIM="SPACE", MOCORD_S=5)
    else:
        table(path, {"UNIQ": (4 * 4**orders + numbers).astype(np.int32)}, ORDERING="NUNIQ")
    mask = read_mask(path, nside=nside)
    assert_array_equal(mask.values, painted(orders, numbers, np.ones(len(orders)), nside).mean(axis=1))
    assert (mask.frame, read_mask(path).nside) == ("icrs", 32)
    refused(path, "coverage map.*`mask=", nside=nside)


def test_bad_cells(path):
    refused(table(path, {"UNIQ": [4, 17], "P": [1.0, 2]}, ORDERING="NUNIQ"), "overlap", nside=4)
    refused(table(path, {"UNIQ": [0, 17], "P": [1.0, 2]}, ORDERING="NUNIQ"), "UNIQ", nside=4)
    with pytest.raises(InputError, match="MOCDIM is TIME"):
        read_mask(table(path, {"RANGE": [0, 9]}, ORDERING="RANGE", MOCDIM="TIME"))


def test_other_things_are_told_apart(tmp_path, path):
    hp.write_cl(tmp_path / "cl.fits", np.ones(768))  # as many multipoles as nside 8 has pixels
    hp.write_alm(tmp_path / "alm.fits", np.ones(10, complex))
    refused(tmp_path / "cl.fits", "power spectrum", nest=False)
    refused(tmp_path / "alm.fits", "harmonic coefficients", nest=False)
    fits.writeto(path, np.ones((100, 192)))
    refused(path, "flat image", nest=False)
    fits.writeto(path, np.ones((48, 64)), fits.Header(HEALPIX | {"CTYPE1": "GLON-TAN"}), overwrite=True)
    refused(path, "flat image")
    refused(table(path, {"T": RING[:-1]}, **HEALPIX), "NSIDE is 16 but there are 3071")
    refused(table(path, {"T": RING}, **HEALPIX, INDXSCHM="SPARSE"), "INDXSCHM is SPARSE")
    refused(table(path, {"T": RING}, **HEALPIX | {"PIXTYPE": "HEALSPARSE"}), "PIXTYPE is HEALSPARSE")
    refused(table(path, {"T": RING.astype(str)}, **HEALPIX), "real numbers")
    refused(table(path, {"T": RING}, ORDERING="RING", NSIDE=2**20), "above the limit of 131072")
    refused(tmp_path / "absent.fits", "No such file")
    refused(tmp_path, "directory")


def test_a_file_that_is_cut_short(tmp_path):
    whole = table(tmp_path / "map.fits", {"T": RING}, **HEALPIX).read_bytes()
    (tmp_path / "map.fits.gz").write_bytes(gzip.compress(whole))
    np.save(tmp_path / "map.npy", RING)
    np.savez(tmp_path / "map.npz", RING)
    with h5py.File(tmp_path / "map.h5", "w") as file:
        file["map"] = RING
    for ending in ".fits", ".fits.gz", ".npy", ".npz", ".h5":
        path = tmp_path / f"map{ending}"
        content = path.read_bytes()
        for share in 0, 0.05, 0.15, 0.5, 0.9:
            path.write_bytes(content[: int(share * len(content))])
            refused(path, "cut short", nest=False)


def test_a_damaged_gzip_file(path):
    packed = bytearray(gzip.compress(table(path, {"T": RING}, **HEALPIX).read_bytes(), compresslevel=0))
    packed[10_000] ^= 1
    path.write_bytes(packed)
    refused(path, "damaged.*CRC")


@pytest.mark.parametrize(("frame", "letter"), [("galactic", "G"), ("icrs", "C"), ("ecliptic", "E")])
@pytest.mark.parametrize("name", ["map.fits", "map.fits.gz"])
def test_healpy_opens_what_is_written(tmp_path, name, frame, letter):
    values = np.where(RING > 1, np.nan, RING)
    write_map(tmp_path / name, SkyMap(values * u.mK, nest=False, frame=frame))
    theirs, cards = hp.read_map(tmp_path / name, h=True)
    assert_array_equal(theirs, np.nan_to_num(values, nan=hp.UNSEEN))
    assert [dict(cards)[key] for key in ("ORDERING", "COORDSYS", "TUNIT1")] == ["NESTED", letter, "mK"]
    assert_array_equal(read_map(tmp_path / name).ring(), values)


def test_text_stays_text_in_a_header(path):
    sky = SkyMap(RING, nest=False, unit="µK'\nNSIDE = 1")
    write_map(path, {"poussière": sky})
    header = fits.getheader(path, 1)
    texts = [header[key].encode().decode("unicode_escape") for key in ("TTYPE1", "TUNIT1")]
    assert (texts, header["NSIDE"]) == (["poussière", sky.unit], NSIDE)


def test_real_maps_equal_healpy(data):
    for path in [
        *data.glob("sky/*.fits"),
        data / "formats/bayestar.fits.gz",
        *data.glob("formats/healpixjl*"),
    ]:
        theirs = hp.read_map(path, nest=True).astype(float)
        assert_array_equal(read_map(path).values, hp.ma(theirs).filled(np.nan), err_msg=path.name)


def test_real_maps_that_healpy_misreads(data):
    planck = data / "sky/planck_ebv_nside256_ring.fits.gz"
    assert_array_equal(read_map(planck).ring(), fits.getdata(planck))
    assert read_map(planck).frame == "icrs"
    stars = data / "formats/stardens-128.fits"
    refused(stars, "`nest=True` or `nest=False`")
    assert_array_equal(read_map(stars, nest=True).values, fits.getdata(stars)["STARDENS"])
    explicit = data / "formats/hpx_ccube_explicit.fits"
    sky, rows = read_map(explicit, field=2), fits.getdata(explicit)
    assert (np.isfinite(sky.values).sum(), sky.frame) == (91, "galactic")
    assert_array_equal(sky.values[rows["PIX"]], rows["CHANNEL2"])
    refused(next(data.glob("formats/cl_wmap*")), "power spectrum")
    for path in data.glob("planar/[!k]*"):
        refused(path, re.escape("flat image or a cube"), nest=True)


def test_real_multi_order_files(data):
    for nside in (8, 256):
        density = read_map(data / "formats/bayestar.multiorder.fits", nside=nside)
        assert density.values.mean() * 4 * np.pi == pytest.approx(1, abs=1e-9)
        assert (density.unit, density.frame) == ("sr-1", "icrs")
    moc = data / "formats/moc_SMOC.fits"
    refused(moc, "coverage")
    # Two cells of order 3, four of order 4, two of order 5, and two far smaller than a pixel.
    assert read_mask(moc, nside=32).values.sum() == 2 * 16 + 4 * 4 + 2


def test_a_real_map_of_nside_2048(data):
    sky = read_map(data / "formats/ligo_simulated.fits.gz")
    assert (sky.nside, sky.frame, sky.values.dtype) == (2048, "icrs", np.float32)
    assert sky.values.sum(dtype=float) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("nest", [True, False])
def test_a_large_sky_is_read_block_by_block(tmp_path, nest):
    """Above nside 256, RING numbers come from squares of pixels. Here rows of 1024 lie between others."""
    values = np.arange(12 * 512**2, dtype=np.float32)
    stored = values if nest else hp.reorder(values, n2r=True)
    hp.write_map(tmp_path / "large.fits", [-stored, stored], nest=nest, dtype=np.float32)
    assert_array_equal(read_map(tmp_path / "large.fits", field=1).values, values)
