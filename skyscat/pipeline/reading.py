"""Reading and writing HEALPix maps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, about, listed, remark
from skyscat.io import keywords
from skyscat.io.containers import open_file, open_stored
from skyscat.io.fits_writer import Cards, MapTable, write_map_tables
from skyscat.io.stacks import Fields, Place, Plane, Stack, channels_of
from skyscat.io.stored import Choice, Stored
from skyscat.maps.missing import as_weights
from skyscat.maps.skymap import Origin, SkyMap, SkyPart, Spin2
from skyscat.pipeline.values import RanksFor, Values, read_values, unshared
from skyscat.sphere import healpix, resampling
from skyscat.sphere.healpix import check_frame
from skyscat.sphere.resampling import Pixels
from skyscat.work.ranks import ALONE, DEALT_NSIDE, World
from skyscat.work.threads import blockwise

_RANGE_ORDERS = {8: 29, 4: 13, 2: 5}  # the order at which a MOC counts, by the bytes of its integers
_MASK_NSIDE = 2048  # a MOC may go to order 29, which no map does


class _Given(NamedTuple):
    """What the user said about a file."""

    path: PathLike
    nside: int | None
    nest: bool | None
    frame: str | None
    ranks_for: RanksFor = unshared


def read_map(
    path: PathLike,
    *,
    field: Choice = None,
    hdu: Choice = None,
    nside: int | None = None,
    nest: bool | None = None,
    frame: str | None = None,
) -> SkyMap:
    """Read a HEALPix map from a FITS, HealSparse, NumPy, HDF5 or netCDF file.

    Parameters
    ----------
    path
        The file. Its content tells its format.
    field
        The name or position of a column or an array, not counting pixel numbers. A map within a stack
        follows in brackets: ``"SPECTRA[3]"``. It defaults to the first only under a HEALPix header.
    hdu
        The HDU's name or number. Default: the first with data.
    nside
        Average down to this resolution. A multi-order map needs it, and so does a RING map whose
        nside is no power of two.
    nest, frame
        The file's ordering and frame, if it does not state them. `nest` also overrules a header that
        the values show to be wrong.

    Returns
    -------
    SkyMap
        That of a partial file holds only the pixels that the file lists.

    Raises
    ------
    InputError
        If the file is not a map, if its ordering or field is unknown, or if the header
        contradicts the values, `nest` or `frame`.

    Examples
    --------
    >>> np.save("counts.npy", np.arange(768.0))
    >>> sky = skyscat.read_map("counts.npy", nest=True, nside=4)
    >>> sky.nside, sky.values[:2]
    (4, array([1.5, 5.5]))

    """
    with about(path):
        sky = read_undegraded(path, field=field, hdu=hdu, nside=nside, nest=nest, frame=frame)
        return sky if nside is None else sky.degraded(nside)


def read_undegraded(
    path: PathLike,
    *,
    field: Choice,
    hdu: Choice,
    nside: int | None,
    nest: bool | None,
    frame: str | None,
    stokes: str | None = None,
    ranks_for: RanksFor = unshared,
) -> SkyMap:
    """Read a map as `read_map` does, but use `nside` only if it cannot be worked on at its own.

    `stokes` is "Q" or "U" if the map is to be one half of a `Spin2`. With `ranks_for`, the result
    may be a `SkyPart`.
    """
    with open_stored(path, hdu, field) as stored:
        stack = Stack(stored)
        plane, others = stack.choose(first_is_default=keywords.is_healpix(stored))
        return _sky(stack, plane, _Given(path, nside, nest, frame, ranks_for), others, stokes)


def read_label(path: PathLike, *, field: Choice, hdu: Choice) -> tuple[str, str | None]:
    """Give the name and the unit of the map that `read_map` would read, from the header alone."""
    with open_stored(path, hdu, field) as stored:
        plane, _ = Stack(stored).choose(first_is_default=keywords.is_healpix(stored))
        return plane.name, stored[plane.column].unit or None


def read_maps(
    path: PathLike,
    fields: Fields = None,
    *,
    hdu: Choice = None,
    nside: int | None = None,
    nest: bool | None = None,
    frame: str | None = None,
) -> dict[str, SkyMap | Spin2]:
    """Read several maps of one file, as the channels that `ScatCov` takes.

    Parameters
    ----------
    path, hdu, nside, nest, frame
        As for `read_map`.
    fields
        A list of what `read_map` takes as a field, or of whole stacks; by default all. Or a dict of each
        channel's name and its field, or the two fields of a `Spin2`: ``{"shear": ("G1", "G2")}``.

    Returns
    -------
    dict
        The maps by name. Unless `fields` is a dict, Stokes Q and U become the `Spin2` "P", and their I
        is then "T". U has HEALPix's sign: it is flipped if the header has ``POLCCONV = 'IAU'``.

    Examples
    --------
    >>> i, q, u = np.random.default_rng(0).normal(size=(3, 768))
    >>> np.savez("stokes.npz", I=i, Q=q, U=u, nest=True)
    >>> {name: type(sky).__name__ for name, sky in skyscat.read_maps("stokes.npz").items()}
    {'T': 'SkyMap', 'P': 'Spin2'}

    """
    given = _Given(path, nside, nest, frame)
    with about(path):
        with open_file(path, hdu) as contents:
            maps = {name: _channel(places, given) for name, places in channels_of(contents, fields).items()}
        return maps if nside is None else {name: sky.degraded(nside) for name, sky in maps.items()}


def _channel(places: list[Place], given: _Given) -> SkyMap | Spin2:
    if len(places) == 1:
        return _sky(*places[0], given)
    q, u = places
    return Spin2(_sky(*q, given, stokes="Q"), _sky(*u, given, stokes="U"))


def _sky(
    stack: Stack, plane: Plane, given: _Given, others: tuple[str, ...] = (), stokes: str | None = None
) -> SkyMap:
    """Read one map, with U in HEALPix's convention."""
    stored = stack.stored
    nside = None if given.nside is None else healpix.check_nside(given.nside, sparse=True)
    named = stack.stokes(plane).letter
    letter = stokes or named
    if (named, letter) == ("U", "Q"):
        remark(f"{plane.name} was read as the Q of a pair, against its name; give Q first, and then U")
    flipped = letter == "U" and keywords.follows_iau(stored)

    def signed(values: Array, _: World = ALONE) -> Array:
        return blockwise(np.negative, values) if flipped else values

    if keywords.cell_scheme(stored):
        found = Values(_multi_order_map(stack, signed(stack.values(plane)), nside))
    else:
        advice = "give `nest=True` or `nest=False`"
        if len(stored.shape) == 1 and not keywords.is_healpix(stored):
            advice += ', or `geometry="1d"` if it is a series'
        found = read_values(stack, plane, given.nest, advice, given.ranks_for, signed)
    name = plane.name if plane.column or plane.positions else ""
    frame_given, polarised = given.frame is not None, letter.replace("I", "")
    origin = Origin(str(given.path), name, others, frame_given, found.file_nest, polarised)
    if _is_odd(found):
        own = found.pixels.nside
        if nside is None or nside > own:
            advice = f"resample it with `nside={1 << own.bit_length() - 1}` or lower"
            raise InputError(f"nside {own} is not a power of two; {advice}")
        found = Values(resampling.resampled(found.pixels.whole(np.nan), nside))
    return _as_map(found, _frame(stored, given.frame), origin, stored[plane.column].unit or None)


