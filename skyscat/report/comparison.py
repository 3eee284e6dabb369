"""One self-contained HTML page about a comparison of descriptors."""

import functools
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from skyscat.arrays import PathLike
from skyscat.learn.classification import HeldOut
from skyscat.learn.standings import Comparison, Score, Standing
from skyscat.report.classifier import draw_confusion
from skyscat.report.figures import MANY_CLASSES, class_names, colours
from skyscat.report.html import EVENED, picture_of, write_page

_LONGEST = 12  # characters of a class's name, beside several small matrices
KEY = (
    "Held-out scores with their own 95% intervals. A filled point is within the paired error of first. "
    "Orange is for patches and slices, and the dotted line is chance."
)


def draw_standings(axes: Axes, standings: Sequence[Standing]) -> None:
    """Draw one target's scores with their intervals. Those within the paired error of first are filled."""
    first = standings[0]
    for place, own in enumerate(standings):
        colour = colours(2)[own.sees in ("patches", "slices")]
        axes.hlines(place, own.low, own.high, color=colour)
        axes.plot(own.score, place, "o", color=colour, markerfacecolor=colour if own.tied else "white")
    axes.axvline(first.chance, color="0.4", linestyle=":")
    axes.set_yticks(range(len(standings)), [own.descriptor for own in standings])
    axes.set(xlim=(0, None if first.target else 1.02), ylim=(len(standings) - 0.5, -0.5))
    axes.set_xlabel(f"rms error of {first.target}" if first.target else "accuracy", parse_math=False)
    axes.grid(axis="x", alpha=0.25)


def _draw_targets(figure: Figure, tables: Sequence[Sequence[Standing]]) -> None:
    figure.set_size_inches(8.5, len(tables) * (1 + 0.3 * len(tables[0])))
    for place, standings in enumerate(tables, 1):
        draw_standings(figure.add_subplot(len(tables), 1, place), standings)


def _draw_confusions(figure: Figure, scores: Sequence[Score], classes: list[str]) -> None:
    columns = min(len(scores), 4 if len(classes) < 5 else 2 if len(classes) <= MANY_CLASSES else 1)
    rows = -(-len(scores) // columns)
    figure.set_size_inches(10, rows * min(9.5 / columns, 2.8 + 0.45 * len(classes)))
    for place, score in enumerate(scores, 1):
        assert isinstance(score.held_out, HeldOut)
        axes = figure.add_subplot(rows, columns, place)
        draw_confusion(axes, score.held_out.confusion, classes)
        axes.set_title(f"{score.name}\n{score.held_out.accuracy:.1%}")


def write_comparison(path: PathLike, comparison: Comparison, *, overwrite: bool = False) -> None:
    """Write the table, the scores and any confusion matrices."""
    c, inputs = comparison, comparison.inputs
    sections = [("Scores", KEY, picture_of(functools.partial(_draw_targets, tables=c.standings)))]
    labels, shown = list(map(str, c.classes)), class_names(c.classes, _LONGEST)
    if labels:
        confusions = picture_of(functools.partial(_draw_confusions, scores=c.scores, classes=shown))
        sections.append(("Confusion matrices", "Held-out samples, by true and predicted class.", confusions))
    settings = {
        "classes": labels == shown and ", ".join(labels),
        "files": len(inputs["maps"]),
        "method": inputs["method"].upper()
        + (f" on {inputs['pca']} principal components" if inputs["pca"] else ""),
        **{name: inputs[name] for name in ("beam", "noise", "exact", "transform")},
        "masks": c.evened and EVENED,
        **inputs["descriptors"],
    }
    write_page(
        path,
        "comparison.html",
        overwrite=overwrite,
        title="skyscat comparison of descriptors",
        comparison=c,
        key=labels != shown and dict(zip(labels, shown, strict=True)),
        sections=sections,
        settings=settings,
    )
