"""The weights of the wavelets on the sphere, and of the way down to the next scale.

foscat's wavelet samples a Morlet kernel on a square of nodes one pixel apart. It reads the nodes
by bilinear interpolation, at angles that turn with longitude.

The other two are the same filter of the sky, whatever the shape of the local grid, with angles
from the meridian. Each has a *target*, a filter of a continuous field:

- uniform: foscat's kernel, on blurred nodes;
- sharp: a Morlet wavelet that gives nothing for a constant or a gradient, so that its power falls
  as l^4 towards large scales. The uniform wavelet's falls only as l^2.

Their weights are found by kriging: they are the combination of the nearest pixels that best
predicts the target for a field of Gaussian covariance, among those that are exact for polynomials
of low degree. They are then scaled to give the target's variance on a reference sky.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from skyscat import healpix
from skyscat.arrays import Array
from skyscat.geometry.rings import Rings
from skyscat.geometry.wavenumbers import WAVENUMBERS
from skyscat.kernels.runtime import helper, jobs, kernel, run
from skyscat.kernels.tables import padded_outputs

DECAY = {3: 1.0, 5: 0.5}  # of the envelope of foscat's kernel, by kernel size

# The sharp wavelet's carrier, in radians per pixel, and the variance of its envelope in pixels
# squared, by kernel size. A slower carrier lets large scales in, and a faster one sees the grid.
CARRIER = 2.1
ENVELOPE = {3: 1.4, 5: 2.2}
DOUBLED_CARRIER = 1.3  # on a doubled map, where a faster one would see the ripple that doubling leaves

DOWN_WIDTH = 0.5  # the deviation of the way down's Gaussian, in coarse pixels
DOWN_VARIANCE = 0.245  # what is left of its square once the Gaussian is cut off at 36 pixels

_MOST_TAPS = {3: 32, 5: 64}
_BLOCK = 16  # stencils in one job


def morlet(size: int) -> Array:
    """Give foscat's kernel ``[u, v]``, centred: zero-sum, with moduli that sum to one."""
    u, v = np.indices((size, size)) - size // 2
    values = np.exp(-DECAY[size] * (u**2 + v**2) + 1j * WAVENUMBERS["healpix", size] * u)
    values -= values.mean()
    return np.asarray(values / np.abs(values).sum())


def reach(size: int) -> int:
    """Count the rings, and the pixels along a ring, that a stencil spans to either side, at most."""
    return size + 2


def wavelet_weights(
    rings: Rings, ring: Array, place: Array, wavelet: str, size: int, filters: int, dtype: str, finest: bool
) -> tuple[Array, Array, Array]:
    """Give the lengths, RING pixels ``[kind, tap]`` and weights of the stencils of some pixels.

    Unless the scale is the `finest`, the fields that they will filter have come by the way down.
    """
    length = np.zeros(len(ring), np.int32)
    taps = np.repeat((rings.start[ring] + place)[:, None], _MOST_TAPS[size], axis=1)
    weights = np.zeros((*taps.shape, padded_outputs(filters)), dtype)
    longitude = rings.origin[ring] + 2 * np.pi * place / rings.size[ring]
    args = rings, ring, longitude, filters, reach(size), (length, taps, weights)
    if wavelet == "foscat":
        run(_bilinear, *args, morlet(size), work=10_000 * len(ring))
    else:
        target = _sharp_target(size, finest) if wavelet == "sharp" else _uniform_target(size)
        run(_kriged, *args, target, work=20_000 * len(ring))
    return length, taps[:, : length.max()], weights[:, : length.max()]


