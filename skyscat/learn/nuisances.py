"""The nuisances: what an instrument and its distance do to a map, which must not decide its label.

`NUISANCES` lists them. Each is given to the training maps if the model has a parameter of its name, is
tolerated beyond that, and is read from the maps that are judged.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar, Self, TypeAlias

import numpy as np
from numpy.random import Generator

from skyscat.arrays import Array, Json
from skyscat.errors import InputError, about, check_choice
from skyscat.learn.deviations import white_noise_of
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.maps.smoothing import smoothed, without_pits
from skyscat.maps.units import in_unit
from skyscat.maps.zooming import zoomed
from skyscat.simulate.depth import Depth, is_depth_map, noise_on
from skyscat.sphere import healpix
from skyscat.work.digests import digest

Range: TypeAlias = float | tuple[float, float] | None
NoiseLike: TypeAlias = "Range | Depth"

_MOST_INTERVALS = 4  # of a range: more gain under a point of accuracy


@dataclass(frozen=True, eq=False)
class Nuisance(ABC):
    """One effect of an instrument, of which the training maps get an *amount* from `low` to `high`.

    Amounts add in quadrature. A `deviation` is that of a map's channel.
    """

    name: ClassVar[str]  # of the models' parameter, and of the verdicts' column
    phrase: ClassVar[str]  # how a verdict words an amount
    power: ClassVar[float]  # of the amount, in which the features change about evenly
    further: ClassVar[float]  # the amount that a model tolerates beyond the training's, in units of `scale`
    tolerance: ClassVar[str]  # the same in words
    spread: ClassVar[float]  # the square of that amount is measured up to this share either side of it
    trial: ClassVar[float]  # the most that a comparison adds in its trial, in units of `scale`

    low: float = 0.0
    high: float = 0.0
    stated: Range = None  # the level or the range that the user gave, as plain numbers

    @classmethod
    def of(cls, given: NoiseLike, grid: Grid, nest: bool | None, unit: str | None) -> Self:
        """Check a model's parameter. `nest` is the ordering of a map that states none, `unit` the maps'."""
        with about(cls.name):
            stated = in_unit(given, unit)
        ends = np.ravel(0 if stated is None else stated).tolist()
        numbers = len(ends) in (1, 2) and all(isinstance(end, Real) for end in ends)
        if not numbers or not 0 <= ends[0] <= ends[-1] < math.inf:
            raise InputError(f"{cls.name} must be zero or more, or a range from low to high, not {given!r}")
        return cls(ends[0] / cls.size(grid), ends[-1] / cls.size(grid), stated)

    @staticmethod
    def size(grid: Grid) -> float:
        """Give an amount of 1 in the user's unit."""
        return 1.0

    @staticmethod
    def scale(deviation: float) -> float:
        """Give the amount that has the same effect on the features of any map."""
        return 1.0

    @property
    @abstractmethod
    def intervals(self) -> int:
        """How many parts the range is cut into. A training map is copied once for each."""

    @abstractmethod
    def applied(self, field: Field, amounts: Sequence[float], random: Generator) -> Field:
        """Give each channel of a field its amount. The field is NaN where it is masked."""

    @abstractmethod
    def readable(self, deviation: float) -> tuple[float, float]:
        """Give the least and the greatest amount that a model learns to read."""

    @abstractmethod
    def unit(self, grid: Grid) -> str:
        """Name the user's unit."""

    def tolerated(self, channel: Channel, grid: Grid, deviation: float) -> float:
        """Give the further amount that a model tolerates, unless it is exact."""
        return self.further * self.scale(deviation)

    def shown(self, amount: float, grid: Grid) -> float:
        """Give an amount as a verdict states it."""
        return amount * self.size(grid)

    def deserved(self, tolerated: float, amount: float, deviation: float) -> float:
        """Give what would be `tolerated` of a map, if it had no more of an `amount` than the training."""
        return tolerated

    def allowed(self, tolerated: float) -> tuple[float, float]:
        """Give the training's range, widened by the most that its alterations added."""
        margin = (1 + self.spread) * tolerated**2
        return math.sqrt(max(self.low**2 - margin, 0)), math.sqrt(self.high**2 + margin)

    def between(self, low: float, high: float, share: float) -> float:
        """Give the amount that lies a `share` of the way from `low` to `high`, as the features see it."""
        even = np.interp(share, (0, 1), (low**self.power, high**self.power))
        return float(np.clip(even ** (1 / self.power), low, high))

    def drawn(self, random: Generator) -> list[float]:
        """Draw an amount from each of the `intervals`."""
        shares = (np.arange(self.intervals) + random.random(self.intervals)) / self.intervals
        return [self.between(self.low, self.high, share) for share in shares]

    def level(self, amount: float, deviation: float) -> float:
        """Give the measure of an amount in which the features of all maps change alike, and evenly."""
        return float((amount / (self.scale(deviation) or 1)) ** self.power)

    def amount(self, level: float, deviation: float) -> float:
        """Undo `level`."""
        return float(level ** (1 / self.power) * self.scale(deviation))


