"""How a result is laid out: as the variables of a netCDF file, or as plain arrays for a job's work folder."""

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from skyscat.arrays import Array, is_complex
from skyscat.io import netcdf

if TYPE_CHECKING:
    import xarray as xr

RESAMPLES = "_jackknife"  # ends the name of an array's resamples
_JSON_ATTRIBUTES = ("settings", "inputs")  # netCDF holds no dicts


class Coordinate(NamedTuple):
    """Labels along an axis, with netCDF attributes such as their unit."""

    axis: str
    values: Array
    attributes: Mapping[str, str] = {}


class Record(NamedTuple):
    """All that a result holds, as arrays and as what JSON can write.

    Attributes
    ----------
    arrays, resamples
        The result's arrays by name, and those of its jackknife, which may be none.
    attributes
        Its settings, and its "names", "axis_names" and "inputs". In a record that was read, they also
        have each coordinate that holds text.

    """

    arrays: dict[str, Array]
    resamples: dict[str, Array]
    attributes: dict[str, Any]

    def to_arrays(self, content: str, coordinates: Mapping[str, Coordinate]) -> dict[str, Array]:
        """Give numeric arrays alone: "header" holds the bytes of a JSON text."""
        text = {name: c.values.tolist() for name, c in coordinates.items() if c.values.dtype.kind == "U"}
        header = json.dumps({"skyscat_content": content} | self.attributes | text)
        resamples = {name + RESAMPLES: array for name, array in self.resamples.items()}
        return self.arrays | resamples | {"header": np.frombuffer(header.encode(), np.uint8)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """Undo `to_arrays`."""
        numbers = {name: np.asarray(array) for name, array in arrays.items() if name != "header"}
        return cls._parted(numbers, json.loads(arrays["header"].tobytes()))

    def to_netcdf(
        self, content: str, coordinates: Mapping[str, Coordinate], dims: Callable[[str], tuple[str, ...]]
    ) -> netcdf.Contents:
        """Give what a file holds. `dims` names an array's axes. Real and imaginary parts go apart."""
        whole = {name: (dims(name), array) for name, array in self.arrays.items()}
        whole |= {name + RESAMPLES: (("resample", *dims(name)), a) for name, a in self.resamples.items()}
        variables: dict[str, tuple[tuple[str, ...], Array]] = {}
        for name, (axes, array) in whole.items():
            parts = {"_real": array.real, "_imag": array.imag} if is_complex(array) else {"": array}
            variables |= {name + ending: (axes, part) for ending, part in parts.items()}

        used = {axis for axes, _ in variables.values() for axis in axes}
        labels = {name: tuple(along) for name, along in coordinates.items() if along.axis in used}
        attributes = {key: value for key, value in self.attributes.items() if value is not None}
        if names := attributes.pop("names", None):
            first_axis = dims(next(iter(self.arrays)))[0]
            labels[first_axis] = first_axis, list(names)
        attributes |= {key: json.dumps(attributes[key]) for key in _JSON_ATTRIBUTES if key in attributes}
        return netcdf.Contents(variables, labels, netcdf.stamp(content) | attributes)

    @classmethod
    def from_netcdf(cls, dataset: "xr.Dataset") -> Self:
        """Undo `to_netcdf`, for a file that xarray has opened."""
        arrays = {str(name): variable.to_numpy() for name, variable in dataset.data_vars.items()}
        for name in [key.removesuffix("_real") for key in arrays if key.endswith("_real")]:
            arrays[name] = arrays.pop(f"{name}_real").astype(complex)
            arrays[name].imag = arrays.pop(f"{name}_imag")

        attributes = {key: np.asarray(value).tolist() for key, value in dataset.attrs.items()}
        attributes |= {key: json.loads(attributes[key]) for key in _JSON_ATTRIBUTES if key in attributes}
        if "axis_names" in attributes:  # netCDF gives a list of one as that one
            attributes["axis_names"] = np.ravel(attributes["axis_names"]).tolist()
        coordinates = dataset.coords.items()
        text = {str(name): c.to_numpy().tolist() for name, c in coordinates if c.dtype.kind in "OU"}
        first_axis = attributes.get("axis_names", ["map"])[0]
        return cls._parted(arrays, attributes | text | {"names": text.get(first_axis) or text.get("batch0")})

    @classmethod
    def _parted(cls, arrays: dict[str, Array], attributes: dict[str, Any]) -> Self:
        """Tell the resamples from the result's own arrays, by their names."""
        own = {name: array for name, array in arrays.items() if not name.endswith(RESAMPLES)}
        resamples = {name.removesuffix(RESAMPLES): array for name, array in arrays.items() if name not in own}
        return cls(own, resamples, attributes)
