"""The maps that an array or a table holds: which axis has the pixels, and which map a choice names."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, about, listed, remark
from skyscat.io import keywords
from skyscat.io.keywords import Stokes
from skyscat.io.stored import Choice, Contents, Stored, choose, choose_plane, choose_within, find
from skyscat.sphere import healpix
from skyscat.sphere.resampling import Pixels

Fields = Choice | Sequence[Choice] | Mapping[str, Choice | tuple[Choice, Choice]]

_LEAST_ASPECT = 64  # of a stack; an array that is squarer is an image
_LEAST_SKY_ASPECT = 8  # where the length is 12 x 4^k, as few images' is: 100 shells of nside 16 are a stack


class Plane(NamedTuple):
    """One map: its column, its position along each axis but that of the pixels, and its name for users."""

    column: str
    positions: dict[int, int]
    name: str


def long_axis(shape: tuple[int, ...]) -> int | None:
    """Find the axis that is far longer than the others, as in a stack of maps or series."""
    *others, longest = sorted(shape) or [1]
    usual_sky = healpix.is_count(longest) and (longest // 12).bit_count() == 1
    aspect = _LEAST_SKY_ASPECT if usual_sky else _LEAST_ASPECT
    return shape.index(longest) if shape and longest >= aspect * max(others, default=0) else None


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
            raise self._flat()
        for keyword, known in (
            ("PIXTYPE", ("HEALPIX",)),
            ("GRID_NAME", ("HEALPIX",) if "LEVEL" in stored.header else (stored.text("GRID_NAME"),)),
            ("INDXSCHM", ("IMPLICIT", "EXPLICIT")),
            ("MOCDIM", ("SPACE",)),
        ):
            if stored.text(keyword) not in ("", *known):
                raise InputError(
                    f"{keyword} is {stored.text(keyword)}, and only {' or '.join(known)} is read"
                )
        if stored.key and not stored.columns and self._numbers_pixels():
            raise InputError(f"{stored.key} holds pixel numbers, not a field; choose another `field=`")

    def _numbers_pixels(self) -> bool:
        array = self.stored[""]
        named = keywords.may_number_pixels(self.stored.key.rpartition("/")[2], array.dtype)
        return (named and array.dtype.kind in "iu") or self.stored.text("STANDARD_NAME") == "HEALPIX_INDEX"

    def _flat(self) -> InputError:
        advice = 'use `geometry="2d"` and give no ordering, or `read_field`'
        return InputError(
            f"holds a flat image or a cube of shape {self.stored.shape}, not a HEALPix map; {advice}"
        )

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

    def _axes(self, column: str) -> list[int]:
        """List the axes of a column along which one map follows another."""
        variable, table = self.stored[column], bool(column)
        if self.index:
            lengths = [self.stored[self.index].size]
        elif self.nside:
            lengths = [healpix.count(self.nside), len(self._run())]
        else:
            lengths = [self._likely_length(column)]
        for length in lengths:
            if variable.size == length:  # perhaps in rows of 1024
                return []
            if along := [axis for axis in variable.axes if variable.shape[axis] == length]:
                return [axis for axis in variable.axes if axis != along[0 if table else -1]]
        if not table and len(variable.axes) > 1 and long_axis(self.stored.shape) is None:
            raise self._flat()
        count = variable.size if table else max(variable.shape)
        if self.index:
            raise InputError(f"{column} has {count} values for {lengths[0]} pixel numbers")
        if self.nside:
            raise InputError(f"not a HEALPix map: NSIDE is {self.nside} but there are {count} values")
        raise InputError(f"not a HEALPix map: NSIDE is not stated, and {count} values are not 12 nside^2")

    def _likely_length(self, column: str) -> int:
        """Guess the number of pixels where nothing states it; zero if no guess is safe."""
        variable = self.stored[column]
        longest, stacked = max(variable.shape), long_axis(variable.shape)
        if column:
            length = longest if stacked == 0 else variable.size
        else:
            meant = self.stored.field is not None or keywords.is_healpix(self.stored)
            length = longest if stacked is not None or meant else 0
        return length if healpix.is_count(length) else 0

    def _plane(self, column: str, positions: dict[int, int]) -> Plane:
        labels = self.stored[column].labels
        words = ",".join(labels[axis][at] if axis in labels else str(at) for axis, at in positions.items())
        base = column or self.stored.key
        return Plane(column, positions, f"{base}[{words}]" if base and words else base or words)

    def _numbered(self, column: str, number: int) -> Plane:
        axes = self._axes(column)
        positions = (
            np.unravel_index(number, [self.stored[column].shape[axis] for axis in axes]) if axes else ()
        )
        return self._plane(column, dict(zip(axes, map(int, positions), strict=True)))

    def _count(self, column: str) -> int:
        return math.prod(self.stored[column].shape[axis] for axis in self._axes(column))

    @property
    def first(self) -> Plane:
        """The first map."""
        return self._numbered(self.columns[0], 0)

    def planes(self) -> list[Plane]:
        """List the maps that were chosen, which may be a whole stack. No choice means all."""
        field, columns = self.stored.field, self.columns
        if field is None:
            columns = [name for name in columns if self.stored[name].dtype.kind not in "SU"]
        elif column := find(columns, field):
            columns = [column]
        else:
            return [self.choose(first_is_default=False)[0]]
        return [self._numbered(name, number) for name in columns for number in range(self._count(name))]

    def choose(self, *, first_is_default: bool, how: str = "with `field=`") -> tuple[Plane, tuple[str, ...]]:
        """Find the map that the user chose, and name those passed over if there was no choice."""
        field = self.stored.field
        if not self.columns:
            raise InputError("is a coverage map, which has pixels and no values; use it with `mask=`")
        if field is not None:
            return self._chosen(field), ()
        column, *others = self.columns
        if others and not first_is_default:
            raise InputError(f"choose a column {how}: {listed(self.columns)}")
        first, count = self.first, self._count(column)
        if count > 1:
            last = self._numbered(column, count - 1).name
            if len(first.positions) > 1 or not first_is_default:
                advice = "" if keywords.is_healpix(self.stored) else ', or use `geometry="2d"` for an image'
                raise InputError(f"holds {count} maps, from {first.name} to {last}; choose one {how}{advice}")
            others.insert(0, last if count == 2 else f"{self._numbered(column, 1).name} to {last}")
        return first, tuple(others)

    def _chosen(self, field: Choice) -> Plane:
        if find(self._indices, field) and self.stored.columns:
            raise InputError(f"{field} holds pixel numbers, not a field; the file has {listed(self.columns)}")
        field = self._spelled_out(field)
        column, within = choose_within(self.columns, field) if self.stored.columns else ("", field)
        axes, count, variable = self._axes(column), self._count(column), self.stored[column]
        if within is None and count > 1:
            span = f"{self._numbered(column, 0).name} to {self._numbered(column, count - 1).name}"
            raise InputError(f"{column} holds {count} maps; choose one of {span}")
        if not axes and within is not None and (column or self.stored.key):
            choose([column or self.stored.key], within)
        words = str(0 if within is None else within).strip("[]() ").split(",")
        if len(words) == len(axes):
            positions = {
                axis: choose_plane(variable.shape[axis], word, variable.labels.get(axis, ()))
                for axis, word in zip(axes, words, strict=True)
            }
            return self._plane(column, positions)
        if len(words) > 1:
            raise InputError(f"{field} gives {len(words)} positions, and the maps lie along {len(axes)} axes")
        return self._numbered(column, choose_plane(count, words[0]))

    def _spelled_out(self, field: Choice) -> Choice:
        """Let "Q" stand for the one column that holds Stokes Q, whatever the survey calls it; I and U too."""
        letter = str(field).strip().upper()
        holders = [name for name in self.columns if keywords.stokes_of(name).letter == letter]
        return holders[0] if len(holders) == 1 and not find(self.columns, field) else field

    def stokes(self, plane: Plane) -> Stokes:
        """Tell a map's Stokes parameter, by a label of its stack, by its name or by the header."""
        labels = self.stored[plane.column].labels
        words = [labels[axis][at] if axis in labels else str(at) for axis, at in plane.positions.items()]
        stated = self.stored.text("STOKES") if plane.column == self.columns[0] else ""
        found = map(keywords.stokes_of, (*words, plane.column or self.stored.key, stated))
        letter, pair = next((stokes for stokes in found if stokes.letter), Stokes())
        band = [word for word in words if not keywords.stokes_of(word).letter]
        return Stokes(letter, "_".join([pair, *band])) if letter else Stokes()

    def values(self, plane: Plane) -> Array:
        """Read one map's values, in the file's order."""
        return self.stored.read(plane.column, plane.positions).ravel()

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
    fractional = numbers.dtype.kind not in "iu" and (numbers % 1).any()
    if fractional or numbers.min() < 0 or numbers.max() >= healpix.count(nside):
        raise InputError(f"does not hold pixel numbers of nside {nside}")
    numbers = numbers.astype(np.int64)
    if not (numbers[1:] > numbers[:-1]).all():
        order = numbers.argsort()
        numbers, values = numbers[order], values[order]
        if (numbers[1:] == numbers[:-1]).any():
            raise InputError("lists a pixel twice")
    return Pixels(values, None if len(numbers) == healpix.count(nside) else numbers, nside)


