"""What a synthesis minimises at one resolution, and where it starts."""

import contextlib

import numpy as np
import scipy.sparse.linalg
import torch
from torch import Tensor

from skyscat.arrays import Array
from skyscat.covariance.scatcov import ScatCov
from skyscat.errors import InputError
from skyscat.synthesis.distance import FEW_PIXELS, Compression, Distance
from skyscat.synthesis.levels import Coding, Levels, Link, curvature_term
from skyscat.synthesis.maps import Maps, changed, measured
from skyscat.synthesis.optimiser import Loss, Moves, linear, minimised
from skyscat.synthesis.spaces import Space, Sphere
from skyscat.synthesis.terms import scattering_term, spectrum_term

# Weights in the loss. Each is about the least that holds its statistic against the others' pull.
_HISTOGRAM = 10.0
_ROUGHNESS = 3.0
_MOMENTS = 0.1
_HEAVY_TAILED = 0.3  # the least, for the coefficients of values that are far from Gaussian
_TEMPLATE = 3.0

_GAUSSIAN_ENOUGH = 0.9  # the correlation of values and latent field above which they say the same
_HANDOVER = (1.6, 3.0)  # radians per coarse pixel, over which new waves take over; a sharp cut would ring
_FAINTEST = 1e-4  # local power, over the mean: below it the transforms' own errors show
_ENVELOPE_WIDTH = 2.0  # coarse pixels over which the strength of the small scales is averaged
_GAIN_WIDTH = 1.5  # pixels over which a move's gain is smoothed, so that it leaves no mark
_RIM = 1e-4  # the weight of observed pixels while holes are fitted: the wavelets must see across the edges
_SPREAD = 0.5  # of a template's pixel: wide enough that a correction has no steps, and still invertible
_CORRECTIONS = 4  # of the averages, through the link: each leaves about a tenth of the error


