"""The disk cache of compiled kernels, on a small kernel in a folder of its own."""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest

import skyscat
from skyscat.scattering.kernels import ahead, averages, products

PROGRAM = """
import sys
import numpy as np
from skyscat.scattering.kernels.runtime import kernel

@kernel
def total(values):
    return values.sum()

sums = [float(total(np.arange(5, dtype=dtype))) for dtype in sys.argv[1:]]
print(set(sums), sum(total.stats.cache_hits.values()))
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)

    def started(*dtypes, **settings):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "NUMBA_NUM_THREADS": "1"}
        command = [sys.executable, tmp_path / "program.py", *dtypes]
        return subprocess.Popen(command, env=environment | settings, stdout=subprocess.PIPE, text=True)

    return started


def result(process):
    return process.communicate()[0].strip()


def test_two_processes_fill_one_cache_and_damage_is_mended(tmp_path, start):
    together = [start("f4", "i8"), start("f8", "i8")]
    assert [result(process).split()[0] for process in together] == ["{10.0}"] * 2
    cut, flipped, _ = sorted((tmp_path / "cache").rglob("*.nbc"))
    cut.write_bytes(cut.read_bytes()[:100])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 4] ^= 255
    flipped.write_bytes(content)
    assert result(start("f4", "f8", "i8")) == "{10.0} 1"
    assert result(start("f4", "f8", "i8")) == "{10.0} 3"
    (tmp_path / "program.py").write_text(PROGRAM.replace("values.sum()", "values.sum() + 1"))
    assert result(start("f4")) == "{11.0} 0"


def test_no_folder_can_be_written(tmp_path, start):
    blocked = tmp_path / "__pycache__"  # a file, under which not even root can write
    blocked.touch()
    places = dict.fromkeys(("NUMBA_CACHE_DIR", "HOME", "XDG_CACHE_HOME"), str(blocked / "folder"))
    assert result(start("f4", **places)) == "{10.0} 0"


TWINS = """
import gc, sys
import numba
from skyscat.scattering.kernels.runtime import helper, kernel

def multiplier(factor):
    @helper
    def times(number):
        return factor * max(number, 0)
    return times

double, treble = multiplier(2), multiplier(3)

@kernel
def doubled(number):
    return double(number)

@kernel
def trebled(number):
    return treble(number)

for name in sys.argv[1:]:
    compiled = globals()[name]
    print(compiled(1), sum(compiled.stats.cache_hits.values()))
    functions = compiled.overloads[compiled.signatures[0]].library._get_module_for_linking().functions
    assert not any("times" in f.name and f.linkage.name != "internal" for f in functions)
assert gc.isenabled()

# The user's own functions are compiled as ever, even where they share one of Numba's with a kernel.
assert numba.njit(lambda number: max(number, 0))(5) == 5
"""


def test_kernels_from_different_processes_keep_their_own_helpers_of_one_factory(tmp_path, start):
    (tmp_path / "program.py").write_text(TWINS)
    apart = [start("doubled"), start("trebled")]
    assert [(result(process), process.returncode) for process in apart] == [("2 0", 0), ("3 0", 0)]
    assert result(start("doubled", "trebled")).split("\n") == ["2 1", "3 1"]


CHILDREN = """
import atexit, os

def has_child():
    try:
        return os.waitpid(-1, os.WNOHANG) == (0, 0)
    except ChildProcessError:
        return False

atexit.register(lambda: print(has_child()))
"""
WORKER = """
from multiprocessing import get_context

worker = get_context("fork").Process(target=lambda: print(total(np.arange(5)), has_child(), flush=True))
worker.start()
worker.join()
"""


@pytest.mark.parametrize(
    ("settings", "starts"),
    [({}, True), ({"NUMBA_NUM_THREADS": "1"}, False), ({"PMI_RANK": "0", "PMI_SIZE": "2"}, False)],
)
def test_a_spare_core_compiles_too_but_not_under_mpi_nor_after_the_end(tmp_path, start, settings, starts):
    (tmp_path / "program.py").write_text(f"{CHILDREN}{PROGRAM}print(has_child())")
    *_, during, after = result(start("f4", **{"NUMBA_NUM_THREADS": "2"} | settings)).split()
    assert (during, after) == (str(starts), "False")


def test_a_worker_of_a_pool_starts_no_process(tmp_path, start):
    definitions, _ = PROGRAM.split("sums = ")
    (tmp_path / "program.py").write_text(f"{CHILDREN}{definitions}{WORKER}")
    assert result(start(NUMBA_NUM_THREADS="2")).split()[:2] == ["10", "False"]


def test_what_is_compiled_ahead_is_what_a_default_transform_calls(monkeypatch):
    calls, run = [], products.run

    def noted(function, *args, work):
        calls.append((function, *map(numba.typeof, args)))
        run(function, *args, work=work)

    for module in products, averages:
        monkeypatch.setattr(module, "run", noted)
    ahead.transform_no_maps()
    compiled = set(calls)
    calls.clear()
    skyscat.ScatCov(nest=True)(np.random.default_rng(0).standard_normal(12 * 8**2, np.float32))
    assert len(compiled) == 2
    assert compiled == set(calls)
