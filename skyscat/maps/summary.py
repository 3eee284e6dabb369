"""What the rules for fill and for weights know of a map, however its pixels are shared out.

Each thread of each rank summarises its own blocks, and `pooled` hands every rank all the summaries. A rule
that looks only at a summary therefore decides alike on every rank.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Array
from skyscat.sphere import healpix
from skyscat.work.ranks import ALONE, World
from skyscat.work.threads import by_blocks

HUGE = 1e17  # UNSEEN is larger still after a change of unit by 1e-12, the span from pico to none
_SAMPLE = 1024  # values, of which half tell a share of 2% to within a third of itself


def pooled(summarise: Callable[..., ArrayLike], ranks: World, *arrays: Array) -> Array:
    """Give ``[..., block]``: what `summarise` makes of each block of the last axis, on any of the ranks."""
    records = np.array(by_blocks(summarise, *arrays), float)
    return ranks.joined(records.transpose(*range(1, records.ndim), 0))


def huge_in(values: Array) -> float:
    """Give the value that lies furthest from zero if it is `HUGE`, and otherwise zero."""
    low, high = float(np.fmin.reduce(values, None, initial=0)), float(np.fmax.reduce(values, None, initial=0))
    furthest = low if -low > high else high
    return furthest if abs(furthest) >= HUGE else 0.0


class ValueSummary:
    """The pixels of one map that have weight. Only a map that may hold fill is looked at a second time.

    Attributes
    ----------
    huge
        Their `huge_in`.
    zeros
        How many of them are exactly zero.

    """

    def __init__(
        self, values: Array, weights: Array | None = None, ranks: World = ALONE, *, ring: bool = False
    ) -> None:
        self._shape, self._ranks, self._ring = values.shape, ranks, ring
        self._values = values.reshape(-1)
        self._weights = None if weights is None else weights.reshape(-1)
        arrays = (self._values,) if self._weights is None else (self._values, self._weights)
        huge, zeros = pooled(_huge_and_zeros, ranks, *arrays).tolist()
        self.huge: float = max(huge, key=abs)
        self.zeros = int(sum(zeros))

    def sample(self, below: float = math.inf) -> Array:
        """Give an even sample of the values whose size lies between zero and `below`."""
        start, size = self._ranks.place(self._values)
        step = size // _SAMPLE + 1
        while True:
            while math.gcd(step, size) > 1:  # or it could keep to a few columns of an image
                step -= 1
            places = slice(-start % step, None, step)
            values = self._values[places]
            wanted = (values != 0) & (abs(values) < np.float64(below))
            if self._weights is not None:
                wanted &= self._weights[places] > 0
            sample = self._ranks.joined(values[wanted])
            if step == 1 or 2 * len(sample) >= _SAMPLE:
                return sample
            step //= 2

    def has_run_of_zeros(self, length: int) -> bool:
        """Tell whether so many zeros, a power of two, follow each other along an axis or in NESTED order."""
        if self.zeros < length:
            return False
        zeros = self._values == 0
        if self._weights is not None:
            zeros &= self._weights > 0
        if self._ring:  # block by block, so that the first run ends the search
            nside, blocks = healpix.nside_of(len(zeros)), healpix.blocks(range(len(zeros)))
            return any(_has_run(zeros[healpix.ring_numbers(nside, block)], 0, length) for block in blocks)
        zeros = zeros.reshape(self._shape)
        return self._ranks.any(any(_has_run(zeros, axis, length) for axis in range(zeros.ndim)))


def _huge_and_zeros(values: Array, weights: Array | None = None) -> tuple[float, int]:
    if weights is not None and not weights.max():
        return 0, 0
    huge, zeros = huge_in(values), int(np.count_nonzero(values == 0))
    if weights is not None and (huge or zeros):  # applying the mask takes longer than finding nothing
        return _huge_and_zeros(values[weights > 0])
    return huge, zeros


def _has_run(flags: Array, axis: int, length: int) -> bool:
    runs = np.moveaxis(flags, axis, 0)
    for step in 2 ** np.arange(length.bit_length() - 1):
        runs = runs[step:] & runs[:-step]
    return bool(runs.any())
