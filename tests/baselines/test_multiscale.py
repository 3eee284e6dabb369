"""`Moments`, `Peaks` and `Minkowski`, against closed forms for Gaussian fields and against brute force."""

import healpy
import numpy as np
import pytest
from baselines.samples import holes, lognormal
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, stats

import skyscat
from skyscat import InputError, Minkowski, Moments, Peaks, SkyMap
from skyscat.cli import main
from skyscat.pipeline import as_field

every = pytest.mark.parametrize("kind", [Moments, Peaks, Minkowski])
HEIGHTS = np.arange(-2, 3.5, 0.5)
BINOMIAL = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) / 256


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def gaussian(geometry, count=16):
    """Give noise that is smoothed over 3 pixels, and that width in the unit of the results."""
    if geometry == "2d":
        return ndimage.gaussian_filter(noise(count, 256, 256), (0, 3, 3), mode="wrap"), 3
    width = 3 * healpy.nside2resol(64)
    skies = [healpy.smoothing(one, sigma=width, iter=0) for one in noise(count, 12 * 64**2)]
    return np.array(skies), np.degrees(width)


def cut_for(geometry):
    return (
        holes((256, 256), 30, 12) if geometry == "2d" else abs(healpy.pix2vec(64, np.arange(49152))[2]) > 0.3
    )


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("geometry", ["2d", "healpix"])
def test_gaussian_fields_have_the_functionals_and_peaks_of_theory(geometry, masked):
    """Tomita (1986) gives the functionals, and Longuet-Higgins (1957) the density of maxima."""
    (fields, width), mask = gaussian(geometry), cut_for(geometry) if masked else None
    found = Minkowski(geometry, scales=3, nest=False)(fields, mask=mask).mean()
    counts = Peaks(geometry, scales=2, nest=False)(fields, mask=mask).mean()
    for j, fwhm in enumerate(found.fwhm):
        slope = 1 / (2 * (width**2 + (fwhm**2 - found.fwhm[0] ** 2) / (8 * np.log(2))))  # variance, each way
        bell = np.exp(-(HEIGHTS**2) / 2)
        assert_allclose(found.area[j], stats.norm.sf(HEIGHTS), atol=0.006)
        assert_allclose(found.length[j] / (np.sqrt(slope) / 2), bell, atol=0.04)
        if j < 2:  # the grid of the next is coarser, and misses more of the shallow peaks
            assert_allclose(found.euler[j] / (slope / (2 * np.pi) ** 1.5), HEIGHTS * bell, atol=0.06)
            for density in (counts.peaks, counts.minima):
                assert density[j].sum() == pytest.approx(slope / (2 * np.sqrt(3) * np.pi), rel=0.08)


def covariances_of_noise():
    """Give ``[j, lag]`` along one axis, for white noise at four scales, up to two of each scale's pixels."""
    k = np.linspace(-np.pi, np.pi, 512, endpoint=False)
    responses = [np.ones(512), np.cos(k / 2) ** 4]
    for step in (1, 2):
        responses.append(responses[-1] * np.cos(step * k / 2) * np.cos(step * k) ** 4)
    lags = np.outer([1, 1, 2, 4], range(3))
    return np.mean(np.square(responses)[:, None] * np.cos(lags[..., None] * k), axis=-1)


def test_peaks_at_every_scale_are_those_of_a_gaussian_field_on_its_grid():
    """A pixel is a peak if eight Gaussian differences are all positive."""
    found = Peaks("2d", periodic=True, scales=4)(noise(16, 256, 256)).mean().peaks.sum(axis=1)
    gaps = abs(np.subtract.outer(range(3), range(3)))
    differences = np.delete(np.eye(9) - np.eye(9)[4], 4, axis=0)
    for density, own, side in zip(found, covariances_of_noise(), [1, 1, 2, 4], strict=True):
        covariance = differences @ np.kron(own[gaps], own[gaps]) @ differences.T
        chance = stats.multivariate_normal(cov=covariance, seed=0, abseps=1e-4).cdf(np.zeros(8))
        assert density * side**2 == pytest.approx(chance, rel=0.04)


@pytest.mark.parametrize("geometry", ["2d", "healpix"])
def test_scattered_holes_hardly_move_peaks_and_functionals(geometry):
    if geometry == "2d":
        fields = ndimage.gaussian_filter(noise(16, 128, 128), (0, 1.5, 1.5), mode="wrap")
    else:
        fields = [
            healpy.smoothing(one, sigma=1.5 * healpy.nside2resol(32), iter=0) for one in noise(16, 12288)
        ]
    fields = np.array(fields)
    mask = np.random.default_rng(1).random(fields.shape) > 0.2
    for kind, name in (Peaks, "peaks"), (Minkowski, "length"), (Minkowski, "euler"):
        descriptor = kind(geometry, scales=3, nest=False)
        holed, whole = (abs(descriptor(fields, mask=m).mean().arrays[name]).sum(axis=1) for m in (mask, None))
        assert_allclose(holed[1:], whole[1:], rtol=0.06)