class Stage:
    """The statistics of a target at one resolution, as a loss on a latent field.

    The loss compares scattering covariances and spectra, and the `Levels` of each scalar.
    """

    def __init__(self, maps: Maps, scat: ScatCov, compression: Compression) -> None:
        self.space = maps.space
        self._scat = scat
        self._compression = compression
        if not (maps.deviations > 1e-14 * abs(maps.means).max(axis=0)).all():
            raise InputError("the target is constant")
        # Maps that differ in their means would pool to a wider histogram than any of them has.
        self._target = maps.with_values(maps.values - maps.means + maps.means.mean(axis=0))
        self.coding = Coding.of(
            self._target, {index: self._link(maps, index) for index in self.space.scalars}
        )
        self._latent = maps.with_values(
            np.array([self.coding.latent(field) for field in self._target.values])
        )
        self._levels = {index: Levels(link, self._latent, index) for index, link in self.coding.links.items()}
        self.spectra = self._latent.rough_spectra()
        polarised = [channel for channel in self.space.channels if self.space.spins[channel.start]]
        self._curvatures = [curvature_term(self._latent, channel) for channel in polarised]
        self._on_values, self._on_latent = self._terms()

    def _link(self, maps: Maps, index: int) -> Link:
        return Link.of_quantiles(self._target.observed(index).clip(maps.observed(index).min()))

    def _terms(self) -> tuple[list[Loss], list[Loss]]:
        """Give the terms of the loss that take the standard values, and those that take the latent field."""
        standard = self.coding.standardised(self._target)
        on_values: list[Loss] = [
            self._moments,
        ]
        if isinstance(self.space, Sphere):
            with contextlib.suppress(InputError):  # too few pixels for a spectrum
                on_values.append(spectrum_term(standard))

        def term(maps: Maps, weight: float = 1.0) -> Loss:
            return scattering_term(
                maps.coefficients(self._scat), self.space, self._scat, self._compression, weight
            )

        components = range(len(self.space.spins))
        likeness = min(np.corrcoef(standard.observed(i), self._latent.observed(i))[0, 1] for i in components)
        if likeness > _GAUSSIAN_ENOUGH:
            return [*on_values, term(standard)], []
        # A few bright pixels make up the values' coefficients, so the latent ones look after the rest.
        return [*on_values, term(standard, max(likeness, _HEAVY_TAILED))], [term(self._latent)]

    def _moments(self, standard: Tensor) -> Tensor:
        scalars = standard[self.space.scalars].flatten(1)
        return _MOMENTS * (scalars.mean(dim=1) ** 2 + (scalars.square().mean(dim=1).sqrt() - 1) ** 2).sum()

    def loss(self, latent: Tensor) -> Tensor:
        """Measure how far a latent field is from the target."""
        standard = self.coding.standard(latent)
        terms = [term(standard) for term in self._on_values] + [term(latent) for term in self._on_latent]
        terms += [_ROUGHNESS * term(latent) for term in self._curvatures]
        return torch.stack(terms + self._level_terms(latent)).sum()

    def _level_terms(self, latent: Tensor) -> list[Tensor]:
        pairs = [levels(latent[index]) for index, levels in self._levels.items()]
        return [_HISTOGRAM * histogram + _ROUGHNESS * roughness for histogram, roughness in pairs]

    def start(self, random: np.random.Generator, coarse: Maps | None) -> Array:
        """Draw a Gaussian latent field, whose large scales are those of a coarser map if one is given."""
        field = self.space.gaussian(self.spectra, random)
        if coarse is None:
            return field
        # Ridges settle along the lines of a coarse grid, so a sky is turned away from them.
        return self._refined(field, coarse, random.uniform(0, 2 * np.pi))

    def _refined(self, field: Array, coarse: Maps, angle: float) -> Array:
        """Give a field the large scales of a coarser map, and small scales strong where those are."""
        ratio = self.space.ratio(coarse.space)
        lower = self.space.up_to(_HANDOVER[1] / ratio)
        wavenumbers = (lower.wavenumbers * ratio).clip(max=_HANDOVER[1])
        handover = np.interp(wavenumbers, _HANDOVER, (0, np.pi / 2))
        # Averaging down and repeating the pixels have each damped the waves by a pixel's window.
        window = np.sinc(wavenumbers / (2 * np.pi)) ** 2
        repeated = self.space.repeated(self.coding.latent(coarse.values[0]), coarse.space)
        large = lower.turned(lower.fitted(repeated) / window, angle)
        drawn = lower.fitted(field)
        small = field - lower.synthesised(drawn * (1 - np.sin(handover)))

        axes = tuple(range(1, field.ndim))

        def log_power(waves: Array) -> Array:
            """Give the local power in the coarse map's finest octave, with that of Q and U together."""
            octave = lower.synthesised(waves * np.sin(np.pi * (wavenumbers / _HANDOVER[1]) ** 2) ** 2)
            power = self.space.local_mean(self.space.shared(octave**2), True, _ENVELOPE_WIDTH * ratio)
            power /= power.mean(axis=axes, keepdims=True).clip(np.finfo(np.float32).tiny)
            return np.asarray(np.log(power.clip(_FAINTEST)))

        # Even a Gaussian field's local power varies by chance. Only what exceeds that is passed on.
        found = log_power(large)
        chance = log_power(drawn).var(axis=axes, keepdims=True)
        power = np.exp(found * (1 - chance / np.maximum(found.var(axis=axes, keepdims=True), chance + 1e-9)))
        small *= np.sqrt(power / power.mean(axis=axes, keepdims=True))
        return np.asarray(lower.synthesised(large * np.cos(handover)) + small)

    def moves(self, latent: Array) -> Moves:
        """Move a pixel less where the link is steep, or the brightest few would set the pace of all."""
        slopes = self.coding.slopes(self.space.blurred(latent, _GAIN_WIDTH)) / self.coding.deviations
        gain = ((1 + slopes**2) ** -0.25).astype(np.float32)
        return Moves.following(self.space, self.spectra)._replace(gain=torch.from_numpy(gain))

    def fitted_in_holes(self, latent: Array, holes: Array, iterations: int) -> Array:
        """Give the `holes` by themselves the target's texture, at the scales that have room in them."""
        counts = holes.any(axis=0).mean() * self._scat.settings_on(self.space.grid).pixel_counts
        if not (scales := np.count_nonzero(counts >= FEW_PIXELS)):
            return latent
        scat = changed(self._scat, scales=scales)
        # Where brightness varies widely, a hole's texture must go with that of its surroundings.
        target = self._latent if self._on_latent else self.coding.standardised(self._target)
        distance = Distance(target.coefficients(scat), self._compression)
        weights = np.where(holes, 1, _RIM)

        def loss(field: Tensor) -> Tensor:
            field = field if self._on_latent else self.coding.standard(field)
            return distance(measured(scat, self.space, field, weights))

        moves = Moves.following(self.space, self.spectra)._replace(gain=torch.from_numpy(holes))
        return minimised(loss, latent, moves, iterations)[0]

    def finished(self, latent: Array) -> Array:
        """Give the field that the optimiser has found, in the target's units."""
        return self.coding.values(latent)


