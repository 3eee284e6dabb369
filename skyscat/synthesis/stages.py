"""What a synthesis minimises, at which resolutions, and from where."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from skyscat import healpix
from skyscat.arrays import Array, as_numpy, like
from skyscat.covariance.inputs import gather
from skyscat.covariance.scatcov import ScatCov
from skyscat.errors import InputError
from skyscat.geometry.doubling import double
from skyscat.geometry.sphere import Sphere
from skyscat.missing import is_missing
from skyscat.synthesis.distance import Distance
from skyscat.synthesis.optimiser import Loss, minimised

_LEAST_PIXELS = {1: 60, 2: 700}  # observed, at the coarsest stage, of a line and of a surface
_LEAST_SIDE = 20
_MOST_STAGES = 8
_SMOOTHING_ITERATIONS = 100
_MOMENTS = 0.1  # the weight of the mean and the deviation in the loss


class Stage(NamedTuple):
    """A loss on the `free` pixels of a field.

    `step` is the deviation of white noise that has the target's power at the finest scale.
    """

    loss: Loss
    free: Array
    step: float


class Plan(NamedTuple):
    """The stages, coarsest first; the field to start from; and what to do with the last.

    `nest` is None but on the sphere.
    """

    stages: list[Stage]
    first: Array
    noisy: bool
    nest: bool | None
    finish: Callable[[Array], Array] | None

    def resized(self, field: Array, shape: tuple[int, ...]) -> Array:
        """Average a field down to any shape, or interpolate it up by one stage."""
        return _resized(field, shape, self.nest)


def planned(
    target: Any,
    descriptor: ScatCov,
    mask: Any,
    fill_holes: bool,
    compression: Any,
    loss: Loss | None,
    start: Any,
) -> Plan:
    """Check the arguments of `synthesize`, and lay out its work."""
    if not isinstance(descriptor, ScatCov) or descriptor.engine != "native":
        raise InputError("synthesis needs a ScatCov on the native engine")
    fields = [as_numpy(field) for field in (target, start) if field is not None]
    batch = gather(descriptor.geometry, fields, as_numpy(mask), descriptor.nest, need_nest=False)
    if batch.leading:
        raise InputError("the target must be one field, with one mask and one start at most")
    scat, nest = (
        _changed(descriptor, nest=batch.nest),
        batch.nest if descriptor.geometry == "healpix" else None,
    )
    values, *given = (field.reshape(batch.shape).astype(float) for field in batch.fields)
    weights = np.where(is_missing(values), 0.0, 1.0)
    weights *= 1 if batch.masks is None else batch.masks.reshape(batch.shape)
    seen = weights > 0
    if fill_holes and seen.all():
        raise InputError("there are no holes to fill: give a mask, or a target with missing pixels")
    if given and is_missing(given[0]).any():
        raise InputError("the start has missing pixels")

    values = np.where(seen, values, 0)
    stage = _whole(scat, values, weights, compression)
    first = given[0] if given else np.full(values.shape, np.average(values, weights=weights))
    join = functools.partial(_joined, scat, values, seen, stage.step)
    if not (given or loss):
        stages = [*_coarser(scat, values, weights, nest, compression)[::-1], stage]
        return Plan(stages, first, True, nest, join if fill_holes else None)
    if fill_holes:
        first, stage = np.where(seen, values, first) if given else join(first), stage._replace(free=~seen)
    return Plan([stage._replace(loss=loss or stage.loss)], first, not given, nest, None)


def _changed(scat: ScatCov, **parameters: Any) -> ScatCov:
    return copy.copy(scat).set_params(**parameters)


def _whole(scat: ScatCov, values: Array, weights: Array, compression: Any) -> Stage:
    """Match a whole field to the observed part of the target: its coefficients, mean and deviation."""
    target = scat(values, mask=weights)
    if not target.S2[0].mean() > 0:
        raise InputError("the target is constant")
    distance = Distance(target, compression)
    white = _changed(scat, scales=1)(np.random.default_rng(0).standard_normal(values.shape))
    mean = np.average(values, weights=weights)
    deviation = np.sqrt(np.average((values - mean) ** 2, weights=weights))

    def loss(field: Any) -> Any:
        standard = (field - mean) / deviation
        moments = standard.mean() ** 2 + (standard.std() - 1) ** 2
        if not target.settings.nside:  # the means leave out the borders, so match a rolled copy too
            field = torch.stack([field, field.roll([n // 3 for n in field.shape], list(range(field.ndim)))])
        return distance(scat(field)) + _MOMENTS * moments

    return Stage(loss, np.ones(values.shape, bool), float(np.sqrt(target.S2[0].mean() / white.S2.mean())))


def _coarser(
    scat: ScatCov, values: Array, weights: Array, nest: bool | None, compression: Any
) -> list[Stage]:
    """Halve the target's resolution again and again. Large scales settle there, without local minima."""
    stages: list[Stage] = []
    least = _LEAST_PIXELS[values.ndim if nest is None else 2]
    for halvings in range(1, _MOST_STAGES):
        shape = tuple(n >> (halvings if nest is None else 2 * halvings) for n in values.shape)
        if min(shape) < _LEAST_SIDE or np.prod(shape) * weights.mean() < least:
            break
        cover = _resized(weights, shape, nest)
        coarse = _resized(values * weights, shape, nest) / np.where(cover > 0, cover, 1)
        lower = _changed(scat, scales=scat.scales and max(scat.scales - halvings, 1))
        try:
            stages.append(_whole(lower, coarse, cover, compression))
        except InputError:  # too little sky, no power or too many scales, at this resolution
            break
    return stages


def _resized(field: Array, shape: tuple[int, ...], nest: bool | None) -> Array:
    if field.shape == shape:
        return field
    if nest is False:
        return healpix.reorder(_resized(healpix.reorder(field, to_nest=True), shape, True), to_nest=False)
    if nest and shape > field.shape:
        return double(
            field[None], None, Sphere(healpix.nside_of(shape[0]), True, 4, "uniform", 3, "float32")
        )[0]
    mode = "area" if shape < field.shape else "linear" if len(shape) == 1 else "bicubic"
    return torch.nn.functional.interpolate(torch.from_numpy(field)[None, None], shape, mode=mode)[
        0, 0
    ].numpy()


def _joined(scat: ScatCov, values: Array, seen: Array, step: float, made: Array) -> Array:
    """Put a made field in the holes, plus the smoothest continuation of what it lacks around them.

    Smoothest means of least power at all scales, under foscat's wavelet, which sees single pixels.
    """
    scat, lack = _changed(scat, wavelet="foscat", scales=None, kernel_size=None), values - made
    observed = scat(lack, mask=seen)
    with np.errstate(divide="ignore", invalid="ignore"):
        weights = observed.settings.pixel_counts / seen.size / observed.S2.mean(axis=1)
    weights = np.nan_to_num(weights, posinf=0)[:, None]

    def roughness(field: Any) -> Any:
        return (scat(field).S2 * like(weights, field)).sum()

    first = np.where(seen, lack, observed.S0[0])
    return np.where(
        seen, values, made + minimised(roughness, first, ~seen, step, _SMOOTHING_ITERATIONS, None)[0]
    )
