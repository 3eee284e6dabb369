"""Descriptors of images, applied to flat patches of a sky or to slices of a cube."""

import dataclasses
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from skyscat.arrays import Array, refuse_tensor
from skyscat.baselines.support import MARGIN_WEIGHT
from skyscat.errors import InputError, TooLargeError
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.results.descriptor import Descriptor, Spins
from skyscat.results.features import Features, FeatureTable, eroded_fractions
from skyscat.sphere import gnomonic, healpix

CELL_SIDE = 32  # pixels, by default
SLICES = 16  # of a cube, at most, which bounds the time that it takes

_MARGINS_IN_A_SIDE = 4  # so a margin is one pixel of the sphere's coarsest scale, as far as its wavelets read
_BATCH_PIXELS = 2**17  # of the images that are described together, which bounds the memory


class Image(NamedTuple):
    """An image, its `row` among those of its field, and its `weight` in their mean."""

    row: int
    field: Field
    weight: float


def usual_cells(nside: int) -> int:
    """Give the nside of the cells that are `CELL_SIDE` pixels wide, or of the base pixels."""
    return max(nside // CELL_SIDE, 1)


def patches_of(field: Field, cells: int) -> Iterator[Image]:
    """Yield the patch of each cell that one NESTED sky touches, weighted by the sky within its margin."""
    nside, held = field.grid.sphere_nside, field.grid.pixels
    side = nside // cells
    margin = side // _MARGINS_IN_A_SIDE
    inside = np.pad(np.ones((side, side), bool), margin)
    window = np.where(inside, 1, MARGIN_WEIGHT)
    field = field.hidden()
    footprints = [channel.footprint for channel in field.channels]
    for cell in gnomonic.alike_together(cells, field.grid.touched(healpix.count(cells))):
        pixels, shares = gnomonic.stencil(nside, cells, cell, margin)
        places = pixels if held is None else held.searchsorted(pixels).clip(max=len(held) - 1)
        is_absent = np.zeros((1, 1, 1), bool) if held is None else held[places] != pixels
        channels = []
        for channel, footprint in zip(field.channels, footprints, strict=True):
            near = np.where(is_absent, np.nan, channel.components[0].take(places))
            if channel.spin:
                phases = gnomonic.phases(nside, cells, cell, margin)
                near = (near + 1j * channel.components[1][places]) * phases
            # A missing neighbour takes the value of the nearest pixel, so that holes do not grow.
            steps = near - near[0]
            steps[np.isnan(steps)] = 0
            values = near[0] + np.einsum("nyx,nyx->yx", steps, shares)
            components = (values.real, values.imag) if channel.spin else (values,)
            weights = footprint[places[0]] * ~is_absent[0] * window
            channels.append(Channel(channel.name, components, weights, channel.unit, is_window=True))
        patch = Field(Grid("2d", window.shape), tuple(channels))
        yield Image(cell, patch, float(patch.footprint[inside].mean()) * varies(patch, inside))


def varies(image: Field, inside: Array | bool = True) -> bool:
    """Tell an image, or what is `inside` it, from a constant with errors of rounding."""
    counted = (image.footprint > 0) & inside
    seen = [channel.components[0][counted] for channel in image.channels]
    return all(values.size and np.ptp(values) > 1e-12 * abs(values).max() for values in seen)


def _stacked(images: Sequence[Image]) -> Field:
    """Make a batch of images."""
    channels = []
    for alike in zip(*(image.field.channels for image in images), strict=True):
        components = tuple(map(np.stack, zip(*(channel.components for channel in alike), strict=True)))
        masks = [channel.weights for channel in alike if channel.weights is not None]
        weights = np.stack(masks) if masks else None
        channels.append(dataclasses.replace(alike[0], components=components, weights=weights))
    return Field(images[0].field.grid, tuple(channels))


class _OnImages(Descriptor[Any]):
    """A `descriptor` of images, applied to images that stand for another field."""

    def __init__(self, descriptor: Descriptor[Any]) -> None:
        self.descriptor = descriptor

    @property
    def amplitude(self) -> bool:  # type: ignore[override]
        return self.descriptor.amplitude

    @abstractmethod
    def _image_grid(self, grid: Grid, cells: int | None) -> Grid:
        """Give the grid of the images that stand for a field, without their margins."""

    def _widened(self, grid: Grid) -> Grid:
        """Add the margins to that grid."""
        return grid

    @abstractmethod
    def _images(self, field: Field, cells: int | None) -> Iterator[Image]:
        """Cut those images from one NESTED field."""

    def resolved(self, grid: Grid, cells: int | None = None) -> Self:
        """Give a copy that holds its own defaults for a grid."""
        return type(self)(self.descriptor.resolved(self._image_grid(grid, cells)))

    def table(self, grid: Grid, cells: int | None = None, spins: Spins | None = None) -> FeatureTable:
        """Check the parameters, and say what features the fields on a grid have, or each of their cells."""
        if getattr(self.descriptor, "geometry", None) != "2d":
            raise InputError(f"{type(self).__name__} needs a descriptor of images, not {self.descriptor!r}")
        image_grid = self._image_grid(grid, self.check_cells(cells))
        table = self.descriptor.resolved(image_grid).table(self._widened(image_grid), spins=spins)
        pixel = math.degrees(healpix.resolution(grid.nside)) if grid.nside else 1
        return dataclasses.replace(table, wavelengths=table.wavelengths * pixel)

    def measure(self, field: Field) -> Any:
        """Measure the images of one field, as a batch."""
        refuse_tensor(*(tensor for tensor in field.tensors if tensor.requires_grad))
        if field.batch_shape:
            raise InputError(f"{type(self).__name__} measures one field at a time; `transform` takes several")
        images = sorted(self._images(field.whole().nested(), None), key=lambda image: image.row)
        return self.resolved(field.grid).descriptor.measure(_stacked(images))

    def describe(self, field: Field, cells: int | None = None) -> Features:
        """Give the features of each cell's image or, without `cells`, their weighted means."""
        if batch := field.batch_shape:
            members = [self.describe(field.member(index), cells) for index in np.ndindex(batch)]
            stacks = map(np.stack, zip(*members, strict=True))
            return Features(*(stack.reshape(batch + stack.shape[1:]) for stack in stacks))
        table, field = self.table(field.grid, cells, field.spins), field.gathered().nested()
        values = np.full((healpix.count(cells) if cells else 1, len(table.names)), np.nan)
        sums, totals = np.zeros((2, len(table.names)))
        for images, found in self._described(field, cells):
            if cells:
                values[[image.row for image in images]] = found
            weights = np.array([image.weight for image in images])[:, None] * np.isfinite(found)
            sums += np.nansum(weights * found, axis=0)
            totals += weights.sum(axis=0)
        fractions = _fractions(field, cells, len(table.wavelengths))
        if cells:
            return Features(values, fractions)
        return Features(sums / np.where(totals > 0, totals, np.nan), fractions.mean(axis=0))

    def _described(self, field: Field, cells: int | None) -> Iterator[tuple[list[Image], Array]]:
        """Yield batches of images with their features. One that is all slivers of sky is passed over."""
        descriptor = self.resolved(field.grid, cells).descriptor
        size = max(_BATCH_PIXELS // math.prod(self._image_grid(field.grid, cells).shape), 1)
        images = (image for image in self._images(field, cells) if image.weight)
        refusal, is_measured = None, False
        while batch := list(itertools.islice(images, size)):
            batch.sort(key=lambda image: image.weight)  # those without a mask share their work
            try:
                yield batch, descriptor.describe(_stacked(batch)).values
                is_measured = True
            except TooLargeError:
                raise
            except InputError as error:
                refusal = error
        if refusal and not is_measured:
            raise refusal


def _fractions(field: Field, cells: int | None, scales: int) -> Array:
    """Give the `eroded_fractions` of each cell. A partial sky is laid out only on those that it touches."""
    if field.grid.pixels is None:
        return eroded_fractions(field.footprint, healpix.count(cells) if cells else 1, scales)
    count = healpix.count(cells or usual_cells(field.grid.sphere_nside))
    touched, each = field.grid.touched(count), field.grid.shape[0] // count
    footprint = field.widened(np.add.outer(touched * each, np.arange(each)).ravel()).footprint
    fractions = np.zeros((count, scales))
    fractions[touched] = eroded_fractions(footprint, len(touched), scales)
    return fractions


class Patches(_OnImages):
    """A descriptor of skies that gives each cell, as a flat patch, to a descriptor of images.

    A patch is the gnomonic square that has its cell's centre, solid angle and number of pixels, and
    the cell's weights. Filters also read a margin around it, a quarter of its side wide. The features of
    a whole sky are the means over patches 32 pixels wide, each weighted by its sky.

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

    def _widened(self, grid: Grid) -> Grid:
        return Grid("2d", tuple(side + 2 * (side // _MARGINS_IN_A_SIDE) for side in grid.shape))

    def _images(self, field: Field, cells: int | None) -> Iterator[Image]:
        return patches_of(field, cells or usual_cells(field.grid.sphere_nside))


class Slices(_OnImages):
    """A descriptor of cubes: the means of a `descriptor` of images over slices across the first axis."""

    geometry = "3d"

    def _image_grid(self, grid: Grid, cells: int | None) -> Grid:
        return Grid("2d", grid.shape[1:])

    def _images(self, field: Field, cells: int | None) -> Iterator[Image]:
        stack = Field(self._image_grid(field.grid, None), field.channels)
        usable = list(filter(varies, (stack.member((z,)) for z in range(field.grid.shape[0]))))
        chosen = usable[:: math.ceil(len(usable) / SLICES) or 1] or [stack.member((0,))]
        return (Image(row, image, bool(usable)) for row, image in enumerate(chosen))


WRAPPERS = {"healpix": Patches, "3d": Slices}
