"""What a descriptor's features are, so that nothing has to be read from their names."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.maps.pairs import Pair, labelled

# What `lmax` promises: a change of this share in the power beyond it moves no entry by so many deviations.
_CHANGE, _MOST_SHIFT = 0.2, 0.3
_MARGIN = 3  # for the power itself: S4 of a scale with itself moves up to 2.5 times as far, being its shape


class Windows(NamedTuple):
    """The `response` of each scale to power, ``[scale, len(ell)]``, in maps that have so many `modes`."""

    modes: float
    response: Callable[[Array], Array]

    def white(self) -> tuple[Array, Array]:
        """Give each scale's share of power in each multipole, ``[scale, l]``, and its relative scatter.

        Both are for a whole sky of white noise.
        """
        ell = np.arange(math.ceil(math.sqrt(self.modes)))
        modes, response = 2 * ell + 1, self.response(ell)
        total = response @ modes
        return response * modes / total[:, None], np.sqrt(2 * response**2 @ modes) / total

    def reaches(self) -> Array:
        """Give ``[scale]``: the least `lmax` that keeps each one, and all that are coarser.

        A falling spectrum has less in a window's tail than white noise, and part of a sky scatters more than
        the whole. So the promise holds for them too, and the cut does not depend on the map.
        """
        shares, scatter = self.white()
        beyond = 1 - shares.cumsum(axis=1)
        reaches = (_MARGIN * _CHANGE * beyond > _MOST_SHIFT * scatter[:, None]).sum(axis=1)
        return np.maximum.accumulate(reaches[::-1])[::-1]


def scales_beyond(lmax: float | None, windows: Windows | None) -> int:
    """Count the finest scales, which reach beyond `lmax`."""
    if lmax is None:
        return 0
    if windows is None:
        raise InputError("`lmax=` needs a descriptor that works on the sphere itself; choose scales instead")
    reaches = windows.reaches()
    if not (isinstance(lmax, Real) and lmax >= reaches[-1]):
        raise InputError(f"`lmax=` must be {reaches[-1]} or more to leave a scale, not {lmax!r}")
    return int(np.count_nonzero(reaches > lmax))


class Features(NamedTuple):
    """Features ``[..., feature]``, NaN if not measured, and the share of sky ``[..., scale]`` behind them."""

    values: Array
    fractions: Array


class Feature(NamedTuple):
    """One row of a `FeatureTable`.

    Attributes
    ----------
    name, formula, pair
        Such as ``S3(T,E)[0,1]``, "S3" and ("T", "E"). The pair is None if the field has no channels.
    finest, coarsest
        The first and the last scale that it uses.
    quadratic
        Whether it is made of second moments alone, which a spectrum fixes.
    spare
        Whether `transform` leaves it out, as no parameter asks for it.
    quantum
        What one object adds to a count: its least scatter, if it is zero in most maps.
    divisor
        What brings other scales into it: the pixels' variance, or a mean over all scales.
    odd
        Whether all of its formula changes sign with the field, as a third moment does.

    """

    name: str
    formula: str
    pair: Pair | None = None
    finest: int = 0
    coarsest: int = 0
    quadratic: bool = False
    spare: bool = False
    quantum: float = 0.0
    divisor: Literal["", "variance", "all scales"] = ""
    odd: bool = False


def _column(name: str, dtype: type) -> "cached_property[Array]":
    return cached_property(lambda table: np.array([getattr(row, name) for row in table.rows], dtype))


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """The features of a descriptor, in order.

    `wavelengths` is ``[scale]``: the length that each scale stands for, in degrees on the sphere,
    else in pixels. On the sphere the scales have `windows`.
    """

    rows: Sequence[Feature]
    wavelengths: Array
    windows: Windows | None = None

    formulas = _column("formula", str)
    finest = _column("finest", int)
    coarsest = _column("coarsest", int)
    quadratic = _column("quadratic", bool)
    odd = _column("odd", bool)
    quanta = _column("quantum", float)

    @cached_property
    def names(self) -> list[str]:
        """The name of each feature, such as ``S3(T,E)[0,1]``."""
        return [row.name for row in self.rows]

    @cached_property
    def channels(self) -> list[tuple[str, ...]]:
        """The one channel or the two that each uses, or none if the field has no channels."""
        return [tuple(dict.fromkeys(row.pair or ())) for row in self.rows]

    @cached_property
    def families(self) -> list[str]:
        """Each one's formula with its channels, such as "S3(T,E)"."""
        return [name_in(row.formula, row.pair) for row in self.rows]

    @cached_property
    def spare(self) -> tuple[str, ...]:
        """The names of those that `transform` leaves out."""
        return tuple(row.name for row in self.rows if row.spare)

    def chosen(self, columns: Iterable[int]) -> "FeatureTable":
        """Keep some features, given by their positions."""
        return dataclasses.replace(self, rows=[self.rows[column] for column in columns])

    def beyond(self, wavelength: float) -> Array:
        """Mark the features that involve a scale of a longer wavelength."""
        last = [-1 if row.divisor == "all scales" else row.coarsest for row in self.rows]
        return np.asarray(self.wavelengths[last] > wavelength)

    def cut(self, values: Array, lmax: float | None) -> Array:
        """Give features ``[..., feature]`` with NaN for those that the power beyond `lmax` can move.

        Powers that were divided by the pixels' variance get it back if the amplitude is a feature. Otherwise
        they are divided by the finest that is left.
        """
        if not (first := scales_beyond(lmax, self.windows)):
            return values
        divisors = np.array([row.divisor for row in self.rows])
        kept, values = (self.finest >= first) & (divisors != "all scales"), values.copy()
        if not kept.any():
            raise InputError(f"`lmax={lmax}` leaves no feature; raise it, or use `amplitude=True`")
        relative = kept & (divisors == "variance")
        for family in set(np.compress(relative, self.families)):
            members = np.flatnonzero(relative & np.equal(self.families, family))
            if (amplitude := name_in("amplitude", self.rows[members[0]].pair)) in self.names:
                values[..., members] += 2 * values[..., [self.names.index(amplitude)]]
            else:
                finest = members[self.finest[members].argmin()]
                values[..., members] -= values[..., [finest]]
                kept[finest] = False
        return np.where(kept, values, np.nan)

    @staticmethod
    def joined(tables: Sequence["FeatureTable"]) -> "FeatureTable":
        """Put the features of several tables one after another. The scales are the longest table's."""
        rows = [row for table in tables for row in table.rows]
        return dataclasses.replace(max(tables, key=lambda table: len(table.wavelengths)), rows=rows)


def name_in(name: str, pair: Pair | None) -> str:
    """Give the name that a statistic has in a pair of channels, such as ``S2(T,E)``, if it is in one."""
    return name if pair is None else labelled(name, pair)


def eroded_fractions(footprint: Array, rows: int, scales: int, batch_axes: int = 0) -> Array:
    """Give ``[..., row, scale]``: the weight of pixels 0, 1, 2... apart, which dense holes lower most."""
    axes, shape = tuple(range(batch_axes, footprint.ndim)), (*footprint.shape[:batch_axes], rows, -1)
    pairs = (np.minimum(footprint, np.roll(footprint, step, axes)) for step in range(scales))
    return np.stack([pair.reshape(shape).mean(axis=-1, dtype=float) for pair in pairs], axis=-1)
