"""Maps in the forms that surveys and climate models publish, written by each format's own library."""

import gzip
import tracemalloc
import warnings

import h5py
import healpy as hp
import healsparse
import numpy as np
import pytest
import xarray as xr
from astropy.io import fits
from astropy.table import Table
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from skyscat import InputError, SkyMap, Spin2, read_field, read_map, read_maps, read_mask, write_map
from skyscat.errors import Remark
from skyscat.io.containers import open_stored
from skyscat.pipeline.images import layout_of
from skyscat.pipeline.inputs import as_field
from skyscat.pipeline.reading import read_mask_for

NSIDE = 16
COUNT = 12 * NSIDE**2
NOISE = np.random.default_rng(0).normal(size=(6, COUNT))
NESTED = {"PIXTYPE": "HEALPIX", "ORDERING": "NESTED", "NSIDE": NSIDE}
REGION = 1024 + np.arange(768)  # as many pixels as the whole sky of nside 8
ENGINES = ["h5netcdf", "scipy"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(columns, name="map.fits", **header):
    Table(columns, meta=header).write(name, overwrite=True)
    return name


def patch(nside, radius):
    return hp.query_disc(nside, hp.ang2vec(1.2, 1), np.radians(radius), nest=True)


def assert_lists(sky, nside, pixels, values):
    assert sky.nside == nside
    assert_array_equal(sky.pixels, pixels)
    assert_array_equal(sky.listed, values)


def peak_bytes(function):
    function()  # imports are not counted
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize("kind", ["fits", "hdf5"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_a_healsparse_map(kind, dtype):
    pixels = patch(32768, 0.05)
    values = np.random.default_rng(0).uniform(1, 99, len(pixels)).astype(dtype)
    theirs = healsparse.HealSparseMap.make_empty(64, 32768, np.dtype(dtype).type, metadata={"BUNIT": "mag"})
    theirs[pixels[::-1]] = values[::-1]
    theirs.write("depth.hsp", format=kind)
    sky = read_map("depth.hsp")
    assert_lists(sky, 32768, pixels, values)
    assert sky.unit == "mag"


def test_healsparse_records_start_with_their_primary():
    dtype = np.dtype([("epoch", "f8"), ("depth", "f4")])
    theirs = healsparse.HealSparseMap.make_empty(4, NSIDE, dtype, primary="depth")
    theirs[REGION] = np.array(list(zip(*NOISE[:2, REGION], strict=True)), dtype)
    theirs.write("both.hs")
    assert_lists(read_map("both.hs"), NSIDE, REGION, NOISE[1, REGION].astype("f4"))
    assert_lists(read_maps("both.hs")["epoch"], NSIDE, REGION, NOISE[0, REGION])


@pytest.mark.filterwarnings("ignore:a HealSparse wide mask")
@pytest.mark.parametrize("kind", ["plain", "packed", "wide"])
def test_a_healsparse_mask(kind):
    pixels = patch(128, 30)
    if kind == "wide":
        theirs = healsparse.HealSparseMap.make_empty(8, 128, healsparse.WIDE_MASK, wide_mask_maxbits=20)
        theirs.set_bits_pix(pixels, [13])
    else:
        theirs = healsparse.HealSparseMap.make_empty(8, 128, bool, bit_packed=kind == "packed")
        theirs[pixels] = True
    theirs.write("mask.hsp")
    inside = np.isin(np.arange(12 * 128**2), pixels)
    assert_array_equal(read_mask("mask.hsp").values, inside)
    for nside in (4, 32):
        whole = inside.reshape(12 * nside**2, -1).all(axis=1)
        assert_array_equal(read_mask("mask.hsp", nside=nside).values, whole)
    for nside in (4, 32, 64, 128, 512):
        wanted = patch(nside, 40)
        sky = SkyMap(np.ones(len(wanted)), pixels=wanted, nside=nside, nest=True)
        whole = inside.repeat(16).reshape(12 * nside**2, -1).all(axis=1)
        assert_lists(read_mask_for("mask.hsp", sky, nside), nside, wanted, whole[wanted])
    with pytest.raises(InputError, match="coverage map.*`mask=`"):
        read_map("mask.hsp")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["map.nc", "map.data"])
@pytest.mark.parametrize(
    "grid",
    [
        {"refinement_level": 4, "indexing_scheme": "nested"},
        {"healpix_nside": NSIDE, "healpix_order": "nest"},
    ],
)
def test_a_region_under_the_cf_conventions(engine, name, grid):
    data = {
        "t": (("time", "values"), NOISE[:2, REGION], {"grid_mapping": "crs", "units": "K"}),
        "crs": ((), 0, {"grid_mapping_name": "healpix", **grid}),
    }
    coordinates = {
        "time": [0, 1],
        "values": ("values", REGION, {"standard_name": "healpix_index", "units": "1"}),
        "lat": ("values", NOISE[2, REGION]),
    }
    xr.Dataset(data, coordinates).to_netcdf(name, engine=engine)
    for field in (1, "t[1]"):
        assert_lists(read_map(name, field=field), NSIDE, REGION, NOISE[1, REGION])
    assert (read_map(name).unit, read_map(name).origin.passed_over) == ("K", ("t[1]",))
    assert list(read_maps(name)) == ["t[0]", "t[1]"]
    with pytest.raises(InputError, match="values holds pixel numbers"):
        read_map(name, field="values")


@pytest.mark.parametrize(
    "grid",
    [{"level": 4, "indexing_scheme": "ring"}, {"nside": NSIDE, "nest": 0}, {"resolution": 4, "nest": 0}],
)
def test_a_region_under_the_xdggs_conventions(grid):
    cells = ("cells", hp.nest2ring(NSIDE, REGION), {"grid_name": "healpix", **grid})
    xr.Dataset({"t": ("cells", NOISE[0, REGION])}, {"cell_ids": cells}).to_netcdf("map.nc", engine="h5netcdf")
    assert_lists(read_map("map.nc"), NSIDE, REGION, NOISE[0, REGION])


@pytest.mark.parametrize("scheme", ["nuniq", "zuniq"])
def test_cells_of_mixed_sizes_in_netcdf(scheme):
    levels, numbers = np.array([0, 1, 1, 1, 1]), np.array([11, 4, 5, 6, 7])
    cells = numbers + 4 ** (levels + 1) if scheme == "nuniq" else (2 * numbers + 1) * 4 ** (29 - levels)
    grid = (), 0, {"grid_mapping_name": "healpix", "indexing_scheme": scheme}
    index = "cell", cells, {"standard_name": "healpix_index"}
    data = xr.Dataset({"t": ("cell", [9.0, 1, 2, 3, 6]), "crs": grid}, {"cell": index})
    data.to_netcdf("map.nc", engine="h5netcdf")
    assert_array_equal(read_map("map.nc", nside=1).values, [np.nan, 3, *[np.nan] * 9, 9])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("scale", [0.01, -0.01])
def test_packed_values(engine, scale):
    image = 280 + NOISE[0].reshape(48, 64)
    image[3, 4] = np.nan
    packing = {"dtype": "i2", "scale_factor": scale, "add_offset": 280.0, "_FillValue": -32768}
    attributes = {"valid_range": np.array([-100, 200], "i2")}
    data = xr.Dataset({"t": (("y", "x"), image, attributes)}, {"x": np.arange(64)})
    data.to_netcdf("image.nc", engine=engine, encoding={"t": packing})
    stored = np.round((image - 280) / scale)
    expected = np.where((stored >= -100) & (stored <= 200), 280 + scale * stored, np.nan)
    assert_allclose(read_field("image.nc"), expected, rtol=1e-7)


@pytest.mark.parametrize("engine", ENGINES)
def test_integers_that_were_never_written(engine):
    xr.Dataset({"t": ("x", np.array([1, -32767, 3], "i2"), {"scale_factor": 2.0})}).to_netcdf(
        "t.nc", engine=engine
    )
    assert_array_equal(read_field("t.nc"), [2, np.nan, 6])


def test_marks_in_hdf5():
    with h5py.File("run.snapshot", "w", userblock_size=512) as file:
        file.attrs["scale_factor"] = 0.5  # of the universe
        file["bytes"] = np.array([1, -1, -2, 7, 8], "i1")
        file["bytes"].attrs.update(_Unsigned="true", missing_value=np.array([7, 8], "i1"))
        file["unwritten"] = np.array([1, 9.96921e36, 3], "f4")
    assert_array_equal(read_field("run.snapshot", field="bytes"), [1, 255, 254, np.nan, np.nan])
    assert_array_equal(read_field("run.snapshot", field="unwritten"), [1, np.nan, 3])


@pytest.mark.parametrize("name", ["pixel", "HPXPIXEL", "hpx_inds", "cell_ids", "healpix_id", "ipix", "index"])
@pytest.mark.parametrize("ending", [".fits", ".npz", ".h5"])
def test_pixel_numbers_in_any_container(name, ending):
    numbers = np.random.default_rng(0).permutation(REGION)
    arrays, path = {name: numbers, "signal": NOISE[0, numbers]}, f"map{ending}"
    table(arrays, **NESTED)
    np.savez("map.npz", **arrays, nside=NSIDE, nest=True)
    with h5py.File("map.h5", "w") as file:
        file.create_group("maps").update(arrays)
        file.attrs.update(NESTED)
    assert_lists(read_map(path, field="signal"), NSIDE, REGION, NOISE[0, REGION])
    assert_lists(read_map(path), NSIDE, REGION, NOISE[0, REGION])
    assert list(read_maps(path)) in (["signal"], ["maps/signal"])
    with pytest.raises(InputError, match="holds pixel numbers"):
        read_map(path, field=name)


def test_a_region_is_not_taken_for_a_coarser_sky():
    np.savez("map.npz", pixel=REGION, value=NOISE[0, REGION])
    with pytest.raises(InputError, match="nside is not stated"):
        read_map("map.npz", nest=True)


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
    assert_lists(read_mask(moc, nside=2**14), 2**14, range(80, 96), np.ones(16))
    hemisphere = table({"UNIQ": [4, 5, 6, 7, 8, 9]}, ORDERING="NUNIQ")
    edge = 6 * 4**17 + np.arange(-2, 2)
    sky = SkyMap(np.ones(4), pixels=edge, nside=2**17, nest=True, frame="icrs")
    assert_lists(read_mask_for(hemisphere, sky, sky.nside), 2**17, edge, [1, 1, 0, 0])


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (0, 2, 1)])
def test_a_stack_along_any_axes(order):
    stack = NOISE.reshape(2, 3, COUNT).transpose(order)
    np.save("stack.npy", stack)
    np.savez("stack.npz", maps=stack)
    np.savez_compressed("packed.npz", maps=np.asfortranarray(stack))
    np.savez_compressed("rows.npz", maps=np.ascontiguousarray(stack))
    fits.writeto("stack.fits", stack)
    fits.writeto("stack.fits.gz", stack)
    for path in ("stack.npy", "stack.npz", "packed.npz", "rows.npz", "stack.fits", "stack.fits.gz"):
        for field in ("1,1", (1, 1), 4):
            assert_array_equal(read_map(path, field=field, nest=True).values, NOISE[4])
        assert_array_equal([sky.values for sky in read_maps(path, nest=True).values()], NOISE)
        for field, cause in ((None, "holds 6 maps"), ("2,0", "from 0 to 1"), ("0,0,0", "3 positions")):
            with pytest.raises(InputError, match=cause):
                read_map(path, field=field, nest=True)


