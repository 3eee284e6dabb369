"""The data vector of any result, with its names and its covariance."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple, Self, TypedDict, Unpack

import numpy as np

from skyscat.arrays import Array, as_numpy, namespace
from skyscat.errors import InputError, check_choice, check_count, remark
from skyscat.maps.pairs import Pair, Wanted, chosen_pairs, pair_label
from skyscat.results.features import Windows, scales_beyond
from skyscat.results.labels import LabelledArrays
from skyscat.work import memory

ORDERS = {"S0": 0, "S1": 1, "S2": 2, "S3": 3, "S3P": 3, "S4": 4}


class Choices(TypedDict, total=False):
    """What `vector`, `vector_names` and `covariance` all take."""

    short: bool
    raw: bool
    lmax: float | None
    orders: int | Collection[int] | None
    scales: tuple[int, int] | None
    channels: Wanted


class Entries(NamedTuple):
    """What one statistic offers to a vector: its real `values`, ``[*batch, *places, entry]``.

    Each entry has a `finest` and a `coarsest` scale. It is `informative` unless it is constant or repeats
    others. The `names` are made on request, since there may be a million. If it is a count, one object adds
    its `quanta` to it.
    """

    statistic: str
    values: Array
    finest: Array
    coarsest: Array
    informative: Array
    names: Callable[[], list[str]]
    quanta: Array | float = 0.0


class DataVectors(LabelledArrays):
    """What a result gives to a likelihood."""

    if TYPE_CHECKING:

        @property
        def resamples(self) -> Self | None: ...  # noqa: D102

    @abstractmethod
    def by_pair(self) -> Mapping[Pair, "DataVectors"]:
        """Give the result of each pair of channels."""

    def vector(self, **choices: Unpack[Choices]) -> Array:
        """Give the data vector: real, finite, and with no entry that must be constant or repeat another.

        Of scattering covariances, it holds the logarithm of S2 and of the pixels' deviation, and all else
        divided by the power, so that its covariance changes little with the field. It leaves out what any
        map of the batch lacks. So it depends on the mask, and lines up between results with the same one.

        Parameters
        ----------
        **choices
            short
                Keep only the means over orientation of the couplings between neighbouring scales.
            raw
                Give the coefficients as they are, as for a difference of two results.
            lmax
                Leave out every scale that the power beyond this multipole can move.
            orders, scales
                Which of S0 to S4 to keep, such as ``(2, 3)``; and the first and the last scale.
            channels
                The channels and pairs to keep, as for `ScatCov`.

        Returns
        -------
        Array
            ``[*batch, n]``. Cells, channels and pairs follow each other along its last axis.

        Examples
        --------
        >>> c = skyscat.ScatCov(scales=3)(skyscat.simulate.lognormal_sky(16, seed=0))
        >>> c.vector(short=True, orders=(1, 2)).shape, c.vector_names(short=True, orders=2, lmax=30)
        ((6,), ['S2[j=1]', 'S2[j=2]'])

        """
        offered = self._offered(choices)
        return self._gathered(offered, self._kept(offered, choices))

    def vector_names(self, **choices: Unpack[Choices]) -> list[str]:
        """Name the entries of `vector`, for the same choices."""
        offered, names = self._offered(choices), []
        labels = {name: own.values for name, own in self.coordinates.items()}
        sizes = zip(self._place_axes, self._leading_shape[len(self.batch_shape) :], strict=True)
        along = [[f"{axis} {i}" for i in labels.get(axis, range(size))] for axis, size in sizes]
        places = list(itertools.product(*along))
        for pair, positions in self._kept(offered, choices).items():
            own = [name for entries in offered[pair] for name in entries.names()]
            for place, entry in zip(*np.divmod(positions, len(own)), strict=True):
                names.append(": ".join(filter(None, [pair_label(pair), *places[place], own[entry]])))
        return names

    def covariance(self, **choices: Unpack[Choices]) -> Array:
        """Give the covariance of `vector`, for the same choices: each map's own jackknife, or else a batch's.

        Returns
        -------
        Array
            ``[..., n, n]``. Without a jackknife, the first batch axis is the one that is used up. With one,
            scales that are too large for its regions have NaN.

        Examples
        --------
        >>> noise = np.random.default_rng(0).normal(size=(20, 768))
        >>> skyscat.ScatCov(nest=True, scales=2)(noise).iso_mean().covariance(orders=(1, 2)).shape
        (4, 4)

        """
        offered = self._offered(choices)
        kept = self._kept(offered, choices)
        estimates = as_numpy(self._gathered(offered, kept))
        if (resamples := self.resamples) is not None:
            departures = resamples._gathered(resamples._offered(choices), kept) - estimates
            if np.isnan(departures).any():
                remark("the jackknife has no errors at the coarsest scales, which are NaN; choose `scales=`")
        elif estimates.ndim > 1 and len(estimates) > 1:
            departures = (estimates - estimates.mean(axis=0)) / math.sqrt(len(estimates) - 1)
        else:
            raise InputError("a covariance needs a batch of maps, or error estimates from `jackknife=True`")
        # A count can be zero in all the maps, and not in the next. So each gets the variance of one object.
        counts = {
            pair: [one._replace(values=np.broadcast_to(one.quanta, one.values.shape)) for one in statistics]
            for pair, statistics in offered.items()
        }
        floors = self._gathered(counts, kept)[(0,) * len(self.batch_shape)] ** 2 / len(departures)
        advice = "choose `orders=`, `scales=` or `channels=`"
        advice += "" if choices.get("short") else ", or pass `short=True`"
        if (samples := len(departures)) <= (size := estimates.shape[-1]):
            remark(f"a covariance of {size} entries from {samples} samples is singular; {advice}")
        elif constant := np.count_nonzero(np.ptp(departures, axis=0) + floors == 0):
            remark(f"the covariance is singular, since {constant} entries are the same in all the maps")
        memory.require(8 * departures[0].size * size, "the covariance", advice)
        columns = np.moveaxis(departures, 0, -1)
        covariance = np.asarray(columns @ columns.mT)
        covariance[..., range(size), range(size)] += floors
        return covariance

    @abstractmethod
    def _entries(self, own: "list[Self]", *, short: bool, raw: bool) -> list[Entries]:
        """Give those of one pair. `own` are the results of its two channels, if the vector has both."""

    @property
    @abstractmethod
    def _scale_count(self) -> int:
        """The number of scales."""

    @property
    def _windows(self) -> Windows | None:
        """On the sphere, what each scale responds to."""
        return None

    def _offered(self, choices: Choices) -> dict[Pair, list[Entries]]:
        """Give the entries of each pair that is chosen."""
        if unknown := choices.keys() - Choices.__annotations__.keys():
            raise TypeError(f"a vector has no `{min(unknown)}=`")
        form = {"short": choices.get("short", False), "raw": choices.get("raw", False)}
        parts, offered = self.by_pair(), {}
        pairs = chosen_pairs(list(parts), choices.get("channels", "all"))
        for a, b in pairs:
            own = [parts[a, a], parts[b, b]] if a != b and {(a, a), (b, b)} <= {*pairs} else []
            with np.errstate(divide="ignore", invalid="ignore"):
                offered[a, b] = parts[a, b]._entries(own, **form)
        return offered

    def _kept(self, offered: Mapping[Pair, list[Entries]], choices: Choices) -> dict[Pair, Array]:
        """Find the vector's positions among each pair's entries, laid out with one cell after another."""
        orders, (first, last) = choices.get("orders"), self._scale_range(choices)
        if orders is not None:
            orders = orders if isinstance(orders, Collection) else [orders]
            for order in orders:
                check_choice("each order", order, range(5))
        kept = {}
        for pair, statistics in offered.items():
            wanted = []
            for entries in statistics:
                values = as_numpy(entries.values).reshape(
                    math.prod(self.batch_shape), -1, len(entries.finest)
                )
                chosen = (first <= entries.finest) & (entries.coarsest <= last)
                chosen &= orders is None or ORDERS.get(entries.statistic) in orders
                wanted.append(chosen & entries.informative & np.isfinite(values).all(axis=0))
            kept[pair] = np.flatnonzero(np.concatenate(wanted, axis=-1))
        if not any(map(len, kept.values())):
            raise InputError("no coefficient of those orders and scales was measured in every map")
        return kept

    def _scale_range(self, choices: Choices) -> tuple[int, int]:
        """Give the first and the last scale that `scales` and `lmax` leave."""
        coarsest, scales = self._scale_count - 1, choices.get("scales")
        scales = (0, coarsest) if scales is None else scales
        if np.shape(scales) != (2,):
            raise InputError(f"`scales=` must be the first and the last scale to keep, not {scales!r}")
        first = check_count("the first scale", scales[0], 0, coarsest)
        last = check_count("the last scale", scales[1], first, coarsest)
        return max(first, scales_beyond(choices.get("lmax"), self._windows)), last

    def _gathered(self, offered: Mapping[Pair, list[Entries]], kept: Mapping[Pair, Array]) -> Array:
        rows = []
        for pair, statistics in offered.items():
            xp = namespace(statistics[0].values)
            joined = xp.concatenate([entries.values for entries in statistics], axis=-1)
            rows.append(joined.reshape(*self.batch_shape, -1)[..., kept[pair]])
        return xp.concatenate(rows, axis=-1)
