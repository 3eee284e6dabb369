"""A first separation: a Wiener filter whose signal and noise vary over the field, band by band.

A Wiener filter alone gives too smooth a signal. So a draw of what it cannot know is added, which
leaves both parts with their full power, and unrelated to each other.

Constants that have no derivation beside them were chosen on Planck dust, and checked on HI.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.optimize

from skyscat.arrays import Array
from skyscat.synthesis.bases import Basis
from skyscat.synthesis.maps import Maps

_FINEST_WIDTH = 0.75  # pixels: this filter is flat at the grid's limit, so bright ridges do not ring
_WIDTH_RATIO = 1.6  # from one band to the next
_NOISE_WAVES = 4000  # behind each local variance of the noise, which is then known to 2%
_MOST_REALISATIONS = 16  # that are kept in memory for those variances
_SIGNAL_WIDTH = 1.25  # in a band's widths: the reach of each local variance of the signal
_LEAST_WIDTH = 1.5  # pixels: a narrower Gaussian does not fit under the grid's band limit
_UPDATES = 2  # of that variance from the data: bright places get there at once, faint ones stay near the fit
_OUTLIER = 16  # a squared value over its variance, beyond which the variance must be too low
_UNRELATED = 3.0  # in a band's widths: the reach over which a draw is made unrelated to the signal
FAINTEST = 1e-3  # of a local variance's mean: below it the smoothing's own ringing shows
DOUBTFUL = 50.0  # a contrast, or the signal's variance over the noise's, up to which the noise matters
_BRIGHTEST = 2 * DOUBTFUL  # contrasts are capped, or a bright ridge would ring through the smoothing
_DIMMEST = 1e-4  # contrast, since the next band takes its logarithm
_LEAST_KEPT = 0.1  # of a contrast, and at most 1, in one update: the smoothing can ring below zero
_LOG_LEVELS = (-9, 9)  # the bounds of a fitted power law's level: about `_DIMMEST`, and its inverse
_EXPONENTS = (0, 2)  # and of its exponent: a finer band is no fainter where a coarser one is brighter
_MOST_LOG = 20  # of a trial contrast, which keeps its exponential finite
_COARSEST_BAND = 1 / 4  # of the grid's side, which no band is wider than
_TINY = 1e-30  # makes 0 / 0 zero


class Guess(NamedTuple):
    """The contaminant ``[component, *shape]``, and the signal's variance over it at the finest scale."""

    contaminant: Array
    contrast: Array


@dataclass(frozen=True)
class _Band:
    """A filter, for one `half` of the polarisation or for all. The bands' squared responses sum to one."""

    basis: Basis
    response: Array
    width: float
    beyond: float  # the response to what lies past the last wave
    half: int | None  # 0 for E, and 1 for B

    def __call__(self, field: Array, waves: Array | None = None) -> Array:
        waves = self.basis.fitted(field) if waves is None else waves
        common = 1.0 if self.half is None else math.sqrt(0.5)  # for what is neither E nor B
        gains = np.full((len(field), 1), common)
        if self.half is not None:
            for channel in self.basis.polarisations:
                gains[channel, 0] = np.arange(2) == self.half
        beyond = common * self.beyond
        return np.asarray(self.basis.synthesised(waves * (gains * self.response - beyond)) + beyond * field)


def _bands(basis: Basis) -> Iterator[_Band]:
    """Yield the bands from the coarsest to the finest. They leave out the field's mean."""
    count = math.ceil(math.log(basis.size ** (1 / basis.dimensions) * _COARSEST_BAND, _WIDTH_RATIO))
    passed = (basis.wavenumbers == 0).astype(np.float32)
    for index in reversed(range(max(count, 1))):
        width = _FINEST_WIDTH * _WIDTH_RATIO**index
        finer = np.exp(-((basis.wavenumbers * width / _WIDTH_RATIO) ** 4)) if index else np.ones_like(passed)
        for half in (0, 1) if any(basis.spins) else (None,):
            yield _Band(basis, np.sqrt(finer - passed), width, 0.0 if index else 1.0, half)
        passed = finer


