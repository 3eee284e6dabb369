"""Judging the cells of one sky together: its regions, and the cells on their borders."""

import functools

import numpy as np

from skyscat.arrays import Array
from skyscat.learn.classification import Classification, Judgement
from skyscat.learn.dataset import of_all
from skyscat.learn.discriminant import Discriminant, by_instrument, likeliest_instrument
from skyscat.learn.measuring import Samples
from skyscat.learn.neighbours import Shared, edge_neighbours, shared
from skyscat.sphere import healpix
from skyscat.work.threads import one_blas_thread

_SEAMS = (0.0, 0.3, 3.0)  # times the covariance of a typical one: a cell has none, a shallow or a deep one
_BESIDE = 1 / 8  # of a cell's surroundings, which is half a neighbour: so much of a second class is a border
_CAUTION = 24  # times a cell's share of the sky: beside a border, the larger cells are, the more they mislead
_BLEND = 1 / 12  # the variance of a share that may be anything from 0 to 1


class Regions:
    """The cells of one sky, each judged with the evidence of the others."""

    def __init__(self, model: Classification, samples: Samples) -> None:
        self._model, self._samples = model, samples
        self._alone = model.judge(samples.features, samples.exposure)
        self._seen = seen = np.isfinite(self._alone.distance)
        self._features, self._exposure = samples.features[seen], samples.exposure[seen]
        self._neighbours = edge_neighbours(healpix.nside_of(samples.total, sparse=True), samples.cells[seen])

    def judge(self, excess: float = 1.0) -> Judgement:
        """Do `Classification.judge`."""
        if not self._seen.any():
            return self._alone
        found, border_distance = self._usual
        weight, alone = min(excess - 1, 1), self._alone
        if weight > 0:
            alone = self._model.judge(self._samples.features, self._samples.exposure, excess)
            cautious = self._shared(wide=True)
            found = Shared(*((1 - weight) * a + weight * b for a, b in zip(found, cautious, strict=True)))
        disagreement = found.around.sum(axis=1) ** 2 - (found.around**2).sum(axis=1)
        tempered = found.probabilities ** (1 / (1 + _CAUTION / self._samples.total * disagreement))[:, None]
        together = of_all(tempered / tempered.sum(axis=1, keepdims=True), self._seen)
        return alone._replace(
            # A wrong instrument or distance moves all cells alike, so their agreement then proves little.
            probabilities=(1 - weight / 2) * together + weight / 2 * alone.probabilities,
            between=of_all(found.between, self._seen),
            border_distance=of_all(border_distance, self._seen),
        )

    @functools.cached_property
    def _usual(self) -> tuple[Shared, Array]:
        """What is found if the instrument is as tolerated, and the cells' distances from blends."""
        found = self._shared(wide=False)
        with one_blas_thread():
            distance = _border_distance(self._model, self._features, found.around)
        return found, distance * np.sqrt(self._exposure)

    def _shared(self, *, wide: bool) -> Shared:
        """Share the evidence of each cell, under the instrument and the depth of seam that suit it best."""
        model, features, priors = self._model, self._features, self._model.discriminant.priors
        discriminants = [own for seam in _SEAMS for own in model.adapted(wide=wide, seam=seam)]
        sharpness = (model.bare_sharpness or model.sharpness) * self._exposure
        evidence = np.empty((len(features), len(priors)))
        separations = np.empty((*evidence.shape, len(priors)))
        with one_blas_thread():
            for rows, own in by_instrument(discriminants, features):
                likelihood = own.scores(features[rows], distances=False).likelihood
                evidence[rows] = sharpness[rows, None] * likelihood
                separations[rows] = sharpness[rows, None, None] * own.separations(features[rows])
        return shared(evidence, self._neighbours, priors, separations)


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
        scatter = _BLEND * (np.diag(step**2) + np.outer(step, step))
        covariance = seamed.covariances[pair].mean(axis=0) + scatter
        blends = Discriminant(middle[None], covariance[None], np.ones(1), covariance)
        rows = on_border & (pairs == pair).all(axis=1)
        distance[rows] = blends.distances(features[rows])[:, 0]
    return distance
