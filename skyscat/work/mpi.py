"""Joining an MPI job. This is the only module that imports mpi4py.

MPI starts only under a launcher that offers it, or if the program has started it.
"""

import atexit
import ctypes
import functools
import logging
import multiprocessing
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType, TracebackType

from skyscat.errors import InputError
from skyscat.work import launcher, lifeline
from skyscat.work.ending import end_job, indivisible, joining, running_mpi
from skyscat.work.ranks import WORK_ALONE, World


@dataclass
class _Place:
    """What this process has learnt since it was launched."""

    world: World | None = None
    local_rank: int | None = None
    local_size: int | None = None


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


def local_size() -> int:
    """Count the ranks on this node, this one included."""
    return _place.local_size or launcher.launch().local_size or 1


def joined_local_size() -> int | None:
    """Count the ranks on this node, if MPI has told."""
    return _place.local_size


def job_ranks() -> World:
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
        elif running_mpi() and launcher.number("SKYSCAT_MPI") != 0:
            _place.world = _join(launcher.Launch())
        else:
            _remark_on_task_farm(launch)
    return _place.world or World()


def finish(error: str = "", remarks: Sequence[str] = ()) -> bool:
    """End a command on every rank, as `World.leave` does. This never starts MPI."""
    return (_place.world or World()).leave(error, remarks)


@functools.cache
def _remark_on_task_farm(launch: launcher.Launch) -> None:
    """Speak up once for a step whose tasks may have been meant to share one job."""
    if (launch.size or 1) > 1 and launch.rank == 0 and launcher.number("SKYSCAT_MPI") is None:
        logging.getLogger("skyscat").warning(
            f"skyscat: this step offers no MPI, so each of its {launch.size} tasks works alone; "
            f"choose an MPI plugin for srun to share one job, or {WORK_ALONE}"
        )


def _join(launch: launcher.Launch) -> World:
    """Start MPI if need be, and check that it sees the ranks that were launched."""
    started_as = f"started as {launch.size} ranks" if launch.size else f"started as rank {launch.rank}"
    advice = f"set MPI4PY_LIBMPI to the path of the launcher's own libmpi, or {WORK_ALONE}"
    try:
        import mpi4py

        mpi4py.rc.initialize = False  # the library is looked at first
        mpi4py.rc.finalize = True
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        advice = f"load your cluster's MPI, install skyscat[mpich], or {advice}"
        raise InputError(f"{started_as}, but no MPI library loads; {advice}") from error
    is_the_extra = "/p/mpich" in MPI.Get_library_version()  # the wheel's build signs itself so
    if launch.pmix and is_the_extra and not MPI.Is_initialized():  # which would abort
        raise InputError(f"{started_as}, but the mpich extra cannot join this launcher; {advice}")
    ranks = World()
    with joining(), indivisible():
        if not MPI.Is_initialized():  # through ctypes, since mpi4py's own call would stop the watch too
            level = ctypes.byref(ctypes.c_int())
            ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, MPI.THREAD_MULTIPLE, level)
            MPI.COMM_WORLD.Set_errhandler(MPI.ERRORS_RETURN)  # as that call does, so that errors are raised
        size = MPI.COMM_WORLD.Get_size()
        if size > 1:
            end_job_with_this_rank()
            node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
            _place.local_rank = node.Get_rank()
            _place.local_size = node.Get_size()
            node.Free()
            ranks = World(MPI.COMM_WORLD.Dup())
            lifeline.tie(ranks, on_one_node=_place.local_size == size)
    if size < (launch.size or launch.rank + 1):
        cause = f"the launcher is not that of the MPI library in use ({MPI.get_vendor()[0]})"
        advice = (
            f"give srun the MPI plugin pmix or pmi2, {advice}" if "SLURM_STEP_ID" in os.environ else advice
        )
        raise InputError(f"{started_as}, but MPI sees {size}: {cause}; {advice}")
    return ranks


def end_job_with_this_rank() -> None:
    """In an MPI job, keep the other ranks from waiting for ever if this one fails or exits."""
    if mpi := running_mpi():
        _hook_finalize(mpi)
    if mpi or launched_size() > 1:
        _hook_exits()


@functools.cache
def _hook_finalize(mpi: ModuleType) -> None:
    """Take a program's call of ``MPI.Finalize`` for leaving. That call first deletes what is set here."""

    def leave(*_: object) -> None:
        _leave()
        _place.world = World()

    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=leave), True)


@functools.cache  # once, whether the job is known on import or only when it is joined
def _hook_exits() -> None:
    report = sys.excepthook

    def report_and_end(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report(kind, error, trace)
        mpi = running_mpi()
        if (mpi.COMM_WORLD.Get_size() if mpi else launched_size()) > 1:
            end_job()

    sys.excepthook = report_and_end
    atexit.register(_leave)  # sys.exit passes the hook for errors by


@indivisible()
def _leave() -> None:
    """Let the other ranks know that this one exits."""
    if running_mpi() and _place.world:
        _place.world.leave(exiting=True)
        lifeline.cut.set()
    elif running_mpi():  # the program started it, and its other ranks may never listen to this one
        launcher.show_as_leaving()
