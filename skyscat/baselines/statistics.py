"""The labelled result of a baseline descriptor."""

import dataclasses
import itertools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from skyscat.arrays import Array, Arrays, Json, Shape
from skyscat.errors import InputError
from skyscat.maps.pairs import Pair
from skyscat.results.features import Feature, FeatureTable, name_in
from skyscat.results.labels import Coordinate, Terms
from skyscat.results.registry import descriptor_class
from skyscat.results.result import Result

Settings = Json
Coordinates = dict[str, Coordinate]
Axes = dict[str, tuple[str, ...]]  # of each array, after the leading ones

MOMENTS: Axes = {"S0": (), "deviation": ()}  # the arrays that every result has
_NOT_COMPARED = {"shape", "unit", "units", "cross"}  # settings that do not change what an entry means


@dataclass(frozen=True, eq=False, repr=False)
class Statistics(Result):
    """What a baseline descriptor measured in a field, or in a batch of fields.

    Its `arrays` and its `coordinates` are also its attributes. Local maps have the axes y and x after
    those of the batch. Batches, arithmetic and files are those of every `Result`.

    Attributes
    ----------
    arrays
        Those that the subclass lists, and the field's mean `S0` and its `deviation`.
    settings
        The field's shape and the descriptor's parameters, with defaults resolved. JSON can hold them.

    Examples
    --------
    >>> spectra = skyscat.PowerSpectrum(periodic=True)(np.random.default_rng(0).normal(size=(20, 32, 32)))
    >>> spectra.mean().power.round(1)[-3:]
    array([1., 1., 1.])

    """

    arrays: Arrays
    settings: Settings

    CONTENT = "baseline statistics"
    DIAGNOSTICS = ("coverage", "sky_fraction")
    kind: ClassVar[str]  # the descriptor's name in `results.registry`
    AXES: ClassVar[Axes]
    PAIR_AXES: ClassVar[Axes] = {}  # of the arrays that only a channel or a pair of channels has
    SCALE_AXIS: ClassVar[str]
    COEFFICIENTS: ClassVar[tuple[str, ...]]  # the arrays that `flatten` gives
    POWERS: ClassVar[
        tuple[str, ...]
    ] = ()  # the formulas whose features are `quadratic`, for a `FeatureTable`

    @property
    @abstractmethod
    def lengths(self) -> Array:
        """The length that each position along `SCALE_AXIS` stands for: in degrees, or else in pixels."""

    @abstractmethod
    def _features(self) -> Terms:
        """Give the arrays that make the features, with their axes."""

    @property
    def unit(self) -> str | None:
        """The unit of the field, unless it is not stated or has been divided out."""
        return None if "normalized" in self.settings else self.settings.get("unit")

    def features(self) -> Array:
        """Give ``[..., n]``: real features, free of units and zero level; NaN if not measurable."""
        with np.errstate(divide="ignore", invalid="ignore"):
            features = self._joined(self._features())
        return np.where(np.isfinite(features), features, np.nan)

    def names_of_features(self) -> list[str]:
        """Name the entries of `features`."""
        return self.table().names

    def table(self, pair: Pair | None = None) -> FeatureTable:
        """Say what each of `features` is, in any `pair` of channels. One of no scale counts as finest."""
        with np.errstate(divide="ignore", invalid="ignore"):
            terms = self._features()
        rows = []
        for formula, (_, axes) in terms.items():
            names = self._named(name_in(formula, pair), axes)
            for name, each in zip(names, itertools.product(*map(self._scales_along, axes)), strict=True):
                scales = [*itertools.chain(*each)] or [0]
                rows.append(Feature(name, formula, pair, min(scales), max(scales), formula in self.POWERS))
        return FeatureTable(rows, np.sort(self.lengths))

    @classmethod
    def blank(cls, settings: Settings, leading: Shape = (), *, paired: bool = False) -> Self:
        """Give the result of fields that could not be measured: NaN, with no weight behind it."""
        sizes = {own.axis: len(own.values) for own in cls({}, settings).coordinates.values()}
        places = [len(centres) for centres in settings.get("local", ())]
        arrays = {}
        for name, axes in (MOMENTS | cls.AXES | (cls.PAIR_AXES if paired else {})).items():
            shape = (*leading, *places, *(sizes[axis] for axis in axes))
            arrays[name] = np.full(shape, 0.0 if name in cls.DIAGNOSTICS else np.nan)
        return cls(arrays, settings)

    def __getattr__(self: Result, name: str) -> Any:
        if not name.startswith("_") and name not in ("arrays", "settings", "coordinates"):
            if name in self.arrays:
                return self.arrays[name][()]
            if labels := self.coordinates.get(name):
                return labels.values
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.arrays, *self.coordinates]

    def __repr__(self) -> str:
        shown = [f"{key}={value}" for key, value in self.settings.items() if np.size(value) <= 3]
        lines = [f"{type(self).__name__}({', '.join(shown)})", *self._shapes()]
        if any(np.isnan(array).any() for array in self.arrays.values()):
            lines.append("  NaN where too few pixels are left")
        return "\n".join(lines)

    @property
    def _place_axes(self) -> tuple[str, ...]:
        return ("y", "x") if self.settings.get("local") else ()

    def _own_axes(self, name: str) -> tuple[str, ...]:
        return self.AXES.get(name) or self.PAIR_AXES.get(name, ())

    def _caption(self) -> list[str]:
        return [self.kind]

    def _log_over_variance(self, power: Array) -> Array:
        """Give log2 of ``[..., scale]``, in units of the field's variance."""
        return np.asarray(np.log2(power / self.arrays["deviation"][..., None] ** 2))

    def _coefficients(self) -> Terms:
        return {name: (self.arrays[name], self._own_axes(name)) for name in self.COEFFICIENTS}

    def _scales_along(self, axis: str) -> list[tuple[int, ...]]:
        """Give the scales that each position along an axis stands for: none, one, or the two of a pair."""
        labels = [own.values.tolist() for own in self.coordinates.values() if own.axis == axis]
        if axis == "pair":
            return list(zip(*labels, strict=True))
        if axis == self.SCALE_AXIS:
            return [(rank,) for rank in self.lengths.argsort().argsort().tolist()]
        return [()] * len(labels[0])

    def _with(self, arrays: Arrays, **labels: object) -> Self:
        changed = {name: np.asarray(array) for name, array in arrays.items()}
        return dataclasses.replace(self, arrays=self.arrays | changed, **labels)  # type: ignore[arg-type]

    def _check_like(self, other: Self, *, in_product: bool = False) -> None:
        for key in sorted({*self.settings, *other.settings} - _NOT_COMPARED):
            if (own := self.settings.get(key)) != (theirs := other.settings.get(key)):
                raise InputError(f"the results cannot be compared: {key} is {own} and {theirs}")
        self._check_unit(other, in_product=in_product)

    def _shared(self, parts: Sequence[Self]) -> dict[str, object]:
        """Fields may differ in shape, if nothing else does."""
        alike = all(part.settings["shape"] == self.settings["shape"] for part in parts)
        return {"settings": self.settings if alike else self.settings | {"shape": None}}

    def _attributes(self) -> Json:
        return {"descriptor": self.kind, "settings": self.settings}

    @classmethod
    def _restored(cls, arrays: Arrays, attributes: Json) -> Self:
        return descriptor_class(attributes["descriptor"]).restored(arrays, attributes["settings"])


def along(axis: str, **labels: Array) -> Coordinates:
    """Label one axis. The labels of its own name, or else all of them, name an entry."""
    return {name: Coordinate(axis, values) for name, values in labels.items()}


def scale_pairs(scales: int) -> Coordinates:
    """Label the scales of a scattering transform, and its pairs j1 < j2 with j1 slowest."""
    j1, j2 = np.triu_indices(scales, 1)
    return along("j", j=np.arange(scales)) | along("pair", j1=j1, j2=j2)


def by_first_scale(values: Array, scales: int) -> tuple[Array, list[str]]:
    """Lay out ``[..., pair]`` as curves ``[..., j1, j2]``, and label them."""
    curves = np.full((*values.shape[:-1], scales, scales), np.nan)
    curves[(..., *np.triu_indices(scales, 1))] = values
    return curves[..., :-1, :], [f"j1 = {j}" for j in range(scales - 1)]
