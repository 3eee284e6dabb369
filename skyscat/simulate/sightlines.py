"""The kernel that reads a periodic cube along lines of sight."""

import math

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.kernels.runtime import kernel


@kernel
def summed(cube: Array, origin: Array, rays: Array, radii: Array) -> Array:
    """Sum a cube ``[z, y, x]``, read trilinearly, at ``origin + radius * ray``. Vectors are (x, y, z)."""
    sums, (depth, height, width) = np.zeros(len(rays)), cube.shape
    for ray in range(len(rays)):
        for radius in radii:
            x = origin[0] + radius * rays[ray, 0]
            y = origin[1] + radius * rays[ray, 1]
            z = origin[2] + radius * rays[ray, 2]
            i, j, k = math.floor(x), math.floor(y), math.floor(z)
            for plane, plane_weight in ((k % depth, k + 1 - z), ((k + 1) % depth, z - k)):
                for row, row_weight in ((j % height, j + 1 - y), ((j + 1) % height, y - j)):
                    left, right = cube[plane, row, i % width], cube[plane, row, (i + 1) % width]
                    sums[ray] += plane_weight * row_weight * ((i + 1 - x) * left + (x - i) * right)
    return sums
