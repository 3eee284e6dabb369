import numpy as np
import pytest
import torch
from sklearn.base import clone, is_regressor

from skyscat import CNN, InputError
from skyscat.baselines.cnn import LEAST_SIDE, network
from skyscat.simulate.images import fbm_field


def fields(count, seed):
    random = np.random.default_rng(seed)
    beta = random.uniform(0, 4, count)
    return np.array([fbm_field(LEAST_SIDE, beta=b, seed=random) for b in beta]), beta


@pytest.fixture(scope="module")
def trained():
    return CNN(8, epochs=4, batch_size=8, learning_rate=3e-3).fit(*fields(160, 0), validation=fields(20, 1))


def test_the_full_width_has_the_papers_layers():
    with torch.device("meta"):
        layers = network((128, 128), 2, 512)
        assert layers(torch.empty(3, 1, 128, 128)).shape == (3, 2)
    convolutions = (9 + 1) * 512 + 4 * (9 * 512 + 1) * 512
    dense = (2 * 2 * 512 + 1) * 512 + 4 * (512 + 1) * 512 + (512 + 1) * 2
    assert sum(weights.numel() for weights in layers.parameters()) == convolutions + dense


def test_it_learns_the_slope_of_unseen_fields(trained):
    images, beta = fields(40, 2)
    assert np.sqrt(np.mean((trained.predict(images) - beta) ** 2)) < beta.std() / 2


def test_the_best_epoch_is_kept(trained):
    images, beta = fields(20, 1)
    assert trained.errors_.shape == (4, 1)
    assert np.sqrt(np.mean((trained.predict(images) - beta) ** 2)) == pytest.approx(trained.errors_.min())


def test_units_and_zero_level_have_no_effect(trained):
    images = fields(4, 3)[0].astype(float)
    np.testing.assert_allclose(trained.predict(1e-25 * (images + 100)), trained.predict(images), atol=1e-4)


def test_a_seed_repeats_a_training_and_leaves_torchs_own_alone():
    images, beta = fields(6, 0)
    model, state = CNN(4, epochs=1), torch.get_rng_state()
    first, second = (clone(model).fit(images, np.c_[beta, -beta]).predict(images) for _ in range(2))
    assert is_regressor(model) and first.shape == (6, 2)
    np.testing.assert_array_equal(first, second)
    assert torch.equal(state, torch.get_rng_state())


def test_bad_input_is_refused(trained):
    images, beta = fields(3, 0)
    holed = images.copy()
    holed[1, 0, 0] = np.nan
    for call, cause in [
        (lambda: CNN().predict(images), "not trained"),
        (lambda: CNN(0).fit(images, beta), "width"),
        (lambda: CNN().fit(images[:, 1:], beta), "at least 94 x 94"),
        (lambda: CNN().fit(images, beta[:2]), "3 numbers"),
        (lambda: CNN().fit(images, np.ones(3)), "the same for every image"),
        (lambda: trained.predict(holed), "image 1 .* missing pixels"),
        (lambda: trained.predict(np.ones((1, 100, 100))), "trained on images of shape"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()
