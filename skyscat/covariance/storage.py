"""Coefficients as a labelled dataset, and back."""

import dataclasses
from typing import Any

import numpy as np
import xarray as xr

from skyscat.arrays import Array
from skyscat.covariance import axes
from skyscat.covariance.coefficients import DIAGNOSTICS, Coefficients
from skyscat.covariance.settings import Settings
from skyscat.io.netcdf import stamp

CONTENT = "scattering covariances"
_RESAMPLES = "_jackknife"


def settings_to_attributes(settings: Settings) -> dict[str, Any]:
    """Give the settings as netCDF attributes, which cannot be None."""
    return {key: value for key, value in dataclasses.asdict(settings).items() if value is not None}


def settings_from_attributes(attributes: dict[Any, Any]) -> Settings:
    """Undo `settings_to_attributes`."""
    keys = [field.name for field in dataclasses.fields(Settings) if field.name in attributes]
    values = {key: np.asarray(attributes[key]).tolist() for key in keys}
    values["shape"] = tuple(np.ravel(values["shape"]).tolist())
    return Settings(**values)


def to_dataset(c: Coefficients) -> xr.Dataset:
    """Label every array. Complex ones become ``NAME_real`` and ``NAME_imag``."""
    variables: dict[str, Any] = {}
    for source, suffix, leading in ((c, "", ()), (c.resamples, _RESAMPLES, ("resample",))):
        for name in (*c.statistics, *DIAGNOSTICS) if source is not None else ():
            array = getattr(source, name)
            parts = {"_real": array.real, "_imag": array.imag} if np.iscomplexobj(array) else {"": array}
            variables |= {name + suffix + part: (leading + c.dims(name), a) for part, a in parts.items()}
    settings, used = c.settings, {dim for dims, _ in variables.values() for dim in dims}
    unit = {"units": settings.scale_unit}
    coordinates: dict[str, Any] = {
        "moment": list(axes.MOMENTS),
        "j": np.arange(settings.scales),
        "wavelength": ("j", settings.wavelengths, unit),
        "pixel_size": ("j", settings.pixel_sizes, unit),
        **{f"pair_j{3 - i}": ("pair", column) for i, column in enumerate(c.pairs.T)},
        **{f"triple_j{3 - i}": ("triple", column) for i, column in enumerate(c.triples.T)},
        **{dim: np.arange(settings.orientations) for dim in sorted(used) if dim.lstrip("d").startswith("l")},
    }
    if "l" in used:
        coordinates["angle"] = ("l", settings.angles, {"units": "deg"})
    if "harmonic" in used:
        coordinates["harmonic"] = list(c.compression or ())
    if settings.cells:
        coordinates["cell"] = ("cell", np.arange(c.S0.shape[-2]), {"ordering": "NESTED"})
    if c.names:
        coordinates["map"] = list(c.names)
    state = {
        "compression": "harmonics" if "harmonic" in used else c.compression,
        "normalization": c.normalization,
    }
    attributes = (
        stamp(CONTENT) | settings_to_attributes(settings) | {k: v or "none" for k, v in state.items()}
    )
    return xr.Dataset(
        variables, coordinates, attributes | ({"nside": settings.nside} if settings.nside else {})
    )


def from_dataset(dataset: xr.Dataset) -> Coefficients:
    """Undo `to_dataset`."""

    def read(name: str) -> Array | None:
        if f"{name}_real" not in dataset:
            return dataset[name].to_numpy() if name in dataset else None
        parts = np.stack([dataset[f"{name}_real"], dataset[f"{name}_imag"]], axis=-1)
        return parts.view(complex)[..., 0]

    state: dict[str, Any] = {
        key: dataset.attrs[key] for key in ("compression", "normalization") if dataset.attrs[key] != "none"
    }
    if "harmonic" in dataset.coords:
        state["compression"] = tuple(dataset["harmonic"].to_numpy().tolist())
    state["settings"] = settings_from_attributes(dataset.attrs)

    def coefficients(suffix: str, **more: Any) -> Coefficients:
        arrays: dict[str, Any] = {name: read(name + suffix) for name in (*axes.STATISTICS, *DIAGNOSTICS)}
        return Coefficients(**arrays, **state, **more)

    names = tuple(dataset["map"].to_numpy().tolist()) if "map" in dataset.coords else None
    return coefficients(
        "", names=names, resamples=coefficients(_RESAMPLES) if "resample" in dataset.dims else None
    )
