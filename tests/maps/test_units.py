"""Units as headers spell them, and quantities in place of numbers."""

import astropy.units as u
import healpy as hp
import numpy as np
import pytest
from learn.populations import APART, skies
from numpy.testing import assert_allclose, assert_array_equal

import skyscat
from skyscat import InputError, ScatCov, SkyClassifier, SkyMap
from skyscat.maps.units import unit_factor
from skyscat.simulate import with_beam


@pytest.mark.parametrize(
    ("source", "target", "factor"),
    [
        ("JY/BEAM", "mJy/beam", 1e3),
        ("Jy/Beam", "Jy beam-1", 1),
        ("MJy/Sr", "mJy/sr", 1e9),
        ("K.KM/S", "K m s-1", 1e3),
        ("KELVIN", "mK", 1e3),
        ("COUNTS/s", "ct/min", 60),
        ("UK_CMB", "K_{CMB}", 1e-6),
        ("MK_CMB", "K (CMB)", 1e-3),
        ("muK-RJ", "mK_rj", 1e-3),
        ("MAG", "mmag", 1e3),
        ("log10(cm^-2)", "dex(cm-2)", 1),
        ("MJY/SR", "MJy/sr", None),
        ("mjy/beam", "Jy/beam", None),
        ("K_CMB", "K_RJ", None),
        ("mag/arcsec2", "mag/arcmin2", None),
        ("dex(cm-2)", "dex(m-2)", None),
        ("log(cm-2)", "cm-2", None),
        ("mag(AB)", "Jy", None),
        ("mag", "dex", None),
        ("K", "furlongs per", None),
    ],
)
def test_factors(source, target, factor):
    assert unit_factor(source, target) == pytest.approx(factor)
    assert unit_factor(target, source) == pytest.approx(factor and 1 / factor)


def test_an_unknown_unit_does_not_stand_between_two_others(tmp_path):
    values, paths = np.random.default_rng(0).normal(size=768), []
    for unit, gain in (("UNKNOWN", 1), ("K", 1), ("mK", 1e3)):
        paths.append(tmp_path / f"{len(paths)}.fits")
        hp.write_map(paths[-1], gain * values, column_units=unit, dtype=float)
    c = ScatCov(scales=2)(paths)
    assert c.unit == "K"
    assert_allclose(c.S2[2], c.S2[0], rtol=1e-5)


def test_a_model_takes_quantities(tmp_path):
    maps, labels = skies(APART, 6, nside=8)
    maps = [SkyMap(sky.values, nest=True, unit="K") for sky in maps]

    def fitted(**instrument):
        return SkyClassifier(ScatCov(scales=2), exact=True, **instrument).fit(maps, labels)

    plain = fitted(beam=300, noise=(0.125, 0.25), min_scale=60)
    given = fitted(beam=5 * u.deg, noise=(125 * u.mK, 0.25), min_scale=1 * u.deg)
    assert_allclose(given.predict_proba(maps), plain.predict_proba(maps), atol=1e-6)
    given.save(tmp_path / "model.nc")
    loaded = skyscat.load(tmp_path / "model.nc")
    assert_allclose([loaded.beam, *loaded.noise, loaded.min_scale], [300, 0.125, 0.25, 60])
    assert "deg" in repr(given)
    depth = np.linspace(100, 200, 768)
    for noise in (SkyMap(depth, nest=True, unit="mK"), depth * u.mK):
        assert_allclose(
            fitted(noise=noise, nest=True).instrument_.noise.high, np.sqrt(np.mean(depth**2)) / 1e3
        )
    for wrong in ({"noise": SkyMap(depth, nest=True, unit="K2")}, {"noise": 1 * u.Jy}, {"beam": 1 * u.pix}):
        with pytest.raises(InputError, match="no factor"):
            fitted(**wrong)


def test_an_images_beam_takes_quantities():
    image = np.eye(16)
    turned = with_beam(image, 2 * u.pix, aspect=2, angle=np.pi / 2 * u.rad)
    assert_array_equal(turned, with_beam(image, 2, aspect=2, angle=90))
