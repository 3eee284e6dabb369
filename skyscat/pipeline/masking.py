"""`Masking`: the masks that a user gives, and their weights on the grid of a map."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from skyscat.arrays import Array, Json, same
from skyscat.errors import InputError, TooLargeError
from skyscat.maps.combining import check_frames
from skyscat.maps.fields import Field, product_of, turn_between
from skyscat.maps.grid import Grid
from skyscat.maps.masks import check_cut, check_disc, cut_weights, disc_weights
from skyscat.maps.projections import check_aligned
from skyscat.maps.skymap import SkyMap
from skyscat.maps.trust import trusted
from skyscat.maps.units import in_unit
from skyscat.maps.weights import as_weights, resampled_weights, rotated_weights
from skyscat.pipeline.files import MapFile
from skyscat.pipeline.skies import MASK_NSIDE, read_weights
from skyscat.pipeline.sources import Opener, Reading, Source, content_of, maps_in, record_of
from skyscat.sphere import healpix
from skyscat.sphere.resampling import Pixels
from skyscat.work.digests import digest

Weights: TypeAlias = SkyMap | Array
COVERED_SHARE = "covered share"  # the unit of a footprint that was read more coarsely than its cells


@dataclass(eq=False)
class Masking:
    """Masks to multiply.

    Attributes
    ----------
    parts, nest
        Maps, arrays or files, and the ordering of the arrays.
    galactic_cut, discs
        As for `galactic_cut` and `disc_mask`.

    """

    parts: tuple[Source, ...] = ()
    galactic_cut: float | None = None
    discs: tuple[tuple[float, float, float], ...] = ()
    nest: bool | None = None

    def __post_init__(self) -> None:
        self.galactic_cut = in_unit(self.galactic_cut, "deg")
        self.discs = tuple(in_unit(tuple(disc), "deg") for disc in self.discs)
        check_cut(self.galactic_cut or 0)
        for disc in self.discs:
            check_disc(disc)
        self._last: tuple[object, Array | None, Array | None] = None, None, None
        self._digests: dict[Grid, list[tuple[str, str | None]]] = {}

    @property
    def is_empty(self) -> bool:
        """Whether there is no mask at all."""
        return not (self.parts or self.discs) and self.galactic_cut is None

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
        return digest(*map(content_of, self.parts), self.galactic_cut, self.discs, self.nest)

    def weights(self, grid: Grid) -> tuple[Weights, ...]:
        """Read the parts for maps like those on `grid`, each at its own resolution and in its own frame."""
        return tuple(self._as_given(part, grid) for part in self.parts)

    def marks(self, grid: Grid, frame: str | None) -> list[tuple[str, str | None]]:
        """Give a digest of each of the `weights`, whatever its form, and its frame: by default `frame`."""
        if grid not in self._digests:
            self._digests[grid] = [*map(_mark, self.weights(grid))]
        return [(content, own or frame) for content, own in self._digests[grid]]

    def beside(self, others: Sequence["Masking"], channel: str, frame: str | None) -> "Masking":
        """Give what applies to a channel in a `frame` that has `others` too. A user's masks apply in full."""
        return self

    def on(self, grid: Grid, frame: str | None = None, *, measured: bool = False) -> Array | None:
        """Give the weights on a grid, or None if there is no mask.

        `frame` is that of the discs, of a mask that states none, and of a grid that states none. If maps are
        `measured` on this grid, and not averaged down first, only `trusted` pixels keep their weights.
        """
        key = grid, grid.projections, frame, measured, grid.origin and grid.origin.frame_given
        last_key, last_pixels, weights = self._last  # the next channel or map is likely to have the same grid
        if key != last_key or not same(grid.pixels, last_pixels):
            weights = product_of(*self._each_on(grid, frame))
            weights = trusted(weights, grid) if measured and weights is not None else weights
            self._last = key, grid.pixels, weights
        return weights

    def _each_on(self, grid: Grid, frame: str | None) -> Iterator[Array]:
        for part in self.parts:
            yield self._weights_on(grid, part, frame)
        if grid.geometry != "healpix" and (self.galactic_cut is not None or self.discs):
            raise InputError("a Galactic cut and discs need a HEALPix map")
        if self.galactic_cut is not None:
            yield _in_order_of(grid, cut_weights(grid, self.galactic_cut))
        if self.discs:
            yield _in_order_of(grid, disc_weights(grid, self.discs, frame))

    def _weights_on(self, grid: Grid, source: Source, frame: str | None) -> Array:
        """Bring one mask, or a batch of them, to a grid."""
        if grid.nside and (members := maps_in(source)):  # each may have its own nside and frame
            return np.stack([self._weights_on(grid, member, frame) for member in members])
        mask = self._opened(source, grid, grid.nside)
        weights = as_weights(mask.scalar.components[0], len(grid.shape), mask.grid.ranks)
        if grid.geometry == "healpix":
            return _on_sphere(weights, mask.grid, grid, frame)
        if mask.grid.shape != grid.shape:
            raise InputError(f"a mask of shape {weights.shape} does not fit a field of shape {grid.shape}")
        check_aligned(mask.grid.projections, grid.projections)
        return weights

    def _opened(self, source: Source, grid: Grid, nside: int | None) -> Field:
        if isinstance(source, MapFile) and grid.geometry == "healpix":
            return read_weights(source, nside, grid if nside == grid.nside else None)
        return Opener(grid.geometry, self.nest, any_units=True).scalar(source, what="the mask")

    def _as_given(self, source: Source, grid: Grid) -> Weights:
        """Read one mask. A footprint is refined until it is exact, or as fine as the maps and 2048."""
        mask = self._opened(source, grid, grid.nside and min(grid.nside, MASK_NSIDE))
        with suppress(TooLargeError):
            while _is_shares(mask) and mask.grid.sphere_nside < max(grid.sphere_nside, MASK_NSIDE):
                mask = self._opened(source, grid, 2 * mask.grid.sphere_nside)
        weights = as_weights(mask.nested().scalar.components[0]).astype(np.float32)
        if not grid.nside:
            return weights
        unit = COVERED_SHARE if _is_shares(mask) else None
        return SkyMap.on(dataclasses.replace(mask.grid, origin=None), weights, unit)