Place = tuple[Stack, Plane]


def channels_of(contents: Contents, fields: Fields) -> dict[str, list[Place]]:
    """Find each channel's map, or its two if it has spin 2. `fields` is that of `read_maps`."""

    def place(field: Choice) -> Place:
        stack = Stack(contents.select(field))
        return stack, stack.choose(first_is_default=False)[0]

    if fields is None:
        channels = _paired(_every_map(contents))
    elif isinstance(fields, Mapping):
        chosen = {name: own if isinstance(own, tuple | list) else [own] for name, own in fields.items()}
        if odd := [name for name, own in chosen.items() if len(own) not in (1, 2)]:
            raise InputError(f"{odd[0]} must be given one field, or the two of a Spin2")
        channels = {name: [*map(place, own)] for name, own in chosen.items()}
    else:
        several = [fields] if isinstance(fields, str | int) else fields
        channels = _paired([found for field in several for found in _places(contents, field)])
    if not channels:
        raise InputError("there is no field to read")
    return channels


def _places(contents: Contents, field: Choice) -> list[Place]:
    stack = Stack(contents.select(field))
    return [(stack, plane) for plane in stack.planes()]


def _every_map(contents: Contents) -> list[Place]:
    """Find all the maps of a file, which may hold other arrays too, such as their frequencies."""
    places, others = [], {}
    for key in contents.keys:
        try:
            places += _places(contents, key)
        except InputError as error:
            others[key] = error
    if others and not places:
        raise next(iter(others.values()))
    if others:
        remark(f"arrays that are not maps were left out: {listed(list(others))}")
    return places or _places(contents, None)


def _paired(places: list[Place]) -> dict[str, list[Place]]:
    """Name maps as the file does, but Q and U together "P", and their intensity "T"."""
    parameters = [stack.stokes(plane) for stack, plane in places]
    channels: dict[str, list[Place]] = {}
    for place, (letter, pair) in zip(places, parameters, strict=True):
        name, parts = place[1].name or "VALUE", [place]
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
