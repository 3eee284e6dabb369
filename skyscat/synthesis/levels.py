"""The parts of a loss that compare single pixels and their neighbours, at each level of brightness.

The wavelets hardly see structure of a single pixel, and do not tell how bright a rough region is.
"""

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from skyscat.arrays import Array
from skyscat.synthesis.bases import Basis
from skyscat.synthesis.gaussianising import Link
from skyscat.synthesis.maps import Maps
from skyscat.synthesis.optimiser import Loss, linear

_BINS = 48  # of the histogram: about a fifth of a deviation each
_BINS_PER_LEVEL = 2  # roughness is noisier than the histogram, and is averaged over wider levels
_SPARSE_LEVEL = 150  # pixels at a level, up to which its roughness is too noisy to count
_RAREST = 0.005  # a smaller share of the pixels in a bin counts no more, or single pixels would
_SMOOTHEST = 1e-8  # keeps the logarithm of a flat level finite
_ROUNDED = 1e-4  # added under a root, whose slope would have no bound at zero
_DEGREES = torch.tensor([2, 1, 1, 2, 2, 1, 1])  # to which each roughness raises the field's amplitude
_OPPOSITES = [0, 1, 2, 4, 3, 6, 5]  # of each roughness: that of the pits for that of the peaks, or itself
_BLEND = 0.1  # of its opposite, added to each: a bright level may have no pits, and they no logarithm


class Levels:
    """Compares the histogram of a latent scalar field with a target's, and its roughness at each level."""

    def __init__(self, link: Link, latent: Maps, component: int) -> None:
        self._link = link
        self._sides = torch.from_numpy(latent.basis.sides)
        edges = torch.arange(_BINS + 1, dtype=torch.float64)
        distances = (edges[:, None] - edges[::_BINS_PER_LEVEL]).abs()
        self._edges_to_levels = (1 - distances / _BINS_PER_LEVEL).clamp(min=0)

        observed, inner = [], []
        for values, weights in zip(latent.values[:, component], latent.weights[:, component], strict=True):
            field = torch.from_numpy(values.ravel())
            observed.append(self._tallied(field, torch.tensor(weights.reshape(1, -1))))
            usable = torch.from_numpy(_inner(latent.basis, weights.ravel()))
            inner.append(self._tallied(field, self._quantities(field) * usable))
        self._cumulative = _cumulative(torch.stack(observed).mean(dim=0))
        self._counts, self._roughness = self._by_level(torch.stack(inner).mean(dim=0))

        # These weights make the histogram's term the mean squared shift of a pixel's latent value.
        limits, spacing = np.linspace(link.knots[0], link.knots[-1], _BINS + 1, retstep=True)
        self._histogram_weights = torch.from_numpy(spacing**2 / np.diff(ndtr(limits)).clip(_RAREST))

    def __call__(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Give the distance between the histograms, and that between the roughnesses."""
        field = latent.reshape(-1)
        tallies = self._tallied(field, self._quantities(field))
        histogram = self._histogram_weights @ (_cumulative(tallies) - self._cumulative) ** 2
        counts, roughness = self._by_level(tallies)
        spare = (torch.minimum(counts, self._counts) - _SPARSE_LEVEL).clamp(min=0)
        weights = ((spare + 1).sqrt() - 1) / self._counts.sqrt().sum()
        return histogram, weights @ ((roughness - self._roughness) ** 2).mean(dim=0)

    def _quantities(self, field: Tensor) -> Tensor:
        """Give ``[8, pixel]``: ones, and seven measures of roughness.

        Peaks and pits are told apart, since dust has more peaks. Their products with the slope put
        them where the field is steep: anywhere else they would look like grain.
        """
        steps = field.index_select(0, self._sides.ravel()).view(self._sides.shape) - field
        ahead, behind = steps.chunk(2)
        slope = ((ahead - behind).square().sum(dim=0) + _SMOOTHEST).sqrt()
        curvature = steps.mean(dim=0)
        pit = curvature.relu()
        peak = pit - curvature
        alone = [steps.square().mean(dim=0), slope, pit + peak, pit.square(), peak.square()]
        joint = [(slope * part + _ROUNDED).sqrt() for part in (pit, peak)]
        return torch.stack([torch.ones_like(field), *alone, *joint])

    def _tallied(self, field: Tensor, quantities: Tensor) -> Tensor:
        """Give ``[quantity, edge]``: sums in which each pixel is shared between the edges of its bin."""
        below, share = self._link.placed(field, _BINS)
        index = below.numpy()

        def summed(rows: Array) -> Array:
            return np.array([np.bincount(index, row, _BINS) for row in rows])

        def spread(sums: Array) -> Array:
            return sums.astype(np.float32).take(index, axis=1)

        whole = linear(quantities, summed, spread)
        upper = linear(quantities * share, summed, spread)
        return torch.nn.functional.pad(whole - upper, (0, 1)) + torch.nn.functional.pad(upper, (1, 0))

    def _by_level(self, tallies: Tensor) -> tuple[Tensor, Tensor]:
        """Give the pixels at each level, and the logarithms of its roughnesses as amplitudes."""
        sums = tallies @ self._edges_to_levels
        counts, means = sums[0], sums[1:] / (sums[0] + 1)
        return counts, (means + _BLEND * means[_OPPOSITES] + _SMOOTHEST).log() / _DEGREES[:, None]


def _cumulative(tallies: Tensor) -> Tensor:
    """Give the share of the pixels below the middle of each bin."""
    return tallies[0].cumsum(0)[:-1] / tallies[0].sum()


def curvature_term(latent: Maps, channel: slice) -> Loss:
    """Compare the curvature of Q and U between neighbours, or ripples that no wavelet sees would grow."""
    basis = latent.basis
    sides = torch.from_numpy(basis.sides)

    def roughness(field: Tensor, weights: Tensor) -> Tensor:
        rows = field[channel].flatten(1)
        squares = (rows[:, sides].mean(dim=1) - rows).square().sum(dim=0) + _SMOOTHEST
        return torch.stack([squares.sqrt() @ weights, (squares @ weights).sqrt()])

    def shares(weights: Array) -> Tensor:
        inner = _inner(basis, weights.ravel()) * basis.parallel
        return torch.from_numpy(inner / (inner.sum() or 1)).float()

    pairs = zip(latent.values, latent.weights[:, channel.start], strict=True)
    wanted = torch.stack([roughness(torch.from_numpy(v).float(), shares(w)) for v, w in pairs]).mean(dim=0)
    everywhere = shares(np.ones(basis.size))
    if not wanted.all():
        return lambda field: torch.zeros(())
    return lambda field: (roughness(field, everywhere) / wanted).log().square().mean()


def _inner(basis: Basis, weights: Array) -> Array:
    """Keep the weights ``[pixel]`` of the pixels whose neighbours are all observed."""
    return np.asarray(weights * (weights[basis.sides] > 0).all(axis=0))
