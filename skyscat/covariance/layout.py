"""Which products of channels the coefficients are, and where their sums are kept.

At scale j3, the first channels hold the field x, or the fields x and y. The next hold the
moduli M[j, l] of each field in turn, for j = 0, then for j = 1, up to j3.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from skyscat._typing import Array
from skyscat.covariance.axes import pairs, triples
from skyscat.kernels.products import EXTRAS, Plan, plan


class Layout(NamedTuple):
    """A vector of sums, in which each statistic is a contiguous run.

    Attributes
    ----------
    parts
        The run and the shape of each statistic. Those of products hold complex numbers.
    runs
        For each statistic, the part of its run that each scale j3 sums.
    plans
        For each scale, what the kernel must sum.
    scale_of
        The scale j3 at which each element is summed.

    """

    parts: dict[str, tuple[slice, tuple[int, ...]]]
    runs: dict[str, list[slice]]
    plans: list[Plan]
    scale_of: Array

    def view(self, sums: Array, name: str) -> Array:
        """View one statistic in ``[..., element]``."""
        run, shape = self.parts[name]
        part = sums[..., run] if name in ("S1", "extras") else sums[..., run].view(complex)
        return part.reshape(*sums.shape[:-1], *shape)


@functools.lru_cache(maxsize=32)
def layout_of(orientations: int, scales: int, sides: int) -> Layout:
    """Lay out the sums of one field, or of two."""
    x, y, l = 0, sides - 1, np.arange(orientations)

    def moduli(side: int, j: Array) -> Array:
        return np.asarray(sides + (j[:, None] * sides + side) * orientations + l)

    # The scale j3 and the channels a and b of each product; l3 is the last axis of them all.
    (p3, p2), (t3, t2, t1), j = pairs(scales).T, triples(scales).T, np.arange(scales)
    products: dict[str, tuple[Any, ...]] = {
        "S2": (j[:, None], x, y),
        "S3": (p3[:, None, None], x, moduli(y, p2)[..., None]),
    }
    if sides > 1:
        products["S3P"] = (p3[:, None, None], y, moduli(x, p2)[..., None])
    first, second = moduli(x, t1)[:, None, :, None], moduli(y, t2)[..., None, None]
    products["S4"] = (t3[:, None, None, None], first, second)

    terms = {name: np.stack(np.broadcast_arrays(*term, l)) for name, term in products.items()}
    shapes = {name: term.shape[1:] for name, term in terms.items()}
    j3, a, b, l3 = np.concatenate([term.reshape(4, -1) for term in terms.values()], axis=1)
    scale_of = np.concatenate([j3.repeat(2), j.repeat(orientations), j.repeat(EXTRAS)])
    parts, start = {}, 0
    for name, shape in {**shapes, "S1": (scales, orientations), "extras": (scales, EXTRAS)}.items():
        stop = start + math.prod(shape) * (2 if name in shapes else 1)
        parts[name], start = (slice(start, stop), shape), stop
    plans = [
        plan(sides, l3[j3 == scale], a[j3 == scale], b[j3 == scale], np.flatnonzero(scale_of == scale))
        for scale in j
    ]
    runs = {}
    for name in (*shapes, "S1"):
        run = parts[name][0]
        edges = (run.start + np.searchsorted(scale_of[run], range(scales + 1))).tolist()
        runs[name] = [slice(*ends) for ends in itertools.pairwise(edges)]
    return Layout(parts, runs, plans, scale_of)
