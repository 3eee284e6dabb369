"""The noise of Gaussian skies, where no spectrum describes it: uneven noise, and the shot noise of counts.

Arrays are ``[channel, pixel]`` on a whole NESTED sphere, where Q and U are two channels.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, about
from skyscat.maps.fields import Field
from skyscat.simulate.depth import Depths, is_depth_map, noise_on
from skyscat.sphere.resampling import scattered

CHECKER = np.array([1, -1, -1, 1]) / 2  # of four pixels: it keeps white noise, and is blind to a gradient
_LEAST_SHARE = 0.5  # of a stated variance, that a map must hold. Interpolation leaves less, a rough map more
_MOST_COUNTS = 10**6  # beyond which shot noise is Gaussian, and soon any number in single precision is whole
_LEAST_SHOT_SHARE = 0.1  # of the finest power: fine rounding gives less, and so little is as good as Gaussian
_WHOLE = 0.01  # of a count: single precision keeps to that up to 30,000 of them
_SAMPLE = 4096  # pixels, among which two differ by one count even if they scatter by a million
_EVIDENT = 3  # standard errors, which chance exceeds for one map in 700
_ROUNDS = 4  # of weighting a fit by its own last result


class Noise(NamedTuple):
    """The `variances` of independent pixels: shot noise, if the values are `empty` + counts / `exposure`."""

    name: str
    variances: Array
    exposure: Array | None = None
    empty: float = 0

    def added(self, signal: Array, random: np.random.Generator) -> Array:
        """Observe a signal."""
        if self.exposure is None:
            return np.asarray(random.normal(signal, np.sqrt(self.variances)), signal.dtype)
        signal = signal - self.empty
        density = signal.clip(0)
        totals = density.sum(axis=-1, keepdims=True).clip(np.finfo(signal.dtype).tiny)
        density *= signal.sum(axis=-1, keepdims=True).clip(0) / totals  # the cut at zero must add no counts
        return np.asarray(self.empty + random.poisson(density * self.exposure) / self.exposure, signal.dtype)


def rows_of(field: Field) -> tuple[Array, Array]:
    """Give the values of one sky, with zero where they have no weight, and their weights."""
    channels = field.whole().nested().channels
    weights = np.stack([channel.footprint for channel in channels for _ in channel.components])
    return np.where(weights > 0, [part for channel in channels for part in channel.components], 0), weights


def stated_noise(field: Field, noise: Depths, nest: bool | None, given: Field) -> Noise:
    """Read maps of the deviation in each pixel. They are scaled down if the sky holds a little less.

    `given` is the field before any averaging down.
    """
    maps = noise if isinstance(noise, Mapping) else dict.fromkeys(field.spins, noise)
    if maps.keys() != field.spins.keys():
        raise InputError(f"a dict of noise needs a map for each channel: {list(field.spins)}")
    if not all(map(is_depth_map, maps.values())):
        raise InputError("`noise=` must be a map; even noise is part of the spectrum, so leave it out")
    rows = []
    with about("the map of noise"):
        for channel, fine in zip(field.channels, given.channels, strict=True):
            own, pixels = noise_on(
                field.grid, maps[channel.name], nest, channel.unit, Field(given.grid, (fine,))
            )
            whole = own if pixels is None else scattered(own, pixels, field.grid.sphere_nside)
            rows += [whole**2] * len(channel.components)
        values, weights = rows_of(field)
        if np.isnan(rows)[weights > 0].any():
            raise InputError("lacks pixels that the sky has; leave them out with `mask=`")
        variances = np.nan_to_num(rows)
        shares = np.array([_held(*row).mean() for row in zip(values, weights, variances, strict=True)])
        if shares.min() < _LEAST_SHARE:
            raise InputError(
                f"is {shares.min() ** -0.5:.2g} times the sky's scatter between neighbours. Check its unit; "
                "if the sky was smoothed or interpolated, test it against simulations"
            )
    return Noise("uneven noise", variances * shares.clip(None, 1)[:, None])


def shot_noise(field: Field) -> Noise | None:
    """Give the noise of counts, if a sky holds them in any unit, or their overdensity.

    They may have been divided by the weights, as by the expected number or by averaging down.
    """
    values, weights = rows_of(field)
    for empty in (0, -1):
        amounts = values.astype(float) - empty
        if (exposure := _exposure(amounts, weights)) is not None:
            variances = np.average(amounts, axis=1, weights=weights)[:, None] / exposure
            are_counts = all(map(_scatters_as_counts, amounts, weights, exposure))
            return Noise("Poisson counts", variances, exposure, empty) if are_counts else None
    return None


def _exposure(amounts: Array, weights: Array) -> Array | None:
    """Give the least factor that makes the amounts whole, if any does. It is even, or follows the weights."""
    seen, found = weights > 0, []
    for shape in (np.ones(weights.shape), np.where(seen, weights, 1)):
        steps = np.array([_one_count(row[own]) for row, own in zip(amounts * shape, seen, strict=True)])
        if steps.all():
            found.append(shape / steps[:, None])
    return min(found, key=np.sum, default=None)


def _scatters_as_counts(amounts: Array, weights: Array, exposure: Array) -> bool:
    """Tell counts from a map that was rounded.

    Whatever four counts add up to, their finest power is on average that of their shot noise, plus the
    signal's. So the excess is not negative, even where the sky is faint, and is no less where it is bright.
    """
    amounts, exposure = _fours(weights > 0, amounts, exposure)
    if not len(amounts):
        return True
    power, shot = (amounts @ CHECKER) ** 2, (amounts / exposure).mean(axis=1)
    if shot.sum() < _LEAST_SHOT_SHARE * power.sum():
        return False
    excess = power - (1 - _WHOLE) * shot  # or the rounding of lone counts would be evident
    contrast = np.average(amounts, axis=1, weights=exposure) - np.average(amounts, weights=exposure)
    depth = exposure.mean(axis=1)  # as a weight, it keeps a few shallow pixels from deciding
    trend = (excess - np.average(excess, weights=depth)) * contrast
    never_negative = depth * np.array([excess, excess * (contrast < 0), trend])
    return all(each.mean() >= -_EVIDENT * each.std() / np.sqrt(len(each)) for each in never_negative)


def _one_count(amounts: Array) -> float:
    """Give the step of which all the amounts are whole multiples, or zero if there is none."""
    rounding = amounts.max(initial=0) / _MOST_COUNTS
    if not rounding or amounts.min() < -rounding:
        return 0.0
    filled = amounts[amounts > rounding]
    gaps = np.diff(np.sort(filled[:: len(filled) // _SAMPLE + 1]), prepend=0)
    step = gaps.sum() / np.round(gaps / gaps[gaps > rounding].min()).sum()
    counts = amounts / step
    return float(step) if abs(counts - counts.round()).max() < _WHOLE else 0.0


def noise_of_weights(field: Field, given: Field) -> Noise | None:
    """Fit the noise whose variance goes as one over the weights. Those of a tapered mask have none.

    `given` is the field with its weights as they came, since `trusted` lowers some of little noise.
    """
    values, weights = rows_of(field)
    shapes = np.divide(1, rows_of(given)[1], out=np.zeros(weights.shape), where=weights > 0)
    levels = np.array([_slope(*_finest(*row)) for row in zip(values, weights, shapes, strict=True)])
    return Noise("noise that follows the weights", levels[:, None] * shapes) if levels.any() else None


def _fours(seen: Array, *maps: Array) -> list[Array]:
    """Give each map as ``[block, 4]``, in the blocks of four pixels that are wholly `seen`."""
    whole = seen.reshape(-1, 4).all(axis=1)
    return [values.reshape(-1, 4)[whole] for values in maps]


def _finest(values: Array, weights: Array, variances: Array) -> tuple[Array, Array]:
    """Give the finest power of each four observed pixels, and what noise of some variances adds to it."""
    values, variances = _fours(weights * variances > 0, values, variances)
    return (values @ CHECKER) ** 2, variances.mean(axis=1)


def _held(values: Array, weights: Array, variances: Array) -> Array:
    """Give the finest power over that of the noise, whose mean is at least one. It is one if none is seen."""
    power, noise = _finest(values, weights, variances)
    return power / noise if len(power) else np.ones(1)


def _slope(power: Array, shape: Array) -> float:
    """Fit ``power = even + slope * shape`` by likelihood. Give the slope if it is evident, or else zero."""
    if not (power.any() and np.ptp(shape)):
        return 0.0
    design, expected = np.c_[np.ones(len(shape)), shape], shape
    for _ in range(_ROUNDS):
        solver = np.linalg.pinv(design / expected[:, None]) / expected
        fitted = solver @ power
        expected = design @ fitted.clip(0)
    error = np.linalg.norm(solver[1] * (power - expected))
    return float(fitted[1]) if fitted[1] > _EVIDENT * error else 0.0
