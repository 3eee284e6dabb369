"""The stages of a synthesis that adds small scales to a template."""

import dataclasses
import functools

import numpy as np
import scipy.sparse.linalg
import torch
from torch import Tensor

from skyscat.arrays import Array, linear
from skyscat.synthesis.bases import Basis
from skyscat.synthesis.gaussianising import Gaussianiser, Link
from skyscat.synthesis.maps import Maps, changed
from skyscat.synthesis.optimiser import Loss, Preconditioner
from skyscat.synthesis.regions import Regions
from skyscat.synthesis.stages import Matching, SampleVariance, Stage, View
from skyscat.synthesis.terms import Scattering, Term, by_region

_TEMPLATE = 3.0  # its weight in the loss: about the least that holds it against the other terms
_SPREAD = 0.5  # of a template's pixel: wide enough that a correction has no steps, and still invertible
_CORRECTIONS = 4  # of the averages, through the link: each leaves about a tenth of the error
_ROUGHLY = 0.05  # the tolerance of each such correction
_MOST_STEPS = 20  # of conjugate gradients, each a smoothing; `finished` removes whatever they leave
_CLOSELY = 0.002  # that of an interpolation which is not corrected again


class TemplateStage(Stage):
    """A stage whose field must average down to a template. Only the finer scales are fitted.

    If the target and the template are positive, the latent field is the logarithm, so the small
    scales are in proportion to the template's brightness.
    """

    _histogram_weight = 0.0  # the template sets the histogram

    def __init__(self, maps: Maps, regions: Regions, matching: Matching, template: Maps) -> None:
        self._template = template
        self._ratio = maps.basis.ratio(template.basis)
        finer = round(np.log2(self._ratio)) + matching.scat.settings().doubled
        scat = changed(matching.scat, scales=min(matching.scat.scales or finer, finer))
        super().__init__(_at_level_of(template, maps), regions, dataclasses.replace(matching, scat=scat))

    def _gaussianiser(self) -> Gaussianiser:
        target, template = self._target, self._template
        both = {i: np.r_[target.observed(i), template.observed(i)] for i in self.basis.scalars}
        return Gaussianiser.of(target, {i: Link.spanning(values) for i, values in both.items()})

    def _field_terms(self) -> dict[View, list[Term]]:
        # The template shows a little at the finer scales too. Its share takes the place of the target's own.
        scat, regions, weights = self._matching.scat, self._regions, self._latent.weights
        added = by_region(scat, regions, self._smooth(self._template))
        removed = by_region(scat, regions, self._smooth(self._target.averaged(self._template.basis)), weights)
        target = by_region(scat, regions, self._latent.values, weights) + added - removed
        return {torch.clone: [Scattering(target, regions, scat, self._matching.compression)]}

    def loss(self, variance: SampleVariance | None) -> Loss:
        """Add the departure from the template to the terms."""
        terms, departure = super().loss(variance), self._template_term()
        return lambda latent: terms(latent) + departure(latent)

    def _smooth(self, coarse: Maps) -> Array:
        """Interpolate the latent form of coarse maps."""
        smooth = []
        for field, seen in zip(coarse.values, coarse.seen, strict=True):
            filled = coarse.basis.inpainted(self.gaussianiser.latent(field), seen)
            smooth.append(_interpolated(self.basis, coarse.basis, filled, _CLOSELY))
        return np.array(smooth)

    def _template_term(self) -> Loss:
        """Compare a field's averages with the template, in units of the small scales that are added."""
        basis, coarse = self.basis, self._template.basis
        standard = self.gaussianiser.standardised(self._target)
        latent = self.gaussianiser.latent(self._template.values[0])
        added = self._latent.values[0] - basis.repeated(self._latent.averaged(coarse).values[0], coarse)
        local_step = self._latent.with_values(added).deviations * self.gaussianiser.slopes(latent)
        weights = torch.from_numpy(self._target.deviations / local_step)
        wanted = torch.from_numpy(standard.values(latent))

        def transpose(slopes: Array) -> Array:
            return basis.repeated(slopes, coarse) * (coarse.size / basis.size)

        def loss(moved: Tensor) -> Tensor:
            found = linear(standard(moved), lambda field: basis.averaged(field, coarse), transpose)
            return _TEMPLATE * (weights * (found - wanted)).square().mean()

        return loss

    def _shaped(self, field: Array, coarse: Maps | None) -> Array:
        """Add Gaussian small scales to the template, or to what a coarser stage has made of it."""
        return self._corrected(super()._shaped(field, coarse or self._template))

    def preconditioner(self, latent: Array) -> Preconditioner:
        """Move the template's own scales no more than the finest of them."""
        return Preconditioner.following(self.basis, self.spectra, above=np.pi / self._ratio)

    def finished(self, latent: Array) -> Array:
        """Correct the averages smoothly, and then what little is left pixel by pixel."""
        field = self.gaussianiser.values(self._corrected(latent))
        coarse = self._template.basis
        template = self._template.values[0]
        found = self.basis.averaged(field, coarse)
        finished = field + self.basis.repeated(template - found, coarse)
        for index in self.basis.scalars:
            if self.gaussianiser.links[index].positive:
                finished[index] = field[index] * self.basis.resized(template[index] / found[index])
        # What is left of Q and U goes to P / I, or P would pass I in a block's faint pixels.
        for q, (index, _) in self.gaussianiser.intensities.items():
            lacking = self.basis.repeated((template - found) / found[index], coarse)
            finished[q : q + 2] = field[q : q + 2] + field[index] * lacking[q : q + 2]
        return np.asarray(finished)

    def _corrected(self, latent: Array) -> Array:
        """Add a smooth field, after which the values average down to the template."""
        coarse, wanted = self._template.basis, self.gaussianiser.latent(self._template.values[0])
        spread = functools.partial(_interpolated, self.basis, coarse, tolerance=_ROUGHLY)
        return self._restored(latent, coarse, wanted, spread, _CORRECTIONS)


def _interpolated(basis: Basis, coarse: Basis, averages: Array, tolerance: float) -> Array:
    """Give a field without steps that has these averages, to a relative `tolerance`."""

    def spread(amounts: Array) -> Array:
        return basis.spread(amounts.reshape(averages.shape), coarse, _SPREAD)

    operator = scipy.sparse.linalg.LinearOperator(
        (averages.size,) * 2, lambda amounts: basis.averaged(spread(amounts), coarse).ravel(), dtype=float
    )
    return spread(scipy.sparse.linalg.cg(operator, averages.ravel(), rtol=tolerance, maxiter=_MOST_STEPS)[0])


def _at_level_of(template: Maps, maps: Maps) -> Maps:
    """Scale positive maps, and shift any others, to the template's brightness where they have data.

    Q and U follow the intensity that they go with, so that P / I stays as it is.
    """
    coarse = maps.averaged(template.basis)
    values = maps.values.copy()
    links = {index: Link.spanning(maps.observed(index)) for index in maps.basis.scalars}
    intensities = Gaussianiser.of(maps, links).intensities
    for index in maps.basis.scalars:
        own = coarse.observed(index)
        wanted = coarse.with_values(template.values).observed(index)
        if min(maps.observed(index).min(), template.observed(index).min()) > 0:
            qs = [q for q, intensity in intensities.items() if intensity.component == index]
            values[:, [index, *qs, *(q + 1 for q in qs)]] *= np.exp(np.log(wanted / own).mean())
        else:
            values[:, index] += (wanted - own).mean()
    return maps.with_values(values)
