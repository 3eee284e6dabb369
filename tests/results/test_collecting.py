"""Batches that are written as they come."""

import os
import resource
import shutil
import tracemalloc

import numpy as np
import pytest
import xarray as xr

import skyscat
from skyscat.cli import main
from skyscat.errors import InputError
from skyscat.results import collecting
from skyscat.results.collecting import Collection
from skyscat.work import memory

SIZE = 1000  # bytes that each result is said to take


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tmp_path):
    monkeypatch.setattr(collecting, "BLOCK_BYTES", 2 * SIZE)
    monkeypatch.chdir(tmp_path)


def measured(seed, frame=None, **options):
    values = np.random.default_rng(seed).lognormal(size=3072)
    return skyscat.ScatCov(scales=2)(skyscat.SkyMap(values, nest=True, frame=frame), **options)


def collect(parts, output="batch.nc"):
    with Collection(len(parts), output, overwrite=False) as collection:
        for index, part in enumerate(parts):
            collection.add(part, f"é{index}", SIZE)
        return collection.finish({"maps": []})


@pytest.mark.parametrize(
    "make",
    [
        lambda i: measured(i, "galactic" if i != 2 else "equatorial", cells=1),
        lambda i: measured(i, jackknife=2 if i == 3 else 1),
        lambda i: skyscat.PowerSpectrum()(np.random.default_rng(i).random((16, 16))),
    ],
)
def test_a_file_written_in_blocks_is_that_of_the_whole_batch(make):
    parts = [make(i) for i in range(7)]
    first, whole = collect(parts), collect(parts, None)
    assert first.names == ("é0", "é1")
    whole.to_xarray().to_netcdf("by_xarray.nc", engine="h5netcdf")
    xr.testing.assert_identical(xr.load_dataset("batch.nc"), xr.load_dataset("by_xarray.nc"))
    np.testing.assert_array_equal(skyscat.load("batch.nc").flatten(), whole.flatten())


def test_memory_does_not_grow_with_the_batch():
    part = measured(0, cells=4)

    def peak(count):
        tracemalloc.start()
        collect([part] * count, f"{count}.nc")
        held = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return held

    assert peak(30) < 1.5 * peak(6)


def test_a_disk_that_fills_up_leaves_nothing():
    parts = [measured(0, cells=2)] * 9
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
        with pytest.raises(InputError, match="batch.nc: File too large"):
            collect(parts)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir() == []


@pytest.mark.parametrize(("output", "lack"), [("batch.nc", "disk"), (None, "memory")])
def test_what_cannot_fit_is_refused_at_the_first_map(monkeypatch, output, lack):
    usage = shutil.disk_usage(".")._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(memory, "available", lambda: 10**9)
    with pytest.raises(InputError, match=f"GB of {lack}"):
        Collection(10**7, output, overwrite=False).add(measured(0), "first", SIZE)


def test_stats_says_that_its_summary_is_of_the_first_block(capsys):
    names = [f"{seed}.fits" for seed in range(3)]
    for seed, name in enumerate(names):
        skyscat.simulate.lognormal_sky(8, seed=seed).save(name)
    assert main(["stats", *names, "-o", "batch.nc"]) == 0
    assert "holds all 3 maps" in capsys.readouterr().err
    batch = skyscat.load("batch.nc")
    assert [record["path"] for record in batch.inputs["maps"]] == list(batch.names) == names
