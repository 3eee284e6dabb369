"""Making fields that have a target's scattering covariances."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from skyscat import parallel
from skyscat.arrays import like
from skyscat.covariance.scatcov import ScatCov
from skyscat.errors import check_count
from skyscat.io.skymap import SkyMap
from skyscat.synthesis.optimiser import Loss, minimised
from skyscat.synthesis.stages import Plan, planned
from skyscat.work import Result, Runner, digest

_NOISE = 0.3  # added at each stage, in units of the target's finest scale


def synthesize(
    target: Any,
    descriptor: ScatCov | None = None,
    iterations: int = 300,
    seed: int = 0,
    *,
    mask: Any = None,
    fill_holes: bool = False,
    compression: str | int | None = None,
    count: int | None = None,
    loss: Loss | None = None,
    start: Any = None,
    progress: Callable[[int, int], None] | None = None,
    return_history: bool = False,
    mpi: bool = True,
) -> Any:
    """Make a new field with the statistics of a sky, an image or a series, by L-BFGS from noise.

    The result has the target's type, units and ordering. By default it is made from coarse to
    fine: `iterations` at the target's resolution, after half as many at each of a few lower ones.

    Parameters
    ----------
    descriptor
        Default: ``ScatCov("healpix")``.
    mask
        As in `ScatCov`. The statistics are those of the observed part, and the result has no gaps.
    fill_holes
        Keep the observed pixels as they are, and make only the missing ones.
    compression
        None to match every orientation, "iso" for their mean, or a number of harmonics.
    count
        Give this many realisations: a list of maps, or a leading axis. Under MPI the ranks share
        them, unless `mpi` is False.
    loss
        Minimise this instead of the `Distance` from the target. It takes the field as a tensor, in
        the target's units and ordering, and gives a tensor of one number.
    start
        Start from this field, which is like the target, instead of noise.
    progress
        Called with the number of iterations done, about, and their total.
    return_history
        Give also ``[evaluation]``: the loss at each evaluation at the full resolution.
        With `count`, a list of those.

    Returns
    -------
    The new field, or `count` of them; and then the history, if it is asked for.

    Raises
    ------
    InputError
        If the target is constant or is a batch, if there are no holes to fill, or if the loss is
        not finite.

    Examples
    --------
    >>> sky = skyscat.simulate.lognormal_sky(8, seed=0)
    >>> skyscat.synthesize(sky, iterations=5).nside
    8

    """
    check_count("iterations", iterations, 1)
    check_count("the seed", seed, 0)
    total = 1 if count is None else check_count("count", count, 1)
    world = parallel.world() if mpi and count else parallel.World()
    with world.together():
        plan = planned(target, descriptor or ScatCov(), mask, fill_holes, compression, loss, start)
    world.agree(digest(plan.first, iterations, seed, total, compression), "targets or settings")

    def task(index: int) -> _Realisation:
        def report(done: int) -> None:
            if progress:
                progress(index // world.size * iterations + done, -(-total // world.size) * iterations)

        return _Realisation(plan, iterations, (seed, index), report)

    results = Runner().gather(world, total, task).values()
    fields, histories = np.array([r["field"] for r in results]), [r["history"] for r in results]
    made = list(map(target.with_values, fields)) if isinstance(target, SkyMap) else like(fields, target)
    made, history = (made[0], histories[0]) if count is None else (made, histories)
    return (made, history) if return_history else made


@dataclass(frozen=True)
class _Realisation:
    """The task of making one field."""

    plan: Plan
    iterations: int
    seed: tuple[int, int]
    report: Callable[[int], None]

    def key(self) -> str:
        return digest(self.plan.first, self.iterations, self.seed)

    def __call__(self) -> Result:
        random, field = np.random.default_rng(self.seed), self.plan.first
        for loss, free, step in self.plan.stages:
            field = self.plan.resized(field, free.shape)
            if self.plan.noisy:
                field = np.where(free, field + _NOISE * step * random.standard_normal(free.shape), field)
            last = free is self.plan.stages[-1].free
            iterations = self.iterations if last else -(-self.iterations // 2)
            field, history = minimised(loss, field, free, step, iterations, self.report if last else None)
        return {"field": self.plan.finish(field) if self.plan.finish else field, "history": np.array(history)}
