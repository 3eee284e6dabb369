"""Going through many maps: shared among ranks or workers, kept on disk, and past bad files if asked."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from skyscat import __version__
from skyscat.arrays import Arrays, PathLike
from skyscat.errors import InputError, TooLargeError
from skyscat.work import memory
from skyscat.work.bundles import as_bytes, from_bytes
from skyscat.work.digests import digest
from skyscat.work.progress import Progress, bars
from skyscat.work.ranks import World, led
from skyscat.work.threads import thread_count

ROUND_BYTES = 2**27  # of results that `Runner.stream` lets rank 0 receive at once
_COPIES = 3  # of gathered results: as they arrive, stacked, and as a file
_LEAST_BATCHES = 8  # for each thread, so that its worker is never long idle

_T = TypeVar("_T")


class Task(Protocol):
    """The work on one map."""

    def key(self) -> str:
        """Give a `digest` of everything that the result depends on."""

    def __call__(self) -> Arrays:
        """Do the work."""


class Call(NamedTuple):
    """The `Task` that two functions make."""

    key: Callable[[], str]
    work: Callable[[], Arrays]

    def __call__(self) -> Arrays:
        """Do the work."""
        return self.work()


class Batching(NamedTuple):
    """Lets tasks share some work: `prepare` sees up to `size` of them, before any of those is called."""

    size: int = 1
    prepare: Callable[[list[Any]], None] | None = None


def _size(result: Arrays) -> int:
    return sum(np.asarray(array).nbytes for array in result.values())


def _exchanged(world: World, results: dict[int, Arrays], *, everywhere: bool) -> dict[int, Arrays]:
    """Give the results of all ranks in order, on every rank or on rank 0 alone."""
    mine = {f"{index} {name}": array for index, result in results.items() for name, array in result.items()}
    joined: dict[int, Arrays] = {}
    for part in world.gather(as_bytes(mine), everywhere=everywhere):
        for key, array in from_bytes(part).items():
            index, name = key.split(" ", 1)
            joined.setdefault(int(index), {})[name] = array
    return dict(sorted(joined.items()))


class _Outcome(NamedTuple):
    """What came of one task: its result, or else the cause for which it was skipped."""

    result: Arrays | None
    reused: bool = False
    cause: str = ""


@dataclass
class Runner:
    """How to go through the maps of one job.

    Parameters
    ----------
    folder
        Where to keep each map's result, so that a job that is run again does not redo it. Results
        are filed under a hash of the map, the mask and the settings.
    skip_bad
        Leave out a map that raises `InputError`, instead of ending the job.
    progress
        Called with the number of maps done and their total, as estimated on this rank. True draws
        a bar on a terminal or in a notebook.
    workers
        Share the maps of a long job among forked processes, one for each thread. Small maps need
        that to keep many cores busy. The maps must be paths or arrays, not readers of an open
        file. It takes effect on Linux, in a process that has loaded neither MPI nor torch, and
        that runs no threads of its own, as a notebook does.

    Attributes
    ----------
    skipped
        After a job, the cause for each map left out, by its position.
    reused
        After a job, the number of results that were found in `folder`.

    Examples
    --------
    >>> import tempfile
    >>> from skyscat.work import Runner
    >>> slopes = [2, 3] * 4
    >>> maps = [skyscat.simulate.lognormal_sky(8, slope=s, seed=i) for i, s in enumerate(slopes)]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     runner = Runner(folder)
    ...     first = skyscat.SkyClassifier().fit(maps, slopes, runner=runner)
    ...     again = skyscat.SkyClassifier().fit(maps, slopes, runner=runner)
    >>> runner.reused, runner.skipped
    (8, {})

    """

    folder: PathLike | None = None
    skip_bad: bool = False
    progress: Progress | bool | None = None
    workers: bool = False
    skipped: dict[int, str] = field(default_factory=dict, init=False)
    reused: int = field(default=0, init=False)

    def each(
        self,
        world: World,
        count: int,
        task: Callable[[int], Task],
        take: Callable[[int, Arrays], None],
        batching: Batching | None = None,
    ) -> None:
        """Pass the result of each of this rank's tasks to `take`. A failure is raised on all ranks.

        Parameters
        ----------
        world
            The ranks that share the tasks. All must make this call.
        count
            The number of tasks.
        task
            Makes the task at a position. It may run in a worker, so all that is wanted of it
            belongs in its result.
        take
            Called in this process with each position and its result, in order.
        batching
            For small tasks that are quicker together. It must change no result.

        """
        with self._job(world, count) as report:
            self._run(world, range(count), task, take, report, batching or Batching())

    def gather(self, world: World, count: int, task: Callable[[int], Task]) -> dict[int, Arrays]:
        """Give every rank the results of all tasks.

        Parameters
        ----------
        world, count, task
            As for `each`.

        Returns
        -------
        The results by position, in order.

        Raises
        ------
        TooLargeError
            As soon as the first result shows that they would not all fit in memory.

        """
        results: dict[int, Arrays] = {}

        def take(index: int, result: Arrays) -> None:
            if not results:
                size = _COPIES * (count - 1) * _size(result)
                memory.require(size, f"holding the results of {count} maps", "take fewer maps at a time")
            results[index] = result

        self.each(world, count, task, take)
        return results if world.size == 1 else _exchanged(world, results, everywhere=True)

    def stream(
        self, world: World, count: int, task: Callable[[int], Task], take: Callable[[int, Arrays], None]
    ) -> None:
        """Pass the results of all ranks to `take` on rank 0, in order, while the job goes on.

        No rank holds more than a round of results, so `take` can write an output of any size.

        Parameters
        ----------
        world, count, task, take
            As for `each`.

        """
        if world.size == 1:
            self.each(world, count, task, take)
            return
        with self._job(world, count) as report:
            positions = range(min(world.size, count))
            while positions:
                mine: dict[int, Arrays] = {}
                self._run(world, positions, task, mine.__setitem__, report, Batching())
                results = _exchanged(world, mine, everywhere=False)
                with world.together():
                    for index, result in results.items():
                        take(index, result)
                size, done = world.sum(np.array([sum(map(_size, mine.values())), len(mine)]))
                each_rank = max(int(ROUND_BYTES * done / max(size, 1)) // world.size, 1)
                positions = range(positions.stop, min(positions.stop + each_rank * world.size, count))

    def in_parts(self, count: int, most: int, job: Callable[[slice, "Runner"], _T]) -> Iterator[_T]:
        """Do a job in parts, so that its output can be written as it goes.

        Parameters
        ----------
        count, most
            The number of maps in all, and the most in a part.
        job
            Called with each part's slice of the maps, and a runner like this one for it to use.

        Yields
        ------
        What `job` gives, for each part that has a usable map.

        """
        self.skipped = {}
        self.reused = 0
        for start in range(0, count, most):
            runner = Runner(self.folder, self.skip_bad, self._progress_from(start, count), self.workers)
            try:
                yield job(slice(start, start + most), runner)
            except _NoMapError:
                if len(self.skipped) + len(runner.skipped) == count:
                    raise
            self.skipped |= {start + index: cause for index, cause in runner.skipped.items()}
            self.reused += runner.reused

    def _progress_from(self, start: int, count: int) -> Progress | bool | None:
        progress = self.progress
        return (lambda done, _: progress(start + done, count)) if callable(progress) else progress

    @contextlib.contextmanager
    def _job(self, world: World, count: int) -> Iterator[Callable[[int], object]]:
        """Yield a function to tell of the number done. Then count what all ranks skipped and reused."""
        self.skipped = {}
        self.reused = 0
        progress = self.progress
        with contextlib.ExitStack() as stack:
            if progress is True and world.rank == 0:
                progress = stack.enter_context(bars())("maps")
            yield lambda done: callable(progress) and progress(min(done, count), count)
        found = [json.loads(part) for part in world.gather(json.dumps(self.skipped).encode())]
        self.skipped = dict(sorted((int(index), cause) for part in found for index, cause in part.items()))
        self.reused = int(world.sum(np.array([self.reused]))[0])
        if count and len(self.skipped) == count:
            raise _NoMapError(f"no map could be used; the first: {self.skipped[0]}")

    def _run(
        self,
        world: World,
        positions: range,
        task: Callable[[int], Task],
        take: Callable[[int, Arrays], None],
        report: Callable[[int], object],
        batching: Batching,
    ) -> None:
        """Do this rank's share of some of the job's tasks. A rank that has none assists another."""
        outcomes = self._outcomes(world, positions, task, batching)
        with world.together(), world.teams(len(positions)) as team, contextlib.closing(outcomes):
            if team and team.rank:
                team.assist(lambda: task(positions[world.rank % len(positions)])())
            for index, outcome in zip(positions[world.rank :: world.size], outcomes, strict=False):
                self.reused += outcome.reused
                if outcome.result is None:
                    self.skipped[index] = outcome.cause
                else:
                    take(index, outcome.result)
                report(index + world.size)

    def _outcomes(
        self, world: World, positions: range, task: Callable[[int], Task], batching: Batching
    ) -> Generator[_Outcome, None, None]:
        """Yield those of this rank's tasks, in order, until another rank fails."""
        own = positions[world.rank :: world.size]
        size = max(min(batching.size, len(own) // (_LEAST_BATCHES * thread_count())), 1)
        starts = range(0, len(own), size)

        def batch_at(start: int) -> list[_Outcome]:
            return self._batch(task, own[start : start + size], batching)

        if self.workers and world.size == 1:
            from skyscat.work.workers import in_workers

            batches = in_workers(batch_at, starts)
        else:
            turns = world.share(len(starts) * world.size)
            batches = (batch_at(start) for start, _ in zip(starts, turns, strict=False))
        with contextlib.closing(batches):
            yield from itertools.chain.from_iterable(batches)

    def _batch(self, task: Callable[[int], Task], positions: range, batching: Batching) -> list[_Outcome]:
        made = functools.cache(task)
        if batching.prepare and len(positions) > 1:
            with contextlib.suppress(InputError):  # the task at fault raises it again, in its turn
                tasks = map(made, positions)
                if unfinished := [own for own in tasks if not (self.folder and self._path(own).exists())]:
                    batching.prepare(unfinished)
        return [self._outcome(made, index) for index in positions]

    def _path(self, task: Task) -> Path:
        return Path(self.folder or "", digest(__version__, task.key()) + ".result")

    def _outcome(self, task: Callable[[int], Task], index: int) -> _Outcome:
        try:
            return self._kept(task(index))
        except InputError as error:
            if not self.skip_bad or isinstance(error, TooLargeError | _FolderError):
                raise
            return _Outcome(None, cause=str(error))

    def _kept(self, task: Task) -> _Outcome:
        """Find a task's result in the folder, or compute it and put it there."""
        if self.folder is None:
            return _Outcome(led(task))
        path = self._path(task)
        with contextlib.suppress(OSError, ValueError):  # a file that is absent, torn or damaged is made again
            return _Outcome(from_bytes(path.read_bytes()), reused=True)
        result = led(task)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            with path.open("r+b") as file:  # not emptied first: another job may just have finished it
                file.write(as_bytes(result))
                file.truncate()
        except OSError as error:
            raise _FolderError(
                f"cannot keep finished work in {self.folder}; choose another folder with `work=` ({error})"
            ) from error
        return _Outcome(result)


class _NoMapError(InputError):
    """Every map was skipped."""


class _FolderError(InputError):
    """The work folder cannot be written: no fault of the map at hand."""


def first_good(read: Callable[[int], _T], count: int, skip_bad: bool) -> _T:
    """Give ``read(0)`` or, with `skip_bad`, the first result that is not an `InputError`."""
    for index in range(count if skip_bad else 0):
        with contextlib.suppress(InputError):
            return read(index)
    return read(0)
