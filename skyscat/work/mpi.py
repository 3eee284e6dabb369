"""Joining an MPI job. This is the only module that imports mpi4py.

MPI starts only under a launcher that offers it, or if the program has started it.
"""

import atexit
import contextlib
import ctypes
import functools
import logging
import multiprocessing
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType, TracebackType

from skyscat.errors import InputError
from skyscat.work import launcher
from skyscat.work.ranks import ALL_MUST_CALL, WORK_ALONE, World, flush_output

WATCH_SECONDS = 5  # for which a rank must be absent: a launcher may still be starting it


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
        elif _started() and launcher.number("SKYSCAT_MPI") != 0:
            _place.world = _join(launcher.Launch())
        else:
            _remark_on_task_farm(launch)
    return _place.world or World()


def finish(error: str = "", remarks: Sequence[str] = ()) -> None:
    """End a command on every rank, as `World.leave` does. This never starts MPI."""
    (_place.world or World()).leave(error, remarks)


@functools.cache
def _remark_on_task_farm(launch: launcher.Launch) -> None:
    """Speak up once for a step whose tasks may have been meant to share one job."""
    if (launch.size or 1) > 1 and launch.rank == 0 and launcher.number("SKYSCAT_MPI") is None:
        logging.getLogger("skyscat").warning(
            f"skyscat: this step offers no MPI, so each of its {launch.size} tasks works alone; "
            f"choose an MPI plugin for srun to share one job, or {WORK_ALONE}"
        )


def _started() -> ModuleType | None:
    """Give mpi4py's module, if MPI is running."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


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
    if not MPI.Is_initialized():
        is_the_extra = "/p/mpich" in MPI.Get_library_version()  # the wheel's build signs itself so
        if launch.pmix and is_the_extra:  # which would abort
            raise InputError(f"{started_as}, but the mpich extra cannot join this launcher; {advice}")
        with _ending_if_deserted():  # through ctypes, since mpi4py's own call would stop that thread too
            level = ctypes.byref(ctypes.c_int())
            ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, MPI.THREAD_MULTIPLE, level)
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
    _hook_errors()

    @atexit.register
    def leave() -> None:  # sys.exit passes the hook for errors by
        if _started():
            ranks.leave()

    return ranks


@contextlib.contextmanager
def _ending_if_deserted() -> Iterator[None]:
    """End the job if a rank on this node has exited while this one waits for all to join.

    A launcher lets a rank go quietly that has never started MPI, and the others would wait for ever.
    """
    joined = threading.Event()

    def watch() -> None:
        before = 0
        while not joined.wait(WATCH_SECONDS):
            absent = launcher.absent_ranks()
            if absent and absent == before:
                sys.stderr.write(
                    f"skyscat: error: a rank ended before it joined the others; {ALL_MUST_CALL}\n"
                )
                _end_unjoined()
            before = absent

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        joined.set()


def _end_unjoined() -> None:
    """End a job in which MPI has not started. Hydra then heeds a signal, but no exit status."""
    flush_output()
    signal.raise_signal(signal.SIGTERM)


def end_job_on_error() -> None:
    """In an MPI job, make an uncaught error end all ranks, which would otherwise wait for ever."""
    if launched_size() > 1 or _started():
        _hook_errors()


@functools.cache  # once, whether the job is known on import or only when it is joined
def _hook_errors() -> None:
    report = sys.excepthook

    def report_and_end(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report(kind, error, trace)
        if mpi := _started():
            if mpi.COMM_WORLD.Get_size() > 1:
                World(mpi.COMM_WORLD).abort(1)
        elif launched_size() > 1:
            _end_unjoined()

    sys.excepthook = report_and_end
