"""Dividing the power out of the statistics."""

import numpy as np

from skyscat._typing import Array
from skyscat.covariance import axes
from skyscat.tensors import is_tensor, like, namespace


def divided(name: str, statistic: Array, power: Array) -> Array:
    """Normalise one statistic by the power ``[..., j, l]``; see `Coefficients.normalized`."""
    if name == "S0":
        return statistic
    statistic, power = like(statistic, power), like(power, statistic)
    xp = namespace(statistic)
    if not is_tensor(statistic) or not (statistic.requires_grad or power.requires_grad):
        return statistic / _divisor(name, abs(power))
    # A NaN in a product would spoil the gradient of its other factor, even if the loss ignores it.
    known = abs(power) > 0
    if known.all() and not xp.isnan(statistic).any():
        return statistic / _divisor(name, abs(power))
    valid = (_divisor(name, known.double()) > 0) & ~xp.isnan(statistic)
    return xp.where(
        valid, xp.where(valid, statistic, 0) / _divisor(name, abs(xp.where(known, power, 1))), np.nan
    )


def _divisor(name: str, power: Array) -> Array:
    if name == "S2":
        return power
    root, scales = power**0.5, power.shape[-2]
    if name == "S1":
        return root
    if name == "S4":
        _, j2, j1 = axes.triples(scales).T.copy()
        return root[..., j2, :, None, None] * root[..., j1, None, :, None]
    j3, j2 = axes.pairs(scales).T.copy()
    return root[..., j2, :, None] * root[..., j3, None, :]
