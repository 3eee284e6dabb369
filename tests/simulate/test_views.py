"""From a catalogue of cubes to one of skies."""

import csv

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

import skyscat
from skyscat import InputError
from skyscat.cli import main
from skyscat.simulate import shell_sky, write_views
from skyscat.sphere import healpix


@pytest.fixture
def cubes(tmp_path):
    """Two uniform cubes, whose columns are their densities times the distance."""
    for density in (2, 3):
        np.savez(
            tmp_path / f"{density}.npz", a=np.zeros((8, 8, 8)), density=np.full((8, 8, 8), density, "f2")
        )
    (tmp_path / "cubes.csv").write_text("path;label;group;Mach\n2.npz;-1 2;early;-1e-3\n\n3.npz;fast;;4\n")
    return tmp_path / "cubes.csv"


def test_a_shell_is_scipys_periodic_interpolation():
    cube, centre = np.random.default_rng(0).normal(size=(5, 6, 7)), np.array([-3.2, 1.5, 9.0])
    points = (centre + 8 * healpix.vectors(4, np.arange(192))).T[::-1]
    expected = map_coordinates(cube, points, order=1, mode="grid-wrap")
    np.testing.assert_allclose(shell_sky(cube, 4, 8, centre=centre).values, expected, atol=1e-12)


def test_columns_fill_the_range_and_keep_what_the_catalogue_says(cubes, tmp_path):
    options = "--view", "column", "--distance", "2:8", "-n", "6"
    assert not main(["simulate", "--cubes", str(cubes), *options, "-o", str(tmp_path / "skies")])
    rows = list(csv.DictReader((tmp_path / "skies/catalog.csv").read_text().splitlines()))
    kept = [("-1 2", "early", "-1e-3")] * 6 + [("fast", "cube 1", "4")] * 6
    assert [(row["label"], row["group"], row["Mach"]) for row in rows] == kept
    distances = np.array([float(row["distance"]) for row in rows])
    assert np.histogram(distances, np.geomspace(2, 8, 4))[0].min() >= 2 and np.ptp(distances) < 6
    skies = [skyscat.read_map(tmp_path / "skies" / row["path"]) for row in rows]
    assert skies[0].nside == 4
    np.testing.assert_allclose([sky.values.mean() for sky in skies], distances * np.repeat([2, 3], 6), 1e-5)


def test_more_skies_extend_a_set_and_another_seed_does_not(cubes, tmp_path):
    np.savez(tmp_path / "2.npz", density=np.random.default_rng(0).random((8, 8, 8)))
    sets = (write_views(tmp_path / f"{n}{s}", cubes, count=n, seed=s) for n, s in ((1, 0), (2, 0), (1, 1)))
    first, same, other = (skyscat.read_map(skyscat.read_catalog(path).paths[0]).values for path in sets)
    assert (first == same).all() and (first != other).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"distance": (5, 2)}, "low to high"), ({"view": "slab"}, "shell"), ({"field": "b"}, "no array b")],
)
def test_bad_choices_are_refused(cubes, tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        write_views(tmp_path / "skies", cubes, **options)


def test_a_missing_cube_leaves_no_sky(cubes, tmp_path):
    (tmp_path / "3.npz").unlink()
    with pytest.raises(InputError, match=r"3\.npz"):
        write_views(tmp_path / "skies", cubes, count=1)
    assert not (tmp_path / "skies").exists()


def test_a_cube_listed_twice_is_one_group_and_keeps_its_own_distance(cubes, tmp_path):
    cubes.write_text("path,distance\n2.npz,400\n3.npz,500\n./2.npz,600\n")  # it needs no label
    listed = write_views(tmp_path / "skies", cubes, count=1, distance=3)
    rows = csv.DictReader(listed.read_text().splitlines())
    found = [(row["group"], row["cube distance"], row["distance"]) for row in rows]
    assert found == [("cube 0", "400", "3.0"), ("cube 1", "500", "3.0"), ("cube 0", "600", "3.0")]


@pytest.mark.parametrize("unit", [1e-50, 1e45])
def test_a_cube_in_any_unit_keeps_its_values(cubes, tmp_path, unit):
    np.savez(tmp_path / "2.npz", density=np.full((8, 8, 8), unit))
    listed = skyscat.read_catalog(write_views(tmp_path / "skies", cubes, count=1))
    np.testing.assert_allclose(skyscat.read_map(listed.paths[0]).values, unit)
