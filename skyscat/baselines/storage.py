"""A baseline's statistics as a labelled dataset, and back."""

import json
from typing import Any

import xarray as xr

from skyscat.baselines.statistics import CONTENT, Statistics, restored
from skyscat.io.netcdf import stamp


def to_dataset(result: Statistics) -> xr.Dataset:
    """Label every array. A complex one becomes ``NAME_real`` and ``NAME_imag``."""
    variables: dict[str, Any] = {}
    for name, array in result.arrays.items():
        dims = result.dims(name)
        if array.dtype.kind == "c":
            variables |= {f"{name}_real": (dims, array.real), f"{name}_imag": (dims, array.imag)}
        else:
            variables[name] = dims, array
    used = {dim for dims, _ in variables.values() for dim in dims}
    coordinates: dict[str, Any] = {name: c for name, c in result.coordinates.items() if c[0] in used}
    if result.names:
        coordinates["map"] = list(result.names)
    attributes = stamp(CONTENT) | {"descriptor": result.kind, "settings": json.dumps(result.settings)}
    return xr.Dataset(variables, coordinates, attributes)


def from_dataset(dataset: xr.Dataset) -> Statistics:
    """Undo `to_dataset`."""
    arrays = {str(name): variable.to_numpy() for name, variable in dataset.data_vars.items()}
    for name in [key.removesuffix("_real") for key in arrays if key.endswith("_real")]:
        arrays[name] = arrays[f"{name}_real"].astype(complex)
        arrays[name].imag = arrays[f"{name}_imag"]
    names = dataset["map"].to_numpy().tolist() if "map" in dataset.coords else None
    return restored(dataset.attrs["descriptor"], arrays, json.loads(dataset.attrs["settings"]), names)
