"""Training on a survey, so that nothing but the sky can tell its classes apart."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.covariance.features import FeatureTable
from skyscat.errors import InputError
from skyscat.learn import latitude
from skyscat.learn.describing import Description, Survey
from skyscat.learn.evening import evened, masks_tell_classes
from skyscat.learn.samples import Block, Spool
from skyscat.learn.training import Model, Options, groups_per_class, train
from skyscat.parallel import World
from skyscat.work import Result, Runner

COMMON = 0.8  # share of a class's cells that must have a feature for it to be used

_BASE_PIXELS = 12
_CORE_SCALES = 4


class Fit(NamedTuple):
    """A model, its columns and their offsets, and whether its maps were degraded and its masks evened."""

    model: Model
    columns: Array
    offsets: Array
    degraded: bool
    evened: bool
    records: list[dict[str, Any]]  # of the maps that were used


class _Census(NamedTuple):
    """What a pass over the maps leaves in memory: a few numbers a map, and some sums."""

    content: Array
    nside: Array
    footprints: Array
    rows: Array
    finite: Array
    departures: Array

    @property
    def used(self) -> Array:
        """Which maps were not skipped."""
        return np.asarray(self.content > 0)


def lone_classes(labels: Array) -> list[str]:
    """Describe the classes that have one map, from which no scatter between maps can be learnt."""
    names, counts = np.unique(labels, return_counts=True)
    return [f"the class {name} has only one map, and needs two or more" for name in names[counts == 1]]


@dataclass(frozen=True)
class Fitting:
    """One training. `labels` and `groups` are numbers, one for each map; `classes` names the labels."""

    survey: Survey
    classes: Array
    labels: Array
    groups: Array | None
    table: FeatureTable
    first_scale: int
    min_sky: float
    options: Options
    runner: Runner
    world: World
    watch: Callable[[int, Result], None] | None = None  # sees each result of this rank

    def __call__(self) -> Fit:
        """Describe every map, choose the features that all classes have, and train."""
        return self.each([(slice(None), self.table)])[0]

    def each(self, parts: Sequence[tuple[slice, FeatureTable]]) -> list[Fit]:
        """Train a model on each run of the table's columns, with the same samples, masks and folds."""
        with Spool() as spool:
            census, records = self._describe(functools.partial(Description, self.survey), spool)
            uneven = masks_tell_classes(census.footprints[census.used], self.labels[census.used])
            if uneven:
                spool.clear()
                task = evened(self.survey, self.labels, census.footprints, census.used)
                census, records = self._describe(task, spool)
            degraded = census.nside[census.used] > (self.survey.treatment.nside or 0)
            # Averaging down leaves its mark on the finest scale.
            first_scale = max(self.first_scale, int(degraded.any() and not degraded.all()))
            fits = [self._fit(spool, census, first_scale, *part) for part in parts]
        return [Fit(*fit, bool(degraded.all()), uneven, records) for fit in fits]

    def _fit(
        self, spool: Spool, census: _Census, first_scale: int, run: slice, table: FeatureTable
    ) -> tuple[Model, Array, Array]:
        columns = self._columns(census, run, first_scale)
        offsets, band = (
            latitude.offsets(census.departures)[:, run][:, columns],
            latitude.bands(self.survey.cells),
        )

        def blocks() -> Iterator[Block]:
            for number, exposure, features in spool:
                yield Block(
                    number, exposure, features[:, run][:, columns] - offsets[band[number % len(band)]]
                )

        core = table.single & (table.coarsest < table.finest[columns].min() + _CORE_SCALES)
        return self._train(blocks, core[columns], census), columns, offsets

    def _describe(
        self, task: Callable[[int], Description], spool: Spool
    ) -> tuple[_Census, list[dict[str, Any]]]:
        count, width, band = len(self.labels), len(self.table.names), latitude.bands(self.survey.cells)
        mine = _Census(
            content=np.zeros(count),
            nside=np.zeros(count),
            footprints=np.zeros((count, self.table.coarsest.max() + 1 + _BASE_PIXELS)),
            rows=np.zeros(len(self.classes)),
            finite=np.zeros((len(self.classes), width)),
            departures=np.zeros((2, latitude.BANDS, width)),
        )
        # A map is hashed once, by the rank that describes it.
        task, records = functools.lru_cache(maxsize=1)(task), []

        def take(index: int, result: Result) -> None:
            rows = np.flatnonzero(result["sky"] >= self.min_sky)
            features = result["features"][rows]
            spool.append(Block(index * len(band) + rows, result["exposure"][rows], features))
            mine.content[index], mine.nside[index] = result["content"], result["nside"]
            mine.footprints[index] = result["footprint"]
            mine.rows[self.labels[index]] += len(rows)
            mine.finite[self.labels[index]] += np.isfinite(features).sum(axis=0)
            mine.departures[:] += latitude.departures(features, band[rows])
            records.append(json.dumps([index, task(index).record()]) + "\n")
            if self.watch:
                self.watch(index, result)

        self.runner.each(self.world, count, task, take)
        census = _Census(*map(self.world.sum, mine))
        if not census.rows.all():
            what = (
                "cell with enough sky; try smaller ones, with a larger --cells"
                if self.survey.cells
                else "map that could be used"
            )
            raise InputError(f"the class {self.classes[census.rows == 0][0]} has no {what}")
        lines = b"".join(self.world.gather("".join(records).encode())).splitlines()
        return census, [record for _, record in sorted(map(json.loads, lines))]

    def _columns(self, census: _Census, run: slice, first_scale: int) -> Array:
        common = census.finite >= (COMMON if self.survey.cells else 1) * census.rows[:, None]
        columns = (common.all(axis=0) & (self.table.finest >= first_scale))[run]
        if not columns.any():
            raise InputError("no scale is left that has enough sky and some power in every map")
        return np.asarray(columns)

    def _train(self, blocks: Callable[[], Iterator[Block]], core: Array, census: _Census) -> Model:
        used, cells = census.used, self.survey.cells
        labels = np.where(used, self.labels, -1)
        contents = np.where(used, census.content, -1 - np.arange(len(used)))
        groups, per_map = merged_groups(self.groups, contents), len(latitude.bands(cells))
        if groups_per_class(labels[used], groups[used]).min() > 1:
            return train(blocks, core, labels, groups, per_map, self.options, self.world)

        # No group can be held out. Parts of groups still tell how far a class scatters, which the
        # novelty needs, but an accuracy on them would flatter.
        if cells:
            labels, per_item = labels.repeat(_BASE_PIXELS), per_map // _BASE_PIXELS
            groups = np.arange(len(labels)) % _BASE_PIXELS
        else:
            groups, per_item = merged_groups(None, contents), 1
            distinct = np.unique(np.c_[labels, groups][used], axis=0)
            if lone := lone_classes(self.classes[distinct[:, 0]]):
                raise InputError("without copies and skipped maps, " + "; ".join(lone))
        model = train(blocks, core, labels, groups, per_item, self.options, self.world)
        return dataclasses.replace(model, held_out=None)


def merged_groups(groups: Array | None, contents: Array) -> Array:
    """Give each map a group, joining those that share a map."""
    _, same = np.unique(contents, return_inverse=True)
    merged = same.copy() if groups is None else groups.copy()
    for content in np.flatnonzero(np.bincount(same) > 1):
        joined = merged[same == content]
        merged[np.isin(merged, joined)] = joined[0]
    # In order of appearance, so that folds do not depend on a file's bytes.
    _, first, index = np.unique(merged, return_index=True, return_inverse=True)
    return np.asarray(np.argsort(np.argsort(first))[index])
