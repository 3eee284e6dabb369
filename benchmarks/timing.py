"""What the benchmarks share."""

import json
import os
import platform
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import skyscat
from skyscat.work.threads import thread_count


def machine() -> str:
    """Describe the processor."""
    from llvmlite import binding

    return f"{platform.machine()} {binding.get_host_cpu_name()}, {thread_count()} threads"


def seconds(call: Callable[[], object]) -> float:
    """Time one call."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def warm(call: Callable[[], object], budget: float = 1.5) -> float:
    """Give the median time of at least three calls after the first."""
    call()
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        times.append(seconds(call))
    return float(np.median(times))


def peak_gigabytes() -> float:
    """Give this process's peak resident memory."""
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would count the parent's peak too
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def output_of(line: list[str], **variables: str) -> str:
    """Run a program with more environment `variables`, and give what it prints."""
    ended = subprocess.run(line, env=os.environ | variables, capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(f"{' '.join(line)} failed:\n{ended.stderr}")
    return ended.stdout


def in_new_process(script: str, *arguments: object, **variables: str) -> dict[str, float]:
    """Run a script, and read the JSON on the last line that it prints."""
    return json.loads(output_of([sys.executable, script, *map(str, arguments)], **variables).splitlines()[-1])


def noise(*shape: int) -> np.ndarray:
    """Make a field. The time taken does not depend on its values."""
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def holes(nside: int) -> np.ndarray:
    """Mask 200 discs of one degree: nearly all the sky is still to be done."""
    random = np.random.default_rng(1)
    discs = [(random.uniform(0, 360), np.degrees(np.arcsin(random.uniform(-1, 1))), 1.0) for _ in range(200)]
    return skyscat.disc_mask(nside, discs).values