class TemplateStage(Stage):
    """A stage whose field must average down to a template. Only the finer scales are fitted.

    If the target and the template are positive, the latent field is the logarithm, so the small
    scales are in proportion to the template's brightness.
    """

    def __init__(self, maps: Maps, scat: ScatCov, compression: Compression, template: Maps) -> None:
        self._template = template
        self._ratio = maps.space.ratio(template.space)
        finer = round(np.log2(self._ratio)) + scat.settings().doubled
        scat = changed(scat, scales=min(scat.scales or finer, finer))
        super().__init__(_at_level_of(template, maps), scat, compression)

    def _link(self, maps: Maps, index: int) -> Link:
        return Link.spanning(np.r_[self._target.observed(index), self._template.observed(index)])

    def _terms(self) -> tuple[list[Loss], list[Loss]]:
        # The template shows a little at the finer scales too. Its share takes the place of the target's own.
        own = self._target.averaged(self._template.space)
        shares = [self._smooth(self._template), self._latent.with_values(self._smooth(own).values)]
        added, removed = (share.coefficients(self._scat) for share in shares)
        target = self._latent.coefficients(self._scat) + added - removed
        return [self._template_term()], [scattering_term(target, self.space, self._scat, self._compression)]

    def _smooth(self, coarse: Maps) -> Maps:
        """Interpolate the latent form of coarse maps."""
        pairs = zip(coarse.values, coarse.seen, strict=True)
        filled = [coarse.space.filled(self.coding.latent(field), seen) for field, seen in pairs]
        return Maps.full(
            self.space, np.array([_smooth_with_averages(self.space, coarse.space, f, 0.002) for f in filled])
        )

    def _template_term(self) -> Loss:
        """Compare a field's averages with the template, in units of the small scales that are added."""
        space, coarse = self.space, self._template.space
        template = self._template.values[0]
        latent = self.coding.latent(template)
        added = self._latent.values[0] - space.repeated(self._latent.averaged(coarse).values[0], coarse)
        step = self._latent.with_values(added).deviations
        local_step = step * self.coding.slopes(latent)
        weights = torch.from_numpy(self.coding.deviations / local_step)
        wanted = torch.from_numpy((template - self.coding.means) / self.coding.deviations)

        def loss(standard: Tensor) -> Tensor:
            share = coarse.size / space.size
            found = linear(
                standard, lambda x: space.averaged(x, coarse), lambda x: share * space.repeated(x, coarse)
            )
            return _TEMPLATE * (weights * (found - wanted)).square().mean()

        return loss

    def _level_terms(self, latent: Tensor) -> list[Tensor]:
        return [_ROUGHNESS * levels(latent[index])[1] for index, levels in self._levels.items()]

    def start(self, random: np.random.Generator, coarse: Maps | None) -> Array:
        """Add Gaussian small scales to the template, or to what a coarser stage has made of it."""
        field = self.space.gaussian(self.spectra, random)
        return self._corrected(self._refined(field, coarse or self._template, 0.0))

    def moves(self, latent: Array) -> Moves:
        """Move the template's own scales no more than the finest of them."""
        return Moves.following(self.space, self.spectra, above=np.pi / self._ratio)

    def finished(self, latent: Array) -> Array:
        """Correct the averages smoothly, and then what little is left pixel by pixel."""
        field = self.coding.values(self._corrected(latent))
        coarse, template = self._template.space, self._template.values[0]
        found = self.space.averaged(field, coarse)
        finished = field + self.space.repeated(template - found, coarse)
        for index, link in self.coding.links.items():
            if link.values[0] > 0:
                finished[index] = field[index] * self.space.resized(template[index] / found[index])
        return np.asarray(finished)

    def _corrected(self, latent: Array) -> Array:
        """Add a smooth field, after which the values average down to the template."""
        coarse = self._template.space
        wanted = self.coding.latent(self._template.values[0])
        for _ in range(_CORRECTIONS):
            found = self.coding.latent(self.space.averaged(self.coding.values(latent), coarse))
            latent = latent + _smooth_with_averages(self.space, coarse, wanted - found, 0.05)
        return latent


def _smooth_with_averages(space: Space, coarse: Space, averages: Array, tolerance: float) -> Array:
    """Give a field without steps that has these averages, to a relative `tolerance`."""

    def spread(amounts: Array) -> Array:
        repeated = space.repeated(amounts.reshape(averages.shape), coarse)
        return space.blurred(repeated, _SPREAD * space.ratio(coarse))

    operator = scipy.sparse.linalg.LinearOperator(
        (averages.size,) * 2, lambda amounts: space.averaged(spread(amounts), coarse).ravel(), dtype=float
    )
    return spread(scipy.sparse.linalg.cg(operator, averages.ravel(), rtol=tolerance, maxiter=20)[0])


def _at_level_of(template: Maps, maps: Maps) -> Maps:
    """Scale positive maps, and shift any others, to the template's brightness where they have data."""
    coarse = maps.averaged(template.space)
    values = maps.values.copy()
    for index in maps.space.scalars:
        own = coarse.observed(index)
        wanted = coarse.with_values(template.values).observed(index)
        if min(maps.observed(index).min(), template.observed(index).min()) > 0:
            values[:, index] *= np.exp(np.log(wanted / own).mean())
        else:
            values[:, index] += (wanted - own).mean()
    return maps.with_values(values)
