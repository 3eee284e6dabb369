"""An array or a table in an open file, whatever the file's format, and the words that choose a part of it."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, about, listed
from skyscat.maps.missing import as_floats
from skyscat.maps.units import stated_unit
from skyscat.sphere.resampling import Pixels
from skyscat.work import memory

Choice = int | str | None
Index = tuple[int | slice, ...]
Header = dict[str, Any]  # keywords, in upper case

MOST_VALUES = 2**30  # a cube of 1024^3, and more than the 8e8 pixels of the largest whole sky
_COPIES = 3  # of the values while they are read: as stored, converted, and reordered
_BRACKETED = re.compile(r"(?P<name>.+?)\s*\[(?P<within>[^\[\]]*)\]")


@dataclass(frozen=True)
class Variable:
    """An array or a column whose values are not yet read.

    Attributes
    ----------
    raw
        Gives the part at an index, which names every axis, in the file's own type.
    null
        The value that means missing, if there is one.
    labels
        The names of the positions along an axis, such as the Stokes parameters.

    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    raw: Callable[[Index], Array]
    unit: str | None = None
    null: float | None = None
    labels: Mapping[int, Sequence[str]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "unit", stated_unit(self.unit))

    @classmethod
    def of(cls, array: Array, unit: str | None = None) -> "Variable":
        """Describe an array that is mapped into memory."""
        return cls(array.shape, array.dtype, array.__getitem__, unit)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def axes(self) -> list[int]:
        """The axes that are longer than one."""
        return [axis for axis, length in enumerate(self.shape) if length != 1]

    def columns(self) -> dict[str, "Variable"]:
        """Split an array with named fields into the columns of a table. Any other has the name ""."""
        if self.dtype.kind == "O":
            raise InputError("holds Python objects or text, which are never loaded; save an array of numbers")
        every_row = (slice(None),) * len(self.shape)

        def column(name: str) -> Variable:
            own = self.dtype[name]
            return Variable(self.shape + own.shape, own.base, lambda index: self.raw(every_row)[name][index])

        return {name: column(name) for name in self.dtype.names or ()} or {"": self}

    def part(self, positions: Mapping[int, int] | None = None) -> Array:
        """Read all the values, or those at a position along some axes, without the axes of length one."""
        index, shape = self._index(positions or {})
        self.check_memory(math.prod(shape), _COPIES)
        return np.atleast_1d(self.raw(index))

    def rows(self, positions: Mapping[int, int], span: range) -> tuple[Array, int]:
        """Give the rows of `part` that hold a `span` of its values, and the number of values before them.

        Where the file can be mapped into memory, nothing is read until it is used.
        """
        index, shape = self._index(positions)
        axis, width = index.index(slice(None)), math.prod(shape[1:])
        first, end = span.start // width, -(-span.stop // width)
        if end - first < shape[0]:
            index = (*index[:axis], slice(first, end), *index[axis + 1 :])
        return self.raw(index), first * width

    def check_memory(self, count: int, copies: int) -> None:
        """Refuse to read so many values, of which some `copies` are held at once, unless they fit."""
        if count > MOST_VALUES:
            raise InputError(f"its {count} values are above the limit of {MOST_VALUES}")
        size = copies * count * max(self.dtype.itemsize, 4)
        memory.require(size, f"reading {count} values", "use a machine with more")

    def _index(self, positions: Mapping[int, int]) -> tuple[Index, list[int]]:
        """Give the index of the values at some `positions`, and their shape."""
        fixed = {axis: 0 for axis, length in enumerate(self.shape) if length == 1} | dict(positions)
        index = tuple(fixed.get(axis, slice(None)) for axis in range(len(self.shape)))
        return index, [length for axis, length in enumerate(self.shape) if axis not in fixed]


@dataclass(frozen=True)
class Stored:
    """An array or a table in an open file.

    Attributes
    ----------
    variables
        The columns of a table. An array is one variable, with the name "".
    field
        What is left of the user's choice once it has named this array or table.
    key
        Its name, in a file that holds arrays by name.
    coordinates
        The arrays of that file that run along one of its axes, such as pixel numbers or times.
    index
        The coordinate that the file declares to hold pixel numbers.
    covered
        For a HealSparse footprint: its weights at an nside, for some wanted pixels or for all.

    """

    header: Header
    variables: dict[str, Variable]
    field: Choice = None
    key: str = ""
    coordinates: dict[str, Variable] = dataclasses.field(default_factory=dict)
    index: str | None = None
    covered: Callable[[int, Array | None], Pixels] | None = None

    keys: ClassVar[list[str]] = []  # as an `OpenFile`, it has no arrays by name

    def __post_init__(self) -> None:
        if not all(variable.size for variable in self.variables.values()):
            raise InputError("holds no values")

    def __getitem__(self, name: str) -> Variable:
        return self.variables.get(name) or self.coordinates[name]

    def select(self, field: Choice) -> "Stored":
        """Note a choice within this array or table."""
        return dataclasses.replace(self, field=field)

    @property
    def columns(self) -> list[str]:
        """The names of a table's columns; none for an array."""
        return [name for name in self.variables if name]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array without its axes of length one, or the length of the first column."""
        first = next(iter(self.variables.values()))
        return (first.size,) if self.columns else tuple(first.shape[axis] for axis in first.axes)

    def text(self, keyword: str) -> str:
        """Give a keyword's value in upper case, or "" if it is absent."""
        return str(self.header.get(keyword, "")).strip().upper()

    def read(self, name: str = "", positions: Mapping[int, int] | None = None) -> Array:
        """Read `Variable.part` as floats that outlive the file, with NaN where it marks them missing."""
        with self.naming(name):
            return self.decoded(name, self[name].part(positions))

    def decoded(self, name: str, raw: Array) -> Array:
        """Copy some of a variable's raw values as floats, with NaN for those that mean missing."""
        values = as_floats(raw)
        if np.may_share_memory(values, raw):  # which may be the file itself
            values = np.array(values)
        for null in (self[name].null, self.header.get("BAD_DATA")):
            if null is not None:
                values[values == as_number(null)] = np.nan
        return values

    @staticmethod
    def naming(name: str) -> AbstractContextManager[None]:
        """Name a column in the errors that reading it raises."""
        return about(f"column {name}") if name else nullcontext()


