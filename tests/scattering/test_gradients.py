import contextlib
import io

import numpy as np
import pytest
import torch
from fields import SHAPES, assert_identical, gappy, skewed, worst_error

import skyscat
from skyscat import InputError, ScatCov
from skyscat.scattering.geometry import sphere
from skyscat.scattering.kernels import devices, tensors

SMALL = {"healpix": (48,), "2d": (11, 12), "1d": (41,)}
CASES = [
    ("healpix", (3072,), {}, {}),
    ("healpix", (2, 768), {"wavelet": "foscat", "orientations": 3, "nest": False}, {}),
    ("healpix", (768,), {"kernel_size": 5, "nest": False}, {}),
    ("healpix", (3072,), {}, {"cells": 2}),
    ("healpix", (12 * 64**2,), {"scales": 3}, {}),
    ("2d", (2, 45, 62), {}, {}),
    ("2d", (130, 141), {"orientations": 1}, {}),
    ("1d", (2, 700), {}, {}),
]
cases = pytest.mark.parametrize(("geometry", "shape", "options", "call"), CASES)
sides_and_masks = pytest.mark.parametrize(("sides", "masked"), [(1, False), (1, True), (2, True)])


def leaf(array):
    return torch.tensor(array, requires_grad=True)


def random_loss(c):
    """Give every entry a weight of its own, so that no error cancels."""
    flat = c.flatten()
    return (
        flat * torch.tensor(np.random.default_rng(1).standard_normal(flat.shape), device=flat.device)
    ).nansum()


def evaluate(scat, fields, **call):
    leaves = [leaf(field) for field in fields]
    c = scat(*leaves, **call)
    random_loss(c).backward()
    return c.numpy(), np.array([x.grad.numpy() for x in leaves])


def setting(geometry, shape, options, call, sides, masked):
    scat = ScatCov(geometry, **{"nest": True, "dtype": "float64"} | options)
    mask = gappy(shape) * skewed(shape).clip(max=1) if masked else None
    return scat, skewed((sides, *shape)), call | {"mask": mask}


@pytest.mark.parametrize("geometry", SMALL)
@pytest.mark.parametrize("sides", [1, 2])
def test_gradcheck(geometry, sides):
    scat, mask = (
        ScatCov(geometry, nest=True, dtype="float64", orientations=1 + (geometry != "1d")),
        np.ones(SMALL[geometry]),
    )
    mask.flat[5:7] = 0, 0.5

    def statistics(*fields):
        c = scat(*fields, mask=mask)
        own = c.normalized()
        return c.flatten(), own.iso_mean().flatten(), own.fft_ang(int(geometry != "1d")).flatten()

    fields = skewed(SMALL[geometry]) + 0.3 * skewed((sides, *SMALL[geometry]), 3)
    assert torch.autograd.gradcheck(statistics, [leaf(field) for field in fields], eps=1e-7, fast_mode=True)


@cases
@sides_and_masks
def test_gradient_is_the_slope(geometry, shape, options, call, sides, masked):
    scat, fields, call = setting(geometry, shape, options, call, sides, masked)
    _, gradient = evaluate(scat, fields, **call)
    size = 1e-7 if sides == 1 else 1e-8  # well above rounding; the root in a cross S1 is steep near zero
    step = size * np.random.default_rng(2).standard_normal(fields.shape)
    above, below = (random_loss(scat(*torch.tensor(fields + sign * step), **call)) for sign in (1, -1))
    np.testing.assert_allclose(np.vdot(gradient, step), (above - below) / 2, rtol=1e-4)
    if masked:
        assert not gradient[:, call["mask"] == 0].any()


def test_gradient_equals_foscats(tmp_path):
    from foscat import scat_cov

    x, weights = skewed(768), {}
    theirs = leaf(x.astype(np.float32))
    with contextlib.redirect_stdout(io.StringIO()):
        result = scat_cov.funct(TEMPLATE_PATH=str(tmp_path)).eval(theirs)
    ours = leaf(x.astype(np.float32))
    for c in (result, ScatCov(nest=True, wavelet="foscat")(ours)):
        loss = 0
        for name in ("S1", "S2", "S3", "S4"):
            values = getattr(c, name).flatten()
            weight = weights.setdefault(name, torch.tensor(skewed(2 * len(values)).view(complex) - 1 - 1j))
            loss = loss + (weight * values).real.sum()
        loss.backward()
    assert abs(ours.grad - theirs.grad).max() < 1e-3 * abs(theirs.grad).max()


@pytest.mark.parametrize("geometry", SHAPES)
def test_gradient_is_finite_where_a_modulus_is_zero(geometry):
    fields = np.zeros((2, *SHAPES[geometry]))
    fields[0].flat[[300, 302]] = 1, -1
    assert np.isfinite(evaluate(ScatCov(geometry, nest=True), [fields])[1]).all()


def test_a_scale_without_sky_spoils_no_gradient():
    x = leaf(skewed(12 * 32**2))
    c = ScatCov(nest=True)(x, mask=1 - skyscat.disc_mask(32, [(0, 20, 15)]).values).normalized()
    assert c.S4.isnan().any()
    random_loss(c).backward()
    assert x.grad.isfinite().all() and x.grad.any()


@pytest.mark.parametrize("unit", [1e-20, 1e22])
def test_gradient_in_any_units(unit):
    scat, x = ScatCov(nest=True), skewed(768)
    plain, scaled = leaf(x), leaf(unit * x)
    for field in (plain, scaled):
        scat(field).S4.real.sum().backward()
    np.testing.assert_allclose(scaled.grad / unit, plain.grad, atol=1e-4 * abs(plain.grad).max())


