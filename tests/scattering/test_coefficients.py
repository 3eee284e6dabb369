import subprocess
import sys

import healpy as hp
import numpy as np
import pytest
from fields import SHAPES, assert_identical, gappy, skewed

import skyscat
from skyscat import Coefficients, InputError, ScatCov


@pytest.fixture(scope="module")
def c():
    return ScatCov(nest=True, orientations=3, scales=3)(skewed(3072))


def test_shapes_and_labels(c):
    assert (c.S0.shape, c.S1.shape, c.S3.shape, c.S4.shape) == ((2,), (3, 3), (6, 3, 3), (10, 3, 3, 3))
    assert c.S3P is None and c.S2.dtype == np.float64 and c.S4.dtype == np.complex128
    assert c.pairs.tolist() == [[0, 0], [1, 0], [1, 1], [2, 0], [2, 1], [2, 2]]
    assert c.triples[:4].tolist() == [[0, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1]]
    np.testing.assert_allclose(c.wavelengths, 360 / np.sqrt(c.multipoles * (c.multipoles + 1)))
    assert "nside 16" in repr(c) and "triple: 10" in repr(c)


def test_isotropic_mean_is_over_all_orientations(c):
    expected = np.mean([[c.S3[:, l, (l + d) % 3] for d in range(3)] for l in range(3)], axis=0).T
    np.testing.assert_allclose(c.iso_mean().S3, expected)
    np.testing.assert_allclose(c.iso_mean(repeat=True).iso_mean().S4, c.iso_mean().S4)
    np.testing.assert_allclose(c.fft_ang().iso_mean().S4, c.iso_mean().S4)


def test_harmonics_are_a_fourier_transform(c):
    first = np.fft.fft(c.S2, axis=1)[:, 1]
    np.testing.assert_allclose(c.fft_ang().S2, np.c_[c.S2.mean(axis=1), first.real, -first.imag], atol=1e-15)
    np.testing.assert_allclose(c.amplitudes().S2[:, 1], abs(first))


def test_normalisation(c):
    own = c.normalized()
    np.testing.assert_allclose(own.S2, 1)
    np.testing.assert_allclose(own.S3[3, 1, 2], c.S3[3, 1, 2] / np.sqrt(c.S2[0, 1] * c.S2[2, 2]))
    np.testing.assert_allclose(own.S4[2, 0, 1, 2], c.S4[2, 0, 1, 2] / np.sqrt(c.S2[1, 0] * c.S2[0, 1]))
    brighter = ScatCov(nest=True, orientations=3, scales=3)(2 * skewed(3072)).normalized(c)
    np.testing.assert_allclose(brighter.S1, 2 * own.S1)
    np.testing.assert_allclose(brighter.S4, 4 * own.S4)
    with pytest.raises(InputError, match="before compressing"):
        c.iso_mean().normalized()


def test_arithmetic(c):
    result = abs(-((2 * c + c / 4 - 1) ** 2) / c) + np.float64(3) * c
    np.testing.assert_allclose(result.S4, abs((2.25 * c.S4 - 1) ** 2 / c.S4) + 3 * c.S4)
    with pytest.raises(InputError, match="orientations"):
        c + ScatCov(nest=True, scales=3)(skewed(3072))
    with pytest.raises(InputError, match="compression"):
        c - c.iso_mean()


@pytest.mark.parametrize(
    "change", [lambda c: c, Coefficients.iso_mean, Coefficients.fft_ang, Coefficients.amplitudes]
)
def test_every_flattened_entry_has_its_own_name(c, change):
    assert len(set(change(c).feature_names())) == len(change(c).flatten())


def test_names_match_entries(c):
    entries = dict(zip(c.feature_names(), c.flatten(), strict=True))
    assert entries["S4[j3=1,j2=1,j1=0,l2=0,l1=1,l3=2].im"] == c.S4[2, 0, 1, 2].imag
    assert entries["S1[j=2,l=1]"] == c.S1[2, 1]


def test_batches_stack_index_and_average():
    batch = ScatCov(nest=True)(skewed((3, 3072)), jackknife=1)
    joined = Coefficients.stack(list(batch), ["a", "b", "c"])
    assert_identical(joined, batch)
    assert_identical(joined.errors[1], batch[1].errors)
    assert joined[1:].names == ("b", "c")
    np.testing.assert_allclose(batch.mean().S3, batch.S3.mean(axis=0))


def test_a_coefficient_of_the_cells_as_a_map(tmp_path):
    x = np.random.default_rng(0).standard_normal(12 * 32**2)
    x[17 * 256 : 18 * 256] *= 10
    c = ScatCov(nest=True)(x, cells=2)
    assert c.S2.shape == (48, 3, 4)
    c.to_map("S2", 0, 1).save(tmp_path / "power.fits")
    assert hp.read_map(tmp_path / "power.fits", nest=True).argmax() == 17


RESULTS = {
    "plain": lambda: ScatCov(nest=True)(skewed(768)),
    "cross": lambda: ScatCov(nest=True)(*skewed((2, 2, 768)), mask=gappy((768,))).normalized().fft_ang(),
    "cells": lambda: ScatCov(nest=True)(skewed((2, 1, 3072)), cells=2).iso_mean(),
    "errors": lambda: ScatCov(nest=True)(skewed(12 * 32**2), jackknife=True),
    "image": lambda: ScatCov("2d")(skewed(SHAPES["2d"])).amplitudes(2),
    "series": lambda: ScatCov("1d")(skewed((3, 700)), jackknife=True).iso_mean(),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_saving_and_loading(kind, tmp_path):
    c = RESULTS[kind]()
    c.save(tmp_path / "c.nc")
    loaded = skyscat.load(tmp_path / "c.nc")
    assert_identical(loaded, c)
    assert (loaded.settings, loaded.compression, loaded.normalization) == (
        c.settings,
        c.compression,
        c.normalization,
    )
    if c.errors:
        assert_identical(loaded.errors, c.errors)
    with pytest.raises(InputError, match="exists"):
        c.save(tmp_path / "c.nc")


def test_xarray_opens_the_file_without_skyscat(c, tmp_path):
    c.save(tmp_path / "c.nc")
    program = "import sys, xarray; print(xarray.open_dataset(sys.argv[1]).S3_imag.sel(l2=1, l3=2)[3].item())"
    printed = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "c.nc"], capture_output=True, check=True
    )
    assert float(printed.stdout) == c.S3[3, 1, 2].imag


@pytest.mark.parametrize("kind", RESULTS)
def test_plots(kind, tmp_path):
    c = RESULTS[kind]()
    figure = c.plot(tmp_path / "c.png")
    titles = [axes.get_title().split()[0] for axes in figure.axes]
    assert titles[-2:] == ["S3", "S4"] and (c.S3P is not None or titles[:2] == ["power:", "sparsity:"])
    assert bool(figure.axes[0].containers) == (c.errors is not None)
