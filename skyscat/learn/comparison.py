"""Scoring descriptors against each other, on the same samples, masks and folds."""

import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import Array, Json
from skyscat.errors import InputError, TooLargeError, check_choice
from skyscat.learn import folds
from skyscat.learn.alterations import TOLERATED, TRIAL
from skyscat.learn.calibration import Options
from skyscat.learn.classification import HeldOut
from skyscat.learn.classifier import classification_of
from skyscat.learn.instrument import Instrument
from skyscat.learn.measuring import Sampler
from skyscat.learn.model import agreed_world, fixed_by_first, survey_of
from skyscat.learn.nuisances import NoiseLike, Range
from skyscat.learn.patches import WRAPPERS, Patches, patches_of, usual_cells, varies
from skyscat.learn.table import tabulated
from skyscat.maps.fields import Field
from skyscat.maps.fill import Fill, Missing
from skyscat.pipeline import Reading, Treatment
from skyscat.results.descriptor import Descriptor
from skyscat.results.features import Features, FeatureTable, eroded_fractions
from skyscat.results.registry import DESCRIPTORS, FIELDS, descriptor_names, make_descriptor, parameter_names
from skyscat.scattering.scatcov import ScatCov
from skyscat.sphere import healpix
from skyscat.work import Runner

_COLUMNS = "descriptor sees accuracy low high chance samples groups features seconds exact loss".split()  # noqa: SIM905
_ONE_GROUP = "a class has only one map or group, so nothing can be held out and no descriptor scored"


class Score(NamedTuple):
    """How one descriptor did: what it `sees`, and the median `seconds` that it took for a file."""

    name: str
    sees: str
    descriptor: Descriptor[Any]
    features: int
    seconds: float
    held_out: HeldOut

    @property
    def exact_accuracy(self) -> float:
        """The accuracy for an instrument that is known exactly."""
        exact = self.held_out.exact_accuracy
        return self.held_out.accuracy if exact is None else exact

    @property
    def loss(self) -> float:
        """The accuracy that is lost to a further beam of up to two pixels, and noise of up to 10%."""
        return self.held_out.accuracy - (self.held_out.trial_accuracy or 0)


@dataclass(frozen=True, eq=False)
class Comparison:
    """The `scores`, best first; why others were `left_out`; and the record of the `inputs`."""

    classes: Array
    scores: list[Score]
    left_out: dict[str, str]
    cells: int | None
    evened: bool
    inputs: Json

    def rows(self) -> Iterator[list[object]]:
        """Yield the table, with its header."""
        yield list(_COLUMNS)
        for s in self.scores:
            h = s.held_out
            shares = [round(share, 4) for share in (h.accuracy, *h.interval, h.chance)]
            counts = int(h.confusion.sum()), h.groups, s.features
            instrument = round(s.exact_accuracy, 4), round(s.loss, 4)
            yield [s.name, s.sees, *shares, *counts, float(f"{s.seconds:.3g}"), *instrument]

    def confusion_rows(self) -> Iterator[list[object]]:
        """Yield every entry of every confusion matrix, with a header."""
        yield ["descriptor", "true", "predicted", "count"]
        for s in self.scores:
            for (true, predicted), count in np.ndenumerate(s.held_out.confusion):
                yield [s.name, str(self.classes[true]), str(self.classes[predicted]), int(count)]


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
    labels: folds.Labels,
    geometry: str,
    descriptors: Mapping[str, Descriptor[Any]] | None = None,
    *,
    groups: folds.Labels | None = None,
    mask: Any = None,
    masks: Sequence[Any] | None = None,
    cells: int | None = None,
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
    """Score descriptors by the held-out accuracy of one kind of discriminant. Under MPI, all ranks call this.

    The arguments are those of `SkyClassifier` and its ``fit``, and `descriptors` defaults to the
    `contenders`. `treatment` has the nside and the transform. The samples of a sky are its `cells`,
    by default 32 pixels wide. A descriptor with default parameters that the fields do not suit is
    left out.

    Raises
    ------
    InputError
        If a map or a descriptor cannot be used, or if a class has only one group.

    """
    options, runner, treatment = Options(method, "auto", pca), runner or Runner(), treatment or Treatment()
    options.check()
    descriptors = contenders(geometry) if descriptors is None else descriptors
    ScatCov("healpix" if geometry == "healpix" else "2d").check_cells(cells)
    reading = reading or Reading()
    reading = reading if nest is None else dataclasses.replace(reading, nest=nest)
    survey = survey_of(maps, mask, masks, geometry, reading, treatment, Fill.of(missing, keep_zeros))
    classes, index = folds.class_numbers(labels, len(survey))
    group = folds.group_numbers(groups, len(survey))
    if folds.groups_per_class(index, group).min() < 2:
        raise InputError(_ONE_GROUP)
    world = agreed_world(survey, index, group, options, cells, beam, exact, descriptors)
    with world.together():
        survey, first, _ = fixed_by_first(survey, runner.skip_bad)
        if nside := first.grid.nside:
            cells = cells or usual_cells(nside)
        rivals, left_out = _rivals(descriptors, first, cells)
        given = {"beam": beam, "noise": noise, "exact": exact}
        instrument = Instrument.of(given, first.grid, reading.nest, first.units.values())
        masking = survey.shared[0].record()
    if instrument.noise.high or any(descriptor.amplitude for descriptor in descriptors.values()):
        survey = survey.in_units(first.units)
    sampler = Sampler(rivals, first.spins, cells, 0, treatment.transform, rivals.seconds)
    strata = folds.Strata.of_classes(classes, index)
    *starts, width = np.cumsum([0, *(len(features.names) for features in rivals.tables.values())])
    scores, kinds = [], (*TOLERATED, TRIAL)
    with tabulated(survey, sampler, instrument, strata, width, runner, world, kinds) as table:
        times = np.median(table.maps.seconds, axis=0).tolist()
        group = table.merged(group)
        for (name, features), start, median in zip(rivals.tables.items(), starts, times, strict=True):
            own = table.select(features, start=start)
            model, _ = classification_of(
                own, group, classes=classes, labels=index, options=options, trial=True
            )
            if model.held_out is None:
                raise InputError(f"without copies, skipped maps and masked cells, {_ONE_GROUP}")
            sees = _view(geometry, descriptors[name].geometry)
            scores.append(Score(name, sees, descriptors[name], len(own.columns), median, model.held_out))
    scores.sort(key=lambda score: -score.held_out.accuracy)
    inputs = {
        "maps": table.records,
        **masking,
        "nside": survey.treatment.nside,
        "transform": treatment.transform,
    }
    inputs |= given | instrument.stated | ({} if instrument.noise.depth is None else {"noise": "a map"})
    inputs |= {"cells": cells, "method": method, "pca": pca, "skipped": list(runner.skipped.values())}
    inputs["descriptors"] = {score.name: repr(score.descriptor) for score in scores}
    return Comparison(classes, scores, left_out, cells, table.evened, inputs)


