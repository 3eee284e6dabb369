"""Kernel ridge regression: a smooth function from features to numbers, fitted from sums over ranks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, check_count
from skyscat.learn.dataset import GOLDEN, Dataset, Labelled, by_pattern, drawn, gaussian_shifts, where

CENTRES = 800  # a choice between detail and time

_MOST_CENTRES = 4000  # a fit takes their cube in time, and their square in memory
_DRAWS = 64  # of the features that a row lacks; a choice between a smooth average and time
_ROWS = 64  # with missing features at a time, which bounds the memory of their draws and changes no result
_RIDGE = 1e-8  # of a unit variance: keeps a matrix invertible, and is far below any that matters
_JITTER = 1e-5  # keeps the overlaps of bumps that nearly coincide invertible
_PENALTIES = 10 ** np.arange(-10, 2.1, 0.25)  # on the roughness: from next to none, to a nearly constant fit
_REFINEMENTS = 3  # of the projection; a choice, and each costs one more fit
_GAIN = 0.97  # of the held-out squared error, for a further stage; a choice, so that a tie keeps the simpler
_STRETCH = 0.35  # the power of the mean squared slope; a choice below 1/2, which loses a weak direction
_UPDATES = 6  # of the relevances: more change the held-out error by under a percent
_SHIFTED_ROWS = 1000  # about as many are shifted in each pass; a choice, which bounds their cost


class Options(NamedTuple):
    """The choices that `Regressor` and `SkyRegressor` share."""

    centres: int
    penalty: float | None

    def check(self) -> None:
        """Refuse an impossible choice."""
        check_count("centres", self.centres, 0, _MOST_CENTRES)
        number = isinstance(self.penalty, int | float | np.number)
        if self.penalty is not None and not (number and 0 < self.penalty < np.inf):
            raise InputError(f"penalty must be None or positive, not {self.penalty!r}")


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
        """Give the penalty on the bumps' weights: a Gaussian kernel's norm. That on each slope is one."""
        return bumps(self.centres, self.centres) + _JITTER * np.eye(len(self.centres))


class Surface(NamedTuple):
    """A sum of the functions of a basis, with the weights ``[function, target]``."""

    basis: Basis
    weights: Array

    def __call__(self, x: Array) -> Array:
        """Give ``[row, target]``."""
        return self.basis(x) @ self.weights

    def sensitivity(self, x: Array) -> Array:
        """Sum the outer products of the gradients at the rows, as ``[target, axis of z, axis of z]``."""
        z, centres = x @ self.basis.projection, self.basis.centres
        near, (slopes, heights) = bumps(z, centres), np.split(self.weights[1:], [z.shape[1]])
        gradients = (
            slope + near @ (height[:, None] * centres) - (near @ height)[:, None] * z
            for slope, height in zip(slopes.T, heights.T, strict=True)
        )
        return np.stack([gradient.T @ gradient for gradient in gradients])


class Evaluation(NamedTuple):
    """A surface's values ``[row, target]``, and their variance over what is missing.

    `distance` is the logarithm of each row's squared Mahalanobis distance per feature. All are NaN
    for a row without features.
    """

    values: Array
    variance: Array
    distance: Array


def evaluate(surface: Surface, mean: Array, covariance: Array, x: Array) -> Evaluation:
    """Evaluate a surface, averaging a NaN feature over its Gaussian distribution given the others."""
    values, variance = np.full((2, len(x), surface.weights.shape[1]), np.nan)
    distance = np.full(len(x), np.nan)
    covariance = covariance + _RIDGE * np.eye(len(mean))
    for rows, present in by_pattern(np.isfinite(x)):
        known, order = present.sum(), np.argsort(~present, kind="stable")
        # With the known features first, the factor's last rows are the distribution of the others.
        factor = np.linalg.cholesky(covariance[np.ix_(order, order)])
        white = np.linalg.solve(factor[:known, :known], (x[rows] - mean)[:, present].T).T
        distance[rows] = np.log(np.mean(white**2, axis=1).clip(1e-6))
        if present.all():
            values[rows], variance[rows] = surface(x[rows]), 0
            continue
        filled, scatter = x[rows], np.zeros((_DRAWS, len(mean)))
        filled[:, ~present] = mean[~present] + white @ factor[known:, :known].T
        scatter[:, ~present] = _normal_draws(len(mean) - known) @ factor[known:, known:].T
        for start in range(0, len(rows), _ROWS):
            part = slice(start, start + _ROWS)
            drawn = surface((filled[part, None] + scatter).reshape(-1, len(mean)))
            drawn = drawn.reshape(-1, _DRAWS, drawn.shape[1])
            values[rows[part]], variance[rows[part]] = drawn.mean(axis=1), drawn.var(axis=1)
    return Evaluation(values, variance, distance)


def _normal_draws(count: int) -> Array:
    """Give fixed draws of `count` variables, with a mean of zero and, if they are few, unit covariance."""
    draws = np.random.default_rng(0).standard_normal((_DRAWS // 2, count))
    left, _, right = np.linalg.svd(draws, full_matrices=False)
    half = left @ right * np.sqrt(max(_DRAWS // 2, count))
    return np.vstack([half, -half])


def fit_surfaces(
    data: Dataset, options: Options, tolerance: Array | None = None, *, like: list[Surface] | None = None
) -> list[Surface]:
    """Fit each set of standardised rows, in stages, of which each is kept if it does clearly better.

    They are a plane, planes in the few features that matter, then bumps in all and in those, which are
    stretched along the directions that matter. The fit is kept level under shifts of the covariance
    `tolerance`. Given surfaces `like` those wanted, their bumps are used and no others are sought.
    """
    shifts = None if tolerance is None else gaussian_shifts(tolerance)
    fitter = _Fitter(data, options.penalty, shifts, stride=data.row_count() // _SHIFTED_ROWS | 1)
    sets = data.fold_count + 1
    plain = np.eye(data.width) / np.sqrt(data.width)
    planes = [Basis(plain, np.empty((0, data.width)))] * sets
    products = [fitter.products(kept, basis) for kept, basis in enumerate(planes)]
    best, least = fitter.fit(planes, products)

    def attempt(bases: list[Basis]) -> list[Surface]:
        surfaces, errors = fitter.fit(bases, (fitter.products(*pair) for pair in enumerate(bases)))
        for kept in np.flatnonzero(np.log(errors / least).mean(axis=1) < np.log(_GAIN)):
            best[kept], least[kept] = surfaces[kept], errors[kept]
        return surfaces

    starts = [(planes, _REFINEMENTS)]  # of the bumps
    if options.penalty is None:
        for strict in (False, True):
            relevant = [_relevant_plane(inside, data.width, strict=strict) for inside, _ in products]
            attempt(relevant)
        starts.append((relevant, 1))  # its directions are nearly right already
    if like and any(len(surface.basis.centres) for surface in like):
        attempt([surface.basis for surface in like])
    if like or not options.centres:
        return best
    sample = drawn(data.complete(), Labelled, 2 * options.centres, data.world)
    anchors = [sample.features[sample.fold != kept] for kept in range(sets)]
    for start, refinements in starts:
        projections = [basis.projection for basis in start]
        for stage in range(refinements + 1):
            pairs = zip(projections, anchors, strict=True)
            surfaces = attempt([_basis(projection, rows, options.centres) for projection, rows in pairs])
            if stage < refinements:
                projections = [_refined(data, kept, surface) for kept, surface in enumerate(surfaces)]
    return best


@dataclass(frozen=True)
class _Fitter:
    """Fits the weights of given bases, one for each set. One row in `stride` gets one of the `shifts`."""

    data: Dataset
    penalty: float | None
    shifts: Callable[[Array], Array] | None
    stride: int

    def fit(self, bases: list[Basis], products: Iterable[Array]) -> tuple[list[Surface], Array]:
        """Give each set's surface, and the squared errors ``[set, target]`` that chose its penalties.

        These are the errors of the other folds, so that no fold's score is the best of many tries.
        """
        penalties = _PENALTIES if self.penalty is None else np.array([self.penalty])
        paths, errors = [], []
        for basis, (inside, outside) in zip(bases, products, strict=True):
            paths.append(_ridge_path(inside, basis, penalties))
            errors.append(_squared_errors(outside, paths[-1]))
        others = np.tensordot(1 - np.eye(len(bases)), errors, 1)
        surfaces = [
            Surface(basis, np.take_along_axis(path, error.argmin(axis=0)[None, None], 0)[0])
            for basis, path, error in zip(bases, paths, others, strict=True)
        ]
        return surfaces, others.min(axis=1)

    def products(self, kept: int, basis: Basis) -> Array:
        """Sum the products of (functions, labels) over the rows of a set, and over those it leaves out.

        Some rows also add the change in the functions under their shift, with no change in the labels.
        """
        size = 1 + sum(basis.centres.shape) + self.data.labels.shape[1]
        sums = np.zeros((2, size, size))
        for rows in self.data.complete():
            functions = basis(rows.features)
            design, folds = np.hstack([functions, rows.label]), rows.fold
            if self.shifts:
                chosen = rows.number * GOLDEN % 1 < 1 / self.stride
                some = where(rows, chosen)
                change = basis(some.features + self.shifts(some.number)) - functions[chosen]
                design = np.vstack([design, np.hstack([np.sqrt(self.stride) * change, 0 * some.label])])
                folds = np.r_[folds, some.fold]
            for total, chosen in zip(sums, (folds != kept, folds == kept), strict=True):
                part = design[chosen]
                total += part.T @ part
        return self.data.world.sum(sums)


def _covariance(products: Array) -> tuple[Array, Array]:
    """Give the mean and the covariance of all but the constant, from sums of products."""
    mean = products[0, 1:] / products[0, 0]
    return mean, products[1:, 1:] / products[0, 0] - np.outer(mean, mean)


def _rows_of(covariance: Array) -> Array:
    """Give the fewest `rows` for which ``rows.T @ rows`` is the covariance, to rounding.

    They are no more than the samples behind it, so many features of few samples cost little.
    """
    from scipy.linalg.lapack import dpstrf  # Cholesky's factor with pivoting, which stops at the rank

    factor, pivots, rank, _ = dpstrf(covariance)
    return np.triu(factor[:rank])[:, np.argsort(pivots)]


def _relevant_plane(products: Array, width: int, *, strict: bool) -> Basis:
    """Scale each feature by its relevance, so that many weak ones do not drown a few strong ones.

    A feature's weights have a Gaussian prior of their own variance, which MacKay's updates fit to the
    evidence of all the targets. They drop a feature whose chi-square is below the mean of chance, or if
    `strict`, below what one of all the features reaches by chance.
    """
    from scipy.linalg import cholesky, solve_triangular
    from scipy.special import chdtri

    count = products[0, 0]
    features, labels = np.hsplit(_rows_of(_covariance(products)[1]), [width])
    targets = labels.shape[1]
    hurdle = max(chdtri(targets, 1 / width), targets) if strict else targets
    prior = np.full(width, 10.0)  # over the residuals' variance; only where the updates start
    for _ in range(_UPDATES):
        root = np.sqrt(prior * count)
        scaled = features * root
        factor = cholesky(np.eye(len(scaled)) + scaled @ scaled.T, lower=True)
        white = solve_triangular(factor, scaled, lower=True)
        weights = root * (solve_triangular(factor, labels, lower=True).T @ white)
        determined = (white**2).sum(axis=0).clip(_RIDGE)  # by the data, and not by the prior
        residuals = labels - features @ weights.T
        noise = residuals.T @ residuals * count / max(count - determined.sum(), 1) + _RIDGE * np.eye(targets)
        prior = (weights * np.linalg.solve(noise, weights)).sum(axis=0) / (determined * hurdle)
    relevance = prior / (prior.sum() or 1)
    return Basis(np.diag(np.sqrt(relevance)), np.empty((0, width)))


def _ridge_path(products: Array, basis: Basis, penalties: Array) -> Array:
    """Give the weights ``[penalty, function, target]``, from the sums of products of (functions, labels)."""
    count, axes = basis.centres.shape
    size, curved = axes + count, slice(axes, axes + count)
    mean, covariance = _covariance(products)
    # These combinations of the bumps have a roughness of one each, as the slopes do.
    unit = np.linalg.inv(np.linalg.cholesky(basis.roughness()))
    covariance[curved] = unit @ covariance[curved]
    covariance[:, curved] = covariance[:, curved] @ unit.T
    functions, labels = np.hsplit(_rows_of(covariance), [size])
    variances, modes = np.linalg.eigh(functions @ functions.T)
    shapes = modes.T @ functions
    shapes[:, curved] = shapes[:, curved] @ unit
    amounts = (modes.T @ labels) / (variances.clip(0) + penalties[:, None])[..., None]
    weights = np.einsum("mf,pmt->pft", shapes, amounts, optimize=True)
    return np.concatenate([(mean[size:] - mean[:size] @ weights)[:, None], weights], axis=1)


def _squared_errors(products: Array, weights: Array) -> Array:
    """Give the sums ``[penalty, target]`` over the rows of which `products` are the moments."""
    size = weights.shape[1]
    fitted = np.einsum("fg,pgt->pft", products[:size, :size], weights, optimize=True)
    cross = weights * (fitted - 2 * products[:size, size:])
    return (cross.sum(axis=1) + products.diagonal()[size:]).clip(1e-12 * products[0, 0] + 1e-300)


def _refined(data: Dataset, kept: int, surface: Surface) -> Array:
    """Give a projection that stretches each direction by the surface's rms slope along it."""
    projection = surface.basis.projection
    sums = surface.sensitivity(np.empty((0, len(projection))))
    for rows in data.complete():
        sums += surface.sensitivity(rows.features[rows.fold != kept])
    sums = data.world.sum(sums)
    sizes = np.tensordot(sums, projection.T @ projection, 2)
    # Targets count alike, but for one that is all but flat because nothing predicts it.
    slopes = _rows_of(np.tensordot(1 / (sizes + 0.01 * sizes.max() + 1e-300), sums, 1)) @ projection.T
    stretch, modes = np.linalg.eigh(slopes @ slopes.T)
    wanted = stretch > 1e-8 * stretch.max(initial=0)
    axes = slopes.T @ modes[:, wanted] / np.sqrt(stretch[wanted])
    return axes * stretch[wanted] ** _STRETCH if wanted.any() else projection


def _basis(projection: Array, anchors: Array, centres: int) -> Basis:
    """Centre bumps on some rows, and make them as wide as the rows' scatter."""
    z = anchors @ projection
    width = np.sqrt(np.mean(np.sum(z**2, axis=1))) if z.any() else 1.0
    return Basis(projection / width, z[:centres] / width)
