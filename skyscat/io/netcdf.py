"""The versioned netCDF file that holds coefficients or a model."""

import io
import json
from typing import TYPE_CHECKING, Any

from skyscat import memory
from skyscat.arrays import PathLike
from skyscat.errors import InputError
from skyscat.io.containers import parsing
from skyscat.io.output import new_file

if TYPE_CHECKING:
    import xarray as xr

FORMAT_VERSION = 1


def stamp(content: str) -> dict[str, str | int]:
    """Give the attributes that mark a dataset as skyscat's."""
    from skyscat import __version__

    return {"skyscat_content": content, "skyscat_format": FORMAT_VERSION, "skyscat_version": __version__}


def with_inputs(dataset: "xr.Dataset", inputs: dict[str, Any]) -> "xr.Dataset":
    """Add a record of what a result was made from, as JSON in the attribute ``inputs``."""
    return dataset.assign_attrs(inputs=json.dumps(inputs))


def write_dataset(path: PathLike, dataset: "xr.Dataset", *, overwrite: bool) -> None:
    """Write a dataset, whole or not at all, with a checksum on each array of numbers."""
    dataset = dataset.copy()
    for variable in dataset.variables.values():
        if variable.ndim and variable.size and variable.dtype.kind in "biuf":
            variable.encoding = variable.encoding | {"fletcher32": True, "contiguous": False}
    with new_file(path, overwrite=overwrite) as draft:
        image = io.BytesIO()  # HDF5 does not recover from a failed write, as on a full disk
        dataset.to_netcdf(image, engine="h5netcdf")
        draft.write_bytes(image.getbuffer())


def read_dataset(path: PathLike) -> "xr.Dataset":
    """Read a file that skyscat wrote, into memory."""
    import xarray as xr

    with parsing(path, "skyscat netCDF"), open(path, "rb") as stream:
        _check_header(stream)
        return xr.load_dataset(stream, engine="h5netcdf")


def _check_header(stream: io.BufferedReader) -> None:
    """Look before xarray does, which reads coordinates of any size on opening."""
    import h5py

    with h5py.File(stream) as file:
        if "skyscat_format" not in file.attrs:
            raise InputError("not a file that skyscat wrote")
        if (version := file.attrs["skyscat_format"].item()) > FORMAT_VERSION:
            raise InputError(
                f"format {version} is newer than this skyscat reads ({FORMAT_VERSION}); upgrade it"
            )
        size = sum(array.nbytes for array in file.values() if isinstance(array, h5py.Dataset))
    memory.require(2 * size, "loading it", "open it with xarray, which reads in parts")
    stream.seek(0)
