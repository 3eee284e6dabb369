"""What the baseline descriptors share: standardising fields, and grouping those that have one mask."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from cachetools import LRUCache
from numpy.typing import ArrayLike

from skyscat.arrays import Array, Arrays, Shape, refuse_tensor, same
from skyscat.baselines.statistics import Settings, Statistics
from skyscat.baselines.support import Support
from skyscat.errors import InputError, check_choice
from skyscat.maps.fields import Field, Grid
from skyscat.maps.missing import is_missing
from skyscat.results.descriptor import Descriptor, Features, FeatureTable, Spins, eroded_fractions
from skyscat.sphere import healpix
from skyscat.work.runner import digest

Measured = TypeVar("Measured", bound=Statistics)

LEAST_SIDE = 4
MOST_CELL_PIXELS = 2**26  # cells times pixels: each cell's spectrum takes a transform of the whole sky
_GROUP_PIXELS = 2**16  # small fields go together, to spread the cost of a call
_CACHED_PIXELS = 2**21

# A cell's support keeps its coupling matrix, which costs far more than a spectrum.
_cell_supports: LRUCache[str, Support] = LRUCache(MOST_CELL_PIXELS, lambda support: support.shape[0])


class Group(NamedTuple):
    """Fields ``[field, ...]`` of zero mean and unit deviation, zero where missing; and what they had."""

    values: Array
    mean: Array
    deviation: Array
    support: Support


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

    def settings(self, shape: Shape) -> Settings:
        """Check the parameters, and resolve their defaults for fields of that shape."""
        check_choice("periodic", self.periodic, (True, False))
        if min(shape) < LEAST_SIDE:
            raise InputError(f"a field of shape {shape} is too small: each side needs {LEAST_SIDE} pixels")
        return {"shape": list(shape), "periodic": bool(self.periodic)} | self._resolve(shape)

    def measure(self, field: Field) -> Measured:
        """Measure a field that has been checked."""
        return self._measured(field, self.settings(field.grid.shape))

    def table(self, grid: Grid, cells: int | None = None, spins: Spins | None = None) -> FeatureTable:
        """Check the parameters, and say what features the fields on a grid have, or each of their cells."""
        if cells := self.check_cells(cells):
            if healpix.count(cells) >= grid.shape[0]:
                raise InputError(f"cells of nside {cells} must be larger than the pixels")
            if healpix.count(cells) * grid.shape[0] > MOST_CELL_PIXELS:
                advice = "use fewer cells or a lower nside"
                raise InputError(f"{self.result.kind} transforms the whole sky for each cell; {advice}")
        return self.result.blank(self.settings(grid.shape)).table()

    def describe(self, field: Field, cells: int | None = None) -> Features:
        """Give the features of `table`. With `cells`, the last leading axis is that of the cells."""
        field = field.whole().nested()
        settings = self.settings(field.grid.shape)
        if cells:
            self.table(field.grid, cells)  # which refuses too many
            rows = healpix.count(cells)
            pieces = (piece for member in _members(field) for piece in _by_cell(*member, rows))
            result = self._gathered(pieces, (*field.batch_shape, rows), settings, cell_support)
        else:
            result = self._measured(field, settings)
        return Features(result.features(), sky_fractions(field, cells, len(result.lengths[1])))

    @abstractmethod
    def _resolve(self, shape: Shape) -> Settings:
        """Give the settings that are the descriptor's own."""

    @abstractmethod
    def _measure(self, group: Group, settings: Settings) -> Arrays:
        """Give the arrays of the result, in the fields' units, each with a first axis of fields."""

    def _measured(self, field: Field, settings: Settings) -> Measured:
        field = field.whole().nested()
        channel = field.scalar
        for tensor in channel.tensors:
            refuse_tensor(tensor)
        if channel.unit:
            settings = settings | {"unit": channel.unit}
        result = self._gathered(_members(field), field.batch_shape, settings, _support)
        if np.isnan(result.arrays["deviation"]).all():
            if not field.footprint.any():
                raise InputError("the field has no pixels left: all are masked or missing")
            raise InputError("the field is constant, so it has no structure to describe")
        return result

    def _gathered(
        self,
        members: Iterable[tuple[Array, Array | None]],
        leading: Shape,
        settings: Settings,
        support_of: Callable[[Shape, Array | None, bool], Support],
    ) -> Measured:
        """Measure the members of a batch, group by group. One that has no structure stays blank."""
        arrays = self.result.blank(settings, (math.prod(leading),)).arrays
        for places, group in _groups(members, settings["periodic"], support_of):
            found = {"S0": group.mean, "deviation": group.deviation} | self._measure(group, settings)
            for name, array in found.items():
                if np.iscomplexobj(array):
                    arrays[name] = arrays[name].astype(complex, copy=False)
                arrays[name][places] = array
        return self.result({name: a.reshape(leading + a.shape[1:]) for name, a in arrays.items()}, settings)


