"""The versioned netCDF file that holds coefficients or a model."""

from typing import TYPE_CHECKING

from skyscat._typing import PathLike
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


def write_dataset(path: PathLike, dataset: "xr.Dataset", *, overwrite: bool) -> None:
    """Write a dataset, whole or not at all."""
    with new_file(path, overwrite=overwrite) as draft:
        dataset.to_netcdf(draft, engine="h5netcdf")


def read_dataset(path: PathLike) -> "xr.Dataset":
    """Read a file that skyscat wrote, into memory."""
    import xarray as xr

    with parsing(path, "skyscat netCDF"), open(path, "rb") as stream:
        dataset = xr.load_dataset(stream, engine="h5netcdf")
        if "skyscat_format" not in dataset.attrs:
            raise InputError("not a file that skyscat wrote")
        if (version := dataset.attrs["skyscat_format"]) > FORMAT_VERSION:
            raise InputError(
                f"format {version} is newer than this skyscat reads ({FORMAT_VERSION}); upgrade it"
            )
    return dataset
