"""A Gaussian for each class: likelihoods, probabilities, and distances from the classes."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.learn.dataset import by_pattern

METHODS = ("lda", "qda")
RIDGE = 1e-3  # of the pooled variance: keeps the covariance of a small class invertible

_ROUNDING = 1e-12
_MOST_PATTERNS = 32  # of missing features, whose factors are kept


class Scores(NamedTuple):
    """``[row, class]``: log likelihoods, by the model's method and by LDA; and log distances.

    A distance is the squared Mahalanobis distance under the class's own covariance, per feature.
    A `weighted` one counts the directions in which the classes differ as much as all the others together,
    since a shift along those decides a verdict, and would be lost among hundreds of features.
    """

    likelihood: Array
    linear: Array
    distance: Array
    weighted: Array

    @classmethod
    def blank(cls, rows: int, classes: int) -> "Scores":
        """Make scores that are all NaN."""
        return cls(*np.full((len(cls._fields), rows, classes), np.nan))

    @property
    def nearest(self) -> Array:
        """``[row]``: the weighted distance from the nearest class, in deviations."""
        return np.exp(self.weighted.min(axis=1) / 2)

    def on_plane(self, positions: Array) -> Array:
        """Give ``[row, 2]``: the first two LDA axes or, with two classes, the one and the log distance.

        `positions` are the class means on those axes. Scores are comparable between the models of
        different folds where axes are not, and are linear in the coordinates.
        """
        to_axes = np.linalg.pinv(positions - positions.mean(axis=0), 1e-8).T
        coordinates = (self.linear + (positions**2).sum(axis=1) / 2) @ to_axes
        return np.c_[coordinates, self.distance.min(axis=1)][:, :2]


@dataclass(eq=False)
class Discriminant:
    """Class means ``[class, feature]``, shrunk covariances, priors, and the total covariance.

    A feature that is NaN in a row is integrated out. With `pca`, decisions use only that many
    principal components of the standardised features.
    """

    means: Array
    covariances: Array
    priors: Array
    total: Array
    method: str = "lda"
    pca: int | None = None
    _factored: dict[bytes, "_Factors"] = field(default_factory=dict, init=False, repr=False)

    @property
    def varying(self) -> Array:
        """Which features are not constant."""
        return np.diag(self.total) > (_ROUNDING * (self.priors @ self.means)) ** 2

    def scores(self, features: Array, *, distances: bool = True) -> Scores:
        """Score ``[row, feature]``. A row without a usable feature gets NaN, as do unwanted `distances`."""
        scores = Scores.blank(len(features), len(self.priors))
        for rows, factors, z in self._by_pattern(features):
            intercept = (factors.means * factors.linear.T).sum(axis=1) / 2
            scores.linear[rows] = scores.likelihood[rows] = z @ factors.linear - intercept
            if distances:
                scores.distance[rows], scores.weighted[rows] = np.log(factors.squares(z))
            if self.method == "qda":
                for c, (root, constant) in enumerate(factors.quadratic):
                    white = (z - factors.means[c]) @ root
                    scores.likelihood[rows, c] = constant - (white**2).sum(axis=1) / 2
        return scores

    def distances(self, features: Array) -> Array:
        """Give ``[row, class]``: just the weighted distances, in deviations."""
        distances = np.full((len(features), len(self.priors)), np.nan)
        for rows, factors, z in self._by_pattern(features):
            distances[rows] = np.sqrt(factors.squares(z)[1])
        return distances

    def evidence(self, features: Array) -> Array:
        """Give each row's log density in its likeliest class, under the pooled covariance."""
        evidence = np.full(len(features), -np.inf)
        for rows, factors, z in self._by_pattern(features):
            root = factors.pooled_root
            white, means = z @ root, factors.means @ root
            nearest = (white @ means.T - (means**2).sum(axis=1) / 2).max(axis=1)
            volume = np.log(abs(np.diag(root)) / factors.scale).sum()
            evidence[rows] = nearest - (white**2).sum(axis=1) / 2 + volume
        return evidence

    def separations(self, features: Array) -> Array:
        """Give ``[row, class, class]``: the squared distances between the classes, by each row's features."""
        separations = np.zeros((len(features), len(self.priors), len(self.priors)))
        for rows, factors, _ in self._by_pattern(features):
            products = factors.means @ factors.linear
            separations[rows] = products.diagonal()[:, None] + products.diagonal() - 2 * products
        return separations

    def departures(self, features: Array) -> Array:
        """Give ``[row, feature]``: the deviations by which each lies above its mean in the nearest class."""
        nearest = np.nan_to_num(self.distances(features)).argmin(axis=1)
        variances = self.covariances.diagonal(axis1=1, axis2=2) + RIDGE * self.total.diagonal()
        deviations = np.sqrt(np.where(self.varying, variances, np.nan))
        return (features - self.means[nearest]) / deviations[nearest]

    def widened(self, covariance: Array) -> "Discriminant":
        """Add a covariance to that of every class."""
        return replace(self, covariances=self.covariances + covariance, total=self.total + covariance)

    def whitening(self, features: Array) -> tuple[Array, Array]:
        """Give the usable columns of one row, and what whitens the pooled covariance of those."""
        columns = np.isfinite(features) & self.varying
        factors = self._factors(columns)
        return columns, factors.pooled_root / factors.scale[:, None]

    def posterior(self, likelihood: Array, sharpness: Array | float = 1.0) -> Array:
        """Give the log probabilities ``[..., class]``, for likelihoods multiplied by `sharpness`."""
        with np.errstate(divide="ignore", invalid="ignore"):
            logits = likelihood * sharpness + np.log(self.priors)
            logits -= logits.max(axis=-1, keepdims=True)
            return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))

    def class_positions(self, columns: Array | None = None) -> Array:
        """Give ``[class, axis]``: the class means on the LDA axes, in pooled deviations."""
        columns = self.varying & (True if columns is None else columns)
        if not columns.any():
            return np.zeros((len(self.priors), len(self.priors) - 1))
        f = self._factors(columns)
        values, vectors = np.linalg.eigh(f.means @ f.linear)
        positions = (vectors * np.sqrt(values.clip(0)))[:, :0:-1]
        return positions * np.where(positions[0] > 0, -1, 1)

    def _by_pattern(self, features: Array) -> Iterator[tuple[Array, "_Factors", Array]]:
        """Yield the rows that have the same usable features, the model for those, and their scaled values."""
        for rows, columns in by_pattern(np.isfinite(features) & self.varying):
            factors = self._factors(columns)
            yield rows, factors, (features[rows][:, columns] - factors.centre) / factors.scale

    def _factors(self, columns: Array) -> "_Factors":
        key = columns.tobytes()
        if key not in self._factored:
            if len(self._factored) > _MOST_PATTERNS:
                self._factored.clear()
            self._factored[key] = _Factors(self, columns)
        return self._factored[key]


