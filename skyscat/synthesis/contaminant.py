"""The parts of a contaminant that are not like Gaussian noise: a fixed pattern, and sources or glitches."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import stats

from skyscat.arrays import Array
from skyscat.synthesis.bases import Basis
from skyscat.synthesis.maps import Maps
from skyscat.synthesis.wiener import FAINTEST, channels, in_bands, width_of

_MOST_REALISATIONS = 32  # that are kept once their mean is known: more would change a variance by little
_PATTERN_WAVES = 100  # behind each local test for a pattern: chance then passes 1% of the mean's noise
_SOURCE = 10.0  # times the typical curvature around it: a peak of 5 deviations, or 7 in Q and U
_AROUND = 110  # pixels in which the typical curvature is found, to about 10%
_ROUNDS = 3  # of the search for sources: later ones find those that brighter ones hid
_STEPS = [0, 1, 2, 4, 8, 16]  # of blurring, whose sum makes a profile; they reach a beam of about 5 pixels
_LEAST_SPREAD = 0.1  # of the sources' log heights, which may all be the same
_TAIL = 1.7  # degrees of freedom of Student's t: with more, the Galaxy's clumps pass for sources


def shared_pattern(noise: Maps) -> tuple[Array, Maps]:
    """Give the realisations' mean, where and at what scales it is above chance, and what they leave."""
    count = len(noise.values)
    if count == 1:
        return noise.means[0], noise.with_values(noise.values - noise.means)
    mean = noise.values.mean(axis=0)
    parts = np.array([mean, *(noise.values[:_MOST_REALISATIONS] - mean)])
    unshared, rest = np.zeros_like(mean), parts[1:].copy()
    for own, basis, fields, seen in channels(Maps.under(noise.basis, parts, noise.weights[:1])):
        for band, filtered in in_bands(basis, fields):
            found, scatter = (band.variance(part, seen, _PATTERN_WAVES) for part in np.split(filtered, [1]))
            chance = np.minimum(scatter / (count - 1), found) / found
            unshared[own] += band(chance * filtered[0])
            # The data are left with the pattern's error, whereas each realisation has lost some of itself.
            gain = (1 - chance) * (math.sqrt((count + 1) / (count - 1)) - 1)
            rest[:, own] += [band(gain * one) for one in filtered[1:]]
    return mean - unshared, Maps.under(noise.basis, rest + unshared, noise.weights[:1])


def without_sources(data: Maps, noise: Maps) -> tuple[Maps, Maps]:
    """Take out each of the data's peaks, times the probability that it is the contaminant's.

    Each realisation loses the peaks that would have been found in it, had it been the data's.
    """
    cleaned, rest = data.values.copy(), noise.values.copy()
    for (own, basis, (field,), seen), (*_, fields, _) in zip(channels(data), channels(noise), strict=True):
        for _ in range(_ROUNDS):
            if not (sources := _Sources.among(basis, fields, seen)):
                break
            model, kept = sources.found(field)
            cleaned[0, own] = field = basis.inpainted(field - model, kept)
            for one in fields:
                model, kept = sources.found(field + one)
                one[:] = basis.inpainted(one - model, kept)
            rest[:, own] = fields
    if np.array_equal(rest, noise.values):
        return data, noise
    pattern, noise = shared_pattern(noise.with_values(rest))  # which the sources' scatter hid in part
    return data.with_values(cleaned - pattern), noise


@dataclass(frozen=True)
class _Sources:
    """The `heights` of the peaks in a `count` of realisations, and their `profile` as a sum of `_blurs`."""

    basis: Basis
    seen: Array
    count: int
    heights: Array
    profile: Array

    @classmethod
    def among(cls, basis: Basis, fields: Array, seen: Array) -> "_Sources | None":
        """Learn the sources of some realisations, if they have one each or more."""
        heights, gram, products = [], 0.0, 0.0
        for field in fields:
            peaks, height, typical = _peaks(basis, field, seen)
            bright = abs(height) > _SOURCE * typical
            heights += list(height[bright])
            blurs = _blurs(basis, peaks * bright).reshape(-1, field.size)
            gram, products = gram + blurs @ blurs.T, products + blurs @ field.ravel()
        if len(heights) < len(fields):
            return None
        return cls(basis, seen, len(fields), np.array(heights), np.linalg.lstsq(gram, products)[0])

    def found(self, field: Array) -> tuple[Array, Array]:
        """Give a model of a field's sources, and the pixels in which its error is below the signal."""
        peaks, height, typical = _peaks(self.basis, field, self.seen)
        peaks *= abs(height) > _SOURCE / 2 * typical
        # A source stands alone, whereas a peak of the signal has other structure around it.
        others = _curvature(self.basis, field - self._model(peaks))
        deviation = np.sqrt(2 * typical * np.sqrt(_blurs(self.basis, others**2)[-2].sum(axis=0))) + FAINTEST
        logs, size = np.log(abs(self.heights)), abs(height) + FAINTEST**2
        alike = np.where(height > 0, np.sum(self.heights > 0), np.sum(self.heights < 0)) / self.count
        spread = stats.iqr(logs) / 2 + _LEAST_SPREAD
        as_source = alike * stats.logistic.pdf(np.log(size), np.median(logs), spread)
        as_signal = self.seen[0].sum() * size * stats.t.pdf(size, _TAIL, scale=deviation)
        model = self._model(peaks * as_source / (as_source + as_signal))
        wrong = np.linalg.norm(model, axis=0) > _SOURCE * typical.reshape(self.basis.shape)
        return model, self.seen & ~wrong

    def _model(self, peaks: Array) -> Array:
        return np.tensordot(self.profile, _blurs(self.basis, peaks), 1).reshape(self.seen.shape)


def _curvature(basis: Basis, field: Array) -> Array:
    """Give ``[component, pixel]``: how far each pixel is above its neighbours."""
    rows = field.reshape(len(field), -1)
    return np.asarray(rows - rows[:, basis.sides].mean(axis=1))


def _peaks(basis: Basis, field: Array, seen: Array) -> tuple[Array, Array, Array]:
    """Give how far each peak is above its neighbours, by component and in all; and what is typical nearby."""
    rows = _curvature(basis, field)
    sizes = np.linalg.norm(rows, axis=0).clip(FAINTEST**2)
    logs = basis.local_mean(np.log(sizes).reshape(seen[:1].shape), seen[:1], width_of(basis, _AROUND))
    is_peak = (sizes >= sizes[basis.sides].max(axis=0)) & seen[0].ravel()
    return rows * is_peak, np.copysign(sizes, rows[0]) * is_peak, np.exp(logs).ravel()


def _blurs(basis: Basis, rows: Array) -> Array:
    """Spread ``[component, pixel]`` among neighbours, by each number of `_STEPS`."""
    steps = [rows]
    for _ in range(_STEPS[-1]):
        steps.append((steps[-1] + steps[-1][:, basis.sides].mean(axis=1)) / 2)
    return np.array(steps)[_STEPS]
