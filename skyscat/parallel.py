"""Threads and MPI ranks. This is the only module that imports mpi4py.

MPI starts only under a launcher of several ranks, or if the program has started it. Ranks
exchange plain buffers.
"""

import atexit
import functools
import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError

_SIZE = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID")
_RANKS_ON_NODE = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")
_THREADS = ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK")


def _setting(names: tuple[str, ...], default: int) -> int:
    """Read the leading number of the first of these environment variables that has one."""
    for name in names:
        digits = os.environ.get(name, "").replace("(", ",").split(",")[0]
        if digits.isdigit():
            return int(digits)
    return default


def launched_rank() -> int:
    """Give this process's rank as its launcher states it, without starting MPI."""
    return _setting(_RANK, 0)


def launched_size() -> int:
    """Give the number of ranks as the launcher states it, without starting MPI."""
    return _setting(_SIZE, 1)


def thread_count() -> int:
    """Count the threads to use: as the environment says, or this rank's share of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return _setting(_THREADS, 0) or max(cores // max(_setting(_RANKS_ON_NODE, 1), 1), 1)


class World:
    """The ranks that share a job; without a communicator, one process.

    Every rank must make the same calls in the same order.
    """

    def __init__(self, communicator: Any = None) -> None:
        self._ranks = communicator
        self.rank: int = communicator.Get_rank() if communicator else 0
        self.size: int = communicator.Get_size() if communicator else 1

    def sum(self, array: Array) -> Array:
        """Give every rank the sum over ranks, in float64."""
        total = np.array(array, np.float64, order="C")
        if self._ranks:
            if self._count_leaving(False):
                raise RuntimeError("another rank has ended before the job did")
            self._ranks.Allreduce(total.copy(), total)
        return total

    def leave(self) -> None:
        """Wait for the other ranks to end too, and end the job if they still count on this one."""
        if self._count_leaving(True) < self.size:
            advice = "every rank must call fit and classify, unless mpi=False"
            sys.stderr.write(f"skyscat: error: rank {self.rank} ended while others needed it; {advice}\n")
            self.abort(1)

    def _count_leaving(self, leaving: bool) -> int:
        """Every exchange starts with this one, so that a rank which exits meets the others in it."""
        count = np.zeros(1)
        self._ranks.Allreduce(np.array([float(leaving)]), count)
        return int(count[0])

    def gather(self, data: bytes, *, everywhere: bool = True) -> list[bytes]:
        """Give the `data` of each rank to all, or to rank 0 alone."""
        if not self._ranks:
            return [data]
        sizes = self.sum(np.where(np.arange(self.size) == self.rank, len(data), 0)).astype(int)
        mine, receives = np.frombuffer(data, np.uint8), everywhere or self.rank == 0
        joined = np.empty(sizes.sum() if receives else 0, np.uint8)
        if everywhere:
            self._ranks.Allgatherv(mine, (joined, sizes))
        else:
            self._ranks.Gatherv(mine, (joined, sizes) if receives else None)
        return [part.tobytes() for part in np.split(joined, sizes.cumsum()[:-1])] if receives else []

    def share(self, count: int) -> Iterator[int]:
        """Yield this rank's share of ``range(count)``, until a rank fails inside `together`."""
        for index in range(self.rank, count, self.size):
            # A first probe may only make the library look for new messages.
            if self._ranks and (self._ranks.Iprobe() or self._ranks.Iprobe()):
                return
            yield index

    @contextmanager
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
            raise InputError(f"the ranks were given different {what}; give all the same, or set mpi=False")

    def abort(self, status: int) -> None:
        """End every rank at once. Alone, do nothing."""
        if self._ranks:
            sys.stdout.flush()
            sys.stderr.flush()
            self._ranks.Abort(status)


def world() -> World:
    """Give the ranks of this job.

    Raises
    ------
    InputError
        If the launcher started several ranks that MPI cannot join.

    """
    wanted = launched_size() > 1 or "mpi4py.MPI" in sys.modules
    return _joined() if wanted and multiprocessing.parent_process() is None else World()


@functools.cache
def _joined() -> World:
    launched = launched_size()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        advice = "load your cluster's MPI, or install skyscat[mpich]"
        raise InputError(f"started as {launched} ranks, but no MPI library loads; {advice}") from error
    size = MPI.COMM_WORLD.Get_size() if MPI.Is_initialized() else 1
    if size < launched:
        raise InputError(
            f"started as {launched} ranks, but MPI sees {size}: "
            f"the launcher is not that of the MPI library in use ({MPI.get_vendor()[0]})"
        )
    if size == 1:
        return World()
    ranks, report = World(MPI.COMM_WORLD.Dup()), sys.excepthook

    def report_and_abort(*failure: Any) -> None:
        report(*failure)
        ranks.abort(1)  # or the other ranks would wait for this one for ever

    sys.excepthook = report_and_abort

    @atexit.register
    def leave() -> None:  # sys.exit passes the hook by
        if not MPI.Is_finalized():
            ranks.leave()

    return ranks
