"""The kernels of each device, behind one set of names."""

import functools
from typing import Any, cast

from skyscat.arrays import Array
from skyscat.kernels import averages, backward, linear_back, packing, products, stokes, tables, wavelets


class Kernels:
    """Numba's kernels, on the processor. Another device has methods of the same names.

    Fields live on the device. Tables, the input and the totals are NumPy arrays, and covers are
    worked out on the processor and then `put` on the device.
    """

    allocate: Any = staticmethod(tables.empty_fields)
    workspace: Any = staticmethod(tables.Workspace().fields)
    pack: Any = staticmethod(packing.pack)
    copy_rows: Any = staticmethod(packing.copy_rows)
    average: Any = staticmethod(averages.average)
    combine: Any = staticmethod(stokes.combine)
    write_moduli: Any = staticmethod(wavelets.write_moduli)
    add_products: Any = staticmethod(products.add_products)

    pack_back: Any = staticmethod(linear_back.pack_back)
    copy_rows_back: Any = staticmethod(linear_back.copy_rows_back)
    average_back: Any = staticmethod(linear_back.average_back)
    combine_back: Any = staticmethod(stokes.combine_back)
    write_moduli_back: Any = staticmethod(backward.write_moduli_back)
    add_products_back: Any = staticmethod(backward.add_products_back)

    def put(self, array: Array) -> Any:
        """Move an array to the device."""
        return array


NUMBA = Kernels()


@functools.cache
def kernels_for(device: str) -> Kernels:
    """Give the kernels of "cpu" or of a CUDA device."""
    if device == "cpu":
        return NUMBA
    from skyscat.kernels.tensors import TorchKernels, cuda_device

    return cast(Kernels, TorchKernels(cuda_device(device)))
