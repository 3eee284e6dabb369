"""The way from a latent field to the values, and back.

The optimiser moves a latent field that is about Gaussian. Each pixel's value is a rising function of
its latent value, so it stays in the target's range, and bright regions vary as much more as they do
in the target. For Q and U that holds of their modulus P, or of P / I if they go with an intensity I.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from scipy.special import ndtr, ndtri
from scipy.stats import variation
from torch import Tensor

from skyscat.arrays import Array
from skyscat.maps.transforms import transformed
from skyscat.synthesis.maps import Maps

_KNOTS = 193  # so many that the link's corners add no small scales to a smooth field
_TIE = 4  # knots: a value that spans as many is shared by many pixels, and is kept as it is
_WIDER = 3.0  # each of a pixel's surroundings than the last, from one pixel to a good part of the field
_LINK_WIDTH = 0.25  # latent deviations over which a link is smoothed
_OFFSET = 0.5  # of the way from the least value to the median: a link is smoothed in logarithms above it
_MARGIN = 0.25  # of a range, left on each side of it for what the small scales add
_RIM = 1e-4  # of the knots' range: too little to show, and yet thousands of steps of single precision
_LEAST_MODULUS = 1e-6  # of a latent Q and U, whose direction is lost at zero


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
        if (exact := cls(knots, quantiles)).has_ties:
            return exact
        # The quantiles' chance kinks would add small scales. The histogram makes up for what is smoothed.
        lowest = quantiles[0] - _OFFSET * (np.median(quantiles) - quantiles[0])
        smooth = lowest + np.exp(_smoothed(np.log(quantiles - lowest), knots))
        return cls(knots, smooth.clip(quantiles[0], quantiles[-1]))

    @classmethod
    def of_moduli(cls, moduli: Array) -> "Link":
        """Give the link that takes the modulus of two unit Gaussians to the distribution of `moduli`."""
        knots = np.linspace(0, np.sqrt(2 * np.log(2 * len(moduli))), _KNOTS)
        quantiles = np.quantile(moduli, -np.expm1(-(knots**2) / 2), method="hazen")
        unit = moduli.mean()
        smooth = unit * np.sinh(_smoothed(np.arcsinh(np.r_[0, quantiles[1:]] / unit), knots))
        return cls(knots, np.r_[0, smooth[1:].clip(0, quantiles[-1])])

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

    @property
    def has_ties(self) -> bool:
        """Whether many pixels share some value."""
        return not np.diff(self.values[::_TIE]).all()

    def __call__(self, latent: Tensor) -> Tensor:
        """Give the values of a latent field, in its precision."""
        position = self.position(latent, len(self.knots) - 1)
        below = position.detach().long().clamp(max=len(self.knots) - 2)
        values = torch.from_numpy(self.values).to(latent.dtype)
        return values.take(below) + (position - below) * values.diff().take(below)

    def position(self, latent: Tensor, bins: int) -> Tensor:
        """Cut the knots' range into equal `bins`, and count how many lie below each latent value."""
        return ((latent - self.knots[0]) * (bins / np.ptp(self.knots))).clamp(0, bins)

    def unsaturated(self, latent: Array) -> Array:
        """Squeeze what lies beyond the knots to just inside them. A value that repeats passes for fill."""
        low, high = self.knots[0], self.knots[-1]
        rim = _RIM * (high - low)
        below, above = min(latent.min(), low) - rim, max(latent.max(), high) + rim
        return np.interp(latent, [below, low + rim, high - rim, above], [low, low + rim, high - rim, high])

    def inverse(self, values: Array) -> Array:
        """Give the latent field. A value that many pixels share goes to the middle of its knots."""
        distinct, which = np.unique(self.values, return_inverse=True)
        return np.interp(values, distinct, np.bincount(which, self.knots) / np.bincount(which))

    def untied(self, values: Array, guide: Array) -> Array:
        """Do as `inverse`, but spread a shared value over its knots in the order of a `guide`."""
        scores = ndtri((np.lexsort((guide, values)).argsort() + 0.5) / len(values))
        lowest = np.interp(-values, -self.values[::-1], self.knots[::-1])
        return np.asarray(scores.clip(lowest, np.interp(values, self.values, self.knots)))


def _smoothed(values: Array, knots: Array) -> Array:
    """Smooth values at the knots, and keep those at both ends."""
    padded = np.pad(values, _KNOTS - 1, "reflect", reflect_type="odd")
    return np.asarray(gaussian_filter1d(padded, _LINK_WIDTH / (knots[1] - knots[0]))[_KNOTS - 1 : 1 - _KNOTS])


class Intensity(NamedTuple):
    """The scalar that multiplies some Q and U."""

    component: int
    link: Link


