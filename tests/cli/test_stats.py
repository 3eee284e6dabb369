"""``skyscat stats``, as a user runs it."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
import xarray as xr
from astropy.io import fits
from astropy.table import Table
from numpy.testing import assert_allclose, assert_array_equal

import skyscat
from skyscat import ScatCov, SkyMap
from skyscat.cli import main
from skyscat.io.netcdf import FORMAT_VERSION

RNG = np.random.default_rng(0)
A, B = RNG.lognormal(size=(2, 3072))
KEPT = hp.pix2vec(8, np.arange(768))[0] < 0.7
IMAGE = RNG.lognormal(size=(40, 50))


def sky(values):
    return SkyMap(values, nest=False, frame="galactic")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hp.write_map("a.fits", [A, B], coord="G", column_names=["A", "B"], dtype=float)
    hp.write_map("b.fits", hp.reorder(B, r2n=True), nest=True, coord="G", dtype=float)
    hp.write_map("mask.fits", KEPT.astype(np.uint8), coord="G", dtype=np.uint8)
    np.save("bare.npy", A)
    fits.writeto("image.fits", IMAGE)
    Path("bad.fits").write_text("not FITS")


@pytest.fixture
def stats(capsys):
    """Run the command with ``-o out.nc``; give the result and what it said on standard error."""

    def run(*arguments):
        status = main(["stats", *map(str, arguments), "-o", "out.nc", "--overwrite"])
        said = capsys.readouterr().err
        assert status == 0, said
        return skyscat.load("out.nc"), said

    return run


def test_a_remark_is_made_once_for_all_the_skies_of_a_stack(stats):
    np.save("stack.npy", RNG.normal(size=(3, 3, 3072)))
    options = "--ring --frame galactic --field 0 --spin2 1,2 --galactic-cut 30"
    c, said = stats(*(f"stack.npy:{index}" for index in range(3)), *options.split())
    assert (c.channels, len(c)) == (("0", "E", "B"), 3)
    assert said.count("no sky is left") == said.count(" and 2 more: no sky is left") > 0


def inputs():
    return json.loads(xr.load_dataset("out.nc").attrs["inputs"])


def test_masks_a_transform_and_the_record_of_them(stats):
    options = "--mask mask.fits --galactic-cut 10 --mask-disc=-80,40,15 --transform log --iso --plot p.png"
    c, said = stats("a.fits", *options.split())
    _, lat = hp.pix2ang(16, np.arange(3072), lonlat=True)
    kept = hp.ud_grade(KEPT * 1.0, 16) * (abs(lat) >= 10)
    kept[hp.query_disc(16, hp.ang2vec(-80, 40, lonlat=True), np.radians(15))] = 0
    assert_array_equal(c.flatten(), ScatCov()(sky(np.log(A)), mask=sky(kept)).iso_mean().flatten())
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    assert "a.fits: read the column A; --field chooses from B" in said

    def file(name):
        return {"path": name, "sha256": hashlib.sha256(Path(name).read_bytes()).hexdigest()}

    assert inputs() == {
        "maps": [file("a.fits") | {"column": "A", "passed_over": ["B"]}],
        "cross": None,
        "masks": [file("mask.fits")],
        "galactic_cut": 10,
        "discs": [[-80, 40, 15]],
        "nside": None,
        "transform": "log",
        "missing": [],
        "keep_zeros": False,
        "skipped": [],
    }


def test_xarray_opens_the_result_alone(stats):
    c, _ = stats("a.fits", "b.fits", "--scales", 3)
    dataset = xr.load_dataset("out.nc")
    assert_array_equal(dataset.S4_real + 1j * dataset.S4_imag, c.S4)
    assert dataset.S2.dims == ("map", "j", "l") and list(dataset["map"]) == ["a.fits", "b.fits"]
    stated = {key: dataset.attrs[key] for key in ("skyscat_format", "nside", "scales", "wavelet", "frame")}
    assert list(stated.values()) == [FORMAT_VERSION, 16, 3, "sharp", "galactic"]
    assert_array_equal(c.S2, [ScatCov(scales=3)(sky(values)).S2 for values in (A, B)])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("a.fits --field b --nside 8", lambda: ScatCov()(sky(B).degraded(8))),
        ("bare.npy --ring --harmonics 1 --normalize", lambda: ScatCov()(sky(A)).normalized().fft_ang(1)),
        ("a.fits --cross b.fits", lambda: ScatCov()(sky(A), sky(B))),
        ("a.fits --cross a.fits --cross-field 1", lambda: ScatCov()(sky(A), sky(B))),
        ("b.fits --cells 1", lambda: ScatCov()(sky(B), cells=1)),
        ("b.fits --errors", lambda: ScatCov()(sky(B), jackknife=True)),
        ("image.fits --transform log", lambda: ScatCov("2d")(np.log(IMAGE))),
        ("image.fits --geometry 1d --field 3", lambda: ScatCov("1d")(IMAGE[3])),
        ("bare.npy --geometry 1d", lambda: ScatCov("1d")(A)),
    ],
)
def test_the_command_equals_the_library(stats, arguments, expected):
    ours, theirs = stats(*arguments.split())[0], expected()
    assert_array_equal(ours.flatten(), theirs.flatten())
    assert (ours.compression, ours.normalization) == (theirs.compression, theirs.normalization)
    assert (ours.errors is None) == (theirs.errors is None)
    if theirs.errors is not None:
        assert_array_equal(ours.errors.flatten(), theirs.errors.flatten())


def test_channels_may_have_the_names_of_a_cross(stats):
    hp.write_map("two.fits", [A, B], column_names=["field", "other"], dtype=float)
    c, _ = stats("two.fits", "--field", "field", "--field", "other")
    assert c.inputs["cross"] is None
    for result in (c, ScatCov()({"field": sky(A), "other": sky(B)})):
        assert_allclose(result["other"].S2, ScatCov()(sky(B)).S2, rtol=1e-5)
    crossed, _ = stats("a.fits", "--cross", "b.fits")
    assert (crossed.inputs["maps"][0]["path"], crossed.inputs["cross"]["path"]) == ("a.fits", "b.fits")


def test_columns_keep_their_names_and_cross_with_another_file(stats):
    hp.write_map("iqu.fits", [A, B - A, np.log(B)], coord="G", column_names=["N_H", "Q", "U"], dtype=float)
    c, _ = stats(*["iqu.fits", "--field", "0", "--spin2", "1,2", "--cross", "b.fits"])
    expected = ScatCov()({"N_H": sky(A), "P": skyscat.Spin2(sky(B - A), sky(np.log(B))), "b": sky(B)})
    assert list(c.channels) == ["N_H", "E", "B", "b"]
    assert_array_equal(c["E", "b"].flatten(), expected["E", "b"].flatten())


def test_an_image_and_its_mask_by_key(stats):
    kept = np.indices(IMAGE.shape)[1] > 8
    np.savez("run.npz", dust=np.where(kept, IMAGE, -1), kept=kept)
    c, _ = stats("run.npz", "--field", "dust", "--mask", "run.npz:kept", "--transform", "log")
    assert_array_equal(c.flatten(), ScatCov("2d")(np.log(IMAGE), mask=kept).flatten())


def test_cells_as_a_map():
    command = "stats b.fits --cells 2 --coefficient S2,0,1 -o cells.fits --plot cells.pdf"
    assert main(command.split()) == 0
    assert_array_equal(hp.read_map("cells.fits", nest=True), ScatCov()(sky(B), cells=2).S2[:, 0, 1])


def test_bad_files_are_skipped_and_finished_work_is_reused(stats):
    c, said = stats("bad.fits", "b.fits", "absent.fits", "--skip-bad", "--work", "work")
    assert c.names == ("b.fits",) and "skipped bad.fits" in said and len(inputs()["skipped"]) == 2
    shutil.copy("b.fits", "copy.fits")
    c, said = stats("b.fits", "copy.fits", "--work", "work")
    assert "reused the finished work on" in said
    assert [record["path"] for record in inputs()["maps"]] == ["b.fits", "copy.fits"]


def test_names_stay_text(stats):
    names = [r"$\poussière{$.fits", "=1+1 <b>.fits"]
    for name in names:
        shutil.copy("b.fits", name)
    assert stats(*names, "--plot", "p.png")[0].names == tuple(names)


def test_a_home_that_cannot_be_written(stats, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("bad.fits/cache"))
    c, said = stats("a.fits", "b.fits")
    assert c.batch_shape == (2,) and "cannot resume" in said


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.fits", "absent.fits: No such file"),
        ("a.fits bad.fits", "bad.fits: damaged"),
        ("a.fits image.fits", "image.fits: holds a flat image"),
        ("image.fits --ring", "image.fits: holds a flat image"),
        ("image.fits --galactic-cut 20", "need a HEALPix map"),
        ("image.fits --mask bare.npy", "bare.npy: holds an array of shape (3072,), not an image"),
        ("bare.npy", "bare.npy: the file does not state its ordering; give --nest or --ring"),
        ("bare.npy --ring --galactic-cut 20", "--frame"),
        ("bare.npy --ring --mask mask.fits", "--frame"),
        ("bare.npy --ring --cross b.fits --nside 8", "b.fits: the header says NESTED"),
        ("a.fits --cross bare.npy --ring", "bare.npy: states no frame"),
        ("a.fits --nest", "a.fits: the header says RING"),
        ("a.fits --field C", "no field C; the file has A, B"),
        ("a.fits --cross-field B", "needs --cross"),
        ("a.fits --nside 4 --nside 8", "only once"),
        ("a.fits --nest --ring", "only once"),
        ("a.fits --mask-disc 1,2", "LON,LAT,RADIUS"),
        ("a.fits --mask-disc 0,0,180", "a.fits: no sky is left"),
        ("a.fits mask.fits", "mask.fits: is unlike the first file"),
        ("mask.fits --transform log", "mask.fits: log needs positive values"),
        ("a.fits --nside 64", "too coarse"),
        ("a.fits --iso --harmonics 1", "one compression"),
        ("a.fits --harmonics 3", "from 0 to 2"),
        ("a.fits --scales 99", "from 1 to 5"),
        ("a.fits --plot p.xyz", "p.xyz"),
        ("a.fits --plot absent/p.png", "absent/p.png: its folder does not exist"),
        ("a.fits -o bad.fits", "exists already"),
        ("a.fits -o a.fits --overwrite", "is also an input"),
        ("a.fits -o new.fits", "use the ending .nc"),
        ("a.fits --cells 1 --coefficient S2,0,0", "use the ending .fits"),
        ("a.fits --cells 1 --coefficient S2,9,0 -o new.fits", "the index of j"),
        ("a.fits --orientations many", "--orientations"),
    ],
)
def test_bad_input_gets_one_line_and_no_output(capsys, arguments, cause):
    before = sorted(os.listdir())
    output = [] if " -o " in arguments else ["-o", "out.nc"]
    assert main(["stats", *output, *arguments.split()]) in (1, 2)
    printed, said = capsys.readouterr()
    assert cause in said and said.count("\n") == 1 and not printed
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize(
    ("failure", "status"), [(KeyboardInterrupt(), 130), (OSError(28, "No space left"), 1)]
)
def test_a_failure_while_the_plot_is_written_leaves_no_result(monkeypatch, failure, status):
    def fail(*_):
        raise failure

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", fail)
    before = sorted(os.listdir())
    assert main(["stats", "a.fits", "-o", "out.nc", "--plot", "p.png"]) == status
    assert sorted(os.listdir()) == before


def test_limits_are_refused_under_a_cap_on_memory():
    def partial(name, nside):
        header = fits.Header({"NSIDE": nside, "ORDERING": "NESTED"})
        fits.BinTableHDU(Table({"PIXEL": [0, 1], "T": [1.0, 2]}), header).writeto(name)

    partial("huge.fits", 2**20)
    fits.BinTableHDU(
        Table({"T": np.ones(12 * 256**2)}), fits.Header({"NSIDE": 256, "ORDERING": "NESTED"})
    ).writeto("wide_sky.fits")
    fits.BinTableHDU(Table({"UNIQ": [4], "P": [1.0]})).writeto("cells.fits")
    header = fits.getheader("image.fits")
    header.update(BITPIX=8, NAXIS1=24_000, NAXIS2=24_000)
    header.tofile("wide.fits")
    os.truncate("wide.fits", os.path.getsize("wide.fits") + 24_000**2)  # a sparse file, which takes no space
    cases = {
        "huge.fits": "above the limit of 131072",
        "wide.fits": "above the limit",
        "cells.fits --nside 8192": "needs about",
        "a.fits --nside 262144": "above the limit of 131072",
        "a.fits --orientations 1000": "from 1 to 32",
        "a.fits --cells 4096": "smaller than the pixels",
        "wide_sky.fits --cells 128 --scales 2 --orientations 32": "coefficients are above the limit",
        "a.fits --cells 4 --orientations 32 --scales 3": "needs about",
    }
    program = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
from skyscat.cli import main
print({main(["stats", *case.split()]) for case in sys.argv[1:]})
"""
    ended = subprocess.run([sys.executable, "-c", program, *cases], capture_output=True, text=True)
    assert ended.stdout == "{1}\n", ended.stderr
    for line, cause in zip(ended.stderr.splitlines(), cases.values(), strict=True):
        assert cause in line


