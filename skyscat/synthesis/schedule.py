"""The way to one realisation: its stages from coarse to fine, and what they do about the target's holes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.synthesis.bases import Basis
from skyscat.synthesis.maps import Maps
from skyscat.synthesis.optimiser import Fit, Loss, Report, minimised
from skyscat.synthesis.regions import Regions
from skyscat.synthesis.stages import Matching, Stage
from skyscat.synthesis.template import TemplateStage

_COARSEST_OBSERVED = {1: 60, 2: 1500}  # pixels, on a line and on a surface: half the sky at nside 16
_COARSEST_SIDE = 20  # pixels of an image: the means leave out its borders
_MOST_STAGES = 8  # each costs time however small it is, and a long series would have many
_ITERATIONS = {12 * 64**2: 80, 12 * 256**2: 10}  # by pixels: coarser stages do most of a fine grid's work


def halved_stages(target: Maps, regions: Regions, matching: Matching) -> list[Stage]:
    """Halve the target's resolution again and again. Gives the coarsest stage first."""
    stages = [Stage(target, regions, matching)]
    for halvings in range(1, _MOST_STAGES):
        basis = stages[0].basis.halved()
        observed = basis.size * target.seen.mean()
        if min(basis.shape) < _COARSEST_SIDE or observed < _COARSEST_OBSERVED[basis.dimensions]:
            break
        lowered = matching.lowered(halvings)
        try:
            stages.insert(0, Stage(target.averaged(basis), regions.averaged(basis), lowered))
        except InputError:  # too little sky, no power or too many scales, at this resolution
            break
    return stages


def template_stages(target: Maps, regions: Regions, matching: Matching, template: Maps) -> list[Stage]:
    """Give a stage for each doubling of the template's resolution."""
    bases = [target.basis]
    while bases[-1].size > template.basis.size and bases[-1].ratio(bases[-1].halved()) == 2:
        bases.append(bases[-1].halved())
    if len(bases) < 2 or bases.pop() != template.basis:
        raise InputError("the template must be coarser than the target, by a factor of 2, 4, 8...")
    return [
        TemplateStage(target.averaged(basis), regions.averaged(basis), matching.lowered(halvings), template)
        for halvings, basis in reversed(list(enumerate(bases)))
    ]


def usual_iterations(basis: Basis) -> float:
    """Count the iterations that a grid is worth at the full resolution."""
    sizes, iterations = np.log2([*_ITERATIONS.items()]).T
    return float(2 ** np.interp(np.log2(basis.size), sizes, iterations))


@dataclass(frozen=True)
class Schedule:
    """The `stages` of a synthesis, the coarsest first. The last also has the `own` losses, of the values."""

    target: Maps
    stages: Sequence[Stage]
    own: Sequence[Loss]
    start: Maps | None
    iterations: int
    seed: int
    fill_holes: bool
    sample_variance: bool

    def realisation(self, index: int, report: Report) -> Fit:
        """Fit each stage in turn. The large scales settle first, at little cost."""
        random = np.random.default_rng((self.seed, index))
        *earlier, last = self.stages
        variance = last.sample_variance(random) if self.sample_variance else None
        coarse = None
        for stage in earlier:
            first = stage.start(random, coarse)
            steps = self.iterations * usual_iterations(stage.basis) / usual_iterations(last.basis) / 2
            latent, _ = minimised(stage.loss(variance), first, stage.preconditioner(first), math.ceil(steps))
            coarse = Maps.full(stage.basis, stage.finished(latent)[None])

        given = self._kept(self.start.values[0]) if self.start else None
        first = last.start(random, coarse) if given is None else last.gaussianiser.latent(given)
        moves, built_in = last.preconditioner(first), last.loss(variance)
        # Fitted by themselves, the holes would show seams. So they are cut from a whole field.
        only_holes = self.fill_holes and (self.start or self.own)
        if only_holes:
            first = first if self.start else self._joined(first)
            moves = moves.scaled(~self.target.seen[0])

        def loss(latent: Tensor) -> Tensor:
            return sum((own(last.gaussianiser(latent.double())) for own in self.own), built_in(latent))

        latent, history = minimised(loss, first, moves, self.iterations, report)
        latent = self._joined(latent) if self.fill_holes and not only_holes else latent
        for scalar in last.basis.scalars:
            latent[scalar] = last.gaussianiser.links[scalar].unsaturated(latent[scalar])
        return Fit(self._kept(last.finished(latent)), history)

    def _joined(self, latent: Array) -> Array:
        """Add to a latent field the smoothest continuation of what it lacks in the observed pixels."""
        stage = self.stages[-1]
        lacking = stage.latents(self.target).values[0] - latent
        return np.asarray(latent + stage.basis.inpainted(lacking, self.target.seen[0], stage.spectra))

    def _kept(self, field: Array) -> Array:
        """Put back the observed pixels, if only the holes are to be made."""
        return np.where(self.target.seen[0], self.target.values[0], field) if self.fill_holes else field
