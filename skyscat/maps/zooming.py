"""A `Field` as it would look from another distance, on its own grid."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from skyscat.arrays import Array
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.smoothing import smoothed
from skyscat.sphere import healpix, resampling

_INTERPOLATION = 1.0  # the FWHM, in pixels, of the beam that smooths as much as a linear interpolation
_SAMPLE = 1000  # pixels, from which the middle of a footprint is known to a few degrees


def zoomed(field: Field, distance: float, random: Generator) -> Field:
    """See one field, and its mask, from `distance` times as far. NaN is not read, and moves with the field.

    A flat field is mirrored at its edges. A sky, which must be NESTED, is zoomed about the middle of its
    footprint, or if it has none about a `random` point. The far hemisphere mirrors the near one.
    """
    grid = field.grid
    moved: Callable[[Array], Array] = functools.partial(_on_flat_grid, distance=distance)
    if grid.nside:
        seen = random.choice(np.flatnonzero(field.footprint), _SAMPLE)
        directions = healpix.vectors(grid.nside, seen if grid.pixels is None else grid.pixels[seen])
        axis = np.linalg.eigh(directions.T @ directions)[1][:, -1]
        centre = np.copysign(1, directions.mean(axis=0) @ axis) * axis
        distance **= 1 / abs(directions @ axis).mean()  # the zoom fades as this cosine, away from the centre
        moved = functools.partial(
            resampling.zoomed, pixels=grid.pixels, nside=grid.nside, centre=centre, distance=distance
        )

    def of_channel(channel: Channel, blurred: Channel) -> Channel:
        pairs = zip(channel.components, blurred.components, strict=True)
        sharp = [(2 * own - soft).astype(own.dtype) for own, soft in pairs]  # to undo the interpolation
        values = moved(sharp[0] + 1j * sharp[1] if channel.spin else sharp[0])
        components = (values.real, values.imag) if channel.spin else (values,)
        weights = None if channel.weights is None else np.nan_to_num(moved(channel.weights))
        return dataclasses.replace(channel, components=components, weights=weights)

    blurred = smoothed(field, _INTERPOLATION, roughly=True)
    return Field(grid, tuple(map(of_channel, field.channels, blurred.channels)))


def _on_flat_grid(values: Array, distance: float) -> Array:
    """Zoom a scalar, or Q + iU, about its middle. Beside a gap, take the nearest pixel."""
    for axis, count in enumerate(values.shape):
        positions = (count - 1) / 2 + distance * (np.arange(count) - (count - 1) / 2)
        reflections, within = np.divmod(positions, max(count - 1, 1))
        is_mirrored = reflections % 2 == 1
        positions = np.where(is_mirrored, count - 1 - within, within)
        lines = np.moveaxis(values, axis, -1)
        below, above, nearest = (lines[..., to(positions).astype(int)] for to in (np.floor, np.ceil, np.rint))
        lines = below + (positions % 1).astype(values.real.dtype) * (above - below)
        lines = np.where(np.isnan(lines), nearest, lines)
        values = np.moveaxis(np.where(is_mirrored, lines.conj(), lines), -1, axis)
    return np.ascontiguousarray(values)
