import csv
import dataclasses
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import healpy
import numpy as np
import pytest
import xarray as xr
from astropy.io import fits

import skyscat
from skyscat import InputError, Regressor, ScatCov, SkyRegressor, cli
from skyscat.learn.regressor import _rounded
from skyscat.learn.verdicts import SHARED_COLUMNS
from skyscat.simulate import lognormal_sky
from skyscat.simulate.images import lognormal_images
from skyscat.work import Runner


@functools.cache
def skies(count, seed=0, nside=16):
    """Give maps, and the slope and the contrast of each."""
    random = np.random.default_rng(seed)
    labels = random.uniform([1.5, 0.2], [3, 1.5], (count, 2))
    return [lognormal_sky(nside, slope=s, contrast=c, seed=random) for s, c in labels], labels


def rms(misses):
    return np.sqrt(np.nanmean(misses**2, axis=0))


@pytest.fixture(scope="module")
def whole():
    return SkyRegressor().fit(*skies(80), names=["slope", "contrast"])


@pytest.fixture(scope="module")
def by_cell():
    maps, labels = skies(24)
    return SkyRegressor(cells=1, centres=30).fit(
        maps, labels[:, 0], mask=skyscat.disc_mask(maps[0], [(0, 0, 35)])
    )


@pytest.fixture(scope="module")
def found(whole):
    return whole.estimate(skies(100, seed=1)[0])


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [(0.404, 0.356, "0.40 +/- 0.36"), (1234, 230, "1230 +/- 230"), (2.341e21, 1.2e20, "(23.4 +/- 1.2)e20")],
)
def test_an_estimate_is_written_to_its_errors_second_digit(value, error, text):
    assert _rounded(value, error) == text


def test_unseen_skies_get_their_labels_within_the_error_bars(whole, found):
    maps, labels = skies(100, seed=1)
    assert (rms(found.values - labels) < labels.std(axis=0) / 2).all()
    np.testing.assert_allclose(rms((found.values - labels) / found.errors), 1, atol=0.2)
    np.testing.assert_allclose(whole.held_out_.rms, rms(found.values - labels), rtol=0.2)
    assert found.unlike.mean() < 0.05
    r2 = 1 - rms(found.values[:10] - labels[:10]) ** 2 / labels[:10].var(axis=0)
    assert whole.score(maps[:10], labels[:10]) == pytest.approx(r2.mean())


def test_units_zero_level_and_masked_values_have_no_effect(whole):
    sky = skies(100, seed=1)[0][0]
    mask = skyscat.galactic_cut(sky, 15)
    other = sky.with_values(np.where(mask.values > 0, 1e-9 * (sky.values + 3), 1e9))
    expected = whole.predict(sky, True, mask=mask)
    np.testing.assert_allclose(whole.predict(other, True, mask=mask), expected, rtol=1e-3)
    assert np.shape(expected) == (2, 2)


def test_a_mask_that_the_training_lacked_widens_the_error_bars(whole, found):
    maps, labels = skies(100, seed=1)
    values, errors = whole.predict(maps, True, mask=skyscat.galactic_cut(maps[0], 20))
    assert (errors.mean(axis=0) > 1.1 * found.errors.mean(axis=0)).all()
    assert (np.mean(abs(values - labels) < 2 * errors, axis=0) > 0.88).all()


def test_a_foreign_sky_is_flagged(whole):
    found = whole.estimate(skyscat.SkyMap(np.random.default_rng(0).random(3072), nest=True))
    assert found.unlike and found.summaries()[0].startswith("unlike the training")


def test_cells_are_held_out_by_map_and_masked_ones_get_nothing(by_cell):
    maps, labels = skies(100, seed=1)
    values, errors = by_cell.predict(maps[:40], True)
    assert (by_cell.held_out_.groups, by_cell.held_out_.samples) == (24, 24 * 11)
    assert np.isnan(values).all(axis=0).tolist() == [cell == 4 for cell in range(12)]
    misses = (values - labels[:40, :1]).ravel()
    assert rms(misses) < 0.7 * labels[:, 0].std()
    assert 0.7 < rms(misses / errors.ravel()) < 1.25