def test_bands_footprints_and_threads_leave_the_gradient(monkeypatch):
    scat, fields = ScatCov(nest=True, dtype="float64"), skewed((1, 12 * 64**2))
    mask = 1 - skyscat.disc_mask(64, [(30, 50, 25)]).values
    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
    _, expected = evaluate(scat, fields, mask=mask)
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")
    np.testing.assert_array_equal(evaluate(scat, fields, mask=mask)[1], expected)
    monkeypatch.setattr(sphere, "BAND_ROWS", 700)
    monkeypatch.setattr(sphere, "occupied_rings", lambda *_: None)
    np.testing.assert_allclose(
        evaluate(scat, fields, mask=mask)[1], expected, atol=1e-10 * abs(expected).max()
    )


def test_one_field_under_several_masks_sums_their_gradients():
    scat, masks = ScatCov(nest=True), np.array([gappy((768,)), gappy((768,)) / 2, np.ones(768)])
    together, apart = leaf(skewed(768)), leaf(skewed(768))
    scat(together, mask=torch.tensor(masks)).S2.nansum().backward()
    sum(scat(apart, mask=mask).S2.nansum() for mask in masks).backward()
    np.testing.assert_allclose(together.grad, apart.grad, atol=1e-8)


def test_tensors_behave_as_arrays(tmp_path):
    scat, x = ScatCov(nest=True), skewed((2, 768))
    plain, c = scat(x), scat([leaf(row) for row in x])
    assert c.S4.dtype == torch.complex128 and c.S4.requires_grad and c.batch_shape == (2,)
    for change in (
        lambda c: c.normalized(plain[0]).amplitudes(),
        lambda c: (2 * c - plain[0]).mean().iso_mean(True),
    ):
        np.testing.assert_allclose(change(c).flatten().detach(), change(plain).flatten(), atol=1e-12)
    c.save(tmp_path / "c.nc")
    assert_identical(skyscat.load(tmp_path / "c.nc"), plain)
    with pytest.raises(InputError, match="native"):
        ScatCov(nest=True, engine="foscat")(leaf(x))


@cases
@sides_and_masks
def test_torch_kernels_equal_numbas(monkeypatch, geometry, shape, options, call, sides, masked):
    scat, fields, call = setting(geometry, shape, options, call, sides, masked)
    expected, gradient = evaluate(scat, fields, **call)
    monkeypatch.setattr(devices, "kernels_for", lambda _: tensors.TorchKernels("cpu"))
    monkeypatch.setattr(tensors, "STEP_VALUES", 2**19)
    found, found_gradient = evaluate(scat, fields, **call)
    assert worst_error(found, expected) < 1e-9
    np.testing.assert_allclose(found.effective_pixels, expected.effective_pixels, rtol=1e-6)
    np.testing.assert_allclose(found_gradient, gradient, atol=1e-8 * abs(gradient).max())


def test_a_cell_of_one_pixel_has_no_deviation_and_the_right_slope():
    scat, fields = ScatCov(nest=True, dtype="float64"), skewed((1, 192))
    call = {"mask": skewed(192, 5).clip(max=1), "cells": 4}
    c, gradient = evaluate(scat, fields, **call)
    assert not c.S0[:, 1].any()
    step = 1e-7 * np.random.default_rng(2).standard_normal(fields.shape)
    above, below = (random_loss(scat(*torch.tensor(fields + sign * step), **call)) for sign in (1, -1))
    np.testing.assert_allclose(np.vdot(gradient, step), (above - below) / 2, rtol=1e-5)


def test_torch_kernels_ignore_the_callers_precision(monkeypatch):
    scat, fields = ScatCov(nest=True), skewed((1, 768))
    monkeypatch.setattr(devices, "kernels_for", lambda _: tensors.TorchKernels("cpu"))
    expected, gradient = evaluate(scat, fields)
    with torch.autocast("cpu", torch.bfloat16):
        found, found_gradient = evaluate(scat, fields)
    assert worst_error(found, expected) == 0
    np.testing.assert_allclose(found_gradient, gradient, atol=1e-6 * abs(gradient).max())


@pytest.mark.parametrize("geometry", SHAPES)
def test_torch_kernels_keep_every_operand_on_their_device(monkeypatch, geometry):
    """Like a GPU, torch's device without data refuses an operand that was left on the processor."""
    kernels, fetched = tensors.TorchKernels("meta"), []

    def get(tensor):
        fetched.append(tensor.device.type)
        return np.full(tensor.shape, 1e3)

    monkeypatch.setattr(kernels, "get", get)
    monkeypatch.setattr(devices, "kernels_for", lambda _: kernels)
    scat, fields, call = setting(geometry, SHAPES[geometry], {"scales": 2}, {}, 2, True)
    evaluate(scat, fields, **call)
    assert fetched == ["meta"] * 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@cases
def test_cuda_equals_the_processor(geometry, shape, options, call):
    scat, fields, call = setting(geometry, shape, options, call, 1, True)
    expected, gradient = evaluate(scat, fields, **call)
    x = torch.tensor(fields[0], device="cuda", requires_grad=True)
    c = scat(x, **call)
    random_loss(c).backward()
    assert c.S4.is_cuda and worst_error(c.numpy(), expected) < 1e-9
    np.testing.assert_allclose(x.grad.cpu(), gradient[0], atol=1e-8 * abs(gradient).max())


def test_ranks_take_the_cards_in_turn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("PMI_RANK", "9")
    monkeypatch.setenv("MPI_LOCALNRANKS", "8")
    monkeypatch.setenv("MPI_LOCALRANKID", "6")
    assert (tensors.cuda_device("cuda").index, tensors.cuda_device("cuda:1").index) == (2, 1)
    with pytest.raises(InputError, match="no device cuda:4"):
        ScatCov(nest=True, device="cuda:4")(skewed(48))
