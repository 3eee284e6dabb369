"""Transposed stencils, which add to their taps, and an order in which threads may do so."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from skyscat._typing import Array
from skyscat.kernels.lanes import LANES, WIDE_REGISTERS, load_part, part_lanes, split, spread_part, store
from skyscat.kernels.runtime import helper, kernel, run
from skyscat.kernels.tables import OUTPUTS, Stencil

_LEAST_ENTRIES = 768  # that are worth four spans
_MOST_SPANS = 64


def sweep(function: Callable[..., None], stencil: Stencil, *args: Any, work: int) -> None:
    """Run ``function(counter, spans, stencil, *args)`` on spans ``[span, 2]`` of the entries.

    Spans that run together share no tap, and their order does not depend on the threads.
    """
    entries = len(stencil.rows)
    count = min(4 * (entries // _LEAST_ENTRIES), _MOST_SPANS) or 1
    spans = np.array(list(itertools.pairwise(np.arange(count + 1) * entries // count)))
    rounds = _rounds(stencil, spans) if count > 1 else np.zeros(1, int)
    for turn in range(rounds.max() + 1):
        chosen = spans[rounds == turn]
        run(function, chosen, stencil, *args, work=work * len(chosen) // count)


@kernel
def _rounds(stencil: Stencil, spans: Array) -> Array:
    """Give each span the first round in which no other touches its range of rows."""
    _, kinds, shifts, _, taps, _ = stencil
    low, high = np.full(len(spans), 2**40), np.zeros(len(spans), np.int64)
    rounds, least, most = np.zeros(len(spans), np.int64), np.int64(0), np.int64(0)
    for span in range(len(spans)):
        for entry in range(spans[span, 0], spans[span, 1]):
            if entry == 0 or kinds[entry] != kinds[entry - 1]:
                least, most = np.int64(taps[kinds[entry]].min()), np.int64(taps[kinds[entry]].max())
            low[span], high[span] = (
                min(low[span], least + shifts[entry]),
                max(high[span], most + shifts[entry]),
            )
        other = 0
        while other < span:
            clash = rounds[other] == rounds[span] and low[other] <= high[span] and low[span] <= high[other]
            rounds[span] += clash
            other = 0 if clash else other + 1
    return rounds


def _spreader(width: int) -> Callable[..., None]:
    """Compile the transposed convolution of `width` channels, whose values stay in registers."""

    @helper
    def spread_back(
        tile: Array, channel: int, wavelet: Stencil, entries: Array, count: int, field: Array
    ) -> None:
        _, kinds, shifts, length, taps, weights = wavelet
        for i in range(count):
            entry = entries[np.uint64(i)]
            kind, shift = kinds[entry], shifts[entry]
            for output in range(0, weights.shape[2], OUTPUTS):
                for lane in range(0, LANES, part_lanes(field)):
                    a = load_part(tile, (i, output, channel, lane), width)
                    b = load_part(tile, (i, output + 1, channel, lane), width)
                    c = load_part(tile, (i, output + 2, channel, lane), width)
                    d = load_part(tile, (i, output + 3, channel, lane), width)
                    for tap in range(np.uint64(length[kind])):
                        p, q, r, s = split(spread_part(weights, (kind, tap, output), OUTPUTS), OUTPUTS)
                        place = taps[kind, tap] + shift, channel, lane
                        store(field, place, load_part(field, place, width) + (p * a + q * b + r * c + s * d))

    return spread_back


_MOST = 4 if WIDE_REGISTERS else 2
_spread_most, _spread_one = _spreader(_MOST), _spreader(1)


@helper
def convolve_back(
    tile: Array, channels: int, wavelet: Stencil, entries: Array, count: int, field: Array
) -> None:
    """Add to `field` the transpose of `convolve`, applied to `tile`."""
    for channel in range(channels % _MOST):
        _spread_one(tile, channel, wavelet, entries, count, field)
    for channel in range(channels % _MOST, channels, _MOST):
        _spread_most(tile, channel, wavelet, entries, count, field)
