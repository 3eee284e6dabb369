"""Opening the files that skyscat writes."""

import importlib
from typing import Any

from skyscat.arrays import PathLike
from skyscat.io.containers import parsing
from skyscat.io.netcdf import read_dataset

# The module that reads each content. It is imported on use, since models need the kernels.
_READERS = {
    "scattering covariances": "covariance.storage",
    "baseline statistics": "baselines.storage",
    "classifier": "learn.classifier",
    "regressor": "learn.regressor",
}


def load(path: PathLike) -> Any:
    """Read the `Coefficients`, `Statistics`, `SkyClassifier` or `SkyRegressor` that a netCDF file holds.

    Raises
    ------
    InputError
        If the file is damaged, is not skyscat's, or has a newer format.

    """
    dataset = read_dataset(path)
    with parsing(path, "skyscat netCDF"):
        reader = _READERS[dataset.attrs["skyscat_content"]]
        return importlib.import_module(f"skyscat.{reader}").from_dataset(dataset)
