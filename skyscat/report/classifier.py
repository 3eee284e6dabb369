"""Panels about a classifier and its verdicts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch

from skyscat.arrays import Array
from skyscat.io.skymap import SkyMap
from skyscat.learn.calibration import HeldOut
from skyscat.learn.classifier import Prediction, SkyClassifier
from skyscat.learn.features import table_of
from skyscat.observing import Field
from skyscat.report.figures import colours
from skyscat.report.sky import MISSING, mollweide

_COLUMNS = 3


def draw_confusion(axes: Axes, confusion: Array, classes: Array) -> None:
    """Draw counts ``[true, predicted]``, shaded by their share of each row."""
    shares = confusion / confusion.sum(axis=1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(confusion):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=colour)
    names = list(map(str, classes))
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="predicted class", ylabel="true class")


def draw_plane(axes: Axes, held_out: HeldOut, classes: Array) -> None:
    """Draw held-out samples on the first LDA axes."""
    label, x, y = held_out.plane.T
    size = 18 if len(x) < 300 else 7
    handles = [
        axes.scatter(x[label == c], y[label == c], size, colour, alpha=0.7, linewidths=0)
        for c, colour in enumerate(colours(len(classes)))
    ]
    axes.legend(handles, map(str, classes), loc="upper left", bbox_to_anchor=(1, 1), markerscale=2)
    axes.set_xlabel("first LDA axis (deviations within a class)")
    axes.set_ylabel("second LDA axis" if len(classes) > 2 else "log distance from the nearer class")


def separations(classifier: SkyClassifier) -> Array:
    """Give ``[scale, class]``: the distance to the nearest other class by one scale's features.

    A feature belongs to its coarsest scale. Distances are in deviations within a class.
    """
    discriminant = classifier.model_.discriminant
    scale_of = table_of(classifier.settings_).coarsest[classifier.columns_]
    result = np.full((classifier.settings_.scales, len(classifier.classes_)), np.nan)
    for scale in np.unique(scale_of):
        positions = discriminant.class_positions(scale_of == scale)
        result[scale] = np.sort(np.linalg.norm(positions[:, None] - positions, axis=-1), axis=1)[:, 1]
    return result


def draw_scales(axes: Axes, classifier: SkyClassifier) -> None:
    """Draw `separations` against wavelength."""
    sizes, palette = classifier.settings_.wavelengths, colours(len(classifier.classes_))
    markers = np.linspace(11, 5, len(palette))  # two rivals share a line, and both must show
    handles = [
        axes.plot(sizes, line, "o-", color=colour, markersize=marker)[0]
        for line, colour, marker in zip(separations(classifier).T, palette, markers, strict=True)
    ]
    axes.margins(y=0.15)
    axes.set_xscale("log")
    ticks = sizes[:: len(sizes) // 10 + 1]
    axes.set_xticks(ticks, [f"{size:.3g}" for size in ticks])
    axes.minorticks_off()
    axes.set(
        xlabel=f"wavelength ({classifier.settings_.scale_unit})",
        ylabel="distance to the nearest class (deviations)",
        ylim=(0, None),
    )
    axes.grid(alpha=0.25)
    axes.legend(handles, map(str, classifier.classes_), loc="upper left", bbox_to_anchor=(1, 1))


def _panels(figure: Figure | SubFigure, count: int) -> list[Axes]:
    columns = 2 if count == 4 else min(count, _COLUMNS)
    rows = -(-count // columns)
    if isinstance(figure, Figure):
        figure.set_size_inches(10, rows * min(5.2 / columns + 0.9, 4))
    return [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def draw_skies(figure: Figure | SubFigure, skies: Sequence[tuple[str, Field]]) -> None:
    """Draw maps, series, images or the middle planes of cubes, under their titles."""
    for axes, (title, field) in zip(_panels(figure, len(skies)), skies, strict=True):
        if isinstance(field, SkyMap):
            mollweide(axes, field, title)
            continue
        axes.set_title(title)
        if field.ndim == 1:
            axes.plot(field, color=colours(1)[0], linewidth=0.6)
        else:
            low, high = np.nanpercentile(field, [1, 99])
            image = field[len(field) // 2] if field.ndim == 3 else field
            axes.set(facecolor=MISSING, xticks=[], yticks=[])
            axes.imshow(image, origin="lower", cmap="inferno", vmin=low, vmax=high)


def draw_cells(figure: Figure, prediction: Prediction, index: int, sky: SkyMap) -> None:
    """Draw one map, the class of its cells, and the probability of each class."""
    maps, names = prediction.maps(index), list(map(str, prediction.classes))
    first, second, *others = _panels(figure, 2 + len(names))
    mollweide(first, sky, "the map, as measured")
    palette = [*colours(len(names)), "black"]
    verdict = maps["CLASS"].with_values(np.where(maps["UNLIKE"].values > 0, len(names), maps["CLASS"].values))
    style: dict[str, Any] = {"cmap": ListedColormap(palette), "vmin": -0.5, "vmax": len(names) + 0.5}
    mollweide(second, verdict, "class", bar=False, **style)
    second.set_anchor("S")  # level with its neighbours, which rest on their colour bars
    handles = [Patch(color=colour) for colour in (*palette, MISSING)]
    figure.legend(
        handles, [*names, "unlike every class", "too little sky"], loc="outside upper center", ncols=3
    )
    for c, axes in enumerate(others):
        mollweide(axes, maps[f"P_{c}"], f"P({names[c]})", cmap="viridis", vmin=0, vmax=1)
