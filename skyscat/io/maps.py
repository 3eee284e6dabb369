"""Reading and writing HEALPix maps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from skyscat import memory
from skyscat import pixels as healpix
from skyscat._typing import Array, PathLike
from skyscat.errors import InputError, about
from skyscat.io import containers
from skyscat.io.frames import check_frame, frame_named
from skyscat.io.missing import UNSEEN, as_floats
from skyscat.io.output import new_file
from skyscat.io.skymap import SkyMap

_INDEX_COLUMNS = {"PIX", "PIXEL", "IPIX", "HPXPIX", "HPXPIXEL", "HPX", "HEALPIX", "HPIX", "INDEX"}
_ORDERINGS = {"NESTED": True, "NEST": True, "RING": False}
_COORDSYS = {"galactic": "G", "icrs": "C", "ecliptic": "E"}


def read_map(
    path: PathLike,
    *,
    field: int | str | None = None,
    hdu: int | str | None = None,
    nside: int | None = None,
    nest: bool | None = None,
    frame: str | None = None,
) -> SkyMap:
    """Read a HEALPix map from a FITS table, a one-dimensional FITS image, or a ``.npy`` file.

    Parameters
    ----------
    field
        The column's name or position, not counting a column of pixel numbers. Default: the first.
    hdu
        The HDU's name or number. Default: the first with data.
    nside
        Average down to this resolution.
    nest, frame
        The file's ordering and frame, if it does not state them.

    Raises
    ------
    InputError
        If the file is not a map, if the ordering is unknown, or if the header contradicts
        `nest` or `frame`.

    """
    with about(path):
        sky = _read(path, field, hdu, nest, frame, insist=True)
        return sky if nside is None else sky.degraded(nside)


def read_mask(path: PathLike, *, nest: bool | None = None) -> SkyMap:
    """Read the first field of a map file. `nest` counts only if the file states no ordering."""
    with about(path):
        return _read(path, None, None, nest, None, insist=False)


def _read(
    path: PathLike,
    field: int | str | None,
    hdu: int | str | None,
    nest: bool | None,
    frame: str | None,
    insist: bool,
) -> SkyMap:
    header: dict[str, Any] = {}
    if containers.is_numpy(path):
        values, unit = _one_map(containers.read_numpy(path), field), None
    else:
        with containers.open_hdu(path, hdu) as (found, header):
            if "NSIDE" in header:
                pixels = healpix.count(healpix.check_nside(int(header["NSIDE"])))
                memory.require(16 * pixels, f"reading nside {header['NSIDE']}", "use a larger machine")
            if found.is_image:
                values, unit = np.array(_one_map(as_floats(found.data), field)), header.get("BUNIT")
            else:
                values, unit = _from_table(found, header, field)
            if isinstance(header.get("BAD_DATA"), int | float):
                values[values == header["BAD_DATA"]] = np.nan
    if "NSIDE" in header and len(values) != healpix.count(int(header["NSIDE"])):
        raise InputError(f"not a HEALPix map: NSIDE is {header['NSIDE']} but there are {len(values)} values")
    healpix.nside_of(len(values))

    ordering = _ORDERINGS.get(str(header.get("ORDERING", "")).strip().upper(), header.get("NESTED"))
    if not isinstance(ordering, bool):
        if nest is None:
            raise InputError(
                "the file does not state its ordering; give --nest or --ring (nest=True or False)"
            )
        ordering = nest
    elif insist and nest not in (None, ordering):
        raise InputError(
            f"the header says {'NESTED' if ordering else 'RING'}, which contradicts the ordering given"
        )
    stated = next(
        filter(None, (frame_named(str(header.get(key, ""))) for key in ("COORDSYS", "FRAME"))), None
    )
    if stated and check_frame(frame) not in (None, stated):
        raise InputError(f"the header says the frame is {stated}, not {frame}")
    return SkyMap(values, nest=ordering, frame=stated or frame, unit=unit)


def _one_map(array: Array, field: int | str | None) -> Array:
    if array.ndim not in (1, 2) or (array.ndim == 2 and len(array) >= array.shape[1]):
        raise InputError(f"not a HEALPix map: the data have the shape {array.shape}")
    return containers.plane_of(np.atleast_2d(array), field)


def _from_table(table: Any, header: dict[str, Any], field: int | str | None) -> tuple[Array, str | None]:
    names = list(table.columns.names)
    if str(header.get("ORDERING", "")).strip().upper() in ("NUNIQ", "RANGE") or "UNIQ" in names:
        raise InputError(
            "multi-order maps and coverage maps (MOC) are not supported; flatten it to one nside"
        )
    indices = [name for name in names if name.upper() in _INDEX_COLUMNS and len(names) > 1]
    if not indices and str(header.get("INDXSCHM", "")).strip().upper() == "EXPLICIT" and len(names) > 1:
        indices = names[:1]
    fields = [name for name in names if name not in indices]
    values, unit = containers.read_column(table, fields[containers.choose(fields, field)])
    if not indices:
        return values, unit
    index = np.asarray(table.data[indices[0]]).ravel()
    nside = int(header["NSIDE"]) if "NSIDE" in header else healpix.nside_of(len(index))
    full = np.full(healpix.count(nside), np.nan, values.dtype)
    if len(index) != len(values) or (index % 1).any() or index.min() < 0 or index.max() >= len(full):
        raise InputError(f"column {indices[0]} does not hold pixel numbers of nside {nside}")
    if np.bincount(index.astype(np.int64)).max() > 1:
        raise InputError(f"column {indices[0]} lists a pixel twice")
    full[index.astype(np.int64)] = values
    return full, unit


def write_map(path: PathLike, maps: SkyMap | Mapping[str, SkyMap], *, overwrite: bool = False) -> None:
    """Write a map, or named maps of one nside as columns, as NESTED HEALPix FITS.

    Missing pixels become UNSEEN.
    """
    write_tables(path, [({"VALUE": maps} if isinstance(maps, SkyMap) else maps, {})], overwrite=overwrite)


def write_tables(
    path: PathLike, tables: Sequence[tuple[Mapping[str, SkyMap], Mapping[str, str]]], *, overwrite: bool
) -> None:
    """Write an HDU for each set of named maps, with more keywords for its header.

    Text that FITS cannot hold is written with backslash escapes.
    """
    from astropy.io import fits

    file = fits.HDUList([fits.PrimaryHDU()])
    for maps, keywords in tables:
        first = next(iter(maps.values()))
        if any(sky.nside != first.nside for sky in maps.values()):
            raise InputError("the maps of one table must have one nside")
        values = [np.where(np.isnan(sky.values), UNSEEN, sky.values) for sky in maps.values()]
        table = fits.BinTableHDU(
            np.rec.fromarrays(values, [(_ascii(n), v.dtype) for n, v in zip(maps, values, strict=True)])
        )
        header = table.header
        for column, sky in zip(table.columns, maps.values(), strict=True):
            column.unit = sky.unit and _ascii(sky.unit)
        header.update(PIXTYPE="HEALPIX", ORDERING="NESTED", NSIDE=first.nside, INDXSCHM="IMPLICIT")
        header.update(FIRSTPIX=0, LASTPIX=len(first.values) - 1, OBJECT="FULLSKY", BAD_DATA=UNSEEN)
        header.update({"COORDSYS": _COORDSYS[first.frame]} if first.frame else {})
        header.update({key: _ascii(text) for key, text in keywords.items()})
        file.append(table)
    with new_file(path, overwrite=overwrite) as draft:
        file.writeto(draft)


def _ascii(text: str) -> str:
    return text.encode("unicode_escape").decode()