def test_help_imports_nothing_heavy():
    program = "import sys; from skyscat.cli import main; main(['stats', '--help']); print(*sys.modules)"
    words = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    heavy = {"astropy", "healpy", "matplotlib", "numba", "scipy", "sklearn", "torch", "xarray", "h5py"}
    assert "--galactic-cut" in words and not words & heavy


def test_the_planck_dust_map(stats, data):
    path = data / "sky/planck_ebv_nside256_ring.fits.gz"
    c, _ = stats(path, "--galactic-cut", 20, "--transform", "log", "--iso", "--plot", "planck.png")
    assert (c.settings.engine, c.settings.frame, c.S2.shape) == ("native", "icrs", (9,))
    latitude = 90 - np.degrees(hp.Rotator(coord="CG")(*hp.pix2ang(256, np.arange(12 * 256**2)))[0])
    assert c.S0[0] == pytest.approx(np.log(fits.getdata(path)[abs(latitude) > 20]).mean(), rel=1e-4)
    assert (c.S2[:7] > 0).all()


def test_the_wmap_mask_equals_unseen_pixels(stats, data):
    name = "wmap_band_iqumap_r9_7yr_W_v4_udgraded32"
    masked, _ = stats(data / f"sky/{name}.fits", "--mask", next(data.glob("sky/wmap_temperature*")))
    unseen, _ = stats(data / f"sky/{name}_masked.fits")
    assert_allclose(masked.S2, unseen.S2, rtol=1e-6)
    assert np.isfinite(masked.S2[:3]).all()


