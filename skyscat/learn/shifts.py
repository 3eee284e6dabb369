"""How the nuisances shift the features, from a few training maps that are measured again.

The covariance of the shifts makes a model tolerate an instrument, and their trend lets it read one.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator

from skyscat.arrays import Array
from skyscat.learn.dataset import Dataset, class_moments, one_blas_thread, shrunk
from skyscat.learn.discriminant import Discriminant
from skyscat.learn.nuisances import NUISANCES, Instrument, Nuisance
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.sphere import healpix

# The kinds of alteration. One that is named for a nuisance adds what is tolerated of it.
PLAIN = "plain"  # none: a copy of the map as the training has it
TOLERATED = tuple(nuisance.name for nuisance in NUISANCES)
WIDE = "wide"  # replaces the instrument by any that a model should read
CUT = "cut"  # hides two thirds of the sky
TRIAL = "trial"  # adds an instrument to score a model under
SEAM = "seam"  # puts an edge through some cells
_KINDS = (*TOLERATED, WIDE, CUT, TRIAL, SEAM)

# These counts keep the further measuring under a third, from a hundred maps up.
_SHARE, _LEAST, _MOST = 0.05, 2, 64  # of the maps, for each nuisance and for the cuts
_WIDE_COUNTS = (32, 64, 1280), (8, 16, 96)  # numbers of maps, and of their wide alterations
LEAST_CUTS = 12  # for a covariance that is better than none
_LEAST_SEAMS = 12  # maps: at nside 2 they have about twice as many cells with a seam as there are features
_AT_LEAST_AMOUNT = 0.2  # the share of wide alterations in which a nuisance is at the low end

_CAPS, _BELT = 0.65, 0.35  # about the |z| above and below which a third of the sphere lies
_CUT_NSIDE = 32  # of the cuts' outlines

# The smoothness of a `Response`. Wider or narrower bumps read a held-out MHD snapshot about as well.
_BUMPS, _BUMP_WIDTH, _BUMP_PENALTY = 5, 0.5, 0.01  # for each nuisance; of its range; in squared weights
_CANDIDATES = 2000  # instruments that a reading tries: for two nuisances, steps of a tenth of a pixel


class Alteration(NamedTuple):
    """One more measurement of a training map, the `turn`-th of its kind."""

    kind: str
    turn: int

    @property
    def shares(self) -> Array:
        """A number from 0 to 1 for each nuisance. Over the turns they fill their cube evenly."""
        count = len(NUISANCES)
        ratio = np.roots([1, *[0] * (count - 1), -1, -1]).real.max()  # for one nuisance, the golden ratio
        return np.asarray((0.5 + self.turn / ratio ** np.arange(1, count + 1)) % 1)

    def additions(self, field: Field, deviations: Sequence[float], random: Generator) -> Array:
        """Give ``[nuisance, channel]``: the amounts that it adds, if it is a trial or a tolerated one."""
        amounts = np.zeros((len(NUISANCES), len(deviations)))
        for row, kind, share in zip(amounts, NUISANCES, self.shares, strict=True):
            if self.kind == TRIAL:
                row[:] = [share * kind.trial * kind.scale(deviation) for deviation in deviations]
            elif self.kind == kind.name:
                channels = zip(field.channels, deviations, strict=True)
                nominal = [
                    kind().tolerated(channel, field.grid, deviation) for channel, deviation in channels
                ]
                by_channel = np.r_[self.shares[0], random.random(len(deviations) - 1)]
                row[:] = nominal * np.sqrt(1 + kind.spread * (2 * by_channel - 1))
        return amounts

    def wide_amounts(self, instrument: Instrument, deviation: float) -> list[float]:
        """Give the amount of each nuisance, if it is wide."""
        shares = np.interp(self.shares, (_AT_LEAST_AMOUNT, 1), (0, 1))
        pairs = zip(instrument.nuisances, shares, strict=True)
        return [nuisance.between(*nuisance.readable(deviation), share) for nuisance, share in pairs]

    def cut_on(self, grid: Grid) -> Array:
        """Give weights that keep a third of the sky: by turns the polar caps and the equatorial belt."""
        coarse = min(grid.sphere_nside, _CUT_NSIDE)
        height = abs(healpix.vectors(coarse, np.arange(healpix.count(coarse)))[:, 2])
        kept = (height < _BELT if self.turn % 2 else height > _CAPS).astype(np.float32)
        children = (grid.sphere_nside // coarse) ** 2
        return kept.repeat(children) if grid.pixels is None else kept[grid.pixels // children]


def deal(kinds: Sequence[str], strata: Array, instrument: Instrument) -> dict[int, list[Alteration]]:
    """Give the alterations of each map that has any. They are spread evenly among the maps' `strata`."""
    maps = len(strata)
    few = 0 if instrument.exact else int(np.clip(round(_SHARE * maps), _LEAST, _MOST))
    counts = dict.fromkeys(TOLERATED, few)
    counts[WIDE] = 0 if instrument.exact and not instrument.ranged else round(np.interp(maps, *_WIDE_COUNTS))
    counts[CUT] = few if few >= LEAST_CUTS else 0
    counts[TRIAL] = maps
    counts[SEAM] = int(np.clip(round(_SHARE * maps), _LEAST_SEAMS, _MOST))
    order, dealt = np.argsort(strata, kind="stable"), defaultdict(list)
    for kind in kinds:
        start = (_KINDS.index(kind) + 0.5) / len(_KINDS)  # so that no map gets them all
        for turn in range(counts[kind]):
            position = int((turn + start) / counts[kind] * maps)
            dealt[order[position]].append(Alteration(kind, turn))
    return dict(dealt)


