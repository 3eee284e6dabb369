"""From a map as it is stored to the field that is measured: mask, resolution, beam, noise, transform."""

import dataclasses
import functools
import math
import os
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from skyscat import fields, healpix
from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, about, check_choice
from skyscat.fields import Channel, Grid, weights_on
from skyscat.io import resampling
from skyscat.io.images import Layout, layout_of, read_field
from skyscat.io.keywords import qualified
from skyscat.io.maps import read_mask, read_mask_for, read_undegraded, read_unit
from skyscat.io.skymap import SkyMap
from skyscat.masks import (
    check_cut,
    check_disc,
    check_frames,
    cut_weights,
    disc_mask,
    disc_weights,
    galactic_cut,
    weights_for,
)
from skyscat.missing import as_weights, with_nan
from skyscat.transforms import TRANSFORMS, transformed
from skyscat.units import unit_of
from skyscat.work import digest, file_digest

AXES = {"1d": 1, "2d": 2, "3d": 3}


@dataclass(frozen=True)
class MapFile:
    """A map that is read when it is needed, with the arguments of `read_map`.

    `nside` serves only a map that cannot be worked on at its own: see `Treatment` for the rest.
    `stokes` is "Q" or "U" for a component of a field of spin 2.
    """

    path: PathLike
    field: int | str | None = None
    hdu: int | str | None = None
    nest: bool | None = None
    frame: str | None = None
    nside: int | None = None
    stokes: str | None = None

    def __str__(self) -> str:
        return str(self.path).encode(errors="backslashreplace").decode()  # a name need not be UTF-8

    @functools.cached_property
    def sha256(self) -> str:
        """The digest of the file."""
        return file_digest(qualified(self.path).path)

    def record(self) -> dict[str, Any]:
        """Describe the file and how it is read, as results keep it."""
        given = {key: value for key, value in asdict(self).items() if value is not None}
        return given | {"path": str(self), "sha256": self.sha256}


Field = SkyMap | Array  # an array is a series, an image or a cube
Source = MapFile | Field


def file_layout(file: MapFile, geometry: str | None = None) -> Layout:
    """Tell what a file holds. One that is given an ordering is a HEALPix map."""
    name = qualified(file.path)
    stated = geometry or (None if file.nest is None and name.nest is None else "healpix")
    return layout_of(name.path, hdu=file.hdu, field=name.field or file.field, geometry=stated)


def unit_in(source: Source) -> str | None:
    """Give the unit of a map, without reading the values of a file."""
    if not isinstance(source, MapFile):
        return unit_of(source)
    name = qualified(source.path)
    return read_unit(name.path, field=name.field or source.field, hdu=source.hdu)


def sky_of(source: Source) -> SkyMap:
    """Give the map itself."""
    if isinstance(source, SkyMap):
        return source
    assert isinstance(source, MapFile)
    name = qualified(source.path)
    in_name = {key: value for key, value in name._asdict().items() if value is not None}
    sky = read_undegraded(**asdict(source) | in_name)
    # A frame in a file's name speaks for that file alone, and not for its masks or partners.
    sky.origin = sky.origin and sky.origin._replace(frame_given=source.frame is not None)
    return sky


def field_of(source: Source, geometry: str) -> Field:
    """Give the map, series, image or cube itself, with NaN where it is missing."""
    if geometry == "healpix":
        return sky_of(source)
    if isinstance(source, MapFile):
        name = qualified(source.path)
        return read_field(name.path, field=name.field or source.field, hdu=source.hdu, axes=AXES[geometry])
    if isinstance(source, SkyMap):
        raise InputError(f'is a HEALPix map, and the descriptor is for "{geometry}" fields, not "healpix"')
    if source.ndim != AXES[geometry]:
        raise InputError(f'has the shape {source.shape}, and the descriptor is for "{geometry}" fields')
    return source


def values_of(field: Field) -> Array:
    """Give the array of a field."""
    return field.values if isinstance(field, SkyMap) else field


def footprint_of(field: Field, weights: Array | None) -> Array:
    """Give the weights of a field, with zero where it is missing."""
    seen = ~np.isnan(values_of(field))
    return seen.astype(np.float32) if weights is None else seen * weights


def record_of(source: Source) -> dict[str, Any]:
    """Describe a file or an array, as results keep it."""
    return source.record() if isinstance(source, MapFile) else {"sha256": content_of(source)}


def content_of(source: Source) -> str:
    """Give a digest of a map's content."""
    if isinstance(source, SkyMap):
        partial = () if source.pixels is None else (source.pixels, source.nside)
        return digest(source.listed, source.frame, source.unit, *partial)
    if isinstance(source, np.ndarray):
        return digest(source)
    more = [choice for choice in (source.nside, *qualified(source.path)[1:]) if choice is not None]
    return digest(source.sha256, source.field, source.hdu, source.nest, source.frame, *more)


