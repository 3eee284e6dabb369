"""Threads and MPI ranks. This is the only module that imports mpi4py.

MPI starts only under a launcher that offers it, or if the program has started it. Ranks
exchange plain buffers.
"""

import atexit
import contextlib
import functools
import io
import logging
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np

from skyscat import launcher
from skyscat.arrays import Array
from skyscat.errors import InputError

if TYPE_CHECKING:
    from mpi4py import MPI

MESSAGE_BYTES = 2**28  # in one exchange: Open MPI cannot count beyond 2 GiB
GRACE_SECONDS = 10  # that a rank which has failed waits to learn whether the others have too
_FORWARDING_SECONDS = 0.3  # for a launcher on a busy node to pass on a last message
_BLOCK = 2**18  # values: they stay in the processor's cache from one pass to the next
_ALONE = "set SKYSCAT_MPI=0 if each process has a job of its own"

_T = TypeVar("_T")


@dataclass
class _Place:
    """What this process has learnt since it was launched."""

    world: "World | None" = None
    team: "Team | None" = None
    local_rank: int | None = None
    local_size: int | None = None
    workers: int = 1


_place = _Place()


def launched_rank() -> int:
    """Give this process's rank in its MPI job, without starting MPI. A process that works alone is 0."""
    if _place.world:
        return _place.world.rank
    launch = launcher.launch()
    return launch.rank if launch.mpi else 0


def launched_size() -> int:
    """Give the number of ranks without starting MPI. If the launcher states none, it is taken for 2."""
    if _place.world:
        return _place.world.size
    launch = launcher.launch()
    return (launch.size or 2) if launch.mpi else 1


def local_rank() -> int:
    """Give this process's place among those of its job on this node."""
    launch = launcher.launch()
    known = (rank for rank in (_place.local_rank, launch.local_rank) if rank is not None)
    return next(known, launch.rank)


def _local_size() -> int:
    return _place.local_size or launcher.launch().local_size or 1


def neighbours() -> int:
    """Count the processes that share this node's memory in this job, this one included."""
    return _local_size() * _place.workers


def become_worker(workers: int) -> None:
    """Keep to an equal share of the threads and memory of the process that forked `workers` like this."""
    _place.workers = workers


def thread_count() -> int:
    """Count the threads to use: as the environment says, or this rank's share of the cores."""
    threads = launcher.number("NUMBA_NUM_THREADS", "OMP_NUM_THREADS") or _core_share(_place.local_size)
    return max(threads // _place.workers, 1)


@functools.cache  # every kernel asks, and reading the launcher's variables takes as long as a small one runs
def _core_share(local_size: int | None) -> int:
    return launcher.core_share(local_size or _local_size())


@functools.cache
def _pool(process: int, size: int) -> ThreadPoolExecutor:
    """Keep a pool for each process: a forked child inherits no threads."""
    return ThreadPoolExecutor(size, thread_name_prefix="skyscat", initializer=use_own_cores)


def use_own_cores() -> None:
    """Free the calling thread from the one core to which OpenMP may have pinned its parent."""
    if hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, launcher.own_cores())


def on_threads(work: Callable[[], object], count: int) -> None:
    """Call `work` on this thread, and on up to ``count - 1`` others that are free before it returns.

    So `work` must take its jobs from a common stock, until none is left.
    """
    helpers: list[Future[object]] = []
    with contextlib.suppress(RuntimeError):  # the pool closes when the main thread ends
        if count > 1:
            pool = _pool(os.getpid(), max(thread_count() - 1, 1))
            helpers.extend(pool.submit(work) for _ in range(count - 1))
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def for_each(work: Callable[[_T], object], items: Sequence[_T]) -> None:
    """Call `work` with each item, on all threads. It gains if `work` is a few long calls to NumPy."""
    stock = iter(items)  # a sequence's iterator hands out each item once, to whichever thread asks

    def work_through() -> None:
        for item in stock:
            work(item)

    on_threads(work_through, min(thread_count(), len(items)))


def by_blocks(summary: Callable[[Array], _T], array: Array) -> list[_T]:
    """Give a `summary` of each block of a large array's last axis, worked out on all threads."""
    starts = range(0, max(array.shape[-1], 1), _BLOCK)
    found: dict[int, _T] = {}
    for_each(lambda start: found.__setitem__(start, summary(array[..., start : start + _BLOCK])), starts)
    return [found[start] for start in starts]


