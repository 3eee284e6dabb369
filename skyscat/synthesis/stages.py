"""What a synthesis minimises at one resolution, and where it starts."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.scattering.scatcov import ScatCov
from skyscat.synthesis.bases import Basis
from skyscat.synthesis.distance import Compression
from skyscat.synthesis.gaussianising import Gaussianiser, Link
from skyscat.synthesis.maps import Maps, changed
from skyscat.synthesis.optimiser import Loss, Preconditioner
from skyscat.synthesis.regions import Regions
from skyscat.synthesis.terms import BINS, HISTOGRAM, Levels, Scattering, Spectra, Term, by_region

View = Callable[[Tensor], Tensor]  # gives the form of a latent field that some terms take

_GAUSSIAN_ENOUGH = 0.9  # the correlation of values and latent field above which they say the same
_HEAVY_TAILED = 0.3  # the weight of the coefficients of other values, which would stiffen the loss
# Radians per coarse pixel, between which new waves take over. A sharp cut would ring.
_HANDOVER_START, _HANDOVER_END = 1.6, 3.0
_RESTORATIONS = 2  # of the large scales; each costs a smoothing, and the optimiser does the rest
_FAINTEST = 1e-4  # local power, over the mean: below it the transforms' own errors show
_ENVELOPE_WIDTH = 2.0  # coarse pixels over which the strength of the small scales is averaged
_FLAT = 1e-6  # of the field's deviation: a region with less varies only by rounding
_UNBOUNDED = 1e6  # deviations that a user's loss may move a value, which is still exact to 1e-10 of one
_TINY = np.finfo(np.float32).tiny
_GAIN_WIDTH = 1.5  # pixels over which a move's gain is smoothed, so that it leaves no mark


@dataclass(frozen=True)
class Matching:
    """Which scattering covariances are matched, and of which `transform` of the scalars."""

    scat: ScatCov
    compression: Compression
    transform: str | None

    def lowered(self, halvings: int) -> "Matching":
        """Give the descriptor that reaches the same largest scale from a coarser grid."""
        scales = self.scat.scales and max(self.scat.scales - halvings, 1)
        return dataclasses.replace(self, scat=changed(self.scat, scales=scales))


class SampleVariance(NamedTuple):
    """What sets the statistics of one realisation apart from the mean of its n targets.

    They move towards each target by a Gaussian factor in `mixture`, which gives them (n - 1) / n of the
    targets' variance. The other 1 / n comes from the difference of two `draws`, which are unfitted fields.
    """

    mixture: Array
    draws: Maps


class Stage:
    """The statistics of a target at one resolution, as a loss on a latent field."""

    _histogram_weight = HISTOGRAM

    def __init__(self, maps: Maps, regions: Regions, matching: Matching) -> None:
        if maps.constant:
            raise InputError("the target is constant")
        self.basis = maps.basis
        self._target = maps = _at_one_level(maps, regions)
        self._regions = regions
        self._matching = matching
        self.gaussianiser = self._gaussianiser()
        self._deviations = self._local_deviations(maps)
        self._latent = self.latents(maps)
        self._trend = regions.trend(self._latent)
        clouds = self._latent.with_values(self._latent.values - self._trend)
        self._strength = self._local_deviations(clouds) / clouds.deviations
        self.spectra = clouds.rough_spectra()
        self._terms = self._all_terms()

    def _gaussianiser(self) -> Gaussianiser:
        links = {index: Link.of_quantiles(self._target.observed(index)) for index in self.basis.scalars}
        return Gaussianiser.of(self._target, links)

    def _all_terms(self) -> dict[View, list[Term]]:
        terms = self._field_terms()
        for index in self.gaussianiser.links:
            terms[functools.partial(self._level, index)] = [self._levels(index)]
        return terms

    def _field_terms(self) -> dict[View, list[Term]]:
        """Give the spectra of the values, and the scattering covariances of their transform."""
        terms: dict[View, list[Term]] = {}
        for transform in dict.fromkeys([None, self._matching.transform]):
            view = self.gaussianiser.standardised(self._target, transform)
            maps = self._latent.with_values(np.array([*map(view.values, self._latent.values)]))
            terms[view] = [Spectra(maps, self._regions)]
        scalars = self.basis.scalars
        likeness = [np.corrcoef(maps.observed(i), self._latent.observed(i))[0, 1] for i in scalars]
        if min(likeness, default=1) > _GAUSSIAN_ENOUGH:
            terms[view].append(self._scattering(maps))
            return terms
        # A few bright pixels make up the values' coefficients, so the latent ones look after the rest.
        terms[view].append(self._scattering(maps, _HEAVY_TAILED))
        return terms | {lambda latent: latent[scalars]: [self._scattering(self._latent.only_scalars())]}

    def _scattering(self, maps: Maps, weight: float = 1.0) -> Scattering:
        regions = dataclasses.replace(self._regions, basis=maps.basis)
        c = by_region(self._matching.scat, regions, maps.values, maps.weights)
        return Scattering(c, regions, self._matching.scat, self._matching.compression, weight)

    def _level(self, index: int, latent: Tensor) -> Tensor:
        return self.gaussianiser.links[index].position(self.gaussianiser.level(latent, index), BINS)

    def _levels(self, index: int) -> Levels:
        levels = np.array([self._level(index, field) for field in torch.from_numpy(self._latent.values)])
        maps = Maps(self.basis, levels[:, None], self._latent.weights[:, [index]])
        return Levels(maps, self._regions, self._histogram_weight)

    def _local_deviations(self, maps: Maps) -> Array:
        """Give each pixel the deviation of some maps in its regions."""
        squares = (maps.values - self._regions.trend(maps)) ** 2
        return np.sqrt(self.basis.shared(self._regions.mean(squares, maps.weights))).clip(_TINY)

    def loss(self, variance: SampleVariance | None) -> Loss:
        """Give the sum of all terms, for one realisation."""
        wanted = {term: term.mean for terms in self._terms.values() for term in terms}
        wanted = self._varied(variance) if variance else wanted

        def loss(latent: Tensor) -> Tensor:
            total = torch.zeros(())
            for view, terms in self._terms.items():
                field = view(latent)
                total = sum((term.misfit(field, wanted[term]) for term in terms), total)
            return total

        return loss

    def _varied(self, variance: SampleVariance) -> dict[Term, Tensor]:
        """Give the statistics of each term, with their sample variance."""
        mixture = torch.from_numpy(variance.mixture - variance.mixture.mean())
        draws = self.latents(variance.draws.averaged(self.basis)).values
        wanted = {}
        for view, terms in self._terms.items():
            first, second = map(view, torch.from_numpy(draws).float())
            for term in terms:
                between_targets = torch.tensordot(mixture, term.targets, 1)
                between_draws = (term(first) - term(second)) / math.sqrt(2)
                departure = (between_targets + between_draws) / math.sqrt(len(mixture))
                wanted[term] = term.targets.mean(dim=0) + departure
        return wanted

    def sample_variance(self, random: np.random.Generator) -> SampleVariance:
        """Draw the sample variance of one realisation."""
        first, second = (self.basis.gaussian(self.spectra, random) for _ in range(2))
        if self._regions.settled:
            large = self.basis.up_to(self.basis.band_wavenumbers[: self._regions.settled][-1])
            second += large.synthesised(large.fitted(first - second))
        draws = np.array([self.gaussianiser.values(self._shaped(field, None)) for field in (first, second)])
        mixture = random.standard_normal(len(self._target.values))
        return SampleVariance(mixture, Maps.full(self.basis, draws))

    def start(self, random: np.random.Generator, coarse: Maps | None) -> Array:
        """Draw a Gaussian latent field, whose large scales are those of a coarser map if one is given."""
        return self._shaped(self.basis.gaussian(self.spectra, random), coarse)

    def _shaped(self, field: Array, coarse: Maps | None) -> Array:
        if coarse is None:
            return self._with_trend(field * self._strength)
        large = self.latents(coarse).values[0]
        clouds = large - self.basis.averaged(self._trend, coarse.basis)  # a coast would ring
        field = self._with_trend(_with_large_scales(self.basis, field, coarse.basis, clouds))
        spread = functools.partial(self.basis.spread, coarse=coarse.basis, width=1)
        return self._restored(field, coarse.basis, large, spread, _RESTORATIONS)

    def _restored(
        self, latent: Array, coarse: Basis, wanted: Array, spread: Callable[[Array], Array], rounds: int
    ) -> Array:
        """Bring a field's averages back to those whose latent form is `wanted`.

        Through a curved link, new scales add to the old. What is lacking is `spread` without steps.
        """
        for _ in range(rounds):
            found = self.basis.averaged(self.gaussianiser.values(latent), coarse)
            latent = latent + spread(wanted - self.latents(Maps.full(coarse, found[None])).values[0])
        return latent

    def _with_trend(self, field: Array) -> Array:
        """Give a field the target's trend, and keep a coast's pixels from starting on its wrong side."""
        field = field - self._regions.trend(Maps.full(self.basis, field[None])) + self._trend
        for index in self.basis.scalars if len(self._regions) > 1 else ():
            field[index] = field[index].clip(*self._regions.range(self._latent, index))
        return np.asarray(field)

    def preconditioner(self, latent: Array) -> Preconditioner:
        """Move a pixel less where the link is steep, or the brightest few would set the pace of all."""
        slopes = self.gaussianiser.slopes(self.basis.blurred(latent, _GAIN_WIDTH))
        gain = 1 / np.hypot(1, slopes / self._deviations)
        return Preconditioner.following(self.basis, self.spectra).scaled(gain)

    def latents(self, maps: Maps) -> Maps:
        """Give the latent form of maps in the target's units, at this resolution or a coarser one."""
        flat = maps.basis.resized(self._deviations) < _FLAT * self._target.deviations
        return self.gaussianiser.latents(maps, flat)

    def finished(self, latent: Array) -> Array:
        """Give the field that the optimiser has found, in the target's units."""
        return self.gaussianiser.values(latent)


