"""From a survey of maps to a dataset in which nothing but the sky tells the labels apart.

Two other things could. Masks that vary with the labels are shared among the maps. And HEALPix
pixels change shape towards the poles, which moves some features of a cell by up to a tenth:
between two close classes, that would tilt the polar cells towards one of them, so it is subtracted.
"""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from skyscat import healpix
from skyscat.arrays import Array
from skyscat.descriptor import FeatureTable
from skyscat.errors import InputError
from skyscat.learn.calibration import Tolerance
from skyscat.learn.dataset import COMMON, GOLDEN, Block, Dataset, Spool
from skyscat.learn.describing import (
    KINDS,
    REGIONS,
    SIGNATURE,
    Description,
    Kind,
    Probe,
    Study,
    mean_cell,
    whole_exposure,
)
from skyscat.learn.folds import Strata, merged_groups, originals
from skyscat.learn.gauge import Wholes
from skyscat.parallel import World
from skyscat.work import Result, Runner

_CORE_SCALES = 4  # the finest, which have the most modes, and so the tightest relations
_SIGNIFICANCE = 0.01  # of a difference between the masks of the strata
_BAND_EDGES = (0.6, 0.85)  # in |z|: the equatorial belt, the rim of the polar caps, and their centres
_BANDS = len(_BAND_EDGES) + 1
_MOST_OFFSET = 0.15  # the grid does up to 0.12, to S4 of white skies; a larger trend is the skies' own
_PRIOR_CELLS = 100  # with fewer cells in a band, a measured offset is mostly noise
_FINE_SCALES = 2  # that a beam of a few pixels, or a little noise, changes most

# Probes are few, so that they add under a third to the measuring: a share of the maps, within bounds.
_SMALL_SHARE, _SMALL_PROBES = 0.05, (2, 64)
_WIDE_PROBES = (32, 64, 1280), (8, 16, 96)  # numbers of maps, and of their probes
_LEAST_CUTS = 12  # for a covariance that is better than none
_MOST_WHOLES = 1000  # maps that every rank keeps
_SHIFTING = ("beam", "noise", "whole beam", "whole noise", "wide", "cut")
_VARIANCE = 0.7  # of a tolerated shift, over its square at the nominal amount: that is then 1.2 deviations
_WIDE_VARIANCE = 15  # times that, for four times the shift, is added to what the few wide probes show
_UNFORESEEN = 0.02  # of each feature's tolerated variance, for beams and noise of other shapes
_CUT_SHRINKAGE = 0.4  # towards the diagonal; about Ledoit and Wolf's for so few samples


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
    mean = features.sum(axis=0, where=finite) / finite.sum(axis=0).clip(1)
    return np.stack([member @ finite, member @ np.where(finite, features - mean, 0)])


