"""The default features."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from learn.populations import ONE, skies

from skyscat import ScatCov, SkyMap
from skyscat.maps.grid import Grid
from skyscat.scattering.features import feature_table
from skyscat.scattering.settings import Settings
from skyscat.simulate import gaussian_sky
from skyscat.sphere import healpix

SCAT = ScatCov(dtype="float64")


@pytest.mark.parametrize("orientations", [1, 4, 8])
def test_they_number_in_the_hundreds_at_nside_2048(orientations):
    names = feature_table(Settings("healpix", (healpix.count(2048),), orientations, 12, "uniform", 3)).names
    assert 100 < len(set(names)) == len(names) < 400


@given(exponent=st.integers(-25, 25), offset=st.floats(-1e3, 1e3))
def test_they_ignore_units_and_zero_level(exponent, offset):
    sky = skies(ONE, 1)[0][0]
    changed = sky.with_values((sky.values + offset) * 10.0**exponent)
    np.testing.assert_allclose(SCAT.transform(changed), SCAT.transform(sky), atol=1e-7)


def turned(sky, turn):
    directions = healpix.vectors(sky.nside, np.arange(len(sky.values)))
    return sky.with_values(sky.values[healpix.containing(sky.nside, directions @ np.transpose(turn))])


@pytest.mark.parametrize("turn", [[[0, -1, 0], [1, 0, 0], [0, 0, 1]], np.diag([1, -1, -1])])
def test_they_ignore_the_turns_that_keep_the_grid(turn):
    sky = skies(ONE, 1)[0][0]
    np.testing.assert_allclose(SCAT.transform(turned(sky, turn)), SCAT.transform(sky), atol=1e-6)


def test_they_ignore_a_quarter_turn_of_an_image():
    image = np.exp(np.random.default_rng(0).normal(size=(64, 64)).cumsum(axis=0) / 8)
    scat = ScatCov("2d", dtype="float64")
    np.testing.assert_allclose(scat.transform(np.rot90(image)), scat.transform(image), atol=1e-9)


def test_sparsity_of_a_gaussian_sky_is_near_that_of_a_rayleigh_modulus():
    c, values = SCAT.features(gaussian_sky(64, slope=1.0, seed=0))
    features = dict(zip(feature_table(c.settings).names, values, strict=True))
    assert np.log(4 / np.pi) - 0.01 < features["sparsity[0,0]"] < np.log(4 / np.pi) + 0.03


def test_a_constant_sky_has_none():
    assert np.isnan(SCAT.features(SkyMap(np.ones(3072), nest=True))[1]).all()


@pytest.mark.parametrize("nside", [16, 256])  # the larger is summed in several blocks
def test_the_variance_and_skewness_are_those_of_the_weighted_pixels(nside):
    random = np.random.default_rng(nside)
    height = healpix.vectors(nside, np.arange(healpix.count(nside)))[:, 2]
    values, weights = 1e3 + 3 * height + random.exponential(size=len(height)), (height > -0.5) * (2 + height)
    sky = SkyMap(np.where(weights > 0, values, 1e9), nest=True)
    centred = values - np.average(values, weights=weights)
    second, third = (np.average(centred**order, weights=weights) for order in (2, 3))
    scat = ScatCov(scales=2, amplitude=True)
    for field, spins, label in ((sky, None, ""), ({"a": sky}, {"a": 0}, "(a)")):
        names = scat.table(Grid.sphere(nside), spins=spins).names
        found = dict(zip(names, scat.features(field, mask=SkyMap(weights, nest=True))[1], strict=True))
        assert found[f"variance{label}"] + found[f"amplitude{label}[0,0]"] == pytest.approx(np.log(second))
        assert np.sinh(found[f"skewness{label}"]) == pytest.approx(third / second**1.5, rel=1e-5)


@pytest.mark.parametrize("cells", [None, 2])
@pytest.mark.parametrize("channels", ["all", "cross"])
@pytest.mark.parametrize(("count", "spin"), [(5, 0), (12, 0), (4, 2)])
@pytest.mark.filterwarnings("ignore:with so many channels")
def test_any_number_of_channels_keep_their_non_gaussian_features(count, spin, channels, cells):
    grid, spins = Grid.sphere(256), {f"bin{number}": spin for number in range(count)}
    table = ScatCov(channels=channels).table(grid, cells, spins)
    every_scale = set(range(len(table.wavelengths)))
    for a, b in {row.pair for row in table.rows}:
        own = [row for row in table.rows if row.pair == (a, b)]
        if a == b or channels == "cross" or count * (1 + bool(spin)) <= 5:
            assert {row.finest for row in own if not row.quadratic} == every_scale
        if a == b:
            assert {row.finest for row in own if row.formula == "S4"} == every_scale
