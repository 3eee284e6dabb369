"""Single rows of the tables at Planck resolution, against the definition."""

import definition
import healpy as hp
import numpy as np
import pytest

from skyscat.scattering.geometry.base import clear_cache
from skyscat.scattering.geometry.rings import rings_of
from skyscat.scattering.geometry.sphere import Sphere

NSIDE = 2048
CORNER = np.degrees(np.arcsin(2 / 3))
PLACES = [(10, 90), (200, -89.93), (0, 0), (45, 0), (222, 0.02), (0, CORNER), (270, -CORNER), (90.01, CORNER)]


def around_the_places(nside):
    centres = hp.ang2pix(nside, *np.transpose(PLACES), nest=True, lonlat=True)
    return np.setdiff1d(np.r_[centres, hp.get_all_neighbours(nside, centres, nest=True).ravel()], -1)


def bands_holding(sphere, pixels):
    """List the patches that compute some pixels of the finest scale."""
    rings, *_ = rings_of(NSIDE).fold(hp.nest2ring(NSIDE, pixels))
    return [number for number, band in enumerate(sphere._bands(0)) if np.isin(rings, band).any()]


def rows_of(sphere, wanted):
    """Yield the patch, the entry and the lane that own each pixel, and that pixel."""
    for band in bands_holding(sphere, wanted):
        patch, pixels = sphere.patch(0, band), sphere.pixels(0, band)
        for index, lane in np.argwhere(np.isin(pixels, wanted)):
            entry = patch.whole.order[index]
            if patch.areas[patch.area_of[entry], lane]:
                yield patch, entry, lane, pixels[index, lane]


def row_of(patch, stencil, entry, lane):
    """Give a stencil's pixels and its weights ``[tap, output]``."""
    kind = stencil.kind[entry]
    taps = stencil.taps[kind, : stencil.length[kind]] + stencil.shift[entry]
    return patch.sources[taps, lane], stencil.weights[kind, : len(taps)]


def difference(taps, weights, other_taps, other_weights):
    _, index = np.unique(np.r_[taps, other_taps], return_inverse=True)
    total = np.zeros(index.max() + 1, complex)
    np.add.at(total, index, np.r_[weights, -other_weights])
    return abs(total).max() / abs(other_weights).max()


@pytest.fixture(autouse=True, scope="module")
def release_tables():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SKYSCAT_CACHE_GB", "0")  # no later test would read these gigabytes
        yield
    clear_cache()


@pytest.mark.parametrize(("wavelet", "tolerance"), [("sharp", 1e-3), ("foscat", 1e-5)])
def test_wavelet_rows(wavelet, tolerance):
    sphere, wanted, checked = Sphere(NSIDE, True, 4, wavelet, 3, "float32"), around_the_places(NSIDE), []
    for patch, entry, lane, pixel in rows_of(sphere, wanted):
        taps, weights = row_of(patch, patch.wavelet, entry, lane)
        for l, turn in enumerate(patch.turns[..., lane]):
            ours = weights[:, ::2] @ abs(turn) + 1j * weights[:, 1::2] @ turn
            if wavelet == "foscat":
                row = definition.foscat_wavelet(NSIDE, np.array([pixel]), l * np.pi / 4)
                expected = row.indices, row.data
            else:
                expected = definition.sharp_wavelet(NSIDE, pixel, l * np.pi / 4)
            assert difference(taps, ours, *expected) < tolerance, (pixel, l)
        checked.append(pixel)
    assert sorted(checked) == wanted.tolist()


def test_rows_of_the_way_down():
    sphere, wanted, checked = (
        Sphere(NSIDE, True, 4, "foscat", 3, "float32"),
        around_the_places(NSIDE // 2),
        [],
    )
    for band in bands_holding(sphere, np.r_[4 * wanted, 4 * wanted + 3]):
        patch, coarse = sphere.patch(0, band), sphere.coarse_pixels(band)
        for entry, lane in np.argwhere(np.isin(coarse, wanted)):
            taps, weights = row_of(patch, patch.down, entry, lane)
            row = definition.down(NSIDE, coarse[entry, lane : lane + 1])
            assert difference(taps, weights[:, 0], row.indices, row.data) < 1e-6
            checked.append(coarse[entry, lane])
    assert sorted(checked) == wanted.tolist()
