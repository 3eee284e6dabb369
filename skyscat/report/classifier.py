"""Panels about a classifier and its verdicts."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from skyscat.arrays import Array
from skyscat.learn.calibration import HeldOut
from skyscat.learn.classifier import Prediction, SkyClassifier
from skyscat.maps.skymap import SkyMap
from skyscat.report.figures import colours
from skyscat.report.sky import MISSING, mollweide, view_of
from skyscat.report.verdicts import (
    FLAGGED,
    LONGEST_NAME,
    draw_cell_map,
    fits_a_figure,
    panels,
    wavelength_axis,
)

MANY_CLASSES = 12  # beyond which a legend, or a count in each square, cannot be read
_ROOM = 0.6  # of the span of the training's samples, that the LDA plane may grow by on each side
_PALE = 0.35  # of a class's colour, in a cell that is unlike every class
_MOST_PROBABILITIES = 5  # maps, of the classes that are likeliest in a sky


def class_names(classes: Array | list[str], longest: int = LONGEST_NAME) -> list[str]:
    """Give the classes' labels or, if a figure cannot hold them all, their numbers from 1."""
    names = list(map(str, classes))
    if len(names) <= MANY_CLASSES and all(fits_a_figure(name, longest) for name in names):
        return names
    return [str(number + 1) for number in range(len(names))]


def draw_confusion(axes: Axes, confusion: Array, classes: Array | list[str]) -> None:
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
        places, whole = places[np.isfinite(places).all(axis=1)], len(places) == 1
        # One wild cell would shrink the training's samples to a dot.
        low, high = held_out.plane[:, 1:].min(axis=0), held_out.plane[:, 1:].max(axis=0)
        near = places.clip(low - _ROOM * (high - low), high + _ROOM * (high - low))
        beyond = (near != places).any(axis=1)
        own_name, marker = ("this map", "*") if whole else ("this map's cells", "x")
        for chosen, name, shape in (~beyond, own_name, marker), (beyond, f"{own_name}, beyond the plot", "D"):
            if chosen.any():
                size = 220 if shape == "*" else 18
                x, y = near[chosen].T
                handles.append(axes.scatter(x, y, size, "black", marker=shape, linewidths=0.8))
                names.append(name)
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
    shares = np.array([np.nansum(maps[f"P_{c}"].listed) for c in range(len(names))])
    likeliest = np.argsort(-shares, kind="stable")
    shown = np.sort(likeliest[:_MOST_PROBABILITIES])
    if not (maps["UNLIKE"].listed == 0).any():  # every panel would be grey
        shown = shown[:0]
    first, *others = panels(figure, 1 + len(shown))
    figure.set_figheight(figure.get_figheight() + 0.5)
    keys = draw_classes(first, prediction, index, sky, "class")
    first.set_anchor("S")  # level with its neighbours, which rest on their colour bars
    if len(shown) and np.nansum(maps["UNLIKE"].listed):
        keys.append(Patch(color=FLAGGED, label="unlike every class: no probability"))
    labels = [str(key.get_label()) for key in keys]
    wide = max(map(len, labels)) > 24
    figure.legend(keys, labels, loc="outside upper center", ncols=3 if wide else 4)
    for c, axes in zip(shown, others, strict=True):
        style = {"cmap": "viridis", "vmin": 0, "vmax": 1}
        draw_cell_map(axes, maps[f"P_{c}"], maps["UNLIKE"], sky, f"P({names[c]})", **style)


def draw_classes(axes: Axes, prediction: Prediction, index: int, sky: SkyMap, title: str) -> list[Patch]:
    """Draw the class of each cell of one map, pale where it is only the least bad. Gives a legend's keys."""
    maps, names = prediction.maps(index), class_names(prediction.classes)
    full = np.array([to_rgb(colour) for colour in colours(len(names))])
    palette = np.vstack([full, 1 - _PALE * (1 - full)])
    names += [f"unlike all; nearest {name}" for name in names]
    codes = maps["CLASS"].listed + len(full) * maps["UNLIKE"].listed
    style = {"cmap": ListedColormap(palette), "vmin": -0.5, "vmax": len(palette) - 0.5}
    mollweide(axes, maps["CLASS"].with_values(codes), title, bar=False, view=view_of(sky), **style)
    found, counts = np.unique(codes[~np.isnan(codes)].astype(int), return_counts=True)
    commonest = np.sort(found[np.argsort(-counts, kind="stable")[:MANY_CLASSES]])
    keys = [Patch(color=palette[code], label=names[code]) for code in commonest]
    return [*keys, Patch(color=MISSING, label="too little sky")]
