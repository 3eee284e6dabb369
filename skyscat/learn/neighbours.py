"""Sharing the evidence of cells with their neighbours, as far as one sky shows its regions to extend.

Training skies are each of one class, so they cannot tell how large regions are. The sky at hand does:
several layouts are tried on it, and each counts by how well it predicts every cell from the others.
The constants were chosen on skies stitched from MHD snapshots; docs/measured/class-maps.md has the
rates on other snapshots, and on other kinds of sky.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.sphere import healpix

_PERSISTENCES = (0.0, 0.3, 0.6)  # that a neighbour's class is copied: no regions, small ones, large ones
_PRIOR_CELLS = 8  # whose classes follow the training's shares, beside those of the sky
_ROUNDS = 10  # of messages among 48 cells; twice as many gain under a point
_DAMPING = 0.5  # of each round's change, without which messages can swing round a loop
_SCORE_WEIGHT = 0.5  # predicting each cell from all others counts every pair of cells twice
_RIVALS = 3  # the classes around a cell that may share it
_PARTS = (0.25, 0.5, 0.75)  # of a cell, that lie on one side of a border


class Shared(NamedTuple):
    """What cells are found to be, once they have shared their evidence.

    Attributes
    ----------
    probabilities
        ``[cell, class]``: that a point of the cell has the class.
    between
        ``[cell]``: that a border crosses the cell.
    around
        ``[cell, class]``: the probabilities of its neighbours, by all evidence but its own.

    """

    probabilities: Array
    between: Array
    around: Array


class _Layout(NamedTuple):
    """One idea of how classes lie. It gives each cell `expected` probabilities, by the other cells alone."""

    expected: Array
    around: Array


def edge_neighbours(cells: int, numbers: Array) -> Array:
    """Give ``[cell, 4]``: where among the sorted NESTED `numbers` each one's neighbours are, or -1."""
    return healpix.places(numbers, healpix.neighbours(cells, numbers)[:, ::2])


def shared(evidence: Array, neighbours: Array, priors: Array, separations: Array | None = None) -> Shared:
    """Share the log likelihoods ``[cell, class]`` of cells that have these `edge_neighbours`.

    `separations` are ``[cell, class, class]``, or one such matrix: the squared distances between the classes'
    means, in the deviations that the likelihoods assume. Without them no cell lies between two classes.
    """
    evidence = evidence - evidence.max(axis=1, keepdims=True)
    likelihood = np.exp(evidence)
    layouts = [_one_class(evidence, priors), *_regions(likelihood, neighbours, priors)]
    tiny = np.finfo(float).tiny
    scores = [np.log((each.expected * likelihood).sum(axis=1).clip(tiny)).sum() for each in layouts]
    odds = [len(_PERSISTENCES), *[1] * len(_PERSISTENCES)]  # one class is as likely as all the rest
    weights = _softmax(_SCORE_WEIGHT * np.array(scores) + np.log(odds))
    found = [_concluded(each, evidence, separations) for each in layouts]
    return Shared(*(np.tensordot(weights, arrays, 1) for arrays in zip(*found, strict=True)))


def _one_class(evidence: Array, priors: Array) -> _Layout:
    """Suppose that the whole sky has one class."""
    total = np.log(priors) + evidence.sum(axis=0)
    certain = np.eye(len(priors))[total.argmax()]  # so no cell has a border
    return _Layout(_softmax(total - evidence), np.broadcast_to(certain, evidence.shape))


def _regions(likelihood: Array, neighbours: Array, priors: Array) -> list[_Layout]:
    """Suppose, for each persistence, that a cell copies a neighbour's class so often, or else draws its own.

    Beliefs are propagated between neighbours, and the classes' shares of the sky are fitted meanwhile.
    """
    count, classes = likelihood.shape
    is_linked = (neighbours >= 0)[..., None]
    returning = (neighbours[neighbours] == np.arange(count)[:, None, None]).argmax(axis=2)
    persistence = np.reshape(_PERSISTENCES, (-1, 1, 1, 1))
    shares = np.broadcast_to(priors, (len(persistence), 1, classes))
    messages = np.ones((len(persistence), count, neighbours.shape[1], classes))
    for _ in range(math.ceil(_ROUNDS * max(count / 48, 1) ** 0.25)):
        beliefs = _normalised(shares * messages.prod(axis=2) * likelihood)
        shares = (beliefs.sum(axis=1, keepdims=True) + _PRIOR_CELLS * priors) / (count + _PRIOR_CELLS)
        theirs = _normalised(beliefs[:, neighbours] / messages[:, neighbours, returning])
        sent = np.where(is_linked, persistence * theirs / shares[:, None] + 1 - persistence, 1)
        messages += _DAMPING * (sent - messages)
    expected = _normalised(shares * messages.prod(axis=2))
    around = (theirs * is_linked).sum(axis=2) / is_linked.sum(axis=1).clip(1) * (persistence[..., 0] > 0)
    return list(map(_Layout, expected, around))


def _concluded(layout: _Layout, evidence: Array, separations: Array | None) -> Shared:
    """Add each cell's own evidence to what a layout expects: of one class, or of parts of two."""
    cells, classes = np.arange(len(evidence)), evidence.shape[1]
    with np.errstate(divide="ignore"):
        logs, around = [np.log(layout.expected) + evidence], np.log(layout.around)
    rivals = np.argsort(-layout.around, axis=1)[:, :_RIVALS].T
    borders = [] if separations is None else [*itertools.product(itertools.combinations(rivals, 2), _PARTS)]
    for (a, b), part in borders:
        apart = np.broadcast_to(np.asarray(separations), (len(cells), classes, classes))[cells, a, b]
        # This is exact for a Gaussian whose mean lies that part of the way between the classes'.
        fit = part * evidence[cells, a] + (1 - part) * evidence[cells, b] + part * (1 - part) * apart / 2
        prior = math.log(4 / len(_PARTS)) + around[cells, a] + around[cells, b]  # 1 amid two equal halves
        logs.append((prior + fit)[:, None])
    probabilities, crossed = np.split(_softmax(np.hstack(logs)), [classes], axis=1)
    for ((a, b), part), chance in zip(borders, crossed.T, strict=True):
        probabilities[cells, a] += part * chance
        probabilities[cells, b] += (1 - part) * chance
    return Shared(probabilities, crossed.sum(axis=1), layout.around)


def _normalised(weights: Array) -> Array:
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def _softmax(logs: Array) -> Array:
    return _normalised(np.exp(logs - logs.max(axis=-1, keepdims=True)))
