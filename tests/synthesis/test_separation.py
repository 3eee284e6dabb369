import shutil
import subprocess
import sys
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
from fields import gaussian_skies
from scipy.ndimage import gaussian_filter1d

from skyscat import InputError, ScatCov, SkyMap, Spin2, read_map, separate
from skyscat.cli import main
from skyscat.errors import Remark
from skyscat.pipeline import as_field
from skyscat.synthesis.bases import Fourier, Harmonics
from skyscat.synthesis.contaminant import shared_pattern, without_sources
from skyscat.synthesis.maps import Maps
from skyscat.synthesis.wiener import first_guess

SCAT = ScatCov(nest=True, scales=2)
HEIGHT = hp.pix2vec(32, np.arange(12288), nest=True)[2]


def dust(nside=32, seed=0):
    """A lognormal sky that is twenty times brighter at the equator than at the poles."""
    sky = gaussian_skies(nside, 1, slope=2.5, seed=seed)[0]
    height = hp.pix2vec(nside, np.arange(sky.size), nest=True)[2]
    return np.exp(0.4 * sky / sky.std() - 3 * height**2)


def white(shape, deviation, seed=0):
    return np.random.default_rng(seed).normal(0, deviation, shape)


def power(field, mask=None):
    return SCAT(field, mask=mask).S2.mean(axis=-1)


def test_faint_and_bright_regions_each_get_their_own_power():
    truth, (noise, *others) = dust(), white((9, 12288), 0.04)
    signal = separate(truth + noise, others, descriptor=SCAT, iterations=10)
    faint, bright = abs(HEIGHT) > 0.6, abs(HEIGHT) < 0.3
    assert power(truth + noise, faint)[0] > 3 * power(truth, faint)[0]
    np.testing.assert_allclose(power(signal, faint), power(truth, faint), rtol=0.12)
    np.testing.assert_allclose(power(signal, bright), power(truth, bright), rtol=0.03)
    removed = truth + noise - signal
    np.testing.assert_allclose(power(removed), power(noise), rtol=0.1)
    assert abs(SCAT(removed, signal).normalized().iso_mean().S2).max() < 0.03


def test_the_power_that_noise_hides_depends_little_on_its_realisation():
    truth, faint = dust(16), abs(hp.pix2vec(16, np.arange(3072), nest=True)[2]) > 0.6
    powers = []
    for seed in range(12):
        noise, draw, *others = white((10, 3072), 0.3, seed)
        data, others = (Maps.of(as_field(x, SCAT.geometry, nest=True)) for x in (truth + noise, others))
        (removed,) = first_guess(data, others, draw[None], None).contaminant
        powers.append(power(truth + noise - removed, faint)[0])
    assert np.std(np.log(powers)) < 0.4


def test_half_missions_of_uneven_depth_need_no_realisations_and_masked_values_are_not_read():
    truth, mask = dust(), abs(HEIGHT) > 0.2
    halves = truth + white((2, 12288), 0.06) * (1 + 0.5 * HEIGHT)
    options = {"mask": mask, "descriptor": SCAT, "iterations": 3, "regions": 1}
    signal = separate(halves, **options)
    assert (np.isnan(signal) == ~mask).all()
    for half in HEIGHT > 0.2, HEIGHT < -0.2:
        np.testing.assert_allclose(power(signal, half), power(truth, half), rtol=0.1)
    np.testing.assert_array_equal(separate(np.where(mask, halves, 1e9), **options), signal)


def test_a_tracer_brings_the_pixels_closer():
    truth, (noise, *others) = dust(), white((9, 12288), 0.2)
    tracer = 1e20 * (truth + 0.2 * dust(seed=1))
    alone, guided = (
        separate(truth + noise, others, tracer=t, descriptor=SCAT, iterations=2) for t in (None, tracer)
    )
    assert np.std(guided - truth) < 0.5 * np.std(alone - truth)


