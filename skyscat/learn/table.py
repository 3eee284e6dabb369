"""The table of a training's features, in which nothing but the sky tells the labels apart.

Two other things could. Masks that vary with the labels are shared among the maps, and what a cell's place
on the grid does to its features is subtracted.
"""

import dataclasses
import functools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from skyscat.arrays import Array, Arrays, Json
from skyscat.errors import InputError, remark
from skyscat.learn import folds
from skyscat.learn.alterations import PLAIN, SEAM, TOLERATED, TRIAL, WIDE, deal
from skyscat.learn.dataset import COMMON, GOLDEN, Block, Dataset, Spool, finite_mean, gathered, where
from skyscat.learn.folds import Strata
from skyscat.learn.measuring import Sampler
from skyscat.learn.nuisances import Instrument
from skyscat.learn.places import Departures, offsets_at
from skyscat.learn.response import Response
from skyscat.learn.training_map import TrainingMap, batching
from skyscat.pipeline import Survey
from skyscat.results.features import FeatureTable
from skyscat.work import Runner
from skyscat.work.ranks import World

_SIGNIFICANCE = 0.01  # of a difference between the strata, in their masks or resolutions
_MOST_MEANS = 1000  # maps whose mean cell every rank keeps


class Maps(NamedTuple):
    """The maps that were not skipped: their `position`, and what `TrainingMap` gives of each."""

    position: Array
    content: Array
    signature: Array
    degraded: Array
    footprint: Array
    record: Array


class Means(NamedTuple):
    """Some maps and their alterations, each as one row: its features, or their means over its cells."""

    position: Array  # of the row's map
    kind: Array  # of its alteration, or `PLAIN`
    exposure: Array
    levels: Array  # [row, nuisance]
    amplitude: Array  # [row, channel]: the log of the deviation
    features: Array
    shift: Array  # what its alteration did to the features

    def complete(self) -> "Means":
        """Keep the rows that have every feature."""
        return where(self, np.flatnonzero(np.isfinite(self.features).all(axis=1)))

    def plain(self) -> "Means":
        """Keep the complete rows that are not alterations."""
        return where(self, self.kind == PLAIN).complete()

    def of_columns(self, columns: Array) -> "Means":
        """Keep some features."""
        return self._replace(features=self.features[:, columns], shift=self.shift[:, columns])


