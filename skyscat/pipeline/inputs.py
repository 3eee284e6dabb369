"""`as_field`, which checks whatever a user passes as fields and masks, and makes a `Field` of it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Array, PathLike, Shape, as_numpy, is_tensor, same, stacked
from skyscat.errors import InputError, about, check_choice, remark
from skyscat.io.images import read_field
from skyscat.io.keywords import qualified
from skyscat.maps.fields import AXES, Channel, Field, Grid
from skyscat.maps.masks import check_frames, weights_for
from skyscat.maps.missing import as_floats, as_weights, without_fill
from skyscat.maps.skymap import SkyMap, Spin2
from skyscat.maps.units import converted, unit_of
from skyscat.pipeline.reading import read_map, read_mask_for
from skyscat.sphere import healpix

Scalars: TypeAlias = "SkyMap | PathLike | ArrayLike | Sequence[SkyMap | PathLike]"
Channels: TypeAlias = "Mapping[str, Scalars | Spin2]"
FieldLike: TypeAlias = "Field | Scalars | Spin2 | Channels | Sequence[Spin2] | Sequence[Channels]"
MaskLike: TypeAlias = "Scalars | Mapping[str, Scalars | None] | None"


def as_field(
    data: FieldLike,
    geometry: str,
    *,
    mask: MaskLike = None,
    nest: bool | None = None,
    keep_zeros: bool = False,
    any_units: bool = False,
) -> Field:
    """Check what a user passes as a field and its mask, and bring it all to one grid.

    Parameters
    ----------
    data
        An array or a tensor with any leading axes, a `SkyMap`, a path or a `Spin2`; a dict of
        those; or a list of any of them. A `Field` is returned as it is.
    geometry
        What the descriptor takes.
    mask
        Relative weights, in the same forms. A dict gives each channel its own.
    nest
        The ordering of bare arrays, and of files that state none.
    keep_zeros
        Count a region of exact zeros as data.
    any_units
        Leave the maps of a batch in their own units, in place of the first one's.

    Raises
    ------
    InputError
        If the parts cannot be used, or do not fit each other.

    """
    check_choice("nest", nest, (None, True, False))
    check_choice("keep_zeros", keep_zeros, (True, False))
    if isinstance(data, Field):
        if mask is not None or data.grid.geometry != geometry:
            raise InputError(f'a Field has its own mask, and this one is "{data.grid.geometry}"')
        return data
    given = _by_name(data)
    masks = _masks_by_name(mask, list(given))
    fields = [unmasked_field(name, parts, geometry, nest, any_units) for name, parts in given.items()]
    frame = next(filter(None, (field.grid.frame for field in fields)), None)
    known: dict[tuple[int, Grid, int], Array] = {}  # so that channels with one mask share its weights
    for position, (field, own) in enumerate(zip(fields, masks, strict=True)):
        if own is not None:
            key = id(own), field.grid, id(field.grid.pixels)
            if key not in known:
                known[key] = weights_on(field.grid, own, nest, frame)
            field = field.masked(known[key])
        fields[position] = without_gaps(field, keep_zeros=keep_zeros)
    return joined(fields)


def joined(fields: Sequence[Field]) -> Field:
    """Put the channels of several fields on one grid, in the first frame that is stated."""
    if len(fields) == 1:
        return fields[0]
    first = fields[0].grid
    for field in fields[1:]:
        if field.grid.shape != first.shape:
            advice = "; bring them to one with `nside=` or degraded()" if first.nside else ""
            raise InputError(f"the fields have {first.size} and {field.grid.size}{advice}")
        check_frames(first, field.grid)
    if frame := next(filter(None, (field.grid.frame for field in fields)), None):
        fields = [field.rotated(frame) for field in fields]
    if len({field.grid.ranks for field in fields}) > 1:
        fields = [field.gathered() for field in fields]
    pixels = healpix.union([field.grid.pixels for field in fields])
    fields = [field if same(field.grid.pixels, pixels) else field.widened(pixels) for field in fields]
    if len({field.grid.nest for field in fields}) > 1:
        fields = [field.nested() for field in fields]
    field = Field(fields[0].grid, tuple(channel for field in fields for channel in field.channels))
    _ = field.batch_shape  # which refuses batches that do not match
    return field


def without_gaps(field: Field, *, keep_zeros: bool) -> Field:
    """Put NaN where a survey has filled the observed part of a field with UNSEEN or with zeros."""
    _ = field.batch_shape  # which refuses masks that do not match
    axes = len(field.grid.shape)

    def mended(channel: Channel) -> Iterable[Array]:
        # An optimiser may bring pixels to zero, and they must not drop out of its loss.
        keep = keep_zeros or any(tensor is not None and tensor.requires_grad for tensor in channel.tensors)
        for values in channel.components:
            yield without_fill(values, channel.weights, axes, keep_zeros=keep, ranks=field.grid.ranks)

    return field.mapped(mended)


def unmasked_field(
    name: str, parts: Sequence[Scalars], geometry: str, nest: bool | None, any_units: bool = False
) -> Field:
    """Make a field of one channel, from its one component or its two."""
    parts = [stacked(part) for part in parts]
    found = [_component(as_numpy(part), geometry, nest, any_units) for part in parts]
    grids, arrays, units = zip(*found, strict=True)
    if len(parts) == 1 and (origin := grids[0].origin) and origin.stokes:
        advice = "pair Q and U (`spin2=`, or `Spin2`) to measure their E and B parts"
        remark(f"Stokes {origin.stokes} was read alone as a scalar, but depends on the axes; {advice}")
    alike = len(set(grids)) == 1 and same(grids[0].pixels, grids[-1].pixels)
    if not alike or arrays[0].shape != arrays[-1].shape:
        raise InputError("Q and U must have one shape, ordering and frame, and the same pixels")
    components, unit = _in_one_unit(arrays, units)
    tensors = tuple(part if is_tensor(part) else None for part in parts)
    return Field(grids[0], (Channel(name, tuple(components), None, unit, tensors),))


def weights_on(grid: Grid, mask: Scalars, nest: bool | None, frame: str | None = None) -> Array:
    """Bring a mask, or a batch of them, to a grid. One that states no frame is in `frame`, or the grid's."""
    axes, nside = len(grid.shape), grid.nside
    mask = as_numpy(stacked(mask))
    if nside is None:
        weights = _array(_read(mask, lambda path: _read_flat(path, axes)), axes, "the mask")
        if weights.shape[-axes:] != grid.shape:
            raise InputError(f"a mask of shape {weights.shape} does not fit a field of shape {grid.shape}")
        return as_weights(weights, axes)
    mask = _read(mask, lambda path: read_mask_for(path, grid, nside, nest=nest))
    leading: Shape = () if isinstance(mask, SkyMap) else (-1,)
    if not (maps := _skymaps(mask)):
        weights, nest = _array(mask, 1, "the mask"), stated_nest(nest, "the mask")
        with about("the mask"):
            fits = healpix.nside_of(weights.shape[-1]) == nside and len(grid.held) == grid.shape[0]
        if fits and grid.pixels is None and (frame is None or grid.frame in (None, frame)):
            return _ordered(as_weights(weights, 1), nest, grid)
        leading = weights.shape[:-1]
        maps = [SkyMap(row, nest=nest) for row in weights.reshape(-1, weights.shape[-1])]
    rows = []
    for part in maps:
        check_frames(part, grid, mask=True)
        rows.append(weights_for(part, nside, grid.frame or frame, grid.held, own_frame=frame))
    return _ordered(np.stack(rows).reshape(*leading, len(rows[0])) if leading else rows[0], True, grid)


