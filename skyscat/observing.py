"""From a map as it is stored to the field that is measured: mask, resolution, beam, noise, transform."""

import functools
import math
import os
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from skyscat import pixels as healpix
from skyscat._typing import Array, PathLike
from skyscat.errors import InputError, check_choice
from skyscat.io.maps import read_mask, read_undegraded
from skyscat.io.qualifiers import qualified
from skyscat.io.skymap import SkyMap
from skyscat.masks import check_cut, check_disc, check_frames, disc_mask, galactic_cut, weights_for
from skyscat.transforms import TRANSFORMS, transformed
from skyscat.work import digest, file_digest


@dataclass(frozen=True)
class MapFile:
    """A map that is read when it is needed, with the arguments of `read_map`.

    `nside` serves only a map that cannot be worked on at its own: see `Treatment` for the rest.
    """

    path: PathLike
    field: int | str | None = None
    hdu: int | str | None = None
    nest: bool | None = None
    frame: str | None = None
    nside: int | None = None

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


Source = MapFile | SkyMap


def sky_of(source: Source) -> SkyMap:
    """Give the map itself."""
    if isinstance(source, SkyMap):
        return source
    return read_undegraded(**asdict(source))


def content_of(source: Source) -> str:
    """Give a digest of a map's content."""
    if isinstance(source, SkyMap):
        return digest(source.values, source.frame, source.unit)
    more = [choice for choice in (source.nside, *qualified(source.path)[1:]) if choice is not None]
    return digest(source.sha256, source.field, source.hdu, source.nest, source.frame, *more)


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

    def __post_init__(self) -> None:
        check_cut(self.galactic_cut or 0)
        for disc in self.discs:
            check_disc(disc)

    def record(self) -> dict[str, Any]:
        """Describe the masks, as results keep them."""
        files = [
            part.record() if isinstance(part, MapFile) else {"sha256": content_of(part)}
            for part in self.parts
        ]
        return {"masks": files, "galactic_cut": self.galactic_cut, "discs": self.discs}

    @functools.cached_property
    def key(self) -> str:
        """A digest of the masks."""
        return digest(*map(content_of, self.parts), self.galactic_cut, self.discs)

    def weights(self, sky: SkyMap) -> Array | None:
        """Give the NESTED weights at a map's nside and in its frame, or None if there is no mask."""
        grid = sky.nside, sky.frame, sky.origin and sky.origin.frame_given
        if self._last[0] != grid:
            masks = [self._part(part, sky) for part in self.parts]
            masks += [] if self.galactic_cut is None else [galactic_cut(sky, self.galactic_cut)]
            masks += [disc_mask(sky, self.discs)] if self.discs else []
            self._last = grid, combined(*(weights_for(mask, sky.nside, sky.frame) for mask in masks))
        return self._last[1]

    @staticmethod
    def _part(part: Source, sky: SkyMap) -> SkyMap:
        if isinstance(part, SkyMap):
            return part
        mask = read_mask(part.path, nest=part.nest, frame=part.frame, nside=sky.nside)
        check_frames(mask, sky, part)
        return mask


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
        treated = sky.with_values(transformed(values, self.transform))
        treated.unit = None if self.transform else sky.unit
        return treated, weights
