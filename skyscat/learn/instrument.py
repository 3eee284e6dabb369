"""The instrument of a training: the range of each nuisance, and the copies of a map that cover them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from numpy.random import Generator

from skyscat.arrays import Json
from skyscat.errors import check_choice
from skyscat.learn.nuisances import NUISANCES, Distance, Noise, Nuisance, Range
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.work.digests import digest


@dataclass(frozen=True, eq=False)
class Instrument:
    """What the training gives its maps of each of the `NUISANCES`. If `exact`, nothing more is tolerated."""

    nuisances: tuple[Nuisance, ...] = tuple(kind() for kind in NUISANCES)
    exact: bool = True

    @classmethod
    def of(cls, parameters: Json, grid: Grid, nest: bool | None, units: Iterable[str | None] = ()) -> Self:
        """Check those of a model's `parameters` that name a nuisance, and "exact". `units` are the maps'."""
        check_choice("exact", exact := parameters["exact"], (True, False))
        unit = " and ".join(sorted({*filter(None, units)})) or None  # nothing converts to two at once
        return cls(tuple(kind.of(parameters.get(kind.name), grid, nest, unit) for kind in NUISANCES), exact)

    @property
    def stated(self) -> dict[str, Range]:
        """The model's parameters as plain numbers, with None for a map."""
        return {each.name: each.stated for each in self.nuisances if not isinstance(each, Distance)}

    @property
    def noise(self) -> Noise:
        """The nuisance that ties a model to the unit of its maps."""
        return next(nuisance for nuisance in self.nuisances if isinstance(nuisance, Noise))

    @property
    def copies(self) -> int:
        """The number of times that each training map is measured."""
        return math.prod(nuisance.intervals for nuisance in self.nuisances)

    @property
    def changes_maps(self) -> bool:
        """Whether the training maps are given any nuisance."""
        return any(nuisance.high for nuisance in self.nuisances)

    @property
    def ranged(self) -> bool:
        """Whether the copies of a map differ."""
        return any(nuisance.low < nuisance.high for nuisance in self.nuisances)

    def key(self) -> str:
        """Give a digest of it."""
        return digest(self.exact, *(value for each in self.nuisances for value in vars(each).values()))

    def applied(self, field: Field, amounts: Sequence[float], random: Generator) -> Field:
        """Give a field an amount of each nuisance."""
        for nuisance, amount in zip(self.nuisances, amounts, strict=True):
            field = nuisance.applied(field, [amount] * len(field.channels), random)
        return field

    def copied(
        self, field: Field, draws: Generator, random: Generator, done: tuple[float, ...] = ()
    ) -> Iterator[tuple[Field, tuple[float, ...]]]:
        """Yield a copy of a field for each combination of intervals, and its amounts, which `draws` gives.

        The field has the amounts `done` of the first nuisances, so its copies share that work.
        """
        if len(done) == len(self.nuisances):
            yield field, done
            return
        nuisance = self.nuisances[len(done)]
        for amount in nuisance.drawn(draws):
            changed = nuisance.applied(field, [amount] * len(field.channels), random)
            yield from self.copied(changed, draws, random, (*done, amount))
