"""Sharing the evidence of cells with their neighbours, as far as one sky shows its regions to extend.

Training skies are each of one class, so they cannot tell how large regions are. The sky at hand does:
several layouts are tried on it, and each counts by how well it predicts every cell from the others.
The constants were chosen on skies stitched from MHD snapshots; docs/measured/learning.md has the
rates on other snapshots, and on other kinds of sky.
"""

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
    """What cells are found to be, once they have shared their evidence."""

    probabilities: Array  # [cell, class]: that a point of the cell has the class
    between: Array  # [cell]: that a border crosses it
    around: Array  # [cell, class]: the probabilities of its neighbours, by all evidence but its own


class _Layout(NamedTuple):
    """One idea of how classes lie. It gives each cell `expected` probabilities, by the other cells alone."""

    expected: Array
    around: Array


def edge_neighbours(cells: int, numbers: Array) -> Array:
    """Give ``[cell, 4]``: where among the sorted NESTED `numbers` each one's neighbours are, or -1."""
    return healpix.places(numbers, healpix.neighbours(cells, numbers)[:, ::2])


def shared(evidence: Array, neighbours: Array, priors: Array, separations: Array) -> Shared:
    """Share the log likelihoods ``[cell, class]`` of cells that have these `edge_neighbours`.

    `separations` are ``[cell, class, class]``: the squared distances between the classes' means, in the
    deviations that the likelihoods assume.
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
    returning = (neighbours[neighbours] == np.arange(count)[:, None, None]).argmax(axis=2)
    incoming = (returning * count + neighbours).T  # among all [link, cell]

    # The axes are [persistence, class, link, cell]. With the longest last, sums over the others are quick.
    persistence, is_linked = np.reshape(_PERSISTENCES, (-1, 1, 1, 1)), neighbours.T >= 0
    own, usual = np.ascontiguousarray(likelihood.T)[:, None], priors[:, None, None]
    shares, copying = usual, _DAMPING * persistence * is_linked
    messages = np.ones((len(persistence), classes, *is_linked.shape))
    for _ in range(math.ceil(_ROUNDS * max(count / 48, 1) ** 0.25)):
        beliefs = _normalised(shares * own * messages.prod(axis=2, keepdims=True))
        shares = (beliefs.sum(axis=3, keepdims=True) + _PRIOR_CELLS * usual) / (count + _PRIOR_CELLS)
        sent = _normalised(beliefs / messages)  # a neighbour is not told what it said itself
        theirs = sent.reshape(*sent.shape[:2], -1).take(incoming, axis=2)
        messages *= 1 - _DAMPING
        messages += _DAMPING - copying
        messages += theirs / shares * copying
    expected = _normalised(shares * messages.prod(axis=2, keepdims=True))[:, :, 0]
    around = (theirs * is_linked * (persistence > 0)).sum(axis=2) / is_linked.sum(axis=0).clip(1)
    return [_Layout(each.T, beside.T) for each, beside in zip(expected, around, strict=True)]


def _concluded(layout: _Layout, evidence: Array, separations: Array) -> Shared:
    """Add each cell's own evidence to what a layout expects: of one class, or of parts of two."""
    count, classes = evidence.shape
    with np.errstate(divide="ignore"):
        whole, around = np.log(layout.expected) + evidence, np.log(layout.around)

    # The axes are [cell, pair of rivals, part].
    rivals = np.argsort(-layout.around, axis=1)[:, :_RIVALS]
    a, b = (rivals[:, side, None] for side in np.triu_indices(rivals.shape[1], 1))
    cell, part = np.arange(count)[:, None, None], np.array(_PARTS)
    apart = separations[cell, a, b]
    # This is exact for a Gaussian whose mean lies that part of the way between the classes'.
    fit = part * evidence[cell, a] + (1 - part) * evidence[cell, b] + part * (1 - part) * apart / 2
    prior = math.log(4 / len(part)) + around[cell, a] + around[cell, b]  # 1 amid two equal halves
    chances = _softmax(np.hstack([whole, (prior + fit).reshape(count, -1)]))
    probabilities, crossed = chances[:, :classes], chances[:, classes:].reshape(fit.shape)
    np.add.at(probabilities, (cell, a), crossed @ part[:, None])
    np.add.at(probabilities, (cell, b), crossed @ (1 - part[:, None]))
    return Shared(probabilities, crossed.sum(axis=(1, 2)), layout.around)


def _normalised(weights: Array, axis: int = 1) -> Array:
    return weights / weights.sum(axis=axis, keepdims=True)


def _softmax(logs: Array) -> Array:
    return _normalised(np.exp(logs - logs.max(axis=-1, keepdims=True)), axis=-1)
