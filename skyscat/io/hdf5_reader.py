"""Opening HDF5 and netCDF files.

h5py and SciPy open them. xarray is imported only for values that need decoding, since that import adds a
quarter to a cold ``skyscat stats`` at nside 64.
"""

import io
import posixpath
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.io.archive import Archive, Member
from skyscat.io.healsparse_maps import healsparse_table
from skyscat.io.stored import Choice, Index, OpenFile, Variable, choose


@contextmanager
def open_hdf5(stream: io.BufferedReader, hdu: Choice) -> Iterator[OpenFile]:
    """Open an HDF5 file, which netCDF-4 files are too."""
    import h5py

    def member(dataset: h5py.Dataset) -> Member:
        def raw(index: Index) -> Array:
            if dataset.is_virtual:  # whose parts, if absent, would be read as zeros
                raise InputError(f"{dataset.name} is a virtual dataset; give a file that holds the values")
            return np.asarray(dataset[index])

        dtype = np.dtype("S") if h5py.check_string_dtype(dataset.dtype) else dataset.dtype
        return Member(Variable(dataset.shape, dtype, raw), dataset.attrs, dimensions(dataset))

    def dimensions(dataset: h5py.Dataset) -> tuple[str, ...]:
        if "DIMENSION_LIST" not in dataset.attrs:  # which is far quicker than asking each axis
            return (dataset.name.lstrip("/"),) if dataset.is_scale and dataset.ndim == 1 else ()
        scales = [axis[0].name.lstrip("/") for axis in dataset.dims if len(axis)]
        return tuple(scales) if len(scales) == dataset.ndim else ()

    def has_values(dataset: h5py.Dataset) -> bool:
        bare_dimension = "not a netCDF variable" in str(dataset.attrs.get("NAME"))
        return dataset.shape is not None and not bare_dimension

    with h5py.File(stream) as file:
        nodes: dict[str, h5py.HLObject] = {"": file}
        file.visititems(nodes.__setitem__)
        if sparse := [posixpath.dirname(key) for key in nodes if key.endswith("/cov_index_map")]:
            yield healsparse_table(stream.name, choose(sparse, hdu, "map"))
            return
        datasets = {key: node for key, node in nodes.items() if isinstance(node, h5py.Dataset)}
        members = {key: member(dataset) for key, dataset in datasets.items() if has_values(dataset)}
        groups = {key: node.attrs for key, node in nodes.items() if key not in datasets}
        yield Archive(members, groups).choose(hdu)


@contextmanager
def open_netcdf3(stream: io.BufferedReader, hdu: Choice) -> Iterator[OpenFile]:
    """Open a netCDF file of the classic format."""
    from scipy.io import netcdf_file

    if stream.peek().startswith(b"CDF\x05"):
        raise InputError("is in netCDF's format CDF-5; convert it with: nccopy -k nc4 OLD NEW")
    # SciPy warns on closing that arrays still map the file; they are copied before they leave.
    with (
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
        netcdf_file(stream, mmap=True) as file,
    ):
        members = {
            key: Member(Variable.of(own.data), own._attributes, own.dimensions)
            for key, own in file.variables.items()
        }
        yield Archive(members, {"": file._attributes}).choose(hdu)
