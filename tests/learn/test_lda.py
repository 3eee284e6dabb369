"""The discriminant on plain arrays, against scikit-learn and SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.base import clone, is_classifier
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from skyscat import LDA, InputError, Regressor
from skyscat.learn.folds import folds_by_class


def blobs(sizes, width, seed=0, apart=1.0):
    """Give correlated Gaussian classes, their labels, and new points among them."""
    random = np.random.default_rng(seed)
    labels = np.arange(len(sizes)).repeat(sizes)
    mixing = np.eye(width) + random.normal(size=(width, width)) / (2 * width**0.5)
    centres = apart * random.normal(size=(len(sizes), width)) / width**0.5

    def draw():
        return (centres[labels] + random.normal(size=(len(labels), width))) @ mixing

    return draw(), labels, draw()


def peer(shrinkage="auto"):
    return LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage)


@given(
    sizes=st.lists(st.integers(3, 30), min_size=2, max_size=4),
    width=st.integers(1, 80),
    shrinkage=st.sampled_from(["auto", 0.05, 0.5, 1.0]),
    seed=st.integers(0, 1000),
)
def test_equals_scikit_learn(sizes, width, shrinkage, seed):
    x, y, new = blobs(sizes, width, seed)
    ours, theirs = LDA(shrinkage=shrinkage).fit(x, y), peer(shrinkage).fit(x, y)
    np.testing.assert_allclose(ours.predict_proba(new), theirs.predict_proba(new), atol=1e-8)


@pytest.mark.parametrize(("sizes", "width"), [((8, 9, 7), 300), ((3000, 2000), 5)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_equals_scikit_learn_with_constant_features(sizes, width, order):
    x, y, new = blobs(sizes, width)
    x[:, [1, 3]] = new[:, [1, 3]] = 0.0, 7.25
    found = LDA().fit(np.asarray(x, order=order), y).predict_proba(np.asarray(new, order=order))
    np.testing.assert_allclose(found, peer().fit(x, y).predict_proba(new), atol=1e-7)


@pytest.mark.parametrize("unit", [1, 1e-9])
def test_a_count_that_one_sample_has_costs_the_other_features_nothing(unit):
    y = np.arange(60) % 2
    x = np.random.default_rng(0).normal(size=(60, 8)) + 3 * y[:, None]  # the classes lie 8 deviations apart
    rare = unit * np.eye(60, 5)  # each is constant in a class, and without one of the folds
    assert LDA().fit(np.c_[x, rare], y, groups=range(60)).held_out_.accuracy == 1


def test_equals_scikit_learn_without_shrinkage():
    x, y, new = blobs((50, 70), 6)
    found = LDA(shrinkage=None).fit(x, y).predict_proba(new)
    np.testing.assert_allclose(found, peer(None).fit(x, y).predict_proba(new), atol=1e-9)


def test_ignores_each_features_unit_and_zero():
    x, y, new = blobs((20, 20, 20), 12)
    unit = 10.0 ** np.linspace(-20, 20, 12)
    changed = LDA().fit((x + 1e4) * unit, y).predict_proba((new + 1e4) * unit)
    np.testing.assert_allclose(changed, LDA().fit(x, y).predict_proba(new), atol=1e-8)


def test_qda_is_bayes_rule_for_two_gaussians():
    x, y, new = blobs((300, 200), 3)
    x[y == 1] *= 2
    covariances = [np.cov(x[y == c].T, bias=True) for c in (0, 1)]
    ridge = 1e-3 * np.diag(np.diag(0.6 * covariances[0] + 0.4 * covariances[1]))
    logs = [multivariate_normal(x[y == c].mean(axis=0), covariances[c] + ridge).logpdf(new) for c in (0, 1)]
    expected = softmax(np.transpose(logs) + np.log([0.6, 0.4]), axis=1)
    found = LDA(method="qda", shrinkage=None).fit(x, y).predict_proba(new)
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_pca_equals_a_scikit_learn_pipeline():
    x, y, new = blobs((40, 50, 30), 15, apart=3)
    expected = make_pipeline(StandardScaler(), PCA(4), peer(None)).fit(x, y).predict_proba(new)
    np.testing.assert_allclose(LDA(shrinkage=None, pca=4).fit(x, y).predict_proba(new), expected, atol=1e-9)


def test_a_missing_feature_is_integrated_out_and_one_that_most_samples_lack_is_left_out():
    x, y, new = blobs((60, 60), 5)
    expected = peer(None).fit(x[:, 1:], y).predict_proba(new[:, 1:])
    lacking = LDA(shrinkage=None).fit(x, y).predict_proba(np.c_[np.full(120, np.nan), new[:, 1:]])
    np.testing.assert_allclose(lacking, expected, atol=1e-9)
    x[3:, 0] = np.nan
    np.testing.assert_allclose(LDA(shrinkage=None).fit(x, y).predict_proba(new), expected, atol=1e-9)


def test_grid_search_finds_that_only_qda_sees_a_difference_of_spread():
    x, y, _ = blobs((100, 100), 4, apart=0)
    x[y == 1] *= 4
    pipeline = make_pipeline(StandardScaler(), LDA())
    search = GridSearchCV(pipeline, {"lda__method": ["lda", "qda"]}, cv=3).fit(x, y)
    assert search.best_params_ == {"lda__method": "qda"}
    assert search.best_score_ > 0.9
    assert is_classifier(pipeline)
    assert repr(clone(LDA(pca=2))) == "LDA(pca=2)"


@parametrize_with_checks([LDA(), Regressor(centres=0)])
def test_scikit_learns_contract(estimator, check):
    check(estimator)


def test_groups_keep_near_copies_from_flattering_the_score():
    random = np.random.default_rng(0)
    groups = np.arange(40).repeat(10)
    x = random.normal(size=(40, 60))[groups] + 0.1 * random.normal(size=(400, 60))
    assert LDA().fit(x, groups % 2, np.arange(400)).held_out_.accuracy > 0.95
    low, high = LDA().fit(x, groups % 2, groups).held_out_.interval
    assert low < 0.5 < high
    assert high - low > 0.2  # that of 40 samples, not of 400


def test_the_interval_covers_the_accuracy_on_new_samples():
    covered = 0
    for seed in range(40):
        x, y, new = blobs((1060, 1060), 4, seed)
        some = np.r_[:60, 1060:1120]
        model = LDA().fit(x[some], y[some], some)
        low, high = model.held_out_.interval
        covered += low < model.score(new, y) < high
    assert covered >= 35


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9)), max_size=40))
def test_folds_are_never_empty(pairs):
    labels, groups = np.transpose([*pairs, *((c, 10 + 2 * c + k) for c in range(3) for k in range(2))])
    folds = folds_by_class(labels, groups)
    count = folds.max() + 1
    assert 2 <= count <= 5
    assert set(folds) == set(range(count))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: LDA().fit(x, y * 0), "two classes"),
        (lambda x, y: LDA().fit(x, y[1:]), "one for each sample"),
        (lambda x, y: LDA().fit(x * 0, y), "constant"),
        (lambda x, y: LDA(shrinkage=2).fit(x, y), "shrinkage"),
        (lambda x, y: LDA(method="svm").fit(x, y), "method"),
        (lambda x, y: LDA().predict(x), "call fit"),
        (lambda x, y: LDA().fit(x, y).predict(x[:, 1:]), "shape"),
        (lambda x, y: LDA().fit(x, y).predict(x * np.nan), "no finite feature"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call(*blobs((5, 5), 3)[:2])
