"""Brightness levels: the link from a latent field to the values, and what is matched level by level.

The optimiser moves a latent field that is about Gaussian. Each pixel's value is a rising function of
its latent value, so it stays in the target's range, and bright regions vary as much more as they do
in the target.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from scipy.special import ndtr, ndtri
from scipy.stats import variation
from torch import Tensor

from skyscat.arrays import Array
from skyscat.synthesis.maps import Maps
from skyscat.synthesis.optimiser import Loss, linear
from skyscat.synthesis.spaces import Space

_BINS = 48  # of the histogram: about a fifth of a deviation each
_KNOTS_PER_BIN = 4  # so that the link's corners add no small scales to a smooth field
_KNOTS = _BINS * _KNOTS_PER_BIN + 1
_BINS_PER_LEVEL = 2  # roughness is noisier than the histogram, and is averaged over wider levels
_LINK_WIDTH = 0.25  # latent deviations over which a link is smoothed
_OFFSET = 0.5  # of the way from the least value to the median: a link is smoothed in logarithms above it
_LEAST_PIXELS = 150  # at a level, for its roughness to count
_MARGIN = 0.25  # of a range, left on each side of it for what the small scales add
_RAREST = 0.005  # a smaller share of the pixels in a bin counts no more, or single pixels would
_SMOOTHEST = 1e-8  # keeps the logarithm of a flat level finite


@dataclass(frozen=True)
class Link:
    """A function that is straight between its `values` at evenly spaced latent `knots`."""

    knots: Array
    values: Array

    @classmethod
    def of_quantiles(cls, values: Array) -> "Link":
        """Give the link that takes a unit Gaussian to the distribution of `values`."""
        top = -ndtri(0.5 / max(len(values), 2))
        knots = np.linspace(-top, top, _KNOTS)
        quantiles = np.quantile(values, ndtr(knots), method="hazen")
        if not np.diff(
            quantiles[::_KNOTS_PER_BIN]
        ).all():  # values that many pixels share are kept as they are
            return cls(knots, quantiles)
        # The quantiles' chance kinks would add small scales. The histogram makes up for what is smoothed.
        lowest = quantiles[0] - _OFFSET * (np.median(quantiles) - quantiles[0])
        logs = np.pad(np.log(quantiles - lowest), _KNOTS - 1, "reflect", reflect_type="odd")
        smooth = gaussian_filter1d(logs, _LINK_WIDTH / (knots[1] - knots[0]))[_KNOTS - 1 : 1 - _KNOTS]
        return cls(knots, (lowest + np.exp(smooth)).clip(quantiles[0], quantiles[-1]))

    @classmethod
    def spanning(cls, values: Array) -> "Link":
        """Give an exponential if all `values` are positive, or else a line, that covers their range."""
        positive = values.min() > 0
        levels = np.log(values) if positive else values
        margin = _MARGIN * np.ptp(levels)
        knots = np.linspace(levels.min() - margin, levels.max() + margin, _KNOTS)
        return cls((knots - levels.mean()) / levels.std(), np.exp(knots) if positive else knots)

    def __call__(self, latent: Array) -> Array:
        """Give the values of a latent field."""
        return np.interp(latent, self.knots, self.values)

    def inverse(self, values: Array) -> Array:
        """Give the latent field. A value that many pixels share goes to the middle of its knots."""
        distinct, which = np.unique(self.values, return_inverse=True)
        return np.interp(values, distinct, np.bincount(which, self.knots) / np.bincount(which))

    def placed(self, latent: Tensor, bins: int) -> tuple[Tensor, Tensor]:
        """Cut the knots' range into equal `bins`. Gives the bin of each pixel, and how far through it is."""
        position = ((latent - self.knots[0]) * (bins / np.ptp(self.knots))).clamp(0, bins)
        below = position.detach().long().clamp(max=bins - 1)
        return below, position - below

    def standard(self, latent: Tensor, mean: float, deviation: float) -> Tensor:
        """Give the values, less `mean` and over `deviation`, with their gradient."""
        below, share = self.placed(latent, _KNOTS - 1)
        values = torch.from_numpy((self.values - mean) / deviation).float()
        return values[below] + share * values.diff()[below]


