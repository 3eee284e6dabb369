"""A list of pixels gives the numbers of the whole sphere under a mask, without building it."""

import tracemalloc

import healpy as hp
import numpy as np
import pytest
import torch

import skyscat
from skyscat import ScatCov, SkyMap, Spin2
from skyscat.pipeline import as_field
from skyscat.scattering import cropping, masking, measurement
from skyscat.scattering.geometry import base, footprint, sphere, tiles
from skyscat.scattering.kernels import devices
from skyscat.scattering.kernels.tensors import TorchKernels

CORNER = 41.81  # the latitude at which three base pixels meet
PLACES = {
    "across longitude 0 and the equator": [(0, 2, 9)],
    "a pole and a corner": [(20, -87, 8), (90, CORNER, 7)],
    "separate patches": [(45, 60, 7), (180, -CORNER, 6), (300, 10, 5), (130, -58, 6)],
}


def listed(nside, discs):
    found = [
        hp.query_disc(nside, hp.ang2vec(*d[:2], lonlat=True), np.radians(d[2]), nest=True) for d in discs
    ]
    return np.unique(np.concatenate(found))


def partial(nside, discs, seed=0):
    """Give skewed values with structure at every scale, and a few holes."""
    rng, pixels = np.random.default_rng(seed), listed(nside, discs)
    values = np.zeros(len(pixels))
    for level in range(6):
        parents = np.unique(pixels >> 2 * level, return_inverse=True)[1]
        values += rng.normal(size=len(pixels))[parents] / 3
    kept = rng.random(len(pixels))[np.arange(len(pixels)) // 7] > 0.004
    return SkyMap(np.exp(values[kept]).astype(np.float32), pixels=pixels[kept], nside=nside, nest=True)


@pytest.fixture
def on_whole_sphere(monkeypatch):
    def call(function, *args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(cropping, "LEAST_NSIDE", 2**20)
            return function(*args, **kwargs)

    return call


@pytest.fixture
def all_in_tiles(monkeypatch):
    """Fold no rings, even at a pole, and make many patches."""
    monkeypatch.setattr(footprint, "_TILE_COST", 0)
    monkeypatch.setattr(footprint, "_KIND_COST", 0)
    monkeypatch.setattr(
        footprint, "_split_tiles", lambda *given, split=footprint._split_tiles: split(*given[:2], 2**11)
    )
    yield
    base.clear_cache()
    masking._kept_patches.cache_clear()


def assert_same(found, expected):
    """Compare to 1e-5: the powers each to its own size, and S3 and S4 once they are normalised."""
    for name in ("S0", "S1", "S2", "sky_fraction", "effective_pixels"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), rtol=1e-5, err_msg=name)
    for name in ("S3", "S4"):
        mine, theirs = (getattr(c.normalized(), name) for c in (found, expected))
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=1e-5, err_msg=name)
    assert np.isfinite(found.S2).any()


def test_equal_to_the_masked_full_sky(on_whole_sphere):
    """At nside 512, neighbours in the caps share their stencils."""
    sky = partial(512, [disc for discs in PLACES.values() for disc in discs])
    assert_same(ScatCov()(sky), on_whole_sphere(ScatCov(), sky))


@pytest.mark.parametrize(
    "options",
    [{"wavelet": "uniform"}, {"wavelet": "foscat", "orientations": 3}, {"kernel_size": 5}],
    ids=str,
)
def test_other_wavelets_in_many_patches_of_tiles(options, all_in_tiles, on_whole_sphere, monkeypatch):
    monkeypatch.setattr(cropping, "LEAST_NSIDE", 128)
    monkeypatch.setattr(cropping, "MOST_SKY", 1)
    sky, scat = partial(128, [disc for discs in PLACES.values() for disc in discs]), ScatCov(**options)
    assert_same(scat(sky), on_whole_sphere(scat, sky))


def test_channels_and_spin(on_whole_sphere):
    t, q, u = (partial(256, PLACES["separate patches"]) for _ in range(3))
    q, u = (m.with_values(np.random.default_rng(k).permutation(m.listed)) for k, m in enumerate((q, u)))
    field, scat = {"T": t, "P": Spin2(q, u)}, ScatCov(scales=4, channels=["T", "E", "B"])
    found, expected = scat(field), on_whole_sphere(scat, field)
    for name in "TEB":
        assert_same(found[name], expected[name])


