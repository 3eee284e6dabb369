"""`ChannelResult`: what any descriptor measured in several channels, and in their pairs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar, overload

import numpy as np

from skyscat.arrays import Array, namespace
from skyscat.errors import InputError, listed
from skyscat.maps.pairs import Pair, as_pair, pair_label
from skyscat.results.features import Windows
from skyscat.results.labels import Coordinate
from skyscat.results.panels import Panel
from skyscat.results.result import Operation, Result

Part = TypeVar("Part", bound=Result)


@dataclass(frozen=True, eq=False, repr=False)
class ChannelResult(Result, Generic[Part]):
    """An ordinary result for each pair of channels. Whatever is done to the whole is done to each.

    A subclass says how the parts' arrays are laid out together, in `arrays` and so in a file.

    Attributes
    ----------
    parts
        The result of each pair. A channel by itself is its name twice. A cross is also there the other
        way round, if that differs.
    channel_pairs
        The pairs that were asked for.

    """

    parts: Mapping[Pair, Part]
    channel_pairs: tuple[Pair, ...]

    @classmethod
    def of(cls, parts: Mapping[Pair, Part], pairs: Sequence[Pair]) -> Self:
        """Gather results that share their batch, and take their labels and resamples."""
        first = parts[pairs[0]]
        partial: dict[Pair, Any] = {pair: part.resamples for pair, part in parts.items()}
        return cls(
            parts,
            tuple(pairs),
            names=first.names,
            axis_names=first.axis_names,
            inputs=first.inputs,
            resamples=cls.of(partial, pairs) if all(partial.values()) else None,
        )

    @property
    def channels(self) -> tuple[str, ...]:
        """The names of the channels."""
        return tuple(dict.fromkeys(name for pair in self.channel_pairs for name in pair))

    @property
    def unit(self) -> str | None:
        """The unit of the channels, if they share one."""
        units = {part.unit for part in self.parts.values()}
        return units.pop() if len(units) == 1 else None

    @property
    def coordinates(self) -> dict[str, Coordinate]:
        """The labels along the axes, which all parts share."""
        return self._first.coordinates

    @property
    def errors(self) -> Self | None:
        """The jackknife's standard errors, or None."""
        return None if self.resamples is None else self._each(lambda part: part.errors or part)

    def by_pair(self) -> dict[Pair, Part]:  # type: ignore[override]
        """Give the part of each of `channel_pairs`."""
        return {pair: self.parts[pair] for pair in self.channel_pairs}

    def flatten(self) -> Array:
        """Give ``[..., n]``: the `flatten` of each pair in turn, named by `feature_names`."""
        rows = [part.flatten() for part in self.by_pair().values()]
        return namespace(rows[0]).concatenate(rows, axis=-1)

    def feature_names(self) -> list[str]:
        """Name the entries of `flatten`, such as ``S2(T,E)[j=0,l=3]``."""
        return [name for pair, part in self.by_pair().items() for name in part._entry_names(pair)]

    def panels(self) -> list[Panel]:
        """Give each panel of the parts once, with the lines of the channels, or else of the crosses."""
        by_title: dict[str, dict[Pair, Panel]] = {}
        for pair, part in self.by_pair().items():
            for panel in part.panels():
                by_title.setdefault(panel.title, {})[pair] = panel
        return [
            _merged({(a, b): panel for (a, b), panel in panels.items() if a == b} or panels)
            for panels in by_title.values()
        ]

    @overload
    def __getitem__(self, index: str | Pair) -> Part: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, index: object) -> Self: ...
    def __getitem__(self, index: object) -> Part | Self:
        """Give the result of a channel or of a pair, or select along the batch."""
        if not any(isinstance(item, str) for item in (index if isinstance(index, tuple) else [index])):
            return self._each(lambda part: part[index])
        first, second = as_pair(index, self.channels)
        if part := self.parts.get((first, second)) or self.parts.get((second, first)):
            return part
        raise InputError(f"{index!r} was not measured; ask for it with `channels=`")

    def __len__(self) -> int:
        return len(self._first)

    @property
    def _first(self) -> Part:
        return self.parts[self.channel_pairs[0]]

    @property
    def _place_axes(self) -> tuple[str, ...]:
        return self._first._place_axes

    @property
    def _leading_shape(self) -> tuple[int, ...]:
        return self._first._leading_shape

    @property
    def _windows(self) -> Windows | None:
        return self._first._windows

    def _caption(self) -> list[str]:
        return self._first._caption()

    def _each(self, change: Callable[..., Part], *others: Self) -> Self:
        """Call `change` with each part, and with the same part of the `others`."""
        for other in others:
            self._check_pairs(other)
        parts = {pair: change(*(each.parts[pair] for each in (self, *others))) for pair in self.parts}
        return self.of(parts, self.channel_pairs)

    def _check_pairs(self, other: Self) -> None:
        if type(other) is not type(self) or other.parts.keys() != self.parts.keys():
            mine, theirs = (
                listed([*map(pair_label, each.by_pair())]) or "one field" for each in (self, other)
            )
            raise InputError(f"the results are not of the same channels and pairs: {mine} against {theirs}")

    def _check_like(self, other: Self, *, in_product: bool = False) -> None:
        self._check_pairs(other)
        for pair, part in self.parts.items():
            part._check_like(other.parts[pair], in_product=in_product)

    def _changed(self, change: Callable[[str, Array], Array], **labels: object) -> Self:
        return self._each(lambda part: part._changed(change, **labels))

    def _combined(self, other: Self, apply: Operation) -> Self:
        return self._each(lambda mine, theirs: mine._combined(theirs, apply), other)

    def _reduced(self, axis: int | str, reduce: Callable[[Array, int], Array]) -> Self:
        return self._each(lambda part: part._reduced(axis, reduce))

    def _stacked(self, others: Sequence[Self], names: Sequence[str] | None, axis: str) -> Self:
        return self._each(lambda first, *rest: first._stacked(rest, names, axis), *others)

    def _labelled(self, resamples: Self | None, **labels: object) -> Self:
        if resamples is None:
            return self._each(lambda part: part._labelled(None, **labels))
        return self._each(lambda part, own: part._labelled(own, **labels), resamples)


def _merged(panels: Mapping[Pair, Panel]) -> Panel:
    lines = [f"{pair_label(pair)} {line}".strip() for pair, panel in panels.items() for line in panel.lines]
    curves = np.concatenate([panel.curves for panel in panels.values()], axis=-2)
    return next(iter(panels.values()))._replace(curves=curves, lines=lines)
