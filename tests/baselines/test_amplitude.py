"""What `amplitude` adds to the features of a baseline."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import skyscat


@pytest.mark.parametrize("name", ["WST2D", "RWST", "ThreePCF", "DeltaVariance", "PowerSpectrum", "WST3D"])
def test_the_amplitude_is_one_more_feature(name):
    field = np.random.default_rng(0).lognormal(size=(8, 8, 8) if name == "WST3D" else (32, 32))
    plain, kept = (getattr(skyscat, name)(amplitude=amplitude) for amplitude in (False, True))
    features = kept.fit_transform([field, 8 * field])
    assert kept.get_feature_names_out()[-1] == "amplitude"
    assert_allclose(features[:, -1], np.log2(field.std()) + np.array([0, 3]))
    assert_allclose(features[:, :-1], plain.transform([field, field]), atol=1e-5)
