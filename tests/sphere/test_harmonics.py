"""Transforms of scalars and of spin 2, against healpy."""

import healpy as hp
import numpy as np
import pytest

from skyscat.sphere import harmonics, resampling
from skyscat.sphere.smoothing import FWHM_PER_SIGMA, blurred, smoothed
from skyscat.sphere.spectra import Window, band_means, tapered

NSIDE, LMAX = 16, 32


@pytest.fixture
def alm():
    """Give the coefficients of T, E and B."""
    random = np.random.default_rng(0)
    found = random.normal(size=(3, hp.Alm.getsize(LMAX), 2)).view(complex)[..., 0]
    found[:, : LMAX + 1].imag = 0
    return found * (harmonics.degrees(LMAX) >= 2)


def nested(alm, **options):
    return hp.reorder(hp.alm2map(alm, NSIDE, **options), r2n=True)


def test_transforms_equal_healpys(alm):
    maps = nested(alm)
    sums = hp.map2alm(hp.reorder(maps, n2r=True), LMAX, iter=0)
    for part in (0, slice(1, 3)):
        assert np.allclose(harmonics.synthesis(alm[part], NSIDE, LMAX), maps[part])
        assert np.allclose(harmonics.quadrature(maps[part], LMAX), sums[part])
        assert np.allclose(harmonics.analysis(maps[part], LMAX), alm[part], rtol=0, atol=1e-6)
    spectra = harmonics.cross_spectra(alm, LMAX)
    assert np.allclose(spectra[:, [0, 1, 2, 0, 1, 0], [0, 1, 2, 1, 2, 2]].T, hp.alm2cl(alm))


def test_beam_on_q_and_u_equals_healpys(alm):
    expected = nested(alm, fwhm=0.2)[1:]
    assert np.allclose(smoothed(nested(alm)[1:], 0.2), expected, atol=0.003 * expected.std())


def test_the_quick_ways_to_smooth_equal_healpys(alm):
    maps, pixel = nested(alm), hp.nside2resol(NSIDE)
    expected = nested(alm, fwhm=1.5 * FWHM_PER_SIGMA * pixel)
    for part in (0, slice(1, 3)):
        assert (blurred(maps[part], 1.5) - expected[part]).std() < 0.01 * expected[part].std()
    expected = nested(alm, fwhm=pixel)[0]
    assert (smoothed(maps[0], pixel, roughly=True) - expected).std() < 0.2 * (maps[0] - expected).std()


def test_a_window_finds_the_power_of_t_e_and_b_under_a_cut(alm):
    mask = 1.0 * (abs(hp.pix2vec(NSIDE, np.arange(12 * NSIDE**2), nest=True)[2]) > 0.1)
    alm = alm * [[1], [1], [0.5]]
    maps, window = nested(alm), Window(tapered(mask), NSIDE, [8, 26])
    seen = [
        harmonics.cross_spectra(window.coefficients(field), window.lmax) for field in (maps[:1], maps[1:])
    ]
    found = np.hstack([window.decoupled(spectra.T)[..., 0].diagonal() for spectra in seen])
    assert np.allclose(found, band_means(hp.alm2cl(alm)[:3], [8, 26])[:, 0], rtol=0.1)


def test_pixel_missing_from_q_is_not_read_in_u(alm):
    maps = nested(alm)[1:]
    maps[0, 100] = np.nan
    first = smoothed(maps, 0.2)
    maps[1, 100] = 1e9
    assert np.array_equal(smoothed(maps, 0.2), first, equal_nan=True)
    assert np.isnan(first).sum() == 2


@pytest.mark.parametrize(("latitude", "pixels_wide"), [(10, 1), (41, 6), (89, 10)])
def test_a_beam_on_a_footprint_is_that_on_the_masked_sphere(latitude, pixels_wide, monkeypatch):
    """The caps' pixels cannot tell the highest multipoles apart, so the beams there are wide."""
    nside, random = 128, np.random.default_rng(0)
    pixels = hp.query_disc(nside, hp.ang2vec(0, latitude, lonlat=True), 0.13, nest=True)
    pixels = np.sort(pixels[random.random(len(pixels)) > 0.02])
    stokes, fwhm = 5 + random.normal(size=(3, len(pixels))), pixels_wide * hp.nside2resol(nside)
    spheres = np.array([resampling.scattered(values, pixels, nside) for values in stokes])
    expected = [smoothed(values, fwhm)[..., pixels] for values in (spheres[0], spheres[1:] - 5)]
    monkeypatch.setattr(resampling, "_CHEAP_NSIDE", 0)
    monkeypatch.setattr(harmonics, "analysis", None)
    for values, whole in zip((stokes[0], stokes[1:] - 5), expected, strict=True):
        assert (smoothed(values, fwhm, pixels, nside) - whole).std() < 0.005 * whole.std()


@pytest.mark.parametrize("part", [0, slice(1, 3)])
def test_the_poles_leak_no_power_into_the_faint_end_of_a_spectrum(part):
    nside, lmax = 64, 128
    l = harmonics.degrees(lmax)
    alm = np.random.default_rng(0).normal(size=(3, len(l), 2)).view(complex)[..., 0]
    alm[:, : lmax + 1].imag = 0
    alm *= (l >= 2) * np.exp(-0.5 * (l / 30) ** 2) / (l + 1)  # the power falls by 1e11
    maps = hp.reorder(hp.alm2map(alm, nside), r2n=True)[part]
    true, fitted, summed = (
        hp.alm2cl(np.atleast_2d(found)[0])[100:].sum()
        for found in (alm[part], harmonics.analysis(maps, lmax), harmonics.quadrature(maps, lmax))
    )
    assert abs(fitted / true - 1) < 1e-3 and abs(summed / true - 1) > 0.01


@pytest.mark.parametrize("slope", [0, 3])
@pytest.mark.parametrize("nside", [32, 128])
def test_a_fit_of_the_polar_orders_alone_finds_the_power_of_each_band(nside, slope):
    lmax, l = 2 * nside, harmonics.degrees(2 * nside)
    alm = np.random.default_rng(2).normal(size=(len(l), 2)).view(complex)[:, 0] / (l + 1) ** (slope / 2)
    alm[: lmax + 1].imag = 0
    found = harmonics.analysis(hp.reorder(hp.alm2map(alm, nside), r2n=True), lmax)
    true, fitted = (band_means(hp.alm2cl(own), range(2, lmax, lmax // 8)) for own in (alm, found))
    np.testing.assert_allclose(fitted, true, rtol=5e-5)
