"""What a descriptor's features are, so that nothing has to be read from their names."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.maps.pairs import Pair, labelled


class Features(NamedTuple):
    """Features ``[..., feature]``, NaN if not measured, and the share of sky ``[..., scale]`` behind them."""

    values: Array
    fractions: Array


class Feature(NamedTuple):
    """One row of a `FeatureTable`, whose columns say what each of these is."""

    name: str
    formula: str
    pair: Pair | None = None
    finest: int = 0
    coarsest: int = 0
    quadratic: bool = False
    spare: bool = False
    quantum: float = 0.0


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """The features of a descriptor, in order.

    `wavelengths` is ``[scale]``: the length that each scale stands for, in degrees on the sphere,
    else in pixels.
    """

    rows: Sequence[Feature]
    wavelengths: Array

    @cached_property
    def names(self) -> list[str]:
        """The name of each feature, such as ``S3(T,E)[0,1]``."""
        return [row.name for row in self.rows]

    @cached_property
    def formulas(self) -> Array:
        """The name of each one's formula, such as "S3"."""
        return np.array([row.formula for row in self.rows], str)

    @cached_property
    def channels(self) -> list[tuple[str, ...]]:
        """The one channel or the two that each uses, or none if the field has no channels."""
        return [tuple(dict.fromkeys(row.pair or ())) for row in self.rows]

    @cached_property
    def families(self) -> list[str]:
        """Each one's formula with its channels, such as "S3(T,E)"."""
        return [name_in(row.formula, row.pair) for row in self.rows]

    @cached_property
    def finest(self) -> Array:
        """The first scale that each uses, counted from the finest."""
        return np.array([row.finest for row in self.rows], int)

    @cached_property
    def coarsest(self) -> Array:
        """The last scale that each uses."""
        return np.array([row.coarsest for row in self.rows], int)

    @cached_property
    def quadratic(self) -> Array:
        """Whether each is made of second moments alone, which a spectrum fixes."""
        return np.array([row.quadratic for row in self.rows], bool)

    @cached_property
    def quanta(self) -> Array:
        """What one object adds to each that is a count: its least scatter, if it is zero in most maps."""
        return np.array([row.quantum for row in self.rows], float)

    @cached_property
    def spare(self) -> tuple[str, ...]:
        """The names of those that `transform` leaves out, as no parameter asks for them."""
        return tuple(row.name for row in self.rows if row.spare)

    def chosen(self, columns: Iterable[int]) -> "FeatureTable":
        """Keep some features, given by their positions."""
        return FeatureTable([self.rows[column] for column in columns], self.wavelengths)

    @classmethod
    def joined(cls, tables: Sequence["FeatureTable"]) -> "FeatureTable":
        """Put the features of several tables one after another. The scales are the longest table's."""
        rows = [row for table in tables for row in table.rows]
        return cls(rows, max((table.wavelengths for table in tables), key=len))


def name_in(name: str, pair: Pair | None) -> str:
    """Give the name that a statistic has in a pair of channels, such as ``S2(T,E)``, if it is in one."""
    return name if pair is None else labelled(name, pair)


def eroded_fractions(footprint: Array, rows: int, scales: int, batch_axes: int = 0) -> Array:
    """Give ``[..., row, scale]``: the weight of pixels 0, 1, 2... apart, which dense holes lower most."""
    axes, shape = tuple(range(batch_axes, footprint.ndim)), (*footprint.shape[:batch_axes], rows, -1)
    pairs = (np.minimum(footprint, np.roll(footprint, step, axes)) for step in range(scales))
    return np.stack([pair.reshape(shape).mean(axis=-1, dtype=float) for pair in pairs], axis=-1)
