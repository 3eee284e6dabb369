"""From a map as it is stored to the field that is measured: mask, resolution, beam, noise, transform."""

import functools
import math
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from skyscat import pixels as healpix
from skyscat._typing import Array, PathLike
from skyscat.errors import InputError, about, check_choice
from skyscat.io.maps import read_map, read_mask
from skyscat.io.skymap import SkyMap
from skyscat.masks import as_weights, disc_mask, galactic_cut, weights_for
from skyscat.transforms import TRANSFORMS, transformed
from skyscat.work import digest, file_digest


@dataclass(frozen=True)
class MapFile:
    """A map that is read when it is needed, with the arguments of `read_map`."""

    path: PathLike
    field: int | str | None = None
    hdu: int | str | None = None
    nest: bool | None = None
    frame: str | None = None

    def __str__(self) -> str:
        return str(self.path)


Source = MapFile | SkyMap


def sky_of(source: Source) -> SkyMap:
    """Give the map itself."""
    if isinstance(source, SkyMap):
        return source
    return read_map(source.path, field=source.field, hdu=source.hdu, nest=source.nest, frame=source.frame)


def content_of(source: Source) -> str:
    """Give a digest of a map's content."""
    if isinstance(source, SkyMap):
        return digest(source.values, source.frame, source.unit)
    return digest(file_digest(source.path), source.field, source.hdu, source.nest, source.frame)


def as_source(item: Any, nest: bool | None, what: str) -> Source:
    """Accept a `SkyMap`, a `MapFile`, a path, or a bare array in the ordering `nest`."""
    if isinstance(item, SkyMap | MapFile):
        return item
    if isinstance(item, str | os.PathLike):
        return MapFile(item, nest=nest)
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

    @functools.cached_property
    def key(self) -> str:
        """A digest of the masks."""
        return digest(*map(content_of, self.parts), self.galactic_cut, self.discs)

    def weights(self, sky: SkyMap) -> Array | None:
        """Give the NESTED weights at a map's nside and in its frame, or None if there is no mask."""
        if self._last[0] != (sky.nside, sky.frame):
            masks = [self._part(part) for part in self.parts]
            masks += [] if self.galactic_cut is None else [galactic_cut(sky, self.galactic_cut)]
            masks += [disc_mask(sky, self.discs)] if self.discs else []
            self._last = (
                (sky.nside, sky.frame),
                combined(*(weights_for(m, sky.nside, sky.frame) for m in masks)),
            )
        return self._last[1]

    @staticmethod
    def _part(part: Source) -> SkyMap:
        if isinstance(part, SkyMap):
            return part
        with about(part):
            mask = read_mask(part.path, nest=part.nest)
            return mask.with_values(as_weights(mask.values))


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

    """

    nside: int | None = None
    beam: float | None = None
    noise: float | None = None
    transform: str | None = None

    def __post_init__(self) -> None:
        check_choice("the transform", self.transform, (*TRANSFORMS, None))
        if self.nside is not None:
            healpix.check_nside(self.nside)
        for name in ("beam", "noise"):
            if not 0 <= (value := getattr(self, name) or 0) < math.inf:
                raise InputError(f"{name} must be zero or more, not {value}")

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
        if self.noise:
            values = values + np.random.default_rng(seed).normal(0, self.noise, len(values))
        unit = None if self.transform else sky.unit
        return SkyMap(transformed(values, self.transform), nest=True, frame=sky.frame, unit=unit), weights