def test_cells_errors_and_features(on_whole_sphere):
    sky, scat = partial(256, PLACES["separate patches"]), ScatCov(contrast=False)
    found, expected = scat(sky, cells=16), on_whole_sphere(scat, sky, cells=16)
    assert_same(found, expected)

    found, expected = scat(sky, jackknife=8), on_whole_sphere(scat, sky, jackknife=8)
    assert len(found.resamples) < len(expected.resamples) / 2
    np.testing.assert_allclose(found.errors.S2, expected.errors.S2, rtol=1e-4)
    assert np.isfinite(scat(sky, jackknife=True).errors.S2[:2]).all()

    whole = SkyMap(sky.values, nest=True)
    found, expected = scat.features(sky)[1], on_whole_sphere(scat.features, whole)[1]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(("nest", "cells"), [(True, None), (False, 8)])
def test_a_small_mask_takes_the_path_by_itself_with_its_gradient(nest, cells, on_whole_sphere, monkeypatch):
    values = partial(256, PLACES["a pole and a corner"]).values
    values = values if nest else hp.reorder(values, n2r=True)
    mask = np.isfinite(values) * np.linspace(0.5, 1, len(values), dtype=np.float32)

    def measure():
        x = torch.tensor(np.nan_to_num(values, nan=7), requires_grad=True)
        c = ScatCov(nest=nest, scales=3)(x, mask=mask, cells=cells)
        (c.S1.nansum() + c.S4.real.nansum() + c.S0.nansum()).backward()
        return c.numpy(), x.grad.numpy()

    expected, slope = on_whole_sphere(measure)
    monkeypatch.setattr(sphere.Sphere, "around", None)  # the whole sphere is not called for
    found, gradient = measure()
    assert_same(found, expected)
    np.testing.assert_allclose(gradient, slope, atol=1e-4 * abs(slope).max())


def test_the_finest_grid_gives_the_power_of_white_noise_in_little_memory():
    powers = []
    tracemalloc.start()
    for nside, latitude in ((2**10, -60), (2**17, -60), (2**17, 10)):
        pixels = listed(nside, [(200, latitude, 9000 / nside)])
        noise = np.random.default_rng(1).normal(size=len(pixels))
        c, features = ScatCov(scales=2).features(SkyMap(noise, pixels=pixels, nside=nside, nest=True))
        powers.append(c.S2.mean(axis=-1))
        assert np.isfinite(features[:-1]).all()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(powers[1], powers[0], rtol=0.04)
    np.testing.assert_allclose(powers[2], powers[0], rtol=0.15)
    assert peak < 3e8


def test_maps_on_one_footprint_share_its_tables_and_masks(monkeypatch):
    sky = partial(256, PLACES["separate patches"])
    first = ScatCov()(sky)
    monkeypatch.setattr(tiles, "tiled_patch", None)
    monkeypatch.setattr(masking, "_new_patches", None)
    again = SkyMap(2 * sky.listed, pixels=sky.pixels.copy(), nside=256, nest=True)
    np.testing.assert_allclose(ScatCov()(again).S2, 4 * first.S2, rtol=1e-6)


def test_pixels_scattered_over_a_fine_sky_are_refused():
    pixels = np.arange(10**6) * 200003
    with pytest.raises(skyscat.InputError, match="span more than the limit"):
        ScatCov()(SkyMap(np.random.default_rng(0).random(len(pixels)), pixels=pixels, nside=2**17, nest=True))


def test_fine_cells_are_only_those_of_the_footprint(tmp_path, monkeypatch):
    sky, scat = partial(256, PLACES["separate patches"]), ScatCov()
    every, features = scat(sky, cells=16), scat.describe(as_field(sky, "healpix"), 16)
    monkeypatch.setattr(measurement, "_MOST_CELL_BYTES", 0)
    scat(sky, cells=16).save(tmp_path / "cells.nc")
    own = skyscat.load(tmp_path / "cells.nc")
    assert len(own) < len(every) / 10
    np.testing.assert_array_equal(own.S4, every.S4[own.settings.cell_numbers])
    np.testing.assert_array_equal(own.to_map("S2", 0, 1).values, every.to_map("S2", 0, 1).values)
    np.testing.assert_array_equal(scat.describe(as_field(sky, "healpix"), 16).values, features.values)
    with pytest.raises(skyscat.InputError, match="differ in"):
        own - every


def test_torch_kernels_read_the_same_tiles(monkeypatch):
    q, u = (partial(256, [(300, 10, 4)]) for _ in range(2))
    field, scat = Spin2(q, u.with_values(u.listed[::-1])), ScatCov(scales=2, channels=["E"])
    expected = scat(field)
    monkeypatch.setattr(devices, "kernels_for", lambda _: TorchKernels(torch.device("cpu")))
    assert_same(scat(field)["E"], expected["E"])