def _as_map(found: Values, frame: str | None, origin: Origin, unit: str | None = None) -> SkyMap:
    values, numbers, nside = found.pixels
    if found.ranks.size > 1:
        return SkyPart(values, found.ranks, nside, frame, unit, origin)
    return SkyMap(values, nest=found.nest, pixels=numbers, nside=nside, frame=frame, unit=unit, origin=origin)


def _frame(stored: Stored, given: str | None) -> str | None:
    stated, given = keywords.stated_frame(stored), check_frame(given)
    if stated and given not in (None, stated):
        raise InputError(f"the header says the frame is {stated}, not {given}")
    return stated or given


def _is_odd(found: Values) -> bool:
    """Tell whether the nside is no power of two."""
    nside = found.pixels.nside
    if nside.bit_count() > 1 and found.nest:
        raise InputError(f"nside {nside} is not a power of two, so the map cannot be NESTED")
    return nside.bit_count() > 1


def _cells(stack: Stack) -> tuple[Array, Array]:
    zuniq = keywords.cell_scheme(stack.stored) == "ZUNIQ"
    return resampling.from_zuniq(stack.numbers) if zuniq else resampling.from_uniq(stack.numbers)


def _multi_order_map(stack: Stack, values: Array, nside: int | None) -> Pixels:
    orders, numbers = _cells(stack)
    if nside is None:
        span = f"from nside {1 << orders.min()} to {1 << orders.max()}"
        raise InputError(f"is a multi-order map, with cells {span}; choose one with `nside=`")
    return resampling.flattened(orders, numbers, values, nside)


