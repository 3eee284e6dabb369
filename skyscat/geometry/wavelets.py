"""The weights of the wavelets on the sphere.

Each samples one Morlet kernel on a square of nodes one pixel apart, turned to each orientation.
foscat's reads the nodes by bilinear interpolation, at angles that turn with longitude.

The uniform wavelet is the same filter of the sky, whatever the shape of the local grid. Its
target is the kernel on blurred nodes, with angles from the meridian. Its weights are found by
kriging: they are the combination of the nearest pixels that best predicts the target for a field
of Gaussian covariance, among those that are exact for a constant and for a gradient. They are then
scaled to give the target's variance on a reference sky, which has C_l ~ l^-2 up to l = 3 nside.

The sharp wavelet differs in giving nothing for a gradient, so that far larger scales stay out.
"""

import functools
import math
from typing import Any

import numpy as np

from skyscat.arrays import Array
from skyscat.geometry.rings import Rings
from skyscat.geometry.wavenumbers import WAVENUMBERS
from skyscat.kernels.runtime import helper, jobs, kernel, run
from skyscat.kernels.tables import padded_outputs

DECAY = {3: 1.0, 5: 0.5}  # of the Morlet's envelope, by kernel size

_MOST_TAPS = {3: 32, 5: 64}
_BLOCK = 16  # stencils in one job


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
    if wavelet == "foscat":
        run(_bilinear, *args, work=10_000 * len(ring))
    else:
        run(kriged, *args, *_reference(size), wavelet == "uniform", work=20_000 * len(ring))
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


NEAREST = {3: 25, 5: 49}  # pixels in a stencil before ties, by kernel size
WIDTH = 0.9  # of the Gaussian covariance, in pixels
BLUR = 0.35  # variance of a node's blur, in pixels squared; with less, polar pixels alias the sky
BAND_LIMIT = math.sqrt(3 * math.pi)  # l = 3 nside, in radians per pixel

_NUGGET = 1e-6
_EXACT = 3  # fields that the weights get exactly right: 1, x and y
_TABLE_STEP = 1 / 32  # in pixels squared
_FARTHEST = 10  # between two taps, in pixels


def reference(nodes: Array) -> tuple[int, Array, Array]:
    """Give the last arguments of `kriged`: the stencil's size, and the reference sky's statistics.

    Those are its covariance, less the variance, tabulated against squared distance; and the
    variance on it of the target's real and imaginary parts.
    """
    square = np.arange(0, _FARTHEST**2, _TABLE_STEP) * BAND_LIMIT**2 / 4
    covariance, term = np.zeros_like(square), np.ones_like(square)
    for m in range(1, 60):  # the integral of (J0(k r) - 1) / k, term by term
        term *= -square / m**2
        covariance += term / (2 * m)
    k = (np.arange(128)[:, None] + 0.5) * BAND_LIMIT / 128 * np.exp(1j * np.pi * np.arange(16) / 16)
    u, v = np.indices(nodes.shape).reshape(2, -1)
    waves = np.exp(1j * (k.real[..., None] * u + k.imag[..., None] * v))
    density = np.exp(-BLUR * abs(k) ** 2) / abs(k) * BAND_LIMIT
    variances = [np.mean(density * abs(waves @ part.ravel()) ** 2) for part in (nodes.real, nodes.imag)]
    return NEAREST[len(nodes)], covariance, np.array(variances)


@helper
def _nearest(
    rings: Rings, centre: int, phi: float, span: int, wanted: int, found: Array, taps: Array, place: Array
) -> Any:
    """Find the nearest pixels and their places, in pixels along (e_theta, e_phi); count them.

    Pixels that tie with the last are kept, so that the stencil has the grid's symmetries. The
    antipode, which has no direction, is not. `found` is scratch space ``[candidate, 4]``.
    """
    _, resolution, start, size, colatitude, origin, _ = rings
    sin, cos = np.sin(colatitude[centre]), np.cos(colatitude[centre])
    count = 0
    for ring in range(max(centre - span, 0), min(centre + span + 1, len(start))):
        ring_sin, ring_cos = np.sin(colatitude[ring]), np.cos(colatitude[ring])
        spacing, width = 2 * np.pi / size[ring], min(size[ring], 2 * span + 2)
        west = int(np.floor((phi - origin[ring]) / spacing)) + 1 - width // 2
        phase, advance = np.exp(1j * (origin[ring] + west * spacing - phi)), np.exp(1j * spacing)
        for i in range(west, west + width):
            x, east = ring_sin * phase.real, ring_sin * phase.imag
            south, chord = x * cos - ring_cos * sin, (x - sin) ** 2 + east**2 + (ring_cos - cos) ** 2
            phase *= advance
            if chord < min(wanted / 2 * resolution**2, 3.99):
                slot = count
                while slot and found[slot - 1, 0] > chord:
                    for column in range(4):
                        found[slot, column] = found[slot - 1, column]
                    slot -= 1
                found[slot, 0], found[slot, 1] = chord, start[ring] + i % size[ring]
                found[slot, 2], found[slot, 3] = south, east
                count += 1
    kept = min(wanted, count)
    while kept < min(count, len(taps)) and found[kept, 0] < found[kept - 1, 0] * (1 + 1e-9):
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


