"""The wavenumber to which each wavelet responds most. Labelling a result needs these, but no kernel."""

import math

import numpy as np

from skyscat.arrays import Array
from skyscat.sphere import healpix

# As foscat has them, in radians per pixel, by geometry and kernel size.
WAVENUMBERS = {
    ("healpix", 3): math.pi / math.sqrt(2),
    ("healpix", 5): 0.75 * math.pi,
    ("2d", 5): 0.72 * math.pi,
    ("1d", 5): 0.5 * math.pi,
}

# Where the windows peak, in radians per pixel of each scale's grid, by wavelet and kernel size.
# The last figure holds for every coarser scale. The tests hold them to `windows.window`.
PEAKS = {
    ("sharp", 3): (2.08, 1.78, 1.72, 1.70),
    ("sharp", 5): (1.04, 1.66, 1.73, 1.76),
    ("uniform", 3): (1.56, 1.27, 1.22, 1.20),
    ("uniform", 5): (1.06, 1.25, 1.32, 1.35),
    ("foscat", 3): (2.46, 1.61, 1.51, 1.48),
    ("foscat", 5): (1.17, 1.38, 1.47, 1.51),
}


def multipoles(nside: int, wavelet: str, kernel_size: int, scales: int) -> Array:
    """Give ``[scale]``: the multipole at which each scale's window peaks, for maps of that nside."""
    finest = healpix.resolution(2 * nside if kernel_size > 3 else nside)
    scale = np.arange(scales)
    wavenumbers = np.take(PEAKS[wavelet, kernel_size], scale, mode="clip") / (finest * 2.0**scale)
    return np.asarray(np.sqrt(wavenumbers**2 + 0.25) - 0.5)  # l (l + 1) is the square of a wavenumber
