"""``skyscat compare``."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from skyscat.cli.console import note, say, say_written
from skyscat.cli.job import Job, saving
from skyscat.cli.learn import EVENED, Amplitude, CatalogFile, Deciding, Observing, read_training
from skyscat.cli.options import Files, Masks, Treating, Wavelets, parameters_of
from skyscat.errors import about
from skyscat.io.output import new_file, write_csv
from skyscat.work.mpi import job_ranks

if TYPE_CHECKING:
    from skyscat.learn.comparison import Comparison

_FILES = ("comparison.csv", "confusion.csv", "inputs.json", "comparison.html")


def compare(
    catalog: CatalogFile,
    *,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="For the tables and the report.")],
    descriptors: Annotated[
        list[str] | None, Option("--descriptor", metavar="NAME", help="Repeatable. Default: all that apply.")
    ] = None,
    cells: Annotated[
        int | None, Option(metavar="NSIDE", help="The samples of a sky. Default: cells 32 pixels wide.")
    ] = None,
    observing: Observing,
    deciding: Deciding,
    files: Files,
    treating: Treating,
    masks: Masks,
    wavelets: Wavelets,
    amplitude: Amplitude = None,
    periodic: Annotated[
        bool | None, Option("--periodic", help="The images or cubes wrap round.", show_default=False)
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="NAME=VALUE", help="For all descriptors that have it, or one: rwst.scales=3."
        ),
    ] = None,
    job: Job,
) -> None:
    """Score every descriptor that applies, with the same samples, masks, folds and classifier."""
    from skyscat.learn import comparison
    from skyscat.pipeline import Treatment

    paths, rows = [output / name for name in _FILES], read_training(catalog, job.skip_bad)
    instrument = observing.parameters()
    with _folder(output):
        job.check(rows.files(), [catalog, *masks.paths, *observing.paths], paths)
        geometry = treating.layout(rows.paths, files, job.skip_bad).geometry
        given = parameters_of(settings, periodic=periodic, amplitude=amplitude, **wavelets.parameters())
        with job.running("comparing", len(rows.paths), paths[0]) as runner:
            result = comparison.compare(
                rows.paths,
                rows.labels,
                geometry,
                comparison.contenders(geometry, descriptors or (), given),
                groups=rows.groups,
                mask=masks.masking(files.nest),
                masks=rows.masks,
                cells=cells,
                treatment=Treatment(treating.nside, transform=treating.transform),
                reading=files.reading,
                missing=files.missing,
                keep_zeros=files.keep_zeros,
                runner=runner,
                **instrument,
                **vars(deciding),
            )
            if job_ranks().rank:
                return
            _save(result, paths, job.overwrite)
    _print_table(result)
    say_written(*paths)


@contextlib.contextmanager
def _folder(path: Path) -> Iterator[None]:
    """Make the output's folder if it is new, and take it away again if the job fails."""
    world = job_ranks()
    with world.together(), about(path):
        if new := world.rank == 0 and not path.is_dir():
            path.mkdir(parents=True)
    try:
        yield
    except BaseException:
        if new:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise


def _save(result: "Comparison", paths: list[Path], overwrite: bool) -> None:
    from skyscat.report.comparison import write_comparison

    table, confusion, inputs, report = paths
    with saving():
        write_csv(table, result.rows(), overwrite=overwrite)
        write_csv(confusion, result.confusion_rows(), overwrite=overwrite)
        with new_file(inputs, overwrite=overwrite) as draft:
            draft.write_text(json.dumps(result.inputs, indent=1))
        write_comparison(report, result, overwrite=overwrite)


def _print_table(result: "Comparison") -> None:
    first = result.scores[0].held_out
    say(f"{first.confusion.sum()} samples in {first.groups} groups; chance {first.chance:.1%}")
    heads = f"{'accuracy':>8}{'95% interval':>18}{'if exact':>10}{'loss':>7}{'features':>10}{'s/file':>9}"
    say(f"{'descriptor':<24}{'sees':<9}{heads}")
    for s in result.scores:
        interval = "{:.1%} to {:.1%}".format(*s.held_out.interval)
        shares = f"{s.held_out.accuracy:>8.1%}{interval:>18}{s.exact_accuracy:>10.1%}{s.loss:>7.1%}"
        say(f"{s.name:<24}{s.sees:<9}{shares}{s.features:>10}{s.seconds:>9.2g}")
    say("The loss is to an unknown instrument: up to two more pixels of beam, and noise of up to 10%.")
    if result.cells:
        say("Each cell is seen alone. In training, scatcov also reads the sky around it, and scores higher.")
    say("A perfect score has a wide interval: without an error, each map or group counts as one sample.")
    for name, cause in result.left_out.items():
        note(f"left out {name}: {cause}")
    if result.evened:
        note(EVENED)
