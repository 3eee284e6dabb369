"""Synthesis from a file to a file."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import Array, PathLike
from skyscat.errors import check_count
from skyscat.io.images import write_field
from skyscat.io.maps import write_map
from skyscat.io.output import write_csv
from skyscat.io.skymap import SkyMap
from skyscat.measuring import Measurement
from skyscat.observing import MapFile, Treatment
from skyscat.synthesis.synthesis import synthesize
from skyscat.transforms import restored, transformed

MOST_REALISATIONS = 999  # the columns of a FITS table


class Made(NamedTuple):
    """Realisations ``[count, ...]`` and their losses; for a sky, the target too."""

    fields: Array
    histories: list[Array]
    sky: SkyMap | None

    def save(self, path: PathLike, *, overwrite: bool) -> None:
        """Write a column for each sky; or an array, with a leading axis if there are several."""
        if self.sky is None:
            write_field(path, self.fields if len(self.fields) > 1 else self.fields[0], overwrite=overwrite)
        else:
            maps = {f"MAP{index}": self.sky.with_values(field) for index, field in enumerate(self.fields)}
            write_map(path, maps, nest=self.sky.origin is None or self.sky.origin.nest, overwrite=overwrite)

    def save_histories(self, path: PathLike, *, overwrite: bool) -> None:
        """Write the losses as CSV."""
        rows = [(i, *step) for i, losses in enumerate(self.histories) for step in enumerate(losses.tolist())]
        write_csv(path, [("realisation", "evaluation", "loss"), *rows], overwrite=overwrite)


def synthesize_file(file: MapFile, measurement: Measurement, **options: Any) -> Made:
    """Match the statistics of a file as `measurement` takes them, then undo its transform.

    `options` are those of `synthesize`, and include `count` and `fill_holes`.
    """
    check_count("the count", options["count"], 1, MOST_REALISATIONS)
    transform, plain = measurement.treatment.transform, Treatment(measurement.treatment.nside)
    (field,), mask = dataclasses.replace(measurement, treatment=plain).prepared(file)
    sky, weights = field if isinstance(field, SkyMap) else None, getattr(mask, "values", mask)
    original = np.where(True if weights is None else weights > 0, sky.values if sky else field, np.nan)
    made, histories = synthesize(
        transformed(original, transform),
        measurement.descriptor.set_params(nest=True),
        mask=weights,
        compression="iso" if measurement.iso else measurement.harmonics,
        return_history=True,
        **options,
    )
    made = restored(made, original, transform)
    if options["fill_holes"]:
        made = np.where(np.isnan(original), made, original)
    return Made(made, histories, sky)
