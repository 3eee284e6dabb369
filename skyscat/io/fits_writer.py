"""Writing plain arrays as HEALPix FITS tables."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from skyscat.arrays import Array, PathLike
from skyscat.io.output import new_file
from skyscat.io.stored import Header
from skyscat.maps.grid import Grid
from skyscat.maps.missing import UNSEEN
from skyscat.sphere import healpix

if TYPE_CHECKING:
    from astropy.io.fits import BinTableHDU

Cards: TypeAlias = Mapping[str, str | float]

_LONGEST_NAME = 68  # a column's name must fit one card, whereas any other text may run on
_COORDSYS = {"galactic": "G", "icrs": "C", "ecliptic": "E"}


def write_hdus(path: PathLike, tables: Sequence["BinTableHDU"], *, overwrite: bool) -> None:
    """Write a file of some `map_table`."""
    from astropy.io import fits

    with new_file(path, overwrite=overwrite) as draft:
        fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(draft)


def map_table(
    grid: Grid, maps: Mapping[str, tuple[Array, str | None]], cards: Cards, *, nest: bool = True
) -> "BinTableHDU":
    """Make an HDU in NESTED or RING order, from the values and the unit of each map on a NESTED grid.

    `cards` are more keywords for its header. Text that FITS cannot hold is written with backslash escapes.
    """
    from astropy.io import fits

    columns = _columns(grid, {name: values for name, (values, _) in maps.items()}, nest)
    long = {f"TNAME{n}": name for n, (name, _) in enumerate(columns, 1) if len(_ascii(name)) > _LONGEST_NAME}
    keys = {name: key for key, name in long.items()}
    layout = [(keys.get(name, _ascii(name)), values.dtype) for name, values in columns]
    with warnings.catch_warnings(action="ignore", category=fits.verify.VerifyWarning):  # of escaped names
        hdu = fits.BinTableHDU(np.rec.fromarrays([values for _, values in columns], layout))
        for position, (_, unit) in enumerate(maps.values(), len(columns) - len(maps)):
            hdu.columns[position].unit = _ascii(unit or "") or None
        for key, value in {**_grid_cards(grid, nest), **cards, **long}.items():
            if isinstance(value, str):
                hdu.header[key] = _ascii(value)
            elif math.isfinite(value):  # a header cannot hold NaN
                hdu.header[key] = value
    return hdu


def _grid_cards(grid: Grid, nest: bool) -> Cards:
    cards: Header = {"PIXTYPE": "HEALPIX", "ORDERING": "NESTED" if nest else "RING", "NSIDE": grid.nside}
    if grid.pixels is None:
        cards.update(INDXSCHM="IMPLICIT", OBJECT="FULLSKY", FIRSTPIX=0, LASTPIX=grid.shape[0] - 1)
    else:
        cards.update(INDXSCHM="EXPLICIT", OBJECT="PARTIAL", OBS_NPIX=len(grid.pixels))
    cards["BAD_DATA"] = UNSEEN
    if grid.frame:
        cards["COORDSYS"] = _COORDSYS[grid.frame]
    return cards


def _columns(grid: Grid, maps: Mapping[str, Array], nest: bool) -> list[tuple[str, Array]]:
    """List the columns in the file's ordering, with UNSEEN for NaN. Any pixel numbers come first."""
    filled = [(name, np.where(np.isnan(values), UNSEEN, values)) for name, values in maps.items()]
    if grid.pixels is None:
        return filled if nest else [(name, healpix.reorder(values, to_nest=False)) for name, values in filled]
    numbers = grid.pixels if nest else healpix.nest_to_ring(grid.sphere_nside, grid.pixels)
    order = np.argsort(numbers, kind="stable")
    integer = np.int32 if grid.shape[0] <= 2**31 else np.int64
    return [("PIXEL", numbers[order].astype(integer)), *((name, values[order]) for name, values in filled)]


def _ascii(text: str) -> str:
    return text.encode("unicode_escape").decode()
