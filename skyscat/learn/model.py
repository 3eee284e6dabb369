"""What classifying and regressing share: from maps to the features that a model sees."""

import dataclasses
import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, remark
from skyscat.io.netcdf import Contents, write_dataset
from skyscat.learn import gauge
from skyscat.learn.calibration import Classification
from skyscat.learn.describing import Study
from skyscat.learn.folds import Strata
from skyscat.learn.instrument import Instrument, Noise, Range
from skyscat.learn.judging import Judge, Judging, NewMap
from skyscat.learn.patches import WRAPPERS
from skyscat.learn.regression import Regression
from skyscat.learn.storage import model_contents, model_from
from skyscat.learn.training import Measuring, Selection, TrainingSet
from skyscat.learn.verdicts import LISTED_CELLS
from skyscat.maps.fields import Field, Grid
from skyscat.maps.skymap import SkyMap
from skyscat.pipeline.observing import MapFile, Masking, Treatment
from skyscat.pipeline.survey import Reading, Survey, as_masking, is_one_map
from skyscat.results.descriptor import Descriptor, FeatureTable
from skyscat.results.estimator import Estimator
from skyscat.results.registry import descriptor_name
from skyscat.scattering.scatcov import ScatCov
from skyscat.work import Runner
from skyscat.work.mpi import job_ranks
from skyscat.work.ranks import World
from skyscat.work.runner import digest, first_good, write_from_any_rank

if TYPE_CHECKING:
    import xarray as xr

Learnt = TypeVar("Learnt", Classification, Regression)


def survey_of(
    maps: Any, mask: Any, masks: Any, geometry: str, reading: Reading, treatment: Treatment, keep_zeros: bool
) -> Survey:
    """Check the maps and masks that a model is given. A sequence given as `mask` counts as `masks`."""
    if is_one_map(maps, geometry):
        raise InputError("training needs a sequence of maps")
    if isinstance(mask, dict):  # by channel, and the same for all maps
        mask = [mask] * len(maps)
    if mask is not None and not is_one_map(mask, geometry):
        if masks is not None:
            raise InputError("`mask=` has a mask for each map or channel, so `masks=` cannot be given too")
        mask, masks = None, mask
    shared, own = (as_masking(mask, reading.nest, geometry),), None if masks is None else list(masks)
    return Survey(list(maps), geometry, reading, shared, own, treatment, keep_zeros)


def fixed_by_first(survey: Survey, skip_bad: bool) -> tuple[Survey, Field, Grid]:
    """Fix a survey's grid by the first map that can be read. Gives that map too, and the grid it came on."""

    def read(index: int) -> tuple[Field, Grid]:
        observation = dataclasses.replace(survey, masks=None)[index]
        return observation.masked(), next(iter(observation.grids.values()))

    first, came_on = first_good(read, len(survey), skip_bad)
    return survey.on_grid_of(first), first, came_on


def agreed_world(survey: Survey, *settings: object, mpi: bool = True) -> World:
    """Give the ranks that share a job, once it is sure that all were given the same."""
    world = job_ranks() if mpi else World()
    if world.size > 1:
        world.agree(
            digest(survey.signature(), survey.treatment, survey.reading, *settings), "maps or settings"
        )
    return world


