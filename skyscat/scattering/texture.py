"""The texture of a field at its pixel scale, which is finer than the finest wavelet.

A quadratic is fitted to each pixel's differences from its eight neighbours. The sizes of its slope,
of its curvature and of what it leaves do not depend on the direction of the axes, nor do five
bounded ratios of its terms. The features are moments of these over the pixels of a map, or of
each cell. They tell smooth waves from shocks, and ridges from peaks.
"""

import itertools
import math

import numpy as np

from skyscat.arrays import Array
from skyscat.maps.fields import Field
from skyscat.scattering import summary
from skyscat.scattering.kernels.lanes import LANES, load, select, split, sqrt, store, total, zeros
from skyscat.scattering.kernels.moments import usable
from skyscat.scattering.kernels.runtime import frozen, jobs, run, summing_kernel
from skyscat.scattering.sites import Sites, sites_of

SIZES = ("gradient", "curvature", "residual")
RATIOS = ("bowl", "along", "bend", "rough", "strong")
LEAST_SITES = 64  # about as many as there are features
LEAST_CELL_SITES = 32  # half of a cell 8 pixels wide, so that one on a corner or under a mask has enough

_SOFTENING = 1e-4  # of the usual gradient: keeps rounding from giving a flat patch a shape
_SINGLE_GRADIENTS = (1e-7, 1e7)  # typical ones, whose cubes float32 holds even when they are softened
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


