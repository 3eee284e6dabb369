import numpy as np
import pytest
import pywst
from baselines.samples import fbm, holes, lognormal, parts_of
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

from skyscat import RWST, WST2D, InputError
from skyscat.baselines import filtering
from skyscat.baselines.filtering import spectra_of
from skyscat.baselines.rwst import fit_second_order


def in_our_order(peer, scales, count):
    """Give pywst's S1 and S2, whose orientations are one higher, with any map axes last."""
    first, second = (peer.get_coeffs(layer=layer)[0] for layer in (1, 2))
    index = peer.get_coeffs(layer=2)[1]
    second = second[np.lexsort(index[[4, 2, 3, 1]])]
    return (
        np.roll(first.reshape(scales, count, *first.shape[1:]), -1, 1),
        np.roll(second.reshape(-1, count, count, *second.shape[1:]), (-1, -1), (1, 2)),
    )


@given(*[st.integers(1, 45)] * 6, st.booleans())
def test_convolutions_of_any_size_equal_the_fourier_sum(height, width, rows, columns, ky, kx, imaginary):
    random = np.random.default_rng(0)
    height, width = height + 1, width + 1
    image = random.standard_normal((1, height, width), np.float32)
    ky, kx = min(ky, height), min(kx, width)
    band = random.standard_normal((ky, kx)) + (1j * random.standard_normal((ky, kx)) if imaginary else 0)
    fy, fx = np.arange(ky) - ky // 2, np.arange(kx) - kx // 2
    product = np.fft.fft2(image[0].astype(float), norm="forward")[np.ix_(fy, fx)] * band
    waves = [np.exp(2j * np.pi * np.outer(np.arange(n) / n, f)) for n, f in ((rows, fy), (columns, fx))]
    expected = abs(waves[0] @ product @ waves[1].T)
    spectra, bank = (
        spectra_of(image, image.shape[1:], (ky + rows % 3, kx + columns % 3)),
        filtering.bank_of(band[None]),
    )
    means, moduli = filtering.mean_moduli(spectra, bank, (rows, columns), None, keep=True)
    assert_allclose(moduli[0, :, :columns], expected, atol=3e-6)
    assert_allclose(means, expected.mean(), atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "scales", "count", "oversampling"),
    [((64, 64), 5, 8, 1), ((64, 64), 6, 8, 1), ((48, 80), 3, 4, 1), ((56, 88), 3, 6, 0), ((32, 32), 3, 2, 2)],
)
def test_equals_pywst(shape, scales, count, oversampling):
    image = lognormal(shape)
    own = WST2D(scales, count, periodic=True, oversampling=oversampling)(image)
    first, second = in_our_order(pywst.WSTOp(*shape, scales, count, oversampling).apply(image), scales, count)
    assert_allclose(own.S0, image.mean())
    assert_allclose(own.S1, first, rtol=1e-4)
    assert_allclose(own.S2, second, rtol=1e-4)


def test_local_maps_equal_those_of_pywst():
    image = lognormal((32, 48))
    own = WST2D(3, 4, periodic=True)(image, local=True)
    peer = pywst.WSTOp(32, 48, 3, 4, 1).apply(image, local=True)
    assert_allclose(own.S0, peer.get_coeffs(layer=0)[0].squeeze(), rtol=1e-4)
    for ours, theirs in zip((own.S1, own.S2), in_our_order(peer, 3, 4), strict=True):
        assert_allclose(ours, np.moveaxis(theirs, (-2, -1), (0, 1)), rtol=1e-4)
    assert own.dims("S1") == ("y", "x", "j", "l")
    assert own.x.tolist() == list(range(0, 48, 4))


def test_local_maps_follow_the_contrast_and_are_nan_in_a_hole():
    image, mask = fbm((64, 96), 0) * np.repeat([1, 5], 48), np.ones((64, 96))
    mask[:24, :24] = 0
    maps = WST2D(2)(image, mask=mask, local=True)
    assert np.isnan(maps.S1[3, 3]).all()
    assert maps.S1[16:, 30:].mean() / maps.S1[16:, :18].mean() == pytest.approx(5, rel=0.1)


def test_the_papers_counts():
    image = lognormal((256, 256))
    assert WST2D(8, 8, periodic=True)(image).flatten().shape == (1857,)
    assert RWST(8, 8, periodic=True)(image).flatten().shape == (164,)


def test_normalisation():
    image, descriptor = lognormal((32, 32)), WST2D(3, 4, periodic=True)
    peer = pywst.WSTOp(32, 32, 3, 4, 1).apply(image)
    peer.to_log2()
    peer.normalize()
    own = descriptor(image).normalized()
    assert_allclose(own.S0, np.log2(image.mean()))
    for ours, theirs in zip((own.S1 + own.S0, own.S2), in_our_order(peer, 3, 4), strict=True):
        # pywst does not divide the first order by S0.
        assert_allclose(ours, theirs, atol=1e-4)

    point = np.zeros((32, 32))
    point[8, 16] = 3
    response = descriptor(point).normalized(dirac=True)
    assert_allclose(response.S1, np.log2(point.size), atol=1e-4)
    assert_allclose(response.S2, 0, atol=1e-4)
    with pytest.raises(InputError, match="already"):
        own.normalized()
    with pytest.raises(InputError, match="not positive"):
        descriptor(-image).normalized()
    assert np.isfinite(descriptor(-image).normalized(by="deviation").flatten()).all()


