"""The weights of the two wavelets on the sphere.

Both sample one Morlet kernel on a square of nodes one pixel apart, turned to each orientation.
They differ in the direction from which angles are measured and in how nodes are read from pixels.
"""

import functools
from typing import Any

import numpy as np

from skyscat._typing import Array
from skyscat.geometry.kriging import kriged, reference
from skyscat.geometry.rings import Rings
from skyscat.geometry.wavenumbers import WAVENUMBERS
from skyscat.kernels.runtime import helper, jobs, kernel, run
from skyscat.kernels.tables import padded_outputs

DECAY = {3: 1.0, 5: 0.5}  # of the Morlet's envelope, by kernel size

_MOST_TAPS = {3: 32, 5: 64}
_BLOCK = 64  # stencils in one job


def morlet(size: int) -> Array:
    """Give the kernel ``[u, v]``, centred: zero-sum, with moduli that sum to one."""
    u, v = np.indices((size, size)) - size // 2
    values = np.exp(-DECAY[size] * (u**2 + v**2) + 1j * WAVENUMBERS["healpix", size] * u)
    values -= values.mean()
    return np.asarray(values / np.abs(values).sum())


@functools.cache
def _reference(size: int) -> tuple[int, Array, Array]:
    return reference(morlet(size))


def reach(size: int) -> int:
    """Count the rings, and the pixels along a ring, that a stencil spans to either side, at most."""
    return size + 2


def wavelet_weights(
    rings: Rings, ring: Array, place: Array, wavelet: str, size: int, filters: int, dtype: str
) -> tuple[Array, Array, Array]:
    """Give the lengths, RING pixels ``[kind, tap]`` and weights of the stencils of some pixels."""
    length = np.zeros(len(ring), np.int32)
    taps = np.repeat((rings.start[ring] + place).astype(np.int32)[:, None], _MOST_TAPS[size], axis=1)
    weights = np.zeros((*taps.shape, padded_outputs(filters)), dtype)
    longitude = rings.origin[ring] + 2 * np.pi * place / rings.size[ring]
    args = rings, ring, longitude, morlet(size), filters, reach(size), (length, taps, weights)
    if wavelet == "uniform":
        run(kriged, *args, *_reference(size), work=20_000 * len(ring))
    else:
        run(_bilinear, *args, work=10_000 * len(ring))
    return length, taps[:, : length.max()], weights[:, : length.max()]


@helper
def _add_tap(stencil: Any, row: int, k: int, pixel: int, share: float, value: complex) -> None:
    """Add `share` of a node's `value` to filter k at `pixel`."""
    length, taps, weights = stencil
    if share < 1e-9:
        return
    tap = 0
    while tap < length[row] and taps[row, tap] != pixel:
        tap += 1
    if tap == taps.shape[1]:
        raise RuntimeError("a stencil has too many taps")
    taps[row, tap], length[row] = pixel, max(length[row], tap + 1)
    weights[row, tap, 2 * k] += share * value.real
    weights[row, tap, 2 * k + 1] += share * value.imag


@kernel
def _bilinear(
    counter: Array,
    rings: Rings,
    ring_of: Array,
    longitude: Array,
    nodes: Array,
    filters: int,
    span: int,
    stencil: Any,
) -> None:
    """Foscat's wavelet: angles turn with longitude, and nodes are read as healpy interpolates."""
    _, resolution, start, size, colatitude, origin, _ = rings
    last, half = len(start) - 1, len(nodes) // 2
    for job in jobs(counter, len(ring_of) // _BLOCK + 1):
        for row in range(job * _BLOCK, min((job + 1) * _BLOCK, len(ring_of))):
            centre, phi = ring_of[row], longitude[row]
            sin, cos = np.sin(colatitude[centre]), np.cos(colatitude[centre])
            hemisphere = 1 if 2 * centre <= last else -1
            for k in range(filters):
                turn = np.exp(1j * hemisphere * (k * np.pi / filters - phi))
                for node in range(nodes.size):
                    u, v = node // len(nodes) - half, node % len(nodes) - half
                    radius = np.sqrt(u * u + v * v)
                    step = turn * complex(u, v) * (np.sin(radius * resolution) / max(radius, 1.0))
                    up = np.cos(radius * resolution)
                    x, z = up * sin + step.real * cos, up * cos - step.real * sin
                    theta = np.arctan2(np.sqrt(x * x + step.imag**2), z)
                    azimuth = phi + np.arctan2(step.imag, x)

                    below = max(centre - span, 0)
                    while below <= last and colatitude[below] < theta:
                        below += 1
                    north = colatitude[below - 1] if below else 0.0
                    south = colatitude[below] if below <= last else np.pi
                    descent, value = (theta - north) / (south - north), nodes[u + half, v + half]
                    for ring, share in ((below - 1, 1 - descent), (below, descent)):
                        if ring < 0 or ring > last:  # a pole is the mean of its four pixels
                            for i in range(4):
                                pixel = start[0 if ring < 0 else last] + i
                                _add_tap(stencil, row, k, pixel, share / 4, value)
                            continue
                        along = (azimuth - origin[ring]) * size[ring] / (2 * np.pi)
                        west = int(np.floor(along))
                        for i in range(west, west + 2):
                            pixel = start[ring] + i % size[ring]
                            _add_tap(stencil, row, k, pixel, share * (1 - abs(along - i)), value)
