"""``skyscat separate``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from skyscat.cli.console import say_written, stages
from skyscat.cli.job import Job, Overwrite
from skyscat.cli.options import Files, Inputs
from skyscat.cli.synthesize import Fitting, Output, checked_geometry
from skyscat.errors import InputError, about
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
        Path | None, Option(metavar="FILE", help="The other half-mission map; realisations are optional.")
    ] = None,
    tracer: Annotated[
        Path | None,
        Option(metavar="FILE", help="A map that traces only the signal. Its frame may follow: hi.fits:icrs."),
    ] = None,
    regions: Annotated[int, Option(help="Of different brightness, each with its own statistics.")] = 6,
    count: Annotated[
        int, Option("--count", "-n", help="Signals that fit. Several also give OUT_mean and OUT_scatter.")
    ] = 1,
    fitting: Fitting,
    inputs: Inputs,
    overwrite: Overwrite = False,
) -> None:
    """Find the signal in a map, given realisations of its contaminant."""
    maps = [data, half] if half else [data]
    realisations = [*(noise or ()), *(realisations or ())]
    stem, dot, ending = output.name.removesuffix(".gz").rpartition(".")
    ending = dot + ending + ".gz" * output.name.endswith(".gz")
    summaries = ("mean", "scatter") if count > 1 else ()
    outputs = [output, *(output.with_name(f"{stem}_{name}{ending}") for name in summaries)]
    Job(overwrite=overwrite).check([*maps, *realisations], [*inputs.masks.paths, tracer], outputs)
    if inputs.transform:
        raise InputError("--transform does not apply: the contaminant adds to the values themselves")
    if not (realisations or half):
        raise InputError("give files with realisations of the contaminant, or a second map with --half")
    geometry = checked_geometry(maps, output, inputs)
    observed = inputs.survey(maps, geometry).batch()
    contaminant = inputs.survey(realisations, geometry).batch() if realisations else None
    guide = None
    if tracer:
        files = inputs.files
        plain = Files(nest=files.nest, frame=files.frame, missing=files.missing, keep_zeros=files.keep_zeros)
        guide = Inputs(plain, nside=observed.grid.nside).survey([tracer], geometry).batch()

    from skyscat.synthesis import separation
    from skyscat.synthesis.files import save_fields

    with stages() as stage, about(data):
        options = fitting.arguments(observed, count)
        options["progress"] = stage("separating")
        signals = separation.separate(observed, contaminant, tracer=guide, regions=regions, **options)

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

    def scatter(values: "Array") -> "Array":
        return ((values - mean(values)) ** 2).mean(axis=0) ** 0.5

    means = signals.mapped(lambda channel: [*map(mean, channel.components)])
    return [means, signals.mapped(lambda channel: [*map(scatter, channel.components)])]
