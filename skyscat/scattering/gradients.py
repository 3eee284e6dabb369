"""Statistics as tensors, and the way from a loss's gradient for them to that for the maps."""

import functools
import math
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from skyscat.arrays import Array, Arrays, as_numpy, like
from skyscat.maps.fields import Field
from skyscat.scattering import budget
from skyscat.scattering.axes import DIAGNOSTICS
from skyscat.scattering.batches import Batch, batches, components_of
from skyscat.scattering.cascade import scatter
from skyscat.scattering.estimates import sizes, zeroth_values
from skyscat.scattering.geometry.base import region_labels
from skyscat.scattering.geometry.doubling import double_back
from skyscat.scattering.kernels.devices import Kernels
from skyscat.scattering.kernels.products import Products
from skyscat.scattering.kernels.tables import Partition, Patch, Stencil
from skyscat.scattering.plan import Plan

_TINY = np.finfo(float).tiny


class _Scattering(torch.autograd.Function):
    @staticmethod
    def forward(
        context: FunctionCtx, arrays: list[Array], pull_back: Callable[..., list[Array]], *maps: Tensor | None
    ) -> tuple[Tensor, ...]:
        context.pull_back = pull_back
        context.set_materialize_grads(False)
        context.save_for_backward(*maps)  # so that torch refuses a map that has changed since
        model = next(tensor for tensor in maps if tensor is not None)
        return tuple(like(array, model) for array in arrays)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: FunctionCtx, *slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        _, _, *wanted = context.needs_input_grad
        each = zip(context.saved_tensors, context.pull_back(*slopes), wanted, strict=True)
        gradients = [_like_map(gradient, tensor) if needed else None for tensor, gradient, needed in each]
        return None, None, *gradients


def _like_map(gradient: Array, tensor: Tensor) -> Tensor:
    """Round a gradient before it moves to its map's device, which may have no double precision."""
    return torch.from_numpy(gradient).reshape(tensor.shape).to(tensor.dtype).to(tensor.device)


def attached(
    plan: Plan,
    field: Field,
    kernels: Kernels,
    results: list[Arrays],
    model: Tensor,
    as_given: Callable[[Array], Array],
) -> list[Arrays]:
    """Give each pair's statistics as tensors on the device of `model`, joined to those of the field.

    `as_given` lays a gradient out as the field's tensors are.
    """
    keys = [(pair, name) for pair, arrays in enumerate(results) for name in arrays if name not in DIAGNOSTICS]

    def pull_back(*slopes: Tensor | None) -> list[Array]:
        given: list[Arrays] = [{} for _ in results]
        for (pair, name), slope in zip(keys, slopes, strict=True):
            if slope is not None:
                given[pair][name] = np.where(np.isnan(results[pair][name]), 0, as_numpy(slope))
        return [as_given(gradient) for gradient in _of_field(plan, field, kernels, results, given)]

    arrays = [results[pair][name] for pair, name in keys]
    if field.tensors:
        maps = [t for channel in field.channels for t in channel.tensors or [None] * len(channel.components)]
        arrays = _Scattering.apply(arrays, pull_back, *maps)
    joined = [dict(each) for each in results]
    for (pair, name), array in zip(keys, arrays, strict=True):
        joined[pair][name] = like(array, model)
    return joined


def _of_field(
    plan: Plan, field: Field, kernels: Kernels, results: list[Arrays], slopes: list[Arrays]
) -> list[Array]:
    """Give the gradient ``[map, pixel]`` of each component of a field, which is zero at missing pixels.

    For each pair, `slopes` has the gradient for some of its `results`.
    """
    count, leading = math.prod(plan.batch_shape), len(plan.batch_shape) + bool(plan.cells)

    def of_batch(each: list[Arrays], places: Array) -> list[Arrays]:
        """Give each pair's arrays as ``[map, 1, cell, ...]``."""
        return [{n: a.reshape(count, -1, *a.shape[leading:])[places] for n, a in one.items()} for one in each]

    results = [{name: result[name] for name in ("S0", "sky_fraction")} for result in results]
    components = components_of(plan, field)
    totals = [np.zeros(component.maps.shape, component.maps.dtype) for component in components]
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
    tape = _Tape(batch, kernels, of_sums / largest[:, None, None, None])
    scatter(batch, cast(Kernels, tape))
    standardised = tape.rewound()
    for of_standardised, values, moments, spin in zip(
        standardised, batch.values, batch.moments, plan.spins, strict=True
    ):
        gradient = of_standardised.astype(values.dtype, copy=False)  # which has the range for the map's unit
        if not spin:  # a scalar's mean was subtracted
            through_mean = gradient.sum(axis=1, dtype=float) / moments.area.clip(_TINY)
            through_mean = through_mean.astype(values.dtype)[:, None]
            gradient -= through_mean if batch.weights is None else through_mean * batch.first_weights
        gradient *= (largest / np.where(moments.deviation > 0, moments.deviation, 1))[:, None]
        gradients.append(gradient)
    return gradients


