"""A smooth function from features to numbers, and how it is applied where features are missing."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from skyscat.arrays import Array

_DRAWS = 64  # of the features that a row lacks
_ROWS = 64  # with missing features at a time
_RIDGE = 1e-8


def bumps(points: Array, centres: Array) -> Array:
    """Give ``exp(-|point - centre|^2 / 2)`` as ``[point, centre]``."""
    logs = points @ centres.T - (points**2).sum(axis=1)[:, None] / 2 - (centres**2).sum(axis=1) / 2
    return np.asarray(np.exp(logs.clip(-100, 0)))  # subnormal numbers would slow every later product


class Basis(NamedTuple):
    """The functions 1, z and a Gaussian bump at each centre, where ``z = features @ projection``."""

    projection: Array
    centres: Array

    def __call__(self, x: Array) -> Array:
        """Give ``[row, function]``."""
        z = x @ self.projection
        return np.hstack([np.ones((len(z), 1)), z, bumps(z, self.centres)])

    def roughness(self) -> Array:
        """Give the penalty on all weights but the constant's: the norm of a linear plus Gaussian kernel."""
        overlaps = bumps(self.centres, self.centres) + 1e-5 * np.eye(len(self.centres))
        return np.asarray(linalg.block_diag(np.eye(self.projection.shape[1]), overlaps))


class Surface(NamedTuple):
    """A sum of the functions of a basis, with the weights ``[function, target]``."""

    basis: Basis
    weights: Array

    def __call__(self, x: Array) -> Array:
        """Give ``[row, target]``."""
        return np.asarray(self.basis(x) @ self.weights)

    def sensitivity(self, x: Array) -> Array:
        """Sum the outer products of the gradients at the rows, as ``[target, axis of z, axis of z]``."""
        z, centres = x @ self.basis.projection, self.basis.centres
        near, (slopes, heights) = bumps(z, centres), np.split(self.weights[1:], [z.shape[1]])
        gradients = (
            slope + near @ (height[:, None] * centres) - (near @ height)[:, None] * z
            for slope, height in zip(slopes.T, heights.T, strict=True)
        )
        return np.stack([gradient.T @ gradient for gradient in gradients])


class Reading(NamedTuple):
    """A surface's values ``[row, target]``, and their variance over what is missing.

    `distance` is the logarithm of each row's squared Mahalanobis distance per feature. All are NaN
    for a row without features.
    """

    values: Array
    doubt: Array
    distance: Array


def read(surface: Surface, mean: Array, covariance: Array, x: Array) -> Reading:
    """Evaluate a surface, averaging a NaN feature over its Gaussian distribution given the others."""
    values, doubt = np.full((2, len(x), surface.weights.shape[1]), np.nan)
    distance = np.full(len(x), np.nan)
    covariance = covariance + _RIDGE * np.eye(len(mean))
    patterns, pattern_of = np.unique(np.packbits(np.isfinite(x), axis=1), axis=0, return_inverse=True)
    for pattern in np.flatnonzero(patterns.any(axis=1)):
        rows = np.flatnonzero(pattern_of.ravel() == pattern)
        present = np.isfinite(x[rows[0]])
        known, order = present.sum(), np.argsort(~present, kind="stable")
        # With the known features first, the factor's last rows are the distribution of the others.
        factor = np.linalg.cholesky(covariance[np.ix_(order, order)])
        white = linalg.solve_triangular(factor[:known, :known], (x[rows] - mean)[:, present].T, lower=True).T
        distance[rows] = np.log(np.mean(white**2, axis=1).clip(1e-6))
        if present.all():
            values[rows], doubt[rows] = surface(x[rows]), 0
            continue
        filled, scatter = x[rows], np.zeros((_DRAWS, len(mean)))
        filled[:, ~present] = mean[~present] + white @ factor[known:, :known].T
        scatter[:, ~present] = _normal_draws(len(mean) - known) @ factor[known:, known:].T
        for start in range(0, len(rows), _ROWS):
            part = slice(start, start + _ROWS)
            drawn = surface((filled[part, None] + scatter).reshape(-1, len(mean)))
            drawn = drawn.reshape(-1, _DRAWS, drawn.shape[1])
            values[rows[part]], doubt[rows[part]] = drawn.mean(axis=1), drawn.var(axis=1)
    return Reading(values, doubt, distance)


def _normal_draws(count: int) -> Array:
    """Give fixed draws of `count` variables, with a mean of zero and, if they are few, unit covariance."""
    left, _, right = np.linalg.svd(
        np.random.default_rng(0).standard_normal((_DRAWS // 2, count)), full_matrices=False
    )
    half = left @ right * np.sqrt(max(_DRAWS // 2, count))
    return np.vstack([half, -half])
