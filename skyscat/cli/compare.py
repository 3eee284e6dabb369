"""``skyscat compare``."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from skyscat import parallel
from skyscat.cli import options as o
from skyscat.cli.console import note, say
from skyscat.errors import about
from skyscat.io.output import new_file, write_csv

if TYPE_CHECKING:
    from skyscat.learn.comparison import Comparison

_FILES = ("comparison.csv", "confusion.csv", "inputs.json", "comparison.html")


def compare(
    catalog: o.Catalog,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="For the tables and the report.")],
    descriptors: Annotated[
        list[str] | None, Option("--descriptor", metavar="NAME", help="Repeatable. Default: all that apply.")
    ] = None,
    cells: Annotated[
        int | None, Option(metavar="NSIDE", help="The samples of a sky. Default: cells 32 pixels wide.")
    ] = None,
    method: o.Method = "lda",
    pca: o.Pca = None,
    geometry: o.Geometry = None,
    field: o.Field = None,
    hdu: o.Hdu = None,
    nest: o.Nest = None,
    frame: o.Frame = None,
    nside: o.Nside = None,
    transform: o.Transform = None,
    masks: o.Masks = None,
    cut: o.Cut = None,
    discs: o.Discs = None,
    orientations: o.AnyOrientations = None,
    scales: o.Scales = None,
    periodic: o.Periodic = None,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="NAME=VALUE", help="For all descriptors that have it, or one: rwst.scales=3."
        ),
    ] = None,
    work: o.Work = None,
    skip_bad: o.SkipBad = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Score every descriptor that applies, with the same samples, masks, folds and classifier."""
    from skyscat.learn import comparison
    from skyscat.observing import MapFile, Treatment

    paths, listed = [output / name for name in _FILES], o.read_training(catalog, skip_bad)
    with _folder(output):
        o.check_files(
            o.files_of(listed), [catalog, *(masks or ())], paths, overwrite=overwrite, skip_bad=skip_bad
        )
        files = [MapFile(path, field, hdu, nest, frame, nside) for path in listed.paths]
        kind = o.layout_for(files, geometry, skip_bad).geometry
        given = o.parameters_of(settings, orientations=orientations, scales=scales, periodic=periodic)
        with o.running("comparing", len(files), paths[0], work, skip_bad) as runner:
            result = comparison.compare(
                files,
                listed.labels,
                kind,
                comparison.contenders(kind, descriptors or (), given),
                groups=o.groups_of(listed),
                mask=o.masking_of(masks, cut, discs, nest),
                masks=[MapFile(path, nest=nest) if path else None for path in listed.masks],
                cells=cells,
                treatment=Treatment(nside, transform=transform),
                method=method,
                pca=pca,
                runner=runner,
            )
            if parallel.world().rank:
                return
            _save(result, paths, overwrite)
    _print_table(result)
    say("A perfect score has a wide interval: without an error, each map or group counts as one sample.")
    for path in paths:
        say(f"wrote {path}")


@contextlib.contextmanager
def _folder(path: Path) -> Iterator[None]:
    """Make the output's folder if it is new, and take it away again if the job fails."""
    world = parallel.world()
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
    with o.saving():
        write_csv(table, result.rows(), overwrite=overwrite)
        write_csv(confusion, result.confusion_rows(), overwrite=overwrite)
        with new_file(inputs, overwrite=overwrite) as draft:
            draft.write_text(json.dumps(result.inputs, indent=1))
        write_comparison(report, result, overwrite=overwrite)


def _print_table(result: "Comparison") -> None:
    first = result.scores[0].held_out
    say(f"{first.confusion.sum()} samples in {first.groups} groups; chance {first.chance:.1%}")
    say(f"{'descriptor':<24}{'sees':<9}{'accuracy':>8}{'95% interval':>18}{'features':>10}{'s/file':>9}")
    for s in result.scores:
        accuracy, interval = s.held_out.accuracy, "{:.1%} to {:.1%}".format(*s.held_out.interval)
        say(f"{s.name:<24}{s.sees:<9}{accuracy:>8.1%}{interval:>18}{s.features:>10}{s.seconds:>9.2g}")
    for name, cause in result.left_out.items():
        note(f"left out {name}: {cause}")
    if result.evened:
        note(o.EVENED)
