"""Compression of a statistic's orientation axes, which are its last `count` axes."""

from typing import Any

import numpy as np

from skyscat._typing import Array
from skyscat.tensors import namespace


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
