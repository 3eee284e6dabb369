"""How far coefficients are from those of a target."""

import functools
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Array, Arrays, as_numpy, is_complex, like, namespace
from skyscat.errors import InputError, check_choice, check_count
from skyscat.scattering.channels import ChannelCoefficients
from skyscat.scattering.coefficients import Coefficients
from skyscat.sphere import healpix

Compression: TypeAlias = str | int | None
Measured: TypeAlias = Coefficients | ChannelCoefficients

ISOTROPIC = ("iso", 0)  # the compressions that keep no orientation
FEW_PIXELS = 100  # below this, a scale's coefficients would fix its every pixel
POWER = "power"  # the name of the mean S2 of each scale
_MODULI = "moduli"  # and of the power of each finer scale's modulus at each scale
_CORRELATION = 5.0  # the weight of a cross power, which holds the correlation at each scale to about 0.02
_STATISTICS = ("S1", "S2", "S3", "S4")


class Distance:
    """A weighted sum of squared differences from a target's coefficients. Call it with others.

    Each difference is relative to the largest value that the target's power allows for that
    entry, so that every statistic counts alike. Finer scales and larger regions, which are better
    measured, count more. At scales of few observed pixels only the mean S2 counts, or a match would
    be a copy. Entries where the target is NaN or has no power are left out, as are S0 and a cross S1.
    The result is a sum over the pairs of channels, and a mean over the members of a batch and over cells.

    Parameters
    ----------
    target
        Raw coefficients. Each of its cells, or its regions under a list of masks, is compared with the
        same one of the other coefficients. If it has a gradient, so has the distance.
    compression
        None to compare every orientation, "iso" for `iso_mean`, or a number of harmonics.
    power
        The coefficients whose power sets the scale. Default: the target's. Give those of a field
        alone to compare cross statistics, which may have no power. Among channels, a cross takes
        the power of its two channels.
    weights
        A factor for each of the target's cells or regions, or a dict of such factors by statistic:
        ``{"S4": 0}`` leaves S4 out.

    Examples
    --------
    >>> scat = skyscat.ScatCov(nest=True)
    >>> first, second = np.random.default_rng(0).normal(size=(2, 768))
    >>> distance = skyscat.Distance(scat(first))
    >>> float(distance(scat(first))), bool(distance(scat(second)) > 0)
    (0.0, True)

    """

    def __init__(
        self,
        target: Measured,
        compression: Compression = None,
        power: Measured | None = None,
        weights: ArrayLike | Mapping[str, ArrayLike] = 1.0,
    ) -> None:
        self.settings = target.settings
        self.compression = compression
        self._target = target
        self._power = target if power is None else power
        self._check(target, "the target")
        self._check(self._power, "`power=`")
        self._weights = entry_weights(target, self._power, compression, weights)
        if not self._weights.any():
            raise InputError("the target has no scale with enough observed pixels, some power and a weight")

    def __call__(self, c: Measured) -> Array:
        """Give one number, for raw coefficients like the target's. It is a tensor if either has tensors."""
        self._check(c, "what a Distance is given")
        targets = self._target.by_pair()
        if any((part.S3P is None) != (targets[pair].S3P is None) for pair, part in c.by_pair().items()):
            raise InputError("the statistics of one field cannot be compared with cross statistics")
        own, other = self._weights.shape[:-1], c.sky_fraction.shape[:-1]
        if other[len(other) - len(own) :] != own or c.settings.cells != self.settings.cells:
            raise InputError(f"the target has cells or regions of shape {own}, and the coefficients {other}")
        found, wanted = (entries(each, self._power, self.compression) for each in (c, self._target))
        squares = (like(found, wanted) - like(wanted, found)) ** 2
        return (squares * like(self._weights, squares)).sum(axis=-1).mean()

    def _check(self, c: Measured, what: str) -> None:
        if c.by_pair().keys() != self._target.by_pair().keys():
            raise InputError(f"{what} must have the target's channels")
        self.settings.check_comparable(c.settings)
        if c.compression or c.normalization:
            raise InputError(f"{what} must be raw coefficients: do not normalise or compress them first")


def entries(c: Measured, power: Measured | None, compression: Compression) -> Array:
    """Give ``[..., entry]``: real numbers that are at most about 1, in units of what some `power` allows.

    With None, their own power and that of their moduli are the units, and enter as unbounded logarithms.
    """
    rows = []
    for name, values, bound, is_cross in _rows(c, power, compression):
        values, bound = like(_known(values), bound), like(bound, values)
        xp = namespace(bound)
        bound = xp.where(bound > 0, bound, 1)[..., None]
        is_unit = name in (POWER, _MODULI) and power is None and not is_cross
        scaled = xp.log(bound) if is_unit else values / bound
        rows.append(scaled.reshape(*scaled.shape[:-2], -1))
    return namespace(rows[0]).concatenate(rows, axis=-1)


