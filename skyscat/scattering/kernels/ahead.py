"""A program that compiles the two largest kernels of a default transform into the disk cache.

A job needs them last, so a spare core has time to compile them: see `runtime`. Nothing waits for this.
"""

import numpy as np

from skyscat.scattering.kernels.averages import average
from skyscat.scattering.kernels.products import add_products, products_of
from skyscat.scattering.kernels.tables import Patch, Stencil, partition


def transform_no_maps() -> None:
    """Call those kernels with the types of the default settings: float32, and four filters."""
    fields, turns, areas = (np.zeros(shape, np.float32) for shape in ((0, 1, 1, 1), (4, 4, 1), (1, 1)))
    rows, taps = np.zeros(1, np.uint32), np.zeros((1, 1), np.uint32)
    stencil, whole = Stencil(rows, rows, rows, rows, taps, turns, rows, taps), partition(rows)
    patch = Patch(1, taps, taps, taps, stencil, turns, stencil, stencil, areas, rows, whole)
    wanted = products_of(taps, rows, rows, rows, rows)
    add_products(fields, fields, patch, whole, wanted, np.zeros(fields.shape))
    average(fields, range(1), fields, 0, stencil, fields)


if __name__ == "__main__":
    transform_no_maps()
