"""Class maps, read back from their pictures and compared with healpy's projections."""

import dataclasses

import healpy as hp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import skyscat
from skyscat import ScatCov, SkyMap
from skyscat.learn.verdicts import footprint_of, outline_of
from skyscat.maps.grid import Grid
from skyscat.report import figures, html, regions
from skyscat.report.sky import view_of
from skyscat.report.words import departures_in_words
from skyscat.simulate import lognormal_sky

SLOPES = [2, 3] * 5


def directions(nside):
    return np.transpose(hp.pix2vec(nside, np.arange(12 * nside**2), nest=True))


def cap(nside, longitude, latitude, radius):
    inside = directions(nside) @ hp.ang2vec(longitude, latitude, lonlat=True) > np.cos(np.radians(radius))
    return SkyMap(np.where(inside, 1, np.nan), nest=True, frame="icrs")


@dataclasses.dataclass
class Cells:
    classes: list
    probabilities: np.ndarray

    def maps(self, index):
        columns = {f"P_{c}": p for c, p in enumerate(self.probabilities)}
        columns["UNLIKE"] = columns["BETWEEN"] = 0 * self.probabilities[0]
        return {name: SkyMap(values, nest=True, frame="icrs") for name, values in columns.items()}


def drawn(cells, sky):
    return figures.drawn(lambda figure: regions.draw_class_map(figure, cells, 0, sky))


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


@pytest.fixture(scope="module")
def model():
    skies = [lognormal_sky(32, slope=slope, seed=seed) for seed, slope in enumerate(SLOPES)]
    return skyscat.SkyClassifier(ScatCov(scales=2), cells=2, exact=True).fit(skies, SLOPES)


def test_a_smooth_field_is_recovered_and_stays_within_the_mask_and_the_judged_cells():
    axis, sky = np.array([0.6, 0, 0.8]), cap(64, 30, 0, 120)
    p = (1 + directions(4) @ axis) / 2
    p[17] = np.nan
    picture = regions.CellPicture(Cells("ab", np.array([p, 1 - p])).maps(0), sky)
    on_sky = np.isfinite(picture.view.directions[..., 0])
    found, vectors = picture.smooth("P_0")[on_sky], picture.view.directions[on_sky]
    pixels = hp.vec2pix(64, *vectors.T, nest=True)
    expected = np.where(pixels // 256 == 17, np.nan, sky.values[pixels] * (1 + vectors @ axis) / 2)
    assert_allclose(found, expected, atol=0.025)  # blocks of cells would be out by 0.08


@pytest.mark.parametrize("nside", [1, 2])
def test_a_lone_cell_keeps_its_class(nside):
    for lone in 0, 5 * nside**2, 12 * nside**2 - 1:
        p = 1.0 * (np.arange(12 * nside**2) == lone)
        picture = regions.CellPicture(Cells("ab", np.array([p, 1 - p])).maps(0), cap(8, 0, 0, 180))
        assert np.nanmax(picture.smooth("P_0")) > 0.85


def test_a_sure_region_paints_no_islands_in_a_doubtful_one():
    height = directions(4) @ [0.6, 0, 0.8]
    p = np.where(height > 0, [[1], [0]], [[0.499], [0.501]])
    picture = regions.CellPicture(Cells("ab", p).maps(0), cap(8, 0, 0, 180))
    far = picture.view.directions @ [0.6, 0, 0.8] < -0.25
    assert picture.probabilities(2).argmax(axis=0)[far].all()


@pytest.mark.parametrize("centre", [(2, 30), (100, -85)])
def test_the_ticks_of_a_footprint_name_the_coordinates_beside_them(centre):
    sky = cap(64, *centre, 15)
    axes = drawn(Cells("ab", np.full((2, 3072), 0.5)), sky).axes[0]
    picture = view_of(sky).directions
    edges = (axes.xaxis, picture[0], 0), (axes.yaxis, picture[:, 0], 1)
    for axis, edge, which in edges:
        for place, label in zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=True):
            angle = hp.vec2ang(edge[int((place + 1) / 2 * len(edge))], lonlat=True)[which][0]
            assert abs((angle - float(label.get_text()[:-1]) + 180) % 360 - 180) < 0.7
    assert len(axes.get_xticks()) and len(axes.get_yticks()) and "ICRS" in axes.get_xlabel()


