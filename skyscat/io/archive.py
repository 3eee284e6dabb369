"""Arrays by name, as ``.npz``, HDF5 and netCDF files hold them, under the CF conventions where they apply."""

import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from posixpath import basename, dirname, join
from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, listed
from skyscat.io import keywords
from skyscat.io.stored import (
    Choice,
    Header,
    OpenFile,
    Stored,
    Variable,
    as_number,
    choose,
    choose_within,
    find,
)

Attributes = Mapping[str, Any]  # text, numbers or arrays

# What netCDF leaves where nothing was written, unless a _FillValue says otherwise.
_FLOAT_FILL = 9.969209968386869e36
_INTEGER_FILLS = {"int16": -32767, "uint16": 65535, "int32": -2147483647, "uint32": 4294967295}
_PACKING = ("scale_factor", "add_offset", "_Unsigned")
_OWN_ONLY = ("UNITS", "_FILLVALUE", "STANDARD_NAME")  # attributes that say nothing of other arrays


class Member(NamedTuple):
    """An array, with its attributes and the names of its axes if the file has those."""

    array: Variable
    attributes: Attributes = {}
    dimensions: tuple[str, ...] = ()

    def text(self, name: str) -> str:
        """Give an attribute as text, or ""."""
        return str(_plain(self.attributes.get(name, "")))

    def declares_pixels(self) -> bool:
        """Tell pixel numbers by their attributes, under the CF conventions or those of xdggs."""
        by_xdggs = self.text("grid_name") == "healpix" and self.array.dtype.kind in "iu"
        return by_xdggs or self.text("standard_name") == "healpix_index"

    def runs_along(self, other: "Member") -> bool:
        """Tell whether this has a number, a date or a label for each step along an axis of the `other`."""
        if len(self.array.axes) != 1 or self.array.dtype.kind not in "iufMmSUO":
            return False
        if self.dimensions and other.dimensions:
            return self.dimensions[self.array.axes[0]] in other.dimensions
        return self.array.size in other.array.shape


@dataclass(frozen=True)
class Archive:
    """The arrays of a file, and the attributes of its groups, by their paths. The file is the group ""."""

    members: dict[str, Member]
    groups: Mapping[str, Attributes] = field(default_factory=dict)

    def choose(self, hdu: Choice) -> OpenFile:
        """Narrow the file to the array that `hdu` names, if it names one."""
        if hdu is None:
            return self
        return self.stored(find(list(self.members), hdu) or choose(self.keys, hdu, "array"))

    def select(self, field: Choice) -> Stored:
        """Find the array that `field` names."""
        if field is None and len(self.keys) > 1:
            raise InputError(f"choose an array with `field=`: {listed(self.keys)}")
        if field is not None and not str(field).isdecimal() and (key := find(list(self.members), field)):
            return self.stored(key)
        if not self.keys:
            raise InputError("holds no array of numbers")
        return self.stored(*choose_within(self.keys, field, "array"))

    @functools.cached_property
    def keys(self) -> list[str]:
        """The arrays of numbers, without those that only describe the others."""
        numeric = [
            k for k, m in self.members.items() if m.array.size > 1 and m.array.dtype.kind not in "SUOTM"
        ]
        helpers = {name for member in self.members.values() for name in member.dimensions}
        for key in numeric:
            member = self.members[key]
            names = member.text("coordinates").split() + member.text("bounds").split()
            helpers |= {join(dirname(key), name) for name in names}
            if self._numbers_pixels(key) or _is_header(dirname(key)):
                helpers.add(key)
        return [key for key in numeric if key not in helpers] or numeric

    def _numbers_pixels(self, key: str) -> bool:
        member = self.members[key]
        named = len(member.array.axes) == 1 and keywords.may_number_pixels(basename(key), member.array.dtype)
        return named or member.declares_pixels()

    def stored(self, key: str, field: Choice = None) -> Stored:
        """Describe one array, with all that the file says about it."""
        member, near = self.members[key], self._near(key)
        along = [other for other in near if near[other].runs_along(member)]
        index = next((other for other in along if near[other].declares_pixels()), None)
        header = self._header(key, near, index)
        array = replace(
            self._decoded(key),
            unit=header.get("BUNIT") or header.get("UNITS") or header.get("UNIT"),
            null=None if "_FillValue" in member.attributes else header.get("_FILLVALUE", _FLOAT_FILL),
            labels=self._labels(key, header),
        )
        variables = member.array.columns() if array.dtype.kind in "VO" else {"": array}
        coordinates = {basename(other): self._decoded(other) for other in along}
        return Stored(header, variables, field, key, coordinates, index and basename(index))

    def _near(self, key: str) -> dict[str, Member]:
        """Give the other arrays of a group "Header", of the groups above and of its own, in that order."""
        groups = [*filter(_is_header, map(dirname, self.members)), *_groups_above(key)]
        near = [other for other in self.members if other != key and dirname(other) in groups]
        near.sort(key=lambda other: groups.index(dirname(other)))
        return {other: self.members[other] for other in near}

    def _header(self, key: str, near: dict[str, Member], index: str | None) -> Header:
        """Gather keywords: from groups, single values, the grid's description, and last the array."""
        header: Header = {}
        for group in (*filter(_is_header, self.groups), *_groups_above(key)):
            header |= _keywords(self.groups.get(group, {}))
        for other, member in near.items():
            if member.array.size == 1 and not member.array.dtype.hasobject:
                header[basename(other).upper()] = _plain(member.array.part())
        grids = [other for other, member in near.items() if member.text("grid_mapping_name")]
        if len(grids) > 1:
            named = self.members[key].text("grid_mapping").replace(":", " ").split()
            grids = [grid for grid in grids if basename(grid) in named]
        for other in filter(None, (*grids, index)):
            header |= {k: v for k, v in _keywords(near[other].attributes).items() if k not in _OWN_ONLY}
        if header.get("COMPONENT_TYPE") == "healpix":  # pyradiosky's default
            header.setdefault("HPX_ORDER", "ring")
        return header | _keywords(self.members[key].attributes)

    def _labels(self, key: str, header: Header) -> dict[int, list[str]]:
        """Name the positions along the axes that have a coordinate of text."""
        if "COMPONENT_TYPE" in header and key.endswith("stokes") and self.members[key].array.shape[0] == 4:
            return {0: list("IQUV")}  # pyradiosky's layout
        labels = {}
        for axis, name in enumerate(self.members[key].dimensions):
            along = self.members.get(name)
            if along and along.array.dtype.kind in "SUOT" and len(along.array.shape) == 1:
                labels[axis] = [str(_plain(label)) for label in along.array.part()]
        return labels

    def _decoded(self, key: str) -> Variable:
        """Give an array that reads as its attributes say."""
        array, attributes, dimensions = self.members[key]
        if self._numbers_pixels(key):
            return array  # floats could not hold them all
        if dimensions and array.dtype.name in _INTEGER_FILLS and "_Unsigned" not in attributes:
            attributes = {"_FillValue": _INTEGER_FILLS[array.dtype.name], **attributes}
        return replace(array, raw=lambda index: _unpacked(array.raw(index), attributes))


