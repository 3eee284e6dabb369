"""From the features of one sky's cells to its regions, without a training set.

A region is split for as long as a blend of its features steps between two parts of it more clearly than on
a uniform sky. docs/segmentation.md has the rates, also on kinds of sky that set no constant.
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

UNIFORM = 0.38  # the most coherence of a uniform sky: one MHD sky in twenty exceeds it, other kinds seldom
LEAST_CELLS = 16  # in which a split is looked for: enough for two components

_UNIFORM_REGION = 0.28  # once a sky has regions, one too few is as wrong as one too many
_MOST_BLOCKS = 256  # more cells are pooled in fours, so that their size changes neither noise nor reach
_REACH = 1.7  # of "nearby", in the widths of a block: the eight that touch it
_MOST_COMPONENTS = 16  # principal ones; with 8, the dust's regions are missed in some frames
_CELLS_PER_COMPONENT = 8  # with fewer, chance leaves little room for a signal
_ACROSS_RINGS = 0.01  # the weight of trends with latitude, which decide only where a ring has one shape
_SHUFFLES = 100  # which give chance's 95th percentile to about 0.005
_SHARPENINGS = 3  # of a split and its blend in turn; twice as many change nothing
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
    """The cells of one sky that have features: their `nside`, sorted NESTED `numbers` and share of sky.

    `variances` are ``[cell, channel]``: those of the pixels within each.
    """

    nside: int
    numbers: Array
    exposure: Array
    variances: Array

    @functools.cached_property
    def neighbours(self) -> Array:
        """``[cell, 4]``: the positions of those that share an edge, or -1."""
        return edge_neighbours(self.nside, self.numbers)

    def standardised(self, features: Array) -> Array:
        """Give ``[cell, feature]`` in deviations, free of the grid and the mask. A missing one is average."""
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

        exposure = _in_deviations(self.exposure[:, None])
        return _in_deviations(values - exposure @ np.linalg.lstsq(exposure, values)[0])

    def _without_noise(self, components: Array) -> Array:
        """Remove each component's trend with the share of a cell's variance that noise may have.

        Any sky of high contrast drowns where it is faint. But a region that is brighter and different
        makes a trend too, which shows only on its border. So half of it must show between most neighbours.
        """
        shares = self.variances.min(axis=0) / self.variances  # up to a factor, which the fit absorbs
        causes = _in_deviations(np.c_[shares, shares**2])
        trends = causes @ np.linalg.lstsq(causes, components, _ROUNDING)[0]
        first, second = np.nonzero(self.neighbours >= 0)[0], self.neighbours[self.neighbours >= 0]
        ratios = np.ma.divide(components[first] - components[second], trends[first] - trends[second])
        shown = np.ma.median(ratios, axis=0).filled(1)
        return components - (2 * shown).clip(0, 1) * trends

    def regions(self, values: Array, count: int | None, seed: int) -> tuple[Shared, float]:
        """Find so many regions, or as many as `standardised` values show. Also gives the sky's coherence."""
        components = _components(values)
        labels = np.zeros(len(values), int)
        found, whole = _certain(labels), self._split(self._without_noise(components), labels == 0, seed)
        if not len(whole.leaving):
            raise InputError("too few of its cells with enough sky touch each other; raise `cells=`")

        def split_of(is_member: Array) -> Split:
            # Cells on a border are alike in being mixed, and that is no reason for another region.
            is_inner = (is_member[self.neighbours] | (self.neighbours < 0)).all(axis=1)
            return self._split(values, is_member if count else is_member & is_inner, seed)

        while (number := labels.max() + 1) != count:
            splits = [whole] if number == 1 else [split_of(labels == region) for region in range(number)]
            best = max(splits, key=lambda split: split.coherence)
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
        return found, whole.coherence

    def _split(self, values: Array, is_member: Array, seed: int) -> Split:
        """Find the members that `_halved` sets apart, and the coherence of that split.

        It is the variance that the split explains, on a scale from what shuffled cells reach one time in
        twenty, 0, to 1.
        """
        nside, parents, members = self.nside, self.numbers, np.flatnonzero(is_member)
        while len(np.unique(parents)) > _MOST_BLOCKS:
            nside, parents = nside // 2, parents // 4
        blocks, block_of = np.unique(parents[members], return_inverse=True)
        centres = healpix.vectors(nside, blocks)
        near = centres @ centres.T > math.cos(_REACH * healpix.resolution(nside))
        np.fill_diagonal(near, val=False)
        if np.count_nonzero(near.any(axis=1)) < LEAST_CELLS:
            return Split(-math.inf, members[:0])

        weights = (block_of == np.arange(len(blocks))[:, None]) * self.exposure[members]
        weights /= np.sqrt(weights.sum(axis=1, keepdims=True))  # which gives all blocks the same noise
        components = _components(weights @ _in_deviations(values[members]))
        random = np.random.default_rng(seed)
        skies = np.array([components, *(random.permutation(components) for _ in range(_SHUFFLES))])
        is_high, explained = _halved(skies, near / near.sum(axis=1, keepdims=True).clip(1))
        chance = np.quantile(explained[1:], 0.95)
        is_leaving = is_high[0] != is_high[0, 0]  # the sign of an eigenvector is arbitrary
        return Split(float((explained[0] - chance) / (1 - chance)), members[is_leaving[block_of]])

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


def _halved(skies: Array, nearby: Array) -> tuple[Array, Array]:
    """Cut each of ``[sky, block, component]`` in two, by a blend of components in the blocks `nearby`.

    Gives ``[sky, block]``: its side, and ``[sky]``: the share of the blend's variance that the sides explain.
    A block has no say in its own side, so the share nears 1 only for a step between two wide plateaus.
    """
    size = skies.shape[1]
    blends = np.linalg.eigh(skies.mT @ (nearby + nearby.T) @ skies)[1][..., -1]  # the most autocorrelated
    below = np.arange(1, size)
    for _ in range(_SHARPENINGS):
        blended = np.einsum("sbc,sc->sb", skies, blends)
        order = np.argsort(blended @ nearby.T, kind="stable")
        sums = np.take_along_axis(blended, order, axis=1).cumsum(axis=1)[:, :-1]
        cuts = (sums**2 / (below * (size - below))).argmax(axis=1)  # Otsu's threshold
        is_high = np.argsort(order) > cuts[:, None]
        blends = np.einsum("sbc,bs->sc", skies, _in_deviations(is_high.T)) / size
    return is_high, (blends**2).sum(axis=1)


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
    return (values - values.mean(axis=0)) / np.where(deviations > _ROUNDING, deviations, np.inf)


def _components(values: Array) -> Array:
    """Give ``[row, component]``: the leading principal components, each of unit variance."""
    vectors, sizes, _ = np.linalg.svd(_in_deviations(values), full_matrices=False)
    count = min(_MOST_COMPONENTS, len(values) // _CELLS_PER_COMPONENT, np.count_nonzero(sizes > _ROUNDING))
    return vectors[:, :count] * math.sqrt(len(values))


def _certain(labels: Array) -> Shared:
    probabilities = np.eye(labels.max() + 1)[labels]
    return Shared(probabilities, np.zeros(len(labels)), probabilities)
