"""Filtering part of the sphere by a function of the multipole, at the cost of its area.

The footprint is cut into squares so small that they are flat. Each is projected with a margin, and
filtered through a Fourier transform that takes its pixels where they lie.
"""

import math

import numpy as np
from ducc0 import nufft

from skyscat.arrays import Array
from skyscat.sphere import healpix
from skyscat.sphere.resampling import runs
from skyscat.work.threads import for_each

FLAT_NSIDE = 16  # of the largest squares: the projection stretches their corners by under 0.1%
_MOST_SIDE = 512  # pixels along a square, which bounds its memory
_RINGING = 16  # pixels of margin, over which a filter that ends at the band limit rings out
_ACCURACY = 1e-6  # of the Fourier transforms


def filtered(values: Array, pixels: Array, nside: int, response: Array, reach: float) -> Array:
    """Multiply each multipole of a partial sky by its `response`, as if the rest of the sphere were zero.

    `values` is a scalar ``[pixel]``, or Q and U ``[2, pixel]``. The response must fall to zero at its
    end, and the filter within `reach` radians.
    """
    spin = values.ndim > 1
    field = values[0] + 1j * values[1] if spin else values.astype(complex)
    margin = reach + _RINGING * healpix.resolution(nside)
    coarse = max(nside // _MOST_SIDE, FLAT_NSIDE)
    while coarse > FLAT_NSIDE and healpix.resolution(coarse) < 2 * margin:
        coarse //= 2
    starts = np.flatnonzero(np.diff(pixels // (nside // coarse) ** 2, prepend=-1))
    squares = [slice(start, end) for start, end in zip(starts, [*starts[1:], len(pixels)], strict=True)]
    result = np.empty_like(field)

    def filter_square(square: slice) -> None:
        inner = healpix.vectors(nside, pixels[square])
        centre = healpix.vectors(nside, healpix.containing(nside, inner.mean(axis=0)))
        targets = _projected(inner, centre)
        radius = np.linalg.norm(targets, axis=1).max() + margin
        disc = healpix.disc(nside, *healpix.angles(centre), min(radius, np.pi / 2))
        near = runs(*pixels.searchsorted(disc).T)
        outer = healpix.vectors(nside, pixels[near])
        # Q and U are referred to the centre's axes, which are those of the plane.
        flat = field[near] * _phases(outer, centre) if spin else field[near]
        found = _on_plane(flat, _projected(outer, centre), targets, response, margin)
        result[square] = found / _phases(inner, centre) if spin else found

    for_each(filter_square, squares)
    result *= healpix.resolution(nside) ** 2
    return np.stack([result.real, result.imag]) if spin else result.real


def _phases(directions: Array, centre: Array) -> Array:
    return healpix.spin_phase(healpix.tangents(directions), healpix.tangents(centre))


def _projected(directions: Array, centre: Array) -> Array:
    """Give ``[pixel, 2]``: places on a plane that keeps each one's distance and bearing from a centre."""
    axes = healpix.tangents(centre)
    across = directions @ np.stack([axes.real, axes.imag], axis=1)
    distance = np.arctan2(np.hypot(*across.T), directions @ centre)
    return np.asarray(across / np.sinc(distance / np.pi)[:, None])


def _on_plane(values: Array, sources: Array, targets: Array, response: Array, margin: float) -> Array:
    """Give at the `targets` the sum of the filter, centred on each of the `sources` and times its value."""
    corner, sides = targets.min(axis=0) - margin, np.ptp(targets, axis=0) + 2 * margin
    inside = ((sources >= corner) & (sources < corner + sides)).all(axis=1)
    steps = 2 * np.pi / sides
    counts = [2 * math.ceil(len(response) / step) + 2 for step in steps]
    modes = np.empty(counts, complex)
    phases = (sources[inside] - corner) * steps
    nufft.nu2u(points=values[inside], coord=phases, forward=True, epsilon=_ACCURACY, out=modes)
    down, along = (step * (np.arange(count) - count // 2) for step, count in zip(steps, counts, strict=True))
    wavenumbers = np.arange(len(response)) + 0.5  # of each multipole, on a plane
    modes *= np.interp(np.hypot(down[:, None], along), wavenumbers, response) / sides.prod()
    phases = (targets - corner) * steps
    return np.asarray(nufft.u2nu(grid=modes, coord=phases, forward=False, epsilon=_ACCURACY))
