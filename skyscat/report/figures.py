"""Making and saving figures."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from skyscat.arrays import PathLike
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
}
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7f6a00", "#332288")
_DPI = 110
_FORMATS = ("png", "pdf", "svg", "eps", "ps", "jpg", "jpeg", "tif", "tiff", "webp")


def colours(count: int) -> list[Any]:
    """Give distinct colours; up to eight are safe for colour-blind readers."""
    return list(
        _PALETTE[:count] if count <= len(_PALETTE) else mpl.colormaps["turbo"].resampled(count)(range(count))
    )


def check_format(path: PathLike) -> None:
    """Refuse a file name whose ending is no format for figures."""
    with about(path):
        check_choice("a figure's ending", Path(path).suffix.lower()[1:], _FORMATS)


def drawn(draw: Callable[[Figure], None], figure: Figure | None = None) -> Figure:
    """Draw in skyscat's style, by default on a figure that pyplot does not know."""
    with mpl.rc_context(_STYLE):
        figure = figure or Figure(layout="constrained", dpi=_DPI)
        draw(figure)
        for axes in figure.axes:
            _parse_powers(axes.xaxis)
            _parse_powers(axes.yaxis)
    return figure


def _parse_powers(axis: Axis) -> None:
    """Let a logarithmic axis have formulas again, since matplotlib writes its powers of ten as such."""
    if axis.get_scale() == "log":
        for label in axis.get_ticklabels(which="both"):
            label.set_parse_math(True)


def deliver(draw: Callable[[Figure], None], path: PathLike | None, *, overwrite: bool) -> Figure:
    """Draw to a file or, without a path, on a pyplot figure that can be shown."""
    if path is None:
        from matplotlib import pyplot

        return drawn(draw, pyplot.figure(layout="constrained"))
    check_format(path)
    figure = drawn(draw)
    with new_file(path, overwrite=overwrite) as draft:
        figure.savefig(draft)
    return figure
