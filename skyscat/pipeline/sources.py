"""The forms in which users pass maps: how their channels are named, and how each becomes a `Field`."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Json, PathLike, as_numpy, is_tensor
from skyscat.arrays import stacked as stacked_tensors
from skyscat.errors import InputError, about, remark
from skyscat.io import keywords
from skyscat.io.stored import of_member
from skyscat.io.xarray_reader import arrays_of, is_labelled, stored_array
from skyscat.maps.channel import Channel
from skyscat.maps.combining import in_one_unit, negated, paired, signed, stacked
from skyscat.maps.fields import AXES, Field
from skyscat.maps.fill import KEEP_ALL, Fill, without_values
from skyscat.maps.grid import Grid
from skyscat.maps.missing import as_floats
from skyscat.maps.skymap import SkyMap, Spin2
from skyscat.maps.units import unit_of
from skyscat.pipeline.files import Label, MapFile
from skyscat.pipeline.images import read_image
from skyscat.pipeline.series import with_gaps
from skyscat.pipeline.skies import RanksFor, read_sky, sky_in, unshared
from skyscat.pipeline.stacks import Stack
from skyscat.sphere import healpix
from skyscat.work.digests import digest

Scalars: TypeAlias = "SkyMap | PathLike | ArrayLike | Sequence[SkyMap | PathLike]"
Channels: TypeAlias = "Mapping[str, Scalars | Spin2]"
FieldLike: TypeAlias = "Field | Scalars | Spin2 | Channels | Sequence[Spin2] | Sequence[Channels]"
MaskLike: TypeAlias = "Scalars | Mapping[str, Scalars | None] | None"

Source: TypeAlias = "MapFile | SkyMap | ArrayLike | list[Source]"  # one scalar, or a batch of them
Sources: TypeAlias = "dict[str, tuple[Source, ...]]"  # each channel's components; "" names a lone field


@dataclass(frozen=True)
class Reading:
    """How files are read.

    Attributes
    ----------
    fields
        The columns, arrays or planes. Several make channels; none leaves the choice to the file.
    spin2
        Pairs of them that are Q and U. A minus before either changes its sign.
    hdu, nest, frame
        As for `read_map`. `nest` is also the ordering of bare arrays.

    """

    fields: tuple[str | int, ...] = ()
    spin2: tuple[tuple[str | int, str | int], ...] = ()
    hdu: str | int | None = None
    nest: bool | None = None
    frame: str | None = None

    @property
    def has_channels(self) -> bool:
        """Whether one file gives several channels, or Q and U."""
        return len(self.fields) > 1 or bool(self.spin2)

    def sources(self, item: object) -> Sources:
        """Name the channels of whatever a user passes, and say where each comes from. Nothing is read."""
        if isinstance(item, str | os.PathLike) and self.has_channels:
            return self._columns(item)
        if isinstance(item, Spin2):
            return {"": (_component(self.source(item.q)), _component(self.source(item.u)))}
        if isinstance(item, Mapping):
            item = arrays_of(item) if is_labelled(item) else item
            if not item or not all(isinstance(name, str) and name for name in item):
                raise InputError("a dict of fields needs at least one, and a name in text for each")
            return {name: self._components(part) for name, part in item.items()}
        members = samples_of(item)
        if not (members and any(isinstance(member, Spin2 | Mapping) for member in members)):
            return {"": (self.source(item),)}
        each = [self.sources(member) for member in members]
        if len({frozenset((name, len(parts)) for name, parts in one.items()) for one in each}) > 1:
            raise InputError("the members of a batch must all have the same channels")
        return {name: tuple(map(list, zip(*(one[name] for one in each), strict=True))) for name in each[0]}

    def source(self, item: object) -> Source:
        """Take one scalar, or a batch of them."""
        if isinstance(item, SkyMap):
            return item
        if isinstance(item, str | os.PathLike):
            if self.has_channels:
                raise InputError("has a file for each channel, so only one `field=` can be chosen")
            return self._file(item, next(iter(self.fields), None))
        if isinstance(item, MapFile):
            return dataclasses.replace(item)  # a copy, so that the file is hashed as it is now
        members = samples_of(item)
        if members and isinstance(members[0], str | os.PathLike | MapFile | SkyMap):
            return [*map(self.source, members)]
        return item if members is None else members  # type: ignore[return-value]

    def _components(self, item: object) -> tuple[Source, ...]:
        if isinstance(item, str | os.PathLike):
            return (self.source(item),)
        found = self.sources(item)
        if list(found) != [""]:
            raise InputError("a channel cannot hold more channels")
        return found[""]

    def _columns(self, path: PathLike) -> Sources:
        found: Sources = {str(field): (self._column(path, field),) for field in self.fields}
        for q, u in self.spin2:
            name = "P" if len(self.spin2) == 1 else str(q).removeprefix("-")
            found[name] = _component(self._column(path, q)), _component(self._column(path, u))
        if len(found) < len(self.fields) + len(self.spin2):
            raise InputError("a field is chosen twice")
        return found

    def _column(self, path: PathLike, field: str | int) -> MapFile:
        """Give one of a file's channels. A position after its name chooses a sky of a stack."""
        file = self._file(path, None).resolved()
        if file.field is None:
            return self._file(path, field)
        return dataclasses.replace(file, path=f"{file.path}:{of_member(field, file.field)}", field=None)

    def _file(self, path: PathLike, field: str | int | None) -> MapFile:
        return MapFile(path, field, self.hdu, self.nest, self.frame)


