"""Trained models as labelled datasets, and back."""

import copy
import dataclasses
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from skyscat.errors import InputError
from skyscat.io.netcdf import Contents, stamp
from skyscat.learn.classification import Classification, HeldOut, Tolerance
from skyscat.learn.discriminant import Discriminant
from skyscat.learn.masks import KeptMasks
from skyscat.learn.migrations import OldNovelty, as_released
from skyscat.learn.novelty import Novelty, Ranking
from skyscat.learn.nuisances import Instrument
from skyscat.learn.patches import WRAPPERS
from skyscat.learn.posterior import Likelihood
from skyscat.learn.regression import ErrorModel, HeldOutErrors, Regression
from skyscat.learn.response import Response
from skyscat.learn.ridge import Basis, Surface
from skyscat.learn.state import ModelState
from skyscat.maps.grid import Grid
from skyscat.maps.skymap import SkyMap
from skyscat.pipeline import Reading
from skyscat.results.descriptor import Descriptor
from skyscat.results.registry import descriptor_class, descriptor_name
from skyscat.scattering.scatcov import ScatCov
from skyscat.work.digests import digest

if TYPE_CHECKING:
    import xarray as xr

Model = TypeVar("Model", bound=ModelState[Any])
Axes: TypeAlias = Mapping[str, tuple[str, ...]]
Variables: TypeAlias = dict[str, tuple[object, ...]]

_WHOLE = "whole_"  # begins the names of the arrays that judge a map's mean cell
_DISCRIMINANT = {
    "means": ("class", "feature"),
    "covariances": ("class", "feature", "feature2"),
    "priors": ("class",),
    "total": ("feature", "feature2"),
}
_REGRESSION = {
    "mean": ("feature",),
    "deviation": ("feature",),
    "correlation": ("varying", "varying2"),
    "level": ("target",),
    "scale": ("target",),
    "span": ("end", "target"),
    "sway": ("target",),
    "error_correlation": ("target", "target2"),
}
_BASIS = {"projection": ("varying", "axis"), "centres": ("centre", "axis")}
_LIKELIHOOD = {"labels": ("point", "target"), "summaries": ("point", "summary")}
_ERROR_MODEL = {"span": ("end", "cue"), "weights": ("term", "target")}
_SCORES = {
    "rms": ("target",),
    "bias": ("target",),
    "interval": ("end", "target"),
    "chance": ("target",),
    "coverage": ("error_bars", "target"),
    "exact_rms": ("target",),
    "points": ("point", "column", "target"),
}
_TOLERANCE = ("tolerated_covariance", "wide_covariance", "mask_covariance")
_RANKING = {"distances": ("quantile",), "deviates": ("quantile",), "step": ()}
_RESPONSE = {
    "span": ("end", "nuisance"),
    "freedom": (),
    "weights": ("bump", "feature"),
    "mean": ("feature",),
    "covariance": ("feature", "feature2"),
    "seams": ("feature", "feature2"),
}
_SETTINGS = ("orientations", "scales", "wavelet", "kernel_size", "engine", "dtype", "cells")
_COUNTS = ("samples", "groups", "folds")


def _variables(owner: object, axes: Axes, prefix: str = "") -> Variables:
    """Lay out the attributes that have these `axes`, unless they are None."""
    found = {name: getattr(owner, name) for name in axes}
    found = {name: np.asarray(value) for name, value in found.items() if value is not None}
    return {prefix + name: (axes[name], value) for name, value in found.items()}


def _arrays(dataset: "xr.Dataset", axes: Axes, prefix: str = "") -> dict[str, Any]:
    """Undo `_variables`."""
    return {name: dataset[prefix + name].to_numpy() for name in axes if prefix + name in dataset}


def digest_of(contents: Contents) -> str:
    """Give a digest of all that a model's file would hold."""
    parts = (part for variable in contents.variables.values() for part in variable)
    return digest(*parts, contents.attributes)


def model_contents(model: ModelState[Any], own: Contents) -> Contents:
    """Lay out what all models have, beside what is this kind's `own`."""
    variables = {**own.variables, "grid_offset": (("band", "feature"), model.offsets_)}
    parameters = model.get_params(deep=False) | model.scale_limits(model.grid_) | model.instrument_.stated
    del parameters["descriptor"], parameters["mpi"]
    noise = model.instrument_.noise
    if noise.depth is not None:
        variables["noise"] = ("noise_z", "noise_y", "noise_x")[-noise.depth.ndim :], noise.depth * noise.low
        if noise.pixels is not None:
            variables["noise_pixel"] = ("noise_x",), noise.pixels, {}, {"zlib": True}
    variables |= model.masks_.variables()
    if isinstance(model.response_, Response):
        variables |= _variables(model.response_, _RESPONSE, "response_")
    variables |= _novelty_variables(model.novelty_)
    read = {"spins": model.spins_, "units": model.units_, **dataclasses.asdict(model.reading_)}
    attributes = {
        **stamp(model.CONTENT),
        **own.attributes,
        **_descriptor_attributes(model.descriptor_, model.grid_, model.cells),
        "parameters": _as_json(parameters),
        "evened": int(model.evened_),
        "reading": _as_json(read),
        "inputs": json.dumps(model.inputs_),
    }
    coordinates = {**own.coordinates, "feature": ("feature", np.array(model.feature_names_))}
    return Contents(variables, coordinates, attributes)


