"""The order of the pairs and triples of scales."""

import functools

import numpy as np

from skyscat._typing import Array


@functools.cache
def pairs(scales: int) -> Array:
    """Give ``[pair, 2]``: the scales (j3, j2) of each row of S3, with j2 <= j3."""
    return _listed([(j3, j2) for j3 in range(scales) for j2 in range(j3 + 1)])


@functools.cache
def triples(scales: int) -> Array:
    """Give ``[triple, 3]``: the scales (j3, j2, j1) of each row of S4, with j1 <= j2 <= j3."""
    return _listed([(j3, j2, j1) for j3, j2 in pairs(scales) for j1 in range(j2 + 1)])


def _listed(rows: list[tuple[int, ...]]) -> Array:
    table = np.array(rows)
    table.flags.writeable = False
    return table