def test_variances_are_those_of_a_known_spectrum():
    found = Moments("2d", periodic=True, scales=4)(3 * noise(8, 256, 256)).mean()
    expected = covariances_of_noise()[:, 0] ** 2
    assert_allclose(found.second[:, 0], 9 * expected, rtol=0.02)
    assert_allclose(found.skewness, 0, atol=0.06)
    assert_allclose(
        found.distribution[0], np.diff(stats.norm.cdf(np.r_[-99, HEIGHTS[1:] - 0.25, 99])), atol=2e-3
    )


def test_variances_on_the_sphere_are_those_of_the_stated_smoothing():
    skies, width = gaussian("healpix")
    found = Moments(nest=False, scales=4)(skies).mean()
    added = (found.fwhm**2 - found.fwhm[0] ** 2) / (8 * np.log(2))
    assert_allclose(found.second[:, 0] / found.second[0, 0], width**2 / (width**2 + added), rtol=0.01)


def test_a_lognormal_has_its_skewness():
    found = Moments(nest=True, scales=1)(np.exp(0.4 * noise(4, 49152))).mean()
    assert found.skewness[0, 0] == pytest.approx(stats.lognorm(0.4).stats("s"), rel=0.03)


def test_moments_of_two_channels_equal_brute_force():
    a, b, weights = 5 * lognormal((24, 30)), lognormal((24, 30), 1) + 7, np.where(noise(24, 30) > 1, 0.25, 1)
    found = Moments("2d", periodic=True, scales=2)({"a": a, "b": b}, mask=weights)["a", "b"]
    for j in range(2):
        smoother = [ndimage.convolve(field, BINOMIAL, mode="wrap") for field in (a, b)]
        for band, fields in enumerate([(a, b), (a - smoother[0], b - smoother[1])]):
            x, y = (field - np.average(field, weights=weights) for field in fields)
            expected = [np.average(terms, weights=weights) for terms in (x * y, x * x * y, x * y * y)]
            assert_allclose(
                [m[j, band] for m in (found.second, found.third, found.third_abb)], expected, 1e-5
            )
        a, b = smoother


def test_peaks_and_pieces_equal_brute_force():
    image = np.pad(np.random.default_rng(0).poisson(2, (30, 40)) + 1.0, 2, constant_values=1)
    standard, inner = (image - image.mean()) / image.std(), (image.shape[0] - 2) * (image.shape[1] - 2)
    heights = np.array([-0.5, 0.5, 1.5])
    around = ndimage.maximum_filter(image, footprint=[[1, 1, 1], [1, 0, 1], [1, 1, 1]])
    counts = Peaks("2d", heights=heights)(image, keep_zeros=True).peaks[0] * inner
    assert_allclose(counts, np.histogram(standard[image > around], [-99, 0, 1, 99])[0])
    euler = Minkowski("2d", heights=heights)(image, keep_zeros=True).euler[0] * inner
    for height, found in zip(heights, euler, strict=True):
        pieces, gaps = (
            sum(ndimage.label(region, shape)[1] for shape in (None, np.ones((3, 3)))) / 2
            for region in (standard > height, standard <= height)
        )
        assert found == pytest.approx(pieces - (gaps - 1))


def test_a_cap_has_its_area_its_rim_and_one_piece():
    sky = np.array(healpy.pix2vec(32, np.arange(12288), nest=True)).T @ [0.48, 0.6, 0.64]
    found, cosine = Minkowski(nest=True, heights=[0, 1])(sky), np.array([0, 3**-0.5])
    assert_allclose(found.area[0], (1 - cosine) / 2, atol=2e-3)
    assert_allclose(found.length[0] * 41253, 360 * np.sqrt(1 - cosine**2), rtol=0.01)
    assert_allclose(found.euler[0] * 41253, 1, rtol=0.01)


@every
@pytest.mark.parametrize(("geometry", "shape"), [("2d", (33, 40)), ("healpix", (3072,))])
def test_masks_units_and_batches(kind, geometry, shape):
    descriptor, field, mask = kind(geometry, nest=True), lognormal(shape), holes(shape, 3, 4)
    expected = descriptor.transform(field, mask=mask)
    assert np.isfinite(expected).all() and not np.allclose(expected, descriptor.transform(field))
    assert_array_equal(descriptor.transform(np.where(mask, field, 1e30), mask=mask), expected)
    assert_allclose(descriptor.transform(np.where(mask, field, np.nan)), expected, atol=1e-12)
    assert_allclose(descriptor.transform(1e20 * (field + 50), mask=mask / 4), expected, atol=1e-4)
    batch = descriptor([field, field], mask=np.array([mask, 0 * mask])).features()
    assert_allclose(batch[0], expected, atol=1e-12)
    assert np.isnan(batch[1]).all()
    once, twice = descriptor.set_params(amplitude=True).transform([field, 2 * field], mask=mask)
    assert_allclose(twice - once, np.r_[0 * expected, 1], atol=1e-6)


