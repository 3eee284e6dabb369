"""Opening the files that skyscat writes."""

import pkgutil
from typing import Any

from skyscat.arrays import PathLike
from skyscat.io.containers import parsing
from skyscat.io.netcdf import read_dataset
from skyscat.results.result import Result

# The function that reads each kind of model. It is imported on use, since models need the kernels.
MODELS = {
    "classifier": "skyscat.learn.classifier:SkyClassifier.from_dataset",
    "regressor": "skyscat.learn.regressor:SkyRegressor.from_dataset",
}


def load(path: PathLike) -> Any:
    """Read a netCDF file that skyscat wrote.

    Parameters
    ----------
    path
        The file, from any release.

    Returns
    -------
    Coefficients, Statistics, SkyClassifier or SkyRegressor
        Whichever was saved.

    Raises
    ------
    InputError
        If the file is damaged, is not skyscat's, or has a newer format.

    Examples
    --------
    >>> skyscat.ScatCov("1d", scales=3)(np.random.default_rng(0).normal(size=256)).save("noise.nc")
    >>> skyscat.load("noise.nc").S2.shape
    (3, 1)

    """
    dataset = read_dataset(path)
    with parsing(path, "skyscat netCDF"):
        content = dataset.attrs["skyscat_content"]
        if content in MODELS:
            return pkgutil.resolve_name(MODELS[content])(dataset)
        return Result.from_xarray(dataset)
