"""The discriminant and the regression as scikit-learn estimators of feature arrays.

Importing scikit-learn takes over a second, so no command imports this module.
"""

from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import column_or_1d, validate_data

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.learn import calibration, folds, regression, ridge
from skyscat.learn.dataset import COMMON, Dataset, blocks_of
from skyscat.learn.novelty import Ranking
from skyscat.learn.posterior import COUNT, Derived
from skyscat.results.estimator import Estimator

if TYPE_CHECKING:
    import pandas as pd


class _OnFeatures(BaseEstimator):
    """An estimator of ``[sample, feature]``, in which NaN is a missing feature."""

    check_fitted = Estimator.check_fitted

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _features(self, X: ArrayLike, *, fitting: bool = False) -> Array:
        if not fitting:
            self.check_fitted()
        checks = {"dtype": np.float64, "ensure_all_finite": False, "ensure_min_samples": 2 if fitting else 1}
        try:
            x = validate_data(self, X, reset=fitting, **checks)
        except ValueError as error:
            raise InputError(f"X must be numbers of the shape (samples, features): {error}") from error
        # Training needs complete rows. A constant stands for a feature that many lack, and is ignored.
        return np.where(np.isfinite(x).mean(axis=0) < COMMON, 0, x) if fitting else x

    def _check_given(self, y: ArrayLike | None) -> None:
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None")


class LDA(ClassifierMixin, _OnFeatures):
    """Shrinkage discriminant analysis. A NaN feature of a sample is integrated out.

    A feature that over a fifth of the training samples lack is left out. Without `groups` in `fit`,
    it equals scikit-learn's ``LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage)``.

    Parameters
    ----------
    method
        "lda", or "qda" for a covariance of its own in each class.
    shrinkage
        "auto" (Ledoit and Wolf's), a number from 0 to 1, or None.
    pca
        Decide on only this many principal components of the standardised features.

    Attributes
    ----------
    classes_
        The labels, sorted.
    held_out_
        After a fit with `groups`, the `HeldOut` scores; otherwise None.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(40, 3))
    >>> model = skyscat.LDA().fit(X, np.where(X[:, 0] > 0, "high", "low"))
    >>> model.predict([[2, 0, 0], [-2, np.nan, 0]]).tolist()
    ['high', 'low']

    """

    def __init__(
        self, *, method: str = "lda", shrinkage: str | float | None = "auto", pca: int | None = None
    ) -> None:
        self.method = method
        self.shrinkage = shrinkage
        self.pca = pca

    def fit(self, X: ArrayLike, y: ArrayLike, groups: folds.Labels | None = None) -> Self:
        """Train on the features `X` ``[sample, feature]``, with a label in `y` for each sample.

        With `groups`, one for each sample, calibrate and score on held-out groups too.
        """
        options = calibration.Options(self.method, self.shrinkage, self.pca)
        options.check()
        x = self._features(X, fitting=True)
        self._check_given(y)
        labels = np.asarray(y)
        labels = column_or_1d(labels, warn=True) if labels.shape[1:] == (1,) else labels
        classes, index = folds.class_numbers(labels, len(x))
        if classes.dtype.kind == "f" and (classes != classes.round()).any() and 2 * len(classes) > len(x):
            raise InputError("the labels are continuous, not classes; use a Regressor")
        if classes.dtype.kind == "f" and np.isinf(classes).any():
            raise InputError("the labels y hold an infinity")
        group = np.zeros(len(x), int) if groups is None else folds.group_numbers(groups, len(x))
        data = Dataset.in_memory(x, index, group, folds.folds_by_class(index, group))
        self.model_, _ = calibration.train(data, options)
        self.classes_, self.held_out_ = classes, self.model_.held_out
        return self

    def predict_proba(self, X: ArrayLike) -> Array:
        """Give the probabilities ``[sample, class]``."""
        x = self._features(X)
        return self.model_.judge(x, np.ones(len(x))).probabilities

    def predict(self, X: ArrayLike) -> Array:
        """Give the most probable label of each sample."""
        probabilities = self.predict_proba(X)
        _check_judged(probabilities[:, 0])
        return self.classes_[probabilities.argmax(axis=1)]


