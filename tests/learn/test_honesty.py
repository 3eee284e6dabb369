"""Scores, probabilities and flags must mean what they say."""

import functools

import numpy as np
import pytest
from learn.populations import APART, CLOSE, ONE, observed_through, skies, trained

from skyscat import LDA, InputError, ScatCov, SkyClassifier, disc_mask, galactic_cut
from skyscat.simulate.catalog import SkyClass
from skyscat.sphere import healpix

COIN = np.random.default_rng(0).permutation(80) % 2


def assert_chance(model):
    """Allow three deviations, where the interval spans two."""
    scores = model.held_out_
    assert abs(scores.accuracy - 0.5) < 1.5 * np.ptp(scores.interval) / 2


@functools.cache
def two_masks():
    random = np.random.default_rng(0)
    discs = [(random.uniform(0, 360), random.uniform(-70, 70), 3.0) for _ in range(150)]
    return galactic_cut(32, 25, frame="galactic"), disc_mask(32, discs)


@pytest.mark.parametrize("cells", [None, 2])
def test_shuffled_labels_score_at_chance_and_claim_little(cells):
    model = SkyClassifier(cells=cells).fit(skies(APART, 40)[0], COIN)
    assert_chance(model)
    assert model.held_out_.groups == 80
    assert model.predict_proba(skies(APART, 5, seed=1)[0]).max(axis=-1).mean() < 0.65


@pytest.mark.parametrize("cells", [None, 2])
@pytest.mark.parametrize("given_as", ["masks", "missing pixels"])
def test_one_population_through_two_masks_scores_at_chance(cells, given_as):
    maps, pair = skies(ONE, 80)[0], two_masks()
    masks = [pair[side] for side in COIN]
    if given_as == "missing pixels":
        pairs, masks = zip(maps, masks, strict=True), None
        maps = [sky.with_values(np.where(mask.values > 0, sky.values, np.nan)) for sky, mask in pairs]
    model = SkyClassifier(cells=cells).fit(maps, COIN, masks=masks)
    assert model.evened_
    assert_chance(model)


def test_those_masks_would_tell_the_classes_if_they_were_not_evened():
    pair = two_masks()
    features = ScatCov().fit_transform(skies(ONE, 80)[0], mask=[pair[side] for side in COIN])
    assert LDA().fit(features, COIN, np.arange(80)).held_out_.interval[0] > 0.6


def test_classes_that_share_no_sky_are_refused():
    maps, labels = skies(APART, 4)
    north = healpix.vectors(32, np.arange(12288))[:, 2] > 0
    with pytest.raises(InputError, match="masks alone would tell"):
        SkyClassifier(nest=True).fit(maps, labels, masks=[north] * 4 + [~north] * 4)


def test_the_maps_of_a_group_are_held_out_together():
    random, groups = np.random.default_rng(0), np.arange(20).repeat(4)
    originals = skies(ONE, 80)[0]
    maps = [originals[g].with_values(originals[g].values + random.normal(0, 1e-3, 12288)) for g in groups]
    assert SkyClassifier().fit(maps, groups % 2).held_out_.accuracy > 0.9
    assert_chance(SkyClassifier().fit(maps, groups % 2, groups=groups))


def test_copies_of_a_map_are_held_out_together_unasked():
    model = SkyClassifier().fit(skies(ONE, 80)[0][:20] * 4, np.arange(80) % 2)
    assert model.held_out_.groups == 20
    assert_chance(model)


def test_a_class_of_one_whole_map_is_refused():
    maps, _ = skies(APART, 4)
    with pytest.raises(InputError, match="class b has only one map.*class c has only one map"):
        SkyClassifier().fit(maps[:4], list("aabc"))
    with pytest.raises(InputError, match="without copies.*class b has only one map"):
        SkyClassifier().fit([*maps[:3], maps[2]], list("aabb"))


@pytest.mark.parametrize(("cells", "count"), [(2, 1), (None, 12)])
def test_one_group_a_class_trains_but_claims_no_accuracy(cells, count):
    maps, labels = skies(APART, count)
    model = SkyClassifier(cells=cells).fit(maps, labels, groups=labels)
    new, truth = skies(APART, 5, seed=1)
    assert model.held_out_ is None
    assert model.score(new, truth) > 0.9
    assert model.classify(new).unlike.mean() < 0.1


def test_probabilities_are_calibrated_on_new_skies():
    maps, labels = skies(CLOSE, 40, seed=1)
    model = SkyClassifier(cells=2, exact=True, neighbours=False).fit(*skies(CLOSE, 40))
    prediction = model.classify(maps)
    stated, right = prediction.probabilities.max(axis=-1), prediction.labels == labels[:, None]
    for low, high in [(0.5, 0.7), (0.7, 0.9), (0.9, 1)]:
        chosen = (low < stated) & (stated <= high)
        assert chosen.sum() > 300
        assert right[chosen].mean() == pytest.approx(stated[chosen].mean(), abs=0.05)


@pytest.mark.parametrize("cells", [None, 1])
def test_a_class_left_out_of_training_is_flagged(cells):
    model = trained(APART, 40, cells)
    assert model.classify(skies(APART, 20, seed=1)[0]).unlike.mean() <= 0.05
    assert model.classify(skies((SkyClass(2.0, 1.0, gaussian=True),), 10)[0]).unlike.mean() > 0.9


@pytest.mark.parametrize("slope", [1.7, 2.3])
def test_a_sky_a_little_off_its_class_is_flagged(slope):
    model = trained(APART, 40, None)
    assert model.classify(skies((SkyClass(slope, 1.0),), 10)[0]).unlike.mean() > 0.8


@pytest.mark.parametrize("cells", [None, 2])
def test_a_mask_alone_raises_no_flags(cells):
    model = trained(APART, 12, cells)
    for mask in two_masks():
        assert model.classify(skies(APART, 10, seed=1)[0], mask=mask).unlike_shares.mean() <= 0.05


def test_beam_and_noise_restore_accuracy_and_their_absence_is_flagged():
    instrument, (maps, labels) = {"beam": 300.0, "noise": 0.2}, skies(APART, 10, seed=1)
    observed = observed_through(maps, np.radians(instrument["beam"] / 60), instrument["noise"])
    naive = trained(APART, 40, None)
    assert naive.score(observed, labels) < 0.7
    assert naive.classify(observed).unlike.mean() > 0.9
    for more in ({}, {"min_scale": 400.0}):
        told = SkyClassifier(**instrument, **more).fit(*skies(APART, 20))
        assert told.score(observed, labels) == 1
        assert told.classify(observed).unlike.mean() <= 0.05
    assert not [name for name in told.feature_names_ if "[0," in name]


def test_polar_cells_lean_to_no_class():
    """Nearly white skies show the grid most."""
    classes = SkyClass(0.5, 1.0), SkyClass(0.6, 1.0)
    model = SkyClassifier(cells=1, neighbours=False).fit(*skies(classes, 150, nside=16))
    maps, _ = skies(classes, 150, seed=1, nside=16)
    polar = abs(healpix.vectors(1, np.arange(12))[:, 2]) > 0.5

    def lean(probabilities):
        first = probabilities[..., 0].reshape(-1, 12)
        return abs(first[:, polar].mean() - first[:, ~polar].mean())

    features = np.vstack(ScatCov().features(maps, cells=1)[1])[:, model.columns_]
    uncorrected = model.model_.judge(features, np.ones(len(features)))
    assert lean(model.predict_proba(maps)) < 0.01 < lean(uncorrected.probabilities)
