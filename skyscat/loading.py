"""Opening the files that skyscat writes."""

from typing import Any

from skyscat._typing import PathLike
from skyscat.baselines import storage as baselines
from skyscat.baselines.statistics import CONTENT as BASELINES
from skyscat.covariance import storage as coefficients
from skyscat.io.containers import parsing
from skyscat.io.netcdf import read_dataset
from skyscat.learn import regress_storage as regressors
from skyscat.learn import storage as classifiers

_READERS = {
    coefficients.CONTENT: coefficients.from_dataset,
    classifiers.CONTENT: classifiers.from_dataset,
    regressors.CONTENT: regressors.from_dataset,
    BASELINES: baselines.from_dataset,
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
        return _READERS[dataset.attrs["skyscat_content"]](dataset)
