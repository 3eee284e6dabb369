"""The stencils that turn Q and U into E and B.

In the plane, E + iB is Q + iU convolved with ``-exp(-2 i phi) / (pi r^2)``. Cut off at any radius, that
kernel still keeps E and B apart, and loses only their large scales. So the finest scale takes it
out to `RADIUS` pixels, and each coarser scale adds the ring that its wider pixels bring within reach.
On the sphere, Q and U are first carried to the centre by parallel transport.

A kernel this steep cannot just be sampled. Its weights are fitted by least squares, as the
combination of the nearest pixels that best predicts its output on a reference sky.
"""

import functools
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.geometry.kriging import SPARE, look_up, solve
from skyscat.scattering.geometry.rings import Rings
from skyscat.scattering.kernels.lanes import LANES
from skyscat.scattering.kernels.runtime import helper, jobs, kernel, run

RADIUS = 5.0  # in pixels, where the kernel has tapered to nothing
REACH = 7  # rings, or pixels along a ring, that the taps span to either side

FARTHEST_TAP = 4.7  # in pixels: 69 taps. With 45, seven times as much E leaks into B
_GAIN = 1.0065  # keeps S2 within 3% of a scalar's, on skies from white to C_l ~ l^-3
_PURITY = 20  # how much more a leak counts than an error of gain. More makes the poles unlike the equator
_PEAK, _PEAK_WIDTH = 2.2, 0.6  # the band of the wavelets, in radians per pixel, whose mean gain is exact
_BRIDGE_POWER = 4  # a gap takes the mean of the pixels around it, by this inverse power of their distance

# The power that the fitted weights keep of what `response` gives, by wavenumber, as measured at the
# finest scale. Near l = 3 nside the grid confuses waves of different directions.
_AT_THE_BAND_LIMIT = (1.8, 1.0), (2.2, 1.027), (2.4, 1.018), (2.6, 0.955), (2.8, 0.81), (3.07, 0.57)

_HIGHEST = 5.0  # wavenumber, in radians per pixel, that counts for anything
_TABLE_STEP = 1 / 256  # in pixels squared
_FIRST_SHARED_RING = 64  # nearer a pole, and on coarser grids, no ring borrows another's stencils
_LONGITUDES = 24  # stencils fitted along one polar ring of the wedge, at most


class Weights(NamedTuple):
    """The outputs ``[..., tap, output]`` of the stencils that separate E from B, and that bridge gaps."""

    separation: Array
    bridge: Array


def _bessel(order: int, x: Array) -> Array:
    """Give J of an even order by Bessel's integral, exact for x < 50. SciPy takes longer to import."""
    angle = (np.arange(24) + 0.5) * np.pi / 48
    return np.asarray(np.cos(x[..., None] * np.sin(angle)) @ np.cos(order * angle) / len(angle))


def response(wavenumber: Array) -> Array:
    """Give the share of E's or B's amplitude that a scale holds, at wavenumbers in radians per pixel."""
    nodes, steps = np.polynomial.legendre.leggauss(48)
    radius = (nodes + 1) / 2
    taper = _GAIN * (1 - radius**6)
    known = np.linspace(0, np.sqrt(_HIGHEST), 512) ** 2
    shares = _bessel(2, known[:, None] * RADIUS * radius) @ (steps * taper / radius)
    return np.asarray(np.interp(wavenumber, known, shares))


def kept_power(multipoles: Array, pixel_sizes: Array) -> Array:
    """Give ``[scale, l]``: the window of E or B over that of a scalar, for pixel sizes in radians."""
    wavenumbers = np.sqrt(((multipoles - 1.0) * (multipoles + 2)).clip(0)) * pixel_sizes[:, None]
    kept = response(wavenumbers) ** 2
    kept[0] *= np.interp(wavenumbers[0], *np.transpose(_AT_THE_BAND_LIMIT))
    return kept


class _Reference(NamedTuple):
    """Covariances on the reference sky, tabulated against squared distance and without their phases.

    Attributes
    ----------
    plain, turning
        Between two pixels: the part that does not depend on their direction, and that of exp(4 i phi).
    outputs
        ``[2, distance]``: between a pixel and the kernel's output, and the band of the wavelets.
    gain
        Between those two outputs.
    """

    plain: Array
    turning: Array
    outputs: Array
    gain: float


