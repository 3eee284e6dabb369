"""`as_field`, by which a call in Python takes its fields and masks through the door."""

from collections.abc import Mapping

from skyscat.errors import InputError, check_choice
from skyscat.maps.fields import Field
from skyscat.pipeline.sources import Channels, FieldLike, MaskLike, Reading, Scalars, samples_of  # noqa: F401
from skyscat.pipeline.survey import Observation, Survey


def as_field(
    data: FieldLike,
    geometry: str,
    *,
    mask: MaskLike = None,
    nest: bool | None = None,
    keep_zeros: bool = False,
    any_units: bool = False,
) -> Field:
    """Check what a user passes as a field and its mask, and bring it all to one grid.

    Parameters
    ----------
    data
        An array or a tensor with any leading axes, a `SkyMap`, a path or a `Spin2`; a dict of
        those; or a list of any of them. A `Field` is returned as it is.
    geometry
        What the descriptor takes.
    mask
        Relative weights, in the same forms. A dict gives each channel its own.
    nest
        The ordering of bare arrays, and of files that state none.
    keep_zeros
        Count a region of exact zeros as data.
    any_units
        Leave the maps of a batch in their own units, in place of the first one's.

    Raises
    ------
    InputError
        If the parts cannot be used, or do not fit each other.

    """
    check_choice("nest", nest, (None, True, False))
    check_choice("keep_zeros", keep_zeros, (True, False))
    if isinstance(data, Field):
        if mask is not None or data.grid.geometry != geometry:
            raise InputError(f'a Field has its own mask, and this one is "{data.grid.geometry}"')
        return data
    survey = Survey([data], geometry, Reading(nest=nest), masks=[mask], keep_zeros=keep_zeros)
    observation = Observation(survey, 0)
    if isinstance(mask, Mapping) and mask.keys() != observation.sources.keys():
        names = list(observation.sources)
        raise InputError(f"a dict of masks needs an entry, which may be None, for each channel: {names}")
    return observation.as_given(any_units=any_units)