def _is_shares(mask: Field) -> bool:
    """Tell whether a mask was read from cells, some of which cover only part of a pixel."""
    weights, origin = mask.scalar.components[0], mask.grid.origin
    return bool(origin and origin.has_cells and np.any((weights > 0) & (weights < 1)))


def _mark(weights: Weights) -> tuple[str, str | None]:
    if not isinstance(weights, SkyMap):
        return digest(weights), None
    return digest(weights.listed, weights.pixels, weights.nside), weights.frame


def as_masking(mask: object, nest: bool | None) -> Masking:
    """Accept None, a `Masking`, or a mask in any form. `nest` is the ordering of one that states none."""
    if isinstance(mask, Masking):
        return mask
    return Masking() if mask is None else Masking((Reading(nest=nest).source(mask),), nest=nest)


def _on_sphere(weights: Array, own: Grid, grid: Grid, frame: str | None) -> Array:
    """Bring weights from their `own` grid to the frame, the pixels and the ordering of another."""
    check_frames(own, grid, mask=True)
    turn = turn_between(own.frame or frame, grid.frame or frame)
    if turn is None and own.shape == grid.shape and own.span == grid.span and same(own.pixels, grid.pixels):
        return weights if own.nest == grid.nest else healpix.reorder(weights, to_nest=grid.nest)
    weights = weights if own.nest else healpix.reorder(weights, to_nest=True)

    def moved(one: Array) -> Array:
        if turn is not None:
            whole = Pixels(own.ranks.joined(one), own.pixels, own.sphere_nside)
            return rotated_weights(whole, grid.sphere_nside, grid.held, turn)
        held = Pixels(one, own.pixels, own.sphere_nside)
        return resampled_weights(held, grid.sphere_nside, grid.held, own.span.start)

    return _in_order_of(grid, np.apply_along_axis(moved, -1, weights) if weights.ndim > 1 else moved(weights))


def _in_order_of(grid: Grid, nested: Array) -> Array:
    return nested if grid.nest else healpix.reorder(nested, to_nest=False)
