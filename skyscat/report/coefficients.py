"""Scattering covariances against scale, in the forms that a paper shows."""

from collections.abc import Mapping
from typing import Protocol, Self

import numpy as np
from matplotlib.figure import Figure

from skyscat.arrays import Array
from skyscat.errors import listed
from skyscat.report.curves import Batched, Series, draw_series, series_of
from skyscat.results.panels import MULTIPOLE, Panel
from skyscat.scattering import axes
from skyscat.scattering.settings import Settings

POWER = "power: S2"
SPARSITY = "sparsity: S2 / S1²"
THIRD = "S3 / √(S2 S2), with the next finer scale"
FOURTH = "S4 / S2, of the next finer scale"
CORRELATION = "correlation: S2 of the pair / √(S2 S2)"
_FAR_APART = 1e6  # powers that differ by more are in different units, whatever their files say


class Drawn(Batched, Protocol):
    """What the figure reads of the coefficients of one field, or of one pair."""

    @property
    def statistics(self) -> dict[str, Array]: ...  # noqa: D102
    @property
    def own_power(self) -> Array | None: ...  # noqa: D102
    @property
    def settings(self) -> Settings: ...  # noqa: D102
    @property
    def normalization(self) -> str | None: ...  # noqa: D102
    @property
    def unit(self) -> str | None: ...  # noqa: D102
    def iso_mean(self) -> Self: ...  # noqa: D102


def _curves(c: Drawn) -> dict[str, Array]:
    """Give ``[..., scale]`` for each panel, averaged over orientations."""
    means, count = c.iso_mean().statistics, c.settings.scales
    if "S3P" not in means:
        curves = {POWER: means["S2"], SPARSITY: means["S2"] / means["S1"] ** 2}
        first = second = abs(means["S2"])
    elif c.own_power is not None or c.normalization:
        own = np.ones((2, count)) if c.own_power is None else c.own_power.mean(axis=-1)
        first, second = own[..., 0, :], own[..., 1, :]
        curves = {CORRELATION: means["S2"] / np.sqrt(first * second)}
    else:  # compression has dropped the two fields' own powers
        return {POWER: means["S2"]}

    j3, j2 = axes.pairs(count).T
    third = means["S3"].real[..., j2 == j3 - 1, :].mean(axis=-1)
    j3, j2, j1 = axes.triples(count).T
    fourth = means["S4"].real[..., (j2 == j3 - 1) & (j1 == j2), 0, :].mean(axis=-1)
    nothing_finer = np.full((*third.shape[:-1], 1), np.nan)
    curves[THIRD] = np.concatenate([nothing_finer, third / np.sqrt(first[..., 1:] * second[..., :-1])], -1)
    curves[FOURTH] = np.concatenate([nothing_finer, fourth / np.sqrt(first * second)[..., :-1]], -1)
    return curves


def _panels(c: Drawn) -> list[Panel]:
    settings = c.settings
    if settings.nside:
        x_label, x = MULTIPOLE, settings.multipoles
    else:
        x_label, x = f"wavelength ({settings.scale_unit}s)", settings.wavelengths
    return [
        Panel(title, x_label, x, curve[..., None, :], logarithmic=title == POWER)
        for title, curve in _curves(c).items()
    ]


def _with_power_titled(series: list[Series], units: dict[str, str | None]) -> list[Series]:
    """Name the unit of the power. If there are several, divide each series by its finest power.

    `units` has that of each single field, by its label.
    """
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
        Series(one.label, changed(one.panels, level), changed(one.resampled, level), changed(one.band, level))
        for one, level in zip(series, levels.filled(1), strict=True)
    ]


def plot_coefficients(figure: Figure, results: Mapping[str, Drawn], bands: Mapping[str, Drawn]) -> None:
    """Draw results by their labels, and the bands of simulations that go with some of them."""
    series = series_of(results, bands, _panels)
    units = {label: c.unit for label, c in results.items() if "S3P" not in c.statistics}
    grids = (c.settings for c in results.values())
    notes = [
        f"nside {s.nside}" if s.nside else f"{' × '.join(map(str, s.shape))} {s.scale_unit}s" for s in grids
    ]
    notes += [f"{c.settings.wavelet} wavelet" for c in results.values()]
    if resampled := [panel for one in series for panel in one.resampled.values()]:
        # A point without a bar must not pass for a precise one.
        lacking = any(np.isnan(panel.curves[..., -1]).all() for panel in resampled)
        notes.append("jackknife errors" + (" but for the largest scales" if lacking else ""))
    draw_series(
        figure,
        _with_power_titled(series, units),
        ", ".join(["Scattering covariances", *dict.fromkeys(notes)]),
    )
