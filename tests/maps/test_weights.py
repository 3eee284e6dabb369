"""Weights as inverse variances, against weighted sums and the noise that they imply."""

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from fields import assert_identical, skewed, worst_error
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import skyscat
from skyscat import ScatCov, SkyMap, Spin2
from skyscat.maps.grid import Grid
from skyscat.maps.trust import trusted
from skyscat.maps.weights import as_weights
from skyscat.pipeline import Masking, Reading, Survey, Treatment, as_field
from skyscat.work.ranks import World

NSIDE = 64
PIXELS = np.arange(12 * NSIDE**2)
HEIGHT = np.array([0.48, 0.6, 0.64]) @ hp.pix2vec(NSIDE, PIXELS, nest=True)  # about an axis off the grid's
SHAPES = {"healpix": PIXELS.shape, "2d": (150, 130), "1d": (15001,)}
SPHERE = Grid.sphere(NSIDE)
seeds = st.integers(0, 1000)


def scattering(geometry="healpix", scales=3):
    return ScatCov(geometry, scales=scales, nest=True if geometry == "healpix" else None)


def noise_gain(scat, weights, **call):
    """Give S2 of noise of variance 1 / weight, over what the weighted mean of that variance would give."""
    white = np.random.default_rng(0).normal(size=(4, *weights.shape))
    found, unit = scat(white / np.sqrt(weights), mask=weights, **call), scat(white)
    return found.mean().iso_mean().S2 / unit.mean().iso_mean().S2 * weights.mean()


@pytest.mark.parametrize("geometry", SHAPES)
@pytest.mark.parametrize("faint", [0.002, 0.05])
def test_nearly_empty_pixels_feed_no_noise_to_their_neighbours(geometry, faint):
    weights = np.where(np.random.default_rng(1).random(SHAPES[geometry]) < 0.03, faint, 1)
    assert_allclose(noise_gain(scattering(geometry), weights), 1, atol=0.05)


def test_nor_to_a_baseline():
    random = np.random.default_rng(1)
    white, weights = random.normal(size=(128, 128)), np.where(random.random((128, 128)) < 0.03, 0.002, 1)
    spectrum = skyscat.PowerSpectrum()
    found = spectrum(white / np.sqrt(weights), mask=weights)
    assert_array_equal(found.power, spectrum(white, mask=weights == 1).power)


@pytest.mark.parametrize(("faint", "leak"), [(0.002, 0.16), (0.02, 0.23)])
def test_a_shallow_half_is_measured_and_leaks_little_into_the_deep_one(faint, leak):
    scat, weights = scattering(), np.where(HEIGHT > 0, 1, faint)
    assert_allclose(noise_gain(scat, weights), 1, atol=leak)
    assert np.isfinite(scat(skewed(len(PIXELS)), mask=weights, cells=1).S2).all()


