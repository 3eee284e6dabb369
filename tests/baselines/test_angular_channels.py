"""Cross and E/B spectra, against healpy's."""

import healpy as hp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import skyscat
from skyscat import AngularPowerSpectrum, InputError, Spin2, galactic_cut
from skyscat.pipeline import as_field

NSIDE, LMAX = 16, 32
HEALPYS = ("TT", "EE", "BB", "TE", "EB", "TB")


def skies(count):
    """Give the coefficients and the RING maps of T, E and B, all correlated."""
    l, m = hp.Alm.getlm(LMAX)
    white = np.random.default_rng(0).normal(size=(count, 3, len(l), 2)).view(complex)[..., 0]
    white = np.where(m == 0, white.real * np.sqrt(2), white) * (l >= 2) / (l + 0.5)
    alm = np.array([[5, 0, 0], [0.6, 0.8, 0], [-0.2, 0.3, 0.3]]) @ white
    return alm, np.array([hp.alm2map(one, NSIDE) for one in alm])


def channels(maps):
    return {"T": maps[..., 0, :], "P": Spin2(maps[..., 1, :], maps[..., 2, :])}


def test_a_whole_sky_has_the_spectra_of_its_harmonics():
    (alm,), (maps,) = skies(1)
    result, l = AngularPowerSpectrum(nest=False)(channels(maps)), np.arange(LMAX + 1)
    bands = [slice(low, high + 1) for low, high in zip(result.l_first, result.l_last, strict=True)]
    for pair, spectrum in zip(HEALPYS, hp.alm2cl(alm), strict=True):
        expected = [np.average(spectrum[b], weights=2 * l[b] + 1) for b in bands]
        assert_allclose(result[tuple(pair)].power, expected, rtol=2e-3)


def test_a_mask_is_undone_in_the_mean():
    descriptor, maps = AngularPowerSpectrum([2, 6, 12, 24], nest=False), skies(80)[1]
    mask = galactic_cut(NSIDE, 20, frame="galactic")
    masked, whole = descriptor(channels(maps), mask=mask), descriptor(channels(maps))
    errors = (masked - whole).std().power / np.sqrt(len(maps))
    assert (abs((masked - whole).mean().power) < 3.5 * errors).all()
    assert (errors[:, -1] < 0.03 * abs(whole.mean().power[:, -1])).all()
    assert_allclose(masked[0]["T"].power, descriptor(maps[0, 0], mask=mask).power)


def test_the_b_that_a_mask_makes_of_e_is_taken_out():
    maps = np.array([hp.alm2map(alm * [[1], [1], [0]], NSIDE) for alm in skies(40)[0]])
    descriptor = AngularPowerSpectrum([2, 6, 12, 24], nest=False, channels=["B"])
    b = descriptor(channels(maps), mask=galactic_cut(NSIDE, 20, frame="galactic")).mean()["B"]
    assert (abs(b.power) < 0.25 * b.coupled_power).all()


def test_a_cell_has_the_spectra_of_the_sky_masked_elsewhere():
    maps, descriptor = hp.reorder(skies(1)[1][0], r2n=True), AngularPowerSpectrum(nest=True)
    weights, cell_of = np.linspace(1, 0.2, maps.shape[1]), np.arange(maps.shape[1]) // NSIDE**2
    by_cell = descriptor.describe(as_field(channels(maps), "healpix", nest=True, mask=weights), cells=1)
    for cell in (1, 4, 6, 11):
        alone = as_field(channels(maps), "healpix", nest=True, mask=weights * (cell_of == cell))
        assert_allclose(by_cell.values[cell], descriptor.describe(alone).values, atol=1e-5)


def test_features_files_and_plots(tmp_path):
    maps, descriptor = skies(2)[1], AngularPowerSpectrum(nest=False)
    features = descriptor.fit_transform(channels(maps))
    assert features.shape == (2, len(set(descriptor.get_feature_names_out())))
    assert_allclose(descriptor.transform(channels(maps * [[1e6], [3], [3]])), features, atol=1e-6)
    field = as_field(channels(maps[0]), "healpix", nest=False)
    assert descriptor.describe(field, cells=1).values.shape == (12, features.shape[1])
    result = descriptor(channels(maps))
    result.save(tmp_path / "spectra.nc")
    assert_allclose(skyscat.load(tmp_path / "spectra.nc")[1]["E", "T"].power, result.power[1, 3])
    assert len(result.feature_names()) == result.flatten().shape[1]
    assert len(result[0].plot(tmp_path / "spectra.png").axes) == 2
    with pytest.raises(InputError, match="not measured"):
        AngularPowerSpectrum(nest=False, channels="auto")(channels(maps))["T", "E"]


def test_a_pair_draws_its_power_and_gives_its_own_columns_of_the_features(tmp_path):
    result = AngularPowerSpectrum(nest=False)(channels(skies(1)[1][0]))
    pair = result["T", "E"]
    power, correlation = pair.plot(tmp_path / "pair.png").axes
    assert_allclose(power.lines[0].get_ydata(), pair.power)
    assert_allclose(correlation.lines[0].get_ydata(), pair.correlation)
    assert [panel.lines for panel in result.panels()] == [["T", "E", "B"], ["T x E", "T x B", "E x B"]]
    assert_allclose(pair.features(), result.features()[["(T,E)" in n for n in result.names_of_features()]])
    assert {"power", "l"} <= set(dir(result)) and "power (channel_pair: 6, l: 7)" in repr(result)
    with pytest.raises(InputError, match="no channels"):
        pair["T"]


def test_amplitude_keeps_the_unit():
    maps, descriptor = skies(1)[1][0], AngularPowerSpectrum(nest=False, amplitude=True)
    assert_allclose(descriptor.transform(2 * maps[0]), descriptor.transform(maps[0]) + 2)
    descriptor.set_params(channels=[("T", "E")])
    assert_allclose(descriptor.transform(channels(2 * maps)), 2 * descriptor.transform(channels(maps)))


def test_whole_skies_of_two_sizes_do_not_share_a_window():
    spectra = skyscat.AngularPowerSpectrum([2, 8, 16], nest=False)
    for nside in (32, 8, 16):
        a, b = np.random.default_rng(0).normal(size=(2, 12 * nside**2))
        assert_allclose(spectra({"a": a, "b": b})["a"].power, spectra(a).power, rtol=1e-6)


def test_correlations_stay_within_one_on_a_small_footprint():
    """A band that is narrower than the footprint resolves has a noisy power, but not a noisy correlation."""
    t, other = skies(2)[1][:, 0]
    cap = np.arange(len(t)) < len(t) // 10
    result = AngularPowerSpectrum(nest=False)({"a": t, "b": 3 * t, "c": other - t}, mask=cap)
    assert_allclose(result["a", "b"].correlation[result.l_first >= 4], 1)
    features = result.features()[["correlation" in name for name in result.names_of_features()]]
    assert -1 <= np.nanmin(features) < -0.5 < np.nanmax(features) < 1 + 1e-12


def test_a_channel_and_a_lone_map_are_refused_in_arithmetic():
    spectrum, sky = AngularPowerSpectrum(nest=True), np.random.default_rng(0).normal(size=3072)
    with pytest.raises(InputError, match="only one has correlation"):
        spectrum({"T": sky})["T"] - spectrum(sky)
