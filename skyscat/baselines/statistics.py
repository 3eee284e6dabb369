"""The labelled result of a baseline descriptor."""

import dataclasses
import html
import itertools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from skyscat.arrays import Array, Arrays, Json, PathLike
from skyscat.errors import InputError
from skyscat.results.descriptor import FeatureTable
from skyscat.results.panels import Panel
from skyscat.results.registry import descriptor_class
from skyscat.results.result import Coordinate, Result, Terms

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Settings = Json
Coordinates = dict[str, tuple[str, Array]]  # labels by name, with the axis along which they lie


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
    kind: ClassVar[str]  # the descriptor's name in `skyscat.descriptors`
    AXES: ClassVar[dict[str, tuple[str, ...]]]  # of each array, after the leading ones
    COEFFICIENTS: ClassVar[tuple[str, ...]]  # the arrays that `flatten` gives
    POWERS: ClassVar[tuple[str, ...]] = ()  # the families of features that are the power of one scale

    @property
    @abstractmethod
    def labels(self) -> Coordinates:
        """The labels along the axes. Those named for their axis, or else all, name an entry."""

    @property
    @abstractmethod
    def lengths(self) -> tuple[str, Array]:
        """The axis of the scales, and the length that each stands for: in degrees, or else in pixels."""

    @abstractmethod
    def panels(self) -> list[Panel]:
        """Say what `plot` draws."""

    @abstractmethod
    def _features(self) -> Terms:
        """Give the arrays that make the features, with their axes."""

    @property
    def coordinates(self) -> dict[str, Coordinate]:
        """The `labels`, each with its axis."""
        return {name: Coordinate(*along) for name, along in self.labels.items()}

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

    def table(self) -> FeatureTable:
        """Say what each of `features` is. One without a scale counts as the finest."""
        with np.errstate(divide="ignore", invalid="ignore"):
            terms = self._features()
        families, scales = [], []
        for family, (_, axes) in terms.items():
            for positions in itertools.product(*map(self._scales_along, axes)):
                families.append(family)
                scales.append([scale for position in positions for scale in position] or [0])
        finest, coarsest = (np.array([end(own) for own in scales]) for end in (min, max))
        powers = np.isin(families, self.POWERS)
        return FeatureTable(
            self._named(terms), families, finest, coarsest, powers, powers, np.sort(self.lengths[1])
        )

    @classmethod
    def blank(cls, settings: Settings, leading: tuple[int, ...] = ()) -> Self:
        """Give the result of fields that could not be measured: NaN, with no weight behind it."""
        sizes = {axis: len(values) for axis, values in cls({}, settings).labels.values()}
        places = [len(centres) for centres in settings.get("local", ())]
        arrays = {}
        for name, axes in ({"S0": (), "deviation": ()} | cls.AXES).items():
            shape = (*leading, *places, *(sizes[axis] for axis in axes))
            arrays[name] = np.full(shape, 0.0 if name in cls.DIAGNOSTICS else np.nan)
        return cls(arrays, settings)

    def plot(
        self,
        path: PathLike | None = None,
        *,
        label: str = "",
        others: Mapping[str, Self] | None = None,
        band: Self | Mapping[str, Self] | None = None,
        overwrite: bool = False,
    ) -> "Figure":
        """Draw the statistics against scale. The arguments are those of `Coefficients.plot`."""
        from skyscat.report import curves, figures

        results, bands = curves.overlaid(self, label, others, band)
        series = curves.series_of(results, bands, lambda result: [p for p in result.panels() if len(p.lines)])
        title = ", ".join(dict.fromkeys(result.kind for result in results.values()))
        return figures.deliver(lambda fig: curves.draw_series(fig, series, title), path, overwrite=overwrite)

    def _repr_html_(self) -> str:
        table = self.to_pandas().to_html(max_rows=10, max_cols=12, float_format="{:.4g}".format)
        return f"<pre>{html.escape(repr(self))}</pre>{table}"

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name not in ("arrays", "settings", "labels"):
            if name in self.arrays:
                return self.arrays[name][()]
            if name in self.labels:
                return self.labels[name][1]
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.arrays, *self.labels]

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
        return self.AXES.get(name, ())

    def _coefficients(self) -> Terms:
        return {name: (self.arrays[name], self._own_axes(name)) for name in self.COEFFICIENTS}

    def _scales_along(self, axis: str) -> list[tuple[int, ...]]:
        """Give the scales that each position along an axis stands for: none, one, or the two of a pair."""
        scale_axis, lengths = self.lengths
        along = [values for own, values in self.labels.values() if own == axis]
        if axis == "pair":
            return list(zip(*along, strict=True))
        return (
            [(rank,) for rank in lengths.argsort().argsort()] if axis == scale_axis else [()] * len(along[0])
        )

    def _with(self, arrays: Arrays, **labels: object) -> Self:
        changed = {name: np.asarray(array) for name, array in arrays.items()}
        return dataclasses.replace(self, arrays=self.arrays | changed, **labels)  # type: ignore[arg-type]

    def _check_like(self, other: Self) -> None:
        for key in sorted({*self.settings, *other.settings} - {"shape", "unit"}):
            if (own := self.settings.get(key)) != (theirs := other.settings.get(key)):
                raise InputError(f"the results cannot be compared: {key} is {own} and {theirs}")

    def _shared(self, parts: Sequence[Self]) -> dict[str, object]:
        """Fields may differ in shape, if nothing else does."""
        alike = all(part.settings["shape"] == self.settings["shape"] for part in parts)
        return {"settings": self.settings if alike else self.settings | {"shape": None}}

    def _attributes(self) -> Json:
        return {"descriptor": self.kind, "settings": self.settings}

    @classmethod
    def _restored(cls, arrays: Arrays, attributes: Json) -> Self:
        result = descriptor_class(attributes["descriptor"]).result
        if lacking := {"S0", "deviation", *result.AXES} - arrays.keys():
            raise KeyError(min(lacking))
        return result(arrays, attributes["settings"])


def scale_pairs(scales: int) -> Coordinates:
    """Label the scales of a scattering transform, and its pairs j1 < j2 with j1 slowest."""
    j1, j2 = np.triu_indices(scales, 1)
    return {"j": ("j", np.arange(scales)), "j1": ("pair", j1), "j2": ("pair", j2)}


def by_first_scale(values: Array, scales: int) -> tuple[Array, list[str]]:
    """Lay out ``[..., pair]`` as curves ``[..., j1, j2]``, and label them."""
    curves = np.full((*values.shape[:-1], scales, scales), np.nan)
    curves[(..., *np.triu_indices(scales, 1))] = values
    return curves[..., :-1, :], [f"j1 = {j}" for j in range(scales - 1)]
