"""The axes of each statistic, and the order of the pairs and triples of scales."""

import functools

import numpy as np

from skyscat.arrays import Array

STATISTICS = {
    "S0": ("moment",),
    "S1": ("j", "l"),
    "S2": ("j", "l"),
    "S3": ("pair", "l2", "l3"),
    "S3P": ("pair", "l2", "l3"),
    "S4": ("triple", "l2", "l1", "l3"),
}
DIAGNOSTICS = ("sky_fraction", "effective_pixels")
MOMENTS = ("mean", "error")


@functools.cache
def pairs(scales: int) -> Array:
    """Give ``[pair, 2]``: the scales (j3, j2) of each row of S3, with j2 <= j3."""
    return _listed([(j3, j2) for j3 in range(scales) for j2 in range(j3 + 1)])


@functools.cache
def triples(scales: int) -> Array:
    """Give ``[triple, 3]``: the scales (j3, j2, j1) of each row of S4, with j1 <= j2 <= j3."""
    return _listed([(j3, j2, j1) for j3, j2 in pairs(scales) for j1 in range(j2 + 1)])


def pair_row(j3: Array, j2: Array) -> Array:
    """Give the position of two scales among the `pairs`."""
    return j3 * (j3 + 1) // 2 + j2


def triple_row(j3: Array, j2: Array, j1: Array) -> Array:
    """Give the position of three scales among the `triples`."""
    return j3 * (j3 + 1) * (j3 + 2) // 6 + pair_row(j2, j1)


def scales_of(name: str, scales: int) -> Array:
    """Give ``[row, scale]``: the scales of each row of a statistic from S1 on, from coarsest to finest."""
    if name.startswith("S4"):
        return triples(scales)
    return pairs(scales) if name.startswith("S3") else np.arange(scales)[:, None]


def _listed(rows: list[tuple[int, ...]]) -> Array:
    table = np.array(rows)
    table.flags.writeable = False
    return table


def own_axes(name: str, compression: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """Name the axes of a statistic or a diagnostic, after those of the batch and the cells.

    Compression drops the first orientation; the others, such as dl3, become offsets from it.
    """
    if name == "own_power":
        return ("field", "j", "l")
    if name == "patches":
        return ()
    scale, *angles = STATISTICS.get(name, ("j",))
    if not (compression and angles):
        return (scale, *angles)
    return (scale, *(f"d{angle}" for angle in angles[1:]), *(() if compression == "iso" else ("harmonic",)))