class OpenFile(Protocol):
    """A file of one array or table, which is a `Stored`, or of many arrays by name."""

    @property
    def keys(self) -> list[str]:
        """The names of the arrays that hold fields, if it has them by name."""

    def select(self, field: Choice) -> Stored:
        """Give the array or table that holds a field."""


def as_number(mark: str | float) -> float:
    """Give a mark of missing values, which some writers give as text. Words mark nothing."""
    if isinstance(mark, str):
        return float(mark) if mark.lstrip("+-")[:1].isdigit() else math.nan
    return mark


def find(names: Sequence[str], field: Choice) -> str | None:
    """Find one of `names`: as it is, in another letter case, or without the groups that lead to it."""
    wanted = str(field).strip().lstrip("/")
    if wanted in names:
        return wanted
    alike = [name for name in names if name.upper() == wanted.upper()]
    ending = [name for name in names if name.upper().endswith(f"/{wanted.upper()}")]
    return next(iter(alike), ending[0] if len(ending) == 1 else None)


def choose(names: Sequence[str], field: Choice, what: str = "field") -> str:
    """Give one of `names`, by `find` or by its position. None means the first."""
    wanted = str(0 if field is None else field).strip()
    if (name := find(names, wanted)) is not None:
        return name
    if wanted.isdecimal() and int(wanted) < len(names):
        return names[int(wanted)]
    raise InputError(f"there is no {what} {wanted}; the file has {listed(names) or 'none'}")


def split_brackets(field: Choice) -> tuple[str, str | None]:
    """Split "name[within]"."""
    match = _BRACKETED.fullmatch(str(field).strip())
    return (match["name"], match["within"]) if match else (str(field).strip(), None)


def of_member(field: Choice, member: Choice) -> str:
    """Put positions before a choice: member 7 makes "[7,1]" of "1", and "Q[7]" of "Q". A minus stays."""
    sign = "-" * str(field).startswith("-")
    name, within = split_brackets(str(field).removeprefix(sign))
    if within is None and name.isdecimal():
        name, within = "", name
    array, _, positions = str(member).removesuffix("]").rpartition("[")
    return f"{sign}{name or array}[{positions}{'' if within is None else f',{within}'}]"


def choose_within(names: Sequence[str], field: Choice, what: str = "field") -> tuple[str, Choice]:
    """Give one of `names`, and the choice within it: that in brackets, or all of `field` for a lone name."""
    if field is not None and find(names, field) is None:
        name, within = split_brackets(field)
        if within is not None:
            return choose(names, name, what), within
        if len(names) == 1:
            return names[0], field
    return choose(names, field, what), None


def choose_plane(count: int, field: Choice, labels: Sequence[str] = ()) -> int:
    """Check a position along an axis, which may be given by its label. None means the first."""
    wanted = str(0 if field is None else field).strip()
    if wanted.isdecimal() and int(wanted) < count:
        return int(wanted)
    if labels:
        return labels.index(choose(labels, wanted))
    raise InputError(f"there is no field {wanted}; the file's are numbered from 0 to {count - 1}")


def choose_in_stack(lengths: Mapping[int, int], field: Choice, labels: Mapping[int, Sequence[str]]) -> int:
    """Count the planes along some axes, the last fastest, up to the one with a position on each: "Q,3"."""
    words = str(field).strip("[]() ").split(",")
    if len(words) == len(lengths):
        pairs = zip(lengths, words, strict=True)
        positions = [choose_plane(lengths[axis], word, labels.get(axis, ())) for axis, word in pairs]
        return int(np.ravel_multi_index(positions, [*lengths.values()]))
    if len(words) > 1 or (lengths and not words[0].isdecimal()):
        raise InputError(f"{field} gives {len(words)} positions, and the maps lie along {len(lengths)} axes")
    return choose_plane(math.prod(lengths.values()), words[0])


def split_choices(text: str) -> list[str]:
    """Split a list of choices at the commas that are outside brackets."""
    return [choice.strip() for choice in re.split(r",(?![^\[]*\])", text)]
