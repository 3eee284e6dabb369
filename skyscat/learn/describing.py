"""The features of one map of a survey, as a task for a `Runner`."""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, get_args

import numpy as np

from skyscat import healpix
from skyscat.arrays import Array
from skyscat.covariance.scatcov import ScatCov
from skyscat.descriptor import Features, Spins
from skyscat.errors import InputError, about
from skyscat.fields import Field, Grid
from skyscat.learn import instrument as instruments
from skyscat.learn.instrument import Instrument, Setting
from skyscat.observing import Treatment
from skyscat.pipeline import Survey, seed_of
from skyscat.work import Result, digest

REGIONS = 12  # into which a field is cut, to compare masks: of a sky, its base pixels
SIGNATURE = 31  # means over runs of pixels; a prime, so that no symmetry of a field makes them equal

_REGIONS = {2: (3, 4), 3: (2, 2, 3)}
_PLASTIC = 1.324717957  # the multiples of its first two inverse powers fill a square evenly
_CAPS, _BELT = 0.65, 0.35  # the |z| above and below which a third of the sphere lies
_CUT_SHARES = (0.1, 0.7)  # of a map's sky, that a cut must leave to be of use

Kind = Literal["beam", "noise", "wide", "cut", "trial"]
KINDS = get_args(Kind)


