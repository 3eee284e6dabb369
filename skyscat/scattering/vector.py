"""The data vector: the coefficients that a likelihood can take, each of them once."""

import math
from abc import abstractmethod
from collections.abc import Collection
from typing import TYPE_CHECKING, Self

import numpy as np

from skyscat.arrays import Array, as_numpy, is_complex, namespace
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


class Covariances(Result):
    """What the coefficients of one field, and those of several channels, do alike."""

    if TYPE_CHECKING:  # fields of `Coefficients`, which an abstract property would give a default

        @property
        def settings(self) -> Settings: ...  # noqa: D102
        @property
        def compression(self) -> str | tuple[str, ...] | None: ...  # noqa: D102
        @property
        def normalization(self) -> str | None: ...  # noqa: D102

    @abstractmethod
    def iso_mean(self, repeat: bool = False) -> Self:
        """Average over the first orientation."""

    @property
    def wavelengths(self) -> Array:
        """The size of each scale: in degrees on the sphere, otherwise in pixels or samples."""
        return self.settings.wavelengths

    @property
    def multipoles(self) -> Array:
        """``[j]``: the multipole at which each scale's `window` peaks."""
        return self.settings.multipoles

    def vector(self, *, orders: Orders = None, scales: Scales = None) -> Array:
        """Give the data vector: real, finite, and with no entry that is constant or repeats another.

        It leaves out S0, and what any map of the batch lacks. So it depends on the mask, and lines
        up between results with the same one. Compress or normalise first, for a shorter vector.

        Parameters
        ----------
        orders
            Which of S1 to S4 to keep, such as ``(2, 3)``. Default: all.
        scales
            The first and the last scale that an entry may use. Default: all.

        Returns
        -------
        Array
            ``[*batch, n]``. Cells, channels and pairs follow each other along its last axis.

        Examples
        --------
        >>> c = skyscat.ScatCov(scales=3)(skyscat.simulate.lognormal_sky(16, seed=0)).iso_mean()
        >>> c.vector(orders=(1, 2), scales=(1, 2)).shape, c.vector_names(orders=2)
        ((4,), ['S2[j=0]', 'S2[j=1]', 'S2[j=2]'])

        """
        return self._entries_at(self._positions(orders, scales))

    def vector_names(self, *, orders: Orders = None, scales: Scales = None) -> list[str]:
        """Name the entries of `vector`, for the same `orders` and `scales`."""
        found, cells = [], self.settings.cell_numbers
        for pair, positions in self._positions(orders, scales).items():
            names = self.by_pair()[pair].feature_names()
            for cell, entry in zip(*np.divmod(positions, len(names)), strict=True):
                words = [pair_label(pair), f"cell {cells[cell]}" if self.settings.cells else "", names[entry]]
                found.append(": ".join(filter(None, words)))
        return found

    def covariance(self, *, orders: Orders = None, scales: Scales = None) -> Array:
        """Give the covariance of `vector` between the maps of a batch, or each map's own from its jackknife.

        Parameters
        ----------
        orders, scales
            As for `vector`. A jackknife that is given neither covers every entry of `flatten`.

        Returns
        -------
        Array
            ``[..., n, n]``. Without a jackknife, the first batch axis is the one that is used up.

        Examples
        --------
        >>> noise = np.random.default_rng(0).normal(size=(20, 768))
        >>> skyscat.ScatCov(nest=True, scales=2)(noise).iso_mean().covariance(orders=(1, 2)).shape
        (4, 4)

        """
        if self.resamples is not None and orders is None and scales is None:
            return _products(self.resamples.flatten() - self.flatten())
        positions = self._positions(orders, scales)
        estimates = as_numpy(self._entries_at(positions))
        if isinstance(resamples := self.resamples, Covariances):
            departures = resamples._entries_at(positions) - estimates
            if np.isnan(departures).any():
                raise InputError("the jackknife has no errors at the coarsest scales; choose finer `scales=`")
        elif estimates.ndim > 1 and len(estimates) > 1:
            departures = (estimates - estimates.mean(axis=0)) / math.sqrt(len(estimates) - 1)
        else:
            raise InputError("a covariance needs a batch of maps, or error estimates from `jackknife=True`")
        if (samples := len(departures)) <= (entries := estimates.shape[-1]):
            remark(f"a covariance of {entries} entries from {samples} samples is singular; {_SHORTEN}")
        return _products(departures)

    def _positions(self, orders: Orders, scales: Scales) -> dict[Pair, Array]:
        """Find the vector's entries in each pair's `flatten`, laid out with one cell after another."""
        if not isinstance(orders, Collection):
            orders = ORDERS.values() if orders is None else [orders]
        for order in orders:
            check_choice("each order", order, (1, 2, 3, 4))
        positions = {}
        for pair, part in self.by_pair().items():
            wanted = np.concatenate([_wanted(part, name, orders, scales).ravel() for name in part.statistics])
            values = as_numpy(part.flatten()).reshape(math.prod(self.batch_shape), -1, len(wanted))
            positions[pair] = np.flatnonzero(wanted & np.isfinite(values).all(axis=0))
        if not any(map(len, positions.values())):
            raise InputError(
                "no coefficient of those orders and scales was measured in every map of the batch"
            )
        return positions

    def _entries_at(self, positions: dict[Pair, Array]) -> Array:
        parts = self.by_pair().items()
        rows = [part.flatten().reshape(*self.batch_shape, -1)[..., positions[pair]] for pair, part in parts]
        return namespace(rows[0]).concatenate(rows, axis=-1)

    def _html_table(self) -> str:
        """Give a row for each scale, with its means over all other axes."""
        import pandas as pd

        columns = {"multipole": self.multipoles} if self.settings.nside else {}
        columns[f"wavelength ({self.settings.scale_unit})"] = self.wavelengths
        for pair, part in self.numpy().by_pair().items():
            means = part.iso_mean().arrays
            for name in ("S1", "S2", "sky_fraction"):
                rows = np.ma.masked_invalid(means[name].reshape(-1, self.settings.scales))
                columns[f"{pair_label(pair)} {name}".strip()] = rows.mean(axis=0).filled(np.nan)
        table = pd.DataFrame(columns).rename_axis(columns="j")
        return table.to_html(float_format="{:.4g}".format, na_rep="")


def _wanted(c: Covariances, name: str, orders: Collection[int], scales: Scales) -> Array:
    """Mark the entries of a statistic that belong in the vector, if they were measured."""
    kept = _informative(c, name) & (ORDERS.get(name) in orders)
    if name in ORDERS:
        kept[~_within(name, c.settings.scales, scales)] = False
    return kept


def _informative(c: Covariances, name: str) -> Array:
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


def _products(departures: Array) -> Array:
    """Give ``[..., n, n]``: the sums of the products of ``[sample, ..., n]``."""
    memory.require(8 * departures[0].size * departures.shape[-1], "the covariance", _SHORTEN)
    columns = np.moveaxis(departures, 0, -1)
    return np.asarray(columns @ columns.mT)
