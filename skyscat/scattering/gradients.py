"""From the gradient of a loss with respect to the coefficients to that with respect to the maps."""

import math

import numpy as np

from skyscat.arrays import Array, Arrays
from skyscat.maps.fields import Field
from skyscat.scattering import budget, summary
from skyscat.scattering.batches import Batch, batches, components_of
from skyscat.scattering.cascade import scatter_back
from skyscat.scattering.estimates import sizes, zeroth_values
from skyscat.scattering.geometry.base import region_labels
from skyscat.scattering.geometry.doubling import double_back
from skyscat.scattering.kernels.devices import Kernels
from skyscat.scattering.plan import Plan

_TINY = np.finfo(float).tiny


def pull_back(
    plan: Plan, field: Field, kernels: Kernels, results: list[Arrays], slopes: list[Arrays]
) -> list[Array]:
    """Give the gradient ``[map, pixel]`` of each component of a field, which is zero at missing pixels.

    For each pair, `slopes` has the gradient for some of its `results`. Where one is NaN, it is ignored.
    """
    count, leading = math.prod(plan.batch_shape), len(plan.batch_shape) + bool(plan.settings.cells)

    def of_batch(each: list[Arrays], places: Array) -> list[Arrays]:
        """Give each pair's arrays as ``[map, 1, cell, ...]``."""
        return [{n: a.reshape(count, -1, *a.shape[leading:])[places] for n, a in one.items()} for one in each]

    slopes = [
        {name: np.where(np.isnan(result[name]), 0, slope) for name, slope in given.items()}
        for result, given in zip(results, slopes, strict=True)
    ]
    results = [{name: result[name] for name in ("S0", "sky_fraction")} for result in results]
    components = [summary.flattened(values, plan.grid, plan.batch_shape) for values in components_of(field)]
    totals = [np.zeros(component.maps.shape) for component in components]
    for batch in batches(plan, field, budget.batch_size(plan, backwards=True)):
        found = _of_batch(
            batch.at_finest_scale(), kernels, of_batch(results, batch.places), of_batch(slopes, batch.places)
        )
        for total, gradient, component in zip(totals, found, components, strict=True):
            if plan.settings.doubled:
                gradient = double_back(gradient, batch.first_weights, plan.geometry)
            for index, row in zip(component.chosen[batch.places.ravel()], gradient, strict=True):
                total[index] += row
    return totals


def _of_batch(batch: Batch, kernels: Kernels, results: list[Arrays], slopes: list[Arrays]) -> list[Array]:
    """Differentiate every statistic of every pair, for each component of a batch at the finest scale."""
    of_zeroth = [given.pop("S0", None) for given in slopes]
    gradients = _of_scales(batch, kernels, results, slopes)
    for pair, result, slope in zip(batch.plan.pairs, results, of_zeroth, strict=True):
        if slope is not None and slope.any() and not any(batch.plan.spins[i] for i in pair):
            for component, gradient in _of_zeroth(batch, pair, result["S0"], slope).items():
                gradients[component] += gradient
    return gradients


def _of_scales(batch: Batch, kernels: Kernels, results: list[Arrays], slopes: list[Arrays]) -> list[Array]:
    """Differentiate S1 to S4. They are homogeneous, so a map's deviation counts as a constant."""
    plan = batch.plan
    of_sums = plan.new_sums(*batch.places.shape)
    for pair, layout, own, result, given in zip(
        plan.pairs, plan.layouts, plan.by_pair(of_sums), results, slopes, strict=True
    ):
        size = sizes(batch, pair)
        for name, slope in given.items():
            by_map = np.nan_to_num(size[name]).reshape(-1, *[1] * (slope.ndim - 1))
            layout.view(own, name)[...] = slope * by_map
        area = (result["sky_fraction"] * plan.pixel_counts)[..., layout.scale_of]
        own /= np.where(area > 0, area, np.inf)
    largest = abs(of_sums).max(axis=(1, 2, 3)).clip(_TINY)  # keeps float32 in range

    gradients = []
    standardised = scatter_back(batch, kernels, of_sums / largest[:, None, None, None])
    for of_standardised, moments, spin in zip(standardised, batch.moments, plan.spins, strict=True):
        gradient = (
            of_standardised * (largest / np.where(moments.deviation > 0, moments.deviation, 1))[:, None]
        )
        if not spin:  # a scalar's mean was subtracted
            through_mean = (gradient.sum(axis=1) / moments.area.clip(_TINY))[:, None]
            gradient -= through_mean if batch.weights is None else through_mean * batch.first_weights
        gradients.append(gradient)
    return gradients


@np.errstate(all="ignore")
def _of_zeroth(batch: Batch, pair: tuple[int, int], zeroth: Array, slope: Array) -> dict[int, Array]:
    """Differentiate S0, which with its `slope` is ``[map, 1, cell, 2]``, for each component of the pair."""
    plan, (x, y), values = batch.plan, pair, zeroth_values(batch, pair)
    weights = np.broadcast_to(1.0 if batch.weights is None else batch.weights[:, 0], values.shape)
    labels, area = np.zeros(1, int), batch.moments[x].area[:, None]
    if plan.settings.cells:
        labels = region_labels(plan.geometry, plan.settings.cells)
        area = np.array([np.bincount(labels, row, plan.regions) for row in weights])
    (mean, error), (of_mean, of_error) = np.moveaxis(zeroth[:, 0], -1, 0), np.moveaxis(slope[:, 0], -1, 0)
    per_departure = np.where(error > 0, of_error / (error * area**2), 0)
    gradient = weights * ((of_mean / area)[:, labels] + per_departure[:, labels] * (values - mean[:, labels]))
    if x == y:
        return {x: np.where(weights > 0, gradient, 0)}
    counted = (weights > 0) & (values != 0)
    return {
        own: np.where(counted, gradient * batch.values[other] / (2 * abs(values)), 0)
        for own, other in ((x, y), (y, x))
    }
