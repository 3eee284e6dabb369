"""`Masking`: the masks that a user gives, and their weights on the grid of a map."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

import numpy as np

from skyscat.arrays import Array, Json, same
from skyscat.errors import InputError, TooLargeError
from skyscat.maps.combining import check_frames
from skyscat.maps.fields import Field, product_of, turn_between
from skyscat.maps.grid import Grid
from skyscat.maps.masks import Disc, checked_cut, checked_disc, cut_weights, disc_weights
from skyscat.maps.projections import check_aligned
from skyscat.maps.skymap import SkyMap
from skyscat.maps.trust import trusted
from skyscat.maps.weights import as_weights, resampled_weights, rotated_weights
from skyscat.pipeline.files import MapFile
from skyscat.pipeline.skies import MASK_NSIDE, read_weights
from skyscat.pipeline.sources import Opener, Reading, Source, content_of, maps_in, record_of
from skyscat.sphere import healpix
from skyscat.sphere.resampling import Pixels
from skyscat.work.digests import digest

Weights: TypeAlias = SkyMap | Array
Mark: TypeAlias = tuple[str, str | None]  # a digest of some weights, and their frame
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
    trained_on
        If a model kept these masks, the size and the frame of its training maps.
    channel
        The one that they are for, or "" for all.

    """

    parts: tuple[Source, ...] = ()
    galactic_cut: float | None = None
    discs: tuple[Disc, ...] = ()
    nest: bool | None = None
    _: KW_ONLY
    trained_on: Grid | None = None
    channel: str = ""

    def __post_init__(self) -> None:
        self.galactic_cut = None if self.galactic_cut is None else checked_cut(self.galactic_cut)
        self.discs = tuple(map(checked_disc, self.discs))
        self._last: tuple[object, Array | None, Array | None] = None, None, None
        self._digests: dict[tuple[Grid, bool], list[Mark]] = {}

    @property
    def is_empty(self) -> bool:
        """Whether there is no mask at all."""
        return not (self.parts or self.discs) and self.galactic_cut is None

    def record(self) -> Json:
        """Describe the masks, as results keep them."""
        masks = [*map(record_of, self.parts)]
        return {"masks": masks, "galactic_cut": self.galactic_cut, "discs": self.discs}

    @functools.cached_property
    def key(self) -> str:
        """A digest of the masks."""
        training = self.trained_on and (self.trained_on.shape, self.trained_on.frame)
        choices = self.galactic_cut, self.discs, self.nest, training, self.channel
        return digest(*map(content_of, self.parts), *choices)

    def weights(self, grid: Grid, *, refined: bool = True) -> tuple[Weights, ...]:
        """Read the parts for maps like those on `grid`, each at its own resolution and in its own frame.

        A footprint is `refined` until it is exact, or as fine as the maps and `MASK_NSIDE`.
        """
        return tuple(self._as_given(part, grid, refined) for part in self.parts)

    def marks(self, grid: Grid, frame: str | None, *, refined: bool = True) -> list[Mark]:
        """Mark each of the `weights`, whatever its form. One that states no frame has `frame`."""
        if (grid, refined) not in self._digests:
            self._digests[grid, refined] = [*map(_mark, self.weights(grid, refined=refined))]
        return [(content, own or frame) for content, own in self._digests[grid, refined]]

    def on(self, grid: Grid, frame: str | None = None, *, measured: bool = False) -> Array | None:
        """Give the weights on a grid, or None if there is no mask.

        `frame` is that of the discs, of a mask that states none, and of a grid that states none. If maps are
        `measured` on this grid, and not averaged down first, only `trusted` pixels keep their weights.
        """
        key = (
            grid,
            grid.projections,
            frame,
            measured,
            grid.averaged_from,
            grid.origin and grid.origin.frame_given,
        )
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
            yield _drawn(grid, functools.partial(cut_weights, degrees=self.galactic_cut))
        if self.discs:
            yield _drawn(grid, functools.partial(disc_weights, discs=self.discs, frame=frame))

    def _weights_on(self, grid: Grid, source: Source, frame: str | None) -> Array:
        """Bring one mask, or a batch of them, to a grid."""
        if grid.nside and (members := maps_in(source)):  # each may have its own nside and frame
            return np.stack([self._weights_on(grid, member, frame) for member in members])
        mask = self._opened(source, grid, grid.nside)
        if grid.nside and grid.nside < grid.averaged_from:
            detail = 2 * grid.nside if _is_shares(mask) else mask.grid.sphere_nside
            if detail > grid.nside:
                return _of_whole_pixels(grid, self._weights_on(grid.refined(detail), source, frame))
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

    def _as_given(self, source: Source, grid: Grid, refined: bool) -> Weights:
        mask = self._opened(source, grid, grid.nside and min(grid.nside, MASK_NSIDE))
        finest = max(grid.nside or 0, MASK_NSIDE)
        with suppress(TooLargeError):
            while refined and _is_shares(mask) and mask.grid.sphere_nside < finest:
                mask = self._opened(source, grid, 2 * mask.grid.sphere_nside)
        weights = as_weights(mask.nested().scalar.components[0]).astype(np.float32)
        if not grid.nside:
            return weights
        unit = COVERED_SHARE if _is_shares(mask) else None
        return SkyMap.on(dataclasses.replace(mask.grid, origin=None), weights, unit)


