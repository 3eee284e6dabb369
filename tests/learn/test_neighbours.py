"""Cells share their evidence as far as a sky's regions extend, and each has a novelty of its own."""

import copy
import functools
import itertools

import healpy as hp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from learn import populations
from learn.populations import APART, CLOSE, skies
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import skyscat
from skyscat import SkyClassifier, SkyMap
from skyscat.errors import InputError, TooLargeError
from skyscat.learn import neighbours
from skyscat.learn.alterations import with_seams
from skyscat.learn.neighbours import edge_neighbours, shared
from skyscat.pipeline import as_field
from skyscat.simulate.catalog import SkyClass
from skyscat.work import memory

DIRECTIONS = np.transpose(hp.pix2vec(32, np.arange(12288), nest=True))
EVEN = np.full(3, 1 / 3)


@functools.cache
def trained(classes):
    if classes == CLOSE:  # tolerance would make it cautious
        return SkyClassifier(cells=2, exact=True).fit(*skies(CLOSE, 20))
    return populations.trained(classes, 20, 2)


def stitched(classes, regions, seed):
    parts = [kind.sky(32, 7 + number, seed).values for number, kind in enumerate(classes)]
    return SkyMap(np.choose(regions, [(v - v.mean()) / v.std() for v in parts]), nest=True)


@functools.cache
def halves(classes, count):
    """Give skies cut in two by random great circles, and the second class's share of each cell."""
    regions = (np.random.default_rng(0).normal(size=(count, 3)) @ DIRECTIONS.T > 0).astype(int)
    maps = [stitched(classes, own, seed) for seed, own in enumerate(regions)]
    return maps, regions.reshape(count, 48, -1).mean(axis=2)


@pytest.mark.parametrize("cells", [1, 2, 4])
def test_edge_neighbours_have_two_corners_in_common(cells):
    numbers = np.arange(12 * cells**2)
    corners = hp.boundaries(cells, numbers, nest=True).transpose(0, 2, 1)
    common = (np.einsum("aix,bjx->abij", corners, corners) > 1 - 1e-9).sum(axis=(2, 3))
    assert_array_equal(np.sort(edge_neighbours(cells, numbers)), np.nonzero(common == 2)[1].reshape(-1, 4))


def test_beliefs_along_a_chain_are_those_of_a_sum_over_all_labellings(monkeypatch):
    monkeypatch.setattr(neighbours, "_PRIOR_CELLS", 1e12)
    monkeypatch.setattr(neighbours, "_ROUNDS", 100)
    likelihood, priors = np.random.default_rng(0).random((5, 3)), np.array([0.5, 0.3, 0.2])
    chain = np.array([[-1, 1], [0, 2], [1, 3], [2, 4], [3, -1]])
    layouts = neighbours._regions(likelihood, chain, priors)
    for persistence, layout in zip(neighbours._PERSISTENCES, layouts, strict=True):
        step, exact = persistence * np.eye(3) + (1 - persistence) * priors, np.zeros((5, 3))
        for labels in itertools.product(range(3), repeat=5):
            chance = priors[labels[0]] * step[labels[:-1], labels[1:]].prod()
            exact[range(5), labels] += chance * likelihood[range(5), labels].prod()
        found = layout.expected * likelihood
        assert_allclose(found / found.sum(axis=1, keepdims=True), exact / exact[0].sum(), atol=1e-8)


@given(st.integers(0, 999), st.sampled_from([0.1, 3, 3000]), st.floats(0.02, 1))
def test_any_evidence_on_any_cells_gives_probabilities_that_follow_the_classes_order(seed, size, share):
    random = np.random.default_rng(seed)
    numbers = np.sort(random.choice(192, int(192 * share), replace=False))
    evidence, links = size * random.normal(size=(len(numbers), 3)), edge_neighbours(4, numbers)
    separations = np.broadcast_to(size * (1 - np.eye(3)), (len(numbers), 3, 3))
    found, turned = (shared(e, links, EVEN, separations) for e in (evidence, evidence[:, ::-1]))
    assert_allclose(found.probabilities.sum(axis=1), 1)
    assert ((found.between >= 0) & (found.between <= 1 + 1e-9)).all()
    assert_allclose(turned.probabilities[:, ::-1], found.probabilities, atol=1e-9)


def test_cells_of_independent_classes_are_left_to_their_own_evidence():
    random = np.random.default_rng(0)
    evidence = 2 * (2 * np.eye(3)[random.integers(3, size=768)] + random.normal(size=(768, 3)))
    found = shared(
        evidence, edge_neighbours(8, np.arange(768)), EVEN, np.tile(8 * (1 - np.eye(3)), (768, 1, 1))
    )
    assert_allclose(found.probabilities, softmax(evidence, axis=1), atol=0.05)


def test_neighbours_make_stitched_skies_more_often_right_and_no_surer_than_that():
    model, (maps, second) = trained(CLOSE), halves(CLOSE, 20)
    alone = model.set_params(neighbours=False).classify(maps)
    together = model.set_params(neighbours=True).classify(maps)
    right = [np.where(v.probabilities[..., 1] > 0.5, second, 1 - second).mean() for v in (alone, together)]
    assert right[1] > right[0] + 0.05
    assert together.probabilities.max(axis=-1).mean() == pytest.approx(right[1], abs=0.08)
    assert not alone.between.any()


