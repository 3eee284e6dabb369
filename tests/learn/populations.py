"""Labelled skies that the classifier's tests share."""

import functools

import numpy as np

from skyscat.simulate.catalog import SkyClass

APART = (SkyClass(2.0, 1.0), SkyClass(3.0, 1.0))
CLOSE = (SkyClass(2.4, 1.0), SkyClass(2.6, 1.0))
ONE = (SkyClass(2.5, 1.0),)


@functools.cache
def skies(classes, count, seed=0, nside=32):
    """Give `count` maps of each class, and their labels. Another seed gives independent skies."""
    maps = [kind.sky(nside, seed, index) for kind in classes for index in range(count)]
    return maps, np.repeat([kind.label for kind in classes], count)
