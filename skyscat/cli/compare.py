"""``skyscat compare``."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from skyscat.cli import learn
from skyscat.cli.console import note, say, say_table, say_written
from skyscat.cli.options import Periodic, Wavelets, output_option, parameters_of
from skyscat.errors import InputError, about
from skyscat.io.output import all_or_none, new_file, write_csv
from skyscat.work.mpi import job_ranks

if TYPE_CHECKING:
    from skyscat.learn.standings import Comparison

_FILES = ("comparison.csv", "confusion.csv", "inputs.json", "comparison.html")


def compare(
    labelled: learn.Labelled,
    *,
    output: Annotated[Path, output_option("DIR", "For the tables and the report.")],
    descriptors: Annotated[
        list[str] | None, Option("--descriptor", metavar="NAME", help="Repeatable. Default: all that apply.")
    ] = None,
    numeric: Annotated[
        bool | None, Option("--numeric/--classes", help="What the labels are. By default they tell.")
    ] = None,
    names: learn.Names = None,
    whole: Annotated[
        bool, Option("--whole", help="Judge whole maps. Default for classes of skies: cells 32 pixels wide.")
    ] = False,
    learning: learn.Learning,
    deciding: learn.Deciding,
    wavelets: Wavelets,
    periodic: Periodic = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="For each descriptor that has it, or one: rwst.scales=3."),
    ] = None,
) -> None:
    """Score every descriptor that applies as train or regress would, on the same maps and folds."""
    from skyscat.learn import comparison, folds
    from skyscat.pipeline import Treatment

    inputs, job = learning.inputs, learning.job
    paths, parameters, numbers = [output / name for name in _FILES], learning.parameters(), None
    with contextlib.nullcontext() if numeric else contextlib.suppress(InputError):
        rows, numbers = labelled.numbers()
    if numeric is None:
        numeric = numbers is not None and comparison.are_numbers(numbers)
    if numeric and numbers is not None:
        labels: folds.Labels = numbers
        names = labelled.names(names, numbers)
    else:
        rows = labelled.classes(job.skip_bad)
        labels = rows.labels
    with _folder(output):
        learning.check(labelled.catalog, rows, paths)
        geometry = inputs.layout(rows.paths, job.skip_bad).geometry
        given = parameters_of(
            settings, periodic=periodic, amplitude=learning.amplitude, **wavelets.parameters()
        )
        with job.running("comparing", len(rows.paths), paths[0]) as runner:
            result = comparison.compare(
                rows.paths,
                labels,
                geometry,
                comparison.contenders(geometry, descriptors or (), given),
                numeric=numeric,
                names=names or None,
                whole=whole,
                treatment=Treatment(inputs.nside, transform=inputs.transform),
                runner=runner,
                **parameters,
                **learning.arguments(rows),
                **vars(deciding),
            )
            if job_ranks().rank:
                return
            _save(result, paths, job.overwrite)
    _print_table(result)
    say_written(*filter(Path.exists, paths))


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
    with all_or_none():
        write_csv(table, result.rows(), overwrite=overwrite)
        if len(result.classes):
            write_csv(confusion, result.confusion_rows(), overwrite=overwrite)
        with new_file(inputs, overwrite=overwrite) as draft:
            draft.write_text(json.dumps(result.inputs, indent=1))
        write_comparison(report, result, overwrite=overwrite)
    if not len(result.classes):
        confusion.unlink(missing_ok=True)  # that of a comparison which this one replaces


def _print_table(result: "Comparison") -> None:
    say(result.heading())
    for title, lines, finding in result.tables():
        say(f"\n{title}:")
        say_table(lines, str.ljust)
        say(finding)
    say("\n".join(["", *result.key()]))
    for name, cause in result.left_out.items():
        note(f"left out {name}: {cause}")
    if result.evened:
        note(learn.EVENED)
