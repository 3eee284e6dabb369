"""The task of measuring one training map, with its copies and alterations, alone or in a batch."""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from skyscat.arrays import Array, Arrays, same
from skyscat.errors import InputError, about
from skyscat.learn.alterations import CUT, PLAIN, SEAM, WIDE, Alteration, with_seams
from skyscat.learn.dataset import finite_mean
from skyscat.learn.deviations import deviation_of
from skyscat.learn.measuring import Sampler, Samples, original_nside, seed_of
from skyscat.learn.nuisances import NUISANCES, Distance, Instrument
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.maps.smoothing import without_pits
from skyscat.pipeline import Observation
from skyscat.results.features import Features
from skyscat.scattering.cropping import cropped
from skyscat.scattering.scatcov import ScatCov
from skyscat.sphere import healpix
from skyscat.work.digests import digest
from skyscat.work.runner import Batching

REGIONS = 12  # into which a field is cut, to compare masks: of a sky, its base pixels

_REGIONS = {1: (12,), 2: (3, 4), 3: (2, 2, 3)}  # along each axis
_SIGNATURE = 31  # means over runs of pixels; a prime, so that no symmetry of a field makes them equal
_CUT_SHARES = (0.1, 0.7)  # of a map's sky, that a cut must leave to be of use
_BATCH_PIXELS = 2**19  # beside the work on so many, the cost of a call is small
_CELL_PIXELS = 2**10  # take about the memory of one cell's coefficients
_MOST_BATCHED = 8  # maps; more gain little. Batches save an eighth of a training at nside 32


class MeasuredCopy(NamedTuple):
    """The `features` of one copy of a training map, or of an alteration of that `copy`, at some `levels`.

    Its shift from the plain copy counts `gain` times.
    """

    kind: str
    copy: int
    features: Array
    levels: Array
    gain: float = 1.0


@dataclass(eq=False)
class TrainingMap:
    """The task of measuring one training map, through its own masks and those of its `partners`."""

    observation: Observation
    sampler: Sampler
    instrument: Instrument
    alterations: Sequence[Alteration] = ()
    partners: Sequence["TrainingMap"] = ()
    known: Features | None = None  # if it was measured in a batch

    def key(self) -> str:
        """Give a digest of everything that the result depends on."""
        maps = [task.observation.key() for task in (self, *self.partners)]
        return digest(maps, self.observation.name, self.sampler.key, self.instrument.key(), *self.alterations)

    @functools.cached_property
    def field(self) -> Field:
        """The field before any instrument, with NaN where it or a partner is not seen."""
        field = self.sampler.read(self.observation)
        # Cropped, its copies cost only their area. That comes last, so that all classes get one kind of beam.
        return cropped(self._evened(field) if self.partners else field)

    def _evened(self, field: Field) -> Field:
        theirs = np.minimum.reduce([partner.footprint_on(field.grid) for partner in self.partners])
        channels = (dataclasses.replace(c, weights=np.minimum(c.footprint, theirs)) for c in field.channels)
        field = Field(field.grid, tuple(channels))
        if not field.footprint.any():
            raise InputError(
                f"{self.observation.name}: its mask shares no sky with those of the other classes, "
                "so the masks alone would tell the classes apart"
            )
        return field.hidden()

    @functools.cached_property
    def _footprint(self) -> tuple[Array, Array | None]:
        field = self.observation.masked()
        return field.footprint, field.grid.pixels

    def footprint_on(self, grid: Grid) -> Array:
        """Give the map's own weights at the pixels of another map, with zero where it is missing."""
        weights, pixels = self._footprint
        return healpix.looked_up(weights, pixels, np.asarray(grid.held), 0) if grid.nside else weights

    def __call__(self) -> Arrays:
        """Give the fields of every `MeasuredCopy`, stacked, and what a `Table` keeps of the map."""
        field, sampler, instrument = self.field, self.sampler, self.instrument
        sky = sampler.sky_of(field)
        seed = seed_of(field) if self.alterations or instrument.noise.high or instrument.ranged else 0
        copies = instrument.copied(field, np.random.default_rng([seed, 1]), np.random.default_rng(seed))
        made = []
        with about(self.observation.name):
            for index, (copy, amounts) in enumerate(copies):
                if sampler.transform == "log" and instrument.noise.high:
                    _check_still_positive(copy, field)
                samples = sampler.samples(copy, sky, self.known)
                made.append(MeasuredCopy(PLAIN, index, samples.features, self._levels(copy, amounts)))
                for alteration in self.alterations:
                    if alteration.turn % instrument.copies == index:
                        random = np.random.default_rng([seed, 2, *alteration.kind.encode(), alteration.turn])
                        made += self._measured(alteration, copy, amounts, samples, random)
        deviations = [deviation_of(channel, copy.grid) for channel in copy.channels]
        stacked = {name: np.array([getattr(each, name) for each in made]) for name in MeasuredCopy._fields}
        return stacked | {
            "cells": samples.cells,
            "exposure": samples.exposure,
            "mean exposure": np.array(samples.mean_exposure),
            "footprint": np.r_[samples.fractions.sum(axis=0) / samples.total, _regions(field)],
            "degraded": np.array(original_nside(self.observation) > (field.grid.nside or 0)),
            "content": np.array(self.observation.content, bytes),
            "signature": _signature(field),
            "record": np.array(json.dumps(self.observation.record()), bytes),
            "amplitude": np.log(np.clip(deviations, np.finfo(float).tiny, None)),
        }

    def _measured(
        self, alteration: Alteration, copy: Field, amounts: Sequence[float], plain: Samples, random: Generator
    ) -> list[MeasuredCopy]:
        """Measure an alteration of a copy that has these `amounts` and `plain` samples, if it is of use."""
        sky, gain = plain.sky, 1.0
        if alteration.kind == SEAM:
            changed, is_crossed = with_seams(copy, self.sampler.cells or 1, random)
            sky = sky * is_crossed
        elif alteration.kind == CUT:
            changed = copy.masked(alteration.cut_on(copy.grid))
            if not (gain := _gain_of_cut(changed, copy)):
                return []
        else:
            changed, amounts = self._altered(alteration, copy, amounts, random)
        try:
            features = self.sampler.samples(changed, sky).features
        except InputError:  # the map itself was measured: a zoom or a cut has left too little of it
            return []
        if alteration.kind == Distance.name:  # it moves the sky among the cells, so only their mean compares
            features = plain.features + np.nan_to_num(finite_mean(features) - plain.mean)
            gain = Distance.further / alteration.distance
        index = alteration.turn % self.instrument.copies
        return [MeasuredCopy(alteration.kind, index, features, self._levels(changed, amounts), gain)]

    def _levels(self, field: Field, amounts: Sequence[float]) -> Array:
        deviation = self.sampler.deviations(field)[0] if any(amounts) else 1
        pairs = zip(self.instrument.nuisances, amounts, strict=True)
        return np.array([nuisance.level(amount, deviation) for nuisance, amount in pairs])

    def _altered(
        self, alteration: Alteration, copy: Field, amounts: Sequence[float], random: Generator
    ) -> tuple[Field, Sequence[float]]:
        """Change the nuisances of a copy that has these `amounts` of them. Gives the new amounts too."""
        deviations = self.sampler.deviations(copy)
        if alteration.kind == WIDE:
            amounts = alteration.wide_amounts(self.instrument, deviations[0])
            changed = self.instrument.applied(self.field, amounts, random)
        elif alteration.kind == Distance.name:
            moved = Distance().applied(self.field, [alteration.distance], random)
            changed = self.instrument.applied(moved, amounts, random)
            amounts = *amounts[:-1], alteration.distance
        else:
            changed, additions = copy, alteration.additions(copy, deviations, random)
            for kind, by_channel in zip(NUISANCES, additions.tolist(), strict=True):
                changed = kind().applied(changed, by_channel, random)
            amounts = np.hypot(amounts, additions[:, 0]).tolist()
        return without_pits(changed, copy) if self.sampler.transform == "log" else changed, amounts