def test_noise_leaves_the_b_modes():
    np.random.seed(0)
    spectrum = np.r_[0, 0, np.arange(2, 48) ** -2.0]
    truth = hp.reorder(hp.synfast([spectrum, spectrum, spectrum / 4, 0 * spectrum], 16, new=True), r2n=True)[
        1:
    ]
    noise, *others = white((9, 2, 3072), 0.3)
    signal = separate(Spin2(*truth + noise), [Spin2(*one) for one in others], descriptor=SCAT, iterations=8)
    found, noisy, expected = (
        SCAT(field).iso_mean() for field in (signal, Spin2(*truth + noise), Spin2(*truth))
    )
    assert noisy["B"].S2[0] > 2 * expected["B"].S2[0]
    for channel in "EB":
        np.testing.assert_allclose(found[channel].S2, expected[channel].S2, rtol=0.1)


def test_a_bright_polarised_plane_leaves_no_stripes_at_the_poles_and_hidden_scales_are_named():
    np.random.seed(0)
    spectrum = np.r_[0, 0, np.arange(2, 48) ** -2.5]
    smooth = hp.synfast([spectrum, spectrum, spectrum / 2, 0 * spectrum], 16, new=True)[1:]
    height = hp.pix2vec(16, np.arange(3072))[2]
    truth = smooth + white((2, 3072), 100, seed=1) * (abs(height) < 0.05)
    noise, *others = hp.reorder(white((18, 3072), 0.5), r2n=True).reshape(9, 2, -1)
    data = Spin2(*hp.reorder(truth, r2n=True) + noise)
    with pytest.warns(Remark, match=r"do not constrain the signal at l = \d+ to 48"):
        signal = separate(data, [Spin2(*one) for one in others], descriptor=SCAT, iterations=1)
    caps = np.sin(np.pi / 2 * ((abs(height) - 0.7) / 0.2).clip(0, 1)) ** 2
    found, expected = (
        hp.anafast([0 * caps, *qu * caps])[1:3, 40:].mean()
        for qu in (hp.reorder([signal.q, signal.u], n2r=True), truth)
    )
    assert found < 1.5 * expected


@pytest.mark.parametrize("width", [0, 0.7])
def test_glitches_of_any_height_and_a_shared_pattern_leave_a_series(width):
    random = np.random.default_rng(0)
    truth = gaussian_filter1d(random.normal(0, 10, 4096), 8)
    glitches = (random.random((9, 4096)) < 0.005) * random.uniform(20, 100, (9, 4096))
    pattern = 2 * np.sin(np.arange(4096) / 10)
    noise, *others = gaussian_filter1d(glitches, width + 1e-3) + pattern + random.normal(0, 0.3, (9, 4096))
    error = separate(truth + noise, others, descriptor=ScatCov("1d", scales=2), iterations=1) - truth
    assert error.std() < 0.2 * noise.std()  # a filter alone would smear the glitches
    assert abs(error @ pattern) < 0.05 * pattern @ pattern


def test_a_mean_that_is_only_chance_is_not_taken_for_a_pattern():
    pattern, _ = shared_pattern(Maps.full(Fourier((64, 64), (0,)), white((3, 1, 64, 64), 1)))
    assert pattern.var() < 0.1 / 3


def test_each_signal_depends_on_its_index_alone():
    truth, (noise, *others) = dust(8), white((9, 768), 0.05)
    north = hp.pix2vec(8, np.arange(768), nest=True)[2] > 0
    options = {"descriptor": ScatCov(nest=True, scales=1), "iterations": 1, "regions": [north, ~north]}
    signals = separate(truth + noise, others, count=2, **options)
    np.testing.assert_array_equal(separate(truth + noise, others, **options), signals[0])


def test_the_mean_is_nowhere_noisier_than_the_data_and_the_scatter_is_its_error():
    truth, (noise, *others) = dust(16), white((9, 3072), 0.05)
    signals = separate(truth + noise, others, count=4, descriptor=SCAT, iterations=3)
    error, scatter = signals.mean(axis=0) - truth, signals.std(axis=0)
    for pixels in np.split(truth.argsort(), 6):
        assert np.linalg.norm(error[pixels]) < np.linalg.norm(noise[pixels])
        assert 1 / 1.4 < np.linalg.norm(error[pixels]) / np.linalg.norm(scatter[pixels]) < 1.4


