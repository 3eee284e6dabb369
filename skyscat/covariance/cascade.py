"""The scattering cascade, for any geometry.

At scale j, channel 0 holds the field x and channel ``1 + i L + l`` holds M[i, l] = |x * psi_il|
for each i <= j, all at that scale's resolution. For each orientation of the next wavelet, S2, S3
and S4 are then entries of one Gram matrix of the filtered channels.
"""

import functools
from typing import NamedTuple

import numpy as np

from skyscat._typing import Array
from skyscat.covariance.masking import Coverage, bridge
from skyscat.kernels.averages import average
from skyscat.kernels.packing import pack
from skyscat.kernels.tables import Level, empty_fields
from skyscat.kernels.wavelets import weighted_sums, write_moduli

_FIELD = range(1)


class Statistics(NamedTuple):
    """What an engine computes for standardised fields. Each array starts ``[map, scale(s)]``."""

    S1: Array
    S2: Array
    S3: Array
    S4: Array
    sky_fraction: Array
    effective_pixels: Array


def scatter(
    values: Array,
    offset: Array,
    gain: Array,
    slots: Array,
    levels: list[Level],
    coverage: list[Coverage],
) -> Statistics:
    """Compute the statistics of ``(values - offset) gain``, for values ``[map, pixel]``."""
    maps, orientations, dtype = len(values), len(levels[0].turns), levels[0].turns.dtype
    fields = empty_fields(maps, levels[0].rows, 1 + orientations, dtype)
    pack(values, slots, offset, gain, coverage[0].field, fields)
    scales = []
    for j, (level, cover) in enumerate(zip(levels, coverage, strict=True)):
        moduli = range(1, fields.shape[2])
        bridge(fields, _FIELD, cover.field, level)
        write_moduli(fields, level)
        bridge(fields, moduli, cover.moduli, level)
        scales.append(weighted_sums(fields, cover.weight, level))
        if level.down is not None and j + 1 < len(levels):
            coarse = empty_fields(maps, levels[j + 1].rows, moduli.stop + orientations, dtype)
            average(fields, _FIELD, cover.field, level.down, coarse)
            average(fields, moduli, cover.moduli, level.down, coarse)
            fields = coarse
    return _means(scales, levels)


def _means(scales: list[tuple[Array, Array]], levels: list[Level]) -> Statistics:
    """Turn each scale's sums into its statistics, NaN where there is no sky."""
    sums = np.stack([sums for _, sums in scales], axis=1)
    area, squares = sums[..., -2], sums[..., -1]
    norm = 1 / np.where(area > 0, area, np.nan)
    grams = [gram.reshape(len(gram), -1) * norm[:, j, None] for j, (gram, _) in enumerate(scales)]
    entries = np.concatenate(grams, axis=1)
    second, third, fourth = (
        entries.take(index, axis=1) for index in _entries(len(levels[0].turns), len(levels))
    )
    power = second.real.sum(axis=-1) * area
    return Statistics(
        S1=sums[..., :-2] * norm[..., None],
        S2=second.real,
        S3=third,
        S4=fourth,
        sky_fraction=area / [level.pixels for level in levels],
        effective_pixels=np.divide(power**2, squares, np.zeros_like(area), where=squares > 0),
    )


@functools.lru_cache(maxsize=16)
def _entries(orientations: int, scales: int) -> tuple[Array, ...]:
    """Locate S2, S3 and S4 in the Gram matrices ``[l3, a, b]`` of all scales, laid end to end."""
    parts, start = [], 0
    for j3 in range(scales):
        channel = 1 + np.arange((j3 + 1) * orientations).reshape(-1, orientations)
        side = channel.size + 1
        position = start + np.arange(orientations * side**2).reshape(-1, side, side)
        position = np.moveaxis(position, 0, -1)
        j2, j1 = np.tril_indices(j3 + 1)
        fourth = position[channel[j1][:, None, :], channel[j2][:, :, None]]
        parts.append((position[:1, 0], position[0, channel], fourth))
        start += position.size
    return tuple(np.concatenate(part) for part in zip(*parts, strict=True))
