"""What classifying and regressing share: from maps to the features that a model sees."""

import dataclasses
import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from skyscat import parallel
from skyscat.arrays import Array, PathLike
from skyscat.covariance.scatcov import ScatCov
from skyscat.errors import InputError
from skyscat.estimator import Estimator
from skyscat.io.skymap import SkyMap
from skyscat.learn import latitude
from skyscat.learn.describing import Description, Survey, first_sky, is_one_map, on_grid_of, survey_of
from skyscat.learn.features import AnySettings, check_descriptor, settings_for, table_of
from skyscat.learn.fitting import Fitting
from skyscat.observing import Field, Masking, Treatment, values_of
from skyscat.work import Result, Runner, digest, write_from_any_rank


class SkyModel(Estimator):
    """A model of maps or cells. `SkyClassifier` describes the parameters and what is learnt."""

    descriptor: Any
    cells: int | None
    nside: int | None
    beam: float | None
    noise: float | None
    min_scale: float | None
    map_transform: str | None
    min_sky: float
    nest: bool | None
    mpi: bool
    model_: Any

    @property
    def feature_names_(self) -> list[str]:
        """The features in use."""
        return np.array(table_of(self.settings_).names)[self.columns_].tolist()

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a netCDF file, which `skyscat.load` reads. Under MPI, any or all ranks may call this."""
        from skyscat.io.netcdf import write_dataset

        write = functools.partial(write_dataset, dataset=self._to_dataset())
        write_from_any_rank(path, write, overwrite=overwrite)

    def measured(self, maps: Any, *, mask: Any = None, simulated: bool = False) -> list[Field]:
        """Give a sequence of maps as the model measures them; if `simulated`, with its beam and noise."""
        survey = self.survey(maps, mask)
        instrument = {"beam": self.beam, "noise": self.noise} if simulated else {}
        treatment = Treatment(self.settings_.nside, transform=self.map_transform, **instrument)
        observed = (Description(survey, index).observed(treatment) for index in range(len(survey.maps)))
        return [_hidden(field, weights) for field, weights, _ in observed]

    def survey(self, maps: Any, mask: Any = None) -> Survey:
        """Prepare maps for the trained model. They have their own beam and noise."""
        self._check_fitted()
        survey = self._survey(maps, mask, None, Treatment(self.settings_.nside, transform=self.map_transform))
        stored = Masking(() if self.mask_ is None else (self.mask_,))
        return dataclasses.replace(survey, shared=(*survey.shared, stored), shape=self.settings_.shape)

    @abstractmethod
    def _to_dataset(self) -> Any:
        """Lay out the trained model for a file."""

    @abstractmethod
    def _judge(self, features: Array, exposure: Array) -> Result:
        """Give arrays with a row for each sample, among them "novelty"."""

    @abstractmethod
    def _fingerprint(self) -> tuple[Any, ...]:
        """Give all of `model_` that `_judge` depends on."""

    @property
    def _descriptor(self) -> Any:
        descriptor = ScatCov() if self.descriptor is None else self.descriptor
        check_descriptor(descriptor, self.cells)
        return descriptor

    def _first_scale(self, settings: AnySettings) -> int:
        """Give the first scale that `min_scale` leaves."""
        sizes, unit = (
            (settings.wavelengths * 60, "arcmin") if settings.nside else (settings.wavelengths, "pixels")
        )
        if sizes[-1] < (self.min_scale or 0):
            raise InputError(f"min_scale leaves no scale: the largest is {sizes[-1]:.0f} {unit}")
        return int((sizes < (self.min_scale or 0)).sum())

    def _survey(self, maps: Any, mask: Any, masks: Any, treatment: Treatment) -> Survey:
        return survey_of(maps, mask, masks, self.nest, self._descriptor, self.cells, treatment)

    def _world(self, survey: Survey, *others: Any) -> parallel.World:
        world = parallel.world() if self.mpi else parallel.World()
        if world.size > 1:
            world.agree(digest(survey.signature(), survey.treatment, self.cells, *others), "maps or settings")
        return world

    def _training_survey(self, maps: Any, mask: Any, masks: Any) -> Survey:
        if not 0 < self.min_sky <= 1 or not 0 <= (self.min_scale or 0) < math.inf:
            raise InputError("min_sky must be above 0 and at most 1, and min_scale must be zero or more")
        if is_one_map(maps, self._descriptor.geometry):
            raise InputError("training needs a sequence of maps")
        treatment = Treatment(self.nside, self.beam, self.noise, self.map_transform)
        return self._survey(maps, mask, masks, treatment)

    def _fit(
        self,
        survey: Survey,
        labels: Array,
        agreed: tuple[Any, ...],
        fitting: Callable[..., Fitting],
        runner: Runner,
    ) -> None:
        """Train by a `Fitting` that lacks only what is worked out here. Ranks must share what is `agreed`."""
        world = self._world(survey, labels, *agreed, self.min_scale, self.min_sky)
        with world.together():
            sky, weights = first_sky(survey, runner.skip_bad)
            survey = on_grid_of(survey, sky)
            assert survey.shape
            settings = settings_for(survey.descriptor, survey.shape, self.cells)
            first_scale, shared = self._first_scale(settings), survey.shared[0].record()
        table, min_sky = table_of(settings), self.min_sky if self.cells else 0
        chosen = {"table": table, "first_scale": first_scale, "min_sky": min_sky}
        fit = fitting(survey=survey, runner=runner, world=world, **chosen)()
        self.settings_ = settings
        self.model_, self.columns_, self.offsets_, self.degraded_, self.evened_, records = fit
        for record, label in zip(records, np.delete(labels, list(runner.skipped), axis=0), strict=True):
            record["label"] = label.tolist()
        treated = {"nside": self.nside, "transform": self.map_transform}
        self.inputs_ = {"maps": records, **shared, **treated, "skipped": list(runner.skipped.values())}
        self.mask_: Any = weights
        if weights is not None and isinstance(sky, SkyMap):
            self.mask_ = SkyMap(weights, nest=True, frame=sky.frame)

    def _apply(self, maps: Any, mask: Any, runner: Runner | None, *names: str) -> tuple[Any, ...]:
        """Judge maps. Gives those arrays, then the fields of `Verdicts`."""
        single = is_one_map(maps, self._descriptor.geometry)
        survey = self.survey([maps] if single else maps, mask)
        world, runner = self._world(survey), runner or Runner()
        key = digest(*self._fingerprint(), self.columns_, self.offsets_, self.degraded_, self.min_sky)
        results = runner.gather(world, len(survey.maps), functools.partial(_Verdict, self, key, survey))
        kept = 0 if single else slice(None), slice(None) if self.cells else 0
        arrays = (
            np.asarray(np.stack([result[name] for result in results.values()])[kept])
            for name in (*names, "novelty", "sky")
        )
        frames = tuple(str(result["frame"]) or None for result in results.values())
        nsides = tuple(int(result["nside"]) for result in results.values())
        return *arrays, self.cells, tuple(map(survey.name, results)), frames, nsides


def _hidden(field: Field, weights: Array | None) -> Field:
    if weights is None:
        return field
    values = np.where(weights > 0, values_of(field), np.nan)
    return field.with_values(values) if isinstance(field, SkyMap) else values


class _Verdict(Description):
    """The task of judging one map."""

    def __init__(self, model: SkyModel, model_key: str, survey: Survey, index: int) -> None:
        super().__init__(survey, index)
        self.model, self.model_key = model, model_key

    def key(self) -> str:
        return digest(super().key(), self.model_key)

    def __call__(self) -> Result:
        m, result = self.model, super().__call__()
        features = result.pop("features")
        if (result["nside"] > (m.settings_.nside or 0)) != m.degraded_:
            features[:, table_of(m.settings_).finest == 0] = np.nan
        if m.cells:
            features[result["sky"] < m.min_sky] = np.nan
        verdict = m._judge(features[:, m.columns_] - m.offsets_[latitude.bands(m.cells)], result["exposure"])
        if not m.cells and np.isnan(verdict["novelty"]).any():
            raise InputError(f"{self.name}: has too little sky, or no power, at every scale of the model")
        return result | verdict
