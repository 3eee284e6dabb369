"""Refusing a job that cannot fit in memory or on disk, before it starts."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from skyscat.errors import TooLargeError
from skyscat.work.threads import neighbours

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")

_NEGLIGIBLE = 2**28  # bytes that are not checked, since asking the system takes as long as a small job


def available() -> int:
    """Count the bytes that this process can still take.

    The node's memory, and the limit of a container or a batch job, are shared among the ranks
    on the node. A rank's share is fixed, so it does not depend on how far the others have come.
    """
    process = psutil.Process()
    own = process.memory_info()
    node = psutil.virtual_memory()
    margins = []
    for limit, used, sharing in [(node.total, node.total - node.available, True), *_cgroups()]:
        margins.append(limit - used)
        if sharing:
            margins.append(limit // neighbours() - own.rss)
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        margins.append(limit - own.vms)
    return max(int(min(margins)), 0)


def _cgroups() -> Iterator[tuple[int, int, bool]]:
    """Yield the limit and the use of each control group above this process, and whether ranks share it.

    SLURM limits the job or the step, and puts the process in an unlimited group below.
    """
    memberships = MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []
    for _, controllers, name in (line.split(":", 2) for line in memberships):
        if not controllers:  # version 2
            root, limit_file, held = CGROUPS, "memory.max", ("anon", "shmem")
        elif "memory" in controllers.split(","):
            root, limit_file, held = CGROUPS / "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")
        else:
            continue
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # not visible here, or "max"
                limit = int((root / level / limit_file).read_text())
                yield limit, _held(root / level, held), not level.name.startswith("task_")


def _held(group: Path, kinds: tuple[str, ...]) -> int:
    """Count a group's bytes that the kernel cannot take back, as it can those of cached files."""
    try:
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except OSError:
        return 0
    return sum(int(counts.get(kind, 0)) for kind in kinds)


def require(size: float, job: str, advice: str) -> None:
    """Raise `TooLargeError` unless `size` more bytes are available for `job`."""
    if size > _NEGLIGIBLE and size > (spare := available()):
        free = f"{spare / 1e9:.1f} GB is free"
        if (ranks := neighbours()) > 1:
            free += f" for each of the {ranks} ranks on this node"
            advice = f"start fewer ranks on a node, or {advice}"
        raise TooLargeError(f"{job} needs about {size / 1e9:.1f} GB of memory and {free}; {advice}")


def require_disk(size: float, folder: Path, job: str) -> None:
    """Raise `TooLargeError` unless the disk of `folder` has `size` more bytes for `job`."""
    if size > (free := shutil.disk_usage(folder).free):
        needs = f"needs about {size / 1e9:.1f} GB of disk and {free / 1e9:.1f} GB is free"
        raise TooLargeError(f"{job} {needs}; choose another disk, or fewer maps or cells")