@dataclass(frozen=True)
class Table:
    """The features of every sample, of which each rank holds its own, and what all know of the maps."""

    sampler: Sampler
    instrument: Instrument
    strata: Strata
    world: World
    spools: dict[str, Spool]  # the rows, by kind: features for `PLAIN` and a trial, and shifts for the others
    maps: Maps
    means: Means
    columns: Array  # the positions of the features in use; at first, all that every stratum has
    offsets: Array  # [term, column]: what `offsets_at` subtracts for a cell's place on the grid
    evened: bool  # whether each map was seen through the masks of other strata too

    @property
    def records(self) -> list[Json]:
        """The record of each map that was used."""
        return [json.loads(record) for record in self.maps.record]

    def select(self, features: FeatureTable, scales: range) -> Self:
        """Keep the `features` that use only these `scales`."""
        first_scale = scales.start
        averaged = self.maps.degraded[:, None].astype(float)
        if not first_scale and _tells_strata(averaged, self.strata.number[self.maps.position]):
            first_scale = 1
            remark(
                f"{averaged.sum():.0f} of {len(averaged)} training maps were averaged down, which marks the "
                "finest scale and varies with the labels, so that scale is left out; "
                "to keep it, give all the maps at one nside"
            )
        kept = ((features.finest >= first_scale) & (features.coarsest < scales.stop))[self.columns]
        if not kept.any():
            raise InputError("no scale is left that has enough sky and some power in every map")
        columns, offsets, means = self.columns[kept], self.offsets[:, kept], self.means.of_columns(kept)
        return dataclasses.replace(self, columns=columns, offsets=offsets, means=means)

    def merged(self, groups: Array) -> Array:
        """Join the groups, one for each map, that hold copies of one map."""
        _, same_file = np.unique(self.maps.content, return_inverse=True)
        for copies in (same_file, folds.originals(self.maps.signature)):
            originals = -1 - np.arange(len(groups))
            originals[self.maps.position] = copies
            groups = folds.merged_groups(groups, originals)
        return groups

    def dataset(
        self, labels: Array, groups: Array, to_folds: Callable[[Array, Array], Array], kind: str = PLAIN
    ) -> Dataset:
        """Label the rows of a `kind`, and deal their groups `to_folds`.

        Each map has a label, or each of its equal parts.
        """
        copies, sampler = self.instrument.copies, self.sampler

        def blocks() -> Iterator[Block]:
            for number, exposure, features in self.spools[kind]:
                offsets = offsets_at(self.offsets, sampler.cells, number // copies % sampler.count)
                yield Block(number, exposure, features[:, self.columns] - offsets)

        parts = len(labels) // len(self.strata.number)
        used = np.isin(np.arange(len(labels)) // parts, self.maps.position)
        dealt = np.full(len(labels), -1)
        dealt[used] = to_folds(labels[used], groups[used])
        per_item = sampler.count * copies // parts
        return Dataset(blocks, len(self.columns), labels, groups, dealt, per_item, self.world, copies)

    def response(self) -> Response | None:
        """Give the trend of the shifts, if some maps were measured through another instrument."""
        means = self.means.complete()
        seams, means = means.shift[means.kind == SEAM], where(means, means.kind != SEAM)
        if (means.kind == PLAIN).all() or not (means.kind == PLAIN).any():
            return None
        response = Response.fitted(means.position, means.levels, means.features)
        return dataclasses.replace(response, seams=seams.T @ seams / len(seams)) if len(seams) else response


@contextmanager
def tabulated(
    survey: Survey,
    sampler: Sampler,
    instrument: Instrument,
    strata: Strata,
    width: int,
    runner: Runner,
    world: World,
    kinds: Sequence[str],
) -> Iterator[Table]:
    """Measure `width` features of every map, and again if their masks vary with the `strata`.

    Some maps get alterations of these `kinds`. The table lasts until the context ends.
    """
    alterations = deal(kinds, strata.number, instrument, sampler.count)

    def plain(position: int) -> TrainingMap:
        return TrainingMap(survey[position], sampler, instrument, alterations.get(position, ()))

    def measure(task_at: Callable[[int], TrainingMap], *, evened: bool) -> Table:
        spools: dict[str, Spool] = defaultdict(lambda: files.enter_context(closing(Spool())))
        maps: list[Maps] = []
        means: list[Means] = []
        rows, finite = np.zeros(len(strata.names)), np.zeros((len(strata.names), width))
        departures = Departures(sampler.cells, width)
        share_kept = _MOST_MEANS / (len(survey) * min(instrument.copies, 2))

        def take(position: int, result: Arrays) -> None:
            kind, copy, features = result["kind"], result["copy"], result["features"]
            copies = features[kind == PLAIN]
            shifts = (features - copies[copy]) * result["gain"][:, None, None]
            seen = np.isfinite(copies).any(axis=(0, 2)) | (not sampler.cells)
            cells, exposure = result["cells"][seen], result["exposure"][seen]
            for own, index, values, shift in zip(kind, copy, features, shifts, strict=True):
                numbers = (position * sampler.count + cells) * len(copies) + index
                stored = values if own in (PLAIN, TRIAL) else shift
                spools[own].append(Block(numbers, exposure, stored[seen]))
            for values in copies[:, seen]:
                rows[strata.number[position]] += len(values)
                finite[strata.number[position]] += np.isfinite(values).sum(axis=0)
                departures.add(values, cells)
            maps.append(Maps(np.array([position]), *(result[name][None] for name in Maps._fields[1:])))
            if position in alterations or position * GOLDEN % 1 < share_kept:
                means.append(_means(position, result, shifts, len(copies)))

        together = batching(sampler, instrument, math.prod(survey.shape or ()))
        runner.each(world, len(survey), task_at, take, together)
        columns = _common_columns(world.sum(rows), world.sum(finite), strata, sampler.cells)
        offsets = departures.offsets(world)
        known = gathered(maps, Maps, world), gathered(means, Means, world).of_columns(columns)
        return Table(sampler, instrument, strata, world, spools, *known, columns, offsets[:, columns], evened)

    with ExitStack() as files:
        table = measure(plain, evened=False)
        if _tells_strata(table.maps.footprint, strata.number[table.maps.position]):
            files.close()
            table = measure(_with_partners(plain, table.maps, strata), evened=True)
        yield table


def _means(position: int, result: Arrays, shifts: Array, copies: int) -> Means:
    """Give the rows of one map: those of two copies far apart, and of the other instruments that it had."""
    far_apart = np.isin(result["copy"], [position % copies, (position + copies // 2) % copies])
    kind = result["kind"]
    kept = np.where(kind == PLAIN, far_apart, np.isin(kind, [*TOLERATED, WIDE, SEAM]))
    shared = position, result["mean exposure"], result["amplitude"]
    positions, exposure, amplitude = (np.array([value] * kept.sum()) for value in shared)
    features, shift = (finite_mean(array[kept].swapaxes(0, 1)) for array in (result["features"], shifts))
    return Means(positions, kind[kept], exposure, result["levels"][kept], amplitude, features, shift)


def _common_columns(rows: Array, finite: Array, strata: Strata, cells: int | None) -> Array:
    """Find the features that every whole map has, or most cells, from the counts of each stratum."""
    if not rows.all():
        no_cell = "has no cell with enough sky; try smaller ones, with a larger `cells=`"
        cause = no_cell if cells else "has no map that could be used"
        raise InputError(f"{strata.names[rows.argmin()]} {cause}")
    usual, in_all = ((finite >= share * rows[:, None]).all(axis=0) for share in (COMMON, 1))
    if not cells and (lost := np.count_nonzero(usual & ~in_all)):
        remark(
            f"{lost} of {usual.sum()} features are left out, because a few training maps have too little sky "
            "or no power at their scales; to keep them, train without those maps"
        )
    return np.flatnonzero(usual if cells else in_all)


def _tells_strata(measures: Array, strata: Array) -> bool:
    """Test whether any of the `measures` ``[map, measure]`` differs between strata, by its F ratio."""
    measures = measures[:, np.ptp(measures, axis=0) > 1e-6]  # by more than float32's rounding
    _, index, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    among, within = len(sizes) - 1, len(strata) - len(sizes)  # degrees of freedom
    if not measures.size or not within:
        return bool(measures.size)
    from scipy.special import fdtrc

    means = (index == np.arange(len(sizes))[:, None]) @ measures / sizes[:, None]
    signal = sizes @ (means - measures.mean(axis=0)) ** 2 / among
    noise = ((measures - means[index]) ** 2).sum(axis=0) / within
    with np.errstate(divide="ignore"):
        chance = fdtrc(among, within, signal / noise)
    return bool(chance.min() * len(chance) < _SIGNIFICANCE)


def _with_partners(
    plain: Callable[[int], TrainingMap], maps: Maps, strata: Strata
) -> Callable[[int], TrainingMap]:
    """See each map through a mask drawn from every other stratum too: then all strata see alike."""
    _, first, kind = np.unique(maps.footprint, axis=0, return_index=True, return_inverse=True)
    alike = maps.position[first[kind]]  # for each map, the first that has its footprint
    members = [alike[strata.number[maps.position] == stratum] for stratum in range(len(strata.names))]
    partner = functools.lru_cache(maxsize=2 * len(members))(plain)

    def task_at(position: int) -> TrainingMap:
        random = np.random.default_rng(position)
        others = (own for stratum, own in enumerate(members) if stratum != strata.number[position])
        partners = sorted({random.choice(own) for own in others})
        return dataclasses.replace(plain(position), partners=tuple(map(partner, partners)))

    return task_at
