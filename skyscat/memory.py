"""Refusing a job that cannot fit in memory, before it starts."""

import contextlib
from pathlib import Path

import psutil

from skyscat.errors import TooLargeError

_NEGLIGIBLE = 2**28


def available() -> int:
    """Count the bytes that this process can still take, within a container's or a shell's limit."""
    process = psutil.Process()
    room, used = [psutil.virtual_memory().available], process.memory_info()
    with contextlib.suppress(OSError, ValueError):
        room.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) - used.rss)
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        room.append(limit - used.vms)
    return int(min(room))


def require(size: float, job: str, advice: str) -> None:
    """Raise `TooLargeError` unless `size` more bytes are available for `job`."""
    if size > _NEGLIGIBLE and size > (room := available()):
        raise TooLargeError(
            f"{job} needs about {size / 1e9:.1f} GB of memory and {room / 1e9:.1f} GB is free; {advice}"
        )
