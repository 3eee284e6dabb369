"""Reading the values of one map, and checking them against the ordering that is claimed for them."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, remark
from skyscat.io import keywords
from skyscat.maps.missing import is_missing
from skyscat.maps.summary import huge_in
from skyscat.pipeline.stacks import Plane, Stack
from skyscat.sphere import healpix, ordering
from skyscat.sphere.resampling import Pixels
from skyscat.work.ranks import ALONE, World
from skyscat.work.threads import for_each

RanksFor: TypeAlias = Callable[[int], World]  # the ranks that each read a part of a sky, from its nside

_NAMES = {True: "NESTED", False: "RING"}
_COPIES = 2  # of a sky while it is read: as stored, unless the file can be mapped, and NESTED


class Values(NamedTuple):
    """A map as it was read.

    Attributes
    ----------
    pixels, nest
        Its values, and the ordering of those or of their numbers.
    file_nest
        The ordering that they have in the file.
    ranks
        Those that each hold a part of a whole sky.

    """

    pixels: Pixels
    nest: bool = True
    file_nest: bool = True
    ranks: World = ALONE

    @property
    def is_odd(self) -> bool:
        """Whether the nside is no power of two."""
        return self.pixels.nside.bit_count() > 1


def unshared(nside: int) -> World:
    """Have a sky of any nside read whole."""
    return ALONE


def read_values(
    stack: Stack, plane: Plane | None, nest: bool | None, advice: str, ranks_for: RanksFor
) -> Values:
    """Read a map. Of the header, the user and the values, any two outvote the third on its ordering.

    Parameters
    ----------
    stack, plane
        The map. A list of pixels that has no values has no plane, and is read as ones.
    nest, advice
        The ordering that the user gave, and the way to give one.
    ranks_for
        Chooses who reads a whole sky.

    """
    stated = keywords.stated_nest(stack.stored)
    used = stated if nest is None else nest
    if plane and used is not None and (nside := _whole_nside(stack, plane)):
        ranks = ranks_for(nside)
        found = Values(Pixels(_nested(stack, plane, nside, used, ranks), None, nside), True, used, ranks)
    else:
        pixels = stack.pixels(stack.values(plane) if plane else np.ones(len(stack.numbers), np.float32))
        if used is None:
            raise InputError(f"the file does not state its ordering; {advice}")
        found = Values(pixels, used, used)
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


def _doubt(found: Values, nest: bool) -> float:
    """Give the evidence that the file is not in the ordering `nest`."""
    values, numbers, nside = found.pixels
    if numbers is not None or found.is_odd:
        return ordering.doubt(found.pixels, nest)
    value_at = functools.partial(found.ranks.take, values)
    return ordering.doubt_of_whole_sky(value_at, nside, nest, reordered=found.nest != found.file_nest)


def _check_ordering(
    stack: Stack, found: Values, stated: bool | None, given: bool | None, advice: str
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
