"""The features that come from the pixels: texture and contrast."""

import itertools

import healpy as hp
import numpy as np
import pytest
from fields import gappy, skewed
from numpy.testing import assert_allclose, assert_array_equal

from skyscat import InputError, ScatCov, SkyMap
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.pipeline import as_field
from skyscat.scattering.features import feature_table
from skyscat.scattering.texture import NAMES, texture_features
from skyscat.sphere import healpix


def texture(field, mask=None, nest=True):
    geometry = "healpix" if field.ndim == 1 else "2d"
    return texture_features(as_field(field, geometry, mask=mask, nest=nest))


def by_definition(sites):
    """Take the neighbours' offsets and differences, and the weight, of each site."""
    rows = []
    for (u, v), steps, weight in sites:
        w = 1 / (u * u + v * v)
        design = np.c_[u, v, u * u / 2, u * v, v * v / 2]
        (*g, xx, xy, yy), (left,), *_ = np.linalg.lstsq(design * w[:, None], steps * w)
        hessian, level = np.array([[xx, xy], [xy, yy]]), (xx + yy) / 2
        sizes = np.hypot(*g), np.linalg.norm(hessian) / np.sqrt(2), np.sqrt(left)
        rows.append((*sizes, level, g @ hessian @ g - level * np.dot(g, g), weight))
    g, h, r, level, along, weights = np.transpose(rows)

    def mean(values):
        return np.average(values, axis=-1, weights=weights)

    root, plain, square = (np.log(mean(np.array([g, h, r]) ** p)) / p for p in (0.5, 1, 2))
    strong, floor = h**0.5 / (h**0.5 + mean(h**0.5)), 1e-4 * mean(g**0.5) ** 2
    g, h = g + floor, h + floor
    ratios = np.array([level / h, along / (g * g * h), h / (g + h), r / (r + h), strong])
    centred = ratios - mean(ratios)[:, None]
    products = [
        np.prod(f, axis=0) for n in (2, 3) for f in itertools.combinations_with_replacement(centred, n)
    ]
    return np.r_[np.diff(root), plain - root, square - plain, mean(ratios), mean(np.array(products))]


def test_an_image_against_the_definition():
    random = np.random.default_rng(0)
    image, mask = random.lognormal(size=(14, 17)), random.uniform(0.1, 1, (14, 17))
    mask[5, 6] = 0
    offsets = np.delete(np.indices((3, 3)).reshape(2, 9) - 1, 4, axis=1)
    sites = [
        (offsets, image[y + offsets[0], x + offsets[1]] - image[y, x], mask[y, x])
        for y, x in itertools.product(range(1, 13), range(1, 16))
        if mask[y - 1 : y + 2, x - 1 : x + 2].all()
    ]
    assert_allclose(texture(image, mask), by_definition(sites), atol=1e-10)


@pytest.mark.parametrize("nest", [True, False])
def test_a_sky_against_the_definition(nest):
    sky, sites = np.random.default_rng(0).lognormal(size=192), []
    for pixel, around in enumerate(hp.get_all_neighbours(4, np.arange(192), nest=nest).T):
        if around.min() >= 0:
            centre, others = (np.array(hp.pix2vec(4, p, nest=nest)) for p in (pixel, around))
            tangents = np.linalg.svd(centre[None])[2][1:]  # any two will do
            sites.append((tangents @ others / hp.nside2resol(4), sky[around] - sky[pixel], 1))
    assert_allclose(texture(sky, nest=nest), by_definition(sites), atol=1e-10)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_paraboloid_is_all_bowl(sign):
    rows, columns = np.indices((12, 12)) - 5.3
    image = sign * (rows**2 + columns**2) + 1e-9 * skewed((12, 12))
    found = dict(zip(NAMES, texture(image), strict=True))
    assert_allclose(
        [found[f"texture[{name}]"] for name in ("bowl", "along", "rough")], [sign, 0, 0], atol=1e-3
    )


@pytest.mark.parametrize("shape", [(768,), (20, 24)])
@pytest.mark.parametrize("hidden", [1e30, np.nan, hp.UNSEEN])
def test_no_missing_value_changes_any_bit(shape, hidden):
    field, mask = skewed(shape), gappy(shape) > 0
    expected = texture(field, mask)
    assert np.isfinite(expected).all()
    assert_array_equal(texture(np.where(mask, field, hidden), mask), expected)
    assert_array_equal(texture(np.where(mask, field, hp.UNSEEN)), expected)


def test_the_sites_of_large_fields_keep_the_grids_symmetries():
    image, sky = skewed((300, 411)), skewed(healpix.count(128))
    assert_allclose(texture(np.rot90(image)), texture(image), atol=1e-10)
    turned = healpix.containing(128, healpix.vectors(128, np.arange(len(sky))) * (1, -1, -1))
    assert_allclose(texture(sky[turned]), texture(sky), atol=1e-10)