def _by_name(data: FieldLike) -> dict[str, list[Scalars]]:
    """Give each channel's components. A list of dicts or of `Spin2` becomes lists within each."""
    if isinstance(data, Spin2):
        return {"": [data.q, data.u]}
    if isinstance(data, Mapping):
        if not data or not all(isinstance(name, str) and name for name in data):
            raise InputError("a dict of fields needs at least one, and a name in text for each")
        found = {name: _by_name(item) for name, item in data.items()}
        if any(list(inner) != [""] for inner in found.values()):
            raise InputError("a channel cannot hold more channels")
        return {name: inner[""] for name, inner in found.items()}
    items = samples_of(data)
    if not (items and any(isinstance(item, Spin2 | Mapping) for item in items)):
        return {"": [data if items is None else items]}  # type: ignore[list-item]
    each = [_by_name(item) for item in items]
    if any({n: len(c) for n, c in one.items()} != {n: len(c) for n, c in each[0].items()} for one in each):
        raise InputError("the members of a batch must all have the same channels")
    return {name: [*map(list, zip(*(one[name] for one in each), strict=True))] for name in each[0]}


def samples_of(data: object) -> list[FieldLike] | None:
    """List the items of a list, or of a column of objects or paths. Give None for anything else."""
    if isinstance(data, list | tuple):
        return list(data)
    if is_tensor(data) or isinstance(data, str) or not hasattr(data, "shape"):
        return None
    array = np.asarray(data)
    column = array.dtype.kind in "OU" and array.ndim and array.shape[1:] in ((), (1,))
    return array.ravel().tolist() if column else None


