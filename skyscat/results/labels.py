"""`LabelledArrays`: the axes of a result, the name of each of its entries, and the table that they make."""

import html
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeAlias

from skyscat.arrays import Array, Arrays, Shape, as_numpy, namespace
from skyscat.maps.pairs import Pair
from skyscat.results.features import name_in

if TYPE_CHECKING:
    import pandas as pd

Terms: TypeAlias = dict[str, tuple[Array, tuple[str, ...]]]  # arrays, with the names of their last axes


class Coordinate(NamedTuple):
    """Labels along an axis, with netCDF attributes such as their unit."""

    axis: str
    values: Array
    attributes: Mapping[str, str] = {}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LabelledArrays(ABC):
    """Arrays that start with the batch axes. The axes of places, such as cells, come next, then their own.

    Attributes
    ----------
    names
        A label for each entry of the first batch axis, or None.
    axis_names
        The names of the batch axes, if they were given any; see `batch_axes`.
    """

    names: tuple[str, ...] | None = None
    axis_names: tuple[str, ...] | None = None

    DIAGNOSTICS: ClassVar[tuple[str, ...]] = ()  # arrays that say how much data there was

    if TYPE_CHECKING:

        @property
        def arrays(self) -> Arrays:
            """Every array, by name."""

    @property
    @abstractmethod
    def coordinates(self) -> dict[str, Coordinate]:
        """The labels along the axes, but for those of the batch."""

    @property
    def statistics(self) -> Arrays:
        """The arrays that describe the field, without the diagnostics."""
        return {name: array for name, array in self.arrays.items() if name not in self.DIAGNOSTICS}

    @property
    def batch_shape(self) -> Shape:
        """The sizes of the batch axes."""
        leading = self._leading_shape
        return leading[: len(leading) - len(self._place_axes)]

    @property
    def batch_axes(self) -> tuple[str, ...]:
        """The names of the batch axes. By default one is "map", and several are "batch0", "batch1"..."""
        count = len(self.batch_shape)
        return self.axis_names or (("map",) if count == 1 else tuple(f"batch{i}" for i in range(count)))

    def dims(self, name: str) -> tuple[str, ...]:
        """Name the axes of one array."""
        return (*self.batch_axes, *self._place_axes, *self._own_axes(name))

    def flatten(self) -> Array:
        """Give ``[..., n]``: the coefficients, which `feature_names` names."""
        return self._joined(self._coefficients())

    def feature_names(self) -> list[str]:
        """Name the entries of `flatten`, such as ``S2[j=0,l=3]``."""
        return self._entry_names(None)

    def to_pandas(self) -> "pd.DataFrame":
        """Give `flatten` as a table, with a row for each field or cell and a column for each name."""
        import pandas as pd

        axes = [*self.batch_axes, *self._place_axes]
        labels: list[Sequence[object]] = [range(size) for size in self._leading_shape]
        if self.names:
            labels[0] = self.names
        index = pd.MultiIndex.from_product(labels, names=axes) if axes else None
        if index is not None and len(axes) == 1:
            index = index.get_level_values(0)
        rows = as_numpy(self.flatten())
        return pd.DataFrame(rows.reshape(-1, rows.shape[-1]), index, self.feature_names())

    @property
    @abstractmethod
    def _place_axes(self) -> tuple[str, ...]:
        """The axes between those of the batch and an array's own."""

    @abstractmethod
    def _own_axes(self, name: str) -> tuple[str, ...]:
        """Name the last axes of an array."""

    @property
    def _leading_shape(self) -> Shape:
        """The sizes of the axes of the batch and of the places."""
        name, array = next(iter(self.arrays.items()))
        return tuple(array.shape[: array.ndim - len(self._own_axes(name))])

    def _html_table(self) -> str:
        return self.to_pandas().to_html(max_rows=10, max_cols=12, float_format="{:.4g}".format)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>{self._html_table()}"

    def _coefficients(self) -> Terms:
        """Give the arrays that `flatten` joins."""
        return {name: (array, self._own_axes(name)) for name, array in self.statistics.items()}

    def _labels(self, axis: str) -> list[str]:
        """Label each position along an axis: by the coordinate of its name, or else by all along it."""
        along = {name: c.values.tolist() for name, c in self.coordinates.items() if c.axis == axis}
        columns = []
        for name in [axis] if axis in along else along:
            symbol = name.removeprefix(f"{axis}_")
            columns.append(
                [value if isinstance(value, str) else f"{symbol}={value:.4g}" for value in along[name]]
            )
        return [",".join(row) for row in zip(*columns, strict=True)]

    def _joined(self, terms: Terms) -> Array:
        leading = self._leading_shape
        flat = [a.reshape(*leading, math.prod(a.shape[len(leading) :])) for a, _ in terms.values()]
        return namespace(flat[0]).concatenate(flat, axis=-1)

    def _entry_names(self, pair: Pair | None) -> list[str]:
        """Name the entries of `flatten`, as those of a pair of channels if there is one."""
        terms = self._coefficients().items()
        return [entry for name, (_, axes) in terms for entry in self._named(name_in(name, pair), axes)]

    def _named(self, name: str, axes: tuple[str, ...]) -> list[str]:
        """Name each entry of an array."""
        indices = itertools.product(*map(self._labels, axes))
        return [f"{name}[{','.join(index)}]" for index in indices] if axes else [name]

    def _shapes(self) -> list[str]:
        """Give a line for each statistic, with its axes."""
        lines = []
        for name, array in self.statistics.items():
            sizes = ", ".join(
                f"{dim}: {size}" for dim, size in zip(self.dims(name), array.shape, strict=True)
            )
            lines.append(f"  {name} ({sizes})" if array.ndim else f"  {name} = {array:.6g}")
        return lines
