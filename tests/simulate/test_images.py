import numpy as np
import pytest

import skyscat
from skyscat.simulate.images import fbm_field, lognormal_image, lognormal_images


@pytest.mark.parametrize("size", [16, 17])
@pytest.mark.parametrize("beta", [0, 2, 3.7])
def test_every_mode_of_a_field_lies_on_the_power_law(size, beta):
    field = fbm_field(size, beta=beta, seed=1)
    k = np.hypot(*np.meshgrid(*[np.fft.fftfreq(size, 1 / size)] * 2)).ravel()[1:]
    power = abs(np.fft.fft2(field)).ravel()[1:] ** 2 / size**4
    np.testing.assert_allclose(power, k**-beta / np.sum(k**-beta), rtol=1e-3)
    assert abs(field.mean()) < 1e-6


def test_fields_are_gaussian_and_have_no_special_pixel():
    fields = np.array([fbm_field(16, beta=1, seed=seed) for seed in range(400)])
    assert abs(fields.mean(axis=0)).max() < 4.5 / np.sqrt(400)
    assert abs(np.mean(fields**3)) < 0.05
    assert abs(np.mean(fields**4) - 3) < 0.1


def test_a_clean_image_is_a_corner_of_the_exponential():
    image = lognormal_image(16, beta=2.5, sigma=2, noise=0, clip=None, seed=3)
    np.testing.assert_allclose(np.log(image), 2 * fbm_field(64, beta=2.5, seed=3)[:16, :16], atol=1e-6)


def test_noise_is_a_uniform_share_of_the_deviation():
    shares = []
    for seed in range(200):
        clean, noisy = (lognormal_image(16, noise=noise, clip=None, seed=seed) for noise in (0, 0.05))
        shares.append(np.std(noisy - clean) / clean.std())
    np.testing.assert_allclose(np.quantile(shares, [0.1, 0.5, 0.9]), [0.005, 0.025, 0.045], atol=0.005)


def test_extreme_pixels_are_brought_to_the_limit():
    whole, clipped = (lognormal_image(32, sigma=2, clip=clip, seed=0) for clip in (None, 2.5))
    extreme = abs(whole - whole.mean()) > 2.5 * whole.std()
    assert extreme.any()
    np.testing.assert_array_equal(clipped[~extreme], whole[~extreme])
    np.testing.assert_allclose(abs(clipped[extreme] - whole.mean()), 2.5 * whole.std())


def test_a_set_is_seeded_and_carries_its_own_slopes():
    images, truth = lognormal_images(24, 64, sigma=(0.1, 0.2), seed=5)
    np.testing.assert_array_equal(lognormal_images(3, 64, sigma=(0.1, 0.2), seed=5)[0], images[:3])
    assert ((truth >= [2, 0.1]) & (truth <= [4, 0.2])).all()
    assert np.corrcoef(skyscat.DeltaVariance()(images).beta, truth[:, 0])[0, 1] > 0.9


@pytest.mark.parametrize(
    "bad", [{"size": 1}, {"beta": -3}, {"beta": np.nan}, {"sigma": -1}, {"noise": np.inf}, {"clip": 0}]
)
def test_impossible_parameters_are_named(bad):
    with pytest.raises(skyscat.InputError, match=next(iter(bad))):
        lognormal_image(**bad)


@pytest.mark.parametrize("bad", [{"beta": 3}, {"sigma": (2, 1)}])
def test_impossible_ranges_are_named(bad):
    with pytest.raises(skyscat.InputError, match=f"{next(iter(bad))} must be a range"):
        lognormal_images(2, **bad)