class Appearance(NamedTuple):
    """The `amount` of a nuisance that a map appears to have, and the range that a model allows.

    `notable` says whether it is enough to mention.
    """

    amount: float
    low: float
    high: float
    notable: bool

    @property
    def outside(self) -> bool:
        """Whether the model does not allow it."""
        return not self.low <= self.amount <= self.high


class Apparent(NamedTuple):
    """The instrument that a map appears to have, beyond what the simulations hold.

    Attributes
    ----------
    nuisances
        By name.
    beyond
        The deviations by which it fits the map better than any that the model allows, less chance's part.
    excess
        How many times the tolerated shift a verdict should allow for.

    """

    nuisances: dict[str, Appearance]
    beyond: float = -math.inf
    excess: float = 1.0


@dataclass(frozen=True, eq=False)
class Response:
    """The features of a map as a function of the nuisances' levels, plus Gaussian scatter from sky to sky.

    Attributes
    ----------
    span
        ``[(least, greatest), nuisance]``: the levels that were measured.
    weights
        ``[bump, feature]``: the shift of the features is a sum of Gaussian bumps in the levels.
    mean, covariance
        Of the features less that shift, whatever the label.

    """

    span: Array
    weights: Array
    mean: Array
    covariance: Array

    @classmethod
    def fitted(cls, maps: Array, levels: Array, features: Array) -> Self:
        """Fit rows of ``[row, nuisance]`` and ``[row, feature]``. Those of one of the `maps` share a sky."""
        span = np.array([levels.min(axis=0), levels.max(axis=0)])
        bumps = np.array([_bumps(row[:, None], span)[0] for row in levels])
        same = maps[:, None] == maps
        within = bumps - same @ bumps / same.sum(axis=1, keepdims=True)  # so that the sky drops out
        penalty = _BUMP_PENALTY * np.eye(bumps.shape[1])
        with one_blas_thread():
            weights = np.linalg.solve(within.T @ within + penalty, within.T @ features)
            alike = np.zeros(len(maps), int)
            data = Dataset.in_memory(features - bumps @ weights, alike, alike, alike)
            moments = class_moments(data)
            return cls(span, weights, moments.means[-1, 0], shrunk(moments, "auto", data)[-1, 0])

    @functools.cached_property
    def _scatter(self) -> Discriminant:
        return Discriminant(self.mean[None], self.covariance[None], np.ones(1), self.covariance)

    def read(
        self,
        features: Array,
        exposure: float,
        deviation: float,
        tolerated: list[float],
        instrument: Instrument,
    ) -> Apparent:
        """Find the levels that fit a map best. It has that `deviation`, and so much more is `tolerated`.

        Its `exposure` is not needed, since less sky shows as a worse fit.
        """
        if not (np.isfinite(features) & self._scatter.varying).any():
            return Apparent({})
        nuisances = instrument.nuisances
        ranges = [_allowed(*pair, instrument.exact) for pair in zip(nuisances, tolerated, strict=True)]
        ends = [[n.level(end, deviation) for end in own] for n, own in zip(nuisances, ranges, strict=True)]
        least, greatest = np.transpose(ends)
        lowest, highest = self.span
        candidates = np.linspace(lowest, highest, round(_CANDIDATES ** (1 / len(nuisances))))
        with one_blas_thread():
            misfits = self._misfits(features, candidates.T)
            allowed = self._misfits(features, candidates.clip(least, greatest).T)
        best = np.unravel_index(misfits.argmin(), [len(candidates)] * len(nuisances))
        found = {}
        for index, nuisance in enumerate(nuisances):
            amount = nuisance.amount(candidates[best[index], index], deviation)
            found[nuisance.name] = Appearance(amount, *ranges[index], amount > tolerated[index])
        # A map with little sky, or with odd features, fits no instrument well, and so is read less surely.
        scatter = max(misfits.min() / np.isfinite(features).sum(), 1)
        gain = (allowed.min() - misfits.min()) / scatter
        by_chance = len(nuisances)  # a free parameter lowers a chi-square by 1 on average
        return Apparent(found, math.sqrt(max(gain - by_chance, 0)))

    def _misfits(self, features: Array, levels: Array) -> Array:
        """Give the chi-square of every combination of the levels ``[nuisance, step]``."""
        columns, whitening = self._scatter.whitening(features)
        white = (features - self.mean)[columns] @ whitening
        shifts = self.weights[:, columns] @ whitening
        bumps = _bumps(levels, self.span)
        squares = (bumps @ (shifts @ shifts.T) * bumps).sum(axis=1)
        return np.asarray(white @ white - 2 * bumps @ (shifts @ white) + squares)


def _bumps(levels: Array, span: Array) -> Array:
    """Give ``[combination, bump]`` for every combination of the levels ``[nuisance, step]``."""
    least, greatest = span[..., None]
    shares = (levels - least) / np.where(greatest > least, greatest - least, 1)
    offsets = (shares[..., None] - np.linspace(0, 1, _BUMPS)) / _BUMP_WIDTH
    return functools.reduce(np.kron, np.exp(-(offsets**2) / 2))


def _allowed(nuisance: Nuisance, tolerated: float, exact: bool) -> tuple[float, float]:
    """Give the training's range, widened by the most that its alterations added."""
    margin = 0 if exact else (1 + nuisance.spread) * tolerated**2
    return math.sqrt(max(nuisance.low**2 - margin, 0)), math.sqrt(nuisance.high**2 + margin)
