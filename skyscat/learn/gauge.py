"""Judging a map as a whole: the beam and noise that it appears to have, and how novel its mean cell is."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.learn import calibration, folds, regression, ridge
from skyscat.learn.calibration import Classification, Tolerance
from skyscat.learn.dataset import GOLDEN, Dataset, one_blas_thread
from skyscat.learn.instrument import EXTRA_BEAM, Instrument, pixel_size
from skyscat.maps.fields import Grid

_CENTRES = 48  # bumps of a gauge
_PROBE_ROWS = 100  # that a gauge needs, to tell a hundred features apart
_LEAST_ERROR = 0.1  # of the levels' own scatter: no real instrument is just like a probe's
_SPARED = 0.4  # of the maps
_MARGIN = 1.2  # of what is tolerated, within which a verdict has been found to hold
_LEAST_MAPS = 4  # of each stratum, from which the scatter of a map's mean cell can be told
_LEAST_FOR_AMPLITUDE = 20  # maps
_CLEARLY = 0.4  # of the variance that the features leave, which the amplitude must explain


class MapMeans(NamedTuple):
    """Some maps, the same on every rank, each as one row: its features, or their means over its cells.

    Attributes
    ----------
    source
        The position of the row's map.
    probed, wide
        Whether its instrument is not the training's, and whether it was drawn from far beyond that.
    levels
        ``[row, 2]``: the beam in pixels, and the root of the noise over the map's deviation.
    amplitude
        ``[row, channel]``: the log of the deviation.

    """

    source: Array
    probed: Array
    wide: Array
    exposure: Array
    levels: Array
    amplitude: Array
    features: Array

    def where(self, chosen: Array) -> "MapMeans":
        """Keep some rows."""
        return MapMeans(*(column[chosen] for column in self))


class Apparent(NamedTuple):
    """The instrument that a map appears to have, beyond what the simulations hold.

    Attributes
    ----------
    beam, noise
        The FWHM in arcminutes, or off the sphere in pixels; and the rms in the map's unit.
    novelty
        By about how many errors either lies outside the model's range, if it does.
    outside
        Names those that do.
    found
        Names those that differ from zero by more than chance.
    excess
        How many times the tolerated shift it takes to reach them.

    """

    beam: float = math.nan
    noise: float = math.nan
    novelty: float = -math.inf
    outside: str = ""
    found: str = ""
    excess: float = 1.0


class Gauge(NamedTuple):
    """A regression of the `levels` of `MapMeans` on the `columns` of their fine scales.

    `errors` are those of held-out skies that the model allows, at the training's `exposure`. `span` is
    ``[(low, high), level]``: what the model allows, but for the noise that it tolerates.
    """

    columns: Array
    mean: Array
    deviation: Array
    correlation: Array
    projection: Array
    centres: Array
    weights: Array
    errors: Array
    exposure: Array
    span: Array

    def read(
        self, features: Array, exposure: float, deviation: float, tolerated: float, grid: Grid
    ) -> Apparent:
        """Read one map, which has that `deviation`, and in which so much more noise is `tolerated`."""
        x = regression.standardised(features[None, self.columns], self.mean, self.deviation)
        if not (np.isfinite(x).any() and exposure and deviation):
            return Apparent()
        surface = ridge.Surface(ridge.Basis(self.projection, self.centres), self.weights)
        with one_blas_thread():
            fitted = ridge.evaluate(surface, np.zeros(x.shape[1]), self.correlation, x)
        levels = fitted.values[0].clip(0)
        # A map with little sky, or with odd features, is read less well.
        scatter = max(self.exposure / exposure, math.exp(fitted.distance[0]), 1)
        errors = np.sqrt(self.errors**2 * scatter + fitted.variance[0])

        low, high = self.span.copy()
        high[1] = math.sqrt(math.hypot(high[1] ** 2, _MARGIN * tolerated / deviation))
        beyond = np.maximum(low - levels, levels - high) / errors
        trained = np.array([math.sqrt(max(high[0] ** 2 - (_MARGIN * EXTRA_BEAM) ** 2, 0)), self.span[1, 1]])
        given = trained > 1e-6
        # A training's own instrument lies near the ends of the span. Without one, they are an error away.
        novelty = np.where(beyond > 0, beyond + ~given, -np.inf).max()

        # A shift grows as the square of the beam or the noise, past what a training map's may be read as.
        usual = trained + 1.5 * errors * given
        more_beam = (levels[0] ** 2 - usual[0] ** 2) / EXTRA_BEAM**2
        more_noise = (levels[1] ** 4 - usual[1] ** 4) * (deviation / (tolerated or np.inf)) ** 2

        beams, roots = np.c_[levels, low, high]
        beams, noises = beams * pixel_size(grid), roots**2 * deviation
        names, spans = _in_words(beams, noises, grid)
        outside = " and ".join(f"{names[k]} ({spans[k]})" for k in np.flatnonzero(beyond > 0))
        found = " and ".join(names[k] for k in np.flatnonzero(levels > 2 * errors))
        return Apparent(beams[0], noises[0], novelty, outside, found, max(more_beam, more_noise, 1))


def _in_words(beams: Array, noises: Array, grid: Grid) -> tuple[list[str], list[str]]:
    """Name a beam and a noise, and what is allowed of each. Both are ``[(found, low, high)]``."""
    beam, *beam_ends = (f"{value:.0f}" if value >= 10 else f"{value:.2g}" for value in beams)
    noise, *noise_ends = (f"{value:.2g}" for value in noises)
    names = [f"a beam of {beam} {'arcmin' if grid.nside else 'pixels'}", f"noise of {noise}"]
    return names, [f"the model allows {low} to {high}" for low, high in (beam_ends, noise_ends)]


def fit_gauge(means: MapMeans, columns: Array, groups: Array, instrument: Instrument) -> Gauge | None:
    """Train a gauge, if there are maps enough. `groups` has one for each map."""
    means = means.where(np.flatnonzero(np.isfinite(means.features[:, columns]).all(axis=1)))
    if means.probed.all() or not means.probed.any():
        return None
    span = _allowed(instrument, means.levels[~means.probed, 1])
    # Some maps are kept out, to tell how well the last fit reads a sky that the model allows.
    has_probe = np.isin(means.source, means.source[means.probed])
    spared = ~has_probe & (means.source * GOLDEN % 1 > 1 - _SPARED)
    spare, means = means.where(spared), means.where(~spared)
    if not instrument.ranged and not means.probed.all():
        means = _balanced(means)
    if len(np.unique(groups[means.source])) < folds.LEAST_GROUPS:
        groups = np.arange(len(groups))
    group = groups[means.source]
    features = means.features[:, columns]
    if len(np.unique(group)) < folds.LEAST_GROUPS or not np.ptp(features, axis=0).any():
        return None
    scale = means.levels.std(axis=0).clip(1e-6)
    dealt = folds.folds_by_value(means.levels, group)
    with one_blas_thread():
        data = Dataset.in_memory(features, means.levels / scale, group, dealt)
        data, mean, deviation = regression.standardised_dataset(data)
        correlation = regression.gaussians(data)[1][-1]
        *by_fold, final = ridge.fit_surfaces(data, ridge.Options(_CENTRES, None), refinements=1)
        x, misses = regression.standardised(features, mean, deviation), -data.labels
        for fold, surface in enumerate(by_fold):
            misses[dealt == fold] += surface(x[dealt == fold])
        x = regression.standardised(spare.features[:, columns], mean, deviation)
        spare_misses = final(x).clip(0) - spare.levels / scale
    # Of a sky with no beam or noise, only how far it is read too high matters.
    variance = 2 * np.mean(misses[~means.wide].clip(0) ** 2, axis=0)
    variance = np.maximum(variance, np.sum(spare_misses**2, axis=0) / max(len(x), 1))
    unsure = 1 + 4 / (len(x) + len(np.unique(means.source[~means.wide])))
    errors = scale * np.sqrt(variance * unsure).clip(_LEAST_ERROR)
    projection, centres, weights = map(np.ascontiguousarray, (*final.basis, final.weights * scale))
    exposure = np.array(means.exposure.mean())
    return Gauge(columns, mean, deviation, correlation, projection, centres, weights, errors, exposure, span)


def _allowed(instrument: Instrument, noise_levels: Array) -> Array:
    """Give `Gauge.span`, from the levels of the noise that the training maps were given."""
    least_noise = noise_levels.min() if instrument.noise[0] else 0
    span = np.array([instrument.beam, (least_noise, noise_levels.max())]).T
    if not instrument.exact:
        span[0] /= _MARGIN
        span[1, 0] = math.hypot(span[1, 0], _MARGIN * EXTRA_BEAM)
    return span


def _balanced(means: MapMeans) -> MapMeans:
    """Keep a few rows of the training's one instrument, and if the probes are few, lend them to other maps.

    A probe's change, added to another map's features, shows what is the instrument and what the sky.
    """
    plain, probed = means.where(~means.probed), means.where(means.probed)
    own = np.searchsorted(plain.source, probed.source).clip(max=len(plain.source) - 1)
    lenders = np.flatnonzero(plain.source[own] == probed.source).repeat(_PROBE_ROWS // len(own))
    others = (np.arange(len(lenders)) * GOLDEN % 1 * len(plain.source)).astype(int)
    lent = probed.where(lenders)
    lent = lent._replace(features=lent.features - plain.features[own[lenders]] + plain.features[others])
    stride = max(3 * len(plain.source) // (len(own) + len(lenders)), 1)
    parts = plain.where(np.arange(0, len(plain.source), stride)), probed, lent
    return MapMeans(*map(np.concatenate, zip(*parts, strict=True)))


def fit_mean_model(
    means: MapMeans, core: Array, strata: Array, groups: Array, tolerance: Tolerance | None
) -> Classification | None:
    """Train the novelty of a map's mean cell, if there are maps enough. `strata` and `groups` are by map.

    A cell scatters too much to show a small shift, which the mean of many does.
    """
    means = means.where(~means.probed & np.isfinite(means.features).all(axis=1))
    _, stratum, sizes = np.unique(strata[means.source], return_inverse=True, return_counts=True)
    group = groups[means.source]
    if len(sizes) < 2 or folds.groups_per_class(stratum, means.source).min() < _LEAST_MAPS:
        return None
    if folds.groups_per_class(stratum, group).min() < 2:
        group = means.source
    dealt = folds.folds_by_class(stratum, group)
    data = Dataset.in_memory(means.features, stratum, group, dealt, means.exposure)
    options = calibration.Options("lda", "auto", None)
    model = calibration.train(data, core, options, tolerance)
    return dataclasses.replace(model, held_out=None, tolerance=None)


def amplitude_helps(means: MapMeans, labels: Array) -> bool:
    """Test whether the maps' amplitudes tell much of what their features leave of `labels` ``[map, target]``.

    A ridge predicts both the labels and the amplitudes of each map from the features of the others.
    """
    means = means.where(~means.probed & np.isfinite(means.features).all(axis=1))
    means = means.where(np.unique(means.source, return_index=True)[1])
    count, targets = len(means.source), labels.shape[1]
    if count < max(_LEAST_FOR_AMPLITUDE, 10 * targets) or np.ptp(means.amplitude, axis=0).max() < 1e-6:
        return False
    x = _unit_columns(means.features)
    y = _unit_columns(np.c_[labels[means.source], means.amplitude])
    with one_blas_thread():
        variances, axes = np.linalg.eigh(x.T @ x)
        scores = x @ axes
        tries = []
        for penalty in x.shape[1] * 10.0 ** np.arange(-2, 2):
            weighted = scores / (variances + penalty)
            leverage = (weighted * scores).sum(axis=1, keepdims=True) + 1 / count
            tries.append((y - weighted @ (scores.T @ y)) / (1 - leverage))
    best = min(tries, key=lambda left: np.sum(left[:, :targets] ** 2))
    misses, amplitudes = best[:, :targets], best[:, targets:]
    unexplained = amplitudes - misses @ np.linalg.lstsq(misses, amplitudes, rcond=1e-6)[0]
    return bool((np.sum(unexplained**2, axis=0) < (1 - _CLEARLY) * np.sum(amplitudes**2, axis=0)).any())


def _unit_columns(array: Array) -> Array:
    return np.asarray((array - array.mean(axis=0)) / array.std(axis=0).clip(1e-12))
