"""From a HEALPix file to a `Field`: the map or the mask as it stands, NESTED, with what its header says."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, remark
from skyscat.io import keywords
from skyscat.io.containers import open_stored
from skyscat.io.stored import Stored
from skyscat.maps.fields import Field, turn_between
from skyscat.maps.fill import Fill, without_fill, without_values
from skyscat.maps.grid import Grid, Origin
from skyscat.maps.missing import is_missing
from skyscat.maps.skymap import SkyMap
from skyscat.maps.summary import huge_in
from skyscat.maps.weights import as_weights
from skyscat.pipeline.files import MapFile
from skyscat.pipeline.stacks import Plane, Stack
from skyscat.sphere import healpix, ordering, resampling
from skyscat.sphere.healpix import check_frame
from skyscat.sphere.resampling import Pixels
from skyscat.work.ranks import ALONE, DEALT_NSIDE, World
from skyscat.work.threads import for_each

RanksFor: TypeAlias = Callable[[int], World]  # the ranks that each read a part of a sky, from its nside

_NAMES = {True: "NESTED", False: "RING"}
_COPIES = 2  # of a sky while it is read: as stored, unless the file can be mapped, and NESTED
_RANGE_ORDERS = {8: 29, 4: 13, 2: 5}  # the order at which a MOC counts, by the bytes of its integers
MASK_NSIDE = 2048  # Planck's, and the default for a mask of mixed orders, which may go to order 29


class _Values(NamedTuple):
    """A map as it was read, with its ordering now and in the file, and the ranks that each hold a part."""

    pixels: Pixels
    nest: bool = True
    file_nest: bool = True
    ranks: World = ALONE
    averaged_from: int = 0  # as in `Grid`

    @property
    def is_odd(self) -> bool:
        """Whether the nside is no power of two."""
        return self.pixels.nside.bit_count() > 1


def unshared(nside: int) -> World:
    """Have a sky of any nside read whole."""
    return ALONE


def read_sky(given: MapFile, nside: int | None, fill: Fill, ranks_for: RanksFor = unshared) -> Field:
    """Read a map, without the values that the user calls missing.

    One of mixed orders, or of an nside that is no power of two, loses all its fill and is brought to `nside`.
    """
    file = given.resolved()
    with open_stored(file.path, file.hdu, file.field) as stored:
        stack = Stack(stored)
        plane, others = stack.choose(first_is_default=keywords.is_healpix(stored))
        return sky_in(stack, plane, given, nside, fill, ranks_for, others)


def sky_in(
    stack: Stack,
    plane: Plane,
    given: MapFile,
    nside: int | None,
    fill: Fill,
    ranks_for: RanksFor = unshared,
    passed_over: tuple[str, ...] = (),
) -> Field:
    """Do `read_sky` for one map of a file that is open."""
    stored, file = stack.stored, given.resolved()
    nside = None if nside is None else healpix.check_nside(nside, sparse=True)
    if keywords.cell_scheme(stored):
        found = _multi_order_map(stack, _settled(stack.values(plane), fill), nside)
    else:
        advice = "give `nest=True` or `nest=False`"
        if len(stored.shape) == 1 and not keywords.is_healpix(stored):
            advice += ', or `geometry="1d"` if it is a series'
        found = _read_values(stack, plane, file.nest, advice, ranks_for)
    letter = stack.stokes(plane).letter
    # healpy calls any lone column T, be it a U. Only beside the file's U is it surely the intensity.
    is_intensity = letter == "I" and any(keywords.stokes_of(name).letter == "U" for name in stack.columns)
    origin = Origin(
        str(file.path),
        column=plane.name if plane.column or plane.positions else "",
        passed_over=passed_over,
        frame_given=given.frame is not None,  # one in the file's name speaks for that file alone
        nest=found.file_nest,
        stokes=letter.replace("I", ""),
        convention="" if is_intensity else keywords.stated_convention(stored, plane.column),
    )
    if found.is_odd:
        own = found.pixels.nside
        if nside is None or nside > own:
            advice = f"resample it with `nside={1 << own.bit_length() - 1}` or lower"
            raise InputError(f"nside {own} is not a power of two; {advice}")
        means = resampling.resampled(_settled(found.pixels.whole(np.nan), fill), nside)
        found = _Values(means, averaged_from=1 << own.bit_length())
    pixels = found.pixels._replace(values=without_values(found.pixels.values, fill.missing))
    frame, unit = _frame(stored, file.frame), stored[plane.column].unit
    field = _field(found._replace(pixels=pixels), frame, origin, unit)
    return Field(dataclasses.replace(field.grid, averaged_from=found.averaged_from), field.channels)


def _settled(values: Array, fill: Fill) -> Array:
    """Put NaN for the fill of a map that has no NESTED grid. In the file's order, its cells are a series."""
    return without_fill(Field.of(Grid("1d", values.shape), values), fill)[0].scalar.components[0]


