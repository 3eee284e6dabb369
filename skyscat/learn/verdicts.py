"""What any model says of maps or their cells, and how that is written."""

import gzip
import itertools
import shutil
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Array, Arrays, PathLike
from skyscat.errors import InputError, about, check_count
from skyscat.io.drafts import draft_beside
from skyscat.io.output import FITS_ENDINGS, new_file, write_csv
from skyscat.learn.measuring import Samples, original_nside
from skyscat.learn.nuisances import NUISANCES
from skyscat.maps.fields import Field
from skyscat.maps.skymap import SkyMap
from skyscat.pipeline import Observation
from skyscat.pipeline.reading import write_tables
from skyscat.sphere import healpix, resampling
from skyscat.work import memory
from skyscat.work.shared import write_from_any_rank

UNLIKE = 3.0  # the novelty, in deviations, beyond which a sample is unlike the training
MANY_UNLIKE = 0.1  # of a map's cells; of the training's own kind, under 0.02 are flagged
_APPARENT = tuple(f"apparent_{nuisance.name}" for nuisance in NUISANCES)
SHARED_COLUMNS = ("unlike", "novelty", "sky", *_APPARENT, "oddest_feature", "departure")

_LISTED_CELLS = 32  # the nside up to which every cell has a row, with sky or without
_FITS_BLOCK = 2880  # bytes, and those of an empty primary HDU
_MOST_PIXELS = 2**20  # a picture has fewer elements, so an outline samples more than these
_SHOWN = 5  # maps in a repr


def is_unlike(novelty: Array) -> Array:
    """Flag the samples that are far from the training."""
    return np.asarray(novelty > UNLIKE)


def _is_csv(path: PathLike) -> bool:
    return str(path).lower().endswith(".csv")


