"""A model keeps the masks that it was given, against the same masks given to a model that has none."""

import copy
import pickle
import subprocess
import sys

import healpy as hp
import numpy as np
import pytest
import sklearn
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline

import skyscat
from skyscat import ScatCov, SkyClassifier, SkyMap, SkyRegressor
from skyscat.learn.masks import KeptMasks
from skyscat.pipeline import MapFile, Masking
from skyscat.simulate import lognormal_sky

LABELS = [2, 3] * 5


def sky(seed, nside=16, frame="galactic"):
    return SkyMap(lognormal_sky(nside, slope=LABELS[seed % 2], seed=seed).values, nest=True, frame=frame)


def soft(nside=16, frame="galactic"):
    x, _, z = hp.pix2vec(nside, np.arange(12 * nside**2), nest=True)
    return SkyMap((z + 0.6 + 0.3 * x).clip(0, 1), nest=True, frame=frame)


SKIES = [sky(seed) for seed in range(len(LABELS))]


def trained(tmp_path, maps=SKIES, kind=SkyClassifier, descriptor=None, **masks):
    """Give a model that has been through its file, and its twin without the masks."""
    kind(descriptor or ScatCov(scales=2), exact=True).fit(maps, LABELS, **masks).save(tmp_path / "model.nc")
    model = skyscat.load(tmp_path / "model.nc")
    bare = copy.copy(model)
    bare.masks_ = KeptMasks()
    return model, bare


def assert_alike(found, expected):
    assert_allclose(found.sky, expected.sky, rtol=1e-6)
    assert_allclose(found.features, expected.features, atol=1e-5)


@pytest.mark.parametrize("form", ["shared", "each", "files", "fine", "turned"])
def test_a_kept_mask_applies_once_on_any_grid(form, tmp_path):
    mask = {"fine": soft(64), "turned": soft(frame="ecliptic")}.get(form, soft())
    for name in "ab":
        mask.save(tmp_path / f"{name}.fits")
    own = {"each": [mask] * 10, "files": [tmp_path / "a.fits", str(tmp_path / "b.fits")] * 5}
    model, bare = trained(tmp_path, **({"masks": own[form]} if form in own else {"mask": mask}))
    (tmp_path / "a.fits").unlink()
    for new in sky(20), sky(21, 64, "icrs"):
        expected = bare.classify([new], mask=mask)
        for again in None, mask, tmp_path / "b.fits", [mask], model.mask_:
            assert_alike(model.classify([new], mask=again), expected)
        assert expected.sky[0] < 0.7


def test_a_mask_that_is_both_shared_and_each_maps_own_counts_once(tmp_path):
    once, _ = trained(tmp_path, mask=soft())
    (tmp_path / "model.nc").unlink()
    soft().save(tmp_path / "soft.fits")
    twice, _ = trained(tmp_path, mask=soft(), masks=[tmp_path / "soft.fits"] * 10)
    assert_array_equal(twice.mask_.values, once.mask_.values)
    found, expected = twice.classify(sky(20)), once.classify(sky(20))
    assert_alike(found, expected)
    assert_allclose(found.novelty, expected.novelty, rtol=1e-4)


@pytest.mark.parametrize(("trained_in", "stated"), [("galactic", None), (None, "galactic")])
def test_a_copy_of_a_mask_without_a_frame_lies_where_the_other_does(trained_in, stated, tmp_path):
    maps = [SkyMap(one.values, nest=True, frame=trained_in) for one in SKIES]
    model, bare = trained(tmp_path, maps, mask=soft(frame=None))
    new = sky(20, frame="icrs")
    assert_alike(model.classify(new, mask=soft(frame=stated)), bare.classify(new, mask=soft()))