class OwnLoss(Stage):
    """A stage without terms, for a user's loss. Its links are lines, which pass the target's range."""

    def _gaussianiser(self) -> Gaussianiser:
        means, deviations = self._target.means.mean(axis=0).ravel(), self._target.deviations.ravel()
        links = {}
        for index in (channel.start for channel in self.basis.channels):
            knots = np.array([0 if self.basis.spins[index] else -_UNBOUNDED, _UNBOUNDED])
            links[index] = Link(knots, means[index] + deviations[index] * knots)
        return Gaussianiser(self.basis.spins, links, {})

    def _all_terms(self) -> dict[View, list[Term]]:
        return {}


def _at_one_level(maps: Maps, regions: Regions) -> Maps:
    """Give maps one mean, or they would pool to a wider histogram than any has. P / I must stay as it is."""
    # Under different masks, maps can be compared only region by region.
    levels = maps.with_values(maps.values - regions.mean(maps.values, maps.weights)).means
    values = maps.values + (levels.mean(axis=0) - levels)
    for index in maps.basis.scalars:
        if (least := maps.observed(index).min()) >= 0:
            kept = maps.values[:, index] if maps.basis.polarisations else values[:, index]
            values[:, index] = kept.clip(least)
    return maps.with_values(values)


def _with_large_scales(basis: Basis, field: Array, coarse: Basis, coarse_field: Array) -> Array:
    """Give a field the large scales of a coarser one, and make its small scales strong where those are."""
    ratio = basis.ratio(coarse)
    lower = basis.up_to(_HANDOVER_END / ratio)
    wavenumbers = (lower.wavenumbers * ratio).clip(max=_HANDOVER_END)
    handover = np.interp(wavenumbers, (_HANDOVER_START, _HANDOVER_END), (0, np.pi / 2))
    # Averaging down and repeating the pixels have each damped the waves by a pixel's window.
    window = np.sinc(wavenumbers / (2 * np.pi)) ** 2
    large = lower.fitted(basis.repeated(coarse_field, coarse)) / window
    drawn = lower.fitted(field)
    small = field - lower.synthesised(drawn * (1 - np.sin(handover)))
    axes = tuple(range(1, field.ndim))

    def log_power(waves: Array) -> Array:
        """Give the local power in the coarse grid's finest octave, with that of Q and U together."""
        octave = lower.synthesised(waves * np.sin(np.pi * (wavenumbers / _HANDOVER_END) ** 2) ** 2)
        power = basis.local_mean(basis.shared(octave**2), True, _ENVELOPE_WIDTH * ratio)
        power /= power.mean(axis=axes, keepdims=True).clip(_TINY)
        return np.asarray(np.log(power.clip(_FAINTEST)))

    # Even a Gaussian field's local power varies by chance. Only what exceeds that is passed on.
    found = log_power(large)
    chance = log_power(drawn).var(axis=axes, keepdims=True)
    real_share = 1 - chance / np.maximum(found.var(axis=axes, keepdims=True), chance + _TINY)
    power = np.exp(real_share * found)
    small *= np.sqrt(power / power.mean(axis=axes, keepdims=True))
    return np.asarray(lower.synthesised(large * np.cos(handover)) + small)