def texture_features(field: Field, numbers: Array | None = None, cells: int | None = None) -> Array:
    """Give ``[..., feature]``, in the order of `NAMES`, for one scalar field of maps or images.

    With `cells`, the last leading axis is that of the cells with these NESTED `numbers`. A pixel counts
    by its weight if it and all its neighbours are present. The features are NaN if fewer than
    `LEAST_SITES` do, or `LEAST_CELL_SITES` in a cell, or if the field is flat there.
    """
    maps, least = summary.each_map(field), LEAST_CELL_SITES if cells else LEAST_SITES
    wanted = np.zeros(1, int) if numbers is None else numbers
    features = np.full((len(maps), len(wanted), len(NAMES)), np.nan)
    pixels = (field.grid.sphere_nside // cells) ** 2 if cells else math.prod(field.grid.shape)
    for row, (values, weights) in zip(features, maps, strict=True):
        one = Field.of(field.grid, values, weights)
        if pixels >= least and (sites := sites_of(one, cells)) is not None:
            row[wanted.searchsorted(sites.cells)] = _of_map(one, sites, least)
    return features.reshape(*field.batch_shape, *(wanted.shape if cells else ()), -1)


def _of_map(field: Field, sites: Sites, least: int) -> Array:
    """Give ``[cell, feature]``. Single precision is twice as fast, and serves wherever it has the range."""
    field, places = summary.readable(field, sites.pixels)
    (values,), weights = field.scalar.components, field.scalar.weights
    values, weights = frozen(values), None if weights is None else frozen(weights)
    sites, is_single = sites._replace(pixels=places), values.dtype == np.float32
    found, present = _texture(values, weights, sites, sites.single_fits if is_single else sites.fits)
    if is_single and (failed := (present >= least) & np.isnan(found[:, 0])).any():
        found[failed] = _texture(values, weights, sites, sites.fits)[0][failed]
    found[present < least] = np.nan
    return found


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def _texture(values: Array, weights: Array | None, sites: Sites, fits: Array) -> tuple[Array, Array]:
    """Give each cell's features at the precision of the `fits`, or NaN, and its number of sites that count.

    A site's fit takes its neighbours' differences from the centre to a gradient g, half a Hessian's
    trace L, its traceless part D, and a residual r. With G = |g|, H = |(L, D)| and R = |r|, the ratios are::

        L / H,  (D along g) / H,  H / (G + H),  R / (R + H),  sqrt H / (sqrt H + the cell's mean sqrt H)
    """
    blocks, width = len(sites.owners), fits.shape[1] * LANES
    work = 30 * blocks * width  # about the vector operations, which decide how many threads are woken
    terms, sums = np.empty((blocks, _TERMS, width), fits.dtype), np.zeros((blocks, _KINDS + 1, 3))
    run(_fit_sites, values, weights, sites.pixels, fits, terms, sums, work=work)
    sums = sites.by_cell(sums)
    present, area, _ = sums[:, _KINDS].T
    root, mean, square = sums[:, :_KINDS].T / area  # each [kind, cell]
    gradient = root[_G] ** 2
    soft, usual = np.array([_SOFTENING * gradient, root[_H]], fits.dtype).take(sites.owners, axis=1)
    products = np.empty((blocks, len(_PRODUCTS)))
    run(_sum_products, terms, soft, usual, products, work=work)
    typical, mean, rms = 2 * np.log(root), np.log(mean), np.log(square) / 2
    moments = _central_moments(sites.by_cell(products).T / area)
    found = np.concatenate([typical[1:] - typical[:-1], mean - typical, rms - mean, *moments]).T
    least, most = _SINGLE_GRADIENTS if fits.dtype == np.float32 else (0, np.inf)
    found[~((least < gradient) & (gradient < most) & np.isfinite(found).all(axis=1))] = np.nan
    return found, present


# A moment is the mean product of three factors, of which the first is one and the others are the ratios.
_PRODUCTS = list(itertools.combinations_with_replacement(range(_FACTORS), 3))
_TWO_RATIOS = np.transpose([(b, c) for a, b, c in _PRODUCTS if b and not a])
_THREE_RATIOS = np.transpose([(a, b, c) for a, b, c in _PRODUCTS if a])
_WITHOUT_EACH = np.transpose(
    [[_PRODUCTS.index((0, *two)) for two in ((b, c), (a, c), (a, b))] for a, b, c in _THREE_RATIOS.T]
)


def _central_moments(products: Array) -> tuple[Array, Array, Array]:
    """Give the ratios' means and central moments of orders 2 and 3, from ``[product, cell]``: plain ones."""
    first_third = _PRODUCTS.index((1, 1, 1))
    means, second, third = products[:_FACTORS], products[_FACTORS:first_third], products[first_third:]
    each = means[_THREE_RATIOS]
    third = third - (each * products[_WITHOUT_EACH]).sum(axis=0) + 2 * each.prod(axis=0)
    return means[1:], second - means[_TWO_RATIOS].prod(axis=0), third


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
    copies, vectors = pixels.shape[1:3]
    width, size = vectors * LANES, vectors * 9 * LANES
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
        for vector in range(vectors):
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
            for first in range(0, width, LANES):
                weight, value = load(own, (_WEIGHT, first), 1), load(own, (kind, first), 1)
                roots = roots + weight * (load(own, (_ROOT_H, first), 1) if kind == _H else sqrt((value,)))
                plain = plain + weight * value
                squares = squares + weight * value * value
            sums[job, kind, 0] = total(roots)
            sums[job, kind, 1] = total(plain)
            sums[job, kind, 2] = total(squares)
        present = area = 0.0
        for i in range(width):
            present += own[_WEIGHT, i] > 0
            area += own[_WEIGHT, i]
        sums[job, _KINDS, 0], sums[job, _KINDS, 1] = present, area


@summing_kernel
def _sum_products(counter: Array, terms: Array, soft: Array, usual: Array, products: Array) -> None:
    """Fill ``products[block]`` with the weighted sums of the `_PRODUCTS` of three of (1, *ratios)."""
    vectors = terms.shape[2] // LANES
    factors, sums = np.ones((vectors, _FACTORS, LANES), terms.dtype), np.empty((_FACTORS, LANES), terms.dtype)
    for job in jobs(counter, len(terms)):
        own, floor, typical, product = terms[job], soft[job], usual[job], 0
        for vector in range(vectors):
            first = vector * LANES
            gradient, curvature = load(own, (_G, first), 1) + floor, load(own, (_H, first), 1) + floor
            residual, root = load(own, (_R, first), 1), load(own, (_ROOT_H, first), 1)
            store(factors, (vector, 1), load(own, (_L, first), 1) / curvature)
            store(factors, (vector, 2), load(own, (_ALONG, first), 1) / (gradient * gradient * curvature))
            store(factors, (vector, 3), curvature / (gradient + curvature))
            store(factors, (vector, 4), residual / (residual + curvature))
            store(factors, (vector, 5), root / (root + typical))
        for a in range(_FACTORS):
            for b in range(a, _FACTORS):
                summed = zeros(sums, _FACTORS)  # with every third factor: no sum then waits for another
                for vector in range(vectors):
                    pair = load(factors, (vector, a), 1) * load(factors, (vector, b), 1)
                    weighted = load(own, (_WEIGHT, vector * LANES), 1) * pair
                    summed = summed + weighted * load(factors, (vector,), _FACTORS)
                store(sums, (0,), summed)
                for c in range(b, _FACTORS):
                    products[job, product] = total(load(sums, (c,), 1))
                    product += 1