@dataclass(frozen=True)
class Coding:
    """The way from a latent field to the values of all its components, and back.

    A scalar goes through its link. Q and U are the latent values times a gain, and times the
    intensity if they go with one: their latent field is then a polarised fraction.

    Attributes
    ----------
    means, deviations, gains
        ``[component, 1, ...]``.
    links
        For each scalar component.
    intensities
        For each component of Q and U that goes with an intensity, the component of that.

    """

    means: Array
    deviations: Array
    gains: Array
    links: dict[int, Link]
    intensities: dict[int, int]

    @classmethod
    def of(cls, maps: Maps, links: dict[int, Link]) -> "Coding":
        """Give each Q and U the positive scalar that leaves them least concentrated, if any does."""
        intensities: dict[int, int] = {}
        fractions = maps.values.copy()
        for channel in maps.space.channels:
            seen = maps.seen[:, channel.start]
            usable = [i for i, link in links.items() if link.values[0] > 0 and maps.seen[:, i][seen].all()]
            if not (maps.space.spins[channel.start] and usable):
                continue
            squares = (maps.values[:, channel] ** 2).sum(axis=1)[seen]
            divisors = {i: maps.values[:, i].clip(links[i].values[0]) for i in usable}
            concentrations = {i: variation(squares / divisors[i][seen] ** 2) for i in usable}
            best = min(usable, key=concentrations.__getitem__)
            if concentrations[best] < variation(squares):
                intensities |= dict.fromkeys(range(channel.start, channel.stop), best)
                fractions[:, channel] /= divisors[best][:, None]
        gains = maps.with_values(fractions).deviations
        return cls(maps.means.mean(axis=0), maps.deviations, gains, links, intensities)

    def latent(self, field: Array) -> Array:
        """Give the latent form of a field in the target's units."""
        latent = field / self.gains
        for index, link in self.links.items():
            latent[index] = link.inverse(field[index])
        for index, intensity in self.intensities.items():
            latent[index] /= self.links[intensity](latent[intensity])
        return np.asarray(latent)

    def values(self, latent: Array) -> Array:
        """Undo `latent`."""
        field = latent * self.slopes(latent)
        for index, link in self.links.items():
            field[index] = link(latent[index])
        return np.asarray(field)

    def slopes(self, latent: Array) -> Array:
        """Give how fast each value changes with its own latent value."""
        slopes = np.broadcast_to(self.gains, latent.shape).copy()
        for index, link in self.links.items():
            slopes[index] = np.interp(latent[index], link.knots, np.gradient(link.values, link.knots))
        for index, intensity in self.intensities.items():
            slopes[index] *= self.links[intensity](latent[intensity])
        return slopes

    def standardised(self, maps: Maps) -> Maps:
        """Give maps in deviations from the mean."""
        return maps.with_values((maps.values - self.means) / self.deviations)

    def standard(self, latent: Tensor) -> Tensor:
        """Give the values of a latent field in deviations from the mean, with their gradient."""
        means, deviations, gains = (a.ravel().tolist() for a in (self.means, self.deviations, self.gains))
        rows = list(latent)
        for index, link in self.links.items():
            rows[index] = link.standard(rows[index], means[index], deviations[index])
        for index, intensity in self.intensities.items():
            brightness = rows[intensity] + means[intensity] / deviations[intensity]
            rows[index] = (
                rows[index] * brightness * (gains[index] * deviations[intensity] / deviations[index])
            )
        return torch.stack(rows)


