"""How far coefficients are from those of a target: the loss of a synthesis."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from skyscat.arrays import Array, is_complex, like
from skyscat.errors import InputError, check_count
from skyscat.scattering.channels import ChannelCoefficients
from skyscat.scattering.coefficients import Coefficients

Compression: TypeAlias = str | int | None
Measured: TypeAlias = Coefficients | ChannelCoefficients

ISOTROPIC = ("iso", 0)  # the compressions that keep no orientation
FEW_PIXELS = 100  # below this, a scale's coefficients would fix its every pixel


class Distance:
    """A weighted sum of squared differences from a target's coefficients. Call it with others.

    Each difference is relative to the largest value that the target's power allows for that
    entry, so that every statistic counts alike. Finer scales, which are better measured, count
    more. At scales of few observed pixels only the mean S2 counts, or a match would be a copy.
    Entries where the target is NaN or has no power are left out, as are S0 and a cross S1. A batch
    gives its mean, and several channels the sum over their pairs.

    Parameters
    ----------
    target
        The raw coefficients of one field, one pair of fields or one set of channels, without cells.
    compression
        None to compare every orientation, "iso" for `iso_mean`, or a number of harmonics.
    power
        The coefficients whose power sets the scale. Default: the target's. Give those of a field
        alone to compare cross statistics, which may have no power. Among channels, a cross takes
        the power of its two channels.

    Examples
    --------
    >>> scat = skyscat.ScatCov(nest=True)
    >>> first, second = np.random.default_rng(0).normal(size=(2, 768))
    >>> distance = skyscat.Distance(scat(first))
    >>> float(distance(scat(first))), bool(distance(scat(second)) > 0)
    (0.0, True)

    """

    def __init__(
        self, target: Measured, compression: Compression = None, power: Measured | None = None
    ) -> None:
        if compression not in (None, "iso"):
            check_count('compression, if not None or "iso",', compression, 0)
        self.settings = target.settings
        self.compression = compression
        wanted = target.numpy().by_pair()
        powers = wanted if power is None else power.numpy().by_pair()
        if powers.keys() != wanted.keys():
            raise InputError("`power=` must have the target's channels")
        for what, parts in ("the target", wanted), ("`power=`", powers):
            for part in parts.values():
                self.settings.check_comparable(part.settings)
                if part.S0.ndim > 1 or part.compression or part.normalization:
                    raise InputError(f"{what} must be the raw coefficients of one field")
        self._pairs = {}
        for pair, part in wanted.items():
            sides = [powers.get((name, name), powers[pair]) for name in pair]
            self._pairs[pair] = _PairDistance(part, compression, sides)
        if not any(distance.scales for distance in self._pairs.values()):
            raise InputError("the target has no scale with enough observed pixels and some power")

    def __call__(self, c: Measured) -> Any:
        """Measure how far coefficients are from the target's.

        Parameters
        ----------
        c
            Raw coefficients with the target's settings and channels, and cross statistics only if
            it has them.

        Returns
        -------
        One number, which is a tensor if the coefficients are tensors.

        """
        parts = c.by_pair()
        if parts.keys() != self._pairs.keys():
            raise InputError("the coefficients must have the target's channels")
        return sum(distance(parts[pair]) for pair, distance in self._pairs.items())

    def anisotropy(self, c: Measured) -> Any:
        """Measure how far each orientation's S2 is from their mean, with this distance's weights.

        Parameters
        ----------
        c
            As for a call.

        Returns
        -------
        One number, to add to a distance of orientation means if the field is to be isotropic.

        """
        return sum(self._pairs[pair].anisotropy(part) for pair, part in c.by_pair().items())


class _PairDistance:
    """The distance for one field, or one cross. `sides` set the power of its two fields."""

    def __init__(self, target: Coefficients, compression: Compression, sides: list[Coefficients]) -> None:
        self._target = target
        self._compression = compression
        counts = target.settings.pixel_counts * target.sky_fraction
        few = counts < min(FEW_PIXELS, counts.max())
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = np.sqrt(counts / counts.max())
            first, second = (_weights(side, shares) for side in sides)
            weights = {name: np.sqrt(first[name] * second[name]) for name in first}
        (of_pairs, _), (of_triples, _, _) = target.pairs.T, target.triples.T  # the coarsest scale of each
        too_few = {"S1": few, "S2": few, "S3": few[of_pairs], "S4": few[of_triples]}
        fine = {name: np.where(too_few[name], np.nan, rows) for name, rows in weights.items()}
        fine["S3P"] = fine["S3"]
        # A cross S1 is a mean of roots, whose gradient has no bound where the two fields are unrelated.
        names = ("S1", "S2", "S3", "S4") if target.S3P is None else ("S2", "S3", "S3P", "S4")
        wanted = self._compressed(target)
        self._statistics = {name: _Statistic.of(getattr(wanted, name), fine[name]) for name in names}
        self._coarse = _Statistic.of(target.S2.mean(axis=-1), np.where(few, weights["S2"], np.nan))
        self.scales = len(self._statistics["S2"].used) + len(self._coarse.used)

    def __call__(self, c: Coefficients) -> Any:
        self._target.settings.check_comparable(c.settings)
        if c.compression or c.normalization:
            raise InputError("a Distance takes raw coefficients: do not normalise or compress them first")
        if (c.S3P is None) != (self._target.S3P is None):
            raise InputError("the statistics of one field cannot be compared with cross statistics")
        found, leading = self._compressed(c), c.S0.ndim - 1
        fine = sum(rows.squares(getattr(found, name), leading) for name, rows in self._statistics.items())
        return fine + self._coarse.squares(c.S2.mean(axis=-1), leading)

    def anisotropy(self, c: Coefficients) -> Any:
        rows = self._statistics["S2"]
        power = c.S2[..., rows.used, :]
        departures = ((power - power.mean(axis=-1)[..., None]) ** 2).mean(axis=-1)
        return (departures * like(rows.weights, departures)).sum(axis=-1).mean()

    def _compressed(self, c: Coefficients) -> Coefficients:
        if isinstance(self._compression, str):
            return c.iso_mean()
        return c if self._compression is None else c.fft_ang(self._compression)


class _Statistic(NamedTuple):
    """The rows of one statistic that count, their `wanted` values ``[row, entry]``, and their weights."""

    used: Array
    wanted: Array
    weights: Array

    @classmethod
    def of(cls, wanted: Array, weights: Array) -> "_Statistic":
        """Leave out the rows whose weight or values are NaN."""
        wanted = wanted.reshape(len(wanted), -1)
        used = np.flatnonzero(np.isfinite(weights) & np.isfinite(wanted).all(axis=1))
        return cls(used, wanted[used], weights[used])

    def squares(self, found: Any, leading: int) -> Any:
        """Sum the weighted mean squares of the rows, and average over the `leading` axes."""
        found = found.reshape(*found.shape[: leading + 1], -1)[..., self.used, :]
        difference = found - like(self.wanted, found)
        squares = (difference * difference.conj()).real if is_complex(found) else difference**2
        return (squares.mean(axis=-1) * like(self.weights, squares)).sum(axis=-1).mean()


def _weights(c: Coefficients, share: Array) -> dict[str, Array]:
    """Divide each scale's share by the squared bound that the power of `c` sets on each row."""
    (p3, p2), (t3, t2, t1) = c.pairs.T, c.triples.T
    power = abs(c.S2).mean(axis=-1)
    moduli = np.zeros((c.settings.scales,) * 2)  # the power of each finer scale's modulus, at each scale
    moduli[p3, p2] = abs(np.einsum("taab->tab", c.S4[t1 == t2])).mean(axis=(1, 2))
    return {
        "S1": share / power,
        "S2": share / power**2,
        "S3": share[p3] / (power[p3] * moduli[p3, p2] * (p3 + 1)),
        "S4": share[t3] / (moduli[t3, t2] * moduli[t3, t1] * (t3 + 1)),
    }
