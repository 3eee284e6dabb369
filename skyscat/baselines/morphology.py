"""Peak counts and Minkowski functionals. A pixel counts if it and its eight neighbours have values."""

import math
from typing import ClassVar

import numpy as np

from skyscat.arrays import Array, Arrays
from skyscat.baselines.multiscale import BY_HEIGHT, SHARED_AXES, Multiscale, ScaleStatistics, between
from skyscat.baselines.pyramid import Level
from skyscat.scattering.kernels.runtime import kernel

_ALL_EIGHT = 0xFF  # a pattern has a bit for each neighbour, in their order


def _euler_share(pattern: int) -> float:
    """Give vertices - edges + triangles, for those whose lowest pixel has this pattern of higher ones.

    A square of four pixels can be cut along either diagonal, and each way counts half.
    """
    higher = [pattern >> k & 1 for k in range(8)]
    squares = zip(higher[::2], higher[1::2], higher[2::2] + higher[:1], strict=True)
    return 1 + sum((a * corner + corner * b + a * b - corner) / 2 - a for a, corner, b in squares)


_EULER_SHARES = np.array([_euler_share(pattern) for pattern in range(_ALL_EIGHT + 1)])


class PeakCounts(ScaleStatistics):
    """The `peaks` and the `minima` ``[j, height]`` nearest to each height, per square degree or per pixel."""

    kind = "peaks"
    PER_LENGTH: ClassVar = {"peaks": 2, "minima": 2}
    AXES: ClassVar = dict.fromkeys(PER_LENGTH, BY_HEIGHT) | SHARED_AXES
    COEFFICIENTS = tuple(PER_LENGTH)


class Peaks(Multiscale[PeakCounts]):
    """Counts of local maxima and minima by height, across smoothing scales.

    A pair of channels is measured on their sum, each in units of its own deviation.

    Parameters
    ----------
    geometry, scales, heights, nest, periodic, amplitude, channels
        As for `Moments`, but the default heights run from -3 to 4.

    Examples
    --------
    >>> counts = skyscat.Peaks("2d")(np.random.default_rng(0).normal(size=(256, 256)))
    >>> print(counts.peaks[0].sum().round(2))  # one pixel of noise in nine is the highest
    0.11

    """

    result = PeakCounts
    HEIGHTS = np.arange(-3, 4.5, 0.5)  # extrema lie about one deviation further out than pixels do

    def _measure(self, level: Level, field: Array, thresholds: Array) -> Arrays:
        higher, lower, inner, area = _surrounded(level, field, ties=False)
        edges = between(thresholds)
        peaks, minima = (inner.histogram(field, bits == _ALL_EIGHT, edges) / area for bits in (lower, higher))
        return {"peaks": peaks, "minima": minima}


class MinkowskiFunctionals(ScaleStatistics):
    """The functionals ``[j, height]`` of the region above each height, per square degree or per pixel.

    They are its `area`, the `length` of its boundary, and `euler`, its number of pieces less that of holes.
    """

    kind = "minkowski"
    PER_LENGTH: ClassVar = {"area": 0, "length": 1, "euler": 2}
    AXES: ClassVar = dict.fromkeys(PER_LENGTH, BY_HEIGHT) | SHARED_AXES
    COEFFICIENTS = tuple(PER_LENGTH)


class Minkowski(Multiscale[MinkowskiFunctionals]):
    """The three Minkowski functionals by height, across smoothing scales.

    A pair of channels is measured on their sum, each in units of its own deviation.

    Parameters
    ----------
    geometry, scales, heights, nest, periodic, amplitude, channels
        As for `Moments`.

    Examples
    --------
    >>> stripes = np.tile(np.sin(np.arange(64) * np.pi / 8 + 0.1), (64, 1))
    >>> functionals = skyscat.Minkowski("2d", heights=[0, 1], periodic=True)(stripes)
    >>> print(functionals.length[0].round(3))  # an edge every 8 pixels
    [0.125 0.125]

    """

    result = MinkowskiFunctionals

    def _measure(self, level: Level, field: Array, thresholds: Array) -> Arrays:
        around, metric = level.mesh.neighbours, level.mesh.metric
        higher, _, inner, area = _surrounded(level, field, ties=True)
        regions = np.repeat(np.arange(level.regions), np.diff(level.starts))
        sums = _functionals(around, metric, field, inner.weights, _EULER_SHARES[higher], regions, thresholds)
        return dict(zip(("area", "length", "euler"), sums / area, strict=True))


