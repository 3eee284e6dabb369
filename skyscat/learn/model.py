"""What classifying and regressing share: from maps to the features that a model sees."""

import copy
import dataclasses
import functools
import json
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from skyscat import parallel
from skyscat.arrays import Array, PathLike
from skyscat.covariance.scatcov import ScatCov
from skyscat.covariance.settings import Settings
from skyscat.errors import InputError
from skyscat.estimator import Estimator
from skyscat.io.netcdf import stamp, with_inputs, write_dataset
from skyscat.io.skymap import SkyMap
from skyscat.learn.describing import Description, Survey, first_sky, is_one_map, on_grid_of, survey_of
from skyscat.learn.features import AnySettings, check_descriptor, settings_for, table_of
from skyscat.learn.folds import Strata
from skyscat.learn.training import Measuring, Selection, TrainingSet, latitude_bands
from skyscat.observing import Field, Masking, Treatment, values_of
from skyscat.work import Result, Runner, digest, write_from_any_rank

if TYPE_CHECKING:
    import xarray as xr


class SkyModel(Estimator):
    """A model of maps or cells. `SkyClassifier` describes the parameters and what is learnt."""

    CONTENT: ClassVar[str]  # what its file says that it holds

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
        from skyscat.learn import storage

        self._check_fitted()
        parameters = {k: v for k, v in self.get_params(deep=False).items() if k not in ("descriptor", "mpi")}
        dataset = self._learnt_dataset().assign_coords(feature=self.feature_names_)
        dataset["grid_offset"] = ("band", "feature"), self.offsets_
        if self.mask_ is not None:
            dataset["mask"] = storage.mask_variable(self.mask_)
        dataset.attrs |= stamp(self.CONTENT) | storage.descriptor_attributes(self.descriptor_, self.settings_)
        dataset.attrs["parameters"] = storage.as_json(parameters)
        dataset.attrs |= {"degraded": int(self.degraded_), "evened": int(self.evened_)}
        write = functools.partial(write_dataset, dataset=with_inputs(dataset, self.inputs_))
        write_from_any_rank(path, write, overwrite=overwrite)

    @classmethod
    def from_dataset(cls, dataset: "xr.Dataset") -> Self:
        """Rebuild the model that `save` wrote."""
        from skyscat.learn import storage

        stored = dataset.attrs
        descriptor, settings = storage.descriptor_from(stored)
        model = cls().set_params(descriptor=copy.deepcopy(descriptor), **json.loads(stored["parameters"]))
        model.descriptor_, model.settings_ = descriptor, settings
        model.inputs_ = json.loads(stored["inputs"])
        model.columns_ = np.isin(table_of(settings).names, dataset["feature"].to_numpy().tolist())
        model.offsets_ = dataset["grid_offset"].to_numpy()
        model.mask_ = storage.mask_from(dataset)
        model.degraded_, model.evened_ = bool(stored["degraded"]), bool(stored["evened"])
        model._restore(dataset)
        return model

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
        treatment = Treatment(self.settings_.nside, transform=self.map_transform)
        survey = survey_of(list(maps), mask, None, self.nest, self.descriptor_, self.cells, treatment)
        stored = Masking(() if self.mask_ is None else (self.mask_,))
        return dataclasses.replace(survey, shared=(*survey.shared, stored), shape=self.settings_.shape)

    @abstractmethod
    def _learnt_dataset(self) -> "xr.Dataset":
        """Lay out `model_` and its labels."""

    @abstractmethod
    def _restore(self, dataset: "xr.Dataset") -> None:
        """Undo `_learnt_dataset`."""

    @abstractmethod
    def _judge(self, features: Array, exposure: Array) -> Result:
        """Give arrays with a row for each sample, among them "novelty"."""

    def _first_scale(self, settings: AnySettings) -> int:
        """Give the first scale that `min_scale` leaves."""
        sizes, unit = (
            (settings.wavelengths * 60, "arcmin") if settings.nside else (settings.wavelengths, "pixels")
        )
        if sizes[-1] < (self.min_scale or 0):
            raise InputError(f"min_scale leaves no scale: the largest is {sizes[-1]:.0f} {unit}")
        return int((sizes < (self.min_scale or 0)).sum())

    def _world(self, survey: Survey, *others: Any) -> parallel.World:
        world = parallel.world() if self.mpi else parallel.World()
        if world.size > 1:
            world.agree(digest(survey.signature(), survey.treatment, self.cells, *others), "maps or settings")
        return world

    def _training_survey(self, maps: Any, mask: Any, masks: Any) -> Survey:
        if not 0 < self.min_sky <= 1 or not 0 <= (self.min_scale or 0) < math.inf:
            raise InputError("min_sky must be above 0 and at most 1, and min_scale must be zero or more")
        descriptor = ScatCov() if self.descriptor is None else self.descriptor
        check_descriptor(descriptor, self.cells)
        maps, mask = _by_position(maps), _by_position(mask)
        if masks is not None and mask is not None and not is_one_map(mask, descriptor.geometry):
            raise InputError("`mask=` is a list, with a mask for each map, so `masks=` cannot be given too")
        if is_one_map(maps, descriptor.geometry):
            raise InputError("training needs a sequence of maps")
        treatment = Treatment(self.nside, self.beam, self.noise, self.map_transform)
        return survey_of(maps, mask, masks, self.nest, descriptor, self.cells, treatment)

    def _fit(
        self,
        survey: Survey,
        labels: Array,
        strata: Strata,
        agreed: tuple[Any, ...],
        train: Callable[[TrainingSet, Selection], Any],
        runner: Runner,
    ) -> None:
        """Measure the maps, and `train` on their features. The ranks must share what is `agreed`."""
        world = self._world(survey, labels, *agreed, self.min_scale, self.min_sky)
        with world.together():
            sky, weights = first_sky(survey, runner.skip_bad)
            survey = on_grid_of(survey, sky)
            assert survey.shape
            settings = settings_for(survey.descriptor, survey.shape, self.cells)
            first_scale = self._first_scale(settings)
            shared = survey.shared[0].record()
        descriptor = copy.deepcopy(survey.descriptor)
        if isinstance(settings, Settings):  # a later release may have other defaults
            descriptor.set_params(dtype=settings.dtype, wavelet=settings.wavelet)
        survey, table = dataclasses.replace(survey, descriptor=descriptor), table_of(settings)
        min_sky = self.min_sky if self.cells else 0
        with Measuring(survey, strata, table, min_sky, runner, world).training_set() as found:
            selection = found.select(table, first_scale)
            self.model_ = train(found, selection)
        self.descriptor_, self.settings_ = descriptor, settings
        self.columns_, self.offsets_ = selection.columns, selection.offsets
        self.degraded_, self.evened_ = bool(found.degraded.all()), found.evened
        kept = zip(found.records, labels[found.used], strict=True)
        records = [record | {"label": label.tolist()} for record, label in kept]
        treated = {"nside": self.nside, "transform": self.map_transform}
        self.inputs_ = {"maps": records, **shared, **treated, "skipped": list(runner.skipped.values())}
        self.mask_: Any = weights
        if weights is not None and isinstance(sky, SkyMap):
            self.mask_ = SkyMap(weights, nest=True, frame=sky.frame)

    def _apply(self, maps: Any, mask: Any, runner: Runner | None, *names: str) -> tuple[Any, ...]:
        """Judge maps. Gives those arrays, then the fields of `Verdicts`."""
        self._check_fitted()
        maps, mask = _by_position(maps), _by_position(mask)
        single = is_one_map(maps, self.descriptor_.geometry)
        survey = self.survey([maps] if single else maps, mask)
        world, runner = self._world(survey), runner or Runner()
        key = digest(
            *self.model_.arrays().values(), self.columns_, self.offsets_, self.degraded_, self.min_sky
        )
        results = runner.gather(world, len(survey.maps), functools.partial(_Verdict, self, key, survey))
        kept = 0 if single else slice(None), slice(None) if self.cells else 0
        arrays = (
            np.asarray(np.stack([result[name] for result in results.values()])[kept])
            for name in (*names, "novelty", "sky")
        )
        frames = tuple(str(result["frame"]) or None for result in results.values())
        nsides = tuple(int(result["nside"]) for result in results.values())
        return *arrays, self.cells, tuple(map(survey.name, results)), frames, nsides


def _by_position(items: Any) -> Any:
    """Make a column of pandas, whose index need not start at 0, a plain sequence."""
    return items.to_numpy() if hasattr(items, "iloc") else items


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
        verdict = m._judge(features[:, m.columns_] - m.offsets_[latitude_bands(m.cells)], result["exposure"])
        if not m.cells and np.isnan(verdict["novelty"]).any():
            raise InputError(f"{self.name}: has too little sky, or no power, at every scale of the model")
        return result | verdict
