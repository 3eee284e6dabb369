"""Probes: further measurements of a few training maps, each with a change that the data might have.

"beam" and "noise" add what a model tolerates, and show how the features move under that. "wide" takes an
instrument from far beyond the training's. "cut" hides two thirds of the sky. "trial" adds an instrument
to score a model under.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from skyscat.arrays import Array
from skyscat.learn import instrument as instruments
from skyscat.learn.calibration import Tolerance
from skyscat.learn.dataset import finite_mean
from skyscat.learn.instrument import Instrument
from skyscat.maps.fields import Field, Grid
from skyscat.sphere import healpix

Kind = Literal["beam", "noise", "wide", "cut", "trial"]
KINDS = get_args(Kind)

# Probes are few, so that they add under a third to the measuring: a share of the maps, within bounds.
_SHARE, _LEAST, _MOST = 0.05, 2, 64
_WIDE_PROBES = (32, 64, 1280), (8, 16, 96)  # numbers of maps, and of their probes
_LEAST_CUTS = 12  # for a covariance that is better than none
_PLASTIC = 1.324717957  # the multiples of its first two inverse powers fill a square evenly
_CAPS, _BELT = 0.65, 0.35  # the |z| above and below which a third of the sphere lies
_CUT_NSIDE = 32  # of the cuts' outlines
CUT_SHARES = (0.1, 0.7)  # of a map's sky, that a cut must leave to be of use

_SUMS = ("beam", "noise", "mean beam", "mean noise", "wide", "cut")  # "mean" is over a map's cells
_VARIANCE = 0.7  # of a tolerated shift, over its square at the nominal amount: that is then 1.2 deviations
_WIDE_VARIANCE = 15  # times that, for four times the shift, is added to what the few wide probes show
_UNFORESEEN = 0.02  # of each feature's tolerated variance, for beams and noise of other shapes
_CUT_SHRINKAGE = 0.4  # towards the diagonal; about Ledoit and Wolf's for so few samples


class Probe(NamedTuple):
    """One more measurement of a map, the `turn`-th of its kind in the training."""

    kind: Kind
    turn: int

    @property
    def name(self) -> str:
        """Its key in a task's result."""
        return f"{self.kind} {self.turn}"

    @property
    def place(self) -> Array:
        """A point of the unit square, which sets the size of its change."""
        return np.asarray((0.5 + self.turn / _PLASTIC ** np.array([1, 2])) % 1)

    def addition(
        self, field: Field, deviations: list[float], random: np.random.Generator
    ) -> tuple[float, list[float]]:
        """Give the beam that it adds, and its noise in each channel. Variances scatter about the nominal."""
        first, second = self.place
        if self.kind == "trial":
            return instruments.TRIAL_BEAM * first, [instruments.TRIAL_NOISE * second * d for d in deviations]
        if self.kind == "beam":
            return instruments.EXTRA_BEAM * math.sqrt(0.4 + 1.2 * first), [0.0] * len(deviations)
        variances = 0.2 + 1.6 * np.r_[first, random.random(len(deviations) - 1)]
        nominal = [instruments.tolerated_noise(field, index, d) for index, d in enumerate(deviations)]
        return 0.0, (nominal * np.sqrt(variances)).tolist()

    def cut(self, grid: Grid) -> Array:
        """Give weights that keep a third of the sky: by turns the polar caps and the equatorial belt."""
        assert grid.nside
        coarse = min(grid.nside, _CUT_NSIDE)
        height = abs(healpix.vectors(coarse, np.arange(healpix.count(coarse)))[:, 2])
        kept = (height < _BELT if self.turn % 2 else height > _CAPS).astype(np.float32)
        children = (grid.nside // coarse) ** 2
        return kept.repeat(children) if grid.pixels is None else kept[grid.pixels // children]


def deal(kinds: Sequence[Kind], strata: Array, instrument: Instrument) -> dict[int, list[Probe]]:
    """Give the probes of each map that has any. They are spread evenly among the maps' `strata`."""
    maps = len(strata)
    few = 0 if instrument.exact else int(np.clip(round(_SHARE * maps), _LEAST, _MOST))
    counts = {
        "beam": few,
        "noise": few,
        "wide": 0 if instrument.exact and not instrument.ranged else round(np.interp(maps, *_WIDE_PROBES)),
        "cut": few if few >= _LEAST_CUTS else 0,
        "trial": maps,
    }
    order, probes = np.argsort(strata, kind="stable"), defaultdict(list)
    for kind in kinds:
        start = (KINDS.index(kind) + 0.5) / len(KINDS)  # so that no map gets them all
        for turn in range(counts[kind]):
            position = int((turn + start) / counts[kind] * maps)
            probes[order[position]].append(Probe(kind, turn))
    return dict(probes)


class ShiftSums(NamedTuple):
    """What the probes did to the features: sums of outer `products` of the shifts, and their `counts`."""

    products: Array
    counts: Array

    @classmethod
    def zeros(cls, width: int) -> "ShiftSums":
        """Start the sums for so many features."""
        return cls(np.zeros((len(_SUMS), width, width)), np.zeros((len(_SUMS), width)))

    def add(self, kind: str, shifts: Array) -> None:
        """Add the shifts ``[cell, feature]`` of one probe."""
        self.counts[_SUMS.index(kind)] += np.isfinite(shifts).sum(axis=0)
        known = np.nan_to_num(shifts)
        self.products[_SUMS.index(kind)] += known.T @ known
        if f"mean {kind}" in _SUMS:
            self.add(f"mean {kind}", finite_mean(shifts)[None])

    def tolerance(self, columns: Array, features: Array, exposure: Array, *, of_means: bool) -> Tolerance:
        """Give the covariances of some `columns`, for cells or for their means.

        `features` and `exposure` are those of some training maps.
        """
        counts = self.counts[:, columns].clip(1)
        moments = self.products[:, columns][:, :, columns] / np.sqrt(counts[:, :, None] * counts[:, None])
        beam, noise, mean_beam, mean_noise, wide, cut = moments
        instrument = _VARIANCE * (mean_beam + mean_noise if of_means else beam + noise)
        instrument += _UNFORESEEN * np.diag(instrument.diagonal())
        wide += _WIDE_VARIANCE * instrument
        measured = counts[_SUMS.index("cut")] >= _LEAST_CUTS / 2
        if not measured.any():
            return Tolerance(instrument, wide)
        # What a cut leaves no room for is missing under such a mask anyway, and may have any variance.
        variances = np.where(measured, cut.diagonal(), np.nanvar(features[:, columns], axis=0))
        mask = (1 - _CUT_SHRINKAGE) * cut * np.outer(measured, measured) + _CUT_SHRINKAGE * np.diag(variances)
        return Tolerance(instrument, wide, mask, float(np.median(exposure)))
