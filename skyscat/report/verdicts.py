"""Panels about the maps that a model has judged, and about a regression."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from skyscat.arrays import Array
from skyscat.learn.model import SkyModel
from skyscat.learn.regression import HeldOutErrors
from skyscat.learn.regressor import Estimates
from skyscat.maps.skymap import SkyMap
from skyscat.report.figures import colours, legible, panels, target_names, wavelength_axis
from skyscat.report.sky import MISSING, colour_scale, mollweide

Picture = SkyMap | Array  # a sky; or a series, an image or a cube

_MOST_ERROR_BARS = 300  # more would hide the points


def draw_field(axes: Axes, field: Picture, title: str, *, coordinates: bool = True) -> None:
    """Draw a map, a series, an image or a cube's middle plane. Bright sources leave the rest visible."""
    axes.set_title(title := legible(title))
    if isinstance(field, SkyMap):
        mollweide(axes, field, title, coordinates=coordinates)
    elif field.ndim == 1:
        axes.plot(field, color=colours(1)[0], linewidth=0.6)
    else:
        image = field[len(field) // 2] if field.ndim == 3 else field
        axes.set(facecolor=MISSING, xticks=[], yticks=[])
        axes.spines[:].set_visible(False)
        axes.imshow(image, origin="lower", cmap="inferno", norm=colour_scale(image))


def draw_skies(figure: Figure | SubFigure, skies: Sequence[tuple[str, Picture]]) -> None:
    """Draw fields under their titles."""
    for axes, (title, field) in zip(panels(figure, len(skies)), skies, strict=True):
        draw_field(axes, field, title, coordinates=False)


def draw_departures(axes: Axes, model: SkyModel[Any], features: Array) -> None:
    """Draw how far a map lies from the training at each scale."""
    used = np.unique(model.table_.coarsest)
    sizes, departures = model.table_.wavelengths[used], model.departures(features)[used]
    wavelength_axis(axes, sizes, "degrees" if model.grid_.nside else "pixels")
    axes.bar(sizes, np.nan_to_num(departures), sizes * min(0.4, 1.5 / len(sizes) ** 0.5), color=colours(1)[0])
    axes.axhline(1, color="0.3", linestyle=":", label="a training map")
    highest = max(3, 1.2 * np.nanmax([1, *departures]))
    axes.set(ylabel="rms departure (deviations)", title="novelty by scale", ylim=(0, highest))
    axes.legend(loc="upper right")


def draw_recovery(figure: Figure, held_out: HeldOutErrors, targets: Sequence[str]) -> None:
    """Draw the held-out estimates of each target against its labels."""
    every = panels(figure, len(targets))
    figure.set_size_inches(min(5 * len(targets), 10), 4 * -(-len(targets) // 3))
    few = len(held_out.points) <= _MOST_ERROR_BARS
    size, colour = 3 if few else 1.5, colours(1)[0]
    for axes, name, points in zip(every, target_names(targets), held_out.points.T, strict=True):
        label, estimate, error = points
        bars = error if few else None
        axes.errorbar(label, estimate, bars, fmt="o", ms=size, color=colour, elinewidth=0.5, alpha=0.6)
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
