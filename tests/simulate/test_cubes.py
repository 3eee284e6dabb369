"""Views of cubes, against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skyscat import InputError
from skyscat.simulate.cubes import column_sky, cumulative_sums, ppv_cube, shell_sky, slices
from skyscat.sphere import healpix

CUBE = np.random.default_rng(0).lognormal(size=(6, 8, 10))
SPEED = np.random.default_rng(1).normal(size=CUBE.shape)
RAYS = healpix.vectors(4, np.arange(192))
Z, Y, X = np.indices((32, 32, 32))
RAMP = 2.0 * X - 3 * Y + 5 * Z  # trilinear interpolation is exact on it
SLOPE, CENTRE = np.array([2, -3, 5]), np.array([15.3, 16.1, 14.8])


def test_slices_and_sums_along_each_axis():
    assert_array_equal(slices(CUBE, "x", step=3)[2], CUBE[:, :, 6])
    assert_array_equal(slices(CUBE, "y")[5], CUBE[:, 5])
    assert_array_equal(slices(CUBE), CUBE)
    assert not np.shares_memory(slices(CUBE), CUBE)
    assert_allclose(cumulative_sums(CUBE, "x", step=3)[2], CUBE[:, :, :7].sum(axis=2))


def test_sums_of_half_precision_cubes_do_not_round():
    assert cumulative_sums(np.ones((3000, 1, 1), np.float16))[-1] == 3000


@pytest.mark.parametrize("width", [0, 0.4])
def test_spectra_keep_the_column_and_its_mean_velocity(width):
    spectra = ppv_cube(CUBE, SPEED, "y", channels=141, limits=np.array([-7, 7]), thermal_width=width)
    velocity = np.linspace(-7, 7, 141)[:, None, None]
    assert_allclose(spectra.sum(axis=0), CUBE.sum(axis=1))
    assert_allclose((spectra * velocity).sum(axis=0), (CUBE * SPEED).sum(axis=1), atol=1e-9)
    assert_allclose(ppv_cube(CUBE, SPEED).sum(axis=0), CUBE.sum(axis=2))


@pytest.mark.parametrize("centre", [0.0, 2.5])
def test_a_thermal_line_is_gaussian_even_if_centred_outside_the_channels(centre):
    one = np.ones((1, 1, 1))
    line = ppv_cube(one, centre * one, channels=41, limits=(-2, 2), thermal_width=0.5)[:, 0, 0]
    expected = 0.1 * np.exp(-2 * (np.linspace(-2, 2, 41) - centre) ** 2) / np.sqrt(np.pi / 2)
    assert_allclose(line, expected, atol=2e-5)


def test_gas_outside_the_channels_is_lost():
    assert not ppv_cube(CUBE, SPEED + 100, limits=(-1, 1)).any()


def test_a_shell_reads_the_cube_in_each_direction():
    assert_allclose(shell_sky(RAMP, 4, 9, centre=CENTRE).values, (CENTRE + 9 * RAYS) @ SLOPE)
    turn = np.array([[0, 0, 1], [1, 0, 0], [0, 1, 0]])  # the pole looks along x
    turned = shell_sky(RAMP, 4, 9, centre=CENTRE, rotation=turn)
    assert_allclose(turned.values, (CENTRE + 9 * RAYS[:, [2, 0, 1]]) @ SLOPE)


def test_a_shell_wraps_round_the_box():
    tiled = shell_sky(np.tile(CUBE, (7, 7, 7)), 4, 13, centre=(31.5, 26, 18.25))
    assert_allclose(shell_sky(CUBE, 4, 13, centre=(1.5, 2, 0.25)).values, tiled.values)


def test_a_column_is_the_integral_along_the_ray():
    expected = (9.2 - 2) * CENTRE @ SLOPE + (9.2**2 - 2**2) / 2 * RAYS @ SLOPE
    assert_allclose(column_sky(RAMP, 4, 9.2, inner=2, centre=CENTRE).values, expected)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: slices(CUBE[0]), "three axes"),
        (lambda: slices(CUBE, 0), "z, y, x"),
        (lambda: cumulative_sums(CUBE, step=0), "step"),
        (lambda: ppv_cube(CUBE, SPEED[1:]), "one shape"),
        (lambda: ppv_cube(CUBE, 0 * SPEED), "span"),
        (lambda: ppv_cube(CUBE, SPEED, thermal_width=-1), "thermal_width"),
        (lambda: shell_sky(CUBE, 3, 2), "power of two"),
        (lambda: shell_sky(CUBE, 4, 0), "radius"),
        (lambda: shell_sky(CUBE, 4, 2, centre=(1, 2)), "centre"),
        (lambda: shell_sky(CUBE, 4, 2, rotation=np.ones((3, 3))), "rotation"),
        (lambda: column_sky(CUBE, 4, 2, inner=3), "inner"),
    ],
)
def test_bad_calls(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
