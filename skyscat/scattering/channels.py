"""The scattering covariances of several channels, and of their pairs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, overload

from numpy.typing import ArrayLike

from skyscat.arrays import Array, Arrays, Json, namespace
from skyscat.errors import InputError
from skyscat.maps.pairs import Pair, as_pair, labelled
from skyscat.results.result import Coordinate, Operation, Result
from skyscat.scattering.base import Covariances
from skyscat.scattering.coefficients import Coefficients
from skyscat.scattering.settings import Settings


@dataclass(frozen=True, eq=False, repr=False)
class ChannelCoefficients(Covariances):
    """What `ScatCov` gives for a dict of fields, or for a `Spin2`.

    ``c["a"]`` is the `Coefficients` of one channel, and ``c["a", "b"]`` those of a pair, in either
    order. Any other index selects along the batch. Compression, normalisation, arithmetic, errors
    and files act on all of them at once.

    Attributes
    ----------
    parts
        The coefficients of each pair. A channel by itself is its name twice.
    channel_pairs
        The pairs that were asked for. `parts` also has each cross the other way round, which differs
        in S4 alone and is left out of `statistics`.

    Examples
    --------
    >>> a, b = np.random.default_rng(0).normal(size=(2, 12288))
    >>> c = skyscat.ScatCov(nest=True, scales=2)({"a": a, "sum": a + b})
    >>> c.channels, c["a", "sum"].normalized().iso_mean().S2.round(1)
    (('a', 'sum'), array([0.7, 0.7]))

    """

    parts: Mapping[Pair, Coefficients]
    channel_pairs: tuple[Pair, ...]

    CONTENT = "scattering covariances of channels"

    @classmethod
    def of(cls, parts: Mapping[Pair, Coefficients], pairs: Sequence[Pair]) -> Self:
        """Gather coefficients that share their batch, and take their labels and resamples."""
        first = parts[pairs[0]]
        partial = {pair: part.resamples for pair, part in parts.items() if part.resamples is not None}
        resamples = cls.of(partial, pairs) if len(partial) == len(parts) else None
        return cls(
            parts,
            tuple(pairs),
            names=first.names,
            axis_names=first.axis_names,
            inputs=first.inputs,
            resamples=resamples,
        )

    @property
    def channels(self) -> tuple[str, ...]:
        """The names of the channels."""
        return tuple(dict.fromkeys(name for pair in self.channel_pairs for name in pair))

    @property
    def arrays(self) -> Arrays:
        """Every array, by names such as ``S2(T,E)``."""
        return {
            labelled(name, pair): array
            for pair, part in self.parts.items()
            for name, array in part.arrays.items()
            if name == "S4" or pair in self.channel_pairs
        }

    @property
    def statistics(self) -> Arrays:
        """The arrays from S0 to S4 of each of `channel_pairs`, by names such as ``S2(T,E)``."""
        return {
            labelled(name, pair): array
            for pair in self.channel_pairs
            for name, array in self.parts[pair].statistics.items()
        }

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
    def unit(self) -> str | None:
        """The unit of the channels, if they share one."""
        units = {part.unit for part in self.parts.values()}
        return units.pop() if len(units) == 1 else None

    @property
    def sky_fraction(self) -> Array:
        """``[j]``: the least weight that any pair has behind each scale."""
        fractions = [part.sky_fraction for part in self.parts.values()]
        return namespace(fractions[0]).stack(fractions).min(axis=0)

    def window(self, ell: ArrayLike) -> Array:
        """Give the window of the scalars or, if there are none, of E and B. Each pair also has its own."""
        return min(self.parts.values(), key=lambda part: sum(part.settings.spins)).window(ell)

    @property
    def coordinates(self) -> dict[str, Coordinate]:
        """The labels of the scales, orientations, harmonics and cells."""
        return self._first.coordinates

    @property
    def errors(self) -> Self | None:
        """The jackknife's standard errors, or None."""
        return None if self.resamples is None else self._each(lambda part: part.errors or part)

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
        if reference is None:
            return self._each(Coefficients.normalized)
        self._check_pairs(reference)
        return self._zipped(reference, Coefficients.normalized)

    def flatten(self) -> Array:
        """Give ``[..., n]``: the `flatten` of each pair in turn, named by `feature_names`."""
        return self._end_to_end(Coefficients.flatten)

    def feature_names(self) -> list[str]:
        """Name the entries of `flatten`, such as ``S2(T,E)[j=0,l=3]``."""
        return self._relabelled(Coefficients.feature_names)

    @classmethod
    def stack(cls, parts: Sequence[Self], names: Sequence[str] | None = None, *, axis: str = "") -> Self:
        """Join the results of like fields along a new first axis, as `Result.stack` does."""
        parts = list(parts)
        if not parts:
            raise InputError("there are no results to stack")
        for part in parts:
            parts[0]._check_pairs(part)
        stacked = {
            pair: Coefficients.stack([part.parts[pair] for part in parts], names, axis=axis)
            for pair in parts[0].parts
        }
        return cls.of(stacked, parts[0].channel_pairs)

    @overload
    def __getitem__(self, index: str | Pair) -> Coefficients: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, index: object) -> Self: ...
    def __getitem__(self, index: object) -> Coefficients | Self:
        """Give the coefficients of a channel or of a pair, or select along the batch and the cells."""
        if not any(isinstance(item, str) for item in (index if isinstance(index, tuple) else [index])):
            return self._each(lambda part: part[index])
        pair = as_pair(index, self.channels)
        if pair not in self.parts:
            raise InputError(f"{index!r} was not measured; ask for it with `channels=`")
        return self.parts[pair]

    def __len__(self) -> int:
        return len(self._first)

    def __repr__(self) -> str:
        return f"ChannelCoefficients of {', '.join(self._parts())}. The first:\n{self._first!r}"

    def _parts(self) -> Mapping[str, Coefficients]:
        return {" x ".join(dict.fromkeys(pair)): self.parts[pair] for pair in self.channel_pairs}

    @property
    def _first(self) -> Coefficients:
        return self.parts[self.channel_pairs[0]]

    def _each(self, change: Callable[[Coefficients], Coefficients]) -> Self:
        return self.of({pair: change(part) for pair, part in self.parts.items()}, self.channel_pairs)

    def _zipped(self, other: Self, change: Callable[[Coefficients, Coefficients], Coefficients]) -> Self:
        parts = {pair: change(part, other.parts[pair]) for pair, part in self.parts.items()}
        return self.of(parts, self.channel_pairs)

    def _end_to_end(self, rows_of: Callable[[Coefficients], Array]) -> Array:
        rows = [rows_of(self.parts[pair]) for pair in self.channel_pairs]
        return namespace(rows[0]).concatenate(rows, axis=-1)

    def _relabelled(self, names_of: Callable[[Coefficients], list[str]]) -> list[str]:
        """Put each pair's label into names such as ``S2[j=0]``."""
        split = [
            (pair, name.partition("[")) for pair in self.channel_pairs for name in names_of(self.parts[pair])
        ]
        return [labelled(statistic, pair) + bracket + rest for pair, (statistic, bracket, rest) in split]

    @property
    def _place_axes(self) -> tuple[str, ...]:
        return self._first._place_axes

    def _own_axes(self, name: str) -> tuple[str, ...]:
        return self._first._own_axes(name.partition("(")[0])

    def _check_pairs(self, other: object) -> None:
        if not (isinstance(other, ChannelCoefficients) and other.parts.keys() == self.parts.keys()):
            raise InputError("the coefficients are not of the same channels and pairs")

    def _check_like(self, other: Self) -> None:
        self._check_pairs(other)
        for pair, part in self.parts.items():
            part._check_like(other.parts[pair])

    def _check_unit(self, other: Self, *, in_product: bool = False) -> None:
        for pair, part in self.parts.items():
            part._check_unit(other.parts[pair], in_product=in_product)

    def _combined(self, other: Self, apply: Operation) -> Self:
        return self._zipped(other, lambda mine, theirs: mine._combined(theirs, apply))

    def _changed(self, change: Callable[[Result, str], Array], **labels: object) -> Self:  # type: ignore[override]
        return self._each(lambda part: part._changed(change, **labels))

    def _reduced(self, axis: int | str, reduce: Callable[[Array, int], Array]) -> Self:
        return self._each(lambda part: part._reduced(axis, reduce))

    def _with(self, arrays: Arrays, **labels: object) -> Self:
        resamples = labels.pop("resamples", self.resamples)
        parts = {
            pair: part._with(
                _arrays_of(pair, self.channel_pairs, arrays),
                resamples=resamples.parts[pair] if isinstance(resamples, ChannelCoefficients) else None,
                **labels,
            )
            for pair, part in self.parts.items()
        }
        return self.of(parts, self.channel_pairs)

    def _attributes(self) -> Json:
        own = [
            {"channels": pair, "unit": part.settings.unit, "spins": part.settings.spins}
            for pair, part in self.parts.items()
        ]
        settings = {"pairs": self.channel_pairs, "parts": own}
        return self._first._attributes() | {"unit": self.unit, "spins": None, "settings": settings}

    @classmethod
    def _restored(cls, arrays: Arrays, attributes: Json) -> Self:
        pairs = [tuple(pair) for pair in attributes["settings"]["pairs"]]
        parts = {}
        for own in attributes["settings"]["parts"]:
            pair = tuple(own["channels"])
            parts[pair] = Coefficients._restored(_arrays_of(pair, pairs, arrays), attributes | own)
        return cls.of(parts, pairs)


def _arrays_of(pair: Pair, pairs: Sequence[Pair], arrays: Arrays) -> Arrays:
    """Pick a pair's arrays out of labelled ones. A cross the other way round has only S4 of its own."""
    label = labelled("", pair)
    own = {name.removesuffix(label): array for name, array in arrays.items() if name.endswith(label)}
    return own if pair in pairs else swapped(_arrays_of(pair[::-1], pairs, arrays), own.get("S4"))


def swapped(arrays: Arrays, s4: Array | None) -> Arrays:
    """Give the arrays of a cross with its two fields swapped, given the S4 that it then has."""
    names = {"S3": "S3P", "S3P": "S3"}
    result = {names.get(name, name): array for name, array in arrays.items() if name != "S4"}
    if "own_power" in result:
        result["own_power"] = result["own_power"][..., [1, 0], :, :]
    return result if s4 is None else result | {"S4": s4}