@helper
def _target(damped: Array, x: float, y: float) -> complex:
    """Give the covariance of the target with the field at (x, y), in the kernel's own axes."""
    # A Gaussian about node (u, v) is that about the centre times a^u b^v and a constant, which
    # `damped` holds. So the sum over nodes is a polynomial.
    variance = WIDTH**2 + BLUR
    a, b = np.exp(x / variance), np.exp(y / variance)
    total = 0j
    for u in range(len(damped) - 1, -1, -1):
        line = 0j
        for v in range(len(damped) - 1, -1, -1):
            line = line * b + damped[u, v]
        total = total * a + line
    half = len(damped) // 2
    return total * (WIDTH**2 / variance * np.exp(-(0.5 * (x * x + y * y) + half * (x + y)) / variance))


@helper
def _constrain(right: Array, place: Array, size: int, wanted: Array, system: Array) -> None:
    """Add to each solution the multiples of the last three that give it the moments `wanted`."""
    outputs = right.shape[1] - _EXACT
    for m in range(_EXACT):
        for column in range(right.shape[1]):
            moment = 0.0
            for i in range(size):
                moment += right[i, column] * (place[i, m - 1] if m else 1.0)
            if column < outputs:
                wanted[m, column] -= moment
            else:
                system[m, column - outputs] = moment
    _solve(system, wanted, _EXACT)
    for i in range(size):
        for m in range(_EXACT):
            for column in range(outputs):
                right[i, column] += wanted[m, column] * right[i, outputs + m]


@kernel
def kriged(
    counter: Array,
    rings: Rings,
    ring_of: Array,
    longitude: Array,
    nodes: Array,
    filters: int,
    span: int,
    stencil: Any,
    nearest: int,
    covariance: Array,
    variances: Array,
    sees_gradient: bool,
) -> None:
    """Fill the lengths, taps and weights of the stencils of some pixels."""
    length, taps, weights = stencil
    most, half, outputs = taps.shape[1], len(nodes) // 2, 2 * filters
    found, place = np.empty((4 * (span + 1) ** 2, 4)), np.empty((most, 2))
    matrix, sky, right = np.empty((most, most)), np.empty((most, most)), np.empty((most, outputs + _EXACT))
    wanted, system = np.empty((_EXACT, outputs)), np.empty((_EXACT, _EXACT))
    damped, gradient = nodes.copy(), 0j
    for u in range(len(nodes)):
        for v in range(len(nodes)):
            damped[u, v] *= np.exp(-0.5 / (WIDTH**2 + BLUR) * ((u - half) ** 2 + (v - half) ** 2))
            gradient += nodes[u, v] * u * sees_gradient
    for job in jobs(counter, len(ring_of) // _BLOCK + 1):
        for row in range(job * _BLOCK, min((job + 1) * _BLOCK, len(ring_of))):
            size = _nearest(rings, ring_of[row], longitude[row], span, nearest, found, taps[row], place)
            length[row] = size
            for i in range(size):
                matrix[i, i], right[i, outputs] = 1 + _NUGGET, 1.0
                right[i, outputs + 1], right[i, outputs + 2] = place[i, 0], place[i, 1]
                for j in range(i + 1, size):
                    square = (place[i, 0] - place[j, 0]) ** 2 + (place[i, 1] - place[j, 1]) ** 2
                    matrix[i, j] = np.exp(-0.5 / WIDTH**2 * square)
                    step = min(int(square / _TABLE_STEP), len(covariance) - 2)
                    rise = covariance[step + 1] - covariance[step]
                    sky[i, j] = covariance[step] + rise * (square / _TABLE_STEP - step)
            for k in range(filters):
                sin, cos = np.sin(k * np.pi / filters), np.cos(k * np.pi / filters)
                for m, moment in enumerate((0j, gradient * cos, gradient * sin)):
                    wanted[m, 2 * k], wanted[m, 2 * k + 1] = moment.real, moment.imag
                for i in range(size):
                    x, y = place[i, 0], place[i, 1]
                    target = _target(damped, x * cos + y * sin, y * cos - x * sin)
                    right[i, 2 * k], right[i, 2 * k + 1] = target.real, target.imag
            _solve(matrix, right, size)
            _constrain(right, place, size, wanted, system)
            for column in range(outputs):
                variance = 0.0
                for i in range(size):
                    partial = 0.0
                    for j in range(i + 1, size):
                        partial += sky[i, j] * right[j, column]
                    variance += 2 * right[i, column] * partial
                gain = np.sqrt(variances[column % 2] / variance)
                for i in range(size):
                    weights[row, i, column] = gain * right[i, column]
