"""A pyramid of ever smoother copies of a field, on the sphere, on part of it or in an image.

Scale 0 is the field itself, and scale 1 is that smoothed. Each next scale is averaged down by two and
smoothed again. Every grid is a list of pixels with their neighbours, so one kernel serves all geometries.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array, Shape
from skyscat.scattering.geometry.footprint import PixelList
from skyscat.scattering.kernels.runtime import jobs, run, summing_kernel
from skyscat.sphere import healpix
from skyscat.work import memory

_RING = np.array([(0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1)])
_PASSES = 2  # of the 3 x 3 binomial filter: a Gaussian of one pixel, with the wavelengths of `ScatCov`
_LEAST_PIXELS = 9  # behind a mean: one neighbourhood
_BYTES_A_PIXEL = 400  # of a mesh while it is built, and of the fields on it
_ROUNDING = 1e-12  # of a region's mean: a smaller deviation is that of a flat region


class Mesh:
    """The pixels of an image of some `shape`, or the NESTED ones of a sphere of some `nside`.

    `neighbours` is ``[pixel, 8]``: their places in turn around it, or -1. The even ones share a side.
    """

    def __init__(self, shape: Shape, periodic: bool, nside: int | None, listed: Array | None) -> None:
        self.shape, self.periodic, self.nside, self.listed = shape, periodic, nside, listed
        size = math.prod(shape) if listed is None else len(listed)
        memory.require(_BYTES_A_PIXEL * size, f"smoothing {size} pixels", "choose a lower resolution")
        self.numbers = np.arange(size) if listed is None else listed
        if nside:
            around = healpix.neighbour_places(nside, listed, np.arange(size))
        else:
            index = self.numbers.reshape(shape)
            padded = np.pad(index, 1, "wrap") if periodic else np.pad(index, 1, constant_values=-1)
            around = np.array([np.roll(padded, -step, (0, 1))[1:-1, 1:-1].ravel() for step in _RING])
        self.neighbours = np.ascontiguousarray(around.T, np.int32)

    @functools.cached_property
    def coarser(self) -> tuple["Mesh", Array]:
        """The mesh of half the resolution, and the place in it of each pixel's parent."""
        if self.nside:
            numbers, parents = np.unique(self.numbers // 4, return_inverse=True)
            listed = None if self.listed is None else numbers
            return Mesh((self.shape[0] // 4,), False, self.nside // 2, listed), parents
        height, width = ((side + 1) // 2 for side in self.shape)
        rows, columns = np.divmod(self.numbers, self.shape[1])
        return Mesh((height, width), self.periodic, None, None), rows // 2 * width + columns // 2

    @functools.cached_property
    def metric(self) -> Array:
        """``[pixel or 1, side, 2]``: the step across a side dotted with itself and the next, in pixels."""
        if not self.nside:
            return np.tile(np.array([1, 0], np.float32), (1, 4, 1))
        points = healpix.vectors(self.nside, self.numbers) / healpix.resolution(self.nside)
        steps = [(points[self.neighbours[:, side]] - points).astype(np.float32) for side in (0, 2, 4, 6)]
        dots = [[np.einsum("px,px->p", steps[i], steps[k % 4]) for k in (i, i + 1)] for i in range(4)]
        return np.ascontiguousarray(np.moveaxis(np.array(dots), -1, 0))


@functools.lru_cache(maxsize=2)
def mesh_of(shape: Shape, periodic: bool, nside: int | None, listed: PixelList | None) -> Mesh:
    """Give the finest mesh, which is kept with its coarser ones for the next field."""
    return Mesh(shape, periodic, nside, None if listed is None else listed.parents(listed.nside))


class Level(NamedTuple):
    """One scale of some fields ``[field, pixel]``, cut into `count` regions: cells, or one whole field.

    `observed` is the share of each pixel that was, and `weights` are those of the means.
    """

    mesh: Mesh
    fields: Array
    observed: Array
    weights: Array
    regions: Array
    count: int

    def smoothed(self) -> "Level":
        """Average each pixel's observed neighbours. Its weight falls by the share that is not observed."""
        fields, weights = self.fields, self.weights.copy()
        for _ in range(_PASSES):
            given, fields = fields, np.zeros_like(fields)
            run(_smooth, self.mesh.neighbours, self.observed, given, fields, weights, work=4 * fields.size)
        return self._replace(fields=fields, weights=weights)

    def halved(self) -> "Level":
        """Average down by two."""
        mesh, parents = self.mesh.coarser
        area = np.bincount(parents, self.observed)
        sums = np.array([np.bincount(parents, self.observed * field) for field in self.fields])
        regions = np.empty(len(area), int)
        regions[parents] = self.regions
        weights = np.bincount(parents, self.weights) / 4
        return Level(mesh, sums / np.where(area > 0, area, 1), area / 4, weights, regions, self.count)

    def sums(self, values: Array) -> Array:
        """Give ``[region]``: the sum of some values."""
        return np.bincount(self.regions, values, self.count)

    def coverage(self) -> Array:
        """Give ``[region]``: the mean weight."""
        return self.sums(self.weights) * self.count / math.prod(self.mesh.shape)

    def area(self, weights: Array) -> Array:
        """Give ``[region]``: the sum of some weights, or NaN if too few pixels have any."""
        return np.where(self.sums(weights > 0) >= _LEAST_PIXELS, self.sums(weights), np.nan)

    def histogram(self, values: Array, weights: Array, heights: Array) -> Array:
        """Give ``[region, height]``: the weight of the values that are nearest to each height."""
        some = np.flatnonzero(weights > 0)
        bins = self.regions[some] * len(heights) + np.searchsorted(
            (heights[1:] + heights[:-1]) / 2, values[some]
        )
        return np.bincount(bins, weights[some], self.count * len(heights)).reshape(self.count, -1)

    def standardised(self, field: Array) -> tuple[Array, Array, Array]:
        """Give a field in deviations from each region's mean; then those means and deviations."""
        area = self.area(self.weights)
        mean = self.sums(self.weights * field) / area
        centred = field - mean[self.regions]
        deviation = np.sqrt(self.sums(self.weights * centred**2) / area)
        deviation[~(deviation > _ROUNDING * abs(mean))] = np.nan
        return centred / deviation[self.regions], mean, deviation


def levels(mesh: Mesh, fields: Array, weights: Array | None, cells: int | None, scales: int) -> list[Level]:
    """Give the scales of ``[field, pixel]``, from the finest."""
    count = healpix.count(cells) if cells else 1
    weights = np.ones(fields.shape[1]) if weights is None else weights.ravel()
    regions = mesh.numbers // (math.prod(mesh.shape) // count)
    found = [Level(mesh, fields, (weights > 0).astype(float), weights, regions, count)]
    for scale in range(1, scales):
        found.append((found[-1].halved() if scale > 1 else found[-1]).smoothed())
    return found


def widths(scales: int) -> Array:
    """Give the standard deviation of each scale's smoothing, with the pixel's own, in the finest pixels."""
    spacing = spacings(scales)
    return np.asarray(np.sqrt(spacing**2 / 12 + np.r_[0, np.cumsum(spacing[1:] ** 2)] * _PASSES / 2))


def spacings(scales: int) -> Array:
    """Give the side of each scale's pixels, in the finest."""
    return np.asarray(2.0 ** np.arange(-1, scales - 1).clip(0))


@summing_kernel
def _smooth(counter: Array, around: Array, observed: Array, given: Array, out: Array, weights: Array) -> None:
    """Filter by (1, 2, 1) each way. Differences are summed, so that a flat patch stays exactly flat."""
    for job in jobs(counter, 64):
        for pixel in range(job * len(around) // 64, (job + 1) * len(around) // 64):
            if observed[pixel] == 0:
                continue
            for field in range(len(given)):
                share, change = observed[pixel] / 4, 0.0
                for k in range(8):
                    other = around[pixel, k]
                    if other >= 0:
                        tap = observed[other] * (1 / 16 if k % 2 else 1 / 8)
                        share += tap
                        change += tap * (given[field, other] - given[field, pixel])
                out[field, pixel] = given[field, pixel] + change / share
            weights[pixel] *= share
