"""From the features of a sky and of its null skies to the verdict of a null test."""

import functools
import html
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from skyscat.arrays import Array, Arrays, PathLike
from skyscat.errors import InputError
from skyscat.io.output import write_csv
from skyscat.maps.fields import Field
from skyscat.maps.pairs import channel_names
from skyscat.maps.skymap import SkyMap
from skyscat.results.descriptor import Descriptor
from skyscat.results.features import FeatureTable
from skyscat.significance import ranking, whitened
from skyscat.significance.asymmetry import Asymmetry, Dipoles
from skyscat.significance.nulls import GaussianNull, SimulatedNull

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEVEL = 0.05  # the customary level of significance, for the verdict and the thresholds
_ASYMMETRY = "the asymmetry"


@dataclass(frozen=True, eq=False, repr=False)
class NullTest:
    """The verdict of `null_test`.

    Attributes
    ----------
    p_value
        The share of skies, this one included, that are at least as unusual. It allows for every
        feature and cell that was looked at, and cannot fall below ``1 / (count + 1)``.
    grounds
        What a rejection rests on, in words, the strongest first. Empty if `p_value` is above 0.05.
    features
        A table with a row for each feature: its `family`; its coarsest `scale`, that scale's
        `wavelength` and its `finest` scale; its `value`; the `expected` one and its `scatter`; its
        `deviation`, in standard deviations; its `p_value`, corrected as the test's is; and
        its `formula`, which is the family without its channels.
    threshold, cell_threshold
        The deviation of a feature, and of a cell, beyond which it rejects the sky at the 5% level.
    samples
        ``[null sky, feature]``: the values of the null skies.
    where, cell_deviations
        With `cells`, maps of each cell's corrected p-value and largest deviation. Otherwise None.
    asymmetry
        With `cells`, the dipole of the local power. Otherwise None.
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
    grounds: tuple[str, ...]
    features: pd.DataFrame
    threshold: float
    cell_threshold: float
    samples: Array
    where: SkyMap | None
    cell_deviations: SkyMap | None
    asymmetry: Asymmetry | None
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
        if self.grounds:
            *others, last = self.grounds
            lines.append(f"the rejection rests on {', '.join(others)}{' and ' if others else ''}{last}")
        name = self.features["deviation"].abs().idxmax()
        deviation = self.features["deviation"][name]
        chance = f"chance gives up to {self.threshold:.1f}"
        chance = chance if self.threshold < np.inf else "the null skies are too few to judge it"
        lines.append(f"largest deviation: {deviation:+.1f} in {name}; {chance}")
        if self.where is not None:
            cells = self.where.values[~np.isnan(self.where.values)]
            lines.append(f"{np.count_nonzero(cells <= LEVEL)} of {len(cells)} cells stand out")
        return "\n".join(lines + ([str(self.asymmetry)] if self.asymmetry else []))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write `features` as CSV, after a first row named "all" that holds `p_value` and any `asymmetry`."""
        dipole = asdict(self.asymmetry) if self.asymmetry else {}
        dipole |= zip(("lon", "lat"), dipole.pop("direction", ()), strict=False)
        overall = {"p_value": self.p_value} | {f"asymmetry_{name}": value for name, value in dipole.items()}
        table = pd.concat([self.features.astype(object), pd.DataFrame(overall, ["all"], dtype=object)])
        rows = table.loc[["all", *self.features.index]].fillna("").itertuples(name=None)
        write_csv(path, [("feature", *table.columns), *rows], overwrite=overwrite)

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
    scores, whole = _feature_scores(deviations, table)

    where = cell_deviations = asymmetry = dipoles = None
    cell_threshold = np.nan
    if cells:
        cell_table = descriptor.table(grid, cells, field.spins)
        local = null.deviations(np.array([sky["cells"] for sky in skies]), cell_table)
        by_cell = np.maximum(ranking.largest(local), ranking.largest(ranking.coherent(local, cell_table)))
        limits, channels = whitened.limits(grid), _whole_channels(field, table)
        if channels and skies[0]["power"].size:
            kept = np.isin(list(field.spins), channels)
            power, peak = (np.array([sky[name][kept] for sky in skies]) for name in ("power", "peak"))
            area = skies[0]["area"][kept]
            by_cell = _with_extremes(by_cell, whitened.extremes(power, peak, area, cells))
            dipoles = Dipoles(power, area)
            scores[_ASYMMETRY] = ranking.rescaled(dipoles.scores, dipoles.scores, whole)
        in_any_cell = by_cell.max(axis=1)
        scores["the cells that stand out"] = ranking.rescaled(in_any_cell, in_any_cell, whole)

    # Every p-value and threshold is read from this one ranking, so none can contradict the verdict.
    joint = np.max(list(scores.values()), axis=0)
    threshold = ranking.threshold(joint, LEVEL)
    chances = {name: float(ranking.corrected(own[0], joint)) for name, own in scores.items()}
    if cells:
        observed = np.where(by_cell[0] > 0, by_cell[0], np.nan)
        cell_deviations = SkyMap(observed, nest=True, frame=grid.frame)
        where = cell_deviations.with_values(
            ranking.corrected(ranking.rescaled(observed, in_any_cell, whole), joint)
        )
        cell_threshold = float(ranking.rescaled(np.array(threshold), whole, in_any_cell))
        asymmetry = dipoles.clearest(channels, limits, chances[_ASYMMETRY]) if dipoles else None

    varies = ~np.isnan(deviations[0])
    strongest = sorted(scores, key=lambda name: -scores[name][0])
    return NullTest(
        p_value=min(chances.values()),
        grounds=tuple(name for name in strongest if chances[name] <= LEVEL),
        features=_feature_rows(table, values, deviations[0], joint)[varies],
        threshold=threshold,
        cell_threshold=cell_threshold,
        samples=values[1:, varies],
        where=where,
        cell_deviations=cell_deviations,
        asymmetry=asymmetry,
        against="Gaussian skies" if floors else "simulations",
        length_unit="degrees" if grid.nside else "pixels",
    )


