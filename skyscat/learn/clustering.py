"""From the features of one sky's cells to its regions, without a training set.

A region is split for as long as some blend of its features is shared by nearby cells far more than on a
uniform sky. docs/measured/segmentation.md has the rates, also on kinds of sky that set no constant.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.learn.deviations import NORMAL_MAD
from skyscat.learn.discriminant import RIDGE, Discriminant
from skyscat.learn.neighbours import Shared, edge_neighbours, shared
from skyscat.sphere import healpix

UNIFORM = 0.33  # the most coherence of a uniform sky: steep lognormal ones and MHD shells reach 0.2 to 0.3
LEAST_CELLS = 16  # in which a split is looked for: enough for two components

_UNIFORM_REGION = 0.28  # once a sky has regions, one too few is as wrong as one too many
_MOST_BLOCKS = 256  # more cells are pooled in fours, so that their size changes neither noise nor reach
_REACH = 2.4  # of "nearby", in the widths of a block: beyond those that touch it, which share its structures
_WIDEST_REACH = math.radians(50)  # or, for cells of nside 2, nearby ones would span a hemisphere
_MOST_COMPONENTS = 16  # principal ones; with 8, the dust's regions are missed in some frames
_CELLS_PER_COMPONENT = 8  # with fewer, chance leaves little room for a signal
_ACROSS_RINGS = 0.01  # the weight of trends with latitude, which decide only where a ring has one shape
_SHUFFLES = 100  # which give chance's 95th percentile to about 0.005
_ROUNDS = 20  # at most, of fitting the regions and judging the cells
_SETTLED = 0.02  # a change of probability that no picture shows
_TAME = 2.0  # deviations, beyond which a feature counts by its logarithm: one bright source makes no region
_ROUNDING = 1e-6  # of float32, for numbers near 1


class Split(NamedTuple):
    """The best way to halve some cells, with the `coherence` of the blend of features that does it."""

    coherence: float
    leaving: Array


@dataclass(frozen=True, eq=False)
class Cells:
    """The cells of one sky that have features: their `nside`, sorted NESTED `numbers` and share of sky."""

    nside: int
    numbers: Array
    exposure: Array

    @functools.cached_property
    def neighbours(self) -> Array:
        """``[cell, 4]``: the positions of those that share an edge, or -1."""
        return edge_neighbours(self.nside, self.numbers)

    def standardised(self, features: Array, ties: Array) -> Array:
        """Give ``[cell, feature]`` in deviations, free of the grid, the mask and shot noise.

        `ties` are ``[cell, channel]``: the share of pixels that equal the next, which tells how few counts
        they hold. A missing feature is taken to be average.
        """
        given = np.ma.masked_invalid(features)
        centred = given - np.ma.median(given, axis=0)
        scaled = centred / (np.ma.median(abs(centred), axis=0) / NORMAL_MAD)
        is_common = scaled.count(axis=0) > len(features) / 2
        if not is_common.any():
            raise InputError("no feature varies over most of its cells; lower `cells=`")
        values = _TAME * np.arcsinh(scaled.filled(0) * is_common / _TAME)

        # In the polar caps, pixels change shape along each ring too. A trend with shape is removed only as
        # far as it shows there, so that a band of latitude is not taken for an effect of the grid.
        shape = _in_deviations(_elongation(self.nside, self.numbers))
        rings = np.unique(healpix.vectors(self.nside, self.numbers)[:, 2], return_inverse=True)[1]
        along = shape - (1 - _ACROSS_RINGS) * (np.bincount(rings, shape) / np.bincount(rings))[rings]
        local, overall = (contrast @ values / (contrast @ shape or 1) for contrast in (along, shape))
        values -= np.outer(shape, local.clip(overall.clip(max=0), overall.clip(min=0)))

        causes = _in_deviations(np.c_[self.exposure, ties])
        return _in_deviations(values - causes @ np.linalg.lstsq(causes, values, _ROUNDING)[0])

    def regions(self, values: Array, count: int | None, seed: int) -> tuple[Shared, float]:
        """Find so many regions, or as many as `standardised` values show. Also gives the sky's coherence."""
        components = _components(values)
        labels = np.zeros(len(values), int)
        found, coherence = _certain(labels), self._split(values, labels == 0, seed).coherence

        def split_of(is_member: Array) -> Split:
            # Cells on a border are alike in being mixed, and that is no reason for another region.
            is_inner = (is_member[self.neighbours] | (self.neighbours < 0)).all(axis=1)
            return self._split(values, is_member if count else is_member & is_inner, seed)

        while (number := labels.max() + 1) != count:
            best = max((split_of(labels == region) for region in range(number)), key=lambda s: s.coherence)
            if not count and best.coherence <= (UNIFORM if number == 1 else _UNIFORM_REGION):
                break
            if not len(best.leaving):
                raise InputError(f"has too few cells for {count} regions; lower `count=` or raise `cells=`")
            labels[best.leaving] = number
            found = self._refined(labels, components)
            labels = found.probabilities.argmax(axis=1)

        while not count and labels.max() > 1:  # an early split may have cut through a kind, or along a border
            pairs = itertools.combinations(range(labels.max() + 1), 2)
            least, pair = min((split_of(np.isin(labels, pair)).coherence, pair) for pair in pairs)
            if least > _UNIFORM_REGION:
                break
            labels[labels == pair[1]] = pair[0]
            found = self._refined(np.unique(labels, return_inverse=True)[1], components)
            labels = found.probabilities.argmax(axis=1)
        return found, coherence

    def _split(self, values: Array, is_member: Array, seed: int) -> Split:
        """Find the blend of features that nearby members share most, and those in which it is high.

        The blend is the maximum autocorrelation factor. Its coherence is its correlation between nearby
        cells, on a scale from what shuffled cells reach one time in twenty, 0, to 1.
        """
        nside, parents, members = self.nside, self.numbers, np.flatnonzero(is_member)
        while len(np.unique(parents)) > _MOST_BLOCKS:
            nside, parents = nside // 2, parents // 4
        blocks, block_of = np.unique(parents[members], return_inverse=True)
        centres = healpix.vectors(nside, blocks)
        near = centres @ centres.T > math.cos(min(_REACH * healpix.resolution(nside), _WIDEST_REACH))
        pairs = near - np.eye(len(blocks))
        if len(blocks) < LEAST_CELLS or not pairs.any():
            return Split(-math.inf, members[:0])
        pairs /= pairs.sum(axis=1).mean()

        weights = (block_of == np.arange(len(blocks))[:, None]) * self.exposure[members]
        weights /= np.sqrt(weights.sum(axis=1, keepdims=True))  # which gives all blocks the same noise
        components = _components(weights @ _in_deviations(values[members]))
        correlations, blends = np.linalg.eigh(components.T @ pairs @ components / len(blocks))
        random = np.random.default_rng(seed)
        shuffled = np.array([random.permutation(components) for _ in range(_SHUFFLES)])
        chance = np.quantile(np.linalg.eigvalsh(shuffled.mT @ pairs @ shuffled / len(blocks))[:, -1], 0.95)

        smoothed = near @ components @ blends[:, -1] / near.sum(axis=1)
        is_high = smoothed > (smoothed.min() + smoothed.max()) / 2
        is_leaving = is_high != is_high[0]  # the sign of an eigenvector is arbitrary
        coherence = (correlations[-1] - chance) / (1 - chance) if chance < 1 else -math.inf  # too few pairs
        return Split(float(coherence), members[is_leaving[block_of]])

    def _refined(self, labels: Array, components: Array) -> Shared:
        """Fit a discriminant to the regions and judge the cells by it, in turn. No region may vanish."""
        found, count, total = _certain(labels), labels.max() + 1, np.eye(components.shape[1])
        for _ in range(_ROUNDS):
            shares = found.probabilities.mean(axis=0)
            means = found.probabilities.T @ components / found.probabilities.sum(axis=0)[:, None]
            within = (1 + RIDGE) * total - means.T * shares @ means
            model = Discriminant(means, np.tile(within, (count, 1, 1)), shares, total)
            evidence = model.scores(components, distances=False).likelihood * self.exposure[:, None]
            separations = model.separations(components) * self.exposure[:, None, None]
            new = shared(evidence, self.neighbours, shares, separations)
            if len(np.unique(new.probabilities.argmax(axis=1))) < count:
                break
            found, change = new, abs(new.probabilities - found.probabilities).max()
            if change < _SETTLED:
                break
        return found


