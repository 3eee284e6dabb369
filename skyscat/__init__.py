"""Scattering covariances of the sky, and a classifier on top."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names are imported on first use, so that each program pays only for the libraries it needs.
_HOMES = {
    "AngularPowerSpectrum": "baselines.angular",
    "CNN": "baselines.cnn",
    "Coefficients": "covariance.coefficients",
    "DeltaVariance": "baselines.deltavariance",
    "Distance": "covariance.distance",
    "InputError": "errors",
    "LDA": "learn.lda",
    "PowerSpectrum": "baselines.spectrum",
    "RWST": "baselines.rwst",
    "Regressor": "learn.regression",
    "ScatCov": "covariance.scatcov",
    "SkyClassifier": "learn.classifier",
    "SkyMap": "io.skymap",
    "SkyRegressor": "learn.regressor",
    "Statistics": "baselines.statistics",
    "ThreePCF": "baselines.threepcf",
    "WST2D": "baselines.wst2d",
    "WST3D": "baselines.wst3d",
    "disc_mask": "masks",
    "galactic_cut": "masks",
    "load": "loading",
    "read_catalog": "io.catalog",
    "read_cube": "io.fields",
    "read_field": "io.fields",
    "read_map": "io.maps",
    "read_mask": "io.maps",
    "synthesize": "synthesis",
    "write_map": "io.maps",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from skyscat.baselines.angular import AngularPowerSpectrum as AngularPowerSpectrum
    from skyscat.baselines.cnn import CNN as CNN
    from skyscat.baselines.deltavariance import DeltaVariance as DeltaVariance
    from skyscat.baselines.rwst import RWST as RWST
    from skyscat.baselines.spectrum import PowerSpectrum as PowerSpectrum
    from skyscat.baselines.statistics import Statistics as Statistics
    from skyscat.baselines.threepcf import ThreePCF as ThreePCF
    from skyscat.baselines.wst2d import WST2D as WST2D
    from skyscat.baselines.wst3d import WST3D as WST3D
    from skyscat.covariance.coefficients import Coefficients as Coefficients
    from skyscat.covariance.distance import Distance as Distance
    from skyscat.covariance.scatcov import ScatCov as ScatCov
    from skyscat.errors import InputError as InputError
    from skyscat.io.catalog import read_catalog as read_catalog
    from skyscat.io.fields import read_cube as read_cube
    from skyscat.io.fields import read_field as read_field
    from skyscat.io.maps import read_map as read_map
    from skyscat.io.maps import read_mask as read_mask
    from skyscat.io.maps import write_map as write_map
    from skyscat.io.skymap import SkyMap as SkyMap
    from skyscat.learn.classifier import SkyClassifier as SkyClassifier
    from skyscat.learn.lda import LDA as LDA
    from skyscat.learn.regression import Regressor as Regressor
    from skyscat.learn.regressor import SkyRegressor as SkyRegressor
    from skyscat.loading import load as load
    from skyscat.masks import disc_mask as disc_mask
    from skyscat.masks import galactic_cut as galactic_cut
    from skyscat.synthesis import synthesize as synthesize


def __getattr__(name: str) -> Any:
    if name == "simulate":
        return importlib.import_module("skyscat.simulate")
    if name not in _HOMES:
        raise AttributeError(f"module 'skyscat' has no attribute {name!r}")
    return getattr(importlib.import_module(f"skyscat.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*_HOMES, "simulate", "__version__"])
