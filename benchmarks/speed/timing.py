"""Time a call or a command in a process of its own."""

import contextlib
import dataclasses
import inspect
import json
import os
import shutil
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import inputs
import numpy as np

ENOUGH = 1.0  # seconds of warm calls, if there were three
TOO_LONG = 4.0  # seconds of warm calls, however few


class Times(NamedTuple):
    """The seconds of the first call and of a later one, and the peak of resident memory."""

    first: float
    warm: float
    gigabytes: float


@dataclasses.dataclass(eq=False)
class Job:
    """What to time, at a `size`: an nside, or the length of a side.

    `work` is a function, or the arguments of the `skyscat` command. Each parameter of the function, or name
    in braces in the command, is a function of `inputs`. It is called with the size before the clock starts.
    """

    work: Callable[..., object] | str
    size: int
    ranks: int = 0  # if any, the command runs under mpiexec, with one thread for each
    once: bool = False  # it is too long to repeat
    variables: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def needs(self) -> list[str]:
        """Name the job's inputs."""
        if callable(self.work):
            return list(inspect.signature(self.work).parameters)
        return [name for _, name, _, _ in string.Formatter().parse(self.work) if name]


def tiny(size: int) -> int:
    """Give a size at which the same kernels run, in little time."""
    return min(max(size // 16, 32), size)


def repeated(call: Callable[[], object], once: bool) -> tuple[float, float]:
    """Give the seconds of the first call, and the median of later ones."""

    def seconds() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    first, later, spent = seconds(), [], 0.0
    while not once and spent < (TOO_LONG if len(later) < 3 else ENOUGH):
        later.append(seconds())
        spent += later[-1]
    return first, float(np.median(later or [first]))


def serve(work: Callable[..., object] | str, size: int, once: bool) -> None:
    """Be a job's process: make its inputs, and print its times, or its command's arguments."""
    with contextlib.redirect_stdout(sys.stderr):
        given = {name: getattr(inputs, name)(size) for name in Job(work, size).needs}
        answer = repeated(lambda: work(**given), once) if callable(work) else work.format(**given).split()
    print(json.dumps(answer))


def run(line: list[str], variables: dict[str, str]) -> tuple[str, float]:
    """Give a program's output, and the peak gigabytes of its largest process."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(line, env=os.environ | variables, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        errors.seek(0)
        if status:
            raise ChildProcessError(errors.read())
        return output.read(), usage.ru_maxrss * 1024 / 1e9


def timed(job: Job, server: list[str], checkout: Path, *, quick: bool, rehearse: bool) -> Times:
    """Time a job with no tables on disk. `server` starts a process that will `serve` it.

    A rehearsal at a tiny size leaves the kernels on disk.
    """

    def at(size: int, once: bool) -> Times:
        with tempfile.TemporaryDirectory(dir=".") as cache:
            path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
            shared = {"PYTHONPATH": path, "XDG_CACHE_HOME": os.path.abspath(cache)}
            own = shared | {name: value.format(empty=cache) for name, value in job.variables.items()}
            output, peak = run([*server, str(size), str(int(once))], own if callable(job.work) else shared)
            answer = json.loads(output.splitlines()[-1])
            return Times(*answer, peak) if callable(job.work) else _command(answer, job.ranks, own, once)

    if rehearse and not quick:
        at(tiny(job.size), once=True)
    return at(tiny(job.size) if quick else job.size, job.once or quick)


def _command(arguments: list[str], ranks: int, variables: dict[str, str], once: bool) -> Times:
    line, peaks = [sys.executable, "-m", "skyscat", *arguments], []
    if ranks:
        mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
        line = [mpiexec, "-n", str(ranks), *line]
        variables = variables | {"NUMBA_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    return Times(*repeated(lambda: peaks.append(run(line, variables)[1]), once), peaks[-1])
