"""What the figures of results show."""

import numpy as np
import pytest

import skyscat
from skyscat import InputError, ScatCov, SkyMap
from skyscat.errors import Remark
from skyscat.simulate import gaussian_sky, lognormal_bins, lognormal_sky


def panels(figure):
    return {axes.get_title().split()[0].rstrip(":"): axes for axes in figure.axes}


def test_results_of_other_sizes_and_units_share_panels_over_a_band(tmp_path):
    sky = lognormal_sky(32, seed=0)
    c = ScatCov()(sky, mask=skyscat.galactic_cut(sky, 30), jackknife=True)
    other = ScatCov()(SkyMap(1e20 * lognormal_sky(16, seed=1).values, nest=True))
    band = ScatCov()([gaussian_sky(32, seed=seed) for seed in range(10)])
    figure = c.plot(tmp_path / "c.png", label="$dust", others={"HI": other}, band=band)
    shown = panels(figure)
    assert list(shown) == ["power", "sparsity", "S3", "S4"]
    assert [text.get_text() for text in figure.legends[0].texts][:2] == ["$dust", "HI"]
    x, y = shown["sparsity"].lines[0].get_data()
    np.testing.assert_allclose([x, y], [c.multipoles, c.S2.mean(axis=1) / c.S1.mean(axis=1) ** 2])
    assert np.isnan(y[-1]) and shown["sparsity"].containers and shown["sparsity"].collections
    assert shown["power"].get_ylim()[1] < 1e4


def test_constant_panels_and_empty_scales_are_left_out_and_a_pair_gives_its_correlation(tmp_path):
    c = ScatCov()(lognormal_bins(16, 2, seed=0), mask=skyscat.galactic_cut(16, 30, frame="galactic"))
    shown = panels(c.normalized().plot(tmp_path / "c.png"))
    assert list(shown) == ["sparsity", "S3", "S4", "correlation"]
    expected = c["bin1", "bin2"].S2 / np.sqrt(c["bin1"].S2 * c["bin2"].S2)
    np.testing.assert_allclose(shown["correlation"].lines[0].get_ydata()[0], expected[0].mean(), atol=0.01)
    assert shown["sparsity"].get_xlim()[0] > c.multipoles[-1]
    assert "<table" in c._repr_html_()


def test_a_band_lies_under_the_points_of_its_channel(tmp_path):
    sky, *others = (lognormal_bins(16, 2, seed=seed) for seed in range(4))
    figure = ScatCov()(sky, jackknife=True).plot(tmp_path / "c.png", band=ScatCov()(others))
    axes = panels(figure)["power"]
    points = [line.get_xdata().max() for line in axes.lines if line.get_marker() == "o"]
    bands = [band.get_paths()[0].vertices[:, 0].max() for band in axes.collections if band.get_alpha()]
    assert points[0] != points[1]
    np.testing.assert_allclose(bands, np.repeat(points, 2))


def test_a_band_of_another_channel_is_pointed_out(tmp_path):
    sky = lognormal_sky(8, seed=0)
    with pytest.warns(Remark, match="the band of I is not drawn"):
        ScatCov()({"T": sky}).plot(tmp_path / "c.png", band=ScatCov()([{"I": sky}] * 2))


@pytest.mark.parametrize("wrong", ["others", "band", "label", "kind"])
def test_what_cannot_be_drawn_is_refused(wrong, tmp_path):
    c = ScatCov()(sky := lognormal_sky(8, seed=0))
    arguments = {
        "others": {"others": [c]},
        "band": {"band": c},
        "label": {"band": {"absent": c}},
        "kind": {"others": {"C_l": skyscat.AngularPowerSpectrum()(sky)}},
    }
    with pytest.raises(InputError):
        c.plot(tmp_path / "c.png", **arguments[wrong])
    assert not list(tmp_path.iterdir())


def test_deviations_that_cannot_be_judged_are_pale_enough_to_read(tmp_path):
    sky, *others = (lognormal_sky(8, seed=seed) for seed in range(6))
    with pytest.warns(Remark, match="5 null skies"):
        test = skyscat.null_test(sky, others)
    (image,) = test.plot(tmp_path / "test.png").axes[0].images
    assert image.to_rgba(image.get_array().compressed())[:, :3].mean(axis=1).min() > 0.4