def first_guess(data: Maps, noise: Maps, draw: Array, tracer: Maps | None) -> Guess:
    """Draw the contaminant in some data, given its realisations and one more, unrelated `draw`."""
    basis = data.basis
    seen = data.seen[0]
    given = [data.values[0], draw, *noise.values[:_MOST_REALISATIONS]]
    fields = [basis.filled(field, seen) for field in given]
    waves = list(map(basis.fitted, fields))
    guides = tracer.basis.filled(tracer.values[0], tracer.seen[0]) if tracer else None
    contaminant = np.zeros_like(draw)
    contrasts: dict[int | None, Array] = {}
    for band in _bands(basis):
        observed, drawn, *realisations = map(band, fields, waves)
        variance = _noise_variance(band, realisations, seen)
        coarser = contrasts.get(band.half, np.ones_like(draw))
        squares = basis.shared(observed**2) / variance
        contrast = _contrast(band, squares, seen, coarser)
        if tracer and guides is not None:
            guide = dataclasses.replace(band, basis=tracer.basis)(guides)
            usable = seen & tracer.seen[0].all(axis=0) & (contrast < DOUBTFUL)
            weights = usable / (variance * (1 + contrast) ** 2)
            observed -= _explained(basis, observed, tracer.basis, guide, weights)
            squares = basis.shared(observed**2) / variance
            contrast = _contrast(band, squares, seen, coarser)
        noise_share = 1 / np.maximum(1 + contrast, squares / _OUTLIER)
        signal = (1 - noise_share) * observed * (contrast < DOUBTFUL)
        unknown = _unrelated(band, np.sqrt(1 - noise_share) * drawn, signal, seen)
        contaminant += band(noise_share * observed + unknown)
        contrasts[band.half] = contrast
    return Guess(contaminant, np.mean(list(contrasts.values()), axis=0))


def _unrelated(band: _Band, draw: Array, signal: Array, seen: Array) -> Array:
    """Take out of a draw its chance likeness to the signal nearby, which would scatter their joint power."""
    width = _UNRELATED * band.width
    products = band.basis.local_mean(band.basis.shared(draw * signal), seen, width)
    squares = band.basis.local_mean(band.basis.shared(signal**2), seen, width)
    return np.asarray(draw - signal * products / np.maximum(squares, FAINTEST * squares.mean() + _TINY))


def _noise_variance(band: _Band, realisations: list[Array], seen: Array) -> Array:
    """Give the local variance of the noise in a band."""
    squares = np.mean([band.basis.shared(realisation**2) for realisation in realisations], axis=0)
    pixels = _NOISE_WAVES / (len(realisations) * np.mean(band.response**2))
    width = (pixels ** (1 / band.basis.dimensions)) / math.sqrt(4 * math.pi)
    variance = band.basis.local_mean(squares, seen, width)
    return np.maximum(variance, FAINTEST * squares.mean(axis=tuple(range(1, squares.ndim)), keepdims=True))


def _contrast(band: _Band, squares: Array, seen: Array, coarser: Array) -> Array:
    """Give the signal's local variance over the noise's, from the data's `squares` over the latter.

    Where the noise hides the signal, its strength at the `coarser` scale says the most. So the
    contrast is first fitted as a power of that, and then updated from the data around each pixel.
    """
    contrast = np.array([_power_law(*rows) for rows in zip(squares, coarser, seen, strict=True)])
    width = max(_SIGNAL_WIDTH * band.width, _LEAST_WIDTH)
    for _ in range(_UPDATES):
        share = contrast / (1 + contrast)
        expected = (share**2 * squares + share).clip(max=_BRIGHTEST)
        contrast = np.maximum(
            band.basis.local_mean(expected, seen, width), (_LEAST_KEPT * contrast).clip(max=1)
        )
    return contrast


def _power_law(squares: Array, guide: Array, seen: Array) -> Array:
    """Fit ``contrast = a guide^b`` to squares of variance ``1 + contrast``, by maximum likelihood."""
    usable = seen & (guide < DOUBTFUL)
    if not usable.any():
        return np.full(guide.shape, _BRIGHTEST)
    weights = 1 / (1 + guide[usable])  # the fit matters where the signal is faint
    used = squares[usable].clip(max=_OUTLIER * _BRIGHTEST)
    logs = np.log(guide[usable])
    terms = np.array([np.ones_like(logs), logs - logs.mean()])

    def cost(parameters: Array) -> tuple[float, Array]:
        contrast = np.exp((parameters @ terms).clip(-_MOST_LOG, _MOST_LOG))
        slopes = contrast / (1 + contrast) * (1 - used / (1 + contrast))
        misfit = np.log1p(contrast) + used / (1 + contrast)
        return np.average(misfit, weights=weights), np.average(terms * slopes, axis=1, weights=weights)

    first = [math.log(np.median(used) + 0.1), 1.0]  # any level that is finite would do
    level, exponent = scipy.optimize.minimize(cost, first, jac=True, bounds=[_LOG_LEVELS, _EXPONENTS]).x
    return np.asarray(np.exp(level + exponent * (np.log(guide) - logs.mean())).clip(_DIMMEST, _BRIGHTEST))


def _explained(basis: Basis, observed: Array, guide_basis: Basis, guide: Array, weights: Array) -> Array:
    """Fit each channel by the tracer's channels of the same spin."""
    explained = np.zeros_like(observed)
    for channel in basis.channels:
        alike = [guide[own] for own in guide_basis.channels if guide[own].shape == observed[channel].shape]
        if alike:
            roots = np.sqrt(weights[channel]).ravel()
            columns = np.reshape(alike, (len(alike), -1)).T * roots[:, None]
            factors = np.linalg.lstsq(columns, observed[channel].ravel() * roots)[0]
            explained[channel] = np.tensordot(factors, alike, 1)
    return explained
