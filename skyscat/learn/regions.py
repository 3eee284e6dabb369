"""Judging the cells of one sky together: its regions, and the cells on their borders."""

import numpy as np

from skyscat.arrays import Array
from skyscat.learn.calibration import Classification, Judgement
from skyscat.learn.dataset import one_blas_thread
from skyscat.learn.discriminant import Discriminant, likeliest_instrument
from skyscat.learn.measuring import Samples
from skyscat.learn.neighbours import Shared, edge_neighbours, shared
from skyscat.sphere import healpix

_SEAMS = (0.0, 0.3, 3.0)  # times the covariance of a typical one: a cell has none, a shallow or a deep one
_BESIDE = 1 / 8  # of a cell's surroundings, which is half a neighbour: so much of a second class is a border
_CAUTION = 24  # times a cell's share of the sky: beside a border, the larger cells are, the more they mislead
_BLEND = 1 / 12  # the variance of a share that may be anything from 0 to 1


def judged_together(model: Classification, samples: Samples, excess: float = 1.0) -> Judgement:
    """Do `Classification.judge` for the cells of one sky, each with the evidence of the others."""
    alone = model.judge(samples.features, samples.exposure, excess)
    seen = np.isfinite(alone.distance)
    if not seen.any():
        return alone
    features, exposure = samples.features[seen], samples.exposure[seen]
    neighbours = edge_neighbours(healpix.nside_of(samples.total, sparse=True), samples.cells[seen])
    with one_blas_thread():
        found = _shared(model, features, exposure, neighbours, wide=False)
        if (weight := min(excess - 1, 1)) > 0:
            cautious = _shared(model, features, exposure, neighbours, wide=True)
            found = Shared(*((1 - weight) * a + weight * b for a, b in zip(found, cautious, strict=True)))
        border_distance = _border_distance(model, features, found.around) * np.sqrt(exposure)
    disagreement = found.around.sum(axis=1) ** 2 - (found.around**2).sum(axis=1)
    tempered = found.probabilities ** (1 / (1 + _CAUTION / samples.total * disagreement))[:, None]

    def of_all(values: Array) -> Array:
        filled = np.full((len(seen), *values.shape[1:]), np.nan)
        filled[seen] = values
        return filled

    # A wrong instrument or distance moves all cells alike, so that their agreement then proves little.
    own = weight / 2 * alone.probabilities[seen]
    probabilities = of_all((1 - weight / 2) * tempered / tempered.sum(axis=1, keepdims=True) + own)
    return alone._replace(
        probabilities=probabilities, between=of_all(found.between), border_distance=of_all(border_distance)
    )


def _shared(
    model: Classification, features: Array, exposure: Array, neighbours: Array, *, wide: bool
) -> Shared:
    """Share the evidence of each cell, under the instrument and the depth of seam that suit it best."""
    discriminants = [own for seam in _SEAMS for own in model.adapted(wide=wide, seam=seam)]
    likeliest = likeliest_instrument(discriminants, features)
    sharpness, priors = (model.bare_sharpness or model.sharpness) * exposure, model.discriminant.priors
    evidence = np.empty((len(features), len(priors)))
    separations = np.empty((*evidence.shape, len(priors)))
    for index in np.unique(likeliest):
        rows, own = likeliest == index, discriminants[index]
        evidence[rows] = sharpness[rows, None] * own.scores(features[rows], distances=False).likelihood
        separations[rows] = sharpness[rows, None, None] * own.separations(features[rows])
    return shared(evidence, neighbours, priors, separations)


def _border_distance(model: Classification, features: Array, around: Array) -> Array:
    """Give each cell's distance from the blends of the two classes `around` it, or NaN if there is only one.

    A blend has a seam. Each of its features lies somewhere between the classes', as do all together.
    """
    distance = np.full(len(features), np.nan)
    on_border = np.sort(around, axis=1)[:, -2] > _BESIDE
    if not on_border.any():
        return distance
    pairs = np.sort(np.argsort(around, axis=1)[:, -2:])
    usual_instrument = np.bincount(likeliest_instrument(model.discriminants, features)).argmax()
    seamed = model.adapted(seam=1)[usual_instrument]
    for pair in np.unique(pairs[on_border], axis=0):
        middle, (step,) = seamed.means[pair].mean(axis=0), np.diff(seamed.means[pair], axis=0)
        covariance = seamed.covariances[pair].mean(axis=0) + _BLEND * (
            np.diag(step**2) + np.outer(step, step)
        )
        blends = Discriminant(middle[None], covariance[None], np.ones(1), covariance)
        rows = on_border & (pairs == pair).all(axis=1)
        distance[rows] = blends.scores(features[rows]).nearest
    return distance
