"""What the baseline descriptors share: their checks, and going through a batch."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Arrays, Shape, as_numpy, is_tensor, like, moved, refuse_tensor
from skyscat.baselines.members import Group, groups, members
from skyscat.baselines.statistics import Settings, Statistics
from skyscat.baselines.support import MOST_REMEMBERED_PIXELS, latest_support, remembered_support, support_of
from skyscat.errors import InputError, check_choice
from skyscat.maps.combining import nested_with_tensors
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.results.descriptor import Descriptor, Spins
from skyscat.results.features import Features, FeatureTable, eroded_fractions
from skyscat.sphere import healpix

Measured = TypeVar("Measured", bound=Statistics)
Found: TypeAlias = tuple[
    list[int] | tuple[int, int], Arrays
]  # an index into a flat batch, and what goes there

_SHORTEST_SIDE = 4  # pixels: two periods of the shortest wave


def check_increasing(
    name: str, values: ArrayLike, least: float, most: float, longest: int = 256
) -> list[float]:
    """Return two or more increasing numbers within a range, as a list."""
    try:
        array = np.asarray(values, float)
    except (TypeError, ValueError):
        array = np.empty(0)
    sized = array.ndim == 1 and 2 <= len(array) <= longest
    if not (sized and least <= array[0] and array[-1] <= most and (array[1:] > array[:-1]).all()):
        count = "2" if longest == 2 else f"2 to {longest}"
        raise InputError(f"{name} must be {count} increasing numbers from {least:g} to {most:g}")
    return [float(value) for value in array]


class Baseline(Descriptor[Measured]):
    """A descriptor of one scalar field, whose `result` is a kind of `Statistics`."""

    geometry = "2d"
    result: type[Measured]
    periodic: bool
    differentiable = False  # whether `_measure` takes tensors

    def settings(self, shape: Shape) -> Settings:
        """Check the parameters, and resolve their defaults for fields of that shape."""
        check_choice("periodic", self.periodic, (True, False))
        check_choice("amplitude", self.amplitude, (True, False))
        if min(shape) < _SHORTEST_SIDE:
            raise InputError(
                f"a field of shape {shape} is too small: each side needs {_SHORTEST_SIDE} pixels"
            )
        shared: Settings = {"shape": list(shape), "periodic": bool(self.periodic)}
        return shared | self._resolve(shape) | ({"amplitude": True} if self.amplitude else {})

    def measure(self, field: Field) -> Measured:
        """Measure a field that has been checked."""
        return self._measured(field, self.settings(field.grid.shape))

    def table(self, grid: Grid, cells: int | None = None, spins: Spins | None = None) -> FeatureTable:
        """Check the parameters, and say what features the fields on a grid have, or each of their cells."""
        if cells := self.check_cells(cells):
            if healpix.count(cells) >= grid.shape[0]:
                raise InputError(f"cells of nside {cells} must be larger than the pixels")
            if healpix.count(cells) * grid.shape[0] > MOST_REMEMBERED_PIXELS:
                advice = "use fewer cells or a lower nside"
                raise InputError(f"{self.result.kind} transforms the whole sky for each cell; {advice}")
        spins = spins or {"": 0}
        settings = self.settings(grid.shape) | self._pairs(spins)
        blank = self.result.assembled(self.result.blank(settings), settings)
        if self._takes_apart(spins):
            return FeatureTable.joined([blank.table((name, name)) for name in spins])
        return blank.table()

    def describe(self, field: Field, cells: int | None = None) -> Features:
        """Give the features of `table`. With `cells`, the last leading axis is that of the cells."""
        field = field.detached().whole().nested()
        if self._takes_apart(field.spins):
            each = [self.describe(Field(field.grid, (channel,)), cells) for channel in field.channels]
            values, shares = (np.broadcast_arrays(*parts) for parts in zip(*each, strict=True))
            return Features(np.concatenate(values, axis=-1), np.min(shares, axis=0))
        settings = self.settings(field.grid.shape)
        if cells:
            self.table(field.grid, cells, field.spins)  # which refuses too many
        result = self._gathered(field, settings, cells) if cells else self._measured(field, settings)
        scales = len(result.lengths)
        footprints = np.broadcast_to(field.footprint, (*field.batch_shape, *field.grid.shape))
        rows = healpix.count(cells) if cells else 1
        fractions = eroded_fractions(footprints, rows, scales, len(field.batch_shape))
        return Features(result.features(), fractions.reshape(*result.batch_shape, scales))

    @abstractmethod
    def _resolve(self, shape: Shape) -> Settings:
        """Give the settings that are the descriptor's own."""

    @abstractmethod
    def _measure(self, group: Group, settings: Settings) -> Arrays:
        """Give the arrays of the result, in the fields' units. Each broadcasts to a first axis of fields."""

    def _pairs(self, spins: Spins) -> Settings:
        """Give the setting that lists the pairs of channels, or none for one scalar."""
        return {}

    def _takes_apart(self, spins: Spins) -> bool:
        """Tell whether there are several channels, whose features are those of each alone, side by side."""
        if self._pairs(spins):
            return False
        if any(spins.values()):
            raise InputError(f"{self.result.kind} takes scalar fields, not Q and U; use scatcov")
        return len(spins) > 1

    def _measured(self, field: Field, settings: Settings) -> Measured:
        if not self.differentiable:
            refuse_tensor(*field.tensors)
        result = self._gathered(nested_with_tensors(field.whole()), settings, None)
        if np.isnan(as_numpy(result.deviation)).all():
            if not field.footprint.any():
                raise InputError("the field has no pixels left: all are masked or missing")
            raise InputError("the field is constant, so it has no structure to describe")
        return result._changed(lambda _, array: moved(array, field.tensors[0])) if field.tensors else result

    def _gathered(self, field: Field, settings: Settings, cells: int | None) -> Measured:
        """Measure the members of a batch. One that has no structure stays blank."""
        if pairs := self._pairs(field.spins):
            settings = settings | pairs | {"units": list(field.units.values())}
        elif unit := field.scalar.unit:
            settings = settings | {"unit": unit}
        leading = (*field.batch_shape, healpix.count(cells)) if cells else field.batch_shape
        arrays = self.result.blank(settings, (math.prod(leading),))
        if field.tensors:
            model, diagnostics = field.tensors[0].cpu(), self.result.DIAGNOSTICS
            arrays = {name: a if name in diagnostics else like(a, model) for name, a in arrays.items()}
        for index, found in self._measurements(field, settings, cells):
            for name, array in arrays.items():
                if not is_tensor(found[name]) and np.iscomplexobj(found[name]):
                    array = arrays[name] = array.astype(complex, copy=False)
                array[index] = like(found[name], array)
        shaped = {name: array.reshape(leading + array.shape[1:]) for name, array in arrays.items()}
        return self.result.assembled(shaped, settings)

    def _measurements(self, field: Field, settings: Settings, cells: int | None) -> Iterator[Found]:
        """Go through the scalars of a batch, group by group."""
        flat = partial(support_of, is_window=field.scalar.is_window)
        supports = remembered_support if cells else latest_support if self.geometry == "healpix" else flat
        support = partial(supports, field.grid.shape, settings["periodic"])
        for places, group in groups(members(field, field.batch_shape, cells), support):
            yield places, {"S0": group.mean, "deviation": group.deviation} | self._measure(group, settings)
