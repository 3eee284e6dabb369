"""Scoring descriptors against each other, by training one model with each."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from skyscat.errors import InputError, check_choice
from skyscat.learn import folds
from skyscat.learn.calibration import Options
from skyscat.learn.classifier import SkyClassifier
from skyscat.learn.measuring import MIN_SKY
from skyscat.learn.model import agreed_world, fixed_by_first, survey_of
from skyscat.learn.nuisances import NoiseLike, Range
from skyscat.learn.patches import WRAPPERS, usual_cells
from skyscat.learn.regressor import SkyRegressor
from skyscat.learn.standings import Comparison, Score
from skyscat.maps.fields import Field
from skyscat.maps.fill import Fill, Missing
from skyscat.pipeline import Reading, Treatment
from skyscat.results.descriptor import Descriptor
from skyscat.results.registry import DESCRIPTORS, FIELDS, descriptor_names, make_descriptor, parameter_names
from skyscat.scattering.scatcov import ScatCov
from skyscat.work import Runner
from skyscat.work.ranks import World

_T = TypeVar("_T")

_ONE_GROUP = "a class has only one map or group, so nothing can be held out and no descriptor scored"

# These two only choose defaults, and the table says what was chosen.
_MOST_CLASSES = 10  # more fractional labels than this are a grid of simulations
_FOOTPRINT = 0.25  # of the sky: less is a survey's field, most of whose cells its edge would cut


class _Classifier(SkyClassifier):
    SCORES_ONLY = True


class _Regressor(SkyRegressor):
    SCORES_ONLY = True


def contenders(
    geometry: str, names: Sequence[str] = (), parameters: Mapping[str, Any] | None = None
) -> dict[str, Descriptor[Any]]:
    """Build the descriptors that apply to some fields, or those named.

    Skies and cubes also get those of images, among which `ScatCov` is called "scatcov-2d". A
    parameter goes to each descriptor that has it or, as ``"rwst.scales"``, to one.
    """
    parameters = parameters or {}
    kinds = {name: (name, geometry) for name in descriptor_names(geometry)}
    if geometry in ("healpix", "3d"):
        for name in descriptor_names("2d"):
            only_planar = DESCRIPTORS[name][1] == ("2d",)
            kinds[name if only_planar else f"{name}-2d"] = name, "2d"
    for name in names:
        check_choice(f"a descriptor, for {FIELDS[geometry]},", name, kinds)
    made, unused = {}, dict.fromkeys(parameters)
    # On a sky, only scatcov is worth setting against its planar twin unasked.
    twins = {f"{name}-2d" for name in descriptor_names(geometry) if name != "scatcov"}
    for name in names or [name for name in kinds if name not in twins]:
        own = {}
        for key in parameter_names(kinds[name][0]):
            for given in filter(parameters.__contains__, (key, f"{name}.{key}")):
                own[key] = parameters[given]
                unused.pop(given, None)
        if geometry == "healpix" and own.get("periodic"):
            raise InputError("periodic does not apply to the patches of a sky")
        made[name] = make_descriptor(*kinds[name], own)
    if unused:
        raise InputError(f"{next(iter(unused))} does not apply to any of {', '.join(made)}")
    return made


def are_numbers(labels: folds.Labels) -> bool:
    """Tell quantities from the names of classes, which may be numbers too but are few and repeat."""
    array = np.array(list(labels))
    if array.dtype.kind not in "iuf" or array.ndim > 1:
        return array.ndim > 1
    values, counts = np.unique(array, return_counts=True)
    is_grid = len(values) > _MOST_CLASSES and (values % 1).any()
    return bool(is_grid or (len(values) > 2 and counts.min() == 1))


def compare(
    maps: Sequence[Any],
    labels: folds.Labels,
    geometry: str,
    descriptors: Mapping[str, Descriptor[Any]] | None = None,
    *,
    numeric: bool | None = None,
    names: Sequence[str] | None = None,
    groups: folds.Labels | None = None,
    mask: Any = None,
    masks: Sequence[Any] | None = None,
    cells: int | None = None,
    whole: bool = False,
    min_sky: float = MIN_SKY,
    min_scale: float | None = None,
    max_scale: float | None = None,
    lmax: float | None = None,
    treatment: Treatment | None = None,
    beam: Range = None,
    noise: NoiseLike = None,
    exact: bool = False,
    nest: bool | None = None,
    reading: Reading | None = None,
    missing: Missing = None,
    keep_zeros: bool = False,
    method: str = "lda",
    pca: int | None = None,
    runner: Runner | None = None,
) -> Comparison:
    """Give each descriptor the held-out score of a model trained with it. Under MPI, all ranks call this.

    The arguments are those of `SkyClassifier`, or for `numeric` labels of `SkyRegressor`, and of their
    ``fit``. `descriptors` defaults to the `contenders`, and `treatment` has the nside and the transform.
    Classes of skies are judged by `cells` 32 pixels wide, unless the maps are to be `whole` or cover under a
    quarter of the sky. `max_scale` defaults to an octave above the coarsest scale that `ScatCov` can use.
    A descriptor that fails is left out, with the cause.

    Raises
    ------
    InputError
        If no descriptor can be scored, or if a class has only one group.

    """
    runner, treatment, reading = runner or Runner(), treatment or Treatment(), reading or Reading()
    reading = reading if nest is None else dataclasses.replace(reading, nest=nest)
    descriptors = contenders(geometry) if descriptors is None else descriptors
    ScatCov("healpix" if geometry == "healpix" else "2d").check_cells(cells)
    if whole and cells:
        raise InputError("give `cells=` or `whole=True`, not both")
    survey = survey_of(maps, mask, masks, geometry, reading, treatment, Fill.of(missing, keep_zeros))
    names = getattr(labels, "columns", None) if names is None else names
    labels = np.asarray(labels if hasattr(labels, "columns") else list(labels))
    group = folds.group_numbers(groups, len(survey))
    numeric = are_numbers(labels) if numeric is None else numeric
    if numeric and (method != "lda" or pca):
        raise InputError("`method=` and `pca=` are for classes, and these labels are taken as numbers")
    if not numeric:
        Options(method, "auto", pca).check()
        if names is not None:
            raise InputError("only numeric labels have a name; if these are numbers, give `numeric=True`")
        if folds.groups_per_class(folds.class_numbers(labels, len(survey))[1], group).min() < 2:
            raise InputError(_ONE_GROUP)

    world = agreed_world(survey, labels, group, cells, whole, descriptors)
    with world.together():
        _, first, _ = fixed_by_first(survey, runner.skip_bad)
    if first.grid.nside and not (cells or whole or numeric):
        is_footprint = np.count_nonzero(first.footprint) < _FOOTPRINT * first.grid.shape[0]
        cells = None if is_footprint else usual_cells(first.grid.nside)
    wrapped = {name: _wrapped(descriptor, geometry) for name, descriptor in descriptors.items()}

    shared: dict[str, Any] = {"cells": cells, "nside": treatment.nside, "map_transform": treatment.transform}
    shared |= {"min_sky": min_sky, "min_scale": min_scale, "max_scale": max_scale, "lmax": lmax}
    shared |= {"beam": beam, "noise": noise, "exact": exact, "missing": missing, "keep_zeros": keep_zeros}
    data: dict[str, Any] = {"mask": mask, "masks": masks, "groups": group, "reading": reading}

    def scored(name: str, own: Runner) -> tuple[Score, _Classifier | _Regressor]:
        model: _Classifier | _Regressor
        if numeric:
            model = _Regressor(wrapped[name], **shared).fit(maps, labels, names=names, runner=own, **data)
        else:
            model = _Classifier(wrapped[name], method=method, pca=pca, **shared)
            model.fit(maps, labels, runner=own, **data)
        if model.held_out_ is None:
            raise InputError(f"without copies and skipped maps, {_ONE_GROUP}")
        table, seconds = model.table_, _seconds(model.descriptor_, first, cells, world)
        reach = table.wavelengths[table.finest.min()], table.wavelengths[table.coarsest.max()]
        if shared["max_scale"] is None and _precedence(wrapped[name]):  # its last band ends an octave up
            shared["max_scale"] = float(np.ceil(2 * reach[1] * (60 if first.grid.nside else 1)))
        sees = _view(geometry, descriptors[name].geometry, cells)
        return Score(name, sees, descriptors[name], len(table.names), seconds, model.held_out_, reach), model

    fitted, left_out = _each(sorted(wrapped, key=lambda name: -_precedence(wrapped[name])), scored, runner)
    scores, models = zip(*fitted, strict=True)
    model = models[-1]
    inputs = model.inputs_ | {"nside": first.grid.nside, "cells": cells, "min_sky": min_sky, "lmax": lmax}
    inputs |= {"beam": beam, "noise": noise, "exact": exact} | model.instrument_.stated
    inputs |= {} if model.instrument_.noise.depth is None else {"noise": "a map"}
    inputs |= model.scale_limits(first.grid) | {"method": "regression" if numeric else method, "pca": pca}
    ranked = sorted(scores, key=lambda score: score.shortfall)
    inputs["descriptors"] = {score.name: repr(score.descriptor) for score in ranked}
    classes = getattr(model, "classes_", np.array([]))
    return Comparison(classes, ranked, left_out, cells, any(model.evened_ for model in models), inputs)


def _each(
    names: list[str], fit: Callable[[str, Runner], _T], runner: Runner
) -> tuple[list[_T], dict[str, str]]:
    """Give the fits that could use all the good maps, and the cause for which each of the others failed."""

    def report(turn: int, done: int, count: int) -> None:
        if callable(runner.progress):
            runner.progress(turn * count + done, len(names) * count)

    fitted, runners, failed = {}, {}, {}
    for turn, name in enumerate(names):
        own = dataclasses.replace(runner, progress=runner.progress is True or functools.partial(report, turn))
        try:
            fitted[name], runners[name] = fit(name, own), own
        except Exception as error:  # noqa: BLE001  a fit raises on every rank, whichever of them failed
            failed[name] = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    if not fitted:
        causes = (f"{name}: {cause}" for name, cause in failed.items())
        raise InputError(f"no descriptor could be scored; {next(causes, 'none was given')}")

    # A map that another descriptor could use is not bad, and a score without it would not compare.
    fullest = min(runners.values(), key=lambda own: len(own.skipped))
    for name, own in runners.items():
        if lacking := own.skipped.keys() - fullest.skipped.keys():
            failed[name] = own.skipped[min(lacking)]
    runner.skipped = fullest.skipped
    runner.reused = sum(own.reused for own in runners.values()) // len(runners)
    return [found for name, found in fitted.items() if name not in failed], failed


def _wrapped(descriptor: Descriptor[Any], geometry: str) -> Descriptor[Any]:
    """Give a descriptor of images the patches of skies, or the slices of cubes."""
    is_foreign = descriptor.geometry != geometry and geometry in WRAPPERS
    return WRAPPERS[geometry](descriptor) if is_foreign else descriptor


def _precedence(descriptor: Descriptor[Any]) -> int:
    """Put `ScatCov` first, and then its patches or slices, since the first that is scored ends the scales."""
    if isinstance(descriptor, ScatCov):
        return 2
    return int(isinstance(getattr(descriptor, "descriptor", None), ScatCov))


def _seconds(descriptor: Descriptor[Any], field: Field, cells: int | None, world: World) -> float:
    """Time the description of one field."""
    start = time.perf_counter()
    with world.together():
        descriptor.describe(field, cells)
        return time.perf_counter() - start


def _view(geometry: str, own: str, cells: int | None) -> str:
    if own != geometry:
        return "patches" if geometry == "healpix" else "slices"
    return "cells" if cells else "skies" if geometry == "healpix" else FIELDS[geometry]