def _feature_scores(deviations: Array, table: FeatureTable) -> tuple[dict[str, Array], Array]:
    """Score each sky in four ways, on the scale of one deviation. Also give the best of the first three."""
    largest, sums = ranking.largest(deviations), np.nan_to_num(abs(ranking.coherent(deviations, table)))
    families = np.unique(table.families)
    leaning, distances = sums.max(axis=1), ranking.distances(deviations)
    scores = {
        "the largest deviation": largest,
        f"{families[sums[0].argmax()]} as a whole": ranking.rescaled(leaning, leaning, largest),
        "many features together": ranking.rescaled(distances, distances, largest),
    }
    whole = np.max(list(scores.values()), axis=0)
    # Odd features are of first order in a weak non-Gaussianity, and the rest of second order. So they get as
    # large a share of the level as all features together.
    odd = sums * np.isin(families, np.compress(table.odd, table.families))
    name, leaning = f"{families[odd[0].argmax()]} as a whole", odd.max(axis=1)
    scores[name] = np.maximum(scores.get(name, 0), ranking.rescaled(leaning, leaning, whole))
    return scores, whole


def _whole_channels(field: Field, table: FeatureTable) -> list[str]:
    """Name the fields that are tested. Q and U count only if both their E and their B are."""
    tested = {name for names in table.channels for name in names}
    return [
        name
        for name, spin in field.spins.items()
        if not tested or channel_names({name: spin}).keys() <= tested
    ]


def _with_extremes(by_cell: Array, extremes: Array) -> Array:
    """Count each of ``[sky, channel, limit, cell]`` as the deviation of a cell that is as rare."""
    like, each = by_cell.max(axis=1), np.moveaxis(extremes.reshape(len(by_cell), -1, by_cell.shape[1]), 1, 0)
    spots = np.max([ranking.rescaled(own, own.max(axis=1), each[0].max(axis=1)) for own in each], axis=0)
    spots = ranking.rescaled(spots, spots.max(axis=1), like) if like.any() else spots
    return np.where(extremes.any(axis=(1, 2)), np.maximum(by_cell, spots), by_cell)


def _feature_rows(table: FeatureTable, values: Array, deviations: Array, joint: Array) -> pd.DataFrame:
    """Give `NullTest.features`, from the observed `deviations` and the `joint` score of each sky."""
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
        "p_value": ranking.corrected(abs(deviations), joint),
        "formula": table.formulas,
    }
    return pd.DataFrame(columns, pd.Index(table.names, name="feature"))
