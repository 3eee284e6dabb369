"""The texture of a field at its pixel scale, which is finer than the finest wavelet.

A quadratic is fitted to each pixel's differences from its eight neighbours. The sizes of its slope,
of its curvature and of what it leaves do not depend on the direction of the axes, nor do five
bounded ratios of its terms. The features are moments of these over the pixels. They tell smooth
waves from shocks, and ridges from peaks.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.maps.fields import Field
from skyscat.scattering import summary
from skyscat.scattering.geometry.footprint import PixelList
from skyscat.scattering.kernels.lanes import LANES, load, select, split, sqrt, store, total, zeros
from skyscat.scattering.kernels.moments import usable
from skyscat.scattering.kernels.runtime import frozen, jobs, run, summing_kernel
from skyscat.sphere import healpix

SIZES = ("gradient", "curvature", "residual")
RATIOS = ("bowl", "along", "bend", "rough", "strong")
LEAST_SITES = 64  # about as many as there are features

_SITES_NSIDE = 32  # a finer map is read at the four central pixels of each pixel of this nside
_ENOUGH_SITES = 3072  # a footprint that would have fewer is read more closely
_AMPLE_SKY = 0.25  # the usual sites serve a sixteenth of the sky, and a sample shows a quarter beyond doubt
_SITES_SIDE = 256  # a larger image is read on this many rows and columns
_RING = np.array([(0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1)])
_BLOCK = 256  # sites whose terms are held at once, in the processor's cache
_VECTORS = _BLOCK // LANES
_SOFTENING = 1e-4  # of the usual gradient: keeps rounding from giving a flat patch a shape
_SINGLE_GRADIENTS = (1e-7, 1e7)  # typical ones, whose cubes float32 holds even when they are softened
_ON_A_MIRROR = 1e-12  # the rounding of a unit vector
# What is kept of each site: G, H, R, L, g D g, sqrt H and its weight. The first three are the `SIZES`.
_TERMS, _KINDS = 7, len(SIZES)
_G, _H, _R, _L, _ALONG, _ROOT_H, _WEIGHT = range(_TERMS)
_FACTORS = 1 + len(RATIOS)  # of a moment: one, and the ratios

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
    """The places at which a quadratic is fitted, in blocks of vectors with a site in each lane.

    `pixels` is ``[block, copy, vector, 9, lane]``: each site's own pixel, then its neighbours. `fits` is
    ``[block, vector, neighbour, term, lane]``, or one block that serves for all. Copies share their fits.
    `single_fits` are the same in float32.
    """

    pixels: Array
    fits: Array
    single_fits: Array

    @classmethod
    def of(cls, pixels: Array, fits: Array) -> "_Sites":
        """Lay out ``[copy, site, 9]`` and ``[site, term, neighbour]``.

        The last block is filled with sites whose pixels are all the same, and those do not count.
        """
        copies, count, _ = pixels.shape
        blocks = math.ceil(count / _BLOCK)
        padded = np.pad(pixels, [(0, 0), (0, blocks * _BLOCK - count), (0, 0)])
        pixels = padded.reshape(copies, blocks, _VECTORS, LANES, 9).transpose(1, 0, 2, 4, 3)
        fits = np.resize(fits, (math.ceil(len(fits) / _BLOCK), _VECTORS, LANES, 8, 8)).swapaxes(2, 4)
        pixels = np.ascontiguousarray(pixels, np.uint32)
        return cls(pixels, np.ascontiguousarray(fits), np.ascontiguousarray(fits, np.float32))


def _fits(u: Array, v: Array) -> Array:
    """Give ``[..., term, neighbour]``, for neighbours at (u, v), weighted by 1 / distance^2.

    The terms are the gradient (2), half the Hessian's trace, its traceless part (2), and the
    residual in an orthonormal basis (3).
    """
    weights = 1 / (u * u + v * v)
    design = np.stack([u, v, (u * u + v * v) / 2, (u * u - v * v) / 2, u * v], axis=-1) * weights[..., None]
    basis, triangle = np.linalg.qr(design, mode="complete")
    rows = basis.swapaxes(-1, -2).copy()
    rows[..., :5, :] = np.linalg.solve(triangle[..., :5, :], rows[..., :5, :])
    return np.asarray(rows * weights[..., None, :])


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
    """Give sites all over the sphere: a sixteenth of it and its mirror images, which share their fits."""
    coarse = min(nside, _SITES_NSIDE)
    pixels = _site_pixels(nside, np.arange(healpix.count(coarse)), coarse)
    x, y, z = healpix.vectors(nside, pixels[:, 0]).T
    wedge = pixels[np.min([y, x - y, z], axis=0) > -_ON_A_MIRROR]
    points = healpix.vectors(nside, wedge)
    mirrored = [
        healpix.containing(nside, points[..., axes] * signs)
        for axes in ((0, 1, 2), (1, 0, 2))
        for signs in itertools.product((1, -1), repeat=3)
    ]
    pixels = np.concatenate(mirrored)
    repeated = np.ones(len(pixels), bool)  # a site on a mirror is its own image
    repeated[np.unique(pixels[:, 0], return_index=True)[1]] = False
    pixels[repeated] = 0
    pixels = pixels if nest else healpix.nest_to_ring(nside, pixels)
    return _Sites.of(pixels.reshape(len(mirrored), -1, 9), _sphere_fits(nside, wedge))


@functools.lru_cache(maxsize=2)
def _footprint_sites(seen: PixelList, nest: bool, partial: bool) -> _Sites:
    """Give `_ENOUGH_SITES` among some NESTED pixels. Those of a `partial` sky are positions among them."""
    nside = seen.nside
    coarse = min(nside, _SITES_NSIDE)
    while 2 * coarse < nside and 4 * len(seen) * (coarse / nside) ** 2 < _ENOUGH_SITES:
        coarse *= 2
    pixels = _site_pixels(nside, seen.parents(coarse), coarse)
    pixels = pixels[(seen.index(pixels) >= 0).all(axis=1)]
    places = seen.index(pixels) if partial else pixels if nest else healpix.nest_to_ring(nside, pixels)
    return _Sites.of(places[None], _sphere_fits(nside, pixels))


def _sites_of(field: Field) -> _Sites:
    """Choose the sites of one map under its weights."""
    nside, nest, listed = field.grid.nside, field.grid.nest, field.grid.pixels
    if nside is None:
        return _image_sites(*field.grid.shape)
    if listed is None and (nside <= 2 * _SITES_NSIDE or _sampled_sky(field) > _AMPLE_SKY):
        return _sphere_sites(nside, nest)
    places = summary.observed_pixels(field)
    if listed is None:
        pixels = places if nest else np.sort(healpix.ring_to_nest(nside, places))
        return _footprint_sites(PixelList.of(nside, pixels), nest, partial=False)
    sites = _footprint_sites(PixelList.of(nside, listed[places]), nest, partial=True)
    return sites._replace(pixels=places.astype(np.uint32)[sites.pixels])


def _sampled_sky(field: Field) -> float:
    return float((summary.sample(field, _ENOUGH_SITES).footprint > 0).mean())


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
    return _Sites.of(pixels[None], _fits(*_RING.T[:, None].astype(float)))


def texture_features(field: Field) -> Array:
    """Give ``[..., feature]``, in the order of `NAMES`, for one scalar field of maps or images.

    A pixel counts by its weight if it and all its neighbours are present. The features are NaN if
    fewer than `LEAST_SITES` do, or if the field is flat there.
    """
    maps = summary.each_map(field)
    features = np.full((len(maps), len(NAMES)), np.nan)
    for row, (values, weights) in zip(features, maps, strict=True):
        if (found := _of_map(Field.of(field.grid, values, weights))) is not None:
            row[:] = found
    return features.reshape(*field.batch_shape, -1)


def _of_map(field: Field) -> Array | None:
    if field.scalar.components[0].size < LEAST_SITES:
        return None
    sites = _sites_of(field)
    field, places = summary.readable(field, sites.pixels)
    (values,), weights = field.scalar.components, field.scalar.weights
    values, weights = frozen(values), None if weights is None else frozen(weights)
    found = None
    if values.dtype == np.float32:  # twice as fast, unless the values are out of its range
        found = _texture(values, weights, places, sites.single_fits)
    return _texture(values, weights, places, sites.fits) if found is None else found


@np.errstate(divide="ignore", invalid="ignore")
def _texture(values: Array, weights: Array | None, pixels: Array, fits: Array) -> Array | None:
    """Average over the sites of one field, at the precision of their `fits`. Gives None if that fails.

    A site's fit takes its neighbours' differences from the centre to a gradient g, half a Hessian's
    trace L, its traceless part D, and a residual r. With G = |g|, H = |(L, D)| and R = |r|, the ratios are::

        L / H,  (D along g) / H,  H / (G + H),  R / (R + H),  sqrt H / (sqrt H + mean sqrt H)
    """
    blocks = math.prod(pixels.shape[:2])
    work = 30 * blocks * _BLOCK
    terms, sums = np.empty((blocks, _TERMS, _BLOCK), fits.dtype), np.zeros((blocks, _KINDS + 1, 3))
    run(_fit_sites, values, weights, pixels, fits, terms, sums, work=work)
    *powers, (present, area, _) = sums.sum(axis=0)
    root, mean, square = np.transpose(powers) / area
    gradient = root[_G] ** 2
    least, most = _SINGLE_GRADIENTS if fits.dtype == np.float32 else (0, np.inf)
    if present < LEAST_SITES or not least < gradient < most:
        return None
    soft, usual = np.array([_SOFTENING * gradient, root[_H]], fits.dtype)
    products = np.zeros((blocks, _FACTORS, _FACTORS, _FACTORS))
    run(_sum_products, terms, soft, usual, products, work=work)
    typical, mean, rms = 2 * np.log(root), np.log(mean), np.log(square) / 2
    moments = _central_moments(products.sum(axis=0) / area)
    found = np.concatenate([np.diff(typical), mean - typical, rms - mean, moments])
    return found if np.isfinite(found).all() else None


# A moment is the mean product of three factors. These index its ordered form, and the central ones.
_SORTED = tuple(np.sort(np.indices((_FACTORS,) * 3), axis=0))
_CENTRAL = tuple(np.transpose(list(itertools.combinations_with_replacement(range(_FACTORS), 3))[_FACTORS:]))


def _central_moments(products: Array) -> Array:
    """Give the ratios' means, then their central moments of orders 2 and 3, from the means of `products`."""
    means = products[0, 0, 1:]
    centring = np.eye(_FACTORS)
    centring[0, 1:] = -means
    central = products[_SORTED]
    for _ in range(3):
        central = (central @ centring).transpose(2, 0, 1)
    return np.concatenate([means, central[_CENTRAL]])


