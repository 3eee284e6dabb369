"""The classifier takes every descriptor, with series, images and cubes as well as skies."""

import hashlib
import json

import numpy as np
import pytest
import xarray as xr
from learn.populations import APART, fields, skies
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import skyscat
from skyscat import InputError, SkyClassifier
from skyscat.pipeline import as_field
from skyscat.results.registry import DESCRIPTORS, make_descriptor
from skyscat.work import Runner

SMALL = {"wst3d": {"max_degree": 2, "scales": 2}, "wst2d": {"orientations": 2}, "3pcf": {"max_multipole": 1}}


@pytest.mark.parametrize(("name", "geometry"), [(n, g) for n, (_, own) in DESCRIPTORS.items() for g in own])
def test_every_descriptor_learns_its_own_features_and_is_stored(name, geometry, tmp_path):
    descriptor, (maps, labels) = make_descriptor(name, geometry, SMALL.get(name, {})), fields(geometry, 8)
    model = SkyClassifier(descriptor).fit(maps, labels)
    features = descriptor.fit_transform(maps)
    used = np.isin(descriptor.get_feature_names_out(), model.feature_names_)
    reference = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto").fit(features[:, used], labels)
    assert_allclose(model.model_.discriminant.means, reference.means_, atol=1e-4)
    assert used.sum() == len(model.feature_names_)
    new, truth = fields(geometry, 4, seed=1)
    assert model.score(new, truth) > 0.8
    model.save(tmp_path / "model.nc")
    loaded = skyscat.load(tmp_path / "model.nc")
    assert_array_equal(loaded.predict_proba(new), model.predict_proba(new))
    assert loaded.predict(new[0]) == model.predict(new)[0]


def test_no_value_under_the_stored_mask_of_an_image_counts(tmp_path):
    (images, labels), mask = fields("2d", 6), np.ones((32, 32))
    mask[5:9, 20:26] = 0
    SkyClassifier(skyscat.RWST(), map_transform="log").fit(images, labels, mask=mask).save(tmp_path / "m.nc")
    model = skyscat.load(tmp_path / "m.nc")
    assert_array_equal(model.classify(np.where(mask, images, -1e9)).novelty, model.classify(images).novelty)


def test_holes_in_one_class_of_images_are_given_to_both():
    images, holes = fields("2d", 12)[0][:12], np.random.default_rng(0).random((32, 32)) > 0.2
    model = SkyClassifier(skyscat.PowerSpectrum()).fit(images, [0, 1] * 6, masks=[None, holes] * 6)
    alike = SkyClassifier(skyscat.PowerSpectrum()).fit(images, [0, 1] * 6, mask=holes)
    assert model.evened_
    assert_allclose(model.model_.discriminant.means, alike.model_.discriminant.means, atol=1e-6)


def test_descriptors_with_the_same_parameters_do_not_share_work(tmp_path):
    runner = Runner(tmp_path)
    for descriptor, reused in [(skyscat.RWST(), 0), (skyscat.WST2D(), 0), (skyscat.RWST(), 6)]:
        SkyClassifier(descriptor).fit(*fields("2d", 3), runner=runner)
        assert runner.reused == reused


def test_what_images_cannot_have_is_refused():
    images, labels = fields("2d", 3)
    for options in ({"cells": 1}, {"nside": 8}):
        with pytest.raises(InputError, match=f"{next(iter(options))} needs? a HEALPix"):
            SkyClassifier(skyscat.RWST(), **options).fit(images, labels)
    with pytest.raises(InputError, match="the descriptor must be one of"):
        SkyClassifier("rwst").fit(images, labels)
    with pytest.raises(InputError, match=r"map 5: has the shape \(32, 30\)"):
        SkyClassifier(skyscat.RWST()).fit([*images[:5], images[5, :, :30]], labels)


def test_a_model_records_its_inputs_and_keeps_the_record(tmp_path):
    images, labels = fields("2d", 3)
    paths = [tmp_path / f"{i}.npy" for i in range(7)]
    for path, image in zip(paths, [*images, np.ones((32, 32))], strict=True):
        np.save(path, image)
    SkyClassifier(skyscat.PowerSpectrum()).fit(paths[:6], labels, mask=paths[6]).save(tmp_path / "a.nc")
    skyscat.load(tmp_path / "a.nc").save(tmp_path / "b.nc")
    inputs = json.loads(xr.load_dataset(tmp_path / "b.nc").attrs["inputs"])
    found = [(record["path"], record["sha256"]) for record in inputs["maps"] + inputs["masks"]]
    assert found == [(str(path), hashlib.sha256(path.read_bytes()).hexdigest()) for path in paths]
    assert [record["label"] for record in inputs["maps"]] == list(labels)


def test_the_spectrum_of_a_cell_is_that_of_the_sky_masked_to_it():
    spectrum = skyscat.AngularPowerSpectrum()
    for sky in skies(APART, 1, nside=8)[0]:
        expected = spectrum(sky, mask=sky.with_values(1.0 * (np.arange(768) // 64 == 5))).features()
        assert np.isfinite(expected).any()
        assert_allclose(spectrum.describe(as_field(sky, "healpix"), 1).values[5], expected)
