"""The mean and deviation of maps, in float64 and in any units."""

from typing import Any

import numpy as np

from skyscat.arrays import Array
from skyscat.maps.missing import UNSEEN, UNSEEN_SINGLE
from skyscat.scattering.kernels.runtime import frozen, helper, jobs, kernel, run, summing_kernel


def moments(values: Array, weight: Array | None) -> Array:
    """Give ``[map, 5]``: the mean, deviation and third central moment, the weight, and the unusable pixels.

    `values` is ``[map, pixel]`` and `weight` ``[map or 1, pixel]``. Unusable pixels have weight
    but no value (NaN, infinite or UNSEEN); they are left out of the moments.
    """
    out = np.empty((len(values), 5))
    work = values.size if len(values) > 1 else 0
    run(_moments, frozen(values), None if weight is None else frozen(weight), out, work=work)
    return out


def regional_sums(values: Array, weight: Array | None, centre: Array, labels: Array, regions: int) -> Array:
    """Give ``[map, region, 3]``: the sums of w, w d and w d^2, with d = values - centre[map]."""
    out = np.zeros((len(values), regions, 3))
    _regional_sums(frozen(values), None if weight is None else frozen(weight), centre, labels, out)
    return out


@helper
def usable(value: float) -> bool:
    """Tell a value from NaN, infinity and UNSEEN."""
    return (abs(value) < np.inf) & (value != UNSEEN) & (value != UNSEEN_SINGLE)


@summing_kernel
def _sums_about(values: Array, weights: Array | None, plane: int, pivot: float) -> Any:
    area = first = second = third = unusable = 0.0
    for i in range(len(values)):
        value: Any = np.float64(values[i])
        weight: Any = 1.0 if weights is None else np.float64(weights[plane, i])
        is_usable, has_weight = usable(value), weight > 0
        kept = weight * is_usable  # no branch, or the loop would not be vectorised
        step = value - pivot if is_usable & has_weight else 0.0
        unusable += has_weight & (not is_usable)
        area += kept
        first += kept * step
        second += kept * step * step
        third += kept * step * step * step
    return area, first, second, third, unusable


@kernel
def _moments(counter: Array, values: Array, weights: Array | None, out: Array) -> None:
    for which in jobs(counter, len(values)):
        plane = 0 if weights is None else which % len(weights)
        # Sums are taken about a value of the map, so that a large offset costs no precision.
        pivot = np.float64(0)
        for i in range(values.shape[1]):
            if usable(values[which, i]) and (weights is None or weights[plane, i] > 0):
                pivot = np.float64(values[which, i])
                break
        area, first, second, third, unusable = _sums_about(values[which], weights, plane, pivot)
        shift = first / area
        out[which, 0] = pivot + shift
        out[which, 1] = np.sqrt(max(second / area - shift * shift, 0.0))
        out[which, 2] = (third - 3 * shift * second) / area + 2 * shift**3
        out[which, 3] = area
        out[which, 4] = unusable


@kernel
def _regional_sums(values: Array, weights: Array | None, centre: Array, labels: Array, out: Array) -> None:
    for which in range(len(values)):
        plane = 0 if weights is None else which % len(weights)
        area = first = second = 0.0
        for i in range(len(labels)):
            weight = 1.0 if weights is None else weights[plane, i]
            step = values[which, i] - centre[which] if weight > 0 else 0.0
            area, first, second = area + weight, first + weight * step, second + weight * step**2
            if i + 1 == len(labels) or labels[i + 1] != labels[i]:
                out[which, labels[i], 0] += area
                out[which, labels[i], 1] += first
                out[which, labels[i], 2] += second
                area = first = second = 0.0