def entry_weights(
    c: Measured,
    power: Measured | None,
    compression: Compression,
    factors: ArrayLike | Mapping[str, ArrayLike] = 1.0,
) -> Array:
    """Give the weight of each of the `entries` of a target."""
    if compression not in (None, "iso"):
        check_count('compression, if not None or "iso",', compression, 0)
    cells = healpix.count(c.settings.cells) if c.settings.cells else 1
    counts = c.settings.pixel_counts / cells * as_numpy(c.sky_fraction)
    share = np.sqrt(counts / (counts.max() or 1))
    fine = share * (counts >= min(FEW_PIXELS, counts.max()))
    any_part = next(iter(c.by_pair().values()))
    of_pairs, of_triples = any_part.pairs[:, 0], any_part.triples[:, 0]  # the coarsest scale of each
    by_row = {POWER: share, "S1": fine, "S2": fine}
    by_row |= {"S3": fine[..., of_pairs] / (of_pairs + 1), "S4": fine[..., of_triples] / (of_triples + 1)}
    by_row[_MODULI] = by_row["S3"]
    given = _factors(factors, counts.shape[:-1])
    weights = []
    for name, values, bound, is_cross in _rows(c.numpy(), power and power.numpy(), compression):
        kind = name.removesuffix("P")
        usable = np.isfinite(values).all(axis=-1) & (bound > 0)
        per_entry = (2 if kind in ("S3", "S4") else 1) / values.shape[-1]  # a complex number has two
        per_entry *= _CORRELATION if is_cross and name == POWER else 1
        weights.append(np.repeat(by_row[kind] * given[kind] * usable * per_entry, values.shape[-1], axis=-1))
    return np.concatenate(weights, axis=-1)


def _factors(given: ArrayLike | Mapping[str, ArrayLike], regions: tuple[int, ...]) -> Arrays:
    """Give each statistic's weights ``[*regions, 1]``."""
    named = given if isinstance(given, Mapping) else dict.fromkeys(_STATISTICS, given)
    factors = dict.fromkeys(_STATISTICS, np.ones(1))
    for name, each in named.items():
        check_choice("a statistic in `weights=`", name, _STATISTICS)
        factors[name] = np.asarray(as_numpy(each), float)[..., None]
        if np.shape(each) not in ((), regions) or not ((factors[name] >= 0) & (factors[name] < np.inf)).all():
            raise InputError(f"`weights=` must be finite, not negative, and one or of shape {regions}")
    return factors | {POWER: factors["S2"], _MODULI: factors["S4"]}


def _rows(
    c: Measured, power: Measured | None, compression: Compression
) -> Iterator[tuple[str, Array, Array, bool]]:
    """Yield each statistic's name, its real values ``[..., row, entry]`` and bounds, and if it's a cross."""
    powers = (c if power is None else power).by_pair()
    bounds = functools.cache(lambda pair: _bounds(powers[pair]))
    for pair, part in c.by_pair().items():
        first, second = (bounds((name, name) if (name, name) in powers else pair) for name in pair)
        is_cross = part.S3P is not None
        compressed = part
        if compression is not None:
            compressed = part.iso_mean() if isinstance(compression, str) else part.fft_ang(compression)
        # A cross S1 is a mean of roots, whose gradient has no bound where the two fields are unrelated.
        names = ("S2", "S3", "S3P", "S4") if is_cross else _STATISTICS
        arrays = {POWER: part.S2.mean(axis=-1)} | {name: getattr(compressed, name) for name in names}
        if power is None and not is_cross:
            arrays[_MODULI] = first[_MODULI] ** 2
        for name, array in arrays.items():
            array = namespace(array).stack([array.real, array.imag], axis=-1) if is_complex(array) else array
            kind = name.removesuffix("P")
            yield name, array.reshape(*array.shape[: part.S0.ndim], -1), first[kind] * second[kind], is_cross


def _bounds(c: Coefficients) -> Arrays:
    """Give ``[..., row]``: the root of the largest value that the power of `c` allows each statistic."""
    (p3, p2), (t3, t2, t1) = c.pairs.T.copy(), c.triples.T.copy()
    row = np.zeros((c.settings.scales,) * 2, int)
    row[p3, p2] = np.arange(len(p3))
    power = _root(_known(c.S2).mean(axis=-1))
    # The power of each finer scale's modulus, at each scale, is on the diagonal of S4.
    diagonal = namespace(c.S4).einsum("...aab->...ab", c.S4.real[..., np.flatnonzero(t1 == t2), :, :, :])
    moduli = _root(_known(diagonal).mean(axis=(-2, -1)))
    of_s3 = _root(power[..., p3] * moduli)
    of_s4 = _root(moduli[..., row[t3, t2]] * moduli[..., row[t3, t1]])
    return {POWER: power, _MODULI: moduli, "S1": _root(power), "S2": power, "S3": of_s3, "S4": of_s4}


def _known(array: Array) -> Array:
    """Put zero for NaN, which would spoil the gradient of whatever it multiplies."""
    return namespace(array).nan_to_num(array)


def _root(array: Array) -> Array:
    """Give the root of the modulus, with a gradient of zero at zero."""
    xp = namespace(array)
    return xp.where(array == 0, 1, abs(array)) ** 0.5 * (array != 0)
