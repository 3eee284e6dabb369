"""The novelty of a sample: its distance from the training, ranked against those of held-out samples."""

import dataclasses
import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from skyscat.arrays import Array
from skyscat.learn import calibration, folds
from skyscat.learn.calibration import Classification, Judgement
from skyscat.learn.dataset import Dataset, finite_mean
from skyscat.learn.measuring import Samples
from skyscat.learn.regression import Estimate, Regression
from skyscat.learn.shifts import Apparent
from skyscat.learn.table import Table
from skyscat.learn.verdicts import UNLIKE

_RANKED = 2.0  # deviations, either way: a rank beyond would rest on the few oddest of the held-out samples
_QUANTILES = 9  # half a deviation apart
_LEAST_MAPS = 4  # of each stratum, from which the scatter of a map's mean cell can be told
_MOST_ODD = 1 / 3  # of a map's cells, that are left out of its mean for being flagged themselves

# Between these novelties, which a tenth and a hundredth of the training's own kind exceed, a map's
# instrument is taken to go from the tolerated one to twice that.
SUSPECT = (1.25, 2.25)


class Ranking(NamedTuple):
    """Quantiles of held-out `distances`, and the `deviates` of a Gaussian that have the same ranks.

    Beyond them, each further `step` of distance counts as one deviation.
    """

    distances: Array
    deviates: Array
    step: float

    @classmethod
    def of(cls, held_out: Array, features: int) -> Self:
        """Rank distances that are each the rms over so many `features`."""
        normal = NormalDist()
        greatest = min(normal.inv_cdf(1 - 1 / (max(len(held_out), 2) + 1)), _RANKED)
        deviates = np.linspace(-greatest, greatest, _QUANTILES)
        distances = np.quantile(held_out, list(map(normal.cdf, deviates)), method="weibull")
        median = np.median(held_out)
        by_chance = median / math.sqrt(2 * features)  # if the features were Gaussian, and their law known
        step = max((distances[-1] - median) / greatest, by_chance, np.finfo(float).eps)
        unsure = 1 + 1 / math.sqrt(len(held_out))  # about its own standard error, to err towards no flag
        return cls(distances, deviates, float(step * unsure))

    def __call__(self, distances: Array, beyond: Array | float = 0.0) -> Array:
        """Give the novelties of samples, which lie so many deviations `beyond` what a model allows too."""
        distances = distances + beyond * self.step
        further = distances - distances.clip(self.distances[0], self.distances[-1])
        return np.asarray(np.interp(distances, self.distances, self.deviates) + further / self.step)


class Assessment(NamedTuple):
    """The `novelty` of each sample of a map, and that `of_map` as a whole, which tempers the verdict.

    That verdict should allow for `excess` times the tolerated shifts.
    """

    novelty: Array
    of_map: float = -math.inf
    excess: float = 1.0


@dataclass(frozen=True, eq=False)
class Novelty:
    """The `ranking` of a model's samples and, if they are cells, a model and a ranking of their mean.

    A cell scatters too much to show a small shift, which the mean of many does.
    """

    ranking: Ranking
    mean_model: Classification | None = None
    mean_ranking: Ranking | None = None

    @classmethod
    def fitted(cls, held_out: Array, table: Table, groups: Array) -> Self:
        """Rank the distances of `held_out` samples and, if there are maps enough, those of mean cells."""
        ranking = Ranking.of(held_out, len(table.columns))
        means = table.means.plain()
        strata, stratum = np.unique(table.strata.number[means.position], return_inverse=True)
        if not table.sampler.cells or len(strata) < 2:
            return cls(ranking)
        if folds.groups_per_class(stratum, means.position).min() < _LEAST_MAPS:
            return cls(ranking)
        group = groups[means.position]
        if folds.groups_per_class(stratum, group).min() < 2:
            group = means.position
        dealt = folds.folds_by_class(stratum, group)
        data = Dataset.in_memory(means.features, stratum, group, dealt, means.exposure)
        model, distances = calibration.train(data, calibration.Options(), table.tolerance_of_means())
        model = dataclasses.replace(model, held_out=None, tolerance=None)
        return cls(ranking, model, Ranking.of(distances, len(table.columns)))

    def assess(
        self,
        model: Classification | Regression,
        verdict: Judgement | Estimate,
        samples: Samples,
        apparent: Apparent,
    ) -> Assessment:
        """Find the novelty of a map that a `model` has given a `verdict`, with its `apparent` instrument."""
        beyond = max(apparent.beyond, 0)
        if samples.total == 1:
            novelty = self.ranking(verdict.distance, verdict.beyond + beyond)
            of_map = novelty[0] if apparent.nuisances else -math.inf  # an exact model is taken at its word
        else:
            novelty, of_map = self.ranking(verdict.distance, verdict.beyond), beyond
            if (
                self.mean_model
                and self.mean_ranking
                and np.isfinite(novelty).any()
                and not verdict.is_mixed()
            ):
                mean, exposure = usual_mean(samples.features, novelty), samples.mean_exposure
                distance = self.mean_model.judge(mean[None], np.array([exposure])).distance
                of_map = self.mean_ranking(distance, beyond)[0]
        return Assessment(novelty, of_map, float(np.interp(of_map, SUSPECT, (1, 2))))


def usual_mean(features: Array, novelty: Array) -> Array:
    """Average the cells. A few odd ones, such as those of a nearby galaxy, say nothing against the others."""
    odd = novelty > UNLIKE
    return finite_mean(features if odd.sum() > _MOST_ODD * np.isfinite(novelty).sum() else features[~odd])
