"""Maps in the Mollweide projection, with longitude 0 at the centre and growing to the left."""

import functools
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse
from matplotlib.ticker import MaxNLocator

from skyscat import healpix
from skyscat.arrays import Array
from skyscat.io.skymap import SkyMap

MISSING = "0.82"
_HEIGHT = 360
_FINEST = 256


@functools.cache
def _view() -> tuple[Array, Array]:
    """Give which picture elements are on the sky, and the direction of those."""
    y, x = (np.indices((_HEIGHT, 2 * _HEIGHT)) + 0.5) / [[[_HEIGHT / 2]], [[_HEIGHT]]] - 1
    inside = x**2 + y**2 < 1
    angle = np.arcsin(y[inside])
    z = (2 * angle + np.sin(2 * angle)) / np.pi
    flat = np.sqrt(1 - z**2) * np.exp(-1j * np.pi * x[inside] / np.cos(angle))
    return inside, np.c_[flat.real, flat.imag, z]


def mollweide(axes: Axes, sky: SkyMap, title: str = "", *, bar: bool = True, **style: Any) -> None:
    """Draw a map, grey where it is missing. `style` goes to ``imshow``.

    By default the colours span the 1st to the 99th percentile.
    """
    sky, (inside, directions) = sky.degraded(min(sky.nside, _FINEST)), _view()
    picture = np.full(inside.shape, np.nan)
    picture[inside] = sky.values[healpix.containing(sky.nside, directions)]
    if "vmin" not in style and np.isfinite(picture).any():
        style["vmin"], style["vmax"] = np.nanpercentile(picture, [1, 99])
    style.setdefault("cmap", mpl.colormaps["inferno"])
    axes.add_patch(Ellipse((0, 0), 4, 2, facecolor=MISSING, zorder=-1))
    image = axes.imshow(picture, origin="lower", extent=(-2, 2, -1, 1), interpolation="nearest", **style)
    axes.set_axis_off()
    axes.set_title(title)
    if bar:
        place: dict[str, Any] = {"ax": axes, "location": "bottom", "shrink": 0.6, "aspect": 35, "pad": 0.03}
        axes.figure.colorbar(image, label=sky.unit or "", ticks=MaxNLocator(4), **place)


def draw_map(figure: Figure, sky: SkyMap, title: str) -> None:
    """Fill a figure with one map, and say how to read it."""
    figure.set_size_inches(8, 5)
    frame = f"{sky.frame} frame" if sky.frame else "frame not stated"
    grid = f"nside {sky.nside}, {frame}; longitude 0 is central and grows to the left"
    mollweide(figure.add_subplot(), sky, f"{title}\n{grid}".strip())