def model_from(dataset: "xr.Dataset", kind: type[Model]) -> Model:
    """Undo `model_contents`, but for what is the kind's own."""
    stored = dataset.attrs
    descriptor, grid = _descriptor_from(stored)
    parameters = json.loads(stored["parameters"])
    parameters = {name: tuple(v) if isinstance(v, list) else v for name, v in parameters.items()}
    if "noise" in dataset:
        deviations = dataset["noise"].to_numpy()
        pixels = dataset["noise_pixel"].to_numpy() if "noise_pixel" in dataset else None
        parameters["noise"] = deviations
        if grid.nside:
            parameters["noise"] = SkyMap(deviations, nest=True, pixels=pixels, nside=grid.nside)
    model = kind(copy.deepcopy(descriptor), **parameters)

    read = json.loads(stored["reading"])
    model.reading_ = Reading(tuple(read["fields"]), tuple(map(tuple, read["spin2"])), read["hdu"])
    model.grid_, model.spins_, model.units_ = grid, read["spins"], read["units"]
    model.instrument_ = Instrument.of(parameters, grid, True)
    model.masks_, model.evened_ = KeptMasks.stored_in(dataset), bool(stored["evened"])
    model.inputs_ = json.loads(stored["inputs"])
    model.novelty_, model.response_ = _novelty_from(dataset)
    model.descriptor_ = as_released(descriptor) if isinstance(model.novelty_, OldNovelty) else descriptor
    model.offsets_ = dataset["grid_offset"].to_numpy()
    used = dataset["feature"].to_numpy().tolist()
    model.columns_ = np.isin(model.descriptor_.table(grid, model.cells, model.spins_).names, used)
    if model.feature_names_ != used:
        raise InputError("its features are not those that its descriptor gives")
    return model


def _novelty_variables(novelty: Novelty | OldNovelty) -> Variables:
    variables: Variables = {}
    if novelty.mean_model:
        for name, (axes, values) in classification_contents(novelty.mean_model).variables.items():
            variables[_WHOLE + name] = tuple("stratum" if axis == "class" else axis for axis in axes), values
    if isinstance(novelty, OldNovelty):
        return variables | novelty.variables
    if novelty.mean_ranking:
        variables |= _variables(novelty.mean_ranking, _RANKING, f"{_WHOLE}novelty_")
    return variables | _variables(novelty.ranking, _RANKING, "novelty_")


def _novelty_from(dataset: "xr.Dataset") -> tuple[Novelty | OldNovelty, Response | OldNovelty | None]:
    """Undo `_novelty_variables`, and give what reads the instrument too."""
    mean_model = classification_from(dataset, "lda", None, _WHOLE) if f"{_WHOLE}means" in dataset else None
    if not (ranking := _arrays(dataset, _RANKING, "novelty_")):
        old = OldNovelty.stored_in(dataset, mean_model)
        return old, old if old.reads else None
    mean_ranking = Ranking(**_arrays(dataset, _RANKING, f"{_WHOLE}novelty_")) if mean_model else None
    response = _arrays(dataset, _RESPONSE, "response_")
    return Novelty(Ranking(**ranking), mean_model, mean_ranking), Response(**response) if response else None


def _as_json(parameters: dict[str, Any]) -> str:
    def plain(value: object) -> object:
        if not isinstance(value, np.generic | np.ndarray | range):
            raise InputError(f"a model cannot store the setting {value!r}")
        return np.asarray(value).tolist()

    return json.dumps(parameters, default=plain)


def _descriptor_attributes(descriptor: Descriptor[Any], grid: Grid, cells: int | None) -> dict[str, Any]:
    """Give a descriptor and its fields' grid as attributes. Of patches, it is the images' descriptor."""
    attributes: dict[str, Any] = {"geometry": grid.geometry, "shape": grid.shape, "nside": grid.nside}
    if isinstance(descriptor, ScatCov):
        settings = descriptor.settings_on(grid, cells)
        attributes |= {name: getattr(settings, name) for name in _SETTINGS}
    descriptor = getattr(descriptor, "descriptor", descriptor)
    attributes["descriptor_name"] = descriptor_name(descriptor)
    attributes["descriptor"] = _as_json(descriptor.get_params())
    return {name: value for name, value in attributes.items() if value is not None}


