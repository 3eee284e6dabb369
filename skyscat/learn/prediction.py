"""A classifier's verdict on maps or their cells."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from skyscat.arrays import Array
from skyscat.learn.training import is_unlike
from skyscat.learn.verdicts import Verdicts


@dataclass(frozen=True, eq=False, kw_only=True)
class Prediction(Verdicts):
    """The `Verdicts` of a classifier. Its maps are CLASS (a position in `classes`) and ``P_<position>``.

    Attributes
    ----------
    probabilities
        ``[..., class]``, in the order of `classes`. NaN for a cell with too little sky.

    """

    classes: Array
    probabilities: Array

    @property
    def labels(self) -> Any:
        """The most probable class. For cells it is a masked array, masked where not `seen`."""
        labels = self.classes[np.nan_to_num(self.probabilities).argmax(axis=-1)]
        if not self.cells:
            return labels
        nothing: Any = {"U": "", "f": np.nan, "i": -1}.get(labels.dtype.kind, labels.dtype.type())
        return np.ma.array(np.where(self.seen, labels, nothing), mask=~self.seen, fill_value=nothing)

    def summaries(self) -> list[str]:
        """Give the verdict on each map in a line."""
        return list(map(self._summary, self._probabilities, self._by_map(self.novelty)))

    @property
    def _probabilities(self) -> Array:
        return self.probabilities.reshape(len(self.names), -1, len(self.classes))

    def _summary(self, p: Array, novelty: Array) -> str:
        unseen, unlike = np.isnan(novelty), is_unlike(novelty)
        if not self.cells:
            best = f"{self.classes[p.argmax()]} (p = {p.max():.3f})"
            return f"unlike every class; the least bad is {best}" if unlike[0] else best
        counts = np.bincount(p[~unseen & ~unlike].argmax(axis=1), minlength=len(self.classes))
        tally = [*zip(counts, self.classes, strict=True)]
        tally += [(unlike.sum(), "unlike every class"), (unseen.sum(), "with too little sky")]
        return f"of {len(p)} cells, " + ", ".join(f"{count} {label}" for count, label in tally if count)

    def _columns(self, index: int) -> dict[str, Array]:
        p = self._probabilities[index]
        return {"CLASS": p.argmax(axis=1), **{f"P_{c}": column for c, column in enumerate(p.T)}}

    def _keywords(self) -> dict[str, str]:
        return {f"CLASS{c}": str(label) for c, label in enumerate(self.classes)}

    def _header(self) -> list[str]:
        own = ["label", *(f"p_{c}" for c in self.classes)]
        return ["path", *["cell"] * bool(self.cells), *own, "unlike", "novelty", "sky"]

    def _entries(self, index: int) -> Iterator[list[Any]]:
        for p, novelty in zip(self._probabilities[index], self._by_map(self.novelty)[index], strict=True):
            yield (
                ["UNSEEN", *[None] * len(p)]
                if np.isnan(novelty)
                else [str(self.classes[p.argmax()]), *p.tolist()]
            )
