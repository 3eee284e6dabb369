"""Panels about a classifier and its verdicts."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from skyscat.arrays import Array
from skyscat.learn.classification import HeldOut
from skyscat.learn.classifier import SkyClassifier
from skyscat.report.figures import MANY_CLASSES, class_names, colours

_ROOM = 0.6  # of the span of the training's samples, that the LDA plane may grow by on each side
_MOST_TICKS = 26  # of classes along an axis, beyond which their numbers would touch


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
    step = len(names) // _MOST_TICKS + 1
    slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if max(map(len, names)) > 3 else {}
    axes.set_xticks(range(0, len(names), step), names[::step], minor=False, **slant)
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


def _separations(classifier: SkyClassifier, scale: int) -> Array:
    """Give ``[class]``: the distance to the nearest other class, by the features that end at `scale`."""
    positions = classifier.model_.discriminant.class_positions(classifier.table_.coarsest == scale)
    return np.sort(np.linalg.norm(positions[:, None] - positions, axis=-1), axis=1)[:, 1]


def draw_scales(axes: Axes, classifier: SkyClassifier) -> None:
    """Draw `_separations` as a table, with the longest wavelength on the left."""
    table = classifier.table_
    scales = np.unique(table.coarsest)[::-1]
    distances = np.transpose([_separations(classifier, scale) for scale in scales])
    names, step = class_names(classifier.classes_), len(distances) // _MOST_TICKS + 1
    image = axes.imshow(distances, cmap="Blues", vmin=0, aspect="auto")
    axes.figure.colorbar(image, label="deviations within a class")
    axes.set_xticks(range(len(scales)), [f"{size:.3g}" for size in table.wavelengths[scales]])
    axes.set_yticks(range(0, len(names), step), names[::step])
    axes.set_xlabel(f"wavelength ({'degrees' if classifier.grid_.nside else 'pixels'})")