def _descriptor_from(stored: dict[Any, Any]) -> tuple[Descriptor[Any], Grid]:
    """Undo `_descriptor_attributes`."""
    descriptor = descriptor_class(stored["descriptor_name"])(**json.loads(stored["descriptor"]))
    grid = Grid(stored["geometry"], tuple(np.ravel(stored["shape"]).tolist()))
    if "scales" in stored:
        descriptor.set_params(scales=int(stored["scales"]))
    return descriptor if descriptor.geometry == grid.geometry else WRAPPERS[grid.geometry](descriptor), grid


def classification_contents(model: Classification) -> Contents:
    """Lay out discriminants, their calibration and their scores. Several get the first axis "instrument"."""
    variables: Variables = {}
    for name, axes in _DISCRIMINANT.items():
        each = np.array([getattr(own, name) for own in model.discriminants])
        variables[name] = (("instrument", *axes), each) if len(each) > 1 else (axes, each[0])
    attributes: dict[str, object] = {"sharpness": model.sharpness}
    if tolerance := model.tolerance:
        attributes["exposure"] = tolerance.exposure
        for name, covariance in zip(_TOLERANCE, tolerance, strict=False):
            if covariance is not None:
                variables[name] = ("feature", "feature2"), covariance
    if model.seam is not None:
        variables["seam_covariance"] = ("feature", "feature2"), model.seam
    if model.bare_sharpness:
        attributes["bare_sharpness"] = model.bare_sharpness
    if scores := model.held_out:
        variables["confusion"] = ("class", "predicted"), scores.confusion
        variables["plane"] = ("point", "column"), scores.plane
        attributes |= {"interval": scores.interval, "groups": scores.groups, "folds": scores.folds}
        if scores.exact_accuracy is not None:
            attributes["exact_accuracy"] = scores.exact_accuracy
    return Contents(variables, {}, attributes)


def classification_from(
    dataset: "xr.Dataset", method: str, pca: int | None, prefix: str = ""
) -> Classification:
    """Undo `classification_contents`, for the variables whose names start with `prefix`."""
    stored, scores, tolerance = dataset.attrs, None, None
    names = [name for name in map(str, dataset) if name.startswith(prefix)]
    arrays = {name.removeprefix(prefix): dataset[name].to_numpy() for name in names}
    if "confusion" in arrays:
        low, high = stored["interval"].tolist()
        counts = int(stored["groups"]), int(stored["folds"])
        exact_accuracy = stored.get("exact_accuracy")
        scores = HeldOut(arrays["confusion"], (low, high), *counts, arrays["plane"], exact_accuracy)
    if _TOLERANCE[0] in arrays:
        instrument, wide, mask = map(arrays.get, _TOLERANCE)
        tolerance = Tolerance(np.asarray(instrument), wide, mask, float(stored.get("exposure", 1)))
    instruments = range(len(arrays["priors"])) if arrays["priors"].ndim > 1 else [...]
    discriminants = tuple(
        Discriminant(**{name: arrays[name][k] for name in _DISCRIMINANT}, method=method, pca=pca)
        for k in instruments
    )
    sharpness = 1.0 if prefix else float(stored["sharpness"])
    seam, bare_sharpness = arrays.get("seam_covariance"), stored.get("bare_sharpness")
    return Classification(discriminants, sharpness, scores, tolerance, seam, bare_sharpness)


def regression_contents(model: Regression) -> Contents:
    """Lay out a regression and its held-out scores."""
    variables = {
        **_variables(model, _REGRESSION),
        **_variables(model.surface.basis, _BASIS),
        "weights": (("function", "target"), model.surface.weights),
        **_variables(model.error_model, _ERROR_MODEL, "cue_"),
        **_variables(model.held_out, _SCORES),
        **_variables(model.likelihood, _LIKELIHOOD, "point_"),
    }
    if plane := model.combination:
        slopes = plane.basis.projection @ plane.weights[1:]
        variables["combination"] = ("constant_and_varying",), np.r_[plane.weights[0], slopes[:, 0]]
    return Contents(variables, {}, {name: getattr(model.held_out, name) for name in _COUNTS})


def regression_from(dataset: "xr.Dataset") -> Regression:
    """Undo `regression_contents`."""
    scores = _arrays(dataset, _SCORES)
    scores |= {name: int(dataset.attrs[name]) for name in _COUNTS}
    combination = None
    if "combination" in dataset:
        weights = dataset["combination"].to_numpy()[:, None]
        combination = Surface(Basis(np.eye(len(weights) - 1), np.empty((0, len(weights) - 1))), weights)
    return Regression(
        likelihood=Likelihood(**_arrays(dataset, _LIKELIHOOD, "point_")),
        combination=combination,
        surface=Surface(Basis(**_arrays(dataset, _BASIS)), dataset["weights"].to_numpy()),
        error_model=ErrorModel(**_arrays(dataset, _ERROR_MODEL, "cue_")),
        held_out=HeldOutErrors(**scores),
        **_arrays(dataset, _REGRESSION),
    )
