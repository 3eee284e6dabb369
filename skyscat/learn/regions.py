"""Judging the cells of one sky together: its regions, and the cells on their borders."""

import numpy as np

from skyscat.arrays import Array
from skyscat.learn.calibration import Classification, Judgement
from skyscat.learn.dataset import one_blas_thread
from skyscat.learn.discriminant import Discriminant, likeliest_instrument, scores_by_instrument
from skyscat.learn.measuring import Samples
from skyscat.learn.neighbours import Shared, edge_neighbours, shared
from skyscat.sphere import healpix

_MIN = 0.0
_BLEND = 1 / 12
_SEAMS = (1, 4)
_CROSSED = (0.1, 1, 4)  # of the cells are taken to hold a seam; from 0.15 to 0.7, accuracy moves by a point
_BESIDE = 1 / 8  # of a cell's surroundings, which is half a neighbour: so much of a second class is a border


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
    tempered = found.probabilities ** (1 / (1 + disagreement))[:, None]  # cells near a border err together

    def of_all(values: Array) -> Array:
        filled = np.full((len(seen), *values.shape[1:]), np.nan)
        filled[seen] = values
        return filled

    probabilities = of_all(tempered / tempered.sum(axis=1, keepdims=True))
    return alone._replace(
        probabilities=probabilities, between=of_all(found.between), border_distance=of_all(border_distance)
    )


def _shared(
    model: Classification, features: Array, exposure: Array, neighbours: Array, *, wide: bool
) -> Shared:
    discriminants = [own for crossed in _CROSSED for own in model.adapted(wide=wide, crossed=crossed)]
    sharpness = max(model.sharpness, _MIN) * exposure[:, None]
    classes = len(model.discriminant.priors)
    evidence, separations = np.empty((len(features), classes)), np.empty((len(features), classes, classes))
    likeliest = likeliest_instrument(discriminants, features)
    for index in np.unique(likeliest):
        rows, own = likeliest == index, discriminants[index]
        evidence[rows] = sharpness[rows] * own.scores(features[rows], distances=False).likelihood
        separations[rows] = sharpness[rows, None] * own.separations(features[rows])
    return shared(evidence, neighbours, model.discriminant.priors, separations)


def _usual(discriminants: list[Discriminant], features: Array) -> Discriminant:
    """Give that of the instrument which suits most cells."""
    return discriminants[int(np.bincount(likeliest_instrument(discriminants, features)).argmax())]


def _border_distance(model: Classification, features: Array, around: Array) -> Array:
    """Give each cell's distance from the best blend of the two classes `around` it; NaN if there is one."""
    distance = np.full(len(features), np.nan)
    on_border = np.sort(around, axis=1)[:, -2] > _BESIDE
    if not on_border.any():
        return distance
    pairs = np.sort(np.argsort(around, axis=1)[:, -2:])
    seamed = _usual(model.adapted(crossed=_SEAMS[0]), features)
    for pair in np.unique(pairs[on_border], axis=0):
        rows = on_border & (pairs == pair).all(axis=1)
        step = np.diff(seamed.means[pair], axis=0)[0]
        covariance = seamed.covariances[pair].mean(axis=0) + _BLEND * (np.outer(step, step) + np.diag(step**2))
        blend = Discriminant(seamed.means[pair].mean(axis=0)[None], covariance[None], np.ones(1), covariance)
        distance[rows] = np.exp(blend.scores(features[rows]).distance[:, 0] / 2)
    return distance