@every
def test_cells_are_local_and_have_the_scales_of_scatcov(kind):
    sky, descriptor = lognormal((12288,)), kind(nest=True)
    found = descriptor(sky, cells=2)
    alone = descriptor.set_params(scales=len(found.j))(sky, mask=np.arange(12288) // 256 == 17)
    assert (found.S0[17], found.deviation[17]) == pytest.approx((alone.S0, alone.deviation))
    changed = descriptor(np.where(np.arange(12288) // 256 == 47, 9 * sky, sky), cells=2)
    assert_allclose(changed.features()[0], found.features()[0], atol=1e-9)
    grid = as_field(sky, "healpix", nest=True).grid
    ours, theirs = (one.table(grid, 2).wavelengths for one in (kind(), skyscat.ScatCov()))
    assert_allclose(ours[1:], theirs[1:], rtol=0.1)


@every
def test_a_partial_sky_equals_a_masked_one_and_needs_no_sphere(kind):
    sky, pixels = lognormal((12288,)), np.setdiff1d(np.arange(1100, 2900), np.arange(0, 2900, 11))
    partial = as_field(SkyMap(sky[pixels], nest=True, pixels=pixels, nside=32), "healpix")
    masked = as_field(sky, "healpix", nest=True, mask=np.isin(np.arange(12288), pixels))
    for ours, theirs in zip(kind().describe(partial, 2), kind().describe(masked, 2), strict=True):
        assert_allclose(ours, theirs, atol=1e-9)
    assert np.isnan(kind().describe(masked, 2).values[12:]).all()  # these cells have no sky
    tiny = kind()(SkyMap(sky[:4096], nest=True, pixels=np.arange(4096) + 2**20, nside=2**16))
    assert np.isfinite(tiny.sigma[:4]).all() and np.isnan(tiny.sigma[-1])


@pytest.mark.parametrize("kind", [Peaks, Minkowski])
def test_a_pair_is_measured_on_its_sum(kind):
    a, b = lognormal((32, 32)), 100 * lognormal((32, 32), 1)
    found = kind("2d")({"a": a, "b": b})
    assert_allclose(found["a", "b"].flatten(), kind("2d")(a / a.std() + b / b.std()).flatten(), atol=1e-6)
    assert_allclose(found["b"].flatten(), kind("2d")(b).flatten())


@every
def test_results_are_saved_and_drawn(kind, tmp_path):
    sky = SkyMap(lognormal((3072,)), nest=True, unit="K")
    channels = {"a": sky, "b": SkyMap(lognormal((3072,), 1), nest=True)}
    for i, result in enumerate([kind()([sky, sky]), kind()(sky, cells=1), kind()(channels, cells=1)]):
        result.save(tmp_path / f"{i}.nc")
        loaded = skyscat.load(tmp_path / f"{i}.nc")
        assert loaded.settings == result.settings
        assert_array_equal(loaded.features(), result.features())
        assert len(set(result.names_of_features())) == result.features().shape[-1]
    assert "linear" in [axes.get_xscale() for axes in loaded.plot().axes]


@every
def test_the_null_test_and_the_command_take_it(kind, tmp_path):
    sky = skyscat.simulate.lognormal_sky(16, slope=2, contrast=1, seed=0)
    assert skyscat.null_test(sky, descriptor=kind(), draws=19, runner=skyscat.work.Runner()).p_value == 0.05
    sky.save(tmp_path / "sky.fits")
    options = "--descriptor", kind.result.kind, "--cells", "1"
    assert main(["stats", f"{tmp_path}/sky.fits", *options, "-o", f"{tmp_path}/s.nc"]) == 0
    assert_allclose(skyscat.load(tmp_path / "s.nc").sigma, kind()(sky, cells=1).sigma, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sky: Moments("2d")(skyscat.Spin2(*sky.reshape(2, 16, 24))), "give E and B"),
        (lambda sky: Peaks(nest=True)(skyscat.Spin2(sky, sky[::-1])), "give E and B"),
        (lambda sky: Peaks(nest=True)(sky, cells=4), "too small"),
        (lambda sky: Peaks(nest=True, scales=9)(sky), "scales"),
        (lambda sky: Minkowski(nest=True, heights=[1, 0])(sky), "increasing"),
        (lambda sky: Minkowski("1d")(sky), "geometry"),
        (lambda sky: Moments(nest=True)(0 * sky + 1), "constant"),
    ],
)
def test_what_cannot_be_measured_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(lognormal((768,)))
