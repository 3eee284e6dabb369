"""Kernel ridge regression from moments that are reduced over ranks, scored on held-out groups.

Everything is fitted once for each fold's complement, and last for all rows: these are the "sets".
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from skyscat.arrays import Array
from skyscat.errors import InputError, check_count
from skyscat.learn.discriminant import one_blas_thread
from skyscat.learn.moments import Labelled, Rows, class_moments, shrunk
from skyscat.learn.regress_errors import HeldOutErrors, Misses, Spread, evaluate, fit_spread
from skyscat.learn.regress_surface import Basis, Reading, Surface, read
from skyscat.learn.samples import Block
from skyscat.learn.training import FOLDS
from skyscat.parallel import World

LEAST_GROUPS = 3
MOST_CENTRES = 4000
MOST_MISSES = 100_000  # held-out rows that every rank keeps, for the error bars

_PENALTIES = 10 ** np.arange(-10, 2.1, 0.25)  # on the roughness, against the mean squared error
_REFINEMENTS = 3  # of the projection
_GAIN = 0.97  # of the held-out squared error, for which a further stage is taken
_STRETCH = 0.35  # the power of the mean squared slope; at 1/2, a weak direction is lost for good


class Options(NamedTuple):
    """The choices that `Regressor` and `SkyRegressor` share."""

    centres: int
    penalty: float | None

    def check(self) -> None:
        """Refuse an impossible choice."""
        check_count("centres", self.centres, 0, MOST_CENTRES)
        number = isinstance(self.penalty, int | float | np.number)
        if self.penalty is not None and not (number and 0 < self.penalty < np.inf):
            raise InputError(f"penalty must be None or positive, not {self.penalty!r}")


class Verdict(NamedTuple):
    """Estimates and their standard errors ``[row, target]``, and the novelty of each row."""

    values: Array
    errors: Array
    novelty: Array


@dataclass(frozen=True, eq=False)
class Model:
    """A calibrated regression.

    Attributes
    ----------
    mean, deviation, correlation
        Of the features. Those of no deviation are ignored, and are absent from `correlation`.
    level, scale, span
        The labels' mean, deviation, and ``[(least, greatest), target]``.
    surface, spread
        Give standardised labels and their errors, from standardised features.
    typical
        The mean and deviation of the log distance of held-out samples.

    """

    mean: Array
    deviation: Array
    correlation: Array
    level: Array
    scale: Array
    span: Array
    surface: Surface
    spread: Spread
    typical: Array
    held_out: HeldOutErrors

    def arrays(self) -> dict[str, Array]:
        """Give every array that `judge` uses, by name."""
        own = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        cues = {"cue_span": self.spread.span, "cue_weights": self.spread.weights}
        return own | self.surface.basis._asdict() | {"weights": self.surface.weights} | cues

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array], held_out: HeldOutErrors) -> "Model":
        """Undo `arrays`."""
        own = dict(arrays)
        surface = Surface(Basis(own.pop("projection"), own.pop("centres")), own.pop("weights"))
        spread = Spread(own.pop("cue_span"), own.pop("cue_weights"))
        return cls(surface=surface, spread=spread, held_out=held_out, **own)

    def judge(self, features: Array, exposure: Array) -> Verdict:
        """Estimate the labels; NaN for a row without features.

        The novelty is the larger of the deviations by which a row lies beyond the typical distance,
        and the error bars by which an estimate lies outside the labels of the training.
        """
        x = _standardised(features, self.mean, self.deviation)
        with one_blas_thread():
            reading = read(self.surface, np.zeros(x.shape[1]), self.correlation, x)
        exposure = np.where(exposure > 0, exposure, np.nan)
        values, errors = self.level + self.scale * reading.values, self.scale * self.spread(reading, exposure)
        far = (reading.distance + np.log(exposure) - self.typical[0]) / self.typical[1]
        outside = (np.maximum(self.span[0] - values, values - self.span[1]) / errors).max(axis=1)
        return Verdict(values, errors, np.where(outside > 0, np.maximum(far, outside), far))


def numeric(labels: Any, count: int) -> Array:
    """Check labels, and give them as floats: ``[sample]`` or ``[sample, target]``."""
    try:
        values = np.ma.filled(np.ma.array(labels, subok=False), 0)
        if values.dtype.kind == "c":
            raise TypeError
        values = np.where(np.ma.getmask(labels), np.nan, values.astype(np.float64))
    except (TypeError, ValueError):
        raise InputError("the labels of a regression must be real numbers") from None
    if values.ndim not in (1, 2) or len(values) != count or not values.size:
        raise InputError(f"there must be {count} labels or rows of labels, not the shape {values.shape}")
    if len(bad := np.argwhere(~np.isfinite(values))):
        raise InputError(f"the label of sample {bad[0, 0]} is missing or not finite")
    return values


def label_span(labels: Array) -> Array:
    """Give ``[(least, greatest), target]``, which must differ."""
    span = np.array([labels.min(axis=0), labels.max(axis=0)])
    if (same := span[0] == span[1]).any():
        raise InputError(f"a label is {span[0, same][0]:g} for every sample, so there is nothing to learn")
    return span


def assign_folds(labels: Array, groups: Array) -> Array:
    """Give each item's fold. Groups are dealt in the order of their labels, so each fold spans the range."""
    _, index, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < LEAST_GROUPS:
        raise InputError(
            f"a regression needs at least {LEAST_GROUPS} independent groups for its error bars, "
            f"and there are {len(sizes)}"
        )
    order = np.argsort(np.bincount(index, labels[:, 0]) / sizes, kind="stable")
    return np.asarray(np.argsort(order)[index] % FOLDS)


