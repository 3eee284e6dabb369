"""Both engines against foscat as it comes, and against each other."""

import contextlib
import functools
import io
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fields import SHAPES, assert_identical, gappy, skewed, worst_error

from skyscat import Coefficients, InputError, ScatCov, Spin2
from skyscat.arrays import as_numpy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
SKY = (12 * 8**2,)
_folder = tempfile.TemporaryDirectory()


@functools.cache
def plain_operator(geometry, **options):
    from foscat import scat_cov, scat_cov1D, scat_cov2D

    module = {"healpix": scat_cov, "2d": scat_cov2D, "1d": scat_cov1D}[geometry]
    return module.funct(TEMPLATE_PATH=_folder.name, **options)


def plain(geometry, *fields, **options):
    with contextlib.redirect_stdout(io.StringIO()):
        return plain_operator(geometry, **options).eval(*fields)


def ours(geometry, engine, **options):
    return ScatCov(geometry, engine=engine, wavelet="foscat", nest=True, **options)


def array(tensor):
    return tensor.resolve_conj().numpy()[0, 0]


@pytest.mark.parametrize("engine", ["native", "foscat"])
@pytest.mark.parametrize("sides", [1, 2])
def test_sphere_equals_plain_foscat(engine, sides):
    fields = skewed((sides, *SKY))
    expected = Coefficients.from_foscat(plain("healpix", *fields), 8)
    found = ours("healpix", engine)(*fields)
    assert worst_error(found, expected) < 1e-4
    np.testing.assert_allclose(found.S0, expected.S0, rtol=1e-4)


@pytest.mark.parametrize("engine", ["native", "foscat"])
def test_image_equals_plain_foscat_but_for_its_s4(engine):
    image = skewed((64, 50))
    expected, found = Coefficients.from_foscat(plain("2d", image), image.shape), ours("2d", engine)(image)
    assert worst_error(found, expected, ("S1", "S2", "S3")) < 1e-4
    l = np.arange(4)
    np.testing.assert_allclose(found.S4[:, l, l, l], expected.S4[:, l, l, l], atol=1e-4 * abs(found.S4).max())


@pytest.mark.parametrize("engine", ["native", "foscat"])
def test_series_of_zero_mean_equals_plain_foscat(engine):
    series = skewed(1024) - skewed(1024).mean()
    assert (
        worst_error(ours("1d", engine)(series), Coefficients.from_foscat(plain("1d", series), (1024,))) < 1e-4
    )


@pytest.mark.parametrize(
    ("geometry", "shape", "options"),
    [
        ("healpix", SKY, {}),
        ("healpix", (2, *SKY), {"orientations": 3, "scales": 2}),
        ("healpix", SKY, {"orientations": 6, "dtype": "float64"}),
        ("healpix", (12 * 4**2,), {"kernel_size": 5}),
        ("2d", (133, 71), {}),
        ("2d", (2, 40, 40), {"orientations": 3, "dtype": "float64"}),
        ("2d", (40, 57), {"orientations": 1}),
        ("1d", (1000,), {}),
        ("1d", (2, 333), {"scales": 3, "dtype": "float64"}),
    ],
)
@pytest.mark.parametrize(("sides", "masked"), [(1, False), (1, True), (2, True)])
def test_engines_agree(geometry, shape, options, sides, masked):
    fields, mask = skewed((sides, *shape)), gappy(shape) * 0.8 if masked else None
    native, wrapped = (
        ours(geometry, engine, **options)(*fields, mask=mask) for engine in ("native", "foscat")
    )
    assert worst_error(native, wrapped) < 1e-4


@pytest.mark.parametrize("geometry", SHAPES)
def test_foscat_engine_is_repaired(geometry, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shape = SKY if geometry == "healpix" else SHAPES[geometry]
    scat, x, mask = ours(geometry, "foscat"), skewed(shape), gappy(shape)
    c = scat(x, mask=mask)
    assert_identical(scat(np.where(mask, x, 1e20), mask=mask), c)
    assert (
        worst_error(scat(1e-6 * x + 1e-3, mask=mask).normalized(), c.normalized(), ("S1", "S3", "S4")) < 1e-4
    )
    assert capsys.readouterr().out == ""
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_manuals_calls_give_foscats_numbers():
    page = (Path(__file__).parents[2] / "docs" / "foscat.md").read_text("utf-8")
    names = {"image": skewed((64, 50)), "series": skewed(1024)}
    names["q"], names["u"] = skewed((2, 48)) - 1.2
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names)
    names |= {"op": plain_operator("healpix"), "stat": plain("healpix", names["x"])}
    for module, geometry in ("scat_cov2D", "2d"), ("scat_cov1D", "1d"):  # with their tables in our folder
        names[module] = SimpleNamespace(funct=functools.partial(plain_operator, geometry))

    def numbers(result):
        each = [getattr(result, name, result) for name in ("S0", "S1", "S2", "S3", "S3P", "S4")]
        arrays = [np.ravel(as_numpy(own)) for own in each if own is not None]
        return [own for own in arrays if own.size]

    table = page.split("the same numbers in skyscat")[1].split("\n\n")[0].splitlines()[2:]
    assert len(table) > 10
    for row in table:
        cells = re.match(r"\| `(.*?)` \| `(.*?)`", row).groups()
        for theirs, own in zip(*(numbers(eval(cell, names)) for cell in cells), strict=True):
            np.testing.assert_allclose(own, theirs, atol=1e-4 * abs(theirs).max(), err_msg=row)


