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
    names, frames
        Of each map.

    """

    classes: Array
    probabilities: Array
    novelty: Array
    sky: Array
    cells: int | None
    names: tuple[str, ...]
    frames: tuple[str | None, ...]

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

    def summaries(self) -> list[str]:
        """Give the verdict on each map in a line."""
        lines, shape = [], (len(self.names), -1)
        for p, seen, unlike in zip(
            self.probabilities.reshape(*shape, len(self.classes)),
            self.seen.reshape(shape),
            self.unlike.reshape(shape),
            strict=True,
        ):
            if not self.cells:
                best = f"{self.classes[p.argmax()]} (p = {p.max():.3f})"
                lines.append(f"unlike every class; the least bad is {best}" if unlike[0] else best)
                continue
            counts = np.bincount(p[seen & ~unlike].argmax(axis=1), minlength=len(self.classes))
            tally = [
                *zip(counts, self.classes, strict=True),
                (unlike.sum(), "unlike every class"),
                ((~seen).sum(), "with too little sky"),
            ]
            lines.append(
                f"of {len(seen)} cells, " + ", ".join(f"{count} {label}" for count, label in tally if count)
            )
        return lines

    def maps(self, index: int = 0) -> dict[str, SkyMap]:
        """Give the cells of one map as maps.

        They are CLASS (a position in `classes`), ``P_<position>``, UNLIKE, NOVELTY and SKY.
        """
        if not self.cells:
            raise InputError("only a model with cells gives maps")
        p = self.probabilities.reshape(len(self.names), -1, len(self.classes))[index]
        novelty, sky = (array.reshape(len(self.names), -1)[index] for array in (self.novelty, self.sky))
        verdicts = {"CLASS": p.argmax(axis=1), **{f"P_{c}": column for c, column in enumerate(p.T)}}
        verdicts |= {"UNLIKE": is_unlike(novelty), "NOVELTY": novelty}
        columns = {name: np.where(np.isnan(novelty), np.nan, values) for name, values in verdicts.items()}
        return {
            name: SkyMap(values, nest=True, frame=self.frames[index])
            for name, values in (columns | {"SKY": sky}).items()
        }

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write CSV or, for cells, HEALPix FITS with one HDU for each map."""
        check_output(path, self.cells)
        if str(path).lower().endswith(".csv"):
            write_csv(path, self._rows(), overwrite=overwrite)
            return
        classes = {f"CLASS{c}": str(label) for c, label in enumerate(self.classes)}
        tables = [(self.maps(i), classes | {"SOURCE": name}) for i, name in enumerate(self.names)]
        write_tables(path, tables, overwrite=overwrite)

    def _rows(self) -> Iterator[list[Any]]:
        yield [
            "path",
            *["cell"] * bool(self.cells),
            "label",
            *(f"p_{c}" for c in self.classes),
            "unlike",
            "novelty",
            "sky",
        ]
        shape = len(self.names), -1
        probabilities = self.probabilities.reshape(*shape, len(self.classes))
        for name, *columns in zip(
            self.names, probabilities, self.novelty.reshape(shape), self.sky.reshape(shape), strict=True
        ):
            for cell, (p, novelty, sky) in enumerate(zip(*columns, strict=True)):
                verdict: list[Any] = ["UNSEEN", *[None] * (len(p) + 2)]
                if not np.isnan(novelty):
                    verdict = [
                        str(self.classes[p.argmax()]),
                        *p.tolist(),
                        int(is_unlike(novelty)),
                        round(float(novelty), 3),
                    ]
                yield [name, *[cell] * bool(self.cells), *verdict, round(float(sky), 4)]
