"""What a mask leaves of each scale.

Missing pixels are never read. Those next to present ones are bridged by a local average, so
that a stencil which lacks a little still gives a coefficient; that coefficient then counts for
less, and for nothing once the stencil lacks too much. Moduli are treated in the same way, or a
hole in them would pass for non-Gaussianity.
"""

from typing import NamedTuple

import numpy as np

from skyscat._typing import Array
from skyscat.kernels.averages import average, reliability
from skyscat.kernels.packing import pack, refresh_ghosts
from skyscat.kernels.tables import Level, empty_fields

PRESENT = 0.2  # cover above which a coarse pixel has a value of its own
COMPLETE = 0.7  # cover from which that value is fully trusted
LEAST_ENERGY = 0.7  # share of a wavelet's energy that must fall on trusted pixels

_PLANE = range(1)


class Coverage(NamedTuple):
    """The masks of one scale, each ``[mask, row, 1, lane]``.

    Attributes
    ----------
    field, moduli
        How much of each pixel of the field, and of its moduli, was observed; None for all.
    weight
        The weight of each slot in the means.

    """

    field: Array | None
    moduli: Array | None
    weight: Array


def coverages(weight: Array | None, slots: Array, levels: list[Level]) -> list[Coverage]:
    """Carry the weights ``[mask, pixel]`` through every scale."""
    if weight is None:
        return [Coverage(None, None, level.owned) for level in levels]
    masks, dtype = len(weight), levels[0].owned.dtype
    soft = empty_fields(masks, levels[0].rows, 1, dtype)
    pack(weight, slots, np.zeros(masks), np.ones(masks), None, soft)
    field = np.greater(soft, 0, out=empty_fields(masks, levels[0].rows, 1, dtype))
    carried: Array | None = None
    result = []
    for level, coarser in zip(levels, [*levels[1:], None], strict=True):
        moduli = _reliability(field, level)
        if carried is not None:
            moduli *= carried
        share = _reliability(moduli, level)
        share *= soft
        share *= level.owned
        result.append(Coverage(field, moduli, share))
        if coarser is not None:
            soft, field, carried = (_down(p, level, coarser) for p in (soft, field, moduli))
            field *= field > PRESENT
            carried = np.minimum(carried / COMPLETE, 1) * (carried > PRESENT)
    return result


def _reliability(cover: Array, level: Level) -> Array:
    out = empty_fields(len(cover), level.rows, 1, cover.dtype)
    reliability(cover, level.envelope, COMPLETE, LEAST_ENERGY, out)
    refresh_ghosts(out, _PLANE, level.ghosts)
    return out


def _down(plane: Array, level: Level, coarser: Level) -> Array:
    assert level.down is not None
    out = empty_fields(len(plane), coarser.rows, 1, plane.dtype)
    average(plane, _PLANE, None, level.down, out)
    refresh_ghosts(out, _PLANE, coarser.ghosts)
    return out


def bridge(fields: Array, channels: range, cover: Array | None, level: Level) -> None:
    """Ready freshly computed `channels` for a stencil: fill their ghosts and their gaps."""
    refresh_ghosts(fields, channels, level.ghosts)
    if cover is not None:
        average(fields, channels, cover, level.envelope, fields)
        refresh_ghosts(fields, channels, level.ghosts)
