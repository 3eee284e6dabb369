"""Verdicts must survive, or name, an instrument that the training did not have."""

import csv
import functools

import healpy as hp
import numpy as np
import pytest
from learn.populations import APART, fields, observed_through, skies, trained
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter

import skyscat
from skyscat import InputError, ScatCov, SkyClassifier, SkyMap, SkyRegressor
from skyscat.errors import Remark
from skyscat.learn.deviations import white_noise_of
from skyscat.learn.nuisances import Instrument
from skyscat.maps.grid import Grid
from skyscat.maps.smoothing import smoothed
from skyscat.pipeline import Reading, as_field
from skyscat.simulate import gaussian_sky, lognormal_sky, shell_sky
from skyscat.simulate.catalog import SkyClass

NSIDE, PIXEL = 16, 220  # arcminutes
NEAR = (SkyClass(2.6, 0.5), SkyClass(3.0, 0.5))


def observed(maps, beam=0.0, noise=0.0):
    """See skies through a beam whose FWHM is in pixels, and with white noise."""
    return observed_through(maps, np.radians(beam * PIXEL / 60), noise)


def misled(verdict, labels):
    return np.mean((verdict.labels != labels) & (verdict.probabilities.max(axis=-1) > 0.9) & ~verdict.unlike)


@pytest.fixture(scope="module")
def tolerant():
    return SkyClassifier().fit(*skies(NEAR, 80, nside=NSIDE))


@pytest.fixture(scope="module")
def exact():
    return SkyClassifier(exact=True).fit(*skies(NEAR, 80, nside=NSIDE))


@pytest.fixture(scope="module")
def new():
    return skies(NEAR, 15, seed=1, nside=NSIDE)


def test_a_pixel_of_smoothing_misleads_only_an_exact_model(tolerant, exact, new):
    seen = observed(new[0], beam=1)
    assert exact.score(seen, new[1]) < 0.7
    verdict = tolerant.classify(seen)
    assert np.mean(verdict.labels == new[1]) > 0.85
    assert verdict.unlike.mean() < 0.15


def test_the_score_for_an_exact_instrument_is_an_exact_models(tolerant, exact):
    assert tolerant.held_out_.exact_accuracy == exact.held_out_.accuracy
    assert f"{exact.held_out_.accuracy:.1%} for an exactly" in str(tolerant.held_out_)


@pytest.mark.parametrize(("beam", "noise", "named"), [(3, 0, "a beam of"), (0, 0.15, None), (2, 0.05, None)])
def test_a_wrong_instrument_is_not_believed(tolerant, new, beam, noise, named):
    verdict = tolerant.classify(observed(new[0], beam, noise))
    assert misled(verdict, new[1]) == 0
    assert np.median(verdict.beam) == pytest.approx(beam * PIXEL, abs=0.8 * PIXEL)
    if named:
        assert verdict.unlike.all() and verdict.outside.all()
        assert named in verdict.summaries()[0]


def test_no_instrument_is_blamed_for_a_sky_of_another_kind(tolerant, data, tmp_path):
    verdict = tolerant.classify(data / "sky/planck_ebv_nside256_ring.fits.gz")
    assert verdict.unlike and not verdict.outside and "appears" not in verdict.summaries()[0]
    verdict.save(tmp_path / "verdict.csv")
    (row,) = csv.DictReader((tmp_path / "verdict.csv").read_text().splitlines())
    assert row["apparent_beam"] == row["apparent_noise"] == row["apparent_distance"] == ""


@pytest.fixture(scope="module")
def shells(data):
    """Give a function that makes skies of turbulence, of unit deviation, and their labels."""
    names = "ms0.7_ma2.0", "ms2.0_ma2.0", "ms4.0_ma2.0"

    @functools.cache
    def make(times, radius, count):
        cubes = [skyscat.read_cube(data / f"mhd/{n}_t{t}.npz", hdu="density") for n in names for t in times]
        random = np.random.default_rng(0)
        maps = [shell_sky(cube, 32, radius, centre=random.uniform(0, 64, 3)) for cube in cubes * count]
        maps = [sky.with_values(sky.values / sky.values.std()) for sky in maps]
        return maps, np.tile(np.repeat(names, len(times)), count)

    return make


@pytest.fixture(scope="module")
def of_turbulence(shells):
    return SkyClassifier().fit(*shells((2, 3, 4), 32, 16))


@pytest.mark.parametrize("ratio", [0.65, 1, 1.5])
def test_another_distance_is_read_and_not_believed(of_turbulence, shells, ratio):
    maps, labels = shells((5,), 32 * ratio, 8)
    verdict = of_turbulence.classify(maps)
    assert np.nanmedian(verdict.apparent["distance"]) == pytest.approx(ratio, rel=0.2)
    assert misled(verdict, labels) == 0
    assert (np.median(verdict.novelty) > 2) == (ratio != 1)
    assert ("times the distance (the model allows" in "".join(verdict.summaries())) == (ratio != 1)


