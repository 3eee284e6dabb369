"""Sums over single pixels and their neighbours at each level of brightness, and their gradient.

The wavelets hardly see structure of a single pixel, and do not tell how bright a rough region is.
"""

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from skyscat.arrays import Array
from skyscat.scattering.kernels.runtime import inlined, kernel

# To which power each roughness of `_quantities` raises the field's amplitude.
DEGREES = (2, 1, 1, 2, 2, 1, 1)
OPPOSITES = [0, 1, 2, 4, 3, 6, 5]  # of each: that of the pits for that of the peaks, or itself
_QUANTITIES = 1 + len(DEGREES)
_SQUARES, _SLOPE, _CURVATURE, _PIT, _PEAK, _STEEP_PIT, _STEEP_PEAK = range(1, _QUANTITIES)  # their places
_ROUNDED = 1e-3  # added under a root, whose slope would have no bound at zero


def tallies(position: Tensor, sides: Array, regions: Array, weights: Array, shape: tuple[int, int]) -> Tensor:
    """Give ``[region, edge, quantity]``: weighted sums of one, and of seven measures of roughness.

    `position` is each pixel's level, counted in bins. It is shared between the two edges of its bin.
    """
    return _Tallies.apply(position, sides, regions, np.array(weights, np.float32), shape)


class _Tallies(torch.autograd.Function):
    @staticmethod
    def forward(context: FunctionCtx, position: Tensor, *tables: Array) -> Tensor:
        *arrays, shape = tables
        context.arrays = position.numpy(force=True).astype(np.float32), *arrays
        sums = np.zeros((*shape, _QUANTITIES))
        _tally(*context.arrays, sums)
        return torch.from_numpy(sums)

    @staticmethod
    def backward(context: FunctionCtx, slopes: Tensor) -> tuple[Tensor | None, ...]:
        gradient = np.zeros_like(context.arrays[0])
        _tally_back(*context.arrays, slopes.contiguous().numpy(), gradient)
        return torch.from_numpy(gradient), None, None, None, None


@inlined
def _differences(position: Array, sides: Array, pixel: int) -> tuple[float, float, float]:
    """Give the mean squared step to the neighbours, the slope and the curvature."""
    half = len(sides) // 2
    squares = slope = curvature = 0.0
    for side in range(half):
        ahead = position[sides[side, pixel]] - position[pixel]
        behind = position[sides[side + half, pixel]] - position[pixel]
        squares += ahead * ahead + behind * behind
        slope += (ahead - behind) * (ahead - behind)
        curvature += ahead + behind
    return squares / len(sides), np.sqrt(slope + _ROUNDED**2), curvature / len(sides)


@inlined
def _quantities(squares: float, slope: float, curvature: float) -> tuple[float, ...]:
    """Tell peaks from pits, since dust has more peaks.

    Their products with the slope put them where the field is steep: elsewhere they would look like grain.
    """
    pit, peak = max(curvature, 0.0), max(-curvature, 0.0)
    steep_pit, steep_peak = np.sqrt(slope * pit + _ROUNDED), np.sqrt(slope * peak + _ROUNDED)
    return 1.0, squares, slope, pit + peak, pit * pit, peak * peak, steep_pit, steep_peak


@kernel
def _tally(position: Array, sides: Array, regions: Array, weights: Array, sums: Array) -> None:
    for pixel in range(len(position)):
        squares, slope, curvature = _differences(position, sides, pixel)
        quantities = _quantities(squares, slope, curvature)
        below = min(int(position[pixel]), sums.shape[1] - 2)
        upper = weights[pixel] * (position[pixel] - below)
        for index in range(_QUANTITIES):
            sums[regions[pixel], below, index] += (weights[pixel] - upper) * quantities[index]
            sums[regions[pixel], below + 1, index] += upper * quantities[index]


@kernel
def _tally_back(
    position: Array, sides: Array, regions: Array, weights: Array, of_sums: Array, gradient: Array
) -> None:
    half = len(sides) // 2
    of = np.empty(_QUANTITIES)
    for pixel in range(len(position)):
        squares, slope, curvature = _differences(position, sides, pixel)
        quantities = _quantities(squares, slope, curvature)
        below = min(int(position[pixel]), of_sums.shape[1] - 2)
        of_level = 0.0
        for index in range(_QUANTITIES):
            lower = weights[pixel] * of_sums[regions[pixel], below, index]
            rise = weights[pixel] * of_sums[regions[pixel], below + 1, index] - lower
            of[index] = lower + (position[pixel] - below) * rise
            of_level += rise * quantities[index]
        squared, steep = (_PIT, _STEEP_PIT) if curvature > 0 else (_PEAK, _STEEP_PEAK)
        of_product = of[steep] / (2 * quantities[steep])
        of_size = of[_CURVATURE] + of_product * slope
        of_curvature = np.sign(curvature) * of_size + 2 * curvature * of[squared]
        of_slope = (of[_SLOPE] + of_product * abs(curvature)) / slope
        for side in range(len(sides)):
            neighbour, opposite = sides[side, pixel], sides[side - half, pixel]
            step = position[neighbour] - position[pixel]
            of_step = (2 * of[_SQUARES] * step + of_curvature) / len(sides)
            gradient[neighbour] += of_step + of_slope * (position[neighbour] - position[opposite])
            of_level -= of_step
        gradient[pixel] += of_level
