"""From the features of a sky and of its null skies to the verdict of a null test."""

import functools
import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from skyscat.arrays import Array, Arrays, PathLike
from skyscat.errors import InputError
from skyscat.io.output import write_csv
from skyscat.maps.fields import Field
from skyscat.maps.skymap import SkyMap
from skyscat.results.descriptor import Descriptor
from skyscat.results.features import FeatureTable
from skyscat.significance import ranking
from skyscat.significance.nulls import GaussianNull, SimulatedNull

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEVEL = 0.05  # the customary level of significance, for the verdict and the thresholds


@dataclass(frozen=True, eq=False, repr=False)
class NullTest:
    """The verdict of `null_test`.

    Attributes
    ----------
    p_value
        The share of skies, this one included, that are at least as unusual. It allows for every
        feature and cell that was looked at, and cannot fall below ``1 / (count + 1)``.
    features
        A table with a row for each feature: its `family`; its coarsest `scale`, that scale's
        `wavelength` and its `finest` scale; its `value`; the `expected` one and its `scatter`; its
        `deviation`, in standard deviations; its `p_value`, corrected for the number of features; and
        its `formula`, which is the family without its channels.
    threshold, cell_threshold
        The deviation that one null sky in twenty reaches in some feature, and in some cell.
    samples
        ``[null sky, feature]``: the values of the null skies.
    where, cell_deviations
        With `cells`, maps of each cell's p-value, corrected for the number of cells and features,
        and of its largest deviation. Otherwise None.
    against
        "Gaussian skies", with any noise that they have, or "simulations".
    length_unit
        That of the wavelengths: "degrees" or "pixels".

    Examples
    --------
    >>> test = skyscat.null_test(skyscat.simulate.lognormal_sky(16, seed=0), draws=19)
    >>> test.p_value, bool(test.deviations.loc["S3", 0] > test.threshold)
    (0.05, True)

    """

    p_value: float
    features: pd.DataFrame
    threshold: float
    cell_threshold: float
    samples: Array
    where: SkyMap | None
    cell_deviations: SkyMap | None
    against: str
    length_unit: str

    @property
    def count(self) -> int:
        """The number of null skies."""
        return len(self.samples)

    @property
    def deviations(self) -> pd.DataFrame:
        """A table of family by scale: the deviation of largest size among its features."""
        groups = self.features.groupby(["family", "scale"], sort=False)["deviation"]
        return groups.agg(lambda group: max(group, key=abs)).unstack(sort=False).sort_index(axis=1)

    def summary(self) -> str:
        """Give the verdict in a few lines."""
        least = self.p_value <= 1 / (self.count + 1)
        verdict = "differs from" if self.p_value <= LEVEL else "cannot be told from"
        lines = [f"p = {self.p_value:.3g}: the sky {verdict} {self.count} {self.against} at the 5% level"]
        lines[0] += "; none is as unusual" if least else ""
        name = self.features["deviation"].abs().idxmax()
        deviation = self.features["deviation"][name]
        chance = f"chance gives up to {self.threshold:.1f}"
        lines.append(f"largest deviation: {deviation:+.1f} in {name}; {chance}")
        cells = np.empty(0) if self.where is None else self.where.values[~np.isnan(self.where.values)]
        if self.p_value <= LEVEL and abs(deviation) <= self.threshold and not (cells <= LEVEL).any():
            lines[1] += ", so the verdict rests on many features together"
        if self.where is not None:
            lines.append(f"{np.count_nonzero(cells <= LEVEL)} of {len(cells)} cells stand out")
        return "\n".join(lines)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write `features` as CSV, after a first row named "all" that holds `p_value`."""
        table = pd.concat([pd.DataFrame({"p_value": self.p_value}, ["all"]), self.features.astype(object)])
        rows = table[self.features.columns].fillna("").itertuples(name=None)
        write_csv(path, [("feature", *self.features.columns), *rows], overwrite=overwrite)

    def plot(self, path: PathLike | None = None, *, overwrite: bool = False) -> "Figure":
        """Draw the deviations, the families that deviate most over the null skies' band, and any cells."""
        from skyscat.report import figures, significance

        return figures.deliver(
            functools.partial(significance.plot_test, test=self), path, overwrite=overwrite
        )

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        table = self.deviations.to_html(float_format="{:+z.1f}".format, na_rep="")
        return f"<pre>{html.escape(self.summary())}</pre>{table}"


def verdict_on(
    skies: Sequence[Arrays],
    field: Field,
    descriptor: Descriptor[Any],
    cells: int | None,
    *,
    floors: Arrays | None,
) -> NullTest:
    """Rank the first of some skies among them all. Each has the features of its "whole" and any "cells".

    Gaussian skies come with the `floors` of those features.
    """
    grid = field.grid
    table = descriptor.table(grid, spins=field.spins)
    values = np.array([sky["whole"] for sky in skies])
    null = SimulatedNull(table, values) if floors is None else GaussianNull(table, values, floors)
    if not null.tested.any():
        raise InputError("no feature could be measured in the sky and in all the null skies")

    table = table.chosen(np.flatnonzero(null.tested))
    values = values[:, null.tested]
    deviations = null.deviations(values, table)
    if np.isnan(deviations).all():
        raise InputError("the simulations and the sky are all alike; give independent simulations")
    largest = ranking.largest(deviations)
    coherent = ranking.largest(ranking.coherent(deviations, table))
    scores = [largest, coherent, ranking.distances(deviations)]

    where = cell_deviations = None
    cell_threshold = np.nan
    if cells:
        cell_table = descriptor.table(grid, cells, field.spins)
        local = null.deviations(np.array([sky["cells"] for sky in skies]), cell_table)
        by_cell = np.maximum(ranking.largest(local), ranking.largest(ranking.coherent(local, cell_table)))
        in_any_cell = by_cell.max(axis=1)
        scores.append(in_any_cell)
        observed = np.where(by_cell[0] > 0, by_cell[0], np.nan)
        cell_deviations = SkyMap(observed, nest=True, frame=grid.frame)
        where = SkyMap(ranking.corrected(observed, in_any_cell), nest=True, frame=grid.frame)
        cell_threshold = ranking.threshold(in_any_cell, LEVEL)

    varies = ~np.isnan(deviations[0])
    return NullTest(
        p_value=ranking.p_value(scores),
        features=_feature_rows(table, values, deviations[0], largest)[varies],
        threshold=ranking.threshold(largest, LEVEL),
        cell_threshold=cell_threshold,
        samples=values[1:, varies],
        where=where,
        cell_deviations=cell_deviations,
        against="Gaussian skies" if floors else "simulations",
        length_unit="degrees" if grid.nside else "pixels",
    )


def _feature_rows(table: FeatureTable, values: Array, deviations: Array, largest: Array) -> pd.DataFrame:
    """Give `NullTest.features`, from the observed `deviations` and the `largest` of each sky."""
    observed, null_skies = values[0], values[1:]
    columns = {
        "family": table.families,
        "scale": table.coarsest,
        "wavelength": table.wavelengths[table.coarsest],
        "finest": table.finest,
        "value": observed,
        "expected": null_skies.mean(axis=0),
        "scatter": null_skies.std(axis=0, ddof=1),
        "deviation": deviations,
        "p_value": ranking.corrected(deviations, largest),
        "formula": table.formulas,
    }
    return pd.DataFrame(columns, pd.Index(table.names, name="feature"))