def read_mask(
    path: PathLike, *, nest: bool | None = None, frame: str | None = None, nside: int | None = None
) -> SkyMap:
    """Read a mask: any file that `read_map` reads, a coverage map (MOC), or a list of pixels.

    Parameters
    ----------
    path
        It may be followed by a column, an ordering and a frame: ``mask.fits:GAL070:galactic``.
    nest, frame
        These count only if neither the file nor its name states them.
    nside
        The resolution for a file of mixed orders, a HealSparse footprint, or an nside that is no power
        of two. Default: the file's finest, up to 2048 for mixed orders. A pixel that is masked in part
        is masked.

    Returns
    -------
    SkyMap
        Weights from 0 to 1. Above nside 1024, a small footprint holds only its own pixels.

    Examples
    --------
    >>> np.save("hits.npy", np.arange(48) % 3)
    >>> skyscat.read_mask("hits.npy:nest").values[:3]
    array([0. , 0.5, 1. ])

    """
    return _mask(path, nest, frame, nside, None)


class _Footprint(Protocol):
    """The pixels of a map, as a `SkyMap` or a grid describes them."""

    @property
    def frame(self) -> str | None: ...
    @property
    def pixels(self) -> Array | None: ...
    @property
    def ranks(self) -> World: ...


def read_mask_for(
    path: PathLike, sky: _Footprint, nside: int, *, nest: bool | None = None, frame: str | None = None
) -> SkyMap:
    """Read a mask as `read_mask` does, but if possible only where this rank holds the `sky`."""
    return _mask(path, nest, frame, nside, sky)


def _mask(
    path: PathLike, nest: bool | None, frame: str | None, nside: int | None, sky: _Footprint | None
) -> SkyMap:
    name = keywords.qualified(path)
    with open_stored(name.path, None, name.field) as stored:
        nside = None if nside is None else healpix.check_nside(nside, sparse=True)
        stack, origin = Stack(stored), Origin(str(path))
        frame = _frame(stored, name.frame) or frame
        if name.field is not None and not stack.columns:
            raise InputError(f"is a coverage map, which has no column {name.field}")
        unturned = sky if sky and (not frame or sky.frame in (None, check_frame(frame))) else None
        if keywords.cell_scheme(stored) or (stored.covered and not stack.columns):
            wanted = unturned.pixels if unturned and not stack.columns else None
            if sky and nside and wanted is None:
                nside = min(nside, healpix.MAX_NSIDE)
            return _as_map(Values(_mask_of_cells(stack, name.path, nside, wanted)), frame, origin)
        if name.nest is not None or keywords.stated_nest(stored) is not None:
            nest = name.nest
        found = read_values(
            stack,
            _mask_plane(stack, name.path) if stack.columns else None,
            nest,
            advice=f"write {name.path}:nest or {name.path}:ring",
            ranks_for=lambda own: unturned.ranks if unturned and own >= DEALT_NSIDE else ALONE,
            prepare=lambda values, ranks: as_weights(values, ranks=ranks),
        )
        return _as_map(_laid_out(found, nside), frame, origin)


def _laid_out(mask: Values, nside: int | None) -> Values:
    """Bring a mask to a power of two, by default the next, and to the whole sky unless it is small."""
    if _is_odd(mask):
        weights = mask.pixels.whole(0)
        nside = min(nside or min(1 << mask.pixels.nside.bit_length(), _MASK_NSIDE), healpix.MAX_NSIDE)
        means = resampling.resampled(np.where(weights > 0, weights, np.nan), nside, least=1)
        return Values(means._replace(values=as_weights(means.values)))
    if resampling.worth_listing(len(mask.pixels.values), mask.pixels.nside):
        return mask
    return mask._replace(pixels=Pixels(mask.pixels.whole(0), None, mask.pixels.nside))


def _mask_plane(stack: Stack, path: PathLike) -> Plane:
    """Choose a mask's column. That of the intensity is the default."""
    first = stack.columns[0].upper()
    intensity = first == "TMASK" or keywords.stokes_of(first).letter == "I"
    default = intensity or (not first and keywords.is_healpix(stack.stored))
    return stack.choose(first_is_default=default, how=f"by writing {path}:COLUMN")[0]


