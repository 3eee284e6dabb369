"""The scripts of the experiments, on small cubes whose classes are known."""

import csv
import importlib
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from scipy.ndimage import gaussian_filter

from skyscat import InputError, SkyMap
from skyscat.simulate import lognormal_sky
from skyscat.sphere import healpix

# Only the first run is smooth, and drawn out along x.
RUNS = {"ms1_ma0.7": (1.0, 1.0, 3.0), "ms4_ma2.0": (0.5, 0.5, 0.5)}
TIMES = (8, 9, 10, 11, 12)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts" / "paper")
    monkeypatch.setattr("common.PLANES", 8)
    return importlib.import_module


@pytest.fixture(scope="module")
def cubes(tmp_path_factory):
    return write_cubes(tmp_path_factory.mktemp("cubes"), 16)


def write_cubes(folder, side):
    random = np.random.default_rng(0)
    for label, widths in RUNS.items():
        for time in TIMES:
            logs, speed = (
                gaussian_filter(random.normal(size=(side,) * 3), widths, mode="wrap") for _ in "dv"
            )
            np.savez(
                folder / f"{label}_t{time}.npz", density=np.exp(0.5 * logs / logs.std()), velocity_x=speed
            )
    return folder


def results(script, name, output, *arguments):
    script(name).main([*map(str, arguments), "-o", str(output)])
    assert (output / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    with open(output / f"{name}.csv") as file:
        return {row["case"]: float(row["tested"]) for row in csv.DictReader(file)}


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("mach_numbers", "slices, ScatCov"),
        ("scales", "cubes cut to 2^j, j = 3"),
        ("velocities", "density blocks, 3D WST"),
    ],
)
def test_the_runs_are_told_apart(script, cubes, tmp_path, name, case):
    assert results(script, name, tmp_path, cubes)[case] > 0.9


def test_the_runs_are_told_apart_between_gaps(script, tmp_path, tmp_path_factory):
    cubes = write_cubes(tmp_path_factory.mktemp("cubes"), 32)  # gaps leave too little of smaller slices
    found = results(script, "artifacts", tmp_path, cubes)
    assert min(found["gaps, masked, WST"], found["gaps, masked, ScatCov"]) > 0.9


def test_a_wider_beam_hides_more_and_must_be_trained_on(script, cubes, tmp_path):
    found = results(script, "beams", tmp_path, cubes)
    narrow, wide = found["beam (2, 1), WST"], found["beam (4, 1), WST"]
    assert narrow > wide > 0.5 and narrow > found["trained without a beam, tested with (2, 1), WST"] + 0.2


def test_a_direction_is_found_only_where_there_is_one(script, cubes, tmp_path):
    found = results(script, "field_direction", tmp_path, cubes)
    assert found["sub-Alfvenic, x or not"] > 0.95 and found["super-Alfvenic, three axes"] < 0.55


def test_dust_is_told_from_its_controls(script, tmp_path):
    lognormal_sky(64, slope=2.0, contrast=3.0, seed=0).save(tmp_path / "dust.fits")
    found = results(
        script, "non_gaussianity", tmp_path, tmp_path / "dust.fits", "--patches", 100, "--side", 16
    )
    assert found["RWST, LDA"] > 0.8


def test_patches_keep_off_the_plane_in_any_frame(script):
    pole = np.radians([192.85948, 27.12825])  # of the Galaxy, in right ascension and declination
    north = np.r_[np.cos(pole[0]) * np.cos(pole[1]), np.sin(pole[0]) * np.cos(pole[1]), np.sin(pole[1])]
    sine = SkyMap(healpix.vectors(64, np.arange(healpix.count(64))) @ north, nest=True, frame="icrs")
    images, _ = script("non_gaussianity").patches(sine, 100, 16, np.random.default_rng(0))
    assert 4.99 < np.degrees(np.arcsin(abs(images).min())) < 7


def test_fits_cubes_in_folders_are_read_like_archives(script, cubes, tmp_path):
    archives = script("common").find_snapshots(cubes)
    assert [s.path.stem[-2:] for s in archives if s.tested] == ["11", "12"] * 2
    for s, time in zip(archives, TIMES * 2, strict=True):
        (place := tmp_path / s.label / f"t_{time}").mkdir(parents=True)
        fits.writeto(place / f"dens_t{time}.fits.gz", s.density())
        fits.writeto(place / f"velx_t{time}.fits.gz", s.velocity())
    for archive, found in zip(archives, script("common").find_snapshots(tmp_path), strict=True):
        assert found[1:] == archive[1:]
        np.testing.assert_array_equal(
            [found.density(), found.velocity()], [archive.density(), archive.velocity()]
        )


def test_a_rehearsal_does_not_read_the_test_snapshots(script, cubes, tmp_path):
    for s in script("common").find_snapshots(cubes):
        (tmp_path / s.path.name).write_bytes(b"damaged" if s.tested else s.path.read_bytes())
    assert (
        results(script, "field_direction", tmp_path, tmp_path, "--rehearse")["sub-Alfvenic, x or not"] > 0.9
    )
    with pytest.raises(InputError, match="t11"):
        results(script, "field_direction", tmp_path, tmp_path)


def test_a_folder_without_cubes_ends_in_one_line(script, tmp_path):
    with pytest.raises(SystemExit, match="error: .* two or more runs"):
        script("common").run(lambda: script("scales").main([str(tmp_path)]))


def test_the_simulations_are_split_at_t6(script, data):
    snapshots = script("common").find_snapshots(data / "mhd")
    assert len(snapshots) == 48 and {s.path.stem[-2:] for s in snapshots if s.tested} == {"t6", "t7"}
