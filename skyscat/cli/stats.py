"""``skyscat stats``."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from typer import Argument, Option

from skyscat.cli import options as o
from skyscat.cli.console import note, say
from skyscat.cli.groups import Describing, Files, Masks, Treating
from skyscat.descriptors import descriptor_name
from skyscat.errors import InputError, about, check_choice, check_count, listed
from skyscat.io.output import FITS_ENDINGS
from skyscat.work import digest

if TYPE_CHECKING:
    from skyscat.baselines.statistics import Statistics
    from skyscat.covariance.coefficients import Coefficients
    from skyscat.descriptor import Descriptor
    from skyscat.fields import Field, Grid
    from skyscat.results import Result

MOST_COEFFICIENTS = 2**31
_FEW_PIXELS = 1000
_SMALL_SHARE = 0.01
_MOST_NOTES = 5
_OTHER_ENDINGS = (".csv", ".npy", ".npz", ".txt", ".json", ".png", ".pdf", ".gz")


@dataclass(frozen=True)
class Asked:
    """What is computed of each field, beyond the descriptor's own result."""

    iso: Annotated[bool, Option("--iso", help="Average over orientation.")] = False
    harmonics: Annotated[int | None, Option(metavar="N", help="Keep N angular harmonics.")] = None
    normalize: Annotated[bool, Option("--normalize", help="Divide out the power, S2.")] = False
    jackknife: Annotated[
        bool, Option("--jackknife", "--errors", help="Estimate errors by leaving out regions.")
    ] = False
    cells: o.Cells = None

    def check(self, descriptor: "Descriptor[Any]", *, cross: bool) -> None:
        """Refuse what the descriptor cannot give."""
        from skyscat.covariance.scatcov import ScatCov

        if self.iso and self.harmonics is not None:
            raise InputError("choose one compression: the isotropic mean or harmonics")
        if isinstance(descriptor, ScatCov):
            count = descriptor.settings(cells=self.cells).orientations
            check_count(f"harmonics, for {count} orientations,", self.harmonics or 0, 0, count // 2)
            return
        given = {
            "--cross": cross,
            "--cells": self.cells is not None,
            "--errors": self.jackknife,
            "--iso": self.iso,
            "--harmonics": self.harmonics is not None,
            "--normalize": self.normalize and not hasattr(descriptor.result, "normalized"),  # type: ignore[attr-defined]
        }
        if option := next(filter(given.get, given), None):
            raise InputError(f"{option} does not apply to {descriptor_name(descriptor)}")

    def check_size(self, descriptor: "Descriptor[Any]", grid: "Grid", maps: int) -> None:
        """Refuse, before any is read, fields that cannot be measured or whose results cannot be kept."""
        scales = len(descriptor.table(grid, self.cells).wavelengths)
        if not self.cells:
            return
        angles = descriptor.get_params()["orientations"]
        each = math.comb(scales + 1, 2) * angles**2 + math.comb(scales + 2, 3) * angles**3
        total = maps * 12 * self.cells**2 * each // (angles if self.iso else 1)
        if total > MOST_COEFFICIENTS:
            advice = "use fewer maps, cells, scales or orientations"
            raise InputError(f"{total} coefficients are above the limit of {MOST_COEFFICIENTS}; {advice}")

    def of(self, descriptor: "Descriptor[Any]", field: "Field") -> "Result":
        """Measure one field."""
        regions = {"cells": self.cells, "jackknife": self.jackknife} if self.cells or self.jackknife else {}
        result = descriptor.measure(field, **regions)
        if self.normalize:
            result = result.normalized()
        if self.harmonics is not None:
            return result.fft_ang(self.harmonics)
        return result.iso_mean() if self.iso else result


def stats(
    maps: Annotated[list[Path], Argument(help="Maps, images, series or cubes: FITS, .npy, .npz, HDF5.")],
    *,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE.nc", help="Save the coefficients.")
    ] = None,
    asked: Asked,
    cross: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="A second field, for cross statistics. Its frame may follow: hi.fits:icrs."
        ),
    ] = None,
    cross_field: Annotated[str | None, Option(help="Its column. Default: as --field.")] = None,
    coefficient: Annotated[
        str | None,
        Option(metavar="S2,J,L", help="With --cells: make -o (FITS) and --plot a sky map of this."),
    ] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw S1 to S4.")] = None,
    files: Files,
    treating: Treating,
    masks: Masks,
    describing: Describing,
    job: o.Job,
) -> None:
    """Compute the scattering covariances, or another descriptor, of maps, images, series or cubes."""
    from skyscat import healpix, pipeline
    from skyscat.fields import AXES, Grid

    job.check(maps, [*masks.paths, cross], [output, plot])
    _check_endings(output, plot, as_map=bool(coefficient))
    chosen = coefficient and _parse_coefficient(coefficient, possible=bool(asked.cells) and len(maps) == 1)
    items = _with_cross(maps, cross, cross_field, files)
    layout = treating.layout(items, files, job.skip_bad)
    if layout.rows > 1 and not cross:
        items = [row for path in maps for row in _rows(path, treating, files)]
    descriptor = describing.built(layout, maps[0], stated=bool(treating.geometry))
    asked.check(descriptor, cross=bool(cross))
    survey = treating.survey(items, descriptor.geometry, files, masks)
    if len(maps) > 1 and not (asked.normalize or treating.transform):
        survey = survey.in_units(survey.first_units(job.skip_bad))
    shape = (healpix.count(treating.nside),) if treating.nside else layout.shape
    if shape and not job.skip_bad:
        with about(maps[0]):
            grid = Grid(descriptor.geometry, shape[-AXES[descriptor.geometry] :])
            asked.check_size(descriptor, grid, 1 if output else len(maps))  # a file is written as it comes
    key = digest(descriptor_name(descriptor), descriptor.get_params(), asked)
    measurement = pipeline.Measurement(functools.partial(asked.of, descriptor), key)
    with job.running("measuring", len(items), output or plot) as runner, o.saving():
        batch_file = None if chosen else output
        result: Any = pipeline.measure(survey, measurement, runner, batch_file, overwrite=job.overwrite)
        if result is None:
            return
        kept = result.to_map(chosen[0], *chosen[1]) if chosen else result
        if chosen and output:
            kept.save(output, overwrite=job.overwrite)
        if plot:
            kept.plot(plot, overwrite=job.overwrite)
    records = result.inputs["maps"]
    shown = len(result.names or records)
    if shown < len(records):
        note(f"{output} holds all {len(records)} maps; the summary and any plot are of the first {shown}")
    remarks = _column_remarks(records) + _print(result, records[:shown])
    for remark in remarks[:_MOST_NOTES]:
        note(remark)
    if len(remarks) > _MOST_NOTES:
        note(f"and {len(remarks) - _MOST_NOTES} more such remarks")
    for path in filter(None, (output, plot)):
        say(f"wrote {path}")