def _component(source: Source) -> Source:
    """Take the minus before the field of a pair's file as a change of sign."""
    if isinstance(source, MapFile) and (field := str(source.resolved().field)).startswith("-"):
        return dataclasses.replace(source.resolved(), field=field[1:], negated=True)
    return [*map(_component, members)] if (members := maps_in(source)) else source


def samples_of(data: object) -> list[FieldLike] | None:
    """List the items of a list, or of a column of objects or paths. Give None for anything else."""
    if isinstance(data, list | tuple):
        return list(data)
    if isinstance(data, str) or not hasattr(data, "shape") or is_tensor(data):
        return None
    array = np.asarray(data)
    column = array.dtype.kind in "OU" and array.ndim and array.shape[1:] in ((), (1,))
    return array.ravel().tolist() if column else None


def maps_in(source: Source) -> "list[Source]":
    """List the members of a batch of files, `SkyMap` or labelled arrays. Any other source has none."""
    members = source if isinstance(source, list) else []
    if members and all(map(is_labelled, members)):
        return members
    maps: list[Source] = [member for member in members if isinstance(member, MapFile | SkyMap)]
    if maps and len(maps) < len(members):
        raise InputError("a batch must hold only SkyMaps or only arrays")
    return maps


@dataclass(frozen=True)
class Opener:
    """Makes fields of sources, as they stand.

    Attributes
    ----------
    geometry, nest
        What the descriptor takes, and the ordering of bare arrays.
    nside, fill, ranks_for
        As for `read_sky`.
    any_units
        Leave the maps of a batch in their own units, in place of the first one's.

    """

    geometry: str
    nest: bool | None
    nside: int | None = None
    fill: Fill = KEEP_ALL
    ranks_for: RanksFor = unshared
    any_units: bool = False

    def channel(self, components: Sequence[Source]) -> Field:
        """Read a scalar, or Q and U."""
        if len(components) > 1:
            q, u = components
            return paired(self.scalar(q, "Q"), self.scalar(u, "U"))
        field = self.scalar(components[0])
        if stokes := field.grid.stokes:
            advice = "pair Q and U (`spin2=`, or `Spin2`) to measure their E and B parts"
            remark(f"Stokes {stokes} was read alone as a scalar, but depends on the axes; {advice}")
        return field

    def scalar(self, source: Source, stokes: str = "", what: str = "the field") -> Field:
        """Read one source, which may be the component `stokes` of a pair."""
        if members := maps_in(source):
            fields = [self.scalar(member, stokes, what) for member in members]
            if self.any_units:
                return stacked([Field.of(field.grid, field.scalar.components[0]) for field in fields])
            return stacked(in_one_unit(fields))
        if isinstance(source, MapFile):
            return self._file(source.in_member(self.geometry), stokes)
        if is_labelled(source):
            return self._labelled(source, stokes, what)
        if not isinstance(source, SkyMap):
            return self._array(stacked_tensors(source), what)
        if self.geometry != "healpix":
            raise InputError(f'{what} is a HEALPix map, and the descriptor is for "{self.geometry}" fields')
        return signed(self._without_missing(source.to_field()), stokes)

    def _file(self, source: MapFile, stokes: str) -> Field:
        if self.geometry == "healpix":
            field = read_sky(source, self.nside, self.fill, self.ranks_for)
        else:
            file = source.resolved()
            field = read_image(file.path, file.field, file.hdu, self.geometry, is_u=stokes == "U")
            field = self._without_missing(field)
        return signed(negated(field) if source.negated else field, stokes or field.grid.stokes)

    def _without_missing(self, field: Field) -> Field:
        """Put NaN for the values that the user calls missing, before a change of unit alters them."""
        return field.mapped(lambda channel: [without_values(channel.components[0], self.fill.missing)])

    def _labelled(self, array: Any, stokes: str, what: str) -> Field:
        """Read an array with coordinates as a netCDF file is read. Its other axes make a batch."""
        with about(what):
            # Of a set of series, only the coordinates along the last axis are clocks.
            is_set = self.geometry == "1d" and array.ndim > 1
            stored = stored_array(array[(0,) * (array.ndim - 1)] if is_set else array)
            if self.geometry == "healpix" and (keywords.is_healpix(stored) or keywords.index_columns(stored)):
                stack, file = Stack(stored), MapFile(what, nest=self.nest)
                skies = stacked(
                    [sky_in(stack, plane, file, self.nside, self.fill) for plane in stack.planes()]
                )
                batch = [n for axis, n in enumerate(array.shape) if n == 1 or axis in stack.first.positions]
                field = signed(skies.mapped(lambda sky: [sky.components[0].reshape(*batch, -1)]), stokes)
                return Field(dataclasses.replace(field.grid, origin=None), field.detached().channels)
            values = as_floats(array.to_numpy())
            values = with_gaps(stored, "", values) if self.geometry == "1d" else values
        return self._array(values, what, stored[""].unit)

    def _array(self, data: object, what: str, unit: str | None = None) -> Field:
        values, axes = as_floats(as_numpy(data)), AXES[self.geometry]
        if values.ndim < axes or not values.size:
            raise InputError(
                f"{what} must have at least {axes} axes and some values, not the shape {values.shape}"
            )
        is_sphere = self.geometry == "healpix"
        if is_sphere:
            if self.nest is None:
                advice = 'set nest=True or nest=False, or pass a SkyMap; or use the geometry "2d" or "1d"'
                raise InputError(f"{what} is a bare array, which has no ordering: {advice}")
            with about(what):
                healpix.nside_of(values.shape[-1])
        grid = Grid(self.geometry, values.shape[-axes:], nest=bool(self.nest) or not is_sphere)
        channel = Channel("", (values,), None, unit or unit_of(data), (data if is_tensor(data) else None,))
        return self._without_missing(Field(grid, (channel,)))


