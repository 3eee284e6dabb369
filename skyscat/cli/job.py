"""What every command does around its work: check its files, show progress, and save all or nothing."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from skyscat.cli.console import note, stages
from skyscat.errors import InputError, about
from skyscat.io.keywords import qualified
from skyscat.io.output import check_disk, check_new
from skyscat.work import Runner
from skyscat.work.digests import digest
from skyscat.work.mpi import job_ranks, local_rank

Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing outputs.")]
Paths = Sequence[Path | None]  # with None for an option that was not given

_used_up: list[Path] = []  # folders of work that is done, though rank 0 may yet fail to save it


@dataclass(frozen=True)
class Job:
    """The options of a command that goes through many files."""

    work: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Keep each map's result here, for resuming. "
            "Default: in your cache folder, until the job succeeds.",
        ),
    ] = None
    skip_bad: Annotated[
        bool, Option("--skip-bad", help="Leave out bad files and list them, instead of stopping.")
    ] = False
    overwrite: Overwrite = False

    def check(self, maps: Sequence[Path], others: Paths, outputs: Paths, plot: Path | None = None) -> None:
        """Refuse missing inputs and unusable outputs before any work is done."""
        world = job_ranks()
        with world.together():
            own_share = () if self.skip_bad else maps[world.rank :: world.size]
            for name in (*filter(None, others), *own_share):
                file = qualified(name).path
                with about(file):
                    os.stat(file)
            inputs = filter(None, (*maps, *others)) if world.rank == 0 else ()
            taken = {os.path.realpath(qualified(path).path) for path in inputs}
            for path in filter(None, [*outputs, plot]):
                if os.path.realpath(path) in taken:
                    raise InputError(f"{path}: is also an input or another output; choose another name")
                taken.add(os.path.realpath(path))
                check_new(path, overwrite=self.overwrite)
                check_disk(path)
        if plot:
            from skyscat.report.figures import check_format

            check_format(plot)

    @contextmanager
    def running(self, name: str, count: int, output: Path | None) -> Iterator[Runner]:
        """Yield a runner with a progress bar; afterwards say what it reused and skipped."""
        own = _own_folder(output) if self.work is None and output and count > 1 else None
        with stages() as stage:
            runner = Runner(self.work or own, self.skip_bad, stage(name), workers=True)
            yield runner
        if own and local_rank() == 0:  # each node may have a cache of its own
            _used_up.append(own)
        if runner.reused:
            note(f"reused the finished work on {runner.reused} of {count} maps")
        for cause in runner.skipped.values():
            note(f"skipped {cause}")


def settle_work(*, keep: bool) -> None:
    """Once all ranks have ended a command, remove its work from the user's cache, or `keep` it."""
    for folder in () if keep else _used_up:
        shutil.rmtree(folder, ignore_errors=True)
    _used_up.clear()


def _own_folder(output: Path) -> Path | None:
    """Give a folder in the user's cache for the work towards `output`, unless that cannot be written."""
    import platformdirs

    folder = platformdirs.user_cache_path("skyscat") / "work" / digest(str(output.resolve()))[:20]
    with suppress(OSError, InputError):
        folder.parent.mkdir(parents=True, exist_ok=True)
        check_disk(folder)
        return folder
    note(f"cannot write to {folder.parent}, so this job cannot resume; --work names another folder")
    return None