@pytest.mark.parametrize("beta", [2, 4])
def test_edges_give_no_false_power(beta):
    whole = np.array([fbm((256, 256), beta, seed) for seed in range(3)])
    parts = parts_of(whole)
    truth, cut = WST2D(4, periodic=True)(whole), WST2D(4)(parts)
    assert_allclose(cut.S1.mean(axis=0), truth.S1.mean(axis=0), rtol=0.05)
    assert_allclose(cut.S2.mean(axis=(0, 2, 3)), truth.S2.mean(axis=(0, 2, 3)), rtol=0.01)
    if beta == 4:  # the same parts, taken as periodic, show what is avoided
        assert (WST2D(4, periodic=True)(parts).S1.mean(axis=0) / truth.S1.mean(axis=0)).max() > 1.5


@pytest.mark.parametrize(("count", "radius"), [(150, 2), (8, 12)])
def test_holes_leave_the_coefficients_of_a_gaussian_field(count, radius):
    images = np.array([fbm((128, 128), 3, seed) for seed in range(6)])
    descriptor = WST2D(4, periodic=True)
    truth, masked = descriptor(images), descriptor(images, mask=holes((128, 128), count, radius))
    assert_allclose(masked.S1.mean(axis=(0, 2)), truth.S1.mean(axis=(0, 2)), rtol=0.02)
    assert_allclose(masked.S2.mean(axis=(0, 2, 3)), truth.S2.mean(axis=(0, 2, 3)), rtol=0.025)
    assert (masked.coverage < 0.9).all()


@given(st.integers(3, 12), st.integers(0, 1000))
def test_no_least_squares_fit_is_better_than_the_closed_form(count, seed):
    random = np.random.default_rng(seed)
    logs = random.standard_normal((count, count))
    t = (count // 2 - 1 - np.arange(count)) * np.pi / count

    def errors(p):
        aligned, wave = np.cos(2 * (t[:, None] - t)), np.cos(2 * (t - np.radians(p[4])))
        return (p[0] + p[1] * aligned + p[2] * wave[:, None] + p[3] * wave - logs).ravel()

    *parameters, residual = fit_second_order(logs).values()
    best = min(least_squares(errors, [0, 0, 1, 1, angle]).cost for angle in (0, 45))
    assert np.sqrt(np.mean(errors(parameters) ** 2)) == pytest.approx(residual)
    assert residual == pytest.approx(np.sqrt(2 * best) / count, rel=1e-6)
    assert parameters[2] >= 0


@pytest.mark.filterwarnings("ignore::scipy.optimize.OptimizeWarning")
def test_reduction_equals_that_of_pywst():
    image = lognormal((64, 64))
    image = sum(np.roll(image, (i, 2 * i), (0, 1)) for i in range(4))
    own, peer = RWST(4, periodic=True)(image), pywst.RWSTOp(64, 64, 4, 8, 1).apply(image)
    first, second = peer.coeffs["m1"].T, peer.coeffs["m2"][own.j1, own.j2].T
    assert_allclose([own.S1_iso, own.S1_aniso], first[:2], atol=1e-4)
    assert_allclose([own.S2_iso1, own.S2_iso2, own.S2_aniso1, own.S2_aniso2], second[:4], atol=1e-4)
    for angle, index in ((own.S1_angle, first[2]), (own.S2_angle, second[4])):
        assert_allclose(np.exp(2j * np.radians(angle)), np.exp(2j * np.pi * (4 - index) / 8), atol=2e-3)


def test_the_reduction_of_normalised_coefficients():
    image = lognormal((32, 32))
    assert_allclose(RWST()(image).normalized().S1_iso, WST2D()(image).normalized().S1.mean(axis=1))


def test_reduction_finds_the_direction_of_stripes():
    y, x = np.indices((64, 64))
    image = np.cos(2 * np.pi * (10 * y + 6 * x) / 64) + fbm((64, 64), 0)
    assert RWST(3, periodic=True)(image).S1_angle[1] == pytest.approx(np.degrees(np.arctan2(6, 10)), abs=3)
    assert np.isfinite(RWST(3, periodic=True)(np.cos(np.pi * x / 4)).flatten()).all()


def test_isotropic_fields_give_no_outliers():
    fits = RWST(4, periodic=True)([fbm((64, 64), 3, seed) for seed in range(200)])
    features = fits.features()
    assert abs((features - features.mean(axis=0)) / features.std(axis=0)).max() < 6
    directed = ["aniso" in name for name in fits.names_of_features()]
    assert (abs(features.mean(axis=0)) < 4 * features.std(axis=0) / np.sqrt(200))[directed].all()


@pytest.mark.parametrize("descriptor", [WST2D(2, 4), RWST(2, 4)])
def test_the_last_features_are_the_extremes_of_the_visible_pixels(descriptor):
    image, mask = np.exp(fbm((32, 32), 3)), np.indices((32, 32))[0] < 24
    seen = image[mask]
    expected = np.log2([seen.mean() - seen.min(), seen.max() - seen.mean()]) - np.log2(seen.std())
    assert_allclose(descriptor.transform(np.where(mask, image, 1e9), mask=mask)[-2:], expected)


def test_the_steps_of_the_reduction_sum_to_its_levels():
    result = RWST(3)(fbm((32, 32), 3))
    assert_allclose(result.features()[:3].cumsum(), result.S1_iso - np.log2(result.deviation))
