"""Panels about the maps that a model has judged, and about a regression."""

import functools
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure, SubFigure

from skyscat.arrays import Array
from skyscat.learn.model import SkyModel
from skyscat.learn.regression import HeldOutErrors
from skyscat.learn.regressor import Estimates
from skyscat.maps.skymap import SkyMap
from skyscat.report.figures import colours
from skyscat.report.sky import MISSING, colour_scale, mollweide, view_of

Picture = SkyMap | Array  # a sky; or a series, an image or a cube
FLAGGED = "0.45"

_COLUMNS = 3
_MOST_ERROR_BARS = 300  # more would hide the points
LONGEST_NAME = 28  # characters of a name in a figure


@functools.cache
def _glyphs() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap())


def fits_a_figure(name: str, longest: int = LONGEST_NAME) -> bool:
    """Tell whether a name is short, and has only characters that the figures' font has."""
    return len(name) <= longest and set(map(ord, name)) <= _glyphs()


def legible(text: str) -> str:
    """Wrap a title, with a question mark for each character that the font lacks."""
    lines = ("".join(c if ord(c) in _glyphs() else "?" for c in line) for line in text.splitlines())
    return "\n".join(textwrap.fill(line, 36, max_lines=2, placeholder="…") for line in lines)


def panels(figure: Figure | SubFigure, count: int, columns: int | None = None) -> list[Axes]:
    """Lay out axes for some maps, and size a figure for them."""
    columns = columns or (2 if count == 4 else min(count, _COLUMNS))
    rows = -(-count // columns)
    if isinstance(figure, Figure):
        figure.set_size_inches(10, rows * min(5.2 / columns + 0.9, 4))
    return [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def draw_field(axes: Axes, field: Picture, title: str) -> None:
    """Draw a map, a series, an image or a cube's middle plane. Bright sources leave the rest visible."""
    axes.set_title(title := legible(title))
    if isinstance(field, SkyMap):
        mollweide(axes, field, title)
    elif field.ndim == 1:
        axes.plot(field, color=colours(1)[0], linewidth=0.6)
    else:
        image = field[len(field) // 2] if field.ndim == 3 else field
        axes.set(facecolor=MISSING, xticks=[], yticks=[])
        axes.imshow(image, origin="lower", cmap="inferno", norm=colour_scale(image))


def draw_skies(figure: Figure | SubFigure, skies: Sequence[tuple[str, Picture]]) -> None:
    """Draw fields under their titles."""
    for axes, (title, field) in zip(panels(figure, len(skies)), skies, strict=True):
        draw_field(axes, field, title)


def draw_cell_map(axes: Axes, cells: SkyMap, flags: SkyMap, sky: SkyMap, title: str, **style: Any) -> None:
    """Draw a map of cells in the view of their `sky`, dark grey where they are flagged."""
    view, flagged = view_of(sky), flags.listed > 0
    mollweide(axes, cells.with_values(np.where(flagged, np.nan, cells.listed)), title, view=view, **style)
    grey = {"cmap": ListedColormap([FLAGGED]), "vmin": 0, "vmax": 1}
    mollweide(axes, cells.with_values(np.where(flagged, 1, np.nan)), title, bar=False, view=view, **grey)


def wavelength_axis(axes: Axes, model: SkyModel[Any]) -> Array:
    """Make the horizontal axis that of a model's wavelengths, and give them."""
    sizes = model.table_.wavelengths
    ticks = sizes[:: len(sizes) // 10 + 1]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{size:.3g}" for size in ticks])
    axes.minorticks_off()
    axes.set_xlabel(f"wavelength ({'degrees' if model.grid_.nside else 'pixels'})")
    return sizes


def draw_departures(axes: Axes, model: SkyModel[Any], features: Array) -> None:
    """Draw how far a map lies from the training at each scale."""
    sizes, departures = wavelength_axis(axes, model), model.departures(features)
    axes.bar(sizes, np.nan_to_num(departures), sizes * min(0.4, 1.5 / len(sizes) ** 0.5), color=colours(1)[0])
    axes.axhline(1, color="0.3", linestyle=":", label="a training map")
    highest = max(3, 1.2 * np.nanmax([1, *departures]))
    axes.set(ylabel="rms departure (deviations)", title="novelty by scale", ylim=(0, highest))
    axes.legend(loc="upper right")


def target_names(targets: Sequence[str]) -> list[str]:
    """Give the targets' names, or their numbers if a figure cannot hold them."""
    if all(map(fits_a_figure, targets)):
        return list(targets)
    return [f"target {t + 1}" for t in range(len(targets))]


def draw_recovery(figure: Figure, held_out: HeldOutErrors, targets: Sequence[str]) -> None:
    """Draw the held-out estimates of each target against its labels."""
    every = panels(figure, len(targets))
    figure.set_size_inches(min(5 * len(targets), 10), 4 * -(-len(targets) // _COLUMNS))
    few = len(held_out.points) <= _MOST_ERROR_BARS
    size, colour = 3 if few else 1.5, colours(1)[0]
    for axes, name, points in zip(every, target_names(targets), held_out.points.T, strict=True):
        label, estimate, error = points
        bars = error if few else None
        axes.errorbar(
            label, estimate, bars, fmt="o", markersize=size, color=colour, elinewidth=0.5, alpha=0.6
        )
        axes.axline((label[0], label[0]), slope=1, color="0.3", linewidth=0.8)
        axes.set(xlabel=f"true {name}", ylabel=f"estimated {name}")


def draw_estimates(axes: Axes, held_out: HeldOutErrors, found: Estimates, index: int) -> None:
    """Draw one map's estimates of the first two targets, or of the one, among the training's labels."""
    count, names = len(found.targets), target_names(found.targets)
    values = found.values.reshape(-1, count)[index]
    covariance, labels = found.covariance.reshape(-1, count, count)[index], held_out.points[:, 0]
    red = colours(6)[5]
    if count == 1:
        axes.hist(labels[:, 0], 20, color="0.8", label="training")
        for bars in (1, 2):
            half = bars * np.sqrt(covariance[0, 0])
            axes.axvspan(values[0] - half, values[0] + half, color=red, alpha=0.3, linewidth=0)
        axes.axvline(values[0], color=red, label="this map")
        axes.set(xlabel=names[0], ylabel="samples", title="within 1 and 2 error bars")
    else:
        axes.scatter(labels[:, 0], labels[:, 1], 10, "0.6", linewidths=0, label="training")
        turn = np.linspace(0, 2 * np.pi, 100)
        variances, directions = np.linalg.eigh(covariance[:2, :2])
        circle = directions * np.sqrt(variances.clip(0)) @ [np.cos(turn), np.sin(turn)]
        for share in (0.68, 0.95):
            outline = values[:2, None] + np.sqrt(-2 * np.log(1 - share)) * circle
            axes.fill(*outline, color=red, alpha=0.3, linewidth=0)
        axes.plot(*values[:2], "+", color=red, label="this map")
        axes.set(xlabel=names[0], ylabel=names[1], title="68% and 95% regions")
    axes.legend(loc="upper right", frameon=True)


def draw_cell_estimates(figure: Figure, found: Estimates, index: int, sky: SkyMap) -> None:
    """Draw the estimates of each cell of one map, and their errors."""
    maps, names = found.maps(index), target_names(found.targets)
    every = iter(panels(figure, 2 * len(names), 2))
    for target, name in enumerate(names):
        for column, title in (("VALUE", name), ("ERROR", f"error of {name}")):
            cells = maps[f"{column}_{target}"]
            seen = cells.listed[~np.isnan(cells.listed)]
            span = {"vmin": seen.min(), "vmax": seen.max()} if seen.size else {}
            draw_cell_map(next(every), cells, maps["UNLIKE"], sky, title, cmap="viridis", **span)