@functools.cache
def _reference(finest: bool) -> _Reference:
    """Describe a sky of C_l ~ l^-2 up to l = 3 nside, whose B is `_PURITY` times its E.

    It steepens at large scales, which coarser wavelets will read, and has a floor of pixel noise.
    """
    nodes, steps = np.polynomial.legendre.leggauss(64)
    k = (nodes + 1) * _HIGHEST / 2
    power = steps / k * (1 + (0.3 / (k + 0.05)) ** 2) * (np.exp(-((k / 2.9) ** 30)) + 1e-3)
    wanted = response(k) if finest else response(k) - response(k / 2)
    band = np.exp(-(((k - _PEAK) / _PEAK_WIDTH) ** 2))

    def tabulated(order: int, spectrum: Array) -> Array:
        def exact(square: Array) -> Array:
            return np.asarray(_bessel(order, np.sqrt(square)[:, None] * k) @ spectrum)

        widest = (2 * FARTHEST_TAP) ** 2 + 1
        return np.polynomial.Chebyshev.interpolate(exact, 48, [0, widest])(np.arange(0, widest, _TABLE_STEP))

    return _Reference(
        plain=tabulated(0, power * (1 + _PURITY) / 2),
        turning=tabulated(4, power * (1 - _PURITY) / 2),
        outputs=np.array([tabulated(2, power * wanted), tabulated(2, power * band)]),
        gain=float(power @ (wanted * band)),
    )


@helper
def _polar(offset: complex) -> tuple[float, complex]:
    """Give an offset's place in the tables, and exp(2 i phi) of its direction."""
    square = offset.real**2 + offset.imag**2
    return square / _TABLE_STEP, offset * offset * (1 / square if square else 0.0)


@kernel
def _fit(counter: Array, offsets: Array, length: Array, sky: _Reference, out: Array) -> None:
    """Set the complex weights ``out[stencil, tap]`` of the first taps, at `offsets` x + iy in pixels.

    The unknowns are the weights of Q and of U at each tap in turn.
    """
    most = 2 * offsets.shape[1]
    matrix, right, band = np.empty((most, most + SPARE)), np.empty((most, LANES)), np.empty((most, 1))
    for which in jobs(counter, len(offsets)):
        right.fill(0)
        for i in range(length[which]):
            q, u = 2 * i, 2 * i + 1
            for j in range(i, length[which]):
                steps, phase = _polar(offsets[which, i] - offsets[which, j])
                plain, turning = look_up(sky.plain, steps), look_up(sky.turning, steps) * phase * phase
                matrix[q, 2 * j], matrix[u, 2 * j + 1] = plain + turning.real, plain - turning.real
                matrix[q, 2 * j + 1] = matrix[u, 2 * j] = turning.imag
            steps, phase = _polar(offsets[which, i])
            for column in range(2):
                covariance = -look_up(sky.outputs[column], steps) * phase
                right[q, column], right[u, column] = covariance.real, covariance.imag
            band[q, 0], band[u, 0] = right[q, 1], right[u, 1]
        solve(matrix, right, 2 * length[which])

        # Waves that a sheared grid confuses are partly given up. Their aliases return half of the power
        # that is lost, and the rest of the band makes up the other half.
        gain = gain_of_boost = 0.0
        for i in range(2 * length[which]):
            gain, gain_of_boost = gain + right[i, 0] * band[i, 0], gain_of_boost + right[i, 1] * band[i, 0]
        boost = (sky.gain - gain) / 2 / gain_of_boost
        for i in range(length[which]):
            q, u = 2 * i, 2 * i + 1
            out[which, i] = complex(right[q, 0] + boost * right[q, 1], -right[u, 0] - boost * right[u, 1])


def averaging(weights: Array, transport: Array | float, dtype: str) -> Array:
    """Give the outputs ``[..., 3]`` of a stencil that averages Q + iU, times the `transport`."""
    turned = weights * transport
    return np.stack([turned.real, turned.imag, weights], axis=-1, dtype=dtype)


def _curvature(angle: Array) -> Array:
    """Give the sphere's kernel over the plane's, each times the length of a circle of that radius."""
    cosine = np.cos(angle / 2)
    return np.asarray(cosine * (1 + cosine**2) / (2 * np.sinc(angle / (2 * np.pi))))


def _weights(
    offsets: Array, transport: Array | float, resolution: float, finest: bool, dtype: str
) -> Weights:
    """Weigh the taps at `offsets` ``[stencil, tap]``, in pixels of that `resolution`: 0 in a plane.

    Any that are too far to count must come last.
    """
    distance = abs(offsets)
    used, fitted = distance < FARTHEST_TAP, np.zeros(offsets.shape, complex)
    run(_fit, offsets, used.sum(axis=1), _reference(finest), fitted, work=1000 * offsets.size)
    fitted *= transport * _curvature(used * distance * resolution)
    closeness = used * distance.clip(0.5) ** -_BRIDGE_POWER
    separation = np.stack([fitted.real, fitted.imag], axis=-1, dtype=dtype)
    return Weights(separation, averaging(closeness, transport, dtype))


def plane_weights(finest: bool, dtype: str) -> tuple[Array, Weights]:
    """Give the taps ``[(row, column), tap]`` about a pixel of an image, and their weights ``[1, tap]``."""
    taps = np.indices((2 * REACH + 1,) * 2).reshape(2, -1) - REACH
    rows, columns = taps = taps[:, np.hypot(*taps) < FARTHEST_TAP]
    return taps, _weights((columns + 1j * rows)[None], 1.0, 0.0, finest, dtype)


