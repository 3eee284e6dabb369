"""Moments of the quadratics that fit each pixel's neighbourhood."""

import math

import numpy as np

from skyscat._typing import Array
from skyscat.kernels.moments import usable
from skyscat.kernels.runtime import frozen, jobs, kernel, run, summing_kernel

_RATIOS = 5
_BLOCK = 1024  # sites in one job
_MOMENTS = math.comb(_RATIOS + 3, 3) - 1  # of the orders 1 to 3
_SOFTENING = 1e-4  # of the usual gradient: keeps rounding from giving a flat patch a shape


def local_moments(
    values: Array, weights: Array | None, field: Array, mask: Array, pixels: Array, fit: Array, fits: Array
) -> tuple[Array, Array, Array]:
    """Average over the sites of ``values[field[i]]`` under ``weights[mask[i]]``, for each i.

    Site s has the pixels ``pixels[s]``, its centre first, and the matrix ``fits[fit[s]]``. That takes
    the neighbours' differences from the centre to a gradient g, half a Hessian's trace L, its
    traceless part D, and a residual r. With G = |g|, H = |(L, D)| and R = |r|, the ratios are::

        L / H,  (D along g) / H,  H / (G + H),  R / (R + H),  sqrt H / (sqrt H + mean sqrt H)

    Returns
    -------
    counts
        ``[i]``: the sites whose pixels are all present.
    sizes
        ``[i, (G, H, R), power]``: the means of the powers 1/2, 1 and 2.
    moments
        ``[i, moment]``: the ratios' means, then their central moments of orders 2 and 3.

    """
    counts, sizes, moments = (
        np.zeros(len(field)),
        np.zeros((len(field), 3, 3)),
        np.zeros((len(field), _MOMENTS)),
    )
    terms = np.empty((6, len(fit)))
    for i, (which, under) in enumerate(zip(field, mask, strict=True)):
        weight = None if weights is None else frozen(weights[under])
        run(_fit_sites, frozen(values[which]), weight, pixels, fit, fits, terms, work=60 * len(fit))
        counts[i] = np.count_nonzero(terms[5])
        _average(terms, len(fit), sizes[i], moments[i])
    return counts, sizes, moments


@summing_kernel
def _fit_sites(
    counter: Array, values: Array, weights: Array | None, pixels: Array, fit: Array, fits: Array, terms: Array
) -> None:
    """Fill ``terms[:, site]`` with G, H, R, L, g D g and the weight; with zeros if a pixel is missing."""
    steps, t = np.empty(8), np.empty(8)
    for job in jobs(counter, len(fit) // _BLOCK + 1):
        for site in range(np.uint64(job * _BLOCK), np.uint64(min((job + 1) * _BLOCK, len(fit)))):
            whole, centre, matrix = True, np.uint64(pixels[site, 0]), np.uint64(fit[site])
            for k in range(9):
                whole &= usable(values[np.uint64(pixels[site, k])])
                if weights is not None:
                    whole &= weights[np.uint64(pixels[site, k])] > 0
            for k in range(8):
                steps[k] = np.float64(values[np.uint64(pixels[site, k + 1])]) - values[centre] if whole else 0
            for term in range(8):
                total = 0.0
                for k in range(8):
                    total += fits[matrix, term, k] * steps[k]
                t[term] = total
            terms[0, site] = math.sqrt(t[0] ** 2 + t[1] ** 2)
            terms[1, site] = math.sqrt(t[2] ** 2 + t[3] ** 2 + t[4] ** 2)
            terms[2, site] = math.sqrt(t[5] ** 2 + t[6] ** 2 + t[7] ** 2)
            terms[3, site] = t[2]
            terms[4, site] = t[3] * (t[0] ** 2 - t[1] ** 2) + 2 * t[4] * t[0] * t[1]
            terms[5, site] = whole * (1.0 if weights is None else weights[centre])


@summing_kernel
def _total(a: Array, b: Array, c: Array, weight: Array, count: int) -> float:
    total = 0.0
    for site in range(count):
        total += a[site] * b[site] * c[site] * weight[site]
    return total


@kernel
def _average(terms: Array, n: int, sizes: Array, moments: Array) -> None:
    """Fill `sizes` and `moments` from the `n` sites of `terms`."""
    roots, ratios, one, w = np.empty((3, n)), np.empty((_RATIOS, n)), np.empty(n), terms[5]
    one[:] = 1
    area = _total(one, one, one, w, n)
    for k in range(3):
        for site in range(n):
            roots[k, site] = math.sqrt(terms[k, site])
        sizes[k, 0] = _total(roots[k], one, one, w, n) / area
        sizes[k, 1] = _total(terms[k], one, one, w, n) / area
        sizes[k, 2] = _total(terms[k], terms[k], one, w, n) / area
    soft, usual = _SOFTENING * sizes[0, 0] ** 2, sizes[1, 0]
    for site in range(n):
        gradient, curvature, residual = terms[0, site] + soft, terms[1, site] + soft, terms[2, site]
        ratios[0, site] = terms[3, site] / curvature
        ratios[1, site] = terms[4, site] / (gradient * gradient * curvature)
        ratios[2, site] = curvature / (gradient + curvature)
        ratios[3, site] = residual / (residual + curvature)
        ratios[4, site] = roots[1, site] / (roots[1, site] + usual)
    for a in range(_RATIOS):
        moments[a] = mean = _total(ratios[a], one, one, w, n) / area
        for site in range(n):
            ratios[a, site] -= mean
    second, third = _RATIOS, _RATIOS * (_RATIOS + 3) // 2
    for a in range(_RATIOS):
        for b in range(a, _RATIOS):
            moments[second] = _total(ratios[a], ratios[b], one, w, n) / area
            second += 1
            for c in range(b, _RATIOS):
                moments[third] = _total(ratios[a], ratios[b], ratios[c], w, n) / area
                third += 1