def _elongation(nside: int, numbers: Array) -> Array:
    """Give how far the pixels of each cell are from square, whatever their size."""
    each, finer = 64, 64  # pixels are sampled in so many parts of a cell, from the middle of a part's own
    fine = nside * math.isqrt(each * finer)
    sampled = (numbers[:, None] * each + np.arange(each)) * finer + finer // 4 - 1
    around = healpix.vectors(fine, healpix.neighbours(fine, sampled)[..., ::2]) / healpix.resolution(fine)
    sides = (around[..., :2, :] - around[..., 2:, :]) / 2
    return np.asarray((sides**2).sum(axis=(-2, -1)).mean(axis=1))  # 2 for a square of unit area, else more


def _in_deviations(values: Array) -> Array:
    """Centre and scale each column. One that varies by rounding alone becomes zero."""
    deviations = values.std(axis=0)
    return np.asarray((values - values.mean(axis=0)) / np.where(deviations > _ROUNDING, deviations, np.inf))


def _components(values: Array) -> Array:
    """Give ``[row, component]``: the leading principal components, each of unit variance."""
    vectors, sizes, _ = np.linalg.svd(_in_deviations(values), full_matrices=False)
    count = min(_MOST_COMPONENTS, len(values) // _CELLS_PER_COMPONENT, np.count_nonzero(sizes > _ROUNDING))
    return np.asarray(vectors[:, :count] * math.sqrt(len(values)))


def _certain(labels: Array) -> Shared:
    probabilities = np.eye(labels.max() + 1)[labels]
    return Shared(probabilities, np.zeros(len(labels)), probabilities)
