"""The scattering cascade, for any geometry.

At each scale, the field x and every modulus M = |x * psi| of that scale or a finer one are
channels at that scale's resolution. For each orientation of the next wavelet, S2, S3 and S4 are
then means of products of the filtered channels.
"""

import math

import numpy as np

from skyscat._typing import Array
from skyscat.covariance.layout import layout_of
from skyscat.covariance.masking import bridge, covered_patches
from skyscat.geometry.base import Geometry, cached
from skyscat.kernels.averages import average
from skyscat.kernels.packing import copy_rows, pack
from skyscat.kernels.products import add_products
from skyscat.kernels.tables import FIELD, MODULI, Partition, empty_fields, partition
from skyscat.kernels.wavelets import write_moduli


def scatter(
    geometry: Geometry,
    scales: int,
    inputs: list[tuple[Array, Array]],
    weights: Array | None,
    divisions: list[int | None],
) -> Array:
    """Give ``[map, weighting, region, element]``: the weighted sums that `layout_of` describes.

    Parameters
    ----------
    inputs
        For one field or two: the values ``[map, pixel]``, and the offset and gain ``[map, 2]``
        that standardise them.
    weights
        ``[map or 1, weighting, pixel]``, or None.
    divisions
        For each scale, into which of the geometry's regions to split the sums. With None they
        all go to region 0.

    """
    maps, sides, dtype = len(inputs[0][0]), len(inputs), geometry.dtype
    layout, added = layout_of(geometry.orientations, scales, sides), sides * geometry.orientations
    regions = geometry.region_count(divisions[0]) if divisions[0] else 1
    weightings = 1 if weights is None else weights.shape[1]
    totals = np.zeros((maps, weightings, regions, len(layout.scale_of)))
    store = coarse = totals
    for scale, band, patch, cover in covered_patches(geometry, scales, weights):
        channels = sides + (scale + 1) * added
        x, moduli = range(sides), range(sides, channels)
        fields = empty_fields(maps, patch.rows, channels, dtype)
        if band == 0:
            store = coarse
            if scale + 1 < scales:
                coarse = empty_fields(maps, geometry.store_rows(scale + 1), channels, dtype)
        if scale:
            copy_rows(store, range(channels - added), patch.sources, fields)
        else:
            for side, (values, scaling) in enumerate(inputs):
                pack(values, patch.sources, scaling, cover, fields, side)
        bridge(fields, x, cover, FIELD, patch)
        write_moduli(fields, sides, cover, patch)
        copy_rows(fields, range(channels - added, channels), patch.ghosts, fields)
        bridge(fields, moduli, cover, MODULI, patch)
        cuts = divisions[scale]
        parts = _partition(geometry, scale, band, cuts) if cuts else patch.whole
        add_products(fields, cover, patch, parts, layout.plans[scale], totals)
        if scale + 1 < scales and patch.down:
            average(fields, x, cover, FIELD, patch.down, coarse)
            average(fields, moduli, cover, MODULI, patch.down, coarse)
        del fields
    return totals


@cached
def _partition(geometry: Geometry, scale: int, band: int, divisions: int) -> Partition:
    regions = geometry.regions(scale, geometry.pixels(scale, band), divisions)
    return partition(geometry.patch(scale, band).whole.order, regions)


@cached
def region_labels(geometry: Geometry, divisions: int) -> Array:
    """Give the region of each pixel of the input."""
    labels = np.empty(
        math.prod(geometry.shape(0)), np.min_scalar_type(max(geometry.region_count(divisions), 256))
    )
    for start in range(0, len(labels), 2**20):
        block = labels[start : start + 2**20]
        block[:] = geometry.regions(0, start + np.arange(len(block)), divisions)
    return labels