@pytest.mark.parametrize(
    ("arguments", "geometry", "remark"),
    [
        ("sky/dust_ebv_SFD_healpix_lowres.fits", "healpix", "a few pixels dominate"),
        ("sky/dust_ebv_SFD_healpix_lowres.fits --cross sky/h1_nh_HI4PI_healpix_lowres.fits", "healpix", ""),
        ("sky/somecmbsimu_hpx_128.fits --mask sky/namaster_mask_lss.fits", "healpix", ""),
        ("sky/LSS_map_nside128.npy --nest --frame icrs --mask formats/moc_SMOC.fits", "healpix", "no sky"),
        ("formats/bayestar.multiorder.fits --nside 64", "healpix", "read the column PROBDENSITY"),
        ("formats/hpx_ccube_explicit.fits", "healpix", "read the column CHANNEL0"),
        ("formats/healpixjl_int_map.fits", "healpix", ""),
        ("planar/Taurusfwhm5_logNHmap.fits", "2d", ""),
        ("planar/gc_bolocam_gps.fits", "2d", ""),
        ("planar/l1448_13co.fits --field 25", "2d", ""),
        ("planar/kplr010666592-2009131110544_slc.fits --field PDCSAP_FLUX", "1d", ""),
        ("mhd/ms0.7_ma0.7_t2.npz --hdu density --field 0", "2d", ""),
    ],
)
def test_real_files(stats, data, arguments, geometry, remark):
    c, said = stats(*(data / word if "/" in word else word for word in arguments.split()))
    assert c.settings.geometry == geometry and (c.S2[0] > 0).all() and remark in said


