"""A classifier's verdict on maps or their cells, and its files."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from skyscat._typing import Array, PathLike
from skyscat.errors import InputError, about
from skyscat.io.maps import write_tables
from skyscat.io.output import write_csv
from skyscat.io.skymap import SkyMap
from skyscat.learn.training import is_unlike
from skyscat.work import write_from_any_rank

FITS_ENDINGS = (".fits", ".fit", ".fits.gz")


def check_output(path: PathLike, cells: int | None) -> None:
    """Refuse a file name that a prediction cannot be written to."""
    name = str(path).lower()
    with about(path):
        if not name.endswith((".csv", *FITS_ENDINGS)):
            raise InputError("the output must end in .csv or .fits")
        if name.endswith(FITS_ENDINGS) and not cells:
            raise InputError("only a model trained with --cells gives maps; write a .csv")


@dataclass(frozen=True, eq=False)
class Prediction:
    """Arrays ``[map, ...]``, or ``[map, cell, ...]`` in NESTED order, without `map` for one map.

    Attributes
    ----------
    probabilities
        ``[..., class]``, in the order of `classes`. NaN for a cell with too little sky.
    novelty
        How far beyond the usual distance of its nearest class a sample lies, in deviations.
    sky
        The share of the map or cell that was observed.
    names, frames, nsides
        Of each map, as it came.

    """

    classes: Array
    probabilities: Array
    novelty: Array
    sky: Array
    cells: int | None
    names: tuple[str, ...]
    frames: tuple[str | None, ...]
    nsides: tuple[int, ...]

    @property
    def seen(self) -> Array:
        """Where there is a verdict."""
        return np.asarray(~np.isnan(self.novelty))

    @property
    def unlike(self) -> Array:
        """Where a sample is far from every class, so that its label is only the least bad."""
        return is_unlike(self.novelty)

    @property
    def labels(self) -> Any:
        """The most probable class. For cells it is a masked array, masked where not `seen`."""
        labels = self.classes[np.nan_to_num(self.probabilities).argmax(axis=-1)]
        if not self.cells:
            return labels
        nothing: Any = {"U": "", "f": np.nan, "i": -1}.get(labels.dtype.kind, labels.dtype.type())
        return np.ma.array(np.where(self.seen, labels, nothing), mask=~self.seen, fill_value=nothing)

    @property
    def unlike_shares(self) -> Array:
        """``[map]``: the share of its cells with a verdict that are `unlike`; 0 or 1 for a whole map."""
        unlike, seen = (self._by_map(flags).sum(axis=1) for flags in (self.unlike, self.seen))
        return np.asarray(unlike / seen.clip(1))

    def summaries(self) -> list[str]:
        """Give the verdict on each map in a line."""
        return list(map(self._summary, self._probabilities, self._by_map(self.novelty)))

    @property
    def _probabilities(self) -> Array:
        return self.probabilities.reshape(len(self.names), -1, len(self.classes))

    def _by_map(self, array: Array) -> Array:
        return array.reshape(len(self.names), -1)

    def _summary(self, p: Array, novelty: Array) -> str:
        unseen, unlike = np.isnan(novelty), is_unlike(novelty)
        if not self.cells:
            best = f"{self.classes[p.argmax()]} (p = {p.max():.3f})"
            return f"unlike every class; the least bad is {best}" if unlike[0] else best
        counts = np.bincount(p[~unseen & ~unlike].argmax(axis=1), minlength=len(self.classes))
        tally = [*zip(counts, self.classes, strict=True)]
        tally += [(unlike.sum(), "unlike every class"), (unseen.sum(), "with too little sky")]
        return f"of {len(p)} cells, " + ", ".join(f"{count} {label}" for count, label in tally if count)

    def maps(self, index: int = 0) -> dict[str, SkyMap]:
        """Give the cells of one map as maps.

        They are CLASS (a position in `classes`), ``P_<position>``, UNLIKE, NOVELTY and SKY.
        """
        if not self.cells:
            raise InputError("only a model with cells gives maps")
        p = self._probabilities[index]
        novelty, sky = self._by_map(self.novelty)[index], self._by_map(self.sky)[index]
        verdicts = {"CLASS": p.argmax(axis=1), **{f"P_{c}": column for c, column in enumerate(p.T)}}
        verdicts |= {"UNLIKE": is_unlike(novelty), "NOVELTY": novelty}
        columns = {name: np.where(np.isnan(novelty), np.nan, values) for name, values in verdicts.items()}
        return {
            name: SkyMap(values, nest=True, frame=self.frames[index])
            for name, values in (columns | {"SKY": sky}).items()
        }

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write CSV or, for cells, HEALPix FITS with one HDU for each map. Any or all ranks may call this."""
        check_output(path, self.cells)
        write_from_any_rank(path, self._write, overwrite=overwrite)

    def _write(self, path: PathLike, *, overwrite: bool) -> None:
        if str(path).lower().endswith(".csv"):
            write_csv(path, self._rows(), overwrite=overwrite)
            return
        classes = {f"CLASS{c}": str(label) for c, label in enumerate(self.classes)}
        tables = [(self.maps(i), classes | {"SOURCE": name}) for i, name in enumerate(self.names)]
        write_tables(path, tables, overwrite=overwrite)

    def _rows(self) -> Iterator[list[Any]]:
        verdicts = ["label", *(f"p_{c}" for c in self.classes), "unlike", "novelty"]
        yield ["path", *["cell"] * bool(self.cells), *verdicts, "sky"]
        maps = zip(self._probabilities, self._by_map(self.novelty), self._by_map(self.sky), strict=True)
        for name, columns in zip(self.names, maps, strict=True):
            for cell, (p, novelty, sky) in enumerate(zip(*columns, strict=True)):
                yield [name, *[cell] * bool(self.cells), *self._verdict(p, novelty), round(float(sky), 4)]

    def _verdict(self, p: Array, novelty: Array) -> list[Any]:
        if np.isnan(novelty):
            return ["UNSEEN", *[None] * (len(p) + 2)]
        return [str(self.classes[p.argmax()]), *p.tolist(), int(is_unlike(novelty)), round(float(novelty), 3)]
