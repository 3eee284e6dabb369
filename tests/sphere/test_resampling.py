"""Interpolation onto a turned grid, against healpy and against closed forms."""

import healpy as hp
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from skyscat.sphere import healpix, resampling

TURNS = Rotation.from_rotvec([[0.3, -1.1, 2.0], [0.01, 0.02, 0.4], [np.pi, 0, 0]]).as_matrix()


@pytest.mark.parametrize("nside", [1, 2, 64])
@pytest.mark.parametrize("turn", TURNS)
def test_interpolation_is_healpys_between_the_first_ring_and_the_last(nside, turn):
    pixels = np.arange(12 * nside**2)
    values = np.random.default_rng(0).normal(size=len(pixels))
    theta, phi = hp.vec2ang(np.transpose(hp.pix2vec(nside, pixels, nest=True)) @ turn)
    between = np.minimum(theta, np.pi - theta) > hp.pix2ang(nside, 0)[0] - 1e-12
    expected = hp.get_interp_val(values, theta, phi, nest=True)
    for wanted in (None, pixels):
        found = resampling.interpolated(values, None, wanted, nside, turn)
        np.testing.assert_allclose(found[between], expected[between], atol=1e-9)


@pytest.mark.parametrize("turn", TURNS)
def test_a_dipole_and_a_polarised_quadrupole_are_turned_everywhere(turn):
    nside, axis = 32, np.array([0.6, 0.48, 0.64])
    directions = healpix.vectors(nside, np.arange(12 * nside**2))
    for field in (lambda axis: directions @ axis, lambda axis: (healpix.tangents(directions) @ axis) ** 2):
        found = resampling.interpolated(field(axis), None, None, nside, turn)
        assert abs(found - field(turn @ axis)).max() < 0.2 * healpix.resolution(nside)
