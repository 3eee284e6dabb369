"""skyscat under a real SLURM, with a node on each host."""

import shutil
import subprocess
import time
from pathlib import Path

import healpy
import numpy as np
import pytest

JOB = Path(__file__).parents[1] / "scripts" / "slurm_job.sh"
OBSERVED = Path(__file__).parents[1] / "data" / "observed.fits"
PACKAGES = "slurm-wlm libopenmpi3 libpmix-dev"
PROMPT = 15  # seconds for a job to end; SLURM itself kills it only after 30
WAIT = 30  # seconds that the script lets other tasks outlast one that has ended without an error

CONFIGURATION = """
ClusterName=skyscat
SlurmctldHost=node1
SlurmUser=root
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/run/slurm/%n
SlurmdPidFile=/run/slurm/%n.pid
TmpFS=/run/disk
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
MpiDefault=pmi2
SlurmdParameters=config_overrides
NodeName=node[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module", autouse=True)
def slurm(on_the_hosts):
    """Start the daemons. Their key, sockets, state and logs are in the hosts' own /run, and end with that."""
    if not (shutil.which("slurmctld") and list(Path("/usr/lib").glob("*/pmix2/lib/libpmix.so"))):
        pytest.exit(f"this needs Debian's packages: apt-get install --no-install-recommends {PACKAGES}", 2)
    for folder in ("/run/slurm", "/run/munge"):
        Path(folder).mkdir()
    Path("/run/slurm/slurm.conf").write_text(CONFIGURATION)
    start = """
        mungekey --keyfile /run/slurm/key
        munged --force --key-file /run/slurm/key --log-file /run/munge/log --seed-file /run/munge/seed
        slurmctld -L /run/slurm/log
        for host in node1 node2; do /run/bin/rsh $host slurmd -L /run/slurm/$host.log; done
        srun --nodes 2 true
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", "/run/slurm/slurm.conf")
        subprocess.run(["sh", "-ec", start], check=True, timeout=60)
        yield


@pytest.fixture(autouse=True)
def empty_queue(rig):
    yield
    rig.run("scancel --me --signal KILL --full")


@pytest.fixture(scope="module")
def alone(sims, tmp_path_factory):
    """Give a folder with what one process makes of the same maps."""
    folder = tmp_path_factory.mktemp("alone")
    commands = f"""
        skyscat stats {sims}/*.fits -o stats.nc
        skyscat train {sims}/catalog.csv -o model.nc --cells 2 --galactic-cut 15
        skyscat classify model.nc {OBSERVED} -o classes.fits
    """
    subprocess.run(["sh", "-ec", commands], check=True, cwd=folder)
    return folder


def submit(rig, options="--ntasks-per-node 1"):
    return rig.run(f"sbatch --parsable {options} {JOB} sims/catalog.csv results {OBSERVED}").stdout.strip()


def state(rig, job):
    return rig.run(f"squeue --noheader --states all --jobs {job} --format %T").stdout.strip()


def outcome(rig, job, **patience):
    """Wait for a job to end. Give its state, and what it printed."""
    rig.wait_until(lambda: state(rig, job) not in ("PENDING", "RUNNING", "COMPLETING"), **patience)
    return state(rig, job), Path(f"slurm-{job}.out").read_text()


def finished():
    return len(list(Path("results/work").glob("*.result")))


def assert_completes(rig, job, alone):
    ended, printed = outcome(rig, job)
    assert ended == "COMPLETED", printed
    found, expected = (healpy.read_map(folder / "classes.fits", None) for folder in (Path("results"), alone))
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)
    return printed


def assert_resumes(rig, alone):
    """Check what an interrupted job has left, and submit it again, on another number of ranks."""
    assert not rig.ranks()
    assert [path.name for path in Path("results").iterdir()] == ["work"]  # no output, and no draft
    kept = finished()
    Path("sitecustomize.py").unlink()
    printed = assert_completes(rig, submit(rig, "--nodes 1 --ntasks-per-node 1"), alone)
    assert f"reused the finished work on {kept} of 40 maps" in printed


def test_the_batch_script_gives_the_result_of_one_process(rig, alone):
    printed = assert_completes(rig, submit(rig, "--ntasks-per-node 2"), alone)
    assert printed.count("held-out accuracy") == 1


def test_the_batch_script_refuses_without_an_mpi_plugin(rig, monkeypatch):
    monkeypatch.setenv("SLURM_MPI_TYPE", "none")
    ended, printed = outcome(rig, submit(rig))
    assert (ended, finished()) == ("FAILED", 0)
    assert "MPI plugin" in printed


@pytest.mark.parametrize(
    "launcher",
    [
        "srun --nodes 2 --ntasks 3 --mpi=pmi2",
        "MPI4PY_LIBMPI=libmpi.so.40 srun --nodes 2 --ntasks 3 --mpi=pmix",  # Debian's Open MPI
        "salloc --nodes 2 mpiexec -n 2",
    ],
)
def test_the_tasks_of_a_step_share_one_job(rig, alone, launcher, monkeypatch):
    for name in ("HYDRA_LAUNCHER", "HYDRA_LAUNCHER_EXEC", "HYDRA_HOST_FILE"):  # mpiexec asks SLURM instead
        monkeypatch.delenv(name)
    assert rig.run(f"{launcher} skyscat stats sims/*.fits -o stats.nc").stdout.count("wrote") == 1
    rig.assert_same_coefficients("stats.nc", alone / "stats.nc")


def test_the_mpich_extra_refuses_pmix(rig):
    job = rig.run("srun --nodes 2 --mpi=pmix skyscat stats sims/*.fits", check=False)
    assert job.returncode and "MPI4PY_LIBMPI" in job.stderr


def test_the_tasks_of_a_farm_work_alone(rig, alone):
    job = rig.run("srun --nodes 2 --mpi=none sh -c 'skyscat stats sims/*.fits -o $SLURM_PROCID.nc'")
    assert job.stderr.count("each of its 2 tasks works alone") == 1
    for task in range(2):
        rig.assert_same_coefficients(f"{task}.nc", alone / "stats.nc")


@pytest.mark.parametrize(
    "start",
    [
        'sbatch --wait --ntasks 2 --wrap "{command}"',
        "{srun_on_terminal} {command}",
        "{srun_on_terminal} {shell} '{command}; exit'",
        "{srun_on_terminal} {shell} 'srun --overlap {command}; exit'",
    ],
)
def test_a_command_runs_in_a_batch_script_and_on_a_terminal(rig, alone, start):
    line = start.format(
        command="skyscat stats sims/*.fits -o stats.nc",
        srun_on_terminal="python -c 'import pty, sys; pty.spawn(sys.argv[1:])' srun --ntasks 2 --pty",
        shell="""sh -c 'if [ -t 0 ]; then exec sh -ic "$0"; fi'""",  # only the first task is typed into
    )
    rig.run(line)
    rig.assert_same_coefficients("stats.nc", alone / "stats.nc")


@pytest.mark.parametrize(("suffix", "moment"), [(".result", "results/work/*"), (".html", "results/.sky*/*")])
def test_scancel_ends_a_job_that_is_measuring_or_saving(rig, alone, suffix, moment):
    rig.on_writing(suffix, "time.sleep(3)")
    job = submit(rig)
    rig.wait_until(lambda: list(Path().glob(moment)))
    rig.run(f"scancel {job}")
    assert outcome(rig, job, seconds=PROMPT)[0] == "CANCELLED"
    assert_resumes(rig, alone)


