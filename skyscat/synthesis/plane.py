"""The Galactic plane of a target, which a synthesis keeps in its place.

Statistics that are means over the sky cannot tell one great circle from ridges that wander about.
So a synthesis starts with the target's mean brightness at each latitude from the plane.
"""

import numpy as np
from scipy.special import eval_legendre, ndtri
from scipy.stats import rankdata

from skyscat import healpix
from skyscat.arrays import Array
from skyscat.synthesis.maps import Maps
from skyscat.synthesis.spaces import Sphere

_LMAX = 48  # of the search: it resolves a plane that is a few degrees thick
_SIGNIFICANT = 7.0  # deviations: the best circle of an isotropic sky reaches 5, and the Galaxy's 12
_HALF_THICKNESS = np.radians(3)  # of the strip along a plane, most of which must be observed


def pole_of_plane(maps: Maps) -> Array | None:
    """Find the pole of an observed great circle that stands out from all others in the first scalar."""
    if not (isinstance(maps.space, Sphere) and maps.space.scalars):
        return None
    index = maps.space.scalars[0]
    nside = maps.space.nside
    space = Sphere(maps.space.shape, (0,), limit=_LMAX * healpix.resolution(nside))
    seen = np.asarray(maps.seen[:, index].all(axis=0))
    if seen.mean() < 0.5:
        return None
    # Ranks keep a few bright sources from making a circle, and whitening does so for the largest waves.
    ranks = rankdata(maps.values[:, index, seen].mean(axis=0))
    field = np.zeros((1, space.size))
    field[0, seen] = ndtri(ranks / (len(ranks) + 1))
    field = space.filled(field, seen[None])
    amplitudes = np.sqrt(space.spectra(field)[space.bands, 0, 0]).clip(np.finfo(np.float32).tiny)
    # This is the Funk transform: the mean along the great circle of which each pixel is the pole.
    gains = eval_legendre(space.bands, 0) * (space.bands > 0) / amplitudes
    circles = abs(space.synthesised(space.analysed(field) * gains)[0])
    pole = healpix.vectors(nside, circles.argmax(keepdims=True))[0]
    strip = abs(_latitudes(space, pole)) < max(_HALF_THICKNESS, healpix.resolution(nside))
    stands_out = circles.max() > _SIGNIFICANT * np.sqrt(np.mean(circles**2))
    return pole if stands_out and seen[strip].mean() > 0.5 else None


def latitude_means(maps: Maps, pole: Array) -> Array:
    """Give ``[component, pixel]``: each scalar's mean at the pixel's latitude, and zero for Q and U."""
    assert isinstance(maps.space, Sphere)
    latitudes = _latitudes(maps.space, pole)
    rings = np.round((latitudes - latitudes.min()) / healpix.resolution(maps.space.nside)).astype(int)
    means = np.zeros(maps.values.shape[1:])
    for index in maps.space.scalars:
        weights = maps.weights[:, index].sum(axis=0)
        sums = (maps.values[:, index] * maps.weights[:, index]).sum(axis=0)
        counts, places, totals = (np.bincount(rings, row) for row in (weights, weights * latitudes, sums))
        used = counts > 0
        means[index] = np.interp(latitudes, places[used] / counts[used], totals[used] / counts[used])
    return means


def _latitudes(space: Sphere, pole: Array) -> Array:
    heights = healpix.vectors(space.nside, np.arange(space.size)) @ pole
    return np.asarray(np.arcsin(heights.clip(-1, 1)))
