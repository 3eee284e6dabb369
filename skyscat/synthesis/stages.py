"""What a synthesis minimises at one resolution, and where it starts."""

import numpy as np
import torch
from torch import Tensor

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.scattering.scatcov import ScatCov
from skyscat.synthesis.bases import Basis
from skyscat.synthesis.distance import Compression
from skyscat.synthesis.gaussianising import Gaussianiser, Link
from skyscat.synthesis.levels import Levels, curvature_term
from skyscat.synthesis.maps import Maps
from skyscat.synthesis.optimiser import Loss, Moves
from skyscat.synthesis.plane import outline
from skyscat.synthesis.terms import scattering_term, spectrum_terms

# Weights in the loss. Each is about the least that holds its statistic against the others' pull.
_ROUGHNESS = {12 * 32**2: 2.0, 12 * 128**2: 30.0}  # by the grid's pixels, since few do not measure it well
_HISTOGRAM = 10.0
_CURVATURE = 3.0  # of Q and U
_MOMENTS = 0.1
_HEAVY_TAILED = 0.3  # the least, for the coefficients of values that are far from Gaussian

_GAUSSIAN_ENOUGH = 0.9  # the correlation of values and latent field above which they say the same
# Radians per coarse pixel, between which new waves take over. A sharp cut would ring.
_HANDOVER_START, _HANDOVER_END = 1.6, 3.0
_FAINTEST = 1e-4  # local power, over the mean: below it the transforms' own errors show
_ENVELOPE_WIDTH = 2.0  # coarse pixels over which the strength of the small scales is averaged
_TINY = np.finfo(np.float32).tiny
_GAIN_WIDTH = 1.5  # pixels over which a move's gain is smoothed, so that it leaves no mark


class Stage:
    """The statistics of a target at one resolution, as a loss on a latent field.

    The loss compares scattering covariances and spectra, and the `Levels` of each scalar. If the
    `pole` of a Galactic plane is given, the field starts with that plane.
    """

    _histogram_weight = _HISTOGRAM

    def __init__(
        self, maps: Maps, scat: ScatCov, compression: Compression, pole: Array | None = None
    ) -> None:
        if maps.constant:
            raise InputError("the target is constant")
        self.basis = maps.basis
        self._scat = scat
        self._compression = compression
        self._pole = pole
        # Maps that differ in their means would pool to a wider histogram than any of them has.
        self._target = maps.with_values(maps.values - maps.means + maps.means.mean(axis=0))
        links = {index: self._link(maps, index) for index in self.basis.scalars}
        self.gaussianiser = Gaussianiser.of(self._target, links)
        self._latent = maps.with_values(np.array([self.latent(field) for field in self._target.values]))
        self.spectra = self._latent.rough_spectra()
        self._levels = {index: Levels(link, self._latent, index) for index, link in links.items()}
        self._roughness_weight = float(np.interp(self.basis.size, [*_ROUGHNESS], [*_ROUGHNESS.values()]))
        self._curvatures = [curvature_term(self._latent, channel) for channel in self.basis.polarisations]
        self._on_values, self._on_latent = self._terms()

    def _link(self, maps: Maps, index: int) -> Link:
        return Link.of_quantiles(self._target.observed(index).clip(maps.observed(index).min()))

    def _terms(self) -> tuple[list[Loss], list[Loss]]:
        """Give the terms of the loss that take the standard values, and those that take the latent field."""
        standard = self._target.standardised()
        on_values = [self._moments, *spectrum_terms(standard)]

        def term(maps: Maps, weight: float = 1.0) -> Loss:
            return scattering_term(
                maps.coefficients(self._scat), self.basis, self._scat, self._compression, weight
            )

        components = range(len(self.basis.spins))
        likeness = min(np.corrcoef(standard.observed(i), self._latent.observed(i))[0, 1] for i in components)
        if likeness > _GAUSSIAN_ENOUGH:
            return [*on_values, term(standard)], []
        # A few bright pixels make up the values' coefficients, so the latent ones look after the rest.
        return [*on_values, term(standard, max(likeness, _HEAVY_TAILED))], [term(self._latent)]

    def _moments(self, standard: Tensor) -> Tensor:
        scalars = standard[self.basis.scalars].flatten(1)
        return _MOMENTS * (scalars.mean(dim=1) ** 2 + (scalars.square().mean(dim=1).sqrt() - 1) ** 2).sum()

    def loss(self, latent: Tensor) -> Tensor:
        """Measure how far a latent field is from the target."""
        standard = self.gaussianiser.standard(latent)
        terms = [term(standard) for term in self._on_values] + [term(latent) for term in self._on_latent]
        terms += [_CURVATURE * term(latent) for term in self._curvatures]
        for index, levels in self._levels.items():
            histogram, roughness = levels(latent[index])
            terms.append(self._histogram_weight * histogram + self._roughness_weight * roughness)
        return torch.stack(terms).sum()

    def start(self, random: np.random.Generator, coarse: Maps | None) -> Array:
        """Draw a Gaussian latent field, whose large scales are those of a coarser map if one is given."""
        if self._pole is None:
            return self._drawn(self.spectra, random, coarse)
        plane = outline(self._latent, self._pole)
        off_plane = self._latent.with_values(self._latent.values - plane)
        field = self._drawn(off_plane.rough_spectra(), random, coarse)
        return np.asarray(field - outline(Maps.full(self.basis, field[None]), self._pole) + plane)

    def _drawn(self, spectra: Array, random: np.random.Generator, coarse: Maps | None) -> Array:
        field = self.basis.gaussian(spectra, random)
        if coarse is None:
            return field
        return _with_large_scales(self.basis, field, coarse.basis, self.latent(coarse.values[0]))

    def moves(self, latent: Array) -> Moves:
        """Move a pixel less where the link is steep, or the brightest few would set the pace of all."""
        slopes = (
            self.gaussianiser.slopes(self.basis.blurred(latent, _GAIN_WIDTH)) / self.gaussianiser.deviations
        )
        # A steep pixel's latent value moves as slope^-1/2 and its value as slope^1/2: the loss has both.
        return Moves.following(self.basis, self.spectra).scaled((1 + slopes**2) ** -0.25)

    def latent(self, field: Array) -> Array:
        """Give the latent form of a field in the target's units."""
        return self.gaussianiser.latent(field)

    def finished(self, latent: Array) -> Array:
        """Give the field that the optimiser has found, in the target's units."""
        return self.gaussianiser.values(latent)


class OwnLoss:
    """A user's loss on the values, in place of a `Stage`. Its latent field is the standardised one."""

    def __init__(self, maps: Maps, loss: Loss) -> None:
        if maps.constant:
            raise InputError("the target is constant")
        self.basis = maps.basis
        self.spectra = maps.standardised().rough_spectra()
        self._means, self._deviations = maps.means.mean(axis=0), maps.deviations
        self._loss = loss

    def loss(self, latent: Tensor) -> Tensor:
        """Give the user's loss."""
        return self._loss(torch.from_numpy(self._means) + torch.from_numpy(self._deviations) * latent)

    def moves(self, latent: Array) -> Moves:
        """Move all pixels alike."""
        return Moves.following(self.basis, self.spectra)

    def latent(self, field: Array) -> Array:
        """Give the latent form of a field in the target's units."""
        return np.asarray((field - self._means) / self._deviations)

    def finished(self, latent: Array) -> Array:
        """Undo `latent`."""
        return np.asarray(self._means + self._deviations * latent)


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
