"""What both rigs need. They run on the hosts that two_hosts.sh makes."""

import os
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import skyscat
from skyscat.simulate.catalog import SkyClass, write_simulations

PATIENCE = 600  # seconds after which a job counts as hung; each host may have to compile the kernels

# Python runs this as it starts. Sleeping where a result is kept makes a job slow, and leaves the cores idle.
SITE = """
import os, signal, socket, sys, time
host, count, kill = socket.gethostname(), 0, signal.raise_signal
def hook(event, details):
    global count
    if event == "open" and str(details[0]).endswith({suffix!r}) and "w" in str(details[1]):
        count += 1
        {action}
sys.addaudithook(hook)
"""


class Rig:
    """Runs commands in a test's folder, and compares what they write."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch

    def run(self, command, *, check=True):
        job = subprocess.run(
            command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=PATIENCE
        )
        assert not (check and job.returncode), job.stdout + job.stderr
        return job

    def on_writing(self, suffix, action):
        """Make every later command run a line of Python before it writes a file with this suffix."""
        Path("sitecustomize.py").write_text(SITE.format(suffix=suffix, action=action))
        self._monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)

    def wait_until(self, condition, seconds=PATIENCE):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"not within {seconds} s"
            time.sleep(0.1)

    def ranks(self):
        """List the skyscat commands that are running, on either host."""
        commands = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
        return [words for words in commands if words[1:] and words[1].endswith("bin/skyscat")]

    def assert_same_coefficients(self, path, expected):
        found, expected = skyscat.load(path).flatten(), skyscat.load(expected).flatten()
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6 * np.abs(expected).max())


@pytest.fixture(scope="session", autouse=True)
def on_the_hosts():
    if socket.gethostname() != "node1" or not Path("/run/node2.pid").exists():
        pytest.exit("start these tests with `make slurm` or `make hosts`", 2)


@pytest.fixture(scope="session")
def sims(on_the_hosts, tmp_path_factory):
    """Give a folder with a catalogue of 40 skies, in two classes that are hard to tell apart."""
    classes = SkyClass(2.4, 1.0), SkyClass(2.7, 1.0)
    return write_simulations(tmp_path_factory.mktemp("sims"), classes, nside=16, count=20).parent


@pytest.fixture
def rig(sims, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sims").symlink_to(sims)
    return Rig(monkeypatch)
