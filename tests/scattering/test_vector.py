"""The data vector and its covariance."""

import numpy as np
import pytest
from fields import skewed

import skyscat
from skyscat import InputError, ScatCov

FORMS = {
    "raw": lambda c: c,
    "iso": lambda c: c.iso_mean(),
    "normalised": lambda c: c.normalized().iso_mean(),
    "harmonics": lambda c: c.fft_ang(c.settings.orientations // 2),
    "amplitudes": lambda c: c.amplitudes(),
}


def noise(*shape):
    return np.random.default_rng(0).lognormal(size=shape)


def rank(rows):
    rows = rows - rows.mean(axis=0)
    return np.linalg.matrix_rank(rows[:, rows.std(axis=0) > 1e-6 * rows.std()], rtol=1e-6)


@pytest.mark.parametrize("orientations", [3, 4])
@pytest.mark.parametrize("form", FORMS)
def test_a_vector_spans_all_that_the_coefficients_do_and_no_more(form, orientations):
    scat = ScatCov("2d", scales=2, orientations=orientations, dtype="float64")
    c = FORMS[form](scat(noise(700, 16, 16)))
    everything = c.flatten()[:, 2:]  # without S0, whose deviation is one more entry
    assert c.vector().shape[1] == rank(c.vector()) == rank(everything) + (not c.normalization)
    assert c.vector(short=True).shape[1] == rank(c.vector(short=True))


@pytest.mark.parametrize(("geometry", "shape"), [("2d", (16, 16)), ("1d", (64,))])
def test_no_entry_is_constant_with_one_orientation(geometry, shape):
    vector = ScatCov(geometry, scales=2, orientations=1, dtype="float64")(noise(60, *shape)).vector()
    assert rank(vector) == vector.shape[1]


def test_names_select_the_same_numbers_as_in_the_full_row():
    c = ScatCov(nest=True, scales=3)(skewed(3072), noise(3072))
    full = dict(zip(c.feature_names(), c.flatten(), strict=True))
    names = c.vector_names(orders={2, 3}, scales=(1, 2), raw=True)
    assert c.vector(orders={2, 3}, scales=(1, 2), raw=True).tolist() == [full[name] for name in names]
    assert {name.split("[")[0] for name in names} == {"S2", "S3", "S3P"}
    assert len(names) == 2 * 4 + 2 * 3 * 16 * 2 and not any("j2=0" in name for name in names)


def test_vectors_under_one_mask_are_finite_and_line_up():
    mask = skyscat.disc_mask(16, [(0, 0, 130)])
    batch = ScatCov(nest=True)(noise(3, 3072), mask=mask)
    assert np.isnan(batch.flatten()).any() and np.isfinite(batch.vector()).all()
    assert batch[0].vector_names() == batch[1].vector_names() == batch.vector_names()
    np.testing.assert_array_equal(batch[2].vector(), batch.vector()[2])


def test_cells_follow_each_other_and_empty_ones_are_left_out():
    c = ScatCov(nest=True, scales=1)(noise(3072), mask=np.arange(3072) >= 512, cells=1).iso_mean()
    assert c.vector_names(orders=2) == [f"cell {cell}: S2[j=0]" for cell in range(2, 12)]
    np.testing.assert_array_equal(c.vector(orders=2), np.log(c.S2[2:, 0]))


def test_a_batch_gives_numpys_covariance():
    c = ScatCov(nest=True, scales=2)(noise(30, 768)).iso_mean()
    np.testing.assert_allclose(c.covariance(orders=(1, 2, 3)), np.cov(c.vector(orders=(1, 2, 3)).T))
    with pytest.warns(UserWarning, match="singular"):
        c.covariance()


def test_a_jackknife_gives_the_covariance_of_a_selection():
    c = ScatCov(nest=True, scales=2)(noise(12288), jackknife=True).iso_mean()
    np.testing.assert_allclose(c.covariance(orders=2, raw=True).diagonal(), c.errors.S2**2)
    np.testing.assert_allclose(c.covariance(orders=2).diagonal(), (c.errors.S2 / c.S2) ** 2, rtol=0.05)


def test_a_jackknife_lines_up_with_maps_that_have_none():
    scat, fields = ScatCov(nest=True, scales=3), {"a": noise(12288), "b": skewed(12288)}
    c = scat(fields, jackknife=2)
    with pytest.warns(UserWarning, match="coarsest|singular"):
        variances = c.covariance(short=True, orders=2).diagonal()
    names = c.vector_names(short=True, orders=2)
    assert names == scat(fields).vector_names(short=True, orders=2)
    assert np.isnan(variances).tolist() == ["j=2" in name for name in names]


@pytest.mark.parametrize("form", ["raw", "iso", "harmonics"])
def test_only_the_levels_of_power_move_with_the_amplitude(form):
    a, b = noise(2, 3072)
    scat = ScatCov(nest=True, scales=2, dtype="float64")
    plain, louder = (FORMS[form](scat({"a": gain * a, "b": gain**2 * (a + b)})) for gain in (1, 3))
    shifts = dict(zip(plain.vector_names(), (louder.vector() - plain.vector()) / np.log(3), strict=True))
    for name, shift in shifts.items():
        channel, entry = name.split(": ")
        power = 0 if "cos" in entry or "sin" in entry else {"S0": 1, "S2": 2}.get(entry[:2], 0)
        assert shift == pytest.approx(power * {"a": 1, "b": 2, "a x b": 0}[channel], abs=1e-8), name


def test_channels_can_be_chosen():
    (q, u, t), scat = noise(3, 3072), ScatCov(nest=True, scales=2)
    c = scat({"g1": skyscat.Spin2(q, u), "g2": skyscat.Spin2(u + t, t), "T": t})
    chosen = {"short": True, "orders": 2}
    pairs = {name.split(": ")[0] for name in c.vector_names(channels="B", **chosen)}
    assert pairs == {"g1_B", "g2_B", "g1_B x g2_B"}
    np.testing.assert_array_equal(c.vector(channels="T"), c["T"].vector())
    # Without its channels' own powers, a cross stays free of their noise.
    cross = c.vector(channels=[("T", "g1_E")], **chosen)
    np.testing.assert_array_equal(cross, c["g1_E", "T"].iso_mean().S2)
    alone = c["T", "g1_E"]  # whose S1 may be zero, and so divides nothing
    np.testing.assert_array_equal(alone.vector(orders=(3, 4)), alone.vector(orders=(3, 4), raw=True))
    with pytest.raises(InputError, match="not measured"):
        ScatCov(nest=True, channels="auto")({"q": q, "u": u}).vector(channels=[("q", "u")])


def test_a_difference_has_only_a_raw_vector():
    first, second = ScatCov(nest=True, scales=2)(noise(2, 768))
    difference = first - 2 * second
    np.testing.assert_allclose(
        difference.vector(raw=True), first.vector(raw=True) - 2 * second.vector(raw=True)
    )
    with pytest.raises(InputError, match="raw=True"):
        difference.vector()


@pytest.mark.parametrize(
    "wrong",
    [
        {"orders": 5},
        {"orders": ()},
        {"scales": 1},
        {"scales": (1, 0)},
        {"scales": (0, 9)},
        {"lmax": 1},
        {"channels": "B"},
    ],
)
def test_an_impossible_selection_is_refused(wrong):
    with pytest.raises(InputError):
        ScatCov(nest=True, scales=2)(noise(768)).vector(**wrong)
