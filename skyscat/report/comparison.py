"""One self-contained HTML page about a comparison of descriptors."""

import functools
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from skyscat import __version__
from skyscat.arrays import PathLike
from skyscat.learn.comparison import Comparison, Score
from skyscat.report.classifier import draw_confusion
from skyscat.report.figures import MANY_CLASSES, class_names, colours
from skyscat.report.html import one_panel, picture_of, write_page

_LONGEST = 12  # characters of a class's name, beside several small matrices


def draw_accuracies(axes: Axes, scores: Sequence[Score]) -> None:
    """Draw each accuracy with its interval, coloured by what the descriptor sees."""
    views = sorted({score.sees for score in scores})
    palette = dict(zip(views, colours(len(views)), strict=True))
    for row, score in enumerate(scores):
        low, high = score.held_out.interval
        axes.hlines(row, 100 * low, 100 * high, color=palette[score.sees])
        axes.plot(100 * score.held_out.accuracy, row, "o", color=palette[score.sees], label=score.sees)
        unknown = 100 * (score.held_out.accuracy - score.loss)
        axes.plot(unknown, row, "x", color="0.2", label="unknown instrument")
    axes.axvline(100 * scores[0].held_out.chance, color="0.4", linestyle=":", label="chance")
    axes.set_yticks(range(len(scores)), [score.name for score in scores])
    axes.set(xlabel="held-out accuracy (%)", xlim=(0, 101), ylim=(len(scores) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.25)
    keys = {label: key for key, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    labels = [*views, "unknown instrument", "chance"]
    axes.legend([keys[label] for label in labels], labels, loc="upper left", bbox_to_anchor=(1, 1))


def _draw_confusions(figure: Figure, scores: Sequence[Score], classes: list[str]) -> None:
    columns = min(len(scores), 4 if len(classes) < 5 else 2 if len(classes) <= MANY_CLASSES else 1)
    rows = -(-len(scores) // columns)
    figure.set_size_inches(10, rows * min(9.5 / columns, 2.8 + 0.45 * len(classes)))
    for place, score in enumerate(scores, 1):
        axes = figure.add_subplot(rows, columns, place)
        draw_confusion(axes, score.held_out.confusion, classes)
        axes.set_title(f"{score.name}\n{score.held_out.accuracy:.1%}")


def write_comparison(path: PathLike, comparison: Comparison, *, overwrite: bool = False) -> None:
    """Write the table, the accuracies and the confusion matrices."""
    c, inputs = comparison, comparison.inputs
    accuracies = picture_of(
        one_panel(lambda axes: draw_accuracies(axes, c.scores), 1.2 + 0.35 * len(c.scores))
    )
    labels, shown = list(map(str, c.classes)), class_names(c.classes, _LONGEST)
    confusions = picture_of(functools.partial(_draw_confusions, scores=c.scores, classes=shown))
    settings = {
        "classes": labels == shown and ", ".join(labels),
        "files": len(inputs["maps"]),
        "samples": c.cells
        and f"the nside-{c.cells} cells of nside-{inputs['nside']} maps that are clear of the mask",
        "method": inputs["method"].upper()
        + (f" on {inputs['pca']} principal components" if inputs["pca"] else ""),
        **{name: inputs[name] for name in ("beam", "noise", "exact")},
        "transform": inputs["transform"],
        "masks of the classes": c.evened and "differed, so each map was seen through those of all classes",
        **inputs["descriptors"],
        **{name: f"left out: {cause}" for name, cause in c.left_out.items()},
        "skyscat": __version__,
    }
    write_page(
        path,
        "comparison.html",
        overwrite=overwrite,
        title="skyscat comparison of descriptors",
        scores=c.scores,
        cells=c.cells,
        key=labels != shown and dict(zip(labels, shown, strict=True)),
        sections=[
            ("Accuracy", "The 95% intervals allow for the likeness of a group's samples.", accuracies),
            ("Confusion matrices", "Held-out samples, by true and predicted class.", confusions),
        ],
        settings={name: value for name, value in settings.items() if value},
    )
