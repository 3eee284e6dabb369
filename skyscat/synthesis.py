"""Making fields that have a target's scattering covariances."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from skyscat import parallel
from skyscat._typing import Array
from skyscat.covariance.coefficients import Coefficients
from skyscat.covariance.distance import Distance
from skyscat.covariance.inputs import gather
from skyscat.covariance.scatcov import ScatCov
from skyscat.errors import InputError, check_count
from skyscat.io.missing import is_missing
from skyscat.io.skymap import SkyMap
from skyscat.tensors import as_numpy, like
from skyscat.work import Result, Runner, digest

Loss = Callable[[Any], Any]

_NOISE = 0.3  # of the first field, in units of the target's finest scale
_HISTORY = 10  # pairs of vectors that L-BFGS keeps
_SMOOTHING_ITERATIONS = 40
_FAINT = 1e-6  # the weight of observed pixels in the statistics of the holes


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

    The result has the target's type, units and ordering.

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
        Give also ``[evaluation]``: the loss at each evaluation. With `count`, a list of those.

    Raises
    ------
    InputError
        If the target is constant or is a batch, if there are no holes to fill, or if the loss is
        not finite.

    """
    check_count("iterations", iterations, 1)
    check_count("the seed", seed, 0)
    total = 1 if count is None else check_count("count", count, 1)
    world = parallel.world() if mpi and count else parallel.World()
    with world.together():
        problem = _posed(target, descriptor or ScatCov(), mask, fill_holes, compression, loss, start)
    world.agree(digest(problem.values, iterations, seed, total, compression), "targets or settings")
    rounds = -(-total // world.size)

    def task(index: int) -> _Realisation:
        def report(done: int) -> None:
            if progress:
                progress(index // world.size * iterations + done, rounds * iterations)

        return _Realisation(problem, iterations, (seed, index), report)

    results = Runner().gather(world, total, task).values()
    fields, histories = [r["field"] for r in results], [r["history"] for r in results]
    made: Any = (
        [target.with_values(field) for field in fields]
        if isinstance(target, SkyMap)
        else like(np.array(fields), target)
    )
    made, history = (made[0], histories[0]) if count is None else (made, histories)
    return (made, history) if return_history else made


@dataclass(frozen=True)
class _Problem:
    """A loss on the `free` pixels of `values`, and how to start.

    The optimiser works in units of `step`: the deviation of white noise that has the target's
    power at the finest scale.
    """

    values: Array
    free: Array
    loss: Loss
    step: float
    noisy: bool


def _posed(
    target: Any,
    descriptor: ScatCov,
    mask: Any,
    fill_holes: bool,
    compression: Any,
    loss: Loss | None,
    start: Any,
) -> _Problem:
    if not isinstance(descriptor, ScatCov) or descriptor.engine != "native":
        raise InputError("synthesis needs a ScatCov on the native engine")
    fields = [as_numpy(field) for field in (target, start) if field is not None]
    batch = gather(descriptor.geometry, fields, as_numpy(mask), descriptor.nest, need_nest=False)
    if batch.leading:
        raise InputError("the target must be one field, with one mask and one start at most")
    scat = copy.copy(descriptor).set_params(nest=batch.nest)
    values, *given = (field.reshape(batch.shape).astype(float) for field in batch.fields)
    weights = ~is_missing(values) * (1.0 if batch.masks is None else batch.masks.reshape(batch.shape))
    wanted, seen = scat(values, mask=weights), weights > 0
    if not wanted.S2[0].mean() > 0:
        raise InputError("the target is constant")
    if fill_holes and seen.all():
        raise InputError("there are no holes to fill: give a mask, or a target with missing pixels")
    if given and is_missing(given[0]).any():
        raise InputError("the start has missing pixels")

    free = ~seen if fill_holes else np.ones_like(seen)
    first = np.where(free, given[0] if given else wanted.S0[0], values)
    white = scat(np.random.default_rng(0).standard_normal(batch.shape)).S2[0].mean()
    step, focus = float(np.sqrt(wanted.S2[0].mean() / white)), None
    if fill_holes:
        if not given:
            first = _smoothly_filled(scat, first, free, step, wanted)
        # Scales wider than the holes are set by their surroundings.
        inside = _scales_within(scat, free)
        scat = copy.copy(scat).set_params(scales=min(inside + 1, wanted.settings.scales))
        wanted, focus = scat(values, mask=weights), np.where(free, 1, _FAINT)
    distance = Distance(wanted, compression)
    return _Problem(first, free, loss or (lambda field: distance(scat(field, mask=focus))), step, not given)


def _scales_within(scat: ScatCov, region: Array) -> int:
    """Count the scales whose wavelets fit in a good part of a region."""
    try:
        return int((scat(np.zeros(region.shape), mask=region).sky_fraction > 0.2 * region.mean()).sum())
    except InputError:
        return 0


def _smoothly_filled(scat: ScatCov, values: Array, holes: Array, step: float, target: Coefficients) -> Array:
    """Fill the holes with the least power, each scale's in units of the target's."""
    weights = np.nan_to_num(target.settings.pixel_counts[:, None] / target.S2, posinf=0)

    def roughness(field: Any) -> Any:
        return (scat(field).S2 * like(weights / field.numel(), field)).sum()

    return _minimised(roughness, values, holes, step, _SMOOTHING_ITERATIONS, None)[0]


@dataclass(frozen=True)
class _Realisation:
    """The task of making one field."""

    problem: _Problem
    iterations: int
    seed: tuple[int, int]
    report: Callable[[int], None]

    def key(self) -> str:
        return digest(self.problem.values, self.iterations, self.seed)

    def __call__(self) -> Result:
        p = self.problem
        noise = np.random.default_rng(self.seed).standard_normal(p.values.shape)
        first = np.where(p.free & p.noisy, p.values + _NOISE * p.step * noise, p.values)
        field, history = _minimised(p.loss, first, p.free, p.step, self.iterations, self.report)
        return {"field": field, "history": np.array(history)}


@contextlib.contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Keep torch's idle threads from spinning against the kernels'."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _minimised(
    loss: Loss, first: Array, free: Array, step: float, iterations: int, report: Callable[[int], None] | None
) -> tuple[Array, list[float]]:
    """Minimise over the free pixels. Gives the field, and the loss at each evaluation."""
    base, gain = torch.from_numpy(first), torch.from_numpy(free * step)
    change = torch.zeros(first.shape, requires_grad=True)
    history: list[float] = []
    optimiser = torch.optim.LBFGS(
        [change],
        max_iter=iterations,
        max_eval=3 * iterations,
        history_size=_HISTORY,
        tolerance_grad=0,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def evaluate() -> Any:
        optimiser.zero_grad()
        value = loss(base + gain * change)
        if not (torch.is_tensor(value) and value.numel() == 1 and value.requires_grad and value.isfinite()):
            raise InputError("the loss must be one finite number, computed from the field by torch")
        history.append(value.item())
        if report:
            report(optimiser.state[change].get("n_iter", 0))
        # The optimiser's thresholds are absolute, and suit a loss that is a sum over pixels.
        scaled = value * (first.size / (abs(history[0]) or 1))
        scaled.backward()
        return scaled

    with _one_torch_thread(), torch.enable_grad():
        optimiser.step(evaluate)
    return np.where(free, first + step * change.numpy(force=True), first), history
