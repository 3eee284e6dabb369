"""The features of one map of a survey, as a task for a `Runner`."""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from skyscat.arrays import Array, same
from skyscat.errors import InputError, about
from skyscat.learn import instrument as instruments
from skyscat.learn.instrument import Instrument, Setting
from skyscat.learn.probes import CUT_SHARES, Probe
from skyscat.maps.fields import Field, Grid
from skyscat.pipeline.observing import Treatment
from skyscat.pipeline.survey import Survey, seed_of
from skyscat.results.descriptor import Features, Spins
from skyscat.scattering.scatcov import ScatCov
from skyscat.sphere import healpix
from skyscat.work.runner import Batching, Result, digest

REGIONS = 12  # into which a field is cut, to compare masks: of a sky, its base pixels
SIGNATURE = 31  # means over runs of pixels; a prime, so that no symmetry of a field makes them equal

_BATCH_PIXELS = 2**19  # beside the work on so many, the cost of a call is small
_CELL_PIXELS = 2**10  # take about the memory of one cell's coefficients
_MOST_BATCHED = 8  # maps; more gain little
_REGIONS = {2: (3, 4), 3: (2, 2, 3)}


class Describer(Protocol):
    """The part of a `Descriptor` that a task needs."""

    def describe(self, field: Field, cells: int | None = None) -> Features:
        """Give the features of a field, or of each of its cells."""

    def get_params(self) -> dict[str, Any]:
        """Give all that they depend on."""


@dataclass(frozen=True)
class Study:
    """A survey, and what is measured of each of its maps.

    A cell counts if the share `min_sky` of it is observed, and it is not constant. Every map must
    have the channels of `spins`, if those are given.
    """

    survey: Survey
    descriptor: Describer
    cells: int | None = None
    min_sky: float = 0.5
    instrument: Instrument = Instrument()
    spins: Spins | None = None

    @property
    def rows(self) -> int:
        """The number of cells, or 1."""
        return healpix.count(self.cells) if self.cells else 1

    @functools.cached_property
    def key(self) -> str:
        """A digest of all but the survey."""
        descriptor = type(self.descriptor).__name__, self.descriptor.get_params()
        return digest(*descriptor, self.cells, self.min_sky, *dataclasses.astuple(self.instrument))


class Sky(NamedTuple):
    """The `cells` that a field touches, and the share of each that is observed. A whole map is cell 0."""

    cells: Array
    shares: Array


class MapTask:
    """One map of a study, as training and judging both read and measure it."""

    in_parts = False  # whether ranks may share the map; a verdict's steps allow that, but not a probe's

    def __init__(self, study: Study, index: int) -> None:
        self.study = study
        self.observation = study.survey[index]
        self.name = self.observation.name

    def key(self) -> str:
        """Give a digest of everything that the features depend on."""
        return digest(self.observation.key(), self.name, self.study.key)

    def masked(self) -> Field:
        """Give the field before any instrument, with NaN where it is not seen."""
        field = self.observation.masked(in_parts=self.in_parts)
        if self.study.spins:
            with about(self.name):
                field = _with_channels(field, self.study.spins)
        return field.hidden()

    @property
    def original_nside(self) -> int:
        """After `masked`: that which the map came with, or 0 off the sphere."""
        return next(iter(self.observation.grids.values())).nside or 0

    def observed(self, instrument: Instrument) -> Field:
        """Give the field as it is measured through an instrument: its last copy, if there are several."""
        field = self.masked()
        random = np.random.default_rng(seed_of(field))
        with about(self.name):
            (copy,) = instrument.copied(field, instrument.settings(random)[-1:], random)
            return self._transformed(copy)

    def sky_of(self, field: Field) -> Sky:
        """Find what is observed of a field. A constant cell counts as unobserved."""
        grid, rows = field.grid, self.study.rows
        shares = grid.by_cell(np.add, field.footprint, rows) * rows / math.prod(grid.shape)
        if self.study.cells:
            shares[_constant_cells(field, rows)] = 0
        return Sky(grid.touched(rows), shares)

    def features(self, field: Field, sky: Sky, known: Features | None = None) -> Features:
        """Transform and describe a field, unless that is `known`. A cell with too little `sky` gets NaN."""
        descriptor, cells, rows = self.study.descriptor, self.study.cells, sky.cells
        if cells and not known and isinstance(descriptor, ScatCov):
            # This way it leaves out the cells that are far from a partial sky.
            c, values = descriptor.features(self._transformed(field), cells=cells)
            fractions, rows = c.sky_fraction, np.searchsorted(c.settings.cell_numbers, rows)
        else:
            values, fractions = known or descriptor.describe(self._transformed(field), cells)
        if not cells:
            return Features(np.atleast_2d(values), np.atleast_2d(fractions))
        enough = sky.shares[:, None] >= self.study.min_sky
        return Features(np.where(enough, values[rows], np.nan), fractions[rows])

    def deviations(self, field: Field) -> list[float]:
        """Give what each channel's noise is set against. Cells and transforms heed the faint sky too."""
        typical = bool(self.study.cells or self.study.survey.treatment.transform)
        return [instruments.deviation_of(channel, field.grid, typical=typical) for channel in field.channels]

    def _transformed(self, field: Field) -> Field:
        return Treatment(transform=self.study.survey.treatment.transform).observed(field)


