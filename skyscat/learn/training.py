"""From a survey of maps to a dataset in which nothing but the sky tells the labels apart.

Two other things could. Masks that vary with the labels are shared among the maps. And HEALPix
pixels change shape towards the poles, which moves some features of a cell by about a percent:
between two close classes, that would tilt the polar cells towards one of them, so it is subtracted.
"""

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from skyscat import healpix
from skyscat.arrays import Array
from skyscat.covariance.features import FeatureTable
from skyscat.errors import InputError
from skyscat.learn.dataset import Block, Dataset, Spool
from skyscat.learn.describing import Description, Survey
from skyscat.learn.folds import Strata, merged_groups
from skyscat.parallel import World
from skyscat.work import Result, Runner

COMMON = 0.8  # share of a stratum's cells that must have a feature for it to be used
BASE_PIXELS = 12

_CORE_SCALES = 4  # the finest, which have the most modes, and so the tightest relations
_SIGNIFICANCE = 0.01  # of a difference between the masks of the strata
_BAND_EDGES = (0.6, 0.85)  # in |z|: the equatorial belt, the rim of the polar caps, and their centres
_BANDS = len(_BAND_EDGES) + 1
_MOST_OFFSET = 0.03  # the grid does less: a larger trend belongs to the training skies, and is kept
_PRIOR_CELLS = 100  # with fewer cells in a band, a measured offset is mostly noise


@functools.cache
def latitude_bands(cells: int | None) -> Array:
    """Give the band of each cell. A whole map is one row, in band 0."""
    if not cells:
        return np.zeros(1, int)
    z = healpix.vectors(cells, np.arange(healpix.count(cells)))[:, 2]
    return np.digitize(abs(z), _BAND_EDGES)


def _departures(features: Array, band: Array) -> Array:
    """Give ``[2, band, feature]``: the count and the sum of one map's departures from its own mean.

    No label is involved, so nothing about a held-out map's class can reach a model this way.
    """
    finite = np.isfinite(features)
    member = (band == np.arange(_BANDS)[:, None]).astype(float)
    mean = features.sum(axis=0, where=finite) / finite.sum(axis=0).clip(1)
    return np.stack([member @ finite, member @ np.where(finite, features - mean, 0)])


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


class Selection(NamedTuple):
    """The `columns` of a table that a model uses, their `offsets` by latitude, and which are `core`."""

    columns: Array
    offsets: Array
    core: Array
    blocks: Callable[[], Iterator[Block]]


