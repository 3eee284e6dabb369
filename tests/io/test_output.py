"""Nothing is lost: files are whole or absent, and damaged ones are refused."""

import csv
import errno
import os
import resource
import signal
import subprocess
import sys
import time
import xml.etree.ElementTree as ET
from unittest.mock import Mock

import h5py
import matplotlib as mpl
import numpy as np
import psutil
import pytest
import xarray as xr

import skyscat
from skyscat import InputError, SkyMap
from skyscat.io import drafts
from skyscat.io.netcdf import FORMAT_VERSION, Contents, read_dataset, stamp, write_dataset
from skyscat.io.output import all_or_none, new_file, write_csv

VALUES = np.random.default_rng(0).normal(size=3072)
DATASET = Contents({"values": ("pixel", VALUES)}, {}, stamp("test"))
WRITERS = {
    "map.fits": lambda path, **options: SkyMap(VALUES, nest=True).save(path, **options),
    "map.png": lambda path, **options: SkyMap(VALUES, nest=True).plot(path, **options),
    "result.nc": lambda path, overwrite: write_dataset(path, DATASET, overwrite=overwrite),
    "table.csv": lambda path, overwrite: write_csv(path, VALUES[:, None], overwrite=overwrite),
}


@pytest.mark.parametrize("name", WRITERS)
def test_nothing_is_replaced_unasked_or_by_a_failed_write(tmp_path, name):
    path = tmp_path / name
    path.write_text("old")
    path.chmod(0o640)
    with pytest.raises(InputError, match="overwrite=True"):
        WRITERS[name](path, overwrite=False)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    WRITERS[name](tmp_path / f"trial-{name}", overwrite=False)  # imports may write files of their own
    (tmp_path / f"trial-{name}").unlink()
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))  # a write fails as on a full disk
        with pytest.raises(InputError, match=name):
            WRITERS[name](path, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", [name])
    WRITERS[name](path, overwrite=True)
    assert (path.stat().st_size > 10_000, path.stat().st_mode & 0o777) == (True, 0o640)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_signal_in_the_middle_of_a_write(tmp_path, number):
    (tmp_path / "result.nc").write_text("old")
    program = f"""
import signal, sys
from skyscat.io.output import new_file
signal.signal(signal.SIGINT, signal.default_int_handler)
with new_file(sys.argv[1], overwrite=True) as draft:
    draft.write_text("half")
    signal.raise_signal({int(number)})
"""
    ended = subprocess.run([sys.executable, "-c", program, tmp_path / "result.nc"], capture_output=True)
    assert ended.returncode == -number
    assert (tmp_path / "result.nc").read_text() == "old"
    deadline = time.monotonic() + 30
    while os.listdir(tmp_path) != ["result.nc"]:
        assert time.monotonic() < deadline, "the draft is still there"
        time.sleep(0.01)


def test_several_files_appear_together_or_not_at_all(tmp_path):
    with pytest.raises(InputError, match="folder does not exist"), all_or_none():
        write_csv(tmp_path / "a.csv", [[1]], overwrite=False)
        write_csv(tmp_path / "absent/b.csv", [[2]], overwrite=False)
    assert not os.listdir(tmp_path)
    with all_or_none():
        write_csv(tmp_path / "a.csv", [[1]], overwrite=False)
        write_csv(tmp_path / "b.csv", [[2]], overwrite=False)
    assert sorted(os.listdir(tmp_path)) == ["a.csv", "b.csv"]


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    with (
        pytest.raises(InputError, match="exists already"),
        new_file(tmp_path / "a", overwrite=False) as draft,
    ):
        draft.write_text("mine")
        (tmp_path / "a").write_text("theirs")
    assert (tmp_path / "a").read_text() == "theirs"


def test_links_are_followed_and_pipes_are_left(tmp_path):
    (tmp_path / "link.csv").symlink_to(tmp_path / "real.csv")
    write_csv(tmp_path / "link.csv", [[1]], overwrite=False)
    assert (tmp_path / "link.csv").is_symlink() and (tmp_path / "real.csv").read_text() == "1\n"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="pipe"):
        write_csv(tmp_path / "pipe", [[1]], overwrite=True)


def test_no_cell_is_a_formula(tmp_path):
    formulas, plain = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "=5"], ["-0.70", "007", 'a,"b"\nc']
    write_csv(tmp_path / "a.csv", [[*formulas, *plain, -1e-30]], overwrite=False)
    with open(tmp_path / "a.csv", newline="") as file:
        assert next(csv.reader(file)) == [*("'" + cell for cell in formulas), *plain, "-1e-30"]


def test_a_title_is_no_formula(tmp_path):
    title = r"$\unknown{$ <b>&"
    with mpl.rc_context({"svg.fonttype": "none"}):
        SkyMap(VALUES, nest=True, unit="$x^$").plot(tmp_path / "map.svg", title=title)
    assert {title, "$x^$"} <= set(ET.parse(tmp_path / "map.svg").getroot().itertext())


def test_truncated_damaged_foreign_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "result.nc"
    write_dataset(path, DATASET, overwrite=False)
    xr.testing.assert_identical(read_dataset(path), xr.Dataset(*DATASET))
    whole = path.read_bytes()
    flipped = bytearray(whole)
    flipped[whole.index(VALUES[100:104].tobytes())] ^= 1
    for content in (b"", whole[:100], whole[:-100], flipped, b"path,label\n"):
        path.write_bytes(content)
        with pytest.raises(InputError, match="result.nc: damaged, cut short or not a skyscat"):
            skyscat.load(path)
    for attributes, cause in (
        ({}, "not a file that skyscat wrote"),
        ({"skyscat_format": FORMAT_VERSION + 1}, "newer"),
    ):
        write_dataset(path, Contents({}, {}, attributes), overwrite=True)
        with pytest.raises(InputError, match=cause):
            skyscat.load(path)


@pytest.mark.parametrize(
    ("failure", "raised", "words"),
    [
        (ModuleNotFoundError("No module named 'dask'"), ModuleNotFoundError, "^No module named"),
        (DeprecationWarning("made an error"), DeprecationWarning, "^made an error"),
        (OSError(errno.EMFILE, "Too many open files"), InputError, "result.nc: Too many open files$"),
    ],
)
def test_a_sound_file_is_not_blamed_for_other_failures(tmp_path, monkeypatch, failure, raised, words):
    write_dataset(tmp_path / "result.nc", DATASET, overwrite=False)
    monkeypatch.setattr(xr, "load_dataset", Mock(side_effect=failure))
    with pytest.raises(raised, match=words):
        skyscat.load(tmp_path / "result.nc")


def test_a_result_too_large_for_memory_is_refused(tmp_path):
    write_dataset(tmp_path / "result.nc", DATASET, overwrite=False)
    with h5py.File(tmp_path / "result.nc", "a") as file:
        file.create_dataset("S4_real", (2**45,), float, chunks=(1024,))
    with pytest.raises(InputError, match="needs about .* GB"):
        skyscat.load(tmp_path / "result.nc")


def test_saving_leaves_no_child_for_a_program_to_wait_for(tmp_path):
    SkyMap(VALUES, nest=True).save(tmp_path / "map.fits")
    lines = [child.as_dict(["cmdline"], ad_value=[])["cmdline"] for child in psutil.Process().children()]
    assert not [line for line in lines if drafts._SWEEPER in line]