class Probe(NamedTuple):
    """One more measurement of a map, the `turn`-th of its kind in the training.

    "beam" and "noise" add what is tolerated. "wide" takes an instrument from far beyond the training's.
    "cut" hides two thirds of the sky. "trial" adds an instrument to score a model under.
    """

    kind: Kind
    turn: int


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

    def rows_on(self, grid: Grid) -> Array:
        """List the rows that a field has: of a partial sky, only the cells that it touches."""
        if grid.pixels is None or not self.cells:
            return np.arange(self.rows)
        return np.unique(grid.pixels // (grid.shape[0] // self.rows))


class _Sky(NamedTuple):
    """The `rows` that a field has, and the share of each that is observed."""

    rows: Array
    shares: Array


class Description:
    """The task of describing one map, through its own masks and those of `partners`."""

    in_parts = False  # whether ranks may share the map; a verdict's steps allow that, but not a probe's

    def __init__(
        self, study: Study, index: int, probes: Sequence[Probe] = (), partners: Sequence["Description"] = ()
    ) -> None:
        self.study, self.probes, self.partners = study, probes, partners
        self.observation = study.survey[index]
        self.name = self.observation.name

    def key(self) -> str:
        """Give a digest of everything that the result depends on."""
        study, known = self.study, self.study.instrument
        descriptor = type(study.descriptor).__name__, study.descriptor.get_params()
        instrument = known.beam, known.noise, known.depth, known.depth_pixels, known.exact, *self.probes
        partners = [partner.observation.key() for partner in self.partners]
        own = self.observation.key(), self.name, partners, study.cells, study.min_sky
        return digest("features", *own, *descriptor, *instrument)

    def masked(self) -> Field:
        """Give the field before any instrument, with NaN where it is not seen."""
        field = self.observation.masked(in_parts=self.in_parts)
        if self.study.spins:
            with about(self.name):
                field = _with_channels(field, self.study.spins)
        if self.partners:
            theirs = np.minimum.reduce([partner.footprint_on(field.grid) for partner in self.partners])
            channels = (
                dataclasses.replace(c, weights=np.minimum(c.footprint, theirs)) for c in field.channels
            )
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

    def observed(self, instrument: Instrument) -> Field:
        """Give the field as it is measured through an instrument: its last copy, if there are several."""
        field = self.masked()
        random = np.random.default_rng(seed_of(field))
        with about(self.name):
            (copy,) = instrument.copied(field, instrument.settings(random)[-1:], random)
            return self._transformed(copy)

    def __call__(self) -> Result:
        """Give the "features" ``[cell, copy, feature]``, and what else training must know.

        "cells" numbers its rows. "levels" has a row of `_levels` for each copy. Each probe adds its
        own features and levels.
        """
        field, study = self.masked(), self.study
        footprint, instrument = field.footprint, study.instrument
        rows = study.rows_on(field.grid)
        shares = field.grid.by_cell(np.add, footprint, study.rows) * study.rows / math.prod(field.grid.shape)
        if study.cells:
            shares[_constant_cells(field, study.rows)] = 0
        sky = _Sky(rows, shares[rows])
        seed = seed_of(field) if self.probes or instrument.noise[1] or instrument.ranged else 0
        settings = instrument.settings(np.random.default_rng([seed, 1]))
        result: Result = {}
        described, levels = [], []
        with about(self.name):
            for index, copy in enumerate(instrument.copied(field, settings, np.random.default_rng(seed))):
                described.append(self._features(copy, sky))
                levels.append(self._levels(copy, settings[index]))
                for probe in self.probes:
                    if probe.turn % instrument.copies == index:
                        random = np.random.default_rng([seed, 2, *probe.kind.encode(), probe.turn])
                        result |= self._probed(probe, field, copy, settings[index], sky, random)
        fractions = described[0].fractions
        came_on = next(iter(self.observation.grids.values()))
        return (
            result
            | {
                "features": np.stack([features.values for features in described], axis=1),
                "levels": np.array(levels),
                "exposure": fractions[:, fractions.any(axis=0).argmax()],
                "cells": rows,
                "sky": sky.shares,
                "footprint": np.r_[fractions.sum(axis=0) / study.rows, _regions(footprint, field.grid)],
                "nside": np.array(came_on.nside or 0),
                "frame": np.array(field.grid.frame or ""),
            }
            | self._more(field, copy)
        )

    def _more(self, field: Field, copy: Field) -> Result:
        """Give what tells copies of a map, its record, and the log of each channel's deviation."""
        deviations = [
            instruments.deviation_of(channel, copy.grid, typical=False) for channel in copy.channels
        ]
        return {
            "content": np.array(int(self.observation.content[:12], 16)),  # short enough for a float64
            "signature": _signature(field),
            "record": np.array(json.dumps(self.observation.record())),
            "amplitude": np.log(np.clip(deviations, np.finfo(float).tiny, None)),
        }

    def _transformed(self, field: Field) -> Field:
        return Treatment(transform=self.study.survey.treatment.transform).observed(field)

    def _features(self, field: Field, sky: _Sky) -> Features:
        descriptor, cells, field = self.study.descriptor, self.study.cells, self._transformed(field)
        if not cells:
            return Features(*map(np.atleast_2d, descriptor.describe(field)))
        rows = sky.rows
        if isinstance(descriptor, ScatCov):  # which can leave out the cells that are far from a partial sky
            c, values = descriptor.features(field, cells=cells)
            fractions, rows = c.sky_fraction, np.searchsorted(c.settings.cell_numbers, rows)
        else:
            values, fractions = descriptor.describe(field, cells)
        enough = sky.shares[:, None] >= self.study.min_sky
        return Features(np.where(enough, values[rows], np.nan), fractions[rows])

    def deviations(self, field: Field) -> list[float]:
        """Give what each channel's noise is set against. Cells and transforms heed the faint sky too."""
        typical = bool(self.study.cells or self.study.survey.treatment.transform)
        return [instruments.deviation_of(channel, field.grid, typical=typical) for channel in field.channels]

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
        sky: _Sky,
        random: np.random.Generator,
    ) -> Result:
        """Measure a change of one `copy`, which the instrument `setting` made of the `source`."""
        place = (0.5 + probe.turn / _PLASTIC ** np.array([1, 2])) % 1
        name = f"{probe.kind} {probe.turn}"
        if probe.kind == "cut":
            cut = copy.masked(_third_of_the_sky(copy.grid, caps=probe.turn % 2 == 0))
            share = cut.footprint.sum() / copy.footprint.sum()
            if not _CUT_SHARES[0] < share < _CUT_SHARES[1]:
                return {}
            return {name: self._features(cut, sky).values, f"{name} share": np.array(share)}
        deviations = self.deviations(copy)
        if probe.kind == "wide":
            setting = self.study.instrument.wide_setting(place, deviations[0])
            (changed,) = self.study.instrument.copied(source, [setting], random)
        else:
            beam, noises = _extra(probe.kind, place, copy, deviations, random)
            changed = instruments.smoothed(copy, beam)
            changed = instruments.with_noise(changed, noises, random) if any(noises) else changed
            setting = Setting(math.hypot(setting.beam, beam), math.hypot(setting.noise, noises[0]))
        if self.study.survey.treatment.transform == "log":  # which needs positive scalars
            least = {c.name: None if c.spin else np.nanmin(c.components[0]) for c in copy.channels}
            changed = changed.mapped(
                lambda c: [np.clip(values, least[c.name], None) for values in c.components]
            )
        return {
            name: self._features(changed, sky).values,
            f"{name} levels": np.array(self._levels(changed, setting)),
        }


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


