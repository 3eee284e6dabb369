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

HEALPIX_STEP = 1.032  # the rms of `Mesh.metric`'s steps: pixels are not square, so filters reach further

_RING = np.array([(0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1)])
_PASSES = 2  # of the 3 x 3 binomial filter: a Gaussian of one pixel, with the wavelengths of `ScatCov`
_LEAST_PIXELS = 9  # behind a mean: one neighbourhood
_BYTES_A_PIXEL = 400  # of a mesh while it is built, and of the fields on it
_ROUNDING = 1e-12  # of a region's mean: a smaller deviation is that of a flat region


class Mesh:
    """The pixels of an image of some `shape`, or the NESTED ones of a sphere of some `nside`.

    `neighbours` is ``[pixel, 8]``: their places in turn around it, or -1. The even ones share a side.
    Around a partial sky's `listed` pixels it also holds those that smoothing reaches.
    """

    def __init__(self, shape: Shape, periodic: bool, nside: int | None, listed: Array | None) -> None:
        self.shape, self.periodic, self.nside, self.listed = shape, periodic, nside, listed
        size = math.prod(shape) if listed is None else len(listed)
        memory.require(_BYTES_A_PIXEL * size, f"smoothing {size} pixels", "choose a lower resolution")
        self.numbers = np.arange(size) if listed is None else listed
        if nside:
            for _ in range(0 if listed is None else _PASSES):
                self.numbers = healpix.with_neighbours(nside, self.numbers)
            held = None if listed is None else self.numbers
            around = healpix.neighbour_places(nside, held, np.arange(len(self.numbers)))
        else:
            index = self.numbers.reshape(shape)
            padded = np.pad(index, 1, "wrap") if periodic else np.pad(index, 1, constant_values=-1)
            around = np.array([np.roll(padded, -step, (0, 1))[1:-1, 1:-1].ravel() for step in _RING])
        self.neighbours = np.ascontiguousarray(around.T, np.int32)

    def laid_out(self, values: Array) -> Array:
        """Put ``[..., listed pixel]`` on the mesh, with zeros around them."""
        if self.listed is None:
            return values
        laid = np.zeros((*values.shape[:-1], len(self.numbers)), values.dtype)
        laid[..., self.numbers.searchsorted(self.listed)] = values
        return laid

    @functools.cached_property
    def coarser(self) -> tuple["Mesh", Array]:
        """The mesh of half the resolution, and the place in it of each pixel's parent."""
        if self.nside:
            listed = None if self.listed is None else np.unique(self.numbers // 4)
            mesh = Mesh((self.shape[0] // 4,), False, self.nside // 2, listed)
            return mesh, mesh.numbers.searchsorted(self.numbers // 4)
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


class Spread(NamedTuple):
    """For each region, the sum of the weights, the mean of a, and the central moments of a and b."""

    area: Array
    mean: Array
    aa: Array
    bb: Array
    ab: Array
    aab: Array
    abb: Array


class Level(NamedTuple):
    """One scale of some fields ``[field, pixel]``, in some `regions`: cells, or one whole field.

    `observed` is the share of each pixel's smoothing that fell on data, and `weights` are those of the means.
    """

    mesh: Mesh
    fields: Array
    observed: Array
    weights: Array
    regions: int

    @property
    def starts(self) -> Array:
        """The place of each region's first pixel, and then the end of the last."""
        return self.mesh.numbers.searchsorted(
            np.linspace(0, math.prod(self.mesh.shape), self.regions + 1, dtype=int)
        )

    def smoothed(self) -> "Level":
        """Average the data around each pixel, in holes too. Its weight falls by the share that is lacking."""
        fields, observed = self.fields, self.observed
        for _ in range(_PASSES):
            given = observed, fields
            observed, fields = np.zeros_like(observed), np.zeros_like(fields)
            run(_smooth, self.mesh.neighbours, *given, observed, fields, work=4 * fields.size)
        # An observed pixel stands out by its own value, so those of small holes must count in means too.
        weights, is_bridged = self.weights.copy(), (self.observed == 0) & (observed > 1 / 2)
        weights[is_bridged] = np.append(weights, 0)[self.mesh.neighbours[is_bridged]].max(axis=1)
        return self._replace(fields=fields, observed=observed, weights=weights * observed**2)

    def halved(self) -> "Level":
        """Average down by two."""
        mesh, parents = self.mesh.coarser
        summed = functools.partial(np.bincount, parents, minlength=len(mesh.numbers))
        area, weights = summed(self.observed), summed(self.weights)
        sums = np.array([summed(self.observed * field) for field in self.fields])
        return Level(mesh, sums / np.where(area > 0, area, 1), area / 4, weights / 4, self.regions)

    def spread(self, a: Array, b: Array) -> Spread:
        """Give the moments of two fields. They are NaN where one is flat, or too few pixels have weight."""
        return Spread(*_moments(self.starts, self.weights, a, b))

    def coverage(self) -> Array:
        """Give ``[region]``: the mean weight."""
        area = self.spread(self.weights, self.weights).area
        return area * self.regions / math.prod(self.mesh.shape)

    def histogram(self, field: Array, pixels: Array, edges: Array) -> Array:
        """Give ``[region, bin]``: the weight of the marked `pixels` below, between and above the `edges`."""
        return np.asarray(_histogram(self.starts, self.weights, field, pixels, edges))


def levels(mesh: Mesh, fields: Array, weights: Array | None, regions: int, scales: int) -> list[Level]:
    """Give the scales of ``[field, pixel]``, from the finest."""
    weights = np.ones(fields.shape[1]) if weights is None else weights.ravel()
    fields, weights = mesh.laid_out(fields), mesh.laid_out(weights)
    found = [Level(mesh, fields, (weights > 0).astype(float), weights, regions)]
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
def _smooth(counter: Array, around: Array, observed: Array, given: Array, shares: Array, out: Array) -> None:
    """Filter by (1, 2, 1) each way. Differences are summed, so that a flat patch stays exactly flat."""
    for job in jobs(counter, 64):
        for pixel in range(job * len(around) // 64, (job + 1) * len(around) // 64):
            origin = pixel  # of the differences: in a hole, any observed neighbour
            for k in range(0 if observed[pixel] else 8):
                if around[pixel, k] >= 0 and observed[around[pixel, k]]:
                    origin = around[pixel, k]
            for field in range(len(given) if observed[origin] else 0):
                share, change = observed[pixel] / 4, 0.0
                for k in range(8):
                    other = around[pixel, k]
                    if other >= 0:
                        tap = observed[other] * (1 / 16 if k % 2 else 1 / 8)
                        share += tap
                        change += tap * (given[field, other] - given[field, origin])
                out[field, pixel], shares[pixel] = given[field, origin] + change / share, share


@summing_kernel
def _moments(starts: Array, weights: Array, a: Array, b: Array) -> Array:
    """Give the arrays of a `Spread`."""
    found = np.full((7, len(starts) - 1), np.nan)
    for region in range(len(starts) - 1):
        span = slice(starts[region], starts[region + 1])
        w, x, y = weights[span], a[span], b[span]
        pixels = area = mean_x = mean_y = xx = yy = xy = xxy = xyy = 0.0
        for i in range(len(w)):
            pixels, area = pixels + (w[i] > 0), area + w[i]
            mean_x, mean_y = mean_x + w[i] * x[i], mean_y + w[i] * y[i]
        mean_x, mean_y = mean_x / area, mean_y / area
        for i in range(len(w)):
            u, v, share = x[i] - mean_x, y[i] - mean_y, w[i] / area
            xx, yy, xy = xx + share * u * u, yy + share * v * v, xy + share * u * v
            xxy, xyy = xxy + share * u * u * v, xyy + share * u * v * v
        found[0, region] = area
        if pixels >= _LEAST_PIXELS and xx > (_ROUNDING * mean_x) ** 2 and yy > (_ROUNDING * mean_y) ** 2:
            for k, moment in enumerate((mean_x, xx, yy, xy, xxy, xyy)):
                found[k + 1, region] = moment
    return found


@summing_kernel
def _histogram(starts: Array, weights: Array, field: Array, pixels: Array, edges: Array) -> Array:
    found = np.zeros((len(edges), edges.shape[1] + 1))
    for region in range(len(edges)):
        for pixel in range(starts[region], starts[region + 1]):
            if pixels[pixel]:
                place = 0
                for k in range(edges.shape[1]):
                    place += field[pixel] > edges[region, k]
                found[region, place] += weights[pixel]
    return found
