"""The sites at which the texture of a field is read, and the quadratic that is fitted at each."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.maps.fields import Field
from skyscat.scattering import summary
from skyscat.scattering.geometry.footprint import PixelList
from skyscat.scattering.geometry.rings import enumerate_runs
from skyscat.scattering.kernels.lanes import LANES
from skyscat.sphere import healpix

_SITES_NSIDE = 32  # a finer map is read at the four central pixels of each pixel of this nside
_ENOUGH_SITES = 3072  # a footprint that would have fewer is read more closely
_AMPLE_SKY = 0.25  # the usual sites serve a sixteenth of the sky, and a sample shows a quarter beyond doubt
_SITES_SIDE = 256  # a larger image is read on this many rows and columns
_RING = np.array([(0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1)])
_BLOCK = 256  # sites whose terms are held at once, in the processor's cache
_ON_A_MIRROR = 1e-12  # the rounding of a unit vector


class Sites(NamedTuple):
    """The places at which a quadratic is fitted, in blocks of vectors with a site in each lane.

    Attributes
    ----------
    pixels
        ``[block, copy, vector, 9, lane]``: each site's own pixel, then its neighbours.
    fits, single_fits
        ``[block, vector, neighbour, term, lane]``, or one block that serves for all. Copies share them.
    cells, owners
        The cells that have sites, and the one of them in which each copy of each block lies.
        A whole map is the one cell 0.
    order, starts
        The copies of the blocks, cell by cell, and where each cell begins among them.

    """

    pixels: Array
    fits: Array
    single_fits: Array
    cells: Array
    owners: Array
    order: Array
    starts: Array

    @classmethod
    def of(cls, pixels: Array, fits: Array, cells: Array) -> "Sites":
        """Lay out ``[copy, site, 9]``, ``[site or 1, term, neighbour]`` and the cell of ``[copy, site]``.

        Sites come cell by cell. The last block of each is filled with sites whose pixels are all the same,
        and those do not count.
        """
        firsts = np.flatnonzero(np.diff(cells[0], prepend=-1))
        counts = np.diff(firsts, append=cells.shape[1])
        width = min(_BLOCK, -(-counts.max() // LANES) * LANES)
        run, step = (
            each.reshape(-1, width // LANES, LANES) for each in enumerate_runs(-(-counts // width) * width)
        )
        chosen = firsts[run] + np.minimum(step, counts[run] - 1)  # [block, vector, lane]
        pixels = np.where((step < counts[run])[..., None], pixels[:, chosen], 0).transpose(1, 0, 2, 4, 3)
        fits = fits[chosen if len(fits) > 1 else 0 * chosen[:1]].swapaxes(2, 4)
        numbers, owners = np.unique(cells[:, chosen[:, 0, 0]].T.ravel(), return_inverse=True)
        order = owners.argsort(kind="stable")
        starts = owners[order].searchsorted(np.arange(len(numbers)))
        double, single = (np.ascontiguousarray(fits, dtype) for dtype in (float, np.float32))
        return cls(np.ascontiguousarray(pixels, np.uint32), double, single, numbers, owners, order, starts)

    def by_cell(self, sums: Array) -> Array:
        """Add up ``[block and copy, ...]`` to ``[cell, ...]``."""
        return np.add.reduceat(sums[self.order], self.starts)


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


def _sites_nside(nside: int, cells: int | None) -> int:
    """Give a cell 64 sites if it has the pixels, and 256 if they are no more than a sixteenth of them."""
    cells = cells or 0
    return min(nside, max(_SITES_NSIDE, 4 * cells, min(8 * cells, nside // 8)))


def _cells_of(pixels: Array, nside: int, cells: int | None) -> Array:
    return pixels // (nside // cells) ** 2 if cells else np.zeros_like(pixels)


@functools.lru_cache(maxsize=2)
def _sphere_sites(nside: int, nest: bool, cells: int | None) -> Sites:
    """Give sites all over the sphere: a sixteenth of it and its mirror images, which share their fits."""
    coarse = _sites_nside(nside, cells)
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
    owners = _cells_of(pixels[:, 0], nside, cells).reshape(len(mirrored), -1)
    repeated = np.ones(len(pixels), bool)  # a site on a mirror is its own image
    repeated[np.unique(pixels[:, 0], return_index=True)[1]] = False
    pixels[repeated] = 0
    pixels = pixels if nest else healpix.nest_to_ring(nside, pixels)
    return Sites.of(pixels.reshape(len(mirrored), -1, 9), _sphere_fits(nside, wedge), owners)


@functools.lru_cache(maxsize=2)
def _footprint_sites(seen: PixelList, nest: bool, cells: int | None, partial: bool) -> Sites | None:
    """Give `_ENOUGH_SITES` among some NESTED pixels. Those of a `partial` sky are positions among them."""
    nside = seen.nside
    coarse = _sites_nside(nside, cells)
    while 2 * coarse < nside and 4 * len(seen) * (coarse / nside) ** 2 < _ENOUGH_SITES:
        coarse *= 2
    pixels = _site_pixels(nside, seen.parents(coarse), coarse)
    pixels = pixels[(seen.index(pixels) >= 0).all(axis=1)]
    if not len(pixels):
        return None
    places = seen.index(pixels) if partial else pixels if nest else healpix.nest_to_ring(nside, pixels)
    return Sites.of(places[None], _sphere_fits(nside, pixels), _cells_of(pixels[None, :, 0], nside, cells))


def sites_of(field: Field, cells: int | None) -> Sites | None:
    """Choose the sites of one map under its weights, if there are any."""
    nside, nest, listed = field.grid.nside, field.grid.nest, field.grid.pixels
    if nside is None:
        return _image_sites(*field.grid.shape)
    if listed is None and (nside <= 2 * _SITES_NSIDE or _sampled_sky(field) > _AMPLE_SKY):
        return _sphere_sites(nside, nest, cells)
    places = summary.observed_pixels(field)
    if listed is None:
        pixels = places if nest else np.sort(healpix.ring_to_nest(nside, places))
        return _footprint_sites(PixelList.of(nside, pixels), nest, cells, partial=False)
    sites = _footprint_sites(PixelList.of(nside, listed[places]), nest, cells, partial=True)
    return sites and sites._replace(pixels=places.astype(np.uint32)[sites.pixels])


def _sampled_sky(field: Field) -> float:
    return float((summary.sample(field, _ENOUGH_SITES).footprint > 0).mean())


def _lines(size: int) -> Array:
    """Choose inner rows or columns that are the same from either end."""
    if size - 2 <= _SITES_SIDE:
        return np.arange(1, size - 1)
    half = np.linspace(1, size - 2, _SITES_SIDE)[: _SITES_SIDE // 2].astype(int)
    return np.r_[half, size - 1 - half[::-1]]


@functools.lru_cache(maxsize=2)
def _image_sites(height: int, width: int) -> Sites | None:
    if min(height, width) < 3:
        return None
    centres = (_lines(height)[:, None] * width + _lines(width)).ravel()
    pixels = centres[:, None] + np.r_[0, _RING @ (width, 1)]
    return Sites.of(pixels[None], _fits(*_RING.T[:, None].astype(float)), np.zeros((1, len(pixels)), int))
