"""Bringing what was synthesised or separated to a file."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from skyscat.arrays import Array, PathLike
from skyscat.io.output import write_csv, write_field
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.skymap import SkyMap
from skyscat.maps.transforms import restored
from skyscat.pipeline.reading import write_map


def untransformed(made: Field, target: Field, transform: str | None, *, fill_holes: bool) -> Field:
    """Undo the transform of a target in the fields that were made like it."""
    originals = {channel.name: channel for channel in target.whole().channels}

    def undone(channel: Channel) -> Sequence[Array]:
        if channel.spin or not transform:
            return channel.components
        original = originals[channel.name]
        seen = original.footprint > 0
        values = restored(channel.components[0], original.components[0][seen], transform)
        return [np.where(seen, original.components[0], values) if fill_holes else values]

    fields = made.mapped(undone)
    return Field(
        fields.grid, tuple(dataclasses.replace(c, unit=target.units[c.name]) for c in fields.channels)
    )


def save_fields(path: PathLike, fields: Field, *, overwrite: bool) -> None:
    """Write a column for each sky and component; or one array, with leading axes if there are several."""
    grid = fields.grid
    components = [values.reshape(-1, *grid.shape) for c in fields.channels for values in c.components]
    values = np.stack(components, axis=1)
    if not grid.nside:
        single = tuple(axis for axis in (0, 1) if values.shape[axis] == 1)
        write_field(path, values.squeeze(single), overwrite=overwrite)
        return
    labels = [(name, channel.unit) for channel in fields.channels for name in _column_names(channel)]
    columns = {}
    for index, rows in enumerate(values):
        for (name, unit), row in zip(labels, rows, strict=True):
            numbered = f"MAP{index}" if not name else f"{name}_{index}" if len(values) > 1 else name
            columns[numbered] = SkyMap.on(grid, row, unit)
    write_map(path, columns, nest=grid.origin is None or grid.origin.nest, overwrite=overwrite)


def _column_names(channel: Channel) -> list[str]:
    if not channel.spin:
        return [channel.name]
    prefix = "" if channel.name in ("", "P") else f"{channel.name}_"
    return [f"{prefix}Q", f"{prefix}U"]


def save_histories(path: PathLike, histories: Sequence[Array], *, overwrite: bool) -> None:
    """Write the losses of each realisation as CSV."""
    rows = [(index, *step) for index, losses in enumerate(histories) for step in enumerate(losses.tolist())]
    write_csv(path, [("realisation", "evaluation", "loss"), *rows], overwrite=overwrite)