def _check_still_positive(noisy: Field, field: Field) -> None:
    for after, before in zip(noisy.channels, field.channels, strict=True):
        count = np.count_nonzero(after.components[0] <= 0)
        if count and not after.spin and not (before.components[0] <= 0).any():
            raise InputError(
                f"is positive, but the noise that the training adds takes {count} values below zero, "
                "as it would in the data; log needs positive values, so use asinh or rank"
            )


def _gain_of_cut(cut: Field, whole: Field) -> float:
    """Give what scales the shift under a cut to the scatter of the whole, or 0 if the cut is of no use."""
    # A share f of the sky departs from the whole by (1 / f - 1) of its variance.
    share, (least, most) = cut.footprint.sum() / whole.footprint.sum(), _CUT_SHARES
    return 1 / math.sqrt(1 / share - 1) if least < share < most else 0.0


def batching(sampler: Sampler, instrument: Instrument, pixels: int) -> Batching:
    """Let small fields, of so many `pixels`, be measured together if they are measured as they are read."""
    native = isinstance(sampler.descriptor, ScatCov) and sampler.descriptor.engine == "native"
    if not native or instrument.changes_maps or list(sampler.spins.values()) != [0]:
        return Batching()
    size = _BATCH_PIXELS // (pixels + _CELL_PIXELS * sampler.count)
    return Batching(min(max(size, 1), _MOST_BATCHED), _measure_together)


def _measure_together(tasks: list[TrainingMap]) -> None:
    """Describe as one batch the maps that have the grid, type and mask of the first."""
    sampler = tasks[0].sampler
    fields = {task: sampler.transformed(task.field) for task in tasks}
    alike = [task for task in tasks if _can_stack(fields[task], fields[tasks[0]])]
    if len(alike) < 2:
        return
    stack = np.stack([fields[task].scalar.components[0] for task in alike])
    batch = sampler.descriptor.describe(fields[alike[0]].mapped(lambda _: [stack]), sampler.cells)
    for task, values, fractions in zip(alike, *batch, strict=True):
        if np.isfinite(values).any():  # otherwise, the map by itself raises the cause
            task.known = Features(values, fractions)


def _can_stack(field: Field, first: Field) -> bool:
    own, other = field.scalar, first.scalar
    if field.grid != first.grid or field.grid.pixels is not None or first.grid.pixels is not None:
        return False
    return own.components[0].dtype == other.components[0].dtype and same(own.weights, other.weights)


def _regions(field: Field) -> Array:
    """Give the share that is observed of each of the `REGIONS`."""
    grid, footprint = field.grid, field.footprint
    if grid.nside:
        sums = np.bincount(grid.touched(REGIONS), grid.by_cell(np.add, footprint, REGIONS), REGIONS)
        return sums * REGIONS / grid.shape[0]
    parts = [footprint]
    for axis, count in enumerate(_REGIONS[footprint.ndim]):
        parts = [piece for part in parts for piece in np.array_split(part, count, axis)]
    return np.array([part.sum(dtype=float) / max(part.size, 1) for part in parts])


def _signature(field: Field) -> Array:
    """Give numbers that copies of a map share, whatever their file, precision, unit or zero level."""
    values = field.channels[0].components[0]
    seen = values[~np.isnan(values)]
    runs = seen[: len(seen) // _SIGNATURE * _SIGNATURE].reshape(_SIGNATURE, -1).sum(axis=1, dtype=float)
    runs -= runs.mean()
    return runs / runs.std() if runs.any() else runs
