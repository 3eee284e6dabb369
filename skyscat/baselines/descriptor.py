"""What the baseline descriptors share: their checks, and going through a batch."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Arrays, Shape, as_numpy, is_tensor, like, moved, refuse_tensor
from skyscat.baselines.members import Group, groups, members
from skyscat.baselines.statistics import Settings, Statistics, pairs_in
from skyscat.baselines.support import support_of
from skyscat.errors import InputError, check_choice
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.maps.pairs import Pair
from skyscat.results.descriptor import Descriptor, Spins
from skyscat.results.features import Features, FeatureTable, eroded_fractions
from skyscat.results.result import NO_CHANNELS
from skyscat.sphere import healpix
from skyscat.work import memory

Measured = TypeVar("Measured", bound=Statistics)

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


class Found(NamedTuple):
    """The `arrays` of one `pair` of channels, and their `rows` among the cells of all members of a batch."""

    rows: int | slice | list[int]
    pair: Pair
    arrays: Arrays


class Baseline(Descriptor[Measured]):
    """A descriptor whose `result` is a kind of `Statistics`."""

    result: type[Measured]
    differentiable = False  # whether `_measurements` takes tensors

    def settings(self, grid: Grid, cells: int | None = None, spins: Spins | None = None) -> Settings:
        """Check the parameters, and resolve their defaults."""
        check_choice("amplitude", self.amplitude, (True, False))
        settings = self._settings(grid, self.check_cells(cells), spins or {"": 0})
        return settings | ({"amplitude": True} if self.amplitude else {})

    def measure(self, field: Field) -> Measured:
        """Measure a field that has been checked."""
        return self._measured(field, self.settings(field.grid, None, field.spins))

    def table(self, grid: Grid, cells: int | None = None, spins: Spins | None = None) -> FeatureTable:
        """Check the parameters, and say what features the fields on a grid have, or each of their cells."""
        return self.result.unmeasured(self.settings(grid, cells, spins) | {"cells": None}).table()

    def describe(self, field: Field, cells: int | None = None) -> Features:
        """Give the features of `table`. With `cells`, the last leading axis is that of the cells."""
        settings = self.settings(field.grid, cells, field.spins)
        field = field.detached().whole().nested()
        result = self._gathered(field, settings, cells) if cells else self._measured(field, settings)
        scales = len(result.lengths)
        footprints = np.broadcast_to(field.footprint, (*field.batch_shape, *field.grid.shape))
        rows = healpix.count(cells) if cells else 1
        fractions = eroded_fractions(footprints, rows, scales, len(field.batch_shape))
        return Features(result.features(), fractions.reshape(*result.batch_shape, scales))

    @abstractmethod
    def _settings(self, grid: Grid, cells: int | None, spins: Spins) -> Settings:
        """Give the settings but for `amplitude`."""

    @abstractmethod
    def _measurements(self, field: Field, settings: Settings, cells: int | None) -> Iterator[Found]:
        """Go through the members of a batch that have any structure. Arrays are in the fields' units."""

    def _measured(self, field: Field, settings: Settings, cells: int | None = None) -> Measured:
        """Measure a batch, and refuse it if all its members are blank."""
        if not self.differentiable:
            refuse_tensor(*field.tensors)
        result = self._gathered(field, settings, cells)
        if np.isnan(as_numpy(result.deviation)).all():
            if not field.gathered().footprint.any():
                raise InputError("the field has no pixels left: all are masked or missing")
            raise InputError("the field is constant, or has too few pixels left to show any structure")
        return result._changed(lambda _, array: moved(array, field.tensors[0])) if field.tensors else result

    def _gathered(self, field: Field, settings: Settings, cells: int | None) -> Measured:
        """Measure the members of a batch. One that has no structure stays blank."""
        if "pairs" in settings:
            settings = settings | {"units": list(field.units.values())}
        elif unit := field.scalar.unit:
            settings = settings | {"unit": unit}
        leading = field.batch_shape
        if cells:
            leading += (healpix.count(cells),)
            each = sum(array.nbytes for array in self.result.blank(settings).values())
            memory.require(each * math.prod(leading), "the result", "choose fewer `cells=`")
        arrays = self.result.blank(settings, (math.prod(leading),))
        if field.tensors:
            model, diagnostics = field.tensors[0].cpu(), self.result.DIAGNOSTICS
            arrays = {name: a if name in diagnostics else like(a, model) for name, a in arrays.items()}
        pairs = pairs_in(settings)
        for rows, pair, found in self._measurements(field, settings, cells):
            index = (rows, pairs.index(pair)) if "pairs" in settings else rows
            for name, array in arrays.items():
                if not is_tensor(found[name]) and np.iscomplexobj(found[name]):
                    array = arrays[name] = array.astype(complex, copy=False)
                array[index] = like(found[name], array)
        shaped = {name: array.reshape(leading + array.shape[1:]) for name, array in arrays.items()}
        return self.result.assembled(shaped, settings)


class FlatBaseline(Baseline[Measured]):
    """A baseline of one scalar image or cube. Channels get the features of each alone, side by side."""

    geometry = "2d"
    periodic: bool

    def table(self, grid: Grid, cells: int | None = None, spins: Spins | None = None) -> FeatureTable:
        """Check the parameters, and say what features the fields on a grid have."""
        blank = self.result.unmeasured(self.settings(grid, cells, spins))
        if spins and len(spins) > 1:
            return FeatureTable.joined([blank.table((name, name)) for name in spins])
        return blank.table()

    def describe(self, field: Field, cells: int | None = None) -> Features:
        """Give the features of `table`."""
        if len(field.channels) == 1:
            return super().describe(field, cells)
        each = [self.describe(Field(field.grid, (channel,)), cells) for channel in field.channels]
        values, shares = (np.broadcast_arrays(*parts) for parts in zip(*each, strict=True))
        return Features(np.concatenate(values, axis=-1), np.min(shares, axis=0))

    @abstractmethod
    def _resolve(self, shape: Shape) -> Settings:
        """Give the settings that are the descriptor's own."""

    @abstractmethod
    def _measure(self, group: Group, settings: Settings) -> Arrays:
        """Give the arrays of the result, in the fields' units. Each broadcasts to a first axis of fields."""

    def _settings(self, grid: Grid, cells: int | None, spins: Spins) -> Settings:
        check_choice("periodic", self.periodic, (True, False))
        if any(spins.values()):
            raise InputError(f"{self.result.kind} takes scalar fields, not Q and U; use scatcov")
        if min(grid.shape) < _SHORTEST_SIDE:
            raise InputError(
                f"a field of shape {grid.shape} is too small: each side needs {_SHORTEST_SIDE} pixels"
            )
        return {"shape": list(grid.shape), "periodic": bool(self.periodic)} | self._resolve(grid.shape)

    def _measurements(self, field: Field, settings: Settings, cells: int | None) -> Iterator[Found]:
        support = partial(support_of, field.grid.shape, self.periodic, field.scalar.is_window)
        for rows, group in groups(members(field, field.batch_shape), support):
            moments = {"S0": group.mean, "deviation": group.deviation}
            yield Found(rows, NO_CHANNELS, moments | self._measure(group, settings))