def check_output(path: PathLike, cells: int | None) -> None:
    """Refuse a file name that a prediction cannot be written to."""
    name = str(path).lower()
    with about(path):
        if not name.endswith((".csv", *FITS_ENDINGS)):
            raise InputError("the output must end in .csv or .fits")
        if name.endswith(FITS_ENDINGS) and not cells:
            raise InputError("only a model trained with `cells=` gives maps; write a .csv")


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Verdicts:
    """Arrays ``[map, ...]``, or ``[map, cell, ...]`` in NESTED order, without `map` for one map.

    Attributes
    ----------
    novelty
        The rank of a sample's distance from the training among those of held-out samples, in the
        deviations of a Gaussian. NaN without enough sky.
    oddest, departure
        The name of the feature that lies furthest from the training, and by how many deviations above it.
        Where a cell is flagged only with its region, they are the region's. "" and NaN without enough sky.
    sky
        The share of the map or cell that was observed.
    apparent
        ``[map]`` for each nuisance, by name: the amount that each map appears to have beyond what the
        simulations held. NaN for an exact model.
    outside
        ``[map]``: whether it is unlike the training with one of those outside what the model allows.
    instruments
        For each map, the same in words; "" if the model finds neither, or cannot tell.
    features
        ``[map, feature]``: those of the model's `feature_names_`, or their means over the cells.
    cells, cell_numbers
        The nside of the cells, and the NESTED number of each. These are all the sphere's, unless they
        are finer than nside 32 and the maps are partial: then they are those that the maps touch.
    names, frames, nsides
        Of each map, as it came.
    outlines
        For cells: what `footprint` unpacks.

    """

    novelty: Array
    oddest: Array
    departure: Array
    sky: Array
    apparent: dict[str, Array]
    outside: Array
    instruments: tuple[str, ...]
    features: Array
    cells: int | None
    cell_numbers: Array
    names: tuple[str, ...]
    frames: tuple[str | None, ...]
    nsides: tuple[int, ...]
    outlines: tuple[Array, ...]

    @property
    def beam(self) -> Array:
        """``[map]``: the `apparent` FWHM, in arcminutes, or off the sphere in pixels."""
        return self.apparent["beam"]

    @property
    def noise(self) -> Array:
        """``[map]``: the `apparent` rms of the noise in a pixel."""
        return self.apparent["noise"]

    @property
    def seen(self) -> Array:
        """Where there is a verdict."""
        return np.asarray(~np.isnan(self.novelty))

    @property
    def unlike(self) -> Array:
        """Where a sample is so far from the training that its verdict cannot be trusted."""
        return is_unlike(self.novelty)

    @property
    def unlike_shares(self) -> Array:
        """``[map]``: the share of its cells with a verdict that are `unlike`; 0 or 1 for a whole map."""
        unlike, seen = (self._by_map(flags).sum(axis=1) for flags in (self.unlike, self.seen))
        return np.asarray(unlike / seen.clip(1))

    def sample_weights(self, of_maps: ArrayLike | None) -> Array:
        """Give each map or cell, in one row, the weight of its map (by default 1), or 0 if not `seen`."""
        of_maps = np.ones(len(self.names)) if of_maps is None else np.asarray(of_maps, float)
        if of_maps.shape != (len(self.names),):
            raise InputError(f"`sample_weight=` needs a number for each of the {len(self.names)} maps")
        if not (weights := self._by_map(self.seen) * of_maps[:, None]).any():
            raise InputError("nothing can be scored: no map with a weight has enough sky")
        return np.asarray(weights.ravel())

    def summaries(self) -> list[str]:
        """Give the verdict on each map in a line."""
        return ["; ".join(filter(None, pair)) for pair in zip(self.findings(), self.instruments, strict=True)]

    def __repr__(self) -> str:
        shown = zip(self.names[:_SHOWN], self.summaries(), strict=False)
        lines = [f"  {name}: {summary}" for name, summary in shown]
        more = [f"  and {len(self.names) - _SHOWN} more"] * (len(self.names) > _SHOWN)
        return "\n".join([f"<{type(self).__name__}>", *lines, *more])

    def _repr_html_(self) -> str:
        import pandas as pd

        columns = {
            "verdict": self.findings(),
            "share unlike": self.unlike_shares,
            "instrument": self.instruments,
        }
        return str(pd.DataFrame(columns, self.names).to_html(max_rows=20, float_format="{:.3g}".format))

    @abstractmethod
    def findings(self) -> list[str]:
        """Give the label or the estimates of each map in a line."""

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write CSV or, for cells, HEALPix FITS with one HDU for each map. Any or all ranks may call this."""
        check_output(path, self.cells)
        write_from_any_rank(path, self._write, overwrite=overwrite)

    def _write(self, path: PathLike, *, overwrite: bool, heading: bool = True) -> None:
        if _is_csv(path):
            write_csv(path, itertools.islice(self._rows(), 0 if heading else 1, None), overwrite=overwrite)
            return
        tables = []
        for index, name in enumerate(self.names):
            apparent = ((f"APP{key.upper()}"[:8], amount) for key, amount in self._apparent(index).items())
            keywords = {"SOURCE": name} | {key: amount for key, amount in apparent if np.isfinite(amount)}
            tables.append((self.maps(index), self._keywords() | keywords))
        write_tables(path, tables, overwrite=overwrite)

    def maps(self, index: int = 0) -> dict[str, SkyMap]:
        """Give the cells of one map as maps: the model's own, then UNLIKE, NOVELTY and SKY."""
        cells = self._nside_of_map(index)
        novelty, sky = self._by_map(self.novelty)[index], self._by_map(self.sky)[index]
        verdicts = self._fits_columns(index) | {"UNLIKE": is_unlike(novelty), "NOVELTY": novelty}
        columns = {name: np.where(np.isnan(novelty), np.nan, values) for name, values in verdicts.items()}
        last = {name.upper(): values for name, values in self._last_columns(index).items()}
        pixels = None if len(self.cell_numbers) == healpix.count(cells) else self.cell_numbers
        return {
            name: SkyMap(values, nest=True, frame=self.frames[index], pixels=pixels, nside=cells)
            for name, values in (columns | {"SKY": sky} | last).items()
        }

    def footprint(self, index: int = 0) -> SkyMap:
        """Give the sky that the cells of one map rest on: 1 where it was observed, in up to 2^20 pixels."""
        self._nside_of_map(index)
        return footprint_of(self.outlines[index], self.frames[index])

    def _nside_of_map(self, index: int) -> int:
        if not self.cells:
            raise InputError("only a model with cells gives maps")
        check_count("index", index, -len(self.names), len(self.names) - 1)
        return self.cells

    def _apparent(self, index: int) -> dict[str, float]:
        return {name: float(f"{by_map.flat[index]:.3g}") for name, by_map in self.apparent.items()}

    def _by_map(self, array: Array) -> Array:
        return array.reshape(len(self.names), -1)

    def _rows(self) -> Iterator[Sequence[object]]:
        """Yield the header of a CSV file, then its rows, in which None stands for NaN."""
        for index, name in enumerate(self.names):
            novelty, sky = self._by_map(self.novelty)[index], self._by_map(self.sky)[index]
            unlike = np.where(np.isnan(novelty), np.array(None), is_unlike(novelty).astype(int))
            oddest = [feature.replace(",", " ") for feature in self._by_map(self.oddest)[index]]  # no quotes
            cause = oddest, self._by_map(self.departure)[index].round(1)
            shared = unlike, novelty.round(3), sky.round(4), *self._apparent(index).values(), *cause
            columns: dict[str, object] = {"path": name, **({"cell": self.cell_numbers} if self.cells else {})}
            columns |= self._csv_columns(index) | dict(zip(SHARED_COLUMNS, shared, strict=True))
            columns |= self._last_columns(index)
            if not index:
                yield list(columns)
            entries = np.stack(np.broadcast_arrays(*(np.array(c, object) for c in columns.values())), axis=1)
            entries[entries != entries] = None  # noqa: PLR0124
            yield from entries[(sky > 0) | ((self.cells or 1) <= _LISTED_CELLS)].tolist()

    def _last_columns(self, index: int) -> dict[str, Array]:
        """Give the model's own columns that follow the shared ones, in both kinds of file."""
        return {}

    @abstractmethod
    def _fits_columns(self, index: int) -> dict[str, Array]:
        """Give the model's own FITS columns for one map."""

    @abstractmethod
    def _keywords(self) -> dict[str, str]:
        """Give the FITS keywords that name what those columns number."""

    @abstractmethod
    def _csv_columns(self, index: int) -> dict[str, Array]:
        """Give the model's own CSV columns for one map."""


