"""The kernels of each device, behind one set of names."""

import functools
from typing import cast

from skyscat.arrays import Array
from skyscat.scattering.kernels import (
    averages,
    backward,
    linear_back,
    packing,
    products,
    stokes,
    tables,
    wavelets,
)


class Kernels:
    """Numba's kernels, on the processor. Another device has methods of the same names.

    Fields live on the device. Tables, the input and the totals are NumPy arrays, and masks are
    worked out on the processor and then `put` on the device.
    """

    allocate = staticmethod(tables.empty_fields)
    workspace = staticmethod(tables.Workspace().fields)
    pack = staticmethod(packing.pack)
    copy_rows = staticmethod(packing.copy_rows)
    average = staticmethod(averages.average)
    combine = staticmethod(stokes.combine)
    write_moduli = staticmethod(wavelets.write_moduli)
    add_products = staticmethod(products.add_products)

    pack_back = staticmethod(linear_back.pack_back)
    copy_rows_back = staticmethod(linear_back.copy_rows_back)
    average_back = staticmethod(linear_back.average_back)
    combine_back = staticmethod(stokes.combine_back)
    write_moduli_back = staticmethod(backward.write_moduli_back)
    add_products_back = staticmethod(backward.add_products_back)

    def put(self, array: Array) -> Array:
        """Move an array to the device."""
        return array


NUMBA = Kernels()


@functools.cache
def kernels_for(device: str) -> Kernels:
    """Give the kernels of "cpu" or of a CUDA device."""
    if device == "cpu":
        return NUMBA
    from skyscat.scattering.kernels.tensors import TorchKernels, cuda_device

    return cast(Kernels, TorchKernels(cuda_device(device)))
