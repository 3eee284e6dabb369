"""Estimating numbers from whole skies or each of their cells, and from series, images or cubes."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, check_count, remark
from skyscat.io.netcdf import Contents
from skyscat.learn import folds
from skyscat.learn.model import SkyModel
from skyscat.learn.nuisances import Beam, Noise
from skyscat.learn.posterior import COUNT, Derived, Likelihood
from skyscat.learn.regression import HeldOutErrors, Regression, train
from skyscat.learn.ridge import CENTRES, Options
from skyscat.learn.storage import regression_contents, regression_from
from skyscat.learn.table import Table
from skyscat.learn.tolerance import tolerance_of_means
from skyscat.learn.verdicts import SHARED_COLUMNS, Verdicts, is_unlike
from skyscat.pipeline import Reading
from skyscat.work import Runner

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.figure import Figure
    from sklearn.utils import Tags

_PLAIN_DIGITS = 5  # on either side of the point; an error beyond them is written with an exponent


def columns_for(targets: tuple[str, ...]) -> list[str]:
    """Name the targets' columns of a CSV file, and refuse names that would make two columns alike."""
    named = [f"{target}{suffix}" for target in targets for suffix in ("", "_error")]
    named += [f"correlation({a},{b})" for a, b in itertools.combinations(targets, 2)]
    taken = "path", "cell", *SHARED_COLUMNS
    if len({*named, *taken}) < len(named) + len(taken) or not all(map(str.strip, targets)):
        given = ", ".join(map(repr, targets))
        raise InputError(f"the targets need distinct names other than {', '.join(taken)}, not {given}")
    return named


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Estimates(Verdicts):
    """The `Verdicts` of a regression. Its maps are ``VALUE_<position>`` and ``ERROR_<position>``.

    Attributes
    ----------
    values, errors
        The estimates and their standard errors, with a last axis for the `targets` if the labels had
        one. NaN for a cell with too little sky.
    correlation
        ``[target, target]``: that of the errors of one sample's estimates.

    """

    targets: tuple[str, ...]
    values: Array
    errors: Array
    correlation: Array
    _summaries: Array
    _likelihood: Likelihood

    @property
    def covariance(self) -> Array:
        """``[..., target, target]``: that of each sample's estimates."""
        errors = self.errors.reshape(*self.novelty.shape, len(self.targets))
        return errors[..., :, None] * self.correlation * errors[..., None, :]

    def posterior(
        self,
        index: int = 0,
        cell: int | None = None,
        *,
        derived: Derived | None = None,
        count: int = COUNT,
        seed: int = 0,
    ) -> "pd.DataFrame":
        """Draw samples of one map's labels, under a prior that is flat where the training had labels.

        Parameters
        ----------
        index, cell
            The position of the map, and for a model of cells the NESTED number of one.
        derived
            More columns by name: each a formula of the targets, or a function of the table.
        count, seed
            The number of samples, which have equal weights, and their seed.

        Returns
        -------
        DataFrame
            A column for each target and derived parameter. ``attrs["ranges"]`` has the prior's limits.

        """
        rows = np.flatnonzero(self.cell_numbers == cell) if self.cells else [0] * (cell is None)
        if not len(rows):
            raise InputError("`cell=` must be one of a cell model's `cell_numbers`, and None for whole maps")
        place = check_count("`index=`", index, 0, len(self.names) - 1), rows[0]
        if is_unlike(self._by_map(self.novelty)[place]):
            remark("the sample is unlike the training, so do not trust its posterior")
        shape = len(self.names), len(self.cell_numbers), -1
        summaries, errors = (array.reshape(shape)[place] for array in (self._summaries, self.errors))
        return self._likelihood.posterior(summaries, errors, self.targets, derived, count, seed)

    def _pairs(self, index: int) -> Array:
        """Give one map's ``[row, target, (value, error)]``."""
        shape = len(self.names), -1, len(self.targets)
        return np.stack([array.reshape(shape)[index] for array in (self.values, self.errors)], axis=-1)

    def plot(self, path: PathLike | None = None, *, index: int = 0, overwrite: bool = False) -> "Figure":
        """Draw the estimates of one map's cells and their errors, and save the figure if given a path."""
        from skyscat.report import figures, regions

        picture = regions.CellPicture(self.maps(index), self.footprint(index))
        return figures.deliver(
            lambda figure: regions.draw_estimates(figure, picture, self.targets), path, overwrite=overwrite
        )

    def findings(self) -> list[str]:
        """Give the estimates for each map in a line."""
        novelties = self._by_map(self.novelty)
        return [self._summary(self._pairs(index), novelty) for index, novelty in enumerate(novelties)]

    def _summary(self, pairs: Array, novelty: Array) -> str:
        seen, unlike = ~np.isnan(novelty), is_unlike(novelty).sum()
        if not seen.any():
            return "no cell has enough sky"
        medians = zip(self.targets, np.median(pairs[seen], axis=0), strict=True)
        text = ", ".join(f"{target} = {_rounded(*pair)}" for target, pair in medians)
        if self.cells:
            return f"{text} (medians of {seen.sum()} of {len(seen)} cells; {unlike} unlike the training)"
        return f"unlike the training; the least bad is {text}" if unlike else text

    def _fits_columns(self, index: int) -> dict[str, Array]:
        titles = [f"{kind}_{t}" for t in range(len(self.targets)) for kind in ("VALUE", "ERROR")]
        return dict(zip(titles, self._pairs(index).reshape(-1, len(titles)).T, strict=True))

    def _keywords(self) -> dict[str, str]:
        pairs = itertools.combinations(range(len(self.targets)), 2)
        between = {f"COR{a}_{b}": f"{self.correlation[a, b]:.3f}" for a, b in pairs}
        return {f"TARGET{t}": target for t, target in enumerate(self.targets)} | between

    def _csv_columns(self, index: int) -> dict[str, Array]:
        between = self.correlation[np.triu_indices(len(self.targets), 1)].round(3)
        seen = self._by_map(self.seen)[index]
        columns = *self._fits_columns(index).values(), *(np.where(seen, each, np.nan) for each in between)
        return dict(zip(columns_for(self.targets), columns, strict=True))


