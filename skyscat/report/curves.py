"""Curves against scale: several results on shared panels, with their errors and a band of simulations."""

import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import ClassVar, NamedTuple, Protocol, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from skyscat.arrays import Array, Shape
from skyscat.errors import InputError, listed, remark
from skyscat.report.figures import colours
from skyscat.results.panels import HEIGHT, MULTIPOLE, POWER, Panel

_MOST_MAPS = 8  # of a batch, that get a line each
_MOST_LINES = 10  # in a legend; of more, whose colours run in order, it names a sample
_RANGES = ((2.5, 97.5), (16, 84))  # percentiles of a band
_DASHES = ("-", "--", ":", "-.")
_COLOURS = 8  # that colour-blind readers can tell apart
_MARKERS = "oxs^"
_WIDEST_SHIFT = 1.08  # of a point along x: a ninth of the way to the next scale
_GREY = "0.45"
_FAR_APART = 1e6  # powers that differ by more are in different units, whatever their files say


class Drawn(Protocol):
    """What a figure reads of a `Result`, whose module cannot be imported here: it imports this one."""

    CONTENT: ClassVar[str]

    @property
    def batch_shape(self) -> Shape: ...  # noqa: D102
    @property
    def names(self) -> tuple[str, ...] | None: ...  # noqa: D102
    @property
    def resamples(self) -> Self | None: ...  # noqa: D102
    @property
    def unit(self) -> str | None: ...  # noqa: D102
    def numpy(self) -> Self: ...  # noqa: D102
    def panels(self) -> list[Panel]: ...  # noqa: D102
    def __getitem__(self, index: object) -> Self: ...
    def _caption(self) -> list[str]: ...
    def _series(self) -> Mapping[str, "Drawn"]: ...


class Series(NamedTuple):
    """What one colour shows: a result, its jackknife's resamples and its band, each by panel."""

    label: str
    panels: dict[str, Panel]
    resampled: dict[str, Panel]
    band: dict[str, Panel]
    unit: str | None


def _series_of(results: Mapping[str, Drawn], bands: Mapping[str, Drawn]) -> list[Series]:
    """Give each result a series, and each map of a small batch its own."""

    def titled(result: Drawn | None) -> dict[str, Panel]:
        with np.errstate(divide="ignore", invalid="ignore"):
            panels = [] if result is None else result.panels()
        return {panel.title: panel for panel in panels if len(panel.lines)}

    series = []
    for label, result in results.items():
        band = titled(bands.get(label))
        for name, member in _members(label, result):
            series.append(Series(name, titled(member), titled(member.resamples), band, result.unit))
            band = {}  # only a batch's first map has it
    return series


def _with_power_titled(series: list[Series]) -> list[Series]:
    """Name the unit of the power. If there are several, divide each series by its finest power."""
    units = {one.label: one.unit for one in series if POWER in one.panels}
    if not units:
        return series
    stated = {label: unit for label, unit in units.items() if unit}

    def finest(one: Series) -> float:
        powers = one.panels[POWER].curves.ravel() if POWER in one.panels else np.empty(0)
        return float(next(iter(powers[powers > 0]), np.nan))

    levels = np.ma.masked_invalid([finest(one) for one in series])
    relative = len(set(stated.values())) > 1 or bool(levels.max() > _FAR_APART * levels.min())
    title = f"{POWER} over its finest" if relative else POWER
    if stated and not relative:
        whose = "" if len(stated) == len(units) else f" for {listed(list(stated), 3)}"
        title += f", in ({min(stated.values())})²{whose}"

    def changed(panels: dict[str, Panel], level: float) -> dict[str, Panel]:
        if POWER not in panels:
            return panels
        power = panels[POWER]._replace(curves=panels[POWER].curves / (level if relative else 1))
        return {title: power} | {name: panel for name, panel in panels.items() if name != POWER}

    return [
        Series(label, changed(panels, level), changed(resampled, level), changed(band, level), unit)
        for (label, panels, resampled, band, unit), level in zip(series, levels.filled(1), strict=True)
    ]


def _members(label: str, result: Drawn) -> Iterator[tuple[str, Drawn]]:
    if len(result.batch_shape) != 1 or result.batch_shape[0] > _MOST_MAPS:
        yield label, result
        return
    for i in range(result.batch_shape[0]):
        name = PurePath(result.names[i]).name if result.names else f"map {i}"
        yield f"{label} {name}".strip(), result[i]


def _samples(panel: Panel) -> Array:
    """Give ``[sample, line, x]``, with NaN for whatever is not finite."""
    curves = panel.curves.reshape(-1, len(panel.lines), len(panel.x))
    return np.where(np.isfinite(curves), curves, np.nan)


