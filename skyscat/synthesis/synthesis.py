"""Making fields that have a target's scattering covariances."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skyscat.arrays import Array
from skyscat.errors import InputError, about, check_count
from skyscat.maps.fields import Field
from skyscat.pipeline.inputs import FieldLike, MaskLike, as_field
from skyscat.scattering.scatcov import ScatCov
from skyscat.synthesis.distance import ISOTROPIC, Compression
from skyscat.synthesis.maps import Form, Maps, changed, checked_descriptor, conformed
from skyscat.synthesis.optimiser import Loss, Moves, minimised, one_torch_thread, usual_iterations
from skyscat.synthesis.plane import pole_of_plane
from skyscat.synthesis.spaces import Space
from skyscat.synthesis.stages import Stage
from skyscat.synthesis.template import TemplateStage
from skyscat.work import Runner
from skyscat.work.mpi import job_ranks
from skyscat.work.ranks import World
from skyscat.work.runner import digest

Report = Callable[[int], None]
Recipe = Callable[[np.random.Generator, Report], tuple[Array, list[float]]]  # gives a field and its losses

_LEAST_PIXELS = {1: 60, 2: 1500}  # observed, at the coarsest stage, of a line and of a surface
_LEAST_SIDE = 20
_MOST_STAGES = 8


def synthesize(
    target: FieldLike,
    descriptor: ScatCov | None = None,
    iterations: int | None = None,
    seed: int = 0,
    *,
    mask: MaskLike = None,
    template: "FieldLike | None" = None,
    fill_holes: bool = False,
    compression: Compression = None,
    count: int | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    start: "FieldLike | None" = None,
    keep_zeros: bool = False,
    progress: Callable[[int, int], None] | None = None,
    return_history: bool = False,
    mpi: bool = True,
) -> Any:
    """Make a new field with the statistics of a sky, an image or a series.

    The field starts as Gaussian noise, and is fitted from coarse to fine by L-BFGS. It gets the
    target's scattering covariances and histogram, and on the sphere its power spectrum. A Galactic
    plane that is not masked stays in its place, unless the field is to be isotropic.

    Parameters
    ----------
    target
        Anything that `ScatCov` takes. The channels of a dict are made together, with their cross
        statistics. A list or a batch stands for the mean statistics of its members.
    descriptor
        Default: ``ScatCov("healpix")``.
    iterations
        At the full resolution; each coarser one takes half as many. Default: 150 up to nside 64,
        falling to 40 at nside 256.
    seed
        Realisation i depends on the seed and on i alone.
    mask
        As in `ScatCov`. The statistics are those of the observed part, and the result has no gaps.
    template
        A coarser field without gaps, to which the result averages down. The target gives only the
        statistics of the finer scales.
    fill_holes
        Keep the observed pixels as they are, and make only the missing ones.
    compression
        None to match every orientation, "iso" for an isotropic field with their mean, or a number
        of angular harmonics.
    count
        Give this many realisations: a list of maps, or a leading axis.
    loss
        Minimise this instead. It takes the field as a tensor, in the target's units and ordering,
        and gives a tensor of one number.
    start
        Start from this field, which is like the target, instead of noise.
    keep_zeros
        Count a region of exact zeros as data. By default it is missing.
    progress
        Called with the number of iterations done, about, and their total.
    return_history
        Give also ``[evaluation]``: the loss at each evaluation at the full resolution.
        With `count`, a list of those.
    mpi
        Under MPI, share the `count` realisations among the ranks. Each rank gets them all.

    Returns
    -------
    A field of the target's type, units and ordering, or `count` of them; then the history, if it
    is asked for.

    Raises
    ------
    InputError
        If the target is constant, if there are no holes to fill, if the template or the start does
        not fit the target, or if the loss is not finite.

    Examples
    --------
    >>> sky = skyscat.simulate.lognormal_sky(8, seed=0)
    >>> new = skyscat.synthesize(sky, iterations=5)
    >>> new.nside, bool(new.values.min() > 0)
    (8, True)
    >>> finer = skyscat.synthesize(sky, iterations=5, template=sky.degraded(4))
    >>> np.allclose(finer.degraded(4).values, sky.degraded(4).values)
    True

    """
    if iterations is not None:
        check_count("iterations", iterations, 1)
    check_count("the seed", seed, 0)
    total = 1 if count is None else check_count("count", count, 1)
    if template is not None and (fill_holes or loss or start is not None):
        raise InputError("`template=` cannot be combined with `fill_holes=`, `loss=` or `start=`")
    if loss and compression is not None:
        raise InputError("`compression=` has no effect on a `loss=` of your own")
    world = job_ranks() if mpi and count else World()
    with world.together(), one_torch_thread():
        scat = checked_descriptor(descriptor)
        field = as_field(target, scat.geometry, mask=mask, nest=scat.nest, keep_zeros=keep_zeros)
        form = Form(target, field)
        coarse = _one_whole(template, field, scat, coarser=True)
        first = _one_whole(start, field, scat, coarser=False)
        request = _Request(Maps.of(field), scat, compression, iterations, fill_holes, coarse)
        if loss:
            recipe = request.with_loss(lambda values: loss(form.tensors(values)), first)
        else:
            recipe = request.started(first) if first else request.staged()
    given = [maps.values for maps in (request.maps, coarse, first) if maps]
    key = digest(*given, iterations, seed, total, compression, fill_holes)
    world.agree(key, "targets or settings")

    def task(index: int) -> _Realisation:
        def report(done: int) -> None:
            if progress:
                each = request.iterations_at(request.maps.space)
                progress(index // world.size * each + done, math.ceil(total / world.size) * each)

        return _Realisation(recipe, (seed, index), report, key)

    with one_torch_thread():
        results = Runner().gather(world, total, task).values()
    fields = np.array([result["field"] for result in results])
    histories = [result["history"] for result in results]
    made = form.several(fields) if count else form(fields[0])
    history = histories if count else histories[0]
    return (made, history) if return_history else made


def _one_whole(data: "FieldLike | None", target: Field, scat: ScatCov, *, coarser: bool) -> Maps | None:
    """Check a template, which is `coarser` than the target, or a start."""
    if data is None:
        return None
    what = "the template" if coarser else "the start"
    with about(what):
        field = as_field(data, scat.geometry, nest=scat.nest, keep_zeros=True)
    maps = conformed(field, target, what, any_size=coarser)
    if len(maps.values) > 1 or not maps.whole:
        raise InputError(f"{what} must be one field without missing pixels; `fill_holes=True` fills them")
    return maps


@dataclass(frozen=True)
class _Request:
    """A target and what is asked of it, from which comes the recipe for a realisation."""

    maps: Maps
    scat: ScatCov
    compression: Compression
    iterations: int | None
    fill_holes: bool
    template: Maps | None

    def __post_init__(self) -> None:
        if self.fill_holes and len(self.maps.values) > 1:
            raise InputError("holes can be filled in one field at a time, under one mask")
        if self.fill_holes and self.maps.seen.all():
            raise InputError("there are no holes to fill: give a mask, or a target with missing pixels")

    def iterations_at(self, space: Space) -> int:
        """Count the iterations of the stage on a grid."""
        # A template settles the large scales, which take the most iterations.
        full = self.iterations or usual_iterations(space) // (2 if self.template else 1)
        return full if space == self.maps.space else math.ceil(full / 2)

    def staged(self) -> Recipe:
        """Make a field from coarse to fine. The large scales settle first, at little cost."""
        stages = self._template_stages(self.template) if self.template else self._stages()

        def recipe(random: np.random.Generator, report: Report) -> tuple[Array, list[float]]:
            made = None
            for stage in stages:
                first = stage.start(random, made)
                iterations = self.iterations_at(stage.space)
                hook = report if stage is stages[-1] else None
                latent, history = minimised(stage.loss, first, stage.moves(first), iterations, hook)
                made = Maps.full(stage.space, stage.finished(latent)[None])
            assert made is not None
            if not self.fill_holes:
                return made.values[0], history
            joined = self._joined(latent, stage.coding.latent(self.maps.values[0]), stage.spectra)
            filled = stage.fitted_in_holes(joined, ~self.maps.seen[0], math.ceil(iterations / 5))
            return self._kept(stage.coding.values(filled)), history

        return recipe

    def started(self, start: Maps) -> Recipe:
        """Fit a given field, at the full resolution."""
        stage = Stage(self.maps, self.scat, self.compression)
        first = stage.coding.latent(self._kept(start.values[0]))
        moves = self._in_holes(stage.moves(first))

        def recipe(random: np.random.Generator, report: Report) -> tuple[Array, list[float]]:
            latent, history = minimised(stage.loss, first, moves, self.iterations_at(stage.space), report)
            return self._kept(stage.coding.values(latent)), history

        return recipe

    def with_loss(self, loss: Loss, start: Maps | None) -> Recipe:
        """Minimise a loss on the values themselves, at the full resolution."""
        space = self.maps.space
        means = self.maps.means.mean(axis=0)
        deviations = self.maps.deviations
        if not deviations.all():
            raise InputError("the target is constant")
        standard = self.maps.with_values((self.maps.values - means) / deviations)
        spectra = standard.rough_spectra()
        moves = self._in_holes(Moves.following(space, spectra))

        def on_standard(field: Tensor) -> Tensor:
            return loss(torch.from_numpy(means) + torch.from_numpy(deviations) * field)

        def recipe(random: np.random.Generator, report: Report) -> tuple[Array, list[float]]:
            if start:
                first = (self._kept(start.values[0]) - means) / deviations
            elif self.fill_holes:
                first = self._joined(space.gaussian(spectra, random), standard.values[0], spectra)
            else:
                first = space.gaussian(spectra, random)
            last, history = minimised(on_standard, first, moves, self.iterations_at(space), report)
            return self._kept(means + deviations * last), history

        return recipe

    def _stages(self) -> list[Stage]:
        """Halve the target's resolution again and again. Gives the coarsest stage first."""
        pole = None if self.compression in ISOTROPIC else pole_of_plane(self.maps)
        stages = [Stage(self.maps, self.scat, self.compression, pole)]
        for halvings in range(1, _MOST_STAGES):
            space = stages[0].space.halved()
            observed = space.size * self.maps.seen.mean()
            if min(space.shape) < _LEAST_SIDE or observed < _LEAST_PIXELS[space.dimensions]:
                break
            try:
                stage = Stage(self.maps.averaged(space), self._lowered(halvings), self.compression, pole)
            except InputError:  # too little sky, no power or too many scales, at this resolution
                break
            stages.insert(0, stage)
        return stages

    def _template_stages(self, template: Maps) -> list[Stage]:
        """Give a stage for each doubling of the template's resolution."""
        spaces = [self.maps.space]
        while spaces[-1].size > template.space.size and not any(side % 2 for side in spaces[-1].shape):
            spaces.append(spaces[-1].halved())
        if len(spaces) < 2 or spaces.pop() != template.space:
            raise InputError("the template must be coarser than the target, by a factor of 2, 4, 8...")
        return [
            TemplateStage(self.maps.averaged(space), self._lowered(halvings), self.compression, template)
            for halvings, space in reversed(list(enumerate(spaces)))
        ]

    def _lowered(self, halvings: int) -> ScatCov:
        """Give the descriptor that reaches the same largest scale from a coarser grid."""
        return changed(self.scat, scales=self.scat.scales and max(self.scat.scales - halvings, 1))

    def _joined(self, made: Array, observed: Array, spectra: Array) -> Array:
        """Add to a made field the smoothest continuation of what it lacks in the observed pixels."""
        return np.asarray(made + self.maps.space.filled(observed - made, self.maps.seen[0], spectra))

    def _kept(self, field: Array) -> Array:
        """Put back the observed pixels, if only the holes are to be made."""
        return np.where(self.maps.seen[0], self.maps.values[0], field) if self.fill_holes else field

    def _in_holes(self, moves: Moves) -> Moves:
        free = torch.from_numpy(~self.maps.seen[0])
        return moves._replace(gain=moves.gain * free) if self.fill_holes else moves


@dataclass(frozen=True)
class _Realisation:
    """The task of making one field."""

    recipe: Recipe
    seed: tuple[int, int]
    report: Report
    job: str

    def key(self) -> str:
        return digest(self.job, self.seed)

    def __call__(self) -> dict[str, Array]:
        field, history = self.recipe(np.random.default_rng(self.seed), self.report)
        return {"field": field, "history": np.array(history)}
