"""Refusing a job that cannot fit in memory or on disk, before it starts."""

import shutil
from pathlib import Path

import psutil

from skyscat.errors import TooLargeError
from skyscat.work.launcher import group_limits
from skyscat.work.threads import neighbours

_NEGLIGIBLE = 2**28  # bytes that are not checked, since asking the system takes as long as a small job


def available() -> int:
    """Count the bytes that this process can still take.

    The node's memory, and the limit of a container or a batch job, are shared among the ranks
    on the node. A rank's share is fixed, so it does not depend on how far the others have come.
    """
    process = psutil.Process()
    own = process.memory_info()
    node = psutil.virtual_memory()
    margins = [node.available, node.total // neighbours() - own.rss]
    for group, (limit,), shared in group_limits("memory", "memory.max", "memory.limit_in_bytes"):
        margins.append(limit - _held(group))
        if shared:
            margins.append(limit // neighbours() - own.rss)
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        margins.append(limit - own.vms)
    return max(int(min(margins)), 0)


def _held(group: Path) -> int:
    """Count a group's bytes that the kernel cannot take back, as it can those of cached files."""
    try:
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except OSError:
        return 0
    kinds = ("anon", "shmem") if "anon" in counts else ("total_rss", "total_shmem")  # version 2 or 1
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
