"""Edges and holes, for transforms that want a whole periodic box.

Holes are filled smoothly from their surroundings, and a field that is not periodic is continued
into a larger box. So no step is left to give false power. What was made up is then kept out of the
averages: at each scale, a pixel's weight falls steeply with the share of its neighbourhood that is
missing.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache
from ducc0 import fft

from skyscat.arrays import Array, Shape, cast, is_tensor, like, linear, namespace
from skyscat.baselines.fourier import fast_size, padded, threads_for
from skyscat.work.digests import digest

# These settings are choices, not derived. `benchmarks/measured baselines` gives the errors that they leave.
_STEEPNESS = 16  # the power of a neighbourhood's share: the weight is one half at 1.7 widths from an edge
_MEASURABLE_SHARE = 0.2  # of some pixel's neighbourhood that a mask must leave, for a scale to be measured
_SWEEPS = 8  # of relaxation on each grid, when holes are filled
_DEEPEST_DENT = 1.5  # that a hole leaves in a map of moduli, over that map's mean

MARGIN_WEIGHT = 1e-9  # in a window: above zero, so filters read a pixel, but too little to count in a mean
_MARGIN = 3  # widths of a filter between opposite edges, where its Gaussian has fallen to 1%
_DAMPING = 0.8  # of Jacobi's relaxation: the weight that best smooths a plane's shortest waves
_KEPT_PIXELS = 2**22  # of the supports that `support_of` keeps: 16 MB for each scale's `Averaging`


class Averaging(NamedTuple):
    """How to average at one scale.

    Attributes
    ----------
    weights
        They sum to one, and are padded to whole vectors. None if equal, and NaN if too little is left.
    coverage
        Their sum before that scaling, as a share of the field.

    """

    weights: Array | None
    coverage: float


class Support:
    """Where a field is known: its shape, its weights (None if all are one), and whether it wraps.

    Weights that are a window only say where means are taken: filters read every present pixel alike.
    """

    def __init__(self, shape: Shape, weights: Array | None, periodic: bool, is_window: bool = False) -> None:
        self.shape, self.weights, self.periodic, self.is_window = shape, weights, periodic, is_window
        self.whole = periodic and weights is None
        self._known: dict[Hashable, Any] = {}

    @functools.cached_property
    def present(self) -> Array | None:
        """The pixels that have a weight, or None if all do."""
        return None if self.weights is None or self.weights.all() else self.weights > 0

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Compute what depends on the support alone, once for all the fields that share it."""
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def dense_weights(self) -> Array:
        """Give the weights, even if all are one."""
        return np.ones(self.shape) if self.weights is None else self.weights

    def filter_weights(self) -> Array:
        """Give the weights, up to one, of the pixels under a filter that is an average."""
        weights = self.dense_weights()
        return (weights > 0).astype(float) if self.is_window else weights / weights.max()

    def box(self, width: float) -> Shape:
        """Give the periodic box for filters up to `width`."""
        if self.periodic:
            return self.shape
        return tuple(fast_size(n + min(math.ceil(_MARGIN * width), n // 2)) for n in self.shape)

    def completed(self, fields: Array, box: Shape) -> Array:
        """Give float32 ``[field, *box]``, without holes or edges."""
        if self.present is not None:
            fields = _filled(fields, self.present, self.periodic)
        return _continued(cast(fields, "float32"), box)

    def averaging(self, box: Shape, grid: Shape, width: float) -> Averaging:
        """Give the weights, on a `grid` that spans the `box`, for a filter of that `width`."""
        if self.whole:
            return Averaging(None, 1.0)
        return self.once(("averaging", box, grid, width), lambda: self._averaging(box, grid, width))

    def _averaging(self, box: Shape, grid: Shape, width: float) -> Averaging:
        sides = zip(self.shape, box, grid, strict=True)
        inside = [_blurred(np.ones(n), (b,), (g,), width) for n, b, g in sides]
        result = np.zeros((*grid[:-1], padded(grid[-1])), np.float32)
        if self.weights is None:
            weights = functools.reduce(np.multiply.outer, [share**_STEEPNESS for share in inside])
        else:
            weights = _blurred(self.weights > 0, box, grid, width)
            if weights.max() < _MEASURABLE_SHARE * math.prod(share.max() for share in inside):
                return Averaging(result + np.nan, 0.0)
            weights **= _STEEPNESS - 1
            weights *= _blurred(self.weights, box, grid, width)
        weights /= (mean := weights.mean()) * weights.size
        result[..., : grid[-1]] = np.where(weights > 1e-20, weights, 0)  # subnormal numbers are slow
        return Averaging(result, min(mean * math.prod(box) / math.prod(self.shape), 1.0))

    def mend(self, moduli: Array, means: Array, box: Shape, width: float) -> None:
        """Level the dents that holes leave in `moduli`, which a second wavelet would take for structure.

        The pattern of the holes is fitted to each map and removed. A dent is at most about as deep
        as the map's mean, which keeps a few small holes from matching real structure by chance.
        """
        if (present := self.present) is None:
            return
        grid = moduli.shape[1:]

        def pattern() -> Array:
            holes = _blurred(_continued((~present[None]).astype(np.float32), box)[0], box, grid, width)
            return (holes - holes.mean()).astype(np.float32)

        holes = self.once(("holes", box, grid, width), pattern)
        if norm := np.square(holes).sum(dtype=float):
            depths = -np.array([(modulus * holes).sum(dtype=float) for modulus in moduli]) / norm
            for modulus, depth in zip(moduli, depths.clip(0, _DEEPEST_DENT * means.ravel()), strict=True):
                modulus += float(depth) * holes


_kept: LRUCache[str, Support] = LRUCache(_KEPT_PIXELS, lambda support: math.prod(support.shape))


def support_of(shape: Shape, periodic: bool, is_window: bool, weights: Array | None) -> Support:
    """Give a field's support. That of a small field with no mask, or with a window, is kept for the next."""
    support = Support(shape, weights, periodic, is_window)
    if (weights is None or is_window) and math.prod(shape) <= _KEPT_PIXELS:
        return _kept.setdefault(digest(shape, periodic, weights), support)
    return support


def _blurred(values: Array, box: Shape, grid: Shape, width: float) -> Array:
    """Put values from 0 to 1 in an empty `box`, smooth by a Gaussian, and sample on `grid`."""
    full = np.zeros(box)
    full[tuple(map(slice, values.shape))] = values
    modes = [np.fft.fftfreq(n, 1 / n).round().astype(int) for n in grid[:-1]] + [np.arange(grid[-1] // 2 + 1)]
    spectrum = fft.r2c(full, inorm=2, nthreads=threads_for(full))[np.ix_(*modes)]
    for k, n in zip(np.ix_(*modes), box, strict=True):
        spectrum *= np.exp(-2 * (np.pi * width * k / n) ** 2)
    return np.asarray(
        fft.c2r(spectrum, lastsize=grid[-1], forward=False, nthreads=threads_for(spectrum)).clip(0, 1)
    )


def _continued(fields: Array, box: Shape) -> Array:
    """Lengthen each axis after the first, fading from the mirror image of its end to that of its start."""
    xp = namespace(fields)
    for axis, size in enumerate(box, 1):
        if gap := size - fields.shape[axis]:
            along = xp.moveaxis(fields, axis, -1)
            steps = np.arange(gap).clip(max=along.shape[-1] - 1)
            fade = like(np.sin(np.pi / 2 * (np.arange(gap, dtype=np.float32) + 0.5) / gap) ** 2, fields)
            bridge = (1 - fade) * along[..., -1 - steps] + fade * along[..., steps[::-1].copy()]
            fields = xp.concatenate([fields, xp.moveaxis(bridge, -1, axis)], axis)
    return fields


def _halved(values: Array) -> Array:
    """Sum blocks of two along every axis after the first."""
    for axis, size in enumerate(values.shape[1:], 1):
        starts = np.arange(0, size, 2)
        sums = functools.partial(np.add.reduceat, indices=starts, axis=axis)
        values = linear(values, sums, functools.partial(np.take, indices=np.arange(size) // 2, axis=axis))
    return values


def _columns(table: Array, places: Array) -> Array:
    return table[:, places] if is_tensor(table) else table.take(places, axis=1)  # which is quicker


def _filled(fields: Array, present: Array, periodic: bool) -> Array:
    """Fill holes with nearly harmonic values: those of a coarser grid, relaxed towards their neighbours."""
    if present.all():
        return fields
    fields = namespace(fields).where(like(present, fields), fields, 0)
    (counts,) = _halved(present[None].astype(np.float32))
    coarse = _filled(_halved(fields) / like(counts.clip(1), fields), counts > 0, periodic)
    holes = np.nonzero(~present)
    mode: Any = "wrap" if periodic else "clip"
    neighbours = np.array(
        [
            np.ravel_multi_index((*holes[:axis], holes[axis] + step, *holes[axis + 1 :]), present.shape, mode)
            for axis in range(present.ndim)
            for step in (-1, 1)
        ]
    )
    flat, own = fields.reshape(len(fields), -1), np.flatnonzero(~present)
    parents = np.ravel_multi_index([index // 2 for index in holes], counts.shape)
    flat[:, own] = coarse.reshape(len(fields), -1)[:, parents]
    for _ in range(_SWEEPS):
        around = _columns(flat, neighbours).mean(axis=1)
        flat[:, own] = (1 - _DAMPING) * _columns(flat, own) + _DAMPING * around
    return flat.reshape(fields.shape)
