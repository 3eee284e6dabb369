"""The table of a comparison: each descriptor's score, and its paired difference from the first."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import Array, Json
from skyscat.learn.classification import HeldOut
from skyscat.learn.regression import HeldOutErrors
from skyscat.results.descriptor import Descriptor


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
        labels = f"{len(self.classes)} classes, chance {first.chance:.1%}" if len(self.classes) else "Numbers"
        samples = f"cells of nside {self.cells}" if self.cells else "whole maps"
        unit, size = ("degrees", 60) if inputs["nside"] else ("pixels", 1)
        least = f"{inputs['min_scale'] / size:.3g}" if inputs["min_scale"] else "the finest"
        most = f"{inputs['max_scale'] / size:.3g}" if inputs["max_scale"] else "the coarsest"
        scales = f"wavelengths from {least} to {most}, in {unit}"
        scales += f"; lmax {inputs['lmax']:g}" if inputs["lmax"] else ""
        return f"{labels}; {first.samples} {samples} in {first.groups} groups; {scales}."

    def lines(self) -> list[list[str]]:
        """Give the table as it is shown, with its header."""
        shown = [_shown(own) for standings in self.standings for own in standings]
        return [list(shown[0]), *(list(line.values()) for line in shown)]

    def findings(self) -> list[str]:
        """Say who is first, and who is within the error of that."""
        said = []
        for first, *others in self.standings:
            tied = ", ".join(own.descriptor for own in others if own.tied) or "no other"
            start = f"First for {first.target}" if first.target else "First"
            said.append(f"{start}: {first.descriptor}. Within the paired error of it: {tied}.")
        loss = "The loss is to an unknown instrument: up to two more pixels of beam, and noise of up to 10%."
        return [*said, loss] if len(self.classes) else said


def _shown(own: Standing) -> dict[str, str]:
    number = "{:.3g}".format if own.target else "{:.1%}".format
    paired = f"{number(own.difference)} ({number(own.difference_low)} to {number(own.difference_high)})"
    return {
        "descriptor": own.descriptor,
        "sees": own.sees,
        **({"target": own.target} if own.target else {}),
        "rms (95%)" if own.target else "accuracy (95%)": (
            f"{number(own.score)} ({number(own.low)} to {number(own.high)})"
        ),
        "less the first (paired 95%)": paired if own.difference_low or own.difference_high else "",
        "if exact": number(own.exact),
        **({} if own.target else {"loss": "" if own.loss is None else number(own.loss)}),
        "features": str(own.features),
        "wavelengths": f"{own.finest:.3g} to {own.coarsest:.3g}",
        "s/file": f"{own.seconds:.2g}",
    }