def sky_fractions(field: Field, cells: int | None, scales: int) -> Array:
    """Give ``[..., scale]``: the share of each member of a batch, or of each of its cells, that is seen."""
    rows = healpix.count(cells) if cells else 1
    footprints = np.broadcast_to(field.footprint, (*field.batch_shape, *field.grid.shape))
    fractions = [eroded_fractions(footprints[i], rows, scales) for i in np.ndindex(field.batch_shape)]
    return np.reshape(fractions, (*field.batch_shape, *([rows] if cells else []), scales))


def _members(field: Field) -> Iterator[tuple[Array, Array | None]]:
    """Yield each member of a batch, and its weights: zero where missing, or None if all are one."""
    channel, shape = field.scalar, (*field.batch_shape, *field.grid.shape)
    values = np.broadcast_to(channel.components[0], shape)
    masks = None if channel.weights is None else np.broadcast_to(channel.weights, shape)
    for index in np.ndindex(field.batch_shape):
        missing = is_missing(values[index])
        if missing.any() or (masks is not None and masks[index].min() < 1):
            yield values[index], np.where(missing, 0, 1.0 if masks is None else masks[index]).astype(float)
        else:
            yield values[index], None


def _by_cell(values: Array, weights: Array | None, cells: int) -> Iterator[tuple[Array, Array]]:
    """Yield each cell as a sky that is masked everywhere else."""
    for pixels in np.split(np.arange(len(values)), cells):
        own = np.zeros(len(values))
        own[pixels] = 1 if weights is None else weights[pixels]
        yield values, own


def standardised_of(values: Array, weights: Array | None) -> tuple[Array, float, float] | None:
    """Give a field of zero mean and unit deviation, and those that it had. None if it has no structure."""
    known = values if weights is None else values[weights > 0]
    if not known.size:
        return None
    low, high = float(known.min()), float(known.max())
    if low == high:
        return None
    # In the range 0 to 1, neither the units nor the zero level cost precision.
    result = np.subtract(values if weights is None else np.where(weights > 0, values, low), low, dtype=float)
    result /= high - low
    mean = np.average(result, weights=weights)
    result -= mean
    deviation = math.sqrt(np.average(result * result, weights=weights))
    result /= deviation
    if weights is not None:
        result[weights == 0] = 0
    return result, low + mean * (high - low), deviation * (high - low)


@functools.lru_cache(maxsize=4)
def _unmasked(shape: Shape, periodic: bool) -> Support:
    return Support(shape, None, periodic)


def _support(shape: Shape, weights: Array | None, periodic: bool) -> Support:
    if weights is None and math.prod(shape) <= _CACHED_PIXELS:
        return _unmasked(shape, periodic)
    return Support(shape, weights, periodic)


def cell_support(shape: Shape, weights: Array | None, periodic: bool) -> Support:
    """Give a support that is kept for the next field with the same weights."""
    return _cell_supports.setdefault(digest(shape, weights), Support(shape, weights, periodic))


def _groups(
    members: Iterable[tuple[Array, Array | None]],
    periodic: bool,
    support_of: Callable[[Shape, Array | None, bool], Support],
) -> Iterator[tuple[list[int], Group]]:
    """Go through a batch in order, holding few fields at once. Yields each group with its places."""
    support = None
    waiting: dict[int, tuple[Array, float, float]] = {}

    def release() -> tuple[list[int], Group]:
        assert support is not None
        places = list(waiting)
        fields, means, deviations = zip(*map(waiting.pop, places), strict=True)
        stacked = np.stack(fields) if len(fields) > 1 else fields[0][None]
        return places, Group(stacked, np.array(means), np.array(deviations), support)

    for place, (values, weights) in enumerate(members):
        standardised = standardised_of(values, weights)
        if standardised is None:
            continue
        if support is None or not same(weights, support.weights):
            if waiting:
                yield release()
            support = support_of(values.shape, weights, periodic)
        waiting[place] = standardised
        if (len(waiting) + 1) * values.size > _GROUP_PIXELS:
            yield release()
    if waiting:
        yield release()
