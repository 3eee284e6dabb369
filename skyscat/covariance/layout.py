"""Which products of channels the coefficients are, and where their sums are kept.

At scale j3, the first channels hold the field x, or the fields x and y. The next hold the
moduli M[j, l] of each field in turn, for j = 0, then for j = 1, up to j3.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.covariance.axes import pairs, triples
from skyscat.kernels.products import EXTRAS, Products, products_of


class Layout(NamedTuple):
    """A vector of sums, in which each statistic is a contiguous run.

    Attributes
    ----------
    parts
        The run and the shape of each statistic. Those of products hold complex numbers.
    runs
        For each statistic, the part of its run that each scale j3 sums.
    products
        For each scale, what the kernel must sum.
    scale_of
        The scale j3 at which each element is summed.

    """

    parts: dict[str, tuple[slice, tuple[int, ...]]]
    runs: dict[str, list[slice]]
    products: list[Products]
    scale_of: Array

    def view(self, sums: Array, name: str) -> Array:
        """View one statistic in ``[..., element]``."""
        run, shape = self.parts[name]
        part = sums[..., run] if name in ("S1", "extras") else sums[..., run].view(complex)
        return part.reshape(*sums.shape[:-1], *shape)


def _products(orientations: int, scales: int, fields: int) -> dict[str, Array]:
    """Write S2 to S4 as ``mean(a conj(b))``, where a and b are channels filtered by psi_l3 at scale j3.

    Gives ``[(j3, a, b, l3), *axes of the statistic]``. For one field, y is x.
    """
    x, y = 0, fields - 1

    def W(field: int) -> Array:  # noqa: N802
        return np.array(field)

    def V(field: int, j: Array, l: Array) -> Array:  # noqa: N802
        return fields + (j * fields + field) * orientations + l

    def mean(a: Array, b: Array, j3: Array) -> Array:
        return np.stack(np.broadcast_arrays(j3, a, b, l3))

    l3 = np.arange(orientations)

    j3 = np.arange(scales)[:, None]
    products = {"S2": mean(W(x), W(y), j3)}

    j3, j2 = pairs(scales).T[..., None, None]
    l2 = l3[:, None]
    products["S3"] = mean(W(x), V(y, j2, l2), j3)
    if fields > 1:
        products["S3P"] = mean(W(y), V(x, j2, l2), j3)

    j3, j2, j1 = triples(scales).T[..., None, None, None]
    l2, l1 = l3[:, None, None], l3[:, None]
    products["S4"] = mean(V(x, j1, l1), V(y, j2, l2), j3)
    return products


@functools.lru_cache(maxsize=32)
def layout_of(orientations: int, scales: int, fields: int) -> Layout:
    """Lay out the sums of one field, or of two. S1, the mean of ``|W|``, comes with those of S2."""
    products = _products(orientations, scales, fields)
    j3, a, b, l3 = np.concatenate([terms.reshape(4, -1) for terms in products.values()], axis=1)
    j = np.arange(scales)
    scale_of = np.concatenate([j3.repeat(2), j.repeat(orientations), j.repeat(EXTRAS)])

    shapes = {name: terms.shape[1:] for name, terms in products.items()}
    shapes |= {"S1": (scales, orientations), "extras": (scales, EXTRAS)}
    parts, start = {}, 0
    for name, shape in shapes.items():
        stop = start + math.prod(shape) * (2 if name in products else 1)
        parts[name] = slice(start, stop), shape
        start = stop

    runs = {}
    for name in (*products, "S1"):
        run = parts[name][0]
        edges = (run.start + np.searchsorted(scale_of[run], range(scales + 1))).tolist()
        runs[name] = [slice(*ends) for ends in itertools.pairwise(edges)]

    wanted = [
        products_of(
            fields, l3[j3 == scale], a[j3 == scale], b[j3 == scale], np.flatnonzero(scale_of == scale)
        )
        for scale in j
    ]
    return Layout(parts, runs, wanted, scale_of)