class SkyModel(Estimator, Generic[Learnt]):
    """A model of maps or cells. `SkyClassifier` describes the parameters and what is learnt."""

    CONTENT: ClassVar[str]  # what its file says that it holds

    descriptor: Descriptor[Any] | None
    cells: int | None
    nside: int | None
    beam: Range
    noise: Noise
    exact: bool
    min_scale: float | None
    map_transform: str | None
    min_sky: float
    nest: bool | None
    keep_zeros: bool
    mpi: bool

    model_: Learnt
    descriptor_: Descriptor[Any]
    grid_: Grid
    spins_: dict[str, int]
    units_: dict[str, str | None]
    reading_: Reading
    instrument_: Instrument
    columns_: Array
    offsets_: Array
    gauge_: gauge.Gauge | None
    mean_model_: Classification | None
    mask_: SkyMap | Array | None
    evened_: bool
    inputs_: dict[str, Any]

    @property
    def table_(self) -> FeatureTable:
        """What each of the features in use is."""
        table = self.descriptor_.table(self.grid_, self.cells, self.spins_)
        return table.chosen(np.flatnonzero(self.columns_))

    @property
    def feature_names_(self) -> list[str]:
        """The features in use."""
        return self.table_.names

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a netCDF file, which `skyscat.load` reads. Under MPI, any or all ranks may call this."""
        self.check_fitted()
        contents = model_contents(self.CONTENT, self.get_params(deep=False), vars(self), self._contents())
        coordinates = {**contents.coordinates, "feature": ("feature", np.array(self.feature_names_))}
        write = functools.partial(write_dataset, dataset=contents._replace(coordinates=coordinates))
        write_from_any_rank(path, write, overwrite=overwrite)

    @classmethod
    def from_dataset(cls, dataset: "xr.Dataset") -> Self:
        """Rebuild the model that `save` wrote."""
        parameters, learnt = model_from(dataset)
        model = cls(**parameters)
        vars(model).update(learnt)
        model._restore(dataset)
        return model

    def measured(
        self, maps: Any, *, mask: Any = None, simulated: bool = False, reading: Reading | None = None
    ) -> list[SkyMap | Array]:
        """Give a sequence of maps as the model measures them; if `simulated`, with its beam and noise.

        Of several channels, it gives the first.
        """
        study = self._study(maps, mask, reading)
        tasks = (NewMap(study, index, self.reading_) for index in range(len(study.survey)))
        fields = (task.observed(self.instrument_ if simulated else Instrument()) for task in tasks)
        return [_shown(field) for field in fields]

    def departures(self, features: Array) -> Array:
        """Give ``[scale]``: how far a map's `features` of each scale lie from the training's, in deviations.

        That is the rms over them, in the nearest class. A feature belongs to its coarsest scale.
        """
        table = self.table_
        by_scale = table.coarsest == np.arange(len(table.wavelengths))[:, None]
        return np.exp((self.mean_model_ or self.model_).distance(np.where(by_scale, features, np.nan)) / 2)

    @abstractmethod
    def _contents(self) -> Contents:
        """Lay out `model_` and its labels."""

    @abstractmethod
    def _restore(self, dataset: "xr.Dataset") -> None:
        """Undo `_contents`."""

    @abstractmethod
    def _room_to_improve(self) -> bool:
        """Tell whether the held-out score is one that more features could clearly better."""

    def _training_survey(self, maps: Any, mask: Any, masks: Any, reading: Reading | None) -> Survey:
        if not 0 < self.min_sky <= 1 or not 0 <= (self.min_scale or 0) < math.inf:
            raise InputError("min_sky must be above 0 and at most 1, and min_scale must be zero or more")
        descriptor = ScatCov() if self.descriptor is None else self.descriptor
        if not isinstance(descriptor, tuple(WRAPPERS.values())):
            descriptor_name(descriptor)
        descriptor.check_cells(self.cells)
        treatment = Treatment(self.nside, transform=self.map_transform)
        reading = self._with_ordering(reading or Reading(), descriptor)
        return survey_of(maps, mask, masks, descriptor.geometry, reading, treatment, self.keep_zeros)

    def _with_ordering(self, reading: Reading, descriptor: Descriptor[Any]) -> Reading:
        stated = (nest for nest in (reading.nest, self.nest, descriptor.nest) if nest is not None)
        return dataclasses.replace(reading, nest=next(stated, None))

    def _first_scale(self, wavelengths: Array, sphere: bool) -> int:
        """Give the first scale that `min_scale` leaves."""
        sizes, unit = (wavelengths * 60, "arcmin") if sphere else (wavelengths, "pixels")
        if sizes[-1] < (self.min_scale or 0):
            raise InputError(f"min_scale leaves no scale: the largest is {sizes[-1]:.0f} {unit}")
        return int((sizes < (self.min_scale or 0)).sum())

    def _fit(
        self,
        survey: Survey,
        labels: Array,
        groups: Array,
        strata: Strata,
        train: Callable[[TrainingSet, Selection], Learnt],
        runner: Runner,
    ) -> None:
        """Measure the maps, and `train` on their features."""
        plain = {name: value for name, value in self.get_params().items() if name != "noise"}
        world = agreed_world(survey, labels, groups, plain, mpi=self.mpi)
        with world.together():
            survey, first, came_on = fixed_by_first(survey, runner.skip_bad)
            grid = Grid(survey.geometry, first.grid.shape)
            descriptor = (self.descriptor or ScatCov()).resolved(grid, self.cells)
            table = descriptor.table(grid, self.cells, first.spins)
            first_scale = self._first_scale(table.wavelengths, bool(grid.nside))
            instrument = Instrument.of(self.beam, self.noise, self.exact, first.grid, survey.reading.nest)
            mask, masking = _shared_mask(survey.shared[0], came_on), survey.shared[0].record()
        units = {c.name: c.unit for c in first.channels if descriptor.amplitude or instrument.noise[1]}
        study = Study(survey.in_units(units), descriptor, self.cells, self.min_sky, instrument, first.spins)
        if world.size > 1:
            world.agree(digest(instrument.noise, instrument.depth is None), "noise")
        with Measuring(study, strata, table, runner, world).training_set() as found:
            selection = found.select(table, first_scale)
            self.model_ = train(found, selection)
        self.descriptor_, self.instrument_ = descriptor, instrument
        self.grid_, self.spins_ = grid, first.spins
        self.units_ = units if descriptor.amplitude else {}
        self.columns_, self.offsets_ = selection.columns, selection.offsets
        self.mask_, self.evened_ = mask, found.evened
        self.reading_ = _choices(survey)
        kept = zip(found.records, labels[found.used], strict=True)
        records = [record | {"label": label.tolist()} for record, label in kept]
        treated = {"nside": self.nside, "transform": self.map_transform}
        self.inputs_ = {"maps": records, **masking, **treated, "skipped": list(runner.skipped.values())}
        self._fit_means(found, selection, strata, found.merged(groups))

    def _fit_means(self, found: TrainingSet, selection: Selection, strata: Strata, groups: Array) -> None:
        """Learn what judges a map as a whole, and say if its amplitude should be among the features."""
        means = found.means_of(selection)
        self.gauge_ = gauge.fit_gauge(means, selection.fine, groups, self.instrument_)
        self.mean_model_ = None
        if self.cells:
            tolerance = found.tolerance(selection, of_means=True)
            self.mean_model_ = gauge.fit_mean_model(means, selection.core, strata.number, groups, tolerance)
        offered = self.descriptor_.get_params().get("amplitude") is False and self._room_to_improve()
        if offered and gauge.amplitude_helps(means, strata.targets):
            remark(
                "the maps' amplitude tells much of their labels, and the features leave it out; "
                "if the data are calibrated as the simulations are, train with `amplitude=True`"
            )

    def _study(self, maps: Any, mask: Any, reading: Reading | None) -> Study:
        """Prepare maps for the trained model. They have their own beam and noise."""
        self.check_fitted()
        reading = self._with_ordering(reading or Reading(), self.descriptor_)
        treatment = Treatment(self.grid_.nside, transform=self.map_transform)
        survey: Survey = survey_of(maps, mask, None, self.grid_.geometry, reading, treatment, self.keep_zeros)
        stored = Masking(() if self.mask_ is None else (self.mask_,))
        survey = dataclasses.replace(survey, shared=(*survey.shared, stored), shape=self.grid_.shape)
        return Study(
            survey.in_units(self.units_), self.descriptor_, self.cells, self.min_sky, spins=self.spins_
        )

    def _apply(
        self, maps: Any, mask: Any, reading: Reading | None, runner: Runner | None, *names: str
    ) -> dict[str, Any]:
        """Judge maps. Gives the arrays of those `names`, and the fields of `Verdicts`."""
        self.check_fitted()
        single = is_one_map(maps, self.grid_.geometry)
        study = self._study([maps] if single else maps, mask, reading)
        world = agreed_world(study.survey, self.cells, mpi=self.mpi)
        learnt = self.model_, self.mean_model_, self.gauge_, self.columns_, self.offsets_, self.grid_
        judge = Judge(*learnt, exact=self.instrument_.exact)
        key = digest(judge.key(), self.reading_)

        def task(index: int) -> Judging:
            return Judging(judge, key, NewMap(study, index, self.reading_))

        results = (runner or Runner()).gather(world, len(study.survey), task)
        numbers = np.unique(np.concatenate([result["cells"] for result in results.values()]))
        if (self.cells or 1) <= LISTED_CELLS:
            numbers = np.arange(study.rows)
        maps_kept = 0 if single else slice(None)

        def by_map(name: str) -> Array:
            return np.stack([result[name] for result in results.values()])

        def by_cell(name: str, elsewhere: float = np.nan) -> Array:
            first: Array = results[min(results)][name]
            table = np.full((len(results), len(numbers), *first.shape[1:]), elsewhere)
            for row, result in zip(table, results.values(), strict=True):
                row[np.searchsorted(numbers, result["cells"])] = result[name]
            return np.asarray(table[maps_kept, slice(None) if self.cells else 0])

        return {
            **{name: by_cell(name) for name in (*names, "novelty")},
            **{
                name: np.asarray(by_map(name)[maps_kept]) for name in ("beam", "noise", "outside", "features")
            },
            "sky": by_cell("sky", 0.0),
            "cells": self.cells,
            "cell_numbers": numbers,
            "names": tuple(map(study.survey.name, results)),
            "frames": tuple(frame or None for frame in by_map("frame").tolist()),
            "nsides": tuple(by_map("nside").tolist()),
            "instruments": tuple(by_map("instrument").tolist()),
        }


def _shared_mask(masking: Masking, grid: Grid) -> SkyMap | Array | None:
    weights = masking.on(grid)
    if weights is None or not grid.nside:
        return weights
    nside = None if grid.pixels is None else grid.nside
    return SkyMap(weights, nest=True, frame=grid.frame, pixels=grid.pixels, nside=nside)


def _choices(survey: Survey) -> Reading:
    """Give the columns and the HDU from which all the files of a survey are read."""
    given = {(m.field, m.hdu) if isinstance(m, MapFile) else None for m in survey.maps}
    if len(given) == 1 and (choice := given.pop()):
        return Reading(() if choice[0] is None else (choice[0],), hdu=choice[1])
    return Reading(survey.reading.fields, survey.reading.spin2, survey.reading.hdu)


def _shown(field: Field) -> SkyMap | Array:
    channel, grid = field.hidden().channels[0], field.grid
    values = channel.components[0]
    if not grid.nside:
        return values
    return SkyMap(
        values, nest=True, frame=grid.frame, unit=channel.unit, pixels=grid.pixels, nside=grid.nside
    )
