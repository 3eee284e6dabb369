"""Measuring one map: the features of its samples, which are its cells or the whole of it."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import about
from skyscat.learn.dataset import finite_mean
from skyscat.learn.deviations import deviation_of, robust_deviation_of
from skyscat.maps.fields import Field
from skyscat.pipeline import Observation, Treatment
from skyscat.results.descriptor import Descriptor, Spins
from skyscat.results.features import Features
from skyscat.scattering.scatcov import ScatCov
from skyscat.sphere import healpix
from skyscat.work.digests import digest

MIN_SKY = 0.5  # of a cell, by default: a verdict then speaks for most of it


class Samples(NamedTuple):
    """The `cells` that a map touches, out of a `total`. A whole map is cell 0 of 1."""

    cells: Array
    total: int
    sky: Array  # [cell]: the share that is observed
    fractions: Array  # [cell, scale]: the share that lies behind the features of each scale
    features: Array  # [cell, feature], NaN where there is too little sky

    @property
    def exposure(self) -> Array:
        """Each cell's share of sky at the finest scale that has any."""
        return self.fractions[:, self.fractions.any(axis=0).argmax()]

    @property
    def mean(self) -> Array:
        """The features of the mean cell."""
        return finite_mean(self.features)

    @property
    def mean_exposure(self) -> float:
        """The share of the sky behind that."""
        return float(np.sum(self.exposure * np.isfinite(self.features).any(axis=1)) / self.total)


@dataclass(frozen=True)
class Sampler:
    """What is measured of every map, in training and afterwards.

    A map must have the channels of `spins`. A cell counts if the share `min_sky` of it is observed, and
    it is not constant.
    """

    descriptor: Descriptor[Any]
    spins: Spins
    cells: int | None
    min_sky: float
    transform: str | None
    lmax: float | None = None
    levels: bool = True  # the weights of cells, which models of formats 1 and 2 learnt without

    @property
    def count(self) -> int:
        """The number of cells, or 1."""
        return healpix.count(self.cells) if self.cells else 1

    @functools.cached_property
    def key(self) -> str:
        """A digest of it."""
        descriptor = type(self.descriptor).__name__, self.descriptor.get_params()
        return digest(*descriptor, self.cells, self.min_sky, self.transform, self.lmax)

    def read(self, observation: Observation, *, in_parts: bool = False) -> Field:
        """Give a map before any instrument, with NaN where it is not seen. Ranks may hold it `in_parts`."""
        field = observation.masked(in_parts=in_parts and isinstance(self.descriptor, ScatCov))
        with about(observation.name):
            field = field.with_channels(self.spins).hidden()
        return field.levelled() if self.cells and self.levels else field  # each cell is judged on its own

    def transformed(self, field: Field) -> Field:
        """Give a field its transform, which comes after any instrument."""
        return Treatment(transform=self.transform).observed(field)

    def sky_of(self, field: Field) -> Array:
        """Give the observed share of each cell that a field touches. A constant cell counts as unobserved."""
        shares = field.grid.by_cell(np.add, field.footprint, self.count) * self.count
        shares = shares / math.prod(field.grid.shape)
        return np.where(_constant_cells(field, self.count), 0, shares) if self.cells else shares

    def samples(self, field: Field, sky: Array, known: Features | None = None) -> Samples:
        """Transform and describe a field that has this `sky`, unless its features are `known`."""
        cells = rows = field.grid.touched(self.count)
        if self.cells and not known and isinstance(self.descriptor, ScatCov):
            # This way it leaves out the cells that are far from a partial sky.
            c, values = self.descriptor.features(self.transformed(field), cells=self.cells)
            fractions, rows = c.sky_fraction, np.searchsorted(c.settings.cell_numbers, cells)
        else:
            values, fractions = known or self.descriptor.describe(self.transformed(field), self.cells)
        if self.lmax is not None:
            values = self.descriptor.table(field.grid, self.cells, self.spins).cut(values, self.lmax)
        if not self.cells:
            return Samples(cells, 1, sky, np.atleast_2d(fractions), np.atleast_2d(values))
        features = np.where(sky[:, None] >= self.min_sky, values[rows], np.nan)
        return Samples(cells, self.count, sky, fractions[rows], features)

    def deviations(self, field: Field) -> list[float]:
        """Give what each channel's noise is set against. Cells and transforms heed the faint sky too."""
        measure = robust_deviation_of if self.cells or self.transform else deviation_of
        return [measure(channel, field.grid) for channel in field.channels]


def original_nside(observation: Observation) -> int:
    """Give the nside that a map came with, once it has been read, or 0 off the sphere."""
    return next(iter(observation.grids.values())).nside or 0


def seed_of(field: Field) -> int:
    """Give each map noise of its own, whatever its place in a list and whatever its mask hides."""
    seen = (values[channel.footprint > 0] for channel in field.channels for values in channel.components)
    # Only the leading digits count: a map that two processes compute may differ in its last bits.
    return int(digest(*(np.frexp(values)[0].astype(np.float32) for values in seen))[:16], 16)


def _constant_cells(field: Field, cells: int) -> Array:
    """Find the cells in which a channel varies by no more than rounding, whose features would be noise."""
    constant = []
    for channel in field.channels:
        values = channel.components[0]
        low, high = (field.grid.by_cell(reduction, values, cells) for reduction in (np.fmin, np.fmax))
        constant.append(high - low <= 4 * np.finfo(values.dtype).eps * abs(high))
    return np.any(constant, axis=0)