def _is_header(group: str) -> bool:
    """Tell the group "Header", and the one within it in which pyradiosky describes the frame."""
    return group.lower() in ("header", "header/hpx_frame")


def _groups_above(key: str) -> list[str]:
    parts = key.split("/")
    return ["/".join(parts[:depth]) for depth in range(len(parts))]


def _plain(value: Any) -> Any:
    """Give a single value as a Python number or text."""
    value = np.asarray(value).item() if np.size(value) == 1 else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _keywords(attributes: Attributes) -> Header:
    if isinstance(grid := attributes.get("dggs"), dict):  # Zarr's convention for such grids
        attributes = {**attributes, **grid, "grid_name": grid.get("name")}
    return {
        name.upper(): _plain(value) for name, value in attributes.items() if np.array(value, object).size == 1
    }


def _unpacked(stored: Array, attributes: Attributes) -> Array:
    """Apply the CF attributes for packing and missing values, and the valid range, which xarray ignores."""
    packing = {name: _plain(attributes[name]) for name in _PACKING if name in attributes}
    marks = {}
    for name in ("_FillValue", "missing_value"):
        mark = attributes.get(name, np.nan)
        mark = as_number(_plain(mark)) if isinstance(_plain(mark), str) else mark
        if not np.isnan(mark).all():
            marks[name] = np.asarray(mark)
    values = _by_xarray(stored, packing | marks)
    low, high = attributes.get("valid_range", (attributes.get("valid_min"), attributes.get("valid_max")))
    for limit, side in ((low, -1), (high, 1)):
        if limit is None:
            continue
        limit = np.atleast_1d(limit)
        if (limit.dtype.kind == "f") == (stored.dtype.kind == "f"):  # then it is packed like the values
            limit = _by_xarray(limit.astype(stored.dtype), packing)
            side *= np.sign(packing.get("scale_factor", 1))
        values = np.where(values > limit if side > 0 else values < limit, np.nan, values)
    return values


def _by_xarray(stored: Array, attributes: Attributes) -> Array:
    if not attributes:
        return stored
    import xarray

    variable = xarray.DataArray(stored.astype(stored.dtype.newbyteorder("=")), attrs=attributes)
    with warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):
        return np.asarray(xarray.decode_cf(variable.to_dataset(name="values"))["values"])
