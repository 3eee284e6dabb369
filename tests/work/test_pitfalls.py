"""The ways in which MPI programs hang, crawl or silently go wrong."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import skyscat

THREAD_VARIABLES = ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK")

ONE_FAILS = """
import sys, time
from skyscat.errors import InputError
from skyscat.work.mpi import job_ranks
from skyscat.work import Runner

def task(index):
    if index == 1:
        raise {failure}
    time.sleep(0.1)
    return dict

try:
    Runner().each(job_ranks(), 10**6, task, lambda *_: None)
except InputError as error:
    sys.exit(f"rank {{job_ranks().rank}} knows: {{error}}")
"""

RACE = """
import sys, numpy as np, skyscat
from skyscat.work.ranks import World
from skyscat.work.mpi import job_ranks
from skyscat.work import Runner

class Task:
    def __init__(self, index): self.index = index
    def key(self): return str(self.index)
    def __call__(self): return {"values": np.full(20_000, self.index)}

job_ranks().sum(np.zeros(1))
for _ in range(2):
    runner = Runner("work")
    results = runner.gather(World(), 40, Task)
    assert all((result["values"] == index).all() for index, result in results.items())
assert runner.reused == 40
"""

IN_PARTS = """
import numpy as np
from skyscat import InputError
from skyscat.work import mpi, ranks, runner as work

ranks.MESSAGE_BYTES, work.ROUND_BYTES = 1000, 5000
world = mpi.job_ranks()
messages = [np.random.default_rng(0).bytes(size) for size in (334, 0, 2000)]
assert world.gather(messages[world.rank]) == messages
assert world.gather(messages[world.rank], everywhere=False) == ([] if world.rank else messages)

parts = np.float32([[1.5], [2]]), np.zeros((2, 0), bool), np.float64([[0.1, 3], [4, 5]])
assert (world.joined(parts[world.rank]) == np.hstack(parts)).all()

started, taken = [], []

def task(index):
    if index % 7 == 0:
        raise InputError("bad")
    started.append(index)
    return lambda: {"values": np.full(100, index)}

def take(index, result):
    assert max(started, default=0) < index + 10  # long before the job ends
    taken.append((index, result["values"][-1]))

