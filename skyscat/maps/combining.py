"""One field from several: Q with U, channels side by side, and the members of a batch."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from skyscat.arrays import same
from skyscat.errors import InputError, about, remark
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.maps.projections import check_aligned, check_pixel_size
from skyscat.sphere import healpix
from skyscat.work.threads import blockwise


def signed(field: Field, stokes: str) -> Field:
    """Settle the sign of a map that is to serve as Stokes "Q" or "U", or with "" as a scalar.

    A file in the IAU's convention has U with the opposite sign to HEALPix's. Nothing else changes.
    """
    if not (origin := field.grid.origin):
        return field
    if (origin.stokes, stokes) == ("U", "Q"):
        column = origin.column or "U"
        remark(f"{column} was read as the Q of a pair, against its name; give Q first, and then U")
    convention = origin.convention
    if stokes == "U" and convention not in ("", "COSMO", "HEALPIX", "IAU"):
        cause = f"POLCCONV is {convention}, so the sign of U is unknown"
        raise InputError(f"{origin.path}: {cause}; it must be COSMO or IAU")
    field = negated(field) if (stokes, convention) == ("U", "IAU") else field
    settled = origin._replace(stokes=stokes or origin.stokes, convention="")
    return Field(dataclasses.replace(field.grid, origin=settled), field.channels)


def negated(field: Field) -> Field:
    """Change the sign of all the values."""
    return field.mapped(lambda channel: [blockwise(np.negative, part) for part in channel.components])


def paired(q: Field, u: Field) -> Field:
    """Make a field of spin 2 from two that are `signed`."""
    if q.grid != u.grid or not same(q.grid.pixels, u.grid.pixels) or q.batch_shape != u.batch_shape:
        raise InputError("Q and U must have one shape, ordering and frame, and the same pixels")
    if sum(map(bool, q.grid.projections)) != sum(map(bool, u.grid.projections)):
        raise InputError("only one of Q and U has a WCS, so their axes are unknown; give both the same")
    check_aligned(q.grid.projections, u.grid.projections)
    first, second = (field.scalar for field in in_one_unit([q, u]))
    components = first.components + second.components
    tensors = (first.tensors or (None,)) + (second.tensors or (None,))
    origin = q.grid.origin and q.grid.origin._replace(stokes="")
    averaged_from = max(q.grid.averaged_from, u.grid.averaged_from)
    grid = dataclasses.replace(q.grid, origin=origin, averaged_from=averaged_from)
    return Field(grid, (Channel(first.name, components, None, first.unit, tensors),))


def on_pixel_axes(field: Field) -> Field:
    """Turn the Q and U of a field of one channel from the sky's axes onto those of its images."""
    (channel,), projections = field.channels, field.grid.projections
    if not (channel.spin and any(projections)):
        return field
    q, u = (values.copy() for values in channel.components)
    for member, projection in enumerate(projections):
        if projection:
            at = np.s_[..., member, :, :] if len(projections) > 1 else np.s_[...]
            q[at], u[at] = projection.turned(q[at], u[at])
    return field.mapped(lambda _: (q, u))


def in_one_unit(fields: Sequence[Field]) -> Sequence[Field]:
    """Convert scalar fields to the first unit that is stated."""
    unit = next(filter(None, (field.scalar.unit for field in fields)), None)
    return [
        field if field.scalar.unit == unit else field.in_units({field.scalar.name: unit}) for field in fields
    ]


def joined(fields: Sequence[Field]) -> Field:
    """Put the channels of several fields on one grid, in the first frame that is stated."""
    first, *others = fields
    if not others:
        return first
    _check_sizes(fields)
    projections = next((field.grid.projections for field in fields if any(field.grid.projections)), (None,))
    unplaced = (field for field in fields if field.grid.origin and not any(field.grid.projections))
    if any(projections) and any(field.channels[0].spin for field in unplaced):
        raise InputError("Q and U lack the WCS of the image beside them, so their axes are unknown; add it")
    for other in others:
        check_frames(first.grid, other.grid)
        check_aligned(projections, other.grid.projections)
    if frame := next(filter(None, (field.grid.frame for field in fields)), None):
        fields = [field.rotated(frame) for field in fields]
    fields = _on_the_same_pixels(fields)
    grid = dataclasses.replace(fields[0].grid, projections=projections)
    field = Field(grid, tuple(channel for field in fields for channel in field.channels))
    _ = field.batch_shape  # which refuses batches that do not match
    return field