@np.errstate(all="ignore")
def _of_zeroth(batch: Batch, pair: tuple[int, int], zeroth: Array, slope: Array) -> dict[int, Array]:
    """Differentiate S0, which with its `slope` is ``[map, 1, cell, 2]``, for each component of the pair."""
    plan, (x, y), values = batch.plan, pair, zeroth_values(batch, pair)
    weights = np.broadcast_to(1.0 if batch.weights is None else batch.weights[:, 0], values.shape)
    labels, area = np.zeros(1, int), batch.moments[x].area[:, None]
    if plan.cells:
        labels = region_labels(plan.geometry, plan.cells)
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


class _Tape:
    """`Kernels` that note the transpose of each call, for the gradient of ``sum(of_sums * scatter(batch))``.

    Every array has a *slope*, its own gradient. That is allocated when a transpose first asks for it,
    and freed with the last. A linear step keeps only slopes, so its arrays are freed as usual.
    """

    def __init__(self, batch: Batch, kernels: Kernels, of_sums: Array) -> None:
        self.kernels, self.of_sums, self.put = kernels, of_sums, kernels.put
        self._gradients = {id(v): np.zeros(v.shape, batch.plan.geometry.dtype) for v in batch.values}
        self._slopes: dict[int, Callable[[], Array]] = {}
        self._back: list[Callable[[], None]] = []

    def rewound(self) -> list[Array]:
        """Run the transposes, last first. Give the gradient for each standardised component."""
        self._slopes.clear()
        while self._back:
            self._back.pop()()
        return list(self._gradients.values())

    def allocate(self, maps: int, rows: int, channels: int, dtype: str, clear: bool) -> Array:
        return self._with_slope(self.kernels.allocate(maps, rows, channels, dtype, clear), dtype)

    def workspace(self, maps: int, rows: int, channels: int, dtype: str) -> Array:
        return self._with_slope(self.kernels.workspace(maps, rows, channels, dtype), dtype)

    def _with_slope(self, array: Array, dtype: str) -> Array:
        maps, rows, channels, _ = array.shape
        self._slopes[id(array)] = functools.cache(
            lambda: self.kernels.allocate(maps, rows, channels, dtype, True)
        )
        return array

    def pack(self, values: Array, pixels: Array, scaling: Array, mask: Array, out: Array, at: int) -> None:
        self.kernels.pack(values, pixels, scaling, mask, out, at)
        gradient, slope = self._gradients[id(values)], self._slopes[id(out)]
        self._back.append(lambda: self.kernels.pack_back(gradient, pixels, mask, slope(), at))

    def copy_rows(self, source: Array, channels: range, copies: Array, out: Array) -> None:
        self.kernels.copy_rows(source, channels, copies, out)
        of_source, of_out = self._slopes[id(source)], self._slopes[id(out)]
        self._back.append(lambda: self.kernels.copy_rows_back(of_source(), channels, copies, of_out()))

    def average(
        self, source: Array, channels: range, mask: Array, of: int, stencil: Stencil, out: Array
    ) -> None:
        self.kernels.average(source, channels, mask, of, stencil, out)
        of_source, of_out = self._slopes[id(source)], self._slopes[id(out)]
        self._back.append(
            lambda: self.kernels.average_back(of_source(), channels, mask, of, stencil, of_out())
        )

    def combine(
        self, source: Array, mask: Array, stencil: Stencil, signs: Array, out: Array, at: int
    ) -> None:
        self.kernels.combine(source, mask, stencil, signs, out, at)
        of_source, of_out = self._slopes[id(source)], self._slopes[id(out)]
        self._back.append(lambda: self.kernels.combine_back(of_source(), mask, stencil, signs, of_out(), at))

    def write_moduli(self, fields: Array, inputs: int, mask: Array, patch: Patch) -> None:
        self.kernels.write_moduli(fields, inputs, mask, patch)
        slope = self._slopes[id(fields)]
        self._back.append(lambda: self.kernels.write_moduli_back(fields, inputs, patch, slope()))

    def add_products(
        self, fields: Array, mask: Array, patch: Patch, parts: Partition, wanted: Products, _: Array
    ) -> None:
        slope = self._slopes[id(fields)]  # the sums themselves are known, and are not taken again
        self._back.append(
            lambda: self.kernels.add_products_back(fields, mask, patch, parts, wanted, self.of_sums, slope())
        )
