"""Each launcher's variables, and the share of a node's cores and memory that they leave a rank."""

import os
import subprocess
import sys

import psutil
import pytest

from skyscat.errors import TooLargeError
from skyscat.work import launcher, memory, mpi, threads

GB = 10**9
STEP = "SLURM_STEP_NUM_TASKS=56 SLURM_STEP_TASKS_PER_NODE=16(x3),8 SLURM_NODEID=3"
STEP += " SLURM_PROCID=50 SLURM_LOCALID=2"
OPEN_MPI = (
    "OMPI_COMM_WORLD_SIZE=16 OMPI_COMM_WORLD_RANK=9 OMPI_COMM_WORLD_LOCAL_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1"
)


@pytest.fixture
def environment(monkeypatch):
    """Give a function that replaces the environment by ``NAME=value`` pairs."""
    return lambda text: monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in text.split()))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (False, 0, 1, 0, 1)),
        ("SLURM_PROCID=0 SLURM_NTASKS=32", (False, 0, 1, 0, 1)),  # a batch script
        (OPEN_MPI, (True, 9, 16, 1, 8)),
        (f"{STEP} {OPEN_MPI}", (True, 9, 16, 1, 8)),
        (f"{STEP} PMI_RANK=5 PMI_SIZE=6 MPI_LOCALNRANKS=3 MPI_LOCALRANKID=2", (True, 5, 6, 2, 3)),
        ("PMI_PORT=localhost:1 PMI_ID=5 MPI_LOCALNRANKS=3 MPI_LOCALRANKID=2", (True, 5, None, 2, 3)),
        ("PALS_RANKID=13 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=12", (True, 13, None, 1, 12)),
        ("PMIX_RANK=7 PMIX_NAMESPACE=job", (True, 7, None, None, None)),
        (f"{STEP} PMIX_RANK=7 PMIX_NAMESPACE=job", (True, 7, None, None, None)),
        (f"{STEP} PMIX_RANK=50 PMIX_NAMESPACE=slurm.pmix.1.0", (True, 50, 56, 2, 8)),
        (f"{STEP} PMI_RANK=50 PMI_SIZE=56", (True, 50, 56, 2, 8)),
        (STEP, (False, 50, 56, 2, 8)),
        (f"{STEP} SKYSCAT_MPI=1", (True, 50, 56, 2, 8)),
        (f"{OPEN_MPI} SKYSCAT_MPI=0", (False, 9, 16, 1, 8)),
    ],
)
def test_each_launcher_is_read(environment, variables, expected):
    environment(variables)
    assert launcher.launch()[:5] == expected


def test_a_task_of_a_farm_works_alone_and_prints(environment):
    environment(STEP)
    assert (mpi.job_ranks().size, mpi.launched_rank(), mpi.local_rank()) == (1, 0, 2)


@pytest.mark.parametrize(
    ("task", "is_rank"),
    [("{} ask.py", True), ("sh -ic '{} ask.py; exit'", False), ("echo import ask | {} -i", False)],
)
def test_a_task_on_a_terminal_is_a_rank_but_what_is_typed_there_is_not(tmp_path, task, is_rank):
    (tmp_path / "ask.py").write_text("from skyscat.work import launcher; print(launcher.launch().mpi)")
    variables = os.environ | dict(pair.split("=") for pair in f"{STEP} SLURM_PTY_PORT=1 PMI_RANK=0".split())
    on_terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    command = [*on_terminal, "sh", "-c", task.format(sys.executable)]
    printed = subprocess.check_output(command, cwd=tmp_path, env=variables, stdin=subprocess.DEVNULL)
    assert str(is_rank) in printed.decode()


