"""The scripts that users copy, the sample data, and the benchmarks that the manual names."""

import os
import re
import subprocess
import sys
from pathlib import Path

import healpy
import numpy as np
import pytest

from skyscat.simulate import gaussian_sky

ROOT = Path(__file__).parents[1]
CATALOG, OBSERVED = ROOT / "data" / "catalog.csv", ROOT / "data" / "observed.fits"


def python(script, *arguments, check=True):
    command = [sys.executable, ROOT / script, *arguments]
    return subprocess.run(command, check=check, capture_output=True, text=True)


def assert_shallow_north_and_steep_south(path):
    classes, latitude = healpy.read_map(path), healpy.pix2ang(2, np.arange(48), lonlat=True)[1]
    assert (classes[latitude > 30] == 0).mean() > 0.8
    assert (classes[latitude < -30] == 1).mean() > 0.8
    assert (classes[latitude == 0] == healpy.UNSEEN).all()


def test_the_samples_are_what_their_script_makes(tmp_path):
    python("data/make_samples.py", tmp_path)
    assert (tmp_path / "catalog.csv").read_text() == CATALOG.read_text()
    assert len(made := list(tmp_path.glob("*.fits"))) == 9
    for path in made:
        np.testing.assert_allclose(healpy.read_map(path), healpy.read_map(ROOT / "data" / path.name), 1e-6)


def test_the_full_sky_analysis_finds_both_halves(tmp_path):
    assert "held-out accuracy" in python("scripts/full_sky.py", CATALOG, OBSERVED, tmp_path).stdout
    assert_shallow_north_and_steep_south(tmp_path / "classes.fits")


def test_the_slurm_job_runs_with_mpiexec_in_place_of_srun(tmp_path):
    programs = Path(sys.executable).parent
    if not (programs / "mpiexec").exists():
        pytest.skip("there is no mpiexec")
    srun = tmp_path / "srun"
    srun.write_text('#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done\nexec mpiexec -n 2 "$@"\n')
    srun.chmod(0o755)
    environment = os.environ | {"PATH": os.pathsep.join([str(tmp_path), str(programs), os.environ["PATH"]])}
    command = ["bash", ROOT / "scripts" / "slurm_job.sh", CATALOG, tmp_path / "my results", OBSERVED]
    subprocess.run(command, env=environment, check=True, stdin=subprocess.DEVNULL)
    assert_shallow_north_and_steep_south(tmp_path / "my results" / "classes.fits")


def test_four_classes_reach_98_percent_on_the_planck_map_and_its_logarithm(data):
    printed = python("scripts/four_classes.py", data / "sky" / "planck_ebv_nside256_ring.fits.gz").stdout
    right, count = np.array(re.findall(r"(\d+) of (\d+) held-out", printed), int).T
    assert len(count) == 2 and (count >= 400).all()
    assert (right / count >= 0.98).all()


def test_four_classes_cannot_tell_a_gaussian_sky_from_its_copy(tmp_path):
    gaussian_sky(128, contrast=0.1, seed=0).save(tmp_path / "sky.fits")
    printed = python("scripts/four_classes.py", tmp_path / "sky.fits", "--cells", "4").stdout
    confusion = np.array([line.split()[-4:] for line in printed.splitlines()[1:5]], int)
    assert confusion[:2, :2].trace() / confusion[:2].sum() < 0.65
    assert confusion[2:, 2:].trace() == confusion[2:].sum()


def test_four_classes_names_a_bad_file():
    job = python("scripts/four_classes.py", CATALOG, check=False)
    assert job.returncode == 1 and len(job.stderr.splitlines()) == 1 and str(CATALOG) in job.stderr


def test_the_scripts_and_benchmarks_that_the_manual_names_exist():
    manual = " ".join(" ".join(page.read_text("utf-8").split()) for page in (ROOT / "docs").rglob("*.md"))
    assert [
        path for path in re.findall(r"(?:scripts|cluster)/[\w/.]+", manual) if not (ROOT / path).exists()
    ] == []

    listing = (
        "import runpy, typer; app = runpy.run_path('__main__.py')['app']\n"
        "for name, subject in typer.main.get_command(app).commands.items(): print(name, *subject.commands)"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", listing], cwd=ROOT / "benchmarks/measured", text=True
    )
    parts = {subject: own for subject, *own in map(str.split, printed.splitlines())}
    named = re.findall(rf"(?:`|benchmarks/measured )({'|'.join(parts)}) ([a-z-]+)", manual)
    assert len(named) > 20
    assert [(subject, part) for subject, part in named if part not in parts[subject]] == []
