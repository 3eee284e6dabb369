"""Keeping finished work, and never serving it stale."""

import numpy as np
import pytest
from learn.populations import APART, ONE, skies

from skyscat import InputError, ScatCov, SkyClassifier, galactic_cut
from skyscat.simulate import lognormal_sky
from skyscat.work import Runner
from skyscat.work.threads import thread_count


@pytest.fixture
def job(tmp_path):
    """Give a function that trains on files, and says how many maps it did not have to measure."""
    maps, labels = skies(APART, 4)
    paths = [tmp_path / f"{index}.fits" for index in range(len(maps))]
    for sky, path in zip(maps, paths, strict=True):
        sky.save(path)
    galactic_cut(maps[0], 10).save(tmp_path / "mask.fits")

    def train(work=tmp_path / "work", **options):
        runner = Runner(work)
        model = SkyClassifier(**options).fit(paths, labels, mask=tmp_path / "mask.fits", runner=runner)
        return model, runner.reused

    return train


def same(first, second):
    return np.array_equal(first.model_.discriminant.means, second.model_.discriminant.means)


def test_work_is_reused_when_only_the_discriminant_changes(job):
    (first, none), (second, every) = job(), job(method="qda")
    assert (none, every) == (0, 8)
    assert same(first, second)


def test_a_changed_map_or_mask_is_measured_again(job, tmp_path):
    before, _ = job()
    skies(ONE, 1)[0][0].save(tmp_path / "3.fits", overwrite=True)
    after, reused = job()
    assert reused == 7
    assert same(after, job(None)[0]) and not same(after, before)
    galactic_cut(32, 11, frame="galactic").save(tmp_path / "mask.fits", overwrite=True)
    assert job()[1] == 0


@pytest.mark.parametrize(
    "change",
    [
        {"cells": 1},
        {"beam": 100.0},
        {"noise": 0.1},
        {"nside": 16},
        {"map_transform": "log"},
        {"descriptor": ScatCov(wavelet="foscat")},
        {"descriptor": ScatCov(scales=3)},
    ],
)
def test_a_changed_setting_is_measured_again(job, change):
    job()
    assert job(**change)[1] == 0


def test_another_model_does_not_get_the_first_ones_verdicts(job, tmp_path):
    runner, maps = Runner(tmp_path / "verdicts"), skies(ONE, 2)[0]
    for options, reused in [({}, 0), ({}, 2), ({"pca": 2}, 0)]:
        model = job(**options)[0]
        found = model.classify(maps, runner=runner).probabilities
        assert runner.reused == reused
        np.testing.assert_array_equal(found, model.predict_proba(maps))


def test_work_cut_short_by_a_crash_is_redone(job, tmp_path):
    before, _ = job()
    first, second, *_ = (tmp_path / "work").iterdir()
    first.write_bytes(b"")
    second.write_bytes(second.read_bytes()[:500])
    after, reused = job()
    assert reused == 6
    assert same(after, before)


def test_an_unusable_work_folder_is_not_blamed_on_a_map(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="^cannot keep finished work"):
        SkyClassifier().fit(*skies(APART, 4), runner=Runner(tmp_path / "file", skip_bad=True))


@pytest.mark.parametrize("cells", [None, 1])
def test_small_maps_are_measured_together_with_the_same_results(cells, monkeypatch):
    """Among them are a map of another precision, one with gaps, one with a mask, and two that are bad."""
    maps, labels = skies(APART, 8, nside=16)
    maps, masks = list(maps), [None] * 15 + [galactic_cut(maps[0], 2)]
    maps[1] = maps[1].with_values(maps[1].values.astype("f4" if maps[1].values.dtype == float else "f8"))
    maps[2] = maps[2].with_values(np.where(np.arange(3072) < 9, np.nan, maps[2].values))
    maps[5] = maps[5].with_values(maps[5].values * np.nan)
    maps[10] = "absent.fits"
    shapes, describe = [], ScatCov.describe
    monkeypatch.setattr(
        ScatCov, "describe", lambda *given: shapes.append(given[1].batch_shape) or describe(*given)
    )
    monkeypatch.setattr("skyscat.work.runner.thread_count", lambda: 1)
    found = []
    for least in (4, 16):
        monkeypatch.setattr("skyscat.work.runner._LEAST_BATCHES", least)
        runner = Runner(skip_bad=True)
        found.append(SkyClassifier(cells=cells, exact=True).fit(maps, labels, masks=masks, runner=runner))
        assert list(runner.skipped) == [5, 10]
    assert (3,) in shapes
    assert same(*found)


def test_a_training_resumes_where_a_whole_batch_was_finished(tmp_path):
    slopes = [2, 3] * 8 * thread_count()  # enough to be measured two at a time
    maps = [lognormal_sky(8, slope=slope, seed=seed) for seed, slope in enumerate(slopes)]
    runner = Runner(tmp_path)
    first, again = (SkyClassifier(exact=True).fit(maps, slopes, runner=runner) for _ in range(2))
    assert runner.reused == len(maps)
    assert same(first, again)
