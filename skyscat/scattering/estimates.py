"""From the cascade's sums to the statistics of a batch: their means, S0, and the jackknife's resamples."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array, Arrays
from skyscat.maps.trust import extremes
from skyscat.scattering import axes, budget, summary
from skyscat.scattering.batches import Batch
from skyscat.scattering.kernels.devices import Kernels
from skyscat.scattering.kernels.products import root_product
from skyscat.scattering.layout import Layout
from skyscat.scattering.masking import finer_than_the_gaps
from skyscat.scattering.plan import Plan
from skyscat.scattering.sharing import shared_scatter
from skyscat.work import memory
from skyscat.work.threads import blockwise

# A mean over a pixel or two is noise. So a mask must leave this many of a scale, or most of a smaller cell.
FEWEST_LEFT = 3
MOST_OF_A_CELL = 0.75

# Powers, as shares of the field's variance. Rounding leaves about 1e-14 in float32, which is an
# error of 0.1% in a wavelet coefficient at the first of these, and about 1e-30 in float64.
FAINTEST_IN_FLOAT32 = 1e-8
NO_POWER = 1e-24
# Plain noise loses three quarters of its power at each scale, and so would pass for faint in any large
# map. From this scale on a hundredth of that power is enough: a truly faint region shows at finer ones.
_DEEP_SCALE = 9
_FAINTEST = np.where(np.arange(64) < _DEEP_SCALE, FAINTEST_IN_FLOAT32, FAINTEST_IN_FLOAT32 / 100)  # by scale
_ROUNDING = 1e-14  # of a variance, as a share of the mean square: some 50 steps of float64


class Estimate(NamedTuple):
    """A pair's `statistics` ``[map, weighting, cell, ...]``. Any `resamples` take the axis of the cells."""

    statistics: Arrays
    resamples: Arrays


def estimate(batch: Batch, kernels: Kernels) -> list[Estimate]:
    """Measure each pair of a batch that is at the finest scale. Without cells, the whole field is one."""
    plan = batch.plan
    sums = shared_scatter(batch, kernels)
    each = list(zip(plan.pairs, plan.layouts, plan.by_pair(sums), strict=True))
    faint = functools.reduce(np.logical_or, (_too_faint(batch, *own) for own in each))
    if np.count_nonzero(faint):  # those maps alone, so that no map's result depends on its batch
        sums[faint] = shared_scatter(_in_float64(batch.select(faint)), kernels)
    return [_estimate(batch, *own) for own in each]


def sizes(batch: Batch, pair: tuple[int, int]) -> Arrays:
    """Give ``[map]``: what each statistic of a standardised pair is to be multiplied by."""
    x, y = batch.moments[pair[0]].deviation, batch.moments[pair[1]].deviation
    product = x * y
    products = dict.fromkeys(("S2", "S3", "S3P", "S4", "S4P"), product)
    return products | {"S1": np.sqrt(product), "S2X": x * x, "S2Y": y * y}


def _too_faint(batch: Batch, pair: tuple[int, int], layout: Layout, sums: Array) -> Array:
    """Tell which maps have a scale, in any cell, whose power the working precision does not resolve."""
    plan = batch.plan
    if plan.geometry.dtype == "float64":
        return np.zeros(len(sums), bool)
    area, power, _ = layout.extras(sums)
    if plan.jackknife:
        area, power = area.sum(axis=2, keepdims=True), power.sum(axis=2, keepdims=True)
    faint = np.asarray((power < _FAINTEST[: plan.settings.scales] * area).any(axis=(1, 2, 3)))
    return faint & (batch.moments[pair[0]].deviation > 0) & (batch.moments[pair[1]].deviation > 0)


def _in_float64(batch: Batch) -> Batch:
    geometry = dataclasses.replace(batch.plan.geometry, dtype="float64")  # type: ignore[type-var]
    plan = dataclasses.replace(batch.plan, geometry=geometry)
    advice = "mask the brightest sources, or use a `transform=` or a lower resolution"
    size = budget.working_bytes(plan) * len(batch.places)
    memory.require(size, "measuring its faintest scales in float64", advice)
    return batch._replace(plan=plan, weights=None if batch.weights is None else batch.weights.astype(float))


@np.errstate(divide="ignore", invalid="ignore")
def _estimate(batch: Batch, pair: tuple[int, int], layout: Layout, sums: Array) -> Estimate:
    """Turn the `sums` of one pair, which are overwritten, into its statistics."""
    plan, jackknife = batch.plan, batch.plan.jackknife
    zeroth, centre = _zeroth_sums(batch, pair)
    size = sizes(batch, pair)
    whole, whole_zeroth = (each.sum(axis=2, keepdims=True) if jackknife else each for each in (sums, zeroth))
    found = _means(plan, layout, whole, size) | {"S0": _zeroth(whole_zeroth, centre)}

    if batch.weights is not None:
        observed, typical = _observed(plan, batch.weights, whole_zeroth[..., :1])
        left = found["sky_fraction"] / typical
        thin = ~(left >= np.minimum(FEWEST_LEFT / plan.pixel_counts, MOST_OF_A_CELL))  # as is NaN
        thin |= finer_than_the_gaps(plan.geometry, left * plan.pixel_counts[0] / observed)
        found["sky_fraction"][thin] = found["effective_pixels"][thin] = 0
    silent = (found["S1"] ** 2).max(axis=-1) <= NO_POWER * size["S2"][:, None, None, None]
    blank(found, silent | (found["sky_fraction"] == 0))
    if not jackknife:
        return Estimate(found, {})

    area, _, _ = layout.extras(sums)
    left, factors = jackknife.resamples(plan.geometry, sums, area)
    resamples = _means(plan, layout, left, size)
    factors = factors.take(layout.scale_of, axis=-1)
    for name in layout.entries:  # in place, since the resamples are many
        resamples[name] -= found[name]
        resamples[name] *= layout.view(factors, name).real
        resamples[name] += found[name]
    area, _, _ = np.split(zeroth, 3, axis=-1)
    left, factors = jackknife.resamples(plan.geometry, zeroth, area)
    left *= whole_zeroth[..., :1] / left[..., :1]  # or a smaller area would pass for a larger deviation
    resamples["S0"] = found["S0"] + (_zeroth(left, centre) - found["S0"]) * factors
    return Estimate(found, resamples)