def as_source(item: Any, nest: bool | None, what: str, geometry: str = "healpix") -> Source:
    """Accept a `SkyMap`, a `MapFile`, a path, or an array, which on the sphere has the ordering `nest`."""
    if isinstance(item, SkyMap | MapFile):
        return item
    if isinstance(item, str | os.PathLike):
        return MapFile(item, nest=nest)
    if geometry != "healpix":
        return with_nan(item)
    if nest is None:
        raise InputError(
            f"{what} is a bare array, which has no ordering: set nest=True or nest=False, or pass a SkyMap"
        )
    return SkyMap(item, nest=nest)


@dataclass(eq=False)
class Masking:
    """Masks to multiply: maps or files, a Galactic cut, and discs (see `skyscat.masks`)."""

    parts: tuple[Source, ...] = ()
    galactic_cut: float | None = None
    discs: tuple[tuple[float, float, float], ...] = ()
    _last: tuple[Any, Array | None] = field(default=(None, None), init=False, repr=False)

    def __post_init__(self) -> None:
        check_cut(self.galactic_cut or 0)
        for disc in self.discs:
            check_disc(disc)

    def record(self) -> dict[str, Any]:
        """Describe the masks, as results keep them."""
        return {
            "masks": [*map(record_of, self.parts)],
            "galactic_cut": self.galactic_cut,
            "discs": self.discs,
        }

    @functools.cached_property
    def key(self) -> str:
        """A digest of the masks."""
        return digest(*map(content_of, self.parts), self.galactic_cut, self.discs)

    def on(self, grid: Grid) -> Array | None:
        """Give the weights on a grid, or None if there is no mask."""
        key = (
            grid,
            grid.origin and grid.origin.frame_given,
            None if grid.pixels is None else digest(grid.pixels),
        )
        if self._last[0] != key:
            masks = [weights_on(grid, self._opened(part, grid), True) for part in self.parts]
            if not grid.nside and (self.galactic_cut is not None or self.discs):
                raise InputError("a Galactic cut and discs need a HEALPix map")
            if grid.nside and self.galactic_cut is not None:
                masks.append(cut_weights(grid.nside, grid.frame, self.galactic_cut, grid.pixels))
            if grid.nside and self.discs:
                masks.append(disc_weights(grid.nside, self.discs, grid.pixels))
            self._last = key, combined(*masks)
        return self._last[1]

    @staticmethod
    def _opened(part: Source, grid: Grid) -> SkyMap | Array | PathLike:
        if not isinstance(part, MapFile):
            return part
        if not grid.nside:
            return part.path
        return read_mask_for(part.path, grid, grid.nside, nest=part.nest, frame=part.frame)

    def weights(self, sky: Field) -> Array | None:
        """Give the weights on a field's grid, or None if there is no mask.

        For a map they are NESTED, at its nside and in its frame.
        """
        if not isinstance(sky, SkyMap):
            return self._flat_weights(sky.shape)
        grid = sky.nside, sky.frame, sky.origin and sky.origin.frame_given
        if self._last[0] != grid:
            masks = [self._part(part, sky) for part in self.parts]
            masks += [] if self.galactic_cut is None else [galactic_cut(sky, self.galactic_cut)]
            masks += [disc_mask(sky, self.discs)] if self.discs else []
            self._last = grid, combined(*(weights_for(mask, sky.nside, sky.frame) for mask in masks))
        return self._last[1]

    def _flat_weights(self, shape: tuple[int, ...]) -> Array | None:
        if self._last[0] != shape:
            if self.galactic_cut is not None or self.discs:
                raise InputError("a Galactic cut and discs need a HEALPix map")
            self._last = shape, combined(*(self._flat_part(part, shape) for part in self.parts))
        return self._last[1]

    @staticmethod
    def _flat_part(part: Source, shape: tuple[int, ...]) -> Array:
        if isinstance(part, MapFile):
            name = qualified(part.path)
            with about(name.path):
                mask = as_weights(read_field(name.path, field=name.field, axes=len(shape)))
        else:
            mask = as_weights(values_of(part))
        if mask.shape != shape:
            raise InputError(f"has the shape {shape} and the mask has {mask.shape}")
        return mask

    @staticmethod
    def _part(part: Source, sky: SkyMap) -> SkyMap:
        if isinstance(part, MapFile):
            part = read_mask(part.path, nest=part.nest, frame=part.frame, nside=sky.nside)
        assert isinstance(part, SkyMap)
        check_frames(part, sky, mask=True)
        return part


def combined(*weights: Array | None) -> Array | None:
    """Multiply the weights that are not None."""
    given = [w for w in weights if w is not None]
    return functools.reduce(np.multiply, given) if given else None


