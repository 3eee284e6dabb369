"""Spherical harmonic transforms of NESTED maps, through ducc0.

A scalar is ``[pixel]``, with coefficients ``[n]``. A field of spin 2 is ``[2, pixel]``, Q and U in
healpy's convention, with coefficients ``[2, n]``, E and B.
"""

import functools
import itertools
import math

import numpy as np
from ducc0 import sht

from skyscat.arrays import Array, Arrays, like, linear
from skyscat.sphere import healpix
from skyscat.work.threads import thread_count

_ITERATIONS = 6  # of a least-squares fit; up to l = 2 nside, 8 would reach the tolerance on white noise
_TOLERANCE = 1e-6  # about the rounding of maps in single precision
# Fitting the orders m up to this finds a band's power to 3e-5, or to 2e-4 far beyond a beam, at nside 32 to
# 128. With 16 those errors are 9e-5 and 1e-3, and plain sums miss by 7e-4 and by 1% or more.
_POLAR_ORDERS = 32
_MERIDIAN = {"mmax": 0, "spin": 0, "geometry": "GL"}  # a function of the angle alone, at Gauss-Legendre nodes


@functools.lru_cache(maxsize=4)
def degrees(lmax: int) -> Array:
    """Give the multipole l of each coefficient: m = 0 first, then m = 1, and so on."""
    multipoles = np.concatenate([np.arange(m, lmax + 1, dtype=np.int32) for m in range(lmax + 1)])
    multipoles.flags.writeable = False
    return multipoles


def spin_of(array: Array) -> int:
    """Tell a scalar from a field of spin 2, in pixels or in harmonics."""
    return 0 if array.ndim == 1 else 2


def used_rings(values: Array) -> Arrays:
    """Describe the rings on which some RING maps ``[row, pixel]`` are not all zero: few, for a footprint."""
    rings = healpix.ring_geometry(healpix.nside_of(values.shape[-1]))
    is_used = np.logical_or.reduceat(values.any(axis=0), rings["ringstart"].astype(int))
    return {name: own[is_used] for name, own in rings.items()} if is_used.any() else rings


def synthesis(alm: Array, nside: int, lmax: int, rings: Arrays | None = None) -> Array:
    """Evaluate a real field at the pixel centres, in the precision of `alm`. Off any `rings` it is zero."""
    rings, rows = rings or healpix.ring_geometry(nside), np.atleast_2d(alm)
    values = np.zeros((len(rows), healpix.count(nside)), alm.real.dtype)
    sht.synthesis(alm=rows, map=values, lmax=lmax, spin=spin_of(alm), nthreads=thread_count(), **rings)
    return healpix.reorder(values.reshape(*alm.shape[:-1], -1), to_nest=True)


def quadrature(values: Array, lmax: int) -> Array:
    """Give the coefficients of a full map as sums over its pixels, in the precision of `values`."""
    pixels = values.shape[-1]
    ring = np.atleast_2d(healpix.reorder(values, to_nest=False))
    rings = used_rings(ring)
    alm = sht.adjoint_synthesis(map=ring, lmax=lmax, spin=spin_of(values), nthreads=thread_count(), **rings)
    alm *= 4 * math.pi / pixels
    return np.asarray(alm.reshape(*values.shape[:-1], -1))


def analysis(values: Array, lmax: int) -> Array:
    """Fit coefficients to a full map: its `quadrature`, less the error of that at the poles."""
    sums = quadrature(np.asarray(values, np.float64), lmax)
    return _refined(sums, healpix.nside_of(values.shape[-1]), lmax)


def least_squares(values: Array, lmax: int) -> Array:
    """Fit a scalar in all orders. Beyond l = 2.5 nside, this parts aliases that `analysis` counts twice."""
    rings = healpix.ring_geometry(healpix.nside_of(len(values)))
    ring = healpix.reorder(np.asarray(values, np.float64), to_nest=False)[None]
    options = {"maxiter": _ITERATIONS, "epsilon": _TOLERANCE, "nthreads": thread_count()}
    return np.asarray(sht.pseudo_analysis(map=ring, lmax=lmax, spin=0, **options, **rings)[0][0])


