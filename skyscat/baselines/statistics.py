"""The labelled result of a baseline descriptor, for one field and for channels."""

import dataclasses
import itertools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from skyscat.arrays import Array, Arrays, Json, Shape, is_complex, is_tensor, namespace
from skyscat.errors import InputError
from skyscat.maps.pairs import Pair, Wanted, pair_label, wanted_pairs
from skyscat.results.channels import ChannelResult
from skyscat.results.features import Feature, FeatureTable, name_in
from skyscat.results.labels import Coordinate, Terms
from skyscat.results.registry import descriptor_class
from skyscat.results.result import NO_CHANNELS, Result
from skyscat.results.vector import Entries

Settings = Json
Coordinates = dict[str, Coordinate]
Axes = dict[str, tuple[str, ...]]  # of each array, after the leading ones

MOMENTS: Axes = {"S0": (), "deviation": ()}  # the arrays that every result has
_PAIR_AXIS = "channel_pair"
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
    QUADRATIC: ClassVar[tuple[str, ...]] = ()  # the formulas whose features are second moments alone
    ODD: ClassVar[tuple[str, ...]] = ()  # and those that are third moments

    @property
    @abstractmethod
    def lengths(self) -> Array:
        """The length that each position along `SCALE_AXIS` stands for: in degrees, or else in pixels."""

    @property
    def unit(self) -> str | None:
        """The unit of the field, or of all its channels, unless it is not stated or has been divided out."""
        units = set(self.settings.get("units", [self.settings.get("unit")]))
        return units.pop() if len(units) == 1 and "normalized" not in self.settings else None

    def features(self) -> Array:
        """Give ``[..., n]``: real features, NaN if not measurable. Only `amplitude` gives them a unit."""
        features = self._joined(self._feature_terms())
        return np.where(np.isfinite(features), features, np.nan)

    def names_of_features(self) -> list[str]:
        """Name the entries of `features`."""
        return self.table().names

    def table(self, pair: Pair | None = None) -> FeatureTable:
        """Say what each of `features` is, in any `pair` of channels. One of no scale counts as finest."""
        rows, quadratic = [], (*self.QUADRATIC, "amplitude")
        for formula, (_, axes) in self._feature_terms().items():
            first = Feature("", formula, pair, quadratic=formula in quadratic, odd=formula in self.ODD)
            first = first._replace(divisor="variance") if self._is_over_variance(formula) else first
            names = self._named(name_in(formula, pair), axes)
            for name, (finest, coarsest) in zip(names, self._scale_ranges(axes), strict=True):
                rows.append(first._replace(name=name, finest=finest, coarsest=coarsest))
        return FeatureTable(rows, np.sort(self.lengths), self._windows)

    @classmethod
    def blank(cls, settings: Settings, leading: Shape = ()) -> Arrays:
        """Give the arrays of fields that could not be measured: NaN, with no weight behind them."""
        sizes = {own.axis: len(own.values) for own in cls({}, settings).coordinates.values()}
        leading += tuple(len(centres) for centres in settings.get("local", ()))
        listed = MOMENTS | cls.AXES
        if "pairs" in settings:
            leading += (len(settings["pairs"]),)
            listed |= cls.PAIR_AXES
        arrays = {}
        for name, axes in listed.items():
            shape = (*leading, *(sizes[axis] for axis in axes))
            arrays[name] = np.full(shape, 0.0 if name in cls.DIAGNOSTICS else np.nan)
        return arrays

    @classmethod
    def unmeasured(cls, settings: Settings) -> Self:
        """Give the result of one field that could not be measured, which has all the labels."""
        return cls.assembled(cls.blank(settings), settings)

    @classmethod
    def assembled(cls, arrays: Arrays, settings: Settings) -> Self:
        """Make a result, which is `ChannelStatistics` if the settings list "pairs"."""
        if "pairs" not in settings:
            return cls(arrays, settings)
        shared = {key: value for key, value in settings.items() if key != "pairs"}
        axis = arrays["S0"].ndim - 1
        parts: dict[Pair, Statistics] = {}
        for place, (a, b) in enumerate(pairs_in(settings)):
            own = {
                name: namespace(array).moveaxis(array, axis, 0)[place, ...] for name, array in arrays.items()
            }
            parts[a, b] = cls(own, shared if a == b else shared | {"cross": True})
        return ChannelStatistics.of(parts, list(parts))  # type: ignore[return-value]

    def __getattr__(self, name: str) -> Any:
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
        if any(np.isnan(array).any() for array in self.numpy().arrays.values()):
            lines.append("  NaN where too few pixels are left")
        return "\n".join(lines)

    @property
    def _place_axes(self) -> tuple[str, ...]:
        return ("y", "x") if self.settings.get("local") else ()

    def _own_axes(self, name: str) -> tuple[str, ...]:
        return self.AXES.get(name) or self.PAIR_AXES.get(name, ())

    def _caption(self) -> list[str]:
        return [self.kind]

    @np.errstate(divide="ignore", invalid="ignore")
    def _feature_terms(self) -> Terms:
        arrays = self.numpy() if is_tensor(self.arrays["S0"]) else self
        return arrays._features() | arrays._amplitude()

    def _features(self) -> Terms:
        """Give the arrays that make the features. By default, each coefficient is a power at each scale."""
        return {name: (self._log_over_variance(a), axes) for name, (a, axes) in self._coefficients().items()}

    def _amplitude(self) -> Terms:
        """Give the feature that `amplitude` adds to each channel: what the others were divided by."""
        wanted = self.settings.get("amplitude") and not self.settings.get("cross")
        return {"amplitude": (np.log2(self.arrays["deviation"]), ())} if wanted else {}

    def _log_over_variance(self, power: Array) -> Array:
        """Give log2 of ``[..., scale]``, in units of the field's variance."""
        return np.asarray(np.log2(power / self.arrays["deviation"][..., None] ** 2))

    def _coefficients(self) -> Terms:
        return {name: (self.arrays[name], self._own_axes(name)) for name in self.COEFFICIENTS}

    @property
    def _scale_count(self) -> int:
        return len(self.lengths)

    def _entries(self, own: list[Self], *, short: bool, raw: bool) -> list[Entries]:
        """Give the coefficients as they are. A complex one has its real parts, then its imaginary ones.

        A `short` vector has their means over orientation, and couples only neighbouring scales.
        """
        found = []
        for name, (array, axes) in (self._isotropic() if short else self._coefficients()).items():
            finest, coarsest = np.array(self._scale_ranges(axes), int).reshape(-1, 2).T
            own_shape = array.shape[len(self._leading_shape) :]
            quanta = np.broadcast_to(self._quanta(name), own_shape).ravel()
            parts = {".re": array.real, ".im": array.imag} if is_complex(array) else {"": array}
            for suffix, part in parts.items():
                values = part.reshape(*self._leading_shape, len(finest))
                kept = np.broadcast_to(self._informative(name + suffix), own_shape).ravel()
                if short:
                    kept = kept & (coarsest - finest <= 1)
                names = [entry + suffix for entry in self._named(name, axes)]
                found.append(Entries(name, values, finest, coarsest, kept, names.copy, quanta))
        return found

    def _isotropic(self) -> Terms:
        """Give the coefficients, averaged over any orientations."""
        return self._coefficients()

    def _quanta(self, name: str) -> Array | float:
        """Give what one object adds to a coefficient, if it is a count."""
        return 0.0

    def _is_over_variance(self, formula: str) -> bool:
        """Tell whether features on the sphere are log2 of a power over the pixels' variance."""
        return False

    def _informative(self, name: str) -> Array | bool:
        """Mark the entries of a coefficient that neither repeat others nor are constant."""
        return True

    def _scale_ranges(self, axes: tuple[str, ...]) -> list[tuple[int, int]]:
        """Give the finest and the coarsest scale of each entry of an array."""
        each = ([*itertools.chain(*own)] or [0] for own in itertools.product(*map(self._scales_along, axes)))
        return [(min(scales), max(scales)) for scales in each]

    def _scales_along(self, axis: str) -> list[tuple[int, ...]]:
        """Give the scales that each position along an axis stands for: none, one, or the two of a pair."""
        labels = [own.values.tolist() for own in self.coordinates.values() if own.axis == axis]
        if axis == "pair":
            return list(zip(*labels, strict=True))
        if axis == self.SCALE_AXIS:
            return [(rank,) for rank in self.lengths.argsort().argsort().tolist()]
        return [()] * len(labels[0])

    def _with(self, arrays: Arrays, **labels: object) -> Self:
        changed = {name: array if is_tensor(array) else np.asarray(array) for name, array in arrays.items()}
        return dataclasses.replace(self, arrays=self.arrays | changed, **labels)  # type: ignore[arg-type]

    def _check_like(self, other: Self, *, in_product: bool = False) -> None:
        for key in sorted({*self.settings, *other.settings} - _NOT_COMPARED):
            if (own := self.settings.get(key)) != (theirs := other.settings.get(key)):
                raise InputError(f"the results cannot be compared: {key} is {own} and {theirs}")
        if lacking := self.arrays.keys() - other.arrays.keys():
            raise InputError(f"the results cannot be compared: only one has {min(lacking)}")
        self._check_unit(other, in_product=in_product)

    def _shared(self, parts: Sequence[Self]) -> dict[str, object]:
        """Fields may differ in shape, if nothing else does."""
        alike = all(part.settings["shape"] == self.settings["shape"] for part in parts)
        return {"settings": self.settings if alike else self.settings | {"shape": None}}

    def _attributes(self) -> Json:
        return {"descriptor": self.kind, "settings": self.settings}

    @classmethod
    def _restored(cls, arrays: Arrays, attributes: Json) -> Self:
        result: type[Self] = descriptor_class(attributes["descriptor"]).result
        if lacking := {*MOMENTS, *result.AXES} - arrays.keys():
            raise KeyError(min(lacking))
        return result.assembled(arrays, attributes["settings"])


