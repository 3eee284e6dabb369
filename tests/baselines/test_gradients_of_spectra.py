"""The spectra of tensors: their numbers are those of arrays, and their gradients finite differences."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from fields import gappy, skewed

import skyscat
from skyscat import AngularPowerSpectrum, InputError, PowerSpectrum, Spin2
from skyscat.errors import Remark
from skyscat.learn.patches import Slices

SKY, IMAGE = (12 * 8**2,), (21, 26)
NESTED, RING = AngularPowerSpectrum(nest=True), AngularPowerSpectrum(nest=False)
UNEVEN = gappy(SKY) * skewed(SKY, 1).clip(max=1)
SMALL = np.arange(12 * 16**2) < 200  # summed and not fitted, and too small for the lowest bands
CORNER = np.pad(np.ones((5, 5)), ((0, 27), (0, 27)))  # too small for the lowest bands

CASES = {
    "sky": (SKY, NESTED),
    "masked batch in RING": ((2, *SKY), lambda x: RING(x, mask=UNEVEN)),
    "masks on one sky": (SKY, lambda x: NESTED(x, mask=[UNEVEN, 1 - UNEVEN])),
    "small footprint": ((2, len(SMALL)), lambda x: NESTED({"a": x[0], "b": x[1]}, mask=SMALL)),
    "spin 2 from l = 1": ((2, *SKY), lambda x: AngularPowerSpectrum([1, 2, 9, 17], nest=True)(Spin2(*x))),
    "T, Q and U": ((3, 2, *SKY), lambda x: RING({"T": x[0], "P": Spin2(x[1], x[2])}, mask=UNEVEN)),
    "beside an array": (
        SKY,
        lambda x: RING({"fixed": skewed(SKY, 2), "free": x}, mask={"fixed": None, "free": UNEVEN}),
    ),
    "periodic images": ((2, *IMAGE), PowerSpectrum(periodic=True)),
    "image": (IMAGE, PowerSpectrum()),
    "masked images": ((2, *IMAGE), lambda x: PowerSpectrum()(x, mask=gappy(IMAGE))),
    "corner": ((32, 32), lambda x: PowerSpectrum(periodic=True)(x, mask=CORNER)),
}


def leaf(array):
    return torch.tensor(array, requires_grad=True)


@pytest.mark.parametrize("case", CASES)
def test_numbers_and_gradients(case):
    shape, measure = CASES[case]
    values, step = skewed(shape), 1e-2 * np.random.default_rng(3).normal(size=shape)
    x = leaf(values)
    found, expected, above, below = map(measure, (x, values, values + step, values - step))
    for name, wanted in expected.statistics.items():
        statistic = found.arrays[name]
        np.testing.assert_allclose(statistic.detach(), wanted, rtol=1e-5, atol=1e-12, err_msg=name)
        if not wanted.any():  # E and B have no mean
            continue
        weights = np.random.default_rng(4).normal(size=wanted.shape)
        (gradient,) = torch.autograd.grad((statistic * torch.tensor(weights)).nansum(), x, retain_graph=True)
        changes = weights * (above.arrays[name] - below.arrays[name]) / 2
        error = abs(np.vdot(gradient.numpy(), step) - np.nansum(changes))
        assert error <= 1e-3 * np.nansum(abs(changes)), name


@pytest.mark.parametrize(("descriptor", "shape"), [(RING, SKY), (PowerSpectrum(), IMAGE)])
@pytest.mark.parametrize("fill", [np.nan, -999.0])
def test_missing_pixels_and_constant_maps_have_no_gradient(descriptor, shape, fill):
    seen = gappy(shape) > 0
    values = np.where(seen, [skewed(shape), np.ones(shape)], fill).astype(np.float32)
    x = leaf(values)
    found = descriptor(x, missing=-999)
    np.testing.assert_allclose(found.numpy().power, descriptor(values, missing=-999).power, rtol=1e-5)
    found.power.nansum().backward()
    assert x.grad.isfinite().all()
    np.testing.assert_array_equal(x.grad != 0, [seen, np.zeros(shape)])


@pytest.mark.parametrize("case", ["masked batch in RING", "T, Q and U", "periodic images"])
def test_a_result_of_tensors_is_like_any_other(case, tmp_path):
    shape, measure = CASES[case]
    found, expected = measure(leaf(skewed(shape))), measure(skewed(shape))
    for use in (
        lambda s: s.mean().power,
        lambda s: s.std().power,
        lambda s: s[1].flatten(),
        lambda s: (2 * s - expected).vector(),
        lambda s: type(s).stack([s, s]).power,
    ):
        assert use(found).requires_grad
        np.testing.assert_allclose(use(found).detach(), use(expected), rtol=1e-6)
    np.testing.assert_allclose(found.features(), expected.features(), rtol=1e-6)
    assert repr(found[0]) == repr(expected[0])
    found.save(tmp_path / "spectra.nc")
    np.testing.assert_allclose(skyscat.load(tmp_path / "spectra.nc").power, expected.power, rtol=1e-6)


def test_other_descriptors_do_not_drop_a_gradient_in_silence():
    sky, image = leaf(skewed(12 * 16**2)), leaf(skewed((32, 32)))
    for descriptor, field in [
        (skyscat.WST2D(), image),
        (skyscat.Moments(nest=True), sky),
        (Slices(PowerSpectrum()), leaf(skewed((8, 8, 8)))),
    ]:
        with pytest.raises(InputError, match="gradient"):
            descriptor(field)
    with pytest.warns(Remark, match="no gradient"):
        np.testing.assert_array_equal(NESTED.transform(sky), NESTED.transform(sky.detach().numpy()))


def test_arrays_need_no_torch():
    program = """import sys, numpy, skyscat
x = numpy.random.default_rng(0).normal(size=768)
skyscat.AngularPowerSpectrum(nest=True)(x, mask=x < 2)
skyscat.PowerSpectrum()(x.reshape(24, 32), mask=x.reshape(24, 32) < 2)
sys.exit("torch" in sys.modules)"""
    subprocess.run([sys.executable, "-c", program], check=True)
