"""The tables and remarks that ``skyscat stats`` prints."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import numpy as np

from skyscat.arrays import Array
from skyscat.cli.console import note, say, say_table
from skyscat.errors import listed

if TYPE_CHECKING:
    from skyscat.arrays import Json
    from skyscat.baselines.statistics import Statistics
    from skyscat.maps.pairs import Pair
    from skyscat.results.result import Result
    from skyscat.scattering.coefficients import Coefficients

# A scale's power is held by a few pixels if they are fewer than this, and under this share of all.
# These decide a remark, and no result.
_FEW_PIXELS = 1000
_SMALL_SHARE = 0.01
_MOST_NOTES = 5  # more would bury the table


def summarise(result: "Result", records: "list[Json]", shown: int) -> None:
    """Print any result, and the remarks that it calls for. It holds the first `shown` of the `records`."""
    from skyscat.baselines.statistics import Statistics

    paths = [record["path"] for record in records[:shown]]
    remarks = _column_remarks(records)
    if isinstance(result, Statistics):
        _print_statistics(result)
    else:
        parts = cast("dict[Pair, Coefficients]", result.by_pair())
        alone = {a: part for (a, b), part in parts.items() if a == b}
        for name, part in alone.items():
            _print_table(f"{name}: means" if name else "Means", part, _columns(part))
        remarks += _merged({name: _remarks(part) for name, part in alone.items()}, paths)
        if crosses := {f"{a} x {b}": part for (a, b), part in parts.items() if a != b}:
            _print_crosses(crosses)
    for remark in remarks[:_MOST_NOTES]:
        note(remark)
    if len(remarks) > _MOST_NOTES:
        note(f"and {len(remarks) - _MOST_NOTES} more such remarks")


def _print_crosses(crosses: "dict[str, Coefficients]") -> None:
    """Print each pair's correlation or, if compression has dropped the channels' own powers, its S2."""
    first = next(iter(crosses.values()))
    columns = {}
    for name, cross in crosses.items():
        iso = (cross if cross.own_power is None else cross.normalized()).iso_mean()
        columns[name] = iso.S2
        if iso.errors is not None:
            columns[f"{name} error"] = iso.errors.S2
    raw = first.own_power is None and first.normalization is None
    _print_table("Cross S2: means" if raw else "Correlations: means", first, columns)


def _columns(c: "Coefficients") -> dict[str, Array]:
    iso = c.iso_mean()
    columns = {"S1": iso.S1, "S2": iso.S2}
    if iso.errors is not None:
        columns["S2 error"] = iso.errors.S2
    if c.own_power is not None:
        columns["correlation"] = c.normalized().iso_mean().S2
    return columns | {"sky fraction": c.sky_fraction, "effective pixels": c.effective_pixels}


def _print_table(title: str, c: "Coefficients", columns: dict[str, Array]) -> None:
    """Print a line for each scale that has sky, with the mean of each column ``[..., j]`` over the batch."""
    settings = c.settings
    count = c.sky_fraction.size // settings.scales
    over = f", and over {count} {'cells' if settings.cells else 'maps'}" if count > 1 else ""
    say(f"{title} over orientation{over}:")
    table = {"j": [f"{j}" for j in range(settings.scales)]}
    table[f"wavelength ({settings.scale_unit})"] = [f"{length:.4g}" for length in c.wavelengths]
    if settings.nside:
        table["l"] = [f"{l:.0f}" for l in c.multipoles]
    for name, array in columns.items():
        means = np.ma.masked_invalid(array.reshape(count, -1)).mean(axis=0).filled(np.nan)
        table[name] = [f"{mean:.5g}" for mean in means]
    has_sky = c.sky_fraction.reshape(count, -1).max(axis=0) > 0
    say_table([list(table), *itertools.compress(zip(*table.values(), strict=True), has_sky)])


def _print_statistics(result: "Statistics") -> None:
    """Print the axes of the arrays, and the curves of the plot's first panel."""
    say(result)
    with np.errstate(divide="ignore", invalid="ignore"):
        panel = result.panels()[0]
    curves = np.ma.masked_invalid(panel.curves.reshape(-1, len(panel.lines), len(panel.x)))
    say(panel.title + (f", the mean over {len(curves)} files:" if len(curves) > 1 else ":"))
    rows = np.c_[panel.x, curves.mean(axis=0).filled(np.nan).T]
    say_table([[panel.x_label, *panel.lines], *([f"{value:.4g}" for value in row] for row in rows)])


def _column_remarks(records: "list[Json]") -> list[str]:
    """Say which column was read by default."""
    if first := next((record for record in records if record.get("passed_over")), None):
        others = listed(first["passed_over"], 5)
        advice = f"--field chooses from {others} too"
        if any(str(name).upper().partition("_")[0] == "Q" for name in first["passed_over"]):
            advice += ", and --spin2 Q,U gives E and B"
        return [f"{first['path']}: read the column {first['column']}; {advice}"]
    return []


def _merged(by_channel: dict[str, Iterator[tuple[int, str]]], paths: list[str]) -> list[str]:
    """Give each remark once, with the first map that it concerns, and its channels unless those are all."""
    concerned: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for channel, remarks in by_channel.items():
        for index, remark in remarks:
            concerned[remark].append((paths[index], channel))
    lines = []
    for remark, places in concerned.items():
        maps, channels = (list(dict.fromkeys(column)) for column in zip(*places, strict=True))
        where = "" if len(channels) == len(by_channel) else f" (in {listed(channels)})"
        lines.append(f"{listed(maps, 1)}: {remark}{where}")
    return lines


def _remarks(c: "Coefficients") -> Iterator[tuple[int, str]]:
    """Say, by map, where a scale has no sky or no error, and where few pixels hold its power."""
    shape = math.prod(c.batch_shape), -1, c.settings.scales
    fractions, effective = c.sky_fraction.reshape(shape), c.effective_pixels.reshape(shape)
    has_sky = fractions.max(axis=1) > 0
    flags: dict[str, Array] = {"no sky is left at scales {}, whose coefficients are NaN": ~has_sky}
    if not c.settings.cells:
        few = effective < np.minimum(_FEW_PIXELS, _SMALL_SHARE * fractions * c.settings.pixel_counts)
        dominated = (few & (effective > 0))[:, 0]
        flags["a few pixels dominate scales {}; mask bright sources or use --transform"] = dominated
    if (errors := c.iso_mean().errors) is not None:
        unknown = np.isnan(errors.S2).reshape(shape).all(axis=1) & has_sky
        flags["scales {} are wider than the jackknife allows, so their errors are NaN"] = unknown
    for text, by_map in flags.items():
        for index in np.flatnonzero(by_map.any(axis=1)).tolist():
            yield index, text.format(np.flatnonzero(by_map[index]).tolist())
