"""`Result`: labelled arrays that stack, index, do arithmetic, and go to files and back."""

import dataclasses
import itertools
import math
import operator
import pkgutil
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

import numpy as np

from skyscat.arrays import Array, Arrays, Json, PathLike, as_numpy, is_complex, like, namespace
from skyscat.errors import InputError, remark
from skyscat.io import netcdf
from skyscat.maps.pairs import Pair
from skyscat.maps.units import unit_factor
from skyscat.results.panels import Panel
from skyscat.results.record import Record
from skyscat.results.vector import DataVectors

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

Operation: TypeAlias = Callable[[Any, Any], Array]
NO_CHANNELS: Pair = ("", "")  # the one pair of a field that has no channels

# The function that makes each kind of result again from its arrays and its attributes, among which are the
# coordinates that hold text. It is imported on use, since some need the kernels.
CONTENTS = {
    "scattering covariances": "skyscat.scattering.coefficients:Coefficients._restored",
    "scattering covariances of channels": "skyscat.scattering.channels:ChannelCoefficients._restored",
    "baseline statistics": "skyscat.baselines.statistics:Statistics._restored",
}


def _arithmetic(operation: Operation, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Result", other: object) -> "Result":
        apply: Operation = (lambda a, b: operation(b, a)) if reflected else operation
        if isinstance(other, Number):
            return self._changed(lambda _, array: apply(array, other))
        if type(other) is not type(self):
            return NotImplemented
        assert isinstance(other, Result)
        self._check_like(other, in_product=operation in (operator.mul, operator.truediv))
        return self._combined(other, apply)

    return method


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(DataVectors):
    """What a descriptor measured in a field, or in a batch of fields.

    Indexing selects along the batch axes. Arithmetic with a number or with a like result acts on every
    statistic.

    Attributes
    ----------
    resamples
        The jackknife's estimates, along one more leading axis, or None. Their squared departures
        from this result sum to the variance.
    inputs
        The record of the files that were measured, or None.

    """

    resamples: Self | None = None
    inputs: Json | None = None

    CONTENT: ClassVar[str]  # its key in `CONTENTS`
    __array_ufunc__ = None  # so that a NumPy number on the left defers to this class

    @property
    @abstractmethod
    def unit(self) -> str | None:
        """The unit of the field, or None if it is not stated or has been divided out."""

    @abstractmethod
    def panels(self) -> list[Panel]:
        """Say what `plot` draws."""

    @abstractmethod
    def _caption(self) -> list[str]:
        """Give the phrases of a figure's title."""

    @abstractmethod
    def _check_like(self, other: Self, *, in_product: bool = False) -> None:
        """Refuse a result whose entries mean other things, or whose unit `_check_unit` refuses."""

    @abstractmethod
    def _attributes(self) -> Json:
        """Give what is needed beside the arrays, to make this result again."""

    def by_pair(self) -> Mapping[Pair, Self]:
        """Give the result of each pair of channels. One without channels gives itself."""
        return {NO_CHANNELS: self}

    @property
    def errors(self) -> Self | None:
        """The jackknife's standard errors, or None. Real and imaginary parts each have their own."""
        if (resamples := self.resamples) is None:
            return None
        departures = {name: resamples.arrays[name] - array for name, array in self.statistics.items()}
        errors = {name: _by_part(lambda d: np.sqrt((d * d).sum(axis=0)), a) for name, a in departures.items()}
        return self._with(errors, resamples=None)

    def mean(self, axis: int | str = 0) -> Self:
        """Average over a batch axis, given by its position or its name."""
        return self._reduced(axis, lambda array, axis: array.mean(axis=axis))

    def std(self, axis: int | str = 0, ddof: int = 1) -> Self:
        """Give the standard deviation over a batch axis. Real and imaginary parts each have their own."""

        def deviation(array: Array, axis: int) -> Array:
            return _by_part(lambda part: namespace(part).std(part, axis=axis, correction=ddof), array)

        return self._reduced(axis, deviation)

    @classmethod
    def stack(cls, parts: Sequence[Self], names: Sequence[str] | None = None, *, axis: str = "") -> Self:
        """Join like results along a new first axis.

        Parameters
        ----------
        parts
            Results of one descriptor, one batch shape and one unit.
        names
            A label for each of them.
        axis
            The name of the new axis.

        """
        parts = list(parts)
        if not parts or len({(type(part), part._leading_shape) for part in parts}) > 1:
            raise InputError("to be stacked, results must exist, and have one descriptor and one batch shape")
        if names is not None and len(names) != len(parts):
            raise InputError(f"there are {len(parts)} results and {len(names)} names")
        return parts[0]._stacked(parts[1:], names, axis)

    def numpy(self) -> Self:
        """Give the statistics as NumPy arrays, without gradients."""
        return self._changed(lambda _, array: as_numpy(array))

    def to_arrays(self) -> Arrays:
        """Give everything as plain numeric arrays; "header" holds the bytes of a JSON text."""
        return self._record().to_arrays(self.CONTENT, self.coordinates)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """Undo `to_arrays`."""
        return cls._from_record(Record.from_arrays(arrays))

    def to_xarray(self) -> "xr.Dataset":
        """Give a labelled dataset, with real and imaginary parts apart: what `save` writes."""
        import xarray as xr

        return xr.Dataset(*self.contents())

    def contents(self) -> netcdf.Contents:
        """Give the variables, coordinates and attributes of `to_xarray`, without importing xarray."""
        return self._record().to_netcdf(self.CONTENT, self.coordinates, self.dims)

    @classmethod
    def from_xarray(cls, dataset: "xr.Dataset") -> Self:
        """Undo `to_xarray`."""
        return cls._from_record(Record.from_netcdf(dataset))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a netCDF file, which `skyscat.load` and xarray read."""
        netcdf.write_dataset(path, self.contents(), overwrite=overwrite)

    def plot(
        self,
        path: PathLike | None = None,
        *,
        label: str = "",
        others: Mapping[str, Self] | None = None,
        band: Self | Mapping[str, Self] | None = None,
        overwrite: bool = False,
    ) -> "Figure":
        """Draw the statistics against scale, with their errors.

        Parameters
        ----------
        path
            Where to save the figure. Without one, pyplot can show it.
        label
            The name of this result in the legend.
        others
            More results to draw over it, by label. They may differ in nside and unit.
        band
            The result of a batch of simulations, whose central 68% and 95% are shaded; or a
            dict of such batches, by the label of the result that each goes with.
        overwrite
            Replace an existing file.

        Returns
        -------
        Figure
            Scales and panels that have nothing to show are left out.

        """
        from skyscat.report import curves, figures

        results, bands = curves.overlaid(self, label, others, band)
        return figures.deliver(
            lambda fig: curves.draw_results(fig, results, bands), path, overwrite=overwrite
        )

    def __getitem__(self, index: object) -> Self:
        index = index if isinstance(index, tuple) else (index,)
        if any(isinstance(item, str) for item in index):
            raise InputError("this result has no channels to choose by name; a dict of fields gives them")
        count = len(self.batch_shape)
        arrays = {name: a[(*index, *[slice(None)] * (a.ndim - count))] for name, a in self.arrays.items()}
        resamples = None if self.resamples is None else self.resamples[(slice(None), *index)]

        # Labels follow only an index that drops or slices each axis where it stands.
        kept = [not isinstance(i, int | np.integer) for i in index] + [True] * (count - len(index))
        dropped = next(iter(self.arrays.values())).ndim - next(iter(arrays.values())).ndim
        in_place = len(kept) == count == sum(kept) + dropped and all(i is not None for i in index)
        axis_names = names = None
        if in_place and self.axis_names:
            axis_names = tuple(itertools.compress(self.axis_names, kept)) or None
        if in_place and self.names and kept[0]:
            names = tuple(np.array(self.names)[index[0] if index else ...].tolist())
        return self._with(arrays, names=names, axis_names=axis_names, resamples=resamples)

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError("the result of a single field has no batch to go through")
        return self.batch_shape[0]

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return True  # or Python would ask for a length

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __rsub__ = _arithmetic(operator.sub, reflected=True)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, reflected=True)
    __pow__ = _arithmetic(operator.pow)

    def __neg__(self) -> Self:
        return self._changed(lambda _, array: -array)

    def __abs__(self) -> Self:
        return self._changed(lambda _, array: abs(array))

    def _series(self) -> Mapping[str, "Result"]:
        """Give what gets a colour of its own in a figure, by label."""
        return {"": self}

    def _with(self, arrays: Arrays, **labels: object) -> Self:
        """Replace some arrays and some other attributes."""
        return dataclasses.replace(self, **(arrays | labels))  # type: ignore[arg-type]

    def _with_arrays_of(self, others: Sequence[Self]) -> Self:
        """Drop the optional arrays that any of the `others` lacks."""
        lacking = [name for name in self.arrays if any(name not in other.arrays for other in others)]
        return self._with({}, **dict.fromkeys(lacking)) if lacking else self

    def _labelled(self, resamples: Self | None, **labels: object) -> Self:
        """Give a result that was `_restored` the attributes that every result has."""
        return self._with({}, resamples=resamples, **labels)

    def _stacked(self, others: Sequence[Self], names: Sequence[str] | None, axis: str) -> Self:
        parts = [self, *others]
        stated = next((part for part in parts if part.unit), self)
        for part in parts:
            stated._check_like(part)
        first = self._with_arrays_of(others)
        arrays = {
            name: namespace(a).stack([p.arrays[name] for p in parts]) for name, a in first.arrays.items()
        }
        axes = (axis or "batch", *self.batch_axes) if axis or self.axis_names else None
        if axes and len({*axes, *self._place_axes}) < len(axes) + len(self._place_axes):
            raise InputError(f"the results already have an axis named {axes[0]}; choose another with `axis=`")
        labels = {"names": None if names is None else tuple(map(str, names)), "axis_names": axes}
        shared = self._shared(parts)
        return first._with(arrays, **labels, **shared, resamples=_stacked_resamples(parts), inputs=None)

    def _shared(self, parts: Sequence[Self]) -> dict[str, object]:
        """Give the attributes of a stack of `parts` that are not simply those of the first."""
        return {}

    def _record(self) -> Record:
        resamples = {} if self.resamples is None else self.resamples.arrays
        labels = {"names": self.names, "axis_names": self.axis_names, "inputs": self.inputs}
        return Record(self.numpy().arrays, resamples, self._attributes() | labels)

    @classmethod
    def _from_record(cls, record: Record) -> Self:
        attributes = record.attributes
        labels = {key: tuple(attributes[key]) for key in ("names", "axis_names") if attributes.get(key)}
        restore = pkgutil.resolve_name(CONTENTS[attributes["skyscat_content"]])
        resamples = restore(record.resamples, attributes) if record.resamples else None
        result: Self = restore(record.arrays, attributes)
        return result._labelled(resamples, **labels, inputs=attributes.get("inputs"))

    def _changed(self, change: Callable[[str, Array], Array], **labels: object) -> Self:
        """Replace each statistic, here and in the resamples, by ``change(name, array)``."""
        measured = {name: a for name, a in self.arrays.items() if name not in self.DIAGNOSTICS}
        with np.errstate(divide="ignore", invalid="ignore"):
            arrays = {name: change(name, a) for name, a in measured.items()}
        resamples = None if self.resamples is None else self.resamples._changed(change, **labels)
        return self._with(arrays, **labels, resamples=resamples)

    def _reduced(self, axis: int | str, reduce: Callable[[Array, int], Array]) -> Self:
        axes = self.batch_axes
        if axis not in (*axes, *range(-len(axes), len(axes))):
            raise InputError(f"{axis!r} is not among the batch axes {axes}")
        position = axes.index(axis) if isinstance(axis, str) else axis % len(axes)
        arrays = {name: array.mean(axis=position) for name, array in self.arrays.items()}
        arrays |= {name: reduce(array, position) for name, array in self.statistics.items()}
        left = self.axis_names and axes[:position] + axes[position + 1 :]
        return self._with(
            arrays, names=self.names if position else None, axis_names=left or None, resamples=None
        )

    def _check_unit(self, other: Self, *, in_product: bool = False) -> None:
        """Refuse to mix units. Only those of two different kinds can be multiplied or divided."""
        factor = unit_factor(other.unit, self.unit)
        if not (in_product if factor is None else math.isclose(factor, 1)):
            advice = "convert the maps to one unit, or normalise the results"
            raise InputError(f"the results are in {self.unit} and in {other.unit}; {advice}")

    def _combined(self, other: Self, apply: Operation) -> Self:
        """Apply an operation to two results, and to their resamples if those leave out the same regions."""
        arrays = {}
        with np.errstate(divide="ignore", invalid="ignore"):
            for name, mine in self._with_arrays_of([other]).arrays.items():
                theirs = other.arrays[name]
                combine = np.minimum if name in self.DIAGNOSTICS else apply
                arrays[name] = combine(like(mine, theirs), like(theirs, mine))
        larger = max(self, other, key=lambda result: math.prod(result._leading_shape))
        pair = self._paired_resamples(other)
        resamples = None if pair is None else pair[0]._combined(pair[1], apply)
        return larger._with_arrays_of([self, other])._with(arrays, resamples=resamples, inputs=None)

    def _paired_resamples(self, other: Self) -> tuple[Self, Self] | None:
        """Give the resamples of two results, ready to broadcast, if they are of the same regions."""
        mine, theirs = self.resamples, other.resamples
        if mine is None or theirs is None:
            return None
        if not self._same_patches(other):
            remark("the two jackknives have unlike patches, so no errors result; give both one mask")
            return None
        most = max(len(mine.batch_shape), len(theirs.batch_shape))
        count = min(len(mine), len(theirs))  # a stack may have padded either
        first, second = (r[(slice(count), *[None] * (most - len(r.batch_shape)))] for r in (mine, theirs))
        return first, second

    def _same_patches(self, other: Self) -> bool:
        """Tell whether a jackknife cuts the fields of two like results in the same way."""
        return True


def _by_part(function: Callable[[Array], Array], array: Array) -> Array:
    return function(array.real) + 1j * function(array.imag) if is_complex(array) else function(array)


def _stacked_resamples(parts: Sequence[Result]) -> Result | None:
    """Stack the resamples. Fewer regions are made up by copies of the estimate, which add no variance."""
    each = [part.resamples for part in parts if part.resamples is not None]
    if len(each) < len(parts):
        return None
    most = max(map(len, each))
    arrays = {}
    for name in each[0].arrays:
        estimates = np.stack([part.arrays[name] for part in parts])
        arrays[name] = np.repeat(estimates[None], most, axis=0)
        for position, resamples in enumerate(each):
            arrays[name][: len(resamples), position] = resamples.arrays[name]
    return each[0]._with(arrays)
