"""A trained classifier as a labelled dataset, and back."""

import json
from typing import Any

import numpy as np
import xarray as xr

from skyscat.covariance.features import feature_table
from skyscat.covariance.scatcov import ScatCov
from skyscat.covariance.storage import settings_from_attributes, settings_to_attributes
from skyscat.errors import InputError
from skyscat.io.netcdf import stamp
from skyscat.io.skymap import SkyMap
from skyscat.learn.classifier import SkyClassifier
from skyscat.learn.discriminant import Discriminant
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


def _plain(value: Any) -> Any:
    if not isinstance(value, np.generic):
        raise InputError(f"a model cannot store the setting {value!r}")
    return value.item()


def to_dataset(classifier: SkyClassifier) -> xr.Dataset:
    """Lay out the model, its held-out scores, its mask and its settings."""
    descriptor = classifier.survey([None]).descriptor
    model, settings = classifier.model_, classifier.settings_
    variables: dict[str, Any] = {
        name: (dims, getattr(model.discriminant, name)) for name, dims in _ARRAYS.items()
    }
    variables["typical_distance"] = (("class", "view", "moment"), model.typical)
    variables["grid_offset"] = (("band", "feature"), classifier.offsets_)
    resolved = descriptor.get_params() | {"dtype": settings.dtype, "wavelet": settings.wavelet}
    own = {k: v for k, v in classifier.get_params(deep=False).items() if k not in ("descriptor", "mpi")}
    attributes = stamp(CONTENT) | settings_to_attributes(settings)
    attributes |= {
        "parameters": json.dumps(own, default=_plain),
        "descriptor": json.dumps(resolved, default=_plain),
        "sharpness": model.sharpness,
        "degraded": int(classifier.degraded_),
        "evened": int(classifier.evened_),
    }
    if scores := model.held_out:
        variables["confusion"] = (("class", "predicted"), scores.confusion)
        variables["plane"] = (("point", "column"), scores.plane)
        attributes |= {"interval": scores.interval, "groups": scores.groups, "folds": scores.folds}
    if (mask := classifier.mask_) is not None:
        described = {"ordering": "NESTED", "frame": mask.frame or "unknown"}
        variables["mask"] = xr.Variable("pixel", mask.values, described, {"zlib": True})
    labels = {"class": classifier.classes_, "feature": classifier.feature_names_}
    return xr.Dataset(variables, labels, attributes)


def from_dataset(dataset: xr.Dataset) -> SkyClassifier:
    """Undo `to_dataset`."""
    stored = dataset.attrs
    c = SkyClassifier(ScatCov(**json.loads(stored["descriptor"])), **json.loads(stored["parameters"]))
    c.classes_, c.settings_ = np.array(dataset["class"].to_numpy().tolist()), settings_from_attributes(stored)
    c.columns_ = np.isin(feature_table(c.settings_).names, dataset["feature"].to_numpy().tolist())
    c.offsets_ = dataset["grid_offset"].to_numpy()
    c.degraded_, c.evened_, c.mask_, scores = bool(stored["degraded"]), bool(stored["evened"]), None, None
    if "confusion" in dataset:
        low, high = stored["interval"].tolist()
        counts = int(stored["groups"]), int(stored["folds"])
        scores = HeldOut(dataset["confusion"].to_numpy(), (low, high), *counts, dataset["plane"].to_numpy())
    if "mask" in dataset:
        frame = dataset["mask"].attrs["frame"]
        c.mask_ = SkyMap(dataset["mask"].to_numpy(), nest=True, frame=None if frame == "unknown" else frame)
    arrays = {name: dataset[name].to_numpy() for name in _ARRAYS}
    discriminant = Discriminant(**arrays, method=c.method, pca=c.pca)
    c.model_ = Model(discriminant, float(stored["sharpness"]), dataset["typical_distance"].to_numpy(), scores)
    return c
