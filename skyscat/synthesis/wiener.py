"""A first separation: a Wiener filter whose signal and noise vary over the field, band by band.

A Wiener filter alone gives too smooth a signal. So a draw of what it cannot know is added, which
leaves both parts with their full power, and unrelated to each other.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.optimize

from skyscat.arrays import Array
from skyscat.synthesis.bases import Basis, Harmonics
from skyscat.synthesis.maps import Maps

_LAST = 3.0  # radians per pixel: just below the last multipole
_EDGE = 2.6  # between the two finest bands
RATIO = 1.5  # from one edge to the next: across a band, the power of dust falls threefold
_NOISE_WAVES = 500  # behind each local variance of the noise, which is then known to 6%
_POWER_LAWS = (-9, 9), (0, 2)  # bounds on log level and exponent: a finer band follows a coarser one
_EXPONENT_SPREAD = 0.1  # about 1, among the bands of PySM's dust in which it is well measured
_LEAST_WIDTH = 1.5  # pixels: a narrower Gaussian does not fit under the grid's band limit
_OUTLIER = 16  # a squared value over its variance, beyond which the variance must be too low
FAINTEST = 1e-3  # of a local variance's mean: below it the smoothing's own ringing shows
# A contrast is the signal's variance over the noise's.
_BRIGHTEST = 100.0  # beyond this one the noise does not matter, and it is clipped
BRIGHT = _BRIGHTEST / 2  # a local mean of contrasts above this has been clipped in part
HIDING = 3  # the inverse of a contrast at which the data say little of the signal


@dataclass(frozen=True)
class Band:
    """A filter of one channel, from wavenumber `low` to `high`. The bands' squared responses sum to one.

    Each is smooth, and level at the last wave. A step there would spread the bright Galactic
    plane over the whole sky, in stripes along the grid.
    """

    basis: Basis
    low: float
    high: float
    response: Array  # [component, wave]
    part: str  # "E" or "B", if it passes only one

    def __call__(self, field: Array, waves: Array | None = None) -> Array:
        """Filter a field, whose `waves` may be known."""
        waves = self.basis.analysed(field) if waves is None else waves
        if self.high < _LAST:
            return self.basis.synthesised(waves * self.response)
        return np.asarray(field - self.basis.synthesised(waves * (1 - self.response)))

    @property
    def waves_per_pixel(self) -> float:
        """How many waves it passes, for each pixel."""
        return float((self.response**2).sum(axis=0).mean())

    def variance(self, fields: Array, seen: Array, waves: float) -> Array:
        """Give the mean square of ``[map, component, *shape]``, over areas with so many of its `waves`."""
        width = width_of(self.basis, waves / self.waves_per_pixel)
        squares = np.mean(fields**2, axis=(0, 1))[None]
        floor = FAINTEST * squares.mean() + np.finfo("f").tiny
        return self.basis.local_mean(squares, seen[:1], width).clip(floor)


def width_of(basis: Basis, pixels: float) -> float:
    """Give the width of a Gaussian that averages so many pixels."""
    return float(max(pixels ** (1 / basis.dimensions) / math.sqrt(4 * math.pi), _LEAST_WIDTH))


def in_bands(basis: Basis, fields: Array) -> Iterator[tuple[Band, Array]]:
    """Yield one channel's bands, from the coarsest, and its `fields` in each. They leave out the mean."""
    waves = [waves_of(basis, field) for field in fields]
    k = basis.wavenumbers.astype(float)
    count = max(math.floor(math.log(_EDGE / k[k > 0].min(), RATIO)) - 1, 1)
    fading = (1 - (k / _LAST) ** 4).clip(np.finfo("f").eps)
    low, passed = 0.0, k == 0
    for high in [*_EDGE / RATIO ** np.arange(count)[::-1], math.inf]:
        below = np.exp(-((k / high) ** 4) / fading)
        apart = basis.spins[0] and high < _LAST  # past the last multipole, E cannot be told from B
        for part, gains in zip("EB", np.eye(2), strict=True) if apart else [("", np.ones(len(basis.spins)))]:
            band = Band(basis, low, high, np.outer(gains, np.sqrt(below - passed)).astype(np.float32), part)
            yield band, np.array(list(map(band, fields, waves)))
        low, passed = high, below


def waves_of(basis: Basis, field: Array) -> Array:
    """Analyse a field, and correct what the sums over pixels leak from long waves, at a sphere's poles."""
    if not isinstance(basis, Harmonics):
        return basis.fitted(field)  # which on the sphere has a step at the last wave
    long = basis.analysed(field) * np.exp(-((2 * basis.wavenumbers / _LAST) ** 4))
    return np.asarray(long + basis.analysed(field - basis.synthesised(long)))


def channels(maps: Maps) -> Iterator[tuple[slice, Basis, Array, Array]]:
    """Yield each channel's components, its basis, its maps with their holes filled, and where it is seen."""
    for name, own in zip(maps.basis.names, maps.basis.channels, strict=True):
        basis = dataclasses.replace(maps.basis, spins=maps.basis.spins[own], names=(name,))
        seen = maps.seen[0, own]
        yield own, basis, np.array([basis.inpainted(field, seen) for field in maps.values[:, own]]), seen


