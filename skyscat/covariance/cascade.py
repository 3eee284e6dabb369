"""The scattering cascade and its gradient, for any geometry and device.

At each scale, the field x and every modulus M = |x * psi| of that scale or a finer one are
channels at that scale's resolution. For each orientation of the next wavelet, S2, S3 and S4 are
then means of products of the filtered channels.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from skyscat._typing import Array
from skyscat.covariance.layout import layout_of
from skyscat.covariance.masking import bridge, bridge_back, covered_patches
from skyscat.geometry.base import Geometry, cached
from skyscat.kernels.devices import Kernels
from skyscat.kernels.tables import FIELD, MODULI, Partition, Patch, partition


class Cascade(NamedTuple):
    """One pass over some maps.

    Attributes
    ----------
    divisions
        For each scale, into which of the geometry's regions to split the sums. With None they
        all go to region 0.
    inputs
        For one field or two: the values ``[map, pixel]``, and the offset and gain ``[map, 2]``
        that standardise them.
    weights
        ``[map or 1, weighting, pixel]``, or None.

    """

    geometry: Geometry
    kernels: Kernels
    divisions: list[int | None]
    inputs: list[tuple[Array, Array]]
    weights: Array | None


class _Level(NamedTuple):
    """A patch with its channels: the field `x`, and the `moduli`, which end with the `new` ones."""

    scale: int
    patch: Patch
    parts: Partition
    cover: Any
    fields: Any
    x: range
    moduli: range
    new: range


def _levels(cascade: Cascade) -> Iterator[_Level]:
    """Yield every patch, finest first."""
    whole, kernels, divisions, inputs, weights = cascade
    geometry = whole if weights is None else whole.around(weights)
    maps, sides, scales, dtype = len(inputs[0][0]), len(inputs), len(divisions), geometry.dtype
    store = coarse = None
    for scale, band, patch, cover in covered_patches(geometry, scales, weights):
        channels = sides + (scale + 1) * sides * geometry.orientations
        x, moduli, new = (
            range(sides),
            range(sides, channels),
            range(channels - sides * geometry.orientations, channels),
        )
        cover, fields = kernels.put(cover), kernels.allocate(maps, patch.rows, channels, dtype)
        if band == 0:
            store = coarse
            if scale + 1 < scales:
                coarse = kernels.allocate(
                    maps, geometry.store_rows(scale + 1), channels, dtype, geometry.partial
                )
        if scale:
            kernels.copy_rows(store, range(new.start), patch.sources, fields)
        else:
            for side, (values, scaling) in enumerate(inputs):
                kernels.pack(values, patch.sources, scaling, cover, fields, side)
        bridge(kernels, fields, x, cover, FIELD, patch)
        kernels.write_moduli(fields, sides, cover, patch)
        kernels.copy_rows(fields, new, patch.ghosts, fields)
        bridge(kernels, fields, moduli, cover, MODULI, patch)
        parts = _partition(geometry, scale, band, cuts) if (cuts := divisions[scale]) else patch.whole
        yield _Level(scale, patch, parts, cover, fields, x, moduli, new)
        if scale + 1 < scales:
            kernels.average(fields, x, cover, FIELD, patch.down, coarse)
            kernels.average(fields, moduli, cover, MODULI, patch.down, coarse)
        del fields


def scatter(cascade: Cascade) -> Array:
    """Give ``[map, weighting, region, element]``: the weighted sums that `layout_of` describes."""
    geometry, kernels, divisions, inputs, weights = cascade
    layout = layout_of(geometry.orientations, len(divisions), len(inputs))
    regions = geometry.region_count(divisions[0]) if divisions[0] else 1
    weightings = 1 if weights is None else weights.shape[1]
    totals = np.zeros((len(inputs[0][0]), weightings, regions, len(layout.scale_of)))
    for level in _levels(cascade):
        kernels.add_products(
            level.fields, level.cover, level.patch, level.parts, layout.plans[level.scale], totals
        )
        del level
    return totals


def scatter_back(cascade: Cascade, totals: Array) -> list[Array]:
    """Give the gradient of ``sum(totals * scatter(cascade))`` for each standardised field.

    There must be one weighting. The steps are those of `_levels`, backwards.
    """
    geometry, kernels, divisions, inputs, _ = cascade
    layout, maps = layout_of(geometry.orientations, len(divisions), len(inputs)), len(totals)
    gradients = [np.zeros(values.shape, geometry.dtype) for values, _ in inputs]
    levels = list(_levels(cascade))
    stores: dict[int, Any] = {}
    while levels:
        scale, patch, parts, cover, fields, x, moduli, new = levels.pop()
        slopes = kernels.allocate(maps, patch.rows, new.stop, geometry.dtype, True)
        stores.pop(scale + 2, None)
        if scale + 1 in stores:
            kernels.average_back(slopes, x, cover, FIELD, patch.down, stores[scale + 1])
            kernels.average_back(slopes, moduli, cover, MODULI, patch.down, stores[scale + 1])
        kernels.add_products_back(fields, cover, patch, parts, layout.plans[scale], totals, slopes)
        bridge_back(kernels, slopes, moduli, cover, MODULI, patch)
        kernels.copy_rows_back(slopes, new, patch.ghosts, slopes)
        kernels.write_moduli_back(fields, len(x), patch, slopes)
        bridge_back(kernels, slopes, x, cover, FIELD, patch)
        if scale:
            if scale not in stores:
                stores[scale] = kernels.allocate(
                    maps, geometry.store_rows(scale), new.start, geometry.dtype, True
                )
            kernels.copy_rows_back(stores[scale], range(new.start), patch.sources, slopes)
        else:
            for side, gradient in enumerate(gradients):
                kernels.pack_back(gradient, patch.sources, cover, slopes, side)
    return gradients


@cached
def _partition(geometry: Geometry, scale: int, band: int, divisions: int) -> Partition:
    regions = geometry.regions(scale, geometry.pixels(scale, band), divisions)
    return partition(geometry.patch(scale, band).whole.order, regions)


@cached
def region_labels(geometry: Geometry, divisions: int) -> Array:
    """Give the region of each pixel of the input."""
    dtype = np.min_scalar_type(max(geometry.region_count(divisions), 256))
    labels = np.empty(math.prod(geometry.shape(0)), dtype)
    for start in range(0, len(labels), 2**20):
        block = labels[start : start + 2**20]
        block[:] = geometry.regions(0, start + np.arange(len(block)), divisions)
    return labels
