"""A trained classifier as a labelled dataset, and back."""

import dataclasses
import json
from typing import Any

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
from skyscat.learn.training import HeldOut, Model

CONTENT = "classifier"
_ARRAYS = {
    "means": ("class", "feature"),
    "covariances": ("class", "feature", "feature2"),
    "priors": ("class",),
    "total": ("feature", "feature2"),
    "core": ("feature",),
    "core_covariances": ("class", "core_feature", "core_feature2"),
}


def plain_value(value: Any) -> Any:
    """Give a setting as JSON can hold it."""
    if not isinstance(value, np.generic | np.ndarray | range):
        raise InputError(f"a model cannot store the setting {value!r}")
    return np.asarray(value).tolist()


def descriptor_attributes(descriptor: Any, settings: AnySettings) -> dict[str, Any]:
    """Give a descriptor and its resolved settings as netCDF attributes."""
    parameters = descriptor.get_params()
    if isinstance(settings, Settings):
        parameters |= {"dtype": settings.dtype, "wavelet": settings.wavelet}
        attributes = settings_to_attributes(settings)
    else:
        attributes = {"geometry": settings.geometry, "settings": json.dumps(dataclasses.asdict(settings))}
    named = {
        "descriptor_name": descriptor_name(descriptor),
        "descriptor": json.dumps(parameters, default=plain_value),
    }
    return attributes | named


def descriptor_from_attributes(stored: dict[Any, Any]) -> tuple[Any, AnySettings]:
    """Undo `descriptor_attributes`."""
    descriptor = descriptor_class(stored.get("descriptor_name", "scatcov"))(
        **json.loads(stored["descriptor"])
    )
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


def to_dataset(classifier: SkyClassifier) -> xr.Dataset:
    """Lay out the model, its held-out scores, its mask, its settings and the record of its inputs."""
    descriptor = classifier.survey([None]).descriptor
    model, settings = classifier.model_, classifier.settings_
    variables: dict[str, Any] = {
        name: (dims, getattr(model.discriminant, name)) for name, dims in _ARRAYS.items()
    }
    variables["typical_distance"] = (("class", "view", "moment"), model.typical)
    variables["grid_offset"] = (("band", "feature"), classifier.offsets_)
    own = {k: v for k, v in classifier.get_params(deep=False).items() if k not in ("descriptor", "mpi")}
    attributes = stamp(CONTENT) | descriptor_attributes(descriptor, settings)
    attributes |= {
        "parameters": json.dumps(own, default=plain_value),
        "sharpness": model.sharpness,
        "degraded": int(classifier.degraded_),
        "evened": int(classifier.evened_),
    }
    if scores := model.held_out:
        variables["confusion"] = (("class", "predicted"), scores.confusion)
        variables["plane"] = (("point", "column"), scores.plane)
        attributes |= {"interval": scores.interval, "groups": scores.groups, "folds": scores.folds}
    if classifier.mask_ is not None:
        variables["mask"] = mask_variable(classifier.mask_)
    labels = {"class": classifier.classes_, "feature": classifier.feature_names_}
    return with_inputs(xr.Dataset(variables, labels, attributes), classifier.inputs_)


def from_dataset(dataset: xr.Dataset) -> SkyClassifier:
    """Undo `to_dataset`."""
    stored = dataset.attrs
    descriptor, settings = descriptor_from_attributes(stored)
    c = SkyClassifier(descriptor, **json.loads(stored["parameters"]))
    c.classes_, c.settings_ = np.array(dataset["class"].to_numpy().tolist()), settings
    c.inputs_ = json.loads(stored.get("inputs", "{}"))
    c.columns_ = np.isin(table_of(settings).names, dataset["feature"].to_numpy().tolist())
    c.offsets_ = dataset["grid_offset"].to_numpy()
    c.degraded_, c.evened_, c.mask_, scores = (
        bool(stored["degraded"]),
        bool(stored["evened"]),
        mask_from(dataset),
        None,
    )
    if "confusion" in dataset:
        low, high = stored["interval"].tolist()
        counts = int(stored["groups"]), int(stored["folds"])
        scores = HeldOut(dataset["confusion"].to_numpy(), (low, high), *counts, dataset["plane"].to_numpy())
    arrays = {name: dataset[name].to_numpy() for name in _ARRAYS}
    discriminant = Discriminant(**arrays, method=c.method, pca=c.pca)
    c.model_ = Model(discriminant, float(stored["sharpness"]), dataset["typical_distance"].to_numpy(), scores)
    return c
