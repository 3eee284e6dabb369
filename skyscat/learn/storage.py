"""Trained models as labelled datasets, and back: what all store, and a classifier's own part."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from skyscat.covariance.settings import Settings
from skyscat.covariance.storage import settings_from_attributes, settings_to_attributes
from skyscat.descriptors import descriptor_class, descriptor_name
from skyscat.errors import InputError
from skyscat.io.netcdf import stamp, with_inputs
from skyscat.io.skymap import SkyMap
from skyscat.learn.classifier import SkyClassifier
from skyscat.learn.discriminant import Discriminant
from skyscat.learn.features import AnySettings, BaselineSettings, table_of
from skyscat.learn.model import SkyModel
from skyscat.learn.training import HeldOut, Model

CONTENT = "classifier"
_Model = TypeVar("_Model", bound=SkyModel)
_ARRAYS = {
    "means": ("class", "feature"),
    "covariances": ("class", "feature", "feature2"),
    "priors": ("class",),
    "total": ("feature", "feature2"),
    "core": ("feature",),
    "core_covariances": ("class", "core_feature", "core_feature2"),
}


def _plain_value(value: Any) -> Any:
    """Give a setting as JSON can hold it."""
    if not isinstance(value, np.generic | np.ndarray | range):
        raise InputError(f"a model cannot store the setting {value!r}")
    return np.asarray(value).tolist()


def _descriptor_attributes(descriptor: Any, settings: AnySettings) -> dict[str, Any]:
    """Give a descriptor and its resolved settings as netCDF attributes."""
    parameters = descriptor.get_params()
    if isinstance(settings, Settings):
        parameters |= {"dtype": settings.dtype, "wavelet": settings.wavelet}
        attributes = settings_to_attributes(settings)
    else:
        attributes = {"geometry": settings.geometry, "settings": json.dumps(dataclasses.asdict(settings))}
    named = {
        "descriptor_name": descriptor_name(descriptor),
        "descriptor": json.dumps(parameters, default=_plain_value),
    }
    return attributes | named


def _descriptor_from_attributes(stored: dict[Any, Any]) -> tuple[Any, AnySettings]:
    """Undo `_descriptor_attributes`."""
    descriptor = descriptor_class(stored["descriptor_name"])(**json.loads(stored["descriptor"]))
    if "settings" not in stored:
        return descriptor, settings_from_attributes(stored)
    settings = json.loads(stored["settings"])
    return descriptor, BaselineSettings(**settings | {"shape": tuple(settings["shape"])})


def _mask_variable(mask: Any) -> xr.Variable:
    """Lay out the mask that a model's maps shared: a `SkyMap` or an array."""
    if not isinstance(mask, SkyMap):
        return xr.Variable(("z", "y", "x")[-mask.ndim :], mask.astype(float), encoding={"zlib": True})
    described = {"ordering": "NESTED", "frame": mask.frame or "unknown"}
    return xr.Variable("pixel", mask.values, described, {"zlib": True})


def _mask_from(dataset: xr.Dataset) -> Any:
    """Undo `_mask_variable`, or give None if there is no mask."""
    if "mask" not in dataset:
        return None
    values, frame = dataset["mask"].to_numpy(), dataset["mask"].attrs.get("frame")
    return SkyMap(values, nest=True, frame=None if frame == "unknown" else frame) if frame else values


def model_dataset(
    model: SkyModel,
    content: str,
    variables: dict[str, Any],
    labels: dict[str, Any],
    attributes: dict[str, Any],
) -> xr.Dataset:
    """Add what every model stores: its mask, its settings, its features and the record of its inputs."""
    own = {k: v for k, v in model.get_params(deep=False).items() if k not in ("descriptor", "mpi")}
    shared = stamp(content) | _descriptor_attributes(model.survey([None]).descriptor, model.settings_)
    shared["parameters"] = json.dumps(own, default=_plain_value)
    shared |= {"degraded": int(model.degraded_), "evened": int(model.evened_)}
    variables = variables | {"grid_offset": (("band", "feature"), model.offsets_)}
    if model.mask_ is not None:
        variables["mask"] = _mask_variable(model.mask_)
    dataset = xr.Dataset(variables, labels | {"feature": model.feature_names_}, shared | attributes)
    return with_inputs(dataset, model.inputs_)


def restored_model(kind: Callable[..., _Model], dataset: xr.Dataset) -> _Model:
    """Undo `model_dataset`."""
    stored = dataset.attrs
    descriptor, settings = _descriptor_from_attributes(stored)
    model = kind(descriptor, **json.loads(stored["parameters"]))
    model.settings_, model.inputs_ = settings, json.loads(stored["inputs"])
    model.columns_ = np.isin(table_of(settings).names, dataset["feature"].to_numpy().tolist())
    model.offsets_, model.mask_ = dataset["grid_offset"].to_numpy(), _mask_from(dataset)
    model.degraded_, model.evened_ = bool(stored["degraded"]), bool(stored["evened"])
    return model


def to_dataset(classifier: SkyClassifier) -> xr.Dataset:
    """Lay out a classifier and its held-out scores."""
    model = classifier.model_
    variables: dict[str, Any] = {
        name: (dims, getattr(model.discriminant, name)) for name, dims in _ARRAYS.items()
    }
    variables["typical_distance"] = (("class", "view", "moment"), model.typical)
    attributes = {"sharpness": model.sharpness}
    if scores := model.held_out:
        variables["confusion"] = (("class", "predicted"), scores.confusion)
        variables["plane"] = (("point", "column"), scores.plane)
        attributes |= {"interval": scores.interval, "groups": scores.groups, "folds": scores.folds}
    return model_dataset(classifier, CONTENT, variables, {"class": classifier.classes_}, attributes)


def from_dataset(dataset: xr.Dataset) -> SkyClassifier:
    """Undo `to_dataset`."""
    c, stored, scores = restored_model(SkyClassifier, dataset), dataset.attrs, None
    c.classes_ = np.array(dataset["class"].to_numpy().tolist())
    if "confusion" in dataset:
        low, high = stored["interval"].tolist()
        counts = int(stored["groups"]), int(stored["folds"])
        scores = HeldOut(dataset["confusion"].to_numpy(), (low, high), *counts, dataset["plane"].to_numpy())
    arrays = {name: dataset[name].to_numpy() for name in _ARRAYS}
    discriminant = Discriminant(**arrays, method=c.method, pca=c.pca)
    c.model_ = Model(discriminant, float(stored["sharpness"]), dataset["typical_distance"].to_numpy(), scores)
    return c
