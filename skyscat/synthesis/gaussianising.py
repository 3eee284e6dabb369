"""The way from a latent field to the values, and back.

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

_KNOTS = 193  # so many that the link's corners add no small scales to a smooth field
_TIE = 4  # knots: a value that spans as many is shared by many pixels, and is kept as it is
_LINK_WIDTH = 0.25  # latent deviations over which a link is smoothed
_OFFSET = 0.5  # of the way from the least value to the median: a link is smoothed in logarithms above it
_MARGIN = 0.25  # of a range, left on each side of it for what the small scales add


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
        if not np.diff(quantiles[::_TIE]).all():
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

    @property
    def positive(self) -> bool:
        """Whether all the values are."""
        return bool(self.values[0] > 0)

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
class Gaussianiser:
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
    def of(cls, maps: Maps, links: dict[int, Link]) -> "Gaussianiser":
        """Give each Q and U the positive scalar that leaves them least concentrated, if any does."""
        positive = {
            index: maps.values[:, index].clip(link.values[0])
            for index, link in links.items()
            if link.positive
        }
        intensities: dict[int, int] = {}
        fractions = maps.values.copy()
        for channel in maps.basis.polarisations:
            seen = maps.seen[:, channel.start]
            squares = (maps.values[:, channel] ** 2).sum(axis=1)[seen]
            usable = [index for index in positive if maps.seen[:, index][seen].all()]
            concentrations = {index: variation(squares / positive[index][seen] ** 2) for index in usable}
            best = min(usable, key=concentrations.__getitem__, default=None)
            if best is not None and concentrations[best] < variation(squares):
                intensities[channel.start] = intensities[channel.start + 1] = best
                fractions[:, channel] /= positive[best][:, None]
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

    def standard(self, latent: Tensor) -> Tensor:
        """Give the values of a latent field in deviations from the mean, with their gradient."""
        means, deviations, gains = (a.ravel().tolist() for a in (self.means, self.deviations, self.gains))
        rows = list(latent)
        for index, link in self.links.items():
            rows[index] = link.standard(rows[index], means[index], deviations[index])
        for index, intensity in self.intensities.items():
            brightness = rows[intensity] + means[intensity] / deviations[intensity]
            gain = gains[index] * deviations[intensity] / deviations[index]
            rows[index] = gain * brightness * rows[index]
        return torch.stack(rows)
