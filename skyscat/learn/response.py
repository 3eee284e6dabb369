"""The trend of the features with the nuisances, from which a map's instrument and distance are read."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from skyscat.arrays import Array
from skyscat.learn.dataset import Dataset, gaussians
from skyscat.learn.discriminant import Discriminant
from skyscat.learn.nuisances import Instrument
from skyscat.maps.grid import Grid
from skyscat.work.threads import one_blas_thread

# The smoothness of a `Response`. Wider or narrower bumps read a held-out MHD snapshot about as well.
_BUMPS, _BUMP_WIDTH, _BUMP_PENALTY = 5, 0.5, 0.01  # for each nuisance; of its range; in squared weights
_CANDIDATES = 2000  # instruments that a reading tries: for two nuisances, steps of a tenth of a pixel
_ARTIFACTS = 0.3  # of the covariance of what a zoom does besides; without it, far skies are read as near
_ANY_DISTANCE = 1.0  # the deviation of its log before a map is seen; it keeps a scale-free field near 0
_NOTABLE = 3.0  # deviations of a distance that is read, which matching skies seldom reach
# An instrument explains a map if it leaves a chi-square of less than this for each feature, or removes this
# share of the excess. Under models of turbulence or lognormal fields, real skies keep 7 and lose 0.1 at best.
_LIKE_TRAINING, _EXPLAINED = 3.0, 0.2


class Appearance(NamedTuple):
    """The `amount` of a nuisance that a map appears to have, and the range that a model allows."""

    amount: float
    low: float
    high: float
    notable: bool  # whether it is enough to mention

    @property
    def outside(self) -> bool:
        """Whether the model does not allow it."""
        return not self.low <= self.amount <= self.high


class Apparent(NamedTuple):
    """The instrument that a map appears to have, beyond what the simulations hold."""

    nuisances: dict[str, Appearance]  # by name
    beyond: float = -math.inf  # deviations by which it fits better than any allowed one, less chance's part
    excess: float = 1.0  # how many times the tolerated shift a verdict should allow for
    explains: bool = True  # whether it accounts for a fair part of how the map differs from the training

    def amounts(self, trained: Instrument, grid: Grid) -> list[float]:
        """Give that of each nuisance as a verdict states it, or NaN if it was not read."""
        read = {name: found.amount for name, found in self.nuisances.items()}
        return [each.shown(read.get(each.name, math.nan), grid) for each in trained.nuisances]

    def in_words(self, trained: Instrument, grid: Grid, *, unlike: bool) -> str:
        """Name the nuisances that are notable or, of a map that is `unlike`, only those not allowed."""
        phrases = []
        for nuisance in trained.nuisances:
            found = self.nuisances.get(nuisance.name)
            if found and (found.outside if unlike else found.notable):
                amounts = found.amount, found.low, found.high
                amount, low, high = (_rounded(nuisance.shown(each, grid)) for each in amounts)
                phrase = nuisance.phrase.format(amount=amount, unit=nuisance.unit(grid))
                phrases.append(f"{phrase} (the model allows {low} to {high})" if unlike else phrase)
        if not phrases:
            return ""
        return f"it appears to have {' and '.join(phrases)}, on top of the simulations' own"


def _rounded(amount: float) -> str:
    return f"{amount:.0f}" if 10 <= amount < 1e5 else f"{amount:.2g}"


class _Fit(NamedTuple):
    """The least chi-square, and the levels of the instrument and the distance that give it."""

    misfit: float
    levels: Array
    distance: float
    distance_variance: float


@dataclass(frozen=True, eq=False)
class Response:
    """The features of a map as a function of the nuisances' levels, plus Gaussian scatter from sky to sky.

    An instrument's shift of the features is a sum of Gaussian bumps in its levels.
    """

    span: Array  # [(least, greatest), nuisance]: the levels of the instruments that were measured
    weights: Array  # [bump, feature], and a last row with the shift for each unit of `Distance`
    mean: Array  # of the features less those shifts, whatever the label
    covariance: Array
    freedom: Array  # the degrees of freedom of a variance that is taken from that covariance
    seams: Array | None = None  # the mean square shift of a map whose every cell holds a seam

    @classmethod
    def fitted(cls, maps: Array, levels: Array, features: Array) -> Self:
        """Fit rows of ``[row, nuisance]`` and ``[row, feature]``. Those of one of the `maps` share a sky."""
        levels, distances = levels[:, :-1], levels[:, -1]
        span = np.array([levels.min(axis=0), levels.max(axis=0)])
        terms = np.c_[[_bumps(row[:, None], span)[0] for row in levels], distances]
        is_zoomed = distances != 0
        others = (maps[:, None] == maps) & ~is_zoomed
        others = others / others.sum(axis=1, keepdims=True).clip(1)
        penalty = _BUMP_PENALTY * np.eye(terms.shape[1])
        with one_blas_thread():
            steps, shifts = terms - others @ terms, features - others @ features  # so that the sky drops out
            weights = np.linalg.solve(steps.T @ steps + penalty, steps.T @ shifts)
            alike = np.zeros(np.count_nonzero(~is_zoomed), int)
            data = Dataset.in_memory((features - terms @ weights)[~is_zoomed], alike, alike, alike)
            means, covariances = gaussians(data)
            artifacts = (shifts - steps @ weights)[is_zoomed]
            covariance = _ARTIFACTS * artifacts.T @ artifacts / max(len(artifacts), 1)
            covariance += covariances[-1]
        freedom = np.array(len(np.unique(maps)) / 2)  # half, as its direction is fitted to the same maps
        return cls(span, weights, means[-1], covariance, freedom)

    def with_borders(self, crossed: float) -> Self:
        """Allow for borders through a share of a map's cells, which would pass for a greater distance."""
        if self.seams is None or not crossed:
            return self
        return replace(self, covariance=self.covariance + crossed**2 * self.seams)

    @functools.cached_property
    def _scatter(self) -> Discriminant:
        return Discriminant(self.mean[None], self.covariance[None], np.ones(1), self.covariance)

    def read(
        self,
        features: Array,
        exposure: float,
        deviation: float,
        tolerated: list[float],
        instrument: Instrument,
    ) -> Apparent:
        """Find the levels that fit a map best. It has that `deviation`, and so much more is `tolerated`.

        Its `exposure` is not needed, since less sky shows as a worse fit.
        """
        if not (np.isfinite(features) & self._scatter.varying).any():
            return Apparent({})
        *nuisances, distance = instrument.nuisances
        lowest, highest = self.span
        candidates = np.linspace(lowest, highest, round(_CANDIDATES ** (1 / len(nuisances))))
        with one_blas_thread():
            free = self._fit(features, candidates.T, _ANY_DISTANCE)
            found, ends, excess = {}, [], 1.0
            for nuisance, level, further in zip(nuisances, free.levels, tolerated, strict=False):
                amount = nuisance.amount(level, deviation)
                margin = 0 if instrument.exact else nuisance.deserved(further, amount, deviation)
                allowed = nuisance.allowed(margin)
                found[nuisance.name] = Appearance(amount, *allowed, amount > further)
                if margin:
                    excess = max(excess, min(math.sqrt(max(amount**2 - nuisance.high**2, 0)) / margin, 2))
                ends.append([nuisance.level(end, deviation) for end in allowed])
            held = self._fit(features, candidates.clip(*np.transpose(ends)).T, distance.further)
        # A map with little sky, or with odd features, fits no instrument well, and so is read less surely.
        count = int(np.isfinite(features).sum())
        scatter, gain = max(free.misfit / count, 1), held.misfit - free.misfit
        if self.weights[-1].any():  # some zooms were measured
            most = _NOTABLE * math.sqrt(distance.further**2 + scatter * free.distance_variance)
            found[distance.name] = Appearance(free.distance, -most, most, abs(free.distance) > most)
        # A free parameter lowers a chi-square by 1 on average, less the share that it was free already.
        by_chance = len(instrument.nuisances) - held.distance_variance / free.distance_variance
        student = self.freedom * math.log1p(max(gain, 0) / scatter / self.freedom)  # as a Gaussian's square
        beyond = math.sqrt(max(float(student - by_chance), 0))
        explains = scatter < _LIKE_TRAINING or gain > _EXPLAINED * (held.misfit - count)
        return Apparent(found, beyond, excess, explains)

    def _fit(self, features: Array, levels: Array, spread: float) -> _Fit:
        """Try every combination of the levels ``[nuisance, step]``, and distances of a given `spread`."""
        columns, whitening = self._scatter.whitening(features)
        white = (features - self.mean)[columns] @ whitening
        shifts, zoom = self.weights[:-1, columns] @ whitening, self.weights[-1, columns] @ whitening
        bumps = _bumps(levels, self.span)
        squares = (bumps @ (shifts @ shifts.T) * bumps).sum(axis=1)
        along_zoom, variance = white @ zoom - bumps @ (shifts @ zoom), 1 / (zoom @ zoom + spread**-2)
        misfits = white @ white - 2 * bumps @ (shifts @ white) + squares - variance * along_zoom**2
        best = misfits.argmin()
        steps = np.unravel_index(best, [levels.shape[1]] * len(levels))
        return _Fit(misfits[best], levels[range(len(levels)), steps], variance * along_zoom[best], variance)


def _bumps(levels: Array, span: Array) -> Array:
    """Give ``[combination, bump]`` for every combination of the levels ``[nuisance, step]``."""
    least, greatest = span[..., None]
    shares = (levels - least) / np.where(greatest > least, greatest - least, 1)
    offsets = (shares[..., None] - np.linspace(0, 1, _BUMPS)) / _BUMP_WIDTH
    return functools.reduce(np.kron, np.exp(-(offsets**2) / 2))
