import numpy as np
import pytest
import torch
from fields import skewed

from skyscat import Distance, InputError, ScatCov

SCAT = ScatCov(nest=True, scales=2)
X, Y = skewed((2, 3072))
NORTH = np.arange(3072) < 1536


def test_it_is_zero_at_the_target_and_free_of_units():
    assert Distance(SCAT(X))(SCAT(X)) == 0 == Distance(SCAT(X, Y))(SCAT(X, Y))
    np.testing.assert_allclose(Distance(SCAT(1e-9 * X))(SCAT(1e-9 * Y)), Distance(SCAT(X))(SCAT(Y)), 1e-4)


def test_only_the_chosen_statistic_counts_and_s2_has_a_closed_form():
    distance = Distance(SCAT(X).iso_mean(repeat=True), weights={"S1": 0, "S3": 0, "S4": 0})
    # Each scale's S2 and its mean are 3 times too large, and the second has a quarter of the pixels.
    np.testing.assert_allclose(distance(SCAT(2 * X).iso_mean(repeat=True)), 2 * 3**2 * (1 + 0.5), rtol=1e-5)


def test_regions_are_compared_one_by_one_with_their_weights():
    masks = np.array([NORTH, ~NORTH])
    each = [Distance(SCAT(X, mask=mask))(SCAT(Y, mask=mask)) for mask in masks]
    found = Distance(SCAT(X, mask=masks), weights=[3, 1])(SCAT(Y, mask=masks))
    np.testing.assert_allclose(found, (3 * each[0] + each[1]) / 2, rtol=0.02)


def test_cells_tell_where_the_power_is_and_empty_ones_are_left_out():
    here, there = X * (1 + 2 * NORTH), X * (3 - 2 * NORTH)
    assert Distance(SCAT(here, cells=1))(SCAT(there, cells=1)) > 100 * Distance(SCAT(here))(SCAT(there))
    field = torch.tensor(Y, requires_grad=True)
    Distance(SCAT(X, mask=np.arange(3072) < 1024, cells=1))(SCAT(field, cells=1)).backward()
    assert (
        field.grad.isfinite().all() and field.grad[:1024].abs().mean() > 10 * field.grad[2048:].abs().mean()
    )


def test_the_targets_gradient_is_that_of_finite_differences():
    target, step = torch.tensor(X, requires_grad=True), 1e-2 * np.random.default_rng(1).normal(size=3072)
    Distance(SCAT(target))(SCAT(Y)).backward()
    ahead, behind = (Distance(SCAT(X + sign * step))(SCAT(Y)) for sign in (1, -1))
    np.testing.assert_allclose(target.grad.numpy() @ step, (ahead - behind) / 2, rtol=1e-2)


def test_coefficients_of_another_kind_are_refused():
    c = SCAT(X)
    for other in c.normalized(), c.iso_mean(), c.fft_ang(1), SCAT(X, Y), SCAT(X, cells=1):
        with pytest.raises(InputError, match="raw|cross|cells"):
            Distance(c)(other)
    with pytest.raises(InputError, match="cross"):
        Distance(SCAT(X, Y))(c)
    with pytest.raises(InputError, match="power"):
        Distance(SCAT(X, Y), power=c.normalized())
    for weights in -1, [1, 2], {"S5": 1}:
        with pytest.raises(InputError, match="weights"):
            Distance(c, weights=weights)
