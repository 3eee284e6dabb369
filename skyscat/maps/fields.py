"""`Field`, the one form in which data reach a descriptor: channels on a grid."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from skyscat.arrays import Array, Shape
from skyscat.errors import InputError
from skyscat.maps import regridding
from skyscat.maps.channel import Channel
from skyscat.maps.grid import Grid
from skyscat.maps.missing import where_seen
from skyscat.maps.projections import check_pixel_size
from skyscat.maps.trust import levelled
from skyscat.maps.units import converted
from skyscat.sphere import healpix
from skyscat.work import memory
from skyscat.work.ranks import ALONE, World
from skyscat.work.threads import blockwise

if TYPE_CHECKING:
    from torch import Tensor

AXES = {"healpix": 1, "1d": 1, "2d": 2, "3d": 3}
CROSS = ("field", "other")  # the names of two fields that are given side by side, for their cross


@dataclass(frozen=True, eq=False)
class Field:
    """Channels on one grid. The leading axes of all their arrays broadcast to a batch."""

    grid: Grid
    channels: tuple[Channel, ...]

    @classmethod
    def of(cls, grid: Grid, values: Array, weights: Array | None = None, unit: str | None = None) -> "Field":
        """Make a field of one scalar, from arrays that are known to be sound."""
        return cls(grid, (Channel("", (values,), weights, unit),))

    @functools.cached_property
    def batch_shape(self) -> Shape:
        """The leading axes, broadcast."""
        arrays = [a for channel in self.channels for a in (*channel.components, channel.weights)]
        batches = [array.shape[: -len(self.grid.shape)] for array in arrays if array is not None]
        try:
            return np.broadcast_shapes(*batches) if len(batches) > 1 else batches[0]
        except ValueError:
            advice = "give one mask, one for each field, or masks[:, None] for every mask on every field"
            shapes = " and ".join(map(str, dict.fromkeys(batches)))
            raise InputError(f"the batches {shapes} do not match; {advice}") from None

    @property
    def spins(self) -> dict[str, int]:
        """The spin of each channel, by name."""
        return {channel.name: channel.spin for channel in self.channels}

    @property
    def units(self) -> dict[str, str | None]:
        """The unit of each channel, by name."""
        return {channel.name: channel.unit for channel in self.channels}

    @property
    def tensors(self) -> "list[Tensor]":
        """The torch tensors that any of the values came from."""
        return [tensor for channel in self.channels for tensor in channel.tensors if tensor is not None]

    @property
    def scalar(self) -> Channel:
        """The only channel, for what takes one scalar field."""
        if len(self.channels) > 1 or self.channels[0].spin:
            raise InputError("this takes one scalar field, not several channels or Q and U")
        return self.channels[0]

    @property
    def footprint(self) -> Array:
        """The least weight that any channel has in each pixel, with zero where one is missing."""
        return functools.reduce(np.minimum, (channel.footprint for channel in self.channels))

    def member(self, index: tuple[int, ...]) -> "Field":
        """Take one field, or a smaller batch, out of a batch."""
        batch, own_axes = self.batch_shape, len(self.grid.shape)
        chosen = self.moved(lambda array, _: np.broadcast_to(array, batch + array.shape[-own_axes:])[index])
        return chosen.detached()

    def nested(self) -> "Field":
        """Give a sphere in NESTED order."""
        if self.grid.nest:
            return self
        return self.moved(lambda array, _: healpix.reorder(array, to_nest=True), nest=True)

    def whole(self) -> "Field":
        """Lay out a partial sky on the whole sphere, or give every rank all the parts of one."""
        return self.gathered().widened(None)

    def gathered(self) -> "Field":
        """Give every rank the whole of a sphere that ranks share."""
        ranks = self.grid.ranks
        if ranks.size == 1:
            return self
        size = sum(array.nbytes for channel in self.channels for array in channel.components) * ranks.size
        copies = 3  # as received, cut into the ranks' parts, and joined
        memory.require(copies * size, "joining the parts of the map", "choose a lower `nside=`")
        return self.moved(lambda array, _: ranks.joined(array), ranks=ALONE)

    def dealt(self, ranks: World) -> "Field":
        """Keep this rank's part of a whole NESTED sphere."""
        if ranks.size == 1 or self.grid.ranks is ranks:
            return self
        span = ranks.span(self.grid.shape[0])
        return self.moved(lambda array, _: array[..., span.start : span.stop].copy(), ranks=ranks)

    def widened(self, pixels: Array | None) -> "Field":
        """Lay out a partial sky on a list of pixels that holds its own, or with None on the whole sphere."""
        own = self.grid.pixels
        if own is None or own is pixels:
            return self
        if pixels is None:
            healpix.nside_of(self.grid.shape[0])
        size = self.grid.shape[0] if pixels is None else len(pixels)
        places = own if pixels is None else np.searchsorted(pixels, own)

        def spread(array: Array, outside: float) -> Array:
            longer = np.full((*array.shape[:-1], size), outside, array.dtype)
            longer[..., places] = array
            return longer

        return self.moved(spread, pixels=pixels)

    def hidden(self) -> "Field":
        """Put NaN under the masks, so that no later step can read what they hide."""

        def hide(channel: Channel) -> list[Array]:
            footprint = channel.footprint
            return [blockwise(where_seen, values, footprint) for values in channel.components]

        return self.mapped(hide)

    def levelled(self) -> "Field":
        """Give each channel of one sky `trust.levelled` weights."""
        channels = (
            c if c.weights is None else dataclasses.replace(c, weights=levelled(c.weights, self.grid.ranks))
            for c in self.channels
        )
        return Field(self.grid, tuple(channels))

    def degraded(self, nside: int, *, weighted: bool = True, judges: bool = True) -> "Field":
        """Average one NESTED sky down, with its weights. A new pixel has the mean weight of its parts.

        It is missing if under half as much of it was observed as is typical nearby, or if this `judges`
        it not to be trusted. Unless `weighted`, the field has no weights and gets none, and a new pixel
        needs half of its area.
        """
        own = self.grid.sphere_nside
        if healpix.check_nside(nside, sparse=True) > own:
            raise InputError(f"nside {own} is too coarse to be brought to nside {nside}")
        if nside == own:
            return self
        coarse = [
            regridding.degraded(channel, self.grid, nside, weighted, judges) for channel in self.channels
        ]
        channels, grids = zip(*coarse, strict=True)
        return Field(grids[0], channels)

    def rotated(self, frame: str) -> "Field":
        """Turn a sphere into another frame, with its masks. One of no frame is taken to be in that."""
        own = self.grid.frame
        if own is None or own == frame:
            return Field(dataclasses.replace(self.grid, frame=frame), self.channels)
        if self.tensors:
            raise InputError("tensors cannot be turned into another frame")
        if self.grid.stokes:
            raise InputError(f"Stokes {self.grid.stokes} cannot be turned alone; pair Q and U in a `Spin2`")
        field, turn = self.gathered().nested(), healpix.rotation(own, frame)
        if any(channel.weights is not None for channel in field.channels):
            field = field.hidden()
        turned = [regridding.rotated(channel, field.grid, turn) for channel in field.channels]
        channels, pixels = zip(*turned, strict=True)
        return Field(dataclasses.replace(field.grid, frame=frame, pixels=pixels[0]), channels)

    def conformed(self, model: "Field") -> "Field":
        """Give the field the order of channels, the units and the frame that another has."""
        check_pixel_size(self.grid.pixel_size, model.grid.pixel_size)
        field = self.with_channels(model.spins).in_units(model.units)
        return field.rotated(model.grid.frame) if model.grid.frame else field

    def with_channels(self, spins: Mapping[str, int]) -> "Field":
        """Put the channels in the order of `spins`. Of a lone channel, the name does not matter."""
        if len(spins) == 1 and list(self.spins.values()) == list(spins.values()):
            return self.named(next(iter(spins)))
        if self.spins != dict(spins):
            own, wanted = _in_words(self.spins), _in_words(spins)
            raise InputError(f"has {own}, and must have the same channels as the other maps: {wanted}")
        by_name = {channel.name: channel for channel in self.channels}
        return Field(self.grid, tuple(by_name[name] for name in spins))

    def named(self, name: str) -> "Field":
        """Name the only channel."""
        (channel,) = self.channels
        return Field(self.grid, (dataclasses.replace(channel, name=name),))

    def detached(self) -> "Field":
        """Forget the tensors that the values came from, so that results are arrays."""
        return Field(self.grid, tuple(dataclasses.replace(c, tensors=()) for c in self.channels))

    def mapped(self, change: Callable[[Channel], Iterable[Array]]) -> "Field":
        """Replace the components of each channel by ``change(channel)``."""
        channels = (dataclasses.replace(c, components=tuple(change(c))) for c in self.channels)
        return Field(self.grid, tuple(channels))

    def in_units(self, units: Mapping[str, str | None]) -> "Field":
        """Convert the channels that `units` names."""
        channels = []
        for channel in self.channels:
            unit = units.get(channel.name) or channel.unit
            components = tuple(converted(values, channel.unit, unit) for values in channel.components)
            channels.append(dataclasses.replace(channel, components=components, unit=unit))
        return Field(self.grid, tuple(channels))

    def masked(self, weights: Array | None) -> "Field":
        """Multiply every channel's weights by more, which are on this grid."""
        if weights is None:
            return self
        channels = (dataclasses.replace(c, weights=product_of(c.weights, weights)) for c in self.channels)
        return Field(self.grid, tuple(channels))

    def moved(self, move: Callable[[Array, float], Array], **grid: bool | Array | World | None) -> "Field":
        """Change the grid. `move` takes each array, and the value that stands for nothing in it."""
        masks = {id(c.weights): c.weights for c in self.channels if c.weights is not None}
        moved = {key: move(weights, 0) for key, weights in masks.items()}  # shared masks stay shared
        channels = tuple(
            dataclasses.replace(
                channel,
                components=tuple(move(values, np.nan) for values in channel.components),
                weights=moved.get(id(channel.weights)),
            )
            for channel in self.channels
        )
        return Field(dataclasses.replace(self.grid, **grid), channels)  # type: ignore[arg-type]


def turn_between(source: str | None, target: str | None) -> Array | None:
    """Give the rotation from one frame to another, or None unless they are known to differ."""
    return healpix.rotation(source, target) if source and target and source != target else None


def product_of(*weights: Array | None) -> Array | None:
    """Multiply the weights that are not None."""
    given = [own for own in weights if own is not None]
    return functools.reduce(functools.partial(blockwise, np.multiply), given) if given else None


def _in_words(spins: Mapping[str, int]) -> str:
    return ", ".join(f"{name or 'one field'}{' of spin 2' * bool(spin)}" for name, spin in spins.items())
