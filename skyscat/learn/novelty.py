"""The novelty of a sample: its distance from the training, ranked against those of held-out samples."""

import dataclasses
import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from skyscat.arrays import Array
from skyscat.learn import calibration, folds
from skyscat.learn.classification import Classification, Judgement
from skyscat.learn.dataset import Dataset, finite_mean
from skyscat.learn.measuring import Samples
from skyscat.learn.regression import Estimate, Regression
from skyscat.learn.response import Apparent
from skyscat.learn.table import Table
from skyscat.learn.tolerance import tolerance_of_means
from skyscat.learn.verdicts import UNLIKE

_RANKED = 2.0  # deviations, either way: a rank beyond would rest on the few oddest of the held-out samples
_QUANTILES = 9  # half a deviation apart
_LEAST_MAPS = 4  # of each stratum, from which the scatter of a map's mean cell can be told
_MOST_ODD = 2 / 3  # of a region's cells, that are left out of its mean if flagged; seams reach up to half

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
        return np.interp(distances, self.distances, self.deviates) + further / self.step


class Assessment(NamedTuple):
    """How the samples of one map depart from the training."""

    novelty: Array
    of_region: Array  # the novelty of the region around each
    doubt: Array  # of each one's verdict, in deviations
    departures: Array  # [sample, feature], in deviations; its region's if only that is unlike the training
    excess: float  # how many times the tolerated shifts the verdicts should allow for

    @property
    def of_map(self) -> float:
        """The novelty of the map as a whole."""
        return _of_most(self.of_region, self.novelty)


def _of_most(of_region: Array, novelty: Array) -> float:
    seen = np.isfinite(novelty)
    return float(np.median(of_region[seen])) if seen.any() else -math.inf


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
        model, distances = calibration.train(data, calibration.Options(), tolerance_of_means(table))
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
        beyond, departures = max(apparent.beyond, 0), model.departures(samples.features)
        alone = self.ranking(verdict.distance, verdict.beyond)
        if samples.total == 1:
            ranked = alone if apparent.nuisances else np.array([-np.inf])  # an exact model is trusted
            novelty, of_region = _joined(alone, beyond), _joined(ranked, beyond)
        else:
            as_blend = self.ranking(verdict.border_distance).clip(0)  # it excuses, but makes nothing typical
            is_blend = np.isfinite(as_blend) & (alone > _RANKED)
            ranked, of_means = self._of_regions(verdict.regions, is_blend, samples, alone)
            of_region = _joined(ranked, beyond)
            is_flagged = (of_region > UNLIKE) & np.isfinite(alone)
            # In a region that is unlike the training every cell is flagged, and they keep their order.
            novelty = np.logaddexp(alone, UNLIKE, out=np.fmin(alone, as_blend), where=is_flagged)
            is_by_region = is_flagged & (alone <= UNLIKE) & np.isfinite(of_means).any(axis=1)
            departures = np.where(is_by_region[:, None], of_means, departures)
        # Caution costs less than a flag, so for that the two signs count in full.
        doubt = ranked.clip(0) + beyond
        excess = max(float(np.interp(_of_most(doubt, novelty), SUSPECT, (1, 2))), apparent.excess)
        return Assessment(novelty, of_region, doubt, departures, excess)

    def _of_regions(
        self, regions: Array, is_blend: Array, samples: Samples, alone: Array
    ) -> tuple[Array, Array]:
        """Give for each cell the novelty and the departures of its region's mean cell, blends apart."""
        novelty, departures = np.zeros(len(alone)), np.full(samples.features.shape, np.nan)
        counts = np.isfinite(alone) & (regions >= 0)
        if not (self.mean_model and self.mean_ranking and counts.any()):
            return novelty, departures
        if (counts & ~is_blend).any():
            counts &= ~is_blend
        numbers = np.unique(regions[counts])
        is_own = regions == numbers[:, None]
        members = counts & is_own
        means = np.array([usual_mean(samples.features[cells], alone[cells]) for cells in members])
        exposures = members @ samples.exposure / samples.total
        found = self.mean_ranking(self.mean_model.judge(means, exposures).distance)
        region = np.where(is_own.any(axis=0), is_own.argmax(axis=0), exposures.argmax())  # else the largest
        share = exposures / samples.exposure.sum() * samples.total  # the mean of fewer cells scatters more
        return found[region], (self.mean_model.departures(means) * np.sqrt(share)[:, None])[region]


def _joined(novelty: Array, beyond: float) -> Array:
    """Add in quadrature the deviations by which a map's nuisances lie `beyond` what the model allows."""
    return np.hypot(novelty.clip(0), beyond) if beyond else novelty


def usual_mean(features: Array, novelty: Array, most_odd: float = _MOST_ODD) -> Array:
    """Average the cells. A few odd ones, such as those of a nearby galaxy, say nothing against the others."""
    odd = novelty > UNLIKE
    return finite_mean(features if odd.sum() > most_odd * np.isfinite(novelty).sum() else features[~odd])
