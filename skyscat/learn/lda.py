"""The discriminant as a scikit-learn classifier of feature arrays."""

from typing import Any, Self

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.estimator import Estimator
from skyscat.learn.samples import Block
from skyscat.learn.training import Options, numbered, train
from skyscat.parallel import World

_ROWS = 4096


class LDA(Estimator):
    """Shrinkage discriminant analysis. A NaN feature of a sample is integrated out.

    Without `groups` in `fit`, it equals scikit-learn's
    ``LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage)``.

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

    """

    def __init__(
        self, *, method: str = "lda", shrinkage: str | float | None = "auto", pca: int | None = None
    ) -> None:
        self.method = method
        self.shrinkage = shrinkage
        self.pca = pca

    def fit(self, features: Any, labels: Any, groups: Any = None) -> Self:
        """Fit ``[sample, feature]``. With `groups`, calibrate and score on held-out groups too."""
        options, x = Options(self.method, self.shrinkage, self.pca), feature_matrix(features, None)
        options.check()
        self.classes_, index = numbered(labels, len(x), "labels")
        group = None if groups is None else numbered(groups, len(x), "groups")[1]
        parts = np.array_split(np.arange(len(x)), len(x) // _ROWS + 1)
        blocks = [Block(rows, np.ones(len(rows)), x[rows]) for rows in parts]
        self.model_ = train(lambda: blocks, np.zeros(x.shape[1], bool), index, group, 1, options, World())
        self.n_features_in_, self.held_out_ = x.shape[1], self.model_.held_out
        return self

    def predict_proba(self, features: Any) -> Array:
        """Give ``[sample, class]``."""
        self._check_fitted()
        x = feature_matrix(features, self.n_features_in_)
        return self.model_.judge(x, np.ones(len(x)))[0]

    def predict(self, features: Any) -> Array:
        """Give the most probable label of each sample."""
        probabilities = self.predict_proba(features)
        if np.isnan(probabilities).any():
            raise InputError("a sample has no finite feature")
        return np.asarray(self.classes_[probabilities.argmax(axis=1)])

    def score(self, features: Any, labels: Any) -> float:
        """Give the accuracy."""
        return float(np.mean(self.predict(features) == np.asarray(labels)))


def feature_matrix(features: Any, width: int | None) -> Array:
    """Check ``[sample, feature]``, and the number of features if `width` is given."""
    x = np.asarray(features, np.float64)
    if x.ndim != 2 or not x.size or x.shape[1] != (width or x.shape[1]):
        raise InputError(f"the features must have the shape (samples, {width or 'features'}), not {x.shape}")
    return x
