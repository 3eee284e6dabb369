import contextlib
import functools
import io
import shutil
import subprocess
import sys
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
import torch
from fields import gaussian_skies, skewed

import skyscat
from skyscat import InputError, ScatCov, SkyMap
from skyscat.cli import main
from skyscat.synthesis.bases import Harmonics
from skyscat.synthesis.maps import Maps
from skyscat.synthesis.regions import pole_of_plane

synthesize = functools.partial(skyscat.synthesize, sample_variance=False)


def lognormal(nside, seed=0):
    sky = gaussian_skies(nside, 1, slope=1.5, seed=seed)[0]
    return np.exp(0.5 * sky / sky.std())


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_foscat_finds_the_targets_statistics(data, tmp_path):
    from foscat import scat_cov

    target = skyscat.read_map(data / "sky/LSS_map_nside128.npy", nest=True, nside=16).values
    made = synthesize(target, ScatCov(nest=True, wavelet="foscat"), 80)
    with contextlib.redirect_stdout(io.StringIO()):
        both = scat_cov.funct(TEMPLATE_PATH=str(tmp_path)).eval(np.array([made, target]))
    s2, s4 = both.S2.numpy()[:, 0, :3], both.S4.numpy()[:, 0, :10]
    assert abs(s2[0] / s2[1] - 1).max() < 0.015 and error(*s4) < 0.02
    assert abs(np.corrcoef(made, target)[0, 1]) < 0.1


@pytest.mark.parametrize(
    ("geometry", "shape", "iterations"), [("healpix", (3072,), 60), ("2d", (60, 75), 80), ("1d", (3000,), 25)]
)
def test_a_new_field_has_the_statistics_units_and_level(geometry, shape, iterations):
    target = 1e20 * (lognormal(32)[: np.prod(shape)].reshape(shape) + 5)
    scat = ScatCov(geometry, nest=True if geometry == "healpix" else None, scales=2)
    made, history = synthesize(target, scat, iterations, return_history=True)
    found, expected = scat(made), scat(target)
    assert made.shape == shape and history[-1] < 0.05 * history[0]
    np.testing.assert_allclose(found.S2, expected.S2, rtol=0.025)
    assert error(found.S4, expected.S4) < 0.05
    np.testing.assert_allclose([made.mean(), made.std()], [target.mean(), target.std()], rtol=0.01)
    assert abs(np.corrcoef(np.diff(made.ravel()), np.diff(target.ravel()))[0, 1]) < 0.1


@pytest.mark.parametrize(("compression", "compress"), [("iso", "iso_mean"), (1, "fft_ang")])
def test_compressed_statistics_of_a_ring_map(compression, compress):
    target, scat = hp.reorder(lognormal(16), n2r=True), ScatCov(nest=False, scales=3)
    made = synthesize(target, scat, 80, compression=compression)
    found, expected = (getattr(scat(field), compress)() for field in (made, target))
    assert error(found.S2, expected.S2) < 0.01 and error(found.S4, expected.S4) < 0.1


def test_no_pixels_share_the_targets_extremes_or_they_would_pass_for_fill():
    target = lognormal(16)
    made = synthesize(target, ScatCov(nest=True, scales=1), 2, count=6)
    assert target.min() < made.min() and made.max() < target.max()
    assert len(np.unique(made)) == made.size


def test_seeds_repeat_and_no_global_state_changes():
    target, before = (
        SkyMap(lognormal(8), nest=True, unit="K"),
        (torch.get_rng_state(), torch.get_num_threads()),
    )
    steps = []
    first, second = synthesize(
        target, iterations=5, seed=3, count=2, progress=lambda *step: steps.append(step)
    )
    np.testing.assert_array_equal(synthesize(target, iterations=5, seed=3).values, first.values)
    assert first.unit == "K" and not np.allclose(first.values, second.values) and steps[-1] == (10, 10)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == torch.get_num_threads()