@dataclass(frozen=True)
class TrainingSet:
    """The features of every map, the `records` of those used, and whether their masks were `evened`."""

    survey: Survey
    spool: Spool
    census: _Census
    records: list[dict[str, Any]]
    evened: bool
    world: World

    @property
    def used(self) -> Array:
        """Which maps were not skipped."""
        return self.census.used

    @property
    def per_map(self) -> int:
        """The number of rows that a map can have."""
        return len(latitude_bands(self.survey.cells))

    @property
    def degraded(self) -> Array:
        """Which of the maps that were used came at a finer resolution."""
        return np.asarray(self.census.nside[self.used] > (self.survey.treatment.nside or 0))

    def merged(self, groups: Array) -> Array:
        """Join the groups that hold copies of one map."""
        apart = -1 - np.arange(len(groups))
        return merged_groups(groups, np.where(self.used, self.census.content, apart))

    def select(self, table: FeatureTable, first_scale: int = 0, run: slice = slice(None)) -> Selection:
        """Choose the features that all strata have, from the `run` of columns that `table` describes."""
        if self.degraded.any() and not self.degraded.all():  # averaging leaves its mark on the finest scale
            first_scale = max(first_scale, 1)
        wanted = (COMMON if self.survey.cells else 1) * self.census.rows[:, None]
        columns = (self.census.finite[:, run] >= wanted).all(axis=0) & (table.finest >= first_scale)
        if not columns.any():
            raise InputError("no scale is left that has enough sky and some power in every map")
        count, total = self.census.departures[..., run][..., columns]
        offsets = (total / (count + _PRIOR_CELLS)).clip(-_MOST_OFFSET, _MOST_OFFSET)
        by_cell = offsets[latitude_bands(self.survey.cells)]

        def blocks() -> Iterator[Block]:
            for number, exposure, features in self.spool:
                yield Block(number, exposure, features[:, run][:, columns] - by_cell[number % len(by_cell)])

        core = table.single & (table.coarsest < table.finest[columns].min() + _CORE_SCALES)
        return Selection(columns, offsets, core[columns], blocks)

    def dataset(
        self, selection: Selection, labels: Array, groups: Array, deal: Callable[[Array, Array], Array]
    ) -> Dataset:
        """Label the rows, and `deal` their groups to folds. Each map, or each part of one, has a label."""
        parts = len(labels) // len(self.used)
        used = self.used.repeat(parts)
        folds = np.full(len(labels), -1)
        folds[used] = deal(labels[used], groups[used])
        width = len(selection.core)
        return Dataset(selection.blocks, width, labels, groups, folds, self.per_map // parts, self.world)


@dataclass(frozen=True)
class Measuring:
    """One pass over the training maps, or two if their masks vary with the `strata`."""

    survey: Survey
    strata: Strata
    table: FeatureTable
    min_sky: float
    runner: Runner
    world: World
    watch: Callable[[int, Result], None] | None = None  # sees each result of this rank

    @contextmanager
    def training_set(self) -> Iterator[TrainingSet]:
        """Describe every map. The features are kept until the context ends."""
        with Spool() as spool:
            census, records = self._describe(functools.partial(Description, self.survey), spool)
            uneven = _masks_tell_strata(census.footprints[census.used], self.strata.index[census.used])
            if uneven:
                spool.clear()
                census, records = self._describe(self._through_other_masks(census), spool)
            yield TrainingSet(self.survey, spool, census, records, uneven, self.world)

    def _describe(
        self, task: Callable[[int], Description], spool: Spool
    ) -> tuple[_Census, list[dict[str, Any]]]:
        count, strata, width = len(self.strata.index), len(self.strata.names), len(self.table.names)
        band = latitude_bands(self.survey.cells)
        mine = _Census(
            content=np.zeros(count),
            nside=np.zeros(count),
            footprints=np.zeros((count, self.table.coarsest.max() + 1 + BASE_PIXELS)),
            rows=np.zeros(strata),
            finite=np.zeros((strata, width)),
            departures=np.zeros((2, _BANDS, width)),
        )
        task = functools.lru_cache(maxsize=1)(task)  # so that a map is hashed once
        records = []

        def take(index: int, result: Result) -> None:
            rows = np.flatnonzero(result["sky"] >= self.min_sky)
            features, stratum = result["features"][rows], self.strata.index[index]
            spool.append(Block(index * len(band) + rows, result["exposure"][rows], features))
            mine.content[index] = result["content"]
            mine.nside[index] = result["nside"]
            mine.footprints[index] = result["footprint"]
            mine.rows[stratum] += len(rows)
            mine.finite[stratum] += np.isfinite(features).sum(axis=0)
            mine.departures[:] += _departures(features, band[rows])
            records.append(json.dumps([index, task(index).record()]) + "\n")
            if self.watch:
                self.watch(index, result)

        self.runner.each(self.world, count, task, take)
        census = _Census(*map(self.world.sum, mine))
        if not census.rows.all():
            of_cells = "cell with enough sky; try smaller ones, with a larger `cells=`"
            what = of_cells if self.survey.cells else "map that could be used"
            raise InputError(f"{self.strata.names[census.rows.argmin()]} has no {what}")
        lines = b"".join(self.world.gather("".join(records).encode())).splitlines()
        return census, [record for _, record in sorted(map(json.loads, lines))]

    def _through_other_masks(self, census: _Census) -> Callable[[int], Description]:
        """See each map through a mask drawn from every other stratum too: then all strata see alike."""
        strata, used = self.strata.index, census.used
        _, first, kind = np.unique(
            np.c_[census.footprints, used], axis=0, return_index=True, return_inverse=True
        )
        members = [np.flatnonzero(used & (strata == stratum)) for stratum in range(len(self.strata.names))]
        partner = functools.lru_cache(maxsize=2 * len(members))(functools.partial(Description, self.survey))

        def task(index: int) -> Description:
            random = np.random.default_rng(index)
            others = (own for stratum, own in enumerate(members) if stratum != strata[index])
            drawn = {first[kind[random.choice(own)]] for own in others}
            return Description(self.survey, index, tuple(map(partner, sorted(drawn))))

        return task


def _masks_tell_strata(footprints: Array, strata: Array) -> bool:
    """Test whether any measure of the maps' footprints differs between strata, by its F ratio."""
    footprints = footprints[:, np.ptp(footprints, axis=0) > 1e-6]
    _, index, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    among, within = len(sizes) - 1, len(strata) - len(sizes)  # degrees of freedom
    if not footprints.size or not within:
        return bool(footprints.size)
    from scipy.special import fdtrc

    means = (index == np.arange(len(sizes))[:, None]) @ footprints / sizes[:, None]
    signal = sizes @ (means - footprints.mean(axis=0)) ** 2 / among
    noise = ((footprints - means[index]) ** 2).sum(axis=0) / within
    chance = fdtrc(among, within, signal / (noise + 1e-18))
    return bool(chance.min() * len(chance) < _SIGNIFICANCE)