@pytest.mark.parametrize("header", [NESTED, {"ORDERING": "NESTED"}])
def test_a_vector_of_bands_in_each_row(header):
    path = table({"SPECTRA": NOISE[:4].T}, **header)  # as many values as a map of twice the nside
    assert_array_equal(read_map(path, field=2).values, NOISE[2])
    path = table({"PIXEL": REGION, "HITS": REGION, "BANDS": NOISE.T.reshape(-1, 2, 3)[REGION]}, **NESTED)
    assert_lists(read_map(path, field="bands[1,2]"), NSIDE, REGION, NOISE[5, REGION])
    with pytest.raises(InputError, match=r"BANDS\[0,0\] to BANDS\[1,2\]"):
        read_map(path, field="BANDS")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_one_shell_is_read_without_the_rest(save):
    shells = np.arange(100.0)[:, None] + np.zeros(12 * 64**2)
    save("shells.npz", shells=shells, z=np.arange(100), nside=64, nest=True)
    assert (read_map("shells.npz", field="shells[3]").values == 3).all()
    assert peak_bytes(lambda: read_map("shells.npz", field="shells[3]")) < shells.nbytes / 10


def test_a_hundred_small_shells_beside_their_redshifts():
    np.savez("shells.npz", shells=np.arange(100.0)[:, None] + NOISE[0], z=np.arange(100.0))
    assert layout_of("shells.npz", field="shells[3]").geometry == "healpix"
    with pytest.warns(Remark, match="left out: z"):
        assert_array_equal(read_maps("shells.npz", nest=True)["shells[99]"].values, 99 + NOISE[0])
    assert len(read_maps("shells.npz", ["shells"], nest=True)) == 100


