"""A regression's estimates for maps or their cells, and their files."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from skyscat._typing import Array, PathLike
from skyscat.errors import InputError
from skyscat.io.maps import write_tables
from skyscat.io.output import write_csv
from skyscat.io.skymap import SkyMap
from skyscat.learn.prediction import check_output
from skyscat.learn.training import is_unlike
from skyscat.work import write_from_any_rank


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


@dataclass(frozen=True, eq=False)
class Estimates:
    """Arrays ``[map, ...]``, or ``[map, cell, ...]`` in NESTED order, without `map` for one map.

    Attributes
    ----------
    values, errors
        The estimates and their standard errors, with a last axis for the `targets` if the labels had
        one. NaN for a cell with too little sky.
    novelty
        How far a sample lies from those of the training, in deviations.
    sky
        The share of the map or cell that was observed.
    names, frames, nsides
        Of each map, as it came.

    """

    targets: tuple[str, ...]
    values: Array
    errors: Array
    novelty: Array
    sky: Array
    cells: int | None
    names: tuple[str, ...]
    frames: tuple[str | None, ...]
    nsides: tuple[int, ...]

    @property
    def unlike(self) -> Array:
        """Where a sample is so far from the training that its error bar cannot be trusted."""
        return is_unlike(self.novelty)

    @property
    def unlike_shares(self) -> Array:
        """``[map]``: the share of its cells with an estimate that are `unlike`; 0 or 1 for a whole map."""
        novelty = self.novelty.reshape(len(self.names), -1)
        return np.asarray(is_unlike(novelty).sum(axis=1) / np.isfinite(novelty).sum(axis=1).clip(1))

    def _of(self, index: int) -> tuple[Array, Array, Array]:
        """Give one map's ``[row, target, (value, error)]``, and its novelty and sky ``[row]``."""
        shape = len(self.names), -1, len(self.targets)
        pairs = np.stack([array.reshape(shape)[index] for array in (self.values, self.errors)], axis=-1)
        return pairs, self.novelty.reshape(shape[:2])[index], self.sky.reshape(shape[:2])[index]

    def summaries(self) -> list[str]:
        """Give the estimates for each map in a line."""
        return [self._summary(*self._of(index)[:2]) for index in range(len(self.names))]

    def _summary(self, pairs: Array, novelty: Array) -> str:
        seen, unlike = ~np.isnan(novelty), is_unlike(novelty).sum()
        if not seen.any():
            return "no cell has enough sky"
        medians = zip(self.targets, np.median(pairs[seen], axis=0), strict=True)
        text = ", ".join(f"{target} = {_rounded(*pair)}" for target, pair in medians)
        if self.cells:
            return f"{text} (medians of {seen.sum()} of {len(seen)} cells; {unlike} unlike the training)"
        return f"unlike the training; the least bad is {text}" if unlike else text

    def maps(self, index: int = 0) -> dict[str, SkyMap]:
        """Give the cells of one map as maps.

        They are ``VALUE_<position>`` and ``ERROR_<position>`` for each target, UNLIKE, NOVELTY and SKY.
        """
        if not self.cells:
            raise InputError("only a model with cells gives maps")
        pairs, novelty, sky = self._of(index)
        titles = [f"{kind}_{t}" for t in range(len(self.targets)) for kind in ("VALUE", "ERROR")]
        columns = dict(zip(titles, pairs.reshape(len(pairs), -1).T, strict=True))
        columns |= {"UNLIKE": np.where(np.isnan(novelty), np.nan, is_unlike(novelty))}
        columns |= {"NOVELTY": novelty, "SKY": sky}
        return {name: SkyMap(values, nest=True, frame=self.frames[index]) for name, values in columns.items()}

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write CSV or, for cells, HEALPix FITS with one HDU for each map. Any or all ranks may call this."""
        check_output(path, self.cells)
        write_from_any_rank(path, self._write, overwrite=overwrite)

    def _write(self, path: PathLike, *, overwrite: bool) -> None:
        if str(path).lower().endswith(".csv"):
            write_csv(path, self._rows(), overwrite=overwrite)
            return
        targets = {f"TARGET{t}": target for t, target in enumerate(self.targets)}
        tables = [(self.maps(i), targets | {"SOURCE": name}) for i, name in enumerate(self.names)]
        write_tables(path, tables, overwrite=overwrite)

    def _rows(self) -> Iterator[list[Any]]:
        yield [column for column in columns_for(self.targets) if self.cells or column != "cell"]
        for index, name in enumerate(self.names):
            for cell, (pairs, novelty, sky) in enumerate(zip(*self._of(index), strict=True)):
                found = [*pairs.ravel().tolist(), int(is_unlike(novelty)), round(float(novelty), 3)]
                verdict = [None] * len(found) if np.isnan(novelty) else found
                yield [name, *[cell] * bool(self.cells), *verdict, round(float(sky), 4)]


def _rounded(value: float, error: float) -> str:
    """Write a value and its error, to the error's second digit."""
    digits = 2 + max(int(np.floor(np.log10(max(abs(value), error))) - np.floor(np.log10(error))), 0)
    return f"{value:.{digits}g} +/- {error:.2g}"
