"""SkyClassifier as an estimator: its inputs, its outputs and its file."""

import csv

import healpy
import numpy as np
import pandas as pd
import pytest
import xarray
from learn.populations import APART, CLOSE, skies, trained
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import skyscat
from skyscat import LDA, InputError, ScatCov, SkyClassifier, galactic_cut
from skyscat.errors import Remark
from skyscat.simulate.catalog import SkyClass


@pytest.fixture(scope="module")
def whole():
    return trained(APART, 12, None)


@pytest.fixture(scope="module")
def local():
    return trained(APART, 12, 2)


def test_it_tells_a_lognormal_sky_from_its_gaussian_twin_under_a_mask():
    twins, mask = (SkyClass(2.5, 0.7), SkyClass(2.5, 0.7, gaussian=True)), galactic_cut(32, 20, frame="G")
    model = SkyClassifier().fit(*skies(twins, 10), mask=mask)
    assert model.score(*skies(twins, 10, seed=1)) == model.held_out_.accuracy == 1


def test_its_decisions_are_those_of_scikit_learn_on_the_features():
    (maps, labels), (new, _) = skies(CLOSE, 12), skies(CLOSE, 12, seed=1)
    model = SkyClassifier(exact=True).fit(maps, labels)
    x, new_x = (ScatCov().features(batch)[1][:, model.columns_] for batch in (maps, new))
    odds = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto").fit(x, labels).decision_function(new_x)
    p = model.predict_proba(new)
    np.testing.assert_allclose(np.log(p[:, 1] / p[:, 0]) / model.model_.sharpness, odds, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("options", [{"method": "qda"}, {"pca": 5}, {"map_transform": "rank"}])
def test_options_classify_new_cells(options):
    assert SkyClassifier(cells=1, **options).fit(*skies(APART, 12)).score(*skies(APART, 5, seed=1)) > 0.95


def test_pipeline_grid_search_and_clone():
    maps, labels = skies(APART, 12)
    pipeline = make_pipeline(ScatCov(), LDA()).fit(maps, labels)
    assert pipeline.score(*skies(APART, 5, seed=1)) == 1
    grid = {"skyclassifier__descriptor__scales": [2, 3]}
    search = GridSearchCV(make_pipeline(SkyClassifier(ScatCov())), grid, cv=2).fit(maps, labels)
    assert search.cv_results_["mean_test_score"].tolist() == [1, 1]
    assert search.best_estimator_[0].descriptor_.scales == 2
    assert not hasattr(clone(search.best_estimator_[0]), "classes_")


def test_maps_may_be_files_or_arrays_in_either_order(whole, tmp_path):
    sky = skies(CLOSE, 1)[0][0]
    healpy.write_map(tmp_path / "ring.fits", sky.ring(), dtype=np.float64)
    expected = whole.predict_proba(sky)
    assert expected.shape == (2,)
    np.testing.assert_allclose(whole.predict_proba(tmp_path / "ring.fits"), expected)
    with pytest.raises(InputError, match="no ordering"):
        whole.predict(sky.values)
    maps, labels = skies(APART, 12)
    bare = SkyClassifier(nest=False).fit(np.stack([m.ring() for m in maps]), labels)
    np.testing.assert_allclose(bare.predict_proba(sky.ring()), expected, atol=1e-9)


def test_columns_of_a_table_are_sequences_whatever_their_index(whole):
    maps, labels = skies(APART, 12)
    table = pd.DataFrame({"sky": maps, "label": labels, "group": None}, index=np.arange(24)[::-1] + 100)
    model = SkyClassifier().fit(X=table.sky, y=table.label, groups=table.group)
    np.testing.assert_array_equal(model.predict_proba(table.sky[3:]), whole.predict_proba(maps[3:]))


def test_a_trained_model_does_not_follow_its_callers_descriptor():
    scat, (maps, labels) = ScatCov(scales=2), skies(APART, 4)
    model = SkyClassifier(scat).fit(maps, labels)
    before = model.predict_proba(maps)
    scat.set_params(orientations=2)
    np.testing.assert_array_equal(model.predict_proba(maps), before)


def test_two_lists_of_masks_are_refused():
    maps, labels = skies(APART, 4)
    masks = [galactic_cut(maps[0], 10)] * 8
    with pytest.raises(InputError, match="`masks=` cannot be given too"):
        SkyClassifier().fit(maps, labels, mask=masks, masks=masks)


def test_each_half_of_a_joined_sky_gets_its_class(local):
    (first, second), labels = skies(APART, 1, seed=1)
    north = healpy.pix2vec(32, np.arange(12288), nest=True)[2] > 0
    found = local.predict(first.with_values(np.where(north, first.values, second.values)))
    z = healpy.pix2vec(2, np.arange(48), nest=True)[2]
    assert (found[z > 0.5] == labels[0]).all()
    assert (found[z < -0.5] == labels[1]).all()


@pytest.mark.parametrize(
    ("options", "rounding"),
    [({"noise": 0.1, "map_transform": "asinh", "nside": 16}, 0), ({"beam": 150.0}, 1e-9)],
)
def test_nothing_under_the_mask_matters_and_the_training_mask_is_kept(options, rounding):
    """With a beam, the last bits can vary from run to run even on the same input."""
    (maps, labels), mask = skies(APART, 4), galactic_cut(32, 20, frame="galactic")
    spoilt = [sky.with_values(np.where(mask.values > 0, sky.values, -1e9)) for sky in maps]
    clean, other = (SkyClassifier(cells=1, **options).fit(m, labels, mask=mask) for m in (maps, spoilt))
    np.testing.assert_allclose(other.predict_proba(spoilt), clean.predict_proba(maps), rounding)


def test_cells_with_too_little_sky_are_unseen_in_every_output(local, tmp_path):
    sky, mask = skies(APART, 1, seed=1)[0][0], galactic_cut(32, 25, frame="galactic")
    seen = mask.values.reshape(48, -1).mean(axis=1) >= 0.5
    prediction = local.classify(sky, mask=mask)
    assert 0 < seen.sum() < 48
    np.testing.assert_array_equal(prediction.labels.mask, ~seen)
    np.testing.assert_allclose(prediction.probabilities[seen].sum(axis=1), 1)

    prediction.save(tmp_path / "out.fits")
    (index, _, second, *_), header = healpy.read_map(tmp_path / "out.fits", field=None, nest=True, h=True)
    assert (index[~seen] == healpy.UNSEEN).all() and (second[~seen] == healpy.UNSEEN).all()
    np.testing.assert_allclose(second[seen], prediction.probabilities[seen, 1])
    assert [dict(header)[f"CLASS{int(i)}"] for i in index[seen]] == prediction.labels[seen].tolist()
    assert dict(header)["COORDSYS"] == "G"

    prediction.save(tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert list(rows[0])[:5] == ["path", "cell", "label", *(f"p_{c}" for c in local.classes_)]
    assert [row["label"] for row in rows] == np.where(seen, prediction.labels.data, "UNSEEN").tolist()
    assert [int(row["cell"]) for row in rows] == list(range(48))


def test_a_finer_map_is_brought_down_and_a_coarser_one_refused(whole):
    maps, labels = skies(APART, 5, seed=1, nside=64)
    prediction = whole.classify(maps)
    assert prediction.labels.tolist() == labels.tolist()
    assert prediction.nsides == (64,) * 10
    with pytest.raises(InputError, match="map 0: has nside 16, too coarse for a model of nside 32"):
        whole.predict(skies(APART, 1, nside=16)[0])


def test_mixed_resolutions_train_only_on_request_and_without_the_finest_scale():
    maps, labels = skies(APART[:1], 4)[0] + skies(APART[1:], 4, nside=64)[0], ["a"] * 4 + ["b"] * 4
    with pytest.raises(InputError, match="map 4: has nside 64 where the first map has 32"):
        SkyClassifier().fit(maps, labels)
    with pytest.warns(Remark, match="4 of 8 training maps were averaged down"):
        model = SkyClassifier(nside=32).fit(maps, labels)
    assert not [name for name in model.feature_names_ if "[0," in name]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, [3, 10]),
        ({"cells": 2, "method": "qda", "pca": 6, "min_sky": 0.3}, ["007", "été"]),
        ({"beam": 200.0, "noise": 0.01, "min_scale": 400.0, "map_transform": "asinh"}, [0.7, 2.0]),
        ({"descriptor": ScatCov(orientations=3, scales=3, wavelet="foscat"), "nside": 16}, [False, True]),
    ],
)
def test_a_saved_model_gives_the_same_verdicts(options, names, tmp_path):
    mask, new = galactic_cut(32, 15, frame="galactic"), skies(CLOSE, 2, seed=1)[0]
    model = SkyClassifier(**options).fit(skies(APART, 4)[0], np.repeat(names, 4), mask=mask)
    model.save(tmp_path / "model.nc")
    loaded = skyscat.load(tmp_path / "model.nc")
    before, after = model.classify(new), loaded.classify(new)
    np.testing.assert_array_equal(after.probabilities, before.probabilities)
    np.testing.assert_array_equal(after.novelty, before.novelty)
    assert loaded.classes_.tolist() == names
    assert str(loaded.held_out_) == str(model.held_out_)
    assert all(getattr(loaded, name) == value for name, value in options.items() if name != "descriptor")
    assert xarray.load_dataset(tmp_path / "model.nc").feature.values.tolist() == model.feature_names_
    with pytest.raises(InputError, match="exists already"):
        model.save(tmp_path / "model.nc")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_scale": 1e6}, "leaves no scale"),
        ({"cells": 64}, "smaller than the pixels"),
        ({"cells": 3}, "power of two"),
        ({"beam": -1}, "beam"),
        ({"min_sky": 0}, "min_sky"),
        ({"descriptor": ScatCov("2d")}, "is a HEALPix map"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        SkyClassifier(**options).fit(*skies(APART, 4))


def test_a_map_without_power_gets_no_label(whole, local):
    flat = skyscat.SkyMap(np.ones(12288), nest=True)
    with pytest.raises(InputError, match="no power"):
        whole.predict(flat)
    assert local.predict(flat).mask.all()


def test_a_score_needs_a_label_for_each_map(whole):
    maps, labels = skies(APART, 1, seed=1)
    assert whole.score(maps, pd.Series(labels)) == whole.score(maps[0], labels[0]) == 1
    for wrong in labels[:1], [*labels, *labels]:
        with pytest.raises(InputError, match="must be 2 labels"):
            whole.score(maps, wrong)
