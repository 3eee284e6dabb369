"""The regions of one sky, found without simulations."""

import csv

import healpy as hp
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from sklearn.metrics import adjusted_rand_score

import skyscat
from skyscat import InputError, SkyMap, segment
from skyscat.cli import main
from skyscat.report.words import traits
from skyscat.simulate import gaussian_sky, lognormal_sky, polarised_sky
from skyscat.sphere import healpix, resampling

NSIDE = 64
PIXELS = healpix.vectors(NSIDE, np.arange(12 * NSIDE**2))
CELLS = healpix.vectors(4, np.arange(192))
CENTRES = Rotation.from_rotvec([0.4, 0.9, 0.2]).apply([[1, 0, 0], [-0.5, 0.87, 0], [-0.5, -0.87, 0]])


def thirds(directions):
    return (directions @ CENTRES.T).argmax(axis=1)


def stitched(truth, slopes):
    skies = [lognormal_sky(NSIDE, slope=s, contrast=0.5, seed=seed).values for seed, s in enumerate(slopes)]
    return SkyMap(np.choose(truth, skies), nest=True, frame="galactic")


@pytest.fixture(scope="module")
def sky():
    return stitched(thirds(PIXELS), (1, 2, 3))


@pytest.fixture(scope="module")
def found(sky):
    return segment(sky)


def test_three_kinds_are_found(found):
    assert found.count == 3
    assert adjusted_rand_score(thirds(CELLS), found.labels) > 0.8
    assert (np.diff(found.shares) <= 0).all()
    np.testing.assert_allclose(found.probabilities.sum(axis=1), 1)
    np.testing.assert_array_equal(found.labels[found.examples], found.classes)
    is_crossed = np.ptp(thirds(PIXELS).reshape(192, -1), axis=1) > 0
    assert found.between[is_crossed].mean() > 3 * found.between[~is_crossed].mean()


def test_a_region_is_described_by_what_was_changed(found):
    flattest, steepest = found.labels[healpix.containing(4, CENTRES[[0, 2]])]
    assert any("steepness of the power spectrum (slope) is low" in text for text in traits(found, flattest))
    assert any("steepness of the power spectrum (slope) is high" in text for text in traits(found, steepest))


def test_the_result_repeats_in_any_unit(sky, found):
    np.testing.assert_array_equal(segment(sky).probabilities, found.probabilities)
    np.testing.assert_array_equal(segment(sky.with_values(1e6 * sky.values - 5)).labels, found.labels)
    np.testing.assert_array_equal(segment(sky.values.astype(float) + 1e9, nest=True).labels, found.labels)


def test_a_turned_sky_has_the_turned_regions(sky):
    turn = Rotation.from_rotvec([1, -0.3, 0.6]).as_matrix()
    turned = segment(sky.with_values(resampling.rotated(sky.values, None, NSIDE, turn)[0]))
    assert turned.count == 3
    assert adjusted_rand_score(thirds(CELLS @ turn), turned.labels) > 0.75


@pytest.mark.parametrize("latitude", [15, 30, 42])
def test_bands_of_latitude_survive_the_correction_for_the_grid(latitude):
    edge = np.sin(np.radians(latitude))  # the last is that of the grid's polar caps
    bands = segment(stitched((abs(PIXELS[:, 2]) > edge).astype(int), (1.5, 2.5)))
    is_clear = abs(abs(CELLS[:, 2]) - edge) > 0.1
    assert bands.count == 2
    assert adjusted_rand_score(abs(CELLS[is_clear, 2]) > edge, bands.labels[is_clear]) > 0.9


def test_forced_regions_of_a_uniform_sky_do_not_follow_the_grid():
    is_polar, agreements = abs(CELLS[:, 2]) > 0.6, []
    for seed in range(3):
        forced = segment(gaussian_sky(2 * NSIDE, slope=2, seed=seed), count=2, nside=NSIDE)
        assert forced.count == 2
        agreements.append(adjusted_rand_score(is_polar, forced.labels))
    assert np.mean(agreements) < 0.1


@pytest.mark.parametrize("cells", [2, 4])
def test_uniform_skies_have_one_region_under_any_mask(cells):
    random, counts = np.random.default_rng(0), []
    for mask in (None, abs(PIXELS[:, 2]) > 0.34, (PIXELS[:, 0] + 0.6).clip(0)):
        steep = lognormal_sky(NSIDE, slope=3.3, contrast=2, seed=random).values
        sparse = random.poisson(lognormal_sky(NSIDE, slope=2, contrast=0.7, seed=random).values)
        for values in (steep, sparse, random.normal(size=len(steep))):
            counts.append(segment(values, mask, cells, nest=True, keep_zeros=True).count)
    assert counts == [1] * 9


