"""The verdict of a null test, as one figure."""

from typing import Protocol

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, TwoSlopeNorm
from matplotlib.figure import Figure

from skyscat.arrays import Array
from skyscat.maps.skymap import SkyMap
from skyscat.report.curves import shade
from skyscat.report.figures import colours, legible, wavelength_axis
from skyscat.report.sky import HALO, mollweide, view_of
from skyscat.report.words import MEANINGS
from skyscat.significance.asymmetry import Asymmetry

_FAMILIES = 3  # that get a panel of their own
_MOST_ROWS = 16  # of the table: the families that deviate most
_WITHIN_AND_BEYOND = ListedColormap(
    [*colormaps["Blues"](np.linspace(0, 0.6, 128)), *colormaps["YlOrRd"](np.linspace(0.35, 1, 128))]
)


class Tested(Protocol):
    """What the figure reads of a `NullTest`."""

    @property
    def features(self) -> pd.DataFrame: ...  # noqa: D102
    @property
    def deviations(self) -> pd.DataFrame: ...  # noqa: D102
    @property
    def threshold(self) -> float: ...  # noqa: D102
    @property
    def samples(self) -> Array: ...  # noqa: D102
    @property
    def cell_deviations(self) -> SkyMap | None: ...  # noqa: D102
    @property
    def cell_threshold(self) -> float: ...  # noqa: D102
    @property
    def asymmetry(self) -> Asymmetry | None: ...  # noqa: D102
    @property
    def length_unit(self) -> str: ...  # noqa: D102
    def summary(self) -> str: ...  # noqa: D102


def _draw_table(axes: Axes, test: Tested) -> None:
    table = test.deviations.iloc[:, ::-1]  # large scales on the left, as along an axis of multipoles
    table = table[table.index.isin(table.abs().max(axis=1).nlargest(_MOST_ROWS).index)]
    limit = 2 * (test.threshold if test.threshold < np.inf else table.abs().max(axis=None))
    axes.imshow(table, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto" if table.shape[1] > 3 else 0.3)
    for (row, column), value in np.ndenumerate(table.to_numpy()):
        if not np.isnan(value):
            beyond = abs(value) > test.threshold
            style = {"color": "white" if beyond else "black", "weight": "bold" if beyond else "normal"}
            axes.text(column, row, f"{value:+z.{int(abs(value) < 100)}f}", style, ha="center", va="center")
    wavelengths = test.features.groupby("scale")["wavelength"].first()[table.columns]
    axes.set_xticks(range(table.shape[1]), [f"{wavelength:.3g}" for wavelength in wavelengths])
    axes.set_yticks(range(len(table)), table.index)
    axes.set(xlabel=f"wavelength ({test.length_unit})", title="deviations; in bold if beyond chance")


def _draw_family(axes: Axes, test: Tested, family: str) -> None:
    """Draw the family's most deviant feature at each scale, among those of one span of scales."""
    features = test.features.assign(column=range(len(test.features)), size=test.features["deviation"].abs())
    features = features[features["family"] == family].sort_values("size", ascending=False)
    spans = features["scale"] - features["finest"]
    shown = features[spans == spans.iloc[0]].drop_duplicates("scale").sort_values("scale")
    x, samples = shown["wavelength"].to_numpy(), test.samples[:, shown["column"]]
    if len(x) == 1:  # a band needs a width
        x, samples = x * [0.9, 1.1], samples.repeat(2, axis=1)
    shade(axes, x, samples)
    axes.plot(shown["wavelength"], shown["value"], "o-", color=colours(1)[0], markersize=3.5)
    wavelength_axis(axes, shown["wavelength"].to_numpy(), test.length_unit)
    axes.grid(alpha=0.25)
    axes.set_ylabel(legible(MEANINGS.get(shown["formula"].iloc[0], "")), fontsize="small")
    scales = f"of scales j - {spans.iloc[0]} and j" if spans.iloc[0] else "within one scale"
    axes.set_title(f"{family}, {scales}" if spans.any() else family)


def _draw_cells(axes: Axes, test: Tested, cells: SkyMap) -> None:
    """Colour the cells blue within chance, and orange to red beyond it."""
    title, limit = "largest deviation in each cell", test.cell_threshold
    if 0 < limit < np.inf:
        highest = max(float(np.nanpercentile(cells.values, 90)), 2 * limit)
        title += f"; blue within chance, up to {limit:.1f}"
        mollweide(axes, cells, title, cmap=_WITHIN_AND_BEYOND, norm=TwoSlopeNorm(limit, 0, highest))
    else:
        mollweide(axes, cells, title, cmap="Blues", vmin=0)
    if test.asymmetry:
        place = view_of(cells).placed([test.asymmetry.direction[0]], [test.asymmetry.direction[1]])
        axes.plot(*place, "k+", markersize=12, path_effects=HALO, clip_on=False, zorder=4)
        axes.set_xlabel(f"{axes.get_xlabel()}; + marks the direction of the asymmetry")


def plot_test(figure: Figure, test: Tested) -> None:
    """Draw the deviations, any map of cells, and the families that deviate most."""
    rows = min(len(test.deviations), _MOST_ROWS)
    height = 4.5 if test.cell_deviations is not None else 1 + 0.3 * rows  # of the table, in inches
    figure.set_size_inches(12, height + 4)
    figure.suptitle(test.summary(), x=0.01, horizontalalignment="left", size="medium", wrap=True)
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=(height, 3.3)).flat
    if test.cell_deviations is None:
        _draw_table(top.add_subplot(), test)
    else:
        _draw_table(top.add_subplot(1, 2, 1), test)
        _draw_cells(top.add_subplot(1, 2, 2), test, test.cell_deviations)
    families = test.deviations.abs().max(axis=1).nlargest(_FAMILIES).index
    for i, family in enumerate(families, 1):
        _draw_family(bottom.add_subplot(1, len(families), i), test, family)
    bottom.supxlabel("the sky, over the central 68% and 95% of the null skies", fontsize="medium")
