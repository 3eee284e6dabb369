"""Judging a map as a whole: the beam and noise that it appears to have, and how novel its mean cell is."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.fields import Grid
from skyscat.learn import calibration, folds, regression, ridge
from skyscat.learn.calibration import Classification, Tolerance
from skyscat.learn.dataset import GOLDEN, Dataset, blocks_of, class_moments, one_blas_thread, shrunk
from skyscat.learn.instrument import EXTRA_BEAM, Instrument, pixel_size

_CENTRES = 48  # bumps of a gauge
_PROBE_ROWS = 100  # that a gauge needs, to tell a hundred features apart
_LEAST_ERROR = 0.1  # of the levels' own scatter: no real instrument is just like a probe's
_SPARED = 0.4  # of the maps
_MARGIN = 1.2  # of what is tolerated, within which a verdict has been found to hold
_LEAST_MAPS = 4  # of each stratum, from which the scatter of a map's mean cell can be told
_LEAST_FOR_AMPLITUDE = 20  # maps
_CLEARLY = 0.4  # of the variance that the features leave, which the amplitude must explain


class Wholes(NamedTuple):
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

    def where(self, chosen: Array) -> "Wholes":
        """Keep some rows."""
        return Wholes(*(column[chosen] for column in self))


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
    stretch
        How many times the tolerated shift it takes to reach them.

    """

    beam: float = math.nan
    noise: float = math.nan
    novelty: float = -math.inf
    outside: str = ""
    found: str = ""
    stretch: float = 1.0


