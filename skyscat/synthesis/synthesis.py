"""Making fields that have a target's scattering covariances."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from skyscat.errors import InputError, about, check_count
from skyscat.maps.fields import Field
from skyscat.maps.fill import KEEP_ALL, Fill, Missing
from skyscat.pipeline import FieldLike, Masking, MaskLike, Treatment, as_field
from skyscat.pipeline.outputs import as_given, by_channel, in_own_order
from skyscat.scattering.scatcov import ScatCov
from skyscat.synthesis.bases import Basis
from skyscat.synthesis.distance import ISOTROPIC, Compression
from skyscat.synthesis.maps import Maps, checked_descriptor
from skyscat.synthesis.optimiser import one_torch_thread, shared_fits
from skyscat.synthesis.regions import Regions
from skyscat.synthesis.schedule import Schedule, halved_stages, template_stages, usual_iterations
from skyscat.synthesis.stages import Matching, OwnLoss, Stage
from skyscat.work.progress import Progress
from skyscat.work.shared import SharedJob


def synthesize(
    target: FieldLike,
    descriptor: ScatCov | None = None,
    iterations: int | None = None,
    seed: int = 0,
    *,
    mask: MaskLike = None,
    regions: Sequence["MaskLike | Masking"] | None = None,
    transform: str | None = None,
    sample_variance: bool = True,
    template: "FieldLike | None" = None,
    fill_holes: bool = False,
    compression: Compression = None,
    count: int | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    extra_loss: Callable[[Any], Tensor] | None = None,
    start: "FieldLike | None" = None,
    periodic: bool | None = None,
    missing: Missing = None,
    keep_zeros: bool = False,
    progress: Progress | None = None,
    return_history: bool = False,
    mpi: bool = True,
) -> Any:
    """Make a new field with the statistics of a sky, an image or a series.

    The field starts as Gaussian noise, and is fitted from coarse to fine by L-BFGS. It gets the
    target's scattering covariances, spectra and histogram in each region, to within sample variance.

    Parameters
    ----------
    target
        Anything that `ScatCov` takes. The channels of a dict are made together, with their cross
        statistics. A list or a batch stands for the mean statistics of its members.
    descriptor
        Default: ``ScatCov("healpix")``.
    iterations
        At the full resolution; the coarser ones take theirs in proportion. Default: 80 up to nside 64,
        falling to 10 at nside 256.
    seed
        Realisation i depends on the seed and on i alone.
    mask
        As in `ScatCov`. The statistics are those of the observed part, and the result has no gaps.
    regions
        A mask for each part of the field that has statistics of its own. What they leave out is one
        more. Default: bands of latitude if a sky has a Galactic plane, and otherwise the whole field.
    transform
        Match the statistics of the "log", "asinh" or "rank" of each scalar. The spectra of its values
        are matched too, and the result is in the target's units.
    sample_variance
        If False, every realisation is fitted to the very same statistics.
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
    loss, extra_loss
        Minimise this in place of the built-in loss, or beside it at the full resolution. It takes the
        field as a tensor, in the target's units and ordering, and gives a tensor of one number.
    start
        Start from this field, which is like the target, instead of noise.
    periodic
        Whether an image or a series joins up across its borders. By default, only if the target does.
    missing, keep_zeros
        Values that mean unobserved, and whether all others are data. By default the maps tell.
    progress
        Called with the number of iterations done, about, and their total.
    return_history
        Give also the loss at each evaluation at the full resolution; with `count`, a list of those.
    mpi
        Under MPI, share the `count` realisations among the ranks. Each rank gets them all.

    Returns
    -------
    A field of the target's type, units and ordering, or `count` of them; then any history.

    Raises
    ------
    InputError
        If the target is constant, if the other arguments do not fit it, or if the loss is not finite.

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
    if template is not None and (fill_holes or loss or transform or start is not None):
        raise InputError(
            "a template cannot be combined with `fill_holes=`, `loss=`, `transform=` or `start=`"
        )
    if loss and (compression is not None or regions is not None or transform):
        raise InputError(
            "`compression=`, `regions=` and `transform=` have no effect on a `loss=` of your own"
        )

    scat = checked_descriptor(descriptor)
    field = as_field(target, scat.geometry, mask=mask, nest=scat.nest, fill=Fill.of(missing, keep_zeros))
    if fill_holes and field.grid.pixels is not None and field.footprint.all():
        raise InputError("a partial sky is filled on its own pixels: list the holes among them, as NaN")
    maps = Maps.of(field, periodic=periodic)
    coarse = None if template is None else _without_gaps(template, field, maps.basis, scat, "the template")
    first = None if start is None else _without_gaps(start, field, maps.basis, scat, "the start")
    if first and first.basis != maps.basis:
        raise InputError("the start must have the same resolution and shape as the target")
    if first and first.constant and not loss:
        raise InputError("the start is constant, so it gives no gradient: add some noise to it")
    if fill_holes and len(maps.values) > 1:
        raise InputError("holes can be filled in one field at a time, under one mask")
    if fill_holes and maps.seen.all():
        raise InputError("there are no holes to fill: give a mask, or a target with missing pixels")
    if transform:
        Treatment(transform=transform).observed(field)  # for its refusals and remarks
    if regions is not None:
        parts = Regions.of_masks(regions, field, maps, scat.nest)
    elif compression in ISOTROPIC or coarse or loss:
        parts = Regions.whole(maps.basis)
    else:
        parts = Regions.found_in(maps, field.grid.frame)
    steps = iterations or round(usual_iterations(maps.basis))
    given = [own.values for own in (maps, coarse, first) if own]
    settings = steps, seed, total, compression, transform, fill_holes, sample_variance
    job = SharedJob(*given, parts.shares, *settings, mpi=mpi and count is not None)

    with one_torch_thread():
        matching = Matching(scat, compression, transform)
        stages: Sequence[Stage]
        if loss:
            stages = [OwnLoss(maps, parts, matching)]
        elif first:
            stages = [Stage(maps, parts, matching)]
        elif coarse:
            stages = template_stages(maps, parts, matching, coarse)
        else:
            stages = halved_stages(maps, parts, matching)
        own = [functools.partial(_own_loss, each, field, maps.basis) for each in (loss, extra_loss) if each]
        schedule = Schedule(maps, stages, own, first, steps, seed, fill_holes, sample_variance and not loss)
        fits = shared_fits(job, schedule.realisation, total, steps, progress)

    fields = maps.basis.on(field.grid, np.array([fit.field for fit in fits]))
    histories = [fit.history for fit in fits]
    made = as_given(target, field, fields if count else fields[0])
    history = histories if count else histories[0]
    return (made, history) if return_history else made


def _own_loss(loss: Callable[[Any], Tensor], target: Field, basis: Basis, values: Tensor) -> Tensor:
    """Call a user's loss with values in the form of the target."""
    value = loss(by_channel(target, in_own_order(target, basis.on(target.grid, values))))
    if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
        raise InputError("a loss must be one finite number, computed from the field by torch")
    return value


def _without_gaps(data: FieldLike, target: Field, like: Basis, scat: ScatCov, what: str) -> Maps:
    """Take a template or a start, in the target's frame and units."""
    with about(what):
        maps = Maps.of(as_field(data, scat.geometry, nest=scat.nest, fill=KEEP_ALL).conformed(target), like)
    if len(maps.values) > 1 or not maps.covers(target.grid):
        raise InputError(f"{what} must be one field without missing pixels; `fill_holes=True` fills them")
    return Maps.full(maps.basis, maps.basis.inpainted(maps.values[0], maps.seen[0])[None])
