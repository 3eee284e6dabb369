"""Judging the cells of one sky together: its regions, and the cells on their borders."""

import numpy as np

from skyscat.arrays import Array
from skyscat.learn.calibration import Classification, Judgement
from skyscat.learn.dataset import one_blas_thread
from skyscat.learn.discriminant import Discriminant, likeliest_instrument, scores_by_instrument
from skyscat.learn.measuring import Samples
from skyscat.learn.neighbours import Shared, edge_neighbours, shared
from skyscat.sphere import healpix

_CROSSED = 0.2  # of the cells are taken to hold a seam; from 0.15 to 0.7, accuracy moves by a point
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
    discriminants = model.adapted(wide=wide, crossed=_CROSSED)
    sharpness = model.sharpness * exposure[:, None]
    evidence = sharpness * scores_by_instrument(discriminants, features, distances=False).likelihood
    separations = sharpness[..., None] * _usual(discriminants, features).separations(features)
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
    features, (second, first) = features[on_border], np.argsort(around[on_border], axis=1)[:, -2:].T
    seamed, cells = _usual(model.adapted(crossed=1), features), np.arange(len(features))
    linear = seamed.scores(features, distances=False).linear
    apart = seamed.separations(features)[cells, first, second].clip(np.finfo(float).tiny)
    part = (0.5 + (linear[cells, second] - linear[cells, first]) / apart).clip(0, 1)
    # Each class has a covariance of its own, so the cell is moved to the nearer end of the blend.
    step = (part - part.round())[:, None] * (seamed.means[second] - seamed.means[first])
    distance[on_border] = seamed.scores(features - step).nearest
    return distance