def label_of(source: Source, geometry: str = "healpix") -> Label:
    """Give what is stated about a map, or about the first of a batch."""
    if members := maps_in(source):
        return label_of(members[0], geometry)
    if isinstance(source, MapFile):
        return source.label(geometry)
    if is_labelled(source):
        stored = stored_array(source)
        return Label("", stored[""].unit, keywords.stated_frame(stored))
    return Label("", unit_of(source), source.frame if isinstance(source, SkyMap) else None)


def content_of(source: Source) -> str:
    """Give a digest of a map's content."""
    if isinstance(source, SkyMap):
        partial = () if source.pixels is None else (source.pixels, source.nside)
        meaning = source.frame, source.unit, source.convention, source.grid.averaged_from
        return digest(source.listed, *meaning, *partial)
    if isinstance(source, MapFile):
        file = source.resolved()
        choices = file.field, source.field, file.hdu, file.nest, file.frame, source.frame, file.negated
        return digest(source.sha256, *choices)
    if members := maps_in(source):
        return digest(*map(content_of, members))
    content = digest(as_floats(as_numpy(stacked_tensors(source))), unit_of(source))
    if is_labelled(source):
        stored = stored_array(source)
        along = (
            own.part().astype(float if own.dtype.kind in "iufm" else str)
            for own in stored.coordinates.values()
        )
        return digest(content, stored.header, *along)
    return content


def record_of(source: Source) -> Json:
    """Describe a file or an array, as results keep it."""
    return source.record() if isinstance(source, MapFile) else {"sha256": content_of(source)}
