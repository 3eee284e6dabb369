import shutil
import subprocess
import sys
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
from fields import gaussian_skies

from skyscat import InputError, ScatCov, SkyMap, Spin2, read_map, separate
from skyscat.cli import main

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
    np.testing.assert_allclose(power(signal, faint), power(truth, faint), rtol=0.15)
    np.testing.assert_allclose(power(signal, bright), power(truth, bright), rtol=0.05)
    removed = truth + noise - signal
    np.testing.assert_allclose(power(removed), power(noise), rtol=0.1)
    assert abs(SCAT(removed, signal).normalized().iso_mean().S2).max() < 0.05


def test_half_missions_of_uneven_depth_need_no_realisations_and_masked_values_are_not_read():
    truth, mask = dust(), abs(HEIGHT) > 0.2
    halves = truth + white((2, 12288), 0.06) * (1 + 0.5 * HEIGHT)
    options = {"mask": mask, "descriptor": SCAT, "iterations": 3, "regions": 1}
    signal = separate(halves, **options)
    assert (np.isnan(signal) == ~mask).all()
    for half in HEIGHT > 0.2, HEIGHT < -0.2:
        np.testing.assert_allclose(power(signal, half), power(truth, half), rtol=0.15)
    np.testing.assert_array_equal(separate(np.where(mask, halves, 1e9), **options), signal)


def test_a_tracer_brings_the_pixels_closer():
    truth, (noise, *others) = dust(16), white((9, 3072), 0.2)
    tracer = 1e20 * (truth + 0.2 * dust(16, seed=1))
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
        np.testing.assert_allclose(found[channel].S2, expected[channel].S2, rtol=0.2)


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
    command = "separate data.fits --noise n0.fits n1.fits n2.fits --scales 2 --regions 2 --iterations 3 -o"
    assert main([*command.split(), "alone.fits"]) == 0
    signal = read_map("alone.fits")
    assert signal.unit == "K"
    np.testing.assert_allclose(np.std(truth + noise - signal.values), 0.1, rtol=0.1)
    if launcher := shutil.which("mpiexec", path=Path(sys.executable).parent):
        ranks = [launcher, "-n", "2", sys.executable, "-m", "skyscat"]
        subprocess.run([*ranks, *command.split(), "shared.fits"], check=True, timeout=300)
        np.testing.assert_allclose(read_map("shared.fits").values, signal.values, atol=1e-4)
