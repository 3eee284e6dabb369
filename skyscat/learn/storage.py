"""The parts of a trained model as labelled datasets, and back."""

import dataclasses
import json
from typing import Any

import numpy as np
import xarray as xr

from skyscat.covariance.settings import Settings
from skyscat.covariance.storage import settings_from_attributes, settings_to_attributes
from skyscat.descriptors import descriptor_class, descriptor_name
from skyscat.errors import InputError
from skyscat.io.skymap import SkyMap
from skyscat.learn.calibration import Classification, HeldOut
from skyscat.learn.discriminant import Discriminant
from skyscat.learn.features import AnySettings, BaselineSettings
from skyscat.learn.regression import HeldOutErrors, Regression

_DISCRIMINANT = {
    "means": ("class", "feature"),
    "covariances": ("class", "feature", "feature2"),
    "priors": ("class",),
    "total": ("feature", "feature2"),
    "core": ("feature",),
    "core_covariances": ("class", "core_feature", "core_feature2"),
}
_REGRESSION = {
    "mean": ("feature",),
    "deviation": ("feature",),
    "correlation": ("varying", "varying2"),
    "level": ("target",),
    "scale": ("target",),
    "span": ("end", "target"),
    "projection": ("varying", "axis"),
    "centres": ("centre", "axis"),
    "weights": ("function", "target"),
    "cue_span": ("end", "cue"),
    "cue_weights": ("term", "target"),
    "typical": ("moment",),
}
_SCORES = {
    "rms": ("target",),
    "bias": ("target",),
    "interval": ("end", "target"),
    "chance": ("target",),
    "coverage": ("error_bars", "target"),
    "points": ("point", "column", "target"),
}
_COUNTS = ("samples", "groups", "folds")


def as_json(parameters: dict[str, Any]) -> str:
    """Write parameters as an attribute can hold them."""
    return json.dumps(parameters, default=_plain_value)


def _plain_value(value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray | range):
        raise InputError(f"a model cannot store the setting {value!r}")
    return np.asarray(value).tolist()


def descriptor_attributes(descriptor: Any, settings: AnySettings) -> dict[str, Any]:
    """Give a descriptor and its resolved settings as netCDF attributes."""
    parameters = descriptor.get_params()
    if isinstance(settings, Settings):
        attributes = settings_to_attributes(settings)
    else:
        attributes = {"geometry": settings.geometry, "settings": json.dumps(dataclasses.asdict(settings))}
    named = {
        "descriptor_name": descriptor_name(descriptor),
        "descriptor": as_json(parameters),
    }
    return attributes | named


def descriptor_from(stored: dict[Any, Any]) -> tuple[Any, AnySettings]:
    """Undo `descriptor_attributes`."""
    descriptor = descriptor_class(stored["descriptor_name"])(**json.loads(stored["descriptor"]))
    if "settings" not in stored:
        return descriptor, settings_from_attributes(stored)
    settings = json.loads(stored["settings"])
    return descriptor, BaselineSettings(**settings | {"shape": tuple(settings["shape"])})


def mask_variable(mask: Any) -> xr.Variable:
    """Lay out the mask that a model's maps shared: a `SkyMap` or an array."""
    if not isinstance(mask, SkyMap):
        return xr.Variable(("z", "y", "x")[-mask.ndim :], mask.astype(float), encoding={"zlib": True})
    described = {"ordering": "NESTED", "frame": mask.frame or "unknown"}
    return xr.Variable("pixel", mask.values, described, {"zlib": True})


def mask_from(dataset: xr.Dataset) -> Any:
    """Undo `mask_variable`, or give None if there is no mask."""
    if "mask" not in dataset:
        return None
    values, frame = dataset["mask"].to_numpy(), dataset["mask"].attrs.get("frame")
    return SkyMap(values, nest=True, frame=None if frame == "unknown" else frame) if frame else values


def classification_dataset(model: Classification) -> xr.Dataset:
    """Lay out a discriminant, its calibration and its held-out scores."""
    dataset = xr.Dataset(
        {name: (dims, getattr(model.discriminant, name)) for name, dims in _DISCRIMINANT.items()}
    )
    dataset["typical_distance"] = ("class", "view", "moment"), model.typical
    dataset.attrs["sharpness"] = model.sharpness
    if scores := model.held_out:
        dataset["confusion"] = ("class", "predicted"), scores.confusion
        dataset["plane"] = ("point", "column"), scores.plane
        dataset.attrs |= {"interval": scores.interval, "groups": scores.groups, "folds": scores.folds}
    return dataset


def classification_from(dataset: xr.Dataset, method: str, pca: int | None) -> Classification:
    """Undo `classification_dataset`."""
    stored, scores = dataset.attrs, None
    if "confusion" in dataset:
        low, high = stored["interval"].tolist()
        counts = int(stored["groups"]), int(stored["folds"])
        scores = HeldOut(dataset["confusion"].to_numpy(), (low, high), *counts, dataset["plane"].to_numpy())
    arrays = {name: dataset[name].to_numpy() for name in _DISCRIMINANT}
    discriminant = Discriminant(**arrays, method=method, pca=pca)
    return Classification(
        discriminant, float(stored["sharpness"]), dataset["typical_distance"].to_numpy(), scores
    )


def regression_dataset(model: Regression) -> xr.Dataset:
    """Lay out a regression and its held-out scores."""
    variables = {name: (_REGRESSION[name], array) for name, array in model.arrays().items()}
    variables |= {name: (dims, getattr(model.held_out, name)) for name, dims in _SCORES.items()}
    return xr.Dataset(variables, attrs={name: getattr(model.held_out, name) for name in _COUNTS})


def regression_from(dataset: xr.Dataset) -> Regression:
    """Undo `regression_dataset`."""
    scores: dict[str, Any] = {name: dataset[name].to_numpy() for name in _SCORES}
    scores |= {name: int(dataset.attrs[name]) for name in _COUNTS}
    return Regression.from_arrays(
        {name: dataset[name].to_numpy() for name in _REGRESSION}, HeldOutErrors(**scores)
    )
