"""Estimating numbers from whole skies or each of their cells, and from series, images or cubes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.learn import latitude
from skyscat.learn.fitting import Fitting, merged_groups
from skyscat.learn.model import SkyModel
from skyscat.learn.regress_errors import HeldOutErrors
from skyscat.learn.regress_estimates import Estimates, columns_for
from skyscat.learn.regress_training import Options, assign_folds, label_span, numeric, train
from skyscat.learn.regression import CENTRES, RegressingEstimator
from skyscat.learn.samples import Block
from skyscat.learn.training import numbered
from skyscat.work import Result, Runner


class SkyRegressor(SkyModel, RegressingEstimator):
    """A `Regressor` on a descriptor's features of HEALPix maps, series, images or cubes.

    Under ``mpiexec`` every rank makes the same calls, works on a share of the maps, and gets the
    whole result.

    Parameters
    ----------
    descriptor, cells, nside, beam, noise, min_scale, map_transform, min_sky, nest, mpi
        As in `SkyClassifier`.
    centres, penalty
        As in `Regressor`.

    Attributes
    ----------
    targets_
        The name of each number that is estimated.
    held_out_
        The `HeldOutErrors`.
    feature_names_, mask_, inputs_
        As in `SkyClassifier`.

    """

    def __init__(
        self,
        descriptor: Any = None,
        cells: int | None = None,
        *,
        centres: int = CENTRES,
        penalty: float | None = None,
        nside: int | None = None,
        beam: float | None = None,
        noise: float | None = None,
        min_scale: float | None = None,
        map_transform: str | None = None,
        min_sky: float = 0.5,
        nest: bool | None = None,
        mpi: bool = True,
    ) -> None:
        self.descriptor = descriptor
        self.cells = cells
        self.centres = centres
        self.penalty = penalty
        self.nside = nside
        self.beam = beam
        self.noise = noise
        self.min_scale = min_scale
        self.map_transform = map_transform
        self.min_sky = min_sky
        self.nest = nest
        self.mpi = mpi

    def fit(
        self,
        maps: Any,
        labels: Any,
        *,
        names: Sequence[str] | None = None,
        mask: Any = None,
        masks: Any = None,
        groups: Any = None,
        runner: Runner | None = None,
    ) -> Self:
        """Train, then fit the error bars and score on held-out groups.

        Parameters
        ----------
        labels
            Numbers, ``[map]`` or ``[map, target]``.
        names
            One for each target. Default: a data frame's columns, or "label", or "label_0" and so on.
        maps, mask, masks, groups, runner
            As in `SkyClassifier.fit`. If masks or missing pixels vary with the labels, each map is
            seen through those of maps with other labels too.

        Raises
        ------
        InputError
            If a map cannot be used, a label is not a finite number, or there are fewer than three groups.

        """
        options, runner = Options(self.centres, self.penalty), runner or Runner()
        options.check()
        survey = self._training_survey(maps, mask, masks)
        count = len(survey.maps)
        numbers = numeric(labels, count)
        y = numbers.reshape(count, -1)
        targets = _targets(getattr(labels, "columns", None) if names is None else names, y.shape[1])
        group = np.arange(count) if groups is None else numbered(groups, count, "groups")[1]
        assign_folds(y, group)  # these two refuse at once what the training would refuse at its end
        label_span(y)
        ranges, index = _ranges(y)
        fitting = functools.partial(
            _Fitting, classes=ranges, labels=index, groups=group, options=options, y=y
        )
        self._fit(survey, numbers, (group, options), fitting, runner)
        self.targets_, self.label_shape_ = targets, numbers.shape[1:]
        return self

    @property
    def held_out_(self) -> HeldOutErrors:  # noqa: D102
        return self.model_.held_out

    def estimate(self, maps: Any, *, mask: Any = None, runner: Runner | None = None) -> Estimates:
        """Give the estimates, their errors and the novelty of a map or of a sequence of maps.

        A finer map is averaged down to the model's nside and judged without its finest scale.

        Raises
        ------
        InputError
            If a map is coarser than the model, or a whole map has no scale with enough sky.

        """
        values, errors, *shared = self._apply(maps, mask, runner, "values", "errors")
        shape = shared[0].shape + self.label_shape_
        return Estimates(
            *shared, targets=self.targets_, values=values.reshape(shape), errors=errors.reshape(shape)
        )

    def predict(self, maps: Any, return_std: bool = False, *, mask: Any = None) -> Any:
        """Give `Estimates.values`, and with `return_std` their errors."""
        found = self.estimate(maps, mask=mask)
        return (found.values, found.errors) if return_std else found.values

    def score(self, maps: Any, labels: Any, *, mask: Any = None) -> float:
        """Give R² over the maps, or over their cells with enough sky, averaged over the targets."""
        from sklearn.metrics import r2_score

        found = self.estimate(maps, mask=mask)
        truth = numeric(labels, len(found.names)).reshape(len(found.names), -1)
        values, seen = found.values.reshape(-1, len(self.targets_)), np.isfinite(found.novelty).ravel()
        return float(r2_score(truth.repeat(len(values) // len(truth), axis=0)[seen], values[seen]))

    def _to_dataset(self) -> Any:
        from skyscat.learn.regress_storage import to_dataset

        return to_dataset(self)

    def _judge(self, features: Array, exposure: Array) -> Result:
        return self.model_.judge(features, exposure)._asdict()

    def _fingerprint(self) -> tuple[Any, ...]:
        return tuple(self.model_.arrays().values())


def _targets(names: Any, count: int) -> tuple[str, ...]:
    if names is None:
        names = "label" if count == 1 else [f"label_{t}" for t in range(count)]
    targets = (names,) if isinstance(names, str) else tuple(map(str, names))
    if len(targets) != count:
        raise InputError(
            f"there must be a name for each of the {count} numbers of a label, not {len(targets)}"
        )
    columns_for(targets)
    return targets


def _ranges(y: Array) -> tuple[Array, Array]:
    """Halve the maps by each target in turn, into classes whose masks `Fitting` keeps alike.

    Gives the names of the classes, and the class of each map.
    """
    parts, index = [np.arange(len(y))], np.empty(len(y), int)
    for depth in range(np.clip(int(math.log2(len(y) / 3)), 1, 2 if y.shape[1] <= 2 else 3)):
        ordered = (part[np.argsort(y[part, depth % y.shape[1]], kind="stable")] for part in parts)
        parts = [half for part in ordered for half in np.array_split(part, 2)]
    for number, part in enumerate(parts):
        index[part] = number
    return np.array([f"of labels from {y[part, 0].min():g} to {y[part, 0].max():g}" for part in parts]), index


@dataclasses.dataclass(frozen=True)
class _Fitting(Fitting):
    """A training whose last step is a regression of `y` ``[map, target]``."""

    options: Any
    y: Array = dataclasses.field(kw_only=True)

    def _train(self, blocks: Callable[[], Iterator[Block]], core: Array, census: Any) -> Any:
        used, per_map = census.used, len(latitude.bands(self.survey.cells))
        groups = merged_groups(self.groups, np.where(used, census.content, -1 - np.arange(len(used))))
        y = np.where(used[:, None], self.y, np.nan)
        return train(blocks, len(core), y, groups, per_map, self.options, self.world)
