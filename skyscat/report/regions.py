"""The verdicts on a sky's cells, drawn as smooth regions within the sky's own mask."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, ListedColormap, Normalize, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from scipy import ndimage, sparse
from scipy.spatial import KDTree

from skyscat.arrays import Array
from skyscat.maps.skymap import SkyMap
from skyscat.report.figures import class_names, colours, legible, panels, target_names
from skyscat.report.sky import HALO, MISSING, graticule, sampled, show, view_of
from skyscat.sphere import healpix

_WIDTH = 0.55  # of the Gaussian that interpolates, in cells: a narrower one shows their corners
_NEAREST = 12  # cells that a point draws on; the next would have under 1% of the nearest's weight
_PASSES = 3  # after which a lone cell has nine tenths of its own value at its centre
_PALEST = 0.3  # of a class's colour, where all classes are equally likely
_NO_VERDICT = "0.68"
_SHADES = ListedColormap(colormaps["viridis"](np.linspace(0.25, 1, 192)))  # light enough to show hatching
_HATCHES = {"UNLIKE": "///", "BETWEEN": ".."}
_DISTINCT = 4  # colours that a reader tells apart when pale; more classes are numbered on the map too
_SMALLEST_NUMBERED = 6  # picture elements from a region's middle to its border, to hold a number
_LEAST_NOVELTY = 4  # at the top of the colours, so that a sky like the training stays dark
_MOST_PROBABILITIES = 6  # maps, of the classes that are likeliest in a sky


class CellPicture:
    """Pictures of the `maps` of one sky's cells. The `sky` is NaN where it is masked."""

    def __init__(self, maps: Mapping[str, SkyMap], sky: SkyMap) -> None:
        cells = maps["UNLIKE"]
        self.maps, self.view, self.frame = maps, view_of(sky), cells.frame
        self._judged = np.flatnonzero(~np.isnan(cells.listed))
        numbers = self._judged if cells.pixels is None else cells.pixels[self._judged]
        self.observed = ~np.isnan(sampled(sky, self.view))
        self.shown, directions = self.observed.copy(), self.view.directions
        self.shown[self.observed] = np.isin(healpix.containing(cells.nside, directions[self.shown]), numbers)
        centres, width = healpix.vectors(cells.nside, numbers), _WIDTH * healpix.resolution(cells.nside)
        self._to_centres = _gaussian_means(centres, centres, width)
        self._to_picture = _gaussian_means(centres, directions[self.shown], width)

    def smooth(self, name: str, low: float = -np.inf, high: float = np.inf) -> Array:
        """Interpolate a map, clipped to a range, over the picture. It is NaN where nothing is shown.

        This is Barnes's scheme: Gaussian means, corrected by the means of what they miss at the centres.
        """
        picture, values = np.full(self.shown.shape, np.nan), self.maps[name].listed[self._judged]
        corrected = values = values.clip(low, high)
        for _ in range(_PASSES):
            corrected = corrected + values - self._to_centres @ corrected
        if values.size:
            picture[self.shown] = (self._to_picture @ corrected).clip(values.min(), values.max())
        return picture

    def probabilities(self, count: int) -> Array:
        """Give ``[class, y, x]``: zero where nothing is shown, and where no cell nearby has that class.

        Otherwise the ripple of the interpolation would paint islands where all classes are about as likely.
        """
        names = [f"P_{c}" for c in range(count)]
        best = np.argmax([self.maps[name].listed[self._judged] for name in names], axis=0)
        found = np.nan_to_num([*map(self.smooth, names)])
        found[:, self.shown] *= (self._to_picture @ np.eye(count)[best]).T >= 1 / _NEAREST
        return np.asarray(found)

    def draw(self, axes: Axes, name: str, title: str, low: float, high: float) -> list[Patch]:
        """Draw one of the maps, with a colour bar from `low` to `high`. Gives a legend's keys."""
        picture = self.smooth(name, low, high)
        show(axes, picture, self.view, legible(title), unit="", cmap=_SHADES, vmin=low, vmax=high)
        return self.annotate(axes, UNLIKE="unlike the training")

    def annotate(self, axes: Axes, **labels: str) -> list[Patch]:
        """Add the graticule and the sky without a verdict, and hatch some maps. Gives a legend's keys."""
        keys, free = [], self.shown
        for name, label in labels.items():
            if ((marked := np.where(free, self.smooth(name), np.nan)) > 0.5).any():
                hatch = _HATCHES[name]
                free = marked <= 0.5  # a place gets only the first mark
                axes.contourf(marked, [0.5, 2], colors="none", hatches=[hatch], extent=self.view.extent)
                keys.append(Patch(facecolor="white", hatch=hatch, label=label))
        if (unjudged := self.observed & ~self.shown).any():
            grey = ListedColormap([_NO_VERDICT])
            axes.imshow(np.where(unjudged, 1, np.nan), grey, origin="lower", extent=self.view.extent)
            keys.append(Patch(color=_NO_VERDICT, label="too little sky in the cell"))
        if (~self.observed & ~np.isnan(self.view.directions[..., 0])).any():
            keys.append(Patch(color=MISSING, label="masked"))
        graticule(axes, self.view, self.frame)
        return keys


def _gaussian_means(centres: Array, points: Array, width: float) -> sparse.csr_array:
    """Give ``[point, centre]``: weights that fall with distance, and sum to one for each point."""
    if not len(centres) or not len(points):
        return sparse.csr_array((len(points), len(centres)))
    distances, nearest = KDTree(centres).query(points, np.arange(min(_NEAREST, len(centres))) + 1)
    weights = np.exp(-0.5 * (distances / width) ** 2)
    weights /= weights.sum(axis=1, keepdims=True)
    starts = np.arange(len(points) + 1) * nearest.shape[1]
    return sparse.csr_array((weights.ravel(), nearest.ravel(), starts), (len(points), len(centres)))