class ChannelStatistics(ChannelResult[Statistics], Statistics):
    """What a baseline descriptor gives for a dict of fields, or for a `Spin2`.

    ``spectra["T"]`` and ``spectra["T", "E"]`` are the `Statistics` of a channel and of a pair. Each array of
    the whole has an axis of `channel_pairs` before its own.
    """

    resamples: None  # a baseline has no jackknife

    @cached_property
    def arrays(self) -> Arrays:
        """Every array, by name."""
        parts, axis = self.by_pair().values(), len(self._leading_shape)
        first = self._first.arrays
        return {name: namespace(first[name]).stack([p.arrays[name] for p in parts], axis) for name in first}

    @property
    def settings(self) -> Settings:
        """Those that the parts share, and the list of "pairs"."""
        shared = {key: value for key, value in self._first.settings.items() if key != "cross"}
        return shared | {"pairs": [list(pair) for pair in self.channel_pairs]}

    @property
    def coordinates(self) -> Coordinates:
        """The labels along the axes, with the names of the pairs."""
        names = np.array([pair_label(pair) for pair in self.channel_pairs])
        return self._first.coordinates | {_PAIR_AXIS: Coordinate(_PAIR_AXIS, names)}

    @property
    def lengths(self) -> Array:
        """Those of every pair."""
        return self._first.lengths

    def features(self) -> Array:
        """Give ``[..., n]``: the features of each pair in turn."""
        return np.concatenate([part.features() for part in self.by_pair().values()], axis=-1)

    def table(self, pair: Pair | None = None) -> FeatureTable:
        """Say what each of `features` is."""
        return FeatureTable.joined([part.table(own) for own, part in self.by_pair().items()])

    def _own_axes(self, name: str) -> tuple[str, ...]:
        return (_PAIR_AXIS, *self._first._own_axes(name))

    def _check_like(self, other: Self, *, in_product: bool = False) -> None:
        super()._check_like(other, in_product=in_product)
        if (mine := self.settings.get("units")) != (theirs := other.settings.get("units")):
            raise InputError(f"the results cannot be compared: units is {mine} and {theirs}")

    def _attributes(self) -> Json:
        return self._first._attributes() | {"settings": self.settings}


def pair_settings(spins: Mapping[str, int], channels: Wanted) -> Settings:
    """Give the setting that lists the wanted pairs of channels, or none for one scalar."""
    pairs = wanted_pairs(spins, channels)
    return {} if pairs == [NO_CHANNELS] else {"pairs": [list(pair) for pair in pairs]}


def pairs_in(settings: Settings) -> list[Pair]:
    """Undo `pair_settings`."""
    return [(a, b) for a, b in settings.get("pairs", [NO_CHANNELS])]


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
