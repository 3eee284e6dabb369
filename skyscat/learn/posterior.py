"""Samples of the labels' posterior, from what a regression estimated for held-out maps.

The estimates are *summaries* of a map. Their mean is a smooth function of the labels, and they scatter
about it as a Gaussian: that is the likelihood. The prior is flat wherever the training had labels.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, check_count, remark
from skyscat.io.output import all_or_none, new_file

if TYPE_CHECKING:
    import pandas as pd

Derived: TypeAlias = Mapping[str, "str | Callable[[pd.DataFrame], ArrayLike]"]

COUNT = 4000  # samples, which draw a smooth 95% contour

_MOST_COUNT = 10**6  # more would only repeat the proposals
_PROPOSALS = 2**16  # in each round: a curved degeneracy leaves about a tenth of them effective
_ROUNDS = 3  # of fitting the proposal to the posterior, of which the last gives the samples
_WIDER, _TAILS = 2, 4  # the proposal's variance over the posterior's, and its degrees of freedom
_FEW = 400  # effective samples, which give a 95% limit to about a tenth of a deviation
_MOST_DEGREE = 3  # of the mean's polynomial: estimates level off at both ends of the labels
_POINTS_A_TERM = 3  # of that polynomial, at least
_POINTS_A_SUMMARY = 30  # give its scatter to 13%. That varies, so only the nearest quarter of more are used
_PENALTIES = 10.0 ** np.arange(-6, 4)  # on its terms: from none to a nearly constant fit
_RIDGE = 1e-10  # of the labels' variance: keeps a covariance invertible


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The `labels` and the `summaries` of held-out samples, ``[point, ...]``. The estimates come first."""

    labels: Array
    summaries: Array

    def posterior(
        self,
        summaries: Array,
        errors: Array,
        names: Sequence[str],
        derived: Derived | None,
        count: int,
        seed: int,
    ) -> "pd.DataFrame":
        """Give a table of equally weighted samples, from the summaries and the `errors` of one estimate."""
        import pandas as pd

        random = np.random.default_rng(check_count("`seed=`", seed, 0))
        check_count("`count=`", count, 1, _MOST_COUNT)
        if np.isnan(summaries).any():
            raise InputError("that sample has too little sky for an estimate")
        points, weights = self._weighted(summaries, errors, random)
        if (effective := 1 / (weights @ weights)) < _FEW:
            remark(f"the posterior rests on {effective:.0f} effective samples, so its contours are rough")
        # Evenly spaced steps through the weights repeat fewer points than independent draws do.
        chosen = np.cumsum(weights).searchsorted((random.permutation(count) + 0.5) / count)
        samples = pd.DataFrame(points[chosen], columns=list(names))
        for name, formula in (derived or {}).items():
            if not name or name in samples:
                raise InputError(f"the derived parameter {name!r} needs a name of its own")
            try:
                samples[name] = samples.eval(formula) if isinstance(formula, str) else formula(samples)
                samples[name] = np.asarray_chkfinite(samples[name], float)
            except (NameError, SyntaxError, ValueError, TypeError, KeyError, AttributeError) as error:
                known = ", ".join(own if own.isidentifier() else f"`{own}`" for own in names)
                raise InputError(f"{name} cannot be derived from {known}: {error}") from error
        ends = np.transpose([self.labels.min(axis=0), self.labels.max(axis=0)])
        samples.attrs["ranges"] = dict(zip(names, ends.tolist(), strict=True))
        return samples

    def _weighted(self, summaries: Array, errors: Array, random: np.random.Generator) -> tuple[Array, Array]:
        """Give points and their weights, by importance sampling from a proposal that adapts."""
        from scipy import special, stats

        targets, (mean_at, residuals) = len(errors), self._emulator
        centre = summaries[:targets].clip(self.labels.min(axis=0), self.labels.max(axis=0))
        distances = np.linalg.norm((self.labels - centre) / self.labels.std(axis=0), axis=1)
        near = distances.argsort()[: max(len(distances) // 4, _POINTS_A_SUMMARY * len(summaries))]
        residuals, misses = residuals[near], self.summaries[near, :targets] - self.labels[near]
        floor = _RIDGE * np.diag(self.labels.var(axis=0))
        scatter = residuals.T @ residuals / len(near)
        scatter += _RIDGE * np.diag(np.mean(self._straightened(self.summaries) ** 2, axis=0))
        # The error bars know of this sample's sky and instrument, which may widen the scatter.
        breadth = max(np.mean(errors**2 / (np.mean(misses**2, axis=0) + floor.diagonal())), 1)
        whitening = np.linalg.inv(np.linalg.cholesky(breadth * scatter))
        observed, covariance = self._straightened(summaries[None]), breadth * misses.T @ misses / len(near)
        for _ in range(_ROUNDS):
            factor = np.linalg.cholesky(_WIDER * covariance + floor)
            proposal = stats.multivariate_t(np.zeros(targets), df=_TAILS, seed=random)
            steps = proposal.rvs(_PROPOSALS).reshape(_PROPOSALS, targets)
            steps = steps[self._covered(centre + steps @ factor.T)]
            if not len(steps):
                raise InputError(
                    "the estimates lie far from all the labels of the training; widen their range"
                )
            points = centre + steps @ factor.T
            squares = np.sum(((observed - mean_at(points)) @ whitening.T) ** 2, axis=1)
            # Student's form allows for a scatter measured on few points (Sellentin and Heavens 2016).
            logs = -len(near) / 2 * np.log1p(squares / (len(near) - 1))
            weights = special.softmax(logs - proposal.logpdf(steps))
            centre = weights @ points
            covariance = (points - centre).T * weights @ (points - centre) + covariance * (weights @ weights)
        return points, weights

    @cached_property
    def _straightened(self) -> Callable[[Array], Array]:
        """What takes the curvature out of summaries that have one beyond the estimates.

        They lie near a curved sheet, which no Gaussian describes. So the estimates are turned onto the
        axes of their errors, and the sharpest keeps only what the other summaries do not predict of it.
        """
        targets = self.labels.shape[1]
        if self.summaries.shape[1] == targets:
            return np.asarray
        sizes, turn = self.labels.std(axis=0), np.eye(targets + 1)
        misses = (self.summaries[:, :targets] - self.labels) / sizes
        turn[:targets, :targets] = np.linalg.eigh(misses.T @ misses)[1] / sizes[:, None]
        sharpest, others = np.hsplit(self.summaries @ turn, [1])
        predicted, _ = _smooth_fit(others, sharpest)

        def straightened(summaries: Array) -> Array:
            sharpest, others = np.hsplit(summaries @ turn, [1])
            return np.hstack([sharpest - predicted(others), others])

        return straightened

    @cached_property
    def _emulator(self) -> tuple[Callable[[Array], Array], Array]:
        """The summaries' mean as a function of the labels, and their held-out residuals from it."""
        return _smooth_fit(self.labels, self._straightened(self.summaries))

    def _covered(self, points: Array) -> Array:
        """Mark the points within the labels' ranges, and no further from one than the loneliest is."""
        from scipy.spatial import KDTree

        variances, axes = np.linalg.eigh(np.atleast_2d(np.corrcoef(self.labels.T)))
        whitening = axes / np.sqrt(variances.clip(_RIDGE)) / self.labels.std(axis=0)[:, None]
        tree = KDTree(np.unique(self.labels, axis=0) @ whitening)
        reach = tree.query(tree.data, k=[2])[0].max()
        inside = ((points >= self.labels.min(axis=0)) & (points <= self.labels.max(axis=0))).all(axis=1)
        return inside & (tree.query(points @ whitening, distance_upper_bound=reach)[0] < np.inf)


def _smooth_fit(x: Array, y: Array) -> tuple[Callable[[Array], Array], Array]:
    """Fit a polynomial to `y` ``[point, ...]``. Also gives its held-out residuals."""
    from sklearn.linear_model import RidgeCV
    from sklearn.model_selection import cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import PolynomialFeatures, StandardScaler

    count, axes = x.shape
    # The cells of a map share their labels, and a grid repeats its values. Neither fixes more terms.
    points, values = len(np.unique(x, axis=0)), min(len(np.unique(column)) for column in x.T)
    most_terms, degrees = min(count / _POINTS_A_TERM, points), range(2, min(_MOST_DEGREE + 1, values))
    degree = max((d for d in degrees if math.comb(axes + d, d) <= most_terms), default=1)
    ridge = RidgeCV(_PENALTIES, alpha_per_target=True)
    fit = make_pipeline(StandardScaler(), PolynomialFeatures(degree), ridge)
    residuals = y - cross_val_predict(fit, x, y, cv=min(count, 10)).reshape(y.shape)
    fit.fit(x, y)
    return lambda points: fit.predict(points).reshape(len(points), -1), residuals


def chain_files(root: PathLike) -> list[Path]:
    """Name the files of a GetDist chain: its samples, their names and their limits."""
    return [Path(str(root).removesuffix(".txt") + ending) for ending in (".txt", ".paramnames", ".ranges")]


def write_chain(root: PathLike, samples: "pd.DataFrame", *, overwrite: bool) -> None:
    """Write the `chain_files` of a posterior. A row starts with its weight and its unused likelihood."""
    ranges = samples.attrs["ranges"]
    words = {name: re.sub(r"[\s*?#!]+", "_", name) for name in samples}  # these mean something to GetDist
    rows = (" ".join(map(repr, [1, 0, *row])) for row in samples.to_numpy().tolist())
    names = (word + "*" * (name not in ranges) for name, word in words.items())  # a star marks a derived one
    limits = (f"{words[name]} {low} {high}" for name, (low, high) in ranges.items())
    with all_or_none():
        for path, lines in zip(chain_files(root), (rows, names, limits), strict=True):
            with new_file(path, overwrite=overwrite) as draft:
                draft.write_text("\n".join(lines) + "\n", encoding="utf-8")
