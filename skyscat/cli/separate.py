"""``skyscat separate``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from skyscat.cli.console import say_written, stages
from skyscat.cli.job import Job, Overwrite
from skyscat.cli.options import Files, Masks, Treating
from skyscat.cli.synthesize import MOST_COLUMNS, Fitting, Output, checked_geometry
from skyscat.errors import InputError, about, check_count
from skyscat.io.output import all_or_none
from skyscat.work.shared import once

if TYPE_CHECKING:
    from skyscat.arrays import Array
    from skyscat.maps.fields import Field


def separate(
    data: Annotated[Path, Argument(help="A HEALPix map, an image or a series, with its contaminant.")],
    realisations: Annotated[
        list[Path] | None, Argument(help="Realisations of the contaminant, read as the data are.")
    ] = None,
    *,
    output: Output,
    noise: Annotated[
        list[Path] | None, Option(metavar="FILE", help="One more realisation. Repeatable.")
    ] = None,
    half: Annotated[
        Path | None,
        Option(metavar="FILE", help="The other half-mission map. Realisations are then optional."),
    ] = None,
    tracer: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="A map that goes with the signal alone. Its frame may follow: hi.fits:icrs."
        ),
    ] = None,
    regions: Annotated[int, Option(help="Of different brightness, each with its own statistics.")] = 6,
    count: Annotated[
        int, Option("--count", "-n", help="Signals that fit. Several also give OUT_mean and OUT_scatter.")
    ] = 1,
    fitting: Fitting,
    files: Files,
    treating: Treating,
    masks: Masks,
    overwrite: Overwrite = False,
) -> None:
    """Find the signal in a map, given realisations of its contaminant."""
    maps = [data, half] if half else [data]
    realisations = [*(noise or ()), *(realisations or ())]
    stem, dot, ending = output.name.removesuffix(".gz").rpartition(".")
    ending = dot + ending + ".gz" * output.name.endswith(".gz")
    outputs = [
        output,
        *(output.with_name(f"{stem}_{name}{ending}") for name in ("mean", "scatter") if count > 1),
    ]
    Job(overwrite=overwrite).check([*maps, *realisations], [*masks.paths, tracer], outputs)
    if treating.transform:
        raise InputError("--transform does not apply: the contaminant adds to the values themselves")
    if not (realisations or half):
        raise InputError("give files with realisations of the contaminant, or a second map with --half")
    geometry = checked_geometry(maps, output, files, treating)
    observed = treating.survey(maps, geometry, files, masks).batch()
    contaminant = treating.survey(realisations, geometry, files, masks).batch() if realisations else None
    guide = None
    if tracer:
        plain = Files(nest=files.nest, frame=files.frame, missing=files.missing, keep_zeros=files.keep_zeros)
        guide = Treating(nside=observed.grid.nside).survey([tracer], geometry, plain, Masks()).batch()

    from skyscat.synthesis import separation
    from skyscat.synthesis.files import save_fields

    with stages() as stage, about(data):
        components = sum(len(channel.components) for channel in observed.channels)
        signals = separation.separate(
            observed,
            contaminant,
            tracer=guide,
            regions=regions,
            descriptor=fitting.descriptor(geometry),
            iterations=fitting.iterations,
            seed=fitting.seed,
            count=check_count("the count", count, 1, MOST_COLUMNS // components),
            periodic=fitting.periodic,
            progress=stage("separating"),
        )

    @all_or_none()
    def save() -> None:
        for path, fields in zip(outputs, [signals, *_mean_and_scatter(signals, count)], strict=True):
            save_fields(path, fields, overwrite=overwrite)

    once(save)
    say_written(*outputs)


def _mean_and_scatter(signals: "Field", count: int) -> list["Field"]:
    """Average the whole pairs of signals, whose random parts cancel; and give the rms of all about that."""
    if count == 1:
        return []

    def mean(values: "Array") -> "Array":
        return values[: count - count % 2].mean(axis=0)

    return [
        signals.mapped(lambda channel: [mean(values) for values in channel.components]),
        signals.mapped(
            lambda channel: [((v - mean(v)) ** 2).mean(axis=0) ** 0.5 for v in channel.components]
        ),
    ]
