"""Compressing a statistic's orientation axes, which are its last `count` axes, and dividing out its power."""

from typing import Any

import numpy as np

from skyscat.arrays import Array, is_tensor, like, namespace
from skyscat.covariance import axes


def _shifted(array: Array, count: int, sign: int) -> Array:
    """Give ``out[l, d, ...] = array[l, d + sign l, ...]``, cyclically."""
    first, *others = np.ix_(*map(np.arange, array.shape[-count:]))
    index: Any = (..., first, *((d + sign * first) % first.size for d in others))
    return array[index]


def isotropic(array: Array, count: int, *, repeat: bool) -> Array:
    """Average over the first orientation, at fixed offsets of the others from it."""
    mean = _shifted(array, count, 1).mean(axis=-count, keepdims=repeat)
    return _shifted(namespace(mean).broadcast_to(mean, array.shape), count, -1) if repeat else mean


def harmonic_names(nharm: int, imaginary: bool) -> tuple[str, ...]:
    """Name the outputs of `harmonics`."""
    waves = ("cos", "sin") if imaginary else ("cos",)
    return ("mean", *(f"{wave}{k}" for k in range(1, nharm + 1) for wave in waves))


def harmonics(array: Array, count: int, nharm: int, imaginary: bool) -> Array:
    """Replace the first orientation by a last axis: its mean, then sums with cosines and sines."""
    size = array.shape[-1]
    phase = 2 * np.pi * np.arange(size) / size
    waves = (np.cos, np.sin) if imaginary else (np.cos,)
    basis = [np.full(size, 1 / size), *(wave(k * phase) for k in range(1, nharm + 1) for wave in waves)]
    xp = namespace(array)
    matrix = xp.asarray(np.transpose(basis), dtype=array.dtype, device=array.device)
    return xp.moveaxis(_shifted(array, count, 1), -count, -1) @ matrix


def amplitudes(compressed: Array) -> Array:
    """Give the mean and the amplitude of each harmonic, of the real part.

    Imaginary parts change sign when an orientation wraps, so they have no invariant amplitude.
    """
    real = compressed.real
    return namespace(real).concatenate([real[..., :1], abs(real[..., 1::2] + 1j * real[..., 2::2])], axis=-1)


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
