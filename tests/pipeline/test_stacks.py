"""Pixel numbers, stacks and Stokes parameters, in any format."""

import h5py
import healpy as hp
import healsparse
import numpy as np
import pytest
from astropy.io import fits
from numpy.testing import assert_array_equal
from survey_files import COUNT, NESTED, NOISE, NSIDE, REGION, assert_lists, table

from skyscat import InputError, Spin2, read_map, read_maps, write_map
from skyscat.errors import Remark
from skyscat.pipeline import Reading, Survey, as_field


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


def test_rows_of_1024_are_one_map_though_they_are_as_many_as_a_sky_has_pixels():
    values = (np.arange(12 * 1024**2) % 251).astype(np.uint8)
    path = table({"T": values.reshape(-1, 1024)}, ORDERING="NESTED")
    assert_array_equal(read_map(path).values, values)


@pytest.mark.parametrize(
    ("path", "fields"), [("all.npy", "0 1 -2"), ("all.npz", "a[0] a[1] -a[2]"), ("each.npz", "I Q -U")]
)
def test_the_channels_of_one_sky_of_a_stack(path, fields):
    skies = np.random.default_rng(0).normal(size=(4, 3, COUNT))
    np.save("all.npy", skies)
    np.savez("all.npz", a=skies, b=-skies)
    np.savez("each.npz", **dict(zip("IQU", skies.swapaxes(0, 1), strict=True)))
    intensity, q, u = fields.split()
    channels = Survey([f"{path}:2:nest"], "healpix", Reading((intensity,), ((q, u),)))[0].masked().channels
    assert_array_equal([*channels[0].components, *channels[1].components], skies[2] * [[1], [1], [-1]])


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        ("all.npy:2", (1,), np.s_[2, 1]),
        ("all.npy:[2]", (1, 0), np.s_[2, 1]),
        ("all.npz:a[2]", (1, 0), np.s_[2, 1]),
        ("all.npy:7", (), np.s_[2, 1]),
        ("all.npy:2,1", (0,), np.s_[2, 1]),
        ("one.npy:2", (1,), np.s_[0, 2]),
        ("each.npz:c", (0,), np.s_[0, 2]),
    ],
)
def test_one_field_is_of_the_member_after_the_name_or_else_gives_way(path, fields, expected):
    skies = np.random.default_rng(0).normal(size=(4, 3, COUNT))
    np.save("all.npy", skies)
    np.save("one.npy", skies[0])
    np.savez("all.npz", b=-skies, a=skies)
    np.savez("each.npz", **dict(zip("abc", skies[0], strict=True)))
    field = Survey([path], "healpix", Reading(fields, nest=True))[0].masked()
    assert_array_equal(field.channels[0].components[0], skies[expected])


def test_a_member_beyond_the_stack_is_not_counted_in_planes():
    np.save("all.npy", np.ones((4, 3, COUNT)))
    with pytest.raises(InputError, match="no field 7"):
        Survey(["all.npy:7"], "healpix", Reading((0,), nest=True))[0].masked()
