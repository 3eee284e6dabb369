"""The colours of maps, and the lettering of every figure."""

import base64

import matplotlib
import numpy as np
from matplotlib import pyplot

import skyscat
from skyscat.report.figures import drawn
from skyscat.simulate import gaussian_sky, lognormal_sky


def shades(sky, path):
    image = sky.plot(path).axes[0].images[0]
    return image.norm(image.get_array()).compressed()


def test_bright_parts_leave_the_rest_of_a_map_visible(tmp_path):
    assert np.median(shades(lognormal_sky(16, contrast=5, seed=0), tmp_path / "dust.png")) > 0.2


def test_a_gaussian_map_has_linear_colours(tmp_path):
    sky = gaussian_sky(16, slope=1, seed=0)
    norm = sky.plot(tmp_path / "cmb.png").axes[0].images[0].norm
    np.testing.assert_allclose(norm(np.linspace(norm.vmin, norm.vmax, 5)), np.linspace(0, 1, 5))


def test_a_patch_on_the_equator_has_no_negative_zero(tmp_path):
    sky = gaussian_sky(16, seed=0)
    inside = skyscat.disc_mask(sky, [(45, 0, 12)]).values == 0
    figure = sky.with_values(np.where(inside, sky.values, np.nan)).plot(tmp_path / "patch.png")
    axes = figure.axes[0]
    assert {"-5°", "0°", "+5°"} < {label.get_text() for label in axes.get_yticklabels()}
    assert axes.get_xlabel() == "Galactic coordinates"


def test_a_notebook_shows_a_figure_once(tmp_path, monkeypatch):
    """It shows a cell's value, and then the figures that pyplot still knows."""
    sky = gaussian_sky(4, seed=0)
    saved, known = sky.plot(tmp_path / "sky.png"), sky.plot()
    monkeypatch.setattr(matplotlib, "get_backend", lambda: "module://matplotlib_inline.backend_inline")
    assert pyplot.fignum_exists(known.number)
    for figure in (saved, known):
        assert base64.b64decode(figure._repr_mimebundle_()["image/png"]).startswith(b"\x89PNG")
    assert not pyplot.fignum_exists(known.number)


def test_powers_of_ten_are_formulas_and_titles_are_not():
    def draw(figure):
        axes = figure.add_subplot(title="$dust$", yscale="log")
        axes.plot([0.15, 3])

    (axes,) = drawn(draw).axes
    assert all(label.get_parse_math() for label in axes.get_yticklabels(which="both"))
    assert not axes.title.get_parse_math()


def test_a_spectrum_shows_the_correlation_even_in_bands_too_narrow_for_its_footprint():
    bins = skyscat.simulate.lognormal_bins(32, 2, correlation=0.8, slope=1, contrast=0.3, seed=0)
    outside = skyscat.disc_mask(32, [(0, 0, 25)])
    spectra = skyscat.AngularPowerSpectrum([8, 10, 12, 32, 64])
    panel = spectra(bins, mask=outside.with_values(1 - outside.values)).panels()[1]
    np.testing.assert_allclose(panel.curves[0], 0.8, atol=0.15)
    assert np.isfinite(spectra(bins).panels()[1].curves).all()