def test_noise_in_the_faint_parts_of_a_uniform_sky_makes_no_region():
    random = np.random.default_rng(0)
    skies = [lognormal_sky(NSIDE, slope=3, contrast=1.5, seed=random).values for _ in range(4)]
    assert [segment(random.normal(values, 0.15), nest=True).count for values in skies] == [1] * 4


def test_a_bright_band_of_another_kind_is_not_taken_for_noise():
    is_band = abs(PIXELS[:, 2]) < 0.3
    found = segment(stitched(is_band.astype(int), (1.5, 2.5)).values * np.where(is_band, 5, 1), nest=True)
    is_clear = abs(abs(CELLS[:, 2]) - 0.3) > 0.1
    assert adjusted_rand_score(abs(CELLS[is_clear, 2]) < 0.3, found.labels[is_clear]) > 0.9


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_count_can_be_forced(sky, count):
    assert np.unique(segment(sky, count=count).labels.data).tolist() == list(range(count))


def test_a_partial_sky_equals_a_masked_one_whatever_is_hidden(sky):
    is_seen = PIXELS @ CENTRES[1] < 0.3
    masked = segment(sky.with_values(np.where(is_seen, sky.values, 1e9)), is_seen, nest=True)
    partial = segment(SkyMap(sky.values[is_seen], nest=True, pixels=np.flatnonzero(is_seen), nside=NSIDE))
    np.testing.assert_array_equal(masked.labels.mask, is_seen.reshape(192, -1).mean(axis=1) < 0.5)
    np.testing.assert_array_equal(partial.labels.filled(), masked.labels.filled())
    assert adjusted_rand_score(thirds(CELLS)[masked.seen], masked.labels.compressed()) > 0.8


def test_regions_can_differ_in_polarisation_alone():
    first, second = (polarised_sky(NSIDE, b_over_e=r, gaussian=True, seed=0) for r in (0.1, 1))
    is_first = PIXELS @ CENTRES[0] > 0
    q, u = (np.where(is_first, *(getattr(s["P"], name).values for s in (first, second))) for name in "qu")
    halves = segment({"T": first["T"], "P": skyscat.Spin2(q, u)}, nest=True)
    assert adjusted_rand_score(CELLS @ CENTRES[0] > 0, halves.labels) > 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cells": 1}, "12 of its cells have enough sky"),
        ({"cells": None}, "`cells=` must be a whole number"),
        ({"count": 0}, "`count=` must be a whole number"),
        ({"count": 30, "cells": 2}, "too few cells for 30 regions"),
        ({"mask": PIXELS[:, 2] > 0.95}, "raise `cells=`"),
        ({"mask": np.repeat(np.arange(192) % 4 == 0, 256)}, "touch each other"),
        ({"descriptor": skyscat.ScatCov("2d")}, "only HEALPix maps"),
    ],
)
def test_refusals(sky, options, message):
    with pytest.raises(InputError, match=message):
        segment(sky, nest=True, **options)


def test_the_command_writes_the_same_regions(sky, found, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sky.save("<b>.fits")
    assert main(["segment", "<b>.fits", "-o", "r.fits", "--report", "r.html", "--plot", "r.png"]) == 0
    assert "3 regions" in capsys.readouterr().out
    np.testing.assert_array_equal(hp.read_map("r.fits", nest=True), found.labels)
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "<b>" not in page
    assert page.count("<h3>Region") == page.count('<img alt="region') == 3
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")

    assert main(["segment", "<b>.fits", "-o", "r.csv", "--galactic-cut", "15", "--count", "2"]) == 0
    with open("r.csv", encoding="utf-8") as file:
        assert {row["label"] for row in csv.DictReader(file)} == {"0", "1", "UNSEEN"}


def test_real_skies(data):
    dust = segment(data / "sky" / "planck_ebv_nside256_ring.fits.gz")
    directions = hp.Rotator(coord="GC").mat @ hp.ang2vec(np.array([0, 0, 0]), [0, 90, -90], lonlat=True).T
    centre, north, south = dust.labels[healpix.containing(4, directions.T)]
    assert north == south != centre
    smica, mask = (data / "sky" / f"planck_{name}_nside128.fits" for name in ("smica", "common_mask"))
    assert segment(smica, mask).count == 1