def test_a_job_that_reaches_its_time_limit_resumes(rig, alone):
    rig.on_writing(".result", "time.sleep(8)")
    assert outcome(rig, submit(rig, "--ntasks-per-node 1 --time 1"))[0] == "TIMEOUT"
    assert 0 < finished() < 40
    assert_resumes(rig, alone)


@pytest.mark.parametrize("end", ["sys.exit()", "kill(signal.SIGKILL)", "os._exit(0)"])
def test_a_rank_that_ends_early_ends_the_job(rig, end):
    rig.on_writing(".result", f"if host == 'node2': open('ended', 'w'); {end}")
    job = submit(rig)
    rig.wait_until(Path("ended").exists)
    assert outcome(rig, job, seconds=PROMPT)[0] == "FAILED"


def test_a_killed_rank_is_noticed_without_any_option_of_srun(rig):
    rig.on_writing(
        ".result", "if os.environ['SLURM_PROCID'] == '1': open('ended', 'w'); kill(signal.SIGKILL)"
    )
    job = rig.run("srun --nodes 2 --ntasks 2 --time 1 skyscat stats sims/*.fits -o stats.nc", check=False)
    assert time.time() - Path("ended").stat().st_mtime < PROMPT
    assert job.returncode and "has died" in job.stderr


def test_a_task_that_ends_quietly_before_it_joins_ends_the_job(rig, monkeypatch):
    Path("skyscat").write_text(f'#!/bin/sh\n[ $SLURM_PROCID = 1 ] || exec {shutil.which("skyscat")} "$@"\n')
    Path("skyscat").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
    assert outcome(rig, submit(rig), seconds=PROMPT + WAIT)[0] == "FAILED"
