"""HealSparse maps and masks, written by their own library."""

import os

import healsparse
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from survey_files import NOISE, NSIDE, REGION, assert_lists, patch, read_mask_for

from skyscat import InputError, SkyMap, read_map, read_maps, read_mask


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
        shares = inside.reshape(12 * nside**2, -1).mean(axis=1)
        assert_array_equal(read_mask("mask.hsp", nside=nside).values, shares)
    for nside in (4, 32, 64, 128, 512):
        wanted = patch(nside, 40)
        sky = SkyMap(np.ones(len(wanted)), pixels=wanted, nside=nside, nest=True)
        shares = inside.repeat(16).reshape(12 * nside**2, -1).mean(axis=1)
        assert_lists(read_mask_for("mask.hsp", sky, nside), nside, wanted, shares[wanted])
    with pytest.raises(InputError, match="coverage map.*`mask=`"):
        read_map("mask.hsp")


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "i8", "u2"])
def test_each_field_of_a_record_has_its_own_sentinel(dtype):
    layout = np.dtype([("depth", "i4"), ("other", dtype)])
    theirs = healsparse.HealSparseMap.make_empty(4, NSIDE, layout, primary="depth", sentinel=7)
    rows = np.full(len(REGION), 7, layout)
    rows["depth"], rows["other"][:50] = 1, theirs["other"].sentinel
    theirs[REGION] = rows
    theirs.write("both.hs")
    if healsparse.HealSparseMap.read("both.hs").dtype["other"].kind != layout["other"].kind:
        with pytest.raises(InputError, match="unsigned field other; save it as HDF5"):
            read_map("both.hs", field="other")
        os.remove("both.hs")
        theirs.write("both.hs", format="hdf5")
    assert_lists(read_map("both.hs", field="other"), NSIDE, REGION, [np.nan] * 50 + [7] * 718)
    assert_array_equal(np.flatnonzero(read_mask("both.hs:other").values), REGION[50:])


@pytest.mark.parametrize(("dtype", "sentinel"), [(bool, True), (np.int16, 1), (np.uint8, 255)])
def test_a_mask_with_another_sentinel(dtype, sentinel):
    theirs = healsparse.HealSparseMap.make_empty(4, NSIDE, dtype, sentinel=sentinel)
    theirs[REGION[1:]] = np.full(len(REGION) - 1, 0 if dtype is bool else 2, dtype)
    theirs.write("mask.hsp")
    kept = theirs.get_values_pix(np.arange(12 * NSIDE**2), valid_mask=dtype is not bool)
    assert_array_equal(read_mask("mask.hsp").values, kept)
    if dtype is bool:
        wanted = np.arange(200, 300)
        sky = SkyMap(np.ones(100), pixels=wanted, nside=8, nest=True)
        assert_lists(read_mask_for("mask.hsp", sky, 8), 8, wanted, kept.reshape(-1, 4).mean(axis=1)[wanted])