def _with_cross(maps: list[Path], cross: Path | None, column: str | None, files: Files) -> list[object]:
    """Pair each map with the second field, if there is one."""
    from skyscat.fields import CROSS
    from skyscat.observing import MapFile

    if cross is None:
        if column:
            raise InputError("--cross-field needs --cross; for two columns of one file, give --field twice")
        return list(maps)
    if len(files.field or ()) > 1 or files.spin2:
        raise InputError("--cross takes one scalar field from each file")
    other = MapFile(cross, column or next(iter(files.field or ()), None), files.hdu, files.nest, files.frame)
    return [dict(zip(CROSS, (path, other), strict=True)) for path in maps]


def _rows(path: Path, treating: Treating, files: Files) -> list[object]:
    """List the series of a file that holds one in each row, each named by its row."""
    return [f"{path}:{row}" for row in range(treating.layout([path], files).rows)]


def _check_endings(output: Path | None, plot: Path | None, *, as_map: bool) -> None:
    """Refuse a name that promises another format than the one that would be written."""
    name = str(output).lower()
    if output and as_map and not name.endswith(FITS_ENDINGS):
        raise InputError(f"{output}: --coefficient saves a map; use the ending .fits")
    if output and not as_map and name.endswith(FITS_ENDINGS + _OTHER_ENDINGS):
        raise InputError(f"{output}: coefficients are saved as netCDF; use the ending .nc")
    if plot:
        from skyscat.report.figures import check_format

        check_format(plot)


def _parse_coefficient(text: str, *, possible: bool) -> tuple[str, list[int]]:
    from skyscat.covariance.axes import STATISTICS
    from skyscat.covariance.coefficients import DIAGNOSTICS

    name, *index = (part.strip() for part in text.split(","))
    if not (possible and index and all(map(str.isdecimal, index))):
        raise InputError("--coefficient needs --cells, one map, and a name with its indices, such as S2,0,1")
    check_choice("the statistic", name, [*STATISTICS, *DIAGNOSTICS])
    return name, list(map(int, index))