@summing_kernel
def _fit_sites(
    counter: Array,
    values: Array,
    weights: Array | None,
    pixels: Array,
    fits: Array,
    terms: Array,
    sums: Array,
) -> None:
    """Fill ``terms[block, :, site]`` with the `_TERMS` of each site.

    All are zero if a pixel is missing. ``sums[block]`` gets the weighted sums of the powers 1/2, 1 and 2
    for each of G, H and R; then the number of sites that count, and their weight.
    """
    copies, size = pixels.shape[1], _VECTORS * 9 * LANES
    near, given = np.empty(size, fits.dtype), np.ones(size, fits.dtype)
    for job in jobs(counter, len(terms)):
        block, own = job // copies, terms[job]
        places = pixels[block, job % copies].reshape(size)
        for i in range(size):
            near[i] = values[places[i]]
        if weights is not None:
            for i in range(size):
                given[i] = weights[places[i]]
        for i in range(size):
            near[i] = near[i] if usable(near[i]) & (given[i] > 0) else np.nan
        for vector in range(_VECTORS):
            start, first = vector * 9 * LANES, vector * LANES
            for lane in range(start, start + LANES):
                near[lane] = np.nan if places[lane] == places[lane + LANES] else near[lane]
            centre, fitted = load(near, (start,), 1), zeros(near, 8)
            for k in range(8):
                step = load(near, (start + (k + 1) * LANES,), 1) - centre
                fitted = fitted + load(fits, (block % len(fits), vector, k), 8) * step
            u, v, level, plus, cross, r0, r1, r2 = split(fitted, 8)
            curvature = sqrt((level * level + plus * plus + cross * cross,))
            found = (
                sqrt((u * u + v * v,)),
                curvature,
                sqrt((r0 * r0 + r1 * r1 + r2 * r2,)),
                level,
                plus * (u * u - v * v) + 2.0 * cross * u * v,
                sqrt((curvature,)),
                load(given, (start,), 1),
            )
            for term in range(_TERMS):  # a missing pixel has made the curvature NaN, which exceeds nothing
                store(own, (term, first), select((curvature, -1.0, found[term], 0.0)))
        for kind in range(_KINDS):
            roots = plain = squares = zeros(near, 1)
            for first in range(0, _BLOCK, LANES):
                weight, value = load(own, (_WEIGHT, first), 1), load(own, (kind, first), 1)
                roots = roots + weight * (load(own, (_ROOT_H, first), 1) if kind == _H else sqrt((value,)))
                plain = plain + weight * value
                squares = squares + weight * value * value
            sums[job, kind, 0], sums[job, kind, 1], sums[job, kind, 2] = (
                total(roots),
                total(plain),
                total(squares),
            )
        present = area = 0.0
        for i in range(_BLOCK):
            present += own[_WEIGHT, i] > 0
            area += own[_WEIGHT, i]
        sums[job, _KINDS, 0], sums[job, _KINDS, 1] = present, area