def down_weights(nside: int, centres: Array, wavelet: str) -> tuple[Array, Array]:
    """Give the NESTED pixels and weights ``[centre, tap]`` that make some pixels of half the nside.

    They are a Gaussian over the children of each of the NESTED `centres` and of its neighbours.
    """
    parents = np.column_stack([centres, healpix.neighbours(nside // 2, centres)])
    absent = parents < 0
    row, column = np.nonzero(absent)
    parents[row, column] = parents[row, column - 1]
    children = (4 * parents[..., None] + np.arange(4)).reshape(len(centres), -1)

    up = healpix.vectors(nside // 2, centres)
    offsets = healpix.vectors(nside, children) - up[:, None]
    chord = np.sqrt(np.einsum("ktx,ktx->kt", offsets, offsets))
    distance = 2 * np.arcsin(chord / 2) / healpix.resolution(nside // 2)
    weights = np.exp(-0.5 * (distance / DOWN_WIDTH) ** 2)
    if wavelet == "sharp":
        weights[absent.repeat(4, axis=1)] = 0
        east = np.cross([0, 0, 1], up)
        x, y = np.moveaxis(offsets @ np.stack([np.cross(east, up), east], axis=-1), -1, 0)
        stretch = distance / np.hypot(x, y)
        weights = _made_round(weights, x * stretch, y * stretch)
    return children, weights / weights.sum(axis=1, keepdims=True)


def _made_round(weights: Array, x: Array, y: Array) -> Array:
    """Multiply weights by the quadratic that centres them and gives them one variance in all directions.

    Where the grid is sheared, it cuts a Gaussian off unevenly, which the sharp wavelet would see.
    """
    powers = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=1)
    weighted = powers * weights[:, None]
    moments = np.array([1, 0, 0, DOWN_VARIANCE, 0, DOWN_VARIANCE])
    quadratic = np.linalg.solve(weighted @ powers.swapaxes(1, 2), moments)
    return np.asarray(np.einsum("km,kmt->kt", quadratic, weighted))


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
    filters: int,
    span: int,
    stencil: Any,
    nodes: Array,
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
_TABLE_STEP = 1 / 32  # in pixels squared
_FARTHEST = 10  # between two taps, in pixels
_HALF_TURN = np.exp(1j * np.pi * np.arange(16) / 16)  # directions over which a power is averaged
_QUARTER_TURN = np.exp(1j * np.pi * (np.arange(8) + 0.5) / 16)  # enough for a symmetric one


class _Target(NamedTuple):
    """The filter that kriged weights imitate. Its carrier runs along its first axis, u.

    Attributes
    ----------
    nearest
        The pixels in a stencil, before ties.
    carrier, envelope
        The sharp wavelet's wavenumber and the variance of its envelope, or 0 for the uniform wavelet.
    damped
        The uniform wavelet's nodes, as `_uniform_covariance` wants them.
    degree, moment
        The weights are exact for polynomials up to this degree, 1 or 2. The target gives `moment`
        for u to that power, and nothing for the other terms.
    covariance
        The reference sky's covariance, less its variance, tabulated against squared distance.
    variances
        The variance on that sky of the target's real and imaginary parts.

    """

    nearest: int
    carrier: float
    envelope: float
    damped: Array
    degree: int
    moment: complex
    covariance: Array
    variances: Array


@functools.cache
def _uniform_target(size: int) -> _Target:
    """Describe the uniform wavelet. Its reference sky has C_l ~ l^-2 up to l = 3 nside."""
    square = np.arange(0, _FARTHEST**2, _TABLE_STEP) * BAND_LIMIT**2 / 4
    covariance, term = np.zeros_like(square), np.ones_like(square)
    for m in range(1, 60):  # the integral of (J0(k r) - 1) / k, term by term
        term *= -square / m**2
        covariance += term / (2 * m)
    nodes = morlet(size)
    u, v = np.indices(nodes.shape) - size // 2
    k = (np.arange(128)[:, None] + 0.5) * BAND_LIMIT / 128 * _HALF_TURN
    waves = np.exp(1j * (k.real[..., None] * u.ravel() + k.imag[..., None] * v.ravel()))
    density = np.exp(-BLUR * abs(k) ** 2) / abs(k) * BAND_LIMIT
    variances = [np.mean(density * abs(waves @ part.ravel()) ** 2) for part in (nodes.real, nodes.imag)]
    damped = nodes * np.exp(-0.5 / (WIDTH**2 + BLUR) * (u**2 + v**2))
    return _Target(
        NEAREST[size], 0.0, 0.0, damped, 1, complex((nodes * u).sum()), covariance, np.array(variances)
    )


@functools.cache
def _sharp_target(size: int, finest: bool) -> _Target:
    """Describe the sharp wavelet: a Gaussian times ``exp(i c u) - offset (1 + i c u)``, for a carrier c.

    Its reference sky has C_l ~ l^-3, up to l = 3 nside at the finest scale, and smoothed as by the
    way down at the others.
    """
    envelope = ENVELOPE[size]
    carrier = DOUBLED_CARRIER if finest and size > 3 else CARRIER
    offset = math.exp(-envelope * carrier**2 / 2)
    highest = BAND_LIMIT if finest else 2 * BAND_LIMIT
    abscissae, steps = np.polynomial.legendre.leggauss(32)
    k = (abscissae + 1) * highest / 2
    smoothing = 0 if finest else DOWN_VARIANCE * 4 / 3  # the sum of the variances of all finer steps
    density = steps * np.exp(-smoothing * k**2) / k**2

    along = k[:, None] * _QUARTER_TURN.real

    def covariance(square: Array) -> Array:
        return np.asarray((np.cos(np.sqrt(square)[:, None, None] * along).mean(axis=-1) - 1) @ density)

    quick = np.polynomial.Chebyshev.interpolate(covariance, 48, [0, _FARTHEST**2])
    table = quick(np.arange(0, _FARTHEST**2, _TABLE_STEP))
    phase = envelope * carrier * along
    gaussian = offset * np.exp(-envelope * k[:, None] ** 2 / 2)
    responses = gaussian * np.array([np.cosh(phase) - 1, np.sinh(phase) - phase])
    variances = (responses**2).mean(axis=-1) @ density
    moment = complex(-offset * (envelope * carrier) ** 2)
    return _Target(NEAREST[size], carrier, envelope, np.zeros((0, 0), complex), 2, moment, table, variances)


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
def _uniform_covariance(damped: Array, x: float, y: float) -> complex:
    """Give the covariance of the uniform target with the field at (x, y), in the kernel's own axes."""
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
def _sharp_covariance(carrier: float, envelope: float, x: float, y: float) -> complex:
    """Give the covariance of the sharp target with the field at (x, y), in the wavelet's own axes."""
    variance = WIDTH**2 + envelope
    shift = envelope * carrier
    phase = shift * x / variance
    gaussian = WIDTH**2 / variance * np.exp(-0.5 * ((x * x + y * y) / variance + shift * carrier))
    return gaussian * (np.exp(0.5 * shift * shift / variance + 1j * phase) - 1 - 1j * phase)


@helper
def _constrain(right: Array, powers: Array, size: int, wanted: Array, system: Array) -> None:
    """Add to each solution the multiples of the last few that give it the moments `wanted`."""
    terms, outputs = wanted.shape
    for m in range(terms):
        for column in range(right.shape[1]):
            moment = 0.0
            for i in range(size):
                moment += right[i, column] * powers[i, m]
            if column < outputs:
                wanted[m, column] -= moment
            else:
                system[m, column - outputs] = moment
    _solve(system, wanted, terms)
    for i in range(size):
        for m in range(terms):
            for column in range(outputs):
                right[i, column] += wanted[m, column] * right[i, outputs + m]


@helper
def _set_filter(target: _Target, k: int, angle: float, place: Array, right: Array, wanted: Array) -> None:
    """Write filter k's covariances with the taps into `right`, and its moments into `wanted`."""
    sin, cos = np.sin(angle), np.cos(angle)
    if target.degree == 1:
        shares = (0.0, cos, sin, 0.0, 0.0, 0.0)
    else:
        shares = (0.0, 0.0, 0.0, cos * cos, cos * sin, sin * sin)
    for m in range(len(wanted)):
        wanted[m, 2 * k] = shares[m] * target.moment.real
        wanted[m, 2 * k + 1] = shares[m] * target.moment.imag
    for i in range(len(place)):
        u = place[i, 0] * cos + place[i, 1] * sin
        v = place[i, 1] * cos - place[i, 0] * sin
        if target.envelope:
            covariance = _sharp_covariance(target.carrier, target.envelope, u, v)
        else:
            covariance = _uniform_covariance(target.damped, u, v)
        right[i, 2 * k], right[i, 2 * k + 1] = covariance.real, covariance.imag


@kernel
def _kriged(
    counter: Array,
    rings: Rings,
    ring_of: Array,
    longitude: Array,
    filters: int,
    span: int,
    stencil: Any,
    target: _Target,
) -> None:
    """Fill the lengths, taps and weights of the stencils of some pixels."""
    length, taps, weights = stencil
    most, outputs, terms = taps.shape[1], 2 * filters, 3 * target.degree
    found, place, powers = np.empty((4 * (span + 1) ** 2, 4)), np.empty((most, 2)), np.empty((most, 6))
    matrix, sky, right = np.empty((most, most)), np.empty((most, most)), np.empty((most, outputs + terms))
    wanted, system, table = np.empty((terms, outputs)), np.empty((terms, terms)), target.covariance
    for job in jobs(counter, len(ring_of) // _BLOCK + 1):
        for row in range(job * _BLOCK, min((job + 1) * _BLOCK, len(ring_of))):
            size = _nearest(
                rings, ring_of[row], longitude[row], span, target.nearest, found, taps[row], place
            )
            length[row] = size
            for i in range(size):
                x, y = place[i, 0], place[i, 1]
                for m, power in enumerate((1.0, x, y, x * x, x * y, y * y)):
                    powers[i, m] = power
                for m in range(terms):
                    right[i, outputs + m] = powers[i, m]
                matrix[i, i] = 1 + _NUGGET
                for j in range(i + 1, size):
                    square = (x - place[j, 0]) ** 2 + (y - place[j, 1]) ** 2
                    matrix[i, j] = np.exp(-0.5 / WIDTH**2 * square)
                    step = min(int(square / _TABLE_STEP), len(table) - 2)
                    sky[i, j] = table[step] + (table[step + 1] - table[step]) * (square / _TABLE_STEP - step)
            for k in range(filters):
                _set_filter(target, k, k * np.pi / filters, place[:size], right, wanted)
            _solve(matrix, right, size)
            _constrain(right, powers, size, wanted, system)
            for column in range(outputs):
                variance = 0.0
                for i in range(size):
                    partial = 0.0
                    for j in range(i + 1, size):
                        partial += sky[i, j] * right[j, column]
                    variance += 2 * right[i, column] * partial
                gain = np.sqrt(target.variances[column % 2] / variance)
                for i in range(size):
                    weights[row, i, column] = gain * right[i, column]