def test_a_masked_target_gives_a_full_sky_or_has_its_holes_filled():
    truth, scat = lognormal(32), ScatCov(nest=True, scales=3)
    mask = skyscat.disc_mask(32, [(0, 30, 35), (180, -20, 35)]).values
    target = np.where(mask, truth, np.nan)
    whole, filled = synthesize(target, scat, 30), synthesize(target, scat, 8, fill_holes=True, count=8)
    np.testing.assert_allclose(scat(whole).S2, scat(target).S2, rtol=0.025)
    np.testing.assert_allclose(whole.std(), np.nanstd(target), rtol=0.01)
    np.testing.assert_array_equal(filled[0, mask > 0], truth[mask > 0])
    in_holes = scat(filled, mask=1 - mask).mean().iso_mean().S2[:2]
    np.testing.assert_allclose(in_holes, scat(target).iso_mean().S2[:2], rtol=0.18)  # one scatters by 20%
    # The holes are cut from a whole synthesis, and joining them up must leave their texture as it is.
    cut = scat(np.log([filled[0], synthesize(target, scat, 8)]), mask=1 - mask).iso_mean().S2[:, :2]
    np.testing.assert_allclose(*cut, rtol=0.03)


def test_holes_in_dust_are_filled_without_a_seam(data):
    dust = skyscat.read_map(data / "sky" / "planck_ebv_nside256_ring.fits.gz", nside=32)
    seen = skyscat.disc_mask(32, [(0, 30, 35), (180, -20, 35)]).values > 0
    filled = synthesize(dust, iterations=12, mask=SkyMap(seen, nest=True), fill_holes=True)
    near = hp.get_all_neighbours(32, np.arange(len(seen)), nest=True)[::2]
    found, true = (np.log(sky.values[near] / sky.values)[seen & ~seen[near]].std() for sky in (filled, dust))
    assert found < 1.8 * true


def test_masked_values_are_not_read_and_a_partial_sky_is_a_masked_one():
    truth, mask = lognormal(16), skyscat.disc_mask(16, [(0, 30, 50)]).values > 0
    masked = synthesize(np.where(mask, truth, 1e6), ScatCov(nest=True), 3, mask=mask)
    partial = SkyMap(truth[mask], pixels=np.flatnonzero(mask), nside=16, nest=True)
    np.testing.assert_array_equal(synthesize(partial, iterations=3).listed, masked[mask])


def galaxy(nside, pole):
    """Give a sky with a bright plane, and the sine of each pixel's latitude from it."""
    height = abs(pole @ hp.pix2vec(nside, np.arange(12 * nside**2), nest=True))
    clouds = gaussian_skies(nside, 1, slope=2.7)[0]
    return np.exp(0.3 * clouds / clouds.std()) / (height + 0.05), height


def test_a_galactic_plane_stays_in_place_and_its_clouds_are_new():
    target, height = galaxy(32, np.array([0.6, 0, 0.8]))
    made = synthesize(target, ScatCov(nest=True), 12)
    assert np.median(height[made > np.percentile(made, 95)]) < 0.05
    assert abs(np.corrcoef([np.diff(np.log(sky * (height + 0.05))) for sky in (made, target)])[0, 1]) < 0.2


def test_a_plane_is_found_anywhere_and_the_galactic_one_under_a_cut():
    pole, basis = np.array([0, 0.8, 0.6]), Harmonics((12288,), (0,))
    target, _ = galaxy(32, pole)
    assert abs(pole_of_plane(Maps.full(basis, target[None, None]), None) @ pole) > np.cos(np.radians(2))
    pole = hp.Rotator(coord="GC")([0, 0, 1])
    target, height = galaxy(32, pole)
    seen = 1.0 * (height > 0.34)[None, None]
    np.testing.assert_allclose(pole_of_plane(Maps(basis, target * seen, seen), "icrs"), pole, atol=1e-4)
    for sky in gaussian_skies(32, 10, slope=2.5):
        assert pole_of_plane(Maps.full(basis, np.exp(2 * sky / sky.std())[None, None]), None) is None


def test_a_cut_sky_and_its_synthesis_show_one_spectrum_through_the_cut():
    target, height = galaxy(32, np.array([0, 0, 1]))
    target, mask = np.log(target), height > 0.34
    made = synthesize(target, ScatCov(nest=True), 25, mask=mask, compression="iso")
    spectrum = skyscat.AngularPowerSpectrum([20, 24, 29, 35, 42, 50, 65], nest=True)
    np.testing.assert_allclose(*spectrum([made, target], mask=mask).power, rtol=0.04)
    # Without the plane the target is isotropic, and needs no mask. Its bright edge adds to the first band.
    clouds = spectrum(target + np.log(height + 0.05)).power
    np.testing.assert_allclose(spectrum(made).power[1:], clouds[1:], rtol=0.25)


