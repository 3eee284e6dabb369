import numpy as np
import pytest
import scipy.special
from baselines.samples import fbm, holes, lognormal
from numpy.testing import assert_allclose

from skyscat import WST3D, InputError
from skyscat.baselines import wst3d


@pytest.fixture
def kymatio_3d(monkeypatch):
    def sph_harm(m, l, azimuth, polar):
        return scipy.special.sph_harm_y(l, m, polar, azimuth)

    monkeypatch.setattr(scipy.special, "sph_harm", sph_harm, raising=False)
    from kymatio.scattering3d.frontend.numpy_frontend import HarmonicScatteringNumPy3D

    return HarmonicScatteringNumPy3D


@pytest.mark.parametrize(("shape", "last", "degree"), [((16, 16, 16), 4, 8), ((24, 14, 34), 2, 3)])
def test_equals_kymatio(kymatio_3d, shape, last, degree):
    cube = lognormal(shape)
    own = WST3D(last + 1, degree, periodic=True)(cube)
    peer = kymatio_3d(last, shape, L=degree)(cube) / cube.size
    assert_allclose(np.concatenate([own.S1, own.S2]), peer, rtol=1e-3)


def test_odd_sides_equal_the_definition():
    # kymatio's frequencies are one off along an odd side, so it is no oracle here.
    cube = lognormal((9, 21, 13))
    k = np.meshgrid(*(2 * np.pi * np.fft.fftfreq(n) for n in cube.shape), indexing="ij")
    radius = np.linalg.norm(k, axis=0)
    polar, azimuth = np.arctan2(np.hypot(k[0], k[1]), k[2]), np.arctan2(k[1], k[0])

    def modulus(field, width):
        envelope = np.sqrt(2 * np.pi / 2.5) / 3 * (width * radius) ** 2 * np.exp(-((width * radius) ** 2) / 2)
        filters = [envelope * scipy.special.sph_harm_y(2, m, polar, azimuth) for m in range(-2, 3)]
        return np.linalg.norm([np.fft.ifftn(np.fft.fftn(field) * psi) for psi in filters], axis=0)

    own = WST3D(2, 2, periodic=True)(cube)
    assert_allclose(own.S1[0, 2], [np.mean(modulus(cube, 1) ** q) for q in own.q], rtol=1e-5)
    assert_allclose(own.S2[0, 2], [np.mean(modulus(modulus(cube, 1), 2) ** q) for q in own.q], rtol=1e-5)


@pytest.mark.parametrize("last", [0, 4])
def test_the_papers_formula_for_the_count(last):
    count = WST3D(last + 1, 8, periodic=True)(lognormal((16, 16, 16))).flatten().size
    assert count == 3 * 9 * (last**2 + 3 * last + 2) // 2


def test_orders_may_be_done_one_at_a_time(monkeypatch):
    cube, descriptor = lognormal((12, 12, 12)), WST3D(2, 3)
    together = descriptor(cube).flatten()
    monkeypatch.setattr(wst3d, "_SLAB_BYTES", 1)
    assert np.array_equal(descriptor(cube).flatten(), together)


def test_the_order_of_the_axes_does_not_matter():
    cube, descriptor = lognormal((14, 20, 17)), WST3D(3, 4)
    assert_allclose(descriptor(cube.transpose(2, 0, 1)).flatten(), descriptor(cube).flatten(), rtol=1e-4)


def test_edges_and_holes_give_no_false_power():
    whole = fbm((64, 64, 64), 11 / 3)
    parts = whole.reshape(2, 32, 2, 32, 2, 32).transpose(0, 2, 4, 1, 3, 5).reshape(8, 32, 32, 32)
    truth = WST3D(2, 3, periodic=True)(whole)
    masked = WST3D(2, 3, periodic=True)(whole, mask=holes(whole.shape, 30, 6))
    for name in ("S1", "S2"):
        expected = truth.arrays[name][:, 1:, 1]
        assert_allclose(WST3D(2, 3)(parts).arrays[name].mean(axis=0)[:, 1:, 1], expected, rtol=0.05)
        assert_allclose(masked.arrays[name][:, 1:, 1], expected, rtol=0.02)


def test_a_cube_too_large_for_memory_is_refused():
    with pytest.raises(InputError, match="GB of memory"):
        WST3D()(np.broadcast_to(np.float32(1), (8192,) * 3))


def test_a_scale_responds_most_to_its_stated_wavelength():
    waves = np.array([np.cos(2 * np.pi * cycles * np.arange(32) / 32) for cycles in range(1, 16)])
    cubes = np.broadcast_to(waves[:, None, None], (15, 8, 8, 32))
    found = WST3D(scales=3, max_degree=4, periodic=True)(cubes, keep_zeros=True)
    best = 32 / (1 + found.S1[:, :, 4, 2].argmax(axis=0))
    assert_allclose(best, found.lengths, rtol=0.16)  # the waves that fit in the cube are few
