"""xarray's objects, and the Zarr stores that it opens, as the `Archive` that a netCDF file would give."""

import os
import posixpath
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from skyscat.arrays import Json, PathLike
from skyscat.errors import InputError
from skyscat.io.archive import Archive, Member
from skyscat.io.stored import Stored, Variable

if TYPE_CHECKING:
    import xarray as xr

_LABELLED = (("xarray", "DataArray"), ("xarray", "Dataset"), ("pandas", "Series"))


def is_labelled(data: object) -> TypeGuard[Any]:
    """Tell one of xarray's objects, or a series of pandas, without importing those."""
    return any(isinstance(data, getattr(sys.modules.get(module), kind, ())) for module, kind in _LABELLED)


def arrays_of(dataset: "xr.Dataset") -> "dict[str, xr.DataArray]":
    """Give the fields of a dataset, each with all that the dataset says about it."""
    keys = _archive({"": dataset}).keys
    dataset = dataset.set_coords([name for name in dataset.data_vars if name not in keys]).squeeze()
    return {str(name): array.assign_attrs(dataset.attrs | array.attrs) for name, array in dataset.items()}


def stored_array(given: Any) -> Stored:
    """Describe an array that xarray has decoded. A valid range is then that of other, packed values."""
    import xarray as xr

    array = xr.DataArray(given)
    name = "" if array.name in (None, *array.coords) else str(array.name)
    attributes = {key: value for key, value in array.attrs.items() if not key.startswith("valid_")}
    variables = {name: array.assign_attrs(attributes).variable}
    for key, own in array.coords.items():  # dates become numbers, in whatever calendar they are
        plain = xr.Variable(own.dims, own.to_numpy(), own.attrs)
        variables[str(key)] = xr.coders.CFDatetimeCoder().encode(plain)
    return Archive({key: _member(own) for key, own in variables.items()}).stored(name)


def open_zarr(path: PathLike) -> Archive:
    """Open a Zarr store, which is a folder."""
    import xarray as xr

    if not any(os.path.exists(os.path.join(path, name)) for name in ("zarr.json", ".zgroup")):
        raise InputError("is a directory, and not a Zarr store")
    if not find_spec("zarr"):
        raise InputError("is a Zarr store, which needs a further package: pip install 'skyscat[zarr]'")
    options: Json = {"decode_cf": False, "consolidated": False, "create_default_indexes": False}
    return _archive(xr.open_groups(os.path.realpath(path), engine="zarr", **options))


def _archive(groups: "dict[str, xr.Dataset]") -> Archive:
    groups = {group.strip("/"): dataset for group, dataset in groups.items()}
    members = {
        posixpath.join(group, str(name)): _member(own, group)
        for group, dataset in groups.items()
        for name, own in dataset.variables.items()
    }
    return Archive(members, {group: dataset.attrs for group, dataset in groups.items()})


def _member(own: "xr.Variable", group: str = "") -> Member:
    dtype = own.dtype if isinstance(own.dtype, np.dtype) else np.dtype(object)  # pandas has types of its own
    array = Variable(own.shape, dtype, lambda index: own[index].to_numpy())
    return Member(array, own.attrs, tuple(posixpath.join(group, str(axis)) for axis in own.dims))