def test_a_loss_of_ones_own_sees_the_targets_units():
    target = torch.tensor(1e3 * skewed(768))
    made = synthesize(target, ScatCov(nest=False), 30, loss=lambda field: ((field - 2 * target) ** 2).mean())
    assert torch.allclose(made, 2 * target, rtol=1e-3)


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        (np.ones(768), {}, "constant"),
        (skewed((2, 768)), {"fill_holes": True}, "one field"),
        (skewed(768), {"fill_holes": True}, "no holes"),
        (skewed(768), {"compression": "fft"}, "compression"),
        (skewed(768), {"loss": lambda field: field}, "one finite number"),
        (skewed(768), {"template": skewed(768)}, "coarser"),
        (skewed(768), {"template": {"a": skewed(192), "b": skewed(192)}}, "same channels"),
        (skewed(768), {"template": skyscat.Spin2(skewed(192), skewed(192))}, "same channels"),
        (
            {"a": skewed(768), "b": skewed(768)},
            {"start": {"a": skewed(768), "c": skewed(768)}},
            "same channels",
        ),
        (skewed(768), {"template": np.r_[np.nan, skewed(191)]}, "missing"),
        (skewed(768), {"template": skewed(192), "fill_holes": True}, "combined"),
        (skewed(768), {"start": skewed(192)}, "same resolution"),
        (skewed(768), {"iterations": 0}, "iterations"),
    ],
)
def test_bad_requests(target, options, cause):
    with pytest.raises(InputError, match=cause):
        synthesize(target, ScatCov(nest=True), **options)


def test_the_command_keeps_ordering_units_and_observed_pixels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ring = hp.reorder(lognormal(16), n2r=True)
    hp.write_map("in.fits", ring, coord="G", column_units="mag", dtype=float)
    command = "synthesize in.fits --galactic-cut 15 --fill-holes --transform log -n 3 --iterations 5 -o"
    assert main([*command.split(), "out.fits", "--history", "loss.csv"]) == 0
    made, header = hp.read_map("out.fits", field=None, nest=None, h=True)
    kept = abs(hp.pix2vec(16, np.arange(3072))[2]) > 0.26
    assert (dict(header)["ORDERING"], dict(header)["TUNIT1"]) == ("RING", "mag")
    assert (made[:, kept] == ring[kept]).all() and (made > 0).all() and (made[0] != made[1]).any()
    assert Path("loss.csv").read_text().startswith("realisation,evaluation,loss")
    if launcher := shutil.which("mpiexec", path=Path(sys.executable).parent):
        ranks = [launcher, "-n", "2", sys.executable, "-m", "skyscat"]
        subprocess.run([*ranks, *command.split(), "shared.fits"], check=True, timeout=300)
        np.testing.assert_array_equal(hp.read_map("shared.fits", field=None, nest=None), made)


def test_the_command_takes_an_image(tmp_path):
    image = skewed((30, 40))
    np.save(tmp_path / "in.npy", image)
    files = [str(tmp_path / "in.npy"), "-o", str(tmp_path / "out.fits")]
    assert main(["synthesize", *files, "--transform", "rank", "--iterations", "20"]) == 0
    made = skyscat.read_field(tmp_path / "out.fits")
    assert made.shape == image.shape and made.min() >= image.min()
    np.testing.assert_allclose(np.median(made), np.median(image), rtol=0.02)


@pytest.fixture(scope="module")
def steep():
    """A positive sky with a heavy tail and a spectrum like dust's, and its synthesis."""
    sky = gaussian_skies(32, 1, slope=2.7, seed=1)[0]
    target = np.exp(1.2 * sky / sky.std())
    return target, synthesize(target, ScatCov(nest=True), 40)


