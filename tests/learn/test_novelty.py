"""Ranking distances and reading an instrument, on features whose law is known."""

import numpy as np
import pytest
from scipy import stats

from skyscat.learn.novelty import Ranking
from skyscat.learn.nuisances import Instrument
from skyscat.learn.response import Response


def test_a_novelty_is_the_gaussian_deviate_of_a_rank():
    law, deviates = stats.chi(20, scale=20**-0.5), np.array([-1.5, 0, 1, 2, 3])
    ranking = Ranking.of(law.rvs(5000, random_state=0), 20)
    np.testing.assert_allclose(ranking(law.ppf(stats.norm.cdf(deviates))), deviates, atol=0.15)


def test_one_wild_training_sample_hides_no_other():
    held_out = np.r_[stats.chi(20, scale=20**-0.5).rvs(200, random_state=0), 1e6]
    assert Ranking.of(held_out, 20)(np.array([2.0])) > 3


@pytest.mark.parametrize(
    ("beam", "noise", "distance", "allowed"),
    [(0, 0, 0, True), (1, 0.02, 0.03, True), (2.5, 0.1, 0, False), (0, 0, -0.3, False), (2, 0, 0.4, False)],
)
def test_known_shifts_are_read_back(beam, noise, distance, allowed):
    random = np.random.default_rng(0)
    directions, skies = random.normal(size=(2, 30)), random.normal(0, 0.05, (201, 30))
    directions = np.r_[directions, np.random.default_rng(1).normal(size=(1, 30))]

    def seen(sky, levels):
        return sky + (levels * [1, 8, 4]) ** [2, 2, 1] @ directions / 4

    zooms = np.outer([0.3, -0.3] * 5, [0, 0, 1])
    levels = np.r_[np.zeros((200, 3)), np.c_[random.uniform(0, [3.5, 0.5], (60, 2)), np.zeros(60)], zooms]
    maps = np.r_[:200, :70]
    response = Response.fitted(maps, levels, seen(skies[maps], levels))
    features, context = seen(skies[-1], np.array([beam, noise**0.5, distance])), (1.0, 1.0, [1.0, 0.03, 0.04])
    found = response.read(features, *context, Instrument(exact=False))
    assert found.nuisances["beam"].amount == pytest.approx(beam, abs=0.25)
    assert found.nuisances["noise"].amount == pytest.approx(noise, abs=0.01)
    assert found.nuisances["distance"].amount == pytest.approx(distance, abs=0.03)
    assert found.explains and ((found.beyond < 1) if allowed else (found.beyond > 5))
    assert not response.read(features + random.normal(0, 3, 30), *context, Instrument(exact=False)).explains
