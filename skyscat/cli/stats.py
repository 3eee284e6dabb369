"""``skyscat stats``."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from skyscat.cli.console import note, say_written
from skyscat.cli.job import Job
from skyscat.cli.options import Cells, Describing, Files, Inputs, output_option
from skyscat.cli.summaries import summarise
from skyscat.errors import InputError, about, check_choice, check_count
from skyscat.io.keywords import qualified
from skyscat.io.output import FITS_ENDINGS, all_or_none
from skyscat.results.registry import descriptor_name
from skyscat.work.digests import digest
from skyscat.work.runner import first_good

if TYPE_CHECKING:
    from skyscat.maps.fields import Field
    from skyscat.maps.grid import Grid
    from skyscat.pipeline import MapFile, Survey
    from skyscat.results.descriptor import Descriptor
    from skyscat.results.result import Result

MOST_COEFFICIENTS = 2**31  # a chosen limit: 16 GiB of complex numbers in single precision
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
    cells: Cells = None

    def check(self, descriptor: "Descriptor[Any]", *, cross: bool) -> None:
        """Refuse what the descriptor cannot give."""
        from skyscat.baselines.multiscale import Multiscale
        from skyscat.scattering.scatcov import ScatCov

        if self.iso and self.harmonics is not None:
            raise InputError("choose one compression: the isotropic mean or harmonics")
        if isinstance(descriptor, ScatCov):
            count = descriptor.settings(cells=self.cells).orientations
            check_count(f"harmonics, for {count} orientations,", self.harmonics or 0, 0, count // 2)
            return
        given = {
            "--cross": cross,
            "--cells": self.cells is not None and not isinstance(descriptor, Multiscale),
            "--errors": self.jackknife,
            "--iso": self.iso,
            "--harmonics": self.harmonics is not None,
            "--normalize": self.normalize and not hasattr(descriptor.result, "normalized"),  # type: ignore[attr-defined]
        }
        if option := next(filter(given.get, given), None):
            raise InputError(f"{option} does not apply to {descriptor_name(descriptor)}")

    def check_size(self, descriptor: "Descriptor[Any]", grid: "Grid", survey: "Survey", maps: int) -> None:
        """Refuse, before any is read, fields that cannot be measured or whose results cannot be kept."""
        spins = {name: 2 * (len(components) - 1) for name, components in survey[0].sources.items()}
        scales = len(descriptor.table(grid, self.cells, spins).wavelengths)
        if not (self.cells and (angles := descriptor.get_params().get("orientations"))):
            return
        each = math.comb(scales + 1, 2) * angles**2 + math.comb(scales + 2, 3) * angles**3
        total = maps * 12 * self.cells**2 * each // (angles if self.iso else 1)
        if total > MOST_COEFFICIENTS and survey.first().grid.pixels is None:  # a partial map has fewer cells
            advice = "use fewer maps, cells, scales or orientations"
            raise InputError(f"{total} coefficients are above the limit of {MOST_COEFFICIENTS}; {advice}")

    def of(self, descriptor: "Descriptor[Any]", field: "Field", *, crossed: bool) -> "Result":
        """Measure one field, or two that are `crossed`."""
        options = {"cells": self.cells, "jackknife": self.jackknife, "crossed": crossed}
        result = descriptor.measure(field, **{name: value for name, value in options.items() if value})
        if self.normalize:
            result = result.normalized()
        if self.harmonics is not None:
            return result.fft_ang(self.harmonics)
        return result.iso_mean() if self.iso else result


def stats(
    maps: Annotated[list[Path], Argument(help="Maps, images, series or cubes: FITS, .npy, .npz, HDF5.")],
    *,
    output: Annotated[Path | None, output_option("FILE.nc", "Save the coefficients.")] = None,
    asked: Asked,
    cross: Annotated[
        Path | None,
        Option(metavar="FILE", help="A second field, to cross with. Its frame may follow: hi.fits:icrs."),
    ] = None,
    cross_field: Annotated[str | None, Option(help="Its column. Default: as a lone --field.")] = None,
    coefficient: Annotated[
        str | None, Option(metavar="S2,J,L", help="With --cells: make -o (FITS) and --plot a map of this.")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the power, the sparsity, S3, S4 and any correlation.")
    ] = None,
    inputs: Inputs,
    describing: Describing,
    job: Job,
) -> None:
    """Compute the scattering covariances, or another descriptor, of maps, images, series or cubes."""
    from skyscat.maps.fields import AXES
    from skyscat.maps.grid import Grid
    from skyscat.results.measuring import Measurement, measure
    from skyscat.sphere import healpix

    files = inputs.files
    job.check(maps, [*inputs.masks.paths, cross], [output], plot)
    _check_ending(output, as_map=bool(coefficient))
    chosen = coefficient and _parse_coefficient(coefficient, possible=bool(asked.cells) and len(maps) == 1)
    if chosen and files.reading.has_channels:
        raise InputError("--coefficient maps one field or one --cross; save several channels as netCDF")
    other = _second_field(cross, cross_field, files)
    layout = inputs.layout(maps, job.skip_bad)
    items = _items(maps, other, files, layout.geometry, job.skip_bad)
    if layout.rows > 1 and not cross:  # a series in each row
        items = [f"{path}:{row}" for path in maps for row in range(inputs.layout([path]).rows)]
    descriptor = describing.built(layout, maps[0], stated=bool(inputs.geometry))
    asked.check(descriptor, cross=bool(cross))
    if chosen and descriptor_name(descriptor) != "scatcov":
        raise InputError(f"--coefficient does not apply to {descriptor_name(descriptor)}")
    survey = inputs.survey(items, descriptor.geometry)
    if len(maps) > 1:
        survey = survey.like_first(job.skip_bad, any_units=bool(asked.normalize or inputs.transform))
    shape = (healpix.count(inputs.nside),) if inputs.nside else layout.shape
    if shape and not job.skip_bad:
        with about(maps[0]):
            grid = Grid(descriptor.geometry, shape[-AXES[descriptor.geometry] :])
            asked.check_size(descriptor, grid, survey, 1 if output else len(maps))  # a file is streamed
    crossed = bool(cross) and not files.reading.has_channels  # or it is one more channel
    key = digest(descriptor_name(descriptor), descriptor.get_params(), asked, crossed)
    compute = functools.partial(asked.of, descriptor, crossed=crossed)
    measurement = Measurement(compute, key, descriptor_name(descriptor) == "scatcov", crossed)
    with job.running("measuring", len(items), output or plot) as runner, all_or_none():
        batch_file = None if chosen else output
        result: Any = measure(survey, measurement, runner, batch_file, overwrite=job.overwrite)
        if result is None:
            return
        kept = result.to_map(chosen[0], *chosen[1]) if chosen else result
        if chosen and output:
            kept.save(output, overwrite=job.overwrite)
        if plot:
            title = {"title": f"{chosen[0]}{chosen[1]}"} if chosen else {}
            kept.plot(plot, overwrite=job.overwrite, **title)
    records = result.inputs["maps"]
    shown = len(result.names or records)
    if shown < len(records):
        note(f"{output} holds all {len(records)} maps; the summary and any plot are of the first {shown}")
    summarise(result, records, shown)
    say_written(output, plot)


def _second_field(cross: Path | None, column: str | None, files: Files) -> "MapFile | None":
    """Describe the file that --cross names."""
    from skyscat.pipeline import MapFile

    if cross is None:
        if column:
            raise InputError("--cross-field needs --cross; for two columns of one file, give --field twice")
        return None
    default = None if files.reading.has_channels else next(iter(files.field or ()), None)
    return MapFile(cross, column or default, files.hdu, files.nest, files.frame)


def _items(
    maps: list[Path], other: "MapFile | None", files: Files, geometry: str, skip_bad: bool
) -> list[object]:
    """Give each map's channels, and the second field if there is one.

    A column that was chosen by its number is named as the first file names it, and a second field beside
    several channels by its file.
    """
    from skyscat.maps.fields import CROSS
    from skyscat.pipeline import MapFile

    if not files.reading.has_channels:
        return [dict(zip(CROSS, (path, other), strict=True)) if other else path for path in maps]
    channels = [files.reading.sources(path) for path in maps]

    def names_in(index: int) -> list[str]:
        has_columns = geometry == "healpix" and qualified(maps[index]).field is None
        return [
            (file.label().name or name) if name.isdecimal() and has_columns else name
            for name, (file, *_) in channels[index].items()
            if isinstance(file, MapFile)
        ]

    names = first_good(names_in, len(maps), skip_bad)
    if len(set(names)) < len(names):
        raise InputError("a field is chosen twice")
    stem = other and Path(qualified(other.path).path).name.partition(".")[0]
    crossed = {CROSS[1] if stem in (*names, "E", "B", "") else stem: other} if other else {}
    return [dict(zip(names, map(_channel, own.values()), strict=True)) | crossed for own in channels]


def _channel(files: tuple[Any, ...]) -> object:
    from skyscat.maps.skymap import Spin2

    return Spin2(*files) if len(files) > 1 else files[0]


def _check_ending(output: Path | None, *, as_map: bool) -> None:
    """Refuse a name that promises another format than the one that would be written."""
    name = str(output).lower()
    if output and as_map and not name.endswith(FITS_ENDINGS):
        raise InputError(f"{output}: --coefficient saves a map; use the ending .fits")
    if output and not as_map and name.endswith(FITS_ENDINGS + _OTHER_ENDINGS):
        raise InputError(f"{output}: coefficients are saved as netCDF; use the ending .nc")


def _parse_coefficient(text: str, *, possible: bool) -> tuple[str, list[int]]:
    from skyscat.scattering.axes import DIAGNOSTICS, STATISTICS

    name, *index = (part.strip() for part in text.split(","))
    if not (possible and index and all(map(str.isdecimal, index))):
        raise InputError("--coefficient needs --cells, one map, and a name with its indices, such as S2,0,1")
    check_choice("the statistic", name, [*STATISTICS, *DIAGNOSTICS])
    return name, list(map(int, index))
