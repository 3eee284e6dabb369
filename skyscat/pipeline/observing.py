"""From a map as it is stored to the field that is measured: mask, resolution, beam, noise, transform."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array, Json, PathLike, same
from skyscat.errors import InputError, check_choice, remark
from skyscat.io.images import Layout, layout_of, read_field
from skyscat.io.keywords import qualified
from skyscat.maps.fields import AXES, Channel, Field, Grid, product_of
from skyscat.maps.masks import check_cut, check_disc, cut_weights, disc_weights
from skyscat.maps.missing import with_nan
from skyscat.maps.skymap import SkyMap
from skyscat.maps.transforms import TRANSFORMS, transformed
from skyscat.maps.units import unit_of
from skyscat.pipeline.inputs import stated_nest, weights_on
from skyscat.pipeline.reading import read_label, read_mask_for, read_undegraded
from skyscat.pipeline.values import RanksFor, unshared
from skyscat.sphere import healpix, resampling
from skyscat.work.runner import digest, file_digest

_LARGE_BYTES = 2**23  # of a file that takes several milliseconds to hash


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

    @property
    def is_large(self) -> bool:
        """Whether hashing the file takes far longer than starting a thread."""
        path = qualified(self.path).path
        return os.path.isfile(path) and os.path.getsize(path) > _LARGE_BYTES

    @functools.cached_property
    def sha256(self) -> str:
        """The digest of the file."""
        path = qualified(self.path).path
        if not self.is_large:
            return file_digest(path)
        status = os.stat(path)
        return _digest_of_version(os.path.realpath(path), status.st_size, status.st_ctime_ns)

    def label(self) -> tuple[str, str | None]:
        """Give the name and the unit that the header of a HEALPix file has for the map."""
        name = qualified(self.path)
        return read_label(name.path, field=name.field or self.field, hdu=self.hdu)

    def record(self) -> Json:
        """Describe the file and how it is read, as results keep it."""
        given = {key: value for key, value in asdict(self).items() if value is not None}
        return given | {"path": str(self), "sha256": self.sha256}


@functools.lru_cache(maxsize=8)  # the columns of one file are channels of their own
def _digest_of_version(path: str, size: int, changed: int) -> str:
    return file_digest(path)


Source = MapFile | SkyMap | Array  # an array is a series, an image or a cube


def file_layout(file: MapFile, geometry: str | None = None) -> Layout:
    """Tell what a file holds. One that is given an ordering is a HEALPix map."""
    name = qualified(file.path)
    stated = geometry or (None if file.nest is None and name.nest is None else "healpix")
    return layout_of(name.path, hdu=file.hdu, field=name.field or file.field, geometry=stated)


def unit_in(source: Source) -> str | None:
    """Give the unit of a map, without reading the values of a file."""
    return source.label()[1] if isinstance(source, MapFile) else unit_of(source)


def _sky_of(source: Source, ranks_for: RanksFor) -> SkyMap:
    if isinstance(source, SkyMap):
        return source
    assert isinstance(source, MapFile)
    name = qualified(source.path)
    in_name = {key: value for key, value in name._asdict().items() if value is not None}
    sky = read_undegraded(**asdict(source) | in_name, ranks_for=ranks_for)
    # A frame in a file's name speaks for that file alone, and not for its masks or partners.
    sky.origin = sky.origin and sky.origin._replace(frame_given=source.frame is not None)
    return sky


def opened(source: Source, geometry: str, ranks_for: RanksFor = unshared) -> SkyMap | Array:
    """Give the map, series, image or cube itself, with NaN where it is missing."""
    if geometry == "healpix":
        return _sky_of(source, ranks_for)
    if isinstance(source, MapFile):
        name = qualified(source.path)
        return read_field(name.path, field=name.field or source.field, hdu=source.hdu, axes=AXES[geometry])
    if isinstance(source, SkyMap):
        raise InputError(f'is a HEALPix map, and the descriptor is for "{geometry}" fields, not "healpix"')
    if source.ndim != AXES[geometry]:
        raise InputError(f'has the shape {source.shape}, and the descriptor is for "{geometry}" fields')
    return source


def record_of(source: Source) -> Json:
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


def as_source(item: object, nest: bool | None, what: str, geometry: str = "healpix") -> Source:
    """Accept a `SkyMap`, a `MapFile`, a path, or an array, which on the sphere has the ordering `nest`."""
    if isinstance(item, SkyMap | MapFile):
        return item
    if isinstance(item, str | os.PathLike):
        return MapFile(item, nest=nest)
    if geometry != "healpix":
        return with_nan(item)
    return SkyMap(item, nest=stated_nest(nest, what))  # type: ignore[arg-type]


class _Kept(NamedTuple):
    """The weights on the last grid, which the next map of a survey is likely to have too."""

    key: object
    pixels: Array | None
    weights: Array | None


@dataclass(eq=False)
class Masking:
    """Masks to multiply: maps or files, a Galactic cut, and discs (see `skyscat.masks`)."""

    parts: tuple[Source, ...] = ()
    galactic_cut: float | None = None
    discs: tuple[tuple[float, float, float], ...] = ()
    _last: _Kept | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        check_cut(self.galactic_cut or 0)
        for disc in self.discs:
            check_disc(disc)

    def record(self) -> Json:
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

    def on(self, grid: Grid, frame: str | None = None) -> Array | None:
        """Give the weights on a grid, or None if there is no mask.

        `frame` is that of the discs, and of a mask that states none. Default: the grid's.
        """
        key = grid, frame, grid.origin and grid.origin.frame_given
        if self._last is None or self._last.key != key or not same(self._last.pixels, grid.pixels):
            self._last = _Kept(key, grid.pixels, product_of(*self._each_on(grid, frame)))
        return self._last.weights

    def check_flat(self) -> None:
        """Refuse the masks that exist only on the sphere."""
        if self.galactic_cut is not None or self.discs:
            raise InputError("a Galactic cut and discs need a HEALPix map")

    def _each_on(self, grid: Grid, frame: str | None) -> Iterator[Array]:
        for part in self.parts:
            yield weights_on(grid, self._opened(part, grid), True, frame)
        if not grid.nside:
            self.check_flat()
            return
        if self.galactic_cut is not None:
            yield cut_weights(grid.nside, grid.frame, self.galactic_cut, grid.held)
        if self.discs:
            turn = healpix.rotation(frame, grid.frame) if frame and grid.frame else None
            yield disc_weights(grid.nside, self.discs, grid.held, turn)

    @staticmethod
    def _opened(part: Source, grid: Grid) -> SkyMap | Array | PathLike:
        if not isinstance(part, MapFile):
            return part
        if not grid.nside:
            return part.path
        return read_mask_for(part.path, grid, grid.nside, nest=part.nest, frame=part.frame)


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

    def resampled(self, field: Field) -> Field:
        """Convert one NESTED field's units, and average it down."""
        field = field.in_units(dict(self.units))
        own = field.grid.nside
        if own is None:
            self.check_flat()
        if own is None or self.nside is None or self.nside == own:
            return field
        if self.nside > own:
            raise InputError(f"nside {own} is too coarse to be brought to nside {self.nside}")
        coarse = [_degraded(channel, field.grid, own, self.nside) for channel in field.hidden().channels]
        grid = dataclasses.replace(field.grid, shape=(healpix.count(self.nside),), pixels=coarse[0][1])
        return Field(grid, tuple(channel for channel, _ in coarse))

    def observed(self, field: Field, seed: int = 0) -> Field:
        """Give a `resampled` field its beam, its noise and its transform. `seed` fixes the noise."""
        if not (self.beam or self.noise or self.transform):
            return field
        if self.transform and any(field.spins.values()):
            if all(field.spins.values()):
                raise InputError(
                    f"{self.transform} cannot be applied to Q and U, whose signs depend on the frame"
                )
            remark(f"{self.transform} was applied to the scalar fields alone, and not to Q and U")
        random, ranks = np.random.default_rng(seed), field.grid.ranks
        field = field.hidden()
        if not self._is_pointwise(field):
            field = field.gathered()
        grid = field.grid

        def treated(channel: Channel) -> list[Array]:
            values = np.stack(channel.components) if channel.spin else channel.components[0]
            if self.beam and not np.isnan(values).all():
                from skyscat.sphere.harmonics import smoothed

                values = smoothed(values, math.radians(self.beam / 60), grid.pixels, grid.nside)
            if self.noise:
                values = values + random.normal(0, self.noise, values.shape)
            return list(values) if channel.spin else [transformed(values, self.transform)]

        field = field.mapped(treated).dealt(ranks)
        if not self.transform:
            return field
        return Field(
            field.grid, tuple(c if c.spin else dataclasses.replace(c, unit=None) for c in field.channels)
        )

    def _is_pointwise(self, field: Field) -> bool:
        """Tell whether each rank can treat its part alone. The refusal of a logarithm needs the whole."""
        if field.grid.ranks.size == 1 or self.beam or self.noise or self.transform != "log":
            return False
        scalars = (channel.components[0] for channel in field.channels if not channel.spin)
        return not field.grid.ranks.any(any((values <= 0).any() for values in scalars))

    def check_flat(self) -> None:
        """Refuse the steps that exist only on the sphere."""
        if self.nside or self.beam:
            raise InputError(f"{'an nside' if self.nside else 'a beam'} needs a HEALPix map")


def _degraded(channel: Channel, grid: Grid, own: int, nside: int) -> tuple[Channel, Array | None]:
    """Average a channel down, and give its new pixels. Its weights become the share that was observed."""
    components, pixels = channel.components, grid.pixels
    if channel.spin:
        q, u = components
        aligned = resampling.aligned_to_parents(q + 1j * u, pixels, own, nside, grid.span.start)
        components = aligned.real, aligned.imag
    means, parents = zip(
        *(resampling.averaged(values, pixels, own, nside) for values in components), strict=True
    )
    each = (own // nside) ** 2
    if pixels is None:
        weights = resampling.by_parents(lambda children: children.mean(axis=1), channel.footprint, each)
    else:
        weights = np.add.reduceat(channel.footprint, np.searchsorted(pixels, parents[0] * each)) / each
    return dataclasses.replace(channel, components=means, weights=weights), parents[0]
