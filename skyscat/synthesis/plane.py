"""The Galactic plane of a target, which a synthesis keeps in its place.

Statistics that are means over the sky cannot tell one great circle from ridges that wander about.
So a synthesis starts with the `outline` of the target's plane, and draws all the rest anew.
"""

import itertools

import numpy as np
import scipy.linalg
from scipy.special import eval_legendre, ndtri
from scipy.stats import rankdata

from skyscat.arrays import Array
from skyscat.sphere import healpix
from skyscat.synthesis.bases import Harmonics
from skyscat.synthesis.maps import Maps

_LMAX = 48  # of the search: it resolves a plane that is a few degrees thick
_SIGNIFICANT = 7.0  # deviations: the best circle of an isotropic sky reaches 5, and the Galaxy's 12
_HALF_THICKNESS = np.radians(3)  # of the strip along a plane
_MOST = 0.5  # of the sky and of that strip must be observed, or the circle may be one of filled pixels


def pole_of_plane(maps: Maps) -> Array | None:
    """Find the pole of an observed great circle that stands out from all others in the first scalar."""
    if not (isinstance(maps.basis, Harmonics) and maps.basis.scalars):
        return None
    index = maps.basis.scalars[0]
    nside = maps.basis.nside
    basis = Harmonics(maps.basis.shape, (0,), limit=_LMAX * healpix.resolution(nside))
    seen = np.asarray(maps.seen[:, index].all(axis=0))
    if seen.mean() < _MOST:
        return None
    # Ranks keep a few bright sources from making a circle, and whitening does so for the largest waves.
    ranks = rankdata(maps.values[:, index, seen].mean(axis=0))
    field = np.zeros((1, basis.size))
    field[0, seen] = ndtri(ranks / (len(ranks) + 1))
    field = basis.filled(field, seen[None])
    amplitudes = np.sqrt(basis.spectra(field)[basis.bands, 0, 0]).clip(np.finfo(np.float32).tiny)
    # This is the Funk transform: the mean along the great circle of which each pixel is the pole.
    gains = eval_legendre(basis.bands, 0) * (basis.bands > 0) / amplitudes
    circles = abs(basis.synthesised(basis.analysed(field) * gains)[0])
    pole = healpix.vectors(nside, circles.argmax(keepdims=True))[0]
    strip = abs(_latitudes(basis, pole)) < max(_HALF_THICKNESS, healpix.resolution(nside))
    stands_out = circles.max() > _SIGNIFICANT * np.sqrt(np.mean(circles**2))
    return pole if stands_out and seen[strip].mean() > _MOST else None


def outline(maps: Maps, pole: Array) -> Array:
    """Fit each scalar, at each latitude, by a constant and one wave in longitude. Q and U get zeros.

    That wave tells the inner Galaxy from the outer. Gives ``[component, pixel]``.
    """
    assert isinstance(maps.basis, Harmonics)
    nside = maps.basis.nside
    latitudes = _latitudes(maps.basis, pole)
    rings = np.round((latitudes - latitudes.min()) / healpix.resolution(nside)).astype(int)
    waves = healpix.vectors(nside, np.arange(maps.basis.size)) @ scipy.linalg.null_space(pole[None])
    fitted = np.zeros(maps.values.shape[1:])
    for index, shape in itertools.product(maps.basis.scalars, (1.0, *waves.T)):
        weights = maps.weights[:, index]
        left = maps.values[:, index] - fitted[index]
        products = np.bincount(rings, (weights * left * shape).sum(axis=0))
        squares = (weights * shape**2).sum(axis=0)
        norms = np.bincount(rings, squares)
        used = norms > 0
        middles = np.bincount(rings, squares * latitudes)[used] / norms[used]
        fitted[index] += shape * np.interp(latitudes, middles, products[used] / norms[used])
    return fitted


def _latitudes(basis: Harmonics, pole: Array) -> Array:
    heights = healpix.vectors(basis.nside, np.arange(basis.size)) @ pole
    return np.asarray(np.arcsin(heights.clip(-1, 1)))
