"""How much a map varies, and how much white noise it can hold: what added noise is set against.

Ranks that share a map all get the figures of the whole.
"""

import math

import numpy as np

from skyscat.arrays import Array
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.scattering.summary import moments_of
from skyscat.sphere import healpix
from skyscat.work.threads import by_blocks

_SAMPLE = 2**13  # pixels, from which a median is known to about 1%
NORMAL_MAD = 0.6745  # a Gaussian's median absolute value, in deviations


def deviation_of(channel: Channel, grid: Grid) -> float:
    """Give the deviation of a channel that is NaN where it is masked."""
    moments = moments_of(Field.of(grid, channel.components[0]))
    return float(moments.deviation) if moments.area else 0.0


def robust_deviation_of(channel: Channel, grid: Grid) -> float:
    """Give the like of the deviation that bright regions do not sway, from the median departure."""
    values = channel.components[0].ravel()
    sample = grid.ranks.take(values, _sampled_places(values, grid))
    if not sample.size:
        return 0.0
    return float(np.median(abs(sample - np.median(sample))) / NORMAL_MAD or sample.std(dtype=float))


def white_noise_of(channel: Channel, grid: Grid) -> float:
    """Give the most white noise that a channel can hold, from how its pixels differ from their neighbours."""
    values = channel.components[0].ravel()
    places = _sampled_places(values, grid)
    if grid.nside:
        around = healpix.neighbour_places(grid.nside, grid.pixels, places)[::2]  # those that share an edge
        inside = (around >= 0).all(axis=0)
        places, around = places[inside], around[:, inside]
    else:
        steps = np.cumprod((1, *grid.shape[:0:-1]))
        around = (places + np.r_[steps, -steps][:, None]) % len(values)
    own, neighbours = grid.ranks.take(values, places), grid.ranks.take(values, around)
    differences = abs(own - neighbours.mean(axis=0, dtype=float))
    differences = differences[~np.isnan(differences)]
    if not differences.size:
        return 0.0
    return float(np.median(differences) / NORMAL_MAD / math.sqrt(1 + 1 / len(around)))


def _sampled_places(values: Array, grid: Grid) -> Array:
    """Give the flat positions, in the whole field, of some pixels that are not missing."""
    present = sum(by_blocks(lambda block: np.count_nonzero(~np.isnan(block)), values))
    step = int(grid.ranks.sum(np.array(present))) // _SAMPLE | 1  # odd, so that it keeps to no one column
    return step * np.flatnonzero(~np.isnan(grid.ranks.strided(values, step)))
