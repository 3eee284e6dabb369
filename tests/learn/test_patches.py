"""The flat patches of a sky."""

import math

import healpy as hp
import numpy as np
import pytest
from learn.populations import APART, skies
from numpy.testing import assert_allclose, assert_array_equal

import skyscat
from skyscat import InputError, Patches, SkyClassifier
from skyscat.learn.migrations import OldPatches
from skyscat.learn.patches import patches_of
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.sphere.gnomonic import patch_directions

NSIDE, PIXELS = 32, 12288
GRID = Grid("healpix", (PIXELS,))
VECTORS = np.array(hp.pix2vec(NSIDE, np.arange(PIXELS), nest=True))
NOISE = np.random.default_rng(0).normal(size=(2, PIXELS))
PLANAR = [
    skyscat.ScatCov("2d"),
    skyscat.RWST(),
    skyscat.ThreePCF(),
    skyscat.DeltaVariance(),
    skyscat.PowerSpectrum(),
]


def images(field, cells=1):
    return {image.row: image.field for image in patches_of(field, cells)}


@pytest.mark.parametrize(("cells", "cell"), [(1, 0), (1, 5), (4, 100)])
def test_a_patch_has_the_area_of_its_cell_and_mostly_covers_it(cells, cell):
    directions = patch_directions(cells, cell, 200)
    steps = np.gradient(directions, axis=(1, 2))
    areas = np.linalg.norm(np.cross(*steps, axis=0), axis=0)
    assert areas.sum() == pytest.approx(hp.nside2pixarea(cells), rel=0.01)
    assert areas[hp.vec2pix(cells, *directions, nest=True) == cell].sum() > 0.8 * areas.sum()


def healpys_directions(cells, cell, side, margin=0):
    sine = math.sin(math.pi / hp.nside2npix(cells))
    arcminutes = 60 * math.degrees(2 * math.sqrt(sine / (1 - sine)) / side)
    centre = hp.pix2ang(cells, cell, nest=True, lonlat=True)
    projection = hp.projector.GnomonicProj(rot=(*centre, 45), xsize=side + 2 * margin, reso=arcminutes)
    return np.array(projection.xy2vec(*projection.ij2xy()))


@pytest.mark.parametrize("patch", [(1, 9, 7, 0), (2, 5, 8, 2), (4, 100, 2, 0)])
def test_a_patch_is_healpys_gnomonic_projection(patch):
    assert_allclose(patch_directions(*patch), healpys_directions(*patch), atol=1e-14)


def test_an_old_model_loses_the_pixels_beside_holes_that_its_release_did():
    """Rounding decides which those are, so stored verdicts would hold on one kind of processor only."""
    sky = np.where(NOISE[1] < 1.5, NOISE[0], np.nan)
    for cell, patch, _ in OldPatches(skyscat.PowerSpectrum())._images(Field.of(GRID, sky), 1):
        angles = hp.vec2ang(healpys_directions(1, cell, NSIDE).reshape(3, -1).T)
        pixels, _ = hp.get_interp_weights(NSIDE, *angles, nest=True)
        assert_array_equal(np.isnan(patch.scalar.components[0]).ravel(), np.isnan(sky[pixels]).any(axis=0))


