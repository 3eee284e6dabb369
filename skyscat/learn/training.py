"""From a survey of maps to a dataset in which nothing but the sky tells the labels apart.

Two other things could. Masks that vary with the labels are shared among the maps. And HEALPix
pixels change shape towards the poles, which moves some features of a cell by up to a tenth:
between two close classes, that would tilt the polar cells towards one of them, so it is subtracted.
"""

import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.learn.calibration import Tolerance
from skyscat.learn.dataset import COMMON, GOLDEN, Block, Dataset, Spool, finite_mean, gathered
from skyscat.learn.describing import REGIONS, SIGNATURE, Description, Study, whole_exposure
from skyscat.learn.folds import Strata, merged_groups, originals
from skyscat.learn.gauge import MapMeans
from skyscat.learn.probes import Kind, Probe, ShiftSums, deal
from skyscat.results.descriptor import FeatureTable
from skyscat.sphere import healpix
from skyscat.work import Runner
from skyscat.work.ranks import World
from skyscat.work.runner import Result

_CORE_SCALES = 4  # the finest, which have the most modes, and so the tightest relations
_SIGNIFICANCE = 0.01  # of a difference between the masks of the strata
_BAND_EDGES = (0.6, 0.85)  # in |z|: the equatorial belt, the rim of the polar caps, and their centres
_BANDS = len(_BAND_EDGES) + 1
_MOST_OFFSET = 0.15  # the grid does up to 0.12, to S4 of white skies; a larger trend is the skies' own
_PRIOR_CELLS = 100  # with fewer cells in a band, a measured offset is mostly noise
_FINE_SCALES = 2  # that a beam of a few pixels, or a little noise, changes most
_MOST_MEANS = 1000  # maps whose means every rank keeps


def latitude_bands(cells: int | None, numbers: Array) -> Array:
    """Give the band of some cells. A whole map is one row, in band 0."""
    if not cells:
        return np.zeros(len(numbers), int)
    return np.digitize(abs(healpix.vectors(cells, numbers)[:, 2]), _BAND_EDGES)


def _departures(features: Array, band: Array) -> Array:
    """Give ``[2, band, feature]``: the count and the sum of one map's departures from its own mean.

    No label is involved, so nothing about a held-out map's class can reach a model this way.
    """
    finite = np.isfinite(features)
    member = (band == np.arange(_BANDS)[:, None]).astype(float)
    return np.stack([member @ finite, member @ np.where(finite, features - finite_mean(features), 0)])


class _Tallies(NamedTuple):
    """What a pass over the maps leaves in memory: a few numbers a map, and some sums.

    Attributes
    ----------
    content, signatures, nside, footprints
        By map: two ways to tell its copies; its own resolution; and measures of what is observed of it.
    rows, finite
        By stratum: the number of rows, and of those that have each feature.
    departures
        The sum of `_departures`.

    """

    content: Array
    signatures: Array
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
    """The features that a model uses.

    `columns` flags them in their table, and `places` finds them in the rows of a `TrainingSet`.
    They have `offsets` by latitude. Some are `core`, and some `fine` enough to show the instrument.
    """

    columns: Array
    places: Array
    offsets: Array
    core: Array
    fine: Array


