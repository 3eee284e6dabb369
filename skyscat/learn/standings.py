"""The table of a comparison: each descriptor's score, and its paired difference from the first."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import Array, Json
from skyscat.learn.classification import HeldOut
from skyscat.learn.regression import HeldOutErrors
from skyscat.results.descriptor import Descriptor

_PLAIN_DIGITS = 4  # on either side of the point; an rms beyond them is given in a power of ten


class Score(NamedTuple):
    """How one descriptor did: what it `sees`, its `seconds` for a file, and the ends of its `wavelengths`."""

    name: str
    sees: str
    descriptor: Descriptor[Any]
    features: int
    seconds: float
    held_out: HeldOut | HeldOutErrors
    wavelengths: tuple[float, float]

    @property
    def shortfall(self) -> float:
        """What ranks it: the share of mistakes, or the rms over that of chance, averaged over targets."""
        h = self.held_out
        return 1 - h.accuracy if isinstance(h, HeldOut) else float(np.mean(h.rms / h.chance))


class Standing(NamedTuple):
    """One row. The `score` is an accuracy, or the rms error of a `target`."""

    descriptor: str
    sees: str
    target: str | None
    score: float
    low: float
    high: float
    chance: float
    samples: int
    groups: int
    features: int
    seconds: float
    exact: float
    loss: float | None
    finest: float
    coarsest: float
    difference: float = 0.0
    difference_low: float = 0.0
    difference_high: float = 0.0
    tied: bool = True


class Shown(NamedTuple):
    """One target's table: its `lines` of text, with a header, and who is first."""

    title: str
    lines: list[list[str]]
    finding: str


def _standing(s: Score, target: int) -> Standing:
    h = s.held_out
    if isinstance(h, HeldOut):
        name, scores, samples = None, (h.accuracy, *h.interval, h.chance), int(h.confusion.sum())
        exact = h.accuracy if h.exact_accuracy is None else h.exact_accuracy
        loss = None if h.trial_accuracy is None else h.accuracy - h.trial_accuracy
    else:
        name, samples, loss = h.targets[target], h.samples, None
        scores = h.rms[target], h.interval[0, target], h.interval[1, target], h.chance[target]
        exact = (h.rms if h.exact_rms is None else h.exact_rms)[target]
    counts = samples, h.groups, s.features
    return Standing(s.name, s.sees, name, *scores, *counts, s.seconds, exact, loss, *s.wavelengths)


def _influence(held_out: HeldOut | HeldOutErrors, target: int) -> Array:
    """Give ``[group]``: by how much each group moves the score, to first order."""
    assert held_out.by_group is not None
    sizes, sums = np.atleast_3d(held_out.by_group)[..., target]
    mean = sums.sum() / sizes.sum()
    slope = 1 if isinstance(held_out, HeldOut) or not mean else 0.5 / np.sqrt(mean)  # an rms is a root
    return slope * (sums - mean * sizes) / sizes.sum()


def ranked(scores: list[Score], target: int) -> list[Standing]:
    """Give a target's rows, best first, with Student's 95% intervals for the differences, paired by group."""
    from scipy.special import stdtrit

    pairs = [(_standing(score, target), _influence(score.held_out, target)) for score in scores]
    pairs.sort(key=lambda pair: pair[0].score if pair[0].target else -pair[0].score)
    (first, of_first), rows = pairs[0], []
    for own, influence in pairs:
        count, difference = max(min(own.groups, first.groups), 2), own.score - first.score
        half = stdtrit(count - 1, 0.975) * np.sqrt(np.sum((influence - of_first) ** 2) * count / (count - 1))
        own = own._replace(difference=difference, tied=bool(abs(difference) <= half))
        rows.append(own._replace(difference_low=difference - half, difference_high=difference + half))
    return rows


