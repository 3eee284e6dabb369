"""Write a file of each kind into the folder of the present format, for later versions to open.

No file is ever rewritten. To add a kind to an earlier format, run this with that release on the path.
"""

import contextlib
import json
from pathlib import Path

import healpy as hp
import numpy as np

import skyscat
from skyscat import ScatCov, SkyClassifier, SkyMap, SkyRegressor
from skyscat.cli import main
from skyscat.io.netcdf import FORMAT_VERSION
from skyscat.simulate import gaussian_sky, lognormal_sky

NSIDE = 16
SKIES = {"gaussian": gaussian_sky, "lognormal": lognormal_sky}
RECORDED = "probabilities", "values", "errors", "novelty", "unlike", "outside", "beam", "noise"


def sky(label, seed):
    values = SKIES[label](NSIDE, slope=2, contrast=2, seed=seed).values
    return SkyMap(values.astype(np.float32), nest=True, frame="galactic", unit="K")


def as_image(sky):
    """Give 32 of the equatorial rings, which have 64 pixels each."""
    return sky.ring()[480:2528].reshape(32, 64)


def as_channels(sky):
    """Give a sky, with Q and U that are copies of it in other places."""
    q, u = (sky.with_values(np.roll(sky.values, 256 * shift)) for shift in (1, 2))
    return {"T": sky, "P": skyscat.Spin2(q, u)}


FORMS = {"image_model.nc": as_image, "channel_model.nc": as_channels}


def in_form(name, skies):
    """Give skies as the model of that name takes them."""
    return [FORMS[name](one) for one in skies] if name in FORMS else skies


def changed_skies(folder):
    """Give the stored skies as they are, smoothed, with noise and under a cut, and then an alien one."""
    random, pixel = np.random.default_rng(0), hp.nside2resol(NSIDE)
    rings = [skyscat.read_map(folder / f"{label}.fits").ring().astype(float) for label in SKIES]
    changed = [*rings, *(hp.smoothing(ring, beam * pixel) for ring in rings for beam in (1, 3))]
    changed += [ring + random.normal(0, share * ring.std(), 3072) for ring in rings for share in (0.05, 0.3)]
    changed += [np.where(np.arange(3072) < 2000, rings[0], np.nan), random.random(3072)]
    return [SkyMap(values, nest=False, frame="galactic") for values in changed]


def judged(model, path):
    """Give the verdict on the changed skies of a model that was stored at `path`."""
    judge = model.estimate if isinstance(model, SkyRegressor) else model.classify
    return judge(in_form(path.name, changed_skies(path.parent)))


def numbers(model, verdict):
    """Give a verdict's arrays. Of cells, they have the first of each sky."""
    arrays = {key: np.asarray(getattr(verdict, key), float) for key in RECORDED if hasattr(verdict, key)}
    return {key: array[:, 0] if model.cells and array.ndim > 1 else array for key, array in arrays.items()}


def write_maps_and_results():
    for label in SKIES:
        if not Path(f"{label}.fits").exists():
            sky(label, 100).save(f"{label}.fits")
    shared = "stats gaussian.fits lognormal.fits --scales 2 --orientations 2 --galactic-cut 10"
    commands = {
        "coefficients.nc": "--errors --iso",
        "cells.nc": "--cross gaussian.fits --cells 1 --harmonics 1",
    }
    for name, options in commands.items():
        assert Path(name).exists() or main(f"{shared} {options} -o {name}".split()) == 0
    one, small = skyscat.read_map("gaussian.fits"), {"scales": 2, "orientations": 2}
    results = {
        "baseline.nc": skyscat.AngularPowerSpectrum()(one),
        "image.nc": ScatCov("2d", **small)(as_image(one)),
    }
    if FORMAT_VERSION > 1:
        patch = SkyMap(one.values[:1024], pixels=np.arange(1024), nside=2**15, nest=True)
        results["footprint.nc"] = ScatCov(**small)(patch, cells=2**11)
        results["channels.nc"] = ScatCov(**small)(as_channels(one))
        results["channel_baseline.nc"] = skyscat.AngularPowerSpectrum()(as_channels(one))
    for name, result in results.items():
        if not Path(name).exists():
            result.save(name)


def write_models():
    small = ScatCov(scales=2, orientations=2)
    models = {
        "model.nc": SkyClassifier(ScatCov(scales=2)),
        "regressor.nc": SkyRegressor(ScatCov(scales=2), centres=4),
        "cell_model.nc": SkyClassifier(small, cells=1),
        "image_model.nc": SkyClassifier(skyscat.PowerSpectrum(), method="qda", map_transform="asinh"),
    }
    if FORMAT_VERSION > 1:
        noise = SkyMap(np.linspace(0.05, 0.1, 3072), nest=False, frame="galactic")
        spectra = skyscat.AngularPowerSpectrum([4, 12, 32], amplitude=True)
        models["channel_model.nc"] = SkyClassifier(spectra, beam=(0, 400), noise=noise)
        models["patch_model.nc"] = SkyClassifier(skyscat.Patches(ScatCov("2d", scales=2, orientations=2)))
    labels = list(SKIES) * 12
    maps = [sky(label, seed) for seed, label in enumerate(labels)]
    for name, model in models.items():
        if not Path(name).exists():
            own = [0, 1] * 12 if isinstance(model, SkyRegressor) else labels
            mask = skyscat.galactic_cut(maps[0], 10) if name == "model.nc" else None
            model.fit(in_form(name, maps), own, mask=mask).save(name)
    return list(models)


def record_verdicts(names):
    path = Path("verdicts.json")
    verdicts = json.loads(path.read_text()) if path.exists() else {}
    for name in names:
        model = skyscat.load(name)
        found = numbers(model, judged(model, Path(name)))
        verdicts.setdefault(name, {key: array.round(5).tolist() for key, array in found.items()})
    lines = [f" {json.dumps(name)}: {json.dumps(verdict)}" for name, verdict in verdicts.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    folder = Path(__file__).parent / f"format{FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    with contextlib.chdir(folder):
        write_maps_and_results()
        record_verdicts(write_models())