def _means(plan: Plan, layout: Layout, sums: Array, size: Arrays) -> Arrays:
    """Turn sums into means in the fields' units, in place. They are NaN where there is no sky."""
    area, power, squares = layout.extras(sums)
    norm = np.where(area > 0, 1 / area, np.nan)
    found = {"sky_fraction": area / plan.pixel_counts}
    found["effective_pixels"] = np.where(squares > 0, power * power / squares, 0)
    for name, scales in layout.entries.items():
        by_entry = sums[..., layout.parts[name][0]].reshape(*sums.shape[:-1], len(scales), -1)
        by_entry *= (norm.take(scales, axis=-1) * size[name][:, None, None, None])[..., None]
        found[name] = layout.view(sums, name).real if name.startswith("S2") else layout.view(sums, name)
    return found


def _observed(plan: Plan, weights: Array, total: Array) -> tuple[Array, Array | float]:
    """Give ``[map, weighting, cell, 1]``: the pixels that have weight, and the weight of a whole one.

    That is their geometric mean, which a deep field hardly moves. `total` is the sum of the weights.
    """
    faintest, high = extremes(weights, plan.grid.ranks)
    if faintest >= high:
        return total / high, high
    cells, counts, means = plan.cells, [], []
    for weight in weights.swapaxes(0, 1):
        seen, logs = blockwise(np.sign, weight), blockwise(lambda block: np.log(block + (block == 0)), weight)
        if cells:
            sums = summary.regional_sums(plan.grid, logs, seen, np.zeros(len(weight)), plan.geometry, cells)
            count, mean = sums[..., 0], sums[..., 1] / sums[..., 0]
        else:
            moments = summary.moments(plan.grid, logs, seen)
            count, mean = moments.area[:, None], moments.mean[:, None]
        counts.append(count)
        means.append(mean)
    return np.stack(counts, axis=1)[..., None], np.exp(np.stack(means, axis=1))[..., None]


def blank(statistics: Arrays, void: Array) -> None:
    """Set to NaN every coefficient that uses a scale which is `void` ``[..., scale]``."""
    if not np.count_nonzero(void):
        return
    for name in statistics.keys() - {"S0", *axes.DIAGNOSTICS}:
        nothing = complex(np.nan, np.nan) if np.iscomplexobj(statistics[name]) else np.nan
        used = axes.scales_of(name, void.shape[-1])
        statistics[name][void[..., used].any(axis=-1)] = nothing


def zeroth_values(batch: Batch, pair: tuple[int, int]) -> Array:
    """Give the maps whose moments are S0: for a cross, the signed root of the two components' product."""
    x, y = pair
    return batch.values[x] if x == y else root_product(batch.values[x], batch.values[y])


def _zeroth_sums(batch: Batch, pair: tuple[int, int]) -> tuple[Array, Array]:
    """Give ``[map, weighting, region, 3]``: the sums of w, w d and w d^2; and the centre, where d is 0."""
    plan, (x, y) = batch.plan, pair
    has_spin = plan.spins[x] or plan.spins[y]
    weightings = [None] if batch.weights is None else list(batch.weights.swapaxes(0, 1))
    values, first = zeroth_values(batch, (x, x) if has_spin else pair), batch.moments[x]
    if x != y and not has_spin:
        first = summary.moments(plan.grid, values, batch.first_weights)
    centre = first.mean.copy()
    if plan.divisions:
        each = [
            summary.regional_sums(plan.grid, values, weights, centre, plan.geometry, plan.divisions)
            for weights in weightings
        ]
        sums = np.stack(each, axis=1)
    else:
        others = [summary.moments(plan.grid, values, weights) for weights in weightings[1:]]
        sums = np.empty((len(centre), len(weightings), 1, 3))
        for own, (mean, deviation, _, area, _) in zip(sums.swapaxes(0, 1), [first, *others], strict=True):
            shift = mean - centre
            own[:, 0].T[:] = area, area * shift, area * (deviation * deviation + shift * shift)
    if has_spin:  # E and B have no monopole, so S0 is that of zeros, with the same weights
        return sums * [1, 0, 0], np.zeros_like(centre)
    return sums, centre


def _zeroth(sums: Array, centre: Array) -> Array:
    area = sums[..., :1]
    shift, mean_square = sums[..., 1:2] / area, sums[..., 2:] / area
    variance = mean_square - shift * shift
    variance[variance < _ROUNDING * mean_square] = 0  # or its root would pass for a deviation
    return np.concatenate([centre[:, None, None, None] + shift, np.sqrt(variance / area)], axis=-1)