def record_of(
    observation: Observation, field: Field, samples: Samples, departures: Array, **more: ArrayLike
) -> Arrays:
    """Give what `fields_of` needs of one map, from its `departures` ``[sample, feature]`` and `more`."""
    oddest = np.nan_to_num(abs(departures)).argmax(axis=1)
    record = {
        "cells": samples.cells,
        "sky": samples.sky,
        "oddest": oddest,
        "departure": departures[np.arange(len(oddest)), oddest],
        "features": samples.mean,
        "nside": original_nside(observation),
        "frame": field.grid.frame or "",
        "apparent": np.full(len(NUISANCES), np.nan),  # these three stand unless a model reads an instrument
        "outside": False,
        "instrument": "",
    }
    if samples.total > 1:
        record["outline"] = outline_of(field)
    return {name: np.asarray(value) for name, value in (record | more).items()}


def outline_of(field: Field) -> Array:
    """Give an nside, then the NESTED pixels at which runs of observed ones start and end, in turn."""
    grid, seen = field.grid, field.footprint > 0
    count, step = grid.ranks.joined(np.array([np.count_nonzero(seen)])).sum(), 1
    while count > _MOST_PIXELS * step**2:
        step *= 2
    if grid.pixels is None:
        pixels = np.flatnonzero(grid.ranks.joined(seen[:: step**2]))
    else:
        pixels = grid.pixels[seen & (grid.pixels % step**2 == 0)] // step**2
    return np.r_[grid.sphere_nside // step, np.setxor1d(pixels, pixels + 1, assume_unique=True)]


def footprint_of(outline: Array, frame: str | None) -> SkyMap:
    """Give a map that is 1 within an outline, and missing elsewhere."""
    pixels = resampling.runs(outline[1::2], outline[2::2])
    if not len(pixels):
        return SkyMap(np.full(12, np.nan), nest=True, frame=frame)
    return SkyMap(np.ones(len(pixels)), nest=True, frame=frame, pixels=pixels, nside=int(outline[0]))


def fields_of(
    results: list[Arrays], own: Sequence[str], cells: int | None, features: Sequence[str], *, single: bool
) -> dict[str, Any]:
    """Stack the `record_of` each map into the fields of `Verdicts`, and a model's `own` arrays."""
    numbers = np.unique(np.concatenate([result["cells"] for result in results]))
    if cells and cells <= _LISTED_CELLS:
        numbers = np.arange(healpix.count(cells))
    maps = 0 if single else slice(None)

    def by_map(name: str) -> Array:
        return np.stack([result[name] for result in results])

    def by_cell(name: str, elsewhere: float = np.nan) -> Array:
        table = np.full((len(results), len(numbers), *results[0][name].shape[1:]), elsewhere)
        for row, result in zip(table, results, strict=True):
            row[np.searchsorted(numbers, result["cells"])] = result[name]
        return np.asarray(table[maps, slice(None) if cells else 0])

    oddest = np.where(np.isnan(by_cell("departure")), -1, by_cell("oddest")).astype(int)
    return {
        **{name: by_cell(name) for name in (*own, "novelty", "departure")},
        "oddest": np.array([*features, ""], object)[oddest, ...],
        **{name: by_map(name)[maps, ...] for name in ("outside", "features")},
        "apparent": {each.name: by_map("apparent")[maps, ..., k] for k, each in enumerate(NUISANCES)},
        "sky": by_cell("sky", 0.0),
        "cells": cells,
        "cell_numbers": numbers,
        "frames": tuple(frame or None for frame in by_map("frame").tolist()),
        "outlines": tuple(result["outline"] for result in results if "outline" in result),
        "nsides": tuple(by_map("nside").tolist()),
        "instruments": tuple(by_map("instrument").tolist()),
    }


class VerdictFile(ExitStack):
    """The output of a job on `count` maps, written a part at a time. Use it in a ``with`` block."""

    def __init__(self, path: PathLike, count: int) -> None:
        super().__init__()
        self._path, self._count = path, count
        with about(path):
            self._draft = self.enter_context(draft_beside(path))
            opened = gzip.open if self._draft.suffix.lower() == ".gz" else open
            self._whole = self.enter_context(opened(self._draft, "wb"))
        self._part = self._draft.with_name(self._draft.name + (".csv" if _is_csv(path) else ".fits"))

    def add(self, verdicts: Verdicts) -> None:
        """Append rows, or FITS extensions. After the first, refuse a job for which the disk has no room."""
        first = not self._whole.tell()
        with about(self._path):
            verdicts._write(self._part, overwrite=True, heading=first)
            if first:
                size = self._part.stat().st_size * self._count / len(verdicts.names)
                memory.require_disk(size, self._part.parent, f"the output for {self._count} maps")
            with self._part.open("rb") as part:
                part.seek(0 if first or _is_csv(self._path) else _FITS_BLOCK)
                shutil.copyfileobj(part, self._whole)
            self._whole.flush()  # so that a full disk is met here

    def finish(self, *, overwrite: bool) -> None:
        """Put the file in its place."""
        with new_file(self._path, overwrite=overwrite) as draft:
            self._whole.close()
            self._draft.replace(draft)
