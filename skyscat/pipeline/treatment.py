"""`Treatment`: what is done to a map once it is masked."""

import dataclasses
from dataclasses import dataclass

from skyscat.errors import InputError, check_choice, remark
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.summary import pooled
from skyscat.maps.transforms import TRANSFORMS, transformed
from skyscat.sphere import healpix


@dataclass(frozen=True)
class Treatment:
    """What is done to a masked map. No step reads a masked pixel.

    Attributes
    ----------
    nside
        Average down to this resolution.
    transform
        Then apply "log", "asinh" or "rank".
    units
        Pairs of a channel's name and the unit to which it is converted, before the rest.

    """

    nside: int | None = None
    transform: str | None = None
    units: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        check_choice("the transform", self.transform, (*TRANSFORMS, None))
        if self.nside is not None:
            healpix.check_nside(self.nside, sparse=True)

    def observed(self, field: Field) -> Field:
        """Apply the transform to the scalar channels, which lose their units."""
        if not self.transform:
            return field
        if all(field.spins.values()):
            raise InputError(
                f"{self.transform} cannot be applied to Q and U, whose signs depend on the frame"
            )
        if any(field.spins.values()):
            remark(f"{self.transform} was applied to the scalar fields alone, and not to Q and U")
        field, ranks = field.hidden(), field.grid.ranks
        if ranks.size > 1 and not (self.transform == "log" and _is_positive(field)):
            field = field.gathered()  # a median, a rank, or the count in a refusal needs the whole sky
        return Field(field.grid, tuple(map(self._transformed, field.channels))).dealt(ranks)

    def _transformed(self, channel: Channel) -> Channel:
        if channel.spin:
            return channel
        values = transformed(channel.components[0], self.transform)
        return dataclasses.replace(channel, components=(values,), unit=None)


def _is_positive(field: Field) -> bool:
    scalars = (channel.components[0] for channel in field.channels if not channel.spin)
    return not any(
        pooled(lambda block: (block <= 0).any(), field.grid.ranks, values).any() for values in scalars
    )
