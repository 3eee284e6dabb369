"""Write a file of each kind into the folder of the present format, for later versions to open."""

import contextlib
from pathlib import Path

import numpy as np

import skyscat
from skyscat.cli import main
from skyscat.io.netcdf import FORMAT_VERSION
from skyscat.simulate import gaussian_sky, lognormal_sky

NSIDE = 16
SKIES = {"gaussian": gaussian_sky, "lognormal": lognormal_sky}


def sky(label, seed):
    values = SKIES[label](NSIDE, slope=2, contrast=2, seed=seed).values
    return skyscat.SkyMap(values.astype(np.float32), nest=True, frame="galactic", unit="K")


def write_files():
    for label in SKIES:
        sky(label, 100).save(f"{label}.fits")
    shared = "gaussian.fits lognormal.fits --scales 2 --orientations 2 --galactic-cut 10"
    for options in (
        "--errors --iso -o coefficients.nc",
        "--cross gaussian.fits --cells 1 --harmonics 1 -o cells.nc",
    ):
        assert main(["stats", *shared.split(), *options.split()]) == 0
    skyscat.AngularPowerSpectrum()(sky("gaussian", 100)).save("baseline.nc")
    labels = list(SKIES) * 12
    model = skyscat.SkyClassifier(skyscat.ScatCov(scales=2))
    maps = [sky(label, seed) for seed, label in enumerate(labels)]
    model.fit(maps, labels, mask=skyscat.galactic_cut(maps[0], 10)).save("model.nc")
    regressor = skyscat.SkyRegressor(skyscat.ScatCov(scales=2), centres=4)
    regressor.fit(maps, [list(SKIES).index(label) for label in labels]).save("regressor.nc")


if __name__ == "__main__":
    folder = Path(__file__).parent / f"format{FORMAT_VERSION}"
    folder.mkdir()  # which fails if it exists: the files of a released format are never rewritten
    with contextlib.chdir(folder):
        write_files()