def test_the_held_out_score_is_that_of_a_cell_alone():
    model, (maps, labels) = trained(CLOSE), skies(CLOSE, 10, seed=1)
    alone = model.set_params(neighbours=False).score(maps, labels)
    assert alone == pytest.approx(model.held_out_.accuracy, abs=0.04)
    assert model.set_params(neighbours=True).score(maps, labels) > 0.97 > model.held_out_.accuracy


def test_a_cell_on_a_border_is_between_two_classes_and_not_unlike_all():
    maps, second = halves(APART, 10)
    verdict, is_cut, is_whole = trained(APART).classify(maps), abs(second - 0.5) < 0.25, second % 1 == 0
    assert (verdict.between[is_cut] > 0.5).mean() > 0.6
    assert (verdict.between[is_whole] > 0.5).mean() < 0.1
    assert verdict.unlike[is_cut].mean() < 0.15
    assert "a border between two classes crosses" in verdict.summaries()[0]


def test_borders_are_not_read_as_an_instrument_or_a_distance():
    verdict = trained(APART).classify(halves(APART, 10)[0])
    assert np.mean([bool(words) for words in verdict.instruments]) <= 0.2


@pytest.mark.parametrize("order", [1, -1])
def test_a_patch_of_four_cells_is_found(order):
    maps = [stitched(APART[::order], (np.arange(12288) // 1024 == face) * 1, face) for face in range(12)]
    is_patch = trained(APART).classify(maps).labels == APART[::order][1].label
    expected = np.eye(12, dtype=bool).repeat(4, axis=1)
    assert is_patch[expected].mean() > 0.8
    assert is_patch[~expected].mean() < 0.05


def test_a_sky_between_two_classes_is_not_taken_for_borders():
    verdict = trained(APART).classify(skies((SkyClass(2.5, 1.0),), 8)[0])
    assert (~verdict.unlike & (verdict.probabilities.max(axis=-1) > 0.9)).mean() < 0.03


def test_each_cell_of_a_flagged_sky_has_its_own_novelty_and_cause(tmp_path):
    sky = SkyClass(2.0, 1.0, gaussian=True).sky(32, 1, 0)
    values = sky.values.copy()
    values[7 * 256 + 60] += 40 * values.std()
    model = trained(APART)
    verdict = model.classify(sky.with_values(values), mask=sky.with_values(np.arange(12288) // 256 != 0))
    assert verdict.unlike[1:].all()
    assert len(np.unique(verdict.novelty[1:])) == 47
    assert np.nanargmax(verdict.novelty) == 7
    assert verdict.oddest[7].startswith(("sparsity", "S3", "S4", "texture"))
    assert abs(verdict.departure[7]) > 5
    assert (verdict.oddest[0], set(verdict.oddest[1:]) - set(model.feature_names_)) == ("", set())
    verdict.save(tmp_path / "cells.csv")
    rows = np.genfromtxt(tmp_path / "cells.csv", delimiter=",", names=True)
    assert_allclose(rows["departure"], verdict.departure, atol=0.051)


def test_a_small_region_departs_by_the_deviations_of_as_few_cells():
    model, (maps, _) = trained(APART), skies(APART[:1], 1, seed=3)
    sampler, novelty = model.sampler_, model.novelty_
    field = maps[0].to_field()
    samples = sampler.samples(field, sampler.sky_of(field))
    samples = samples._replace(features=samples.features[:, model.columns_])
    regions = (np.arange(48) < 3).astype(int)
    _, departures = novelty._of_regions(regions, np.zeros(48, bool), samples, np.zeros(48))
    assert np.sqrt(np.nanmean(departures[0] ** 2)) < 1.5  # in those of a whole sky's mean, 2.1


def test_a_wrong_choice_of_neighbours_is_refused_before_training():
    with pytest.raises(InputError, match="neighbours"):
        SkyClassifier(cells=2, neighbours="no").fit(*skies(APART, 2))


def test_a_saved_model_keeps_its_seams_and_its_choice(tmp_path):
    maps, _ = halves(APART, 2)
    for choice in (False, True):
        model = copy.copy(trained(APART)).set_params(neighbours=choice)
        model.save(tmp_path / "model.nc", overwrite=True)
        assert_allclose(skyscat.load(tmp_path / "model.nc").predict_proba(maps), model.predict_proba(maps))


def test_seams_keep_a_patch_s_pixels_and_sign():
    pixels = hp.query_disc(256, hp.ang2vec(10, 30, lonlat=True), 0.2, nest=True)
    values = np.random.default_rng(0).lognormal(size=len(pixels))
    field = as_field(SkyMap(values, pixels=pixels, nside=256, nest=True), "healpix")
    seamed, has_edge = with_seams(field, 16, np.random.default_rng(0))
    (new,) = seamed.scalar.components
    assert (new > 0).all()
    assert 0.3 < (new != values).mean() < 0.7
    is_split = [len(set((new != values)[pixels // 256 == cell])) == 2 for cell in np.unique(pixels // 256)]
    assert_array_equal(has_edge, is_split)


def test_a_fit_whose_covariances_would_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 10**8)
    maps = [skyscat.simulate.lognormal_bins(16, 8, seed=seed) for seed in range(4)]
    with pytest.raises(TooLargeError, match="fewer channels"):
        SkyClassifier().fit(maps, [0, 1, 0, 1])