def test_another_mask_multiplies_and_masks_that_differ_are_not_kept(tmp_path):
    other = soft().with_values(soft().values[::-1].clip(0.2))
    model, bare = trained(tmp_path, mask=soft())
    assert_alike(model.classify(sky(20), mask=other), bare.classify(sky(20), mask=Masking((soft(), other))))
    for last in other, None:
        assert (
            SkyClassifier(ScatCov(scales=2), exact=True).fit(SKIES, LABELS, masks=[soft()] * 9 + [last]).mask_
            is None
        )


@pytest.mark.parametrize("frame", ["galactic", "icrs"])
def test_nothing_under_a_kept_mask_reaches_a_cell(frame, tmp_path):
    discs = [(20 * k, 8 * k - 70, 3) for k in range(18)]
    mask = skyscat.disc_mask(64, discs, frame="galactic")
    SkyClassifier(ScatCov(scales=2), cells=2, exact=True).fit(SKIES, LABELS, mask=mask).save(
        tmp_path / "m.nc"
    )
    model, clean = skyscat.load(tmp_path / "m.nc"), sky(20, 64, frame)
    turn = hp.Rotator(coord="CG").mat if frame == "icrs" else np.eye(3)
    centres = hp.ang2vec(*np.transpose(discs)[:2], lonlat=True)
    nearness = (centres @ turn @ hp.pix2vec(64, np.arange(clean.values.size), nest=True)).max(axis=0)
    sources = clean.with_values(clean.values + 1e4 * (nearness - np.cos(np.radians(2))).clip(0))
    assert any(name.startswith("texture") for name in model.feature_names_)
    found, expected = model.classify(sources), model.classify(clean)
    for name in "features", "probabilities", "novelty":
        assert_array_equal(getattr(found, name), getattr(expected, name))


def test_a_soft_mask_is_stored_in_under_four_bytes_a_pixel(tmp_path):
    mask = SkyMap(np.random.default_rng(0).uniform(size=12 * 256**2), nest=True)
    trained(tmp_path, mask=mask)
    assert (tmp_path / "model.nc").stat().st_size < 4 * mask.values.size


def test_cuts_and_discs_stay_where_they_were_on_the_sky(tmp_path):
    model, _ = trained(tmp_path, kind=SkyRegressor, mask=Masking(galactic_cut=10, discs=((40, 50, 20),)))
    directions = hp.pix2vec(16, np.arange(3072), nest=True)
    for frame, turn in ("icrs", hp.Rotator(coord="CG").mat), (None, np.eye(3)):
        galactic = turn @ directions
        seen = (abs(galactic[2]) >= np.sin(np.radians(10))) & (
            hp.ang2vec(40, 50, lonlat=True) @ galactic < np.cos(np.radians(20))
        )
        assert_array_equal(np.isfinite(model.measured([sky(20, frame=frame)])[0].values), seen)


def test_each_channel_keeps_its_own_mask(tmp_path):
    maps = [{"A": one, "B": sky(seed + 40)} for seed, one in enumerate(SKIES)]
    mask = {"A": None, "B": soft()}
    model, bare = trained(tmp_path, maps, mask=mask)
    assert_alike(model.classify(maps[0]), bare.classify(maps[0], mask=mask))
    assert_alike(model.classify(maps[0], mask=mask), bare.classify(maps[0], mask=mask))
    assert np.isfinite(model.measured(maps[:1])[0].values).all()


def test_images_keep_a_soft_mask(tmp_path):
    random = np.random.default_rng(0)
    images, mask = (
        [random.lognormal(0, label / 4, (32, 32)) for label in LABELS],
        np.tri(32) + np.tri(32, k=9),
    )
    model, bare = trained(
        tmp_path, images, descriptor=ScatCov("2d", scales=2), masks=[mask.copy() for _ in LABELS]
    )
    for again in None, 3 * mask:
        assert_alike(model.classify(images[0], mask=again), bare.classify(images[0], mask=mask))


