"""Classifying whole skies or each of their cells, and series, images or cubes."""

import dataclasses
import functools
import math
from typing import Any, Self

import numpy as np

from skyscat import parallel
from skyscat._typing import Array, PathLike
from skyscat.covariance.scatcov import ScatCov
from skyscat.errors import InputError
from skyscat.estimator import Estimator
from skyscat.io.skymap import SkyMap
from skyscat.learn import latitude
from skyscat.learn.describing import Description, Survey, first_sky, is_one_map, on_grid_of, survey_of
from skyscat.learn.features import AnySettings, check_descriptor, settings_for, table_of
from skyscat.learn.fitting import Fitting, lone_classes
from skyscat.learn.prediction import Prediction
from skyscat.learn.training import HeldOut, Options, numbered
from skyscat.observing import Field, Masking, Treatment, values_of
from skyscat.work import Result, Runner, digest, write_from_any_rank


class SkyClassifier(Estimator):
    """A discriminant on a descriptor's features of HEALPix maps, series, images or cubes.

    Under ``mpiexec`` every rank makes the same calls, works on a share of the maps, and gets the
    whole result.

    Parameters
    ----------
    descriptor
        Any of skyscat's, whose geometry says what the "maps" are. Default: ``ScatCov("healpix")``.
        Series, images and cubes must all have one shape, and take no `cells`, `nside` or `beam`.
    cells
        Classify each HEALPix pixel of this nside, and not whole maps.
    method, shrinkage, pca
        As in `LDA`.
    nside
        Average every map down to this resolution. Default: that of the training maps.
    beam, noise
        Smooth the training maps by this FWHM in arcminutes, then add white noise of this deviation
        in each pixel, so that they resemble the maps to be classified.
    min_scale
        Leave out the wavelengths below this: in arcminutes, or off the sphere in pixels.
    map_transform
        "log", "asinh" or "rank", applied to every map.
    min_sky
        The share of a cell that must be observed for it to be used.
    nest
        The ordering of bare arrays and of files that state none. Default: the descriptor's.
    mpi
        False makes each rank work alone.

    Attributes
    ----------
    classes_
        The labels, sorted.
    held_out_
        The `HeldOut` scores, or None if some class has only one group.
    feature_names_
        The features in use.
    mask_
        The mask that all training maps shared, or None. It is applied to classified maps too.
    inputs_
        The record of the training maps and masks, with their digests.

    """

    def __init__(
        self,
        descriptor: Any = None,
        cells: int | None = None,
        *,
        method: str = "lda",
        shrinkage: str | float | None = "auto",
        pca: int | None = None,
        nside: int | None = None,
        beam: float | None = None,
        noise: float | None = None,
        min_scale: float | None = None,
        map_transform: str | None = None,
        min_sky: float = 0.5,
        nest: bool | None = None,
        mpi: bool = True,
    ) -> None:
        self.descriptor = descriptor
        self.cells = cells
        self.method = method
        self.shrinkage = shrinkage
        self.pca = pca
        self.nside = nside
        self.beam = beam
        self.noise = noise
        self.min_scale = min_scale
        self.map_transform = map_transform
        self.min_sky = min_sky
        self.nest = nest
        self.mpi = mpi

    def fit(
        self,
        maps: Any,
        labels: Any,
        *,
        mask: Any = None,
        masks: Any = None,
        groups: Any = None,
        runner: Runner | None = None,
    ) -> Self:
        """Train, then calibrate and score on held-out groups.

        Parameters
        ----------
        maps
            A sequence of `SkyMap`, paths, `MapFile` or bare arrays. Files are read one at a time.
        labels, groups
            One for each map. The maps of a group, the cells of a map and copies of a map are
            always held out together.
        mask, masks
            A mask for all maps, and one or None for each. A sequence given as `mask` counts as
            `masks`. If masks or missing pixels differ between classes, each map is seen through
            those of the other classes too.
        runner
            For resuming, skipping bad files and progress.

        Raises
        ------
        InputError
            If a map cannot be used, or if a class of whole maps has only one.

        """
        options, runner = Options(self.method, self.shrinkage, self.pca), runner or Runner()
        options.check()
        if not 0 < self.min_sky <= 1 or not 0 <= (self.min_scale or 0) < math.inf:
            raise InputError("min_sky must be above 0 and at most 1, and min_scale must be zero or more")
        if is_one_map(maps, self._descriptor.geometry):
            raise InputError("training needs a sequence of maps")
        treatment = Treatment(self.nside, self.beam, self.noise, self.map_transform)
        survey = self._survey(maps, mask, masks, treatment)
        classes, index = numbered(labels, len(survey.maps), "labels")
        group = None if groups is None else numbered(groups, len(survey.maps), "groups")[1]
        if not self.cells and (lone := lone_classes(classes[index])):
            raise InputError("; ".join(lone))
        world = self._world(survey, index, group, options, self.min_scale, self.min_sky)
        with world.together():
            sky, weights = first_sky(survey, runner.skip_bad)
            survey = on_grid_of(survey, sky)
            assert survey.shape
            settings = settings_for(survey.descriptor, survey.shape, self.cells)
            first_scale, shared = self._first_scale(settings), survey.shared[0].record()
        table, min_sky = table_of(settings), self.min_sky if self.cells else 0
        fit = Fitting(survey, classes, index, group, table, first_scale, min_sky, options, runner, world)()
        self.classes_, self.settings_ = classes, settings
        self.model_, self.columns_, self.offsets_, self.degraded_, self.evened_, records = fit
        used = (i for i in range(len(index)) if i not in runner.skipped)
        for i, record in zip(used, records, strict=True):
            record["label"] = classes[index[i]].item()
        treated = {"nside": self.nside, "transform": self.map_transform}
        self.inputs_ = {"maps": records, **shared, **treated, "skipped": list(runner.skipped.values())}
        self.mask_: Any = weights
        if weights is not None and isinstance(sky, SkyMap):
            self.mask_ = SkyMap(weights, nest=True, frame=sky.frame)
        return self

    @property
    def held_out_(self) -> HeldOut | None:  # noqa: D102
        return self.model_.held_out

    @property
    def feature_names_(self) -> list[str]:  # noqa: D102
        return np.array(table_of(self.settings_).names)[self.columns_].tolist()

    def classify(self, maps: Any, *, mask: Any = None, runner: Runner | None = None) -> Prediction:
        """Give the probabilities, the novelty and the labels of a map or of a sequence of maps.

        A finer map is averaged down to the model's nside and judged without its finest scale.

        Raises
        ------
        InputError
            If a map is coarser than the model, or a whole map has no scale with enough sky.

        """
        single = is_one_map(maps, self._descriptor.geometry)
        survey = self.survey([maps] if single else maps, mask)
        world, runner = self._world(survey), runner or Runner()
        results = runner.gather(world, len(survey.maps), functools.partial(_Verdict, self, survey))
        kept = 0 if single else slice(None), slice(None) if self.cells else 0
        probabilities, novelty, sky = (
            np.asarray(np.stack([result[name] for result in results.values()])[kept])
            for name in ("probabilities", "novelty", "sky")
        )
        names = tuple(survey.name(index) for index in results)
        frames = tuple(str(result["frame"]) or None for result in results.values())
        nsides = tuple(int(result["nside"]) for result in results.values())
        return Prediction(self.classes_, probabilities, novelty, sky, self.cells, names, frames, nsides)

    def predict(self, maps: Any, *, mask: Any = None) -> Any:
        """Give `Prediction.labels`: ``[map]``, or ``[map, cell]`` masked where there is too little sky."""
        return self.classify(maps, mask=mask).labels

    def predict_proba(self, maps: Any, *, mask: Any = None) -> Array:
        """Give `Prediction.probabilities`."""
        return self.classify(maps, mask=mask).probabilities

    def score(self, maps: Any, labels: Any, *, mask: Any = None) -> float:
        """Give the share of maps, or of cells with enough sky, that get their label."""
        truth = np.asarray(labels)[..., None] if self.cells else np.asarray(labels)
        return float((self.predict(maps, mask=mask) == truth).mean())

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a netCDF file, which `skyscat.load` reads. Under MPI, any or all ranks may call this."""
        from skyscat.io.netcdf import write_dataset
        from skyscat.learn.storage import to_dataset

        write = functools.partial(write_dataset, dataset=to_dataset(self))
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


def _hidden(field: Field, weights: Array | None) -> Field:
    if weights is None:
        return field
    values = np.where(weights > 0, values_of(field), np.nan)
    return field.with_values(values) if isinstance(field, SkyMap) else values


class _Verdict(Description):
    """The task of classifying one map."""

    def __init__(self, classifier: SkyClassifier, survey: Survey, index: int) -> None:
        super().__init__(survey, index)
        self.classifier = classifier

    def key(self) -> str:
        c, model = self.classifier, self.classifier.model_
        d = model.discriminant
        gaussians = d.means, d.covariances, d.core_covariances, d.priors, d.method, d.pca
        choices = c.columns_, c.offsets_, c.degraded_, c.min_sky
        return digest(super().key(), *gaussians, model.typical, model.sharpness, *choices)

    def __call__(self) -> Result:
        c, result = self.classifier, super().__call__()
        features = result.pop("features")
        if (result["nside"] > (c.settings_.nside or 0)) != c.degraded_:
            features[:, table_of(c.settings_).finest == 0] = np.nan
        if c.cells:
            features[result["sky"] < c.min_sky] = np.nan
        features = features[:, c.columns_] - c.offsets_[latitude.bands(c.cells)]
        probabilities, novelty = c.model_.judge(features, result["exposure"])
        if not c.cells and np.isnan(novelty).any():
            raise InputError(f"{self.name}: has too little sky, or no power, at every scale of the model")
        return result | {"probabilities": probabilities, "novelty": novelty}
