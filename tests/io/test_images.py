"""Images, series and cubes, in files and in memory."""

import h5py
import healpy as hp
import numpy as np
import pytest
from astropy import units as u
from astropy.io import fits
from astropy.table import MaskedColumn, Table
from astropy.utils.masked import Masked
from numpy.testing import assert_allclose, assert_array_equal

from skyscat import InputError, ScatCov, SkyMap, read_field
from skyscat.maps.missing import as_floats
from skyscat.pipeline.images import layout_of, read_cube

CUBE = np.random.default_rng(0).normal(size=(4, 30, 40)).astype(np.float32)
IMAGE = CUBE[1]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "field.fits"


@pytest.mark.parametrize("shape", [(30, 40), (1, 1, 30, 40), (30, 1, 40, 1)])
@pytest.mark.parametrize("kind", ["primary", "extension", "compressed"])
def test_an_image_wherever_it_is(path, shape, kind):
    image = (1000 * IMAGE).astype(np.int32).reshape(shape)
    extension = (fits.CompImageHDU if kind == "compressed" else fits.ImageHDU)(image, name="SCI")
    fits.HDUList([fits.PrimaryHDU(image)] if kind == "primary" else [fits.PrimaryHDU(), extension]).writeto(
        path
    )
    assert_array_equal(read_field(path), image.squeeze())
    assert_array_equal(read_field(path, hdu=0 if kind == "primary" else "sci", field=0), image.squeeze())
    assert layout_of(path) == ("2d", (30, 40), 1)


@pytest.mark.parametrize("blank", [-32768, 0])
@pytest.mark.parametrize(("scale", "zero"), [(1, 0), (1, 32768), (0.5, 10), (0.013, 1.7)])
def test_blank(path, blank, scale, zero):
    stored = np.arange(1, 1201, dtype=np.int16).reshape(30, 40)
    stored[3, 4] = blank
    hdu = fits.PrimaryHDU(stored)
    hdu.header.update(BSCALE=scale, BZERO=zero, BLANK=blank)
    hdu.writeto(path)
    expected = np.where(stored == blank, np.nan, stored.astype(float) * scale + zero)
    assert_allclose(read_field(path), expected, rtol=2e-7)


def test_cubes_and_their_planes(tmp_path, path):
    fits.writeto(path, CUBE[None])
    np.save(tmp_path / "cube.npy", np.asfortranarray(CUBE))
    np.savez(tmp_path / "cube.npz", density=CUBE, time=2.5)
    for file in (path, tmp_path / "cube.npy", tmp_path / "cube.npz"):
        assert_array_equal(read_cube(file), CUBE)
        assert_array_equal(read_field(file, field=1), IMAGE)
        with pytest.raises(InputError, match="choose a plane with .*`field="):
            read_field(file)
        with pytest.raises(InputError, match="no field 4.*0 to 3"):
            read_field(file, field=4)
    fits.writeto(path, np.stack([CUBE, 2 * CUBE]), overwrite=True)
    assert_array_equal(read_cube(path, field=1), 2 * CUBE)
    fits.writeto(path, IMAGE, overwrite=True)
    assert_array_equal(read_field(path, field=7, axes=1), IMAGE[7])
    with pytest.raises(InputError, match="not a cube"):
        read_cube(path)


@pytest.mark.parametrize("name", ["run.npz", "run.h5"])
def test_arrays_by_key(tmp_path, name):
    arrays = {"gas/density": CUBE, "slice": IMAGE.astype(np.float16), "B": IMAGE, "b": -IMAGE}
    np.savez_compressed(tmp_path / "run.npz", **arrays)
    with h5py.File(tmp_path / "run.h5", "w") as file:
        file.update(arrays)
    path = tmp_path / name
    assert_array_equal(read_cube(path, field="/gas/density"), CUBE)
    assert_array_equal(read_field(path, hdu="gas/density", field=1), IMAGE)
    for key in ("slice", "B", "b"):
        assert_array_equal(read_field(path, field=key), arrays[key])
    with pytest.raises(InputError, match="choose an array with `field=.*gas/density"):
        read_field(path)
    with pytest.raises(InputError, match="no array rho; the file has .*slice"):
        read_field(path, field="rho")


def test_python_objects_are_never_loaded(tmp_path):
    objects = np.array([{"a": 1}, None])
    np.save(tmp_path / "objects.npy", objects)
    np.savez(tmp_path / "objects.npz", objects=objects, image=IMAGE, settings={"a": 1})
    for name, field in (("objects.npy", None), ("objects.npz", "objects")):
        with pytest.raises(InputError, match="Python objects"):
            read_field(tmp_path / name, field=field)
    assert_array_equal(read_field(tmp_path / "objects.npz", field="image"), IMAGE)


