"""Making fields that have a target's scattering covariances."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from skyscat.arrays import Array
from skyscat.errors import InputError, about, check_count
from skyscat.maps.fields import Field
from skyscat.maps.fill import KEEP_ALL, Fill, Missing
from skyscat.pipeline import FieldLike, MaskLike, as_field
from skyscat.pipeline.outputs import as_given, by_channel, in_own_order
from skyscat.scattering.scatcov import ScatCov
from skyscat.synthesis.bases import Basis
from skyscat.synthesis.distance import ISOTROPIC, Compression
from skyscat.synthesis.maps import Maps, changed, checked_descriptor
from skyscat.synthesis.optimiser import Fit, Report, minimised, one_torch_thread
from skyscat.synthesis.plane import pole_of_plane
from skyscat.synthesis.stages import OwnLoss, Stage
from skyscat.synthesis.template import TemplateStage
from skyscat.work.shared import SharedJob

_COARSEST_OBSERVED = {1: 60, 2: 1500}  # pixels, on a line and on a surface: half the sky at nside 16
_COARSEST_SIDE = 20  # pixels of an image: the means leave out its borders
_MOST_STAGES = 8  # each costs time however small it is, and a long series would have many
_ITERATIONS = {12 * 64**2: 150, 12 * 256**2: 40}  # by pixels: coarser stages do most of a fine grid's work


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
    periodic: bool | None = None,
    missing: Missing = None,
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
    periodic
        Whether an image or a series joins up across its borders. By default, only if the target does.
    missing, keep_zeros
        Values that mean unobserved, and whether all others are data. By default the maps tell.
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

    scat = checked_descriptor(descriptor)
    field = as_field(target, scat.geometry, mask=mask, nest=scat.nest, fill=Fill.of(missing, keep_zeros))
    if fill_holes and field.grid.pixels is not None and field.footprint.all():
        raise InputError("a partial sky is filled on its own pixels: list the holes among them, as NaN")
    maps = Maps.of(field, periodic=periodic)
    coarse = None if template is None else _without_gaps(template, field, maps.basis, scat, "the template")
    first = None if start is None else _without_gaps(start, field, maps.basis, scat, "the start")
    if first and first.basis != maps.basis:
        raise InputError("the start must have the same resolution and shape as the target")
    plan = _Plan(maps, iterations, fill_holes, has_template=coarse is not None)
    given = [own.values for own in (maps, coarse, first) if own]
    job = SharedJob(*given, iterations, seed, total, compression, fill_holes, mpi=mpi and count is not None)

    with one_torch_thread():
        if loss:
            own = functools.partial(maps.basis.on, field.grid)
            own_loss = OwnLoss(maps, lambda values: loss(by_channel(field, in_own_order(field, own(values)))))
            make = functools.partial(plan.at_full_resolution, own_loss, first)
        elif first:
            make = functools.partial(plan.at_full_resolution, Stage(maps, scat, compression), first)
        elif coarse:
            make = functools.partial(plan.coarse_to_fine, _template_stages(maps, scat, compression, coarse))
        else:
            make = functools.partial(plan.coarse_to_fine, _stages(maps, scat, compression))

        def realisation(index: int) -> dict[str, Array]:
            def report(done: int) -> None:
                if progress:
                    each = plan.iterations_at(maps.basis)
                    progress(index // job.at_once * each + done, math.ceil(total / job.at_once) * each)

            return make(np.random.default_rng((seed, index)), report)._asdict()

        fits = [Fit(**result) for result in job.results(realisation, total)]

    fields = maps.basis.on(field.grid, np.array([fit.field for fit in fits]))
    histories = [fit.history for fit in fits]
    made = as_given(target, field, fields if count else fields[0])
    history = histories if count else histories[0]
    return (made, history) if return_history else made


def _without_gaps(data: FieldLike, target: Field, like: Basis, scat: ScatCov, what: str) -> Maps:
    """Take a template or a start, in the target's frame and units."""
    with about(what):
        maps = Maps.of(as_field(data, scat.geometry, nest=scat.nest, fill=KEEP_ALL).conformed(target), like)
    if len(maps.values) > 1 or not maps.covers(target.grid):
        raise InputError(f"{what} must be one field without missing pixels; `fill_holes=True` fills them")
    return Maps.full(maps.basis, maps.basis.filled(maps.values[0], maps.seen[0])[None])


