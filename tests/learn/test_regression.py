import runpy
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone, is_regressor
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skyscat import InputError, Regressor
from skyscat.learn.ridge import Basis, Surface, _ridge_path


def plane(count, seed, width=5, noise=0.5):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, width))
    return x, x[:, 0] - 2 * x[:, 1] + random.normal(0, noise, count)


def rms(misses):
    return np.sqrt(np.mean(misses**2, axis=0))


def within(model, x, y, bars):
    values, errors = model.predict(x, return_std=True)
    return np.mean(abs(values - y) <= bars * errors, axis=0)


@pytest.fixture(scope="module")
def linear():
    return Regressor(centres=0).fit(*plane(2000, 0))


@pytest.mark.parametrize(("count", "width"), [(60, 5), (20, 90)])
def test_without_centres_it_is_scikit_learns_ridge(count, width):
    (x, y), unseen = plane(count, 0, width), plane(9, 1, width)[0]
    x, y = x * np.resize([1, 1e3, 1e-3], width) + 7, np.c_[y, x[:, 2] ** 2]
    ridge = make_pipeline(StandardScaler(), Ridge(alpha=0.02 * x.size)).fit(x, y)
    found = Regressor(centres=0, penalty=0.02).fit(x, y).predict(unseen)
    np.testing.assert_allclose(found, ridge.predict(unseen), rtol=1e-8)


def test_with_a_centre_on_every_row_it_is_kernel_ridge():
    (x, y), unseen = plane(30, 0), plane(9, 1)[0]
    basis = Basis(np.eye(5), x)
    design = np.c_[basis(x), np.sin(y)]
    found = Surface(basis, _ridge_path(design.T @ design, basis, np.array([0.01]))[0])(unseen)

    def kernel(a):  # a large constant leaves the intercept free
        return 1e7 + a @ x.T + rbf_kernel(a, x, gamma=0.5)

    expected = kernel(unseen) @ np.linalg.solve(kernel(x) + 0.01 * 30 * np.eye(30), np.sin(y))
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-4)


def test_sensitivity_is_that_of_finite_differences():
    random = np.random.default_rng(0)
    surface = Surface(Basis(np.eye(3), random.normal(size=(4, 3))), random.normal(size=(8, 2)))
    x = random.normal(size=(6, 3))
    slopes = np.array([(surface(x + step) - surface(x - step)) / 2e-6 for step in 1e-6 * np.eye(3)])
    np.testing.assert_allclose(surface.sensitivity(x), np.einsum("irt,jrt->tij", slopes, slopes), rtol=1e-6)


def test_curves_among_idle_features_are_learnt_to_the_noise():
    random = np.random.default_rng(0)
    x = random.uniform(-2, 2, size=(3000, 20))
    y = np.c_[np.sin(x[:, 0]) + x[:, 1], x[:, 1] * x[:, 2]] + random.normal(0, 0.1, (3000, 2))
    model = Regressor(centres=150).fit(x[:1000], y[:1000])
    errors = rms(model.predict(x[1000:]) - y[1000:])
    assert (errors < 0.125).all()
    np.testing.assert_allclose(model.held_out_.rms, errors, rtol=0.15)


def test_many_weak_features_do_not_drown_a_few_strong_ones():
    (x, y), (unseen, truth) = (plane(count, count, width=100) for count in (150, 1000))
    assert rms(Regressor(centres=0).fit(x, y).predict(unseen) - truth) < 0.62  # the noise is 0.5


def test_the_covariance_is_that_of_the_noise():
    random, noise = np.random.default_rng(0), np.array([[1, -1.6], [-1.6, 4]]) / 100
    x = random.normal(size=(2000, 2))
    model = Regressor(centres=0).fit(x, x + random.multivariate_normal([0, 0], noise, 2000))
    np.testing.assert_allclose(model.covariance(x).mean(axis=0), noise, rtol=0.1)


def test_error_bars_follow_the_noise():
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, size=(8000, 3))
    noise = 0.1 * np.exp(x[:, 0])
    y = x[:, 0] + random.normal(0, noise)
    model = Regressor(centres=0).fit(x[:4000], y[:4000])
    assert rms(np.log(model.predict(x, return_std=True)[1] / noise)) < 0.06
    shares = [within(model, x[4000:], y[4000:], bars) for bars in (1, 2)]
    np.testing.assert_allclose([shares, model.held_out_.coverage[:, 0]], [[0.683, 0.954]] * 2, atol=0.025)


def test_error_bars_hold_with_fewer_samples_than_features():
    unseen = plane(300, 99, width=30)
    models = [Regressor().fit(*plane(20, seed, width=30)) for seed in range(15)]
    assert 0.62 < np.mean([within(model, *unseen, 1) for model in models]) < 0.8
    assert 0.92 < np.mean([within(model, *unseen, 2) for model in models]) < 0.995


