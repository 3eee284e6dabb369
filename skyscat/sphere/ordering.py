"""Telling from its values that a map is in the other ordering than it is said to be.

A pixel resembles its true neighbours at least as much as it does a pixel far away. So take pairs of pixels
that are neighbours in the other ordering, but far apart in the stated one, and count how often they are more
alike than the stated neighbours. Counting needs no model of the values: white noise splits evenly, and the
equal values of a mask do not count at all.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.sphere import healpix
from skyscat.sphere.resampling import Pixels

CERTAIN = 7.0  # standard deviations, which noise reaches in one map of 1e12
LIKELY = 3.0  # enough to believe a user who says that the header is wrong
# Chosen by trial, so that no honest pattern of benchmarks/measured/footprints.py is doubted:
_LEAST_LEAD = 0.15  # of wins over losses, as a share of both
_BLOCKS_LEAD = 0.8  # of steps along a ring over steps across; the Galactic plane stays below it
_FEW = 100  # pairs, which show nothing; a footprint near the equator has no unusual ones
_LEAST_NSIDE = 8  # below which no pair is far apart
# One pixel in 48 is sampled, within these limits, to keep the check a small part of reading a map.
_PIXELS_PER_SAMPLE, _LEAST_SAMPLE, _MOST_SAMPLE = 48, 2048, 32768
_NORTH_EAST = 4  # its position among `healpix.neighbours`
_X_BITS = 0x5555555555555555  # of a NESTED number: the position along the north-east axis


class _Pairs(NamedTuple):
    """Pixel numbers, with those of the pixels that each is compared with."""

    anchors: Array
    other: Array  # its neighbour if the ordering is the other one
    stated: Array  # its neighbour if the ordering is as stated
    following: Array  # the next number, which is near in either ordering
    distant: Array
    before_anchors: Array  # the numbers before those of `anchors` and `other`
    before_other: Array
    unusual: Array  # whether the number of `other` is at another offset than the commonest


def doubt(pixels: Pixels, nest: bool) -> float:
    """Give the evidence that a map is not in the ordering `nest`, in standard deviations.

    The numbers of a partial sky must be sorted.
    """
    values, numbers, nside = pixels
    if nside < _LEAST_NSIDE or nside.bit_count() > 1:
        return 0
    if numbers is None:
        return doubt_of_whole_sky(values.__getitem__, nside, nest, reordered=False)
    value_at = functools.partial(healpix.looked_up, values, numbers, outside=np.nan)
    sample = numbers[_sample(len(numbers))]
    if _falls_apart(value_at, sample, nside, nest):
        return math.inf
    return _evidence(value_at, _pairs(sample, nside, nest), nest)


def doubt_of_whole_sky(
    value_at: Callable[[Array], Array], nside: int, nest: bool, *, reordered: bool
) -> float:
    """Give the `doubt` about a whole sky, from a function that gives its values at some places.

    If it was `reordered` on reading, from RING to NESTED, the doubt is about its ordering before that.
    """
    if nside < _LEAST_NSIDE:
        return 0
    return _evidence(value_at, _whole_sky_pairs(nside, nest, reordered), nest)


def _sample(count: int) -> Array:
    size = min(max(count // _PIXELS_PER_SAMPLE, _LEAST_SAMPLE), _MOST_SAMPLE, count)
    return np.random.default_rng(0).choice(count, size, replace=False)


@functools.lru_cache(maxsize=8)
def _whole_sky_pairs(nside: int, nest: bool, reordered: bool) -> _Pairs:
    pairs = _pairs(_sample(healpix.count(nside)), nside, nest)
    *numbers, unusual = pairs
    if not reordered:
        return pairs
    return _Pairs._make([*(healpix.ring_to_nest(nside, own) for own in numbers), unusual])


def _neighbours(numbers: Array, nside: int, nest: bool) -> Array:
    """Give ``[pixel, 8]`` in either ordering, with the pixel itself where it lacks a neighbour."""
    nested = numbers if nest else healpix.ring_to_nest(nside, numbers)
    near = healpix.neighbours(nside, nested)
    near = np.where(near < 0, nested[:, None], near)
    return near if nest else healpix.nest_to_ring(nside, near)


def _pairs(sample: Array, nside: int, nest: bool) -> _Pairs:
    # Most NESTED neighbours have close numbers, and so are near on a ring too. Move to the edge of a block,
    # across which they are not: to doubt RING, by several rings, or a map of latitude alone would be doubted.
    side = 2 ** ((nside.bit_length() - 1) // 2) if nest else min(2 ** (nside.bit_length() // 2 + 2), nside)
    firsts = np.unique(sample | (_X_BITS & (side**2 - 1)))
    seconds = _neighbours(firsts, nside, not nest)[:, _NORTH_EAST]
    anchors = np.r_[firsts, seconds]  # both ends, so that a quiet region gives no advantage
    other = np.r_[seconds, firsts]
    offsets = np.tile(abs(seconds - firsts), 2)
    distinct, counts = np.unique(offsets, return_counts=True)
    return _Pairs(
        anchors,
        other=other,
        stated=_neighbours(anchors, nside, nest)[:, _NORTH_EAST],
        following=anchors ^ 1,
        distant=np.random.default_rng(0).permutation(anchors),
        before_anchors=(anchors - 1) % healpix.count(nside),
        before_other=(other - 1) % healpix.count(nside),
        unusual=abs(offsets - distinct[counts.argmax()]) > 2,
    )


def _evidence(value_at: Callable[[Array], Array], pairs: _Pairs, nest: bool) -> float:
    own = value_at(pairs.anchors)

    def step(partners: Array, start: Array = own) -> Array:
        return np.fmin(abs(value_at(partners) - start), np.inf)  # a missing pixel is unlike any other

    other = step(pairs.other)
    evidence = _Contest.of(other, step(pairs.stated)).significance
    if not evidence:
        return 0
    following, distant = step(pairs.following), step(pairs.distant)
    if _Contest.of(following, other).lead > _BLOCKS_LEAD:
        return 0  # constant NESTED blocks and bands of latitude in RING are the same arrays
    # A pattern that repeats with the pixel number may be in step with the usual offset of a pair. It is
    # not so where rings have other lengths, and it stays so for a pair that is moved off its block's edge.
    if nest:
        control = _Contest.of(other[pairs.unusual], distant[pairs.unusual])
    else:
        control = _Contest.of(other, step(pairs.before_other, value_at(pairs.before_anchors)))
    if control.wins + control.losses > _FEW and control.significance < LIKELY:
        return 0
    # Checkerboards and combs have neighbours that are less alike than distant pixels.
    rivals = (other, distant), (following, distant)
    return min(evidence, *(_Contest.of(*steps).significance for steps in rivals))


class _Contest(NamedTuple):
    """How often one kind of step is smaller than another, and how often larger."""

    wins: int
    losses: int

    @classmethod
    def of(cls, steps: Array, rivals: Array) -> "_Contest":
        return cls(int(np.count_nonzero(steps < rivals)), int(np.count_nonzero(steps > rivals)))

    @property
    def lead(self) -> float:
        return (self.wins - self.losses) / max(self.wins + self.losses, 1)

    @property
    def significance(self) -> float:
        """The lead in standard deviations, or zero if it is slight."""
        return self.lead * math.sqrt(self.wins + self.losses) if self.lead > _LEAST_LEAD else 0


def _falls_apart(value_at: Callable[[Array], Array], sample: Array, nside: int, nest: bool) -> bool:
    """Tell a footprint that is a solid patch in the other ordering, and mere threads in the stated one.

    In a patch nearly every pixel has its four neighbours, and on a thread at most two of them.
    """
    seen = sample[~np.isnan(value_at(sample))][:_LEAST_SAMPLE]
    if len(seen) < _LEAST_SAMPLE // 4:
        return False
    stated, other = (~np.isnan(value_at(_neighbours(seen, nside, own)[:, ::2])) for own in (nest, not nest))
    return bool(stated.mean() < 0.5 and other.mean() > 0.9)
