"""Maps of depth: the deviation of the noise in each pixel, as `noise=` gives it."""

import os
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError
from skyscat.maps.fields import Field
from skyscat.maps.fill import KEEP_ALL
from skyscat.maps.grid import Grid
from skyscat.maps.skymap import SkyMap
from skyscat.maps.units import converted, in_unit
from skyscat.pipeline import as_field
from skyscat.sphere.healpix import looked_up
from skyscat.sphere.resampling import summed

Depth: TypeAlias = "SkyMap | PathLike | ArrayLike"
Depths: TypeAlias = "Depth | Mapping[str, Depth]"  # one for all channels, or one for each


def is_depth_map(noise: object) -> bool:
    """Tell a map of noise from a level or a range."""
    return isinstance(noise, SkyMap | str | os.PathLike) or np.size(in_unit(noise, None)) > 2


def noise_on(
    grid: Grid, noise: "Depth | None", nest: bool | None, unit: str | None, given: Field | None = None
) -> tuple[Array, Array | None]:
    """Bring a map of the noise in each of its own pixels to a grid's resolution, and give its pixels too.

    A missing pixel is not observed. `given` is a channel before it was averaged down with its weights.
    """
    field = as_field(noise, grid.geometry, nest=nest, fill=KEEP_ALL).nested().hidden()  # type: ignore[arg-type]
    values = converted(field.scalar.components[0].astype(float), field.scalar.unit, unit)
    if (values < 0).any() or not (values > 0).any():
        raise InputError("must hold the deviation in each pixel, none negative and not all zero")
    if None not in (grid.frame, field.grid.frame) and field.grid.frame != grid.frame:
        raise InputError(
            f"is in the {field.grid.frame} frame and the maps in {grid.frame}; turn it with rotated()"
        )
    own, pixels = field.grid.nside, field.grid.pixels
    if field.batch_shape or (field.grid.shape != grid.shape and (own or 0) <= (grid.nside or 0)):
        shape = (*field.batch_shape, *field.grid.shape)
        raise InputError(f"has the shape {shape}, where the maps have {grid.shape}")
    if not (own and grid.nside) or own == grid.nside:
        return values, pixels
    # A new pixel is the weighted mean of those of its parts that were observed, however few.
    weights, each = 1.0 * ~np.isnan(values), (own // grid.nside) ** 2
    if given and given.grid.nside == own:
        weights *= looked_up(given.channels[0].footprint, given.grid.pixels, np.asarray(field.grid.held), 0)
    variances, parents = summed(np.nan_to_num(weights * values) ** 2, pixels, each)
    totals, _ = summed(weights, pixels, each)
    return np.sqrt(variances) / np.where(totals > 0, totals, np.nan), parents
