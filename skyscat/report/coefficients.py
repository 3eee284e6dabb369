"""S1 to S4 against scale."""

from pathlib import PurePath
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from skyscat.arrays import Array
from skyscat.covariance.coefficients import Coefficients
from skyscat.report.figures import colours

_MOST_MAPS = 8  # that get a line each


def _curves(c: Coefficients, by_orientation: bool) -> dict[str, Array]:
    """Give ``[..., line, scale]`` for each panel. A line of S3 or S4 is that of one finer scale."""
    arrays = c.iso_mean().statistics
    curves = {
        n: c.statistics[n].swapaxes(-1, -2) if by_orientation else arrays[n][..., None, :]
        for n in ("S1", "S2")
    }
    (j3, j2), power = c.pairs.T, np.ones_like(arrays["S2"]) if c.normalization else abs(arrays["S2"])
    diagonal = arrays["S4"].real[..., c.triples[:, 1] == c.triples[:, 2], 0, :]
    with np.errstate(divide="ignore", invalid="ignore"):
        third = arrays["S3"].real.mean(axis=-1) / np.sqrt(power[..., j3] * power[..., j2])
        for name, values in (("S3", third), ("S4", diagonal.mean(axis=-1) / power[..., j2])):
            curves[name] = np.full((*power.shape, power.shape[-1]), np.nan)
            curves[name][..., j2, j3] = values
    return curves


def _scale_axis(axes: Axes, c: Coefficients) -> None:
    sizes, unit = c.wavelengths, c.settings.scale_unit
    axes.set_xscale("log")
    axes.set_xticks(sizes[:: len(sizes) // 9 + 1])
    axes.set_xlim(sizes[0] / 1.3, sizes[-1] * 1.3)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:.0f}" if x >= 10 else f"{x:.2g}"))
    axes.minorticks_off()
    axes.set_xlabel(f"wavelength ({unit if unit == 'deg' else unit + 's'})")
    axes.grid(alpha=0.25)


def plot_coefficients(c: Coefficients, figure: Figure) -> None:
    """Draw one field with its errors, a few fields side by side, or the spread of many."""
    settings, count = c.settings, c.S0[..., 0].size
    by_orientation = count == 1 and not c.compression and settings.orientations > 1
    curves = _curves(c, by_orientation)
    resampled = None if c.resamples is None else _curves(c.resamples, by_orientation)
    names = [PurePath(name).name for name in c.names] if c.names else [f"map {i}" for i in range(count)]
    few, gap = 1 < count <= _MOST_MAPS, min(1, settings.scales - 1)
    unit = f" ({settings.unit}{{}})" if settings.unit and not c.normalization else ""
    titles = {
        "S1": ("S1: mean modulus", "S1" + unit.replace("{}", "")),
        "S2": ("S2: mean power", "S2" + unit.replace("{}", ", squared")),
        "S3": ("S3: the field with a finer scale's modulus", "Re S3 / √(S2 S2)"),
        "S4": ("S4: power in a finer scale's modulus", "S4 / S2"),
    }
    figure.set_size_inches(11, 7.5)
    for (name, values), axes in zip(curves.items(), figure.subplots(2, 2).flat, strict=True):
        lines, x = values.reshape(count, *values.shape[-2:]), c.wavelengths
        errors = (
            np.zeros_like(lines)
            if resampled is None
            else np.linalg.norm(resampled[name] - values, axis=0).reshape(lines.shape)
        )
        palette: Any = colours(lines.shape[1])
        labels, legend = (
            [f"{angle:g}°" for angle in settings.angles],
            "orientation" if by_orientation else None,
        )
        if name in ("S3", "S4"):
            palette = mpl.colormaps["viridis"](np.linspace(0, 0.9, len(x)))
            labels, legend = [f"{size:.3g}" for size in x], "finer scale"
        if few:
            if name in ("S3", "S4"):
                lines, errors, x = (
                    lines.diagonal(gap, 1, 2)[:, None],
                    errors.diagonal(gap, 1, 2)[:, None],
                    x[gap:],
                )
            lines, errors, palette, labels = lines[:, 0], errors[:, 0], colours(count), names
            legend = "" if name == "S1" else None
        elif count > 1:
            low, lines, high = np.ma.filled(_quantiles(lines), np.nan)
            errors = np.zeros_like(lines)
            for bottom, top, colour in zip(low, high, palette, strict=False):
                axes.fill_between(x, bottom, top, color=colour, alpha=0.15, linewidth=0)
        else:
            lines, errors = lines[0], errors[0]
        handles = [
            axes.errorbar(
                x, y, error if resampled else None, color=colour, marker="o", markersize=3.5, capsize=2
            )
            for y, error, colour in zip(lines, errors, palette, strict=False)
        ]
        shown = lines[np.isfinite(lines)]
        if name != "S3" and shown.size and shown.min() > 0 and shown.max() > 5 * shown.min():
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(
                LogLocator(subs=(1, 2, 5) if shown.max() < 300 * shown.min() else (1,))
            )
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(NullFormatter())
        elif name == "S3":
            axes.axhline(0, color="0.5", linewidth=0.8)
        _scale_axis(axes, c)
        axes.set_title(titles[name][0].replace("a finer", "the next finer") if few else titles[name][0])
        axes.set_ylabel(f"{name}, normalised" if c.normalization else titles[name][1])
        if legend is not None and name != "S3":
            outside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if not few else {}
            axes.legend(handles, labels, title=legend, fontsize=8, **outside)
    grid = f"nside {settings.nside}" if settings.nside else " × ".join(map(str, settings.shape))
    notes = [
        f"{'Cross scattering' if c.S3P is not None else 'Scattering'} covariances",
        grid,
        f"{settings.wavelet} wavelet",
    ]
    if count > _MOST_MAPS:
        notes.append(f"median and 68% range of {count}")
    elif resampled and (known := np.isfinite(resampled["S2"]).reshape(-1, settings.scales).any(axis=0)).any():
        notes.append(f"jackknife errors up to {c.wavelengths[known][-1]:.3g} {settings.scale_unit}")
    figure.suptitle(", ".join(notes))


def _quantiles(lines: Array) -> Array:
    """Give the 16th, 50th and 84th percentiles along the first axis, of the values that exist."""
    known = np.isfinite(lines).any(axis=0)
    return np.where(known, np.nanpercentile(np.where(known, lines, 0), [16, 50, 84], axis=0), np.nan)
