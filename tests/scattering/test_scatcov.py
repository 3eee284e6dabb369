import numpy as np
import pytest
from fields import SHAPES, gappy, skewed
from sklearn.base import clone

import skyscat
from skyscat import InputError, ScatCov, SkyMap
from skyscat.work import memory


@pytest.mark.parametrize(
    ("options", "field", "call", "cause"),
    [
        ({}, np.ones(768), {}, "nest="),
        ({"nest": True}, np.ones(700), {}, "not a HEALPix map"),
        ({"nest": True}, np.ones(12 * 9), {}, "power of two"),
        ({"nest": True}, np.full(768, np.nan), {}, "no sky"),
        ({"nest": True}, np.ones(768, complex), {}, "complex"),
        ({}, "map.fits", {}, "map.fits: No such file"),
        ({"nest": True, "scales": 5}, np.ones(768), {}, "from 1 to 4"),
        ({"nest": True, "orientations": 33}, np.ones(768), {}, "from 1 to 32"),
        ({"nest": True, "kernel_size": 7}, np.ones(768), {}, "kernel_size"),
        ({"nest": True, "engine": "foscat", "wavelet": "uniform"}, np.ones(768), {}, "wavelet"),
        ({"nest": True, "engine": "foscat"}, np.ones(768), {"cells": 1}, "native"),
        ({"nest": True}, np.ones(768), {"cells": 16}, "smaller than the pixels"),
        ({"nest": True}, np.ones(768), {"other": np.ones(192)}, "nside 8 and nside 4"),
        ({"geometry": "3d"}, np.ones(768), {}, "geometry"),
        ({"geometry": "2d"}, np.ones(768), {}, "axes"),
        ({"geometry": "2d"}, np.ones((4, 90)), {}, "too small"),
        ({"geometry": "2d"}, np.ones((90, 90)), {"cells": 1}, "HEALPix"),
    ],
)
def test_bad_calls(options, field, call, cause):
    with pytest.raises(InputError, match=cause):
        ScatCov(**options)(field, **call)


def test_a_batch_in_two_frames_is_refused():
    maps = [SkyMap(skewed(48), nest=True, frame=frame) for frame in ("galactic", "icrs")]
    with pytest.raises(InputError, match="frames"):
        ScatCov()(maps)


@pytest.mark.parametrize(("options", "nside"), [({}, 1024), ({"engine": "foscat"}, 128)])
def test_a_job_too_large_is_refused_with_the_estimate(monkeypatch, options, nside):
    monkeypatch.setattr(memory, "available", lambda: 3 * 10**8)
    with pytest.raises(MemoryError, match=r"needs about \d+\.\d GB"):
        ScatCov(nest=True, **options)(np.zeros(12 * nside**2, np.float32))


@pytest.mark.parametrize("shape", [(133, 133), (300, 300), (558, 558), (5, 900), (9, 9)])
def test_default_scales_of_an_image_are_never_empty(shape):
    assert np.isfinite(ScatCov("2d")(skewed(shape)).flatten()).all()


@pytest.mark.parametrize("geometry", SHAPES)
def test_it_is_a_transformer(geometry):
    scat, x = clone(ScatCov(geometry, nest=True, scales=3)), skewed((4, *SHAPES[geometry]))
    features = scat.fit_transform(x, mask=gappy(x.shape[1:]))
    assert features.shape == (4, len(scat.get_feature_names_out())) and np.isfinite(features).all()
    np.testing.assert_allclose(scat.transform(1e20 * x - 3e21), scat.transform(x), atol=1e-4)


def test_dust_and_hydrogen_are_correlated(data):
    dust = skyscat.read_map(data / "sky/dust_ebv_SFD_healpix_lowres.fits", frame="galactic")
    gas = skyscat.read_map(data / "sky/h1_nh_HI4PI_healpix_lowres.fits", frame="galactic")
    logs = [sky.with_values(np.log(sky.values)) for sky in (dust, gas)]
    scat, mask = ScatCov(scales=4), skyscat.galactic_cut(dust, 20)
    correlation = scat(*logs, mask=mask).S2 / np.sqrt(
        scat(logs[0], mask=mask).S2 * scat(logs[1], mask=mask).S2
    )
    assert (correlation > 0.7).all() and (correlation < 1).all()
    assert np.isfinite(scat(dust, gas).flatten()).all()


def test_arguments_that_do_not_apply_are_named():
    image = np.random.default_rng(0).normal(size=(32, 32))
    with pytest.warns(skyscat.errors.Remark, match="`nest=` has no effect"):
        ScatCov("2d", nest=True)(image)
    with pytest.raises(InputError, match="add it to the dict"):
        ScatCov("2d")({"a": image, "b": image}, image)
