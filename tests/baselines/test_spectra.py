import healpy
import numpy as np
import pytest
from baselines.samples import fbm, holes, lognormal, parts_of
from numpy.testing import assert_allclose

from skyscat import (
    AngularPowerSpectrum,
    DeltaVariance,
    InputError,
    PowerSpectrum,
    SkyMap,
    disc_mask,
    galactic_cut,
)


def summed_delta_variance(image, weights, lag, periodic):
    """Sum over all pairs of pixels."""
    turns = np.arange(-4, 5) if periodic else np.zeros(1)

    def gaussian(diameter):
        rows, columns = (
            np.exp(
                -((2 * (np.subtract.outer(range(n), range(n))[..., None] + n * turns) / diameter) ** 2)
            ).sum(-1)
            for n in image.shape
        )
        return np.kron(rows, columns) / np.exp(-((2 * np.arange(-99, 100) / diameter) ** 2)).sum() ** 2

    core = gaussian(lag)
    annulus = (1.5**2 * gaussian(1.5 * lag) - core) / (1.5**2 - 1)
    f, w = image.ravel(), weights.ravel()
    filtered = core @ (w * f) / (core @ w) - annulus @ (w * f) / (annulus @ w)
    return np.cov(filtered, aweights=w * (core @ w) * (annulus @ w), ddof=0)


@pytest.mark.parametrize("periodic", [True, False])
@pytest.mark.parametrize("masked", [True, False])
def test_delta_variance_equals_a_sum_over_pixels(periodic, masked):
    image, lags = lognormal((20, 27)), [2, 3.3, 8, 15]
    weights = holes(image.shape, 4, 2) * np.linspace(0.3, 1, 27) if masked else np.ones_like(image)
    result = DeltaVariance(lags, periodic=periodic)(image, mask=weights)
    expected = [summed_delta_variance(image, weights, lag, periodic) for lag in lags]
    assert_allclose(result.variance, expected, rtol=1e-5)
    assert result.slope == pytest.approx(np.polyfit(np.log(lags), np.log(expected), 1)[0], abs=1e-5)


@pytest.mark.parametrize("side", [64, 128, 256])
def test_the_slope_of_pure_fbm(side):
    betas = np.linspace(2, 4, 11)
    found = DeltaVariance(periodic=True)([fbm((side, side), beta, exact=True) for beta in betas]).beta
    assert np.sqrt(np.mean((found - betas) ** 2)) < 0.01


def test_the_slope_of_parts_of_fbm():
    betas = np.linspace(2, 4, 21)
    found = DeltaVariance()([fbm((256, 256), b, i, exact=True)[:128, :128] for i, b in enumerate(betas)]).beta
    assert np.sqrt(np.mean((found - betas) ** 2)) < 0.12


@pytest.mark.parametrize("shape", [(32, 32), (27, 45)])
def test_planar_spectrum_equals_the_periodogram(shape):
    image = lognormal(shape)
    result = PowerSpectrum(periodic=True)(image)
    k = np.hypot.outer(*map(np.fft.fftfreq, shape)) + 1e-9
    periodogram = abs(np.fft.fft2(image)) ** 2 / image.size
    bands = zip(result.k_low, result.k_high, strict=True)
    assert_allclose(result.power, [periodogram[(low <= k) & (k < high)].mean() for low, high in bands])


@pytest.mark.parametrize("beta", [0, 2, 4])
def test_planar_spectrum_gets_no_power_from_edges_or_holes(beta):
    whole = np.array([fbm((256, 256), beta, seed, exact=True) for seed in range(2)])
    parts = parts_of(whole)
    edges = 2.0 ** np.arange(-5, 0)
    truth = PowerSpectrum(edges, periodic=True)(whole).power.mean(axis=0)
    for mask in (None, holes((128, 128), 5, 8)):
        assert_allclose(PowerSpectrum(edges)(parts, mask=mask).power.mean(axis=0), truth, rtol=0.15)


def skies(nside, index, count, lmax):
    random, l = np.random.default_rng(0), healpy.Alm.getlm(lmax)[0]
    alms = random.standard_normal((count, len(l), 2)) @ [1, 1j] / np.sqrt(2)
    alms[:, : lmax + 1] = alms[:, : lmax + 1].real * np.sqrt(2)
    alms *= (l >= 2) * (l + 0.5) ** (-index / 2)
    return alms, np.array([healpy.alm2map(alm, nside) for alm in alms])


def test_angular_spectrum_of_a_whole_sky_is_that_of_its_harmonics():
    (alm,), (sky,) = skies(16, 2.5, 1, 32)
    result, l = AngularPowerSpectrum(nest=False)(sky), np.arange(33)
    bands = [slice(low, high + 1) for low, high in zip(result.l_first, result.l_last, strict=True)]
    assert_allclose(
        result.power, [np.average(healpy.alm2cl(alm)[b], weights=2 * l[b] + 1) for b in bands], rtol=1e-4
    )
    assert np.array_equal(AngularPowerSpectrum()(SkyMap(sky, nest=False)).power, result.power)
    with pytest.raises(InputError, match="no ordering"):
        AngularPowerSpectrum()(sky)


@pytest.mark.parametrize("index", [0, 3])
def test_angular_spectrum_undoes_a_mask(index):
    maps, descriptor = skies(16, index, 150, 40)[1], AngularPowerSpectrum(nest=False)
    masked = descriptor(maps, mask=galactic_cut(16, 20, frame="galactic"))
    assert_allclose(masked.power.mean(axis=0), descriptor(maps).power.mean(axis=0), rtol=0.08)


def test_a_small_patch_has_no_low_multipoles():
    sky = SkyMap(skies(32, 2, 1, 80)[1][0], nest=False)
    mask = sky.with_values(1 - disc_mask(32, [(0, 0, 20)]).values)
    result = AngularPowerSpectrum()(sky, mask=mask)
    assert np.isnan(result.power[0]) and (result.power[-2:] > 0).all()
    assert np.isfinite(AngularPowerSpectrum().fit_transform(sky, mask=mask)).all()


def test_a_mask_that_is_changed_in_place_is_a_new_mask():
    sky, descriptor = skies(16, 2, 1, 40)[1][0], AngularPowerSpectrum(nest=False)
    mask, smaller = (1.0 * (np.arange(len(sky)) > first) for first in (500, 1500))
    expected, first = descriptor(sky, mask=smaller), descriptor(sky, mask=mask)
    mask[:] = smaller
    assert np.array_equal(descriptor(sky, mask=mask).power, expected.power)
    assert first.sky_fraction > expected.sky_fraction
