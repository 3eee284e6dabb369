"""From a new map to its verdict: that on each sample, tempered by what the map shows as a whole."""

import dataclasses
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from skyscat.arrays import Array, Arrays
from skyscat.errors import InputError, about
from skyscat.learn.apparent import apparent_instrument, in_words
from skyscat.learn.classification import Classification, Judgement
from skyscat.learn.dataset import finite_mean
from skyscat.learn.instrument import Instrument
from skyscat.learn.measuring import Sampler, Samples, original_nside
from skyscat.learn.migrations import OldNovelty
from skyscat.learn.novelty import Novelty
from skyscat.learn.outlines import outline_of
from skyscat.learn.places import offsets_at
from skyscat.learn.regions import Regions
from skyscat.learn.regression import Estimate, Regression
from skyscat.learn.response import Apparent, Response
from skyscat.learn.verdicts import UNLIKE
from skyscat.maps.fields import Field
from skyscat.pipeline import MapFile, Reading, Survey
from skyscat.scattering.scatcov import ScatCov
from skyscat.work.digests import digest

_TRUSTED = 2.0  # the doubt beyond which a map's verdict is softened: 2% of the training's own kind

_Judge = Callable[[float], Judgement | Estimate]  # for so many times the tolerated shifts


class NewMap:
    """A map for a trained model. A file is read as the `trained` ones were, unless the user chooses."""

    def __init__(self, survey: Survey, position: int, trained: Reading) -> None:
        self.observation = self._as_given = survey[position]
        self.name = self.observation.name
        item, reading = survey.maps[position], survey.reading
        if isinstance(item, MapFile) and item.field is None:
            reading = dataclasses.replace(reading, hdu=item.hdu, nest=item.nest, frame=item.frame)
            item = item.path
        if reading.hdu is None:
            reading = dataclasses.replace(reading, hdu=trained.hdu)
        in_one_file = len(trained.fields) > 1 or trained.spin2
        if not (reading.fields or reading.spin2 or (in_one_file and isinstance(item, dict))):
            reading = dataclasses.replace(reading, fields=trained.fields, spin2=trained.spin2)
        if reading != survey.reading and isinstance(item, str | os.PathLike | dict):
            masks = survey.masks and [survey.masks[position]]
            self.observation = dataclasses.replace(survey, maps=[item], masks=masks, reading=reading)[0]

    def read(self, sampler: Sampler) -> Field:
        """Give the field. A file that lacks the training's column serves if it holds only one."""
        in_parts = isinstance(sampler.descriptor, ScatCov)
        try:
            return sampler.read(self.observation, in_parts=in_parts)
        except InputError as error:
            if self.observation is self._as_given or len(sampler.spins) > 1:
                raise
            self.observation = self._as_given
            try:
                field = sampler.read(self.observation, in_parts=in_parts)
            except InputError:
                raise error from None
            if any(grid.origin and grid.origin.passed_over for grid in self.observation.grids.values()):
                advice = "the model was trained on that one, and `field=` chooses another"
                raise InputError(f"{error}; {advice}") from error
            return field


@dataclass(frozen=True, eq=False)
class Judging:
    """The task of judging one map, by what a `SkyModel` has learnt. `model_key` gives a digest of that.

    `neighbours` lets a classifier's cells share their evidence.
    """

    map: NewMap
    sampler: Sampler
    columns: Array
    offsets: Array
    model: Classification | Regression
    instrument: Instrument
    response: Response | OldNovelty | None
    novelty: Novelty | OldNovelty
    model_key: Callable[[], str]
    neighbours: bool

    def key(self) -> str:
        """Give a digest of everything that the result depends on."""
        return digest(self.map.observation.key(), self.map.name, self.model_key())

    def __call__(self) -> Arrays:
        """Give the model's arrays with a row for each of the map's "cells", and what is known of the map."""
        field, cells = self.map.read(self.sampler), self.sampler.cells
        with about(self.map.name):
            samples = self.sampler.samples(field, self.sampler.sky_of(field))
        features = samples.features[:, self.columns] - offsets_at(self.offsets, cells, samples.cells)
        samples = samples._replace(features=features)

        # A novelty rests on the sky's regions even where each cell is then judged alone.
        alone, together = self._judges(samples)
        first = together if isinstance(self.novelty, Novelty) else alone
        verdict = first(1)
        if not cells and np.isnan(verdict.distance).any():
            raise InputError(f"{self.map.name}: has too little sky, or no power, at every scale of the model")
        response = self.response
        if isinstance(response, Response) and isinstance(verdict, Judgement):
            response = response.with_borders(float(np.nan_to_num(finite_mean(verdict.between))))
        apparent = apparent_instrument(field, samples, self.sampler, self.instrument, response)
        assessment = self.novelty.assess(self.model, verdict, samples, apparent)
        last = together if self.neighbours else alone
        if last is not first or assessment.excess > 1:
            verdict = last(assessment.excess)
        verdict = verdict.softened(1 / (1 + (assessment.doubt - _TRUSTED).clip(0) ** 2))
        unlike = assessment.of_map > UNLIKE
        if unlike and not apparent.explains:
            apparent = Apparent({})

        oddest = np.nan_to_num(abs(assessment.departures)).argmax(axis=1)
        of_cells = verdict._asdict() | {
            "novelty": assessment.novelty,
            "oddest": oddest,
            "departure": assessment.departures[np.arange(len(oddest)), oddest],
            "sky": samples.sky,
            "cells": samples.cells,
        }
        of_the_map = {
            "outside": unlike and any(found.outside for found in apparent.nuisances.values()),
            "instrument": in_words(apparent, self.instrument, field.grid, unlike=unlike),
            "features": samples.mean,
            "nside": original_nside(self.map.observation),
            "frame": field.grid.frame or "",
        }
        for nuisance in self.instrument.nuisances:
            found = apparent.nuisances.get(nuisance.name)
            amount = nuisance.shown(found.amount, field.grid) if found else np.nan
            of_the_map[f"apparent {nuisance.name}"] = amount
        if cells:
            of_the_map["outline"] = outline_of(field)
        return {name: np.asarray(value) for name, value in (of_the_map | of_cells).items()}

    def _judges(self, samples: Samples) -> tuple[_Judge, _Judge]:
        """Give what judges each sample alone, and what lets it use its neighbours if it can."""
        alone = functools.partial(self.model.judge, samples.features, samples.exposure)
        if self.sampler.cells and isinstance(self.model, Classification):
            return alone, Regions(self.model, samples).judge
        return alone, alone
