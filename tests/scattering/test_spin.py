"""E and B from Q and U, against skies that healpy makes from known harmonics."""

import functools

import healpy as hp
import numpy as np
import pytest
import torch
from fields import SHAPES, assert_identical, gappy, skewed, worst_error

from skyscat import InputError, ScatCov, SkyMap, Spin2, disc_mask, galactic_cut
from skyscat.scattering.geometry import base, sphere
from skyscat.scattering.kernels import devices, tensors

NSIDE = 64
SCAT = ScatCov(nest=False, scales=3)
IMAGES_TOO = pytest.mark.parametrize("geometry", ["healpix", "2d"])


@functools.cache
def harmonics(seed, nside=NSIDE, slope=2):
    l, m = hp.Alm.getlm(3 * nside - 1)
    white = np.random.default_rng(seed).normal(size=(len(l), 2)).view(complex)[:, 0]
    return np.where(m == 0, white.real * np.sqrt(2), white) * (l >= 2) / l.clip(1) ** (slope / 2)


def sky(t, e, b, nside=NSIDE):
    maps = hp.alm2map([t, e, b], nside)
    return {"T": maps[0], "P": Spin2(maps[1], maps[2])}


def power(c, *names):
    return c[names * (2 // len(names))].iso_mean().S2


def test_e_and_b_stay_apart_and_are_the_scalar_maps():
    alm = harmonics(0)
    for name, other, parts in (("E", "B", (alm, 0 * alm)), ("B", "E", (0 * alm, alm))):
        c = SCAT(sky(alm, *parts))
        assert c.channels == ("T", "E", "B")
        assert (power(c, other) < 1e-3 * power(c, name)).all()
        assert (power(c.normalized(), "T", name) > 0.99).all()
        np.testing.assert_allclose(power(c, name), power(c, "T"), rtol=0.03)
        j3, j2, j1 = c["T"].triples.T
        of_moduli = [
            c[channel].normalized().iso_mean().S4[(j1 == j2) & (j2 < j3), 0].real for channel in (name, "T")
        ]
        np.testing.assert_allclose(*of_moduli, rtol=0.05)


def test_a_cut_with_holes_leaves_a_faint_b():
    nside, scat = 128, ScatCov(nest=False, scales=4)
    cut = galactic_cut(nside, 20, frame="galactic").values
    centres = np.random.default_rng(1).choice(np.flatnonzero(cut), 200)
    discs = np.c_[np.transpose(hp.pix2ang(nside, centres, nest=True, lonlat=True)), np.ones(200)]
    mask = SkyMap(cut * disc_mask(nside, discs.tolist()).values, nest=True)
    e, b = harmonics(0, nside), np.sqrt(0.05) * harmonics(1, nside)
    c = scat([sky(e, *parts, nside)["P"] for parts in ((e, 0 * b), (0 * e, b), (e, b))], mask=mask)
    leaked, alone, together = power(c, "B")
    assert (leaked < 2e-3 * power(c, "E")[0]).all()
    np.testing.assert_allclose(together, alone, rtol=0.1)


@pytest.mark.parametrize("slope", [0, 3])
def test_power_follows_the_window(slope):
    e, b, l = harmonics(0, NSIDE, slope), harmonics(1, NSIDE, slope), np.arange(3 * NSIDE)
    c = SCAT(sky(e, e, b)["P"])
    for name, alm in (("E", e), ("B", b)):
        expected = c.window(l) @ ((2 * l + 1) * hp.alm2cl(alm) / (4 * np.pi))
        np.testing.assert_allclose(power(c, name), expected, rtol=0.03)


def test_poles_and_equator_agree():
    """The same sky as a scalar takes out the scatter between cells."""
    alm = harmonics(0)
    c = ScatCov(nest=False, scales=2)(sky(alm, alm, 0 * alm), cells=2)
    height = abs(hp.pix2vec(2, np.arange(48), nest=True)[2])
    polar, equatorial = (
        power(c, "E")[at].mean(0) / power(c, "T")[at].mean(0) for at in (height > 0.9, height < 0.4)
    )
    np.testing.assert_allclose(polar, equatorial, rtol=0.02)


def test_the_frame_does_not_matter():
    parts = np.array([harmonics(0), harmonics(0), 0.5 * harmonics(1)])
    turned = parts.copy()
    hp.rotate_alm(turned, 0.3, 1.1, 2.0)
    before, after = SCAT(sky(*parts)), SCAT(sky(*turned))
    for pair in ("EE", "BB", "TE"):
        np.testing.assert_allclose(power(after, *pair), power(before, *pair), rtol=0.02)


def test_shapes_tangential_about_a_mass_have_a_positive_e():
    """About the north pole, tangential is east-west, which is a negative Q."""
    theta = hp.pix2ang(16, np.arange(3072))[0] / 0.15
    mass = np.exp(-(theta**2) / 2)
    q = mass - 2 * (1 - mass) / theta**2
    c = SCAT({"kappa": mass, "g": Spin2(q, 0 * q)}, keep_zeros=True)
    assert (power(c.normalized(), "kappa", "g_E")[1:] > 0.9).all()


def test_an_image_has_the_e_and_b_of_its_fourier_transform():
    rows, columns = np.meshgrid(*[np.fft.fftfreq(128)] * 2, indexing="ij")
    k = np.hypot(rows, columns)
    modes = np.fft.fft2(np.random.default_rng(0).normal(size=k.shape)) * (k < 0.49) / k.clip(0.01)
    scalar, stokes = np.fft.ifft2([modes, modes * np.exp(2j * np.arctan2(rows, columns))])[:, :111]
    for name, other, field in (("g_E", "g_B", stokes), ("g_B", "g_E", 1j * stokes)):
        c = ScatCov("2d", scales=3)({"kappa": scalar.real, "g": Spin2(field.real, field.imag)})
        assert (power(c, other) < 3e-3 * power(c, name)).all()
        assert (power(c.normalized(), "kappa", name) > 0.99).all()


@IMAGES_TOO
@pytest.mark.parametrize("value", [np.nan, 1e30])
def test_no_value_under_the_mask_changes_a_bit(geometry, value):
    maps, mask = skewed((3, *SHAPES[geometry])), gappy(SHAPES[geometry])
    scat = ScatCov(geometry, nest=True)
    first, second = (
        scat({"T": x[0], "P": Spin2(*x[1:])}, mask=mask) for x in (maps, np.where(mask, maps, value))
    )
    for pair in first.parts:
        assert_identical(first[pair], second[pair])
    assert worst_error(first["T"], scat(maps[0], mask=mask)) < 1e-5


def test_bands_of_rings_change_nothing(monkeypatch):
    field, mask = Spin2(*skewed((2, 12 * 32**2))), gappy((12 * 32**2,))
    scat = ScatCov(nest=True, dtype="float64", scales=2)
    whole = scat(field, mask=mask)
    monkeypatch.setattr(sphere, "BAND_ROWS", 400)
    assert worst_error(scat(field, mask=mask)["E", "B"], whole["E", "B"]) < 1e-12
    base.clear_cache()


@IMAGES_TOO
def test_gradient_is_the_slope_on_either_kernels(geometry, monkeypatch):
    scat, shape = ScatCov(geometry, nest=True, dtype="float64", scales=2), SHAPES[geometry]
    start, mask = skewed((3, *shape)), gappy(shape)

    def loss(x):
        values = scat({"T": x[0], "P": Spin2(x[1], x[2])}, mask=mask).flatten()
        return values @ torch.tensor(np.random.default_rng(1).normal(size=len(values)))

    def gradient():
        x = torch.tensor(start, requires_grad=True)
        loss(x).backward()
        return x.grad.numpy()

    found, step = gradient(), 1e-8 * np.random.default_rng(0).normal(size=start.shape)
    above, below = (loss(torch.tensor(start + sign * step)) for sign in (1, -1))
    np.testing.assert_allclose(np.vdot(found, step), (above - below) / 2, rtol=1e-4)
    assert not found[:, mask == 0].any()
    monkeypatch.setattr(devices, "kernels_for", lambda _: tensors.TorchKernels("cpu"))
    np.testing.assert_allclose(gradient(), found, atol=1e-7 * abs(found).max())


@pytest.mark.parametrize("nside", [1, 2, 4])
def test_the_coarsest_grids_are_measured(nside):
    c = ScatCov(nest=True)(Spin2(*skewed((2, 12 * nside**2))))
    assert np.isfinite(c.flatten()).all() and not c["E"].S0.any()


def test_foscat_names_its_outputs():
    t, q, u = skewed((3, 48)) - 1.2
    c = ScatCov(nest=True, engine="foscat")({"T": t, "P": Spin2(q, u)})
    unnamed = ScatCov(nest=True, engine="foscat", foscat_options={"spin": 2})([q, u])
    assert c.channel_pairs == (("T", "T"), ("E", "E"), ("B", "B"))
    assert worst_error(c["E"], unnamed[0]) == worst_error(c["B"], unnamed[1]) == 0


@pytest.mark.parametrize(
    ("scat", "reason"),
    [
        (ScatCov("1d"), "series"),
        (ScatCov(nest=True, kernel_size=5), "kernel_size=3"),
        (ScatCov(nest=True, engine="foscat", channels="cross"), "native"),
    ],
)
def test_what_cannot_take_a_spin_says_so(scat, reason):
    with pytest.raises(InputError, match=reason):
        scat(Spin2(*skewed((2, 192))))
