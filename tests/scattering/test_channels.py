"""Many channels in one pass, against one call for each field and each pair."""

import itertools

import numpy as np
import pytest
import torch
from fields import SHAPES, assert_identical, gappy, skewed, worst_error

import skyscat
from skyscat import ChannelCoefficients, InputError, ScatCov, SkyMap, Spin2
from skyscat.maps.grid import Grid
from skyscat.scattering import estimates

SKY = SHAPES["healpix"]


def channels(shape=SKY, names="abc", seed=0):
    """Give correlated fields of unlike sizes."""
    common = skewed(shape, seed)
    return {name: 10.0**i * (common + skewed(shape, seed + i + 1)) for i, name in enumerate(names)}


def alone(scat, fields, a, b, **call):
    return scat(fields[a], None if a == b else fields[b], **call)


@pytest.fixture
def passes(monkeypatch):
    """Record the number of fields in each pass of the cascade."""
    found, scatter = [], estimates.shared_scatter
    monkeypatch.setattr(
        estimates, "shared_scatter", lambda batch, k: found.append(len(batch.values)) or scatter(batch, k)
    )
    return found


@pytest.mark.parametrize("geometry", SHAPES)
@pytest.mark.parametrize("masked", [False, True])
def test_each_pair_equals_its_own_call(geometry, masked, passes):
    fields, scat = channels(SHAPES[geometry]), ScatCov(geometry, nest=True)
    mask = gappy(SHAPES[geometry]) if masked else None
    c = scat(fields, mask=mask)
    assert c.channels == ("a", "b", "c") and passes == [3]
    for a, b in itertools.product(fields, repeat=2):
        expected = alone(scat, fields, a, b, mask=mask)
        assert worst_error(c[a, b], expected) < 1e-5
        assert worst_error(c.normalized()[a, b], expected.normalized()) < 1e-5
        np.testing.assert_allclose(c[a, b].S0, expected.S0)


def test_a_cross_holds_each_fields_power_on_the_sky_they_share():
    fields, scat = channels(names="ab"), ScatCov(nest=True)
    mask = gappy(SKY)
    c = scat(fields["a"], np.where(mask > 0, fields["b"], np.nan))
    np.testing.assert_allclose(c.own_power, scat(list(fields.values()), mask=mask > 0).S2, rtol=1e-5)


def test_each_channel_keeps_its_own_mask_and_gaps():
    fields, scat = channels(names="abcd"), ScatCov(nest=True)
    masks = {"a": gappy(SKY, 1), "b": gappy(SKY, 2), "c": None, "d": None}
    fields["d"][100:140] = np.nan
    c = scat(fields, mask=masks)
    for a, b in itertools.combinations_with_replacement(fields, 2):
        joint = np.minimum(*(np.ones(SKY) if masks[name] is None else masks[name] for name in (a, b)))
        assert worst_error(c[a, b], alone(scat, fields, a, b, mask=joint)) < 1e-5


def test_channels_that_share_no_sky_have_no_cross():
    north = np.arange(SKY[0]) < SKY[0] // 3
    c = ScatCov(nest=True, scales=1)(channels(names="ab"), mask={"a": north, "b": ~north})
    assert np.isfinite([c["a"].S2, c["b"].S2]).all() and np.isnan(c["a", "b"].S2).all()


def test_very_many_channels_go_a_few_at_a_time(passes):
    fields, scat = channels((192,), "abcdefgh"), ScatCov(nest=True)
    c = scat(fields)
    assert len(c.channel_pairs) == 36 and max(passes) == 6
    assert worst_error(c["h", "b"], alone(scat, fields, "h", "b")) < 1e-5


def test_cells_and_errors_equal_those_of_one_pair():
    fields, scat = channels((3072,)), ScatCov(nest=True, scales=2)
    assert worst_error(scat(fields, cells=1)[5]["c", "a"], alone(scat, fields, "c", "a", cells=1)[5]) < 1e-5
    found = scat(fields, jackknife=True).normalized().iso_mean().errors["c", "a"]
    expected = alone(scat, fields, "c", "a", jackknife=True).normalized().iso_mean().errors
    assert worst_error(found, expected) < 1e-4


@pytest.mark.parametrize(
    ("wanted", "pairs"),
    [("auto", "aa bb cc"), ("cross", "ab ac bc"), (["b", ["c", "a"], ("a", "c")], "bb ca")],
)
def test_channels_chooses_the_pairs(wanted, pairs):
    c = ScatCov(nest=True, channels=wanted)(channels())
    assert " ".join(map("".join, c.channel_pairs)) == pairs
    with pytest.raises(InputError, match="not measured"):
        c["a"] if wanted != "auto" else c["a", "b"]


@pytest.mark.parametrize(
    ("wanted", "field", "reason"),
    [
        ("every", channels(), "channels="),
        (3, channels(), "channels="),
        ([], channels(), "nothing"),
        (["z"], channels(), "the channels are a, b, c"),
        ([("a", "b", "c")], channels(), "neither"),
        ("cross", skewed(SKY), "two channels"),
        (["a"], skewed(SKY), "dict"),
        ("all", {"E": skewed(SKY), "P": Spin2(*skewed((2, *SKY)))}, "rename"),
    ],
)
def test_a_wrong_choice_is_refused(wanted, field, reason):
    with pytest.raises(InputError, match=reason):
        ScatCov(nest=True, channels=wanted)(field)