def _percentiles(samples: Array, levels: Sequence[float]) -> Array:
    """Give percentiles along the first axis, of the values that exist."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # where none does
        return np.asarray(np.nanpercentile(samples, levels, axis=0))


def shade(axes: Axes, x: Array, samples: Array, colour: object = _GREY) -> None:
    """Shade the central 68% and 95% of ``[sample, x]``."""
    for levels in _RANGES:
        axes.fill_between(x, *_percentiles(samples, levels), color=colour, alpha=0.2, linewidth=0)


def _scale_axis(axes: Axes, label: str) -> None:
    """Make the x axis logarithmic, but for heights. Multipoles get their wavelengths along the top."""
    axes.set_xlabel(label)
    axes.grid(alpha=0.25)
    if label == HEIGHT:
        return
    axes.set_xscale("log")
    scales = [axes.xaxis]
    if label == MULTIPOLE:
        top = axes.secondary_xaxis("top", functions=(_degrees, _multipoles))
        top.set_xlabel("wavelength (degrees)", fontsize="small")
        scales.append(top.xaxis)
        axes.yaxis.get_offset_text().set(x=-0.02, horizontalalignment="right")  # clear of those ticks
    low, high = axes.get_xlim()
    for axis in scales:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1, 3)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())


def _degrees(multipoles: ArrayLike) -> Array:
    l = np.clip(multipoles, 1e-9, None)  # matplotlib also asks about zero
    return np.asarray(360 / np.sqrt(l * (l + 1)))


def _multipoles(degrees: ArrayLike) -> Array:
    return np.asarray(np.hypot(360 / np.clip(degrees, 1e-9, None), 0.5) - 0.5)


class _Style(NamedTuple):
    """How one series is told from the others. It is moved aside, with its band, by the factor `shift`."""

    colour: ColorType
    marker: str
    shift: float


def _styles(series: list[Series]) -> list[_Style]:
    """Go through the safe colours with one marker after another, and keep error bars apart."""
    palette = colours(min(len(series), _COLOURS))
    crowded = sum(bool(one.resampled) for one in series) > 2
    shifts = _WIDEST_SHIFT ** np.linspace(-1, 1, len(series)) if crowded else np.ones(len(series))
    markers = [_MARKERS[i // _COLOURS % len(_MARKERS)] for i in range(len(series))]
    return list(map(_Style, itertools.cycle(palette), markers, shifts))


def _draw_series(axes: Axes, title: str, one: Series, style: _Style, *, alone: bool, tinted: bool) -> None:
    """Draw a series. Alone, its lines differ in colour; among others, in their dashes."""
    panel = one.panels[title]
    x, samples = panel.x * style.shift, _samples(panel)
    low, middle, high = _percentiles(samples, [16, 50, 84])
    errors = [None] * len(middle)
    if title in one.resampled and len(samples) == 1:
        errors = list(np.linalg.norm(_samples(one.resampled[title]) - middle, axis=0))
    for i, own in enumerate(colours(len(middle)) if alone else [style.colour] * len(middle)):
        if title in one.band and i < len(one.band[title].lines):
            band = one.band[title]
            tint = own if tinted or len(middle) > 1 else _GREY
            shade(axes, band.x * style.shift, _samples(band)[:, i], tint)
        if len(samples) > 1:
            axes.fill_between(x, low[i], high[i], color=own, alpha=0.2, linewidth=0)
        dashes = "-" if alone else _DASHES[i % len(_DASHES)]
        axes.plot(x, middle[i], style.marker, linestyle=dashes, color=own, markersize=4, label=panel.lines[i])
        if errors[i] is not None:
            axes.errorbar(x, middle[i], errors[i], fmt="none", color=own, capsize=2)


def _draw_panel(axes: Axes, title: str, series: list[Series]) -> None:
    shown = [(one, style) for one, style in zip(series, _styles(series), strict=True) if title in one.panels]
    tinted = sum(bool(one.band) for one in series) > 1
    for one, style in shown:
        _draw_series(axes, title, one, style, alone=len(series) == 1, tinted=tinted)
    panels = [one.panels[title] for one, _ in shown]
    if len({panel.x_label for panel in panels}) > 1:
        raise InputError("results on the sphere and on a flat grid cannot share a figure")
    measured = np.concatenate([p.x[np.isfinite(_samples(p)).any(axis=(0, 1))] for p in panels])
    if panels[0].x_label != HEIGHT and len(measured := measured[measured > 0]):
        axes.set_xlim(measured.min() / 1.25, measured.max() * 1.25)
    values = np.concatenate([_percentiles(_samples(panel), [16, 84]).ravel() for panel in panels])
    if panels[0].logarithmic and len(positive := values[values > 0]) and positive.max() > 5 * positive.min():
        axes.set_yscale("log", nonpositive="mask")
    elif (values < 0).any() and (values > 0).any():
        axes.axhline(0, color=_GREY, linewidth=0.8)
    _scale_axis(axes, panels[0].x_label)
    axes.set_title(title)


def _name_lines(figure: Figure, lines: list[Sequence[str]]) -> None:
    """Put a legend beside each panel of several lines, but only beside the last of those that share one."""
    for axes, own, following in zip(figure.axes, lines, [*lines[1:], ()], strict=True):
        if len(own) > 1 and list(own) != list(following):
            by_name = {line.get_label(): line for line in reversed(axes.lines)}
            named = own[:: math.ceil(len(own) / _MOST_LINES)]
            handles = [by_name[name] for name in named]
            axes.legend(handles, named, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))


def _varies(panel: Panel) -> bool:
    """Tell whether a panel has anything to show: a value that exists, and not the same one throughout."""
    values = panel.curves[np.isfinite(panel.curves)]
    return bool(len(values) == 1 or (len(values) and np.ptp(values) > 1e-9 * abs(values).max()))


def _title(results: Iterable[Drawn], series: list[Series]) -> str:
    """Give each phrase of the results' captions once, and say what the bars and the shading are."""
    phrases = list(dict.fromkeys(itertools.chain(*zip(*(one._caption() for one in results), strict=True))))
    if resampled := [panel for one in series for panel in one.resampled.values()]:
        # A point without a bar must not pass for a precise one.
        lacking = any(np.isnan(panel.curves[..., -1]).all() for panel in resampled)
        phrases.append("jackknife errors" + (" but for the largest scales" if lacking else ""))
    if counts := {len(_samples(panel)) for one in series for panel in one.panels.values()} - {1}:
        phrases.append(f"median and central 68% of {' or '.join(map(str, sorted(counts)))}")
    return ", ".join(phrases)