def test_the_clumps_of_a_bright_plane_are_not_taken_for_sources():
    random = np.random.default_rng(0)
    truth = dust() * np.exp(random.normal(0, 0.8, 12288) * (abs(HEIGHT) < 0.1))
    sources = (random.random((9, 1, 12288)) < 0.02) * (1 + random.pareto(1.5, (9, 1, 12288)))
    basis, plane = Harmonics((12288,), (0,)), abs(HEIGHT) < 0.1
    cleaned, _ = without_sources(Maps.full(basis, truth + sources[:1]), Maps.full(basis, sources[1:]))
    error, given = cleaned.values[0, 0] - truth, sources[0, 0]
    assert error[plane].std() < given[plane].std()
    assert error[abs(HEIGHT) > 0.5].std() < 0.1 * given.std()


def test_an_image_loses_a_skewed_contaminant_and_its_mean():
    scat, random = ScatCov("2d", scales=2), np.random.default_rng(0)
    truth = np.cumsum(np.cumsum(random.normal(size=(64, 64)), axis=0), axis=1) / 4
    noise, *others = random.exponential(size=(9, 64, 64))
    signal = separate(truth + noise, others, descriptor=scat, iterations=5, regions=1)
    np.testing.assert_allclose(scat(signal).iso_mean().S2, scat(truth).iso_mean().S2, rtol=0.2)
    assert abs(signal.mean() - truth.mean()) < 0.05


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (white(768, 1), {}, "realisations"),
        (white((3, 768), 1), {}, "two half-mission"),
        (white((1, 768), 1).repeat(2, axis=0), {"noise": white((2, 768), 1)}, "the same"),
        (white(768, 1), {"noise": np.ones((2, 768))}, "constant"),
        (white(768, 1), {"noise": white((2, 192), 1)}, "same resolution"),
        (white(768, 1), {"noise": [np.r_[np.nan, white(767, 1)]]}, "missing"),
        (white((2, 768), 1), {"tracer": white(192, 1)}, "tracer"),
        (white((2, 768), 1), {"regions": 0}, "regions"),
    ],
)
def test_bad_requests(data, options, cause):
    with pytest.raises(InputError, match=cause):
        separate(data, descriptor=SCAT, **options)


def test_the_command_converts_units_and_ranks_agree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth, (noise, *others) = dust(16), white((4, 3072), 0.1)
    SkyMap(truth + noise, nest=True, unit="K").save("data.fits")
    for index, one in enumerate(others):
        SkyMap(1e3 * one, nest=True, unit="mK").save(f"n{index}.fits")
    command = (
        "separate data.fits --noise n0.fits n1.fits n2.fits --scales 2 --regions 2 --iterations 3 -n 3 -o"
    )
    assert main([*command.split(), "alone.fits"]) == 0
    signal, other, odd = (read_map("alone.fits", field=index) for index in range(3))
    mean, scatter = read_map("alone_mean.fits"), read_map("alone_scatter.fits")
    assert signal.unit == scatter.unit == "K"
    np.testing.assert_allclose(mean.values, (signal.values + other.values) / 2, atol=1e-6)
    squares = [(one.values - mean.values) ** 2 for one in (signal, other, odd)]
    np.testing.assert_allclose(scatter.values, np.mean(squares, axis=0) ** 0.5, atol=1e-6)
    np.testing.assert_allclose(np.std(truth + noise - signal.values), 0.1, rtol=0.07)
    if launcher := shutil.which("mpiexec", path=Path(sys.executable).parent):
        ranks = [launcher, "-n", "2", sys.executable, "-m", "skyscat"]
        subprocess.run([*ranks, *command.split(), "shared.fits"], check=True, timeout=300)
        np.testing.assert_allclose(read_map("shared.fits", field=1).values, other.values, atol=1e-4)
