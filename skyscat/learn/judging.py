"""From a new map to its verdict: that on each cell, tempered by what the map shows as a whole."""

import dataclasses
import os
from dataclasses import dataclass

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, about
from skyscat.learn.calibration import Classification
from skyscat.learn.dataset import finite_mean
from skyscat.learn.describing import MapTask, Study, exposure_of, whole_exposure
from skyscat.learn.gauge import Apparent, Gauge
from skyscat.learn.instrument import tolerated_noise
from skyscat.learn.regression import Regression
from skyscat.learn.training import latitude_bands
from skyscat.learn.verdicts import UNLIKE
from skyscat.maps.fields import Field, Grid
from skyscat.pipeline.observing import MapFile
from skyscat.pipeline.survey import Reading
from skyscat.scattering.scatcov import ScatCov
from skyscat.work.runner import Result, digest

# Novelties of a map as a whole. Of the training's own kind, 10% exceed 1.25 and 2% exceed 2.
_SUSPECT = (1.25, 2.25)  # over which its instrument is taken to go from the tolerated one to twice that
_TRUSTED = 2.0  # beyond which its verdict is softened
_SAME_SKY = 0.9  # of the training's sky; with less, a distance is not known well enough for a stricter test
_MOST_ODD = 1 / 3  # of a map's cells, that are left out of its mean for being flagged themselves


class NewMap(MapTask):
    """A map for a trained model. A file is read as the `trained` ones were, unless the user chooses."""

    def __init__(self, study: Study, index: int, trained: Reading) -> None:
        super().__init__(study, index)
        self.in_parts = isinstance(study.descriptor, ScatCov)
        self._as_given, survey = self.observation, study.survey
        item, reading = survey.maps[index], survey.reading
        if isinstance(item, MapFile) and item.field is None:
            reading = dataclasses.replace(reading, hdu=item.hdu, nest=item.nest, frame=item.frame)
            item = item.path
        if reading.hdu is None:
            reading = dataclasses.replace(reading, hdu=trained.hdu)
        in_one_file = len(trained.fields) > 1 or trained.spin2
        if not (reading.fields or reading.spin2 or (in_one_file and isinstance(item, dict))):
            reading = dataclasses.replace(reading, fields=trained.fields, spin2=trained.spin2)
        if reading != survey.reading and isinstance(item, str | os.PathLike | dict):
            masks = survey.masks and [survey.masks[index]]
            self.observation = dataclasses.replace(survey, maps=[item], masks=masks, reading=reading)[0]

    def masked(self) -> Field:
        """Give the field. A file that lacks the training's column serves if it holds only one."""
        try:
            return super().masked()
        except InputError as error:
            if self.observation is self._as_given or len(self.study.spins or ()) > 1:
                raise
            self.observation = self._as_given
            try:
                field = super().masked()
            except InputError:
                raise error from None
            if any(grid.origin and grid.origin.passed_over for grid in self.observation.grids.values()):
                advice = "the model was trained on that one, and `field=` chooses another"
                raise InputError(f"{error}; {advice}") from error
            return field


@dataclass(frozen=True, eq=False)
class Judge:
    """All that a verdict depends on. `SkyModel` learns these, and `mean_model` judges a map's mean cell."""

    model: Classification | Regression
    mean_model: Classification | None
    gauge: Gauge | None
    columns: Array
    offsets: Array
    grid: Grid
    exact: bool

    def key(self) -> str:
        """Give a digest of it."""
        of_means = self.mean_model.arrays().values() if self.mean_model else ()
        arrays = *self.model.arrays().values(), *of_means, *(self.gauge or ())
        return digest(*arrays, self.columns, self.offsets)

    def __call__(self, task: NewMap) -> Result:
        """Give the model's arrays with a row for each of the map's "cells", and what is known of the map."""
        field, cells = task.masked(), task.study.cells
        sky = task.sky_of(field)
        with about(task.name):
            values, fractions = task.features(field, sky)
        features = values[:, self.columns] - self.offsets[latitude_bands(cells, sky.cells)]
        exposure = exposure_of(fractions)
        mean, seen = finite_mean(features), whole_exposure(features, exposure, task.study.rows)
        apparent = Apparent()
        if self.gauge and (deviation := task.deviations(field)[0]):
            tolerated = 0 if self.exact else tolerated_noise(field, 0, deviation)
            apparent = self.gauge.read(mean, seen, deviation, tolerated, self.grid)

        verdict = self.model.judge(features, exposure, apparent.excess)
        novelty, doubt = verdict.novelty, apparent.novelty  # of each cell, and of the map as a whole
        if not cells and np.isnan(novelty).any():
            raise InputError(f"{task.name}: has too little sky, or no power, at every scale of the model")
        if self.mean_model and np.isfinite(novelty).any() and not verdict.is_mixed():
            doubt = max(doubt, *self.mean_model.strict_novelty(_usual_mean(features, novelty), seen))
        if self.gauge and not cells:
            doubt = max(doubt, novelty[0])
            if isinstance(self.model, Classification) and seen > _SAME_SKY * self.gauge.exposure:
                # Over all features only. The core ones would flag 1 to 2% of the training's own kind.
                doubt = max(doubt, self.model.strict_novelty(mean, seen)[0])
        suspected = float(np.interp(doubt, _SUSPECT, (1, 2)))  # a gauge may not know an instrument for one
        if self.gauge and suspected > apparent.excess:
            verdict = self.model.judge(features, exposure, suspected)
        if doubt > _TRUSTED:
            verdict = verdict.softened(1 / (1 + (doubt - _TRUSTED) ** 2))
        if doubt > UNLIKE or not cells:
            novelty = np.maximum(novelty, doubt)

        # A sky that is unlike the training for another reason cannot be read by a gauge of the training.
        named = apparent.outside if doubt > UNLIKE else apparent.found
        of_the_map = {
            "beam": apparent.beam,
            "noise": apparent.noise,
            "outside": bool(apparent.outside and doubt > UNLIKE),
            "instrument": named and f"it appears to have {named}, on top of the simulations' own",
            "features": mean,
            "nside": task.original_nside,
            "frame": field.grid.frame or "",
        }
        of_cells = verdict._asdict() | {"novelty": novelty, "sky": sky.shares, "cells": sky.cells}
        return {name: np.asarray(value) for name, value in (of_the_map | of_cells).items()}


def _usual_mean(features: Array, novelty: Array) -> Array:
    """Average the cells. A few odd ones, such as those of a nearby galaxy, say nothing against the others."""
    odd = novelty > UNLIKE
    return finite_mean(features if odd.sum() > _MOST_ODD * np.isfinite(novelty).sum() else features[~odd])


@dataclass(frozen=True)
class Judging:
    """The task of judging one map. `judge_key` is the `judge`'s, which is too slow to find each time."""

    judge: Judge
    judge_key: str
    map: NewMap

    def key(self) -> str:
        """Give a digest of everything that the result depends on."""
        return digest("verdict", self.map.key(), self.judge_key)

    def __call__(self) -> Result:
        """Give what `Judge` does."""
        return self.judge(self.map)