def test_labelled_axes():
    data = xr.Dataset({"sky": (("band", "stokes", "pix"), NOISE.reshape(2, 3, -1))}, {"stokes": list("IQU")})
    data.assign_attrs(NESTED).to_netcdf("sky.nc", engine="h5netcdf")
    assert_array_equal(read_map("sky.nc", field="sky[1,I]").values, NOISE[3])
    maps = read_maps("sky.nc")
    assert list(maps) == ["T_0", "P_0", "T_1", "P_1"]
    assert_array_equal(maps["P_1"].u.values, NOISE[5])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("convention", "sign"), [({}, 1), ({"POLCCONV": "COSMO"}, 1), ({"POLCCONV": "IAU"}, -1)]
)
def test_stokes_parameters(convention, sign):
    hp.write_map("iqu.fits.gz", NOISE[:3], nest=True, dtype=float, extra_header=convention.items())
    maps = read_maps("iqu.fits.gz")
    assert list(maps) == ["T", "P"]
    assert_array_equal([maps["T"].values, maps["P"].q.values, sign * maps["P"].u.values], NOISE[:3])
    assert_array_equal(read_maps("iqu.fits.gz", {"g": (0, 1)})["g"].u.values, sign * NOISE[1])
    q, u = read_map("iqu.fits.gz", field=1), read_map("iqu.fits.gz", field=2)
    assert_array_equal(u.values, sign * NOISE[2])
    as_field(Spin2(q, u), "healpix")
    with pytest.warns(Remark, match="Stokes U was read alone"):
        as_field(u, "healpix")
    write_map("again.fits", maps | {"shear": Spin2(maps["T"], maps["T"])})
    assert fits.getval("again.fits", "POLCCONV", 1) == "COSMO"
    assert_array_equal(hp.read_map("again.fits", 2, nest=True), sign * NOISE[2])
    assert list(read_maps("again.fits")) == ["T", "P", "shear"]