@pytest.mark.parametrize("cells", [1, 2])
def test_a_patch_shows_a_short_wave_where_it_lies(cells):
    wavevector = np.array([0.3, -0.5, 0.8]) * 2 * np.pi / (8 * hp.nside2resol(NSIDE))
    for cell, patch in images(Field.of(GRID, np.cos(wavevector @ VECTORS)), cells).items():
        directions = patch_directions(cells, cell, NSIDE // cells, 8 // cells)[:, ::-1]
        error = patch.scalar.components[0] - np.cos(np.tensordot(wavevector, directions, 1))
        assert error.std() < 0.02  # straight lines leave 0.05


@pytest.mark.parametrize(("mode", "other"), ["EB", "BE"])
def test_q_and_u_are_turned_so_that_e_and_b_stay_healpys(mode, other):
    alm = hp.map2alm(NOISE[0], lmax=48)
    t, q, u = hp.reorder(hp.alm2map([alm, alm * (mode == "E"), alm * (mode == "B")], NSIDE), r2n=True)
    field = Field(GRID, (Channel("T", (t,)), Channel("P", (q, u))))
    descriptor = Patches(skyscat.ScatCov("2d"))
    names = descriptor.table(GRID, 1, field.spins).names
    features = dict(zip(names, descriptor.describe(field, 1).values.T, strict=True))
    assert features[f"correlation(T,{mode})[1,1]"].min() > 0.8
    assert abs(features[f"correlation(T,{other})[1,1]"]).max() < 0.2


@pytest.mark.parametrize("planar", PLANAR, ids=repr)
def test_filters_read_the_margin_and_means_leave_it_out(planar):
    """Cell 4 is centred on the x axis. The outer part of its margin is made ten times louder."""
    across = np.maximum(abs(VECTORS[1] + VECTORS[2]), abs(VECTORS[1] - VECTORS[2])) / np.sqrt(2)
    pixels = across / VECTORS[0].clip(1e-9) / 0.59 * 16  # from the centre of the patch
    descriptor = Patches(type(planar)(**planar.get_params() | {"amplitude": True}))
    plain, louder = (
        descriptor.describe(Field.of(GRID, NOISE[0] * np.where(pixels > 21, gain, 1)), 1).values[4]
        for gain in (1, 10)
    )
    names = descriptor.table(GRID, 1).names
    finest = next(column for column, name in enumerate(names) if name.startswith("amplitude"))
    assert louder[finest] == pytest.approx(plain[finest], abs=1e-3)
    assert np.nanmax(abs(louder - plain)) > 1e-3


@pytest.mark.parametrize("planar", PLANAR, ids=repr)
def test_holes_cost_no_patch_and_hide_what_is_under_them(planar):
    weights = (np.random.default_rng(1).random(PIXELS) > 0.01).astype(float)
    first, second = (
        Patches(planar).describe(Field.of(GRID, np.where(weights, NOISE[0], under), weights), 1).values
        for under in (0, 1e9)
    )
    assert_array_equal(first, second)
    assert np.isfinite(first).mean(axis=1).min() > 0.9


def test_weights_weight_a_patch_and_the_mean_of_patches():
    north = VECTORS[2] > 0
    field = Field.of(GRID, NOISE[0] * np.where(north, 4, 1), np.where(north, 1e-4, 1))
    descriptor = Patches(skyscat.PowerSpectrum(amplitude=True))
    assert (
        abs(descriptor.describe(field, 1).values[4:, -1] + 0.2).max() < 0.3
    )  # log2 of the south's deviation
    assert abs(descriptor.describe(field).values[-1] + 0.2) < 0.2


@pytest.mark.parametrize("cells", [None, 2])
def test_a_partial_sky_is_cut_where_it_lies_and_equals_a_masked_one(cells):
    held = np.flatnonzero(VECTORS[0] > 0.8)
    partial = Field.of(Grid("healpix", (PIXELS,), pixels=held), NOISE[0, held])
    assert sorted(images(partial, 2)) == np.unique(held // 256).tolist()
    found, expected = (
        Patches(skyscat.PowerSpectrum()).describe(f, cells) for f in (partial, partial.whole())
    )
    assert np.isfinite(found.values).any()
    assert_allclose(found.values, expected.values, atol=1e-5)
    assert_allclose(found.fractions, expected.fractions, atol=0.02)


def test_a_descriptor_of_one_scalar_describes_each_channel():
    descriptor = Patches(skyscat.DeltaVariance(amplitude=True))
    field = Field(GRID, (Channel("a", (NOISE[0],)), Channel("b", (NOISE[1],))))
    each = [descriptor.describe(Field.of(GRID, values), 1).values for values in NOISE]
    assert_allclose(descriptor.describe(field, 1).values, np.hstack(each))
    assert descriptor.table(GRID, 1, field.spins).names[-1] == "amplitude(b)"
    with pytest.raises(InputError, match="not Q and U"):
        descriptor.table(GRID, 1, {"P": 2})


@pytest.mark.parametrize("cells", [None, 1])
def test_a_descriptor_of_images_classifies_skies_through_patches(cells, tmp_path):
    SkyClassifier(Patches(skyscat.PowerSpectrum()), cells).fit(*skies(APART, 4)).save(tmp_path / "m.nc")
    maps, labels = skies(APART, 1, seed=1)
    assert skyscat.load(tmp_path / "m.nc").score(maps, labels, mask=skyscat.galactic_cut(maps[0], 5)) > 0.85
