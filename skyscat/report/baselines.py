"""The statistics of a baseline descriptor against scale."""

import warnings
from pathlib import PurePath

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from skyscat.baselines.statistics import Panel, Statistics
from skyscat.report.figures import colours

_MOST_LINES = 10  # that get an entry in a legend


def _draw(axes: Axes, panel: Panel, names: tuple[str, ...] | None) -> None:
    curves, labels = panel.curves.reshape(-1, len(panel.lines), len(panel.x)), panel.lines
    if names and len(labels) == 1 and len(curves) == len(names) <= _MOST_LINES:
        curves, labels = curves.swapaxes(0, 1), [PurePath(name).name for name in names]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # where all are NaN
        low, middle, high = np.nanpercentile(curves, [16, 50, 84], axis=0)
    for i, (label, colour) in enumerate(zip(labels, colours(len(labels)), strict=True)):
        axes.plot(panel.x, middle[i], "o-", color=colour, label=label, markersize=3)
        if len(curves) > 1:
            axes.fill_between(panel.x, low[i], high[i], color=colour, alpha=0.2, linewidth=0)
    axes.set(title=panel.title, xlabel=panel.x_label)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:.4g}"))
    if panel.logarithmic and (middle > 0).any():
        axes.set_yscale("log", nonpositive="mask")
    if 1 < len(labels) <= _MOST_LINES:
        axes.legend(fontsize="small", ncols=1 + len(labels) // 5)
    axes.grid(alpha=0.25)


def plot_statistics(result: Statistics, figure: Figure) -> None:
    """Draw one field, or the median and the central 68% of a batch or of local maps."""
    with np.errstate(divide="ignore", invalid="ignore"):
        panels = [panel for panel in result.panels() if len(panel.lines)]
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    figure.set_size_inches(0.8 + 4.2 * columns, 0.4 + 3.4 * rows)
    for i, panel in enumerate(panels, 1):
        _draw(figure.add_subplot(rows, columns, i), panel, result.names)
    count = result.arrays["S0"].size
    figure.suptitle(result.kind + (f", {count} samples" if count > 1 else ""))
