"""One process's way through many tasks: its workers, its folder and its memory."""

import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, scalar_dtypes, unicode_string_dtypes

from skyscat.errors import TooLargeError
from skyscat.work import Runner, memory
from skyscat.work.bundles import as_bytes, from_bytes
from skyscat.work.progress import bars
from skyscat.work.ranks import World

# In a process of its own, since one that has loaded torch starts no workers.
WORKERS = """
import os, signal, sys, warnings
import numpy as np
from skyscat import InputError, work
from skyscat.work import ranks, threads, workers

workers.LEAST_SECONDS, parent = 0, os.getpid()

def run(special, **options):
    def task(index):
        special(index)
        return lambda: {"index": np.array(index), "by": np.array([os.getpid(), threads.thread_count()])}
    runner = work.Runner(workers=True, **options)
    results = runner.gather(ranks.World(), 40, task)
    assert all(result["index"] == index for index, result in results.items())
    return runner, results
"""

MISHAPS = """
def bad(index):
    if index == 20:
        raise InputError("bad file")
    if index == 21:
        warnings.warn("odd file")

with warnings.catch_warnings(record=True) as caught:
    runner, results = run(bad, skip_bad=True, progress=True)
assert [str(w.message) for w in caught if w.category is UserWarning] == ["odd file"]
assert runner.skipped == {20: "bad file"} and list(results) == [i for i in range(40) if i != 20]
assert results[39]["by"][0] != parent and results[39]["by"][1] == 1

def crash(index):
    if index == 20 and os.getpid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)

assert list(run(crash)[1]) == list(range(40))
try:
    run(bad)
except InputError as error:
    print(error)
"""

# As in a notebook, whose kernel has threads of its own.
BESIDE_A_THREAD = """
import threading
threading.Thread(target=threading.Event().wait, daemon=True).start()
drawing = set()
run(lambda index: drawing.add(tuple(threading.enumerate())), progress=True)
print([len(alive) for alive in drawing])
"""

KILLED = """
def kill(index):
    if index == 20 and os.getpid() != parent:
        os.kill(parent, signal.SIGKILL)
run(kill)
"""

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")


def with_workers(program):
    environment = os.environ | {"NUMBA_NUM_THREADS": "2"}
    command = [sys.executable, "-c", WORKERS + program]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)


@on_linux
def test_workers_give_the_results_warnings_and_errors_of_one_process():
    job = with_workers(MISHAPS + BESIDE_A_THREAD)
    assert job.stdout == "bad file\n[3]\n", job.stderr  # one thread drew throughout


@on_linux
def test_workers_end_with_a_killed_parent():
    job = with_workers(KILLED)  # which returns only once every worker has closed its pipes
    assert job.returncode == -signal.SIGKILL


@dataclass
class Counting:
    index: int

    def key(self):
        return str(self.index)

    def __call__(self):
        return {"values": np.arange(3) + self.index}


def test_an_entry_with_any_byte_damaged_is_made_again(tmp_path):
    runner = Runner(tmp_path)
    runner.gather(World(), 1, Counting)
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        assert runner.gather(World(), 1, Counting)[0]["values"].tolist() == [0, 1, 2]
        assert runner.reused == 0
    runner.gather(World(), 1, Counting)
    assert runner.reused == 1


def test_results_that_cannot_fit_are_refused_after_the_first(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 10**9)
    started = []
    with pytest.raises(TooLargeError, match="results of 100000000 maps"):
        Runner().gather(World(), 10**8, lambda index: started.append(index) or Counting(index))
    assert started == [0]


def test_a_notebook_gets_its_progress_as_text(monkeypatch, capsys):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    Runner(progress=True).gather(World(), 2, Counting)
    assert "\rmaps 100%" in capsys.readouterr().out


def test_progress_is_told_or_drawn(monkeypatch, capsys):
    told, threads = [], threading.active_count()
    Runner(progress=lambda *state: told.append(state)).gather(World(), 2, Counting)
    assert told == [(1, 2), (2, 2)]
    monkeypatch.setenv("FORCE_COLOR", "1")  # as on a terminal
    monkeypatch.setenv("TERM", "xterm")
    Runner(progress=True).gather(World(), 2, Counting)
    assert "100%" in capsys.readouterr().err
    with bars() as stage:  # the bar is drawn again though nothing more is told
        stage("maps")(1, 4)
        while "25%" not in capsys.readouterr().err:
            assert threading.active_count() > threads
            time.sleep(0.01)
    assert threading.active_count() == threads


@given(st.lists(arrays(scalar_dtypes() | unicode_string_dtypes(), array_shapes(min_dims=0, min_side=0))))
def test_any_plain_arrays_are_kept_as_they_are(values):
    result = {f"array {index}\n": array.T for index, array in enumerate(values)}
    kept = from_bytes(as_bytes(result))
    assert [(name, a.dtype, a.shape, a.tobytes()) for name, a in kept.items()] == [
        (name, a.dtype, a.shape, a.tobytes()) for name, a in result.items()
    ]
