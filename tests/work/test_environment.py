"""Containers, accounts without a home, and systems other than Linux."""

import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import healpy
import numpy as np
import pytest
import threadpoolctl
from fields import skewed

import skyscat
from skyscat.work import environment, launcher
from skyscat.work.threads import one_blas_thread

V1, V2 = "4:cpu,cpuacct:/pod/job/task_0", "0::/pod/job/task_0"


@pytest.mark.parametrize(
    ("membership", "files", "ranks", "count"),
    [
        (V2, {"cpu.max": "200000 100000"}, 1, 2),  # a container sees its own group as the root
        (V2, {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "max 100000"}, 1, 3),
        (V2, {"pod/cpu.max": "800000 100000", "pod/job/cpu.max": "600000 50000"}, 4, 2),
        (V2, {"pod/job/task_0/cpu.max": "300000 100000"}, 4, 3),
        (V2, {"cpu.max": "50000 100000"}, 4, 1),
        (V2, {"cpu.max": "20000000 100000"}, 1, 128),
        (V1, {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 2, 2),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 2, 64),
        ("4:cpuset:/", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 1, 128),
    ],
)
def test_a_quota_bounds_the_cores_of_a_large_host(tmp_path, monkeypatch, membership, files, ranks, count):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(launcher, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(launcher, "CGROUPS", tmp_path)
    monkeypatch.setattr(launcher, "_affinity", lambda _: frozenset(range(128)))
    monkeypatch.setattr(os, "environ", {})
    assert launcher.core_share(ranks) == count


def printed_by(program, **options):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


@pytest.mark.skipif(len(launcher.own_cores()) < 2, reason="there is nothing to bound")
def test_libraries_keep_to_the_share_whether_they_load_before_or_after():
    program = """if True:
        import numpy, skyscat, scipy.linalg, torch, ducc0, threadpoolctl
        blas = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
        print({torch.get_num_threads(), ducc0.misc.thread_pool_size(), *(one.num_threads for one in blas)})
    """
    kept = {name: value for name, value in os.environ.items() if not name.endswith("NUM_THREADS")}
    assert printed_by(program, env=kept | {"SLURM_CPUS_PER_TASK": "1"})[0] == "{1}\n"


def test_limits_that_overlap_as_on_two_threads_give_the_blas_its_threads_back():
    def counts():
        return {blas["num_threads"] for blas in threadpoolctl.threadpool_info() if blas["user_api"] == "blas"}

    first, second = one_blas_thread(), one_blas_thread()
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = counts()
        first.__enter__()
        with second:
            assert counts() <= {1}
            first.__exit__(None, None, None)
        assert counts() == before


@pytest.mark.parametrize("variables", [{}, {"SLURM_CPUS_PER_TASK": "1", "OMP_NUM_THREADS": "2"}])
def test_an_ordinary_process_and_the_users_choice_are_left_alone(tmp_path, monkeypatch, variables):
    variables = variables | {"HOME": str(tmp_path)}
    monkeypatch.setattr(launcher, "MEMBERSHIP", tmp_path / "absent")
    monkeypatch.setattr(os, "environ", variables.copy())
    before = threadpoolctl.threadpool_info()
    environment.provide_cache()
    environment.bound_pools()
    assert os.environ == variables and threadpoolctl.threadpool_info() == before


@pytest.mark.parametrize("found", ["nothing", "an open folder", "a link", "another's folder", "a file"])
def test_only_a_private_folder_stands_in_for_a_home(tmp_path, monkeypatch, found):
    user = os.getuid() + (found == "another's folder")
    cache = tmp_path / f"skyscat-{user}"
    if found == "an open folder":
        cache.mkdir()
        cache.chmod(0o777)
    elif found == "a link":
        cache.symlink_to(tmp_path)
    elif found == "a file":
        cache.touch(0o600)
    monkeypatch.setattr(os, "getuid", lambda: user)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "absent")})
    environment.provide_cache()
    assert os.environ.get("XDG_CACHE_HOME") == (str(cache) if found == "nothing" else None)
    assert found != "nothing" or stat.S_IMODE(cache.stat().st_mode) == 0o700


STRANGER = """
import os, pwd
def unknown(user):
    raise KeyError(user)
pwd.getpwuid = unknown
access = os.access
os.access = lambda path, *mode: str(path) not in ("/", "/.cache") and access(path, *mode)  # even for root
"""
NOT_LINUX = """
import os, pathlib, psutil, sys
for name in ("sched_getaffinity", "sched_setaffinity", "fork", "posix_fadvise", "O_TMPFILE"):
    vars(os).pop(name, None)
if hasattr(psutil.Process, "rlimit"):
    del psutil.Process.rlimit, psutil.RLIMIT_AS
exists = pathlib.Path.exists
pathlib.Path.exists = lambda path: not path.is_relative_to("/proc") and exists(path)
from skyscat.work import workers
workers.LEAST_SECONDS = 0
workers.sys = type(sys)("sys")
vars(workers.sys).update(vars(sys), platform="darwin")
"""
STATS = """
from skyscat.cli import main
from skyscat.work import memory
assert memory.available() > 0
raise SystemExit(main(["stats", *["sky.fits"] * 12, "-o", "sky.nc", "--plot", "sky.png"]))
"""


def test_a_command_needs_neither_a_home_nor_what_only_linux_has(tmp_path):
    work, temporary = tmp_path / "work", tmp_path / "tmp"
    work.mkdir()
    temporary.mkdir()
    sky = skewed(12 * 16**2).astype(np.float32)
    healpy.write_map(work / "sky.fits", sky)
    expected = skyscat.ScatCov(nest=False)(sky)
    kept = {name: value for name, value in os.environ.items() if "HOME" not in name and "MPLC" not in name}
    _, said = printed_by(STRANGER + NOT_LINUX + STATS, cwd=work, env=kept | {"TMPDIR": str(temporary)})
    np.testing.assert_allclose(skyscat.load(work / "sky.nc").S2[-1], expected.S2, rtol=1e-5)
    assert {path.name for path in work.iterdir()} == {"sky.fits", "sky.nc", "sky.png"}
    assert "Matplotlib created" not in said and "cannot resume" not in said
    assert Path(temporary, f"skyscat-{os.getuid()}", "skyscat", "work").is_dir()
