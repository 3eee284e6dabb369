"""Labelled skies that the classifier's tests share."""

import functools

import healpy as hp
import numpy as np
from scipy.ndimage import gaussian_filter

from skyscat import SkyClassifier, SkyMap
from skyscat.simulate.catalog import SkyClass

APART = (SkyClass(2.0, 1.0), SkyClass(3.0, 1.0))
CLOSE = (SkyClass(2.4, 1.0), SkyClass(2.6, 1.0))
ONE = (SkyClass(2.5, 1.0),)
SHAPES = {"1d": (512,), "2d": (32, 32), "3d": (12, 12, 12)}


_sky = functools.cache(SkyClass.sky)


def skies(classes, count, seed=0, nside=32):
    """Give `count` maps of each class, and their labels. Another seed gives independent skies."""
    maps = [_sky(kind, nside, seed, index) for kind in classes for index in range(count)]
    return maps, np.repeat([kind.label for kind in classes], count)


@functools.cache
def trained(classes, count, cells):
    """Give a default model of such `skies`, which a test must not change."""
    return SkyClassifier(cells=cells).fit(*skies(classes, count))


def observed_through(maps, fwhm, noise):
    """See skies through healpy's beam, whose FWHM is in radians, and with white noise."""
    random = np.random.default_rng(5)
    rings = [hp.smoothing(sky.ring(), fwhm) if fwhm else sky.ring() for sky in maps]
    return [SkyMap(ring + random.normal(0, noise, ring.size), nest=False) for ring in rings]


def fields(geometry, count, seed=0):
    """Give rough and smooth fields, and their labels."""
    if geometry == "healpix":
        return skies(APART, count, seed)
    noise, widths = np.random.default_rng(seed).normal, np.repeat([0.5, 1.5], count)
    made = [np.exp(gaussian_filter(noise(size=SHAPES[geometry]), w, mode="wrap") * 2) for w in widths]
    return np.array(made), np.repeat(["rough", "smooth"], count)
