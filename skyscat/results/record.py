"""The one layout of a result: arrays by name, with the resamples among them, and attributes.

A job's work folder holds that as it is. A netCDF file holds it with what that format lacks spelled out:
a complex array as two real ones, a dict as JSON, and the names of a batch as a coordinate.
"""

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from skyscat.arrays import Array, Arrays, Json, is_complex
from skyscat.io import netcdf
from skyscat.results.labels import Coordinate

if TYPE_CHECKING:
    import xarray as xr

RESAMPLES = "_jackknife"  # ends the name of an array's resamples
RESAMPLE_AXIS = "resample"
_JSON_ATTRIBUTES = ("settings", "inputs")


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

    arrays: Arrays
    resamples: Arrays
    attributes: Json

    def to_arrays(self, content: str, coordinates: Mapping[str, Coordinate]) -> Arrays:
        """Give numeric arrays alone: "header" holds the bytes of a JSON text."""
        text = {name: c.values.tolist() for name, c in coordinates.items() if c.values.dtype.kind == "U"}
        header = json.dumps({"skyscat_content": content} | self.attributes | text)
        return self._joined() | {"header": np.frombuffer(header.encode(), np.uint8)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """Undo `to_arrays`."""
        numbers = {name: np.asarray(array) for name, array in arrays.items() if name != "header"}
        return cls._parted(numbers, json.loads(arrays["header"].tobytes()))

    def to_netcdf(
        self, content: str, coordinates: Mapping[str, Coordinate], dims: Callable[[str], tuple[str, ...]]
    ) -> netcdf.Contents:
        """Give what a file holds. `dims` names an array's axes. Real and imaginary parts go apart."""
        variables: dict[str, tuple[tuple[str, ...], Array]] = {}
        for name, array in self._joined().items():
            estimate = name.removesuffix(RESAMPLES)
            axes = dims(name) if name == estimate else (RESAMPLE_AXIS, *dims(estimate))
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

    def _joined(self) -> Arrays:
        return self.arrays | {name + RESAMPLES: array for name, array in self.resamples.items()}

    @classmethod
    def _parted(cls, arrays: Arrays, attributes: Json) -> Self:
        """Undo `_joined`."""
        own = {name: array for name, array in arrays.items() if not name.endswith(RESAMPLES)}
        resamples = {name.removesuffix(RESAMPLES): array for name, array in arrays.items() if name not in own}
        return cls(own, resamples, attributes)