def test_a_positive_sky_keeps_its_percentiles_and_spectrum(steep):
    target, made = steep
    levels = [np.percentile(sky, [5, 50, 95]) for sky in steep]
    bands = [
        np.add.reduceat(hp.anafast(hp.reorder(sky, n2r=True))[:65], [20, 24, 29, 35, 42, 50]) for sky in steep
    ]
    assert made.min() > 0 and abs(np.corrcoef(np.diff(made), np.diff(target))[0, 1]) < 0.1
    np.testing.assert_allclose(*levels, rtol=0.05)
    np.testing.assert_allclose(*bands, rtol=0.03)


def step_across(sky, side):
    """The mean squared step across the edges of blocks of `side` pixels, over that between siblings."""
    pixel = np.arange(sky.size)
    near = hp.get_all_neighbours(hp.npix2nside(sky.size), pixel, nest=True)[::2]
    steps = (sky[near] - sky) ** 2
    return steps[near // side**2 != pixel // side**2].mean() / steps[near // 4 == pixel // 4].mean()


@pytest.mark.parametrize("side", [2, 4, 8, 32])
def test_no_coarser_grid_shows(steep, side):
    np.testing.assert_allclose(*(step_across(np.log(sky), side) for sky in steep), rtol=0.15)


def test_a_sky_of_sharp_peaks_keeps_its_count_of_maxima_and_minima():
    target = skewed(3072) + 2 * lognormal(16)
    near = hp.get_all_neighbours(16, np.arange(3072), nest=True)[::2]
    made, history = synthesize(target, ScatCov(nest=True, scales=2), 40, return_history=True)
    counts = [[(sky > sky[near]).all(0).sum(), (sky < sky[near]).all(0).sum()] for sky in (made, target)]
    assert history[-1] < 0.005 * history[0]
    np.testing.assert_allclose(*counts, rtol=0.07)


def test_a_template_gains_small_scales_in_proportion_to_its_brightness(steep):
    target = SkyMap(steep[0], nest=True)
    template = SkyMap(1e3 * steep[1], nest=True).degraded(8)
    made = synthesize(target, template=template, iterations=15)
    blocks = made.values.reshape(-1, 16)
    np.testing.assert_allclose(blocks.mean(axis=1), template.values)
    assert blocks.min() > 0 and np.corrcoef(np.log([blocks.std(axis=1), template.values]))[0, 1] > 0.93
    assert abs(step_across(np.log(made.values), 4) - 1) < 0.1
    scat = ScatCov(nest=True, scales=1)
    np.testing.assert_allclose(scat(np.log(made.values)).S2, scat(np.log(target.values)).S2, rtol=0.05)


def test_a_template_of_an_image_may_be_negative():
    target = np.cumsum(np.random.default_rng(0).normal(size=(48, 64)), axis=0)
    template = target[::-1].reshape(24, 2, 32, 2).mean(axis=(1, 3))
    made = synthesize(target, ScatCov("2d"), 5, template=template)
    np.testing.assert_allclose(made.reshape(24, 2, 32, 2).mean(axis=(1, 3)), template, atol=1e-9)


def test_several_targets_stand_for_their_mean():
    targets, scat = [lognormal(16), 2 * lognormal(16, seed=1)], ScatCov(nest=True, scales=2)
    made = synthesize(targets, scat, 40)
    np.testing.assert_allclose(scat(made).S2, scat(targets).mean().S2, rtol=0.035)
    np.testing.assert_allclose(made.mean(), np.mean(targets), rtol=0.01)


def test_channels_keep_their_correlations_and_polarisation_its_intensity():
    np.random.seed(0)
    power = np.r_[0, 0, np.arange(2, 48) ** -2.0]
    t, q, u = hp.reorder(hp.synfast([power, power, power / 2, 0.6 * power], 16, new=True), r2n=True)
    intensity = np.exp(t / t.std())
    target = {"T": intensity, "P": skyscat.Spin2(0.1 * q * intensity, 0.1 * u * intensity)}
    scat = ScatCov(nest=True, scales=3)
    made = synthesize(target, scat, 50)
    found, expected = (scat(sky).normalized().iso_mean() for sky in (made, target))
    for pair in ("T", "E"), ("T", "B"), ("E", "B"):
        np.testing.assert_allclose(found[pair].S2, expected[pair].S2, atol=0.03)
    assert np.corrcoef(np.log([made["T"], np.hypot(made["P"].q, made["P"].u)]))[0, 1] > 0.8