class World:
    """The ranks that share a job; without a communicator, one process.

    Every rank must make the same calls in the same order.
    """

    def __init__(self, communicator: "MPI.Intracomm | None" = None) -> None:
        self._ranks = communicator
        self.rank: int = communicator.Get_rank() if communicator else 0
        self.size: int = communicator.Get_size() if communicator else 1

    def sum(self, array: Array) -> Array:
        """Give every rank the sum over ranks, in float64."""
        total = np.array(array, np.float64, order="C")
        if self._ranks:
            self._meet()
            self._ranks.Allreduce(total.copy(), total)
        return total

    def _meet(self) -> None:
        """Wait for the others, before an exchange."""
        assert self._ranks
        if self._count_leaving(False):
            self._ranks.Barrier()  # until the rank that is leaving has said why, and ended the job

    @contextlib.contextmanager
    def teams(self, leaders: int) -> "Iterator[Team | None]":
        """Deal the other ranks out to the first `leaders`. Yield this rank's team, or None if it has none."""
        if not self._ranks or not 0 < leaders < self.size:
            yield None
            return
        self._meet()
        team = Team(cast("MPI.Intracomm", self._ranks.Split(self.rank % leaders)))
        _place.team = team if team.size > 1 else None
        try:
            yield _place.team
        finally:
            _place.team = None
            team.disband()

    def leave(self, error: str = "") -> None:
        """Wait for the other ranks to end too, and end the job if they still count on this one.

        An `error` goes to standard error: once, if several ranks end with the same.
        """
        if self._ranks and self._count_leaving(True, GRACE_SECONDS if error else None) < self.size:
            advice = "every rank must call fit and classify, unless mpi=False"
            early = f"skyscat: error: rank {self.rank} ended while others needed it; {advice}"
            sys.stderr.write(f"{error or early}\n")
            self.abort(1)
        errors = self.gather(error.encode(errors="replace"))
        if error and errors.index(errors[self.rank]) == self.rank:
            sys.stderr.write(f"{error}\n")
            sys.stderr.flush()
        self.sum(np.zeros(1))  # a launcher may end all ranks as soon as one has exited

    def _count_leaving(self, leaving: bool, patience: float | None = None) -> int:
        """Every exchange starts with this one, so that a rank which exits meets the others in it.

        Gives 0 if some have not come after `patience` seconds.
        """
        assert self._ranks
        mine, count = np.array([float(leaving)]), np.zeros(1)
        request = self._ranks.Iallreduce(mine, count)
        if patience is None:
            request.Wait()
            return int(count[0])
        deadline = time.monotonic() + patience
        while not request.Test():
            if time.monotonic() > deadline:
                return 0
            time.sleep(0.001)
        return int(count[0])

    def gather(self, data: bytes, *, everywhere: bool = True) -> list[bytes]:
        """Give the `data` of each rank, of any length, to all or to rank 0 alone."""
        if not self._ranks:
            return [data]
        sizes = self.sum(np.where(np.arange(self.size) == self.rank, len(data), 0)).astype(int)
        receives = everywhere or self.rank == 0
        step = max(MESSAGE_BYTES // self.size, 1)
        parts = [io.BytesIO() for _ in range(self.size)]
        for start in range(0, sizes.max(), step):
            counts = (sizes - start).clip(0, step)
            mine = np.frombuffer(data, np.uint8)[start : start + step]
            joined = np.empty(counts.sum() if receives else 0, np.uint8)
            if everywhere:
                self._ranks.Allgatherv(mine, (joined, counts))
            else:
                self._ranks.Gatherv(mine, (joined, counts) if receives else None)
            for part, piece in zip(parts, np.split(joined, counts.cumsum()[:-1]), strict=True):
                part.write(piece.data)
        return [part.getvalue() for part in parts] if receives else []

    def share(self, count: int) -> Iterator[int]:
        """Yield this rank's share of ``range(count)``, until a rank fails inside `together`."""
        for index in range(self.rank, count, self.size):
            # A first probe may only make the library look for new messages.
            if self._ranks and (self._ranks.Iprobe() or self._ranks.Iprobe()):
                return
            yield index

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank if any raises inside. No collective call may come inside."""
        if not self._ranks:
            yield
            return
        failure, alarms, nothing = None, [], np.empty(0)
        try:
            yield
        except Exception as error:  # noqa: BLE001
            failure = error
            alarms = [self._ranks.Isend(nothing, rank) for rank in range(self.size)]
        note = "" if failure is None else f"{int(isinstance(failure, InputError))}{failure}"
        notes = {rank: data for rank, data in enumerate(self.gather(note.encode(errors="replace"))) if data}
        for rank in notes:
            self._ranks.Recv(nothing, rank)
        for alarm in alarms:
            alarm.Wait()
        if failure is not None:
            raise failure
        for rank, data in notes.items():
            text = data[1:].decode()
            raise InputError(text) if data[:1] == b"1" else RuntimeError(f"rank {rank} failed: {text}")

    def agree(self, digest: str, what: str) -> None:
        """Refuse to go on if the ranks were given different work."""
        if len(set(self.gather(digest.encode()))) > 1:
            advice = f"give all the same, or {_ALONE} (in Python, mpi=False)"
            raise InputError(f"the ranks were given different {what}; {advice}")

    def abort(self, status: int) -> None:
        """End every rank at once. Alone, do nothing."""
        if self._ranks:
            _flush()
            self._ranks.Abort(status)


class Disbanded(Exception):  # noqa: N818
    """A rank has left a team, because it is done or has failed."""


class Team(World):
    """Ranks that share the task of their rank 0. Once any has left, every exchange raises `Disbanded`."""

    _disbanded = False

    def _meet(self) -> None:
        self._disbanded = self._disbanded or self._count_leaving(False) > 0
        if self._disbanded:
            raise Disbanded

    def swap(self, sent: Array, target: int, received: Array, source: int) -> None:
        """Send an array to one rank, and fill another from a second. Every rank must do so at once."""
        assert self._ranks
        self._meet()
        self._ranks.Sendrecv(sent, target, recvbuf=received, source=source)

    def disband(self) -> None:
        """Leave the team."""
        assert self._ranks
        if not self._disbanded:
            self._count_leaving(True)
        self._ranks.Free()


def own_team() -> Team | None:
    """Give the team that this rank is in, if any."""
    return _place.team


def _flush() -> None:
    """Get what was printed to the launcher, which drops the rest when it ends a job."""
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(_FORWARDING_SECONDS)


def world() -> World:
    """Give the ranks of this job.

    Raises
    ------
    InputError
        If the launcher started several ranks that MPI cannot join.

    """
    if multiprocessing.parent_process() is not None:
        return World()
    if _place.world is None:
        launch = launcher.launch()
        if launch.mpi and launch.size != 1:
            _place.world = _join(launch)
        elif _started() and launcher.number("SKYSCAT_MPI") != 0:
            _place.world = _join(launcher.Launch())
        else:
            _remark_on_task_farm(launch)
    return _place.world or World()


def finish(error: str = "") -> None:
    """End a command on every rank, and write its `error`, if any, once. This never starts MPI."""
    (_place.world or World()).leave(error)


@functools.cache
def _remark_on_task_farm(launch: launcher.Launch) -> None:
    """Speak up once for a step whose tasks may have been meant to share one job."""
    if (launch.size or 1) > 1 and launch.rank == 0 and launcher.number("SKYSCAT_MPI") is None:
        logging.getLogger("skyscat").warning(
            f"skyscat: this step offers no MPI, so each of its {launch.size} tasks works alone; "
            f"choose an MPI plugin for srun to share one job, or {_ALONE}"
        )


def _started() -> ModuleType | None:
    """Give mpi4py's module, if MPI is running."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def _join(launch: launcher.Launch) -> World:
    """Start MPI if need be, and check that it sees the ranks that were launched."""
    started_as = f"started as {launch.size} ranks" if launch.size else f"started as rank {launch.rank}"
    advice = f"set MPI4PY_LIBMPI to the path of the launcher's own libmpi, or {_ALONE}"
    try:
        import mpi4py

        mpi4py.rc.initialize = False  # the library is looked at first
        mpi4py.rc.finalize = True
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        advice = f"load your cluster's MPI, install skyscat[mpich], or {advice}"
        raise InputError(f"{started_as}, but no MPI library loads; {advice}") from error
    if not MPI.Is_initialized():
        if launch.pmix and "pypi.org/p/mpich" in MPI.Get_library_version():  # which would abort
            raise InputError(f"{started_as}, but the mpich extra cannot join this launcher; {advice}")
        MPI.Init_thread()
    size = MPI.COMM_WORLD.Get_size()
    if size < (launch.size or launch.rank + 1):
        cause = f"the launcher is not that of the MPI library in use ({MPI.get_vendor()[0]})"
        raise InputError(f"{started_as}, but MPI sees {size}: {cause}; {advice}")
    if size == 1:
        return World()
    node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    _place.local_rank = node.Get_rank()
    _place.local_size = node.Get_size()
    node.Free()
    ranks = World(MPI.COMM_WORLD.Dup())

    @atexit.register
    def leave() -> None:  # sys.exit passes the hook for errors by
        if _started():
            ranks.leave()

    return ranks


def end_job_on_error() -> None:
    """Make an uncaught error end all ranks, which would otherwise wait for this one for ever."""
    report = sys.excepthook

    def report_and_end(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report(kind, error, trace)
        if mpi := _started():
            if mpi.COMM_WORLD.Get_size() > 1:
                World(mpi.COMM_WORLD).abort(1)
        elif launched_size() > 1:  # before MPI has started, Hydra heeds a signal but no exit status
            _flush()
            signal.raise_signal(signal.SIGTERM)

    sys.excepthook = report_and_end