@pytest.mark.parametrize("geometry", SHAPES)
@pytest.mark.parametrize("heavy", [2e4, 1e12])
def test_one_heavy_weight_changes_nothing(geometry, heavy):
    scat, x, weights = scattering(geometry), skewed(SHAPES[geometry]), np.ones(SHAPES[geometry])
    weights.flat[weights.size // 3] = heavy
    assert_identical(scat(x, mask=weights), scat(x))


@pytest.mark.parametrize("area", [0.001, 0.01, 0.1])
def test_a_deep_field_hides_little_and_loses_no_scale(area):
    scat, x = scattering(scales=5), np.random.default_rng(0).normal(size=len(PIXELS))
    weights = np.where(1 - 2 * area < HEIGHT, 1, 1e-4)
    assert (trusted(weights, SPHERE) == 0).mean() < area
    assert np.isfinite(scat(x, mask=weights).S2).all()
    far = HEIGHT.reshape(12, -1).max(axis=1) < 0
    assert_allclose(scat(x, mask=weights, cells=1).S2[far, :2], scat(x, cells=1).S2[far, :2], rtol=1e-3)


def test_a_deep_field_hides_no_feature():
    scat, x = scattering(scales=4), np.random.default_rng(0).normal(size=len(PIXELS))
    found = scat.features(x, mask=np.where(HEIGHT > 0.998, 1e3, 1))[1]
    assert_array_equal(np.isnan(found), np.isnan(scat.features(x)[1]))


def test_a_deep_field_hides_no_cell_from_a_model():
    skies = [SkyMap(skewed(12 * 32**2, seed) ** (1 + seed % 2), nest=True) for seed in range(7)]
    model = skyscat.SkyClassifier(ScatCov(scales=2), cells=1, exact=True).fit(skies[1:], [1, 0] * 3)
    verdicts = model.classify(skies[0], mask=SkyMap(np.where(HEIGHT[::4] > 0.98, 1e4, 1), nest=True))
    assert np.isfinite(verdicts.probabilities).all() and (verdicts.sky > 0.9).all()


def cells_file(path, pixels, nside=NSIDE, **columns):
    table = fits.table_to_hdu(Table({"UNIQ": 4 * nside**2 + pixels, **columns}))
    table.header.update(PIXTYPE="HEALPIX", ORDERING="NUNIQ", COORDSYS="C")
    table.writeto(path, overwrite=True)
    return path


def averaged_by(route, values, folder):
    """Bring a sky of `NSIDE` to a quarter of that, before it meets any mask."""
    sky = SkyMap(values, nest=True, frame="icrs")
    if route == "multi-order":
        return skyscat.read_map(cells_file(folder / "sky.fits", PIXELS, VALUE=values), nside=16)
    if route == "odd":
        holders = hp.vec2pix(NSIDE, *hp.pix2vec(48, np.arange(12 * 48**2)), nest=True)
        np.save(folder / "odd.npy", values[holders])
        return skyscat.read_map(folder / "odd.npy", nest=False, frame="icrs", nside=16)
    if route == "partial":
        return SkyMap(values[:9000], pixels=PIXELS[:9000], nside=NSIDE, nest=True, frame="icrs").degraded(16)
    if route == "polarised":
        return Spin2(sky, sky.with_values(values**2)).degraded(16)
    if route == "only u":
        return Spin2(SkyMap(skewed(12 * 16**2), nest=True, frame="icrs"), sky.degraded(16))
    twice = sky.degraded(32).degraded(16)
    return [twice, twice.with_values(np.log(twice.values))]


@pytest.mark.parametrize("form", ["map", "moc"])
@pytest.mark.parametrize("route", ["multi-order", "odd", "partial", "polarised", "only u", "batch"])
def test_a_source_that_was_averaged_into_a_pixel_is_hidden_with_it(route, form, tmp_path):
    seen, values = PIXELS % 997 > 0, skewed(len(PIXELS), 0)
    mask = SkyMap(seen, nest=True) if form == "map" else cells_file(tmp_path / "moc.fits", PIXELS[seen])
    plain, bright = (
        scattering(scales=2)(averaged_by(route, np.where(seen, 1, gain) * values, tmp_path), mask=mask)
        for gain in (1, 1e3)
    )
    assert_array_equal(plain.vector(), bright.vector())


def test_a_cut_and_a_disc_hide_all_of_the_averaged_pixels_that_they_touch():
    sky = SkyMap(skewed(len(PIXELS)), nest=True, frame="galactic").degraded(16)
    seen = abs(hp.pix2ang(NSIDE, PIXELS, nest=True, lonlat=True)[1]) > 11
    seen[hp.query_disc(NSIDE, hp.ang2vec(40, 50, lonlat=True), np.radians(9), nest=True)] = False
    weights = Masking(galactic_cut=11, discs=((40, 50, 9),)).on(sky.grid)
    assert_array_equal(weights, seen.reshape(-1, 16).all(axis=1))


def test_a_footprint_is_followed_to_the_first_pixels_of_a_small_patch(tmp_path):
    nside, pixels = 8192, np.arange(64**2)
    sky = SkyMap(skewed(len(pixels)), pixels=pixels, nside=nside, nest=True, frame="icrs").degraded(1024)
    seen = pixels % 997 > 0
    weights = as_field(sky, "healpix", mask=cells_file(tmp_path / "moc.fits", pixels[seen], nside)).footprint
    assert_array_equal(weights, seen.reshape(-1, 64).all(axis=1))


def test_the_key_of_a_models_masks_holds_in_another_process():
    here, there = (Masking(galactic_cut=10, trained_on=Grid("healpix", (192,), ranks=World())) for _ in "ab")
    assert here.key == there.key != Masking(galactic_cut=10, trained_on=Grid.sphere(4, "icrs")).key


def test_stars_within_the_pixels_that_were_averaged_hide_nothing():
    sky = SkyMap(skewed(12 * 16**2, 0), nest=True).degraded(8)
    stars = SkyMap(PIXELS % 97 > 0, nest=True)
    shares = stars.values.reshape(sky.values.size, -1).mean(axis=1)
    assert worst_error(scattering()(sky, mask=stars), scattering()(sky, mask=shares)) < 1e-5


@pytest.mark.parametrize("form", ["map", "moc"])
def test_what_a_models_fine_mask_hid_stays_hidden_on_a_finer_map(form, tmp_path):
    fine = SkyMap(PIXELS % 97 > 0, nest=True, frame="icrs")
    mask = fine if form == "map" else cells_file(tmp_path / "moc.fits", PIXELS[PIXELS % 97 > 0])
    skies = [fine.with_values(skewed(len(PIXELS), seed) ** (1 + seed % 2)) for seed in range(7)]
    coarse = [sky.degraded(16) for sky in skies]
    skyscat.SkyClassifier(ScatCov(scales=2), exact=True).fit(coarse[1:], [1, 0] * 3, mask=mask).save(
        tmp_path / "model.nc"
    )
    model, bright = (
        skyscat.load(tmp_path / "model.nc"),
        fine.with_values(np.where(fine.values, skies[0].values, 1e3)),
    )
    assert np.isfinite(model.classify(coarse[0]).novelty)
    assert model.classify(bright).novelty == model.classify(skies[0], mask=mask).novelty


def test_a_few_weights_below_zero_hide_only_themselves():
    weights = np.random.default_rng(0).uniform(0.01, 1, 3072)
    weights[:3] = -0.2
    assert_array_equal(as_weights(weights) > 0, weights > 0)


def ragged(seed, shape):
    random = np.random.default_rng(seed)
    return as_weights(random.lognormal(0, 3, shape) * (random.random(shape) < 0.7))


@given(seeds, st.sampled_from([1, 2, 4, 16]))
def test_trust_is_alike_in_any_ordering_and_on_a_partial_sky(seed, nside):
    weights = ragged(seed, 12 * nside**2)
    expected, listed = trusted(weights, Grid.sphere(nside)), np.flatnonzero(weights)
    ring = trusted(hp.reorder(weights, n2r=True), Grid("healpix", weights.shape, nest=False))
    assert_array_equal(hp.reorder(ring, r2n=True), expected)
    assert_allclose(trusted(weights[listed], Grid.sphere(nside, pixels=listed)), expected[listed])


@given(seeds, st.sampled_from([(3,), (77,), (5, 9), (16, 16), (6, 5, 7)]))
def test_trust_leaves_even_weights_and_hides_only_faint_ones(seed, shape):
    grid, weights = Grid(f"{len(shape)}d", shape), ragged(seed, shape)
    even = np.where(weights > 0, weights.clip(1 / 8), 0)
    assert trusted(even, grid) is even
    found = trusted(weights, grid)
    assert_allclose(found.max(), weights.max())
    assert not found[weights == 0].any() and found[weights >= 1 / 8].all()


def test_uneven_weights_change_no_other_mask_of_their_batch():
    scat, x = scattering(), skewed(len(PIXELS))
    masks = np.array([np.where(HEIGHT > 0, 1, 0.02), 1.0 * (HEIGHT > 0), 0.6 + 0.3 * HEIGHT])
    for mask, found in zip(masks, scat(x, mask=masks), strict=True):
        assert worst_error(found, scat(x, mask=mask)) < 1e-4


def test_gradients_under_uneven_weights():
    torch = pytest.importorskip("torch")
    scat, x = ScatCov(nest=True, scales=2, dtype="float64"), skewed(3072)
    mask, step = np.where(HEIGHT[::16] > 0, 1, 0.02), 1e-7 * np.log(skewed(3072, 1))
    leaf = torch.tensor(x, requires_grad=True)
    scat(leaf, mask=mask).S4.real.sum().backward()
    above, below = (scat(x + sign * step, mask=mask).S4.real.sum() for sign in (1, -1))
    assert_allclose(leaf.grad.numpy() @ step, (above - below) / 2, rtol=1e-4)


def averaged(sky, mask, nside):
    return Survey([sky], reading=Reading(nest=True), masks=[mask], treatment=Treatment(nside))[0].masked()


@given(seeds, st.booleans())
def test_averaging_down_is_weighted(seed, partial):
    random = np.random.default_rng(seed)
    x, counts = random.normal(size=3072), random.integers(1, 60, 3072)
    held = np.arange(1024 if partial else 3072)
    sky = SkyMap(x[held], pixels=held, nside=16, nest=True) if partial else x
    found = averaged(sky, counts, 4).scalar
    x, counts = x[held].reshape(-1, 16), counts[held].reshape(-1, 16)
    assert_allclose(found.components[0], np.average(x, axis=1, weights=counts))
    assert_allclose(found.weights / found.weights.sum(), counts.sum(axis=1) / counts.sum())


def test_a_sparse_shear_catalogue_averages_down_to_the_map_of_its_galaxies():
    random = np.random.default_rng(0)
    counts = random.poisson(0.5, len(PIXELS))  # so 61% of the pixels are empty
    q, u = random.normal(size=(2, len(PIXELS))) / np.sqrt(counts.clip(1))
    found = averaged(Spin2(q, u), counts, 16).channels[0]
    galaxies = counts.reshape(-1, 16).sum(axis=1)
    assert galaxies[found.weights > 0].sum() > 0.95 * counts.sum()
    assert_allclose(np.nanmean(np.square(found.components) * galaxies), 1, rtol=0.02)


@pytest.mark.parametrize("rim", [0, 0.8])
def test_a_sparse_tier_averages_down_beside_a_full_one(rim):
    random = np.random.default_rng(0)
    counts = random.poisson(np.where(rim < HEIGHT, 10, 0.5))
    x, far = random.normal(size=len(PIXELS)), HEIGHT[::16] < rim - 0.6
    beside, alone = (averaged(x, mask, 16).scalar.weights for mask in (counts, counts * (rim >= HEIGHT)))
    assert_array_equal(beside[far] > 0, alone[far] > 0)
    assert (beside[far] > 0).mean() > 0.9


def test_a_fine_star_mask_leaves_the_sky():
    scat, sky, footprint = scattering(), SkyMap(skewed(3072), nest=True), HEIGHT[::16] > 0
    fine = footprint.repeat(64) * (np.random.default_rng(0).random(64 * 3072) > 0.01)
    found = scat(sky, mask=SkyMap(fine, nest=True))
    assert_identical(found, scat(sky, mask=fine.reshape(-1, 64).mean(axis=1)))
    assert_allclose(found.S2, scat(sky, mask=footprint).S2, rtol=0.002)
