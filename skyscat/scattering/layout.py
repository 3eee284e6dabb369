"""Which products of channels the coefficients are, and where their sums are kept.

At scale j3, the first channels hold the fields. The next hold the moduli M[j, l] of each field in
turn, for j = 0, then for j = 1, up to j3. A *pair* is two of the fields, or one field twice. Each
pair has a vector of sums, and the cascade gives those vectors end to end.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.axes import pairs, triples
from skyscat.scattering.kernels.products import EXTRAS, Products, products_of

Pairs = tuple[tuple[int, int], ...]


class Layout(NamedTuple):
    """One pair's vector of sums, in which each statistic is a contiguous run.

    Attributes
    ----------
    parts
        The run and the shape of each statistic. Those of products hold complex numbers.
    entries
        For each statistic, the scale j3 at which each entry of its first axis is summed.
    scale_of
        The scale j3 at which each element is summed.

    """

    parts: dict[str, tuple[slice, tuple[int, ...]]]
    entries: dict[str, Array]
    scale_of: Array

    @property
    def size(self) -> int:
        """The length of the vector."""
        return len(self.scale_of)

    def extras(self, sums: Array) -> list[Array]:
        """View ``[..., scale]``: the sums of the weight w, of w P for the power P, and of (w P)^2."""
        start = self.parts["extras"][0].start
        return [sums[..., start + i :: EXTRAS] for i in range(EXTRAS)]

    def view(self, sums: Array, name: str) -> Array:
        """View one statistic in ``[..., element]``."""
        run, shape = self.parts[name]
        part = sums[..., run] if name in ("S1", "extras") else sums[..., run].view(complex)
        return part.reshape(sums.shape[:-1] + shape)


def _products(orientations: int, scales: int, fields: int, x: int, y: int) -> dict[str, Array]:
    """Write S2 to S4 as ``mean(a conj(b))``, where a and b are channels filtered by psi_l3 at scale j3.

    Gives ``[(j3, a, b, l3), *axes of the statistic]``, for the pair of x and y among the `fields`.
    """

    def W(field: int) -> Array:  # noqa: N802
        return np.array(field)

    def V(field: int, j: Array, l: Array) -> Array:  # noqa: N802
        return fields + (j * fields + field) * orientations + l

    def mean(a: Array, b: Array, j3: Array) -> Array:
        return np.stack(np.broadcast_arrays(j3, a, b, l3))

    l3 = np.arange(orientations)

    j3 = np.arange(scales)[:, None]
    products = {"S2": mean(W(x), W(y), j3)}

    if x != y:  # each field's own power, on the sky that the two share
        products |= {"S2X": mean(W(x), W(x), j3), "S2Y": mean(W(y), W(y), j3)}

    j3, j2 = pairs(scales).T[..., None, None]
    l2 = l3[:, None]
    products["S3"] = mean(W(x), V(y, j2, l2), j3)
    if x != y:
        products["S3P"] = mean(W(y), V(x, j2, l2), j3)

    j3, j2, j1 = triples(scales).T[..., None, None, None]
    l2, l1 = l3[:, None, None], l3[:, None]
    products["S4"] = mean(V(x, j1, l1), V(y, j2, l2), j3)
    if x != y:
        products["S4P"] = mean(V(y, j1, l1), V(x, j2, l2), j3)
    return products


@functools.lru_cache(maxsize=32)
def layout_of(orientations: int, scales: int, crossed: bool) -> Layout:
    """Lay out the sums of one field, or of a cross. S1, the mean of ``|W|``, comes with those of S2."""
    products = _products(orientations, scales, 1 + crossed, 0, int(crossed))
    j3 = np.concatenate([terms[0].ravel() for terms in products.values()])
    j = np.arange(scales)
    scale_of = np.concatenate([j3.repeat(2), j.repeat(orientations), j.repeat(EXTRAS)])

    shapes = {name: terms.shape[1:] for name, terms in products.items()}
    shapes |= {"S1": (scales, orientations), "extras": (scales, EXTRAS)}
    parts, start = {}, 0
    for name, shape in shapes.items():
        stop = start + math.prod(shape) * (2 if name in products else 1)
        parts[name] = slice(start, stop), shape
        start = stop

    entries = {name: terms[0].reshape(len(terms[0]), -1)[:, 0] for name, terms in products.items()}
    return Layout(parts, entries | {"S1": j}, scale_of)


@functools.lru_cache(maxsize=32)
def wanted_products(orientations: int, scales: int, fields: int, pairs: Pairs) -> list[Products]:
    """Give, for each scale, what the kernel must sum for the `pairs`, and where each sum belongs."""
    layouts = [layout_of(orientations, scales, x != y) for x, y in pairs]
    statistics = [terms for x, y in pairs for terms in _products(orientations, scales, fields, x, y).values()]
    j3, a, b, l3 = np.concatenate([terms.reshape(4, -1) for terms in statistics], axis=1)
    scale_of = np.concatenate([layout.scale_of for layout in layouts])
    # The kernel gives the products of all pairs first, then each pair's S1 and extras.
    follows = np.concatenate([np.arange(each.size) >= each.parts["S1"][0].start for each in layouts])
    order = np.argsort(follows, kind="stable")
    wanted = []
    for scale in range(scales):
        here = j3 == scale
        position = order[scale_of[order] == scale]
        wanted.append(products_of(np.array(pairs), l3[here], a[here], b[here], position))
    return wanted
