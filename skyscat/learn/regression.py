"""Regression with error bars, as a scikit-learn estimator of feature arrays."""

from typing import Any, Self

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.estimator import Estimator
from skyscat.learn.lda import feature_matrix
from skyscat.learn.regress_training import Options, Verdict, numeric, train
from skyscat.learn.samples import Block
from skyscat.learn.training import numbered
from skyscat.parallel import World

CENTRES = 800

_ROWS = 4096


class RegressingEstimator(Estimator):
    """An estimator that scikit-learn takes for a regressor of one or several targets."""

    def __sklearn_tags__(self) -> Any:
        from sklearn import utils

        return utils.Tags(
            estimator_type="regressor",
            target_tags=utils.TargetTags(required=True, multi_output=True),
            regressor_tags=utils.RegressorTags(),
            input_tags=utils.InputTags(allow_nan=True),
        )


class Regressor(RegressingEstimator):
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

    """

    def __init__(self, *, centres: int = CENTRES, penalty: float | None = None) -> None:
        self.centres = centres
        self.penalty = penalty

    def fit(self, features: Any, labels: Any, groups: Any = None) -> Self:
        """Fit ``[sample, feature]`` to ``[sample]`` or ``[sample, target]``.

        Samples that are not independent, such as slices of one cube, must share one of the `groups`.
        By default only copies of a sample do.
        """
        options, x = Options(self.centres, self.penalty), feature_matrix(features, None)
        options.check()
        y = numeric(labels, len(x))
        if groups is None:
            groups = _first_copies(x)
        group = numbered(groups, len(x), "groups")[1]

        def blocks() -> Any:
            return (Block(rows, np.ones(len(rows)), x[rows]) for rows in _batches(len(x)))

        self.model_ = train(blocks, x.shape[1], y.reshape(len(x), -1), group, 1, options, World())
        self.n_features_in_, self.label_shape_, self.held_out_ = x.shape[1], y.shape[1:], self.model_.held_out
        return self

    def predict(self, features: Any, return_std: bool = False) -> Any:
        """Give the estimates, shaped as the labels were, and with `return_std` their standard errors."""
        values, errors = (part.reshape(-1, *self.label_shape_) for part in self._judge(features)[:2])
        return (values, errors) if return_std else values

    def novelty(self, features: Any) -> Array:
        """Give how far each sample is from those of the training. Above 3, do not trust its error bar."""
        return self._judge(features).novelty

    def score(self, features: Any, labels: Any) -> float:
        """Give R², averaged over the targets."""
        from sklearn.metrics import r2_score

        return float(r2_score(labels, self.predict(features)))

    def _judge(self, features: Any) -> Verdict:
        self._check_fitted()
        x = feature_matrix(features, self.n_features_in_)
        parts = [self.model_.judge(x[rows], np.ones(len(rows))) for rows in _batches(len(x))]
        verdict = Verdict(*map(np.concatenate, zip(*parts, strict=True)))
        if len(empty := np.flatnonzero(np.isnan(verdict.novelty))):
            raise InputError(f"sample {empty[0]} has no finite feature")
        return verdict


def _batches(count: int) -> list[Array]:
    return np.array_split(np.arange(count), count // _ROWS + 1)


def _first_copies(x: Array) -> list[int]:
    """Give the position of the first row that equals each row."""
    first: dict[bytes, int] = {}
    return [first.setdefault(row.tobytes(), position) for position, row in enumerate(x)]
