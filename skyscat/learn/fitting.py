"""Training on a survey, so that nothing but the sky can tell its classes apart."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skyscat._typing import Array
from skyscat.covariance.features import FeatureTable
from skyscat.errors import InputError
from skyscat.learn.describing import Description, Survey
from skyscat.learn.samples import Block, Spool
from skyscat.learn.training import Model, Options, train
from skyscat.parallel import World
from skyscat.work import Result, Runner

COMMON = 0.8  # share of a class's cells that must have a feature for it to be used

_SIGNIFICANCE = 0.01


class Fit(NamedTuple):
    """A model, the columns that it uses, and whether its maps were degraded and its masks evened."""

    model: Model
    columns: Array
    degraded: bool
    evened: bool


@dataclass
class _Census:
    """What a pass over the maps leaves in memory: a few numbers a map, and counts by class."""

    identity: Array
    footprints: Array
    finite: Array


def _describe(
    task: Callable[[int], Description],
    labels: Array,
    table: FeatureTable,
    min_sky: float,
    spool: Spool,
    runner: Runner,
    world: World,
) -> _Census:
    count, scales = len(labels), table.coarsest.max() + 1
    census = _Census(
        np.zeros((count, 2)),
        np.zeros((count, scales + 12)),
        np.zeros((labels.max() + 1, 1 + len(table.names))),
    )

    def take(index: int, result: Result) -> None:
        rows = np.flatnonzero(result["sky"] >= min_sky)
        features = result["features"][rows]
        spool.append(Block(index * len(result["sky"]) + rows, result["exposure"][rows], features))
        census.identity[index], census.footprints[index] = result["identity"], result["footprint"]
        census.finite[labels[index]] += np.r_[len(rows), np.isfinite(features).sum(axis=0)]

    runner.each(world, count, task, take)
    return _Census(world.sum(census.identity), world.sum(census.footprints), world.sum(census.finite))


def masks_tell_classes(footprints: Array, labels: Array) -> bool:
    """Test whether any measure of the maps' footprints differs between classes, by its F ratio."""
    footprints = footprints[:, np.ptp(footprints, axis=0) > 1e-6]
    classes, index, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if not footprints.size or len(labels) == len(classes):
        return bool(footprints.size)
    from scipy.special import fdtrc

    means = (index == np.arange(len(classes))[:, None]) @ footprints / sizes[:, None]
    between = sizes @ (means - footprints.mean(axis=0)) ** 2 / (len(classes) - 1)
    within = ((footprints - means[index]) ** 2).sum(axis=0) / (len(labels) - len(classes))
    chance = fdtrc(len(classes) - 1, len(labels) - len(classes), between / (within + 1e-18))
    return bool(chance.min() * len(chance) < _SIGNIFICANCE)


def _evened(survey: Survey, labels: Array, census: _Census, used: Array) -> Callable[[int], Description]:
    """See each map through a mask drawn from every other class too: then all classes see alike."""
    _, first, kind = np.unique(np.c_[census.footprints, used], axis=0, return_index=True, return_inverse=True)
    members = [np.flatnonzero(used & (labels == label)) for label in range(labels.max() + 1)]
    partner = functools.lru_cache(maxsize=2 * len(members))(functools.partial(Description, survey))

    def task(index: int) -> Description:
        random = np.random.default_rng(index)
        drawn = {first[kind[random.choice(m)]] for label, m in enumerate(members) if label != labels[index]}
        return Description(survey, index, tuple(map(partner, sorted(drawn))))

    return task


def _merged(groups: Array | None, contents: Array) -> Array:
    """Give each map a group, joining those that share a map."""
    _, same = np.unique(contents, return_inverse=True)
    merged = same.copy() if groups is None else groups.copy()
    for content in np.flatnonzero(np.bincount(same) > 1):
        joined = merged[same == content]
        merged[np.isin(merged, joined)] = joined[0]
    # In order of appearance, so that folds do not depend on a file's bytes.
    _, first, index = np.unique(merged, return_index=True, return_inverse=True)
    return np.asarray(np.argsort(np.argsort(first))[index])


def fit_survey(
    survey: Survey,
    classes: Array,
    labels: Array,
    groups: Array | None,
    table: FeatureTable,
    first_scale: int,
    min_sky: float,
    options: Options,
    runner: Runner,
    world: World,
) -> Fit:
    """Describe every map, choose the features that all classes have, and train."""
    with Spool() as own, Spool() as even:
        spool, census = (
            own,
            _describe(functools.partial(Description, survey), labels, table, min_sky, own, runner, world),
        )
        used = census.identity[:, 1] > 0
        _check_classes(classes, np.bincount(labels[used], minlength=len(classes)), "map that could be used")
        evened = masks_tell_classes(census.footprints[used], labels[used])
        if evened:
            spool, census = (
                even,
                _describe(_evened(survey, labels, census, used), labels, table, min_sky, even, runner, world),
            )
            used = census.identity[:, 1] > 0
        _check_classes(
            classes, census.finite[:, 0], "cell with enough sky" if survey.cells else "map with sky"
        )

        # Averaging down leaves its mark on the finest scale.
        sizes = np.unique(census.identity[used, 1])
        degraded = sizes > survey.treatment.nside
        first_scale = max(first_scale, int(degraded.any() and not degraded.all()))
        common = census.finite[:, 1:] >= (COMMON if survey.cells else 1) * census.finite[:, :1]
        columns = common.all(axis=0) & (table.finest >= first_scale)
        if not columns.any():
            raise InputError("no scale is left that has enough sky and some power in every map")

        def blocks() -> Iterator[Block]:
            return (block._replace(features=block.features[:, columns]) for block in spool)

        group = _merged(groups, np.where(used, census.identity[:, 0], -1 - np.arange(len(used))))
        per_map = 12 * survey.cells**2 if survey.cells else 1
        model = train(blocks, int(columns.sum()), np.where(used, labels, -1), group, per_map, options, world)
    return Fit(model, columns, bool(degraded.all()), evened)


def _check_classes(classes: Array, counts: Array, what: str) -> None:
    if not counts.all():
        raise InputError(f"the class {classes[counts == 0][0]} has no {what}")
