import healpy as hp
import numpy as np
import pytest
import torch
from fields import skewed

import skyscat
from skyscat import InputError, ScatCov, SkyMap, Spin2, separate, synthesize
from skyscat.cli import main
from skyscat.pipeline import as_field
from skyscat.synthesis.bases import Fourier, Harmonics
from skyscat.synthesis.maps import Maps

NORTH, OBLIQUE = (0, 0, 1), (0.6, -0.5, 0.6)


def disc(nside, centre, pixels_in_radius):
    return np.sort(hp.query_disc(nside, centre, pixels_in_radius * hp.nside2resol(nside), nest=True))


def partial(values, pixels, nside):
    return SkyMap(values, pixels=pixels, nside=nside, nest=True)


def patch_of(nside, pixels):
    """Give the grid of I, Q and U on some pixels."""
    sky = partial(skewed(len(pixels)), pixels, nside)
    return Maps.of(as_field({"I": sky, "P": Spin2(sky, sky)}, "healpix")).basis


def clouds(nside, pixels, seed=0):
    """Add up plane waves in space, with equal power in each octave from 6 to 100 pixels."""
    random = np.random.default_rng(seed)
    directions = random.normal(size=(300, 3))
    lengths = np.geomspace(6, 100, 300) * hp.nside2resol(nside) * np.linalg.norm(directions, axis=1)
    phases = np.transpose(hp.pix2vec(nside, pixels, nest=True)) @ directions.T * 2 * np.pi / lengths
    return np.cos(phases + random.uniform(0, 2 * np.pi, 300)).sum(axis=1) / np.sqrt(150)


def red_noise(shape, seed=0):
    """Give a periodic field whose power falls as the cube of the wavenumber."""
    wavenumbers = np.linalg.norm(np.meshgrid(*map(np.fft.fftfreq, shape), indexing="ij"), axis=0)
    modes = np.fft.fftn(np.random.default_rng(seed).normal(size=shape))
    return np.fft.ifftn(modes * (wavenumbers + 1 / max(shape)) ** -1.5).real


def seam(image):
    """Give the step across an image's borders, over that inside."""
    return min(np.std(side[0] - side[-1]) / np.diff(side, axis=0).std() for side in (image, image.T))


@pytest.mark.parametrize(
    "basis",
    [
        Harmonics((768,), (0, 2, 2)),
        Fourier((9, 14), (0,)),
        Fourier((9, 14), (0,), periodic=True),
        patch_of(1024, disc(1024, NORTH, 12)),
    ],
)
def test_synthesising_waves_is_the_transpose_of_analysing(basis):
    basis, random = basis.up_to(1.5), np.random.default_rng(0)
    field = random.normal(size=(len(basis.spins), *basis.shape))
    waves = basis.analysed(random.normal(size=field.shape))
    np.testing.assert_allclose(
        np.sum(basis.analysed(field) * waves), np.sum(field * basis.synthesised(waves)), 1e-3
    )