def test_many_long_names_are_spelt_out_and_their_numbers_lie_in_their_regions():
    names = [f"turbulence of sonic Mach number {k}, seen from $far$" for k in range(14)]
    best = (directions(4) @ directions(2)[::3][:14].T).argmax(axis=1)
    figure = drawn(Cells(names, np.eye(14)[best].T), cap(8, 0, 0, 180))
    assert [" ".join(text.split()) for text in legend(figure)] == [f"{k}: {n}" for k, n in enumerate(names)]
    numbers = [text for text in figure.axes[0].texts if text.get_text().isdigit()]
    places = [hp.projector.MollweideProj().xy2vec(*text.get_position()) for text in numbers]
    right = [
        best[hp.vec2pix(4, *v, nest=True)] == int(t.get_text()) for v, t in zip(places, numbers, strict=True)
    ]
    assert len(right) >= 14 and np.mean(right) > 0.9


def test_python_and_the_command_draw_one_picture_with_the_maps_own_mask(model, tmp_path):
    sky, mask = lognormal_sky(32, slope=2, seed=50), skyscat.disc_mask(32, [(40, 20, 35)])
    verdict = model.classify(sky, mask=mask)
    assert_array_equal(np.nan_to_num(verdict.footprint().values), mask.values)
    verdict = dataclasses.replace(
        verdict, between=1.0 * (np.arange(48) > 40), novelty=verdict.novelty.clip(max=0)
    )
    assert {"on a border", "masked"} < {*legend(verdict.plot(tmp_path / "python.png"))}
    html.write_plot(tmp_path / "command.png", model, verdict, sky)
    assert (tmp_path / "python.png").read_bytes() == (tmp_path / "command.png").read_bytes()


def test_a_map_that_was_not_classified_cannot_be_drawn(model):
    with pytest.raises(skyscat.InputError, match="index must be"):
        model.classify(lognormal_sky(32, slope=2, seed=50)).plot(index=1)


def test_the_noise_of_a_column_density_is_worded_by_its_power_of_ten():
    sky = lognormal_sky(32, slope=3, seed=50)
    noisy = 1e20 * (sky.values / sky.values.std() + 0.2 * np.random.default_rng(0).normal(size=12288))
    skies = [lognormal_sky(32, slope=slope, seed=seed) for seed, slope in enumerate(SLOPES)]
    verdict = skyscat.SkyClassifier().fit(skies, SLOPES).classify(sky.with_values(noisy))
    assert "e+19" in verdict.summaries()[0]


@pytest.mark.parametrize("listed", [False, True])
def test_a_large_footprint_is_sampled(listed, monkeypatch):
    monkeypatch.setattr("skyscat.learn.verdicts._MOST_PIXELS", 1000)
    sky = cap(64, 10, 10, 60)
    pixels = np.flatnonzero(sky.values == 1)
    field = (SkyMap(np.ones(len(pixels)), nest=True, pixels=pixels, nside=64) if listed else sky).to_field()
    assert_array_equal(footprint_of(outline_of(field), None).values, sky.values[::16])


def test_the_report_says_what_makes_a_sky_unlike(model, tmp_path):
    sky = lognormal_sky(32, slope=6, seed=50)
    verdict = model.classify(sky)
    html.write_report(tmp_path / "page.html", model, [("steep", sky)], verdict)
    assert verdict.unlike.sum() > 24
    assert f"of the {verdict.unlike.sum()} flagged cells, the " in (tmp_path / "page.html").read_text()


def test_the_report_gives_the_share_of_a_mask_that_is_finer_than_the_model():
    skies = [lognormal_sky(32, slope=slope, seed=seed) for seed, slope in enumerate(SLOPES)]
    half = SkyMap(1.0 * (np.arange(12288) < 6144), nest=True)
    model = skyscat.SkyClassifier(nside=16, exact=True).fit(skies, SLOPES, mask=half)
    assert html._settings(model)["mask"] == "leaves 50% of the sky"


def test_features_are_gathered_by_family_and_side():
    table = ScatCov(scales=3).table(Grid.sphere(32), 2)
    names = ["slope[0,1]", "sparsity[0,0]", "slope[1,2]", "slope[0,1]", ""]
    first, *rest = departures_in_words(table, names, np.array([4, -9, 6, -3, np.nan]))
    low, high = table.wavelengths[[0, 2]]
    assert str(first) == (
        "the steepness of the power spectrum (slope) is high at "
        f"wavelengths of {low:.3g}° to {high:.3g}°, by 5.0 deviations"
    )
    assert first.samples == 2 and [other.deviations for other in rest] == [-9, -3]


def test_every_texture_is_put_in_words():
    table = ScatCov(scales=3).table(Grid.sphere(32), 2)
    names = [name for name in table.names if name.startswith("texture")]
    meanings = {name: departures_in_words(table, [name], np.ones(1))[0].meaning for name in names}
    assert meanings["texture[strong*strong*strong]"] == "skewness of the pixels' sharpness (texture)"
    assert meanings["texture[bowl*rough]"] == "covariance of the pixels' hollowness and roughness (texture)"
    assert len(meanings) == 63 and "[" not in "".join(meanings.values())
