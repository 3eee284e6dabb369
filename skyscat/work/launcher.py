"""What started this process, and how much of the node is its own. Nothing here starts MPI."""

import contextlib
import ctypes
import functools
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
from threadpoolctl import ThreadpoolController


class Launch(NamedTuple):
    """A process's place in its job, as the launcher states it.

    Attributes
    ----------
    mpi
        Whether the launcher offers MPI. The tasks of a task farm share a node, but not their work.
    rank, size
        The rank, and the number of ranks. Some launchers leave the size for MPI to tell.
    local_rank, local_size
        The same, on this node.
    pmix
        Whether the MPI library has to speak PMIx to the launcher.

    """

    mpi: bool = False
    rank: int = 0
    size: int | None = 1
    local_rank: int | None = 0
    local_size: int | None = 1
    pmix: bool = False


MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")

# Any of these makes an OpenMP library pin the thread that loads it to one core.
_OPENMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
_LAUNCHERS = ("hydra_pmi_proxy", "prted", "prterun", "orted", "orterun", "mpiexec", "mpirun", "slurmstepd")
_RANK_VARIABLES = {"PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID"}
_LEAVING = "skyscat leaving"


def number(*names: str) -> int | None:
    """Read the first of these environment variables that holds a number, or a list of them."""
    for name in names:
        first = os.environ.get(name, "").split(",")[0]
        if first.isdecimal():
            return int(first)
    return None


def launch() -> Launch:
    """Read the launcher's environment variables. ``SKYSCAT_MPI``, 0 or 1, overrules its offer of MPI."""
    found = _mpiexec() or _srun() or _any_process_manager() or Launch()
    forced = number("SKYSCAT_MPI")
    return found if forced is None else found._replace(mpi=bool(forced))


def _mpiexec() -> Launch | None:
    """Recognise Open MPI, or Hydra. Inside a SLURM job, their ranks inherit its variables too."""
    if (size := number("OMPI_COMM_WORLD_SIZE")) is not None or number("OMPI_COMM_WORLD_LOCAL_SIZE"):
        rank = number("OMPI_COMM_WORLD_RANK") or 0
        local = number("OMPI_COMM_WORLD_LOCAL_RANK"), number("OMPI_COMM_WORLD_LOCAL_SIZE")
        return Launch(True, rank, size, *local, pmix=True)
    if (local_size := number("MPI_LOCALNRANKS")) is None:
        return None
    local_rank = number("MPI_LOCALRANKID")
    if (rank_at_port := number("PMI_ID")) is not None:  # Hydra serves on a port, and states no size
        return Launch(True, rank_at_port, None, local_rank, local_size)
    return Launch(True, number("PMI_RANK") or 0, number("PMI_SIZE"), local_rank, local_size)


def _srun() -> Launch | None:
    """Recognise a SLURM step. It offers MPI only through one of its plugins, or SLURM's PMI library."""
    if "SLURM_STEP_NUM_TASKS" not in os.environ and "SLURM_STEP_TASKS_PER_NODE" not in os.environ:
        return None
    pmix = "PMIX_RANK" in os.environ
    if pmix and not os.environ.get("PMIX_NAMESPACE", "slurm.").startswith("slurm."):
        return None  # another launcher, started inside the step
    if "SLURM_PTY_PORT" in os.environ and _typed_at_a_prompt():
        return Launch()  # the fellow tasks of an interactive session would never join it
    mpi = pmix or any(name in os.environ for name in ("PMI_RANK", "PALS_RANKID", "I_MPI_PMI_LIBRARY"))
    rank, size = number("SLURM_PROCID") or 0, number("SLURM_STEP_NUM_TASKS")
    return Launch(mpi, rank, size, number("SLURM_LOCALID"), _tasks_on_this_node(), pmix)


def _typed_at_a_prompt() -> bool:
    """Tell what is typed in srun's interactive shell from the tasks of a step, which have its variables.

    The first task of that very step has the terminal too, but it leads the session, whereas a shell gives
    each command a process group of its own. The tasks of a step that the shell starts have no terminal.
    """
    if hasattr(sys, "ps1"):  # Python's own prompt, or a notebook
        return True
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return os.getpgrp() != os.getsid(0)


