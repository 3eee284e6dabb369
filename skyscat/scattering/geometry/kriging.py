"""Kriging: the weights of the nearest pixels that best imitate a filter of a continuous field.

They are the combination that best predicts the *target* for a field of Gaussian covariance, among
those that are exact for polynomials of low degree. They are then scaled to give the target's
variance on a reference sky.

Away from the poles and from the edges of base pixels, the taps lie in opposite pairs. The sharp
wavelet then gives each pair conjugate weights, which halves the work of applying it.
"""

import math
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.geometry.rings import Rings
from skyscat.scattering.kernels.lanes import LANES, load, store, zeros
from skyscat.scattering.kernels.runtime import helper, jobs, kernel

WIDTH = 0.9  # of the Gaussian covariance, in pixels
BLUR = 0.35  # variance of the blur of the uniform wavelet's nodes; with less, polar pixels alias the sky
TABLE_STEP = 1 / 32  # of the reference sky's covariance, in pixels squared
SPARE = 2 * LANES  # columns that `solve` needs beyond a matrix's own

_NUGGET = 1e-6  # keeps the covariance of close pixels invertible
_OPPOSITE = 0.25  # pixels by which a tap may miss the point opposite its partner, as the grid curves


class Target(NamedTuple):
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


@helper
def _turn(angle: float) -> complex:
    """Give exp(i angle). NumPy's functions take much longer to compile than those of `math`."""
    return complex(math.cos(angle), math.sin(angle))


@helper
def _nearest(
    rings: Rings, centre: int, phi: float, span: int, wanted: int, found: Array, taps: Array, place: Array
) -> tuple[int, int]:
    """List the nearest pixels and their places, in pixels along (e_theta, e_phi).

    Gives the number `wanted` with those that tie with the last, so that the stencil has the grid's
    symmetries; and the number listed. The antipode, which has no direction, is left out. `found` is
    scratch space ``[candidate, 4]``.
    """
    _, resolution, start, size, colatitude, origin, _ = rings
    sin, cos = math.sin(colatitude[centre]), math.cos(colatitude[centre])
    count = 0
    for ring in range(max(centre - span, 0), min(centre + span + 1, len(start))):
        ring_sin, ring_cos = math.sin(colatitude[ring]), math.cos(colatitude[ring])
        spacing, width = 2 * np.pi / size[ring], min(size[ring], 2 * span + 2)
        west = math.floor((phi - origin[ring]) / spacing) + 1 - width // 2
        phase, advance = _turn(origin[ring] + west * spacing - phi), _turn(spacing)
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
    listed = min(count, len(taps))
    for tap in range(listed):
        south, east = found[tap, 2], found[tap, 3]
        arc = 2 * math.asin(math.sqrt(found[tap, 0]) / 2) / resolution
        stretch = arc / math.sqrt(south * south + east * east) if tap else 0.0
        taps[tap], place[tap, 0], place[tap, 1] = found[tap, 1], south * stretch, east * stretch
    return kept, listed


@helper
def solve(matrix: Array, right: Array, size: int) -> None:
    """Overwrite `right`, whose rows are whole vectors, by the solution, and `matrix` by its Cholesky factor.

    The matrix is positive definite and given by its upper half. At these sizes LAPACK is much slower.
    """
    for j in range(size):
        store(matrix, (j, size), zeros(matrix, 2))
        for column in range(j, size, SPARE):
            row = load(matrix, (j, column), 2)
            for i in range(j):
                row = row - matrix[i, j] * load(matrix, (i, column), 2)
            store(matrix, (j, column), row)
        gain = 1 / math.sqrt(matrix[j, j])
        for column in range(j, size, SPARE):
            store(matrix, (j, column), gain * load(matrix, (j, column), 2))
    for column in range(0, right.shape[1], LANES):
        for j in range(size):
            row = load(right, (j, column), 1)
            for i in range(j):
                row = row - matrix[i, j] * load(right, (i, column), 1)
            store(right, (j, column), 1 / matrix[j, j] * row)
        for j in range(size - 1, -1, -1):
            row = load(right, (j, column), 1)
            for i in range(size - 1, j, -1):
                row = row - matrix[j, i] * load(right, (i, column), 1)
            store(right, (j, column), 1 / matrix[j, j] * row)


@helper
def _uniform_covariance(damped: Array, x: float, y: float) -> complex:
    """Give the covariance of the uniform target with the field at (x, y), in the kernel's own axes."""
    # A Gaussian about node (u, v) is that about the centre times a^u b^v and a constant, which
    # `damped` holds. So the sum over nodes is a polynomial.
    variance = WIDTH**2 + BLUR
    a, b = math.exp(x / variance), math.exp(y / variance)
    total = 0j
    for u in range(len(damped) - 1, -1, -1):
        line = 0j
        for v in range(len(damped) - 1, -1, -1):
            line = line * b + damped[u, v]
        total = total * a + line
    half = len(damped) // 2
    return total * (WIDTH**2 / variance * math.exp(-(0.5 * (x * x + y * y) + half * (x + y)) / variance))


@helper
def _sharp_covariance(carrier: float, envelope: float, x: float, y: float) -> complex:
    """Give the covariance of the sharp target with the field at (x, y), in the wavelet's own axes."""
    variance = WIDTH**2 + envelope
    shift = envelope * carrier
    phase = shift * x / variance
    gaussian = WIDTH**2 / variance * math.exp(-0.5 * ((x * x + y * y) / variance + shift * carrier))
    return gaussian * (math.exp(0.5 * shift * shift / variance) * _turn(phase) - complex(1, phase))


