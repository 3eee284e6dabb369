"""Morlet wavelets, written directly in Fourier space."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from skyscat.arrays import Array, Shape
from skyscat.baselines.filtering import Bank, bank_of, frequencies

# The wavelets are those of kymatio and pywst, so that the coefficients can be compared with theirs.
SIGMA = 0.8  # the envelope along the wave, in pixels, at the finest scale
WAVENUMBER = 3 * np.pi / 4
_REACH = 5.5  # in deviations of the spectrum, beyond which it is under 3e-7 of its peak
# pywst cuts a wavelet off two boxes from its centre. That shows only if it is as wide as the box.
_TURNS = 2
_UNCUT = 4.9  # deviations of the envelope, beyond which the cut changes coefficients by about 1e-6


def angles(orientations: int) -> Array:
    """Give the direction of each wave in radians, from the first axis towards the second."""
    return (orientations // 2 - 1 - np.arange(orientations)) * np.pi / orientations


def _aliases(size: int, extent: int, centre: float, reach: float) -> Iterator[tuple[slice, Array]]:
    """Give each run of a band's frequencies that aliases near `centre`, and its distances from it."""
    k = 2 * np.pi * frequencies(extent) / size
    reach += 2 * np.pi / size
    turns = math.ceil((abs(centre) + reach) / (2 * np.pi))
    for turn in range(-turns, turns + 1):
        distance = k + 2 * np.pi * turn - centre
        if len(near := np.flatnonzero(abs(distance) <= reach)):
            yield slice(near[0], near[-1] + 1), distance[near]


def _gabor(box: Shape, extent: Shape, sigma: float, slant: float, angle: float, wavenumber: float) -> Array:
    """Give the spectrum of a wave under a Gaussian, as sampled on pixels and wrapped round the box."""
    cos, sin = math.cos(angle), math.sin(angle)
    runs = [
        _aliases(size, count, wavenumber * along, _REACH / sigma * math.hypot(along, slant * across))
        for size, count, along, across in zip(box, extent, (cos, sin), (sin, cos), strict=True)
    ]
    spectrum = np.zeros(extent)
    for (rows, ky), (columns, kx) in itertools.product(*runs):
        along, across = np.add.outer(cos * ky, sin * kx), np.add.outer(-sin * ky, cos * kx) / slant
        spectrum[rows, columns] += np.exp((-0.5 * sigma**2 * (along**2 + across**2)).clip(-50))
    return spectrum


def _cut_morlet(box: Shape, sigma: float, slant: float, angle: float, wavenumber: float) -> Array:
    """Give the spectrum of a wavelet that is cut off `_TURNS` boxes from its centre, and wrapped round."""
    cos, sin = math.cos(angle), math.sin(angle)
    wave, envelope = np.zeros(box, complex), np.zeros(box)
    for turns in itertools.product(range(-_TURNS, _TURNS), repeat=2):
        y, x = np.ix_(*(np.arange(n) + turn * n for n, turn in zip(box, turns, strict=True)))
        tile = np.exp(((cos * y + sin * x) ** 2 + (slant * (cos * x - sin * y)) ** 2) / (-2 * sigma**2))
        envelope += tile
        wave += tile * (np.exp(1j * wavenumber * cos * y) * np.exp(1j * wavenumber * sin * x))
    wavelet = (wave - wave.sum() / envelope.sum() * envelope) * slant / (2 * np.pi * sigma**2)
    return np.fft.fftshift(np.fft.fft2(wavelet).real)


def _morlet(box: Shape, sigma: float, slant: float, angle: float, wavenumber: float) -> Array:
    """Give the spectrum of a wavelet of zero mean, cropped to the frequencies that any angle reaches."""
    if _TURNS * min(box) < _UNCUT * sigma / min(slant, 1):
        spectrum = _cut_morlet(box, sigma, slant, angle, wavenumber)
    else:
        highest = wavenumber + _REACH / sigma * max(slant, 1)
        extent = tuple(min(2 * math.ceil(highest * n / (2 * np.pi)) + 3, n) for n in box)
        wave, envelope = (_gabor(box, extent, sigma, slant, angle, k) for k in (wavenumber, 0))
        origin = extent[0] // 2, extent[1] // 2
        spectrum = wave - wave[origin] / envelope[origin] * envelope
    spectrum[len(spectrum) // 2, spectrum.shape[1] // 2] = 0
    return spectrum.astype(np.float32)


@functools.lru_cache(maxsize=3)
def wavelets(box: Shape, scales: int, orientations: int) -> list[Bank]:
    """Give the wavelets of each scale."""
    return [
        bank_of(
            np.array(
                [
                    _morlet(box, SIGMA * size, 4 / orientations, angle, WAVENUMBER / size)
                    for angle in angles(orientations)
                ]
            )
        )
        for size in 2.0 ** np.arange(scales)
    ]