def _refined(sums: Array, nside: int, lmax: int) -> Array:
    """Turn the `sums` of a `quadrature`, in place, into a least-squares fit in the lowest orders m.

    Sums over pixels err mainly at the poles, which only low orders reach. So Jacobi's method is run on those
    alone, on rings that are thinned to as few pixels as those orders need. This step is its own transpose.
    """
    mmax, rings = min(_POLAR_ORDERS, lmax), healpix.ring_geometry(nside)
    lengths = np.minimum(rings["nphi"], 2 * mmax + 4).astype(int)
    areas = np.repeat(rings["nphi"] / lengths * healpix.resolution(nside) ** 2, lengths)
    rings |= {"nphi": lengths.astype(np.uint64), "ringstart": (lengths.cumsum() - lengths).astype(np.uint64)}
    options = {"lmax": lmax, "mmax": mmax, "spin": spin_of(sums), "nthreads": thread_count(), **rings}
    low = np.atleast_2d(sums)[:, : (mmax + 1) * (2 * lmax + 2 - mmax) // 2]
    wanted = low.copy()
    for _ in range(_ITERATIONS):
        low += wanted - sht.adjoint_synthesis(map=sht.synthesis(alm=low, **options) * areas, **options)
    return sums


def transposed(slopes: Array, nside: int, lmax: int, *, of_fit: bool) -> Array:
    """Turn a gradient for the coefficients of `quadrature`, or of the fit of `analysis`, into the map's."""
    wanted = slopes * (4 * math.pi / healpix.count(nside))
    wanted[..., lmax + 1 :] /= 2  # a synthesis counts each m > 0 twice
    return synthesis(_refined(wanted, nside, lmax) if of_fit else wanted, nside, lmax)


def fields_of(spins: tuple[int, ...]) -> list[slice]:
    """Give the rows of each field in a stack whose rows have these `spins`: one, or two for spin 2."""
    fields, start = [], 0
    while start < len(spins):
        stop = start + (2 if spins[start] else 1)
        fields.append(slice(start, stop))
        start = stop
    return fields


def quadrature_of_each(values: Array, spins: tuple[int, ...], lmax: int) -> Array:
    """Give the `quadrature` ``[row, n]`` of a stack of fields ``[row, pixel]``."""
    return np.vstack([quadrature(values[rows].squeeze(), lmax) for rows in fields_of(spins)])


def synthesis_of_each(
    alm: Array, spins: tuple[int, ...], nside: int, lmax: int, rings: Arrays | None = None
) -> Array:
    """Give the `synthesis` ``[row, pixel]`` of a stack of fields ``[row, n]``."""
    return np.vstack([synthesis(alm[rows].squeeze(), nside, lmax, rings) for rows in fields_of(spins)])


def cross_spectra(alm: Array, lmax: int) -> Array:
    """Give ``[l, channel, channel]``: the spectrum C_l of every pair in `alm` ``[channel, n]``."""
    multipoles = degrees(lmax)
    spectra = like(np.empty((lmax + 1, len(alm), len(alm))), alm)
    for a, b in itertools.combinations_with_replacement(range(len(alm)), 2):
        power = (alm[a] * alm[b].conj()).real
        power[lmax + 1 :] *= 2  # each m > 0 stands for -m too
        sums = linear(power, lambda each: np.bincount(multipoles, each), lambda slopes: slopes[multipoles])
        spectra[:, a, b] = spectra[:, b, a] = sums
    return spectra / like(2 * np.arange(lmax + 1) + 1, alm)[:, None, None]


def correlation(spectrum: Array) -> Array:
    """Give the correlation function of a spectrum C_l, at as many Gauss-Legendre nodes."""
    lmax = len(spectrum) - 1
    alm = spectrum * np.sqrt((2 * np.arange(lmax + 1) + 1) / (4 * np.pi))
    field = sht.synthesis_2d(alm=alm[None] + 0j, lmax=lmax, ntheta=lmax + 1, nphi=1, **_MERIDIAN)
    return np.asarray(field[0, :, 0])


def spectrum(correlation: Array, lmax: int) -> Array:
    """Undo `correlation`."""
    alm = sht.analysis_2d(map=correlation[None, :, None], lmax=lmax, **_MERIDIAN)[0].real
    return np.asarray(alm / np.sqrt((2 * np.arange(lmax + 1) + 1) / (4 * np.pi)))


def polarised_coupling(spectrum: Array, weights: Array, m: int, lmax: int) -> Array:
    """Give ``[2, l]``: the spectra that are seen when the correlation function of a spectrum is weighted.

    `weights` is given as `correlation` gives it. With ``m=0`` the spectrum is of a scalar and E, and the
    second row is zero. With ``m=2`` it is of E and E, and the second row is what turns into B and B.
    """
    top, grid = len(spectrum) - 1, {"mmax": m, "spin": 2, "geometry": "GL"}
    norm = np.sqrt(2 * np.arange(top + 1) + 1)
    alm = np.zeros((2, (m + 1) * (top + 1) - m * (m + 1) // 2), complex)
    alm[0, m - top - 1 :] = (spectrum * norm)[m:]  # at this m, spin harmonics are the Wigner d that we need
    field = sht.synthesis_2d(alm=alm, lmax=top, ntheta=top + 1, nphi=2 * m + 1, **grid)
    e, b = sht.analysis_2d(map=field * weights[:, None], lmax=lmax, **grid)[:, m - lmax - 1 :]
    return np.asarray(np.pad([e.real, abs(b.imag)], ((0, 0), (m, 0))) / norm[: lmax + 1])