def _mask_of_cells(stack: Stack, path: PathLike, nside: int | None, wanted: Array | None) -> Pixels:
    stored = stack.stored
    if stored.covered:
        if stored.header["WIDEMASK"]:
            remark("a HealSparse wide mask was taken to keep the pixels that have any bit set")
        return stored.covered(nside or healpix.MAX_SPARSE_NSIDE, wanted)
    if keywords.cell_scheme(stored) == "RANGE":
        shift = 2 * (resampling.DEEPEST - _RANGE_ORDERS[stack.numbers.itemsize])
        finest = 1 << min(int(stored.header.get("MOCORD_S", resampling.DEEPEST)), resampling.DEEPEST)
        ranges = stack.numbers.astype(np.int64).reshape(-1, 2) << shift
        return resampling.covered(ranges, nside or min(finest, _MASK_NSIDE), wanted)
    orders, numbers = _cells(stack)
    nside = nside or min(1 << int(orders.max()), _MASK_NSIDE)
    if not stack.columns:
        return resampling.covered(resampling.ranges_of(orders, numbers), nside, wanted)
    weights = as_weights(stack.values(_mask_plane(stack, path)))
    means = resampling.flattened(orders, numbers, np.where(weights > 0, weights, np.nan), nside, least=1)
    return means._replace(values=np.nan_to_num(means.values))


def write_map(
    path: PathLike,
    maps: SkyMap | Spin2 | Mapping[str, SkyMap | Spin2],
    *,
    nest: bool = True,
    overwrite: bool = False,
) -> None:
    """Write maps as HEALPix FITS, with UNSEEN for missing pixels.

    Parameters
    ----------
    path
        It is gzipped if it ends in ``.gz``.
    maps
        A map, or maps of one nside and frame by the names of their columns. A `Spin2` alone or named "P"
        gives the columns Q_STOKES and U_STOKES, and any other name goes before those. Maps that list
        their pixels give a partial file.
    nest
        Whether the file is NESTED or RING.
    overwrite
        Whether an existing file may be replaced.

    Examples
    --------
    >>> patch = skyscat.SkyMap([1.0, 2.0], pixels=[70, 71], nside=65536, nest=True)
    >>> skyscat.write_map("patch.fits", patch)
    >>> skyscat.read_map("patch.fits").pixels
    array([70, 71])

    """
    named = maps if isinstance(maps, Mapping) else {"P" if isinstance(maps, Spin2) else "VALUE": maps}
    write_tables(path, [(named, {})], overwrite=overwrite, nest=nest)


def write_tables(
    path: PathLike,
    tables: Sequence[tuple[Mapping[str, SkyMap | Spin2], Cards]],
    *,
    overwrite: bool,
    nest: bool = True,
) -> None:
    """Write an HDU for each set of named maps, with more keywords for its header."""
    write_map_tables(path, [_table(maps, cards) for maps, cards in tables], nest=nest, overwrite=overwrite)


def _table(maps: Mapping[str, SkyMap | Spin2], cards: Cards) -> MapTable:
    columns = [column for name, sky in maps.items() for column in _columns(name, sky)]
    names, skies = [name for name, _ in columns], [sky for _, sky in columns if isinstance(sky, SkyMap)]
    if not skies or len(skies) < len(names):
        raise InputError("only SkyMaps can be written, since an array has no ordering")
    if len(set(names)) < len(names):
        raise InputError(f"two of the columns {listed(names)} have one name")
    first = skies[0]
    if any((sky.nside, sky.frame) != (first.nside, first.frame) for sky in skies):
        raise InputError("the maps of one table must have one nside and one frame")
    if any(
        isinstance(sky, Spin2) or keywords.stokes_of(name).letter in ("Q", "U") for name, sky in maps.items()
    ):
        cards = {"POLCCONV": "COSMO", **cards}
    pixels = healpix.union([sky.pixels for sky in skies])
    values = {name: sky.values_on(pixels) for name, sky in zip(names, skies, strict=True)}
    units = {name: sky.unit for name, sky in zip(names, skies, strict=True)}
    return MapTable(values, first.nside, pixels, first.frame, units, cards)


def _columns(name: str, sky: SkyMap | Spin2) -> list[tuple[str, object]]:
    if not isinstance(sky, Spin2):
        return [(name, sky)]
    prefix = "" if name == "P" else f"{name}_"
    return [(f"{prefix}Q_STOKES", sky.q), (f"{prefix}U_STOKES", sky.u)]
