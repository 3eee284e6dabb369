"""What the vectors of all results share, and `lmax` in vectors, null tests and models."""

import healpy as hp
import numpy as np
import pytest

import skyscat
from skyscat import InputError, ScatCov
from skyscat.pipeline import as_field

ON_THE_SPHERE = [ScatCov, skyscat.AngularPowerSpectrum, skyscat.Moments, skyscat.Peaks, skyscat.Minkowski]
BASELINES = {
    "spectrum": (skyscat.PowerSpectrum(periodic=True), (16, 16)),
    "delta": (skyscat.DeltaVariance(), (16, 16)),
    "wst2d": (skyscat.WST2D(scales=2, orientations=2, periodic=True), (16, 16)),
    "rwst": (skyscat.RWST(scales=2, periodic=True), (16, 16)),
    "3pcf": (skyscat.ThreePCF(edges=[1, 2, 4], max_multipole=2, periodic=True), (16, 16)),
    "wst3d": (skyscat.WST3D(scales=2, max_degree=1, periodic=True), (16, 16, 16)),
    "angular": (skyscat.AngularPowerSpectrum(nest=True), (768,)),
    "moments": (skyscat.Moments(nest=True, scales=2, heights=[-0.5, 0, 1]), (768,)),
}


@pytest.mark.parametrize("name", BASELINES)
def test_a_baseline_has_a_vector_whose_covariance_can_be_inverted(name):
    descriptor, shape = BASELINES[name]
    batch = descriptor(np.random.default_rng(0).lognormal(size=(40, *shape)))
    vectors = batch.vector()
    assert vectors.dtype == float and vectors.shape == (40, len(set(batch.vector_names())))
    np.testing.assert_array_equal(batch[3].vector(), vectors[3])
    expected = np.cov(vectors.T)
    if name == "moments":  # each share of the distribution also gets the variance of one object
        expected += np.diag(np.r_[np.zeros(8), np.repeat(batch.lengths**2 / 41252.96, 2)] ** 2 / 40)
    np.testing.assert_allclose(batch.covariance(), expected)
    assert np.linalg.matrix_rank(np.corrcoef(vectors.T), rtol=1e-12) == vectors.shape[1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [skyscat.Moments, skyscat.Peaks, skyscat.Minkowski])
def test_counts_that_no_map_has_leave_the_covariance_invertible(kind):
    images = np.random.default_rng(0).lognormal(size=(200, 32, 32))
    batch = kind("2d", scales=2)(images)
    vectors, covariance = batch.vector(), batch.covariance()
    assert not np.ptp(vectors, axis=0).all()
    departures = vectors - vectors.mean(axis=0)
    chi_squared = (departures * np.linalg.solve(covariance, departures.T).T).sum(axis=1)
    assert np.linalg.eigvalsh(covariance).min() > 0 and chi_squared.mean() < len(covariance)
    assert np.median(covariance.diagonal() / vectors.var(axis=0).clip(1e-300)) < 1.3


def test_a_short_baseline_has_means_over_orientation_of_neighbouring_scales():
    found = skyscat.WST2D(3, 4)(np.random.default_rng(0).lognormal(size=(32, 32)))
    expected = np.r_[found.S0, found.S1.mean(axis=1), found.S2.mean(axis=(1, 2))[[0, 2]]]
    np.testing.assert_allclose(found.vector(short=True), expected)
    assert found.vector_names(short=True)[-2:] == ["S2[j1=0,j2=1]", "S2[j1=1,j2=2]"]


def test_cells_and_channels_of_a_baseline_are_named():
    a, b = np.random.default_rng(0).normal(size=(2, 3072))
    moments = skyscat.Moments(nest=True)({"a": a, "b": b}, cells=1)
    named = dict(zip(moments.vector_names(channels="cross"), moments.vector(channels="cross"), strict=True))
    assert named["a x b: cell 7: third[j=1,detail=0]"] == moments["a", "b"].third[7, 1, 0]


def white_skies(nside, lmax, count, gains):
    """Give ``[gain, sky, pixel]``: the same skies, with the power beyond `lmax` times each gain."""
    np.random.seed(0)
    beyond, skies = np.arange(4 * nside) > lmax, []
    for _ in range(count):
        alm = hp.synalm(np.ones(4 * nside))
        skies.append([hp.alm2map(hp.almxfl(alm, np.sqrt(gain) ** beyond), nside) for gain in gains])
    return np.swapaxes(skies, 0, 1)


@pytest.mark.parametrize("kind", ON_THE_SPHERE)
@pytest.mark.parametrize(("nside", "lmax", "masked"), [(16, 27, False), (32, 62, True)])
def test_the_power_beyond_lmax_moves_nothing_that_is_kept(kind, nside, lmax, masked):
    mask = skyscat.disc_mask(nside, [(0, 0, 70), (150, 40, 8), (200, -30, 4)]) if masked else None
    descriptor, skies = kind(nest=False), white_skies(nside, lmax, 30, [1, 1.2])
    results = [descriptor(own, mask=mask) for own in skies]
    fields = [as_field(own, "healpix", mask=mask, nest=False) for own in skies]
    table, features = descriptor.table(fields[0].grid), [descriptor.describe(own).values for own in fields]

    def largest_shift(plain, louder):
        varies = np.isfinite(plain + louder).all(axis=0) & ((plain != np.median(plain, 0)).mean(axis=0) > 0.5)
        return np.max(abs((louder - plain)[:, varies].mean(axis=0)) / plain[:, varies].std(axis=0))

    assert largest_shift(*(result.vector(short=True, lmax=lmax) for result in results)) < 0.3
    assert largest_shift(*(table.cut(values, lmax) for values in features)) < 0.3
    if kind is ScatCov:  # cutting by the label would keep this scale
        assert results[0].multipoles[1] < lmax / 2 and largest_shift(*features) > 1


def test_moments_keep_their_amplitude_under_lmax():
    moments, sky = skyscat.Moments(amplitude=True), skyscat.simulate.lognormal_sky(16, seed=0)
    result = moments(sky)
    named = dict(zip(result.names_of_features(), result.table().cut(result.features(), 45), strict=True))
    assert named["second[j=1,detail=0]"] == pytest.approx(np.log2(result.second[1, 0]))


def test_lmax_keeps_the_same_scales_in_a_vector_a_null_test_and_a_stored_model(tmp_path):
    skies = [skyscat.simulate.lognormal_sky(16, slope=1 + seed % 2, seed=seed) for seed in range(20)]
    assert ScatCov()(skies[0]).vector_names(short=True, orders=2, lmax=30)[0] == "S2[j=1]"
    test = skyscat.null_test(skies[0], skies[1:], lmax=30, cells=1)
    assert test.features["finest"].min() == 1 and test.asymmetry.lmax < 30
    model = skyscat.SkyClassifier(lmax=30, exact=True).fit(skies, [0, 1] * 10)
    model.save(tmp_path / "model.nc")
    stored = skyscat.load(tmp_path / "model.nc")
    assert stored.lmax == 30 and stored.table_.finest.min() == 1
    np.testing.assert_allclose(stored.predict_proba(skies[:2]), model.predict_proba(skies[:2]))


def test_lmax_needs_the_sphere():
    with pytest.raises(InputError, match="sphere"):
        ScatCov("2d")(np.random.default_rng(0).normal(size=(16, 16))).vector(lmax=10)
