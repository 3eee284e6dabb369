"""No result depends on torch's default device or precision, or on an earlier call without gradients."""

import contextlib

import numpy as np
import pytest
import torch
from fields import gappy, skewed

import skyscat
from skyscat import Coefficients, ScatCov, Spin2
from skyscat.scattering import foscat_engine
from skyscat.scattering.kernels import devices, tensors

SKY, IMAGE = (192,), (17, 20)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


STATES = {
    "meta": lambda: torch.device("meta"),  # which stands for a GPU
    "float64": lambda: default_dtype(torch.float64),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "inference": torch.inference_mode,
}


def differentiated(measure, shape):
    """Give some numbers that a field's tensor leads to, and then their gradient if torch allows one."""
    x = torch.from_numpy(skewed((3, *shape))).requires_grad_()
    found = torch.cat([part.flatten() for part in measure(x)])
    assert found.device == x.device
    if torch.is_inference_mode_enabled():
        return [found.numpy(force=True)]
    (gradient,) = torch.autograd.grad(found.real.nansum(), x)
    return [found.numpy(force=True), gradient.numpy()]


def methods(x):
    c = ScatCov(nest=False, scales=2)(x, mask=gappy(SKY))
    arrays = c.numpy()
    results = c.normalized(), c.normalized(arrays), c.iso_mean(repeat=True), c.fft_ang(), c.amplitudes()
    results += c.mean(), c.std(), c - arrays, c[[0, 2]], Coefficients.stack([c, c])
    return [*(result.flatten() for result in results), c.vector(), c.vector(short=True)]


def polarised(descriptor, x, **call):
    return [descriptor({"T": x[0], "P": Spin2(x[1], x[2])}, mask=gappy(x.shape[1:]), **call)]


def sphere():
    scat = ScatCov(nest=True, scales=2, orientations=2, dtype="float64")
    return differentiated(lambda x: polarised(scat, x, cells=1), SKY)


def image():
    return differentiated(lambda x: [ScatCov("2d", scales=2, dtype="float64")(x[0], x[1])], IMAGE)


def spectra():
    return differentiated(lambda x: polarised(skyscat.AngularPowerSpectrum(nest=False), x), SKY)


def planar_spectra():
    bounded, periodic = skyscat.PowerSpectrum(), skyscat.PowerSpectrum(periodic=True)
    return differentiated(lambda x: [bounded(x, mask=gappy(IMAGE)), periodic(x)], IMAGE)


def foscat():
    sky = ScatCov(nest=True, engine="foscat", scales=2)(skewed(48), mask=np.arange(48) > 1)
    flat = ScatCov("2d", engine="foscat", scales=2)(skewed(IMAGE))
    return [sky.flatten(), flat.flatten(), Coefficients.from_foscat(sky.to_foscat(), 2).flatten()]


def cnn():
    images = skewed((3, 94, 94))
    return [skyscat.CNN(width=2, epochs=1).fit(images, [1, 2, 3]).predict(images)]


JOBS = {
    "sphere": sphere,
    "image": image,
    "sphere on torch's kernels": sphere,
    "image on torch's kernels": image,
    "methods": lambda: differentiated(methods, SKY),
    "spectra": spectra,
    "planar spectra": planar_spectra,
    "foscat": foscat,
    "cnn": cnn,
}


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("job", JOBS)
def test_the_state_of_torch_changes_nothing(job, state, monkeypatch):
    def forget():
        if job == "foscat":
            foscat_engine._operator.cache_clear()
        if "kernels" in job:
            kernels = tensors.TorchKernels("cpu")
            monkeypatch.setattr(devices, "kernels_for", lambda _: kernels)

    forget()
    expected = JOBS[job]()
    forget()
    with STATES[state]():
        during = JOBS[job]()
    after = JOBS[job]()
    for found, wanted in [*zip(during, expected, strict=False), *zip(after, expected, strict=True)]:
        np.testing.assert_array_equal(found, wanted, strict=True)
