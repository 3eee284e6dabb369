"""The power that doubling a map adds to the sharp wavelet's two finest scales.

Doubling leaves faint copies of each wave, displaced by the vectors of the grid's reciprocal lattice.
A wavelet on the doubled map reads them as more power. The way down then folds them back onto the
wave itself, and so changes its amplitude. Both depend on the shape of the pixels and on the
wavelet's direction, and would print the grid on S2 by up to 8%.
"""

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.geometry.rings import Rings

_STEPS = 24  # wavenumbers along each axis: the spectra are smooth
_NEIGHBOURS = np.array([(m, n) for m in (-1, 0, 1) for n in (-1, 0, 1) if m or n])


def reciprocal_vectors(rings: Rings, ring: Array, longitude: Array) -> Array:
    """Give ``[pixel, 8]``: the shortest ones about some pixels, as south + i east in radians per pixel."""
    east = 2 * np.pi * np.sin(rings.colatitude[ring]) / rings.size[ring] / rings.resolution
    is_northern = 2 * ring < len(rings.size)
    inwards = np.where(is_northern, ring + 1, ring - 1)
    stagger = (rings.origin[inwards] - longitude) * rings.size[inwards] / (2 * np.pi) % 1
    along = 1j * east
    across = np.where(is_northern, 1, -1) / east + stagger * along  # a pixel has unit area
    return np.asarray(2j * np.pi * np.c_[across, along] @ _NEIGHBOURS.T)


def excess_power(
    shifts: Array, doubled: bool, carrier: float, envelope: float, blur: float, band_limit: float
) -> Array:
    """Give the share of a wavelet's power, on a sky of C_l ~ l^-3, that the copies at the `shifts` add.

    Parameters
    ----------
    shifts
        ``[..., copy]``: the `reciprocal_vectors`, with the wavelet's direction as their real axis.
    doubled
        Whether the wavelet reads the doubled map, or what the way down has made of it.
    carrier, envelope
        The wavelet's wavenumber and the variance of its envelope, in the pixels that it reads.
    blur
        The variance of doubling's Gaussian, and of the way down's, in the map's pixels.
    band_limit
        The sky's highest wavenumber.

    """
    k = (np.arange(_STEPS) + 0.5 - _STEPS / 2) * (2 * band_limit / _STEPS)
    wavenumber = np.hypot(k[:, None], k)
    sky = (wavenumber < band_limit) / wavenumber**3

    def response(shift: Array, along: bool) -> Array:
        """Give ``[..., k]``: one axis's factor in the power that is read of the waves' copies."""
        copy = k + shift[..., None]
        read = copy / 2 if doubled else k
        phase = envelope * carrier * read
        wavelet = np.exp(-envelope * read**2 / 2) * (np.expm1(phase) - phase if along else 1)
        return np.asarray(wavelet**2 * np.exp(-blur * copy**2) * (1 if doubled else np.exp(-blur * k**2)))

    def power(shift: Array) -> Array:
        return np.asarray(np.vecdot(response(shift.real, True) @ sky, response(shift.imag, False)))

    # A copy that is folded back adds to the amplitude, and so twice to the power.
    return np.asarray((1 if doubled else 2) * power(shifts).sum(axis=-1) / power(np.zeros(1)))
