"""Alterations: the further measurements of a few training maps, which show how the features shift."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from skyscat.arrays import Array
from skyscat.learn.nuisances import NUISANCES, Distance, Instrument
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.sphere import healpix

# The kinds of alteration. One that is named for a nuisance adds what is tolerated of it.
PLAIN = "plain"  # none: a copy of the map as the training has it
TOLERATED: tuple[str, ...] = tuple(nuisance.name for nuisance in NUISANCES)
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
_TRIAL_SAMPLES = 400  # tell the accuracy that a trial loses to about two points
_AT_LEAST_AMOUNT = 0.2  # the share of wide alterations in which a nuisance is at the low end
_PLASTIC = 1.324717957244746  # the root of x^3 = x + 1: the golden ratio of two dimensions

_CAPS, _BELT = 0.65, 0.35  # about the |z| above and below which a third of the sphere lies
_CUT_NSIDE = 32  # of the cuts' outlines

_FACES = 4  # base pixels at each latitude
_STRIPE = 1.5  # cells wide, so that most cells have one edge and few have two
_STEPS = 32  # of an edge's outline, in the width of a cell
_FAINTEST = 0.25  # of the contrast that a stripe had


class Alteration(NamedTuple):
    """One more measurement of a training map, the `turn`-th of its kind."""

    kind: str
    turn: int

    @property
    def shares(self) -> Array:
        """A number from 0 to 1 for each nuisance. Over the turns, the first two fill their square evenly."""
        return (0.5 + self.turn / _PLASTIC ** np.arange(1, len(NUISANCES) + 1)) % 1

    @property
    def distance(self) -> float:
        """The amount of `Distance`, if that is its kind: by turns further and nearer."""
        size = Distance.MEASURED * math.sqrt(1 + Distance.spread * (2 * self.shares[0] - 1))
        return -size if self.turn % 2 else size

    def additions(self, field: Field, deviations: Sequence[float], random: Generator) -> Array:
        """Give ``[nuisance, channel]``: the amounts that it adds, if it is a trial or a tolerated one."""
        amounts = np.zeros((len(NUISANCES), len(deviations)))
        for row, kind, share in zip(amounts, NUISANCES, self.shares, strict=True):
            if self.kind == TRIAL:
                row[:] = [share * kind.trial * kind.scale(deviation) for deviation in deviations]
            elif self.kind == kind.name:
                pairs = zip(field.channels, deviations, strict=True)
                nominal = [kind().tolerated(channel, field.grid, own) for channel, own in pairs]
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


def deal(
    kinds: Sequence[str], strata: Array, instrument: Instrument, cells: int
) -> dict[int, list[Alteration]]:
    """Give the alterations of each map of so many `cells`. They are spread evenly among the `strata`."""
    maps = len(strata)
    few = 0 if instrument.exact else int(np.clip(round(_SHARE * maps), _LEAST, _MOST))
    counts = dict.fromkeys(TOLERATED, few)
    counts[WIDE] = 0 if instrument.exact and not instrument.ranged else round(np.interp(maps, *_WIDE_COUNTS))
    counts[CUT] = few if few >= LEAST_CUTS else 0
    counts[TRIAL] = min(max(_TRIAL_SAMPLES // cells, strata.max() + 1), maps)
    counts[SEAM] = int(np.clip(round(_SHARE * maps), _LEAST_SEAMS, _MOST))
    order, dealt = np.argsort(strata, kind="stable"), defaultdict(list)
    for kind in kinds:
        start = (_KINDS.index(kind) + 0.5) / len(_KINDS)  # so that no map gets them all
        for turn in range(counts[kind]):
            position = int((turn + start) / counts[kind] * maps)
            dealt[order[position]].append(Alteration(kind, turn))
    return dict(dealt)


def with_seams(field: Field, cells: int, random: Generator) -> tuple[Field, Array]:
    """Replace every other stripe by the sky a quarter turn to its east, with less contrast.

    A training sky is of one class, and has no border. This makes edges, and steps in contrast, without a
    change of class. The turn takes the grid to itself, and leaves Q and U as they are. Where that sky is not
    seen, a stripe keeps its own. Also tells which of the field's cells, of the nside `cells`, hold an edge.
    """
    grid, is_seen = field.grid, field.footprint > 0
    pixels, per_face = np.asarray(grid.held), grid.sphere_nside**2
    is_last_face = pixels // per_face % _FACES == _FACES - 1
    sources = pixels + per_face * np.where(is_last_face, 1 - _FACES, 1)
    stripe = _stripes(grid.sphere_nside, pixels, cells, random)
    contrast = (_FAINTEST ** random.random(stripe.max() + 1))[stripe]

    def seamed(values: Array) -> Array:
        turned, level = healpix.looked_up(values, grid.pixels, sources, np.nan), np.nanmean(values)
        fainter = level + contrast * (np.where(np.isnan(turned), values, turned) - level)
        return np.where((stripe % 2 == 1) & is_seen, fainter, values).astype(values.dtype)

    seen_stripe = np.where(is_seen, stripe, np.nan)
    first, last = (grid.by_cell(end, seen_stripe, healpix.count(cells)) for end in (np.fmin, np.fmax))
    return field.mapped(lambda channel: list(map(seamed, channel.components))), last > first


def _stripes(nside: int, pixels: Array, cells: int, random: Generator) -> Array:
    """Give the number of the ring around a random pole in which each pixel lies."""
    coarse = min(nside, _STEPS * cells)
    parents, parent = np.unique(pixels // (nside // coarse) ** 2, return_inverse=True)
    pole = random.normal(size=3)
    angle = np.arccos((healpix.vectors(coarse, parents) @ pole / np.linalg.norm(pole)).clip(-1, 1))
    return (angle / (_STRIPE * healpix.resolution(cells)) + random.random()).astype(int)[parent]
