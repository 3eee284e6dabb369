"""Compressing a statistic's orientation axes, which are its last `count` axes, and dividing out its power."""

from types import EllipsisType

import numpy as np

from skyscat.arrays import Array, is_tensor, like, namespace
from skyscat.scattering import axes


def _shifted(array: Array, count: int, sign: int) -> Array:
    """Give ``out[l, d, ...] = array[l, d + sign l, ...]``, cyclically."""
    first, *others = np.ix_(*map(np.arange, array.shape[-count:]))
    shifted = [(offset + sign * first) % first.size for offset in others]
    index: tuple[EllipsisType | Array, ...] = (..., first, *shifted)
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


def divided(name: str, statistic: Array, first: Array, second: Array) -> Array:
    """Normalise one statistic by the powers ``[..., j, l]`` of its two fields."""
    if name == "S0":
        return statistic
    statistic = like(statistic, first)
    first, second = abs(like(first, statistic)), abs(like(second, statistic))
    if not is_tensor(statistic) or not (statistic.requires_grad or first.requires_grad):
        return statistic / _divisor(name, first, second)
    # A NaN in a product would spoil the gradient of its other factor, even if the loss ignores it.
    xp = namespace(statistic)
    known = (first > 0) & (second > 0)
    if known.all() and not xp.isnan(statistic).any():
        return statistic / _divisor(name, first, second)
    valid = (_divisor(name, known.double(), known.double()) > 0) & ~xp.isnan(statistic)
    divisor = _divisor(name, xp.where(known, first, 1), xp.where(known, second, 1))
    return xp.where(valid, xp.where(valid, statistic, 0) / divisor, np.nan)


def _divisor(name: str, first: Array, second: Array) -> Array:
    """Multiply the root powers of a statistic's two factors, as `layout` pairs the fields x and y."""
    x, y = first**0.5, second**0.5
    if name == "S1":
        return (x * y) ** 0.5
    if name == "S2":
        return x * y
    if name == "S4":
        _, j2, j1 = axes.triples(x.shape[-2]).T.copy()
        return y[..., j2, :, None, None] * x[..., j1, None, :, None]
    j3, j2 = axes.pairs(x.shape[-2]).T.copy()
    filtered, modulated = (x, y) if name == "S3" else (y, x)
    return modulated[..., j2, :, None] * filtered[..., j3, None, :]