def test_twice_the_allowed_noise_is_flagged(of_turbulence, shells):
    """These skies are allowed 0.04 to 0.07."""
    assert of_turbulence.classify(observed(shells((5,), 32, 8)[0], noise=0.12)).outside.mean() > 0.8


def test_log_names_the_noise_and_survives_a_beam():
    maps = [lognormal_sky(NSIDE, slope=1 + k % 2, contrast=4, seed=k) for k in range(8)]
    assert SkyClassifier(map_transform="log", beam=PIXEL).fit(maps, [0, 1] * 4).held_out_.accuracy == 1
    with pytest.raises(InputError, match="is positive, but the noise that the training adds"):
        SkyClassifier(map_transform="log", noise=0.05).fit(maps, [0, 1] * 4)


def test_finer_training_maps_cost_a_scale_only_if_they_tell_the_labels():
    (maps, labels), (fine, _) = (skies(APART, 6, nside=nside) for nside in (NSIDE, 2 * NSIDE))

    def features(training):
        return len(SkyClassifier(nside=NSIDE, exact=True).fit(training, labels).feature_names_)

    assert features(maps[:-1] + fine[-1:]) == features(maps)
    with pytest.warns(Remark, match="6 of 12 training maps were averaged down"):
        assert features(maps[:6] + fine[6:]) < features(maps)


def test_a_model_of_ranges_reads_the_instrument_and_is_stored(new, tmp_path):
    model = SkyClassifier(beam=(0, 2 * PIXEL), noise=(0.05, 0.15)).fit(*skies(APART, 20, nside=NSIDE))
    maps, labels = skies(APART, 8, seed=1, nside=NSIDE)
    seen = observed(maps, 1.5, 0.1)
    verdict = model.classify(seen)
    assert np.mean(verdict.labels == labels) > 0.9 and verdict.unlike.mean() < 0.15
    assert np.median(verdict.noise) == pytest.approx(0.1, rel=0.1)
    assert np.median(verdict.beam) == pytest.approx(1.5 * PIXEL, rel=0.1)
    model.save(tmp_path / "model.nc")
    loaded = skyscat.load(tmp_path / "model.nc")
    again = loaded.classify(seen)
    assert (loaded.beam, again.summaries()) == (model.beam, verdict.summaries())
    assert_allclose(again.probabilities, verdict.probabilities)


def test_cells_carry_the_doubt_about_their_map():
    model = trained(APART, 20, 2)
    maps = skies(APART, 3, seed=1)[0]
    smooth = [SkyMap(hp.smoothing(sky.ring(), np.radians(5.5)), nest=False) for sky in maps]
    clean, doubted = model.classify(maps), model.classify(smooth)
    assert clean.unlike.mean() < 0.05 and clean.probabilities.max(axis=-1).mean() > 0.9
    assert doubted.unlike.all() and doubted.probabilities.max(axis=-1).mean() < 0.8
    halves = maps[0].with_values(np.r_[maps[0].values[:6144], maps[-1].values[6144:]])
    assert model.classify(halves).unlike.mean() < 0.2  # only those on the seam


def test_a_finer_map_gets_the_verdict_of_its_average(tolerant):
    fine = [lognormal_sky(2 * NSIDE, slope=3, contrast=0.5, seed=7), gaussian_sky(2 * NSIDE, slope=1, seed=7)]
    direct = tolerant.classify(fine)
    averaged = tolerant.classify([SkyMap(hp.ud_grade(sky.ring(), NSIDE), nest=False) for sky in fine])
    assert_allclose(direct.novelty, averaged.novelty, atol=1e-2)
    assert_allclose(direct.probabilities, averaged.probabilities, atol=1e-3)
    assert direct.unlike.tolist() == [False, True]


def test_images_take_a_beam_in_pixels():
    (images, labels), (new, truth) = fields("2d", 12), fields("2d", 5, seed=1)
    blurred = gaussian_filter(new, (0, 2, 2))
    assert SkyClassifier(ScatCov("2d"), exact=True).fit(images, labels).score(blurred, truth) == 0.5
    assert SkyClassifier(ScatCov("2d"), beam=2 * 2.355).fit(images, labels).score(blurred, truth) >= 0.9


@pytest.mark.parametrize("beam", [1, 2.5])
def test_smoothing_among_neighbours_is_nearly_a_gaussian_beam(beam):
    alm = np.zeros(hp.Alm.getsize(20), complex)
    alm[hp.Alm.getidx(20, 12, 5)] = 1
    sky = SkyMap(hp.alm2map(alm, NSIDE), nest=False)
    found = smoothed(as_field(sky, "healpix"), beam, roughly=True).scalar.components[0]
    expected = hp.gauss_beam(np.radians(beam * PIXEL / 60), 12)[12]
    assert 1 - found @ sky.values / (sky.values @ sky.values) == pytest.approx(1 - expected, rel=0.1)


