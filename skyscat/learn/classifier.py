"""Classifying whole skies or each of their cells, and series, images or cubes."""

import functools
from typing import Any, Self

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.learn.fitting import Fitting, lone_classes
from skyscat.learn.model import SkyModel
from skyscat.learn.prediction import Prediction
from skyscat.learn.training import HeldOut, Options, numbered
from skyscat.work import Result, Runner


class SkyClassifier(SkyModel):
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
        survey = self._training_survey(maps, mask, masks)
        classes, index = numbered(labels, len(survey.maps), "labels")
        group = None if groups is None else numbered(groups, len(survey.maps), "groups")[1]
        if not self.cells and (lone := lone_classes(classes[index])):
            raise InputError("; ".join(lone))
        fitting = functools.partial(Fitting, classes=classes, labels=index, groups=group, options=options)
        self._fit(survey, classes[index], (group, options), fitting, runner)
        self.classes_ = classes
        return self

    @property
    def held_out_(self) -> HeldOut | None:  # noqa: D102
        return self.model_.held_out

    def classify(self, maps: Any, *, mask: Any = None, runner: Runner | None = None) -> Prediction:
        """Give the probabilities, the novelty and the labels of a map or of a sequence of maps.

        A finer map is averaged down to the model's nside and judged without its finest scale.

        Raises
        ------
        InputError
            If a map is coarser than the model, or a whole map has no scale with enough sky.

        """
        probabilities, *shared = self._apply(maps, mask, runner, "probabilities")
        return Prediction(*shared, classes=self.classes_, probabilities=probabilities)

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

    def _to_dataset(self) -> Any:
        from skyscat.learn.storage import to_dataset

        return to_dataset(self)

    def _judge(self, features: Array, exposure: Array) -> Result:
        probabilities, novelty = self.model_.judge(features, exposure)
        return {"probabilities": probabilities, "novelty": novelty}

    def _fingerprint(self) -> tuple[Any, ...]:
        d = self.model_.discriminant
        gaussians = d.means, d.covariances, d.core_covariances, d.priors, d.method, d.pca
        return *gaussians, self.model_.typical, self.model_.sharpness
