"""Channels for a baseline descriptor, which has only to say how the pairs of one map are measured."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np

from skyscat.arrays import Array, Arrays, Json, Shape
from skyscat.baselines.descriptor import Baseline, Measured
from skyscat.baselines.members import Group, Standardised, members, standardised
from skyscat.baselines.statistics import Settings, Statistics
from skyscat.baselines.support import Support, remembered_support
from skyscat.errors import InputError
from skyscat.maps.fields import Field
from skyscat.maps.pairs import Pair, Wanted, channel_names, wanted_pairs
from skyscat.results.channels import ChannelResult
from skyscat.results.descriptor import Spins
from skyscat.results.features import FeatureTable
from skyscat.results.labels import Coordinate
from skyscat.results.result import NO_CHANNELS, pair_label
from skyscat.scattering.batches import passes

Maps: TypeAlias = Mapping[str, Standardised]  # the fields of one member of a batch, by name

_AXIS = "channel_pair"
_ONE_SCALAR = {"": 0}


@Statistics.register
class ChannelStatistics(ChannelResult[Statistics]):
    """What a baseline descriptor gives for a dict of fields, or for a `Spin2`.

    ``spectra["T"]`` and ``spectra["T", "E"]`` are the `Statistics` of a channel and of a pair. The whole
    has their members too, and each of its arrays has an axis of `channel_pairs` before its own.
    """

    CONTENT = Statistics.CONTENT

    @cached_property
    def arrays(self) -> Arrays:
        """Every array, by name."""
        parts, axis = self.by_pair().values(), len(self._leading_shape)
        return {name: np.stack([part.arrays[name] for part in parts], axis) for name in self._first.arrays}

    @property
    def statistics(self) -> Arrays:
        """The arrays that describe the field, without the diagnostics."""
        return {name: self.arrays[name] for name in self._first.statistics}

    @property
    def coordinates(self) -> dict[str, Coordinate]:
        """The labels along the axes, with the names of the pairs."""
        names = np.array([pair_label(pair) for pair in self.channel_pairs])
        return self._first.coordinates | {_AXIS: Coordinate(_AXIS, names)}

    @property
    def settings(self) -> Settings:
        """Those that the parts share, and the list of "pairs"."""
        shared = {key: value for key, value in self._first.settings.items() if key != "cross"}
        return shared | {"pairs": [list(pair) for pair in self.channel_pairs]}

    def features(self) -> Array:
        """Give ``[..., n]``: the features of each pair in turn."""
        return np.concatenate([part.features() for part in self.by_pair().values()], axis=-1)

    def table(self) -> FeatureTable:
        """Say what each of `features` is."""
        return FeatureTable.joined([part.table(pair) for pair, part in self.by_pair().items()])

    names_of_features = Statistics.names_of_features
    __getattr__ = Statistics.__getattr__

    def _own_axes(self, name: str) -> tuple[str, ...]:
        return (_AXIS, *self._first._own_axes(name))

    def _check_like(self, other: Self, *, in_product: bool = False) -> None:
        super()._check_like(other, in_product=in_product)
        if (mine := self.settings.get("units")) != (theirs := other.settings.get("units")):
            raise InputError(f"the results cannot be compared: units is {mine} and {theirs}")

    def _attributes(self) -> Json:
        return self._first._attributes() | {"settings": self.settings}


class ChannelBaseline(Baseline[Measured]):
    """A baseline that also measures the `channels` of a dict of fields or a `Spin2`, and their pairs."""

    channels: Wanted

    @abstractmethod
    def _measure_pairs(
        self, maps: Maps, pairs: Sequence[Pair], support: Support, settings: Settings
    ) -> Iterator[Arrays]:
        """Yield the arrays of each pair, in the maps' units."""

    @classmethod
    def restored(cls, arrays: Arrays, settings: Settings) -> Measured:
        """Make a result again, of what a file holds."""
        if "pairs" not in settings:
            return super().restored(arrays, settings)
        pairs = [(a, b) for a, b in settings["pairs"]]
        shared = {key: value for key, value in settings.items() if key != "pairs"}
        axis = arrays["S0"].ndim - 1
        parts = {}
        for place, pair in enumerate(pairs):
            own = {name: np.asarray(array.take(place, axis)) for name, array in arrays.items()}
            parts[pair] = super().restored(own, _settings_of(pair, shared))
        return ChannelStatistics.of(parts, pairs)  # type: ignore[return-value]

    def _blank(self, settings: Settings, spins: Spins, leading: Shape = ()) -> Measured:
        pairs = wanted_pairs(spins, self.channels)
        if spins == _ONE_SCALAR:
            return super()._blank(settings, spins, leading)
        parts = {
            pair: self.result.blank(_settings_of(pair, settings), leading, paired=True) for pair in pairs
        }
        return ChannelStatistics.of(parts, pairs)  # type: ignore[return-value]

    def _gathered(self, field: Field, settings: Settings, cells: int | None) -> Measured:
        """Measure each pair where both its channels were observed. One without structure stays blank."""
        if field.spins == _ONE_SCALAR:
            return super()._gathered(field, settings, cells)
        leading = self._leading_shape(field, cells)
        result = self._blank(settings | {"units": list(field.units.values())}, field.spins, leading)
        parts, owners = result.by_pair(), channel_names(field.spins)
        for needed, pairs in passes(field, list(parts), apart=False):
            each = zip(np.ndindex(leading), members(needed, field.batch_shape, cells), strict=True)
            for place, (components, weights) in each:
                found = {name: standardised(own, weights) for name, own in components.items()}
                maps = {name: one for name, one in found.items() if one is not None}
                possible = [(a, b) for a, b in pairs if owners[a] in maps and owners[b] in maps]
                if not possible:
                    continue
                support = remembered_support(field.grid.shape, settings["periodic"], weights)
                measured = self._measure_pairs(maps, possible, support, settings)
                for (a, b), arrays in zip(possible, measured, strict=True):
                    first, second = maps[owners[a]], maps[owners[b]]
                    mean = first.mean if a == b else 0.0
                    moments = {"S0": mean, "deviation": math.sqrt(first.deviation * second.deviation)}
                    for name, array in parts[a, b].arrays.items():
                        array[place] = (arrays | moments)[name]
        return result

    def _measure(self, group: Group, settings: Settings) -> Arrays:
        """Measure one scalar, as a channel by itself."""
        found: list[Arrays] = []
        for values, mean, deviation in zip(group.values, group.mean, group.deviation, strict=True):
            maps = {"": Standardised(values[None], mean, deviation)}
            found += self._measure_pairs(maps, [NO_CHANNELS], group.support, settings)
        return {name: np.array([arrays[name] for arrays in found]) for name in self.result.AXES}


def _settings_of(pair: Pair, shared: Settings) -> Settings:
    first, second = pair
    return shared if first == second else shared | {"cross": True}