class Gauge(NamedTuple):
    """A regression of the `levels` of `Wholes` on the `columns` of their fine scales.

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
            reading = ridge.read(surface, np.zeros(x.shape[1]), self.correlation, x)
        levels = reading.values[0].clip(0)
        # A map with little sky, or with odd features, is read less well.
        scatter = max(self.exposure / exposure, math.exp(reading.distance[0]), 1)
        errors = np.sqrt(self.errors**2 * scatter + reading.doubt[0])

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
        outside = ", and ".join(f"{names[k]}, {spans[k]}" for k in np.flatnonzero(beyond > 0))
        found = " and ".join(names[k] for k in np.flatnonzero(levels > 2 * errors)) or "no beam or noise"
        return Apparent(beams[0], noises[0], novelty, outside, found, max(more_beam, more_noise, 1))


def _in_words(beams: Array, noises: Array, grid: Grid) -> tuple[list[str], list[str]]:
    """Name a beam and a noise, and what is allowed of each. Both are ``[(found, low, high)]``."""
    beam, *beam_ends = (f"{value:.0f}" if value >= 10 else f"{value:.2g}" for value in beams)
    noise, *noise_ends = (f"{value:.2g}" for value in noises)
    names = [f"a beam of {beam} {'arcmin' if grid.nside else 'pixels'}", f"noise of {noise}"]
    return names, [f"where the model allows {low} to {high}" for low, high in (beam_ends, noise_ends)]


def fit_gauge(wholes: Wholes, columns: Array, groups: Array, instrument: Instrument) -> Gauge | None:
    """Train a gauge, if there are maps enough. `groups` has one for each map."""
    wholes = wholes.where(np.flatnonzero(np.isfinite(wholes.features[:, columns]).all(axis=1)))
    if wholes.probed.all() or not wholes.probed.any():
        return None
    trained = wholes.levels[~wholes.probed, 1]
    span = np.array([instrument.beam, (trained.min() * bool(instrument.noise[0]), trained.max())]).T
    if not instrument.exact:
        span[0] /= _MARGIN
        span[1, 0] = math.hypot(span[1, 0], _MARGIN * EXTRA_BEAM)
    # Some maps are kept out, to tell how well the last fit reads a sky that the model allows.
    has_probe = np.isin(wholes.source, wholes.source[wholes.probed])
    spared = ~has_probe & (wholes.source * GOLDEN % 1 > 1 - _SPARED)
    spare, wholes = wholes.where(spared), wholes.where(~spared)
    if not instrument.ranged and not wholes.probed.all():
        wholes = _balanced(wholes)
    if len(np.unique(groups[wholes.source])) < folds.LEAST_GROUPS:
        groups = np.arange(len(groups))
    group = groups[wholes.source]
    count = len(np.unique(group))
    if count < folds.LEAST_GROUPS or not np.ptp(wholes.features[:, columns], axis=0).any():
        return None
    blocks, scale = blocks_of(wholes.features[:, columns]), wholes.levels.std(axis=0).clip(1e-6)
    dealt = folds.folds_by_value(wholes.levels, group)
    data = Dataset(lambda: blocks, int(columns.sum()), wholes.levels / scale, group, dealt)
    with one_blas_thread():
        mean, deviation = regression.feature_scales(data)
        data = data.mapped(lambda features: regression.standardised(features, mean, deviation))
        correlation = shrunk(class_moments(data.as_one_class()), "auto", data.as_one_class())[-1, 0]
        surfaces = ridge.fit_surfaces(data, ridge.Options(_CENTRES, None), refinements=1)
        x = regression.standardised(wholes.features[:, columns], mean, deviation)
        misses = -data.labels
        for fold in range(data.fold_count):
            misses[dealt == fold] += surfaces[fold](x[dealt == fold])
        x = regression.standardised(spare.features[:, columns], mean, deviation)
        spare_misses = surfaces[-1](x).clip(0) - spare.levels / scale
    # Of a sky with no beam or noise, only how far it is read too high matters.
    variance = 2 * np.mean(misses[~wholes.wide].clip(0) ** 2, axis=0)
    variance = np.maximum(variance, np.sum(spare_misses**2, axis=0) / max(len(x), 1))
    unsure = 1 + 4 / (len(x) + len(np.unique(wholes.source[~wholes.wide])))
    errors = scale * np.sqrt(variance * unsure).clip(_LEAST_ERROR)
    projection, centres, weights = map(
        np.ascontiguousarray, (*surfaces[-1].basis, surfaces[-1].weights * scale)
    )
    exposure = np.array(wholes.exposure.mean())
    return Gauge(columns, mean, deviation, correlation, projection, centres, weights, errors, exposure, span)


def _balanced(wholes: Wholes) -> Wholes:
    """Keep a few rows of the training's one instrument, and if the probes are few, lend them to other maps.

    A probe's change, added to another map's features, shows what is the instrument and what the sky.
    """
    plain, probed = wholes.where(~wholes.probed), wholes.where(wholes.probed)
    own = np.searchsorted(plain.source, probed.source).clip(max=len(plain.source) - 1)
    lenders = np.flatnonzero(plain.source[own] == probed.source).repeat(_PROBE_ROWS // len(own))
    others = (np.arange(len(lenders)) * GOLDEN % 1 * len(plain.source)).astype(int)
    lent = probed.where(lenders)
    lent = lent._replace(features=lent.features - plain.features[own[lenders]] + plain.features[others])
    stride = max(3 * len(plain.source) // (len(own) + len(lenders)), 1)
    parts = plain.where(np.arange(0, len(plain.source), stride)), probed, lent
    return Wholes(*map(np.concatenate, zip(*parts, strict=True)))


def fit_likeness(
    wholes: Wholes, core: Array, strata: Array, groups: Array, tolerance: Tolerance | None
) -> Classification | None:
    """Train the novelty of a map's mean cell, if there are maps enough. `strata` and `groups` are by map.

    A cell scatters too much to show a small shift, which the mean of many does.
    """
    wholes = wholes.where(~wholes.probed & np.isfinite(wholes.features).all(axis=1))
    _, stratum, sizes = np.unique(strata[wholes.source], return_inverse=True, return_counts=True)
    group = groups[wholes.source]
    if len(sizes) < 2 or folds.groups_per_class(stratum, wholes.source).min() < _LEAST_MAPS:
        return None
    if folds.groups_per_class(stratum, group).min() < 2:
        group = wholes.source
    blocks = [b._replace(exposure=wholes.exposure[b.number]) for b in blocks_of(wholes.features)]
    data = Dataset(lambda: blocks, len(core), stratum, group, folds.folds_by_class(stratum, group))
    options = calibration.Options("lda", "auto", None)
    model = calibration.train(data, core, options, tolerance)
    return dataclasses.replace(model, held_out=None, tolerance=None)


def novelty_of_mean(likeness: Classification, features: Array, exposure: float) -> float:
    """Give the deviations by which a mean cell lies beyond the usual distance from its likeliest stratum."""
    with one_blas_thread():
        scores = likeness.discriminant.scores(features[None])
    if np.isnan(scores.likelihood).any():
        return -math.inf
    stratum = scores.likelihood.argmax()
    typical, deviation = likeness.typical[stratum].T
    # The root of a distance is nearly Gaussian. Over few features its log is not, and hides a large one.
    ratio = np.exp(scores.distance[0, stratum] + math.log(exposure) - typical)
    return float(np.max((np.sqrt(ratio) - 1) / (deviation / 2)))


def amplitude_helps(wholes: Wholes, labels: Array) -> bool:
    """Test whether the maps' amplitudes tell much of what their features leave of `labels` ``[map, target]``.

    A ridge predicts both the labels and the amplitudes of each map from the features of the others.
    """
    wholes = wholes.where(~wholes.probed & np.isfinite(wholes.features).all(axis=1))
    wholes = wholes.where(np.unique(wholes.source, return_index=True)[1])
    count, targets = len(wholes.source), labels.shape[1]
    if count < max(_LEAST_FOR_AMPLITUDE, 10 * targets) or np.ptp(wholes.amplitude, axis=0).max() < 1e-6:
        return False
    x, y = (
        _unit_columns(array) for array in (wholes.features, np.c_[labels[wholes.source], wholes.amplitude])
    )
    with one_blas_thread():
        variances, axes = np.linalg.eigh(x.T @ x)
        scores = x @ axes
        tries = []
        for penalty in x.shape[1] * 10.0 ** np.arange(-2, 2):
            weighted = scores / (variances + penalty)
            leverage = (weighted * scores).sum(axis=1, keepdims=True) + 1 / count
            tries.append((y - weighted @ (scores.T @ y)) / (1 - leverage))
    misses, amplitudes = np.split(
        min(tries, key=lambda left: np.sum(left[:, :targets] ** 2)), [targets], axis=1
    )
    unexplained = amplitudes - misses @ np.linalg.lstsq(misses, amplitudes, rcond=1e-6)[0]
    return bool((np.sum(unexplained**2, axis=0) < (1 - _CLEARLY) * np.sum(amplitudes**2, axis=0)).any())


def _unit_columns(array: Array) -> Array:
    return np.asarray((array - array.mean(axis=0)) / array.std(axis=0).clip(1e-12))
