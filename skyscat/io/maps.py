"""Reading and writing HEALPix maps."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from skyscat import healpix
from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, about, listed
from skyscat.healpix import check_frame
from skyscat.io import keywords, resampling
from skyscat.io.containers import Choice, Stored, choose, choose_plane, open_stored
from skyscat.io.fits_writer import MapTable, write_map_tables
from skyscat.io.keywords import qualified
from skyscat.io.skymap import Origin, SkyMap
from skyscat.missing import as_weights

_INTENSITIES = ("I", "T", "I_STOKES", "TEMPERATURE", "TMASK")
_RANGE_ORDERS = {8: 29, 4: 13, 2: 5}  # the order at which a MOC counts, by the bytes of its integers
_MASK_NSIDE = 2048


def read_map(
    path: PathLike,
    *,
    field: Choice = None,
    hdu: Choice = None,
    nside: int | None = None,
    nest: bool | None = None,
    frame: str | None = None,
) -> SkyMap:
    """Read a HEALPix map from a FITS, ``.npy``, ``.npz`` or HDF5 file.

    Parameters
    ----------
    field
        The column's name or position, not counting a column of pixel numbers; or the array of a
        ``.npz`` or HDF5 file. It defaults to the first only under a HEALPix header.
    hdu
        The HDU's name or number. Default: the first with data.
    nside
        Average down to this resolution. A multi-order map needs it, and so does a RING map whose
        nside is no power of two.
    nest, frame
        The file's ordering and frame, if it does not state them.

    Raises
    ------
    InputError
        If the file is not a map, if its ordering or field is unknown, or if the header
        contradicts `nest` or `frame`.

    """
    with about(path):
        sky = read_undegraded(path, field=field, hdu=hdu, nside=nside, nest=nest, frame=frame)
        return sky if nside is None else sky.degraded(nside)


def read_undegraded(
    path: PathLike, *, field: Choice, hdu: Choice, nside: int | None, nest: bool | None, frame: str | None
) -> SkyMap:
    """Do as `read_map`, but use `nside` only for a map that cannot be worked on at its own."""
    with open_stored(path, hdu, field) as stored:
        nside = None if nside is None else healpix.check_nside(nside)
        _check_kind(stored)
        column, others = _column(stored, keywords.is_healpix(stored), "with --field (field=)")
        origin = Origin(str(path), column, others, frame_given=frame is not None)
        frame = _frame(stored, frame)
        if keywords.is_multi_order(stored):
            values, nest = _multi_order_map(stored, column, nside), True
        else:
            advice = "give --nest or --ring (nest=True or False)"
            if not keywords.is_healpix(stored) and len(stored.shape) == 1:
                advice += ", or --geometry 1d if it is a series"
            values, nest = _pixels(stored, column), _nest(stored, nest, advice)
            origin = origin._replace(nest=nest)
            if own := _odd_nside(values, nest):
                if nside is None or nside > own:
                    advice = f"resample it with --nside {1 << own.bit_length() - 1} (nside=) or lower"
                    raise InputError(f"nside {own} is not a power of two; {advice}")
                values, nest = resampling.resampled(values, nside), True
        return SkyMap(values, nest=nest, frame=frame, unit=stored.units.get(column) or None, origin=origin)


def read_mask(
    path: PathLike, *, nest: bool | None = None, frame: str | None = None, nside: int | None = None
) -> SkyMap:
    """Read weights from 0 to 1: any file that `read_map` reads, or a coverage map (MOC).

    Parameters
    ----------
    path
        It may be followed by a column, an ordering and a frame: ``mask.fits:GAL070:galactic``.
    nest, frame
        These count only if neither the file nor its name states them.
    nside
        The resolution for a file of mixed orders, or whose nside is no power of two. Default: the
        file's finest, up to 2048. A pixel that is masked in part is masked.

    """
    name = qualified(path)
    with open_stored(name.path, None, name.field) as stored:
        nside = None if nside is None else healpix.check_nside(nside)
        _check_kind(stored)
        first = next(iter(_fields(stored)), "").upper()
        column, _ = _column(stored, first in _INTENSITIES, f"by writing {name.path}:COLUMN")
        frame, origin = _frame(stored, name.frame) or frame, Origin(str(path))
        if keywords.is_multi_order(stored):
            return SkyMap(_multi_order_mask(stored, column, nside), nest=True, frame=frame, origin=origin)
        if name.nest is not None or keywords.stated_nest(stored) is not None:
            nest = name.nest
        weights = as_weights(_pixels(stored, column))
        nest = _nest(stored, nest, f"write {name.path}:nest or {name.path}:ring")
        if own := _odd_nside(weights, nest):
            kept = np.where(weights > 0, weights, np.nan)
            resampled = resampling.resampled(kept, nside or min(1 << own.bit_length(), _MASK_NSIDE), least=1)
            weights, nest = as_weights(resampled), True
        return SkyMap(weights, nest=nest, frame=frame, origin=origin)


def _check_kind(stored: Stored) -> None:
    """Refuse, by what it is, a file that holds no map."""
    if keywords.is_harmonic(stored):
        raise InputError("holds a power spectrum or harmonic coefficients, not a map")
    if keywords.is_projected(stored) or (keywords.pixel_axis(stored.shape) is None and not _in_rows(stored)):
        advice = "use --geometry 2d without --nest or --ring (read_field)"
        raise InputError(f"holds a flat image or a cube of shape {stored.shape}, not a HEALPix map; {advice}")
    for keyword, known in (
        ("PIXTYPE", ("HEALPIX",)),
        ("INDXSCHM", ("IMPLICIT", "EXPLICIT")),
        ("MOCDIM", ("SPACE",)),
    ):
        if stored.text(keyword) not in ("", *known):
            raise InputError(f"{keyword} is {stored.text(keyword)}, and only {' or '.join(known)} is read")


def _in_rows(stored: Stored) -> bool:
    """Tell whether all the rows of an array together make up the map of its header."""
    return math.prod(stored.shape) == healpix.count(keywords.stated_nside(stored) or 0)


def _fields(stored: Stored) -> list[str]:
    index = keywords.index_column(stored)
    return [name for name in stored.columns if name != index]


def _column(stored: Stored, first_is_default: bool, how: str) -> tuple[str, tuple[str, ...]]:
    """Choose a table's column, or "" if it has none, and list those passed over by default."""
    if not (names := _fields(stored)):
        return "", ()
    others = tuple(names[1:]) if stored.field is None else ()
    if others and not first_is_default:
        raise InputError(f"choose a column {how}: {listed(names)}")
    return names[choose(names, stored.field)], others


