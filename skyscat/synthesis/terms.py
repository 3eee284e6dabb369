"""The terms of the loss. Each compares some statistics of a field with a target's, region by region.

The statistics are logarithms and ratios, so the fluctuations of one field can be added to those of another.
"""
# ruff: noqa: D102  (`__call__` is that of `Term`)

import abc
import functools
import math

import numpy as np
import torch
from torch import Tensor

from skyscat.arrays import Array, linear
from skyscat.scattering.scatcov import ScatCov
from skyscat.sphere.spectra import tapered
from skyscat.synthesis import levels
from skyscat.synthesis.bases import Harmonics
from skyscat.synthesis.distance import ISOTROPIC, Compression, Measured, entries, entry_weights
from skyscat.synthesis.maps import Maps, changed, field_of
from skyscat.synthesis.regions import Regions

# Weights beside those of `Scattering`. They were chosen by trial, on dust and HI.
_SPECTRA, _MOMENTS, HISTOGRAM = 3.0, 0.1, 700.0
_ROUGHNESS = {12 * 32**2: 2.0, 12 * 128**2: 30.0}  # by the grid's pixels, since few do not measure it well

_COARSEST_PIXELS = 30  # that a region has at its last scale: a few wavelets
_FEWEST_WAVES = 3  # for each region, in a band that is matched: a match of fewer would copy the target
_BINS_PER_OCTAVE = 48  # shared by the regions: a narrow one could match fine bins only by drawing stripes
_NOISY_WAVES = 30  # a band of fewer is known to no better than a quarter, and counts less
_FAINTEST = 1e-4  # of the strongest octave's variance: what a beam has damped further counts less
_TINY = 1e-30  # keeps the logarithm of a flat region finite

BINS = 48  # of a histogram: about a fifth of a deviation each
_BINS_PER_LEVEL = 2  # roughness is noisier than the histogram, and is averaged over wider levels
_SPARSE_LEVEL = 100  # pixels at a level, below which its roughness is too noisy to count much
_RAREST = 0.005  # a smaller share of the pixels in a bin counts no more, or single pixels would
_BLEND = 0.1  # of its opposite, added to each roughness: a bright level may have no pits


class Term(abc.ABC):
    """Some statistics ``[region, entry]``: of each of the `targets`, of their `mean`, and their `weights`."""

    targets: Tensor
    mean: Tensor
    weights: Tensor

    @abc.abstractmethod
    def __call__(self, field: Tensor) -> Tensor:
        """Give the statistics of a field ``[component, *shape]`` that has no gaps."""

    def misfit(self, field: Tensor, wanted: Tensor) -> Tensor:
        """Sum the weighted squares by which a field's statistics differ from those `wanted`."""
        of_regions = (self.weights * (self(field) - wanted).square()).sum(dim=-1)
        return of_regions.log1p().sum()  # or a region that lacks one bright source would drown all others


class Scattering(Term):
    """The power at each scale, and the scattering covariances in units of it, like `c` ``[map, region]``."""

    def __init__(
        self, c: Measured, regions: Regions, scat: ScatCov, compression: Compression, weight: float = 1.0
    ) -> None:
        self._measured = functools.partial(by_region, scat, regions)
        self._compression = compression
        if compression in ISOTROPIC:  # left free, the orientations would drift apart, and draw the meridians
            c, self._compression = c.iso_mean(repeat=True), None
        self.targets = torch.from_numpy(entries(c, None, self._compression))
        mean = c.mean()
        self.mean = torch.from_numpy(entries(mean, None, self._compression))
        self.weights = torch.from_numpy(entry_weights(mean, None, self._compression, weight))

    def __call__(self, field: Tensor) -> Tensor:
        return entries(self._measured(field), None, self._compression)


def by_region(
    scat: ScatCov, regions: Regions, fields: Array | Tensor, weights: Array | None = None
) -> Measured:
    """Give the coefficients ``[..., region]`` of fields ``[..., component, *shape]``, from one transform."""
    basis = regions.basis
    if not scat.scales and (len(regions) > 1 or basis.grid.pixels is not None):
        # The default scales go on to the size of a whole field. Those that do not fit only cost time.
        halvings = math.log2(basis.size / len(regions) / _COARSEST_PIXELS) / basis.dimensions
        fitting = max(math.floor(halvings), 0) + 1
        scat = changed(scat, scales=min(fitting, scat.settings_on(basis.grid).scales))
    weights = None if weights is None or weights.min() == 1 else weights
    return scat.measure(field_of(basis, fields, weights), labels=regions.labels)


