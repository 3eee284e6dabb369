"""The masks that a model keeps: those that all its training maps had, as they were given."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.maps.combining import check_frames
from skyscat.maps.fields import product_of
from skyscat.maps.grid import Grid
from skyscat.maps.skymap import SkyMap
from skyscat.pipeline import Masking, Survey, as_masking
from skyscat.pipeline.masking import COVERED_SHARE, Weights, once_each
from skyscat.pipeline.skies import MASK_NSIDE

if TYPE_CHECKING:
    import xarray as xr

_COMPRESSED = {"zlib": True}


@dataclass(eq=False)
class KeptMasking(Masking):
    """The masks of one `channel`, or with "" of all, apart from their files.

    `trained_on` has the training maps' size and frame, which is that of the discs and of parts with none.
    """

    parts: tuple[Weights, ...] = ()
    _: KW_ONLY
    trained_on: Grid = dataclasses.field()  # which has no default here

    def _each_on(self, grid: Grid, frame: str | None) -> Iterator[Array]:
        check_frames(self.trained_on, grid, mask=True)
        finest = max(grid.nside or 0, grid.averaged_from)
        for part in self.parts:
            if isinstance(part, SkyMap) and part.unit == COVERED_SHARE and part.nside < finest:
                raise InputError(f"the model kept its footprint at nside {part.nside}; give `mask=` again")
        grid = dataclasses.replace(grid, frame=grid.frame or frame or self.trained_on.frame, origin=None)
        return super()._each_on(grid, self.trained_on.frame or frame)


@dataclass(frozen=True, eq=False)
class KeptMasks:
    """All the `maskings` of a model."""

    maskings: tuple[KeptMasking, ...] = ()

    @classmethod
    def of(cls, survey: Survey, used: Array, channels: Sequence[str], grid: Grid) -> "KeptMasks":
        """Keep a survey's shared masks, and those that all the `used` maps have as their own."""
        found = [("", masking) for masking in survey.shared]
        if survey.masks is not None:
            own = [survey.masks[position] for position in used]
            by_channel = len(channels) > 1 and any(isinstance(mask, Mapping) for mask in own)
            for name in channels if by_channel else channels[:1]:
                masks = [mask.get(name) if isinstance(mask, Mapping) else mask for mask in own]
                found.append((name if by_channel else "", _common(masks, survey.reading.nest, grid)))
        kept = (
            KeptMasking(m.weights(grid), m.galactic_cut, m.discs, trained_on=grid, channel=name)
            for name, m in found
            if not m.is_empty
        )
        return cls(tuple(kept))

    @functools.cached_property
    def product(self) -> Weights | None:
        """The weights of the masks that all channels share, at the training's nside up to 2048."""
        if not (shared := [masking for masking in self.maskings if not masking.channel]):
            return None
        grid = shared[0].trained_on
        grid = Grid.sphere(min(grid.nside, MASK_NSIDE), grid.frame) if grid.nside else grid
        weights = np.array(product_of(*(masking.on(grid) for masking in once_each(shared, grid, grid.frame))))
        return SkyMap.on(grid, weights) if grid.nside else weights

    def variables(self) -> dict[str, tuple[object, ...]]:
        """Lay out each part as a variable, and the rest as JSON."""
        variables: dict[str, tuple[object, ...]] = {}
        listing = []
        for position, masking in enumerate(self.maskings):
            names = [f"mask_{position}_{number}" for number in range(len(masking.parts))]
            for name, part in zip(names, masking.parts, strict=True):
                variables |= _laid_out(name, part)
            grid = masking.trained_on
            entry = {"parts": names, "channel": masking.channel, "shape": grid.shape, "frame": grid.frame}
            listing.append(entry | {"galactic_cut": masking.galactic_cut, "discs": masking.discs})
        variables["masks"] = (), np.int8(len(listing)), {"listing": json.dumps(listing, default=float)}
        return variables

    @classmethod
    def stored_in(cls, dataset: "xr.Dataset") -> "KeptMasks":
        """Undo `variables`. Formats 1 and 2 have one variable "mask", on the first training map's grid."""
        listing = json.loads(dataset["masks"].attrs["listing"]) if "masks" in dataset else []
        maskings = []
        for entry in listing:
            grid = Grid(dataset.attrs["geometry"], tuple(entry.pop("shape")), frame=entry.pop("frame"))
            parts = tuple(_part_in(dataset, name) for name in entry.pop("parts"))
            maskings.append(KeptMasking(parts=parts, trained_on=grid, **entry))
        if "mask" in dataset:
            part = _part_in(dataset, "mask")
            if isinstance(part, SkyMap):
                grid = Grid.sphere(part.nside, part.frame)
            else:
                grid = Grid(dataset.attrs["geometry"], part.shape)
            maskings.append(KeptMasking(parts=(part,), trained_on=grid))
        return cls(tuple(maskings))


def _common(masks: Sequence[object], nest: bool | None, grid: Grid) -> Masking:
    """Give the mask that all of `masks` are, in whatever form, or else an empty one."""

    def content(masking: Masking) -> object:
        return masking.marks(grid, grid.frame), masking.galactic_cut, masking.discs

    distinct = {mask if isinstance(mask, str | os.PathLike) else id(mask): mask for mask in masks}
    maskings = (as_masking(mask, nest) for mask in distinct.values())
    first = next(maskings)
    return first if all(content(other) == content(first) for other in maskings) else Masking()


def _laid_out(name: str, part: Weights) -> dict[str, tuple[object, ...]]:
    if not isinstance(part, SkyMap):
        return {name: (("z", "y", "x")[-part.ndim :], part, {}, _COMPRESSED)}
    stated = {"ordering": "NESTED", "frame": part.frame or "unknown", "nside": part.nside}
    values = f"{name}_row", part.listed, stated | {"unit": part.unit or ""}, _COMPRESSED
    if part.pixels is None:
        return {name: values}
    return {name: values, f"{name}_pixel": (f"{name}_row", part.pixels, {}, _COMPRESSED)}


def _part_in(dataset: "xr.Dataset", name: str) -> Weights:
    values, stated = dataset[name].to_numpy(), dataset[name].attrs
    if not (frame := stated.get("frame")):
        return values
    pixels = dataset[f"{name}_pixel"].to_numpy() if f"{name}_pixel" in dataset else None
    frame, unit = None if frame == "unknown" else frame, stated.get("unit") or None
    return SkyMap(values, nest=True, frame=frame, unit=unit, pixels=pixels, nside=stated.get("nside"))
