"""Other descriptors than the default, from stats, train, classify and compare."""

import csv
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
from learn.populations import APART, fields, skies
from numpy.testing import assert_allclose

import skyscat
from skyscat.cli import main

MARKUP, FORMULA = "<script>x</script>", "=1+1"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for geometry in ("1d", "2d", "3d"):
        for index, field in enumerate(fields(geometry, 3)[0]):
            np.save(f"{geometry}{index}.npy", field)
        rows = [f"{geometry}{i}.npy,{FORMULA if i < 3 else MARKUP}\n" for i in range(6)]
        Path(f"{geometry}.csv").write_text("path,label\n" + "".join(rows))
    skies(APART, 4)[0][0].save("sky.fits")
    np.save("mask.npy", np.hypot(*np.indices((32, 32))) > 6)


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.parametrize(
    ("options", "descriptor"),
    [
        ("wst2d --scales 2 --orientations 4 --periodic", skyscat.WST2D(2, 4, periodic=True)),
        ("rwst --set oversampling=0", skyscat.RWST(oversampling=0)),
        ("3pcf --set edges=1,2,4 --set max-multipole=2", skyscat.ThreePCF([1, 2, 4], 2)),
        ("delta-variance --set periodic=True", skyscat.DeltaVariance(periodic=True)),
        ("power-spectrum", skyscat.PowerSpectrum()),
    ],
)
def test_stats_of_images_are_those_of_python(options, descriptor):
    line = f"stats 2d0.npy 2d1.npy -o out.nc --mask mask.npy --transform log --descriptor {options}"
    assert main(line.split()) == 0
    expected = descriptor(np.log([np.load("2d0.npy"), np.load("2d1.npy")]), mask=np.load("mask.npy"))
    assert_allclose(skyscat.load("out.nc").flatten(), expected.flatten(), rtol=1e-4, atol=1e-5)


def test_stats_of_a_cube_and_of_a_sky():
    line = "stats 3d0.npy --descriptor wst3d --set max_degree=1 -o a.nc --plot a.png"
    assert main(line.split()) == 0
    assert_allclose(skyscat.load("a.nc").S1, skyscat.WST3D(max_degree=1)(np.load("3d0.npy")).S1)
    assert main(["stats", "sky.fits", "--descriptor", "angular-power-spectrum", "-o", "b.nc"]) == 0
    assert_allclose(
        skyscat.load("b.nc").power, skyscat.AngularPowerSpectrum()(skyscat.read_map("sky.fits")).power
    )


@pytest.mark.parametrize(
    ("geometry", "options"),
    [("1d", ""), ("2d", "--descriptor rwst --mask mask.npy"), ("3d", "--descriptor wst3d")],
)
def test_train_and_classify(geometry, options):
    assert main(f"train {geometry}.csv -o m.nc --report train.html {options}".split()) == 0
    np.save("new.npy", fields(geometry, 1, seed=1)[0][1])
    assert main(["classify", "m.nc", "new.npy", "-o", "out.csv"]) == 0
    assert rows("out.csv")[0]["label"] == MARKUP
    assert Path("train.html").read_text().count("<img") == 4


def test_maps_of_an_odd_nside_are_trained_on_and_classified():
    maps, labels = skies(APART, 4)
    for index, sky in enumerate(maps):
        hp.write_map(
            f"{index}.fits",
            hp.get_interp_val(sky.ring(), *hp.pix2ang(24, np.arange(6912))),
            dtype=float,
            fits_IDL=False,
        )
    Path("odd.csv").write_text("path,label\n" + "".join(f"{i}.fits,{l}\n" for i, l in enumerate(labels[:7])))
    assert main(["train", "odd.csv", "-o", "m.nc", "--nside", "16"]) == 0
    assert main(["classify", "m.nc", "7.fits", "-o", "out.csv"]) == 0
    *known, new = (skyscat.read_map(f"{index}.fits", nside=16) for index in range(8))
    expected, found = skyscat.SkyClassifier().fit(known, labels[:7]).classify(new), rows("out.csv")[0]
    assert float(found[f"p_{labels[0]}"]) == pytest.approx(expected.probabilities[0], abs=1e-6)
    assert float(found["novelty"]) == pytest.approx(expected.novelty, abs=1e-3)


def test_classify_sends_a_regression_model_to_predict(capsys):
    Path("numbers.csv").write_text("path,label\n" + "".join(f"2d{i}.npy,{i}\n" for i in range(6)))
    assert main(["regress", "numbers.csv", "-o", "m.nc", "--descriptor", "power-spectrum"]) == 0
    assert (main(["predict", "m.nc", "2d0.npy"]), main(["classify", "m.nc", "2d0.npy"])) == (0, 1)
    assert "use skyscat predict" in capsys.readouterr().err


