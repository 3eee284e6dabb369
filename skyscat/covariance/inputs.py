"""From the arguments of a call to flat batches of values and weights, in one ordering."""

import itertools
import math
import os
from typing import Any, NamedTuple

import numpy as np

from skyscat import healpix
from skyscat.arrays import Array
from skyscat.errors import InputError, about
from skyscat.io.maps import read_mask
from skyscat.io.skymap import SkyMap
from skyscat.masks import as_weights, check_frames, weights_for
from skyscat.missing import as_floats


class Batch(NamedTuple):
    """Fields and masks, each ``[item, pixel]``, and which of them make each result.

    Attributes
    ----------
    fields
        One array, or two for cross statistics.
    picks
        For each of `fields`, then for `masks` if there are any, the item of each result.
    leading, shape
        The shape of the batch of results, and of one field.

    """

    fields: list[Array]
    masks: Array | None
    picks: list[Array]
    leading: tuple[int, ...]
    shape: tuple[int, ...]
    nest: bool
    frame: str | None
    unit: str | None


def _skymaps(data: Any) -> list[SkyMap]:
    items = list(data) if isinstance(data, list | tuple) else [data]
    maps = [item for item in items if isinstance(item, SkyMap)]
    if maps and len(maps) < len(items):
        raise InputError("a batch must hold only SkyMaps or only arrays")
    return maps


def _joined(data: Any, arrays: list[Array]) -> Array:
    if len({len(array) for array in arrays}) > 1:
        raise InputError("the maps of a batch must have one nside; bring them to it with degraded()")
    return arrays[0] if isinstance(data, SkyMap) else np.stack(arrays)


def _stated(nest: bool | None, what: str) -> bool:
    if nest is None:
        raise InputError(
            f"{what} is a bare array, which has no ordering: set nest=True or nest=False, or pass a SkyMap"
        )
    return nest


def _ordered(values: Array, nest: bool, wanted: bool) -> Array:
    return values if nest == wanted else healpix.reorder(values, to_nest=wanted)


def _bare(data: Any, axes: int, what: str) -> Array:
    if isinstance(data, str | os.PathLike):
        raise InputError(f"{what} is a path; read it first, with read_map or read_field")
    if _skymaps(data):
        raise InputError('a SkyMap needs ScatCov("healpix")')
    values = as_floats(data)
    if values.ndim < axes or not values.size:
        raise InputError(f"{what} of shape {values.shape} is empty, or has fewer than {axes} axes")
    return values


def _sphere_mask(mask: Any, nside: int, frame: str | None, nest: bool | None, wanted: bool) -> Array:
    if maps := _skymaps(mask):
        return _ordered(_joined(mask, [weights_for(m, nside, frame) for m in maps]), True, wanted)
    weights, nest = as_weights(_bare(mask, 1, "the mask")), _stated(nest, "the mask")
    with about("the mask"):
        if healpix.nside_of(weights.shape[-1]) == nside:
            return _ordered(weights, nest, wanted)
    each = [SkyMap(row, nest=nest) for row in weights.reshape(-1, weights.shape[-1])]
    return _sphere_mask(each, nside, frame, nest, wanted).reshape(*weights.shape[:-1], -1)


def gather(geometry: str, data: list[Any], mask: Any, nest: bool | None, *, need_nest: bool) -> Batch:
    """Check one field or two and their mask, and broadcast their leading axes.

    A sphere keeps the ordering of the first field, unless `need_nest`.
    """
    axes, order, frame, unit = 2 if geometry == "2d" else 1, True, None, None
    if geometry == "healpix":
        maps = [_skymaps(field) for field in data]
        order = need_nest or bool(maps[0]) or bool(nest)
        arrays = [
            _ordered(_joined(field, [m.values for m in found]), True, order)
            if found
            else _ordered(_bare(field, 1, "the map"), _stated(nest, "the map"), order)
            for field, found in zip(data, maps, strict=True)
        ]
        frames = {m.frame for found in maps for m in found if m.frame}
        if len(frames) > 1:
            raise InputError(f"the maps are in different frames: {' and '.join(sorted(frames))}")
        units = {m.unit for found in maps for m in found}
        frame, unit = next(iter(frames), None), units.pop() if len(units) == 1 else None
        nside = healpix.nside_of(arrays[0].shape[-1])
        if isinstance(mask, str | os.PathLike):
            mask = read_mask(mask, nest=nest, nside=nside)
        for part, sky in itertools.product([] if mask is None else _skymaps(mask), maps[0]):
            check_frames(part, sky)
        arrays += [] if mask is None else [_sphere_mask(mask, nside, frame, nest, order)]
    else:
        arrays = [_bare(field, axes, "the field") for field in data]
        arrays += [] if mask is None else [as_weights(_bare(mask, axes, "the mask"))]

    shape, batches = arrays[0].shape[-axes:], [array.shape[:-axes] for array in arrays]
    for array in arrays:
        if array.shape[-axes:] != shape:
            raise InputError(
                f"the field has the shape {shape}, but its mask or the other field has {array.shape[-axes:]}"
            )
    try:
        leading = np.broadcast_shapes(*batches)
    except ValueError:
        advice = "give one mask, one for each field, or masks[:, None] for every mask on every field"
        raise InputError(f"the batches {' and '.join(map(str, batches))} do not match; {advice}") from None
    picks = [(np.arange(math.prod(b)).reshape(b) + np.zeros(leading, int)).ravel() for b in batches]
    flat = [array.reshape(-1, math.prod(shape)) for array in arrays]
    return Batch(
        flat[: len(data)], None if mask is None else flat[-1], picks, leading, shape, order, frame, unit
    )