class Spectra(Term):
    """The mean and the variance, the power in each bin of waves, and the correlations of the components.

    A field is seen through the same windows as the `targets`: each region's share of what they all observe.
    So a mask leaks power alike in both, and needs no correction. The last region is the sum of all.
    """

    def __init__(self, targets: Maps, regions: Regions) -> None:
        self._basis = basis = targets.basis
        observed = targets.weights.min(axis=0)
        if isinstance(basis, Harmonics) and observed.any(axis=1).all():
            observed = np.array([tapered(weights) for weights in observed])
        self._windows = torch.from_numpy(regions.shares[:, None] * observed.astype(np.float32))
        self._areas = _with_sum(self._windows.flatten(2).sum(-1).double()).clamp(min=_TINY)
        self._has_mean = torch.from_numpy(basis.has_mean)
        self.pairs = np.triu_indices(len(basis.spins))
        fewest = min(_FEWEST_WAVES * len(regions), basis.counts[1:].max())
        used = 1 + np.flatnonzero(basis.counts[1:] >= fewest)
        steps = np.round(np.log2(basis.band_wavenumbers[used]) * _BINS_PER_OCTAVE / len(regions))
        members = np.zeros((len(basis.counts), len(np.unique(steps))))
        members[used] = steps[:, None] == np.unique(steps)
        self._to_bins = members / (basis.counts @ members)
        self.wavenumbers = basis.counts * basis.band_wavenumbers @ self._to_bins

        found = [self._moments(torch.from_numpy(values).float()) for values in targets.values]
        means, variances, spectra = (torch.stack(each).mean(0) for each in zip(*found, strict=True))
        octaves = torch.from_numpy(basis.counts * basis.band_wavenumbers**basis.dimensions @ self._to_bins)
        strongest = (spectra[:, np.equal(*self.pairs)] * octaves).amax(dim=-1, keepdim=True)
        self._floor = _FAINTEST * strongest / octaves + _TINY
        self._deviations = (variances + _TINY).sqrt()
        self.targets = torch.stack([self._described(*each) for each in found])
        self.mean = self._described(means, variances, spectra)
        # Each octave counts as the root of its wavenumber, since finer ones are better measured.
        by_band = np.gradient(np.sqrt(basis.band_wavenumbers)) * basis.counts / (basis.counts + _NOISY_WAVES)
        by_bin = np.tile(by_band @ members, len(self.pairs[0]))
        by_entry = torch.from_numpy(np.r_[np.full(2 * len(basis.spins), _MOMENTS), _SPECTRA * by_bin])
        areas = self._areas.amin(dim=1, keepdim=True) * (variances.amin(dim=1, keepdim=True) > 0)
        self.weights = by_entry * (areas / (areas[:-1].max() + _TINY)).sqrt().clamp(max=1)

    def __call__(self, field: Tensor) -> Tensor:
        return self._described(*self._moments(field))

    def powers(self, field: Tensor) -> Tensor:
        """Give the spectra ``[region, pair, bin]`` in the field's units."""
        return self._moments(field)[2]

    def _moments(self, field: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Give the means and the variances ``[region, component]``, and spectra ``[region, pair, bin]``."""
        sums, squares, spectra, total = [], [], [], torch.zeros(())
        for window, area in zip(self._windows, self._areas[:-1], strict=True):
            sums.append((field * window).flatten(1).sum(1) * self._has_mean)
            seen = (field - (sums[-1] / area).float().reshape(-1, *[1] * len(self._basis.shape))) * window
            squares.append(seen.flatten(1).square().sum(1))
            waves = linear(seen, self._basis.analysed, self._basis.synthesised)
            spectra.append(self._products(waves))
            total = total + waves
        means, variances = (_with_sum(torch.stack(each)) / self._areas for each in (sums, squares))
        return means, variances, torch.stack([*spectra, self._products(total)])

    def _products(self, waves: Tensor) -> Tensor:
        bands, to_bins = self._basis.bands, self._to_bins
        return linear(
            torch.stack([waves[a] * waves[b] for a, b in zip(*self.pairs, strict=True)]),
            lambda products: np.array([np.bincount(bands, row) for row in products]) @ to_bins,
            lambda slopes: (slopes @ to_bins.T).astype(np.float32).take(bands, axis=-1),
        )

    def _described(self, means: Tensor, variances: Tensor, spectra: Tensor) -> Tensor:
        first, second = self.pairs
        own = first == second
        powers = spectra[:, own] + self._floor
        correlations = (spectra / (powers[:, first] * powers[:, second]).sqrt())[:, ~own]
        parts = means / self._deviations, (variances + _TINY).log(), powers.log(), correlations
        return torch.cat([part.flatten(1) for part in parts], dim=1)


def _with_sum(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows.sum(0, keepdim=True)])


class Levels(Term):
    """The histogram of one field, and its roughness at each level. Values run from 0 to `BINS`."""

    def __init__(self, targets: Maps, regions: Regions, histogram: float) -> None:
        self._sides = targets.basis.sides
        self._labels = regions.shares.argmax(axis=0).ravel()
        self._shape = len(regions), BINS + 1
        edges = torch.arange(BINS + 1, dtype=torch.float64)
        self._to_levels = (1 - (edges[::_BINS_PER_LEVEL, None] - edges).abs() / _BINS_PER_LEVEL).clamp(min=0)

        values, weights = (a.reshape(len(a), -1) for a in (targets.values, targets.weights))
        beside_sky = np.array([own * (own[self._sides] > 0).all(axis=0) for own in weights])
        observed, inner = (self._of_targets(values, each) for each in (weights, beside_sky))
        self.targets = torch.stack([*map(self._described, observed, inner)])
        self.mean = self._described(observed.mean(0), inner.mean(0))

        counts = observed.mean(0)[..., 0]
        areas = counts.sum(1, keepdim=True)
        # These weights make the histogram's part the mean squared shift of a pixel, in ranges of the values.
        shares = ((counts[:, 1:] + counts[:, :-1]) / 2 / (areas + _TINY)).clamp(min=_RAREST)
        of_histogram = (areas / areas.max()).sqrt() / shares / BINS**2
        at_level = inner.mean(0)[..., 0] @ self._to_levels.T
        of_level = at_level.sqrt() * at_level / (at_level + _SPARSE_LEVEL)
        of_level /= at_level.sqrt().sum(1).max() + _TINY
        roughness = float(np.interp(targets.basis.size, [*_ROUGHNESS], [*_ROUGHNESS.values()]))
        of_roughness = roughness * of_level.repeat_interleave(len(levels.DEGREES), 1) / len(levels.DEGREES)
        self.weights = torch.cat([histogram * of_histogram, of_roughness], 1)

    def __call__(self, field: Tensor) -> Tensor:
        tallies = self._tallied(field.reshape(-1), np.ones(field.numel(), np.float32))
        return self._described(tallies, tallies)

    def _of_targets(self, values: Array, weights: Array) -> Tensor:
        """Tally each target. What its mask hides more of a region than another's is made up from them all."""
        tallies = torch.stack([*map(self._tallied, torch.from_numpy(values), weights)])
        areas = tallies[..., :1].sum(2, keepdim=True)
        return tallies + (areas.amax(0) - areas) * tallies.sum(0) / (areas.sum(0) + _TINY)

    def _tallied(self, values: Tensor, weights: Array) -> Tensor:
        return levels.tallies(values, self._sides, self._labels, weights, self._shape)

    def _described(self, observed: Tensor, inner: Tensor) -> Tensor:
        """Give the share of the pixels below the middle of each bin, and the logarithms of amplitudes."""
        counts = observed[..., 0]
        cumulative = counts.cumsum(1)[:, :-1] / (counts.sum(1, keepdim=True) + _TINY)
        sums = self._to_levels @ inner
        overall = sums.sum(1, keepdim=True)
        sums = sums + (overall + 1e-6) / (overall[..., :1] + 1)  # one usual pixel, for a level that has none
        means = sums[..., 1:] / sums[..., :1]
        roughness = (means + _BLEND * means[..., levels.OPPOSITES]).log() / torch.tensor(levels.DEGREES)
        return torch.cat([cumulative, roughness.flatten(1)], 1)
