"""HealSparse maps and masks, read by their own library."""

import functools
import os
import warnings
from typing import TYPE_CHECKING

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.io.stored import Index, Stored, Variable
from skyscat.sphere import resampling
from skyscat.work import memory

if TYPE_CHECKING:
    from healsparse import HealSparseMap

_BYTES_EACH = 64  # while a mask's pixels are listed, sorted and joined into runs


def healsparse_table(path: str, group: str = "map") -> Stored:
    """Present a HealSparse map as a partial sky. One of booleans or bits has pixels and no values.

    `group` is its place in an HDF5 file.
    """
    from healsparse import HealSparseMap

    in_group = {} if group == "map" else {"hdf5_group": group}
    with warnings.catch_warnings(action="ignore"):  # that it cannot try Parquet
        sky = HealSparseMap.read(os.path.realpath(path), **in_group)  # a full path is never taken for a URL
    count = int(sky.n_valid)

    @functools.cache
    def pixels() -> Array:
        return np.asarray(sky.valid_pixels)

    def column(name: str) -> Variable:
        own, unit = (sky[name], None) if sky.is_rec_array else (sky, header.get("BUNIT"))

        def raw(index: Index) -> Array:
            if shifted := [key for key in (name, sky.primary) if _lost_its_offset(sky, key)]:
                raise InputError(f"HealSparse misreads the unsigned field {shifted[0]}; save it as HDF5")
            return own[pixels()[index]]

        return Variable((count,), own.dtype, raw, unit, own.sentinel)

    header = {key.upper(): value for key, value in (sky.metadata or {}).items()}
    header |= {"PIXTYPE": "HEALPIX", "NSIDE": int(sky.nside_sparse), "ORDERING": "NESTED"}
    header["WIDEMASK"] = sky.is_wide_mask_map
    if sky.is_rec_array:
        names = sorted(sky.dtype.names, key=lambda name: name != sky.primary)
    else:
        names = [] if sky.is_wide_mask_map or sky.dtype == bool else ["VALUE"]
    numbers = Variable((count,), np.dtype(np.int64), lambda index: pixels()[index])
    columns = {"HEALSPARSE_PIXEL": numbers} | {name: column(name) for name in names}
    return Stored(header, columns, index="HEALSPARSE_PIXEL", covered=functools.partial(_kept, sky))


def _lost_its_offset(sky: "HealSparseMap", name: str) -> bool:
    """Tell a field that FITS keeps as a signed number and a TZERO, which astropy's route does not add."""
    number = sky.is_rec_array and sky.dtype[name].kind == "i" and sky.dtype.names.index(name) + 1
    return bool((sky.metadata or {}).get(f"TZERO{number}"))


def _kept(sky: "HealSparseMap", nside: int, wanted: Array | None) -> resampling.Pixels:
    """Give the share of each pixel that is true. If that is the sentinel, the valid pixels are the holes."""
    valid = _footprint(sky, nside, wanted)
    if sky.sentinel and wanted is None:
        valid = resampling.Pixels(valid.whole(0), None, valid.nside)
    return valid._replace(values=1 - valid.values) if sky.sentinel else valid


def _footprint(sky: "HealSparseMap", nside: int, wanted: Array | None) -> resampling.Pixels:
    """Give the share of each pixel that is valid, as `resampling.covered` does."""
    own = int(sky.nside_sparse)
    if wanted is not None and own <= 2 * nside:
        depth = 2 * (own.bit_length() - nside.bit_length())
        parts = [wanted >> -depth] if depth <= 0 else [4 * wanted + child for child in range(4)]
        inside = np.mean([sky.get_values_pix(part, valid_mask=True) for part in parts], axis=0)
        return resampling.Pixels(inside.astype(np.float32), wanted, nside)
    nside = min(nside, own)
    coarse = max(nside, sky.nside_coverage)
    # Packed bits are counted by the byte, so only over pixels at least four times as wide.
    shares = sky.fracdet_map(coarse) if 4 * coarse <= own else sky
    if wanted is not None and shares is not sky:
        each = (coarse // nside) ** 2
        valid = shares[resampling.runs(wanted * each, (wanted + 1) * each)]
        return resampling.Pixels(valid.reshape(-1, each).mean(axis=1).astype(np.float32), wanted, nside)
    memory.require(_BYTES_EACH * shares.n_valid, "listing the mask's pixels", "choose a lower `nside=`")
    touched = shares.valid_pixels
    orders = np.full(len(touched), int(shares.nside_sparse).bit_length() - 1)
    if shares is sky:
        return resampling.covered(resampling.ranges_of(orders, touched), nside, wanted)
    return resampling.flattened(orders, touched, shares[touched], nside, as_mask=True)
