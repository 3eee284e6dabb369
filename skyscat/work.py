"""Going through many maps: shared among ranks, kept on disk, and past bad files if asked."""

import contextlib
import gzip
import hashlib
import io
import json
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from skyscat import __version__
from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, TooLargeError, about
from skyscat.parallel import World, launched_size

Result = dict[str, Array]
_T = TypeVar("_T")


class Task(Protocol):
    """The work on one map."""

    def key(self) -> str:
        """Give a `digest` of everything that the result depends on."""

    def __call__(self) -> Result:
        """Do the work."""


def digest(*parts: Any) -> str:
    """Hash arrays by their content, and anything else by its ``repr``."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(f"{part.dtype}{part.shape}".encode())
            state.update(np.ascontiguousarray(part).data)
        else:
            state.update(f"{part!r};".encode())
    return state.hexdigest()


def file_digest(path: PathLike) -> str:
    """Hash a file's content."""
    with about(path), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _encoded(result: Result) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **result)
    return buffer.getvalue()


def _decoded(data: bytes) -> Result:
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        return dict(archive)


@dataclass
class Runner:
    """How to go through the maps of one job.

    Attributes
    ----------
    folder
        Where to keep each map's result, so that a job that is run again does not redo it. Results
        are filed under a hash of the map, the mask and the settings.
    skip_bad
        Leave out a map that raises `InputError`, instead of ending the job.
    progress
        Called with the number of maps done and their total, as estimated on this rank.
    skipped
        After a job, the cause for each map left out, by its position.
    reused
        After a job, the number of results that were found in `folder`.

    """

    folder: PathLike | None = None
    skip_bad: bool = False
    progress: Callable[[int, int], None] | None = None
    skipped: dict[int, str] = field(default_factory=dict, init=False)
    reused: int = field(default=0, init=False)

    def each(
        self, world: World, count: int, task: Callable[[int], Task], take: Callable[[int, Result], None]
    ) -> None:
        """Pass the result of each of this rank's tasks to `take`. A failure is raised on all ranks."""
        skipped, self.reused = {}, 0
        with world.together():
            for index in world.share(count):
                try:
                    result = self._result(task(index))
                except InputError as error:
                    if not self.skip_bad or isinstance(error, TooLargeError | _FolderError):
                        raise
                    skipped[index] = str(error)
                else:
                    take(index, result)
                if self.progress:
                    self.progress(min(index + world.size, count), count)
        found = [json.loads(part) for part in world.gather(json.dumps(skipped).encode())]
        self.skipped = dict(sorted((int(index), cause) for part in found for index, cause in part.items()))
        self.reused = int(world.sum(np.array([self.reused]))[0])
        if len(self.skipped) == count:
            raise InputError(f"no map could be used; the first: {self.skipped[0]}")

    def gather(
        self, world: World, count: int, task: Callable[[int], Task], *, everywhere: bool = True
    ) -> dict[int, Result]:
        """Give the results of all tasks by position, on every rank or on rank 0 alone."""
        results: dict[int, Result] = {}
        self.each(world, count, task, results.__setitem__)
        if world.size == 1:
            return results
        mine = {
            f"{index} {name}": array for index, result in results.items() for name, array in result.items()
        }
        results = {}
        for part in world.gather(_encoded(mine), everywhere=everywhere):
            for key, array in _decoded(part).items():
                index, name = key.split(" ", 1)
                results.setdefault(int(index), {})[name] = array
        return dict(sorted(results.items()))

    def _result(self, task: Task) -> Result:
        if self.folder is None:
            return task()
        path = Path(self.folder, digest(__version__, task.key()) + ".npz")
        try:
            result = _decoded(path.read_bytes())
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):  # absent, or lost in a crash
            result = task()
        else:
            self.reused += 1
            return result
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_encoded(result))  # a torn file fails its checksums, and is made again
        except OSError as error:
            raise _FolderError(
                f"cannot keep finished work in {self.folder}; choose another folder with --work ({error})"
            ) from error
        return result


class _FolderError(InputError):
    """The work folder cannot be written: no fault of the map at hand."""


def first_good(read: Callable[[int], _T], count: int, skip_bad: bool) -> _T:
    """Give ``read(0)`` or, with `skip_bad`, the first result that is not an `InputError`."""
    for index in range(count if skip_bad else 0):
        with contextlib.suppress(InputError):
            return read(index)
    return read(0)


def write_from_any_rank(path: PathLike, write: Callable[..., None], *, overwrite: bool) -> None:
    """Call ``write(path, overwrite=)``, but accept a file in which another rank has put the same.

    So a script may save on one rank or on all, and each caller finds the file when this returns.
    """
    try:
        write(path, overwrite=overwrite)
    except InputError:
        if launched_size() == 1 or not Path(path).is_file():
            raise
        with tempfile.TemporaryDirectory() as folder:
            mine = Path(folder, Path(path).name)
            write(mine, overwrite=False)
            unpacked = gzip.decompress if mine.suffix == ".gz" else bytes  # gzip records the time
            if unpacked(mine.read_bytes()) != unpacked(Path(path).read_bytes()):
                raise


def check_readable(paths: Sequence[PathLike]) -> None:
    """Refuse a list with a missing file at once, not hours into the job."""
    for path in paths:
        with about(path):
            Path(path).stat()
