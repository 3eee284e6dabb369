"""Scoring descriptors against each other, on the same samples, masks and folds."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from skyscat import parallel
from skyscat.arrays import Array
from skyscat.covariance.scatcov import ScatCov
from skyscat.descriptors import DESCRIPTORS, FIELDS, descriptor_names, make_descriptor, parameter_names
from skyscat.errors import InputError, TooLargeError, check_choice
from skyscat.learn import folds
from skyscat.learn.calibration import HeldOut, Options
from skyscat.learn.classifier import classification_of
from skyscat.learn.describing import Survey, as_masking, first_sky, on_grid_of
from skyscat.learn.panel import Panel, table_for
from skyscat.learn.training import Measuring
from skyscat.observing import Treatment
from skyscat.work import Result, Runner, digest

CELL_SIDE = 32  # pixels, by default

_ONE_GROUP = "a class has only one map or group, so nothing can be held out and no descriptor scored"


class Score(NamedTuple):
    """How one descriptor did: what it `sees`, and the median `seconds` that it took for a file."""

    name: str
    sees: str
    descriptor: Any
    features: int
    seconds: float
    held_out: HeldOut


@dataclass(frozen=True, eq=False)
class Comparison:
    """The `scores`, best first; why others were `left_out`; and the record of the `inputs`."""

    classes: Array
    scores: list[Score]
    left_out: dict[str, str]
    cells: int | None
    evened: bool
    inputs: dict[str, Any]

    def rows(self) -> Iterator[list[Any]]:
        """Yield the table, with its header."""
        yield [
            "descriptor",
            "sees",
            "accuracy",
            "low",
            "high",
            "chance",
            "samples",
            "groups",
            "features",
            "seconds",
        ]
        for s in self.scores:
            h = s.held_out
            shares = [round(share, 4) for share in (h.accuracy, *h.interval, h.chance)]
            yield [
                s.name,
                s.sees,
                *shares,
                int(h.confusion.sum()),
                h.groups,
                s.features,
                float(f"{s.seconds:.3g}"),
            ]

    def confusion_rows(self) -> Iterator[list[Any]]:
        """Yield every entry of every confusion matrix, with a header."""
        yield ["descriptor", "true", "predicted", "count"]
        for s in self.scores:
            for (true, predicted), count in np.ndenumerate(s.held_out.confusion):
                yield [s.name, str(self.classes[true]), str(self.classes[predicted]), int(count)]


def contenders(
    geometry: str, names: Sequence[str] = (), parameters: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Build the descriptors that apply to some fields, or those named.

    Skies and cubes also get those of images, among which `ScatCov` is called "scatcov-2d". A
    parameter goes to each descriptor that has it or, as ``"rwst.scales"``, to one.
    """
    parameters, kinds = parameters or {}, {name: (name, geometry) for name in descriptor_names(geometry)}
    if geometry in ("healpix", "3d"):
        kinds |= {n + "-2d" * (len(DESCRIPTORS[n][1]) > 1): (n, "2d") for n in descriptor_names("2d")}
    for name in names:
        check_choice(f"a descriptor, for {FIELDS[geometry]},", name, kinds)
    made, unused = {}, dict.fromkeys(parameters)
    for name in names or kinds:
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


