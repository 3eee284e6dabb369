"""The maps that an array or a table holds: which axis has the pixels, and which map a choice names.

A map has as many values as the file has pixel numbers; or else as its nside or its FIRSTPIX and LASTPIX
say; or else as its shape suggests. Along every other axis, one map follows another.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array, Shape
from skyscat.errors import InputError, about, listed, remark
from skyscat.io import keywords
from skyscat.io.keywords import Stokes
from skyscat.io.stored import Choice, OpenFile, Stored, choose, choose_in_stack, choose_within, find
from skyscat.maps.missing import with_nan
from skyscat.maps.skymap import in_order
from skyscat.sphere import healpix
from skyscat.sphere.resampling import Pixels

Fields = Choice | Sequence[Choice] | Mapping[str, Choice | tuple[Choice, Choice]]

# An array that states nothing is a stack if it is this much longer than wide, and otherwise an image. These
# are conventions, which `geometry=` and `field=` overrule. Less will do for 12 x 4^k, a rare size of image.
_LEAST_ASPECT = 64
_LEAST_SKY_ASPECT = 8
_PIXELS_IN_A_ROW = 1024  # of the tables that HEALPix's own libraries write


class Plane(NamedTuple):
    """One map: its column, its position and label along each axis but the pixels', and its name for users."""

    column: str
    positions: dict[int, int]
    labels: list[str]
    name: str


