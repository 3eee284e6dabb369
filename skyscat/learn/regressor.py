"""Estimating numbers from whole skies or each of their cells, and from series, images or cubes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from skyscat._typing import Array, PathLike
from skyscat.errors import InputError
from skyscat.io.skymap import SkyMap
from skyscat.learn import latitude
from skyscat.learn.classifier import SkyClassifier
from skyscat.learn.describing import Description, Survey, first_sky, is_one_map, on_grid_of
from skyscat.learn.features import settings_for, table_of
from skyscat.learn.fitting import Fitting, _merged
from skyscat.learn.regress_errors import HeldOutErrors
from skyscat.learn.regress_estimates import Estimates, columns_for
from skyscat.learn.regress_training import Options, assign_folds, label_span, numeric, train
from skyscat.learn.regression import CENTRES, RegressingEstimator
from skyscat.learn.samples import Block
from skyscat.learn.training import numbered
from skyscat.observing import Treatment
from skyscat.work import Result, Runner, digest, write_from_any_rank


class SkyRegressor(RegressingEstimator):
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

    # Maps are prepared exactly as for a classifier.
    survey: Any = SkyClassifier.survey
    feature_names_: Any = SkyClassifier.feature_names_
    _descriptor: Any = SkyClassifier._descriptor
    _first_scale: Any = SkyClassifier._first_scale
    _survey: Any = SkyClassifier._survey
    _world: Any = SkyClassifier._world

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
        if not 0 < self.min_sky <= 1 or not 0 <= (self.min_scale or 0) < math.inf:
            raise InputError("min_sky must be above 0 and at most 1, and min_scale must be zero or more")
        if is_one_map(maps, self._descriptor.geometry):
            raise InputError("training needs a sequence of maps")
        treatment = Treatment(self.nside, self.beam, self.noise, self.map_transform)
        survey = self._survey(maps, mask, masks, treatment)
        count = len(survey.maps)
        numbers = numeric(labels, count)
        y = numbers.reshape(count, -1)
        targets = _targets(getattr(labels, "columns", None) if names is None else names, y.shape[1])
        group = np.arange(count) if groups is None else numbered(groups, count, "groups")[1]
        assign_folds(y, group)  # these two refuse at once what the training would refuse at its end
        label_span(y)
        world = self._world(survey, y, group, options, self.min_scale, self.min_sky)
        with world.together():
            sky, weights = first_sky(survey, runner.skip_bad)
            survey = on_grid_of(survey, sky)
            assert survey.shape
            settings = settings_for(survey.descriptor, survey.shape, self.cells)
            first_scale, shared = self._first_scale(settings), survey.shared[0].record()
        table, min_sky = table_of(settings), self.min_sky if self.cells else 0
        fitting = _Fitting(
            survey, *_ranges(y), group, table, first_scale, min_sky, options, runner, world, y=y
        )
        fit: Any = fitting()
        self.targets_, self.label_shape_, self.settings_ = targets, numbers.shape[1:], settings
        self.model_, self.columns_, self.offsets_, self.degraded_, self.evened_, records = fit
        for record, label in zip(records, np.delete(numbers, list(runner.skipped), axis=0), strict=True):
            record["label"] = label.tolist()
        treated = {"nside": self.nside, "transform": self.map_transform}
        self.inputs_ = {"maps": records, **shared, **treated, "skipped": list(runner.skipped.values())}
        self.mask_: Any = weights
        if weights is not None and isinstance(sky, SkyMap):
            self.mask_ = SkyMap(weights, nest=True, frame=sky.frame)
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
        single = is_one_map(maps, self._descriptor.geometry)
        survey = self.survey([maps] if single else maps, mask)
        world, runner = self._world(survey), runner or Runner()
        task = functools.partial(_Estimate, self, self._digest(), survey)
        results = runner.gather(world, len(survey.maps), task)
        kept = 0 if single else slice(None), slice(None) if self.cells else 0
        values, errors, novelty, sky = (
            np.asarray(np.stack([result[name] for result in results.values()])[kept])
            for name in ("values", "errors", "novelty", "sky")
        )
        values, errors = (array.reshape(novelty.shape + self.label_shape_) for array in (values, errors))
        names = tuple(survey.name(index) for index in results)
        frames = tuple(str(result["frame"]) or None for result in results.values())
        nsides = tuple(int(result["nside"]) for result in results.values())
        return Estimates(self.targets_, values, errors, novelty, sky, self.cells, names, frames, nsides)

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

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a netCDF file, which `skyscat.load` reads. Under MPI, any or all ranks may call this."""
        from skyscat.io.netcdf import write_dataset
        from skyscat.learn.regress_storage import to_dataset

        write = functools.partial(write_dataset, dataset=to_dataset(self))
        write_from_any_rank(path, write, overwrite=overwrite)

    def _digest(self) -> str:
        """Hash all that turns a map's features into its estimates."""
        choices = self.columns_, self.offsets_, self.degraded_, self.min_sky
        return digest(*self.model_.arrays().values(), *choices)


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
        groups = _merged(self.groups, np.where(used, census.content, -1 - np.arange(len(used))))
        y = np.where(used[:, None], self.y, np.nan)
        return train(blocks, len(core), y, groups, per_map, self.options, self.world)


class _Estimate(Description):
    """The task of estimating from one map."""

    def __init__(self, regressor: SkyRegressor, model_key: str, survey: Survey, index: int) -> None:
        super().__init__(survey, index)
        self.regressor, self.model_key = regressor, model_key

    def key(self) -> str:
        return digest(super().key(), self.model_key)

    def __call__(self) -> Result:
        r, result = self.regressor, super().__call__()
        features = result.pop("features")
        if (result["nside"] > (r.settings_.nside or 0)) != r.degraded_:
            features[:, table_of(r.settings_).finest == 0] = np.nan
        if r.cells:
            features[result["sky"] < r.min_sky] = np.nan
        features = features[:, r.columns_] - r.offsets_[latitude.bands(r.cells)]
        verdict = r.model_.judge(features, result["exposure"])
        if not r.cells and np.isnan(verdict.novelty).any():
            raise InputError(f"{self.name}: has too little sky, or no power, at every scale of the model")
        return result | verdict._asdict()