class Classified(Protocol):
    """What is drawn of a `Prediction`."""

    @property
    def classes(self) -> Array:
        """The labels."""

    def maps(self, index: int) -> dict[str, SkyMap]:
        """Give the cells of one map."""


def draw_regions(axes: Axes, prediction: Classified, index: int, sky: SkyMap, title: str = "") -> list[Patch]:
    """Draw the likeliest class over one map, paler where it is less sure. Gives a legend's keys."""
    picture, names = CellPicture(prediction.maps(index), sky), list(map(str, prediction.classes))
    probabilities = picture.probabilities(len(names))
    best, palette = probabilities.argmax(axis=0), to_rgba_array(colours(len(names)))
    chance = 1 / max(len(names), 2)
    strength = np.interp(probabilities.max(axis=0), [chance, 1], [_PALEST, 1])
    image = 1 - strength[..., None] * (1 - palette[best])
    image[~picture.shown] = 0
    show(axes, image, picture.view, title, unit=None, vmin=0)

    keys, extent = [], picture.view.extent
    numbered = len(names) > _DISTINCT or class_names(names) != names
    for c in np.unique(best[picture.shown]):
        region = picture.shown & (best == c)
        if region.sum() < picture.shown.sum():
            lead = probabilities[c] - np.delete(probabilities, c, axis=0).max(axis=0)
            lead[~picture.shown] = np.nan
            axes.contour(lead, [0], colors="0.1", linewidths=0.8, extent=extent)
        if numbered:
            _number(axes, region, str(c), extent)
        label = f"{c}: {names[c]}" if numbered else names[c]
        keys.append(Patch(color=palette[c], label=legible(label, most_lines=4)))

    greys = LinearSegmentedColormap.from_list("confidence", [str(1 - _PALEST * 0.8), "0.2"])
    bar = axes.inset_axes((1.03, 0.2, 0.03 / extent[1], 0.6))
    axes.figure.colorbar(ScalarMappable(Normalize(chance, 1), greys), bar, label="probability")
    return keys + picture.annotate(axes, UNLIKE="unlike any of these", BETWEEN="on a border")


def _number(axes: Axes, region: Array, text: str, extent: Sequence[float]) -> None:
    """Write at the innermost point of each piece of a region that has room."""
    depth = ndimage.distance_transform_edt(np.pad(region, 1))[1:-1, 1:-1]
    pieces, count = ndimage.label(region)
    for row, column in ndimage.maximum_position(depth, pieces, range(1, count + 1)):
        if depth[row, column] >= _SMALLEST_NUMBERED:
            x, y = (2 * column / region.shape[1] - 1) * extent[1], 2 * row / region.shape[0] - 1
            axes.text(x, y, text, ha="center", va="center", weight="bold", path_effects=HALO)


def add_legend(figure: Figure, keys: Sequence[Patch]) -> None:
    """Put a legend under a figure's panels, and make the figure taller by as much."""
    if not keys:
        return
    labels = [str(key.get_label()) for key in keys]
    longest = max(len(line) for label in labels for line in label.splitlines() or [""])
    column_inches = 0.07 * longest + 0.6
    columns = max(int(figure.get_figwidth() / column_inches), 1)
    legend = figure.legend(keys, labels, loc="outside lower center", ncols=columns, handleheight=1.4)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def draw_class_map(figure: Figure, prediction: Classified, index: int, sky: SkyMap) -> None:
    """Fill a figure with `draw_regions` and its legend."""
    figure.set_size_inches(*((7.5, 6.5) if view_of(sky).zoomed else (10, 5)))
    add_legend(figure, draw_regions(figure.add_subplot(), prediction, index, sky))


def draw_probabilities(figure: Figure, picture: CellPicture, names: Array) -> None:
    """Draw the probability of each class that is among the likeliest over one map."""
    shares = np.array([np.nansum(picture.maps[f"P_{c}"].listed) for c in range(len(names))])
    likeliest = np.sort(np.argsort(-shares, kind="stable")[:_MOST_PROBABILITIES])
    for c, axes in zip(likeliest, panels(figure, len(likeliest)), strict=True):
        keys = picture.draw(axes, f"P_{c}", f"P({names[c]})", 0, 1)
    add_legend(figure, keys)


def draw_novelty(figure: Figure, picture: CellPicture) -> None:
    """Draw the novelty over one map. The wildest tenth of the cells may lie beyond the colours."""
    novelty = picture.maps["NOVELTY"].listed
    figure.set_size_inches(*((6, 6.5) if picture.view.zoomed else (8, 5.2)))
    seen = novelty[~np.isnan(novelty)]
    low, high = np.percentile(seen, [0, 90]) if seen.size else (0, 0)
    span = max(low, 0), max(high, low + 1, _LEAST_NOVELTY)
    title = f"novelty in deviations, up to {seen.max(initial=0):.1f}"
    add_legend(figure, picture.draw(figure.add_subplot(), "NOVELTY", title, *span))


def draw_estimates(figure: Figure, picture: CellPicture, targets: Sequence[str]) -> None:
    """Draw the estimates over one map, and their errors. The trusted cells, if any, set the colours."""
    unlike = picture.maps["UNLIKE"].listed
    trusted = unlike == (0 if (unlike == 0).any() else 1)
    every = iter(panels(figure, 2 * len(targets), 2))
    for target, name in enumerate(target_names(targets)):
        for column, title in ((f"VALUE_{target}", name), (f"ERROR_{target}", f"error of {name}")):
            values = picture.maps[column].listed[trusted]
            span = (values.min(), values.max()) if values.size else (0, 1)
            keys = picture.draw(next(every), column, title, *span)
    add_legend(figure, keys)