def test_the_error_bars_of_cells_allow_for_a_beam_of_one_pixel():
    slopes = np.random.default_rng(2).uniform(2, 3, 60)
    maps = [lognormal_sky(16, slope=slope, seed=seed) for seed, slope in enumerate(slopes)]
    model = SkyRegressor(cells=1, centres=0).fit(maps[:40], slopes[:40])
    rings = (healpy.reorder(sky.values.astype(float), n2r=True) for sky in maps[40:])
    blurred = [skyscat.SkyMap(healpy.smoothing(ring, healpy.nside2resol(16)), nest=False) for ring in rings]
    found = model.estimate(blurred)
    pulls = (found.values - slopes[40:, None]) / found.errors
    assert np.mean((abs(pulls) > 3) & ~found.unlike) < 0.05


def test_masks_that_follow_the_label_teach_nothing():
    maps = [lognormal_sky(16, seed=seed) for seed in range(24)]
    labels, holes = np.arange(24) // 6, np.random.default_rng(0).random(3072)
    masks = [maps[0].with_values(1.0 * (holes >= 0.06 * label)) for label in labels]
    model = SkyRegressor(centres=0).fit(maps, labels, masks=masks)
    assert model.evened_ and model.held_out_.rms > 0.8 * labels.std()


@pytest.mark.parametrize("descriptor", [ScatCov("2d"), skyscat.PowerSpectrum()], ids=repr)
def test_images_give_what_their_features_give(descriptor, tmp_path):
    images, labels = lognormal_images(36, 32, seed=0)
    SkyRegressor(descriptor, exact=True).fit(images[:30], labels[:30]).save(tmp_path / "model.nc")
    features = descriptor.transform(images)
    expected = Regressor().fit(features[:30], labels[:30]).predict(features[30:], True)
    np.testing.assert_allclose(skyscat.load(tmp_path / "model.nc").predict(images[30:], True), expected, 1e-3)


def test_a_saved_model_gives_the_same_numbers(by_cell, tmp_path):
    by_cell.save(tmp_path / "model.nc")
    loaded, maps = skyscat.load(tmp_path / "model.nc"), skies(100, seed=1)[0][:2]
    np.testing.assert_allclose(loaded.predict(maps, True), by_cell.predict(maps, True), rtol=1e-10)
    assert str(loaded.held_out_) == str(by_cell.held_out_)
    assert xr.load_dataset(tmp_path / "model.nc").rms.sel(target="label") == by_cell.held_out_.rms[0]


def test_kept_work_is_not_reused_by_another_model(whole, tmp_path):
    maps, runner, other = skies(80)[0][:2], Runner(tmp_path), SkyRegressor()
    vars(other).update(vars(whole), model_=dataclasses.replace(whole.model_, level=whole.model_.level + 1))
    first = whole.estimate(maps, runner=runner).values
    np.testing.assert_allclose(other.estimate(maps, runner=runner).values, first + 1)
    whole.estimate(maps, runner=runner)
    assert runner.reused == 2


def test_bad_arguments_are_refused():
    maps, labels = skies(24)
    for call, cause in [
        (lambda: SkyRegressor().predict(maps), "not trained"),
        (lambda: SkyRegressor().fit(maps[0], labels), "a sequence of maps"),
        (lambda: SkyRegressor().fit(maps, labels, names=["a"]), "a name for each"),
        (lambda: SkyRegressor().fit(maps, labels, names=["a", "a_error"]), "distinct names"),
        (lambda: SkyRegressor().fit(maps[:2], labels[:2]), "at least 3"),
        (lambda: SkyRegressor().fit(maps[:2] * 2, labels[:4]), "at least 3"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("skies")
    lines = ["path,label"]
    for index, (sky, (slope, contrast)) in enumerate(zip(*skies(24), strict=True)):
        sky.save(folder / f"{index}.fits")
        lines.append(f"{index}.fits,{slope} {contrast}")
    (folder / "catalog.csv").write_text("\n".join(lines))
    return folder


@pytest.fixture
def run(folder, tmp_path, monkeypatch, capsys):
    """Give a function that runs a command among copies of the maps, and gives its status and output."""
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "skies"))
    return lambda line: (cli.main(line.split()), *capsys.readouterr())


def test_the_commands_give_what_the_library_gives(run):
    status, out, _ = run("regress catalog.csv -o model.nc --name slope --name =1+1")
    assert status == 0 and "slope: held-out rms error" in out
    assert run("predict model.nc 0.fits 1.fits -o out.csv --report out.html")[0] == 0
    page = Path("out.html").read_text()
    assert page.index("slope = ") < page.index("<img") < page.index("held-out rms error")
    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == [
        "path",
        "slope",
        "slope_error",
        "'=1+1",
        "'=1+1_error",
        "correlation(slope,=1+1)",
        *SHARED_COLUMNS,
    ]
    expected = np.stack(SkyRegressor().fit(*skies(24)).predict(skies(24)[0][:2], True), axis=-1)
    np.testing.assert_allclose(np.array(rows)[:, 1:5].astype(float), expected.reshape(2, 4), rtol=1e-4)


