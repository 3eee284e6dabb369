"""Making, lettering and saving figures."""

import base64
import functools
import io
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import matplotlib as mpl
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from skyscat.arrays import Array, PathLike
from skyscat.errors import about, check_choice
from skyscat.io.output import new_file

# Names come from users, so a dollar sign is no formula.
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "font.size": 9.5,
    "hatch.linewidth": 0.4,
    "hatch.color": "0.2",
}
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7f6a00", "#332288")
_DPI = 110
_COLUMNS = 3
_LONGEST_NAME = 32  # characters of a name on an axis; the labels of `skyscat simulate` have up to 30 or so
MANY_CLASSES = 12  # beyond which a name on each tick, or a count in each square, cannot be read
_FORMATS = ("png", "pdf", "svg", "eps", "ps", "jpg", "jpeg", "tif", "tiff", "webp")


def colours(count: int) -> list[Any]:
    """Give distinct colours; up to eight are safe for colour-blind readers."""
    if count <= len(_PALETTE):
        return list(_PALETTE[:count])
    return list(mpl.colormaps["turbo"](np.linspace(0.1, 0.9, count)))  # its ends are too dark to draw on


@functools.cache
def _glyphs() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap())


def _fits_a_figure(name: str, longest: int = _LONGEST_NAME) -> bool:
    """Tell whether a name is short, and has only characters that the figures' font has."""
    return len(name) <= longest and set(map(ord, name)) <= _glyphs()


def legible(text: str, most_lines: int = 2) -> str:
    """Wrap a text, with a question mark for each character that the font lacks."""
    lines = ("".join(c if ord(c) in _glyphs() else "?" for c in line) for line in text.splitlines())
    return "\n".join(textwrap.fill(line, 36, max_lines=most_lines, placeholder="…") for line in lines)


def panels(figure: Figure | SubFigure, count: int, columns: int | None = None) -> list[Axes]:
    """Lay out axes for some maps, and size a figure for them."""
    columns = columns or (2 if count == 4 else min(count, _COLUMNS))
    rows = -(-count // columns)
    if isinstance(figure, Figure):
        figure.set_size_inches(10, rows * min(5.2 / columns + 0.9, 4))
    return [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def wavelength_axis(axes: Axes, wavelengths: Array, unit: str) -> None:
    """Mark some wavelengths along the horizontal axis, with the longest on the left as for multipoles."""
    ticks = wavelengths[:: len(wavelengths) // 10 + 1]
    axes.set(xscale="log", xlabel=f"wavelength ({unit})")
    axes.set_xticks(ticks, [f"{wavelength:.3g}" for wavelength in ticks])
    axes.minorticks_off()
    axes.invert_xaxis()


def class_names(classes: Array | list[str], longest: int = _LONGEST_NAME) -> list[str]:
    """Give the classes' labels or, if a figure cannot hold them all, their numbers, as in a FITS file."""
    names = list(map(str, classes))
    if len(names) <= MANY_CLASSES and all(_fits_a_figure(name, longest) for name in names):
        return names
    return [str(number) for number in range(len(names))]


def target_names(targets: Sequence[str]) -> list[str]:
    """Give the targets' names, or their numbers if a figure cannot hold them."""
    if all(map(_fits_a_figure, targets)):
        return list(targets)
    return [f"target {t}" for t in range(len(targets))]


def check_format(path: PathLike) -> None:
    """Refuse a file name whose ending is no format for figures."""
    with about(path):
        check_choice("a figure's ending", Path(path).suffix.lower()[1:], _FORMATS)


class NotebookFigure(Figure):
    """A figure that a notebook shows, and only once, whether or not pyplot knows it."""

    def png(self) -> str:
        """Give the picture in base 64."""
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return base64.b64encode(buffer.getvalue()).decode()

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        if self.canvas.manager and "inline" in mpl.get_backend():
            from matplotlib import pyplot

            pyplot.close(self)  # or the end of the cell would show it again
        return {"image/png": self.png()}


def drawn(draw: Callable[[Figure], None], figure: NotebookFigure | None = None) -> NotebookFigure:
    """Draw in skyscat's style, by default on a figure that pyplot does not know."""
    with mpl.rc_context(_STYLE):
        figure = figure or NotebookFigure(layout="constrained", dpi=_DPI)
        draw(figure)
        for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
            if axis.get_scale() == "log":  # matplotlib writes its powers of ten as formulas
                for label in axis.get_ticklabels(which="both"):
                    label.set_parse_math(True)
    return figure


def deliver(draw: Callable[[Figure], None], path: PathLike | None, *, overwrite: bool) -> Figure:
    """Draw to a file or, without a path, on a pyplot figure that can be shown."""
    if path is None:
        from matplotlib import pyplot

        known = pyplot.figure(layout="constrained", FigureClass=NotebookFigure)
        return drawn(draw, cast(NotebookFigure, known))
    check_format(path)
    figure = drawn(draw)
    with new_file(path, overwrite=overwrite) as draft:
        figure.savefig(draft)
    return figure