def _drawn(grid: Grid, draw: Callable[[Grid], Array]) -> Array:
    """Give the weights of a shape, such as a disc, drawn on the pixels that the map first had."""
    if grid.averaged_from > grid.sphere_nside:
        return _of_whole_pixels(grid, draw(grid.refined(grid.averaged_from)))
    return _in_order_of(grid, draw(grid))


def _of_whole_pixels(grid: Grid, fine: Array) -> Array:
    """Average weights down. A pixel holds all that was averaged into it, so it cannot be hidden in part."""
    parts = fine.reshape(*fine.shape[:-1], len(grid.held), -1)
    return np.asarray(parts.mean(axis=-1) * parts.all(axis=-1))


def _is_shares(mask: Field) -> bool:
    """Tell whether a mask was read from cells, some of which cover only part of a pixel."""
    weights, origin = mask.scalar.components[0], mask.grid.origin
    return bool(origin and origin.has_cells and np.any((weights > 0) & (weights < 1)))


def _mark(weights: Weights) -> Mark:
    if not isinstance(weights, SkyMap):
        return digest(weights), None
    return digest(weights.listed, weights.pixels, weights.nside), weights.frame


def once_each(maskings: Sequence[Masking], grid: Grid, frame: str | None) -> list[Masking]:
    """Leave out the copies of a mask that several `maskings` have, so that no weight is squared.

    They are for maps like those on `grid`, in `frame`. A copy that states no frame lies in that of one that
    does. A user's copy is used before a model's, which may have been kept more coarsely.
    """
    if sum(bool(masking.parts) for masking in maskings) < 2:
        return list(maskings)
    maskings = sorted(maskings, key=lambda masking: masking.trained_on is not None)
    kept = maskings[-1].trained_on
    whole = kept or Grid(grid.geometry, grid.shape)
    frames = [masking.trained_on.frame if masking.trained_on else None for masking in maskings]
    marks = [m.marks(whole, own, refined=bool(kept)) for m, own in zip(maskings, frames, strict=True)]
    stated = {content: own for content, own in itertools.chain(*marks) if own}
    distinct, applied = [], set()
    for masking, its_marks in zip(maskings, marks, strict=True):
        parts = []
        for part, (content, own) in zip(masking.parts, its_marks, strict=True):
            lies_in = own or stated.get(content)
            is_misplaced = turn_between(lies_in, own or frame) is not None
            if not is_misplaced and (content, lies_in) not in applied:
                applied.add((content, lies_in))
                parts.append(part)
        is_whole = len(parts) == len(masking.parts)  # and then keeps the weights that it has computed
        distinct.append(masking if is_whole else dataclasses.replace(masking, parts=tuple(parts)))
    return distinct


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