def test_rows_that_a_light_curve_leaves_out_are_missing(path):
    rng = np.random.default_rng(0)
    times, flux = 2457000 + (np.arange(900) + rng.uniform(-0.002, 0.002, 900)) / 720, rng.normal(size=900)
    times[[0, 50]] = np.nan
    kept = ~np.isin(np.arange(900), [7, *range(300, 420)])
    Table({"TIME": times[kept], "FLUX": flux[kept]}).write(path)
    assert_array_equal(read_field(path, field="FLUX"), np.where(kept, flux, np.nan))
    for uneven in (np.sort(rng.random(900)), rng.permutation(900), np.zeros(900)):
        Table({"time": uneven, "FLUX": flux}).write(path, overwrite=True)
        with pytest.raises(InputError, match="column time: is not evenly spaced"):
            read_field(path, field="FLUX")


def test_a_column_as_a_series(path):
    counts = MaskedColumn(np.arange(50), mask=np.arange(50) == 9)
    Table({"TIME": np.arange(50.0), "COUNTS": counts}).write(path)
    assert_array_equal(read_field(path, field="counts"), counts.astype(float).filled(np.nan))
    with pytest.raises(InputError, match="`field=.*TIME, COUNTS"):
        read_field(path)


@pytest.mark.parametrize(
    ("shape", "geometry"),
    [
        ((1000,), "1d"),
        ((3072,), "healpix"),
        ((12 * 24**2,), "healpix"),
        ((8, 3072), "healpix"),
        ((100, 192), "2d"),
    ],
)
def test_whatever_could_be_a_map_counts_as_one(tmp_path, shape, geometry):
    np.save(tmp_path / "field.npy", np.zeros(shape))
    assert layout_of(tmp_path / "field.npy").geometry == geometry


def test_what_is_read_outlives_its_file(tmp_path):
    np.save(tmp_path / "image.npy", IMAGE)
    image = read_field(tmp_path / "image.npy")
    np.save(tmp_path / "image.npy", 0 * IMAGE)
    assert_array_equal(image, IMAGE)


@pytest.mark.parametrize(("geometry", "shape"), [("healpix", (768,)), ("2d", (24, 32)), ("1d", (768,))])
def test_any_kind_of_array_gives_one_result_and_is_not_changed(tmp_path, geometry, shape):
    scat = ScatCov(geometry, scales=2, nest=False if geometry == "healpix" else None)
    clean = np.random.default_rng(1).normal(size=shape)
    hidden = np.arange(768).reshape(shape) < 40
    holed, marked = np.where(hidden, np.nan, clean), np.where(hidden, hp.UNSEEN, clean)
    np.save(tmp_path / "field.npy", marked)
    frozen = marked.copy()
    frozen.flags.writeable = False
    kinds = [
        marked,
        holed.tolist(),
        frozen,
        marked.repeat(2, axis=-1)[..., ::2],
        np.asfortranarray(marked).astype(">f8"),
        np.load(tmp_path / "field.npy", mmap_mode="r+"),
        np.ma.array(clean, mask=hidden),
        holed * u.K,
        Masked(clean * u.K, mask=hidden),
    ]
    expected = scat(holed).flatten()
    for kind in kinds:
        before = np.array(kind).tobytes()
        assert_array_equal(scat(kind).flatten(), expected, err_msg=type(kind).__name__)
        assert np.array(kind).tobytes() == before


def test_lists_keep_masks_and_share_one_unit():
    masked = np.ma.array([1.0, 2], mask=[True, False])
    assert_array_equal(as_floats([[masked], [Masked(masked)]]), [[[np.nan, 2]]] * 2)
    assert_array_equal(as_floats([np.ones(1), [1] * u.mK, [1] * u.K]), [[1], [1], [1000]])
    assert_array_equal(as_floats([[1, 2] * u.mK, [1, 2] * u.K]), [[1, 2], [1000, 2000]])
    assert SkyMap(np.ones(12) * u.MJy / u.sr, nest=True).unit == "MJy / sr"
    for bad, cause in (
        ([[1] * u.K, [1] * u.m], "turn m into K"),
        ([[1] * u.mag / u.arcsec**2, [1] * u.mag / u.arcmin**2], "no factor"),
        ([[1], [1, 2]], "one shape"),
        ([1j], "real"),
    ):
        with pytest.raises(InputError, match=cause):
            as_floats(bad)


def test_real_files_equal_astropy(data):
    for name in ("pywst_I_1.fits", "Taurusfwhm5_logNHmap.fits", "gc_bolocam_gps.fits"):
        assert_array_equal(read_field(data / "planar" / name), fits.getdata(data / "planar" / name))
    cube, curve = data / "planar/l1448_13co.fits", next(data.glob("planar/kplr*"))
    assert_array_equal(read_cube(cube), fits.getdata(cube))
    assert_array_equal(read_field(curve, field="PDCSAP_FLUX"), fits.getdata(curve)["PDCSAP_FLUX"])
    snapshot = data / "mhd/ms0.7_ma0.7_t3.npz"
    assert_array_equal(read_cube(snapshot, field="density"), np.load(snapshot)["density"])