@pytest.mark.parametrize(("geometry", "shape"), [("healpix", 12288), ("2d", (90, 110)), ("1d", 9000)])
def test_the_level_of_white_noise_is_found(geometry, shape):
    field = as_field(np.random.default_rng(0).normal(5, 0.3, shape), geometry, nest=True)
    assert white_noise_of(field.scalar, field.grid) == pytest.approx(0.3, rel=0.05)


def test_noise_follows_a_map_of_depth(tmp_path):
    maps, labels = skies(APART, 4, nside=NSIDE)
    depth = SkyMap(np.repeat([0.2, 1.0], 6 * (2 * NSIDE) ** 2), nest=True)  # twice as fine, so twice as noisy
    SkyClassifier(noise=depth).fit(maps, labels).save(tmp_path / "model.nc")
    (noisy,) = skyscat.load(tmp_path / "model.nc").measured(maps[:1], simulated=True)
    assert_allclose((noisy.values - maps[0].values).reshape(2, -1).std(axis=1), [0.1, 0.5], rtol=0.07)


def test_copies_fill_the_ranges():
    ranges = {"beam": (110, 660), "noise": (0.1, 0.4)}
    instrument = Instrument.of(ranges | {"exact": False}, Grid("healpix", (3072,)), None)
    random = np.random.default_rng(0)
    beams, noises = (np.ravel([each.drawn(random) for _ in range(200)]) for each in instrument.nuisances[:2])
    assert_allclose([beams.min(), beams.max(), noises.min(), noises.max()], [0.5, 3, 0.1, 0.4], rtol=0.05)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"beam": (3, 1)}, "a range from low to high"),
        ({"beam": "wide"}, "beam must be"),
        ({"noise": (0, np.inf)}, "noise must be"),
        ({"noise": SkyMap(np.ones(48), nest=True)}, "the map of noise: has the shape"),
        ({"noise": SkyMap(-np.ones(3072), nest=True)}, "none negative"),
        ({"exact": "yes"}, "exact must be"),
    ],
)
def test_a_bad_instrument_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        SkyClassifier(**options).fit(*skies(APART, 4, nside=NSIDE))


def noisy_fields(count, seed, noise=1.0):
    """Give fields of zero mean, whose labels are the log amplitudes of a signal under noise."""
    random = np.random.default_rng(seed)
    labels = random.uniform(-0.3, 0.3, count)
    signals = (gaussian_sky(NSIDE, slope=1, seed=random).values - 1 for _ in labels)
    maps = (
        np.exp(a) * s / s.std() + random.normal(0, noise, 3072) for a, s in zip(labels, signals, strict=True)
    )
    return [SkyMap(values, nest=True, unit="K") for values in maps], labels


def test_error_bars_hold_when_the_noise_is_a_tenth_off():
    training, (maps, labels) = noisy_fields(100, 0), noisy_fields(40, 1, noise=1.1)
    covered = []
    for choice in (True, False):
        model = SkyRegressor(ScatCov(scales=2, amplitude=True), centres=0, exact=choice)
        values, errors = model.fit(*training).predict(maps, True)
        covered.append(np.mean(abs(values - labels) < 2 * errors))
    assert covered[0] < 0.8 and covered[1] >= 0.9


def test_an_amplitude_is_kept_in_the_unit_of_the_training():
    (training, labels), (maps, truth) = noisy_fields(60, 0), noisy_fields(10, 1)
    with pytest.warns(Remark, match="amplitude=True"):
        without = SkyRegressor(centres=0).fit(training, labels)
    model = SkyRegressor(ScatCov(amplitude=True), centres=0).fit(training, labels)
    values = model.predict(maps)
    assert np.linalg.norm(values - truth) < np.linalg.norm(without.predict(maps) - truth) / 2
    assert_allclose(
        model.predict([SkyMap(m.values * 1e3, nest=True, unit="mK") for m in maps]), values, atol=1e-4
    )
    with pytest.raises(InputError, match="Jy"):
        model.predict(SkyMap(maps[0].values, nest=True, unit="Jy"))


def test_copies_in_another_unit_or_precision_share_a_fold():
    maps = skies(APART, 4, nside=NSIDE)[0]
    copies = [sky.with_values((1e6 * sky.values - 3).astype(np.float32)) for sky in maps]
    assert SkyClassifier(exact=True).fit(maps + copies, [0, 1] * 8).held_out_.groups == 8