class Levels:
    """Compares a latent scalar field with a target, level by level.

    The wavelets hardly see structure of a single pixel, and do not tell how bright a rough region is.
    So this compares the histograms, and the slope and curvature between neighbours at each level.
    """

    def __init__(self, link: Link, latent: Maps, component: int) -> None:
        self._link = link
        self._sides = torch.from_numpy(latent.space.sides)
        edges = torch.arange(_BINS + 1, dtype=torch.float64)
        self._merge = (1 - (edges[:, None] - edges[::_BINS_PER_LEVEL]).abs() / _BINS_PER_LEVEL).clamp(min=0)
        tallies = self._of_target(latent.space, latent.values[:, component], latent.weights[:, component])
        self._cumulative = self._distribution(tallies[0])
        self._counts, self._roughness = self._by_level(tallies[1])
        # These weights make the histogram's term the mean squared shift of a pixel's latent value.
        limits = link.knots[::_KNOTS_PER_BIN]
        spacing = limits[1] - limits[0]
        self._histogram_weights = torch.from_numpy(spacing**2 / np.diff(ndtr(limits)).clip(_RAREST))

    def __call__(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Give the distance between the histograms, and that between the roughnesses."""
        field = latent.reshape(-1)
        tallies = self._tallied(field, self._quantities(field))
        histogram = self._histogram_weights @ (self._distribution(tallies) - self._cumulative) ** 2
        counts, roughness = self._by_level(tallies)
        weights = (torch.minimum(counts, self._counts) - _LEAST_PIXELS).clamp(min=0).add(1).sqrt() - 1
        squares = ((roughness - self._roughness) ** 2).mean(dim=0)
        return histogram, weights @ squares / self._counts.sqrt().sum()

    def _of_target(self, space: Space, fields: Array, weights: Array) -> Tensor:
        """Tally all observed pixels, and then those whose neighbours are observed too."""
        tallies = []
        for field, weight in zip(
            fields.reshape(len(fields), -1), weights.reshape(len(fields), -1), strict=True
        ):
            inner = _inner(space, weight)
            values = torch.from_numpy(field)
            quantities = self._quantities(values)
            tallies.append([self._tallied(values, quantities * torch.from_numpy(w)) for w in (weight, inner)])
        return torch.from_numpy(np.mean(tallies, axis=0))

    def _quantities(self, field: Tensor) -> Tensor:
        """Give ``[4, pixel]``: ones, the squared slope, and the curvature's modulus and square."""
        steps = field.index_select(0, self._sides.ravel()).view(self._sides.shape) - field
        curvature = steps.mean(dim=0)
        return torch.stack(
            [torch.ones_like(field), steps.square().mean(dim=0), curvature.abs(), curvature**2]
        )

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

    def _distribution(self, tallies: Tensor) -> Tensor:
        return tallies[0].cumsum(0)[:-1] / tallies[0].sum()

    def _by_level(self, tallies: Tensor) -> tuple[Tensor, Tensor]:
        """Give the pixels at each level, and the logarithms of its three roughnesses as amplitudes."""
        sums = tallies @ self._merge
        amplitudes = torch.tensor([[0.5], [1.0], [0.5]]) * (sums[1:] / (sums[0] + 1) + _SMOOTHEST).log()
        return sums[0], amplitudes


def curvature_term(latent: Maps, channel: slice) -> Loss:
    """Compare the curvature of Q and U between neighbours, or ripples that no wavelet sees would grow."""
    space = latent.space
    sides = torch.from_numpy(space.sides)

    def roughness(field: Tensor, weights: Tensor) -> Tensor:
        rows = field[channel].flatten(1)
        squares = (rows[:, sides].mean(dim=1) - rows).square().sum(dim=0) + _SMOOTHEST
        return torch.stack([squares.sqrt() @ weights, (squares @ weights).sqrt()])

    def shares(weights: Array) -> Tensor:
        inner = _inner(space, weights.ravel()) * space.parallel
        return torch.from_numpy(inner / (inner.sum() or 1)).float()

    pairs = zip(latent.values, latent.weights[:, channel.start], strict=True)
    wanted = torch.stack([roughness(torch.from_numpy(v).float(), shares(w)) for v, w in pairs]).mean(dim=0)
    everywhere = shares(np.ones(space.size))
    if not wanted.all():
        return lambda field: torch.zeros(())
    return lambda field: (roughness(field, everywhere) / wanted).log().square().mean()


def _inner(space: Space, weights: Array) -> Array:
    """Keep the weights ``[pixel]`` of the pixels whose neighbours are all observed."""
    return np.asarray(weights * ((weights[space.sides] > 0) & space.adjacent).all(axis=0))
