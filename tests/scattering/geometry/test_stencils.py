"""Single rows of the tables at Planck resolution, against the definition."""

import definition
import healpy as hp
import numpy as np
import pytest

from skyscat.scattering.geometry.base import clear_cache
from skyscat.scattering.geometry.sphere import Sphere

NSIDE = 2048
CORNER = np.degrees(np.arcsin(2 / 3))
PLACES = [(10, 90), (200, -89.93), (0, 0), (45, 0), (222, 0.02), (0, CORNER), (270, -CORNER), (90.01, CORNER)]


def rows_near(sphere, longitude, latitude):
    """Yield a patch, an entry, a lane and the pixel there, around a place."""
    centre = hp.ang2pix(NSIDE, longitude, latitude, nest=True, lonlat=True)
    wanted = {centre, *hp.get_all_neighbours(NSIDE, centre, nest=True)} - {-1}
    guess = int((1 - abs(np.sin(np.radians(latitude)))) * sphere.bands(0))
    for band in sorted(range(sphere.bands(0)), key=lambda band: abs(band - guess)):
        if not wanted:
            return
        patch, pixels = sphere.patch(0, band), sphere.pixels(0, band)
        for index, lane in np.argwhere(np.isin(pixels, list(wanted))):
            entry = patch.whole.order[index]
            if patch.areas[patch.area_of[entry], lane]:
                wanted.remove(pixels[index, lane])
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
    yield
    clear_cache()


@pytest.mark.parametrize(("wavelet", "tolerance"), [("foscat", 1e-5), ("sharp", 1e-3)])
def test_wavelet_rows(wavelet, tolerance):
    sphere, checked = Sphere(NSIDE, True, 4, wavelet, 3, "float32"), 0
    for place in PLACES:
        for patch, entry, lane, pixel in rows_near(sphere, *place):
            taps, weights = row_of(patch, patch.wavelet, entry, lane)
            for l, turn in enumerate(patch.turns[..., lane]):
                ours = weights[:, ::2] @ abs(turn) + 1j * weights[:, 1::2] @ turn
                if wavelet == "foscat":
                    row = definition.foscat_wavelet(NSIDE, np.array([pixel]), l * np.pi / 4)
                    expected = row.indices, row.data
                else:
                    expected = definition.sharp_wavelet(NSIDE, pixel, l * np.pi / 4)
                assert difference(taps, ours, *expected) < tolerance, (place, pixel, l)
            checked += 1
    assert checked >= 8 * len(PLACES)


def test_rows_of_the_way_down():
    sphere, checked = Sphere(NSIDE, True, 4, "foscat", 3, "float32"), set()
    centres = hp.ang2pix(NSIDE // 2, *np.transpose(PLACES), nest=True, lonlat=True)
    wanted = set(np.r_[centres, hp.get_all_neighbours(NSIDE // 2, centres, nest=True).ravel()]) - {-1}
    for band in range(sphere.bands(0)):
        coarse = sphere.coarse_pixels(band)
        for entry, lane in np.argwhere(np.isin(coarse, list(wanted))):
            patch = sphere.patch(0, band)
            taps, weights = row_of(patch, patch.down, entry, lane)
            row = definition.down(NSIDE, coarse[entry, lane : lane + 1])
            assert difference(taps, weights[:, 0], row.indices, row.data) < 1e-6
            checked.add(coarse[entry, lane])
    assert checked == wanted
