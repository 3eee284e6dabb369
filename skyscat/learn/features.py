"""One way to get the features of any descriptor, and to know their names and scales."""

import dataclasses
import functools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from cachetools import LRUCache

from skyscat import healpix
from skyscat.arrays import Array
from skyscat.baselines.fields import Fields, Group
from skyscat.baselines.statistics import Statistics
from skyscat.baselines.support import Support
from skyscat.covariance.features import FeatureTable, feature_table
from skyscat.covariance.scatcov import ScatCov
from skyscat.covariance.settings import Settings
from skyscat.descriptors import descriptor_class, descriptor_name
from skyscat.errors import InputError
from skyscat.io.skymap import SkyMap
from skyscat.observing import Field, footprint_of
from skyscat.work import Result, digest

MOST_CELL_PIXELS = 2**26  # cells times pixels: each cell's spectrum takes a transform of the whole sky

_SCALE = re.compile(r"\b(?:j|j1|j2|bin1|bin2)=(\d+)")
_supports: LRUCache[str, Support] = LRUCache(MOST_CELL_PIXELS, lambda support: support.shape[0])


class _BaselineTable(FeatureTable):
    @property
    def single(self) -> Array:
        """Which features are the power at one scale."""
        return np.array([name.startswith(("S1_iso", "power", "variance")) for name in self.names])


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
        return np.sort(self._lengths)

    @functools.cached_property
    def table(self) -> FeatureTable:
        """The name and the scales of each feature. One without a scale counts as the finest."""
        names = self._blank.names_of_features()
        scales = [list(map(int, _SCALE.findall(name))) for name in names]
        if not any(scales):  # a spectrum has one feature to a band
            scales = self._lengths.argsort().argsort()[:, None].tolist()
        return _BaselineTable(names, *(np.array([f(s or [0]) for s in scales]) for f in (min, max)))

    @property
    def _lengths(self) -> Array:
        labels = {name: values for name, (_, values) in self._blank.coordinates.items()}
        if self.nside:
            return np.asarray(360 / labels["l"])
        if "k" in labels:
            return np.asarray(1 / labels["k"])
        return next(labels[name] for name in ("wavelength", "width", "outer", "lag") if name in labels)

    @functools.cached_property
    def _blank(self) -> Statistics:
        """A result of the right shapes, which knows its labels."""
        result = descriptor_class(self.kind).result
        sizes = {axis: len(values) for axis, values in result({}, self.resolved).coordinates.values()}
        axes = {"S0": (), "deviation": ()} | result.AXES
        return result({name: np.ones([sizes[a] for a in own]) for name, own in axes.items()}, self.resolved)


AnySettings = Settings | BaselineSettings


def check_descriptor(descriptor: Any, cells: int | None) -> None:
    """Refuse what is no descriptor, and cells that it cannot have."""
    descriptor_name(descriptor)
    ScatCov("healpix" if descriptor.geometry == "healpix" else "2d").settings(cells=cells)
    if isinstance(descriptor, ScatCov):
        descriptor.settings(cells=cells)


def settings_for(descriptor: Any, shape: tuple[int, ...], cells: int | None = None) -> AnySettings:
    """Check a descriptor's parameters, and resolve their defaults for fields of a shape."""
    check_descriptor(descriptor, cells)
    if isinstance(descriptor, ScatCov):
        from skyscat.covariance.jobs import count_scales

        settings = dataclasses.replace(descriptor.settings(cells=cells), shape=shape)
        return dataclasses.replace(settings, scales=count_scales(settings, descriptor.scales))
    if cells and healpix.count(cells) >= shape[0]:
        raise InputError(f"cells of nside {cells} must be larger than the pixels")
    kind = descriptor_name(descriptor)
    if cells and healpix.count(cells) * shape[0] > MOST_CELL_PIXELS:
        raise InputError(f"{kind} transforms the whole sky for each cell; use fewer cells or a lower nside")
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
    mask = field.with_values(weights) if isinstance(field, SkyMap) and weights is not None else weights
    if isinstance(descriptor, ScatCov):
        c, features = descriptor.features(field, mask=mask, cells=cells)
        return {"features": np.atleast_2d(features), "fractions": np.atleast_2d(c.sky_fraction)}
    footprint = footprint_of(field, weights)
    settings = settings_for(descriptor, footprint.shape, cells)
    if cells:
        assert isinstance(field, SkyMap) and isinstance(settings, BaselineSettings)
        features = _by_cell(descriptor, field, footprint, settings)
    else:
        features = descriptor(field, mask=mask).features()[None]
    return {"features": features, "fractions": eroded_fractions(footprint, len(features), settings.scales)}


def eroded_fractions(footprint: Array, rows: int, scales: int) -> Array:
    """Give ``[row, scale]``: the weight of pixel pairs 0, 1, 2... apart, which dense holes lower most."""
    axes = tuple(range(footprint.ndim))
    pairs = (np.minimum(footprint, np.roll(footprint, step, axes)) for step in range(scales))
    return np.column_stack([pair.reshape(rows, -1).mean(axis=1, dtype=float) for pair in pairs])


def _by_cell(descriptor: Any, sky: SkyMap, footprint: Array, settings: BaselineSettings) -> Array:
    """Describe each cell as a sky that is masked everywhere else."""

    def measure(group: Group, resolved: dict[str, Any]) -> Result:
        # A support keeps its mask's coupling matrix, which costs far more than a spectrum.
        support = _supports.setdefault(digest(group.support.weights), group.support)
        return descriptor._measure(group._replace(support=support), resolved)

    features = np.full((healpix.count(settings.cells or 1), len(settings.table.names)), np.nan)
    for cell, pixels in enumerate(np.split(np.arange(len(footprint)), len(features))):
        seen = sky.values[pixels][footprint[pixels] > 0]
        if seen.size and np.ptp(seen):
            weights = np.zeros(len(footprint))
            weights[pixels] = footprint[pixels]
            fields = Fields((), settings.shape, [(sky.values, weights)])
            features[cell] = descriptor._described(fields, settings.resolved, measure).features()
    return features