def test_batches_stack_index_and_average():
    scat, members = ScatCov(nest=True), [channels(seed=seed) for seed in (0, 10, 20)]
    batch, each = scat(members), [scat(member) for member in members]
    stacked = ChannelCoefficients.stack(each, names=["x", "y", "z"])
    np.testing.assert_array_equal(batch.flatten(), stacked.flatten())
    assert len(batch) == 3 and stacked[1:]["b"].names == ("y", "z")
    assert_identical(batch.std()["b", "a"], batch["b", "a"].std())
    assert_identical((2 * batch - each[0])["b", "a"], 2 * batch["b", "a"] - each[0]["b", "a"])
    assert len(set(batch.feature_names())) == batch.to_pandas().shape[1]
    assert batch.vector().shape == (3, len(batch.vector_names()))
    with pytest.raises(InputError, match="same channels"):
        each[0] - scat(channels(names="ab"))


def test_a_channel_may_be_shared_by_a_batch():
    many, one, scat = skewed((3, *SKY)), skewed(SKY, 1), ScatCov(nest=True)
    c = scat({"many": many, "one": one}, mask={"many": gappy(SKY), "one": None})
    assert c["one"].batch_shape == (3,) and worst_error(c[2]["one"], scat(one)) < 1e-5


def test_files_keep_everything(tmp_path):
    a, q, u = (SkyMap(x, nest=True, unit=unit) for x, unit in zip(skewed((3, 3072)), "mKK", strict=True))
    scat = ScatCov(scales=2, channels=["E", ("95/150, (α)", "B")])
    c = scat({"95/150, (α)": a, "P": Spin2(q, u)}, jackknife=True).fft_ang()
    c = ChannelCoefficients.stack([c, c], names=["x", "y"])
    c.save(tmp_path / "c.nc")
    for again in (skyscat.load(tmp_path / "c.nc"), ChannelCoefficients.from_arrays(c.to_arrays())):
        assert again.channel_pairs == c.channel_pairs and again.names == c.names
        for pair, part in c.parts.items():
            assert again[pair].settings == part.settings
            assert_identical(again[pair], part)
            assert_identical(again.errors[pair], part.errors)


def test_a_plot_names_every_pair(tmp_path):
    c = ScatCov(nest=True)(channels(names="ab"))
    figure = c.plot(tmp_path / "c.png")
    texts = {text.get_text().strip() for text in figure.findobj(lambda artist: hasattr(artist, "get_text"))}
    assert {"a", "b", "a x b"} <= texts


def test_gradient_is_the_slope():
    scat, random = ScatCov(nest=True, dtype="float64", scales=2), np.random.default_rng(0)
    masks = {"a": gappy(SKY), "b": None, "c": None}
    start = np.array(list(channels().values()))

    def loss(x):
        c = scat({"a": x[0], "b": x[1], "c": start[2]}, mask=masks).normalized()
        values = torch.cat([c.flatten(), c["c", "a"].flatten()])
        return values @ torch.tensor(np.random.default_rng(1).normal(size=len(values)))

    x, step = torch.tensor(start[:2], requires_grad=True), 1e-8 * random.normal(size=start[:2].shape)
    loss(x).backward()
    above, below = (loss(torch.tensor(start[:2] + sign * step)) for sign in (1, -1))
    np.testing.assert_allclose(np.vdot(x.grad.numpy(), step), (above - below) / 2, rtol=1e-3)


@pytest.mark.parametrize("wanted", ["all", "cross"])
def test_features_are_named_and_ignore_units(wanted):
    fields = channels((3072,)) | {"P": Spin2(*skewed((2, 3072)))}
    scat = ScatCov(nest=True, scales=3, channels=wanted)
    features = scat.fit_transform([fields])
    assert features.shape == (1, len(set(scat.get_feature_names_out()))) and np.isfinite(features).all()
    np.testing.assert_allclose(scat.transform([fields | {"b": 1e9 * fields["b"] + 5}]), features, atol=1e-4)


def test_the_features_of_a_cross_alone_are_not_biased_by_noise():
    signal = skewed((30, 3072))
    noise = signal.std() * np.random.default_rng(5).normal(size=(2, *signal.shape))
    scat = ScatCov(nest=True, scales=1, channels="cross", amplitude=True)
    quiet, noisy = (
        scat.transform(dict(zip("ab", signal + level * noise, strict=True))) for level in (1, 1.5)
    )
    np.testing.assert_allclose(noisy.mean(axis=0), quiet.mean(axis=0), rtol=0.15)


@pytest.mark.parametrize("count", [2, 3, 4, 5, 7])
@pytest.mark.filterwarnings("ignore:with so many channels")
def test_features_stay_in_the_hundreds(count):
    grid = Grid("healpix", (12 * 256**2,))
    table = ScatCov(amplitude=True).table(grid, spins=dict.fromkeys("abcdefghi"[:count], 0))
    assert 100 < len(table.names) < 1000
