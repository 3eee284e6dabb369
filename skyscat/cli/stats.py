"""``skyscat stats``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from typer import Argument, Option

from skyscat.cli import options as o
from skyscat.cli.console import note, say
from skyscat.errors import InputError

if TYPE_CHECKING:
    from skyscat.covariance.coefficients import Coefficients

_FEW_PIXELS = 1000
_SMALL_SHARE = 0.01
_MOST_NOTES = 5


def stats(
    maps: Annotated[list[Path], Argument(help="HEALPix maps, images or series: FITS or .npy.")],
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
    geometry: Annotated[
        Literal["healpix", "2d", "1d"] | None, Option(help="Default: that of the first file.")
    ] = None,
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
    engine: o.Engine = "native",
    wavelet: o.Wavelet = None,
    orientations: o.Orientations = 4,
    scales: o.Scales = None,
    kernel_size: o.KernelSize = None,
    dtype: Annotated[Literal["float32", "float64"], Option(help="Working precision.")] = "float32",
    work: o.Work = None,
    skip_bad: o.SkipBad = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Compute the scattering covariances of maps, images or series."""
    from skyscat.covariance.scatcov import ScatCov
    from skyscat.io.fields import geometry_of
    from skyscat.measuring import Measurement, measure_files
    from skyscat.observing import MapFile, Treatment
    from skyscat.work import first_good

    o.check_files(maps, [*(masks or ()), cross], [output, plot], overwrite=overwrite, skip_bad=skip_bad)
    if plot:
        from skyscat.report.figures import check_format

        check_format(plot)
    if (
        output
        and not coefficient
        and output.suffix.lower() in (".fits", ".csv", ".npy", ".npz", ".txt", ".png", ".gz")
    ):
        raise InputError(f"{output}: coefficients are saved as netCDF; use the ending .nc")
    name, *index = (coefficient or "").split(",")
    if coefficient and not (cells and len(maps) == 1 and all(i.strip().isdigit() for i in index)):
        raise InputError("--coefficient needs --cells, one map, and a name with its indices, such as S2,0,1")

    def detect(i: int) -> str:
        return geometry or geometry_of(maps[i], hdu=hdu, ordered=nest is not None)

    kind = first_good(detect, len(maps), skip_bad)
    scat = ScatCov(
        kind,
        orientations=orientations,
        scales=scales,
        kernel_size=kernel_size,
        wavelet=wavelet,
        dtype=dtype,
        engine=engine,
    )
    other = MapFile(cross, field if cross_field is None else cross_field, hdu, nest, frame) if cross else None
    masking, treatment = o.masking_of(masks, cut, discs, nest), Treatment(nside, transform=transform)
    measurement = Measurement(scat, masking, treatment, other, cells, jackknife, normalize, iso, harmonics)
    with o.running("measuring", len(maps), output or plot, work, skip_bad) as runner:
        c = measure_files([MapFile(path, field, hdu, nest, frame) for path in maps], measurement, runner)
        if c is None:
            return
        result = c.to_map(name, *map(int, index)) if coefficient else c
        if output:
            result.save(output, overwrite=overwrite)
        if plot:
            result.plot(plot, overwrite=overwrite)
    _print_table(c)
    for remark in _remarks(c, c.names or [str(maps[0])])[:_MOST_NOTES]:
        note(remark)
    for path in filter(None, (output, plot)):
        say(f"wrote {path}")


def _print_table(c: "Coefficients") -> None:
    iso, scales = c.iso_mean(), c.settings.scales
    columns = {"S1": iso.S1, "S2": iso.S2} | ({"S2 error": iso.errors.S2} if iso.errors else {})
    columns |= {"sky fraction": c.sky_fraction, "effective pixels": c.effective_pixels}
    count = c.S0[..., 0].size
    say(f"Means over orientation{f', and over {count} maps or cells' if count > 1 else ''}:")
    say(
        f"{'j':>2} {f'wavelength ({c.settings.scale_unit})':>20}" + "".join(f"{name:>17}" for name in columns)
    )
    means = [
        np.ma.masked_invalid(a.reshape(-1, scales)).mean(axis=0).filled(np.nan) for a in columns.values()
    ]
    for j, size in enumerate(c.wavelengths):
        say(f"{j:>2} {size:>20.4g}" + "".join(f"{column[j]:>17.5g}" for column in means))


def _remarks(c: "Coefficients", names: list[str] | tuple[str, ...]) -> list[str]:
    """Say where a scale has no sky, and where a few pixels hold its power."""
    remarks, shape = [], (len(names), -1, c.settings.scales)
    for name, sky, effective in zip(
        names, c.sky_fraction.reshape(shape), c.effective_pixels.reshape(shape), strict=True
    ):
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
    return remarks