class Guess(NamedTuple):
    """The contaminant and the signal's contrast at fine scales, both ``[component, *shape]``.

    `hidden` has for each band the share of the field in which the noise is `HIDING` the signal.
    """

    contaminant: Array
    contrast: Array
    hidden: list[tuple[Band, float]]


def first_guess(data: Maps, noise: Maps, draw: Array, tracer: Maps | None) -> Guess:
    """Draw the contaminant in some data, given its realisations and one more, unrelated `draw`.

    The tracer guides every channel, and each channel guides those after it, which keeps their correlation.
    """
    given = Maps.under(data.basis, np.array([data.values[0], draw, *noise.values]), data.weights)
    guides = [(f[0], waves_of(basis, f[0])) for _, basis, f, _ in channels(tracer)] if tracer else []
    guided = data.seen[0].all(axis=0) & (tracer or data).seen[0].all(axis=0)
    guess = Guess(np.zeros_like(draw), np.zeros_like(draw), [])
    for own, basis, fields, seen in sorted(channels(given), key=lambda channel: channel[1].spins):
        waves = waves_of(basis, fields[0])
        contrasts: dict[tuple[float, str], Array] = {}
        for band, filtered in in_bands(basis, fields):
            observed, drawn = filtered[:2]
            # Filtering twice on a grid is not exact, and what it misses of the noise would show the grid.
            missed = dataclasses.replace(band, response=band.response**2)(fields[0], waves) - band(observed)
            variance = band.variance(filtered[2:], seen, _NOISE_WAVES / len(noise.values))
            coarser = [found for (high, _), found in contrasts.items() if high == band.low]
            outline = np.mean(coarser or [np.ones_like(variance)], axis=0)
            contrast = _contrast(band, observed**2 / variance, seen, outline)
            guess.hidden.append((band, float(np.mean(contrast < 1 / HIDING, where=seen[:1]))))
            if guides:
                # The fit matters where the signal is faint. What it leaves is fainter, so needs more pixels.
                weights = guided * (contrast < BRIGHT) / (1 + contrast) / np.sqrt(variance)
                observed = observed - _explained(band, observed, guides, weights)
                contrast = _contrast(band, observed**2 / variance, seen, outline, reach=3)
            contrasts[band.high, band.part] = contrast
            noise_share = 1 / np.maximum(1 + contrast, (observed**2).mean(axis=0) / variance / _OUTLIER)
            unknown = np.sqrt(1 - noise_share) * drawn
            guess.contaminant[own] += band(noise_share * observed + unknown) + noise_share * missed
        guess.contrast[own] = outline
        signal = fields[0] - guess.contaminant[own]
        guides.append((signal, waves_of(basis, signal)))
    return guess


def _contrast(band: Band, squares: Array, seen: Array, outline: Array, reach: float = 1) -> Array:
    """Give the signal's local variance over the noise's, from the data's `squares` over the latter.

    Where the noise hides the signal, its `outline` at the coarser scale says the most. So a power of that is
    fitted, mostly where it is faint, and then updated from the data around each pixel.
    """
    squares = squares.mean(axis=0, keepdims=True).clip(max=_OUTLIER * _BRIGHTEST)
    used, shape = squares[seen[:1]], outline[seen[:1]]
    weights = np.where(shape < BRIGHT, 1, FAINTEST) / (1 + shape)
    waves = band.waves_per_pixel * float(weights.sum())

    def misfit(law: Array) -> float:
        variances = 1 + np.exp(law[0] + law[1] * np.log(shape, dtype=float))
        prior = ((law[1] - 1) / _EXPONENT_SPREAD) ** 2  # or one band's chance error would pass to all finer
        return float(np.average(np.log(variances) + used / variances, weights=weights) + prior / waves)

    level, exponent = scipy.optimize.minimize(misfit, [0, 1], bounds=_POWER_LAWS).x
    share = 1 / (1 + 1 / (math.exp(level) * outline**exponent).clip(FAINTEST, _BRIGHTEST))
    expected = (share**2 * squares + share).clip(max=_BRIGHTEST)  # or a bright ridge would ring
    width = max(reach / band.high, _LEAST_WIDTH)
    return band.basis.local_mean(expected, seen[:1], width).clip(share / _OUTLIER)


def _explained(band: Band, observed: Array, guides: list[tuple[Array, Array]], weights: Array) -> Array:
    """Fit a band by guides, each a field and its waves. A scalar can guide a band of E, or of B."""
    alike = [band(*guide) for guide in guides if len(guide[0]) == len(observed) or band.part]
    columns = np.reshape(alike, (len(alike), *observed.shape))
    weighted = (columns * weights).reshape(len(alike), observed.size).T
    return np.tensordot(np.linalg.lstsq(weighted, (observed * weights).ravel())[0], columns, 1)