def test_channels_that_cannot_be_told():
    path = table(dict(zip(["Q", "U", "P"], NOISE, strict=False)), **NESTED, POLCCONV="OTHER")
    for fields, cause in (
        (None, "two maps would be named P"),
        (["Q", "U"], "POLCCONV is OTHER"),
        ([], "no field"),
    ):
        with pytest.raises(InputError, match=cause):
            read_maps(path, fields)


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


@pytest.mark.parametrize("counter", ["rows", "cadences", "restarted"])
def test_times_outrank_a_row_counter(counter):
    steps = np.delete(np.arange(2000), np.s_[100:130])
    counts = {"rows": np.arange(len(steps)), "cadences": 7 + steps, "restarted": steps % 1000}[counter]
    path = table({"CADENCENO": counts, "TIME": 1325 + steps / 720, "FLUX": 1.0 * steps})
    assert_array_equal(np.flatnonzero(np.isnan(read_field(path, field="FLUX"))), np.arange(100, 130))


def test_cadence_numbers_count_a_long_gap_exactly():
    steps = np.r_[0:500, 9000:9500]
    times = (steps + 3 * (steps > 500)) / 1440  # the barycentric correction has moved by three minutes
    path = table({"TIME": times, "CADENCENO": steps, "FLUX": 1.0 * steps})
    assert_array_equal(read_field(path, field="FLUX")[steps], steps)


@pytest.mark.parametrize("columns", [False, True])
def test_a_few_long_rows_are_series(columns):
    rows = NOISE[:5, :2000]
    np.save("set.npy", rows.T if columns else rows)
    assert (layout_of("set.npy"), layout_of("set.npy", field=3)) == (("1d", (2000,), 5), ("1d", (2000,), 1))
    assert_array_equal(read_field("set.npy", field=3), rows[3])


def test_real_survey_files(data):
    theirs = healsparse.HealSparseMap.read(str(data / "formats/sfd_subregion.hsp"))
    pixels = np.sort(theirs.valid_pixels)
    assert_lists(read_map(data / "formats/sfd_subregion.hsp"), 512, pixels, theirs[pixels])
    model = data / "formats/gsm_galactic.skyh5"
    sky = read_map(model, field="stokes[I,3]")
    with h5py.File(model) as file:
        places = hp.ang2pix(8, np.pi / 2 - file["Header/lat"][:], file["Header/lon"][:], nest=True)
        assert_array_equal(sky.values[places], file["Data/stokes"][0, 3])
    assert (sky.frame, sky.unit) == ("galactic", "K")
    with pytest.raises(InputError, match=r"holds 40 maps.*stokes\[V,9\]"):
        read_map(model)
    dust = read_maps(data / "sky/pysm_dust_353GHz_iqu.fits")
    assert_array_equal(dust["P"].u.ring(), hp.read_map(data / "sky/pysm_dust_353GHz_iqu.fits", 2))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "names", [["I_STOKES", "Q_STOKES", "U_STOKES"], ["TEMPERATURE", "Q_POLARISATION", "U_POLARISATION"]]
)
def test_a_letter_chooses_a_stokes_parameter_and_a_swapped_pair_draws_a_remark(names):
    hp.write_map("iqu.fits", NOISE[:3], nest=True, dtype=float, column_names=names)
    maps = read_maps("iqu.fits", ["I", "q", "U"])
    assert_array_equal([maps["T"].values, maps["P"].q.values, maps["P"].u.values], NOISE[:3])
    with pytest.warns(Remark, match="give Q first"):
        read_maps("iqu.fits", {"P": ("U", "Q")})
