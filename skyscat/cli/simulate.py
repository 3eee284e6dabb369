"""``skyscat simulate`` and ``skyscat demo``."""

import itertools
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from skyscat.cli.console import say, stages
from skyscat.cli.job import Overwrite
from skyscat.cli.options import number_or_range, output_option
from skyscat.errors import InputError

_OF_CUBES = ("view", "distance", "field")
_OF_LOGNORMALS = ("slope", "contrast", "gaussian", "bins", "correlation", "polarised")


def simulate(
    context: Context,
    output: Annotated[Path, output_option("DIR", "Folder for the maps and catalog.csv.")],
    slope: Annotated[
        list[float], Option(metavar="N", help="C_l of the logarithm falls as l^-N. Repeat for more classes.")
    ] = [2.0, 3.0],  # noqa: B006
    contrast: Annotated[list[float], Option(metavar="X", help="Deviation over mean. Repeatable.")] = [1.0],  # noqa: B006
    gaussian: Annotated[
        bool, Option("--gaussian", help="Add a Gaussian class with the spectrum of each.")
    ] = False,
    bins: Annotated[int, Option(help="Correlated maps in each file, in the columns bin1, bin2...")] = 1,
    correlation: Annotated[
        list[float] | None, Option(metavar="R", help="Between adjacent bins. Repeatable. Default: 0.8.")
    ] = None,
    polarised: Annotated[bool, Option("--polarised", help="Give each sky Q and U columns too.")] = False,
    cubes: Annotated[
        Path | None, Option(metavar="CATALOG", help="Instead, look at the periodic cubes listed here.")
    ] = None,
    view: Annotated[
        str, Option(metavar="shell|column", help="A cube on a sphere, or summed up to it.")
    ] = "shell",
    distance: Annotated[
        str | None, Option(metavar="VOXELS|LOW:HIGH", help="That sphere's radius. Default: half of the box.")
    ] = None,
    field: Annotated[
        str | None, Option(help="The array of a cube's file. Default: density, or its only one.")
    ] = None,
    count: Annotated[int, Option("--count", "-n", help="Skies of each class, or of each cube.")] = 20,
    nside: Annotated[
        int | None, Option(help="Resolution. Default: 64, or for cubes a voxel a pixel.")
    ] = None,
    seed: Annotated[int, Option(help="Another seed gives independent skies.")] = 0,
    overwrite: Overwrite = False,
) -> None:
    """Simulate lognormal skies, a class for each slope and contrast, or views of cubes, with a catalogue."""
    from skyscat.simulate.catalog import SkyClass, write_simulations
    from skyscat.simulate.views import write_views

    for name in _OF_LOGNORMALS if cubes else _OF_CUBES:
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
            raise InputError(f"--{name} {'does not go with' if cubes else 'needs'} --cubes")
    shared: dict[str, Any] = {"count": count, "seed": seed, "overwrite": overwrite}
    if cubes:
        radii = None if distance is None else number_or_range(distance)
        if distance is not None and radii is None:
            raise InputError(f"--distance needs a radius or a range, such as 32 or 20:52, not {distance!r}")
        with stages() as stage:
            shared["progress"] = stage("simulating")
            path = write_views(output, cubes, view=view, distance=radii, nside=nside, field=field, **shared)
        say(f"wrote {count} skies of each cube, listed in {path}")
        return
    if correlation and bins < 2:
        raise InputError("--correlation needs --bins 2 or more")
    correlations = correlation or [SkyClass._field_defaults["correlation"]]
    twins = (False, True) if gaussian else (False,)
    choices = itertools.product(slope, contrast, correlations, twins)
    classes = [SkyClass(s, c, twin, bins, tied, polarised) for s, c, tied, twin in choices]
    with stages() as stage:
        shared["progress"] = stage("simulating")
        path = write_simulations(output, classes, nside=64 if nside is None else nside, **shared)
    labels = ", ".join(dict.fromkeys(kind.label for kind in classes))
    say(f"wrote {count} skies of each of {labels}, listed in {path}")


def demo(
    output: Annotated[Path, output_option("DIR", "Folder for everything it makes.")] = Path("skyscat-demo"),
    overwrite: Overwrite = False,
) -> None:
    """Simulate labelled skies, train, classify unseen masked ones, and draw the result."""
    from skyscat.cli.demo import run_demo

    with stages() as stage:
        summary = run_demo(output, overwrite=overwrite, stage=stage)
    say(summary)