@dataclass(frozen=True)
class TrainingSet:
    """The features of every map, the `records` of those used, and whether their masks were `evened`."""

    study: Study
    spool: Spool
    trials: Spool
    tallies: _Tallies
    shifts: ShiftSums
    records: list[dict[str, Any]]
    means: MapMeans
    evened: bool
    world: World

    @property
    def used(self) -> Array:
        """Which maps were not skipped."""
        return self.tallies.used

    def merged(self, groups: Array) -> Array:
        """Join the groups that hold copies of one map."""
        apart = -1 - np.arange(len(groups))
        same_file = merged_groups(groups, np.where(self.used, self.tallies.content, apart))
        return merged_groups(same_file, originals(self.tallies.signatures))

    def select(self, table: FeatureTable, first_scale: int = 0, start: int = 0) -> Selection:
        """Choose the features that all strata have, from those of a table whose first column is `start`."""
        degraded = self.tallies.nside[self.used] > (self.study.survey.treatment.nside or 0)
        if degraded.any() and not degraded.all():  # averaging leaves its mark on the finest scale
            first_scale = max(first_scale, 1)
        wanted = (COMMON if self.study.cells else 1) * self.tallies.rows[:, None]
        present = self.tallies.finite[:, start : start + len(table.names)] >= wanted
        columns = present.all(axis=0) & (table.finest >= first_scale)
        if not columns.any():
            raise InputError("no scale is left that has enough sky and some power in every map")
        places = start + np.flatnonzero(columns)
        count, total = self.tallies.departures[..., places]
        offsets = (total / (count + _PRIOR_CELLS)).clip(-_MOST_OFFSET, _MOST_OFFSET)
        octave = table.coarsest - table.finest[columns].min()
        core = table.single & (octave < _CORE_SCALES)
        return Selection(columns, places, offsets, core[columns], (core | (octave < _FINE_SCALES))[columns])

    def means_of(self, selection: Selection) -> MapMeans:
        """Give the `means` with the features that a model uses."""
        return self.means._replace(features=self.means.features[:, selection.places])

    def tolerance(self, selection: Selection, *, of_means: bool = False) -> Tolerance | None:
        """Give what the probes have shown of rows, or of their means over a map. None for an exact model."""
        if self.study.instrument.exact:
            return None
        maps = self.means
        return self.shifts.tolerance(selection.places, maps.features, maps.exposure, of_means=of_means)

    def dataset(
        self,
        selection: Selection,
        labels: Array,
        groups: Array,
        to_folds: Callable[[Array, Array], Array],
        *,
        trial: bool = False,
    ) -> Dataset:
        """Label the rows, or those of the `trial`, and deal their groups `to_folds`.

        Each map has a label, or each of its equal parts.
        """
        copies, places = self.study.instrument.copies, selection.places

        def blocks() -> Iterator[Block]:
            for number, exposure, features in self.trials if trial else self.spool:
                band = latitude_bands(self.study.cells, number // copies % self.study.rows)
                yield Block(number, exposure, features[:, places] - selection.offsets[band])

        parts = len(labels) // len(self.used)
        used = self.used.repeat(parts)
        folds = np.full(len(labels), -1)
        folds[used] = to_folds(labels[used], groups[used])
        per_item = self.study.rows * copies // parts
        return Dataset(blocks, len(places), labels, groups, folds, per_item, self.world, copies)


@dataclass(frozen=True)
class Measuring:
    """One pass over the training maps, or two if their masks vary with the `strata`.

    Attributes
    ----------
    kinds
        Those of the probes that are wanted.
    task, watch
        The kind of task, and a function that sees each result of this rank.

    """

    study: Study
    strata: Strata
    table: FeatureTable
    runner: Runner
    world: World
    kinds: tuple[Kind, ...] = ("beam", "noise", "wide", "cut")
    task: type[Description] = Description
    watch: Callable[[int, Result], None] | None = None

    @contextmanager
    def training_set(self) -> Iterator[TrainingSet]:
        """Describe every map. The features are kept until the context ends."""
        with Spool() as spool, Spool() as trials:
            found = self._describe(lambda _: (), spool, trials, evened=False)
            if _masks_tell_strata(found.tallies.footprints[found.used], self.strata.number[found.used]):
                spool.clear()
                trials.clear()
                found = self._describe(self._partners(found.tallies), spool, trials, evened=True)
            yield found

    @functools.cached_property
    def _probes(self) -> dict[int, list[Probe]]:
        whole_skies = self.study.survey.geometry == "healpix" and not self.study.cells
        kinds = [kind for kind in self.kinds if kind != "cut" or whole_skies]
        return deal(kinds, self.strata.number, self.study.instrument)

    def _describe(
        self, partners: Callable[[int], Sequence[Description]], spool: Spool, trials: Spool, *, evened: bool
    ) -> TrainingSet:
        count, strata, width = len(self.strata.number), len(self.strata.names), len(self.table.names)
        mine = _Tallies(
            content=np.zeros(count),
            signatures=np.zeros((count, SIGNATURE)),
            nside=np.zeros(count),
            footprints=np.zeros((count, len(self.table.wavelengths) + REGIONS)),
            rows=np.zeros(strata),
            finite=np.zeros((strata, width)),
            departures=np.zeros((2, _BANDS, width)),
        )
        shifts = ShiftSums.zeros(width)
        records: list[str] = []
        means: list[Array] = []

        def task(index: int) -> Description:
            return self.task(self.study, index, self._probes.get(index, ()), partners(index))

        def take(index: int, result: Result) -> None:
            self._keep_rows(index, result, mine, spool, trials)
            self._keep_shifts(index, result, shifts)
            means.extend(self._means(index, result))
            records.append(f"[{index}, {result['record']}]\n")
            if self.watch:
                self.watch(index, result)

        self.runner.each(self.world, count, task, take, self.task.batching(self.study))
        tallies = _Tallies(*map(self.world.sum, mine))
        if not tallies.rows.all():
            of_cells = "cell with enough sky; try smaller ones, with a larger `cells=`"
            what = of_cells if self.study.cells else "map that could be used"
            raise InputError(f"{self.strata.names[tallies.rows.argmin()]} has no {what}")
        lines = b"".join(self.world.gather("".join(records).encode())).splitlines()
        kept = [record for _, record in sorted(map(json.loads, lines))]
        shifts = ShiftSums(*map(self.world.sum, shifts))
        return TrainingSet(
            self.study, spool, trials, tallies, shifts, kept, self._gathered(means), evened, self.world
        )

    def _keep_rows(self, index: int, result: Result, tallies: _Tallies, spool: Spool, trials: Spool) -> None:
        features, exposure, stratum = result["features"], result["exposure"], self.strata.number[index]
        copies = features.shape[1]
        cells = np.flatnonzero(np.isfinite(features).any(axis=(1, 2))) if self.study.cells else np.array([0])
        numbers = (index * self.study.rows + result["cells"][cells]) * copies
        band = latitude_bands(self.study.cells, result["cells"][cells])
        for copy in range(copies):
            spool.append(Block(numbers + copy, exposure[cells], features[cells, copy]))
            tallies.departures[:] += _departures(features[cells, copy], band)
        for probe in self._probes.get(index, ()):
            if probe.kind == "trial":
                trials.append(Block(numbers, exposure[cells], result[probe.name][cells]))
        tallies.rows[stratum] += len(cells) * copies
        tallies.finite[stratum] += np.isfinite(features[cells]).sum(axis=(0, 1))
        tallies.content[index] = result["content"]
        tallies.signatures[index] = result["signature"]
        tallies.nside[index] = result["nside"]
        tallies.footprints[index] = result["footprint"]

    def _keep_shifts(self, index: int, result: Result, sums: ShiftSums) -> None:
        for probe in self._probes.get(index, ()):
            if probe.kind == "trial" or probe.name not in result:
                continue
            shifts = result[probe.name] - result["features"][:, probe.turn % self.study.instrument.copies]
            if (
                probe.kind == "cut"
            ):  # a share f of the sky departs from the whole by (1 / f - 1) of its variance
                shifts = shifts / math.sqrt(1 / result[f"{probe.name} share"] - 1)
            sums.add(probe.kind, shifts)

    def _means(self, index: int, result: Result) -> Iterator[Array]:
        """Yield the rows of `MapMeans` that one map gives: those of two copies, and of its probes."""
        copies = self.study.instrument.copies
        exposure = whole_exposure(result["features"][:, 0], result["exposure"], self.study.rows)

        def row(features: Array, levels: Array, kind: Kind | None = None) -> Array:
            known = index, kind is not None, kind == "wide", exposure
            return np.concatenate([known, levels, result["amplitude"], finite_mean(features)])

        share_kept = _MOST_MEANS / (len(self.strata.number) * min(copies, 2))
        if index in self._probes or index * GOLDEN % 1 < share_kept:
            for copy in {index % copies, (index + copies // 2) % copies}:
                yield row(result["features"][:, copy], result["levels"][copy])
        for probe in self._probes.get(index, ()):
            if probe.kind in ("beam", "noise", "wide"):
                yield row(result[probe.name], result[f"{probe.name} levels"], probe.kind)

    def _gathered(self, rows: list[Array]) -> MapMeans:
        """Give every rank the rows of all, in the order of the maps."""
        widths = 4, 2, len(self.study.spins or [""]), len(self.table.names)
        table = gathered(np.reshape(rows, (-1, sum(widths))), self.world)
        known, levels, amplitude, features = np.split(table, np.cumsum(widths)[:-1], axis=1)
        index, probed, wide, exposure = known.T
        return MapMeans(index.astype(int), probed > 0, wide > 0, exposure, levels, amplitude, features)

    def _partners(self, tallies: _Tallies) -> Callable[[int], Sequence[Description]]:
        """See each map through a mask drawn from every other stratum too: then all strata see alike."""
        strata, used = self.strata.number, tallies.used
        _, first, kind = np.unique(
            np.c_[tallies.footprints, used], axis=0, return_index=True, return_inverse=True
        )
        members = [np.flatnonzero(used & (strata == stratum)) for stratum in range(len(self.strata.names))]
        partner = functools.lru_cache(maxsize=2 * len(members))(functools.partial(Description, self.study))

        def partners(index: int) -> Sequence[Description]:
            random = np.random.default_rng(index)
            others = (own for stratum, own in enumerate(members) if stratum != strata[index])
            drawn = {first[kind[random.choice(own)]] for own in others}
            return tuple(map(partner, sorted(drawn)))

        return partners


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
