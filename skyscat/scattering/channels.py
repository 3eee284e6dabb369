"""The scattering covariances of several channels, and of their pairs."""

from collections.abc import Mapping
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Array, Arrays, Json
from skyscat.maps.pairs import Pair, labelled, pair_label
from skyscat.results.channels import ChannelResult
from skyscat.scattering.coefficients import ARRAYS, Coefficients
from skyscat.scattering.settings import Settings
from skyscat.scattering.vector import Covariances


class ChannelCoefficients(ChannelResult[Coefficients], Covariances):
    """What `ScatCov` gives for a dict of fields, or for a `Spin2`.

    ``c["a"]`` is the `Coefficients` of one channel, and ``c["a", "b"]`` those of a pair, in either
    order. Any other index selects along the batch. Compression, normalisation, arithmetic, errors
    and files act on all of them at once.

    Attributes
    ----------
    channel_pairs
        The pairs that were asked for. A channel by itself is its name twice.

    Examples
    --------
    >>> a, b = np.random.default_rng(0).normal(size=(2, 12288))
    >>> c = skyscat.ScatCov(nest=True, scales=2)({"a": a, "sum": a + b})
    >>> c.channels, c["a", "sum"].normalized().iso_mean().S2.round(1)
    (('a', 'sum'), array([0.7, 0.7]))

    """

    CONTENT = "scattering covariances of channels"

    @property
    def arrays(self) -> Arrays:
        """Every array, by names such as ``S2(T,E)``. A cross the other way round adds only its S4."""
        return {label: self.parts[pair].arrays[name] for label, (name, pair) in self._sources.items()}

    @property
    def statistics(self) -> Arrays:
        """The arrays from S0 to S4 of each of `channel_pairs`, by names such as ``S2(T,E)``."""
        parts = self.by_pair().items()
        return {labelled(name, pair): a for pair, part in parts for name, a in part.statistics.items()}

    @property
    def settings(self) -> Settings:
        """Those of the first pair. The others differ in their `unit` and `spins` alone."""
        return self._first.settings

    @property
    def compression(self) -> str | tuple[str, ...] | None:
        """As in `Coefficients`."""
        return self._first.compression

    @property
    def normalization(self) -> str | None:
        """As in `Coefficients`."""
        return self._first.normalization

    @property
    def sky_fraction(self) -> Array:
        """``[j]``: the least weight that any pair has behind each scale."""
        return np.min([part.sky_fraction for part in self.parts.values()], axis=0)

    def window(self, ell: ArrayLike) -> Array:
        """Give the window of the scalars or, if there are none, of E and B. Each pair also has its own."""
        return min(self.parts.values(), key=lambda part: sum(part.settings.spins)).window(ell)

    def iso_mean(self, repeat: bool = False) -> Self:
        """Apply `Coefficients.iso_mean` to every pair."""
        return self._each(lambda part: part.iso_mean(repeat))

    def fft_ang(self, nharm: int = 1, imaginary: bool = True) -> Self:
        """Apply `Coefficients.fft_ang` to every pair."""
        return self._each(lambda part: part.fft_ang(nharm, imaginary))

    def amplitudes(self, nharm: int = 1) -> Self:
        """Apply `Coefficients.amplitudes` to every pair."""
        return self._each(lambda part: part.amplitudes(nharm))

    def normalized(self, reference: Self | None = None) -> Self:
        """Apply `Coefficients.normalized` to every pair, by its own power or that in `reference`."""
        return self._each(Coefficients.normalized, *([reference] if reference else []))

    def __repr__(self) -> str:
        pairs = ", ".join(map(pair_label, self.channel_pairs))
        return f"ChannelCoefficients of {pairs}. The first:\n{self._first!r}"

    @cached_property
    def _sources(self) -> dict[str, tuple[str, Pair]]:
        """The name and the pair behind each of `arrays`."""
        return {
            labelled(name, pair): (name, pair)
            for pair, part in self.parts.items()
            for name in (part.arrays if pair in self.channel_pairs else ["S4"])
        }

    def _own_axes(self, name: str) -> tuple[str, ...]:
        own_name, pair = self._sources[name]
        return self.parts[pair]._own_axes(own_name)

    def _series(self) -> Mapping[str, Coefficients]:
        """Each pair has a colour of its own, since its power may be in a unit of its own."""
        return {pair_label(pair): part for pair, part in self.by_pair().items()}

    def _attributes(self) -> Json:
        own = [
            {"channels": pair, "unit": part.settings.unit, "spins": part.settings.spins}
            for pair, part in self.parts.items()
        ]
        settings = {"pairs": self.channel_pairs, "parts": own}
        return self._first._attributes() | {"unit": self.unit, "spins": None, "settings": settings}

    @classmethod
    def _restored(cls, arrays: Arrays, attributes: Json) -> Self:
        def arrays_of(pair: Pair) -> Arrays:
            return {name: arrays[label] for name in ARRAYS if (label := labelled(name, pair)) in arrays}

        pairs = [(a, b) for a, b in attributes["settings"]["pairs"]]
        parts = {}
        for own in attributes["settings"]["parts"]:
            a, b = own["channels"]
            found = arrays_of((a, b))
            if (a, b) not in pairs:
                found = swapped(arrays_of((b, a)), found["S4"])
            parts[a, b] = Coefficients._restored(found, attributes | own)
        return cls.of(parts, pairs)


def swapped(arrays: Arrays, s4: Array) -> Arrays:
    """Give the arrays of a cross with its two fields swapped, given the S4 that it then has."""
    result = arrays | {"S3": arrays["S3P"], "S3P": arrays["S3"], "S4": s4}
    if "own_power" in arrays:
        result["own_power"] = arrays["own_power"][..., [1, 0], :, :]
    return result