def _frame(stored: Stored, given: str | None) -> str | None:
    stated, given = keywords.stated_frame(stored), check_frame(given)
    if stated and given not in (None, stated):
        raise InputError(f"the header says the frame is {stated}, not {given}")
    return stated or given


def _nest(stored: Stored, given: bool | None, advice: str) -> bool:
    stated = keywords.stated_nest(stored)
    if stated is None:
        if given is None:
            raise InputError(f"the file does not state its ordering; {advice}")
        return given
    if given not in (None, stated):
        raise InputError(
            f"the header says {'NESTED' if stated else 'RING'}, which contradicts the ordering given"
        )
    return stated


def _odd_nside(values: Array, nest: bool) -> int | None:
    """Give the nside of a whole map if it is no power of two."""
    nside = math.isqrt(len(values) // 12)
    if nside.bit_count() == 1:
        return None
    if nest:
        raise InputError(f"nside {nside} is not a power of two, so the map cannot be NESTED")
    return nside


def _pixels(stored: Stored, column: str) -> Array:
    """Give a value for every pixel of the sphere, in the file's ordering."""
    nside, index = keywords.stated_nside(stored), keywords.index_column(stored)
    count = math.prod(stored.shapes[column]) if column or _in_rows(stored) else max(stored.shape)
    if nside is None:
        if not healpix.is_count(count):
            raise InputError(f"not a HEALPix map: NSIDE is not stated, and {count} values are not 12 nside^2")
        nside = healpix.check_limit(math.isqrt(count // 12))
    first, last = stored.header.get("FIRSTPIX", 0), stored.header.get("LASTPIX")
    ranged = isinstance(first, int) and last == first + count - 1
    if not (index or ranged or count == healpix.count(nside)):
        raise InputError(f"not a HEALPix map: NSIDE is {nside} but there are {count} values")
    values = stored.column(column) if column else _one_map(stored)
    if index:
        numbers = stored.column(index) if stored.types[index].kind == "f" else np.ravel(stored.raw(index))
        with about(f"column {index}"):
            return resampling.scattered(values, numbers, nside)
    if count == healpix.count(nside):
        return values
    with about("the run from FIRSTPIX to LASTPIX"):
        return resampling.scattered(values, first + np.arange(count), nside)


def _one_map(stored: Stored) -> Array:
    if len(stored.shape) == 1 or _in_rows(stored):
        choose_plane(1, stored.field)
        return stored.array().ravel()
    count = min(stored.shape)
    if stored.field is None and not keywords.is_healpix(stored):
        how = "--hdu NAME --field N" if stored.keyed else "--field N (field=)"
        raise InputError(f"holds {count} maps; choose one with {how}, or use --geometry 2d if it is an image")
    return stored.array(choose_plane(count, stored.field), axis=stored.shape.index(count))


def _cell_numbers(stored: Stored) -> Array:
    return np.ravel(stored.raw(keywords.index_column(stored)))


def _multi_order_map(stored: Stored, column: str, nside: int | None) -> Array:
    if not column:
        raise InputError("is a coverage map (MOC), which has no values; use it with --mask (mask=)")
    orders, numbers = resampling.cells_of(_cell_numbers(stored))
    if nside is None:
        span = f"from nside {1 << orders.min()} to {1 << orders.max()}"
        raise InputError(f"is a multi-order map, with cells {span}; choose one with --nside (nside=)")
    return resampling.flattened(orders, numbers, stored.column(column), nside)


def _multi_order_mask(stored: Stored, column: str, nside: int | None) -> Array:
    listing = _cell_numbers(stored)
    if stored.text("ORDERING") == "RANGE":
        shift = 2 * (resampling.DEEPEST - _RANGE_ORDERS[listing.itemsize])
        finest = 1 << min(int(stored.header.get("MOCORD_S", resampling.DEEPEST)), resampling.DEEPEST)
        ranges = listing.astype(np.int64).reshape(-1, 2) << shift
        return resampling.covered(ranges, nside or min(finest, _MASK_NSIDE))
    orders, numbers = resampling.cells_of(listing)
    ranges, nside = resampling.ranges_of(orders, numbers), nside or min(1 << int(orders.max()), _MASK_NSIDE)
    if not column:
        return resampling.covered(ranges, nside)
    weights = as_weights(stored.column(column))
    means = as_weights(resampling.flattened(orders, numbers, weights, nside))
    return np.asarray(means * resampling.covered(ranges[weights > 0], nside))


def write_map(
    path: PathLike, maps: SkyMap | Mapping[str, SkyMap], *, nest: bool = True, overwrite: bool = False
) -> None:
    """Write a map, or named maps of one nside as columns, as NESTED or RING HEALPix FITS.

    Missing pixels become UNSEEN.
    """
    write_tables(
        path, [({"VALUE": maps} if isinstance(maps, SkyMap) else maps, {})], overwrite=overwrite, nest=nest
    )


def write_tables(
    path: PathLike,
    tables: Sequence[tuple[Mapping[str, SkyMap], Mapping[str, str]]],
    *,
    overwrite: bool,
    nest: bool = True,
) -> None:
    """Write an HDU for each set of named maps, with more keywords for its header."""
    write_map_tables(path, [_table(maps, cards) for maps, cards in tables], nest=nest, overwrite=overwrite)


def _table(maps: Mapping[str, SkyMap], cards: Mapping[str, str]) -> MapTable:
    first = next(iter(maps.values()))
    if any((sky.nside, sky.frame) != (first.nside, first.frame) for sky in maps.values()):
        raise InputError("the maps of one table must have one nside and one frame")
    columns = {name: sky.values for name, sky in maps.items()}
    units = {name: sky.unit for name, sky in maps.items()}
    return MapTable(columns, first.nside, frame=first.frame, units=units, cards=cards)