def test_a_constant_cell_gets_no_verdict_even_with_noise_in_the_training():
    maps, labels = skies(APART, 4, nside=NSIDE)
    flat = [sky.with_values(np.r_[np.full(256, 0.1), sky.values[256:]]) for sky in maps]
    model = SkyClassifier(cells=1, noise=0.01, keep_zeros=True).fit(flat, labels)
    assert model.held_out_.confusion.sum() == 8 * 11
    assert_array_equal(model.classify(flat[0]).seen, np.arange(12) > 0)


def test_files_are_read_from_the_column_of_the_training(tmp_path):
    maps, labels = skies(APART, 4, nside=NSIDE)
    paths = [tmp_path / f"{index}.fits" for index in range(8)]
    for path, other, sky in zip(paths, maps[::-1], maps, strict=True):
        hp.write_map(path, [other.ring(), sky.ring()], column_names=["A", "B"], dtype=float)
    SkyClassifier().fit(paths, labels, reading=Reading(("B",))).save(tmp_path / "model.nc")
    model = skyscat.load(tmp_path / "model.nc")
    assert_allclose(model.predict_proba(paths), model.predict_proba(maps))
    assert_allclose(
        model.classify(paths, reading=Reading(("A",))).novelty, model.classify(maps[::-1]).novelty
    )
    maps[0].save(tmp_path / "alone.fits")
    assert_allclose(model.predict_proba(tmp_path / "alone.fits"), model.predict_proba(maps[0]), atol=1e-4)
    hp.write_map(tmp_path / "others.fits", [maps[0].ring()] * 2, column_names=["C", "D"], dtype=float)
    with pytest.raises(InputError, match="the model was trained on that one"):
        model.predict(tmp_path / "others.fits")


def test_channels_are_matched_by_name():
    maps, labels = skies(APART, 4, nside=NSIDE)
    pairs = [{"a": sky, "b": maps[0]} for sky in maps]
    model = SkyClassifier(ScatCov(scales=2)).fit(pairs, labels)
    assert_array_equal(model.predict_proba({"b": maps[0], "a": maps[5]}), model.predict_proba(pairs[5]))
    with pytest.raises(InputError, match="has one field, and must have the same channels as .*: a, b"):
        model.predict(maps[0])


def test_a_survey_of_two_small_fields_trains_without_a_distance():
    discs = (hp.query_disc(1024, hp.ang2vec(lon, 30, lonlat=True), 0.025, nest=True) for lon in (10, 60))
    pixels, random, labels = np.sort(np.concatenate(list(discs))), np.random.default_rng(0), [0.3, 0.8] * 4
    maps = [SkyMap(random.lognormal(0, s, len(pixels)), pixels=pixels, nside=1024, nest=True) for s in labels]
    verdict = SkyClassifier(ScatCov(scales=2)).fit(maps, labels).classify(maps[0])
    assert np.isnan(verdict.apparent["distance"]) and verdict.beam < 1 and not verdict.unlike


def test_a_zoom_that_leaves_nothing_of_an_image_does_not_stop_the_training():
    random, labels = np.random.default_rng(0), [1, 2] * 4
    images = [
        np.pad(gaussian_filter(random.normal(size=(24, 24)), s), (0, 200), constant_values=np.nan)
        for s in labels
    ]
    model = SkyClassifier(ScatCov(scales=2, geometry="2d")).fit(images, labels)
    assert_array_equal(model.predict(images), labels)


@pytest.mark.parametrize("cells", [None, 8])
def test_a_patch_trains_alike_as_a_list_and_within_a_whole_sky(cells):
    pixels = np.arange(4 * 64**2, 6 * 64**2)
    rows = np.random.default_rng(0).standard_normal((7, len(pixels)))
    rows = np.exp(rows * np.array([0.3, 0.6] * 3 + [0.45])[:, None])
    listed = [SkyMap(row, pixels=pixels, nside=256, nest=True) for row in rows]
    whole = [SkyMap(sky.values, nest=True) for sky in listed]
    models = [SkyClassifier(ScatCov(scales=3), cells=cells, beam=30) for _ in range(2)]
    found = [
        m.fit(maps[:6], [0, 1] * 3).predict_proba(maps[6:])
        for m, maps in zip(models, (listed, whole), strict=True)
    ]
    assert_allclose(*found, rtol=1e-4)


def test_a_class_that_is_seen_through_the_patch_of_another_gets_the_same_beam():
    rows = np.random.default_rng(0).standard_normal((4, 12 * 256**2), np.float32)
    maps = [SkyMap(row, nest=True) for row in rows]
    patch, wide = (SkyMap(np.arange(rows.shape[1]) < count, nest=True) for count in (2 * 64**2, 4 * 256**2))
    evened, alike = (
        SkyClassifier(ScatCov(scales=3), beam=30, exact=True).fit(maps, [0, 1] * 2, masks=masks * 2)
        for masks in ([patch, wide], [patch, patch])
    )
    assert_allclose(evened.model_.discriminant.means, alike.model_.discriminant.means, atol=1e-6)