def test_a_mask_holds_beyond_the_first_training_patch(tmp_path):
    def patch(seed, longitude):
        pixels = hp.query_disc(64, hp.ang2vec(longitude, 0, lonlat=True), 0.4, nest=True)
        return SkyMap(sky(seed, 64).values[pixels], pixels=pixels, nside=64, nest=True, frame="galactic")

    mask = Masking((soft(),), discs=((180, 0, 8),))
    model, bare = trained(tmp_path, [patch(seed, seed // 2) for seed in range(10)], mask=mask)
    assert_alike(model.classify(patch(20, 180)), bare.classify(patch(20, 180), mask=mask))


def test_a_footprint_too_fine_to_keep_is_asked_for_again(tmp_path, monkeypatch):
    monkeypatch.setattr("skyscat.pipeline.masking.MASK_NSIDE", 32)
    table = fits.BinTableHDU.from_columns([fits.Column("UNIQ", "K", array=4 * 64**2 + np.arange(1, 40000))])
    table.header.update(PIXTYPE="HEALPIX", ORDERING="NUNIQ", COORDSYS="G")
    table.writeto(tmp_path / "moc.fits")
    mask = MapFile(tmp_path / "moc.fits")
    model, bare = trained(tmp_path, [sky(seed, 64).degraded(16) for seed in range(10)], mask=mask)
    assert_alike(model.classify(sky(20, 32)), bare.classify(sky(20, 32), mask=mask))
    for finer in sky(20, 64), sky(20, 64).degraded(16):
        with pytest.raises(skyscat.InputError, match="at nside 32; give `mask=` again"):
            model.classify(finer)
    assert_alike(model.classify(sky(20, 64), mask=mask), bare.classify(sky(20, 64), mask=mask))


@pytest.mark.parametrize("kind", [SkyClassifier, SkyRegressor])
def test_scikit_learn_routes_masks_groups_and_weights(kind):
    maps, labels = [sky(seed) for seed in range(24)], np.array([2, 3] * 12)
    masks, groups, weights = [soft()] * 24, np.arange(24) // 2, np.arange(24) % 3
    with sklearn.config_context(enable_metadata_routing=True):
        model = kind(ScatCov(scales=2), exact=True).set_fit_request(mask=True, groups=True)
        pipeline = make_pipeline(model.set_score_request(mask=True, sample_weight=True))
        params = {"mask": masks, "groups": groups, "sample_weight": weights}
        found = cross_validate(
            pipeline,
            maps,
            labels,
            cv=GroupKFold(2),
            params=params,
            return_estimator=True,
            return_indices=True,
        )
    fitted, test = found["estimator"][0][0], found["indices"]["test"][0]
    assert fitted.mask_ is not None and fitted.held_out_.groups == 6
    metric = sklearn.metrics.accuracy_score if kind is SkyClassifier else sklearn.metrics.r2_score
    expected = metric(labels[test], fitted.predict([maps[k] for k in test]), sample_weight=weights[test])
    assert found["test_score"][0] == pytest.approx(expected)


@pytest.mark.parametrize("kind", [skyscat.LDA, skyscat.Regressor])
def test_scikit_learn_routes_groups_to_models_of_features(kind):
    x = np.random.default_rng(0).normal(size=(60, 3))
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(kind().set_fit_request(groups=True))
        assert pipeline.fit(x, 1 * (x[:, 0] > 0), groups=np.arange(60) // 6).score(x, x[:, 0] > 0) > 0.5
    assert pipeline[0].held_out_.groups == 10


def test_the_error_of_an_untrained_model_reaches_another_process():
    with pytest.raises(skyscat.InputError) as caught:
        SkyRegressor().predict(SKIES)
    program = "import pickle, sys; print(*type(pickle.load(sys.stdin.buffer)).__bases__)"
    done = subprocess.run(
        [sys.executable, "-c", program], input=pickle.dumps(caught.value), capture_output=True, check=True
    )
    assert b"InputError" in done.stdout and b"sklearn.exceptions.NotFittedError" in done.stdout
