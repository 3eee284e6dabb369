"""Pictures of maps: the whole sky in the Mollweide projection, or a small footprint in the gnomonic one.

Longitude grows to the left.
"""

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import FuncNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse, Rectangle
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from skyscat.arrays import Array
from skyscat.sphere import healpix

if TYPE_CHECKING:  # healpy takes a second to import, and not every report has a sky
    from healpy.projector import SphericalProj

MISSING = "0.82"
_HEIGHT = 480  # picture elements
_WIDEST_ZOOM = math.radians(45)  # from a footprint's centre; beyond it a tangent plane distorts too much
_MARGIN = 1.08
_SAMPLE = 2**14  # pixels that tell a footprint's extent
HALO = [withStroke(linewidth=2, foreground="white")]  # keeps lettering legible on any colour
_PLATE = {"boxstyle": "round,pad=0.15", "facecolor": "white", "alpha": 0.7, "linewidth": 0}
_FRAMES = {
    "galactic": "Galactic coordinates",
    "icrs": "equatorial coordinates (ICRS)",
    "ecliptic": "ecliptic coordinates",
    None: "frame not stated",
}
_SKEWED = 6  # the range of the colours over that of the fainter half: 2 for a Gaussian field


class Sky(Protocol):
    """What is drawn of a `SkyMap`."""

    nside: int
    frame: str | None
    unit: str | None
    pixels: Array | None
    listed: Array

    def degraded(self, nside: int, *, keep_zeros: bool) -> Self:
        """Average down."""


class View(NamedTuple):
    """The direction ``[y, x, 3]`` of each picture element, NaN off the sky."""

    directions: Array
    element: float  # in radians
    zoomed: bool
    projection: "SphericalProj"

    @property
    def extent(self) -> tuple[int, int, int, int]:
        """The picture's edges on its axes."""
        return (-1, 1, -1, 1) if self.zoomed else (-2, 2, -1, 1)

    def outline(self, **style: Any) -> Rectangle | Ellipse:
        """Give the shape of the picture."""
        return Rectangle((-1, -1), 2, 2, **style) if self.zoomed else Ellipse((0, 0), 4, 2, **style)

    def placed(self, longitude: ArrayLike, latitude: ArrayLike) -> Array:
        """Give ``[(x, y), point]``: the places on the axes of directions in degrees; NaN outside them."""
        place = np.array(self.projection.ang2xy(*np.broadcast_arrays(longitude, latitude), lonlat=True))
        place /= self.element * _HEIGHT / 2 if self.zoomed else 1
        return np.where((abs(place) <= self.extent[1]).all(axis=0), place, np.nan)


def _directions(projection: "SphericalProj") -> Array:
    x, y = projection.ij2xy()
    on_sky = ~np.ma.getmaskarray(x)
    directions = np.full((*x.shape, 3), np.nan)
    directions[on_sky] = np.transpose(projection.xy2vec(np.asarray(x[on_sky]), np.asarray(y[on_sky])))
    return directions


@functools.cache
def _whole_sky() -> View:
    from healpy import projector

    projection = projector.MollweideProj(xsize=2 * _HEIGHT)
    return View(_directions(projection), math.pi / _HEIGHT, False, projection)


