"""The weights of the wavelets on the sphere, and of the way down to the next scale.

foscat's wavelet samples a Morlet kernel on a square of nodes one pixel apart. It reads the nodes
by bilinear interpolation, at angles that turn with longitude.

The other two are the same filter of the sky, whatever the shape of the local grid, with angles
from the meridian. Each has a *target*, a filter of a continuous field:

- uniform: foscat's kernel, on blurred nodes;
- sharp: a Morlet wavelet that gives nothing for a constant or a gradient, so that its power falls
  as l^4 towards large scales. The uniform wavelet's falls only as l^2.

`kriging` turns a target into weights.
"""

import functools
import math

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.geometry.aliasing import excess_power, reciprocal_vectors
from skyscat.scattering.geometry.kriging import BLUR, TABLE_STEP, Target, krige
from skyscat.scattering.geometry.kriging import WIDTH as KRIGING_WIDTH
from skyscat.scattering.geometry.rings import Rings
from skyscat.scattering.geometry.wavenumbers import WAVENUMBERS
from skyscat.scattering.kernels.runtime import helper, jobs, kernel, run
from skyscat.scattering.kernels.tables import padded_outputs
from skyscat.sphere import healpix
from skyscat.work.threads import for_each

DECAY = {3: 1.0, 5: 0.5}  # of the envelope of foscat's kernel, by kernel size

# The sharp wavelet's carrier, in radians per pixel, and the variance of its envelope in pixels
# squared, by kernel size. A slower carrier lets large scales in, and a faster one sees the grid.
CARRIER = 2.1
ENVELOPE = {3: 1.4, 5: 2.2}
DOUBLED_CARRIER = 1.3  # on a doubled map, where a faster one would see the ripple that doubling leaves

DOWN_WIDTH = 0.5  # the deviation of the way down's Gaussian, in coarse pixels
DOWN_VARIANCE = 0.245  # what is left of its square once the Gaussian is cut off at 36 pixels

NEAREST = {3: 25, 5: 49}  # pixels in a kriged stencil before ties, by kernel size
BAND_LIMIT = math.sqrt(3 * math.pi)  # l = 3 nside, in radians per pixel

_MOST_TAPS = {3: 32, 5: 64}  # the width of the tables: `NEAREST`, and pixels that tie with the farthest
_DOWN_TAPS = 36  # the children of nine pixels
_DOWN_BLOCK = 512  # stencils made at once, whose arrays stay in the processor's cache
_FARTHEST = 10  # between two taps, in pixels
_HALF_TURN = np.exp(1j * np.pi * np.arange(16) / 16)  # directions over which a power is averaged
_QUARTER_TURN = np.exp(1j * np.pi * (np.arange(8) + 0.5) / 16)  # enough for a symmetric one


def morlet(size: int) -> Array:
    """Give foscat's kernel ``[u, v]``, centred: zero-sum, with moduli that sum to one."""
    u, v = np.indices((size, size)) - size // 2
    values = np.exp(-DECAY[size] * (u**2 + v**2) + 1j * WAVENUMBERS["healpix", size] * u)
    values -= values.mean()
    return np.asarray(values / np.abs(values).sum())


def reach(size: int) -> int:
    """Count the rings, and the pixels along a ring, that a stencil spans to either side, at most."""
    return size + 2


def aliased_scales(wavelet: str, size: int) -> int:
    """Count the finest scales whose gains make up for `aliasing`."""
    return 2 if wavelet == "sharp" and size > 3 else 0


def wavelet_weights(
    rings: Rings, ring: Array, place: Array, wavelet: str, size: int, filters: int, dtype: str, scale: int
) -> tuple[Array, Array, Array]:
    """Give the lengths, RING pixels ``[kind, tap]`` and weights of the stencils of some pixels.

    Unless the `scale` is 0, the fields that they will filter have come by the way down.
    """
    length = np.zeros(len(ring), np.int32)
    taps = np.repeat((rings.start[ring] + place)[:, None], _MOST_TAPS[size], axis=1)
    weights = np.zeros((*taps.shape, padded_outputs(filters)), dtype)
    _, longitude = rings.angles(ring, place)
    args = rings, ring, longitude, filters, reach(size), (length, taps, weights)
    if wavelet == "foscat":
        run(_bilinear, *args, morlet(size), work=10_000 * len(ring))
    else:
        target = _sharp_target(size, scale == 0) if wavelet == "sharp" else _uniform_target(size)
        run(krige, *args, target, work=20_000 * len(ring))
    if scale < aliased_scales(wavelet, size):
        shifts = reciprocal_vectors(rings, ring, longitude)
        for k in range(filters):
            turned = shifts * np.exp(-1j * k * np.pi / filters)
            excess = excess_power(
                turned, scale == 0, target.carrier, target.envelope, DOWN_VARIANCE, BAND_LIMIT
            )
            weights[..., 2 * k : 2 * k + 2] /= np.sqrt(1 + excess)[:, None, None]
    return length, taps[:, : length.max()], weights[:, : length.max()]


def down_weights(nside: int, centres: Array, wavelet: str) -> tuple[Array, Array]:
    """Give the NESTED pixels and weights ``[centre, tap]`` that make some pixels of half the nside.

    They are a Gaussian over the children of each of the NESTED `centres` and of its neighbours.
    """
    children, weights = np.empty((len(centres), _DOWN_TAPS), np.int64), np.empty((len(centres), _DOWN_TAPS))

    def fill(start: int) -> None:
        block = slice(start, start + _DOWN_BLOCK)
        children[block], weights[block] = _down_block(nside, centres[block], wavelet)

    for_each(fill, range(0, len(centres), _DOWN_BLOCK))
    return children, weights


def _down_block(nside: int, centres: Array, wavelet: str) -> tuple[Array, Array]:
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
def _add_tap(
    stencil: tuple[Array, Array, Array], row: int, k: int, pixel: int, share: float, value: complex
) -> None:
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
    stencil: tuple[Array, Array, Array],
    nodes: Array,
) -> None:
    """Foscat's wavelet: angles turn with longitude, and nodes are read as healpy interpolates."""
    _, resolution, start, size, colatitude, origin, _ = rings
    last, half = len(start) - 1, len(nodes) // 2
    for row in jobs(counter, len(ring_of)):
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


@functools.cache
def _uniform_target(size: int) -> Target:
    """Describe the uniform wavelet. Its reference sky has C_l ~ l^-2 up to l = 3 nside."""
    square = np.arange(0, _FARTHEST**2, TABLE_STEP) * BAND_LIMIT**2 / 4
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
    damped = nodes * np.exp(-0.5 / (KRIGING_WIDTH**2 + BLUR) * (u**2 + v**2))
    return Target(
        NEAREST[size], 0.0, 0.0, damped, 1, complex((nodes * u).sum()), covariance, np.array(variances)
    )


@functools.cache
def _sharp_target(size: int, finest: bool) -> Target:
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
    table = quick(np.arange(0, _FARTHEST**2, TABLE_STEP))
    phase = envelope * carrier * along
    gaussian = offset * np.exp(-envelope * k[:, None] ** 2 / 2)
    responses = gaussian * np.array([np.cosh(phase) - 1, np.sinh(phase) - phase])
    variances = (responses**2).mean(axis=-1) @ density
    moment = complex(-offset * (envelope * carrier) ** 2)
    return Target(NEAREST[size], carrier, envelope, np.zeros((0, 0), complex), 2, moment, table, variances)
