"""The labelled result of a baseline descriptor."""

import dataclasses
import itertools
import json
import math
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from skyscat.arrays import Array, PathLike
from skyscat.descriptors import descriptor_class
from skyscat.errors import InputError

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

CONTENT = "baseline statistics"

Settings = dict[str, Any]
Terms = dict[str, tuple[Array, tuple[str, ...]]]  # arrays by name, with the names of their last axes
Coordinates = dict[str, tuple[str, Array]]  # labels by name, with the axis along which they lie


class Panel(NamedTuple):
    """Curves ``[..., line, x]`` to draw, and a label for each line."""

    title: str
    x_label: str
    x: Array
    curves: Array
    lines: Sequence[str] = ("",)
    logarithmic: bool = True


@dataclass(frozen=True, eq=False, repr=False)
class Statistics:
    """What a descriptor measured in a field, or in a batch of fields.

    Its `arrays` and its `coordinates` are also its attributes. Every array starts with the batch
    axes, along which indexing selects. Local maps then have the axes y and x.

    Attributes
    ----------
    arrays
        Those that the subclass lists, and the field's mean `S0` and its `deviation`.
    settings
        The field's shape and the descriptor's parameters, with defaults resolved. JSON can hold them.
    names
        A label for each field of a batch with one axis, or None.

    """

    arrays: dict[str, Array]
    settings: Settings
    names: tuple[str, ...] | None = None

    kind: ClassVar[str]  # the descriptor's name in `skyscat.descriptors`
    AXES: ClassVar[dict[str, tuple[str, ...]]]  # of each array, after the leading ones
    COEFFICIENTS: ClassVar[tuple[str, ...]]  # the arrays that `flatten` gives

    @property
    @abstractmethod
    def coordinates(self) -> Coordinates:
        """The labels along the axes. Those named for their axis, or else all, name an entry."""

    @abstractmethod
    def panels(self) -> list[Panel]:
        """Say what `plot` draws."""

    @abstractmethod
    def _features(self) -> Terms:
        """Give the arrays that make the features, with their axes."""

    def _coefficients(self) -> Terms:
        return {name: (self.arrays[name], self.AXES.get(name, ())) for name in self.COEFFICIENTS}

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes, without those of local maps."""
        return self.arrays["S0"].shape[: -2 if self.settings.get("local") else None]

    def dims(self, name: str) -> tuple[str, ...]:
        """Name the axes of one array."""
        count = len(self.batch_shape)
        batch = ["map"] if count == 1 else [f"batch{i}" for i in range(count)]
        return (*batch, *(("y", "x") if self.settings.get("local") else ()), *self.AXES.get(name, ()))

    def flatten(self) -> Array:
        """Give ``[..., n]``: the coefficients, which `feature_names` names."""
        return self._joined(self._coefficients())

    def feature_names(self) -> list[str]:
        """Name the entries of `flatten`, such as ``S2[j1=0,j2=2,l1=1,l2=3]``."""
        return self._named(self._coefficients())

    def features(self) -> Array:
        """Give ``[..., n]``: real features, free of units and zero level; NaN if not measurable."""
        with np.errstate(divide="ignore", invalid="ignore"):
            features = self._joined(self._features())
        return np.where(np.isfinite(features), features, np.nan)

    def names_of_features(self) -> list[str]:
        """Name the entries of `features`."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return self._named(self._features())

    def check_settings(self, settings: Settings, *, ignoring: Collection[str] = ()) -> None:
        """Refuse to be compared with results of other `settings`."""
        for key in sorted({*settings, *self.settings} - {*ignoring}):
            if (theirs := settings.get(key)) != (own := self.settings.get(key)):
                raise InputError(f"the results cannot be compared: {key} is {theirs} and {own}")

    @classmethod
    def stack(cls, parts: Sequence[Self], names: Sequence[str] | None = None) -> Self:
        """Join like results along a new first axis. Fields may differ in shape, if nothing else does."""
        if not parts or len({(type(part), part.arrays["S0"].shape) for part in parts}) > 1:
            raise InputError("to be stacked, results must exist, and have one descriptor and one batch shape")
        first = parts[0]
        if names is not None and (len(names) != len(parts) or first.batch_shape):
            raise InputError("names need results of single fields, and one name for each")
        for part in parts:
            part.check_settings(first.settings, ignoring=("shape",))
        alike = all(part.settings == first.settings for part in parts)
        arrays = {name: np.stack([part.arrays[name] for part in parts]) for name in first.arrays}
        settings = first.settings if alike else first.settings | {"shape": None}
        return type(first)(arrays, settings, None if names is None else tuple(map(str, names)))

    def to_arrays(self) -> dict[str, Array]:
        """Give everything as plain numeric arrays; "header" holds the bytes of a JSON text."""
        header = json.dumps({"descriptor": self.kind, "settings": self.settings, "names": self.names})
        return self.arrays | {"header": np.frombuffer(header.encode(), np.uint8)}

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array]) -> "Statistics":
        """Undo `to_arrays`."""
        header = json.loads(arrays["header"].tobytes())
        own = {name: np.asarray(array) for name, array in arrays.items() if name != "header"}
        return restored(header["descriptor"], own, header["settings"], header["names"])

    def to_xarray(self) -> "xr.Dataset":
        """Give a labelled dataset, with real and imaginary parts apart: what `save` writes."""
        from skyscat.baselines.storage import to_dataset

        return to_dataset(self)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a netCDF file, which `skyscat.load` and xarray read."""
        from skyscat.io import netcdf

        netcdf.write_dataset(path, self.to_xarray(), overwrite=overwrite)

    def plot(self, path: PathLike | None = None, *, overwrite: bool = False) -> "Figure":
        """Draw the statistics against scale, and save the figure if given a path."""
        from skyscat.report import baselines, figures

        return figures.deliver(
            lambda figure: baselines.plot_statistics(self, figure), path, overwrite=overwrite
        )

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name not in ("arrays", "settings", "coordinates"):
            if name in self.arrays:
                return self.arrays[name][()]
            if name in self.coordinates:
                return self.coordinates[name][1]
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.arrays, *self.coordinates]

    def __getitem__(self, index: Any) -> Self:
        # Indexing a table of positions keeps every kind of index away from the other axes.
        chosen = np.arange(math.prod(self.batch_shape)).reshape(self.batch_shape)[index]
        count, size = len(self.batch_shape), math.prod(self.batch_shape)
        arrays = {
            name: np.asarray(a.reshape(size, *a.shape[count:])[chosen]) for name, a in self.arrays.items()
        }
        names = tuple(self.names[i] for i in chosen) if self.names and chosen.ndim == 1 else None
        return dataclasses.replace(self, arrays=arrays, names=names)

    def __iter__(self) -> Iterator[Self]:
        if not self.batch_shape:
            raise TypeError("the statistics of a single field have no batch to go through")
        return map(self.__getitem__, range(self.batch_shape[0]))

    def __repr__(self) -> str:
        shown = {key: value for key, value in self.settings.items() if np.size(value) <= 3}
        lines = [f"{type(self).__name__}({', '.join(f'{key}={value}' for key, value in shown.items())})"]
        for name, array in self.arrays.items():
            sizes = ", ".join(f"{dim}: {n}" for dim, n in zip(self.dims(name), array.shape, strict=True))
            note = "; NaN where too few pixels are left" if np.isnan(array).any() else ""
            lines.append(f"  {name} ({sizes}){note}" if array.ndim else f"  {name} = {array:.6g}{note}")
        return "\n".join(lines)

    def _joined(self, terms: Terms) -> Array:
        leading = self.arrays["S0"].shape
        flat = [a.reshape(*leading, math.prod(a.shape[len(leading) :])) for a, _ in terms.values()]
        return np.concatenate(flat, axis=-1)

    def _named(self, terms: Terms) -> list[str]:
        coordinates = self.coordinates

        def labels(axis: str) -> list[str]:
            keys = (
                [axis] if axis in coordinates else [key for key, (a, _) in coordinates.items() if a == axis]
            )
            return [
                ",".join(f"{key}={value:.4g}" for key, value in zip(keys, row, strict=True))
                for row in zip(*(coordinates[key][1] for key in keys), strict=True)
            ]

        return [
            f"{name}[{','.join(index)}]" if axes else name
            for name, (_, axes) in terms.items()
            for index in itertools.product(*map(labels, axes))
        ]


def restored(
    kind: str, arrays: dict[str, Array], settings: Settings, names: Sequence[str] | None
) -> Statistics:
    """Rebuild the result of the descriptor that is called `kind`."""
    result = descriptor_class(kind).result
    return result(
        {name: arrays[name] for name in ("S0", "deviation", *result.AXES)}, settings, names and tuple(names)
    )


def scale_pairs(scales: int) -> Coordinates:
    """Label the scales of a scattering transform, and its pairs j1 < j2 with j1 slowest."""
    j1, j2 = np.triu_indices(scales, 1)
    return {"j": ("j", np.arange(scales)), "j1": ("pair", j1), "j2": ("pair", j2)}


def by_first_scale(values: Array, scales: int) -> tuple[Array, list[str]]:
    """Lay out ``[..., pair]`` as curves ``[..., j1, j2]``, and label them."""
    curves = np.full((*values.shape[:-1], scales, scales), np.nan)
    curves[(..., *np.triu_indices(scales, 1))] = values
    return curves[..., :-1, :], [f"j1 = {j}" for j in range(scales - 1)]