def view_of(sky: Sky) -> View:
    """Choose the whole sky or, if the observed pixels lie close together, the square that holds them."""
    from healpy import projector

    seen = np.flatnonzero(~np.isnan(sky.listed))
    if not 0 < len(seen) < healpix.count(sky.nside) // 2:
        return _whole_sky()
    sample = seen[:: len(seen) // _SAMPLE + 1]
    vectors = healpix.vectors(sky.nside, sample if sky.pixels is None else sky.pixels[sample])
    x, y, z = centre = vectors.sum(axis=0)
    cosines = vectors @ centre / (np.linalg.norm(centre) or np.inf)
    radius = math.acos(min(cosines.min(), 1)) + healpix.resolution(sky.nside)
    if radius > _WIDEST_ZOOM:
        return _whole_sky()
    longitude = math.degrees(math.atan2(y, x)) % 360
    latitude = math.degrees(math.atan2(z, math.hypot(x, y)))
    element = 2 * _MARGIN * math.tan(radius) / _HEIGHT
    projection = projector.GnomonicProj((longitude, latitude), xsize=_HEIGHT, reso=60 * math.degrees(element))
    return View(_directions(projection), element, True, projection)


def sampled(sky: Sky, view: View) -> Array:
    """Sample a map, after averaging it down to about the size of the picture's elements."""
    finest = 2 ** math.ceil(math.log2(healpix.resolution(1) / view.element))
    sky = sky.degraded(min(sky.nside, finest), keep_zeros=True)
    on_sky = ~np.isnan(view.directions[..., 0])
    wanted = healpix.containing(sky.nside, view.directions[on_sky])
    picture = np.full(on_sky.shape, np.nan)
    picture[on_sky] = healpix.looked_up(sky.listed, sky.pixels, wanted, np.nan)
    return picture


def colour_scale(values: Array) -> Normalize:
    """Span the 1st to the 99th percentile; by asinh if bright parts would leave the rest black."""
    seen = values[np.isfinite(values)]
    low, median, high = np.percentile(seen, [1, 50, 99]) if seen.size else (0, 0, 1)
    if not high - low > _SKEWED * (median - low) > 0:
        return Normalize(low, high)
    knee = (median - low) / 2
    return FuncNorm((lambda x: np.arcsinh((x - low) / knee), lambda y: low + knee * np.sinh(y)), low, high)


def mollweide(
    axes: Axes, sky: Sky, title: str = "", *, bar: bool = True, coordinates: bool = True, **style: Any
) -> None:
    """Draw the `view_of` a map, grey where it is missing. `style` goes to ``imshow``.

    By default the colours are those of `colour_scale`.
    """
    view = view_of(sky)
    show(axes, sampled(sky, view), view, title, unit=(sky.unit or "") if bar else None, **style)
    if coordinates:
        graticule(axes, view, sky.frame)


def show(axes: Axes, picture: Array, view: View, title: str, *, unit: str | None, **style: Any) -> None:
    """Draw a value or a colour for each element of a view. A `unit`, even an empty one, asks for a bar."""
    if not {"vmin", "norm"} & style.keys():
        style["norm"] = colour_scale(picture)
    style.setdefault("cmap", mpl.colormaps["inferno"])
    axes.add_patch(view.outline(facecolor=MISSING, zorder=-1))
    image = axes.imshow(picture, origin="lower", extent=view.extent, interpolation="nearest", **style)
    axes.set_axis_off()
    axes.set_title(title)
    if unit is not None:
        place: dict[str, Any] = {"ax": axes, "location": "bottom", "shrink": 0.6, "aspect": 35, "pad": 0.03}
        if isinstance(image.norm, FuncNorm):
            place |= {"ticks": image.norm.inverse(np.linspace(0, 1, 4)), "format": "{x:.3g}"}
        elif type(image.norm) is Normalize:
            place["ticks"] = MaxNLocator(4)
        axes.figure.colorbar(image, label=unit, **place)


def graticule(axes: Axes, view: View, frame: str | None) -> None:
    """Draw labelled meridians and parallels over a picture, and name their frame under it."""
    longitudes, latitudes = np.array([-179.999, 179.999]), np.array([-90.0, 90.0])
    meridians, parallels = np.arange(-120, 121, 60), np.arange(-60, 61, 30)
    if view.zoomed:
        x, y, z = view.directions.reshape(-1, 3).T
        middle = np.angle(x.mean() + 1j * y.mean(), deg=True)
        longitudes = middle + np.angle((x + 1j * y) * np.exp(-1j * np.radians(middle)), deg=True)
        latitudes = np.degrees(np.arcsin(z))
        meridians, parallels = _round_angles(longitudes), _round_angles(latitudes)
    along, across = (np.linspace(angles.min(), angles.max(), 720) for angles in (latitudes, longitudes))
    lines = [(view.placed(angle, along), f"{angle % 360:g}°", 1) for angle in meridians]
    lines += [(view.placed(across, angle), f"{angle:+zg}°".replace("+0°", "0°"), 0) for angle in parallels]
    ticks: tuple[dict[float, str], dict[float, str]] = {}, {}
    for line, label, edge in lines:  # a meridian is labelled at the bottom, and a parallel on the left
        if np.isnan(line).all():
            continue
        axes.plot(*line, color="0.5", linewidth=0.5, alpha=0.7, scalex=False, scaley=False)
        end = line[:, np.nanargmin(line[edge])]
        if view.zoomed and end[edge] < -0.98:
            ticks[1 - edge][end[1 - edge]] = label
        elif view.zoomed or edge:
            inside = line[:, np.isfinite(line[0])]
            x, y = inside[:, inside.shape[1] // 3]  # off the equator, where the Galaxy may lie
            if max(abs(x) / view.extent[1], abs(y)) < 0.9:
                axes.text(x, y, label, ha="center", va="center", bbox=_PLATE, size=7.5)
        else:
            side = "center" if abs(end[1]) < 0.5 else "bottom" if end[1] > 0 else "top"
            axes.annotate(label, tuple(end), (-4, 0), textcoords="offset points", ha="right", va=side, size=8)
    axes.add_artist(view.outline(fill=False, edgecolor="0.15", linewidth=0.8, clip_on=False, zorder=3))
    axes.set_axis_on()
    axes.set_frame_on(False)
    axes.set_xlabel(_FRAMES[frame], size=8.5)
    axes.set_xticks(list(ticks[0]), list(ticks[0].values()), size=8)
    axes.set_yticks(list(ticks[1]), list(ticks[1].values()), size=8)


def _round_angles(angles: Array) -> Array:
    """Choose a few round numbers of degrees among `angles`. Wide spans get steps that divide the circle."""
    low, high = angles.min(), angles.max()
    steps = [1, 1.5, 3, 6, 10] if high - low > 50 else [1, 2, 5, 10]
    chosen = np.asarray(MaxNLocator(7, steps=steps).tick_values(low, high)).round(9)
    return chosen[(low < chosen) & (chosen < high)]


def draw_map(figure: Figure, sky: Sky, title: str) -> None:
    """Fill a figure with one map."""
    figure.set_size_inches(*((6.5, 6.5) if view_of(sky).zoomed else (8, 5)))
    mollweide(figure.add_subplot(), sky, title or f"nside {sky.nside}")
