"""Descriptors of images, applied to flat patches of a sky or to slices of a cube."""

import dataclasses
import functools
import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.results.descriptor import Descriptor, Spins
from skyscat.results.features import Features, FeatureTable, eroded_fractions
from skyscat.sphere import healpix

CELL_SIDE = 32  # pixels, by default
SLICES = 16  # of a cube, at most, which bounds the time that it takes

_CACHED_PIXELS = 2**20  # of a sky whose interpolation weights are kept: 64 MB


def usual_cells(nside: int) -> int:
    """Give the nside of the cells that are `CELL_SIDE` pixels wide, or of the base pixels."""
    return max(nside // CELL_SIDE, 1)


def patch_directions(cells: int, cell: int, side: int) -> Array:
    """Give ``[3, side, side]``: the pixels of the gnomonic square that has a cell's centre and solid angle.

    It stands on a corner, as the cell does.
    """
    import healpy

    # A square of half-width a on the tangent plane subtends 4 asin(a^2 / (1 + a^2)).
    sine = math.sin(math.pi / healpix.count(cells))
    step = math.degrees(2 * math.sqrt(sine / (1 - sine)) / side)
    centre = healpy.pix2ang(cells, cell, nest=True, lonlat=True)
    projection = healpy.projector.GnomonicProj(rot=(*centre, 45), xsize=side, reso=60 * step)
    return np.array(projection.xy2vec(*projection.ij2xy()))


@functools.lru_cache(maxsize=_CACHED_PIXELS // CELL_SIDE**2)
def _interpolation(nside: int, cells: int, cell: int) -> tuple[Array, Array]:
    """Give the pixels and the weights ``[4, side, side]`` that interpolate a cell's patch bilinearly."""
    import healpy

    directions = patch_directions(cells, cell, nside // cells)
    pixels, weights = healpy.get_interp_weights(
        nside, *healpy.vec2ang(directions.reshape(3, -1).T), nest=True
    )
    return pixels.reshape(4, *directions.shape[1:]), weights.reshape(4, *directions.shape[1:])


def patches_of(field: Field, cells: int) -> Iterator[Field]:
    """Yield the patch of each cell of one sky. It is NaN wherever it would read a masked pixel."""
    if any(field.spins.values()) or field.batch_shape:
        raise InputError("patches are cut from one sky at a time, and not from Q and U")
    field = field.whole().nested().hidden()
    nside = field.grid.sphere_nside
    interpolation = _interpolation if nside // cells <= 2 * CELL_SIDE else _interpolation.__wrapped__
    for cell in range(healpix.count(cells)):
        pixels, weights = interpolation(nside, cells, cell)
        channels = (
            Channel(c.name, ((c.components[0][pixels] * weights).sum(axis=0),), None, c.unit)
            for c in field.channels
        )
        yield Field(Grid("2d", pixels.shape[1:]), tuple(channels))


def varies(image: Field) -> bool:
    """Tell an image from a constant, which interpolation leaves with errors of rounding."""
    seen = [channel.components[0][image.footprint > 0] for channel in image.channels]
    return all(values.size and np.ptp(values) > 1e-12 * abs(values).max() for values in seen)


class _OnImages(Descriptor[Any]):
    """A `descriptor` of images, applied to images that stand for another field."""

    def __init__(self, descriptor: Descriptor[Any]) -> None:
        self.descriptor = descriptor

    @property
    def amplitude(self) -> bool:  # type: ignore[override]
        return self.descriptor.amplitude

    @abstractmethod
    def _image_grid(self, grid: Grid, cells: int | None) -> Grid:
        """Give the grid of the images that stand for a field."""

    @abstractmethod
    def _images(self, field: Field, cells: int | None) -> list[Field]:
        """Cut those images from one field."""

    def resolved(self, grid: Grid, cells: int | None = None) -> Self:
        """Give a copy that holds its own defaults for a grid."""
        return type(self)(self.descriptor.resolved(self._image_grid(grid, cells)))

    def table(self, grid: Grid, cells: int | None = None, spins: Spins | None = None) -> FeatureTable:
        """Check the parameters, and say what features the fields on a grid have, or each of their cells."""
        if getattr(self.descriptor, "geometry", None) != "2d":
            raise InputError(f"{type(self).__name__} needs a descriptor of images, not {self.descriptor!r}")
        table = self.descriptor.table(self._image_grid(grid, self.check_cells(cells)), spins=spins)
        pixel = math.degrees(healpix.resolution(grid.nside)) if grid.nside else 1
        return dataclasses.replace(table, wavelengths=table.wavelengths * pixel)

    def measure(self, field: Field) -> Any:
        """Measure the images of one field, as a batch."""
        images = np.stack([image.hidden().scalar.components[0] for image in self._images(field, None)])
        return self.descriptor.measure(
            Field.of(Grid("2d", images.shape[1:]), images, None, field.scalar.unit)
        )

    def describe(self, field: Field, cells: int | None = None) -> Features:
        """Give the features of each cell's image or, without `cells`, their means over the images."""
        if batch := field.batch_shape:
            members = [self.describe(_member(field, index), cells) for index in np.ndindex(batch)]
            return Features(
                *(np.reshape(parts, batch + parts[0].shape) for parts in zip(*members, strict=True))
            )
        table, images = self.table(field.grid, cells, field.spins), self._images(field, cells)
        values = np.full((len(images), len(table.names)), np.nan)
        for row, image in enumerate(images):
            if varies(image):
                values[row] = self.descriptor.describe(image).values
        fractions = eroded_fractions(
            field.whole().nested().footprint, len(images) if cells else 1, len(table.wavelengths)
        )
        if cells:
            return Features(values, fractions)
        return Features(np.ma.masked_invalid(values).mean(axis=0).filled(np.nan), fractions[0])


def _member(field: Field, index: tuple[int, ...]) -> Field:
    """Take one field out of a batch."""

    def own(array: Array) -> Array:
        return np.broadcast_to(array, field.batch_shape + array.shape[-len(field.grid.shape) :])[index]

    channels = (
        Channel(c.name, tuple(map(own, c.components)), None if c.weights is None else own(c.weights), c.unit)
        for c in field.channels
    )
    return Field(field.grid, tuple(channels))


class Patches(_OnImages):
    """A descriptor of skies that gives each cell, as a flat patch, to a descriptor of images.

    A patch is the gnomonic square that has its cell's centre, solid angle and number of pixels. The
    features of a whole sky are the means over patches 32 pixels wide.

    Parameters
    ----------
    descriptor
        One of images, such as ``RWST()`` or ``ScatCov("2d")``.

    Examples
    --------
    >>> sky = skyscat.simulate.lognormal_sky(16, seed=0)
    >>> skyscat.Patches(skyscat.PowerSpectrum()).transform([sky, sky]).ndim
    2

    """

    geometry = "healpix"

    def _image_grid(self, grid: Grid, cells: int | None) -> Grid:
        nside = grid.sphere_nside
        if getattr(self.descriptor, "periodic", False):
            raise InputError("periodic does not apply to the patches of a sky")
        if (cells or 1) >= nside:
            raise InputError(f"cells of nside {cells} must be larger than the pixels")
        return Grid("2d", (nside // (cells or usual_cells(nside)),) * 2)

    def _images(self, field: Field, cells: int | None) -> list[Field]:
        return list(patches_of(field, cells or usual_cells(field.grid.sphere_nside)))


class Slices(_OnImages):
    """A descriptor of cubes: the means of a `descriptor` of images over slices across the first axis."""

    geometry = "3d"

    def _image_grid(self, grid: Grid, cells: int | None) -> Grid:
        return Grid("2d", grid.shape[1:])

    def _images(self, field: Field, cells: int | None) -> list[Field]:
        stack = Field(self._image_grid(field.grid, None), field.channels)
        usable = list(filter(varies, (_member(stack, (z,)) for z in range(field.grid.shape[0]))))
        return usable[:: math.ceil(len(usable) / SLICES) or 1] or [_member(stack, (0,))]


WRAPPERS = {"healpix": Patches, "3d": Slices}
