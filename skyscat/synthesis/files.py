"""Synthesis and separation from files to a file."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, about, check_count
from skyscat.io.images import write_field
from skyscat.io.output import write_csv
from skyscat.maps.fields import Channel, Field
from skyscat.maps.skymap import SkyMap, Spin2
from skyscat.maps.transforms import restored
from skyscat.pipeline.observing import Treatment
from skyscat.pipeline.reading import write_map
from skyscat.pipeline.survey import Survey
from skyscat.synthesis.maps import Form, Maps, conformed
from skyscat.synthesis.synthesis import synthesize

MOST_COLUMNS = 999  # of a FITS table


def read_batch(survey: Survey) -> Field:
    """Read and mask every map of a survey, and stack them in the first one's frame and units."""
    first = survey[0].masked().whole()
    batch = []
    for index in range(len(survey)):
        field = survey[index].masked() if index else first
        with about(survey.name(index)):
            batch.append(conformed(field, first, "it"))
    values = np.concatenate([np.where(maps.seen, maps.values, np.nan) for maps in batch])
    weights = np.concatenate([maps.weights for maps in batch])
    channels = [
        Channel(channel.name, tuple(values[:, own].swapaxes(0, 1)), weights[:, own.start], channel.unit)
        for channel, own in zip(first.channels, batch[0].space.channels, strict=True)
    ]
    return Field(dataclasses.replace(first.grid, nest=True), tuple(channels))


def synthesize_transformed(
    target: Field, transform: str | None, **options: Any
) -> tuple[list[Any], list[Array]]:
    """Make fields like the transformed target, and undo the transform. Gives their losses too.

    `options` are those of `synthesize`, and include `count`, `fill_holes` and `template`.
    """
    components = sum(len(channel.components) for channel in target.channels)
    check_count("the count", options["count"], 1, MOST_COLUMNS // components)
    if transform is None:
        made, histories = synthesize(target, return_history=True, **options)
        return list(made), histories
    if options["template"] is not None:
        raise InputError("`template=` takes no `transform=`: positive maps are fitted in logarithms anyway")
    changed = Treatment(transform=transform).observed(target)
    made, histories = synthesize(changed, return_history=True, **options)
    original = Maps.of(target)

    def undone(field: Any) -> Any:
        values = np.array([getattr(row, "values", row) for row in columns_of(field).values()])
        for channel, own in zip(target.channels, original.space.channels, strict=True):
            if not channel.spin:
                values[own] = restored(values[own], channel.components[0], transform)
        kept = original.seen[0] & options["fill_holes"]
        return Form(target, target)(np.where(kept, original.values[0], values))

    return list(map(undone, made)), histories


def columns_of(field: Any, name: str = "") -> dict[str, Any]:
    """Name each map of a field, which may be a dict of channels or a `Spin2`."""
    if isinstance(field, Mapping):
        return {key: row for own, part in field.items() for key, row in columns_of(part, own).items()}
    if isinstance(field, Spin2):
        prefix = f"{name}_" if name not in ("", "P") else ""
        return {f"{prefix}Q": field.q, f"{prefix}U": field.u}
    return {name: field}


def save_fields(path: PathLike, fields: Sequence[Any], *, overwrite: bool) -> None:
    """Write a column for each sky and channel; or one array, with leading axes if there are several."""
    each = list(map(columns_of, fields))
    first = next(iter(each[0].values()))
    if not isinstance(first, SkyMap):
        array = np.array([list(columns.values()) for columns in each])
        single = tuple(axis for axis in (0, 1) if array.shape[axis] == 1)
        write_field(path, array.squeeze(single), overwrite=overwrite)
        return

    def column(name: str, index: int) -> str:
        return f"MAP{index}" if not name else f"{name}_{index}" if len(fields) > 1 else name

    maps = {column(name, index): sky for index, own in enumerate(each) for name, sky in own.items()}
    write_map(path, maps, nest=first.origin is None or first.origin.nest, overwrite=overwrite)


def save_histories(path: PathLike, histories: Sequence[Array], *, overwrite: bool) -> None:
    """Write the losses of each realisation as CSV."""
    rows = [(index, *step) for index, losses in enumerate(histories) for step in enumerate(losses.tolist())]
    write_csv(path, [("realisation", "evaluation", "loss"), *rows], overwrite=overwrite)
