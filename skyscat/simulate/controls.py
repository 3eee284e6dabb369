"""Images without the structure of real ones, against which a descriptor can be tried.

A seed is anything that ``numpy.random.default_rng`` takes.
"""

import math
from typing import Any

import numpy as np

from skyscat import memory
from skyscat._typing import Array
from skyscat.errors import InputError, check_count
from skyscat.simulate.artifacts import as_images, with_beam

_WINDOW_POWER = 6


def white_noise(shape: tuple[int, ...], *, seed: Any = None) -> Array:
    """Give images ``[..., row, column]`` of independent pixels, uniform from 0 to 1."""
    if np.ndim(shape) != 1 or len(shape) < 2:
        raise InputError(f"the shape must have at least two axes, not {shape!r}")
    sizes = [check_count("each side", size, 1) for size in shape]
    memory.require(8 * math.prod(sizes), "the noise", "ask for fewer or smaller images")
    return np.random.default_rng(seed).random(sizes)


def smoothed_noise(shape: tuple[int, ...], sigma: float = 4.0, *, seed: Any = None) -> Array:
    """Give periodic `white_noise`, smoothed by a Gaussian of deviation `sigma` pixels."""
    return with_beam(white_noise(shape, seed=seed), sigma, periodic=True)


def phase_randomised_image(images: Any, *, periodic: bool = False, seed: Any = None) -> Array:
    """Give images with the same means and Fourier amplitudes, and random phases.

    An image that is not `periodic` first has its departures from the mean tapered by
    ``exp(-(r / (100 / 256 side))^6 / 2)``, so that its edges add no cross to the spectrum; the
    taper is scaled to keep the power. Missing pixels count as the mean, and stay missing.
    """
    from scipy import fft

    values = as_images(images).astype(float)
    present, shape = ~np.isnan(values), values.shape[-2:]
    counts = present.sum(axis=(-2, -1), keepdims=True)
    level = values.sum(axis=(-2, -1), where=present, keepdims=True) / counts.clip(1)
    departures = np.where(present, values - level, 0)
    if not periodic:
        rows, columns = ((np.arange(n) - (n - 1) / 2) / (n * 100 / 256) for n in shape)
        window = np.exp(-(np.hypot(rows[:, None], columns) ** _WINDOW_POWER) / 2)
        departures *= window / np.sqrt(np.mean(window**2))
    # The phases of real noise have the symmetry that keeps the result real.
    phases = np.angle(fft.rfft2(np.random.default_rng(seed).standard_normal(values.shape)))
    spectrum = abs(fft.rfft2(departures)) * np.exp(1j * phases)
    spectrum[..., 0, 0] = 0
    return np.where(present, level + fft.irfft2(spectrum, shape), np.nan)
