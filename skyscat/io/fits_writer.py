"""Writing plain arrays as HEALPix FITS tables."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from skyscat.arrays import Array, PathLike
from skyscat.io.output import new_file
from skyscat.maps.missing import UNSEEN
from skyscat.sphere import healpix

if TYPE_CHECKING:
    from astropy.io.fits import BinTableHDU

Cards: TypeAlias = Mapping[str, str | float]

_LONGEST_NAME = 68
_COORDSYS = {"galactic": "G", "icrs": "C", "ecliptic": "E"}


@dataclass(frozen=True)
class MapTable:
    """Maps that share one HDU.

    Attributes
    ----------
    columns
        NESTED values by name, with NaN where missing.
    pixels
        The NESTED number of each value on a partial sky; None for the whole sky.
    units
        By the name of the column.
    cards
        More keywords for the header. A number that is not finite is left out.

    """

    columns: Mapping[str, Array]
    nside: int
    pixels: Array | None = None
    frame: str | None = None
    units: Mapping[str, str | None] = field(default_factory=dict)
    cards: Cards = field(default_factory=dict)


def write_map_tables(
    path: PathLike, tables: Sequence[MapTable], *, nest: bool = True, overwrite: bool = False
) -> None:
    """Write an HDU for each table, in NESTED or RING order, with UNSEEN for missing pixels.

    Text that FITS cannot hold is written with backslash escapes.
    """
    from astropy.io import fits

    with warnings.catch_warnings(action="ignore", category=fits.verify.VerifyWarning):  # of escaped names
        file = fits.HDUList([fits.PrimaryHDU(), *(_hdu(table, nest) for table in tables)])
    with new_file(path, overwrite=overwrite) as draft:
        file.writeto(draft)


def _hdu(table: MapTable, nest: bool) -> "BinTableHDU":
    from astropy.io import fits

    columns = _columns(table, nest)
    # A column's name must fit one card, whereas any other text may run on.
    long = {f"TNAME{n}": name for n, (name, _) in enumerate(columns, 1) if len(_ascii(name)) > _LONGEST_NAME}
    keys = {name: key for key, name in long.items()}
    layout = [(keys.get(name, _ascii(name)), values.dtype) for name, values in columns]
    hdu = fits.BinTableHDU(np.rec.fromarrays([values for _, values in columns], layout))
    for column, (name, _) in zip(hdu.columns, columns, strict=True):
        column.unit = _ascii(table.units.get(name) or "") or None
    header = hdu.header
    header.update(PIXTYPE="HEALPIX", ORDERING="NESTED" if nest else "RING", NSIDE=table.nside)
    if table.pixels is None:
        header.update(INDXSCHM="IMPLICIT", OBJECT="FULLSKY")
        header.update(FIRSTPIX=0, LASTPIX=healpix.count(table.nside) - 1)
    else:
        header.update(INDXSCHM="EXPLICIT", OBJECT="PARTIAL", OBS_NPIX=len(table.pixels))
    header["BAD_DATA"] = UNSEEN
    if table.frame:
        header["COORDSYS"] = _COORDSYS[table.frame]
    for key, value in {**table.cards, **long}.items():
        if isinstance(value, str):
            header[key] = _ascii(value)
        elif math.isfinite(value):  # a header cannot hold NaN
            header[key] = value
    return hdu


def _columns(table: MapTable, nest: bool) -> list[tuple[str, Array]]:
    """List the columns in the file's ordering. On a partial sky the pixel numbers come first."""
    filled = [(name, np.where(np.isnan(values), UNSEEN, values)) for name, values in table.columns.items()]
    if table.pixels is None:
        return filled if nest else [(name, healpix.reorder(values, to_nest=False)) for name, values in filled]
    numbers = table.pixels if nest else healpix.nest_to_ring(table.nside, table.pixels)
    order = np.argsort(numbers, kind="stable")
    integer = np.int32 if healpix.count(table.nside) <= 2**31 else np.int64
    return [("PIXEL", numbers[order].astype(integer)), *((name, values[order]) for name, values in filled)]


def _ascii(text: str) -> str:
    return text.encode("unicode_escape").decode()