def _rounded(value: float, error: float) -> str:
    """Write a value and its error, to the error's second digit."""
    last = math.floor(math.log10(error)) - 1
    if abs(last) > _PLAIN_DIGITS:
        return f"({_rounded(value / 10.0 ** (last + 1), error / 10.0 ** (last + 1))})e{last + 1}"
    return " +/- ".join(f"{round(number, -last):z.{max(-last, 0)}f}" for number in (value, error))


@dataclass(eq=False, repr=False, kw_only=True)
class SkyRegressor(SkyModel[Regression]):
    """A `Regressor` on a descriptor's features of HEALPix maps, series, images or cubes.

    Under ``mpiexec`` every rank makes the same calls, works on a share of the maps, and gets the
    whole result.

    Parameters
    ----------
    descriptor, cells, nside, beam, noise, exact, min_scale, max_scale, lmax, map_transform, min_sky
        As in `SkyClassifier`.
    nest, missing, keep_zeros, mpi
        As in `SkyClassifier`.
    centres, penalty
        As in `Regressor`.

    Attributes
    ----------
    targets_
        The name of each number that is estimated.
    held_out_
        The `HeldOutErrors`.
    feature_names_, masks_, mask_, inputs_
        As in `SkyClassifier`.

    Examples
    --------
    >>> slopes = np.linspace(2, 3, 21)
    >>> skies = [skyscat.simulate.lognormal_sky(16, slope=s, seed=i) for i, s in enumerate(slopes)]
    >>> model = skyscat.SkyRegressor().fit(skies, slopes, names=["slope"])
    >>> found = model.estimate(skyscat.simulate.lognormal_sky(16, slope=2.5, seed=99))
    >>> bool(abs(found.values - 2.5) < 3 * found.errors)
    True

    """

    CONTENT = "regressor"

    centres: int = CENTRES
    penalty: float | None = None

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        *,
        names: Sequence[str] | None = None,
        mask: Any = None,
        masks: Any = None,
        groups: folds.Labels | None = None,
        reading: Reading | None = None,
        runner: Runner | None = None,
    ) -> Self:
        """Train, then fit the error bars and score on held-out groups.

        Parameters
        ----------
        y
            The labels: numbers, ``[map]`` or ``[map, target]``.
        names
            One for each target. Default: a data frame's columns, or "label", or "label_0" and so on.
        X, mask, masks, groups, reading, runner
            As in `SkyClassifier.fit`. If masks or missing pixels vary with the labels, each map is
            seen through those of maps with other labels too.

        Raises
        ------
        InputError
            If a map cannot be used, a label is not a finite number, or there are fewer than three groups.

        """
        options, runner = Options(self.centres, self.penalty), runner or Runner()
        options.check()
        survey = self._training_survey(X, mask, masks, reading)
        count = len(survey.maps)
        numbers = folds.numeric(y, count)
        labels = numbers.reshape(count, -1)
        targets = _targets(getattr(y, "columns", None) if names is None else names, labels.shape[1])
        group = folds.group_numbers(groups, count)
        folds.folds_by_value(labels, group)  # these two refuse at once what the training would at its end
        folds.label_span(labels)

        def fit(table: Table, merged: Array) -> tuple[Regression, Array]:
            data = table.dataset(labels, merged, folds.folds_by_value)
            # In full, since an instrument biases all of a map's cells alike. A distance is not among them: a
            # cosmological map has its own exactly, and a cloud's is far less sure than what is tolerated.
            tolerance = tolerance_of_means(table, (Beam.name, Noise.name))
            return train(data, options, tolerance.instrument if tolerance else None)

        self._fit(survey, numbers, group, folds.Strata.of_values(labels), fit, runner)
        self.targets_, self.label_shape_ = targets, numbers.shape[1:]
        return self

    @property
    def held_out_(self) -> HeldOutErrors:  # noqa: D102
        return dataclasses.replace(self.model_.held_out, targets=self.targets_)

    def estimate(
        self, X: Any, *, mask: Any = None, reading: Reading | None = None, runner: Runner | None = None
    ) -> Estimates:
        """Give the estimates, their errors and the novelty of a map or of a sequence of maps.

        Maps are read, and refused, as in `SkyClassifier.classify`.
        """
        found = self._apply(X, mask, reading, runner, ("values", "errors", "summaries"))
        found["_summaries"], found["_likelihood"] = found.pop("summaries"), self.model_.likelihood
        for name in ("values", "errors"):
            found[name] = found[name].reshape(found["novelty"].shape + self.label_shape_)
        return Estimates(targets=self.targets_, correlation=self.model_.error_correlation, **found)

    def predict(self, X: Any, return_std: bool = False, *, mask: Any = None) -> Any:
        """Give `Estimates.values`, and with `return_std` their errors."""
        found = self.estimate(X, mask=mask)
        return (found.values, found.errors) if return_std else found.values

    def score(
        self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None, *, mask: Any = None
    ) -> float:
        """Give R² over the maps, or over their cells with enough sky, averaged over the targets."""
        from sklearn.metrics import r2_score

        found = self.estimate(X, mask=mask)
        truth = folds.numeric(y, len(found.names)).reshape(len(found.names), -1)
        values, weights = found.values.reshape(-1, len(self.targets_)), found.sample_weights(sample_weight)
        truth = truth.repeat(len(values) // len(truth), axis=0)
        return float(r2_score(truth, np.nan_to_num(values), sample_weight=weights))

    def __sklearn_tags__(self) -> "Tags":
        from sklearn import utils

        targets = utils.TargetTags(required=True, multi_output=True)
        inputs = utils.InputTags(allow_nan=True)
        return utils.Tags("regressor", targets, regressor_tags=utils.RegressorTags(), input_tags=inputs)

    def _own_contents(self) -> Contents:
        variables, _, attributes = regression_contents(self.model_)
        targets = {"target": ("target", np.array(self.targets_))}
        return Contents(variables, targets, {**attributes, "label_axes": len(self.label_shape_)})

    def _restore(self, dataset: "xr.Dataset") -> None:
        self.targets_ = tuple(dataset["target"].to_numpy().tolist())
        self.label_shape_ = (len(self.targets_),) * int(dataset.attrs["label_axes"])
        self.model_ = regression_from(dataset)


def _targets(names: Sequence[str] | None, count: int) -> tuple[str, ...]:
    if names is None:
        names = "label" if count == 1 else [f"label_{t}" for t in range(count)]
    targets = (names,) if isinstance(names, str) else tuple(map(str, names))
    if len(targets) != count:
        raise InputError(f"there must be a name for each of a label's {count} numbers, not {len(targets)}")
    columns_for(targets)
    return targets
