"""`Grid`: where the values of a field lie, and the file that they came from."""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array, Shape
from skyscat.maps.projections import Projection
from skyscat.sphere import healpix
from skyscat.work.ranks import ALONE, DEALT_NSIDE, World


class Origin(NamedTuple):
    """The file that a map was read from.

    Attributes
    ----------
    path, column, passed_over
        The file, the map's name in it, and the other maps if the first was taken by default.
    frame_given, nest
        Whether the user gave the frame, and whether the file is NESTED.
    stokes
        "Q" or "U", if the file says so.
    convention
        Its POLCCONV, until the map's sign is settled: see `combining.signed`.
    is_mask, has_cells
        Whether it was read as weights, whose zeros are never fill, and from cells that may be finer.

    """

    path: str
    column: str = ""
    passed_over: tuple[str, ...] = ()
    frame_given: bool = False
    nest: bool = True
    stokes: str = ""
    convention: str = ""
    is_mask: bool = False
    has_cells: bool = False


@dataclass(frozen=True)
class Grid:
    """Where a field's values lie.

    Attributes
    ----------
    geometry
        "healpix", "1d", "2d" or "3d".
    shape
        That of a whole field: on the sphere, ``(12 nside^2,)``.
    nest, frame
        The ordering and the frame of a sphere.
    pixels
        The NESTED numbers of the pixels that a partial sky holds, in order, or None for all.
    origin
        The file that it was read from, if any.
    ranks
        Those that share a whole NESTED sphere. If they are several, a field's arrays have only the
        pixels that are `held`: `summary.pooled` looks at all of them.
    projections
        The WCS of an image, or of each image of a batch, where its file has one.
    averaged_from
        The nside from which a sphere was averaged down without a mask, or 0.

    """

    geometry: str
    shape: Shape
    nest: bool = True
    frame: str | None = None
    pixels: Array | None = dataclasses.field(default=None, compare=False)
    origin: Origin | None = dataclasses.field(default=None, compare=False)
    ranks: World = ALONE
    projections: tuple[Projection | None, ...] = dataclasses.field(default=(None,), compare=False)
    averaged_from: int = dataclasses.field(default=0, compare=False)

    @classmethod
    def sphere(
        cls, nside: int, frame: str | None = None, pixels: Array | None = None, origin: Origin | None = None
    ) -> "Grid":
        """Describe a NESTED sphere."""
        return cls("healpix", (healpix.count(nside),), True, frame, pixels, origin)

    @property
    def nside(self) -> int | None:
        """The resolution, if this is a sphere."""
        return self.sphere_nside if self.geometry == "healpix" else None

    @property
    def sphere_nside(self) -> int:
        """The resolution of what is known to be a sphere."""
        return healpix.nside_of(self.shape[0], sparse=True)

    @property
    def stokes(self) -> str:
        """The Stokes parameter, "Q" or "U", that the file calls its map. Otherwise ""."""
        return self.origin.stokes if self.origin else ""

    @property
    def pixel_size(self) -> float | None:
        """That of the first image with a WCS: see `Projection.pixel_size`."""
        return next((projection.pixel_size() for projection in self.projections if projection), None)

    @property
    def size(self) -> str:
        """The nside or the shape, in words."""
        return f"nside {self.nside}" if self.nside else f"the shape {self.shape}"

    @property
    def span(self) -> range:
        """The part of the whole sphere that falls to this rank."""
        return self.ranks.span(self.shape[0])

    @property
    def held(self) -> Array | range:
        """The pixels of a sphere that a field's arrays have."""
        return self.span if self.pixels is None else self.pixels

    def refined(self, nside: int) -> "Grid":
        """Describe the same part of a NESTED sphere at a higher nside, but no higher than `averaged_from`."""
        count = healpix.count(min(nside, self.averaged_from))
        each = count // self.shape[0]
        pixels = None if self.pixels is None else (self.pixels[:, None] * each + np.arange(each)).ravel()
        return dataclasses.replace(self, shape=(count,), pixels=pixels)

    def touched(self, cells: int) -> Array:
        """List those of so many equal cells that hold any of the grid's pixels."""
        if self.pixels is None:
            return np.arange(cells)
        owners = self.pixels // (self.shape[0] // cells)
        return np.asarray(owners[np.diff(owners, prepend=-1) > 0])

    def by_cell(self, reduction: np.ufunc, values: Array, cells: int) -> Array:
        """Reduce a NESTED field over each of the cells that are `touched`."""
        each = math.prod(self.shape) // cells
        if self.pixels is not None:
            starts = self.pixels.searchsorted(self.touched(cells) * each)
            return np.asarray(reduction.reduceat(values, starts, dtype=float))
        if self.ranks.size > 1:  # a cell may lie on several ranks, which join their pieces of it
            piece = min(each, self.shape[0] // healpix.count(DEALT_NSIDE))
            values = self.ranks.joined(reduction.reduce(values.reshape(-1, piece), axis=1, dtype=float))
        return np.asarray(reduction.reduce(values.reshape(cells, -1), axis=1, dtype=float))
