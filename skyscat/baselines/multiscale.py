"""What `Moments`, `Peaks` and `Minkowski` share: their parameters, and going up the pyramid of each map."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, TypeVar

import numpy as np

from skyscat.arrays import Array, Arrays
from skyscat.baselines import pyramid
from skyscat.baselines.descriptor import Baseline, Found, check_increasing
from skyscat.baselines.members import Standardised, paired
from skyscat.baselines.statistics import (
    Axes,
    Coordinates,
    Settings,
    Statistics,
    along,
    pair_settings,
    pairs_in,
)
from skyscat.errors import InputError, check_choice, check_count
from skyscat.maps.fields import Field
from skyscat.maps.fill import Fill, Missing
from skyscat.maps.grid import Grid
from skyscat.maps.pairs import Wanted
from skyscat.pipeline import FieldLike, MaskLike, as_field
from skyscat.results.descriptor import Spins
from skyscat.results.features import Features, FeatureTable, Windows
from skyscat.results.labels import Terms
from skyscat.results.panels import HEIGHT, Panel
from skyscat.scattering.geometry.footprint import PixelList
from skyscat.scattering.plan import CELL_SIDE
from skyscat.sphere import healpix

BY_HEIGHT: tuple[str, ...] = ("j", "height")
SHARED_AXES: Axes = {"sigma": ("j",), "coverage": ("j",)}


class ScaleStatistics(Statistics):
    """Statistics at each scale `j`, where the field has the deviation `sigma`, and at each `height`."""

    SCALE_AXIS = "j"
    PER_LENGTH: ClassVar[dict[str, int]]  # of each array `BY_HEIGHT`: the power of length that it is per
    UNITS: ClassVar[dict[str, tuple[float, float]]] = {"sigma": (0.5, 0.5)}  # the power of each channel's

    @property
    def coordinates(self) -> Coordinates:
        """The scales with their smoothing's `fwhm`, the heights, and any cells."""
        cells, fwhm = self.settings.get("cells"), math.sqrt(8 * math.log(2)) * self._widths
        labels = along("j", j=np.arange(len(fwhm)), fwhm=fwhm)
        labels |= along("height", height=np.array(self.settings["heights"]))
        return labels | (along("cell", cell=np.arange(healpix.count(cells))) if cells else {})

    @property
    def lengths(self) -> Array:
        """The wavelength at which each scale's gradient responds most, or else the shortest on the grid."""
        return np.maximum(2 * np.pi * self._widths, 2 * self.settings["pixel"])

    def panels(self) -> list[Panel]:
        """Draw each statistic against the height, per wavelength so that the scales can share a panel."""
        lines = [f"FWHM {fwhm:.3g}{'°' if self._length_unit == 'degrees' else ''}" for fwhm in self.fwhm]
        per = ("", " per wavelength", " per square wavelength")
        return [
            Panel(name + per[power], HEIGHT, self.height, self._scaled(name), lines, False)
            for name, power in self.PER_LENGTH.items()
        ]

    @property
    def _place_axes(self) -> tuple[str, ...]:
        return ("cell",) if self.settings.get("cells") else ()

    @property
    def _widths(self) -> Array:
        step = pyramid.HEALPIX_STEP if self.settings["geometry"] == "healpix" else 1
        return np.asarray(step * self.settings["pixel"] * pyramid.widths(self.settings["scales"]))

    @property
    def _windows(self) -> Windows | None:
        if self.settings["geometry"] != "healpix":
            return None
        return Windows(4 * math.pi / math.radians(self.settings["pixel"]) ** 2, self._response)

    def _response(self, ell: Array) -> Array:
        """Give that of each scale's curvature, which decides its peaks and reaches furthest."""
        squares = ell * (ell + 1.0)
        return np.asarray(squares**2 * np.exp(-squares * np.radians(self._widths)[:, None] ** 2))

    @property
    def _length_unit(self) -> str:
        return "degrees" if self.settings["geometry"] == "healpix" else "pixels"

    def _scaled(self, name: str) -> Array:
        return np.asarray(self.arrays[name] * self.lengths[:, None] ** self.PER_LENGTH[name])

    def _quanta(self, name: str) -> Array | float:
        if name not in self.PER_LENGTH or self.settings["shape"] is None:
            return 0.0
        return np.asarray(self.lengths[:, None] ** (2 - self.PER_LENGTH[name]) / _area(self.settings))

    def _features(self) -> Terms:
        return {name: (self._scaled(name), BY_HEIGHT) for name in self.PER_LENGTH}


def _area(settings: Settings) -> float:
    """Give that of the field or of each cell, in square degrees or in pixels."""
    regions = healpix.count(settings["cells"]) if settings.get("cells") else 1
    return float(settings["pixel"] ** 2 * math.prod(settings["shape"]) / regions)


def between(thresholds: Array) -> Array:
    """Give the edges of the bins that have ``[region, height]`` for their centres."""
    return np.asarray((thresholds[:, 1:] + thresholds[:, :-1]) / 2)


Measured = TypeVar("Measured", bound=ScaleStatistics)


