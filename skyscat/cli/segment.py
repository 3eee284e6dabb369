"""``skyscat segment``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from skyscat.cli.console import say, say_written
from skyscat.cli.job import Job, Overwrite
from skyscat.cli.options import Describing, Inputs, Report, output_option
from skyscat.io.output import all_or_none
from skyscat.work.shared import once


def segment(
    sky: Annotated[Path, Argument(metavar="MAP", help="A HEALPix map.")],
    *,
    output: Annotated[Path | None, output_option("OUT.csv|OUT.fits", "Save the cells' regions.")] = None,
    report: Report = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the regions.")] = None,
    cells: Annotated[int, Option(metavar="NSIDE", help="Of the cells that make up regions.")] = 4,
    count: Annotated[int | None, Option(help="Number of regions. Default: as many as the sky shows.")] = None,
    seed: Annotated[int, Option(help="Of the shuffles that tell what chance would give.")] = 0,
    inputs: Inputs,
    describing: Describing,
    overwrite: Overwrite = False,
) -> None:
    """Find the regions of one sky that are alike, without simulations."""
    from skyscat.learn.segmentation import segmented
    from skyscat.learn.verdicts import check_output
    from skyscat.report.words import traits

    Job(overwrite=overwrite).check([sky], inputs.masks.paths, [output, report], plot)
    if output:
        check_output(output, cells=1)
    descriptor = describing.built(inputs.layout([sky]), sky, stated=bool(inputs.geometry))
    found = segmented(inputs.survey([sky], descriptor.geometry), descriptor, cells, count, seed)

    @all_or_none()
    def save() -> None:
        if output:
            found.save(output, overwrite=overwrite)
        if plot:
            found.plot(plot, overwrite=overwrite)
        if report:
            from skyscat.report.segmentation import write_report

            write_report(report, found, overwrite=overwrite)

    once(save)
    say(f"{sky}: {found.findings()[0]} (coherence {found.coherence:.2f})")
    for region in range(found.count):
        for trait in traits(found, region)[:1]:
            say(f"  in region {region}, {trait}")
    say_written(output, report, plot)