class Beam(Nuisance):
    """Smoothing by a Gaussian. The amount is its FWHM in pixels."""

    name, phrase = "beam", "a beam of {amount} {unit}"
    power = 1.0
    further = 1.0  # a pixel window is 0.7, and a bilinear interpolation 1
    tolerance = "a pixel of further smoothing"
    spread, trial = 0.6, 2.0

    _READABLE = 3.5  # either side of the training's: a finer map should have been averaged down

    @classmethod
    def of(cls, given: NoiseLike, grid: Grid, nest: bool | None, unit: str | None) -> Self:
        return super().of(given, grid, nest, cls().unit(grid))

    @staticmethod
    def size(grid: Grid) -> float:
        """Give the size of a pixel in arcminutes, or off the sphere 1."""
        return math.degrees(healpix.resolution(grid.nside)) * 60 if grid.nside else 1.0

    @property
    def intervals(self) -> int:
        """One for each tolerated amount, give or take the rounding of a pixel's size."""
        count = math.ceil(round((self.high - self.low) / self.further, 1))
        return int(np.clip(count, 1, _MOST_INTERVALS))

    def applied(self, field: Field, amounts: Sequence[float], random: Generator) -> Field:
        """Smooth all channels alike. Only a beam that the user gave is worth a harmonic transform."""
        if not amounts[0]:
            return field
        return without_pits(smoothed(field, amounts[0], roughly=not self.high), field)

    def readable(self, deviation: float) -> tuple[float, float]:
        return max(self.low - self._READABLE, 0), self.high + self._READABLE

    def unit(self, grid: Grid) -> str:
        return "arcmin" if grid.nside else "pixels"


@dataclass(frozen=True, eq=False)
class Noise(Nuisance):
    """White noise. The amount is its rms in a pixel, in the map's unit.

    If it is uneven, `depth` is its deviation in each pixel over that rms. `pixels` are those of a depth
    that covers part of the sky.
    """

    name, phrase = "noise", "noise of {amount}"
    power = 0.5  # the first of it changes most
    further = 0.03
    tolerance = "noise of 3% of a map's deviation, and 10% in the noise it holds"
    spread, trial = 0.8, 0.1

    _TOLERATED_FACTOR = 1.1  # on the noise that a map holds
    _READABLE = 0.25  # of a map's deviation
    _READABLE_FACTORS = 0.5, 1.5  # on the noise of the training

    depth: Array | None = None
    pixels: Array | None = None

    @classmethod
    def of(cls, given: NoiseLike, grid: Grid, nest: bool | None, unit: str | None) -> Self:
        """Check a level, a range, or a map of the deviation in each pixel."""
        if not is_depth_map(given):
            return super().of(given, grid, nest, unit)
        with about("the map of noise"):
            deviations, pixels = noise_on(grid, given, nest, unit)
        rms = math.sqrt(np.nanmean(deviations**2))
        return cls(rms, rms, None, deviations / rms, pixels)

    @staticmethod
    def scale(deviation: float) -> float:
        return deviation

    @property
    def intervals(self) -> int:
        """The most for a range that starts at zero, and fewer in proportion."""
        share = 1 - (self.low / self.high) ** self.power if self.high else 0
        return max(math.ceil(_MOST_INTERVALS * share), 1)

    def applied(self, field: Field, amounts: Sequence[float], random: Generator) -> Field:
        if not any(amounts):
            return field
        depth, amount_of = self._depth_on(field.grid), dict(zip(field.spins, amounts, strict=True))
        return field.mapped(
            lambda c: [v + amount_of[c.name] * depth * random.standard_normal(v.shape) for v in c.components]
        )

    def tolerated(self, channel: Channel, grid: Grid, deviation: float) -> float:
        of_held = math.sqrt(self._TOLERATED_FACTOR**2 - 1) * white_noise_of(channel, grid)
        return math.hypot(self.further * deviation, of_held)

    def deserved(self, tolerated: float, amount: float, deviation: float) -> float:
        """Take out the share of its own excess, so that noise does not excuse itself."""
        of_excess = (self._TOLERATED_FACTOR**2 - 1) * max(amount**2 - self.high**2, 0)
        return math.sqrt(max(tolerated**2 - of_excess, (self.further * deviation) ** 2))

    def readable(self, deviation: float) -> tuple[float, float]:
        less, more = self._READABLE_FACTORS
        return less * self.low, math.hypot(more * self.high, self._READABLE * deviation)

    def unit(self, grid: Grid) -> str:
        return "in each pixel" if self.depth is None else "in each pixel, from a map"

    def _depth_on(self, grid: Grid) -> Array | float:
        if self.depth is None:
            return 1.0
        if not grid.nside:
            return self.depth
        return healpix.looked_up(self.depth, self.pixels, np.asarray(grid.held), np.nan)


class Distance(Nuisance):
    """A change of angular scale. The amount is the log of the distance over that of the simulations.

    It comes before any instrument, and no model has a parameter for it. A zoom shows other sky, which
    would hide a small shift, so it is measured at about `MEASURED` either way and taken to be linear.
    """

    name, phrase = "distance", "structures as if from {amount} times the distance"
    power = 1.0
    further = 0.04  # more costs accuracy on skies that match, and the reading catches what lies beyond
    tolerance = "4% in the distance"
    spread, trial = 0.6, 0.0
    intervals = 1

    MEASURED = 0.35  # a factor of 1.4, beyond which the shift is far from linear

    def applied(self, field: Field, amounts: Sequence[float], random: Generator) -> Field:
        return zoomed(field, math.exp(amounts[0]), random) if amounts[0] else field

    def readable(self, deviation: float) -> tuple[float, float]:
        """Give none: its own alterations teach that."""
        return 0.0, 0.0

    def unit(self, grid: Grid) -> str:
        return ""

    def shown(self, amount: float, grid: Grid) -> float:
        """Give the ratio of the distances."""
        return math.exp(amount)


NUISANCES: tuple[type[Nuisance], ...] = (Beam, Noise, Distance)  # the instrument's as they act, then that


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