def _surrounded(level: Level, field: Array, *, ties: bool) -> tuple[Array, Array, Level, Array]:
    """Give the `_patterns`, the level of the pixels that count, and their area if they are enough."""
    seen = np.full(len(field) + 1, np.nan)  # the last stands for a neighbour that is not there
    np.copyto(seen[:-1], field, where=level.observed > 0)
    higher, lower, weights = _patterns(level.mesh.neighbours, seen, level.weights, ties)
    inner = level._replace(weights=weights)
    spread = inner.spread(field, field)
    return higher, lower, inner, np.where(np.isnan(spread.mean), np.nan, spread.area)[:, None]


@kernel
def _patterns(around: Array, field: Array, weights: Array, ties: bool) -> tuple[Array, Array, Array]:
    """Give bits for each pixel's higher neighbours and for its lower ones, and its weight if none is NaN.

    With `ties`, the later of two equal pixels is the higher.
    """
    higher, lower, kept = np.empty(len(around), np.uint8), np.empty(len(around), np.uint8), weights.copy()
    for pixel in range(len(around)):
        centre, total, above, below = field[pixel], 0.0, 0, 0
        for k in range(8):
            value = field[around[pixel, k]]
            total += value
            above |= (value > centre) << k
            below |= (value < centre) << k
        for k in range(8 if ties and above | below != _ALL_EIGHT else 0):
            above |= (field[around[pixel, k]] == centre and around[pixel, k] > pixel) << k
        higher[pixel], lower[pixel] = above, below
        if math.isnan(total):
            kept[pixel] = 0
    return higher, lower, kept


@kernel
def _functionals(
    around: Array, metric: Array, field: Array, weights: Array, euler: Array, regions: Array, levels: Array
) -> Array:
    """Give ``[functional, region, height]``, for the thresholds ``levels[region, height]``.

    A pixel and two adjacent sides' neighbours make a triangle, across which a contour runs straight.
    These triangles cover the field twice.
    """
    sums = np.zeros((3, *levels.shape))
    for pixel in range(len(field)):
        weight, region, centre = weights[pixel], regions[pixel], field[pixel]
        if weight == 0:
            continue
        own = pixel if len(metric) > 1 else 0
        lowest = highest = centre
        for side in range(4):
            lowest = min(lowest, field[around[pixel, 2 * side]])
            highest = max(highest, field[around[pixel, 2 * side]])
        for height in range(levels.shape[1]):
            rise = levels[region, height] - centre
            if rise < 0:
                sums[0, region, height] += weight
                sums[2, region, height] += weight * euler[pixel]
            for side in range(4 if lowest <= levels[region, height] < highest else 0):
                turn = (side + 1) % 4
                a, b = field[around[pixel, 2 * side]] - centre, field[around[pixel, 2 * turn]] - centre
                low, high = min(a, b, 0.0), max(a, b, 0.0)
                if low <= rise < high:
                    middle = a + b - low - high
                    # The contour through the middle corner is the longest, and the others shrink linearly.
                    share = (
                        (rise - low) / (middle - low) if rise < middle else (high - rise) / (high - middle)
                    )
                    square = b * b * metric[own, side, 0] + a * a * metric[own, turn, 0]
                    longest = math.sqrt(square - 2 * a * b * metric[own, side, 1]) / (high - low)
                    sums[1, region, height] += weight * share * longest / 2
    return sums