def is_elongated(shape: Shape) -> bool:
    """Tell whether one axis is far longer than the others, as in a stack of maps or series."""
    *others, longest = sorted(shape) or [1]
    usual_sky = healpix.is_count(longest) and (longest // 12).bit_count() == 1
    return longest >= (_LEAST_SKY_ASPECT if usual_sky else _LEAST_ASPECT) * max(others, default=0)


def _flat(stored: Stored) -> InputError:
    advice = 'use `geometry="2d"` and give no ordering, or `read_field`'
    return InputError(f"holds a flat image or a cube of shape {stored.shape}, not a HEALPix map; {advice}")


@dataclass(frozen=True)
class Stack:
    """An array or a table, seen as HEALPix maps."""

    stored: Stored

    def __post_init__(self) -> None:
        """Refuse, by what it is, a file that holds no map."""
        stored = self.stored
        if keywords.is_harmonic(stored):
            raise InputError("holds a power spectrum or harmonic coefficients, not a map")
        if keywords.is_projected(stored):
            raise _flat(stored)
        keywords.check_pixelisation(stored)
        if keywords.is_index_array(stored):
            raise InputError(f"{stored.key} holds pixel numbers, not a field; choose another `field=`")

    @functools.cached_property
    def _indices(self) -> list[str]:
        return keywords.index_columns(self.stored)

    @property
    def index(self) -> str | None:
        """The column or coordinate of pixel numbers."""
        return next(iter(self._indices), None)

    @property
    def columns(self) -> list[str]:
        """The columns that hold values; [""] for an array."""
        return [name for name in self.stored.variables if name not in self._indices]

    @functools.cached_property
    def nside(self) -> int | None:
        """The nside that the file states."""
        return keywords.stated_nside(self.stored)

    @functools.cached_property
    def numbers(self) -> Array:
        """The numbers of the pixels or cells, as they are stored."""
        return self.stored[self.index or ""].part().ravel()

    def _run(self) -> range:
        """Give the pixels from FIRSTPIX to LASTPIX, or none."""
        first, last = self.stored.header.get("FIRSTPIX", 0), self.stored.header.get("LASTPIX")
        return range(first, last + 1) if isinstance(first, int) and isinstance(last, int) else range(0)

    def _lengths(self, column: str) -> list[int]:
        """List the numbers of values that one map of a column may have."""
        if self.index:
            return [self.stored[self.index].size]
        if self.nside:
            return [healpix.count(self.nside), len(self._run())]
        stored, variable = self.stored, self.stored[column]
        if column:
            rows, *cell = variable.shape
            is_tall = rows == max(variable.shape) and is_elongated(variable.shape)
            length = rows if is_tall and cell != [_PIXELS_IN_A_ROW] else variable.size
        elif is_elongated(stored.shape) or stored.field is not None or keywords.is_healpix(stored):
            length = max(variable.shape)
        else:
            raise _flat(self.stored)
        return [length] if healpix.is_count(length) else []

    def _axes(self, column: str) -> dict[int, int]:
        """Give the axes of a column along which one map follows another, with their lengths."""
        variable = self.stored[column]
        axes = {axis: variable.shape[axis] for axis in variable.axes}
        for length in self._lengths(column):
            if variable.size == length:  # perhaps in rows of 1024
                return {}
            if along := [axis for axis in axes if axes[axis] == length]:
                del axes[along[0 if column else -1]]  # down a table, but along an array's rows
                return axes
        if not column and not is_elongated(self.stored.shape):
            raise _flat(self.stored)
        count = variable.size if column else max(variable.shape)
        if self.index:
            raise InputError(f"{column} has {count} values for {self.stored[self.index].size} pixel numbers")
        if self.nside:
            raise InputError(f"not a HEALPix map: NSIDE is {self.nside} but there are {count} values")
        raise InputError(f"not a HEALPix map: NSIDE is not stated, and {count} values are not 12 nside^2")

    def _count(self, column: str) -> int:
        return math.prod(self._axes(column).values())

    def _plane(self, column: str, number: int) -> Plane:
        """Give one of a column's maps, which are counted with the last axis fastest."""
        axes, named = self._axes(column), self.stored[column].labels
        positions = dict(zip(axes, map(int, np.unravel_index(number, [*axes.values()])), strict=True))
        labels = [named[axis][at] if axis in named else str(at) for axis, at in positions.items()]
        base, within = column or self.stored.key, ",".join(labels)
        return Plane(column, positions, labels, f"{base}[{within}]" if base and within else base or within)

    def _span(self, column: str, first: int = 0) -> str:
        """Name a column's maps from the `first` to the last."""
        start, end = self._plane(column, first).name, self._plane(column, self._count(column) - 1).name
        return start if start == end else f"{start} to {end}"

    @property
    def first(self) -> Plane:
        """The first map."""
        return self._plane(self.columns[0], 0)

    def planes(self) -> list[Plane]:
        """List the maps that were chosen, which may be a whole stack. No choice means all."""
        field, columns = self.stored.field, self.columns
        if field is None:
            columns = [name for name in columns if self.stored[name].dtype.kind not in "SU"]
        elif column := find(columns, field):
            columns = [column]
        else:
            plane, _ = self.choose(first_is_default=False)
            return [plane]
        return [self._plane(name, number) for name in columns for number in range(self._count(name))]

    def choose(self, *, first_is_default: bool, how: str = "with `field=`") -> tuple[Plane, tuple[str, ...]]:
        """Find the map that the user chose, and name those passed over if there was no choice."""
        if not self.columns:
            raise InputError("is a coverage map, which has pixels and no values; use it with `mask=`")
        if self.stored.field is not None:
            return self._chosen(self.stored.field), ()
        column, *others = self.columns
        if others and not first_is_default:
            raise InputError(f"choose a column {how}: {listed(self.columns)}")
        first = self.first
        if not first.positions:
            return first, tuple(others)
        if first_is_default and len(first.positions) == 1:
            return first, (self._span(column, 1), *others)
        advice = "" if keywords.is_healpix(self.stored) else ', or use `geometry="2d"` for an image'
        count, span = self._count(column), self._span(column)
        raise InputError(f"holds {count} maps, from {span}; choose one {how} or after a colon{advice}")

    def _chosen(self, field: Choice) -> Plane:
        if find(self._indices, field) and self.stored.columns:
            raise InputError(f"{field} holds pixel numbers, not a field; the file has {listed(self.columns)}")
        field = keywords.column_named(self.stored, field) or field
        column, within = choose_within(self.columns, field) if self.stored.columns else ("", field)
        axes, named = self._axes(column), self.stored[column].labels
        if within is None and axes:
            raise InputError(f"{column} holds {self._count(column)} maps; choose one of {self._span(column)}")
        if not axes and (name := column or self.stored.key):
            choose([name], within)  # refuses any other
            return self._plane(column, 0)
        return self._plane(column, choose_in_stack(axes, within, named))

    def stokes(self, plane: Plane) -> Stokes:
        """Tell a map's Stokes parameter, by a label of its stack, by its name or by the header."""
        found = *map(keywords.stokes_of, plane.labels), keywords.stokes_in(self.stored, plane.column)
        letter, pair = next((stokes for stokes in found if stokes.letter), Stokes())
        band = [label for label in plane.labels if not keywords.stokes_of(label).letter]
        return Stokes(letter, "_".join([pair, *band])) if letter else Stokes()

    def values(self, plane: Plane) -> Array:
        """Read one map's values, in the file's order."""
        return with_nan(self.stored.read(plane.column, plane.positions)).ravel()

    def pixels(self, values: Array) -> Pixels:
        """Give values their pixel numbers and their nside."""
        nside = self.nside or math.isqrt(len(values) // 12)
        if not self.index:
            if len(values) == healpix.count(nside):
                return Pixels(values, None, nside)
            with about("the run from FIRSTPIX to LASTPIX"):
                return _listed(values, self._run().start + np.arange(len(values)), nside)
        if not self.nside and (not healpix.is_count(len(values)) or self.numbers.max() >= len(values)):
            advice = 'state NSIDE in the file, or use `geometry="1d"` if it is a series'
            raise InputError(f"{self.index} numbers part of a sky whose nside is not stated; {advice}")
        with about(f"column {self.index}"):
            return _listed(values, self.numbers, nside)


def _listed(values: Array, numbers: Array, nside: int) -> Pixels:
    """Check pixel numbers, and do without them if they name every pixel."""
    numbers, values = in_order(numbers.copy(), values, nside)  # a copy, which outlives the file
    return Pixels(values, None if len(numbers) == healpix.count(nside) else numbers, nside)


Place = tuple[Stack, Plane]


def channels_of(file: OpenFile, fields: Fields) -> dict[str, list[Place]]:
    """Find each channel's map, or its two if it has spin 2. `fields` is that of `read_maps`."""

    def place(field: Choice) -> Place:
        stack = Stack(file.select(field))
        plane, _ = stack.choose(first_is_default=False)
        return stack, plane

    if fields is None:
        channels = _paired(_every_map(file))
    elif isinstance(fields, Mapping):
        chosen = {name: own if isinstance(own, tuple | list) else [own] for name, own in fields.items()}
        if odd := [name for name, own in chosen.items() if len(own) not in (1, 2)]:
            raise InputError(f"{odd[0]} must be given one field, or the two of a Spin2")
        channels = {name: [*map(place, own)] for name, own in chosen.items()}
    else:
        several = [fields] if isinstance(fields, str | int) else fields
        channels = _paired([found for field in several for found in _places(file, field)])
    if not channels:
        raise InputError("there is no field to read")
    return channels


def _places(file: OpenFile, field: Choice) -> list[Place]:
    stack = Stack(file.select(field))
    return [(stack, plane) for plane in stack.planes()]


def _every_map(file: OpenFile) -> list[Place]:
    """Find all the maps of a file, which may hold other arrays too, such as their frequencies."""
    places, others = [], {}
    for key in file.keys:
        try:
            places += _places(file, key)
        except InputError as error:
            others[key] = error
    if others and not places:
        raise next(iter(others.values()))
    if others:
        remark(f"arrays that are not maps were left out: {listed(list(others))}")
    places = places or _places(file, None)
    letters = {stack.stokes(plane).letter for stack, plane in places}
    for letter in "" if file.keys or {"Q", "U"} <= letters else sorted({"I", "Q", "U"} - letters):
        with suppress(InputError):  # another HDU may hold it
            places += _places(file, letter)
    return places


def _paired(places: list[Place]) -> dict[str, list[Place]]:
    """Name maps as the file does, but Q and U together "P", and their intensity "T"."""
    parameters = [stack.stokes(plane) for stack, plane in places]
    channels: dict[str, list[Place]] = {}
    for place, (letter, pair) in zip(places, parameters, strict=True):
        _, plane = place
        name, parts = plane.name or "VALUE", [place]
        if parameters.count(Stokes("Q", pair)) == parameters.count(Stokes("U", pair)) == 1:
            if letter == "U":
                continue
            if letter == "Q":
                name, parts = pair, [place, places[parameters.index(Stokes("U", pair))]]
            elif parameters.count(Stokes("I", pair)) == 1:
                name = pair.replace("P", "T", 1)
        if name in channels:
            raise InputError(f"two maps would be named {name}; give `fields=` as a dict that names each")
        channels[name] = parts
    return channels