def compare(
    maps: Sequence[Any],
    labels: Any,
    geometry: str,
    descriptors: Mapping[str, Any] | None = None,
    *,
    groups: Any = None,
    mask: Any = None,
    masks: Sequence[Any] | None = None,
    cells: int | None = None,
    treatment: Treatment | None = None,
    nest: bool | None = None,
    method: str = "lda",
    pca: int | None = None,
    runner: Runner | None = None,
) -> Comparison:
    """Score descriptors by the held-out accuracy of one kind of discriminant. Under MPI, all ranks call this.

    The arguments are those of `SkyClassifier` and its ``fit``, and `descriptors` defaults to the
    `contenders`. The samples of a sky are its `cells`, by default 32 pixels wide. A descriptor
    with default parameters for which the fields are too small is left out.

    Raises
    ------
    InputError
        If a map or a descriptor cannot be used, or if a class has only one group.

    """
    options, runner, world = Options(method, "auto", pca), runner or Runner(), parallel.world()
    options.check()
    descriptors = contenders(geometry) if descriptors is None else descriptors
    ScatCov("healpix" if geometry == "healpix" else "2d").settings(cells=cells)
    shared, panel = (as_masking(mask, nest, geometry),), Panel(geometry, descriptors, {})
    survey = Survey(list(maps), shared, masks, nest, panel, cells, treatment or Treatment())
    classes, index = folds.class_numbers(labels, len(maps))
    group = folds.group_numbers(groups, len(maps))
    if folds.groups_per_class(index, group).min() < 2:
        raise InputError(_ONE_GROUP)
    choices = index, group, options, cells, survey.treatment, panel.get_params()
    world.agree(digest(survey.signature(), *choices), "maps or settings")
    with world.together():
        survey = on_grid_of(survey, first_sky(survey, runner.skip_bad)[0])
        if nside := survey.treatment.nside:
            cells = cells or max(nside // CELL_SIDE, 1)
        panel, left_out = _panel(descriptors, dataclasses.replace(survey, cells=cells))
        survey, masking = dataclasses.replace(survey, descriptor=panel, cells=cells), shared[0].record()
    seconds = np.zeros((len(maps), len(panel.tables)))

    def watch(position: int, result: Result) -> None:
        seconds[position] = result["seconds"]

    strata = folds.Strata.of_classes(classes, index)
    measuring = Measuring(survey, strata, panel.table, float(bool(cells)), runner, world, watch)
    scores = []
    with measuring.training_set() as found:
        times = np.median(world.sum(seconds)[found.used], axis=0).tolist()
        for (name, descriptor), (run, table), time in zip(
            panel.descriptors.items(), panel.parts(), times, strict=True
        ):
            selection = found.select(table, run=run)
            model = classification_of(
                found, selection, classes=classes, labels=index, groups=group, options=options
            )
            if model.held_out is None:
                raise InputError(f"without copies, skipped maps and masked cells, {_ONE_GROUP}")
            sees = _view(geometry, descriptor.geometry)
            scores.append(Score(name, sees, descriptor, len(selection.core), time, model.held_out))
    scores.sort(key=lambda score: -score.held_out.accuracy)
    inputs = {"maps": found.records, **masking, **dataclasses.asdict(survey.treatment), "cells": cells}
    inputs |= {"method": method, "pca": pca, "descriptors": {s.name: repr(s.descriptor) for s in scores}}
    inputs["skipped"] = list(runner.skipped.values())
    return Comparison(classes, scores, left_out, cells, found.evened, inputs)


def _panel(descriptors: Mapping[str, Any], survey: Survey) -> tuple[Panel, dict[str, str]]:
    assert survey.shape
    tables, left_out = {}, {}
    for name, descriptor in descriptors.items():
        try:
            tables[name] = table_for(descriptor, survey.geometry, survey.shape, survey.cells)
        except InputError as error:
            usual = type(descriptor)().get_params() | {"geometry": descriptor.geometry}
            chosen = any(not np.array_equal(v, usual[key]) for key, v in descriptor.get_params().items())
            if chosen or isinstance(error, TooLargeError):
                raise InputError(f"{name}: {error}") from error
            left_out[name] = str(error)
    if not tables:
        raise InputError(f"no descriptor can be used: {next(iter(left_out.values()), 'none was given')}")
    return Panel(survey.geometry, {name: descriptors[name] for name in tables}, tables), left_out


def _view(geometry: str, own: str) -> str:
    if geometry == "healpix":
        return "cells" if own == geometry else "patches"
    return FIELDS[geometry] if own == geometry else "slices"
