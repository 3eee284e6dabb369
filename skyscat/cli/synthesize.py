"""``skyscat synthesize``."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from skyscat.cli.console import say, say_written, stages
from skyscat.cli.job import Job, Overwrite
from skyscat.cli.options import Inputs, Masks, Wavelets, output_option
from skyscat.errors import InputError, about, check_count
from skyscat.io.output import FITS_ENDINGS, all_or_none
from skyscat.work.shared import once

if TYPE_CHECKING:
    from skyscat.maps.fields import Field

_MOST_COLUMNS = 999  # of a FITS table

Output = Annotated[Path, output_option("OUT.fits", "Or .npy, if not a sky.")]


@dataclass(frozen=True)
class Fitting(Wavelets):
    """How a field is fitted."""

    iterations: Annotated[
        int | None, Option(help="Of L-BFGS. Default: 10 to 80 for a synthesis, 20 for a separation.")
    ] = None
    seed: Annotated[int, Option(help="Another seed gives other fields.")] = 0
    periodic: Annotated[
        bool | None,
        Option("--periodic/--no-periodic", help="Join an image's borders. Default: if the input's join."),
    ] = None
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.")] = None

    def arguments(self, field: "Field", count: int) -> dict[str, Any]:
        """Give the same for the library, to make a `count` of fields like one."""
        from skyscat.scattering.scatcov import ScatCov

        components = sum(len(channel.components) for channel in field.channels)
        check_count("the count", count, 1, _MOST_COLUMNS // components)
        own = {"iterations": self.iterations, "seed": self.seed, "periodic": self.periodic}
        wavelets = {name: value for name, value in self.parameters().items() if name not in own}
        return own | {"descriptor": ScatCov(field.grid.geometry, **wavelets), "count": count}


def synthesize(
    targets: Annotated[
        list[Path],
        Argument(help="A HEALPix map, an image or a series; or several, for their mean statistics."),
    ],
    *,
    output: Output,
    count: Annotated[int, Option("--count", "-n", help="Realisations: columns, or a leading axis.")] = 1,
    region: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Mask of a part with its own statistics. Repeatable.")
    ] = None,
    sample_variance: Annotated[
        bool, Option("--sample-variance/--no-sample-variance", help="Let the statistics vary as by chance.")
    ] = True,
    template: Annotated[
        Path | None, Option(metavar="FILE", help="Add the target's small scales to this coarser map.")
    ] = None,
    fill_holes: Annotated[bool, Option("--fill-holes", help="Keep the observed pixels.")] = False,
    iso: Annotated[
        bool, Option("--iso", help="Make an isotropic field, from means over orientation.")
    ] = False,
    harmonics: Annotated[int | None, Option(metavar="N", help="Match only N angular harmonics.")] = None,
    history: Annotated[Path | None, Option(metavar="FILE.csv", help="Save the loss at each step.")] = None,
    fitting: Fitting,
    inputs: Inputs,
    overwrite: Overwrite = False,
) -> None:
    """Make new fields with a target's statistics, in its units and ordering."""
    others = [*inputs.masks.paths, *(region or ()), template]
    Job(overwrite=overwrite).check(targets, others, [output, history])
    if iso and harmonics is not None:
        raise InputError("choose one compression: --iso or --harmonics")
    geometry = checked_geometry(targets, output, inputs)
    target = inputs.survey(targets, geometry).batch()
    coarse = Inputs(inputs.files).survey([template], geometry).batch() if template else None

    from skyscat.synthesis import synthesis
    from skyscat.synthesis.files import save_fields, save_histories

    with stages() as stage, about(targets[0]):
        made, histories = synthesis.synthesize(
            target,
            **fitting.arguments(target, count),
            regions=[Masks([path]).masking(inputs.files.nest) for path in region] if region else None,
            transform=inputs.transform,
            sample_variance=sample_variance,
            template=coarse,
            fill_holes=fill_holes,
            compression="iso" if iso else harmonics,
            progress=stage("synthesising"),
            return_history=True,
        )

    @all_or_none()
    def save() -> None:
        save_fields(output, made, overwrite=overwrite)
        if history:
            save_histories(history, histories, overwrite=overwrite)

    once(save)
    for index, losses in enumerate(histories):
        say(f"realisation {index}: the loss fell from {losses[0]:.3g} to {losses.min():.3g}")
    say_written(output, history)


def checked_geometry(maps: Sequence[Path], output: Path, inputs: Inputs) -> str:
    """Tell what the files hold, and refuse an output that cannot hold the same."""
    geometry = inputs.layout(maps).geometry
    geometry = inputs.geometry or geometry.replace("3d", "2d")  # reading a cube will ask for a plane
    endings = FITS_ENDINGS if geometry == "healpix" else (*FITS_ENDINGS, ".npy")
    if not output.name.endswith(endings):
        raise InputError(f"{output}: must end in one of {', '.join(endings)}")
    return geometry
