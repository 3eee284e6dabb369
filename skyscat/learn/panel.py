"""Several descriptors that see the same samples, and serve as one."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from skyscat.arrays import Array
from skyscat.descriptor import FeatureTable, eroded_fractions
from skyscat.healpix import nside_of
from skyscat.io.skymap import SkyMap
from skyscat.learn.features import features_of, settings_for, table_of
from skyscat.learn.patches import clear_patches
from skyscat.observing import Field, footprint_of
from skyscat.work import Result

SLICES = 16  # of a cube, for a descriptor of images


def table_for(descriptor: Any, geometry: str, shape: tuple[int, ...], cells: int | None) -> FeatureTable:
    """Describe a descriptor's features of some fields, or of their patches or slices."""
    if descriptor.geometry == geometry:
        return table_of(settings_for(descriptor, shape, cells))
    return table_of(settings_for(descriptor, (nside_of(shape[0]) // cells,) * 2 if cells else shape[1:]))


@dataclass(frozen=True)
class Panel:
    """Descriptors by name, with their `tables`, for fields of one geometry. Their features are joined."""

    geometry: str
    descriptors: Mapping[str, Any]
    tables: Mapping[str, FeatureTable]

    def get_params(self) -> dict[str, Any]:
        """Give all that the features depend on."""
        return {name: (type(d).__name__, d.get_params()) for name, d in self.descriptors.items()}

    @property
    def table(self) -> FeatureTable:
        """The joined columns."""
        return FeatureTable.joined(list(self.tables.values()))

    def parts(self) -> Iterator[tuple[slice, FeatureTable]]:
        """Yield each descriptor's run of columns, and its table."""
        stop = 0
        for table in self.tables.values():
            yield slice(stop, stop := stop + len(table.names)), table

    def described(self, field: Field, weights: Array | None, cells: int | None) -> Result:
        """Do as `features_of`, and give the "seconds" of each descriptor. A dropped cell has no "sky"."""
        footprint, patches = footprint_of(field, weights), None
        kept = np.ones(12 * cells**2 if cells else 1, bool)
        if isinstance(field, SkyMap) and cells:
            field, weights = field.with_values(np.where(footprint > 0, field.values, np.nan)), None
            patches = {cell: p for cell, p in clear_patches(field.values, cells).items() if _varies(p)}
            kept = np.isin(np.arange(len(kept)), list(patches))
        table, seconds = self.table, []
        features = np.full((len(kept), len(table.names)), np.nan)
        for descriptor, (run, _) in zip(self.descriptors.values(), self.parts(), strict=True):
            start = time.perf_counter()
            if kept.any():
                features[kept, run] = self._rows(descriptor, field, weights, cells, patches)
            seconds.append(time.perf_counter() - start)
        fractions = eroded_fractions(footprint, len(kept), table.coarsest.max() + 1)
        even = {"sky": kept.astype(float), "exposure": np.ones(len(kept))} if cells else {}
        return {"features": features, "fractions": fractions, "seconds": np.array(seconds)} | even

    def _rows(
        self,
        descriptor: Any,
        field: Field,
        weights: Array | None,
        cells: int | None,
        patches: dict[int, Array] | None,
    ) -> Array:
        if descriptor.geometry == self.geometry:
            features = features_of(descriptor, field, weights, cells)["features"]
            return features[list(patches)] if patches else features
        if patches:
            return np.vstack([features_of(descriptor, p, None)["features"] for p in patches.values()])
        assert not isinstance(field, SkyMap)
        return _mean_over_slices(descriptor, field, weights)


def _varies(image: Array) -> bool:
    """Tell an image from a constant, which interpolation leaves with errors of rounding."""
    seen = image[~np.isnan(image)]
    return bool(seen.size and np.ptp(seen) > 1e-12 * abs(seen).max())


def _mean_over_slices(descriptor: Any, cube: Array, weights: Array | None) -> Array:
    """Average the features of evenly spaced slices across the first axis."""
    usable = [z for z, seen in enumerate(footprint_of(cube, weights) > 0) if _varies(cube[z][seen])]
    rows = [
        features_of(descriptor, cube[z], None if weights is None else weights[z])["features"]
        for z in usable[:: -(-len(usable) // SLICES) or 1]
    ]
    return np.asarray(np.ma.masked_invalid(rows or [np.full((1, 1), np.nan)]).mean(axis=0).filled(np.nan))
