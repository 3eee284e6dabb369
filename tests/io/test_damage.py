"""A file with a checksum or a stated length is refused if damaged, whichever part is asked for."""

import gzip
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr
from astropy.io import fits
from astropy.table import Table
from numpy.testing import assert_array_equal

from skyscat import InputError, read_field, read_map, read_maps

# Larger than the buffers of zipfile and gzip, which would otherwise reach the checksum by themselves.
STACK = np.random.default_rng(0).integers(-(2**23), 2**23, (3, 12288), np.int32)


def hdf5(**filters):
    def write(file):
        with h5py.File(file, "w") as opened:
            opened.create_dataset("maps", data=STACK, chunks=(3, 1024), **filters)

    return write


def gzipped(file):
    with gzip.open(file, "wb") as packed:
        fits.PrimaryHDU(STACK).writeto(packed)


def netcdf3(file):
    file.write(xr.Dataset({"maps": (("map", "x"), STACK)}).to_netcdf(engine="scipy"))


WITH_CHECKSUM = {
    "npz": lambda file: np.savez(file, maps=STACK),
    "npz, compressed": lambda file: np.savez_compressed(file, maps=STACK),
    "npz, by columns": lambda file: np.savez(file, maps=np.asfortranarray(STACK)),
    "npz, pixels first": lambda file: np.savez(file, maps=STACK.T.copy()),
    "FITS, gzipped": gzipped,
    "HDF5, Fletcher": hdf5(fletcher32=True),
    "HDF5, deflated": hdf5(compression="gzip"),
}
WITH_LENGTH = WITH_CHECKSUM | {
    "npy": lambda file: np.save(file, STACK),
    "FITS image": lambda file: fits.PrimaryHDU(STACK).writeto(file),
    "FITS table": lambda file: fits.BinTableHDU(Table(list(STACK))).writeto(file),
    "FITS tiles": lambda file: fits.CompImageHDU(STACK).writeto(file),
    "netCDF-3": netcdf3,
}
READERS = [
    lambda path: read_map(path, field=0, nest=True),
    lambda path: read_map(path, field=2, nest=True),
    lambda path: read_maps(path, [2, 0], nest=True),
    lambda path: read_maps(path, nest=True),
    lambda path: read_field(path, field=0, axes=1),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "stack"


def written(path: Path, write) -> bytes:
    with path.open("w+b") as file:
        write(file)
    assert_array_equal([sky.values for sky in read_maps(path, nest=True).values()], STACK)
    return path.read_bytes()


def assert_refused(path, content):
    path.write_bytes(content)
    for read in READERS:
        with pytest.raises(InputError, match="stack: .*(damaged|cut short)"):
            read(path)


@pytest.mark.parametrize("kind", WITH_CHECKSUM)
def test_one_wrong_bit(path, kind):
    whole = written(path, WITH_CHECKSUM[kind])
    for share in (0.1, 0.5, 0.9):
        damaged = bytearray(whole)
        damaged[int(share * len(whole))] ^= 0x10
        assert_refused(path, damaged)


@pytest.mark.parametrize("kind", WITH_LENGTH)
def test_a_missing_end(path, kind):
    whole = written(path, WITH_LENGTH[kind])
    for share in (0.5, 0.95):
        assert_refused(path, whole[: int(share * len(whole))])


def test_an_npz_header_that_understates_the_shape(path):
    whole = written(path, WITH_CHECKSUM["npz"])
    assert_refused(path, whole.replace(b"(3, 12288)", b"(3,  3072)"))
