"""simulate, train, classify and demo, as a user runs them."""

import base64
import csv
import gzip
import io
import shutil
from html.parser import HTMLParser

import healpy
import numpy as np
import pytest
from matplotlib.image import imread

import skyscat
from skyscat.cli import main
from skyscat.learn.verdicts import SHARED_COLUMNS

LABELS = ["lognormal_slope2_contrast1", "lognormal_slope3_contrast1"]
MARKUP, FORMULA = '<script>alert("x")</script> $\\frac$', "=1+1"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Give a folder with the skies `sims` and `new`, and the models `whole.nc` and `cells.nc`."""
    folder = tmp_path_factory.mktemp("made")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        for line in (
            "simulate -o sims -n 10 --nside 32",
            "simulate -o new -n 2 --nside 32 --seed 1",
            "train sims/catalog.csv -o whole.nc",
            "train sims/catalog.csv -o cells.nc --cells 2 --galactic-cut 25 --transform log",
        ):
            assert main(line.split()) == 0
    return folder


@pytest.fixture
def run(made, tmp_path, monkeypatch, capsys):
    """Give a function that runs a command in a copy of `made`, and gives what it printed."""
    monkeypatch.chdir(shutil.copytree(made, tmp_path, dirs_exist_ok=True))

    def command(line, status=0):
        capsys.readouterr()
        assert main(line.replace("NEW", " ".join(sorted(map(str, new_maps())))).split()) == status
        return capsys.readouterr()

    def new_maps():
        return (path.relative_to(tmp_path) for path in tmp_path.glob("new/*.fits"))

    return command


def rows_of(path):
    with open(path, encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_catalog(rows, header=("path", "label")):
    with open("sims/own.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_simulate_is_seeded_and_lists_what_it_writes(run):
    run("simulate -o again -n 1 --nside 32 --slope 2 --contrast 1 --contrast 0.5 --gaussian")
    rows = rows_of("again/catalog.csv")
    assert len({row["label"] for row in rows}) == len(rows) == 4
    again, first, other = (healpy.read_map(f"{name}/{rows[0]['path']}") for name in ("again", "sims", "new"))
    np.testing.assert_array_equal(again, first)
    assert not np.allclose(again, other)


def test_whole_maps_get_their_labels_in_a_csv(run):
    printed = run("classify whole.nc NEW -o out.csv")
    rows = rows_of("out.csv")
    assert list(rows[0]) == ["path", "label", *(f"p_{label}" for label in LABELS), *SHARED_COLUMNS]
    assert [row["label"] for row in rows] == np.repeat(LABELS, 2).tolist()
    assert all(float(row[f"p_{row['label']}"]) > 0.8 for row in rows)
    assert f"{rows[0]['path']}: {LABELS[0]}" in printed.out
    assert not printed.err


def test_cells_get_maps_under_the_stored_mask_and_transform(run):
    run("classify cells.nc NEW -o out.fits")
    latitude = healpy.pix2ang(2, np.arange(48), lonlat=True)[1]
    for hdu, expected in enumerate([0, 0, 1, 1], 1):
        classes = healpy.read_map("out.fits", hdu=hdu)
        assert (classes[abs(latitude) < 20] == healpy.UNSEEN).all()
        assert set(classes[abs(latitude) > 20]) <= {0, 1}
        assert np.median(classes[abs(latitude) > 20]) == expected


def test_the_instrument_is_stored(run):
    printed = run(
        "train sims/catalog.csv -o seen.nc --beam 200 --noise 0.1 --min-scale 400 --transform asinh"
    )
    model = skyscat.load("seen.nc")
    assert (model.beam, model.noise, model.min_scale, model.map_transform) == (200, 0.1, 400, "asinh")
    assert str(model.held_out_) in printed.out


def test_groups_and_masks_come_from_the_catalogue(run):
    skyscat.galactic_cut(32, 30, frame="galactic").save("sims/cut.fits")
    rows = [
        (r["path"], r["label"], i // 2, "cut.fits" * (i < 10))
        for i, r in enumerate(rows_of("sims/catalog.csv"))
    ]
    write_catalog(rows, ("path", "label", "group", "mask"))
    printed = run("train sims/own.csv -o own.nc")
    assert "20 samples in 10 groups" in printed.out
    assert "different masks" in printed.err


def test_doubtful_verdicts_are_pointed_out(run):
    run("simulate -o odd -n 1 --nside 64 --slope 6")
    healpy.write_map("bare.fits", healpy.read_map(f"new/{LABELS[0]}_0000.fits"), dtype=np.float32)
    assert "bare.fits: states no frame" in run("classify cells.nc bare.fits", 1).err
    printed = run(
        "classify cells.nc odd/lognormal_slope6_contrast1_0000.fits --report odd.html --plot odd.png"
    )
    notes = printed.err.splitlines()
    with open("odd.html", encoding="utf-8") as report:
        assert len(notes) == report.read().count("Note:") == 2
    assert "odd/" in notes[0] and "averaged down to the model's nside 32" in notes[0]
    assert "odd/" in notes[1] and "unlike the training skies" in notes[1]
    assert ("plausible" in notes[1]) == ("appears" in printed.out) != ("deviations;" in notes[1])
    pixels = imread("odd.png")[..., :3].reshape(-1, 3)
    tinted = pixels[np.ptp(pixels, axis=1) > 0.1]
    assert (
        len(tinted) > 0.1 * len(pixels) and np.median(tinted.min(axis=1)) > 0.6
    )  # pale, between the hatching


def test_reports_are_self_contained_and_labels_stay_text(run, tmp_path):
    names = dict(zip(LABELS, (MARKUP, FORMULA), strict=True))
    write_catalog([(row["path"], names[row["label"]]) for row in rows_of("sims/catalog.csv")])
    run("train sims/own.csv -o own.nc --cells 1 --report train.html")
    run(f"classify own.nc new/{LABELS[1]}_0000.fits -o out.csv --report classify.html")
    for name in ("train.html", "classify.html"):
        page = Page(tmp_path / name)
        links = [value for _, given in page.tags for key, value in given.items() if key in ("src", "href")]
        assert all(link.startswith("data:") for link in links)
        pictures = [imread(io.BytesIO(base64.b64decode(link.partition(",")[2]))) for link in links[1:]]
        assert len(pictures) >= 4 and all(picture.std() > 0.05 for picture in pictures)
        assert "script" not in dict(page.tags)
        for wanted in (MARKUP, "95% interval", "Confusion matrix", "Scales that separate"):
            assert wanted in page.text
        assert f"{skyscat.load('own.nc').held_out_.accuracy:.1%}" in page.text
    assert {row["label"] for row in rows_of("out.csv")} == {"'" + FORMULA}


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_report_leads_with_the_verdict_and_takes_any_labels(run, tmp_path):
    labels = [f"星間物質 {number} {'long ' * 20}".strip() for number in range(10)]
    write_catalog([(row["path"], labels[i // 2]) for i, row in enumerate(rows_of("sims/catalog.csv"))])
    run("train sims/own.csv -o own.nc --beam 0:100 --noise 0.01:0.02")
    assert skyscat.load("own.nc").noise == (0.01, 0.02)
    run(f"classify own.nc new/{LABELS[1]}_0000.fits --report classify.html")
    text = Page(tmp_path / "classify.html").text
    assert text.index("(p = ") < text.index("Its novelty is") < text.index("held-out accuracy")
    assert all(label in text for label in labels)


def test_all_of_a_catalogues_faults_come_in_one_line(run):
    first, second, third = (row["path"] for row in rows_of("sims/catalog.csv")[:3])
    write_catalog([(first, "a"), (first, "a"), ("gone.fits", "a"), (second, "a"), (third, "lonely")])
    (line,) = run("train sims/own.csv -o own.nc", 1).err.splitlines()
    assert all(part in line for part in ("own.csv", "gone.fits", f"duplicate paths: sims/{first}", "lonely"))


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("train broken/catalog.csv -o m.nc --report r.html", f"{LABELS[1]}_0001.fits"),
        ("train sims/catalog.csv -o whole.nc", "whole.nc: exists already"),
        ("train sims/catalog.csv -o m.nc --report no/r.html", "no/r.html"),
        ("train sims/catalog.csv -o m.nc --mask gone.fits", "gone.fits"),
        ("train sims/catalog.csv -o m.nc --noise 5 --transform log", "log needs positive"),
        ("train sims/catalog.csv -o m.nc --nside 64", "too coarse"),
        ("classify whole.nc NEW -o out.fits", "out.fits: only a model trained with --cells"),
        ("train sims/catalog.csv -o m.nc --beam wide", "--beam needs"),
        ("train sims/catalog.csv -o m.nc --noise depth.fits", "depth.fits"),
        ("classify whole.nc NEW -o out.txt", "out.txt"),
        ("classify whole.nc NEW sims/catalog.csv -o out.csv", "sims/catalog.csv"),
        ("classify sims/catalog.csv NEW", "sims/catalog.csv"),
        ("simulate -o sims", "exists already"),
        ("simulate -o more --nside 30", "power of two"),
        ("simulate -o more -n 0", "count"),
        ("demo -o whole.nc", "whole.nc"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(run, tmp_path, line, named):
    shutil.copytree("new", "broken")
    with open(f"broken/{LABELS[1]}_0001.fits", "r+b") as file:
        file.truncate(9000)
    before = set(tmp_path.rglob("*"))
    printed = run(line, 1)
    assert len(printed.err.splitlines()) == 1 and named in printed.err
    assert not printed.out
    assert set(tmp_path.rglob("*")) == before


def test_bad_files_can_be_skipped_and_are_listed(run, tmp_path):
    (tmp_path / f"sims/{LABELS[0]}_0000.fits").write_text("not FITS")
    (tmp_path / f"sims/{LABELS[1]}_0003.fits").unlink()
    printed = run("train sims/catalog.csv -o m.nc --skip-bad --report r.html")
    assert "18 maps" in printed.out
    assert [line.split()[2] for line in printed.err.splitlines()] == [
        f"sims/{LABELS[0]}_0000.fits:",
        f"sims/{LABELS[1]}_0003.fits:",
    ]


def test_the_demo_classifies_unseen_masked_skies(run):
    printed = run("demo -o demo").out
    rows = rows_of("demo/classes.csv")
    right = np.mean([row["label"] in row["path"] for row in rows])
    assert right >= 0.95 and f"unseen masked skies: {right:.1%}" in printed
    assert all(float(row["sky"]) < 0.8 for row in rows)
    assert {"gaussian_slope2.5_contrast0.7", "lognormal_slope2.5_contrast0.7"} <= {
        row["label"] for row in rows
    }
    assert imread("demo/demo.png").std() > 0.05


@pytest.mark.parametrize("ending", ["csv", "fits", "fits.gz"])
def test_an_output_written_in_parts_is_the_same(run, monkeypatch, ending):
    line = "classify cells.nc absent.fits NEW absent.fits absent.fits --skip-bad -o"
    whole = run(f"{line} whole.{ending}")
    monkeypatch.setattr("skyscat.cli.classify._SAMPLES_AT_ONCE", 2 * 48)
    in_parts = run(f"{line} parts.{ending}")
    opened = gzip.open if ending.endswith("gz") else open
    with opened(f"whole.{ending}", "rb") as one, opened(f"parts.{ending}", "rb") as other:
        assert one.read() == other.read()
    assert in_parts.out.replace("parts", "whole") == whole.out
    assert in_parts.err.count("skipped absent.fits") == 3