def test_several_columns_are_channels(capsys):
    t, q, u = np.random.default_rng(0).normal(size=(3, 3072))
    hp.write_map("iqu.fits", [t, q, u, t + u], column_names=["T", "Q", "U", "X"], dtype=float)
    assert main(["stats", "iqu.fits", "--field", "T", "--field", "X", "--spin2", "Q,U", "-o", "c.nc"]) == 0
    expected = ScatCov(nest=False)({"T": t, "X": t + u, "P": skyscat.Spin2(q, u)})
    assert_allclose(skyscat.load("c.nc").flatten(), expected.flatten(), atol=1e-6)
    heading, finest = capsys.readouterr().out.partition("Correlations")[2].splitlines()[1:3]
    assert heading.split()[4:7] == ["T", "x", "X"]
    assert float(finest.split()[3]) == pytest.approx(0.5**0.5, abs=0.05)


@pytest.mark.parametrize("descriptor", ["scatcov", "angular-power-spectrum"])
def test_crosses_alone_are_those_of_all_the_channels(descriptor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skyscat.write_map("iqu.fits", skyscat.simulate.polarised_sky(16, seed=0))
    words = ["stats", "iqu.fits", "--field", "I", "--spin2", "Q,U", "--descriptor", descriptor]
    assert main([*words, "-o", "all.nc"]) == main([*words, "--channels", "cross", "-o", "cross.nc"]) == 0
    every, crosses = skyscat.load("all.nc"), skyscat.load("cross.nc")
    assert len(crosses.channel_pairs) == 3
    np.testing.assert_allclose(crosses["I", "E"].flatten(), every["I", "E"].flatten(), rtol=1e-4, atol=1e-9)