def test_compression_equals_foscats():
    result = plain("healpix", skewed(SKY))
    c = Coefficients.from_foscat(result, 8)
    pairs = [
        (c.iso_mean(), result.iso_mean()),
        (c.iso_mean(repeat=True), result.iso_mean(repeat=True)),
        (c.fft_ang(), result.fft_ang(imaginary=True)),
        (c.fft_ang(2, imaginary=False), result.fft_ang(nharm=2, imaginary=False)),
    ]
    for found, expected in pairs:
        for name in ("S1", "S2", "S3", "S4"):
            theirs = array(getattr(expected, name))
            np.testing.assert_allclose(getattr(found, name), theirs, atol=1e-5 * abs(theirs).max())


@pytest.mark.parametrize(("geometry", "size"), [("healpix", 16), ("2d", (45, 62)), ("1d", (700,))])
def test_conversion_there_and_back(geometry, size):
    c = ours(geometry, "native")(*skewed((2, 3, *SHAPES[geometry])))
    converted = c.to_foscat()
    assert worst_error(Coefficients.from_foscat(converted, size), c) == 0
    np.testing.assert_allclose((converted + converted).S2.numpy().ravel(), 2 * c.S2.ravel())


@pytest.mark.parametrize("option", [{"use_median": True}, {"DODIV": True}, {"slope": 2.0}])
def test_options_reach_foscat(option):
    x = skewed(SKY)
    x = (x - x.mean()) / x.std()
    found, expected = ours("healpix", "foscat", foscat_options=option)(x), plain("healpix", x, **option)
    for name in ("S1", "S2", "S3", "S4"):
        theirs = array(getattr(expected, name))
        np.testing.assert_allclose(getattr(found, name), theirs, atol=1e-4 * abs(theirs).max())


def test_a_wavelet_of_ones_own_reaches_foscat():
    def wavelet(nside, **_):
        raise LookupError(nside)

    with pytest.raises(LookupError, match="8"):
        ours("healpix", "foscat", foscat_options={"InitWave": wavelet})(skewed(SKY))


def test_spin_reaches_foscat():
    q_and_u = skewed((2, 192)) - 1.2
    found = ours("healpix", "foscat", foscat_options={"spin": 2})(q_and_u)
    with contextlib.redirect_stdout(io.StringIO()):
        expected = plain_operator("healpix").eval(q_and_u[None], spin=2)
    np.testing.assert_allclose(found.S2, expected.S2.real.numpy().reshape(found.S2.shape), rtol=1e-3)


def test_a_mask_on_the_first_q_and_u_leaves_foscats_wavelets_alone():
    q_and_u = skewed((2, 48)) - 1.2
    scat = ours("healpix", "foscat", orientations=2, scales=1, dtype="float64")
    assert np.isfinite(scat(Spin2(*q_and_u), mask=np.arange(48) > 1)["E"].S2).all()
    with contextlib.redirect_stdout(io.StringIO()):
        expected = plain_operator("healpix", NORIENT=2, all_type="float64").eval(
            q_and_u[None], spin=2, Jmax=1
        )
    found = scat(Spin2(*q_and_u))
    np.testing.assert_allclose(np.ravel([found["E"].S2, found["B"].S2]), expected.S2.real.ravel(), rtol=1e-6)


def test_a_pixel_that_q_lacks_is_hidden_from_u_too():
    scat, q_and_u = ours("healpix", "foscat", foscat_options={"spin": 2}), skewed((2, 192)) - 1.2
    seen = np.arange(192) >= 20
    expected = scat(q_and_u, mask=seen)
    q_and_u[0, ~seen], q_and_u[1, ~seen] = np.nan, 1e6
    assert_identical(scat(q_and_u), expected)


@pytest.mark.parametrize("name", ["OSTEP", "nstep_max", "LAMBDA", "norm", "unheard_of"])
def test_options_that_would_do_nothing_are_refused(name):
    with pytest.raises(InputError, match=name):
        ours("healpix", "foscat", foscat_options={name: 1})(skewed(SKY))


def test_native_engine_refuses_options_by_name():
    with pytest.raises(InputError, match="use_median"):
        ours("healpix", "native", foscat_options={"use_median": True})(skewed(SKY))


def test_foscat_leaves_a_gpu_alone(monkeypatch):
    """Were foscat to believe in this card, torch would fail to reach it."""
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert np.isfinite(ours("healpix", "foscat", orientations=2, device="cpu")(skewed(48)).S2).all()
    assert torch.cuda.is_available()  # for the rest of the program
    with pytest.raises(InputError, match="gpupos"):
        ours("healpix", "foscat", device="cpu", foscat_options={"gpupos": 0})(skewed(48))
