"""The weights of the two wavelets on the sphere.

Both sample one 3 x 3 Morlet kernel on nodes one pixel apart, turned to each orientation. They
differ in the direction from which angles are measured and in how nodes are read from pixels.
"""

from typing import Any

import numpy as np

from skyscat._typing import Array
from skyscat.geometry.rings import Rings
from skyscat.kernels.runtime import helper, jobs, kernel, run
from skyscat.kernels.tables import OUTPUTS, Stencil

NEAREST = 21  # pixels from which the uniform wavelet reads its nodes, before ties
WIDTH = 0.9  # of the Gaussian covariance that kriging assumes, in pixels
BLUR = 0.17  # variance of each node's blur, in pixels squared: that of bilinear interpolation
MAX_TAPS = 24

_NUGGET = 1e-6
_REACH = 5  # rings, and pixels along a ring, within which the nearest pixels lie
_BLOCK = 64  # stencils in one job


def morlet() -> Array:
    """Give the kernel ``[u + 1, v + 1]``: zero-sum, with moduli that sum to one."""
    u, v = np.mgrid[-1:2, -1:2]
    values = np.exp(-(u**2 + v**2) + 1j * np.pi * u / np.sqrt(2))
    values -= values.mean()
    return np.asarray(values / np.abs(values).sum())