@dataclass(frozen=True)
class Treatment:
    """What is done to a masked map, in this order. No step reads a masked pixel.

    Attributes
    ----------
    nside
        Average down to this resolution.
    beam
        Smooth by a Gaussian of this FWHM, in arcminutes.
    noise
        Add white noise of this deviation in each pixel, in the map's units.
    transform
        "log", "asinh" or "rank".
    units
        Pairs of a channel's name and the unit to which it is converted, before all the rest.

    """

    nside: int | None = None
    beam: float | None = None
    noise: float | None = None
    transform: str | None = None
    units: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        check_choice("the transform", self.transform, (*TRANSFORMS, None))
        if self.nside is not None:
            healpix.check_nside(self.nside, sparse=True)
        for name in ("beam", "noise"):
            if not 0 <= (value := getattr(self, name) or 0) < math.inf:
                raise InputError(f"{name} must be zero or more, not {value}")

    def resampled(self, field: fields.Field) -> fields.Field:
        """Convert one NESTED field's units, and average it down."""
        field = field.in_units(dict(self.units))
        own = field.grid.nside
        if own is None:
            self.check_flat()
        if own is None or self.nside is None or self.nside == own:
            return field
        if self.nside > own:
            raise InputError(f"nside {own} is too coarse to be brought to nside {self.nside}")
        coarse = [
            _degraded(channel, field.grid.pixels, own, self.nside) for channel in field.hidden().channels
        ]
        grid = dataclasses.replace(field.grid, shape=(healpix.count(self.nside),), pixels=coarse[0][1])
        return fields.Field(grid, tuple(channel for channel, _ in coarse))

    def observed(self, field: fields.Field, seed: int = 0) -> fields.Field:
        """Give a `resampled` field its beam, its noise and its transform. `seed` fixes the noise."""
        if not (self.beam or self.noise or self.transform):
            return field
        random = np.random.default_rng(seed)

        def treated(channel: Channel) -> list[Array]:
            values = np.stack(channel.components) if channel.spin else channel.components[0]
            if self.beam and not np.isnan(values).all():
                from skyscat.harmonics import smoothed

                values = smoothed(values, math.radians(self.beam / 60))
            if self.noise:
                values = values + random.normal(0, self.noise, values.shape)
            if not channel.spin:
                return [transformed(values, self.transform)]
            if self.transform:
                raise InputError(
                    f"{self.transform} cannot be applied to Q and U, whose signs depend on the frame"
                )
            return list(values)

        field = (field.whole() if self.beam else field).hidden().mapped(treated)
        if not self.transform:
            return field
        return fields.Field(field.grid, tuple(dataclasses.replace(c, unit=None) for c in field.channels))

    def apply(self, sky: SkyMap, weights: Array | None, seed: int = 0) -> tuple[SkyMap, Array | None]:
        """Give the treated map and its weights. `seed` fixes the noise."""
        if (self.nside or sky.nside) == sky.nside and not (self.beam or self.noise or self.transform):
            return sky, weights
        if weights is not None:
            sky = sky.with_values(np.where(weights > 0, sky.values, np.nan))
        if self.nside and self.nside != sky.nside:
            seen = ~np.isnan(sky.values)
            sky = sky.degraded(self.nside)
            weights = (seen if weights is None else seen * weights).reshape(len(sky.values), -1).mean(axis=1)
        values = sky.values
        if self.beam and not np.isnan(values).all():
            from skyscat.harmonics import smoothed

            values = smoothed(values, math.radians(self.beam / 60))
        treated = sky.with_values(self._pointwise(values, seed))
        treated.unit = None if self.transform else sky.unit
        return treated, weights

    def apply_to(self, field: Field, weights: Array | None, seed: int = 0) -> tuple[Field, Array | None]:
        """Do `apply` to a map, a series, an image or a cube."""
        if isinstance(field, SkyMap):
            return self.apply(field, weights, seed)
        self.check_flat()
        return self._pointwise(
            field if weights is None else np.where(weights > 0, field, np.nan), seed
        ), weights

    def check_flat(self) -> None:
        """Refuse the steps that exist only on the sphere."""
        if self.nside or self.beam:
            raise InputError(f"{'an nside' if self.nside else 'a beam'} needs a HEALPix map")

    def _pointwise(self, values: Array, seed: int) -> Array:
        if self.noise:
            values = values + np.random.default_rng(seed).normal(0, self.noise, values.shape)
        return transformed(values, self.transform)


def _degraded(channel: Channel, pixels: Array | None, own: int, nside: int) -> tuple[Channel, Array | None]:
    """Average a channel down, and give its new pixels. Its weights become the share that was observed."""
    components = channel.components
    if channel.spin:
        aligned = resampling.aligned_to_parents(components[0] + 1j * components[1], pixels, own, nside)
        components = aligned.real, aligned.imag
    means, parents = zip(
        *(resampling.averaged(values, pixels, own, nside) for values in components), strict=True
    )
    each = (own // nside) ** 2
    if pixels is None:
        weights = channel.footprint.reshape(-1, each).mean(axis=1)
    else:
        weights = np.add.reduceat(channel.footprint, np.searchsorted(pixels, parents[0] * each)) / each
    return dataclasses.replace(channel, components=means, weights=weights), parents[0]