@pytest.mark.parametrize(
    ("variables", "bound_to", "count"),
    [
        ("", 64, 64),
        (OPEN_MPI, 64, 8),
        (OPEN_MPI, 32, 8),  # to a socket
        (OPEN_MPI, 8, 8),
        (OPEN_MPI, 1, 1),
        ("MPI_LOCALNRANKS=100", 64, 1),
        ("MPI_LOCALNRANKS=32 SLURM_CPUS_PER_TASK=64", 64, 2),
        ("MPI_LOCALNRANKS=2 SLURM_CPUS_PER_TASK=32", 2, 2),
        (f"{STEP} SLURM_CPUS_PER_TASK=5", 64, 5),
        (f"{STEP} SLURM_CPUS_ON_NODE=16", 16, 2),
        (f"{OPEN_MPI} OMP_NUM_THREADS=3,1", 8, 3),
    ],
)
def test_the_cores_of_a_node_of_64_are_divided_once(environment, monkeypatch, variables, bound_to, count):
    environment(variables)
    monkeypatch.setattr(launcher, "_launcher_process", lambda: 1)
    monkeypatch.setattr(launcher, "group_limits", lambda *_: [])
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64 if pid else bound_to), raising=False)
    monkeypatch.setattr(threads, "_core_share", threads._core_share.__wrapped__)
    assert threads.thread_count() == count


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds threads")
def test_torch_and_openmp_binding_leave_all_cores_to_the_threads():
    program = """if True:
        import os, threading, torch
        from skyscat.work import threads
        count = threads.thread_count()
        together, cores = threading.Barrier(count), set()
        threads.on_threads(lambda: (together.wait(), cores.update(os.sched_getaffinity(0))), count)
        print(count, len(cores))
    """
    kept = {name: value for name, value in os.environ.items() if not name.endswith("NUM_THREADS")}
    printed = subprocess.check_output([sys.executable, "-c", program], env=kept | {"OMP_PROC_BIND": "true"})
    assert list(map(int, printed.split())) == [launcher.core_share(1), len(os.sched_getaffinity(0))]


def test_a_thread_that_outlives_the_main_one_can_still_share_work():
    program = """if True:
        import threading
        from skyscat.work import threads
        def late():
            threading.main_thread().join()
            threads.for_each(print, [1, 2, 3])
        threading.Thread(target=late).start()
    """
    printed = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"OMP_NUM_THREADS": "2"}
    )
    assert sorted(printed.split()) == [b"1", b"2", b"3"]


@pytest.mark.parametrize(
    ("membership", "root", "limit_file", "unlimited", "held"),
    [
        ("0::", "", "memory.max", "max", "anon"),
        ("3:cpu:/\n4:memory:", "memory", "memory.limit_in_bytes", str(2**63 - 4096), "total_rss"),
    ],
)
def test_a_limit_above_the_tasks_group_is_found_and_shared(
    tmp_path, monkeypatch, environment, membership, root, limit_file, unlimited, held
):
    job = tmp_path / root / "slurm" / "job_1"
    (job / "step_0" / "task_0").mkdir(parents=True)
    (job / "step_0" / "task_0" / limit_file).write_text(unlimited)
    (job / limit_file).write_text(f"{16 * GB}\n")
    (job / "memory.stat").write_text(f"{held} {GB}\nfile {14 * GB}\n")
    (tmp_path / "cgroup").write_text(f"{membership}/slurm/job_1/step_0/task_0\n")
    monkeypatch.setattr(launcher, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(launcher, "CGROUPS", tmp_path)
    node = psutil.virtual_memory()._replace(total=512 * GB, available=500 * GB)
    own = psutil.Process().memory_info()._replace(rss=GB // 2)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: node)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: own)
    environment("")
    assert memory.available() == 15 * GB
    environment(OPEN_MPI)
    with pytest.raises(TooLargeError, match="1.5 GB is free for each of the 8 ranks"):
        memory.require(2 * GB, "it", "do less")


def test_importing_outside_a_job_leaves_the_hook_for_errors_alone():
    program = "import sys, skyscat; assert sys.excepthook is sys.__excepthook__"
    subprocess.run([sys.executable, "-c", program], check=True)