def _masks_by_name(mask: MaskLike, names: list[str]) -> "list[Scalars | None]":
    if not isinstance(mask, Mapping):
        return [mask] * len(names)
    if set(mask) != set(names):
        raise InputError(f"a dict of masks needs an entry, which may be None, for each channel: {names}")
    return [mask[name] for name in names]


def _component(
    data: Scalars, geometry: str, nest: bool | None, any_units: bool
) -> tuple[Grid, Array, str | None]:
    """Give the grid, the values ``[..., *shape]`` and the unit of one scalar field or a batch of them."""
    axes = AXES[geometry]
    data = _read(
        data, lambda path: _read_sky(path, nest) if geometry == "healpix" else _read_flat(path, axes)
    )
    maps = _skymaps(data)
    if maps and geometry != "healpix":
        raise InputError(f'a SkyMap is a HEALPix map, and this descriptor is for "{geometry}" fields')
    if maps:
        grid = _grid_of(maps)
        rows = [sky.values_on(grid.pixels) for sky in maps]
        rows, unit = (rows, None) if any_units else _in_one_unit(rows, [sky.unit for sky in maps])
        return grid, rows[0] if isinstance(data, SkyMap) else np.stack(rows), unit
    values = _array(data, axes, "the field")
    if geometry != "healpix":
        return Grid(geometry, values.shape[-axes:]), values, unit_of(data)
    grid = Grid(geometry, values.shape[-1:], stated_nest(nest, "the map"))
    healpix.nside_of(values.shape[-1])
    return grid, values, unit_of(data)


def _grid_of(maps: list[SkyMap]) -> Grid:
    """Give the grid that the maps of a batch share."""
    if len({sky.nside for sky in maps}) > 1:
        raise InputError("the maps of a batch must have one nside; bring them to it with degraded()")
    frames = sorted({sky.frame for sky in maps if sky.frame})
    if len(frames) > 1:
        raise InputError(f"a batch is in different frames, {' and '.join(frames)}; turn it with rotated()")
    first = next((sky for sky in maps if sky.frame), maps[0])
    pixels = healpix.union([sky.pixels for sky in maps])
    shape = (healpix.count(first.nside),)
    return Grid("healpix", shape, True, first.frame, pixels, first.origin, first.ranks)


def _read(data: Scalars, read: Callable[[PathLike], SkyMap | Array]) -> Scalars:
    """Read a path, or those of a list."""
    if isinstance(data, str | os.PathLike):
        return read(data)
    if isinstance(data, list | tuple) and data and isinstance(data[0], str | os.PathLike):
        return [_read(item, read) for item in data]  # type: ignore[return-value]
    return data


def _read_sky(path: PathLike, nest: bool | None) -> SkyMap:
    name = qualified(path)
    return read_map(
        name.path, field=name.field, nest=nest if name.nest is None else name.nest, frame=name.frame
    )


def _read_flat(path: PathLike, axes: int) -> Array:
    name = qualified(path)
    return read_field(name.path, field=name.field, axes=axes)


def _skymaps(data: Scalars) -> list[SkyMap]:
    items = list(data) if isinstance(data, list | tuple) else [data]
    maps = [item for item in items if isinstance(item, SkyMap)]
    if maps and len(maps) < len(items):
        raise InputError("a batch must hold only SkyMaps or only arrays")
    return maps


def _array(data: Scalars, axes: int, what: str) -> Array:
    if _skymaps(data):
        raise InputError(f"{what} is a HEALPix map, and this descriptor is for {axes}-D grids")
    values = as_floats(data)
    if values.ndim < axes or not values.size:
        raise InputError(
            f"{what} must have at least {axes} axes and some values, not the shape {values.shape}"
        )
    return values


def _in_one_unit(arrays: Sequence[Array], units: Sequence[str | None]) -> tuple[list[Array], str | None]:
    """Convert arrays to the first unit that is stated."""
    unit = next(filter(None, units), None)
    return [converted(array, own, unit) for array, own in zip(arrays, units, strict=True)], unit


def stated_nest(nest: bool | None, what: str) -> bool:
    """Return the ordering of a bare array, which its user must have given."""
    if nest is None:
        advice = "set nest=True or nest=False, or pass a SkyMap"
        raise InputError(f"{what} is a bare array, which has no ordering: {advice}")
    return nest


def _ordered(values: Array, nest: bool, grid: Grid) -> Array:
    return values if nest == grid.nest else healpix.reorder(values, to_nest=grid.nest)
