"""``skyscat stats``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from typer import Argument, Option

from skyscat.cli import options as o
from skyscat.cli.console import note, say
from skyscat.errors import InputError, about, check_choice, listed
from skyscat.io.output import FITS_ENDINGS

if TYPE_CHECKING:
    from skyscat.baselines.statistics import Statistics
    from skyscat.covariance.coefficients import Coefficients

_FEW_PIXELS = 1000
_SMALL_SHARE = 0.01
_MOST_NOTES = 5
_OTHER_ENDINGS = (".csv", ".npy", ".npz", ".txt", ".json", ".png", ".pdf", ".gz")


def stats(
    maps: Annotated[list[Path], Argument(help="Maps, images, series or cubes: FITS, .npy, .npz, HDF5.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE.nc", help="Save the coefficients.")
    ] = None,
    iso: Annotated[bool, Option("--iso", help="Average over orientation.")] = False,
    harmonics: Annotated[int | None, Option(metavar="N", help="Keep N angular harmonics.")] = None,
    normalize: Annotated[bool, Option("--normalize", help="Divide out the power, S2.")] = False,
    jackknife: Annotated[
        bool, Option("--jackknife", "--errors", help="Estimate errors by leaving out regions.")
    ] = False,
    cross: Annotated[
        Path | None, Option(metavar="FILE", help="A second field, for cross statistics.")
    ] = None,
    cross_field: Annotated[str | None, Option(help="Its column. Default: as --field.")] = None,
    cells: o.Cells = None,
    coefficient: Annotated[
        str | None,
        Option(metavar="S2,J,L", help="With --cells: make -o (FITS) and --plot a sky map of this."),
    ] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw S1 to S4.")] = None,
    geometry: o.Geometry = None,
    field: o.Field = None,
    hdu: o.Hdu = None,
    nest: o.Nest = None,
    frame: o.Frame = None,
    nside: o.Nside = None,
    transform: o.Transform = None,
    masks: o.Masks = None,
    cut: o.Cut = None,
    discs: o.Discs = None,
    descriptor: o.Descriptor = "scatcov",
    settings: o.Settings = None,
    periodic: o.Periodic = None,
    engine: o.Engine = None,
    wavelet: o.Wavelet = None,
    orientations: o.AnyOrientations = None,
    scales: o.Scales = None,
    kernel_size: o.KernelSize = None,
    dtype: Annotated[Literal["float32", "float64"] | None, Option(help="Default: float32.")] = None,
    work: o.Work = None,
    skip_bad: o.SkipBad = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Compute the scattering covariances, or another descriptor, of maps, images, series or cubes."""
    from skyscat.baselines.statistics import Statistics
    from skyscat.healpix import count
    from skyscat.measuring import Measurement, measure_files
    from skyscat.observing import MapFile, Treatment

    o.check_files(maps, [*(masks or ()), cross], [output, plot], overwrite=overwrite, skip_bad=skip_bad)
    _check_endings(output, plot, as_map=bool(coefficient))
    chosen = _parse_coefficient(coefficient, possible=bool(cells) and len(maps) == 1) if coefficient else None
    masking, treatment = o.masking_of(masks, cut, discs, nest), Treatment(nside, transform=transform)
    files = [MapFile(path, field, hdu, nest, frame, nside) for path in maps]
    given = o.parameters_of(
        settings,
        orientations=orientations,
        scales=scales,
        kernel_size=kernel_size,
        wavelet=wavelet,
        engine=engine,
        periodic=periodic,
        dtype=dtype,
    )
    scat, shape = o.descriptor_for(descriptor, given, files, geometry, skip_bad)
    other = MapFile(cross, cross_field or field, hdu, nest, frame, nside) if cross else None
    measurement = Measurement(scat, masking, treatment, other, cells, jackknife, normalize, iso, harmonics)
    if (shape := (count(nside),) if nside else shape) and not skip_bad:
        with about(maps[0]):
            measurement.check_size(shape, len(maps))
    with o.running("measuring", len(maps), output or plot, work, skip_bad) as runner:
        if (measured := measure_files(files, measurement, runner)) is None:
            return
        c = measured.coefficients
        cell_map = c.to_map(chosen[0], *chosen[1]) if chosen else None
        with o.saving():
            if output:
                (measured if cell_map is None else cell_map).save(output, overwrite=overwrite)
            if plot:
                (c if cell_map is None else cell_map).plot(plot, overwrite=overwrite)
    remarks = _column_remarks(measured.inputs["maps"])
    if isinstance(c, Statistics):
        _print_statistics(c)
    else:
        _print_table(c)
        remarks += _remarks(c, measured.inputs["maps"])
    for remark in remarks[:_MOST_NOTES]:
        note(remark)
    if len(remarks) > _MOST_NOTES:
        note(f"and {len(remarks) - _MOST_NOTES} more such remarks")
    for path in filter(None, (output, plot)):
        say(f"wrote {path}")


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


def _print_table(c: "Coefficients") -> None:
    iso, scales = c.iso_mean(), c.settings.scales
    columns = {"S1": iso.S1, "S2": iso.S2} | ({"S2 error": iso.errors.S2} if iso.errors else {})
    columns |= {"sky fraction": c.sky_fraction, "effective pixels": c.effective_pixels}
    rows = [np.ma.masked_invalid(array.reshape(-1, scales)) for array in columns.values()]
    means = [row.mean(axis=0).filled(np.nan) for row in rows]
    over = f", and over {len(rows[0])} maps or cells" if len(rows[0]) > 1 else ""
    say(f"Means over orientation{over}:")
    wavelength = f"wavelength ({c.settings.scale_unit})"
    say(f"{'j':>2} {wavelength:>20}" + "".join(f"{name:>17}" for name in columns))
    for j, size in enumerate(c.wavelengths):
        say(f"{j:>2} {size:>20.4g}" + "".join(f"{column[j]:>17.5g}" for column in means))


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