def test_compare_tells_numbers_from_classes_unless_it_is_told():
    for name, labels in [("numbers", range(6)), ("classes", [1, 2, 3] * 2)]:
        Path(f"{name}.csv").write_text(
            "path,label\n" + "".join(f"2d{i}.npy,{v}\n" for i, v in enumerate(labels))
        )
    for line, column in [
        ("numbers.csv", "rms"),
        ("classes.csv", "accuracy"),
        ("classes.csv --numeric", "rms"),
    ]:
        assert main(f"compare {line} -o out --overwrite --descriptor power-spectrum".split()) == 0
        assert column in rows("out/comparison.csv")[0]
        assert Path("out/confusion.csv").exists() == (column == "accuracy")


def test_labels_come_from_the_columns_that_are_named(capsys):
    Path("c.csv").write_text("path,Mach,beta\n" + "".join(f"2d{i}.npy,{i},{i % 3}\n" for i in range(6)))
    line = "c.csv --label beta --label Mach --descriptor power-spectrum -o"
    assert main(f"regress {line} m.nc".split()) == main(f"compare {line} out".split()) == 0
    model = skyscat.load("m.nc")
    assert model.targets_ == ("beta", "Mach")
    assert [record["label"] for record in model.inputs_["maps"]] == [[i % 3, i] for i in range(6)]
    assert [row["target"] for row in rows("out/comparison.csv")] == ["beta", "Mach"]
    assert f"The rms error of Mach, where chance is {np.std(range(6)):.3g}" in capsys.readouterr().out


@pytest.mark.parametrize("exponent", [-9, 21])
def test_a_comparison_of_extreme_labels_keeps_its_columns_short(exponent, capsys):
    Path("c.csv").write_text("path,label\n" + "".join(f"2d{i}.npy,{i}.5e{exponent}\n" for i in range(6)))
    assert main(["compare", "c.csv", "--descriptor", "power-spectrum", "-o", "out"]) == 0
    printed, rms = capsys.readouterr().out, float(rows("out/comparison.csv")[0]["rms"])
    digits, power = f"{rms:.2e}".split("e")
    assert f"in units of 1e{int(power)}," in printed and f" {digits} " in printed


def test_compare_writes_its_tables_and_keeps_labels_as_text():
    assert main(["compare", "2d.csv", "-o", "out", "--set", "wst2d.orientations=2"]) == 0
    table, confusion = rows("out/comparison.csv"), rows("out/confusion.csv")
    assert {r["descriptor"] for r in table} == {
        "scatcov",
        "wst2d",
        "rwst",
        "3pcf",
        "delta-variance",
        "power-spectrum",
        "moments",
        "peaks",
        "minkowski",
    }
    for row in table:
        right = [c for c in confusion if c["descriptor"] == row["descriptor"] and c["true"] == c["predicted"]]
        assert float(row["accuracy"]) == pytest.approx(sum(int(c["count"]) for c in right) / 6, abs=1e-4)
    assert {c["true"] for c in confusion} == {MARKUP, "'" + FORMULA}
    page = Path("out/comparison.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("stats 2d0.npy --descriptor 3pcf --scales 2", "scales does not apply to 3pcf"),
        ("stats 2d0.npy --periodic", "periodic does not apply to scatcov"),
        ("stats 2d0.npy --descriptor rwst --iso", "--iso does not apply to rwst"),
        ("stats 2d0.npy --descriptor rwst --set scales", "NAME=VALUE"),
        ("stats 2d0.npy --descriptor rwst --set scales=x", "scales"),
        ("stats 2d0.npy --descriptor other", "must be one of"),
        ("stats sky.fits --descriptor rwst", "sky.fits: rwst describes images, not HEALPix maps"),
        ("train 2d.csv --descriptor wst3d", "2d0.npy: wst3d describes cubes, not images"),
        ("train 2d.csv --galactic-cut 10", "Galactic cut"),
        ("train 2d.csv --nside 8", "--nside needs a HEALPix map"),
        ("compare 2d.csv --cells 2", "cells need a HEALPix map"),
        ("compare 2d.csv --descriptor wst3d", "must be one of"),
        ("compare 3d.csv --mask mask.npy", "mask.npy"),
    ],
)
def test_what_does_not_apply_is_refused_in_a_line(line, cause, capsys):
    assert main([*line.split(), "-o", "out.nc"]) == 1
    said = capsys.readouterr().err
    assert cause in said and said.count("\n") == 1 and not Path("out.nc").exists()
