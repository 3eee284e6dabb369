"""A trained regressor as a labelled dataset, and back."""

import json
from typing import Any

import numpy as np
import xarray as xr

from skyscat.io.netcdf import stamp, with_inputs
from skyscat.learn import storage
from skyscat.learn.features import table_of
from skyscat.learn.regress_errors import HeldOutErrors
from skyscat.learn.regress_training import Model
from skyscat.learn.regressor import SkyRegressor

CONTENT = "regressor"
_MODEL = {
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


def to_dataset(r: SkyRegressor) -> xr.Dataset:
    """Lay out the model, its held-out scores, its mask, its settings and the record of its inputs."""
    attributes = stamp(CONTENT) | storage.descriptor_attributes(r.survey([None]).descriptor, r.settings_)
    own = {k: v for k, v in r.get_params(deep=False).items() if k not in ("descriptor", "mpi")}
    attributes |= {name: getattr(r.held_out_, name) for name in _COUNTS} | {
        "parameters": json.dumps(own, default=storage.plain_value),
        "label_axes": len(r.label_shape_),
        "degraded": int(r.degraded_),
        "evened": int(r.evened_),
    }
    variables: dict[str, Any] = {name: (_MODEL[name], array) for name, array in r.model_.arrays().items()}
    variables |= {name: (dims, getattr(r.held_out_, name)) for name, dims in _SCORES.items()}
    variables["grid_offset"] = (("band", "feature"), r.offsets_)
    if r.mask_ is not None:
        variables["mask"] = storage.mask_variable(r.mask_)
    labels = {"target": list(r.targets_), "feature": r.feature_names_}
    return with_inputs(xr.Dataset(variables, labels, attributes), r.inputs_)


def from_dataset(dataset: xr.Dataset) -> SkyRegressor:
    """Undo `to_dataset`."""
    stored = dataset.attrs
    descriptor, settings = storage.descriptor_from_attributes(stored)
    r = SkyRegressor(descriptor, **json.loads(stored["parameters"]))
    r.targets_, r.settings_ = tuple(dataset["target"].to_numpy().tolist()), settings
    r.label_shape_, r.inputs_ = (len(r.targets_),) * int(stored["label_axes"]), json.loads(stored["inputs"])
    r.columns_ = np.isin(table_of(settings).names, dataset["feature"].to_numpy().tolist())
    r.offsets_, r.mask_ = dataset["grid_offset"].to_numpy(), storage.mask_from(dataset)
    r.degraded_, r.evened_ = bool(stored["degraded"]), bool(stored["evened"])
    scores: dict[str, Any] = {name: dataset[name].to_numpy() for name in _SCORES}
    scores |= {name: int(stored[name]) for name in _COUNTS}
    r.model_ = Model.from_arrays({name: dataset[name].to_numpy() for name in _MODEL}, HeldOutErrors(**scores))
    return r