class Regressor(RegressorMixin, _OnFeatures):
    """Kernel ridge regression that learns which directions of the features matter.

    Its settings and its error bars come from held-out groups. A NaN feature of a sample is
    integrated out, which widens that sample's error bar.

    Parameters
    ----------
    centres
        The most Gaussian bumps to add to a linear fit, if they improve it. 0 keeps it linear.
    penalty
        The ridge's. Default: the best on held-out groups, for each target.

    Attributes
    ----------
    held_out_
        The `HeldOutErrors`.

    Examples
    --------
    >>> random = np.random.default_rng(0)
    >>> X = random.normal(size=(200, 3))
    >>> model = skyscat.Regressor(centres=0).fit(X, 2 * X[:, 0] + random.normal(0, 0.1, 200))
    >>> np.round(model.predict([[1, 0, 0]], return_std=True), 1).ravel().tolist()
    [2.0, 0.1]

    """

    def __init__(self, *, centres: int = ridge.CENTRES, penalty: float | None = None) -> None:
        self.centres = centres
        self.penalty = penalty

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike, groups: folds.Labels | None = None) -> Self:
        """Train on the features `X` ``[sample, feature]``, for `y` ``[sample]`` or ``[sample, target]``.

        Samples that are not independent, such as slices of one cube, must share one of the `groups`.
        By default only copies of a sample do.
        """
        options = ridge.Options(self.centres, self.penalty)
        options.check()
        x = self._features(X, fitting=True)
        self._check_given(y)
        numbers = folds.numeric(y, len(x))
        labels = numbers.reshape(len(x), -1)
        group = folds.group_numbers(_first_copies(x) if groups is None else groups, len(x))
        data = Dataset.in_memory(x, labels, group, folds.folds_by_value(labels, group))
        self.model_, distances = regression.train(data, options)
        self.ranking_ = Ranking.of(distances, x.shape[1])
        self.label_shape_, self.held_out_ = numbers.shape[1:], self.model_.held_out
        return self

    def predict(self, X: ArrayLike, return_std: bool = False) -> Array | tuple[Array, Array]:
        """Give the estimates, shaped as the labels were, and with `return_std` their standard errors."""
        found = self._judge(X)
        values, errors = (part.reshape(-1, *self.label_shape_) for part in (found.values, found.errors))
        return (values, errors) if return_std else values

    def covariance(self, X: ArrayLike) -> Array:
        """Give ``[sample, target, target]``: that of each sample's estimates."""
        errors = self._judge(X).errors
        return errors[:, :, None] * self.model_.error_correlation * errors[:, None, :]

    def posterior(
        self, x: ArrayLike, *, derived: Derived | None = None, count: int = COUNT, seed: int = 0
    ) -> "pd.DataFrame":
        """Give `Estimates.posterior` for one sample's features. The targets are named y0, y1 and so on."""
        found = self._judge(np.reshape(x, (1, -1)))
        names = [f"y{target}" for target in range(found.values.shape[1])]
        summaries, errors = found.summaries[0], found.errors[0]
        return self.model_.likelihood.posterior(summaries, errors, names, derived, count, seed)

    def novelty(self, X: ArrayLike) -> Array:
        """Give how far each sample is from those of the training. Above 3, do not trust its error bar."""
        found = self._judge(X)
        return self.ranking_(found.distance, found.beyond)

    def _judge(self, X: ArrayLike) -> regression.Estimate:
        parts = [self.model_.judge(block.features, block.exposure) for block in blocks_of(self._features(X))]
        verdict = regression.Estimate(*map(np.concatenate, zip(*parts, strict=True)))
        _check_judged(verdict.distance)
        return verdict


def _check_judged(values: Array) -> None:
    if len(empty := np.flatnonzero(np.isnan(values))):
        raise InputError(f"sample {empty[0]} has no finite feature")


def _first_copies(x: Array) -> list[int]:
    """Give the position of the first row that equals each row."""
    first: dict[bytes, int] = {}
    return [first.setdefault(row.tobytes(), position) for position, row in enumerate(x)]