def _print(result: "Result", records: list[dict[str, Any]]) -> list[str]:
    """Print a summary of any result, and give the remarks that it calls for."""
    from skyscat.baselines.statistics import Statistics
    from skyscat.covariance.coefficients import Coefficients

    if isinstance(result, Statistics):
        _print_statistics(result)
        return []
    assert isinstance(result, Coefficients)
    _print_table(result)
    return _remarks(result, records)


def _print_table(c: "Coefficients") -> None:
    iso, scales = c.iso_mean(), c.settings.scales
    columns = {"S1": iso.S1, "S2": iso.S2} | ({"S2 error": iso.errors.S2} if iso.errors else {})
    columns |= {"sky fraction": c.sky_fraction, "effective pixels": c.effective_pixels}
    rows = [np.ma.masked_invalid(array.reshape(-1, scales)) for array in columns.values()]
    means = [row.mean(axis=0).filled(np.nan) for row in rows]
    over = f", and over {len(rows[0])} maps or cells" if len(rows[0]) > 1 else ""
    say(f"Means over orientation{over}:")
    wavelength = f"wavelength ({c.settings.scale_unit})"
    ell = [f"{text:>7}" for text in ("l", *(f"{l:.0f}" for l in c.multipoles))] if c.settings.nside else None
    headings = "".join(f"{name:>17}" for name in columns)
    say(f"{'j':>2} {wavelength:>20}{ell[0] if ell else ''}{headings}")
    for j, size in enumerate(c.wavelengths):
        numbers = "".join(f"{column[j]:>17.5g}" for column in means)
        say(f"{j:>2} {size:>20.4g}{ell[j + 1] if ell else ''}{numbers}")


def _print_statistics(result: "Statistics") -> None:
    """Print the axes of the arrays, and the curves of the plot's first panel."""
    say(result)
    with np.errstate(divide="ignore", invalid="ignore"):
        panel = result.panels()[0]
    curves = np.ma.masked_invalid(panel.curves.reshape(-1, len(panel.lines), len(panel.x)))
    say(panel.title + (f", the mean over {len(curves)} files:" if len(curves) > 1 else ":"))
    say(f"{panel.x_label:>22}" + "".join(f"{line:>12}" for line in panel.lines))
    for x, row in zip(panel.x, curves.mean(axis=0).filled(np.nan).T, strict=True):
        say(f"{x:>22.4g}" + "".join(f"{value:>12.4g}" for value in row))


def _column_remarks(records: list[dict[str, Any]]) -> list[str]:
    """Say which column was read by default."""
    if first := next((record for record in records if record.get("passed_over")), None):
        others = listed(first["passed_over"], 5)
        return [f"{first['path']}: read the column {first['column']}; --field chooses from {others} too"]
    return []


def _remarks(c: "Coefficients", records: list[dict[str, Any]]) -> list[str]:
    """Say where a scale has no sky, and where few pixels hold its power."""
    remarks, shape = [], (len(records), -1, c.settings.scales)
    fractions, concentrations = c.sky_fraction.reshape(shape), c.effective_pixels.reshape(shape)
    for record, sky, effective in zip(records, fractions, concentrations, strict=True):
        name = record["path"]
        if empty := np.flatnonzero(~sky.any(axis=0)).tolist():
            remarks.append(f"{name}: no sky is left at scales {empty}, whose coefficients are NaN")
        pixels = sky[0] * c.settings.pixel_counts
        few = (effective[0] > 0) & (effective[0] < np.minimum(_FEW_PIXELS, _SMALL_SHARE * pixels))
        if few.any() and not c.settings.cells:
            j = int(few.argmax())
            remarks.append(
                f"{name}: a few pixels dominate scales {np.flatnonzero(few).tolist()} "
                f"(about {effective[0, j]:.0f} of {pixels[j]:.0f} at scale {j}); "
                "mask bright sources or use --transform"
            )
    if errors := c.resamples and c.iso_mean().errors:
        unknown = np.flatnonzero(np.isnan(errors.S2).reshape(-1, c.settings.scales).all(axis=0)).tolist()
        remarks += [f"scales {unknown} are wider than the jackknife allows, so their errors are NaN"] * bool(
            unknown
        )
    return remarks