@pytest.mark.parametrize(("shape", "geometry"), [((48, 64), "2d"), ((2000,), "1d")])
def test_a_field_is_periodic_if_it_joins_up(shape, geometry):
    whole = [red_noise(shape, seed) for seed in range(20)]
    cut = [field[..., : shape[-1] // 2] for field in whole]
    found = [sum(Maps.of(as_field(field, geometry)).basis.periodic for field in own) for own in (whole, cut)]
    assert found[0] >= 18 and found[1] <= 1


def test_an_image_has_its_targets_borders_unless_told_otherwise(tmp_path):
    whole, scat = red_noise((128, 128)), ScatCov("2d", scales=2)
    assert seam(synthesize(whole[::2, ::2], scat, 10)) < 1.3
    assert seam(synthesize(whole[:64, :64], scat, 10)) > 2.5
    np.save(tmp_path / "in.npy", whole[:64, :64])
    files = [str(tmp_path / "in.npy"), "-o", str(tmp_path / "out.npy")]
    assert main(["synthesize", *files, "--periodic", "--iterations", "10"]) == 0
    assert seam(np.load(tmp_path / "out.npy")) < 1.3
    with pytest.raises(InputError, match="not a sky"):
        synthesize(skewed(768), ScatCov(nest=True), periodic=True)


@pytest.mark.parametrize("centre", [NORTH, OBLIQUE])
def test_a_patch_has_the_spectra_of_the_sky_around_it(centre):
    np.random.seed(0)
    power = np.r_[0, 0, np.arange(2, 256) ** -2.0]
    sky = hp.reorder(hp.synfast([power, power, 0 * power, 0.7 * power], 128, new=True), r2n=True)
    basis = patch_of(128, disc(128, centre, 50))
    used, width = (basis.band_wavenumbers > 0.3) & (basis.band_wavenumbers < 1.5), hp.nside2resol(128)
    expected = np.interp(basis.band_wavenumbers[used] / width, np.arange(256), power) / width**2
    found = (basis.spectra(sky[:, basis.pixels])[used] / expected[:, None, None]).mean(axis=0)
    np.testing.assert_allclose(found, [[1, 0.7, 0], [0.7, 1, 0], [0, 0, 0]], atol=0.1)


def test_a_ragged_patch_is_averaged_over_the_pixels_that_it_has():
    basis = patch_of(1024, disc(1024, OBLIQUE, 9))
    coarse, field = basis.halved().halved(), skewed((1, basis.size))
    parents, places = np.unique(basis.pixels // 16, return_inverse=True)
    means = np.bincount(places, field[0]) / np.bincount(places)
    np.testing.assert_array_equal(coarse.pixels, parents)
    np.testing.assert_allclose(coarse.resized(field)[0], means)
    np.testing.assert_allclose(basis.resized(means), means[places])


@pytest.mark.parametrize(("nside", "centre"), [(2**15, OBLIQUE), (128, NORTH)])
def test_a_partial_sky_is_made_on_its_own_pixels(nside, centre):
    pixels, scat = disc(nside, centre, 30), ScatCov(scales=2)
    target = partial(np.exp(0.3 * clouds(nside, pixels)), pixels, nside)
    made = synthesize(target, scat, 20, sample_variance=False)
    np.testing.assert_array_equal(made.pixels, pixels)
    np.testing.assert_allclose(scat(made).S2.mean(axis=-1), scat(target).S2.mean(axis=-1), rtol=0.05)
    assert abs(np.corrcoef(np.diff(made.listed), np.diff(target.listed))[0, 1]) < 0.2


@pytest.mark.parametrize("nside", [16, 4096])
def test_a_template_need_only_cover_a_partial_sky(nside):
    pixels = disc(nside, OBLIQUE, 18)
    target = partial(np.exp(0.3 * clouds(nside, pixels)), pixels, nside)
    template = target.degraded(nside // 2)
    made = synthesize(target, iterations=2, template=template)
    parents, counts = np.unique_counts(pixels // 4)
    inner = parents[counts == 4]
    np.testing.assert_array_equal(made.pixels, pixels)
    np.testing.assert_allclose(made.degraded(nside // 2).values_on(inner), template.values_on(inner))
    with pytest.raises(InputError, match="missing"):
        synthesize(target, template=partial(template.values_on(inner[1:]), inner[1:], nside // 2))


def test_a_loss_of_ones_own_sees_a_partial_skys_pixels():
    for nside in 16, 4096:
        pixels = disc(nside, OBLIQUE, 10)
        target = partial(skewed(len(pixels)), pixels, nside)
        wanted = torch.tensor(2 * target.listed)
        made = synthesize(target, iterations=30, loss=lambda sky, wanted=wanted: ((sky - wanted) ** 2).mean())
        np.testing.assert_allclose(made.listed, wanted, atol=1e-4)


def test_the_command_fills_the_holes_of_a_partial_file(tmp_path):
    pixels = disc(4096, OBLIQUE, 30)
    values = np.exp(0.3 * clouds(4096, pixels))
    hole = np.isin(pixels, disc(4096, OBLIQUE, 6))
    skyscat.write_map(tmp_path / "in.fits", partial(np.where(hole, np.nan, values), pixels, 4096))
    command = ["synthesize", str(tmp_path / "in.fits"), "--fill-holes", "--iterations", "3", "--scales", "2"]
    assert main([*command, "-o", str(tmp_path / "out.fits")]) == 0
    made = skyscat.read_map(tmp_path / "out.fits")
    np.testing.assert_array_equal(made.pixels, pixels)
    np.testing.assert_allclose(made.listed[~hole], values[~hole])
    assert (made.listed[hole] > 0).all()
    with pytest.raises(InputError, match="list the holes"):
        synthesize(partial(values, pixels, 4096), fill_holes=True)


def test_a_partial_sky_that_spans_too_fine_a_sphere_is_refused():
    pixels = np.r_[np.arange(1024), 6 * 4**16 + np.arange(1024)]
    with pytest.raises(InputError, match="whole sky.*lower"):
        synthesize(partial(skewed(2048), pixels, 2**16))


def test_a_small_mask_is_separated_as_a_partial_sky_is():
    pixels, scat = disc(256, OBLIQUE, 30), ScatCov(nest=True, scales=2)
    signal, noise = clouds(256, pixels), np.random.default_rng(1).normal(0, 0.5, (3, len(pixels)))
    data, *others = (partial(values, pixels, 256) for values in (signal + noise[0], *noise[1:]))
    found = separate(data, others, descriptor=scat, iterations=2)
    assert np.std(found.listed - signal) < 0.28
    whole = [np.nan_to_num(sky.values, nan=1) for sky in (data, *others)]
    masked = separate(whole[0], whole[1:], np.isfinite(data.values), descriptor=scat, iterations=2)
    np.testing.assert_array_equal(masked, found.values)