def _tasks_on_this_node() -> int | None:
    """Look this node up in SLURM's list, where ``16(x3),8`` means three nodes of 16 and one of 8."""
    node = number("SLURM_NODEID") or 0
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return None


def _any_process_manager() -> Launch | None:
    """Recognise Cray's PALS, or any other server of PMI or PMIx."""
    rank = number("PALS_RANKID", "PMIX_RANK", "PMI_RANK", "PMI_ID")
    size = number("PMI_SIZE")
    if rank is None and size is None:
        return None
    local = number("PALS_LOCAL_RANKID", "PMI_LOCAL_RANK"), number("PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE")
    return Launch(True, rank or 0, size, *local, pmix="PMIX_RANK" in os.environ)


def own_cores() -> frozenset[int]:
    """Give the cores that this process was started on."""
    cores = _affinity(0)
    if any(name in os.environ for name in _OPENMP_BINDING):
        return _before_openmp(cores)
    return cores


def _affinity(process: int) -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(process))
    return frozenset(range(os.cpu_count() or 1))


@functools.cache
def _before_openmp(cores: frozenset[int]) -> frozenset[int]:
    """Add the places of each loaded OpenMP library, which remember the cores that it found."""
    for controller in ThreadpoolController().select(user_api="openmp").lib_controllers:
        openmp = controller.dynlib
        for place in range(openmp.omp_get_num_places()):
            members = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
            openmp.omp_get_place_proc_ids(place, members)
            cores |= set(members)
    return cores


def group_limits(controller: str, *files: str) -> Iterator[tuple[Path, list[int], bool]]:
    """Yield each limited control group above this process, the numbers in its `files`, and if ranks share it.

    SLURM limits the job or the step, and puts the process in an unlimited group below.
    """
    memberships = MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []
    for _, controllers, name in (line.split(":", 2) for line in memberships):
        if controllers and controller not in controllers.split(","):
            continue
        root = CGROUPS / controller if controllers else CGROUPS  # version 1 or 2
        group = Path(name.lstrip("/"))
        for folder in (root / level for level in (group, *group.parents)):
            with contextlib.suppress(OSError):  # not visible here
                words = " ".join((folder / f).read_text() for f in files if (folder / f).exists()).split()
                if words and words[0].isdecimal():  # no limit is "max" or -1
                    yield folder, list(map(int, words)), not folder.name.startswith("task_")


def core_share(local_size: int) -> int:
    """Count this rank's cores, when `local_size` ranks run on its node.

    A launcher that binds ranks has divided the cores already. So what is divided here is the
    launcher's own set, and the rank's binding is only an upper limit. So is a container's quota of time.
    """
    own = len(own_cores())
    limits = [own, number("SLURM_CPUS_PER_TASK") or own]
    for _, (quota, period), shared in group_limits("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
        limits.append(math.ceil(quota / period) // (local_size if shared else 1))
    if local_size > 1:
        in_step = number("SLURM_CPUS_ON_NODE") if _mpiexec() is None else None
        handed_out = in_step or max(len(_launchers_cores()), own)
        limits.append(handed_out // local_size)
    return max(min(limits), 1)


def absent_ranks() -> int:
    """Count the ranks on this node that have ended or are leaving, if their launcher is in sight."""
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(_launcher_process())
        if parent.name() in _LAUNCHERS:
            ended = max((launch().local_size or 0) - len(parent.children()), 0)
            return ended + sum(rank.name() == _LEAVING for rank in parent.children(recursive=True))
    return 0


def show_as_leaving() -> None:
    """Rename this process, for the node's other ranks to see that it only waits for MPI to end."""
    with contextlib.suppress(OSError):  # Linux alone allows it
        Path("/proc/self/comm").write_text(_LEAVING)


def _launchers_cores() -> frozenset[int]:
    try:
        return _affinity(_launcher_process())
    except (OSError, psutil.Error):  # it has ended, or is hidden from this user or container
        return frozenset()


@functools.cache
def _launcher_process() -> int:
    """Find the nearest ancestor that is not itself part of the rank, as a wrapping script is."""
    mine = {name: value for name, value in os.environ.items() if name in _RANK_VARIABLES}
    for ancestor in psutil.Process().parents():
        try:
            if not (mine and mine.items() <= ancestor.environ().items()):
                return int(ancestor.pid)
        except psutil.Error:  # a daemon of another user
            return int(ancestor.pid)
    return 0
