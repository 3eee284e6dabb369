"""A regression's estimates for maps or their cells."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.learn.training import is_unlike
from skyscat.learn.verdicts import Verdicts


def columns_for(targets: tuple[str, ...]) -> list[str]:
    """Name the columns of a CSV file of cells, and refuse names that would make two of them alike."""
    named = [f"{target}{suffix}" for target in targets for suffix in ("", "_error")]
    columns = ["path", "cell", *named, "unlike", "novelty", "sky"]
    if len(set(columns)) < len(columns) or not all(map(str.strip, targets)):
        raise InputError(
            "the targets need distinct names other than path, cell, unlike, novelty and sky, "
            f"not {', '.join(map(repr, targets))}"
        )
    return columns


@dataclass(frozen=True, eq=False, kw_only=True)
class Estimates(Verdicts):
    """The `Verdicts` of a regression. Its maps are ``VALUE_<position>`` and ``ERROR_<position>``.

    Attributes
    ----------
    values, errors
        The estimates and their standard errors, with a last axis for the `targets` if the labels had
        one. NaN for a cell with too little sky.

    """

    targets: tuple[str, ...]
    values: Array
    errors: Array

    def _pairs(self, index: int) -> Array:
        """Give one map's ``[row, target, (value, error)]``."""
        shape = len(self.names), -1, len(self.targets)
        return np.stack([array.reshape(shape)[index] for array in (self.values, self.errors)], axis=-1)

    def summaries(self) -> list[str]:
        """Give the estimates for each map in a line."""
        return [
            self._summary(self._pairs(i), novelty) for i, novelty in enumerate(self._by_map(self.novelty))
        ]

    def _summary(self, pairs: Array, novelty: Array) -> str:
        seen, unlike = ~np.isnan(novelty), is_unlike(novelty).sum()
        if not seen.any():
            return "no cell has enough sky"
        medians = zip(self.targets, np.median(pairs[seen], axis=0), strict=True)
        text = ", ".join(f"{target} = {_rounded(*pair)}" for target, pair in medians)
        if self.cells:
            return f"{text} (medians of {seen.sum()} of {len(seen)} cells; {unlike} unlike the training)"
        return f"unlike the training; the least bad is {text}" if unlike else text

    def _columns(self, index: int) -> dict[str, Array]:
        titles = [f"{kind}_{t}" for t in range(len(self.targets)) for kind in ("VALUE", "ERROR")]
        return dict(zip(titles, self._pairs(index).reshape(-1, len(titles)).T, strict=True))

    def _keywords(self) -> dict[str, str]:
        return {f"TARGET{t}": target for t, target in enumerate(self.targets)}

    def _header(self) -> list[str]:
        return [column for column in columns_for(self.targets) if self.cells or column != "cell"]

    def _entries(self, index: int) -> Iterator[list[Any]]:
        for pairs, novelty in zip(self._pairs(index), self._by_map(self.novelty)[index], strict=True):
            yield [None] * pairs.size if np.isnan(novelty) else pairs.ravel().tolist()


def _rounded(value: float, error: float) -> str:
    """Write a value and its error, to the error's second digit."""
    digits = 2 + max(int(np.floor(np.log10(max(abs(value), error))) - np.floor(np.log10(error))), 0)
    return f"{value:.{digits}g} +/- {error:.2g}"