def draw_results(figure: Figure, results: Mapping[str, Drawn], bands: Mapping[str, Drawn]) -> None:
    """Fill a figure with a panel for each title under which some result varies."""
    series = _with_power_titled(_series_of(results, bands))
    figure.suptitle(_title(results.values(), series), wrap=True)
    series = [one._replace(panels={t: p for t, p in one.panels.items() if _varies(p)}) for one in series]
    titles = list(dict.fromkeys(name for one in series for name in one.panels))
    if not titles:
        raise InputError("there is nothing to draw: every statistic is constant, or was not measured")
    columns = 2 if len(titles) == 4 else min(len(titles), 3)
    rows = math.ceil(len(titles) / columns)
    figure.set_size_inches(max(0.6 + 4.3 * columns, 7), 0.7 + 3.5 * rows)
    for i, name in enumerate(titles, 1):
        _draw_panel(figure.add_subplot(rows, columns, i), name, series)
    _name_lines(figure, [next(one.panels[t].lines for one in series if t in one.panels) for t in titles])
    keys: list[Line2D | Patch] = []
    for one, (colour, marker, _) in zip(series, _styles(series), strict=True):
        if one.label or len(series) > 1:
            keys.append(
                Line2D([], [], color=colour, marker=marker, markersize=4, label=one.label or "this one")
            )
    if any(one.band for one in series):
        keys.append(Patch(color=_GREY, alpha=0.35, linewidth=0, label="68% and 95% of the simulations"))
    if keys:
        lines = math.ceil(len(keys) / (2 * columns))
        figure.legend(handles=keys, loc="outside lower center", ncols=math.ceil(len(keys) / lines))


def overlaid(
    result: Drawn, label: str, others: Mapping[str, Drawn] | None, band: Drawn | Mapping[str, Drawn] | None
) -> tuple[dict[str, Drawn], dict[str, Drawn]]:
    """Check the arguments of `Result.plot`, and give the results to draw and their bands, by label."""
    if not isinstance(others, Mapping | None) or label in (others or {}):
        raise InputError("`others=` must be a dict of results, by labels that differ from `label=`")
    results = {label: result, **(others or {})}
    bands = dict(band) if isinstance(band, Mapping) else {} if band is None else {label: band}
    if unknown := bands.keys() - results.keys():
        raise InputError(f"`band=` names {min(unknown)!r}, which is not among the labels {list(results)}")
    if not all(getattr(one, "CONTENT", "") == result.CONTENT for one in (*results.values(), *bands.values())):
        raise InputError(f"`others=` and `band=` must hold {result.CONTENT}, as this result does")
    if any(math.prod(simulations.batch_shape) < 2 for simulations in bands.values()):
        raise InputError("`band=` needs the results of a batch of simulations")
    results, bands = _split(results), _split(bands)
    if unmatched := sorted(bands.keys() - results.keys()):
        remark(f"the band of {listed(unmatched)} is not drawn, since no channel of the result has that name")
    return results, bands


def _split(results: Mapping[str, Drawn]) -> dict[str, Drawn]:
    return {
        f"{label} {own}".strip(): part
        for label, result in results.items()
        for own, part in result.numpy()._series().items()
    }
