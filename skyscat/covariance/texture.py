"""The texture of a field at its pixel scale, which is finer than the finest wavelet.

A quadratic is fitted to each pixel's differences from its eight neighbours. The sizes of its slope,
of its curvature and of what it leaves do not depend on the direction of the axes, nor do five
bounded ratios of its terms. The features are moments of these over the pixels. They tell smooth
waves from shocks, and ridges from peaks.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from skyscat import pixels as healpix
from skyscat._typing import Array
from skyscat.covariance.inputs import Batch

SIZES = ("gradient", "curvature", "residual")
RATIOS = ("bowl", "along", "bend", "rough", "strong")
LEAST_SITES = 64

_SITES_NSIDE = 32  # a finer map is read at the four central pixels of each pixel of this nside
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


@functools.lru_cache(maxsize=2)
def _sphere_sites(nside: int, nest: bool) -> _Sites:
    centres = np.arange(healpix.count(min(nside, _SITES_NSIDE)))
    if nside > _SITES_NSIDE:
        quarter = (nside // _SITES_NSIDE) ** 2 // 4
        inner = np.arange(4) * quarter + np.arange(4)[::-1] * (quarter - 1) // 3
        centres = (centres[:, None] * 4 * quarter + inner).ravel()
    pixels = np.c_[centres, healpix.neighbours(nside, centres)]
    pixels = pixels[(pixels >= 0).all(axis=1)]
    # The four base pixels of a row are copies of each other, turned about the poles.
    first = np.arange(len(pixels)).reshape(3, 4, -1)[:, 0]
    points = healpix.vectors(nside, pixels[first.ravel()])
    east = np.cross([0, 0, 1], points[:, 0])
    east /= np.linalg.norm(east, axis=1, keepdims=True)
    u, v = (
        np.einsum("snx,sx->sn", points[:, 1:], axis) / healpix.resolution(nside)
        for axis in (east, np.cross(points[:, 0], east))
    )
    fit = np.arange(first.size).reshape(3, 1, -1).repeat(4, axis=1).ravel()
    return _Sites(pixels if nest else healpix.nest_to_ring(nside, pixels), fit, _fits(u, v))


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
    from skyscat.kernels.texture import local_moments

    features = np.full((len(batch.picks[0]), len(NAMES)), np.nan)
    if batch.fields[0].shape[1] >= LEAST_SITES:
        sphere = len(batch.shape) == 1
        sites = (
            _sphere_sites(healpix.nside_of(batch.shape[0]), batch.nest)
            if sphere
            else _image_sites(*batch.shape)
        )
        picks = batch.picks[0], batch.picks[-1]
        counts, sizes, moments = local_moments(batch.fields[0], batch.masks, *picks, *sites)
        with np.errstate(divide="ignore", invalid="ignore"):
            root, mean, square = np.moveaxis(np.log(sizes) / (0.5, 1, 2), -1, 0)
            found = np.c_[np.diff(root), mean - root, square - mean, moments]
        usable = (counts >= LEAST_SITES) & np.isfinite(found).all(axis=1)
        features[usable] = found[usable]
    return features.reshape(*batch.leading, -1)
