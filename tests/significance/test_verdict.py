"""The verdict of a null test: its consistency, the asymmetry, and spots."""

import csv

import healpy
import numpy as np
import pytest

import skyscat
from skyscat import ScatCov, SkyMap, Spin2, null_test
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.significance import whitened
from skyscat.significance.verdict import verdict_on
from skyscat.simulate import gaussian_sky

DIRECTIONS = np.array(healpy.pix2vec(32, np.arange(12288), nest=True))
AXIS = healpy.ang2vec(130, -35, lonlat=True)
MODULATION = 1 + 0.25 * AXIS @ DIRECTIONS
SOUTH = SkyMap(1.0 * (DIRECTIONS[2] < 0.2), nest=True)


def off_axis(test):
    return np.degrees(np.arccos(healpy.ang2vec(*test.asymmetry.direction, lonlat=True) @ AXIS))


@pytest.fixture(scope="module")
def measured():
    """Sixty white skies, of which every fourth has a weak flaw of one of three kinds."""
    random, scat, skies = np.random.default_rng(0), ScatCov(amplitude=True), []
    height = healpy.pix2vec(16, np.arange(3072), nest=True)[2]
    for index in range(60):
        x = random.normal(size=3072)
        flaws = {0: 0.03 * x**2, 4: 0.1 * height * x, 8: 6.0 * (np.arange(3072) == 40 * index)}
        field = Field.of(Grid.sphere(16), x + flaws.get(index % 12, 0))
        features = {"whole": scat.describe(field).values, "cells": scat.describe(field, 1).values}
        skies.append(features | whitened.measured(field, 1))
    return field, scat, skies


@pytest.mark.parametrize("count", [5, 19, 20, 41])
@pytest.mark.parametrize("tied", [False, True])
def test_no_part_of_a_verdict_contradicts_the_whole(measured, count, tied):
    field, scat, skies = measured
    skies = skies[: count - tied] + skies[:tied]
    rejected = 0
    for first in range(count):
        test = verdict_on(skies[first:] + skies[:first], field, scat, 1, floors=None)
        features, cells = test.features["p_value"], test.where.values
        assert test.p_value <= min(features.min(), cells.min(), test.asymmetry.corrected_p_value)
        np.testing.assert_array_equal(features <= 0.05, test.features["deviation"].abs() > test.threshold)
        np.testing.assert_array_equal(cells <= 0.05, test.cell_deviations.values > test.cell_threshold)
        assert (test.p_value <= 0.05) == bool(test.grounds) == ("rests on" in test.summary())
        rejected += test.p_value <= 0.05
    assert rejected <= count // 20 if tied else rejected == count // 20


@pytest.mark.parametrize("descriptor", [None, ScatCov(), skyscat.Peaks()])
def test_a_modulation_is_recovered_from_one_side_of_the_sky(descriptor):
    sky = SkyMap(gaussian_sky(32, slope=2, seed=1).values, nest=True)
    sky = sky.with_values((sky.values - sky.values.mean()) * MODULATION)
    test = null_test(sky, mask=SOUTH, descriptor=descriptor, cells=1, draws=19)
    assert test.p_value == test.asymmetry.p_value == 0.05 and "the asymmetry" in test.grounds
    assert test.asymmetry.amplitude == pytest.approx(0.25, abs=0.05) and off_axis(test) < 15


def test_the_modulated_channel_is_named_and_saved(tmp_path):
    def sky(seed, modulation=1):
        t, q, u = np.random.default_rng(seed).normal(size=(3, 12288))
        return {"T": SkyMap(t, nest=True), "P": Spin2(*(SkyMap(x * modulation, nest=True) for x in (q, u)))}

    with pytest.warns(UserWarning, match="use 19 or more"):
        test = null_test(
            sky(0, MODULATION), [sky(seed) for seed in range(1, 6)], descriptor=ScatCov(), cells=1
        )
    assert test.asymmetry.channel == "P" and off_axis(test) < 8
    assert "too few" in test.summary() and test.plot(tmp_path / "few.png")
    test.save(tmp_path / "test.csv")
    with open(tmp_path / "test.csv") as file:
        overall = next(csv.DictReader(file))
    assert float(overall["asymmetry_amplitude"]) == pytest.approx(0.25, abs=0.025)
    assert float(overall["asymmetry_lat"]) == pytest.approx(test.asymmetry.direction[1], rel=1e-4)


def test_a_cold_spot_shows_in_its_cell():
    sky = gaussian_sky(32, slope=2, seed=2)
    centre = np.array(healpy.pix2vec(2, 39, nest=True))
    spot = np.exp(-0.5 * (np.arccos(centre @ DIRECTIONS) / np.radians(4)) ** 2)
    test = null_test(sky.with_values(sky.values - 6 * sky.values.std() * spot), mask=SOUTH, cells=2, draws=39)
    assert np.flatnonzero(test.where.values <= 0.05).tolist() == [39]


@pytest.mark.parametrize("descriptor", [ScatCov(amplitude=True), skyscat.Moments()])
def test_the_odd_features_are_those_that_change_sign_with_the_field(descriptor):
    grid, sky = Grid.sphere(16), skyscat.simulate.lognormal_sky(16, seed=0).values
    plus, minus = (descriptor.describe(Field.of(grid, sign * (sky - sky.mean()))).values for sign in (1, -1))
    table, flips = descriptor.table(grid), np.isclose(plus, -minus, rtol=1e-3, atol=0)
    judged = np.isfinite(plus) & (table.formulas != "texture")  # which mixes both kinds
    np.testing.assert_array_equal(table.odd[judged], flips[judged])