@summing_kernel
def _sum_products(counter: Array, terms: Array, soft: float, usual: float, products: Array) -> None:
    """Fill ``products[block, a, b, c]``, for a <= b <= c, with the weighted sum of three of (1, *ratios)."""
    factors, pair = np.ones((_FACTORS, _BLOCK), terms.dtype), np.empty(_BLOCK, terms.dtype)
    for job in jobs(counter, len(terms)):
        own = terms[job]
        for i in range(_BLOCK):
            gradient, curvature = own[_G, i] + soft, own[_H, i] + soft
            factors[1, i] = own[_L, i] / curvature
            factors[2, i] = own[_ALONG, i] / (gradient * gradient * curvature)
            factors[3, i] = curvature / (gradient + curvature)
            factors[4, i] = own[_R, i] / (own[_R, i] + curvature)
            factors[5, i] = own[_ROOT_H, i] / (own[_ROOT_H, i] + usual)
        for a in range(_FACTORS):
            for b in range(a, _FACTORS):
                for i in range(_BLOCK):
                    pair[i] = own[_WEIGHT, i] * factors[a, i] * factors[b, i]
                for c in range(b, _FACTORS):
                    product = zeros(pair, 1)
                    for first in range(0, _BLOCK, LANES):
                        product = product + load(pair, (first,), 1) * load(factors, (c, first), 1)
                    products[job, a, b, c] = total(product)
