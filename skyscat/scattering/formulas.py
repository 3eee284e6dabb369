"""The formulas of the default features, which are free of a field's units, zero level and rotation.

Each takes raw `Coefficients`, and the `fine` and the `coarse` scale of each of its features, and
gives ``[..., feature]``.
"""

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.axes import pair_row, triple_row
from skyscat.scattering.coefficients import Coefficients

_ORIENTATIONS = (-2, -1)  # the two last axes of a term, over which it is averaged


def amplitude(c: Coefficients, fine: Array, coarse: Array) -> Array:
    """Give the logarithm of the power. It alone keeps the field's unit."""
    return np.asarray(np.log(c.S2).mean(axis=-1))


def slope(c: Coefficients, fine: Array, coarse: Array) -> Array:
    """Give the logarithm of the ratio of two scales' powers."""
    power = amplitude(c, fine, coarse)
    return np.asarray(power[..., coarse] - power[..., fine])


def sparsity(c: Coefficients, fine: Array, coarse: Array) -> Array:
    """Give the logarithm of the power over the squared mean modulus."""
    return np.asarray(np.log(c.S2 / c.S1**2).mean(axis=-1))


def anisotropy(c: Coefficients, fine: Array, coarse: Array) -> Array:
    """Give the amplitude of the first harmonic of the logarithm of the power, over orientations."""
    return np.asarray(abs(np.log(c.S2) @ np.exp(1j * _phases(c))) / c.settings.orientations)


def s3(c: Coefficients, fine: Array, coarse: Array, *, aligned: bool = False) -> Array:
    """Give the correlation of the field with the moduli of a finer scale."""
    size = np.sqrt(c.S2)
    norm = size[..., fine, :, None] * size[..., coarse, None, :]
    return _mean(c, c.S3.real[..., pair_row(coarse, fine), :, :] / norm, aligned)


def s4(c: Coefficients, fine: Array, coarse: Array, *, aligned: bool = False) -> Array:
    """Give the logarithm of the power of a scale's moduli at a coarser scale, over its own power."""
    return _mean(c, np.log(_moduli_power(c, fine, coarse) / c.S2[..., fine, :, None]), aligned)


def s4_correlation(c: Coefficients, fine: Array, coarse: Array, *, step: int) -> Array:
    """Give the correlation of a scale's moduli with those of the scale that is `step` coarser."""
    second = fine + step
    first_size, second_size = (np.sqrt(_moduli_power(c, scale, coarse)) for scale in (fine, second))
    covariance = c.S4.real[..., triple_row(coarse, second, fine), :, :, :]
    covariance *= 1 / first_size[..., None, :, :]
    return np.asarray((covariance.mean(axis=-2) / second_size).mean(axis=_ORIENTATIONS))


def _phases(c: Coefficients) -> Array:
    """Give twice the angle of each orientation, from the first."""
    return 2 * np.pi * np.arange(c.settings.orientations) / c.settings.orientations


def _mean(c: Coefficients, terms: Array, aligned: bool) -> Array:
    """Average over two orientations: if `aligned`, with the cosine of twice the angle between them."""
    if aligned:
        terms = terms * np.cos(np.subtract.outer(_phases(c), _phases(c)))
    return np.asarray(terms.mean(axis=_ORIENTATIONS))


def _moduli_power(c: Coefficients, fine: Array, coarse: Array) -> Array:
    """Give ``[..., feature, l1, l3]``: the power in the moduli of the `fine` scale, at the `coarse` one."""
    l = np.arange(c.settings.orientations)
    return c.S4.real[..., triple_row(coarse, fine, fine)[:, None], l, l, :]


# The formulas of a cross. With `swapped`, its two fields change places, and S3P stands for S3.


def cross_amplitude(c: Coefficients, fine: Array, coarse: Array) -> Array:
    """Give the signed root of the cross power, which can be negative and so has no logarithm."""
    power = c.S2.mean(axis=-1)
    return np.asarray(np.sign(power) * np.sqrt(abs(power)))


def correlation(c: Coefficients, fine: Array, coarse: Array) -> Array:
    """Give the cross power over the root of the two fields' own."""
    first, second = _own_sizes(c)
    return np.asarray(c.S2.mean(axis=-1) / (first * second))


def cross_s3(c: Coefficients, fine: Array, coarse: Array, *, swapped: bool = False) -> Array:
    """Give the correlation of one field with the other's moduli."""
    filtered, modulated = _own_sizes(c, swapped)
    norm = modulated[..., fine] * filtered[..., coarse]
    return np.asarray(_third_order(c, fine, coarse, swapped) / norm)


def cross_s4(c: Coefficients, fine: Array, coarse: Array) -> Array:
    """Give the cross power of the two fields' moduli, over the root of the fields' own powers."""
    first, second = _own_sizes(c)
    power = _moduli_power(c, fine, coarse).mean(axis=_ORIENTATIONS)
    return np.asarray(power / (first * second)[..., fine])


def share(c: Coefficients, fine: Array, coarse: Array) -> Array:
    """Give the cross power over its typical size."""
    return np.asarray(c.S2.mean(axis=-1) / _typical_power(c))


def skew(c: Coefficients, fine: Array, coarse: Array, *, swapped: bool = False) -> Array:
    """Give S3 over the typical size of the cross power."""
    return np.asarray(_third_order(c, fine, coarse, swapped) / _typical_power(c))


def bispectrum(c: Coefficients, fine: Array, coarse: Array, *, swapped: bool = False) -> Array:
    """Give `skew` without the effect of noise: a modulus responds to the sky as one over its root power."""
    _, modulated = _own_sizes(c, swapped)
    return np.asarray(skew(c, fine, coarse, swapped=swapped) * modulated[..., fine])


def _own_sizes(c: Coefficients, swapped: bool = False) -> tuple[Array, Array]:
    """Give ``[..., j]``: the root of each field's power. A product of the powers themselves may overflow."""
    assert c.own_power is not None
    first, second = np.moveaxis(np.sqrt(c.own_power.mean(axis=-1)), -2, 0)
    return (second, first) if swapped else (first, second)


def _third_order(c: Coefficients, fine: Array, coarse: Array, swapped: bool) -> Array:
    third = c.arrays["S3P" if swapped else "S3"]
    return np.asarray(third.real[..., pair_row(coarse, fine), :, :].mean(axis=_ORIENTATIONS))


def _typical_power(c: Coefficients) -> Array:
    """Average the size of the cross power over scales. Coarse ones have few modes, and count for less."""
    sizes = np.ma.masked_invalid(abs(c.S2.mean(axis=-1)))
    return np.asarray(np.ma.average(sizes, -1, c.settings.pixel_counts, keepdims=True).filled(np.nan))