@helper
def _constrain(right: Array, powers: Array, size: int, outputs: int, wanted: Array, system: Array) -> None:
    """Add to the first solutions the multiples of the next few that give them the moments `wanted`."""
    terms = len(wanted)
    for m in range(terms):
        for column in range(0, right.shape[1], LANES):
            lack = load(wanted, (m, column), 1)
            for i in range(size):
                lack = lack - powers[i, m] * load(right, (i, column), 1)
            store(wanted, (m, column), lack)
        for other in range(terms):
            system[m, other], wanted[m, outputs + other] = -wanted[m, outputs + other], 0
    solve(system, wanted, terms)
    for i in range(size):
        for m in range(terms):
            for column in range(0, outputs, LANES):
                change = right[i, outputs + m] * load(wanted, (m, column), 1)
                store(right, (i, column), load(right, (i, column), 1) + change)


@helper
def _set_filter(target: Target, k: int, angle: float, place: Array, right: Array, wanted: Array) -> None:
    """Write filter k's covariances with the taps into `right`, and its moments into `wanted`."""
    sin, cos = math.sin(angle), math.cos(angle)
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


@helper
def _pair_up(place: Array, nearest: int, order: Array) -> int:
    """List the `nearest` taps and those opposite them, each as far from the other end, and count them.

    The count is 0 if any has no tap opposite it.
    """
    pairs, last = 0, len(order) - 1
    for i in range(1, nearest):
        j, x, y = 1, place[i, 0], place[i, 1]
        while j < len(place) and (x + place[j, 0]) ** 2 + (y + place[j, 1]) ** 2 > _OPPOSITE**2:
            j += 1
        if j == len(place):
            return 0
        if j > i:
            order[pairs], order[last - pairs] = i, j
            pairs += 1
    order[pairs] = 0
    for i in range(1, pairs + 1):
        order[pairs + i] = order[last - pairs + i]
    return 2 * pairs + 1


@helper
def _make_conjugate(right: Array, order: Array, outputs: int) -> None:
    """Make the real parts of opposite taps' weights equal, and their imaginary parts opposite."""
    for i in range(len(order) // 2 + 1):
        near, far = order[i], order[len(order) - 1 - i]
        for column in range(outputs):
            sign = -1.0 if column % 2 else 1.0
            mean = (right[near, column] + sign * right[far, column]) / 2
            right[near, column], right[far, column] = mean, sign * mean


@helper
def _set_system(place: Array, outputs: int, terms: int, powers: Array, right: Array, matrix: Array) -> None:
    """Write the taps' polynomials, also after the `outputs` of `right`, and their covariance's upper half."""
    for i in range(len(place)):
        x, y = place[i, 0], place[i, 1]
        for m, power in enumerate((1.0, x, y, x * x, x * y, y * y)):
            powers[i, m] = power
        for m in range(terms):
            right[i, outputs + m] = powers[i, m]
        matrix[i, i] = 1 + _NUGGET
        for j in range(i + 1, len(place)):
            matrix[i, j] = math.exp(-0.5 / WIDTH**2 * ((x - place[j, 0]) ** 2 + (y - place[j, 1]) ** 2))


@helper
def look_up(table: Array, steps: float) -> float:
    """Interpolate a table linearly."""
    below = np.uint32(steps)
    return table[below] + (table[below + 1] - table[below]) * (steps - below)


@helper
def _set_variances(table: Array, place: Array, right: Array, order: Array, variances: Array) -> None:
    """Work out each output's variance on the reference sky, for weights that sum to zero."""
    for column in range(0, right.shape[1], LANES):
        total = zeros(right, 1)
        for position, i in enumerate(order):
            for j in order[:position]:
                steps = ((place[i, 0] - place[j, 0]) ** 2 + (place[i, 1] - place[j, 1]) ** 2) / TABLE_STEP
                covariance = look_up(table, min(steps, len(table) - 2.0))
                total = total + 2 * covariance * load(right, (i, column), 1) * load(right, (j, column), 1)
        store(variances, (0, column), total)


@kernel
def krige(
    counter: Array,
    rings: Rings,
    ring_of: Array,
    longitude: Array,
    filters: int,
    span: int,
    stencil: tuple[Array, Array, Array],
    target: Target,
) -> None:
    """Fill the lengths, taps and weights of the stencils of some pixels."""
    length, taps, weights = stencil
    most, outputs, terms = taps.shape[1], 2 * filters, 3 * target.degree
    width = -(-(outputs + terms) // LANES) * LANES
    found, place, powers = np.empty((4 * (span + 1) ** 2, 4)), np.empty((most, 2)), np.empty((most, 6))
    matrix, system = np.empty((most, most + SPARE)), np.empty((terms, terms + SPARE))
    right, wanted, variances = np.empty((most, width)), np.empty((terms, width)), np.empty((1, width))
    near, order = np.empty(most, np.int64), np.empty(most, np.int64)
    for row in jobs(counter, len(ring_of)):
        size, listed = _nearest(rings, ring_of[row], longitude[row], span, target.nearest, found, near, place)
        right.fill(0)
        wanted.fill(0)
        _set_system(place[:size], outputs, terms, powers, right, matrix)
        for k in range(filters):
            _set_filter(target, k, k * np.pi / filters, place[:size], right, wanted)
        solve(matrix, right, size)
        _constrain(right, powers, size, outputs, wanted, system)

        paired = _pair_up(place[:listed], size, order) if target.envelope else 0
        if paired:
            _make_conjugate(right, order[:paired], outputs)
        else:
            for tap in range(size):
                order[tap] = tap
        length[row] = paired or size
        _set_variances(target.covariance, place, right, order[: length[row]], variances)
        for column in range(outputs):
            gain = math.sqrt(target.variances[column % 2] / variances[0, column])
            for tap in range(length[row]):
                taps[row, tap] = near[order[tap]]
                weights[row, tap, column] = gain * right[order[tap], column]
