"""The ways in which MPI programs hang, crawl or silently go wrong."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import skyscat
from skyscat.parallel import thread_count

THREAD_VARIABLES = ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK")

ONE_FAILS = """
import sys, time
from skyscat.errors import InputError
from skyscat.parallel import world
from skyscat.work import Runner

def task(index):
    if index == 1:
        raise {failure}
    time.sleep(0.1)
    return dict

try:
    Runner().each(world(), 10**6, task, lambda *_: None)
except InputError as error:
    sys.exit(f"rank {{world().rank}} knows: {{error}}")
"""

RACE = """
import sys, numpy as np, skyscat
from skyscat.parallel import World, world
from skyscat.work import Runner

class Task:
    def __init__(self, index): self.index = index
    def key(self): return str(self.index)
    def __call__(self): return {"values": np.full(20_000, self.index)}

world().sum(np.zeros(1))
for _ in range(2):
    runner = Runner("work")
    results = runner.gather(World(), 40, Task)
    assert all((result["values"] == index).all() for index, result in results.items())
assert runner.reused == 40
"""


def test_a_bad_file_on_one_rank_ends_the_job_with_its_name(launch, sims):
    catalog = Path(shutil.copytree(sims.parent, "sims"), sims.name)
    bad = skyscat.read_catalog(catalog).paths[3]
    bad.write_bytes(bad.read_bytes()[:7000])
    script = Path(sys.executable).with_name("skyscat")  # which gets no help from python -m mpi4py
    job = launch(2, script, "train", catalog, "-o", "model.nc")
    (line,) = job.stderr.splitlines()
    assert job.returncode == 1 and str(bad) in line
    assert not Path("model.nc").exists()


def test_the_other_ranks_stop_without_finishing_their_share(launch):
    job = launch(3, "-c", ONE_FAILS.format(failure="InputError('x.fits: bad')"))
    assert job.returncode != 0
    assert job.stderr.count("knows: x.fits: bad") == 3


@pytest.mark.parametrize("failure", ["ZeroDivisionError('a bug')", "KeyboardInterrupt"])
def test_any_other_failure_in_a_task_ends_all_ranks(launch, failure):
    assert launch(2, "-c", ONE_FAILS.format(failure=failure)).returncode != 0


@pytest.mark.parametrize("leave", ["1 / 0", "sys.exit(3)", "sys.exit(0)"])
def test_a_rank_that_leaves_between_calls_ends_the_job(launch, leave):
    script = f"import sys; from skyscat.parallel import world; world().rank and {leave}; world().sum([1])"
    assert launch(2, "-c", script).returncode != 0


def test_ranks_that_were_given_different_maps_say_so(launch, sims):
    script = """if True:
        import sys, skyscat
        from skyscat.parallel import world
        catalog = skyscat.read_catalog(sys.argv[1])
        try:
            skyscat.SkyClassifier().fit(catalog.paths[world().rank :], catalog.labels[world().rank :])
        except skyscat.InputError as error:
            sys.exit(str(error))
    """
    assert launch(2, "-c", script, sims).stderr.count("different maps or settings") == 2


def test_ranks_share_the_cores(launch, monkeypatch):
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    job = launch(2, "-c", "import os; from skyscat.parallel import *; os.write(1, b'%d ' % thread_count())")
    assert len(counts := job.stdout.split()) == 2
    assert sum(map(int, counts)) <= max(os.cpu_count(), 2)


@pytest.mark.parametrize(
    ("environment", "threads"),
    [
        ({}, 32),
        ({"MPI_LOCALNRANKS": "4"}, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "64"}, 1),
        ({"SLURM_STEP_TASKS_PER_NODE": "16(x3),8"}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_CPUS_PER_TASK": "5"}, 5),
        ({"MPI_LOCALNRANKS": "2", "OMP_NUM_THREADS": "3"}, 3),
    ],
)
def test_threads_follow_each_launcher(monkeypatch, environment, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr(os, "environ", environment)
    assert thread_count() == threads


def test_a_foreign_launcher_is_noticed(sims, tmp_path):
    """Open MPI's launcher sets these, and the library in use then sees a world of one."""
    environment = os.environ | {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"}
    command = [sys.executable, "-m", "skyscat", "train", sims, "-o", tmp_path / "model.nc"]
    job = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert job.returncode == 1 and "started as 2 ranks, but" in job.stderr
    assert not (tmp_path / "model.nc").exists()


def test_ranks_may_race_to_fill_one_work_folder(launch):
    job = launch(3, "-c", RACE)
    assert (job.returncode, job.stderr) == (0, "")
    assert sorted(np.load(path)["values"][0] for path in Path("work").iterdir()) == list(range(40))
