"""What one pass of the cascade is to compute: on which geometry, at how many scales, and for which pairs."""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

from skyscat.arrays import Array, Shape
from skyscat.errors import InputError, check_count
from skyscat.maps.grid import Grid
from skyscat.scattering.geometry.base import Divisions, Geometry, count_regions
from skyscat.scattering.geometry.flat import KERNEL_SIZE, MOST_PIXELS, Flat
from skyscat.scattering.geometry.footprint import Footprint, PixelList
from skyscat.scattering.geometry.labels import Labels
from skyscat.scattering.geometry.sphere import Sphere
from skyscat.scattering.jackknife import Jackknife
from skyscat.scattering.layout import Layout, Pairs, layout_of
from skyscat.scattering.settings import Settings
from skyscat.sphere import healpix

CELL_SIDE = 4  # pixels along a cell's side at its coarsest default scale: a wavelet just fits


@dataclass(frozen=True)
class Plan:
    """All that the maps of one pass have in common.

    Attributes
    ----------
    grid, geometry
        Where the maps lie, and the tables of the finest scale.
    batch_shape
        The leading axes of the result.
    spins
        That of each *component*: a scalar has one, and Q and U are two in a row.
    pairs
        The pairs of components to measure. Q and U stand for E and B.
    both_orders
        Whether a cross needs S4P, which is the S4 of its components the other way round.
    is_window
        As for a `Channel`.
    labels
        Regions that take the place of cells.

    """

    settings: Settings
    grid: Grid
    geometry: Geometry
    batch_shape: Shape
    spins: tuple[int, ...]
    pairs: Pairs
    jackknife: Jackknife | None
    both_orders: bool
    is_window: bool = False
    labels: Labels | None = None

    @functools.cached_property
    def stokes(self) -> list[int]:
        """The position of each Q, which its U follows."""
        return [position for position, spin in enumerate(self.spins) if spin][::2]

    @property
    def cells(self) -> Divisions | None:
        """The cells or the labelled regions, each of which has its own statistics in the result."""
        return self.labels or self.settings.cells

    @functools.cached_property
    def divisions(self) -> Divisions | None:
        """Those of the cells, or of the jackknife's regions, over which sums are kept apart."""
        return self.jackknife.divisions if self.jackknife else self.cells

    @property
    def regions(self) -> int:
        """The number of those cells or regions. Without any, the whole field is one."""
        return count_regions(self.geometry, self.divisions) if self.divisions else 1

    def divisions_at(self, scale: int) -> Divisions | None:
        """Give a scale's `divisions`. With None, all its sums go to region 0."""
        too_coarse = self.jackknife and not self.jackknife.resolves(self.geometry, scale)
        return None if too_coarse else self.divisions

    @functools.cached_property
    def layouts(self) -> list[Layout]:
        """Where each pair's sums are kept."""
        return [layout_of(self.geometry.orientations, self.settings.scales, x != y) for x, y in self.pairs]

    @functools.cached_property
    def pixel_counts(self) -> Array:
        """The pixels of each scale in the whole field, or in a cell."""
        cells = healpix.count(self.settings.cells) if self.settings.cells else 1
        return np.array([math.prod(self.geometry.shape(j)) / cells for j in range(self.settings.scales)])

    def new_sums(self, maps: int, weightings: int) -> Array:
        """Give zeros ``[map, weighting, region, element]``, with the pairs' sums end to end."""
        return np.zeros((maps, weightings, self.regions, sum(layout.size for layout in self.layouts)))

    def by_pair(self, sums: Array) -> list[Array]:
        """View each pair's part of `new_sums`."""
        edges = itertools.accumulate((layout.size for layout in self.layouts), initial=0)
        return [sums[..., start:stop] for start, stop in itertools.pairwise(edges)]


def geometry_for(settings: Settings, grid: Grid, spin: bool = False) -> Geometry:
    """Give the geometry of the finest scale. With `spin`, it also takes Q and U."""
    factor = 2 if settings.doubled else 1
    if settings.nside:
        nside = healpix.check_nside(settings.nside * factor, sparse=grid.pixels is not None)
        filters = settings.orientations, settings.wavelet, settings.kernel_size, settings.dtype, spin
        if grid.pixels is None:
            return Sphere(nside, grid.nest, *filters)
        listed = PixelList.of(settings.nside, grid.pixels)
        return Footprint(nside, grid.nest, *filters, listed=listed.doubled() if settings.doubled else listed)
    return Flat(tuple(n * factor for n in settings.shape), settings.orientations, settings.dtype, spin)


def count_scales(settings: Settings, wanted: int | None) -> int:
    """Check a number of scales, or choose one: as many as foscat takes, if they fit."""
    factor = 2 if settings.doubled else 1
    if settings.nside:
        if settings.cells and settings.cells > settings.nside:
            raise InputError(
                f"cells of nside {settings.cells} are smaller than the pixels of nside {settings.nside}"
            )
        side = settings.nside * factor // (settings.cells or 1)
        most = side.bit_length()
        usual = max((side // CELL_SIDE).bit_length(), 1) if settings.cells else most
    else:
        if math.prod(settings.shape) * factor > MOST_PIXELS:
            raise InputError(
                f"the shape {settings.shape} is above the limit of {MOST_PIXELS // factor} values"
            )
        side = min(settings.shape) * factor
        most = (side // KERNEL_SIZE).bit_length()
        if not most:
            raise InputError(f"the shape {settings.shape} is too small for the wavelet")
        span = settings.shape[0] if settings.doubled else side - KERNEL_SIZE
        usual = min(max(span.bit_length() - 2, 1), most)
    return usual if wanted is None else check_count("scales, for a field of this size,", wanted, 1, most)
