"""The data vector: the coefficients that a likelihood can take, each of them once."""

import math
from collections.abc import Collection, Mapping
from typing import Protocol, Self

import numpy as np

from skyscat.arrays import Array, Shape, as_numpy, is_complex, namespace
from skyscat.errors import InputError, check_choice, check_count, remark
from skyscat.maps.pairs import Pair
from skyscat.results.result import Result, pair_label
from skyscat.scattering import axes
from skyscat.scattering.settings import Settings
from skyscat.work import memory

ORDERS = {"S1": 1, "S2": 2, "S3": 3, "S3P": 3, "S4": 4}
_SHORTEN = "compress with iso_mean(), or choose `orders=` and `scales=`"

Orders = int | Collection[int] | None
Scales = tuple[int, int] | None


class Scattering(Protocol):
    """What a data vector reads of the coefficients of one field, or of one pair."""

    @property
    def statistics(self) -> dict[str, Array]: ...  # noqa: D102
    @property
    def settings(self) -> Settings: ...  # noqa: D102
    @property
    def compression(self) -> str | tuple[str, ...] | None: ...  # noqa: D102
    @property
    def normalization(self) -> str | None: ...  # noqa: D102
    @property
    def batch_shape(self) -> Shape: ...  # noqa: D102
    @property
    def resamples(self) -> Self | None: ...  # noqa: D102
    def flatten(self) -> Array: ...  # noqa: D102
    def feature_names(self) -> list[str]: ...  # noqa: D102
    def iso_mean(self) -> Result: ...  # noqa: D102


Parts = Mapping[Pair, Scattering]


def _informative(c: Scattering, name: str) -> Array:
    """Mark the entries ``[row, orientations..., part]`` that neither repeat another nor are constant."""
    array, orientations = c.statistics[name], c.settings.orientations
    own_shape = array.shape[c.statistics["S0"].ndim - 1 :]
    kept = np.ones((*own_shape, 2 if is_complex(array) else 1), bool)
    imaginary = np.arange(kept.shape[-1]) == 1
    one_field = "S3P" not in c.statistics
    if c.settings.geometry == "2d" and orientations == 1:  # that wavelet is real
        kept &= ~imaginary
    if name == "S2" and one_field and c.normalization == "self":
        kept[:] = False
    if name == "S4" and one_field:
        # Two moduli of one scale give conjugate entries when they change places.
        _, j2, j1 = axes.triples(c.settings.scales).T
        first, second = np.indices((orientations, orientations))
        if c.compression:
            own = first * orientations + second
            swapped = -first % orientations * orientations + (second - first) % orientations
        else:
            own, swapped = first, second
        spread = (..., *[None] * (kept.ndim - 3))
        kept[j1 == j2] &= (own < swapped)[spread] | ((own == swapped)[spread] & ~imaginary)
    if isinstance(c.compression, tuple) and name != "S0":  # the highest sine is zero at every orientation
        kept[..., np.equal(c.compression, f"sin{orientations / 2:g}"), :] = False
    return kept


def _within(name: str, count: int, scales: Scales) -> Array:
    """Mark the rows of a statistic all of whose scales lie in a range."""
    by_axis = {"j": np.arange(count)[:, None], "pair": axes.pairs(count), "triple": axes.triples(count)}
    used = by_axis[axes.STATISTICS[name][0]]
    if scales is None:
        return np.ones(len(used), bool)
    if np.shape(scales) != (2,):
        raise InputError(f"`scales=` must be the first and the last scale to keep, not {scales!r}")
    first = check_count("the first scale", scales[0], 0, count - 1)
    last = check_count("the last scale", scales[1], first, count - 1)
    return np.asarray(((first <= used) & (used <= last)).all(axis=1))


def _rows(c: Scattering) -> Array:
    """Give ``[*batch, n]``: `flatten`, with one cell after another."""
    return c.flatten().reshape(*c.batch_shape, -1)


def _entries(c: Scattering, orders: Collection[int], scales: Scales) -> Array:
    """Give the positions in `_rows` of the vector's entries."""
    marks = []
    for name in c.statistics:
        kept = _informative(c, name) & (ORDERS.get(name) in orders)
        if name in ORDERS:
            kept[~_within(name, c.settings.scales, scales)] = False
        marks.append(kept.ravel())
    chosen = np.concatenate(marks)
    values = as_numpy(_rows(c)).reshape(math.prod(c.batch_shape), -1, len(chosen))
    return np.flatnonzero(chosen & np.isfinite(values).all(axis=0))


def _positions(parts: Parts, orders: Orders, scales: Scales) -> list[Array]:
    if not isinstance(orders, Collection):
        orders = ORDERS.values() if orders is None else [orders]
    for order in orders:
        check_choice("each order", order, (1, 2, 3, 4))
    positions = [_entries(c, orders, scales) for c in parts.values()]
    if not any(map(len, positions)):
        raise InputError("no coefficient of those orders and scales was measured in every map of the batch")
    return positions


def vector(parts: Parts, orders: Orders, scales: Scales) -> Array:
    """Give ``[*batch, n]``: the data vector of each part, one after another."""
    pairs = zip(parts.values(), _positions(parts, orders, scales), strict=True)
    pieces = [_rows(c)[..., positions] for c, positions in pairs]
    return namespace(pieces[0]).concatenate(pieces, axis=-1)


def vector_names(parts: Parts, orders: Orders, scales: Scales) -> list[str]:
    """Name the entries of `vector`."""
    found = []
    for (pair, c), positions in zip(parts.items(), _positions(parts, orders, scales), strict=True):
        names = c.feature_names()
        numbers = c.settings.cell_numbers
        for cell, entry in zip(*np.divmod(positions, len(names)), strict=True):
            words = [pair_label(pair), f"cell {numbers[cell]}" if c.settings.cells else "", names[entry]]
            found.append(": ".join(filter(None, words)))
    return found


def covariance(parts: Parts, orders: Orders, scales: Scales) -> Array:
    """Give the covariance of `vector`: each map's own from a jackknife, or else that between maps."""
    estimates = as_numpy(vector(parts, orders, scales))
    entries = estimates.shape[-1]
    if all(c.resamples is not None for c in parts.values()):
        pairs = zip(parts.values(), _positions(parts, orders, scales), strict=True)
        resampled = [_rows(c.resamples)[..., positions] for c, positions in pairs if c.resamples]
        departures = np.concatenate(resampled, axis=-1) - estimates
        if np.isnan(departures).any():
            raise InputError("the jackknife has no errors at the coarsest scales; choose finer `scales=`")
    elif estimates.ndim > 1 and len(estimates) > 1:
        departures = (estimates - estimates.mean(axis=0)) / math.sqrt(len(estimates) - 1)
    else:
        raise InputError("a covariance needs a batch of maps, or error estimates from `jackknife=True`")
    if len(departures) <= entries:
        remark(f"a covariance of {entries} entries from {len(departures)} samples is singular; {_SHORTEN}")
    return products(departures)


def products(departures: Array) -> Array:
    """Give ``[..., n, n]``: the sums of the products of ``[sample, ..., n]``."""
    memory.require(8 * departures[0].size * departures.shape[-1], "the covariance", _SHORTEN)
    columns = np.moveaxis(departures, 0, -1)
    return np.asarray(columns @ columns.mT)