@dataclass(frozen=True, eq=False)
class Gaussianiser:
    """The way from a latent field to the values of all its components, and back."""

    spins: tuple[int, ...]
    links: dict[int, Link]  # by each channel's first component: that of a scalar, or of the modulus
    intensities: dict[int, Intensity]  # by the component of each Q that has one

    @classmethod
    def of(cls, maps: Maps, scalars: dict[int, Link]) -> "Gaussianiser":
        """Give each Q and U the positive scalar that leaves them least concentrated, if any does."""
        links = dict(scalars)
        intensities = {}
        for channel in maps.basis.polarisations:
            seen = maps.seen[:, channel.start]
            moduli = np.linalg.norm(maps.values[:, channel], axis=1)[seen]
            ratios: dict[int | None, Array] = {None: moduli}
            for index, link in scalars.items():
                if link.positive and (both := maps.seen[:, index][seen]).any():
                    ratios[index] = moduli[both] / maps.values[:, index][seen][both]
            best = min(ratios, key=lambda index: variation(ratios[index] ** 2))
            if best is not None:
                intensities[channel.start] = Intensity(best, scalars[best])
            links[channel.start] = Link.of_moduli(ratios[best])
        return cls(maps.basis.spins, dict(sorted(links.items())), intensities)

    def standardised(self, maps: Maps, transform: str | None = None) -> "Gaussianiser":
        """Give the way to deviations from the mean of some maps, after a transform of each scalar."""
        links, intensities = {}, {}
        for index, link in self.links.items():
            if not self.spins[index]:
                observed = np.sort(maps.observed(index))
                wanted = transformed(observed, transform)
                values = np.interp(link.values, observed, wanted) if transform else link.values
                links[index] = Link(link.knots, (values - wanted.mean()) / wanted.std())
                continue
            deviation = maps.deviations[index].item()
            if index in self.intensities:  # each factor must be in the range of single precision
                component, own = self.intensities[index]
                intensities[index] = Intensity(component, Link(own.knots, own.values / own.values.max()))
                deviation /= own.values.max()
            links[index] = Link(link.knots, link.values / deviation)
        return Gaussianiser(self.spins, links, intensities)

    def level(self, latent: Tensor, index: int) -> Tensor:
        """Give what goes through the link of one channel: its latent value, or their modulus."""
        if not self.spins[index]:
            return latent[index]
        return (latent[index].square() + latent[index + 1].square() + _LEAST_MODULUS**2).sqrt()

    def __call__(self, latent: Tensor) -> Tensor:
        """Give the values of a latent field, with their gradient."""
        rows = []
        for index, link in self.links.items():
            level = self.level(latent, index)
            if not self.spins[index]:
                rows.append(link(level)[None])
                continue
            gain = link(level) / level
            if intensity := self.intensities.get(index):
                gain = gain * intensity.link(latent[intensity.component])
            rows.append(gain * latent[index : index + 2])
        return torch.cat(rows)

    def values(self, latent: Array) -> Array:
        """Give the values of a latent array, in double precision."""
        return self(torch.from_numpy(latent.astype(float))).numpy()

    def latent(self, field: Array) -> Array:
        """Undo `values`."""
        latent = np.empty(field.shape)
        for index, link in self.links.items():
            if not self.spins[index]:
                latent[index] = link.inverse(field[index])
                continue
            modulus = np.hypot(*field[index : index + 2])
            intensity = self.intensities.get(index)
            factor = field[intensity.component].clip(intensity.link.values[0]) if intensity else 1
            level = link.inverse(modulus / factor)
            latent[index : index + 2] = field[index : index + 2] * (level / np.where(modulus > 0, modulus, 1))
        return latent

    def latents(self, maps: Maps, flat: Array) -> Maps:
        """Give the latent form of maps. Pixels of one value, as zeros are, rise with their surroundings.

        As a plateau with a cliff around it they would lend the field power that its values lack. Only
        those of `flat` regions stay so, far from any other value.
        """
        basis, latents = maps.basis, np.array([self.latent(field) for field in maps.values])
        widths = _WIDER ** np.arange(max(math.log(basis.size, _WIDER) / basis.dimensions - 1, 1))
        for index in (index for index in basis.scalars if self.links[index].has_ties):
            for values, latent, seen in zip(maps.values, latents, maps.seen[:, index], strict=True):
                around = np.sum([basis.local_mean(latent[[index]], seen[None], w)[0] for w in widths], 0)
                spread = self.links[index].untied(values[index][seen], around[seen])
                latent[index][seen] = np.where(flat[index][seen], latent[index][seen], spread)
        return maps.with_values(latents)

    def slopes(self, latent: Array) -> Array:
        """Give how fast each value changes with its own latent value. Q and U share theirs."""
        slopes = np.empty(latent.shape)
        for index, link in self.links.items():
            level = self.level(torch.from_numpy(latent), index).numpy()
            slope = np.interp(level, link.knots, np.gradient(link.values, link.knots))
            if intensity := self.intensities.get(index):
                slope *= intensity.link(torch.from_numpy(latent[intensity.component])).numpy()
            slopes[index : index + 1 + bool(self.spins[index])] = slope
        return slopes
