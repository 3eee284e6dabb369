"""What the tests of file formats share."""

import tracemalloc

import healpy as hp
import numpy as np
from astropy.table import Table
from numpy.testing import assert_array_equal

from skyscat.maps.skymap import maps_of
from skyscat.pipeline import MapFile
from skyscat.pipeline.skies import read_weights

NSIDE = 16
COUNT = 12 * NSIDE**2
NOISE = np.random.default_rng(0).normal(size=(6, COUNT))
NESTED = {"PIXTYPE": "HEALPIX", "ORDERING": "NESTED", "NSIDE": NSIDE}
REGION = 1024 + np.arange(768)  # as many pixels as the whole sky of nside 8


def table(columns, name="map.fits", **header):
    Table(columns, meta=header).write(name, overwrite=True)
    return name


def patch(nside, radius):
    return hp.query_disc(nside, hp.ang2vec(1.2, 1), np.radians(radius), nest=True)


def read_mask_for(path, sky, nside):
    """Read a mask only where a partial sky is."""
    return maps_of(read_weights(MapFile(path), nside, sky.to_field().grid))[""]


def assert_lists(sky, nside, pixels, values):
    assert sky.nside == nside
    assert_array_equal(sky.pixels, pixels)
    assert_array_equal(sky.listed, values)


def peak_bytes(function):
    function()  # imports are not counted
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
