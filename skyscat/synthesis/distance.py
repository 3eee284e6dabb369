"""How far coefficients are from those of a target: the loss of a synthesis."""

import dataclasses
from typing import Any

import numpy as np

from skyscat.arrays import Array, like
from skyscat.covariance.coefficients import Coefficients
from skyscat.errors import InputError, check_count

EMPHASIS = 0.5  # a scale counts as this power of its number of pixels
FEW_PIXELS = 100  # below this, a scale's coefficients would fix its every pixel


class Distance:
    """A weighted sum of squared differences from a target's coefficients. Call it with others.

    Each difference is relative to the largest value that the target's power allows for that
    entry, so that every statistic counts alike. Finer scales, which are better measured, count
    more. At scales of few pixels only the mean S2 counts, or a match would be a copy. Entries
    where the target is NaN or has no power are left out, as is S0. A batch gives
    its mean.

    Parameters
    ----------
    target
        The raw coefficients of one field or pair of fields, without cells.
    compression
        None to compare every orientation, "iso" for `iso_mean`, or a number of harmonics.
    power
        The coefficients whose power sets the scale. Default: the target's. Give those of a field
        alone to compare cross statistics, which may have no power.

    Examples
    --------
    >>> scat = skyscat.ScatCov(nest=True)
    >>> first, second = np.random.default_rng(0).normal(size=(2, 768))
    >>> distance = skyscat.Distance(scat(first))
    >>> float(distance(scat(first))), bool(distance(scat(second)) > 0)
    (0.0, True)

    """

    def __init__(
        self, target: Coefficients, compression: str | int | None = None, power: Coefficients | None = None
    ) -> None:
        if target.S0.ndim > 1 or target.compression or target.normalization:
            raise InputError("the target must be the raw coefficients of one field")
        if compression not in (None, "iso"):
            check_count('compression, if not None or "iso",', compression, 0)
        if power is not None:
            target.settings.check_comparable(power.settings)
            if power.S0.ndim > 1 or power.compression or power.normalization:
                raise InputError("`power=` must be the raw coefficients of one field")
        self.settings = target.settings
        self.compression = compression
        self._crossed = target.S3P is not None
        wanted = self._compressed(target.numpy())
        with np.errstate(divide="ignore", invalid="ignore"):
            weights, coarse = _weights((power or target).numpy())
        self._coarse = np.flatnonzero(np.isfinite(coarse))
        self._power, self._power_weights = wanted.iso_mean().S2[self._coarse], coarse[self._coarse]
        arrays: dict[str, Any] = {}
        for name, array in wanted.statistics.items():
            row = weights[name.rstrip("P")].reshape(-1, *[1] * (array.ndim - 1)) / array[0].size
            arrays[name] = row * np.full_like(array, 1 + 1j if np.iscomplexobj(array) else 1)
        values, flat = wanted.flatten(), dataclasses.replace(wanted, **arrays).flatten()
        self._used = np.flatnonzero(np.isfinite(values) & np.isfinite(flat))
        self._values, self._weights = values[self._used], flat[self._used]

    def __call__(self, c: Coefficients) -> Any:
        """Measure how far coefficients are from the target's.

        Parameters
        ----------
        c
            Raw coefficients with the target's settings, and cross statistics only if it has them.

        Returns
        -------
        One number, which is a tensor if the coefficients are tensors.

        """
        self.settings.check_comparable(c.settings)
        if c.compression or c.normalization:
            raise InputError("a Distance takes raw coefficients: do not normalise or compress them first")
        if (c.S3P is not None) != self._crossed:
            raise InputError(
                "the statistics of one field cannot be compared with the cross statistics of two"
            )
        found = self._compressed(c).flatten()[..., self._used]
        coarse = c.S2[..., self._coarse, :].mean(axis=-1)
        return _squares(found, self._values, self._weights) + _squares(
            coarse, self._power, self._power_weights
        )

    def _compressed(self, c: Coefficients) -> Coefficients:
        if isinstance(self.compression, str):
            return c.iso_mean()
        return c if self.compression is None else c.fft_ang(self.compression)


def _squares(found: Any, wanted: Array, weights: Array) -> Any:
    return (like(weights, found) * (found - like(wanted, found)) ** 2).sum(axis=-1).mean()


def _weights(c: Coefficients) -> tuple[dict[str, Array], Array]:
    """Give the weight of each row of each statistic, and of each scale's mean S2; NaN to leave it out."""
    (p3, p2), (t3, t2, t1) = c.pairs.T, c.triples.T
    power, moduli = abs(c.S2).mean(axis=-1), np.zeros((c.settings.scales,) * 2)
    moduli[p3, p2] = abs(np.einsum("taab->tab", c.S4[t1 == t2])).mean(axis=(1, 2))
    counts = c.settings.pixel_counts
    share, few = (counts / counts[0]) ** EMPHASIS, counts < min(FEW_PIXELS, counts[0])
    coarse, share = np.where(few, share / power**2, np.nan), np.where(few, np.nan, share)
    rows = {
        "S0": np.full(2, np.nan),
        "S1": share / power,
        "S2": share / power**2,
        "S3": share[p3] / (power[p3] * moduli[p3, p2] * (p3 + 1)),
        "S4": share[t3] / (moduli[t3, t2] * moduli[t3, t1] * (t3 + 1)),
    }
    return rows, coarse