@dataclass(frozen=True)
class Rivals:
    """Descriptors by name, with their `tables`, that see the same samples. Their features are joined.

    A cell counts only if it and its patch are clear of the mask. Each descriptor sees it alone: the
    sky around is masked, as it is absent from a patch. `seconds` are those of the last field.
    """

    descriptors: Mapping[str, Descriptor[Any]]
    tables: Mapping[str, FeatureTable]
    seconds: dict[str, float] = field(default_factory=dict)

    def get_params(self) -> dict[str, object]:
        """Give all that the features depend on."""
        return {name: (type(d).__name__, d.get_params()) for name, d in self.descriptors.items()}

    def describe(self, field: Field, cells: int | None = None) -> Features:
        """Give the features ``[row, feature]`` of one field, with a row for each cell."""
        kept: Array = np.ones(1, bool)
        if cells:
            field = field.whole().hidden()
            field = Field(field.grid, tuple(dataclasses.replace(c, weights=None) for c in field.channels))
            kept = np.asarray(field.footprint.reshape(healpix.count(cells), -1).all(axis=1))
            if not any(field.spins.values()):
                kept &= [patch.footprint.all() and varies(patch) for patch in patches_of(field, cells)]
        parts = []
        for name, descriptor in self.descriptors.items():
            start = time.perf_counter()
            values = np.full((len(kept), len(self.tables[name].names)), np.nan)
            for chosen in _apart(cells, kept) if isinstance(descriptor, ScatCov) else [kept]:
                weights = chosen.astype(np.float32).repeat(field.grid.shape[0] // len(kept))
                seen = field.masked(weights) if cells and not isinstance(descriptor, Patches) else field
                if chosen.any():
                    values[chosen] = np.atleast_2d(descriptor.describe(seen, cells).values)[chosen]
            parts.append(values)
            self.seconds[name] = time.perf_counter() - start
        scales = max(len(table.wavelengths) for table in self.tables.values())
        fractions = np.outer(kept, np.ones(scales)) if cells else eroded_fractions(field.footprint, 1, scales)
        return Features(np.hstack(parts), fractions)


def _apart(cells: int | None, kept: Array) -> list[Array]:
    """Split the cells that are `kept` into a few sets, in each of which no two touch."""
    if not cells:
        return [kept]
    colours = np.full(len(kept) + 1, -1)  # the last is that of the neighbour -1, which does not exist
    for cell, around in enumerate(healpix.neighbours(cells, np.arange(len(kept)))):
        colours[cell] = min(set(range(9)) - set(colours[around].tolist()))
    return [kept & (colours[:-1] == colour) for colour in range(colours.max() + 1)]


def _rivals(
    descriptors: Mapping[str, Descriptor[Any]], first: Field, cells: int | None
) -> tuple[Rivals, dict[str, str]]:
    """Give the descriptors that suit the `first` field, and why each of the others does not."""
    grid, usable, tables, left_out = first.grid, {}, {}, {}
    for name, descriptor in descriptors.items():
        wrapped = descriptor.geometry != grid.geometry and grid.geometry in WRAPPERS
        own = WRAPPERS[grid.geometry](descriptor) if wrapped else descriptor
        try:
            if wrapped and any(first.spins.values()):
                raise InputError("patches are not cut from Q and U")
            tables[name] = own.table(grid, cells, first.spins)
            usable[name] = own.resolved(grid, cells)
        except InputError as error:
            usual = type(descriptor)().get_params() | {"geometry": descriptor.geometry}
            chosen = any(not np.array_equal(v, usual[key]) for key, v in descriptor.get_params().items())
            if chosen or isinstance(error, TooLargeError):
                raise InputError(f"{name}: {error}") from error
            left_out[name] = str(error)
    if not tables:
        raise InputError(f"no descriptor can be used: {next(iter(left_out.values()), 'none was given')}")
    return Rivals(usable, tables), left_out


def _view(geometry: str, own: str) -> str:
    if geometry == "healpix":
        return "cells" if own == geometry else "patches"
    return FIELDS[geometry] if own == geometry else "slices"