def _delambre(half_side: np.ufunc, pixels: tuple[Array, Array], centres: tuple[Array, Array]) -> Array:
    """Give the cosine or sine of half the arc from `centres` to `pixels`, with a phase: Delambre's analogies.

    The cosine's phase is half the angle by which the meridian turns along the arc. The two phases
    add up to the arc's direction at the centre, from south through east.
    """
    (theta, phi), (centre_theta, centre_phi) = pixels, centres
    real = np.cos((phi - centre_phi) / 2) * half_side((theta - centre_theta) / 2)
    return np.asarray(real + 1j * (np.sin((phi - centre_phi) / 2) * half_side((theta + centre_theta) / 2)))


def transport(pixels: tuple[Array, Array], centres: tuple[Array, Array]) -> Array:
    """Give the factor that carries Q + iU from `pixels` to `centres`, each given by its `Rings.angles`."""
    return np.asarray(np.sign(_delambre(np.cos, pixels, centres)) ** 4)


def _stand_ins(rings: Rings, ring: Array, place: Array) -> tuple[Array, Array]:
    """Give a nearby pixel, one of few, about which the grid has the same shape as about each of these."""
    nside = rings.nside
    in_belt = ring >= nside
    step = np.where(in_belt, nside // 16, 2 ** np.log2(ring.clip(1)).astype(int) // 8)
    shared = ring - ring % step.clip(1) + step // 2 + ring % 2 * in_belt  # its rings are staggered in turn
    at_belt_edge = np.minimum(abs(ring - nside), abs(shared - nside)) <= REACH
    early = (ring < _FIRST_SHARED_RING) | (nside < _FIRST_SHARED_RING)
    shared = np.where(early | at_belt_edge, ring, shared)
    longitude = (place * _LONGITUDES // rings.wedge[ring] + 0.5) / _LONGITUDES
    along = np.where(early, place, longitude * rings.wedge[shared]).astype(int)
    return shared, np.where(shared >= nside + REACH, 0, along)


def _taps(rings: Rings, ring: Array, centres: tuple[Array, Array]) -> tuple[Array, Array, Array]:
    """Give ``[centre, tap]``: the rings and places of the nearest pixels, and which of them count.

    Those come first. The antipode, which has no direction, is not among them.
    """
    (theta, phi), steps = centres, np.arange(-REACH, REACH + 1)
    near_ring = (ring + steps).clip(0, len(rings.size) - 1)
    near_theta, size = rings.colatitude[near_ring], rings.size[near_ring]
    middle = (phi - rings.origin[near_ring]) * size / (2 * np.pi)

    # The haversine formula says how far to either side each ring stays within reach.
    farthest = min(np.sin(min(FARTHEST_TAP * rings.resolution, np.pi) / 2) ** 2, 1 - 1e-9)
    left = (farthest - np.sin((near_theta - theta) / 2) ** 2) / (np.sin(near_theta) * np.sin(theta))
    half_width = np.where(left > 1, np.inf, np.arcsin(np.sqrt(left.clip(0, 1))) * size / np.pi)
    half_width[near_ring != ring + steps] = 0

    near_place = np.rint(middle).astype(int)[..., None] + steps
    once = (-size[..., None] <= 2 * steps) & (2 * steps < size[..., None])
    used = (once & (abs(near_place - middle[..., None]) < half_width[..., None])).reshape(len(ring), -1)
    order = np.argsort(~used, axis=1, kind="stable")[:, : used.sum(axis=1).max()]
    centre, (down, along) = np.arange(len(ring))[:, None], np.divmod(order, len(steps))
    return near_ring[centre, down], near_place[centre, down, along], used[centre, order]


def sphere_weights(
    rings: Rings, ring: Array, place: Array, finest: bool, dtype: str
) -> tuple[Array, Array, Array, Array, Weights]:
    """Say which stencil each pixel has. Give those: lengths, steps in ring and place to taps, and weights."""
    stand_in_ring, stand_in_place = _stand_ins(rings, ring, place)
    keys, which = np.unique(stand_in_ring * rings.nside + stand_in_place, return_inverse=True)
    own_ring, own_place = np.divmod(keys[:, None], rings.nside)
    centres = rings.angles(own_ring, own_place)
    near_ring, near_place, used = _taps(rings, own_ring, centres)

    pixels = rings.angles(near_ring, near_place)
    cosine, sine = _delambre(np.cos, pixels, centres), _delambre(np.sin, pixels, centres)
    offsets = np.sign(cosine * sine) * np.arctan2(abs(sine), abs(cosine)) * (2 / rings.resolution)
    offsets[~used] = 2 * FARTHEST_TAP
    weights = _weights(offsets, np.sign(cosine) ** 4, rings.resolution, finest, dtype)
    return which, used.sum(axis=1), used * (near_ring - own_ring), used * (near_place - own_place), weights