def stacked(fields: Sequence[Field]) -> Field:
    """Put fields that have the same channels along a new first axis. Their units must agree."""
    _check_sizes(fields)
    frames = sorted({field.grid.frame for field in fields if field.grid.frame})
    if len(frames) > 1:
        raise InputError(f"a batch is in different frames, {' and '.join(frames)}; turn it with rotated()")
    fields = _on_the_same_pixels(fields)
    channels = []
    for members in zip(*(field.channels for field in fields), strict=True):
        components = tuple(map(np.stack, zip(*(member.components for member in members), strict=True)))
        masked = any(member.weights is not None for member in members)
        weights = np.stack([member.footprint for member in members]) if masked else None
        channels.append(dataclasses.replace(members[0], components=components, weights=weights))
    grid = next((field for field in fields if field.grid.frame), fields[0]).grid
    projections = tuple(field.grid.projections[0] for field in fields)
    averaged_from = max(field.grid.averaged_from for field in fields)
    grid = dataclasses.replace(grid, projections=projections, averaged_from=averaged_from)
    first_size = grid.pixel_size
    for projection in filter(None, grid.projections):
        with about(projection.path):
            check_pixel_size(projection.pixel_size(), first_size)
    return Field(grid, tuple(channels))


def _check_sizes(fields: Sequence[Field]) -> None:
    first = fields[0].grid
    for field in fields:
        if field.grid.shape != first.shape:
            advice = "; bring them to one with `nside=` or degraded()" if first.nside else ""
            raise InputError(f"the fields have {first.size} and {field.grid.size}{advice}")


def _on_the_same_pixels(fields: Sequence[Field]) -> Sequence[Field]:
    """Lay out fields of one shape alike: on all the pixels that any has, in one order."""
    if len({field.grid.ranks for field in fields}) > 1:
        fields = [field.gathered() for field in fields]
    pixels = healpix.union([field.grid.pixels for field in fields])
    fields = [field if same(field.grid.pixels, pixels) else field.widened(pixels) for field in fields]
    if len({field.grid.nest for field in fields}) > 1:
        fields = [nested_with_tensors(field) for field in fields]
    return fields


def nested_with_tensors(field: Field) -> Field:
    """Put a sphere in NESTED order, and its tensors too, so that torch takes their gradients back to RING."""
    if field.grid.nest or not field.tensors:
        return field.nested()
    order = healpix.reorder(np.arange(field.grid.shape[0]), to_nest=True)
    channels = (
        dataclasses.replace(c, tensors=tuple(t if t is None else t[..., order] for t in c.tensors))
        for c in field.channels
    )
    return Field(field.grid, tuple(channels)).nested()


def check_frames(first: Grid, second: Grid, *, mask: bool = False) -> None:
    """Refuse two maps of which one states a frame and the other's file does not.

    What was made in memory without a frame is taken to share the other's. So is a `mask`, given
    as `first`, of a map whose frame its user stated.
    """
    if bool(first.frame) == bool(second.frame):
        return
    known, unknown = (first, second) if first.frame else (second, first)
    stated_by_user = known.origin is None or known.origin.frame_given
    if unknown.origin is None or (mask and known is second and stated_by_user):
        return
    name = unknown.origin.path
    other = "icrs" if known.frame == "galactic" else "galactic"
    raise InputError(
        f"{name}: states no frame, and is used with a map or mask that is {known.frame}; "
        f"give `frame={known.frame}` if they share it, or add its own to its name, such as :{other}"
    )