class Multiscale(Baseline[Measured]):
    """A descriptor that measures each level of the `pyramid`. Its parameters are given under `Moments`."""

    result: type[Measured]
    HEIGHTS = np.arange(-2, 3.5, 0.5)  # further up than down, as most skies are skewed that way

    def __init__(
        self,
        geometry: str = "healpix",
        *,
        scales: int | None = None,
        heights: Sequence[float] | None = None,
        nest: bool | None = None,
        periodic: bool = False,
        amplitude: bool = False,
        channels: Wanted = "all",
    ) -> None:
        self.geometry = geometry
        self.scales = scales
        self.heights = heights
        self.nest = nest
        self.periodic = periodic
        self.amplitude = amplitude
        self.channels = channels

    def __call__(
        self,
        field: FieldLike,
        *,
        mask: MaskLike = None,
        cells: int | None = None,
        missing: Missing = None,
        keep_zeros: bool = False,
    ) -> Measured:
        """Measure a field or a batch, given as to `ScatCov`; with `cells`, each pixel of that nside."""
        check_choice("geometry", self.geometry, ("healpix", "2d"))
        fill = Fill.of(missing, keep_zeros)
        return self.measure(as_field(field, self.geometry, mask=mask, nest=self.nest, fill=fill), cells=cells)

    def measure(self, field: Field, *, cells: int | None = None) -> Measured:
        """Measure a field that has been checked."""
        return self._measured(field, self.settings(field.grid, cells, field.spins), cells)

    def table(self, grid: Grid, cells: int | None = None, spins: Spins | None = None) -> FeatureTable:
        """Check the parameters, and say what features the fields on a grid have, or each of their cells."""
        table = super().table(grid, cells, spins)
        shares = table.wavelengths[table.finest] ** 2 / _area(self.settings(grid, cells, spins))
        quanta = shares * np.isin(table.formulas, list(self.result.PER_LENGTH))
        rows = [row._replace(quantum=float(own)) for row, own in zip(table.rows, quanta, strict=True)]
        return dataclasses.replace(table, rows=rows)

    def describe(self, field: Field, cells: int | None = None) -> Features:
        """Give the features of `table`. With `cells`, the last leading axis is that of the cells."""
        result = self._gathered(field.detached(), self.settings(field.grid, cells, field.spins), cells)
        coverage = np.min([part.coverage for part in result.by_pair().values()], axis=0)
        return Features(result.features(), coverage)

    def _settings(self, grid: Grid, cells: int | None, spins: Spins) -> Settings:
        """Resolve the defaults. A cell has as many scales as in `ScatCov`."""
        nside = grid.nside
        check_choice("geometry", self.geometry, ("healpix", "2d"))
        check_choice(f"periodic, for {self.geometry},", self.periodic, (False,) if nside else (True, False))
        if any(spins.values()):
            raise InputError(f"{self.result.kind} takes scalars, not Q and U: give E and B as two channels")
        side = min(grid.shape) if not nside else nside // cells if cells else 2 * nside
        if side < CELL_SIDE:
            raise InputError(f"the field or its cells are too small: each side needs {CELL_SIDE} pixels")
        usual = (side // CELL_SIDE).bit_length()
        heights = self.HEIGHTS if self.heights is None else self.heights
        settings = {
            "geometry": self.geometry,
            "shape": list(grid.shape),
            "scales": usual if self.scales is None else check_count("scales", self.scales, 1, usual + 1),
            "heights": check_increasing("heights", heights, -99, 99),
            "pixel": math.degrees(healpix.resolution(nside)) if nside else 1.0,
            "cells": cells,
            "periodic": self.periodic,
        }
        return {key: value for key, value in settings.items() if value} | pair_settings(spins, self.channels)

    @abstractmethod
    def _measure(self, level: pyramid.Level, field: Array, thresholds: Array) -> Arrays:
        """Give a field's arrays per pixel of the level. Like `thresholds`, they are ``[region, height]``."""

    def _measure_pair(self, level: pyramid.Level, a: int, b: int, heights: Array) -> Arrays:
        """Give the arrays ``[region, ...]`` of two of a level's fields. A cross is measured on their sum."""
        field = level.fields[a] if a == b else level.fields[a] + level.fields[b]
        spread = level.spread(field, field)
        sigma = np.sqrt(spread.aa)
        thresholds = spread.mean[:, None] + sigma[:, None] * heights
        return self._measure(level, field, thresholds) | {"S0": spread.mean, "sigma": sigma}

    def _measurements(self, field: Field, settings: Settings, cells: int | None) -> Iterator[Found]:
        field = field.gathered().nested()
        grid, regions = field.grid, healpix.count(cells) if cells else 1
        listed = None if grid.pixels is None else PixelList.of(grid.sphere_nside, grid.pixels)
        mesh = pyramid.mesh_of(grid.shape, self.periodic, grid.nside, listed)
        heights = np.array(settings["heights"])
        for member, maps, weights, pairs in paired(field, pairs_in(settings)):
            fields = np.array([one.values.ravel() for one in maps.values()])
            levels = pyramid.levels(mesh, fields, weights, regions, settings["scales"])
            coverage = np.column_stack([level.coverage() for level in levels])
            rows = slice(member * regions, (member + 1) * regions)
            for pair in pairs:
                a, b = map(list(maps).index, pair)
                with np.errstate(divide="ignore", invalid="ignore"):
                    each = [self._measure_pair(level, a, b, heights) for level in levels]
                found = {name: np.stack([own[name] for own in each], axis=1) for name in each[0]}
                found = self._in_units(found, maps[pair[0]], maps[pair[1]], settings)
                yield Found(rows, pair, found | {"coverage": coverage})

    def _in_units(self, found: Arrays, a: Standardised, b: Standardised, settings: Settings) -> Arrays:
        """Give arrays ``[region, j, ...]`` the units of the fields and of length. A flat region has none."""
        sides = settings["pixel"] * pyramid.spacings(settings["scales"])[:, None]
        for name, power in self.result.PER_LENGTH.items():
            found[name] = np.where(np.isnan(found["sigma"][..., None]), np.nan, found[name] / sides**power)
        for name in self.result.UNITS:
            first, second = self.result.UNITS[name]
            found[name] = found[name] * a.deviation**first * b.deviation**second
        mean = (a.mean + a.deviation * found["S0"][:, 0]) * (a is b)
        return found | {"S0": mean, "deviation": found["sigma"][:, 0]}