def test_cells_are_written_as_maps(run, by_cell):
    by_cell.save("model.nc")
    status, out, _ = run("predict model.nc 3.fits -o out.fits")
    assert status == 0 and "11 of 12 cells" in out
    expected = np.nan_to_num(by_cell.predict("3.fits", True), nan=healpy.UNSEEN)
    np.testing.assert_allclose(healpy.read_map("out.fits", field=(0, 1), nest=True), expected)
    assert fits.getheader("out.fits", 1)["TARGET0"] == "label"


def test_a_catalogue_may_list_images(run):
    images, labels = lognormal_images(12, 32, seed=0)
    for index, image in enumerate(images):
        fits.writeto(f"image{index}.fits", image)
    Path("images.csv").write_text(
        "path,label\n" + "".join(f"image{i}.fits,{y[0]}\n" for i, y in enumerate(labels))
    )
    assert run("regress images.csv -o model.nc")[0] == run("predict model.nc image0.fits -o out.csv")[0] == 0
    expected = SkyRegressor(ScatCov("2d")).fit(images, labels[:, 0]).predict(images[0])
    assert np.genfromtxt("out.csv", delimiter=",", names=True)["label"] == pytest.approx(expected)


def test_a_bad_file_ends_the_job_or_is_skipped(run):
    Path("5.fits").write_text("not a map")
    status, _, err = run("regress catalog.csv -o model.nc")
    assert status == 1 and "5.fits" in err and not Path("model.nc").exists()
    assert run("regress catalog.csv -o model.nc --skip-bad")[0] == 0
    model, kept = skyscat.load("model.nc"), np.delete(skies(24)[1], 5, axis=0)
    np.testing.assert_allclose(model.held_out_.chance, kept.std(axis=0))
    assert [record["label"] for record in model.inputs_["maps"]] == kept.tolist()


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (["1", "low", "3"], "bad.csv: the label of 1.fits is 'low'"),
        (["1", "nan", "3"], "bad.csv: the label of 1.fits is 'nan'"),
        (["1", "2 5", "3"], "bad.csv: the label of 1.fits has 2 numbers"),
        (["2", "2", "2"], "bad.csv: a label is 2 for every sample"),
        (["1", "2"], "bad.csv: a regression needs at least 3"),
    ],
)
def test_a_bad_catalogue_gets_one_line(run, labels, cause):
    Path("bad.csv").write_text(
        "path,label\n" + "".join(f"{i}.fits,{text}\n" for i, text in enumerate(labels))
    )
    status, out, err = run("regress bad.csv -o model.nc")
    assert (status, out, err.count("\n")) == (1, "", 1) and cause in err
    assert not Path("model.nc").exists()


def test_predict_refuses_other_files_and_outputs(run, whole):
    ScatCov()(skies(24)[0][0]).save("other.nc")
    whole.save("model.nc")
    assert "other.nc: holds coefficients, not a model" in run("predict other.nc 0.fits")[2]
    assert "write a .csv" in run("predict model.nc 0.fits -o out.fits")[2]


def test_two_ranks_train_what_one_does(folder, tmp_path):
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    mpiexec = shutil.which("mpiexec", path=search) or pytest.skip("there is no mpiexec")
    paths, labels = [str(folder / f"{index}.fits") for index in range(24)], skies(24)[1]
    program = f"import skyscat; skyscat.SkyRegressor(cells=1, centres=30).fit({paths}, {labels.tolist()})"
    command = [mpiexec, "-n", "2", sys.executable, "-c", program + ".save('model.nc')"]
    subprocess.run(command, cwd=tmp_path, check=True, stdin=subprocess.DEVNULL, timeout=240)
    shared, alone = skyscat.load(tmp_path / "model.nc"), SkyRegressor(cells=1, centres=30).fit(paths, labels)
    np.testing.assert_allclose(shared.predict(paths[0], True), alone.predict(paths[0], True), rtol=1e-6)
    np.testing.assert_allclose(shared.held_out_.rms, alone.held_out_.rms, rtol=1e-6)