class Description(MapTask):
    """The task of describing one training map, through its own masks and those of `partners`."""

    def __init__(
        self, study: Study, index: int, probes: Sequence[Probe] = (), partners: Sequence["Description"] = ()
    ) -> None:
        super().__init__(study, index)
        self.probes, self.partners = probes, partners
        self._field: Field | None = None  # these two are set by `_prepare`
        self._known: Features | None = None

    @classmethod
    def batching(cls, study: Study) -> Batching:
        """Let small fields be measured together, if they are measured just as they are read."""
        descriptor, instrument = study.descriptor, study.instrument
        native = isinstance(descriptor, ScatCov) and descriptor.engine == "native"
        if (
            not native
            or instrument.beam[1]
            or instrument.noise[1]
            or list((study.spins or {}).values()) != [0]
        ):
            return Batching()
        pixels = math.prod(study.survey.shape or (_BATCH_PIXELS,)) + _CELL_PIXELS * study.rows
        return Batching(min(max(_BATCH_PIXELS // pixels, 1), _MOST_BATCHED), cls._prepare)

    @staticmethod
    def _prepare(tasks: list["Description"]) -> None:
        """Read some maps, and describe as one batch those that have the grid, type and mask of the first."""
        fields = {}
        for task in tasks:
            task._field = task.masked()
            fields[task] = task._transformed(task._field)
        alike = [task for task in tasks if _can_stack(fields[task], fields[tasks[0]])]
        if len(alike) < 2:
            return
        study = alike[0].study
        stack = np.stack([fields[task].scalar.components[0] for task in alike])
        batch = study.descriptor.describe(fields[alike[0]].mapped(lambda _: [stack]), study.cells)
        for task, values, fractions in zip(alike, *batch, strict=True):
            if np.isfinite(values).any():  # otherwise, the map by itself raises the cause
                task._known = Features(values, fractions)

    def key(self) -> str:
        """Give a digest of everything that the result depends on."""
        partners = [partner.observation.key() for partner in self.partners]
        return digest("features", super().key(), partners, *self.probes)

    def masked(self) -> Field:
        """Give the field before any instrument, with NaN where it or a partner is not seen."""
        field = super().masked()
        if not self.partners:
            return field
        theirs = np.minimum.reduce([partner.footprint_on(field.grid) for partner in self.partners])
        channels = (dataclasses.replace(c, weights=np.minimum(c.footprint, theirs)) for c in field.channels)
        field = Field(field.grid, tuple(channels))
        if not field.footprint.any():
            raise InputError(
                f"{self.name}: its mask shares no sky with those of the other classes, "
                "so the masks alone would tell the classes apart"
            )
        return field.hidden()

    @functools.cached_property
    def _footprint(self) -> tuple[Array, Array | None]:
        field = self.observation.masked()
        return field.footprint, field.grid.pixels

    def footprint_on(self, grid: Grid) -> Array:
        """Give the map's own weights at the pixels of another map, with zero where it is missing."""
        weights, own = self._footprint
        if own is None:
            return weights if grid.pixels is None else weights[grid.pixels]
        wanted = np.arange(grid.shape[0]) if grid.pixels is None else grid.pixels
        places = np.searchsorted(own, wanted).clip(max=len(own) - 1)
        return np.where(own[places] == wanted, weights[places], 0)

    def __call__(self) -> Result:
        """Give the "features" ``[cell, copy, feature]``, and what else training must know.

        "cells" numbers their rows, and "levels" has a row of `_levels` for each copy. Each probe adds its
        own features and levels. "amplitude" is the log of each channel's deviation.
        """
        field, instrument = self._field or self.masked(), self.study.instrument
        sky = self.sky_of(field)
        seed = seed_of(field) if self.probes or instrument.noise[1] or instrument.ranged else 0
        settings = instrument.settings(np.random.default_rng([seed, 1]))
        described, levels, probed = [], [], {}
        with about(self.name):
            for index, copy in enumerate(instrument.copied(field, settings, np.random.default_rng(seed))):
                described.append(self.features(copy, sky, self._known))
                levels.append(self._levels(copy, settings[index]))
                for probe in self.probes:
                    if probe.turn % instrument.copies == index:
                        random = np.random.default_rng([seed, 2, *probe.kind.encode(), probe.turn])
                        probed.update(self._probed(probe, field, copy, settings[index], sky, random))
        fractions = described[0].fractions
        deviations = [instruments.deviation_of(c, copy.grid, typical=False) for c in copy.channels]
        return probed | {
            "features": np.stack([features.values for features in described], axis=1),
            "levels": np.array(levels),
            "exposure": exposure_of(fractions),
            "cells": sky.cells,
            "footprint": np.r_[
                fractions.sum(axis=0) / self.study.rows, _regions(field.footprint, field.grid)
            ],
            "nside": np.array(self.original_nside),
            "content": np.array(int(self.observation.content[:12], 16)),  # short enough for a float64
            "signature": _signature(field),
            "record": np.array(json.dumps(self.observation.record())),
            "amplitude": np.log(np.clip(deviations, np.finfo(float).tiny, None)),
        }

    def _levels(self, field: Field, setting: Setting) -> tuple[float, float]:
        """Give what a `Gauge` learns: the beam, and the root of the noise over the deviation."""
        deviation = self.deviations(field)[0] if setting.noise else 1
        return setting.beam, math.sqrt(setting.noise / (deviation or 1))

    def _probed(
        self,
        probe: Probe,
        source: Field,
        copy: Field,
        setting: Setting,
        sky: Sky,
        random: np.random.Generator,
    ) -> Result:
        """Measure a change of one `copy`, which the instrument `setting` made of the `source`."""
        if probe.kind == "cut":
            cut = copy.masked(probe.cut(copy.grid))
            share = cut.footprint.sum() / copy.footprint.sum()
            if not CUT_SHARES[0] < share < CUT_SHARES[1]:
                return {}
            return {probe.name: self.features(cut, sky).values, f"{probe.name} share": np.array(share)}
        deviations = self.deviations(copy)
        if probe.kind == "wide":
            setting = self.study.instrument.wide_setting(probe.place, deviations[0])
            (changed,) = self.study.instrument.copied(source, [setting], random)
        else:
            beam, noises = probe.addition(copy, deviations, random)
            changed = instruments.smoothed(copy, beam)
            changed = instruments.with_noise(changed, noises, random) if any(noises) else changed
            setting = Setting(math.hypot(setting.beam, beam), math.hypot(setting.noise, noises[0]))
        if self.study.survey.treatment.transform == "log":  # which needs positive scalars
            least = {c.name: None if c.spin else np.nanmin(c.components[0]) for c in copy.channels}
            changed = changed.mapped(lambda c: [np.clip(v, least[c.name], None) for v in c.components])
        levels = np.array(self._levels(changed, setting))
        return {probe.name: self.features(changed, sky).values, f"{probe.name} levels": levels}


def _can_stack(field: Field, first: Field) -> bool:
    own, other = field.scalar, first.scalar
    if field.grid != first.grid or field.grid.pixels is not None or first.grid.pixels is not None:
        return False
    return own.components[0].dtype == other.components[0].dtype and same(own.weights, other.weights)


def _with_channels(field: Field, spins: Spins) -> Field:
    """Put a field's channels in the order of `spins`. Of a lone channel, the name does not matter."""
    if len(spins) == 1 and list(field.spins.values()) == list(spins.values()):
        return Field(field.grid, (dataclasses.replace(field.channels[0], name=next(iter(spins))),))
    if field.spins != dict(spins):
        own, wanted = (
            ", ".join(f"{name or 'one field'}{' of spin 2' * bool(spin)}" for name, spin in each.items())
            for each in (field.spins, spins)
        )
        raise InputError(f"has {own}, where the training has {wanted}")
    by_name = {channel.name: channel for channel in field.channels}
    return Field(field.grid, tuple(by_name[name] for name in spins))


def exposure_of(fractions: Array) -> Array:
    """Give each cell's share of sky at the finest scale that has any, from ``[cell, scale]``."""
    return np.asarray(fractions[:, fractions.any(axis=0).argmax()])


def whole_exposure(features: Array, exposure: Array, rows: int) -> float:
    """Give the share of the sky behind the mean of ``[cell, feature]``, which are some of all `rows`."""
    return float(np.sum(exposure * np.isfinite(features).any(axis=1)) / rows)


def _constant_cells(field: Field, cells: int) -> Array:
    """Find the cells in which a channel varies by no more than rounding, whose features would be noise."""
    constant = []
    for channel in field.channels:
        values = channel.components[0]
        low, high = (field.grid.by_cell(reduction, values, cells) for reduction in (np.fmin, np.fmax))
        constant.append(high - low <= 4 * np.finfo(values.dtype).eps * abs(high))
    return np.asarray(np.any(constant, axis=0))


def _regions(footprint: Array, grid: Grid) -> Array:
    """Give the share that is observed of each of the `REGIONS`."""
    if grid.nside:
        sums = np.bincount(grid.touched(REGIONS), grid.by_cell(np.add, footprint, REGIONS), REGIONS)
        return np.asarray(sums * REGIONS / grid.shape[0])
    parts = [footprint]
    for axis, count in enumerate(_REGIONS.get(footprint.ndim, (REGIONS,))):
        parts = [piece for part in parts for piece in np.array_split(part, count, axis)]
    return np.array([part.sum(dtype=float) / max(part.size, 1) for part in parts])


def _signature(field: Field) -> Array:
    """Give numbers that copies of a map share, whatever their file, precision, unit or zero level."""
    values = field.channels[0].components[0]
    seen = values[~np.isnan(values)]
    runs = seen[: len(seen) // SIGNATURE * SIGNATURE].reshape(SIGNATURE, -1).sum(axis=1, dtype=float)
    runs -= runs.mean()
    return np.asarray(runs / runs.std() if runs.any() else runs)
