"""Panels about a classifier and its verdicts."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from skyscat.arrays import Array
from skyscat.io.skymap import SkyMap
from skyscat.learn.calibration import HeldOut
from skyscat.learn.classifier import Prediction, SkyClassifier
from skyscat.report.figures import colours
from skyscat.report.sky import MISSING
from skyscat.report.verdicts import FLAGGED, draw_cell_map, fits_a_figure, panels, wavelength_axis

MANY_CLASSES = 12  # beyond which a legend, or a count in each square, cannot be read
_MOST_PROBABILITIES = 5  # maps, of the classes that are likeliest in a sky


def class_names(classes: Array) -> list[str]:
    """Give the classes' labels or, if a figure cannot hold them all, their numbers from 1."""
    names = list(map(str, classes))
    if len(names) <= MANY_CLASSES and all(map(fits_a_figure, names)):
        return names
    return [str(number + 1) for number in range(len(names))]


def draw_confusion(axes: Axes, confusion: Array, classes: Array) -> None:
    """Draw counts ``[true, predicted]``, shaded by their share of each row."""
    shares, names = confusion / confusion.sum(axis=1, keepdims=True).clip(1), class_names(classes)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    if len(names) > MANY_CLASSES:
        axes.figure.colorbar(image, label="share of the true class", shrink=0.7)
    else:
        for (row, column), count in np.ndenumerate(confusion):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour)
    step = len(names) // 26 + 1
    slanted: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(
        range(0, len(names), step), names[::step], **(slanted if len(max(names, key=len)) > 3 else {})
    )
    axes.set_yticks(range(0, len(names), step), names[::step])
    axes.set(xlabel="predicted class", ylabel="true class")


def draw_plane(axes: Axes, held_out: HeldOut, classes: Array, places: Array | None = None) -> None:
    """Draw held-out samples on the first LDA axes, and the `places` ``[sample, 2]`` of a classified map."""
    label, x, y = held_out.plane.T
    names, size = class_names(classes), 18 if len(x) < 300 else 7
    handles: list[Any] = []
    for c, colour in enumerate(colours(len(names))):
        own = label == c
        handles.append(axes.scatter(x[own], y[own], size, [colour], alpha=0.7, linewidths=0))
        if len(names) > MANY_CLASSES and own.any():
            axes.text(np.median(x[own]), np.median(y[own]), names[c], ha="center", va="center", fontsize=7)
    if len(names) > MANY_CLASSES:
        handles, names = [], []
    if places is not None:
        one = len(places) == 1
        handles.append(
            axes.scatter(
                places[:, 0],
                places[:, 1],
                220 if one else 14,
                "black",
                marker="*" if one else "x",
                linewidths=0.8,
                edgecolors="white" if one else None,
            )
        )
        names.append("this map" if one else "its cells")
    if handles:
        legend = axes.legend(handles, names, loc="upper left", bbox_to_anchor=(1, 1))
        for handle in legend.legend_handles:
            handle.set_sizes([90])  # type: ignore[union-attr]
    axes.set_xlabel("first LDA axis (deviations within a class)")
    axes.set_ylabel("second LDA axis" if len(classes) > 2 else "log distance from the nearer class")


def separations(classifier: SkyClassifier) -> Array:
    """Give ``[scale, class]``: the distance to the nearest other class by one scale's features.

    A feature belongs to its coarsest scale. Distances are in deviations within a class.
    """
    discriminant = classifier.model_.discriminant
    table = classifier.table_
    scale_of = table.coarsest
    result = np.full((len(table.wavelengths), len(classifier.classes_)), np.nan)
    for scale in np.unique(scale_of):
        positions = discriminant.class_positions(scale_of == scale)
        result[scale] = np.sort(np.linalg.norm(positions[:, None] - positions, axis=-1), axis=1)[:, 1]
    return result


def draw_scales(axes: Axes, classifier: SkyClassifier) -> None:
    """Draw `separations` against wavelength."""
    sizes, names = wavelength_axis(axes, classifier), class_names(classifier.classes_)
    few = len(names) <= MANY_CLASSES
    markers = np.linspace(11, 5, len(names)) * few  # two rivals share a line, and both must show
    handles = [
        axes.plot(sizes, line, "o-", color=colour, markersize=marker, linewidth=1.5 if few else 0.7)[0]
        for line, colour, marker in zip(separations(classifier).T, colours(len(names)), markers, strict=True)
    ]
    axes.margins(y=0.15)
    axes.set(ylabel="distance to the nearest class (deviations)", ylim=(0, None))
    axes.grid(alpha=0.25)
    if few:
        axes.legend(handles, names, loc="upper left", bbox_to_anchor=(1, 1))


def draw_cells(figure: Figure, prediction: Prediction, index: int, sky: SkyMap) -> None:
    """Draw the class of each cell of one map, and the probabilities of its likeliest classes."""
    maps, names = prediction.maps(index), class_names(prediction.classes)
    shares = np.array([np.nansum(maps[f"P_{c}"].values) for c in range(len(names))])
    likeliest = np.argsort(-shares, kind="stable")
    shown, palette = np.sort(likeliest[:_MOST_PROBABILITIES]), colours(len(names))
    if not (maps["UNLIKE"].values == 0).any():  # every panel would be grey
        shown = shown[:0]
    first, *others = panels(figure, 1 + len(shown))
    figure.set_figheight(figure.get_figheight() + 0.5)
    style = {"cmap": ListedColormap(palette), "vmin": -0.5, "vmax": len(names) - 0.5, "bar": False}
    draw_cell_map(first, maps["CLASS"], maps["UNLIKE"], sky, "class", **style)
    first.set_anchor("S")  # level with its neighbours, which rest on their colour bars
    listed = np.sort(likeliest[:MANY_CLASSES])
    handles = [Patch(color=colour) for colour in (*(palette[c] for c in listed), FLAGGED, MISSING)]
    titles = [*(names[c] for c in listed), "unlike every class", "too little sky"]
    figure.legend(
        handles, titles, loc="outside upper center", ncols=4 if len(max(titles, key=len)) > 18 else 5
    )
    for c, axes in zip(shown, others, strict=True):
        draw_cell_map(
            axes, maps[f"P_{c}"], maps["UNLIKE"], sky, f"P({names[c]})", cmap="viridis", vmin=0, vmax=1
        )
