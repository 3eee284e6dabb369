"""From a new map to its verdict: that on each sample, tempered by what the map shows as a whole."""

import dataclasses
import functools
import os
from typing import Any

import numpy as np

from skyscat.arrays import Arrays
from skyscat.errors import InputError, about
from skyscat.learn.classification import Classification, Judgement
from skyscat.learn.dataset import finite_mean
from skyscat.learn.measuring import Sampler, Samples
from skyscat.learn.novelty import Novelty
from skyscat.learn.places import offsets_at
from skyscat.learn.regions import Regions
from skyscat.learn.regression import Estimate
from skyscat.learn.response import Apparent, Response
from skyscat.learn.state import ModelState
from skyscat.learn.verdicts import UNLIKE, record_of
from skyscat.maps.fields import Field
from skyscat.pipeline import MapFile, Reading, Survey

_TRUSTED = 2.0  # the doubt beyond which a map's verdict is softened: 2% of the training's own kind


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
        try:
            return sampler.read(self.observation, in_parts=True)
        except InputError as error:
            if self.observation is self._as_given or len(sampler.spins) > 1:
                raise
            self.observation = self._as_given
            try:
                field = sampler.read(self.observation, in_parts=True)
            except InputError:
                raise error from None
            if any(grid.origin and grid.origin.passed_over for grid in self.observation.grids.values()):
                advice = "the model was trained on that one, and `field=` chooses another"
                raise InputError(f"{error}; {advice}") from error
            return field


def judged(model: ModelState[Any], new: NewMap, *, neighbours: bool) -> Arrays:
    """Give the `record_of` a map, with its verdict. `neighbours` lets a classifier's cells share evidence."""
    sampler, learnt = model.sampler_, model.model_
    field = new.read(sampler)
    with about(new.name):
        samples = sampler.samples(field, sampler.sky_of(field))
    offsets = offsets_at(model.offsets_, model.cells, samples.cells)
    samples = samples._replace(features=samples.features[:, model.columns_] - offsets)

    # Each of these judges for so many times the tolerated shifts.
    alone = functools.partial(learnt.judge, samples.features, samples.exposure)
    together = Regions(learnt, samples).judge if model.cells and isinstance(learnt, Classification) else alone

    # A novelty rests on the sky's regions even where each cell is then judged alone.
    first = together if isinstance(model.novelty_, Novelty) else alone
    verdict = first(1)
    if not model.cells and np.isnan(verdict.distance).any():
        raise InputError(f"{new.name}: has too little sky, or no power, at every scale of the model")
    apparent = _apparent(model, field, samples, verdict)
    assessment = model.novelty_.assess(learnt, verdict, samples, apparent)
    last = together if neighbours else alone
    if last is not first or assessment.excess > 1:
        verdict = last(assessment.excess)
    verdict = verdict.softened(1 / (1 + (assessment.doubt - _TRUSTED).clip(0) ** 2))

    found = verdict._asdict() | {"novelty": assessment.novelty}
    unlike = assessment.of_map > UNLIKE
    if apparent.explains or not unlike:
        found["outside"] = unlike and any(each.outside for each in apparent.nuisances.values())
        found["instrument"] = apparent.in_words(model.instrument_, field.grid, unlike=unlike)
        found["apparent"] = apparent.amounts(model.instrument_, field.grid)
    return record_of(new.observation, field, samples, assessment.departures, **found)


def _apparent(
    model: ModelState[Any], field: Field, samples: Samples, verdict: Judgement | Estimate
) -> Apparent:
    """Read a map's instrument, in the terms of its first channel."""
    response, trained = model.response_, model.instrument_
    if not response or not (deviation := model.sampler_.deviations(field)[0]):
        return Apparent({})
    if isinstance(response, Response) and isinstance(verdict, Judgement):
        response = response.with_borders(float(np.nan_to_num(finite_mean(verdict.between))))
    tolerated = [each.tolerated(field.channels[0], field.grid, deviation) for each in trained.nuisances]
    return response.read(samples.mean, samples.mean_exposure, deviation, tolerated, trained)
