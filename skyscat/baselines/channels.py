"""Channels for a baseline descriptor, which has only to say how the pairs of one map are measured."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from skyscat.arrays import Arrays, Json, stack
from skyscat.baselines.descriptor import Baseline, Found, Measured
from skyscat.baselines.members import Group, Standardised, members, standardised
from skyscat.baselines.statistics import Settings
from skyscat.baselines.support import Support, remembered_support
from skyscat.maps.fields import Field
from skyscat.maps.pairs import Pair, Wanted, channel_names, wanted_pairs
from skyscat.results.descriptor import Spins
from skyscat.results.result import NO_CHANNELS
from skyscat.scattering.batches import passes

Maps: TypeAlias = Mapping[str, Standardised]  # the fields of one member of a batch, by name


class ChannelBaseline(Baseline[Measured]):
    """A baseline that also measures the `channels` of a dict of fields or a `Spin2`, and their pairs."""

    channels: Wanted

    @abstractmethod
    def _measure_pairs(
        self, maps: Maps, pairs: Sequence[Pair], support: Support, settings: Settings
    ) -> Iterator[Arrays]:
        """Yield the arrays of each pair, in the maps' units."""

    def _pairs(self, spins: Spins) -> Settings:
        pairs = wanted_pairs(spins, self.channels)
        return {} if pairs == [NO_CHANNELS] else {"pairs": [list(pair) for pair in pairs]}

    def _measurements(self, field: Field, settings: Settings, cells: int | None) -> Iterator[Found]:
        """Measure each pair where both its channels were observed."""
        if "pairs" not in settings:
            yield from super()._measurements(field, settings, cells)
            return
        wanted, owners = wanted_pairs(field.spins, self.channels), channel_names(field.spins)
        for needed, pairs in passes(field, wanted):
            for place, (components, weights) in enumerate(members(needed, field.batch_shape, cells)):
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
                    moments: Json = {"S0": mean, "deviation": (first.deviation * second.deviation) ** 0.5}
                    yield (place, wanted.index((a, b))), arrays | moments

    def _measure(self, group: Group, settings: Settings) -> Arrays:
        """Measure one scalar, as a channel by itself."""
        found: list[Arrays] = []
        for values, mean, deviation in zip(group.values, group.mean, group.deviation, strict=True):
            maps = {"": Standardised(values[None], mean, deviation)}
            found += self._measure_pairs(maps, [NO_CHANNELS], group.support, settings)
        return {name: stack([arrays[name] for arrays in found]) for name in self.result.AXES}
