"""A Gaussian for each class: likelihoods, probabilities, and distances from the classes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import Array

METHODS = ("lda", "qda")
VIEWS = 2

_ROUNDING = 1e-12
_RIDGE = 1e-3  # of the pooled variance: keeps the covariance of a small class invertible


class Scores(NamedTuple):
    """``[row, class]``: log likelihoods, by the model's method and by LDA; and log distances.

    A distance ``[row, class, view]`` is the squared Mahalanobis distance under the class's own
    covariance, per feature: first over all features, then over the core ones.
    """

    likelihood: Array
    linear: Array
    distance: Array

    def on_plane(self, positions: Array) -> Array:
        """Give ``[row, 2]``: the first two LDA axes or, with two classes, the one and the log distance.

        `positions` are the class means on those axes. Scores are comparable between the models of
        different folds where axes are not, and are linear in the coordinates.
        """
        to_axes = np.linalg.pinv(positions - positions.mean(axis=0), 1e-8).T
        coordinates = (self.linear + (positions**2).sum(axis=1) / 2) @ to_axes
        return np.asarray(np.c_[coordinates, self.distance[..., 0].min(axis=1)][:, :2])


class _Factors(NamedTuple):
    """A model restricted to some columns, which are centred and scaled."""

    centre: Array
    scale: Array
    means: Array
    linear: Array
    quadratic: list[tuple[Array, float]]
    views: list[tuple[Array, list[Array]]]


@dataclass(eq=False)
class Discriminant:
    """Class means ``[class, feature]``, shrunk covariances, priors, and the total covariance.

    A feature that is NaN in a row is integrated out. With `pca`, decisions use only that many
    principal components of the standardised features.

    `core` marks a few features that have `core_covariances` of their own, without shrinkage. Among
    hundreds of features and few samples, shrinkage hides the tight relations that a beam or noise
    breaks; among a few, they can be measured.
    """

    means: Array
    covariances: Array
    priors: Array
    total: Array
    core: Array
    core_covariances: Array
    method: str = "lda"
    pca: int | None = None
    _factored: dict[bytes, _Factors] = field(default_factory=dict, init=False, repr=False)

    @property
    def varying(self) -> Array:
        """Which features are not constant."""
        return np.asarray(np.diag(self.total) > (_ROUNDING * (self.priors @ self.means)) ** 2)

    def scores(self, features: Array) -> Scores:
        """Score rows ``[row, feature]``. Rows without a usable feature get NaN."""
        shape = len(features), len(self.priors)
        scores = Scores(*(np.full(size, np.nan) for size in (shape, shape, (*shape, VIEWS))))
        usable = np.isfinite(features) & self.varying
        packed = np.ascontiguousarray(np.packbits(usable, axis=1))
        patterns = packed.view(f"V{packed.shape[1]}")[:, 0]
        _, first, pattern = np.unique(patterns, return_index=True, return_inverse=True)
        for i, columns in enumerate(usable[first]):
            if not columns.any():
                continue
            rows, f = pattern == i, self._factors(columns)
            z = (features[rows][:, columns] - f.centre) / f.scale
            intercept = (f.means * f.linear.T).sum(axis=1) / 2
            scores.linear[rows] = scores.likelihood[rows] = z @ f.linear - intercept
            for c, mean in enumerate(f.means):
                for view, (part, whitening) in enumerate(f.views):
                    square = (((z - mean)[:, part] @ whitening[c]) ** 2).mean(axis=1)
                    scores.distance[rows, c, view] = np.log(square + _ROUNDING)
                if self.method == "qda":
                    root, constant = f.quadratic[c]
                    scores.likelihood[rows, c] = constant - (((z - mean) @ root) ** 2).sum(axis=1) / 2
        return scores

    def posterior(self, likelihood: Array, sharpness: Any = 1.0) -> Array:
        """Give the log probabilities ``[..., class]``, for likelihoods multiplied by `sharpness`."""
        with np.errstate(divide="ignore", invalid="ignore"):
            logits = likelihood * sharpness + np.log(self.priors)
            logits -= logits.max(axis=-1, keepdims=True)
            return np.asarray(logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True)))

    def class_positions(self, columns: Array | None = None) -> Array:
        """Give ``[class, axis]``: the class means on the LDA axes, in pooled deviations."""
        columns = self.varying & (True if columns is None else columns)
        if not columns.any():
            return np.zeros((len(self.priors), len(self.priors) - 1))
        f = self._factors(columns)
        values, vectors = np.linalg.eigh(f.means @ f.linear)
        positions = (vectors * np.sqrt(values.clip(0)))[:, :0:-1]
        return np.asarray(positions * np.where(positions[0] > 0, -1, 1))

    def _factors(self, columns: Array) -> _Factors:
        key = columns.tobytes()
        if key not in self._factored:
            if len(self._factored) > 32:
                self._factored.clear()
            self._factored[key] = self._factor(columns)
        return self._factored[key]

    def _factor(self, columns: Array) -> _Factors:
        total, centre = self.total[columns][:, columns], self.priors @ self.means[:, columns]
        scale = np.sqrt(np.diag(total))
        means, unit = (self.means[:, columns] - centre) / scale, np.outer(scale, scale)
        covariances = self.covariances[:, columns][:, :, columns] / unit
        pooled = np.tensordot(self.priors, covariances, 1)
        pooled += np.diag(np.where(np.diag(pooled) < _ROUNDING, np.sqrt(_ROUNDING), 0))
        ridge = _RIDGE * np.diag(np.diag(pooled))
        covariances = covariances + ridge
        basis = np.linalg.eigh(total / unit)[1][:, ::-1][:, : self.pca] if self.pca else np.eye(len(scale))
        precision = np.linalg.pinv(basis.T @ pooled @ basis, _ROUNDING, hermitian=True)
        linear = basis @ precision @ basis.T @ means.T
        quadratic = []
        for covariance in covariances if self.method == "qda" else ():
            root = _inverse_root(basis.T @ covariance @ basis)
            quadratic.append((basis @ root, np.log(abs(np.diag(root))).sum()))
        views = [(np.ones(len(scale), bool), list(map(_inverse_root, covariances)))] * VIEWS
        if (core := self.core[columns]).any():
            kept, block = columns[self.core], np.ix_(core, core)
            small = self.core_covariances[:, kept][:, :, kept] / unit[block] + ridge[block]
            views[1] = core, list(map(_inverse_root, small))
        return _Factors(centre, scale, means, linear, quadratic, views)


def _inverse_root(covariance: Array) -> Array:
    return np.asarray(np.linalg.inv(np.linalg.cholesky(covariance)).T)