@pytest.mark.parametrize("unit", [1e-30, 1e-6, 1, 1e6, 1e22])
@pytest.mark.parametrize("brightest", [1, 1e7, 1e14])
def test_single_precision_serves_in_any_unit_and_beside_bright_sources(unit, brightest):
    sky = skewed(3072)
    sky[1000:1003] *= brightest
    sky = (unit * sky).astype(np.float32)
    assert_allclose(texture(sky), texture(sky.astype(float)), atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("cells", [None, 1])
def test_features_are_the_same_in_units_whose_cube_overflows(cells):
    scat, mask, units = ScatCov(nest=True, scales=2), gappy((3072,)), np.array([[1], [1e-120], [1e120]])
    a, b = (units * field for field in skewed((2, 3072)))
    for field in (np.where(mask, a, hp.UNSEEN), {"a": a, "b": b}):
        plain, *extreme = scat.features(field, cells=cells)[1]
        assert np.isfinite(plain).mean() > 0.8
        assert_allclose(extreme, [plain, plain], atol=1e-4)
    assert_allclose(scat.features(a[2], cells=cells)[1], scat.features(a[0], cells=cells)[1], atol=1e-4)


def test_too_few_pixels_or_a_flat_field_have_no_texture():
    for field in skewed(12), skewed(48), skewed((9, 9)), np.ones(768):
        assert np.isnan(texture(field)).all()


def test_a_batch_is_its_members():
    scat, fields, masks = ScatCov("2d"), skewed((2, 1, 32, 32)), gappy((3, 32, 32))
    features = scat.features(fields, mask=masks)[1]
    for i, j in np.ndindex(2, 3):
        assert_allclose(features[i, j], scat.features(fields[i, 0], mask=masks[j])[1], rtol=1e-12)


@pytest.mark.parametrize("cells", [None, 1])
def test_the_table_describes_the_columns(cells):
    c, features = ScatCov().features(SkyMap(skewed(3072), nest=True), cells=cells)
    names = feature_table(c.settings).names
    assert features.shape[-1] == len(names) and set(NAMES) < set(names)


@pytest.mark.parametrize(("geometry", "shape"), [("healpix", (768,)), ("2d", (32, 40)), ("1d", (500,))])
def test_contrast_is_an_option(geometry, shape):
    field, mask = np.random.default_rng(0).lognormal(size=shape), gappy(shape) > 0
    plain, scat = (ScatCov(geometry, nest=True, contrast=wanted).fit(field) for wanted in (False, True))
    *others, last = scat.transform(3e20 * field, mask=mask)
    assert last == pytest.approx(np.log(field[mask].std() / field[mask].mean()), abs=1e-5)
    assert list(scat.get_feature_names_out()) == [*plain.get_feature_names_out(), "contrast"]
    assert len(others) == len(plain.transform(field))
    with pytest.raises(InputError, match="positive mean"):
        scat.transform(-field)


def test_contrast_is_refused_for_cells():
    with pytest.raises(InputError, match="cells"):
        ScatCov(nest=True, contrast=True).features(skewed(768), cells=1)


def of_cells(sky, cells, mask=None, nest=True):
    return ScatCov(nest=nest).features(sky, mask=mask, cells=cells)[1][..., -len(NAMES) :]


@pytest.mark.parametrize(("nside", "cells"), [(16, 1), (16, 2), (128, 2)])
def test_a_cell_has_the_texture_of_a_map_whose_weight_lies_in_it(nside, cells):
    pixels = np.arange(healpix.count(nside))
    sky, mask = (
        skewed(len(pixels)) * (1 + pixels // nside**2),
        np.random.default_rng(0).uniform(0.5, 1, len(pixels)),
    )
    found = of_cells(sky, cells, mask)
    assert np.isfinite(found).all()
    for cell in (0, 5, len(found) - 1):
        inside = pixels // (nside // cells) ** 2 == cell
        alone = texture_features(Field.of(Grid.sphere(nside), sky, np.where(inside, mask, 1e-30)))
        assert_allclose(found[cell], alone, atol=1e-6)
    ring = of_cells(hp.reorder(sky, n2r=True), cells, hp.reorder(mask, n2r=True), nest=False)
    assert_allclose(ring, found, atol=1e-10)


def test_cells_of_a_partial_sky_have_the_texture_of_the_masked_whole():
    pixels = hp.query_disc(256, (0.6, 0, 0.8), 0.2, nest=True)
    sky, mask = skewed(healpix.count(256)), np.isin(np.arange(healpix.count(256)), pixels)
    found = of_cells(SkyMap(sky[pixels], nest=True, pixels=pixels, nside=256), 8)
    assert_allclose(found, of_cells(sky, 8, mask), atol=1e-10)
    held = np.bincount(pixels // 32**2, minlength=len(found))
    assert np.isfinite(found[held > 512]).all() and np.isnan(found[held < 32]).all()


def test_cells_of_a_patch_need_no_sphere():
    pixels = 5 * 2**28 + np.arange(64**2)
    patch = SkyMap(skewed(len(pixels)), nest=True, pixels=pixels, nside=2**14)
    c, features = ScatCov().features(patch, cells=2**10)
    measured = np.isfinite(features[:, -len(NAMES) :]).all(axis=1)
    assert_array_equal(c.settings.cell_numbers[measured], np.unique(pixels // 16**2))


def test_a_faint_or_dazzling_cell_leaves_far_ones_alone():
    skies = np.tile(skewed(3072).astype(np.float32), (3, 1))
    skies[1, :256], skies[2, :256] = 1e-12 * skies[1, :256], 1e12 * skies[2, :256]
    found = texture_features(Field.of(Grid.sphere(16), skies), np.arange(12), 1)
    assert_array_equal(found[1:, 10], found[[0, 0], 10])
    assert_allclose(
        found[2],
        texture_features(Field.of(Grid.sphere(16), skies[2].astype(float)), np.arange(12), 1),
        atol=1e-5,
        equal_nan=False,
    )
