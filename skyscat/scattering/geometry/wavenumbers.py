"""The wavenumber of each wavelet as foscat has it, in radians per pixel, by geometry and kernel size."""

import math

WAVENUMBERS = {
    ("healpix", 3): math.pi / math.sqrt(2),
    ("healpix", 5): 0.75 * math.pi,
    ("2d", 5): 0.72 * math.pi,
    ("1d", 5): 0.5 * math.pi,
}
