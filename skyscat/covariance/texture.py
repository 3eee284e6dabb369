"""The texture of a field at its pixel scale, which is finer than the finest wavelet.

A quadratic is fitted to each pixel's differences from its eight neighbours. The sizes of its slope,
of its curvature and of what it leaves do not depend on the direction of the axes, nor do five
bounded ratios of its terms. The features are moments of these over the pixels. They tell smooth
waves from shocks, and ridges from peaks.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from skyscat import healpix
from skyscat.arrays import Array
from skyscat.covariance.batches import Batch
from skyscat.geometry.footprint import PixelList
from skyscat.kernels.lanes import load_part, part_lanes, store, zeros_part
from skyscat.kernels.moments import usable
from skyscat.kernels.runtime import frozen, jobs, kernel, run, summing_kernel
from skyscat.missing import is_missing

SIZES = ("gradient", "curvature", "residual")
RATIOS = ("bowl", "along", "bend", "rough", "strong")
LEAST_SITES = 64

_SITES_NSIDE = 32  # a finer map is read at the four central pixels of each pixel of this nside
_ENOUGH_SITES = 3072  # a footprint that would have fewer is read more closely
_SITES_SIDE = 256  # a larger image is read on this many rows and columns
_RING = np.array([(0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1)])

NAMES = (
    "texture[curvature/gradient]",
    "texture[residual/curvature]",
    *(f"texture[{size},{moment}]" for moment in ("spread", "tail") for size in SIZES),
    *(
        f"texture[{'*'.join(factors)}]"
        for order in (1, 2, 3)
        for factors in itertools.combinations_with_replacement(RATIOS, order)
    ),
)


class _Sites(NamedTuple):
    """Pixels ``[site, 9]``, each before its neighbours; and which of the `fits` each site has."""

    pixels: Array
    fit: Array
    fits: Array


def _fits(u: Array, v: Array) -> Array:
    """Give ``[..., neighbour, term]``, for neighbours at (u, v), weighted by 1 / distance^2.

    The terms are the gradient (2), half the Hessian's trace, its traceless part (2), and the
    residual in an orthonormal basis (3).
    """
    weights = 1 / (u * u + v * v)
    design = np.stack([u, v, (u * u + v * v) / 2, (u * u - v * v) / 2, u * v], axis=-1) * weights[..., None]
    basis, triangle = np.linalg.qr(design, mode="complete")
    rows = basis.swapaxes(-1, -2).copy()
    rows[..., :5, :] = np.linalg.solve(triangle[..., :5, :], rows[..., :5, :])
    return np.ascontiguousarray(rows.swapaxes(-1, -2) * weights[..., None])


def _site_pixels(nside: int, parents: Array, parents_nside: int) -> Array:
    """Give ``[site, 9]``: the four central NESTED pixels of some coarser `parents`, and their neighbours."""
    centres = parents
    if nside > parents_nside:
        quarter = (nside // parents_nside) ** 2 // 4
        inner = np.arange(4) * quarter + np.arange(4)[::-1] * (quarter - 1) // 3
        centres = (parents[:, None] * 4 * quarter + inner).ravel()
    pixels = np.c_[centres, healpix.neighbours(nside, centres)]
    return pixels[(pixels >= 0).all(axis=1)]


def _sphere_fits(nside: int, pixels: Array) -> Array:
    points = healpix.vectors(nside, pixels)
    east = np.cross([0, 0, 1], points[:, 0])
    east /= np.linalg.norm(east, axis=1, keepdims=True)
    u, v = (
        np.einsum("snx,sx->sn", points[:, 1:], axis) / healpix.resolution(nside)
        for axis in (east, np.cross(points[:, 0], east))
    )
    return _fits(u, v)


@functools.lru_cache(maxsize=2)
def _sphere_sites(nside: int, nest: bool) -> _Sites:
    coarse = min(nside, _SITES_NSIDE)
    pixels = _site_pixels(nside, np.arange(healpix.count(coarse)), coarse)
    # The four base pixels of a row are copies of each other, turned about the poles. Their sites
    # follow each other, so that a fit is read from memory once.
    pixels = pixels.reshape(3, 4, -1, 9).swapaxes(1, 2).reshape(-1, 9)
    fit = np.arange(len(pixels)) // 4
    fits = _sphere_fits(nside, pixels[::4])
    return _Sites(pixels if nest else healpix.nest_to_ring(nside, pixels), fit, fits)


@functools.lru_cache(maxsize=2)
def _footprint_sites(seen: PixelList) -> _Sites:
    """Give sites among some NESTED pixels, close enough together to be `_ENOUGH_SITES`."""
    nside = seen.nside
    coarse = min(nside, _SITES_NSIDE)
    while 2 * coarse < nside and 4 * len(seen) * (coarse / nside) ** 2 < _ENOUGH_SITES:
        coarse *= 2
    pixels = _site_pixels(nside, seen.parents(coarse), coarse)
    pixels = pixels[(seen.index(pixels) >= 0).all(axis=1)]
    return _Sites(pixels, np.arange(len(pixels)), _sphere_fits(nside, pixels))


def _sites_of(batch: Batch, values: Array, weights: Array | None) -> _Sites:
    """Choose the sites of one field under its weights."""
    if len(batch.shape) > 1:
        return _image_sites(*batch.shape)
    nside, listed = healpix.nside_of(batch.shape[0], sparse=True), batch.pixels

    def seen(step: int) -> Array:
        present = ~is_missing(values[::step])
        return present if weights is None else present & (weights[::step] > 0)

    # The usual sites serve a sixteenth of the sky, and a sample shows a quarter beyond doubt.
    if listed is None and (nside <= 2 * _SITES_NSIDE or seen(len(values) // _ENOUGH_SITES | 1).mean() > 0.25):
        return _sphere_sites(nside, batch.nest)
    pixels = np.flatnonzero(seen(1)) if listed is None else listed[seen(1)]
    pixels = pixels if batch.nest else np.sort(healpix.ring_to_nest(nside, pixels))
    sites = _footprint_sites(PixelList.of(nside, pixels))
    if listed is not None:
        return sites._replace(pixels=np.searchsorted(listed, sites.pixels))
    return sites if batch.nest else sites._replace(pixels=healpix.nest_to_ring(nside, sites.pixels))


def _lines(size: int) -> Array:
    """Choose inner rows or columns that are the same from either end."""
    if size - 2 <= _SITES_SIDE:
        return np.arange(1, size - 1)
    half = np.linspace(1, size - 2, _SITES_SIDE)[: _SITES_SIDE // 2].astype(int)
    return np.r_[half, size - 1 - half[::-1]]


@functools.lru_cache(maxsize=2)
def _image_sites(height: int, width: int) -> _Sites:
    centres = (_lines(height)[:, None] * width + _lines(width)).ravel()
    pixels = centres[:, None] + np.r_[0, _RING @ (width, 1)]
    return _Sites(pixels, np.zeros(len(pixels), int), _fits(*_RING.T[:, None].astype(float)))


def texture_features(batch: Batch) -> Array:
    """Give ``[..., feature]``, in the order of `NAMES`, for maps or images.

    A pixel counts by its weight if it and all its neighbours are present. The features are NaN if
    fewer than `LEAST_SITES` do, or if the field is flat there.
    """
    features = np.full((len(batch.picks[0]), len(NAMES)), np.nan)
    if batch.fields[0].shape[1] >= LEAST_SITES:
        counts, sizes, moments = map(np.array, zip(*_each_results_moments(batch), strict=True))
        with np.errstate(divide="ignore", invalid="ignore"):
            root, mean, square = np.moveaxis(np.log(sizes) / (0.5, 1, 2), -1, 0)
            found = np.c_[np.diff(root), mean - root, square - mean, moments]
        usable = (counts >= LEAST_SITES) & np.isfinite(found).all(axis=1)
        features[usable] = found[usable]
    return features.reshape(*batch.leading, -1)


_RATIOS = 5
_BLOCK = 512  # sites in one job
_MOMENTS = math.comb(_RATIOS + 3, 3) - 1  # of the orders 1 to 3
_SOFTENING = 1e-4  # of the usual gradient: keeps rounding from giving a flat patch a shape


def _each_results_moments(batch: Batch) -> Iterator[tuple[int, Array, Array]]:
    for field, mask in zip(batch.picks[0], batch.picks[-1], strict=True):
        values, weights = batch.fields[0][field], None if batch.masks is None else batch.masks[mask]
        yield local_moments(values, weights, *_sites_of(batch, values, weights))


def local_moments(
    values: Array, weights: Array | None, pixels: Array, fit: Array, fits: Array
) -> tuple[int, Array, Array]:
    """Average over the sites of one field, under its weights.

    Site s has the pixels ``pixels[s]``, its centre first, and the matrix ``fits[fit[s]]``. That takes
    the neighbours' differences from the centre to a gradient g, half a Hessian's trace L, its
    traceless part D, and a residual r. With G = |g|, H = |(L, D)| and R = |r|, the ratios are::

        L / H,  (D along g) / H,  H / (G + H),  R / (R + H),  sqrt H / (sqrt H + mean sqrt H)

    Returns
    -------
    count
        The sites whose pixels are all present.
    sizes
        ``[(G, H, R), power]``: the means of the powers 1/2, 1 and 2.
    moments
        The ratios' means, then their central moments of orders 2 and 3.

    """
    sizes, moments, terms = np.zeros((3, 3)), np.zeros(_MOMENTS), np.empty((6, len(fit)))
    weights = None if weights is None else frozen(weights)
    run(_fit_sites, frozen(values), weights, pixels, fit, fits, terms, work=60 * len(fit))
    _average(terms, len(fit), sizes, moments)
    return int(np.count_nonzero(terms[5])), sizes, moments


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
            for first in range(0, 8, part_lanes(fits)):
                some = zeros_part(fits, 1)
                for k in range(8):
                    some = some + load_part(fits, (matrix, k, first), 1) * steps[k]
                store(t, (first,), some)
            terms[0, site] = t[0] ** 2 + t[1] ** 2
            terms[1, site] = t[2] ** 2 + t[3] ** 2 + t[4] ** 2
            terms[2, site] = t[5] ** 2 + t[6] ** 2 + t[7] ** 2
            terms[3, site] = t[2]
            terms[4, site] = t[3] * (t[0] ** 2 - t[1] ** 2) + 2 * t[4] * t[0] * t[1]
            terms[5, site] = whole * (1.0 if weights is None else weights[centre])
        for size in range(3):  # apart, so that the roots are taken a vector at a time
            squares = terms[size, job * _BLOCK : (job + 1) * _BLOCK]
            for i in range(len(squares)):
                squares[i] = math.sqrt(squares[i])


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
    moments[_RATIOS:] = 0
    for start in range(0, n, _BLOCK):  # a block stays in the cache for all its products
        stop = min(start + _BLOCK, n)
        second, third = _RATIOS, _RATIOS * (_RATIOS + 3) // 2
        for a in range(_RATIOS):
            first, weight = ratios[a, start:stop], w[start:stop]
            for b in range(a, _RATIOS):
                other = ratios[b, start:stop]
                moments[second] += _total(first, other, one, weight, len(weight)) / area
                second += 1
                for c in range(b, _RATIOS):
                    moments[third] += _total(first, other, ratios[c, start:stop], weight, len(weight)) / area
                    third += 1