def train(
    blocks: Callable[[], Iterable[Block]],
    width: int,
    labels: Array,
    groups: Array,
    per_item: int,
    options: Options,
    world: World,
) -> Model:
    """Fit a model to this rank's `blocks` and those of the others.

    Row number n belongs to item ``n // per_item``, of which `labels` ``[item, target]`` gives the
    numbers, NaN for an item without rows, and `groups` the group.
    """
    used = ~np.isnan(labels[:, 0])
    fold_of = np.zeros(len(labels), int)
    fold_of[used] = assign_folds(labels[used], groups[used])
    folds, span = fold_of.max() + 1, label_span(labels[used])
    level, scale = labels[used].mean(axis=0), labels[used].std(axis=0)

    def rows(prepare: Callable[[Array], Array] = np.asarray) -> Iterator[Labelled]:
        for number, exposure, features in blocks():
            item = number // per_item
            yield Labelled(number, exposure, prepare(features), 0 * item, groups[item], fold_of[item])

    with one_blas_thread():
        moments = class_moments(rows, folds, 1, width, world)
        if not moments.counts.all():
            raise InputError("fewer than two groups have a sample with every feature")
        mean, deviation = moments.means[-1, 0], np.sqrt(moments.covariances[-1, 0].diagonal().clip(0))
        deviation = np.where(deviation > 1e-12 * abs(mean), deviation, 0)
        if not (varying := int(np.count_nonzero(deviation))):
            raise InputError("every feature is constant: the samples are all alike")
        standard = functools.partial(rows, lambda features: _standardised(features, mean, deviation))
        moments = class_moments(standard, folds, 1, varying, world)
        correlations = shrunk(moments, "auto", standard, world)[:, 0]
        training = _Training(
            standard, lambda n: (labels[n // per_item] - level) / scale, folds, options, world
        )
        surfaces = training.surfaces(varying)
        misses = training.misses(surfaces, moments.means[:, 0], correlations)
        distances = misses.reading.distance + np.log(misses.exposure)
        unsure = np.sqrt(1 + 4 / len(np.unique(misses.group)))
        return Model(
            mean,
            deviation,
            correlations[-1],
            level,
            scale,
            span,
            surfaces[-1],
            fit_spread(misses),
            np.array([distances.mean(), max(distances.std() * unsure, 0.05)]),
            evaluate(misses, level, scale),
        )


def _standardised(features: Array, mean: Array, deviation: Array) -> Array:
    varying = deviation > 0
    return np.asarray((features[:, varying] - mean[varying]) / deviation[varying])


def _drawn(parts: Iterable[tuple[Array, Array]], count: int, width: int, world: World) -> Array:
    """Give every rank the same `count` rows, spread evenly over their numbers, whoever holds them."""

    def least(table: Array) -> Array:
        return table[np.argsort(table[:, 0], kind="stable")[:count]]

    kept = [np.empty((0, 1 + width))]
    for number, values in parts:
        kept.append(np.c_[number * (np.sqrt(5) - 1) / 2 % 1, values])
        if sum(map(len, kept)) > 2 * count:
            kept = [least(np.vstack(kept))]
    joined = b"".join(world.gather(least(np.vstack(kept)).tobytes()))
    return least(np.frombuffer(joined).reshape(-1, 1 + width))[:, 1:]


def _ridge_path(products: Array, basis: Basis, penalties: Array) -> Array:
    """Give the weights ``[penalty, function, target]``, from the sums of products of (functions, labels)."""
    roughness = basis.roughness()
    size, mean = len(roughness), products[0, 1:] / products[0, 0]
    covariance = products[1:, 1:] / products[0, 0] - np.outer(mean, mean)
    variances, axes = linalg.eigh(covariance[:size, :size], roughness)
    pull = axes.T @ covariance[:size, size:]
    weights = axes @ (pull / (variances.clip(0) + penalties[:, None])[..., None])
    return np.concatenate([(mean[size:] - mean[:size] @ weights)[:, None], weights], axis=1)


def _squared_errors(products: Array, weights: Array) -> Array:
    """Give the sums ``[penalty, target]`` over the rows of which `products` are the moments."""
    size = weights.shape[1]
    cross = weights * (products[:size, :size] @ weights - 2 * products[:size, size:])
    return np.asarray((cross.sum(axis=1) + products.diagonal()[size:]).clip(1e-12 * products[0, 0] + 1e-300))


@dataclass(frozen=True)
class _Training:
    """Passes over rows of standardised features. `labels` gives standardised ones by row number."""

    rows: Rows
    labels: Callable[[Array], Array]
    folds: int
    options: Options
    world: World

    def _complete(self) -> Iterator[Labelled]:
        for block in self.rows():
            complete = np.isfinite(block.features).all(axis=1)
            yield Labelled(*(column[complete] for column in block))

    def surfaces(self, width: int) -> list[Surface]:
        """Fit each set: by a plane, then with bumps, then with bumps along the directions that matter."""
        plain = np.eye(width) / np.sqrt(width)
        best, least = self._fit([Basis(plain, np.empty((0, width)))] * (self.folds + 1))
        if not self.options.centres:
            return best
        parts = ((block.number, np.c_[block.fold, block.features]) for block in self._complete())
        drawn = _drawn(parts, 2 * self.options.centres, 1 + width, self.world)
        anchors = [drawn[drawn[:, 0] != kept, 1:] for kept in range(self.folds + 1)]
        projections = [plain] * len(anchors)
        for stage in range(_REFINEMENTS + 1):
            bases = [_basis(p, a, self.options.centres) for p, a in zip(projections, anchors, strict=True)]
            surfaces, errors = self._fit(bases)
            for kept in np.flatnonzero(np.log(errors / least).mean(axis=1) < np.log(_GAIN)):
                best[kept], least[kept] = surfaces[kept], errors[kept]
            if stage < _REFINEMENTS:
                projections = [self._refined(kept, surface) for kept, surface in enumerate(surfaces)]
        return best

    def _fit(self, bases: list[Basis]) -> tuple[list[Surface], Array]:
        """Give each set's surface, and the squared errors ``[set, target]`` that chose its penalties.

        These are the errors of the other folds, so that no fold's score is the best of many tries.
        """
        penalties = _PENALTIES if self.options.penalty is None else np.array([self.options.penalty])
        paths, errors = [], []
        for kept, basis in enumerate(bases):
            inside, outside = self._products(kept, basis)
            paths.append(_ridge_path(inside, basis, penalties))
            errors.append(_squared_errors(outside, paths[-1]))
        others = np.tensordot(1 - np.eye(len(bases)), errors, 1)
        surfaces = [
            Surface(basis, np.take_along_axis(path, error.argmin(axis=0)[None, None], 0)[0])
            for basis, path, error in zip(bases, paths, others, strict=True)
        ]
        return surfaces, others.min(axis=1)

    def _products(self, kept: int, basis: Basis) -> Array:
        """Sum the products of (functions, labels) over the rows of a set, and over those it leaves out."""
        size = 1 + sum(basis.centres.shape) + self.labels(np.empty(0, int)).shape[1]
        sums = np.zeros((2, size, size))
        for block in self._complete():
            design = np.hstack([basis(block.features), self.labels(block.number)])
            for total, chosen in zip(sums, (block.fold != kept, block.fold == kept), strict=True):
                part = design[chosen]
                total += part.T @ part
        return self.world.sum(sums)

    def _refined(self, kept: int, surface: Surface) -> Array:
        """Give a projection that stretches each direction by the surface's rms slope along it."""
        projection = surface.basis.projection
        sums = surface.sensitivity(np.empty((0, len(projection))))
        for block in self._complete():
            sums += surface.sensitivity(block.features[block.fold != kept])
        metrics = projection @ self.world.sum(sums) @ projection.T
        sizes = np.trace(metrics, axis1=1, axis2=2)
        # Targets count alike, but for one that is all but flat because nothing predicts it.
        stretch, axes = np.linalg.eigh(np.tensordot(1 / (sizes + 0.01 * sizes.max() + 1e-300), metrics, 1))
        wanted = stretch > 1e-8 * stretch[-1]
        return axes[:, wanted] * stretch[wanted] ** _STRETCH if wanted.any() else projection

    def misses(self, surfaces: list[Surface], means: Array, covariances: Array) -> Misses:
        """Read each row on the surface that left its fold out."""

        def parts() -> Iterator[tuple[Array, Array]]:
            for block in self.rows():
                usable = np.isfinite(block.features).any(axis=1) & (block.exposure > 0)
                for fold in np.unique(block.fold[usable]):
                    own = Labelled(*(column[usable & (block.fold == fold)] for column in block))
                    reading = read(surfaces[fold], means[fold], covariances[fold], own.features)
                    columns = self.labels(own.number), *reading, own.exposure, own.group, own.fold
                    yield own.number, np.column_stack(columns)

        targets = surfaces[0].weights.shape[1]
        table = _drawn(parts(), MOST_MISSES, 3 * targets + 4, self.world)
        truth, values, doubt = np.split(table[:, :-4], 3, axis=1)
        return Misses(truth, Reading(values, doubt, table[:, -4]), *table[:, -3:].T)


def _basis(projection: Array, anchors: Array, centres: int) -> Basis:
    """Centre bumps on some rows, and make them as wide as the rows' scatter."""
    z = anchors @ projection
    width = np.sqrt(np.mean(np.sum(z**2, axis=1))) if z.any() else 1.0
    return Basis(projection / width, z[:centres] / width)
