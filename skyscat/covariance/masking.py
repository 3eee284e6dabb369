"""What a mask leaves of each scale.

Missing pixels are never read. Those next to present ones are bridged by a local average, so
that a stencil which lacks a little still gives a coefficient; that coefficient then counts for
less, and for nothing once the stencil lacks too much. Moduli are treated in the same way, or a
hole in them would pass for non-Gaussianity.
"""

from collections.abc import Iterator

import numpy as np

from skyscat._typing import Array
from skyscat.geometry.base import Geometry
from skyscat.kernels.averages import average, reliability, settle_cover, start_cover
from skyscat.kernels.lanes import LANES
from skyscat.kernels.packing import copy_rows, pack
from skyscat.kernels.tables import FIELD, MODULI, TRUST, WEIGHTS, Patch, empty_fields

PRESENT = 0.2  # cover above which a coarse pixel has a value of its own
COMPLETE = 0.7  # cover from which that value is fully trusted
LEAST_ENERGY = 0.7  # share of a wavelet's energy that must fall on trusted pixels


def covered_patches(
    geometry: Geometry, scales: int, weights: Array | None
) -> Iterator[tuple[int, int, Patch, Array]]:
    """Yield the scale, band, tables and cover of every patch, finest first.

    `weights` is ``[mask, weighting, pixel]``. The weightings of a mask are zero at the same pixels.
    """
    no_cover = np.empty((0, 1, 1, LANES), geometry.dtype)
    store = coarse = no_cover
    for scale in range(scales):
        if weights is not None:
            masks, channels = len(weights), range(WEIGHTS + weights.shape[1])
            store = coarse
            if scale + 1 < scales:
                coarse = empty_fields(masks, geometry.store_rows(scale + 1), len(channels), geometry.dtype)
        for band in range(geometry.bands(scale)):
            patch = geometry.patch(scale, band)
            if weights is None:
                yield scale, band, patch, no_cover
                continue
            cover = empty_fields(masks, patch.rows, len(channels), geometry.dtype)
            if scale:
                copy_rows(store, channels, patch.sources, cover)
                settle_cover(cover, PRESENT, COMPLETE)
            else:
                as_is = np.full((masks, 2), (0.0, 1.0))
                for k in range(weights.shape[1]):
                    pack(weights[:, k], patch.sources, as_is, no_cover, cover, WEIGHTS + k)
                start_cover(cover)
            reliability(cover, FIELD, patch.envelope, COMPLETE, LEAST_ENERGY)
            copy_rows(cover, range(MODULI, MODULI + 1), patch.ghosts, cover)
            reliability(cover, MODULI, patch.envelope, COMPLETE, LEAST_ENERGY)
            yield scale, band, patch, cover
            if scale + 1 < scales and patch.down:
                average(cover, channels, no_cover, FIELD, patch.down, coarse)


def bridge(fields: Array, channels: range, cover: Array, of: int, patch: Patch) -> None:
    """Fill the gaps that channel `of` of the cover leaves in `channels`."""
    if len(cover):
        average(fields, channels, cover, of, patch.envelope, fields)
        copy_rows(fields, channels, patch.ghosts, fields)


def pixel_weights(geometry: Geometry, scales: int, weight: Array | None) -> list[Array]:
    """Give the weight of each pixel in the means of each scale, for one `weight` ``[pixel]``."""
    maps = [np.zeros(geometry.shape(scale)) for scale in range(scales)]
    weights = None if weight is None else weight[None, None]
    for scale, band, patch, cover in covered_patches(geometry, scales, weights):
        entries = patch.whole.order
        share = patch.areas[patch.area_of[entries]]
        if len(cover):
            rows = patch.wavelet.rows[entries]
            share = share * cover[0, rows, TRUST] * cover[0, rows, WEIGHTS]
        maps[scale].ravel()[geometry.pixels(scale, band)[share > 0]] = share[share > 0]
    return maps