def test_groups_keep_a_memorised_label_from_flattering():
    random = np.random.default_rng(0)
    groups = np.arange(20).repeat(6)
    x = random.normal(size=(20, 40))[groups] + random.normal(0, 0.01, (120, 40))
    y = random.normal(size=20)[groups]
    honest = Regressor(centres=0).fit(x, y, groups).held_out_
    assert honest.rms > 0.8 * y.std() and (honest.samples, honest.groups) == (120, 20)
    assert honest.interval[1] / honest.interval[0] > 1.4  # as for some 20 samples, not 120
    order = random.permutation(120)
    leaky = Regressor(centres=0).fit(x[order], y[order]).held_out_
    assert leaky.rms < 0.1 * y.std()


def test_copies_are_held_out_together():
    x, y = plane(12, 0)
    assert Regressor(centres=0).fit(np.tile(x, (3, 1)), np.tile(y, 3)).held_out_.groups == 12


def test_a_missing_feature_is_integrated_out(linear):
    x = plane(50, 1)[0]
    x[:, 1] = np.nan
    values, errors = linear.predict(x, return_std=True)
    np.testing.assert_allclose(values, x[:, 0], atol=0.25)
    np.testing.assert_allclose(errors, np.hypot(2, 0.5), rtol=0.05)
    np.testing.assert_allclose(linear.predict(x[7:8]), values[7:8])


def test_samples_unlike_the_training_are_flagged(linear):
    x = plane(1000, 1)[0]
    assert np.mean(linear.novelty(x) > 3) < 0.01
    assert (linear.novelty(x + [0, 0, 0, 20, 0]) > 3).all()
    assert linear.novelty([[3.5, -3.5, 0, 0, 0]]) > 3  # a label beyond all that it has seen


def test_units_order_and_constant_features_have_no_effect():
    x, y = plane(80, 0)
    y, other = np.sin(y), np.c_[x[:, ::-1] * [1e-20, 1, 1e20, 1, 1] + [0, 1e3, 0, 0, 0], np.full(80, 0.1)]
    values, errors = Regressor().fit(x, y).predict(x, return_std=True)
    scaled = Regressor().fit(other, 1e-9 * (y + 5)).predict(other, return_std=True)
    np.testing.assert_allclose(np.array(scaled) * 1e9, [values + 5, errors], rtol=1e-4)


def test_an_exact_relation_gets_a_tiny_error_bar():
    x, y = plane(50, 0, noise=0)
    values, errors = Regressor().fit(x, y).predict(x, return_std=True)
    np.testing.assert_allclose(values, y, atol=1e-5)
    assert 0 < errors.min() <= errors.max() < 1e-4


def test_it_works_inside_scikit_learn():
    model = clone(Regressor(centres=0))
    assert is_regressor(model)
    assert cross_val_score(make_pipeline(StandardScaler(), model), *plane(200, 0), cv=2).min() > 0.9


def test_bad_input_is_refused(linear):
    x, y = plane(10, 0)
    for call, cause in [
        (lambda: Regressor().predict(x), "not trained"),
        (lambda: Regressor(centres=-1).fit(x, y), "centres"),
        (lambda: Regressor(penalty=0).fit(x, y), "penalty"),
        (lambda: Regressor().fit(x, y[1:]), "must be 10 labels"),
        (lambda: Regressor().fit(x, ["low"] * 10), "real numbers"),
        (lambda: Regressor().fit(x, y * 1j), "real numbers"),
        (lambda: Regressor().fit(x, np.r_[y[:9], np.nan]), "sample 9 is missing"),
        (lambda: Regressor().fit(x, np.ma.array(y, mask=np.arange(10) == 4)), "sample 4 is missing"),
        (lambda: Regressor().fit(x, np.c_[y, np.full(10, 2)]), "is 2 for every sample"),
        (lambda: Regressor().fit(x, y, np.arange(10) % 2), "at least 3 independent groups"),
        (lambda: Regressor().fit(0 * x, y, np.arange(10)), "constant"),
        (lambda: Regressor().fit(np.where(np.eye(10), np.nan, np.c_[x, x]), y), "every feature"),
        (lambda: linear.predict(x[:, 1:]), "shape"),
        (lambda: linear.predict(np.nan * x), "sample 0 has no finite feature"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()


def test_the_fbm_script_scores_three_methods_on_one_set_of_images(tmp_path, monkeypatch, capsys):
    script = Path(__file__).parents[2] / "scripts" / "fbm_regression.py"
    sizes = ["--training", "80", "--validation", "4", "--test", "20", "--width", "2", "--epochs", "1"]
    monkeypatch.setattr("sys.argv", [str(script), "-o", str(tmp_path), *sizes])
    runpy.run_path(str(script), run_name="__main__")
    printed = {tuple(words[:2]): words[2:] for words in map(str.split, capsys.readouterr().out.splitlines())}
    scores = {}
    for method in ("skyscat", "cnn", "delta-variance"):
        table = np.genfromtxt(tmp_path / f"{method}.csv", delimiter=",", names=True)
        scores[method] = rms(table["beta"] - table["beta_true"])
        assert float(printed[method, "beta"][0]) == pytest.approx(scores[method], abs=1e-4)
    assert scores["skyscat"] < table["beta_true"].std() / 2
    assert (tmp_path / "estimates.png").read_bytes().startswith(b"\x89PNG")
