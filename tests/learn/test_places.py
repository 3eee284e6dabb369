"""Taking a cell's place on the grid out of its features."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skyscat import ScatCov
from skyscat.learn.places import Departures, offsets_at, place_terms
from skyscat.sphere import healpix
from skyscat.work.ranks import ALONE


def fitted(features, cells):
    numbers, departures = np.arange(healpix.count(cells)), Departures(cells, features.shape[-1])
    for own in features:
        departures.add(own, numbers)
    return offsets_at(departures.offsets(ALONE), cells, numbers)


@pytest.mark.parametrize("cells", [2, 4, 8])
def test_no_place_stands_out_on_new_skies(cells):
    """White skies show the grid most. A place is a cell with its mirror images."""
    skies = np.random.default_rng(0).lognormal(size=(480 // cells, healpix.count(8 * cells)))
    training, new = np.split(ScatCov(nest=True).features(skies, cells=cells)[1], 2)
    x, y, z = abs(healpix.vectors(cells, np.arange(healpix.count(cells)))).round(9).T
    place = np.unique(np.c_[z, np.maximum(x, y)], axis=0, return_inverse=True)[1]

    def worst(features):
        deviations = (features - features.mean(axis=(0, 1))) / features.std(axis=0).mean(axis=0)
        return max(abs(deviations[:, place == own].mean(axis=(0, 1))).max() for own in set(place))

    assert worst(new - fitted(training, cells)) < 0.3 < 0.9 < worst(new)


def test_the_level_of_a_map_is_no_offset_whatever_cells_it_has():
    features = np.repeat([0.0, 1.0], 48).reshape(2, 48, 1)
    features[0, :20] = features[1, 10:] = np.nan
    assert_allclose(fitted(features, 2), 0, atol=1e-12)


def test_offsets_leave_the_mean_of_the_training_cells_alone():
    features = np.random.default_rng(0).normal(0, 0.1, (3, 48, 2))
    features[:, :30, 1] = np.nan
    offsets = fitted(features, 2)
    assert_allclose([offsets[:, 0].mean(), offsets[30:, 1].mean()], 0, atol=1e-12)


@pytest.mark.parametrize("cells", [1, 4, 1024])
def test_mirror_images_are_the_same_place(cells):
    numbers = np.random.default_rng(0).integers(healpix.count(cells), size=200)
    mirrored = healpix.containing(cells, healpix.vectors(cells, numbers)[:, [1, 0, 2]] * (1, -1, -1))
    assert_allclose(place_terms(cells, mirrored), place_terms(cells, numbers), atol=1e-8)