def _stages(target: Maps, scat: ScatCov, compression: Compression) -> list[Stage]:
    """Halve the target's resolution again and again. Gives the coarsest stage first."""
    pole = None if compression in ISOTROPIC else pole_of_plane(target)
    stages = [Stage(target, scat, compression, pole)]
    for halvings in range(1, _MOST_STAGES):
        basis = stages[0].basis.halved()
        observed = basis.size * target.seen.mean()
        if min(basis.shape) < _COARSEST_SIDE or observed < _COARSEST_OBSERVED[basis.dimensions]:
            break
        try:
            stages.insert(0, Stage(target.averaged(basis), _lowered(scat, halvings), compression, pole))
        except InputError:  # too little sky, no power or too many scales, at this resolution
            break
    return stages


def _template_stages(target: Maps, scat: ScatCov, compression: Compression, template: Maps) -> list[Stage]:
    """Give a stage for each doubling of the template's resolution."""
    bases = [target.basis]
    while bases[-1].size > template.basis.size and bases[-1].ratio(bases[-1].halved()) == 2:
        bases.append(bases[-1].halved())
    if len(bases) < 2 or bases.pop() != template.basis:
        raise InputError("the template must be coarser than the target, by a factor of 2, 4, 8...")
    return [
        TemplateStage(target.averaged(basis), _lowered(scat, halvings), compression, template)
        for halvings, basis in reversed(list(enumerate(bases)))
    ]


def _lowered(scat: ScatCov, halvings: int) -> ScatCov:
    """Give the descriptor that reaches the same largest scale from a coarser grid."""
    return changed(scat, scales=scat.scales and max(scat.scales - halvings, 1))


@dataclass(frozen=True)
class _Plan:
    """The two ways to one realisation of a target, and what they do about its holes."""

    target: Maps
    iterations: int | None
    fill_holes: bool
    has_template: bool

    def __post_init__(self) -> None:
        if self.fill_holes and len(self.target.values) > 1:
            raise InputError("holes can be filled in one field at a time, under one mask")
        if self.fill_holes and self.target.seen.all():
            raise InputError("there are no holes to fill: give a mask, or a target with missing pixels")

    def iterations_at(self, basis: Basis) -> int:
        """Count the iterations of the stage on a grid."""
        usual = round(np.interp(np.log2(basis.size), np.log2([*_ITERATIONS]), [*_ITERATIONS.values()]))
        # A template settles the large scales, which take the most iterations.
        full = self.iterations or usual // (2 if self.has_template else 1)
        return full if basis == self.target.basis else math.ceil(full / 2)

    def coarse_to_fine(self, stages: list[Stage], random: np.random.Generator, report: Report) -> Fit:
        """Fit each stage in turn. The large scales settle first, at little cost."""
        coarse = None
        for stage in stages:
            first = stage.start(random, coarse)
            iterations = self.iterations_at(stage.basis)
            hook = report if stage is stages[-1] else None
            latent, history = minimised(stage.loss, first, stage.moves(first), iterations, hook)
            field = stage.finished(latent)
            coarse = Maps.full(stage.basis, field[None])
        if self.fill_holes:  # cut from a whole field: fitted by themselves, the holes would show seams
            field = self._kept(stage.finished(self._joined(stage, latent)))
        return Fit(field, history)

    def at_full_resolution(
        self, stage: Stage | OwnLoss, start: Maps | None, random: np.random.Generator, report: Report
    ) -> Fit:
        """Fit one stage, from a given field or from Gaussian noise."""
        if start:
            first = stage.latent(self._kept(start.values[0]))
        else:
            first = stage.basis.gaussian(stage.spectra, random)
            first = self._joined(stage, first) if self.fill_holes else first
        moves = stage.moves(first)
        if self.fill_holes:
            moves = moves.scaled(~self.target.seen[0])
        latent, history = minimised(stage.loss, first, moves, self.iterations_at(stage.basis), report)
        return Fit(self._kept(stage.finished(latent)), history)

    def _joined(self, stage: Stage | OwnLoss, latent: Array) -> Array:
        """Add to a latent field the smoothest continuation of what it lacks in the observed pixels."""
        lacking = stage.latent(self.target.values[0]) - latent
        return np.asarray(latent + stage.basis.filled(lacking, self.target.seen[0], stage.spectra))

    def _kept(self, field: Array) -> Array:
        """Put back the observed pixels, if only the holes are to be made."""
        return np.where(self.target.seen[0], self.target.values[0], field) if self.fill_holes else field
