"""Jobs that are signalled or killed at random moments. SKYSCAT_KILLS sets how many: see `make kills`."""

import contextlib
import os
import pty
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import skyscat
from skyscat.cli import main
from skyscat.simulate.catalog import SkyClass, write_simulations
from skyscat.work.bundles import from_bytes

KILLS = int(os.environ.get("SKYSCAT_KILLS", 4))
ENDING_SECONDS = 15  # after the signal, beyond which a job counts as hung
SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGKILL, signal.SIGHUP

# Small skies stand in for large ones, so that a job is mostly exchanges and forks, and hardly any imports.
PROGRAM = """
import os, signal, sys
import skyscat.learn.classifier, skyscat.results.measuring, skyscat.scattering.scatcov
from skyscat.cli import main
from skyscat.scattering.geometry import sphere
from skyscat.work import ranks, workers

ranks.LEAST_PIXELS, sphere._LEAST_ROWS, workers.LEAST_SECONDS = 2**13, 128, 0
signal.signal(signal.SIGINT, signal.default_int_handler)
open(f"rank-{os.getpid()}", "w").close()
if sys.argv.pop(1) == "command":
    sys.exit(main())
signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # as scripts do to tidy up, and with a status of success
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    """Give the words of each job, without its output."""
    folder = tmp_path_factory.mktemp("skies")
    catalog = write_simulations(folder, (SkyClass(2.4, 1.0), SkyClass(2.7, 1.0)), nside=64, count=20)
    paths, model = skyscat.read_catalog(catalog).paths, folder / "model.nc"
    assert main(["train", str(catalog), "--scales", "3", "-o", str(model)]) == 0
    return {
        "stats of one map": ["stats", paths[0], "--scales", 3, "--galactic-cut", 10, "-o", "out.nc"],
        "stats": ["stats", *paths, "--scales", 3, "-o", "out.nc"],
        "train": ["train", catalog, "--scales", 3, "-o", "out.nc"],
        "classify one map": ["classify", model, paths[0], "-o", "out.csv"],
        "classify": ["classify", model, *paths, "-o", "out.csv"],
    }


class Job:
    """A command on a terminal, in a folder of its own: on several ranks, or on one with eight workers."""

    def __init__(self, folder, words, ranks, style="command"):
        self.folder, self.screen = folder, bytearray()
        folder.mkdir(exist_ok=True)
        launcher = [shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec", "-n", ranks]
        command = [*launcher * (ranks > 1), sys.executable, "-c", PROGRAM, style, *words, "--work", "work"]
        environment = os.environ | {"TERM": "xterm", "NUMBA_NUM_THREADS": "1" if ranks > 1 else "8"}
        environment.pop("PYTHONUNBUFFERED", None)  # which would take the locks off the streams
        ours, theirs = pty.openpty()
        streams = {"stdin": subprocess.DEVNULL, "stdout": theirs, "stderr": theirs}
        self.process = psutil.Popen(
            list(map(str, command)), cwd=folder, env=environment, start_new_session=True, **streams
        )
        os.close(theirs)
        self.reader = threading.Thread(target=self._read, args=(ours,), daemon=True)
        self.reader.start()
        while len(list(folder.glob("rank-*"))) < ranks:
            assert self.process.poll() is None, self.screen.decode()
            time.sleep(0.002)
        self.started = time.monotonic()
        self.ranks = [psutil.Process(int(path.name[5:])) for path in sorted(folder.glob("rank-*"))]

    def _read(self, terminal):
        with open(terminal, "rb", buffering=0) as stream, contextlib.suppress(OSError):
            while text := stream.read(4096):
                self.screen += text

    def processes(self):
        """List all that is running in the job's folder."""
        found = psutil.process_iter(["cwd"])
        return [process for process in found if process.info["cwd"] == str(self.folder)]

    def wait(self, seconds):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None or self.processes():
            if time.monotonic() > deadline:
                for process in self.processes():
                    process.kill()
                pytest.fail(f"the job hangs: {self.screen.decode()}")
            time.sleep(0.02)
        self.reader.join()
        for path in self.folder.glob("rank-*"):
            path.unlink()
        return self.process.returncode

    def finished_maps(self):
        whole = set()
        for path in self.folder.glob("work/*.result"):
            with contextlib.suppress(ValueError):
                from_bytes(path.read_bytes())
                whole.add(path.name)
        return whole

    def numbers(self):
        """Read the output, if there is one."""
        if (table := self.folder / "out.csv").exists():
            return np.genfromtxt(table, delimiter=",", skip_header=1)
        if (path := self.folder / "out.nc").exists():
            result = skyscat.load(path)
            return result.S2 if hasattr(result, "S2") else result.model_.sharpness
        return None


@pytest.fixture(scope="module")
def undisturbed(commands, tmp_path_factory):
    """Give a function that tells how long a job takes, and what it finds."""
    known = {}

    def run(name, ranks):
        if (name, ranks) not in known:
            job = Job(tmp_path_factory.mktemp("undisturbed"), commands[name], ranks)
            assert job.wait(240) == 0, job.screen.decode()
            known[name, ranks] = time.monotonic() - job.started, job.numbers()
        return known[name, ranks]

    return run


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_signal_at_any_moment_ends_the_job_and_loses_no_finished_map(commands, undisturbed, tmp_path, seed):
    rng = np.random.default_rng(seed)
    name, ranks = list(commands)[seed % len(commands)], int(rng.choice([1, 2, 2, 3]))
    seconds, expected = undisturbed(name, ranks)
    job = Job(tmp_path / "job", commands[name], ranks, rng.choice(["command", "script"]))
    time.sleep(rng.uniform(0, seconds))
    finished = job.finished_maps()
    with contextlib.suppress(psutil.NoSuchProcess):  # the job may be over
        everything = [*job.ranks, *job.process.children(recursive=True)]  # workers and launchers' daemons too
        one_rank, any_process = job.ranks[rng.integers(ranks)], everything[rng.integers(len(everything))]
        victims = [[job.process], [one_rank], [one_rank], [any_process], job.ranks][rng.integers(5)]
        number = SIGNALS[rng.integers(len(SIGNALS))]
        for victim in victims:
            victim.send_signal(number)
    job.wait(ENDING_SECONDS + seconds)  # a job outlives a worker, and a launcher may ignore a hang-up
    assert finished <= job.finished_maps()
    if (found := job.numbers()) is not None:
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert not list(job.folder.glob(".skyscat-*"))


def test_workers_are_forked_under_a_progress_bar_with_no_other_thread(commands, tmp_path, monkeypatch):
    spy = (
        "import os, threading; os.register_at_fork(before=lambda: print(threading.active_count(), 'threads'))"
    )
    monkeypatch.setitem(globals(), "PROGRAM", spy + PROGRAM)
    job = Job(tmp_path / "job", commands["stats"], 1)
    assert job.wait(240) == 0
    screen = job.screen.decode()
    assert "100%" in screen
    assert screen.count(" threads") == screen.count("1 threads") > 1