class _Census(NamedTuple):
    """What a pass over the maps leaves in memory: a few numbers a map, and some sums.

    `shifts` are the sums of the outer products of what each of `_SHIFTING` changed, and `probes`
    ``[kind, feature]`` counts their terms.
    """

    content: Array
    signatures: Array
    nside: Array
    footprints: Array
    rows: Array
    finite: Array
    departures: Array
    shifts: Array
    probes: Array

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
    census: _Census
    records: list[dict[str, Any]]
    wholes: Wholes
    evened: bool
    world: World

    @property
    def used(self) -> Array:
        """Which maps were not skipped."""
        return self.census.used

    def merged(self, groups: Array) -> Array:
        """Join the groups that hold copies of one map."""
        apart = -1 - np.arange(len(groups))
        same_file = merged_groups(groups, np.where(self.used, self.census.content, apart))
        return merged_groups(same_file, originals(self.census.signatures))

    def select(self, table: FeatureTable, first_scale: int = 0, start: int = 0) -> Selection:
        """Choose the features that all strata have, from those of a table whose first column is `start`."""
        degraded = self.census.nside[self.used] > (self.study.survey.treatment.nside or 0)
        if degraded.any() and not degraded.all():  # averaging leaves its mark on the finest scale
            first_scale = max(first_scale, 1)
        wanted = (COMMON if self.study.cells else 1) * self.census.rows[:, None]
        present = self.census.finite[:, start : start + len(table.names)] >= wanted
        columns = present.all(axis=0) & (table.finest >= first_scale)
        if not columns.any():
            raise InputError("no scale is left that has enough sky and some power in every map")
        places = start + np.flatnonzero(columns)
        count, total = self.census.departures[..., places]
        offsets = (total / (count + _PRIOR_CELLS)).clip(-_MOST_OFFSET, _MOST_OFFSET)
        octave = table.coarsest - table.finest[columns].min()
        core = table.single & (octave < _CORE_SCALES)
        return Selection(columns, places, offsets, core[columns], (core | (octave < _FINE_SCALES))[columns])

    def wholes_of(self, selection: Selection) -> Wholes:
        """Give the `wholes` with the features that a model uses."""
        return self.wholes._replace(features=self.wholes.features[:, selection.places])

    def tolerance(self, selection: Selection, *, of_wholes: bool = False) -> Tolerance | None:
        """Give what the probes have shown of rows or, `of_wholes`, of mean cells. None if there were none."""
        if self.study.instrument.exact:
            return None
        places = selection.places
        counts = self.census.probes[:, places].clip(1)
        moments = self.census.shifts[:, places][:, :, places] / np.sqrt(counts[:, :, None] * counts[:, None])
        beam, noise, whole_beam, whole_noise, wide, cut = moments
        instrument = _VARIANCE * (whole_beam + whole_noise if of_wholes else beam + noise)
        instrument += _UNFORESEEN * np.diag(instrument.diagonal())
        wide += _WIDE_VARIANCE * instrument
        measured = counts[-1] >= _LEAST_CUTS / 2
        if of_wholes or not measured.any():
            return Tolerance(instrument, wide)
        # What a cut leaves no room for is missing under such a mask anyway, and may have any variance.
        variances = np.where(measured, cut.diagonal(), np.nanvar(self.wholes.features[:, places], axis=0))
        mask = (1 - _CUT_SHRINKAGE) * cut * np.outer(measured, measured) + _CUT_SHRINKAGE * np.diag(variances)
        return Tolerance(instrument, wide, mask, float(np.median(self.wholes.exposure)))

    def dataset(
        self,
        selection: Selection,
        labels: Array,
        groups: Array,
        deal: Callable[[Array, Array], Array],
        *,
        trial: bool = False,
    ) -> Dataset:
        """Label the rows, or those of the `trial`, and `deal` their groups to folds.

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
        folds[used] = deal(labels[used], groups[used])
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
            if _masks_tell_strata(found.census.footprints[found.used], self.strata.number[found.used]):
                spool.clear()
                trials.clear()
                found = self._describe(self._partners(found.census), spool, trials, evened=True)
            yield found

    @functools.cached_property
    def _probes(self) -> dict[int, list[Probe]]:
        """Deal the probes to maps, evenly among the strata."""
        order, study = np.argsort(self.strata.number, kind="stable"), self.study
        wanted = {"trial": len(order)}
        if not study.instrument.exact or study.instrument.ranged:
            wanted["wide"] = round(np.interp(len(order), *_WIDE_PROBES))
        if not study.instrument.exact:
            wanted["beam"] = wanted["noise"] = np.clip(round(_SMALL_SHARE * len(order)), *_SMALL_PROBES)
            cuts = min(round(_SMALL_SHARE * len(order)), _SMALL_PROBES[1])
            wanted["cut"] = cuts * (
                cuts >= _LEAST_CUTS and study.survey.geometry == "healpix" and not study.cells
            )
        probes = defaultdict(list)
        for kind in self.kinds:
            start = (KINDS.index(kind) + 0.5) / len(KINDS)  # so that no map gets them all
            count = wanted.get(kind, 0)
            for turn in range(count):
                position = int((turn + start) / count * len(order))
                probes[order[position]].append(Probe(kind, turn))
        return dict(probes)

    def _describe(
        self, partners: Callable[[int], Sequence[Description]], spool: Spool, trials: Spool, *, evened: bool
    ) -> TrainingSet:
        count, strata, width = len(self.strata.number), len(self.strata.names), len(self.table.names)
        mine = _Census(
            content=np.zeros(count),
            signatures=np.zeros((count, SIGNATURE)),
            nside=np.zeros(count),
            footprints=np.zeros((count, len(self.table.wavelengths) + REGIONS)),
            rows=np.zeros(strata),
            finite=np.zeros((strata, width)),
            departures=np.zeros((2, _BANDS, width)),
            shifts=np.zeros((len(_SHIFTING), width, width)),
            probes=np.zeros((len(_SHIFTING), width)),
        )
        records: list[str] = []
        wholes: list[Array] = []

        def task(index: int) -> Description:
            return self.task(self.study, index, self._probes.get(index, ()), partners(index))

        def take(index: int, result: Result) -> None:
            self._keep_rows(index, result, mine, spool, trials)
            self._keep_shifts(index, result, mine)
            wholes.extend(self._wholes(index, result))
            records.append(f"[{index}, {result['record']}]\n")
            if self.watch:
                self.watch(index, result)

        self.runner.each(self.world, count, task, take)
        census = _Census(*map(self.world.sum, mine))
        if not census.rows.all():
            of_cells = "cell with enough sky; try smaller ones, with a larger `cells=`"
            what = of_cells if self.study.cells else "map that could be used"
            raise InputError(f"{self.strata.names[census.rows.argmin()]} has no {what}")
        lines = b"".join(self.world.gather("".join(records).encode())).splitlines()
        kept = [record for _, record in sorted(map(json.loads, lines))]
        return TrainingSet(
            self.study, spool, trials, census, kept, self._gathered(wholes), evened, self.world
        )

    def _keep_rows(self, index: int, result: Result, census: _Census, spool: Spool, trials: Spool) -> None:
        features, exposure, stratum = result["features"], result["exposure"], self.strata.number[index]
        copies = features.shape[1]
        cells = np.flatnonzero(np.isfinite(features).any(axis=(1, 2))) if self.study.cells else np.array([0])
        numbers = (index * self.study.rows + result["cells"][cells]) * copies
        band = latitude_bands(self.study.cells, result["cells"][cells])
        for copy in range(copies):
            spool.append(Block(numbers + copy, exposure[cells], features[cells, copy]))
            census.departures[:] += _departures(features[cells, copy], band)
        for probe in self._probes.get(index, ()):
            if probe.kind == "trial":
                trials.append(Block(numbers, exposure[cells], result[f"trial {probe.turn}"][cells]))
        census.rows[stratum] += len(cells) * copies
        census.finite[stratum] += np.isfinite(features[cells]).sum(axis=(0, 1))
        census.content[index] = result["content"]
        census.signatures[index] = result["signature"]
        census.nside[index] = result["nside"]
        census.footprints[index] = result["footprint"]

    def _keep_shifts(self, index: int, result: Result, census: _Census) -> None:
        def add(kind: str, shifts: Array) -> None:
            census.probes[_SHIFTING.index(kind)] += np.isfinite(shifts).sum(axis=0)
            shifts = np.nan_to_num(shifts)
            census.shifts[_SHIFTING.index(kind)] += shifts.T @ shifts

        for kind, turn in self._probes.get(index, ()):
            if kind not in _SHIFTING or f"{kind} {turn}" not in result:
                continue
            shifts = result[f"{kind} {turn}"] - result["features"][:, turn % self.study.instrument.copies]
            if kind == "cut":  # a share f of the sky departs from the whole by (1 / f - 1) of its variance
                add(kind, shifts / math.sqrt(1 / result[f"cut {turn} share"] - 1))
            else:
                add(kind, shifts)
            if kind in ("beam", "noise"):
                add(f"whole {kind}", mean_cell(shifts)[None])

    def _wholes(self, index: int, result: Result) -> Iterator[Array]:
        """Yield the rows of `Wholes` that one map gives, each as one array."""
        copies = self.study.instrument.copies
        exposure = whole_exposure(result["features"][:, 0], result["exposure"], self.study.rows)
        if index in self._probes or index * GOLDEN % 1 < _MOST_WHOLES / (
            len(self.strata.number) * min(copies, 2)
        ):
            means = mean_cell(result["features"])
            for copy in {index % copies, (index + copies // 2) % copies}:
                yield np.r_[
                    index, False, False, exposure, result["levels"][copy], result["amplitude"], means[copy]
                ]
        for kind, turn in self._probes.get(index, ()):
            if kind in ("beam", "noise", "wide"):
                levels, features = result[f"{kind} {turn} levels"], mean_cell(result[f"{kind} {turn}"])
                yield np.r_[index, True, kind == "wide", exposure, levels, result["amplitude"], features]

    def _gathered(self, rows: list[Array]) -> Wholes:
        """Give every rank the rows of all, in the order of the maps."""
        count = int(self.world.sum(np.array([len(rows)]))[0])
        table = np.frombuffer(b"".join(self.world.gather(np.array(rows, float).tobytes())))
        width = len(self.table.names)
        table = table.reshape(count, -1) if count else np.empty((0, 7 + width))
        table = table[np.argsort(table[:, 0], kind="stable")]
        index, probed, wide, exposure = table[:, :4].T
        return Wholes(
            index.astype(int),
            probed > 0,
            wide > 0,
            exposure,
            table[:, 4:6],
            table[:, 6:-width],
            table[:, -width:],
        )

    def _partners(self, census: _Census) -> Callable[[int], Sequence[Description]]:
        """See each map through a mask drawn from every other stratum too: then all strata see alike."""
        strata, used = self.strata.number, census.used
        _, first, kind = np.unique(
            np.c_[census.footprints, used], axis=0, return_index=True, return_inverse=True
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