def _field(found: _Values, frame: str | None, origin: Origin, unit: str | None = None) -> Field:
    values, numbers, nside = found.pixels
    if numbers is None and found.nest:
        grid = Grid.sphere(healpix.check_nside(nside), frame, origin=origin)
        return Field.of(dataclasses.replace(grid, ranks=found.ranks), values, unit=unit)
    sky = SkyMap(values, nest=found.nest, pixels=numbers, nside=nside, frame=frame, unit=unit, origin=origin)
    return sky.to_field()


def _frame(stored: Stored, given: str | None) -> str | None:
    stated, given = keywords.stated_frame(stored), check_frame(given)
    if stated and given not in (None, stated):
        raise InputError(f"the header says the frame is {stated}, not {given}")
    return stated or given


def _cells(stack: Stack) -> tuple[Array, Array]:
    zuniq = keywords.cell_scheme(stack.stored) == "ZUNIQ"
    return resampling.from_zuniq(stack.numbers) if zuniq else resampling.from_uniq(stack.numbers)


def _multi_order_map(stack: Stack, values: Array, nside: int | None) -> _Values:
    orders, numbers = _cells(stack)
    if nside is None:
        span = f"from nside {1 << orders.min()} to {1 << orders.max()}"
        raise InputError(f"is a multi-order map, with cells {span}; choose one with `nside=`")
    pixels, finest = resampling.flattened(orders, numbers, values, nside), 1 << int(orders.max())
    # Masks are laid out this finely over the whole map, though only a few of its cells may be so small.
    while len(pixels.values) * (finest // nside) ** 2 > healpix.count(MASK_NSIDE):
        finest //= 2
    return _Values(pixels, averaged_from=finest)


def read_weights(file: MapFile, nside: int | None = None, grid: Grid | None = None) -> Field:
    """Read a mask as `read_mask` does. For a map's `grid`, read if possible only what this rank holds."""
    name = keywords.qualified(file.path)
    with open_stored(name.path, file.hdu, name.field or file.field) as stored:
        nside = None if nside is None else healpix.check_nside(nside, sparse=True)
        stack, origin = Stack(stored), Origin(str(file.path), is_mask=True)
        frame = _frame(stored, name.frame) or check_frame(file.frame)
        if name.field is not None and not stack.columns:
            raise InputError(f"is a coverage map, which has no column {name.field}")
        unturned = grid if grid and turn_between(frame, grid.frame) is None else None
        if keywords.cell_scheme(stored) or (stored.covered and not stack.columns):
            wanted = unturned.pixels if unturned and not stack.columns else None
            if grid and nside and wanted is None:
                nside = min(nside, healpix.MAX_NSIDE)
            origin = origin._replace(has_cells=True)
            return _field(_Values(_mask_of_cells(stack, name.path, nside, wanted)), frame, origin)
        is_silent = name.nest is None and keywords.stated_nest(stored) is None
        found = _read_values(
            stack,
            _mask_plane(stack, name.path) if stack.columns else None,
            file.nest if is_silent else name.nest,
            advice=f"write {name.path}:nest or {name.path}:ring",
            ranks_for=lambda own: unturned.ranks if unturned and own >= DEALT_NSIDE else ALONE,
        )
        weights = found.pixels._replace(values=as_weights(found.pixels.values, ranks=found.ranks))
        return _field(_laid_out(found._replace(pixels=weights), nside), frame, origin)


def _laid_out(mask: _Values, nside: int | None) -> _Values:
    """Bring a mask to a power of two, by default the next, and to the whole sky unless it is small."""
    if mask.is_odd:
        weights = mask.pixels.whole(0)
        nside = min(nside or min(1 << mask.pixels.nside.bit_length(), MASK_NSIDE), healpix.MAX_NSIDE)
        means = resampling.resampled(np.where(weights > 0, weights, np.nan), nside, least=1)
        return _Values(means._replace(values=as_weights(means.values)))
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
        return resampling.covered(ranges, nside or min(finest, MASK_NSIDE), wanted)
    orders, numbers = _cells(stack)
    nside = nside or min(1 << int(orders.max()), MASK_NSIDE)
    if not stack.columns:
        return resampling.covered(resampling.ranges_of(orders, numbers), nside, wanted)
    weights = as_weights(stack.values(_mask_plane(stack, path)))
    return resampling.flattened(orders, numbers, weights, nside, as_mask=True)


def _read_values(
    stack: Stack, plane: Plane | None, nest: bool | None, advice: str, ranks_for: RanksFor
) -> _Values:
    """Read a map. Of the header, the user and the values, any two outvote the third on its ordering.

    `nest` is the ordering that the user gave, and `advice` the way to give one. A list of pixels that has
    no values has no `plane`, and is read as ones.
    """
    stated = keywords.stated_nest(stack.stored)
    used = stated if nest is None else nest
    if plane and used is not None and (nside := _whole_nside(stack, plane)):
        ranks = ranks_for(nside)
        found = _Values(Pixels(_nested(stack, plane, nside, used, ranks), None, nside), True, used, ranks)
    else:
        pixels = stack.pixels(stack.values(plane) if plane else np.ones(len(stack.numbers), np.float32))
        if used is None:
            raise InputError(f"the file does not state its ordering; {advice}")
        found = _Values(pixels, used, used)
    if found.nest and found.is_odd:
        raise InputError(f"nside {found.pixels.nside} is not a power of two, so the map cannot be NESTED")
    if nest != stated:
        _check_ordering(stack, found, stated, nest, advice)
    return found


def _whole_nside(stack: Stack, plane: Plane) -> int | None:
    """Give the nside of a map that has every pixel in order, if it is one that can be worked on."""
    shape = stack.stored[plane.column].shape
    count = math.prod(length for axis, length in enumerate(shape) if axis not in plane.positions)
    nside = stack.nside or math.isqrt(count // 12)
    usable = nside.bit_count() == 1 and nside <= healpix.MAX_NSIDE
    return nside if usable and not stack.index and count == healpix.count(nside) else None


def _nested(stack: Stack, plane: Plane, nside: int, nest: bool, ranks: World) -> Array:
    """Read this rank's part of a whole sky into NESTED order. Each block is finished while it is in cache."""
    stored, name = stack.stored, plane.column
    span = ranks.span(healpix.count(nside))
    with stored.naming(name):
        stored[name].check_memory(len(span), _COPIES)
        rows, before = stored[name].rows(plane.positions, span if nest else healpix.ring_span(nside, span))
        rows = rows.reshape(len(rows), -1)
        values = np.empty(len(span), stored.decoded(name, rows[:1, :1]).dtype)

    def read(block: range) -> None:
        if nest:
            raw = _run_of(rows, block.start - before, len(block))
        else:
            numbers = healpix.ring_numbers(nside, block)
            raw = _at(rows, numbers - before if before else numbers)
        decoded = stored.decoded(name, raw)
        if huge_in(decoded):
            decoded[is_missing(decoded)] = np.nan
        values[block.start - span.start : block.stop - span.start] = decoded

    for_each(read, healpix.blocks(span))
    return values


def _run_of(rows: Array, start: int, count: int) -> Array:
    """Give ``rows.ravel()[start:][:count]``, without copying the other rows."""
    first, skipped = divmod(start, rows.shape[1])
    end = math.ceil((start + count) / rows.shape[1])
    return rows[first:end].ravel()[skipped : skipped + count]


def _at(rows: Array, places: Array) -> Array:
    """Give ``rows.ravel()[places]``, without copying the rest."""
    width = rows.shape[1]
    if rows.flags.c_contiguous and rows.flags.aligned:  # or `take` would copy them all
        return np.asarray(rows.take(places))
    if width == 1:
        return np.asarray(rows[:, 0][places])
    row = places // width
    return np.asarray(rows[row, places - row * width])


def _doubt(found: _Values, nest: bool) -> float:
    """Give the evidence that the file is not in the ordering `nest`."""
    values, numbers, nside = found.pixels
    if numbers is not None or found.is_odd:
        return ordering.doubt(found.pixels, nest)
    value_at = functools.partial(found.ranks.take, values)
    return ordering.doubt_of_whole_sky(value_at, nside, nest, reordered=found.nest != found.file_nest)


def _check_ordering(
    stack: Stack, found: _Values, stated: bool | None, given: bool | None, advice: str
) -> None:
    """Weigh the values against a header, a user, or the one against the other."""
    if stated is None:
        used = found.file_nest
        if _doubt(found, used) > ordering.CERTAIN:
            remark(f"a map was read as {_NAMES[used]}, as asked, but its values look {_NAMES[not used]}")
        return
    doubt, header = _doubt(found, stated), f"the header says {_NAMES[stated]}"
    if given is None:
        if doubt > ordering.CERTAIN:
            cause = f"{header}, but neighbours are alike only if it is {_NAMES[not stated]}"
            raise InputError(f"{cause}; to settle it, {advice}")
        return
    if doubt < ordering.LIKELY and stack.columns:  # I shows what a noisy Q does not
        doubt = ordering.doubt(stack.pixels(stack.values(stack.first)), stated)
    if doubt < ordering.LIKELY:
        raise InputError(f"{header}, which contradicts the ordering given")