def likeliest_instrument(models: Sequence[Discriminant], features: Array) -> Array:
    """Give the position of the one of several instruments' models under which each row is likeliest."""
    if len(models) == 1:
        return np.zeros(len(features), int)
    return np.argmax([model.evidence(features) for model in models], axis=0)


def by_instrument(models: Sequence[Discriminant], features: Array) -> list[tuple[Array, Discriminant]]:
    """Give the rows that have the same `likeliest_instrument`, and its model."""
    best = likeliest_instrument(models, features)
    return [(best == index, models[index]) for index in np.unique(best)]


def scores_by_instrument(
    models: Sequence[Discriminant], features: Array, *, distances: bool = True
) -> Scores:
    """Score each row by the model of its likeliest instrument."""
    scores = Scores.blank(len(features), len(models[0].priors))
    for rows, own in by_instrument(models, features):
        for column, part in zip(scores, own.scores(features[rows], distances=distances), strict=True):
            column[rows] = part
    return scores


class _Factors:
    """A model restricted to some columns, which are centred and scaled. Each factor is made when needed."""

    def __init__(self, model: Discriminant, columns: Array) -> None:
        self.model, self.columns = model, columns
        self.centre = model.priors @ model.means[:, columns]
        self.scale = np.sqrt(np.diag(model.total)[columns])
        self.means = (model.means[:, columns] - self.centre) / self.scale
        self.pooled = self._scaled(np.tensordot(model.priors, model.covariances, 1))
        self.pooled += np.diag(np.where(np.diag(self.pooled) < _ROUNDING, np.sqrt(_ROUNDING), 0))
        self.ridge = RIDGE * np.diag(np.diag(self.pooled))

    def squares(self, z: Array) -> Array:
        """Give ``[(plain, weighted), row, class]``: the squared distances of `Scores`, for scaled rows."""
        squares = np.empty((2, len(z), len(self.means)))
        for c, axes in enumerate(self.class_axes):
            white = (z - self.means[c]) @ self.class_roots[c]
            squares[:, :, c] = (white**2).mean(axis=1) + _ROUNDING
            # A chi-square scatters as the root of its number of terms, so these two scatter alike.
            squares[1, :, c] += ((white @ axes) ** 2).sum(axis=1) / np.sqrt(axes.size or 1)
        return squares

    def _scaled(self, covariance: Array) -> Array:
        return covariance[np.ix_(self.columns, self.columns)] / np.outer(self.scale, self.scale)

    def _covariances(self) -> Iterator[Array]:
        return (self._scaled(covariance) + self.ridge for covariance in self.model.covariances)

    @functools.cached_property
    def basis(self) -> Array:
        """The directions that decisions use."""
        if not self.model.pca:
            return np.eye(len(self.scale))
        return np.linalg.eigh(self._scaled(self.model.total))[1][:, ::-1][:, : self.model.pca]

    @functools.cached_property
    def linear(self) -> Array:
        """``[feature, class]``: the weights of the LDA."""
        precision = np.linalg.pinv(self.basis.T @ self.pooled @ self.basis, _ROUNDING, hermitian=True)
        return self.basis @ (precision @ (self.means @ self.basis).T)

    @functools.cached_property
    def pooled_root(self) -> Array:
        """What whitens the pooled covariance."""
        return _inverse_root(self.pooled + self.ridge)

    @functools.cached_property
    def quadratic(self) -> list[tuple[Array, float]]:
        """For each class, what whitens it, and the log of that matrix's determinant."""
        roots = [_inverse_root(self.basis.T @ covariance @ self.basis) for covariance in self._covariances()]
        return [(self.basis @ root, np.log(abs(np.diag(root))).sum()) for root in roots]

    @functools.cached_property
    def class_roots(self) -> list[Array]:
        """What whitens each class, over all the features."""
        return list(map(_inverse_root, self._covariances()))

    @functools.cached_property
    def class_axes(self) -> list[Array]:
        """For each class, ``[feature, axis]``: unit vectors that span the classes' means, once whitened."""
        return [np.linalg.qr((np.diff(self.means, axis=0) @ root).T).Q for root in self.class_roots]


def _inverse_root(covariance: Array) -> Array:
    return np.linalg.inv(np.linalg.cholesky(covariance)).T