def _extra(
    kind: Kind, place: Array, field: Field, deviations: list[float], random: np.random.Generator
) -> tuple[float, list[float]]:
    """Give the beam that a probe adds, and its noise in each channel. Variances scatter about the nominal."""
    if kind == "trial":
        return instruments.TRIAL_BEAM * place[0], [instruments.TRIAL_NOISE * place[1] * d for d in deviations]
    if kind == "beam":
        return instruments.EXTRA_BEAM * math.sqrt(0.4 + 1.2 * place[0]), [0.0] * len(deviations)
    factors = 0.2 + 1.6 * np.r_[place[0], random.random(len(deviations) - 1)]
    tolerated = (tolerated_noise(field, index, deviation) for index, deviation in enumerate(deviations))
    return 0.0, [noise * math.sqrt(factor) for noise, factor in zip(tolerated, factors, strict=True)]


def tolerated_noise(field: Field, channel: int, deviation: float) -> float:
    """Give the further noise that a model tolerates in a channel of this `deviation`."""
    held = instruments.white_noise_of(field.channels[channel], field.grid)
    return math.hypot(instruments.EXTRA_NOISE * deviation, instruments.HELD_NOISE * held)


def mean_cell(features: Array) -> Array:
    """Average ``[cell, ..., feature]`` over the cells that have each feature."""
    finite = np.isfinite(features)
    count = finite.sum(axis=0)
    return np.asarray(features.sum(axis=0, where=finite) / np.where(count, count, np.nan))


def whole_exposure(features: Array, exposure: Array, rows: int) -> float:
    """Give the share of the sky behind the `mean_cell` of ``[cell, feature]``, some of all `rows`."""
    return float(np.sum(exposure * np.isfinite(features).any(axis=1)) / rows)


def _third_of_the_sky(grid: Grid, *, caps: bool) -> Array:
    assert grid.nside
    coarse = min(grid.nside, 32)
    height = abs(healpix.vectors(coarse, np.arange(healpix.count(coarse)))[:, 2])
    kept, children = (
        (height > _CAPS if caps else height < _BELT).astype(np.float32),
        (grid.nside // coarse) ** 2,
    )
    return kept.repeat(children) if grid.pixels is None else kept[grid.pixels // children]


def _constant_cells(field: Field, cells: int) -> Array:
    """Find the cells in which a channel varies by no more than rounding, whose features would be noise."""
    constant = np.zeros(cells, bool)
    for channel in field.channels:
        values = channel.components[0]
        low, high = (field.grid.by_cell(reduction, values, cells) for reduction in (np.fmin, np.fmax))
        constant |= high - low <= 4 * np.finfo(values.dtype).eps * abs(high)
    return constant


def _regions(footprint: Array, grid: Grid) -> Array:
    """Give the share that is observed of each of the `REGIONS`."""
    if grid.nside:
        return grid.by_cell(np.add, footprint, REGIONS) * REGIONS / grid.shape[0]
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
