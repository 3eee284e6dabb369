"""One way to get the features of any descriptor, and to know their names and scales."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from skyscat import fields, healpix
from skyscat.arrays import Array
from skyscat.covariance.features import feature_table
from skyscat.covariance.scatcov import ScatCov
from skyscat.covariance.settings import Settings
from skyscat.descriptor import FeatureTable
from skyscat.descriptors import descriptor_class, descriptor_name
from skyscat.io.skymap import SkyMap
from skyscat.observing import Field, values_of
from skyscat.work import Result


@dataclass(frozen=True)
class BaselineSettings:
    """What `Settings` is to `ScatCov`, for the descriptor named `kind`. `resolved` has its parameters."""

    kind: str
    geometry: str
    shape: tuple[int, ...]
    resolved: dict[str, Any]
    cells: int | None = None

    @property
    def nside(self) -> int | None:
        """The resolution of a HEALPix map."""
        return healpix.nside_of(self.shape[0]) if self.geometry == "healpix" else None

    @property
    def scale_unit(self) -> str:
        """The unit of `wavelengths`."""
        return "deg" if self.nside else "pixel"

    @property
    def scales(self) -> int:
        """The number of scales, bins, lags or bands."""
        return len(self.wavelengths)

    @property
    def wavelengths(self) -> Array:
        """The length that each scale stands for, from the finest."""
        return self.table.wavelengths

    @functools.cached_property
    def table(self) -> FeatureTable:
        """The name and the scales of each feature. One without a scale counts as the finest."""
        return descriptor_class(self.kind).result.blank(self.resolved).table()


AnySettings = Settings | BaselineSettings


def check_descriptor(descriptor: Any, cells: int | None) -> None:
    """Refuse what is no descriptor, and cells that it cannot have."""
    descriptor_name(descriptor)
    descriptor.check_cells(cells)
    if isinstance(descriptor, ScatCov):
        descriptor.settings(cells=cells)


def settings_for(descriptor: Any, shape: tuple[int, ...], cells: int | None = None) -> AnySettings:
    """Check a descriptor's parameters, and resolve their defaults for fields of a shape."""
    check_descriptor(descriptor, cells)
    grid = fields.Grid(descriptor.geometry, shape)
    if isinstance(descriptor, ScatCov):
        return descriptor.settings_on(grid, cells)
    descriptor.table(grid, cells)
    kind = descriptor_name(descriptor)
    return BaselineSettings(kind, descriptor.geometry, shape, descriptor.settings(shape), cells)


def table_of(settings: AnySettings) -> FeatureTable:
    """Describe the columns of `features_of`."""
    return feature_table(settings) if isinstance(settings, Settings) else settings.table


def features_of(descriptor: Any, field: Field, weights: Array | None, cells: int | None = None) -> Result:
    """Give the "features" ``[row, feature]`` and the "fractions" ``[row, scale]`` of sky behind them.

    There is a row for each cell, or one in all. A feature that cannot be measured is NaN. An object
    that combines descriptors gives its own result, from a method ``described``.
    """
    if hasattr(descriptor, "described"):
        return descriptor.described(field, weights, cells)
    values = values_of(field)
    grid = fields.Grid(
        descriptor.geometry, values.shape, frame=field.frame if isinstance(field, SkyMap) else None
    )
    found = descriptor.describe(fields.Field.of(grid, values, weights), cells)
    return {"features": np.atleast_2d(found.values), "fractions": np.atleast_2d(found.fractions)}
