"""skyscat under mpiexec on two hosts, which share the maps' folder and nothing else."""

import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import skyscat
from skyscat.simulate import lognormal_sky

PROMPT = 15  # seconds for a job to end
LARGE = 512  # the least nside at which ranks share a map


def crossed():
    """Count the bytes that have passed between the hosts."""
    link = psutil.net_io_counters(pernic=True)["eth0"]
    return link.bytes_sent + link.bytes_recv


def alone_and_shared(rig, command, ranks):
    """Run a command in one process and on both hosts. Give the bytes that passed between those."""
    rig.run(f"skyscat {command.format('alone')}")
    before = crossed()
    assert rig.run(f"mpiexec -n {ranks} skyscat {command.format('shared')}").stdout.count("wrote") == 1
    return crossed() - before


def assert_same_classes():
    alone, shared = (
        np.loadtxt(f"{name}.csv", str, delimiter=",", skiprows=1) for name in ("alone", "shared")
    )
    np.testing.assert_array_equal(shared[:, :3], alone[:, :3])
    np.testing.assert_allclose(shared[:, 3:5].astype(float), alone[:, 3:5].astype(float), rtol=0, atol=1e-6)


def test_the_hosts_have_their_own_names_and_caches(rig):
    rig.run("mpiexec -n 2 sh -c 'mkdir -p $XDG_CACHE_HOME; hostname >$XDG_CACHE_HOME/name'")
    assert sorted(rig.run("mpiexec -n 2 sh -c 'cat $XDG_CACHE_HOME/name'").stdout.split()) == [
        "node1",
        "node2",
    ]


def test_many_maps_give_the_coefficients_of_one_process(rig):
    sent = alone_and_shared(rig, "stats sims/*.fits --cells 2 -o {}.nc", ranks=3)
    rig.assert_same_coefficients("shared.nc", "alone.nc")
    assert sent > skyscat.load("alone.nc").flatten().nbytes / 4  # node2 has a third of the maps


def test_many_maps_give_the_model_and_the_classes_of_one_process(rig):
    alone_and_shared(rig, "train sims/catalog.csv --cells 2 -o {}.nc", ranks=3)
    alone_and_shared(rig, "classify {0}.nc sims/*.fits -o {0}.csv", ranks=2)
    assert_same_classes()


def test_a_large_map_gives_the_results_of_one_process(rig):
    rig.run(f"skyscat simulate -o large --nside {LARGE} --count 2 --slope 2.5 --slope 2.52")
    rig.run("skyscat train large/catalog.csv --cells 1 --exact -o model.nc")
    lognormal_sky(LARGE, slope=2.51, seed=9).save("sky.fits")
    least = 12 * LARGE**2  # bytes: a quarter of the map, which shows that both hosts took part
    assert alone_and_shared(rig, "stats sky.fits --galactic-cut 10 -o {}.nc", ranks=3) > least
    rig.assert_same_coefficients("shared.nc", "alone.nc")
    assert alone_and_shared(rig, "classify model.nc sky.fits -o {}.csv", ranks=2) > least
    assert_same_classes()


def test_a_job_that_succeeds_leaves_no_work_on_either_host(rig):
    count = "mpiexec -n 2 sh -c 'find $XDG_CACHE_HOME -name \"*.result\" | wc -l'"
    before = sorted(rig.run(count).stdout.split())
    rig.run("mpiexec -n 2 skyscat stats sims/*.fits -o stats.nc")
    assert sorted(rig.run(count).stdout.split()) == before


@pytest.mark.parametrize("host", ["node1", "node2"])
@pytest.mark.parametrize("end", ["sys.exit()", "os._exit(1)", "kill(signal.SIGKILL)", "kill(signal.SIGTERM)"])
def test_the_end_of_a_rank_that_is_alone_on_its_host_ends_the_job(rig, host, end):
    rig.on_writing(".result", f"if host == {host!r} and count == 3: open('ended', 'w'); {end}")
    job = rig.run("timeout 40 mpiexec -n 2 skyscat stats sims/*.fits -o stats.nc --work work", check=False)
    rig.wait_until(lambda: not rig.ranks(), PROMPT)
    assert time.time() - Path("ended").stat().st_mtime < PROMPT
    assert job.returncode and not Path("stats.nc").exists()
    assert len(list(Path("work").glob("*.result"))) >= 2


@pytest.mark.parametrize("status", [0, 1])
def test_a_rank_that_never_joins_ends_the_job(rig, status, monkeypatch):
    monkeypatch.setenv("SKYSCAT_JOIN_SECONDS", "4")
    rank = f"[ $(hostname) = node2 ] && exit {status}; exec skyscat stats sims/*.fits"
    job = rig.run(f"timeout 40 mpiexec -n 2 sh -c '{rank}'", check=False)
    assert job.returncode not in (0, 124), job.stderr  # timeout's own
