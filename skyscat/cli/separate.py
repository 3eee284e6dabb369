"""``skyscat separate``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from skyscat.cli.console import say_written, stages
from skyscat.cli.job import Job, Overwrite, saving
from skyscat.cli.options import Files, Masks, Treating
from skyscat.cli.synthesize import Fitting, Output, checked_geometry
from skyscat.errors import InputError, about
from skyscat.work.shared import once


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
    fitting: Fitting,
    files: Files,
    treating: Treating,
    masks: Masks,
    overwrite: Overwrite = False,
) -> None:
    """Find the signal in a map, given realisations of its contaminant."""
    maps = [data, half] if half else [data]
    realisations = [*(noise or ()), *(realisations or ())]
    Job(overwrite=overwrite).check([*maps, *realisations], [*masks.paths, tracer], [output])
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
        signal = separation.separate(
            observed,
            contaminant,
            tracer=guide,
            regions=regions,
            descriptor=fitting.descriptor(geometry),
            iterations=fitting.iterations,
            seed=fitting.seed,
            periodic=fitting.periodic,
            progress=stage("separating"),
        )

    @saving()
    def save() -> None:
        save_fields(output, signal, overwrite=overwrite)

    once(save)
    say_written(output)
