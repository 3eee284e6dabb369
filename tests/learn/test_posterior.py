"""Samples of a regression's posterior."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import skyscat
from skyscat import InputError, Regressor, ScatCov, SkyRegressor
from skyscat.cli import main

NOISE = np.array([0.01, 0.15, 1, 1, 1])
PRODUCT = {"product": "y0 * y1"}


def mean_features(labels):
    """The first is sharp, and fixes a curve. The second is blunt, and the rest are idle."""
    a, b = labels.T
    return np.c_[a * b, a - b, np.zeros((len(a), 3))]


def simulated(count, seed):
    random = np.random.default_rng(seed)
    labels = random.uniform(1, 2, (count, 2))
    return mean_features(labels) + NOISE * random.normal(size=(count, 5)), labels


def test_it_is_the_true_posterior_along_a_curved_degeneracy():
    model = Regressor(centres=50).fit(*simulated(500, 0))
    prior = np.random.default_rng(1).uniform(1, 2, (400_000, 2))
    columns, means = np.c_[prior, prior.prod(axis=1)], mean_features(prior)
    for x in mean_features(np.array([[1.5, 1.5], [1.2, 1.6], [1.8, 1.3]])):
        weights = softmax(-np.sum(((x - means) / NOISE) ** 2, axis=1) / 2)
        mean = weights @ columns
        width = np.sqrt(weights @ (columns - mean) ** 2)
        samples = model.posterior(x, derived=PRODUCT)
        assert (abs(samples.mean() - mean) < 0.35 * width).all()
        np.testing.assert_allclose(samples.std(), width, rtol=0.2)


def test_labels_on_a_coarse_grid_keep_their_width():
    random = np.random.default_rng(0)
    labels = random.integers(0, 3, (300, 2)) / 2
    samples = Regressor(centres=0).fit(labels + random.normal(0, 0.05, (300, 2)), labels).posterior([0, 0.5])
    half_normal = np.sqrt(1 - 2 / np.pi)
    np.testing.assert_allclose(samples.std(), [0.05 * half_normal, 0.05], rtol=0.2)


def test_it_stays_where_the_training_had_labels():
    random = np.random.default_rng(0)
    a = random.uniform(0, 1, 300)
    labels = np.c_[a, a**2 + random.uniform(-0.05, 0.05, 300)]
    samples = Regressor().fit(random.normal(size=(300, 3)), labels).posterior([0, 0, 0])
    assert abs(samples["y1"] - samples["y0"] ** 2).quantile(0.99) < 0.12
    assert samples["y0"].between(*samples.attrs["ranges"]["y0"]).all() and samples["y0"].std() > 0.25


@pytest.mark.parametrize(
    "derived",
    [
        {"y0": "y1"},
        {"": "y1"},
        *({"z": z} for z in ("y7", "y0 +", "y0.x", "y0 / 0", "'a'", lambda s: s["y7"])),
    ],
)
def test_a_wrong_formula_is_refused(derived):
    model = Regressor(centres=0).fit(*simulated(30, 0))
    with pytest.raises(InputError, match="name of its own|cannot be derived from y0, y1"):
        model.posterior(np.ones(5), derived=derived)


def test_the_command_writes_the_chain_of_the_model_that_was_saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = skyscat.simulate.lognormal_images(41, 32, seed=0)
    model = SkyRegressor(ScatCov("2d"), exact=True, centres=0).fit(
        images[1:], labels[1:], names=["beta", "S"]
    )
    model.save("model.nc")
    np.save("image.npy", images[0])
    assert (
        main(["predict", "model.nc", "image.npy", "--posterior", "chain", "--derived", "q = beta / S"]) == 0
    )
    expected = model.estimate(images[:2]).posterior(derived={"q": lambda s: s["beta"] / s["S"]})
    chain = pd.read_csv("chain.txt", sep=" ", header=None)
    assert (chain[0] == 1).all() and (tmp_path / "chain.paramnames").read_text().split() == [
        "beta",
        "S",
        "q*",
    ]
    np.testing.assert_allclose(chain.iloc[:, 2:].mean(), expected.mean(), rtol=0.01)
    assert main(["predict", "model.nc", "image.npy", "image.npy", "--posterior", "two"]) == 1


def test_each_cell_has_its_own():
    slopes = np.linspace(1.5, 3.5, 16)
    skies = [skyscat.simulate.lognormal_sky(16, slope=slope, seed=seed) for seed, slope in enumerate(slopes)]
    model = SkyRegressor(cells=1, exact=True, centres=0).fit(skies, slopes)
    mixed = skies[2].with_values(np.r_[skies[2].values[:1536], skies[13].values[1536:]])
    found = model.estimate([skies[8], mixed])
    with warnings.catch_warnings(action="ignore"):  # a cell may be unlike the training
        for cell in (0, 11):
            miss = found.posterior(1, cell)["label"].mean() - found.values[1, cell]
            assert abs(miss) < found.errors[1, cell]
    with pytest.raises(InputError, match="cell="):
        found.posterior(1)
