import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from skyscat.simulate.catalog import SkyClass, write_simulations

PATIENCE = 240  # seconds after which a job counts as hung; it may have to compile the kernels


@pytest.fixture(scope="session")
def sims(tmp_path_factory):
    """Give the catalogue of twelve skies in two classes that are hard to tell apart."""
    classes = SkyClass(2.4, 1.0), SkyClass(2.7, 1.0)
    return write_simulations(tmp_path_factory.mktemp("sims"), classes, nside=16, count=6)


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Give a function that runs Python on some ranks, in the test's folder.

    SKYSCAT_MPIEXEC names another launcher, with its options, and MPI4PY_LIBMPI its library.
    """
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    name, *always = shlex.split(os.environ.get("SKYSCAT_MPIEXEC", "mpiexec"))
    mpiexec = shutil.which(name, path=search) or pytest.skip("there is no mpiexec")
    monkeypatch.chdir(tmp_path)

    def run(ranks, *arguments, options=()):
        command = [mpiexec, *always, *options, "-n", str(ranks), sys.executable, *map(str, arguments)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, text=True, **pipes) as job:
            try:
                out, err = job.communicate(timeout=PATIENCE)
            except subprocess.TimeoutExpired:
                job.send_signal(signal.SIGTERM)
                raise
        return subprocess.CompletedProcess(command, job.returncode, out, err)

    return run