@dataclass(frozen=True, eq=False)
class Comparison:
    """The `scores`, best first; why others were `left_out`; and the record of the `inputs`.

    Numeric labels have no `classes`.
    """

    classes: Array
    scores: list[Score]
    left_out: dict[str, str]
    cells: int | None
    evened: bool
    inputs: Json

    @functools.cached_property
    def standings(self) -> list[list[Standing]]:
        """The rows of each target, best first. Classes are one target."""
        return [ranked(self.scores, target) for target in range(np.size(self.scores[0].held_out.chance))]

    def rows(self) -> Iterator[list[object]]:
        """Yield the table, with its header."""
        score, unused = ("accuracy", "target") if len(self.classes) else ("rms", "loss")
        columns = [name for name in Standing._fields if name != unused]
        yield [score if name == "score" else name for name in columns]
        for standings in self.standings:
            for own in standings:
                entries = (getattr(own, name) for name in columns)
                yield [float(f"{entry:.4g}") if isinstance(entry, float) else entry for entry in entries]

    def confusion_rows(self) -> Iterator[list[object]]:
        """Yield every entry of every confusion matrix, with a header."""
        yield ["descriptor", "true", "predicted", "count"]
        for s in self.scores:
            for (true, predicted), count in np.ndenumerate(getattr(s.held_out, "confusion", [])):
                yield [s.name, str(self.classes[true]), str(self.classes[predicted]), int(count)]

    def heading(self) -> str:
        """Say what was scored, and on which scales."""
        first, inputs = self.standings[0][0], self.inputs
        samples = (
            f"cells of nside {self.cells}" if self.cells else "whole maps" if inputs["nside"] else "fields"
        )
        size = 60 if inputs["nside"] else 1
        least = f" from {inputs['min_scale'] / size:.3g}" if inputs["min_scale"] else ""
        most = f" up to {inputs['max_scale'] / size:.3g}" if inputs["max_scale"] else ""
        scales = f", at wavelengths{least}{most} {self._unit}" if least or most else ""
        scales += f", with lmax {inputs['lmax']:g}" if inputs["lmax"] else ""
        return f"Held-out scores of {first.samples} {samples} in {first.groups} groups{scales}."

    def tables(self) -> Iterator[Shown]:
        """Yield the standings of each target as they are shown."""
        for standings in self.standings:
            first, *others = standings
            if first.target:
                exponent = math.floor(math.log10(first.score or 1))
                factor = 10.0**-exponent if abs(exponent) > _PLAIN_DIGITS else 1
                title = f"The rms error of {first.target}"
                title += f" in units of 1e{exponent}" if factor != 1 else ""
                title += f", where chance is {factor * first.chance:.3g}"
            else:
                factor = 100
                title = f"The accuracy in percent on {len(self.classes)} classes"
                title += f", where chance is {factor * first.chance:.1f}"
            rows = [_entries(own, first, factor, self._unit) for own in standings]
            tied = ", ".join(own.descriptor for own in others if own.tied) or "no other"
            finding = f"First: {first.descriptor}. Within the paired error of it: {tied}."
            yield Shown(title, [list(rows[0]), *(list(row.values()) for row in rows)], finding)

    def key(self) -> list[str]:
        """Explain the columns that do not explain themselves."""
        lines = [
            "less the first: with a paired 95% interval.",
            "exact: the score of a model that tolerates no other beam or noise than the training's.",
        ]
        loss = "loss: to an unknown instrument, of up to two more pixels of beam and 10% of noise."
        return [*lines, loss] if len(self.classes) else lines

    @property
    def _unit(self) -> str:
        return "degrees" if self.inputs["nside"] else "pixels"


def _entries(own: Standing, first: Standing, factor: float, unit: str) -> dict[str, str]:
    """Write a row, with its scores times `factor`, and an rms to the third digit of the first's."""
    decimals = max(2 - math.floor(math.log10(factor * first.score or 1)), 0) if own.target else 1

    def number(value: float) -> str:
        return f"{factor * value:z.{decimals}f}"

    paired = f"{number(own.difference)} +/- {number(own.difference_high - own.difference)}"
    return {
        "descriptor": own.descriptor,
        "sees": own.sees,
        "rms" if own.target else "right": number(own.score),
        "95%": f"{number(own.low)}-{number(own.high)}",
        "less the first": "" if own is first else paired,
        "exact": number(own.exact),
        **({} if own.target else {"loss": "" if own.loss is None else number(own.loss)}),
        "features": str(own.features),
        unit: f"{own.finest:.3g}-{own.coarsest:.3g}",
    }
