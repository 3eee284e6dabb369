"""Fill: what a survey has written where it saw nothing. It is settled once for a whole set of maps."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from skyscat.arrays import Array, Shape
from skyscat.errors import InputError, check_choice, listed, remark
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.maps.missing import where_seen, with_nan
from skyscat.maps.repeats import Meaning, meanings
from skyscat.maps.summary import may_hold_fill
from skyscat.work import memory
from skyscat.work.threads import blockwise

Missing: TypeAlias = float | Sequence[float] | None


class Finding(NamedTuple):
    """What some map of a set showed a value of one channel to be. A lone channel is named ""."""

    channel: str
    value: float
    meaning: Meaning


@dataclass(frozen=True)
class Fill:
    """What is known of the fill of a set of maps.

    Attributes
    ----------
    missing, keep_zeros
        What the user said: values that are fill, and whether all others are data.
    findings
        What maps of the set have shown, in order.

    """

    missing: tuple[float, ...] = ()
    keep_zeros: bool = False
    findings: tuple[Finding, ...] = ()

    @classmethod
    def of(cls, missing: Missing = None, keep_zeros: bool = False) -> "Fill":
        """Check a user's arguments."""
        check_choice("keep_zeros", keep_zeros, (True, False))
        values = np.ravel([] if missing is None else missing)
        if values.dtype.kind not in "iuf":
            raise InputError(f"`missing=` must be a number, or several, not {missing!r}")
        return cls(tuple(values.astype(float).tolist()), keep_zeros)

    def knowing(self, findings: Iterable[Sequence[str | float]]) -> "Fill":
        """Add the findings of more maps, which may come from a record.

        Raises
        ------
        InputError
            If a value could be fill or data, or is the one in some maps and the other in others.

        """
        more = {Finding(str(name), float(value), Meaning(str(meaning))) for name, value, meaning in findings}
        known = sorted(more.union(self.findings))
        for (_, value), group in itertools.groupby(known, lambda each: (each.channel, each.value)):
            _check_clear(value, {each.meaning for each in group})
        return dataclasses.replace(self, findings=tuple(known))

    def found_in(self, channel: str) -> list[float]:
        """List the values that were found to be a channel's fill."""
        own = (each for each in self.findings if each.channel == channel and not self.keep_zeros)
        return [each.value for each in own if each.meaning == Meaning.FILL]


UNSTATED, KEEP_ALL = Fill(), Fill(keep_zeros=True)


def _check_clear(value: float, seen: set[Meaning]) -> None:
    if Meaning.MIXED in seen:
        cause = "covers regions as fill does, and also lies scattered as data may"
    elif Meaning.FILL in seen and seen & {Meaning.DATA, Meaning.SCATTERED}:
        cause = "looks like fill in one map and like data in another, and must mean the same in all"
    elif Meaning.UNCLEAR in seen and not seen & {Meaning.FILL, Meaning.DATA}:
        cause = "fills many pixels, which may be unobserved or may be data"
    else:
        return
    remedy = f"give a `mask=` that hides the unobserved, `missing={_text(value)}` if all are"
    raise InputError(f"the value {_text(value)} {cause}; {remedy}, or `keep_zeros=True` if none is")


def _text(value: float) -> str:
    """Write a value as briefly as `missing=` will match it."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
    return str(single if float(single) == value else value).removesuffix(".0")


def without_fill(field: Field, fill: Fill, name: str = "") -> tuple[Field, Fill]:
    """Put NaN for the fill of a field of one channel, and add what its maps show to what is known.

    Only pixels that have weight are looked at. `name` is the channel's, if it has others beside it.
    """
    _ = field.batch_shape  # which refuses masks that do not match
    (channel,) = field.channels
    findings: list[Finding] = []
    weights = channel.weights
    stated = (*fill.missing, *(-value for value in fill.missing if channel.spin))  # U may have been flipped

    def judged(values: Array) -> Array:
        values = without_values(values, stated)
        own = None if weights is None else _greatest_weights(weights, values.shape)
        values, found = _judged(values, own, field.grid, fill.keep_zeros)
        findings.extend(Finding(name, *each) for each in found)
        return values

    field = field.mapped(lambda _: map(judged, channel.components))
    fill = fill.knowing(findings)
    markers = fill.found_in(name)
    if met := [_text(value) for value in sorted({each.value for each in findings}.intersection(markers))]:
        subject = f"the value {met[0]} was" if len(met) == 1 else f"each of the values {listed(met, 3)} was"
        remark(f"{subject} taken as fill, and is missing; `keep_zeros=True` keeps it")
    return field.mapped(lambda c: [without_values(values, markers) for values in c.components]), fill


def without_values(values: Array, markers: Sequence[float]) -> Array:
    """Put NaN for some values, which may have been stored in single precision."""
    if not markers:
        return values
    with np.errstate(over="ignore"):
        levels = np.unique(np.r_[markers, np.array(markers, np.float32)].astype(values.dtype))
    return blockwise(lambda block: np.where(np.isin(block, levels), np.nan, block), values)


def _judged(
    values: Array, weights: Array | None, grid: Grid, keep_zeros: bool
) -> tuple[Array, set[tuple[float, Meaning]]]:
    """Put NaN for UNSEEN in maps ``[..., *shape]``, and judge the values that repeat in each."""
    memory.require(2 * values.size, f"a field of shape {values.shape}", "cut it into parts")  # two flags each
    batch = values.shape[: -len(grid.shape)]

    def is_suspect(values: Array, weights: Array | None) -> bool:
        rows = values.reshape(*values.shape[: -len(grid.shape)], -1)
        return may_hold_fill(rows, None if weights is None else weights.reshape(rows.shape), grid.ranks)

    if not is_suspect(values, weights):  # so that a clean batch of small maps takes one pass
        return values, set()
    if batch:
        each = (
            _judged(values[i], None if weights is None else weights[i], grid, keep_zeros)
            for i in range(batch[0])
        )
        first = next(each)
        if shared := _on_one_footprint(values, weights, first[1]):  # so that simulations take one pass too
            values, found = _judged(without_values(values, shared), weights, grid, keep_zeros)
            return values, found | first[1]
        maps, founds = zip(first, *each, strict=True)
        is_changed = any(not np.may_share_memory(one, values) for one in maps)
        return np.stack(maps) if is_changed else values, set().union(*founds)
    seen = values if weights is None else blockwise(where_seen, values, weights)
    if (cleaned := with_nan(seen, grid.ranks)) is not seen:
        values = seen = cleaned
        keep_zeros = keep_zeros or not is_suspect(cleaned, None)
    if keep_zeros:
        return values, set()
    whole = Field.of(grid, seen).gathered().nested()
    return values, set(meanings(whole.scalar.components[0], whole.grid).items())


def _on_one_footprint(maps: Array, weights: Array | None, found: set[tuple[float, Meaning]]) -> list[float]:
    """List the fill that was `found` in the first of some maps, if it covers the very same pixels in all."""
    markers = [value for value, meaning in found if meaning == Meaning.FILL]
    seen = where_seen(maps, weights) if markers and weights is not None else maps
    return [value for value in markers if ((seen == value) == (seen[0] == value)).all()]


def _greatest_weights(weights: Array, shape: Shape) -> Array:
    """Give, in the `shape` of some maps, the greatest weight of the masks that each one meets."""
    padded = (1,) * (weights.ndim - len(shape)) + shape
    several = tuple(axis for axis in range(-weights.ndim, 0) if weights.shape[axis] > padded[axis])
    greatest = weights.max(axis=several, keepdims=True) if several else weights
    return np.broadcast_to(greatest, padded).reshape(shape)