def wavelet_stencil(rings: Rings, pixels: Array, wavelet: str, filters: int, dtype: str) -> Stencil:
    """Build the stencils of RING `pixels`, one kind each, with RING pixels for taps."""
    count = len(pixels)
    stencil = Stencil(
        taps=np.repeat(pixels.astype(np.int32)[:, None], MAX_TAPS, axis=1),
        kind=np.arange(count, dtype=np.int32),
        length=np.zeros(count, np.int32),
        weights=np.zeros((count, MAX_TAPS, -(-2 * filters // OUTPUTS) * OUTPUTS), dtype),
    )
    ring, longitude = rings.position(pixels)
    build = _kriged if wavelet == "uniform" else _bilinear
    run(build, rings, ring, longitude, morlet(), filters, stencil, work=10_000 * count)
    return stencil


@helper
def _add_tap(
    stencil: Stencil, row: int, k: int, pixel: int, share: float, value: complex
) -> None:
    """Add `share` of a node's `value` to filter k at `pixel`."""
    taps, _, length, weights = stencil
    if share < 1e-9:
        return
    tap = 0
    while tap < length[row] and taps[row, tap] != pixel:
        tap += 1
    if tap == MAX_TAPS:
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
    stencil: Stencil,
) -> None:
    """Foscat's wavelet: angles turn with longitude, and nodes are read as healpy interpolates."""
    _, resolution, start, size, colatitude, origin = rings
    last = len(start) - 1
    for job in jobs(counter, len(ring_of) // _BLOCK + 1):
        for row in range(job * _BLOCK, min((job + 1) * _BLOCK, len(ring_of))):
            centre, phi = ring_of[row], longitude[row]
            sin, cos = np.sin(colatitude[centre]), np.cos(colatitude[centre])
            hemisphere = 1 if 2 * centre <= last else -1
            for k in range(filters):
                turn = np.exp(1j * hemisphere * (k * np.pi / filters - phi))
                for node in range(9):
                    u, v = node // 3 - 1, node % 3 - 1
                    radius = np.sqrt(u * u + v * v)
                    step = turn * complex(u, v) * (np.sin(radius * resolution) / max(radius, 1.0))
                    up = np.cos(radius * resolution)
                    x, z = up * sin + step.real * cos, up * cos - step.real * sin
                    theta = np.arctan2(np.sqrt(x * x + step.imag**2), z)
                    azimuth = phi + np.arctan2(step.imag, x)

                    below = max(centre - _REACH, 0)
                    while below <= last and colatitude[below] < theta:
                        below += 1
                    north = colatitude[below - 1] if below else 0.0
                    south = colatitude[below] if below <= last else np.pi
                    descent, value = (theta - north) / (south - north), nodes[u + 1, v + 1]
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


@helper
def _nearest(rings: Rings, centre: int, phi: float, found: Array, taps: Array, place: Array) -> Any:
    """Find the nearest pixels and their places, in pixels along (e_theta, e_phi); count them.

    Pixels that tie with the last are kept, so that the stencil has the grid's symmetries. The
    antipode, which has no direction, is not. `found` is scratch space ``[candidate, 4]``.
    """
    _, resolution, start, size, colatitude, origin = rings
    sin, cos = np.sin(colatitude[centre]), np.cos(colatitude[centre])
    count = 0
    for ring in range(max(centre - _REACH, 0), min(centre + _REACH + 1, len(start))):
        ring_sin, ring_cos = np.sin(colatitude[ring]), np.cos(colatitude[ring])
        spacing, span = 2 * np.pi / size[ring], min(size[ring], 2 * _REACH + 2)
        west = int(np.floor((phi - origin[ring]) / spacing)) + 1 - span // 2
        phase, advance = np.exp(1j * (origin[ring] + west * spacing - phi)), np.exp(1j * spacing)
        for i in range(west, west + span):
            x, east = ring_sin * phase.real, ring_sin * phase.imag
            south, chord = x * cos - ring_cos * sin, (x - sin) ** 2 + east**2 + (ring_cos - cos) ** 2
            phase *= advance
            if chord < min((3.2 * resolution) ** 2, 3.99):
                slot = count
                while slot and found[slot - 1, 0] > chord:
                    for column in range(4):
                        found[slot, column] = found[slot - 1, column]
                    slot -= 1
                found[slot, 0], found[slot, 1] = chord, start[ring] + i % size[ring]
                found[slot, 2], found[slot, 3] = south, east
                count += 1
    kept = min(NEAREST, count)
    while kept < min(count, MAX_TAPS) and found[kept, 0] < found[kept - 1, 0] * (1 + 1e-9):
        kept += 1
    for tap in range(kept):
        south, east = found[tap, 2], found[tap, 3]
        arc = 2 * np.arcsin(np.sqrt(found[tap, 0]) / 2) / resolution
        stretch = arc / np.sqrt(south * south + east * east) if tap else 0.0
        taps[tap], place[tap, 0], place[tap, 1] = found[tap, 1], south * stretch, east * stretch
    return kept


@helper
def _solve(matrix: Array, right: Array, size: int) -> None:
    """Overwrite `right` by the solution; `matrix` is positive definite, given by its upper half."""
    for i in range(size):
        for j in range(i + 1, size):
            factor = matrix[i, j] / matrix[i, i]
            for column in range(j, size):
                matrix[j, column] -= factor * matrix[i, column]
            for column in range(right.shape[1]):
                right[j, column] -= factor * right[i, column]
    for i in range(size - 1, -1, -1):
        for column in range(right.shape[1]):
            right[i, column] /= matrix[i, i]
        for j in range(i):
            for column in range(right.shape[1]):
                right[j, column] -= matrix[j, i] * right[i, column]


@kernel
def _kriged(
    counter: Array,
    rings: Rings,
    ring_of: Array,
    longitude: Array,
    nodes: Array,
    filters: int,
    stencil: Stencil,
) -> None:
    """Build the uniform wavelet: angles start at the meridian, and nodes are read by kriging.

    The weights are the zero-sum combination of the nearest pixels that best predicts the kernel
    applied to a continuous field of Gaussian covariance, whatever the shape of the local grid.
    """
    taps, _, length, weights = stencil
    found, place = np.empty((4 * (_REACH + 1) ** 2, 4)), np.empty((MAX_TAPS, 2))
    matrix, right = np.empty((MAX_TAPS, MAX_TAPS)), np.empty((MAX_TAPS, 2 * filters + 1))
    variance = WIDTH**2 + BLUR
    edge = np.exp(-0.5 / variance)
    for job in jobs(counter, len(ring_of) // _BLOCK + 1):
        for row in range(job * _BLOCK, min((job + 1) * _BLOCK, len(ring_of))):
            size = length[row] = _nearest(rings, ring_of[row], longitude[row], found, taps[row], place)
            for i in range(size):
                matrix[i, i], right[i, -1] = 1 + _NUGGET, 1.0
                for j in range(i + 1, size):
                    square = (place[i, 0] - place[j, 0]) ** 2 + (place[i, 1] - place[j, 1]) ** 2
                    matrix[i, j] = np.exp(-0.5 / WIDTH**2 * square)
            for k in range(filters):
                sin, cos = np.sin(k * np.pi / filters), np.cos(k * np.pi / filters)
                for i in range(size):
                    # A Gaussian about node (u, v) is that about the centre times a factor in u
                    # and a factor in v.
                    x, y = place[i, 0], place[i, 1]
                    a, b = np.exp((x * cos + y * sin) / variance), np.exp((y * cos - x * sin) / variance)
                    along, across = (edge / a, 1.0, edge * a), (edge / b, 1.0, edge * b)
                    target = 0j
                    for u in range(3):
                        for v in range(3):
                            target += nodes[u, v] * (along[u] * across[v])
                    target *= WIDTH**2 / variance * np.exp(-0.5 * (x * x + y * y) / variance)
                    right[i, 2 * k], right[i, 2 * k + 1] = target.real, target.imag
            _solve(matrix, right, size)
            for column in range(2 * filters):
                excess = norm = 0.0
                for i in range(size):
                    excess, norm = excess + right[i, column], norm + right[i, -1]
                for i in range(size):
                    weights[row, i, column] = right[i, column] - excess / norm * right[i, -1]
