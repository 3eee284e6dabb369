"""A trained regressor as a labelled dataset, and back."""

from typing import Any

import xarray as xr

from skyscat.learn import storage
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
    """Lay out a regressor and its held-out scores."""
    attributes = {name: getattr(r.held_out_, name) for name in _COUNTS} | {"label_axes": len(r.label_shape_)}
    variables: dict[str, Any] = {name: (_MODEL[name], array) for name, array in r.model_.arrays().items()}
    variables |= {name: (dims, getattr(r.held_out_, name)) for name, dims in _SCORES.items()}
    return storage.model_dataset(r, CONTENT, variables, {"target": list(r.targets_)}, attributes)


def from_dataset(dataset: xr.Dataset) -> SkyRegressor:
    """Undo `to_dataset`."""
    r, stored = storage.restored_model(SkyRegressor, dataset), dataset.attrs
    r.targets_ = tuple(dataset["target"].to_numpy().tolist())
    r.label_shape_ = (len(r.targets_),) * int(stored["label_axes"])
    scores: dict[str, Any] = {name: dataset[name].to_numpy() for name in _SCORES}
    scores |= {name: int(stored[name]) for name in _COUNTS}
    r.model_ = Model.from_arrays({name: dataset[name].to_numpy() for name in _MODEL}, HeldOutErrors(**scores))
    return r