runner = work.Runner(skip_bad=True)
runner.stream(world, 40, task, take)
assert taken == ([] if world.rank else [(index, index) for index in range(40) if index % 7])
assert list(runner.skipped) == list(range(0, 40, 7))
"""


def test_a_bad_file_on_one_rank_ends_the_job_with_its_name(launch, sims):
    catalog = Path(shutil.copytree(sims.parent, "sims"), sims.name)
    bad = skyscat.read_catalog(catalog).paths[3]
    bad.write_bytes(bad.read_bytes()[:7000])
    script = Path(sys.executable).with_name("skyscat")  # which gets no help from python -m mpi4py
    job = launch(2, script, "train", catalog, "-o", "model.nc")
    (line,) = [line for line in job.stderr.splitlines() if line.startswith("skyscat: error")]
    assert "Traceback" not in job.stderr
    assert job.returncode == 1 and str(bad) in line
    assert not Path("model.nc").exists()


def test_the_other_ranks_stop_without_finishing_their_share(launch):
    job = launch(3, "-c", ONE_FAILS.format(failure="InputError('x.fits: bad')"))
    assert job.returncode != 0
    assert job.stderr.count("knows: x.fits: bad") == 3


@pytest.mark.parametrize("failure", ["ZeroDivisionError('a bug')", "KeyboardInterrupt"])
def test_any_other_failure_in_a_task_ends_all_ranks(launch, failure):
    assert launch(2, "-c", ONE_FAILS.format(failure=failure)).returncode != 0


@pytest.mark.parametrize("leave", ["1 / 0", "sys.exit(3)", "sys.exit(0)", "running_mpi().Finalize()"])
def test_a_rank_that_leaves_between_calls_ends_the_job(launch, leave):
    script = f"import sys; from skyscat.work.mpi import *; (w := job_ranks()).rank and {leave}; w.sum([1])"
    assert launch(2, "-c", script).returncode != 0


def test_a_rank_that_exits_as_the_others_end_a_command_ends_the_job(launch):
    script = "import sys; from skyscat.work.mpi import *; finish() if job_ranks().rank else sys.exit(1)"
    assert "rank 0 ended while others needed it" in launch(2, "-c", script).stderr


def test_a_program_meets_mpi_errors_as_exceptions_and_works_alone_after_finalize(launch):
    script = """if True:
        import pytest
        from skyscat.work.mpi import job_ranks
        assert job_ranks().size == 2
        from mpi4py import MPI
        pytest.raises(MPI.Exception, MPI.COMM_WORLD.Send, b"", 99)
        MPI.Finalize()
        assert job_ranks().sum([1]) == 1
    """
    job = launch(2, "-c", script)
    assert job.returncode == 0, job.stderr


def test_ranks_that_were_given_different_maps_say_so(launch, sims):
    script = """if True:
        import sys, skyscat
        from skyscat.work.mpi import job_ranks
        catalog = skyscat.read_catalog(sys.argv[1])
        try:
            skyscat.SkyClassifier().fit(catalog.paths[job_ranks().rank :], catalog.labels[job_ranks().rank :])
        except skyscat.InputError as error:
            sys.exit(str(error))
    """
    assert launch(2, "-c", script, sims).stderr.count("different maps or settings") == 2


def test_a_lone_rank_starts_no_mpi(launch):
    program = "import sys; from skyscat.work import mpi; print(mpi.job_ranks().size, 'mpi4py' in sys.modules)"
    assert launch(1, "-c", program).stdout == "1 False\n"


def test_ranks_share_the_cores(launch, monkeypatch):
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    job = launch(
        2, "-c", "import os; from skyscat.work.threads import *; os.write(1, b'%d ' % thread_count())"
    )
    assert len(counts := job.stdout.split()) == 2
    assert sum(map(int, counts)) <= max(os.cpu_count(), 2)


def test_a_foreign_launcher_is_noticed(sims, tmp_path):
    """Open MPI's launcher sets these, and the library in use then sees a world of one."""
    environment = os.environ | {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"}
    command = [sys.executable, "-m", "skyscat", "train", sims, "-o", tmp_path / "model.nc"]
    job = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert job.returncode == 1 and "started as 2 ranks, but" in job.stderr
    assert not (tmp_path / "model.nc").exists()


hydra_only = pytest.mark.skipif("SKYSCAT_MPIEXEC" in os.environ, reason="it needs the mpich extra")


@hydra_only
def test_the_mpich_extra_under_a_pmix_launcher_names_the_remedy():
    environment = os.environ | {"PMIX_RANK": "0", "PMIX_NAMESPACE": "job"}
    program = "from skyscat.work import mpi; mpi.job_ranks()"
    job = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert job.returncode and "InputError" in job.stderr and "MPI4PY_LIBMPI" in job.stderr


@hydra_only
def test_ranks_join_under_a_launcher_that_states_no_size(launch):
    program = "import os; from skyscat.work import mpi; os.write(1, b'%d' % mpi.job_ranks().size)"
    assert launch(2, "-c", program, options=["-hosts", "localhost", "-pmi-port"]).stdout == "22"


@pytest.mark.parametrize("start", ["pass", "from mpi4py import MPI"])
def test_an_error_before_the_first_call_ends_the_job(launch, start):
    program = f"from skyscat.work import mpi; {start}; 1 / (1 - mpi.launched_rank()); mpi.job_ranks()"
    job = launch(2, "-c", program)
    assert job.returncode != 0 and "ZeroDivisionError" in job.stderr


@pytest.mark.parametrize("others", ["finish('same')", "finish()", "job_ranks().sum([1])", "time.sleep(600)"])
def test_an_error_is_written_once_whatever_the_other_ranks_do(launch, others):
    program = f"""if True:
        import time, skyscat
        from skyscat.work.mpi import finish, job_ranks
        skyscat.work.ranks.GRACE_SECONDS = 0.1 if "sleep" in {others!r} else 100
        finish("same") if job_ranks().rank else {others}
    """
    job = launch(2, "-c", program)
    assert job.stderr.splitlines().count("same") == 1 and "Traceback" not in job.stderr


def test_long_messages_unlike_types_and_streams_arrive_whole_and_in_order(launch):
    job = launch(3, "-c", IN_PARTS)
    assert job.returncode == 0, job.stderr


def test_ranks_may_race_to_fill_one_work_folder(launch):
    job = launch(3, "-c", RACE)
    assert (job.returncode, job.stderr) == (0, "")
    assert len(os.listdir("work")) == 40


EARLY_EXIT = """
import sys, time
from skyscat.work import ending, mpi

ending.WATCH_SECONDS = 0.2
if mpi.launched_rank() == 1:
    {rank_one}
print(mpi.job_ranks().size)
"""


def test_a_rank_that_exits_before_joining_ends_the_job_and_a_slow_one_does_not(launch):
    deserted = launch(2, "-c", EARLY_EXIT.format(rank_one="sys.exit()"))
    assert deserted.returncode and "a rank ended before it joined" in deserted.stderr
    assert launch(2, "-c", EARLY_EXIT.format(rank_one="time.sleep(0.7)")).stdout.count("2") == 2


def test_ranks_wait_only_so_long_for_one_that_never_joins(launch, monkeypatch):
    monkeypatch.setenv("SKYSCAT_JOIN_SECONDS", "1")
    job = launch(2, "-c", EARLY_EXIT.format(rank_one="time.sleep(600)"))
    assert job.returncode and "SKYSCAT_JOIN_SECONDS" in job.stderr


OWN_MPI = """
import sys, time
from mpi4py import MPI
if MPI.COMM_WORLD.rank == 1 or {both}:
    from skyscat.work import ending, mpi
    ending.WATCH_SECONDS = 0.1
if MPI.COMM_WORLD.rank == 1:
    sys.exit()
time.sleep(0.3)
{rank_zero}
"""


def test_a_rank_of_a_program_with_its_own_mpi_exits_before_the_first_call(launch):
    job = launch(2, "-c", OWN_MPI.format(both=True, rank_zero="mpi.job_ranks()"))
    assert job.returncode and "ended before it joined" in job.stderr


@pytest.mark.parametrize("both", [True, False])
def test_ranks_that_share_no_work_may_exit_when_they_like(launch, both):
    job = launch(2, "-c", OWN_MPI.format(both=both, rank_zero="print('done')"))
    assert (job.returncode, job.stdout, job.stderr) == (0, "done\n", "")


def test_an_exit_inside_shared_work_does_not_wait_for_the_others_to_finish(launch):
    program = """if True:
        import sys, time
        from skyscat.work.mpi import job_ranks
        with job_ranks().together():
            sys.exit() if job_ranks().rank else time.sleep(600)
    """
    job = launch(2, "-c", program)
    assert job.returncode and "SystemExit" in job.stderr


def test_the_death_of_a_rank_is_noticed_where_the_launcher_misses_it(launch):
    program = """if True:
        import os, time
        if os.fork():  # the launcher sees only this wrapper, which outlives the rank
            time.sleep(600)
        from skyscat.work import lifeline, mpi
        lifeline.WATCH_SECONDS = 0.5
        if mpi.job_ranks().rank and os.fork():  # and the rank's own child outlives it too
            os._exit(0)
        time.sleep(600)
    """
    job = launch(2, "-c", program)
    assert job.returncode and "rank 1 has died" in job.stderr
