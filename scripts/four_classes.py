"""Tell a dust map from three kinds of noise, cell by cell, with whole sky regions held out.

    python scripts/four_classes.py DUST.fits [--frame galactic] [--cells 4]

This is section 4.1 of "Classification of Magnetohydrodynamic Simulations using Wavelet Scattering
Transforms", moved to the sphere. The classes are the map, a copy with its power spectrum and random
phases, smoothed noise and white noise. All four are seen through one mask, and each of the twelve
HEALPix base pixels is classified by a model trained on the other eleven.
"""

import argparse
import math

import numpy as np
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

import skyscat
from skyscat.maps.transforms import transformed
from skyscat.scattering import texture
from skyscat.sphere import healpix, smoothing

CLASSES = ("dust", "random phases", "smoothed noise", "white noise")
SMOOTHING = 4  # the Gaussian's sigma, in pixels, as in the paper
LEAST_SKY = 0.5


def four_skies(dust: skyscat.SkyMap, seed: int) -> list[skyscat.SkyMap]:
    random, seen = np.random.default_rng(seed), ~np.isnan(dust.values)
    fwhm = SMOOTHING * healpix.resolution(dust.nside) * math.sqrt(8 * math.log(2))
    noises = smoothing.smoothed(random.random(len(seen)), fwhm), random.random(len(seen))
    copy = skyscat.simulate.phase_randomised(dust, seed=random)
    return [dust, copy, *(dust.with_values(np.where(seen, noise, np.nan)) for noise in noises)]


def held_out_confusion(dust: skyscat.SkyMap, cells: int, seed: int) -> np.ndarray:
    """Count the cells ``[true class, predicted class]``."""
    _, features = skyscat.ScatCov("healpix").features(four_skies(dust, seed), cells=cells)
    features = features[..., : -len(texture.NAMES)]  # those of the wavelets alone
    sky = np.isfinite(dust.values).reshape(healpix.count(cells), -1).mean(axis=1)
    used = np.flatnonzero(sky >= LEAST_SKY)
    rows = features[:, used].reshape(len(CLASSES) * len(used), -1)
    labels, regions = np.arange(len(CLASSES)).repeat(len(used)), np.tile(used // cells**2, len(CLASSES))
    guesses = cross_val_predict(skyscat.LDA(), rows, labels, groups=regions, cv=LeaveOneGroupOut())
    return confusion_matrix(labels, guesses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("map", help="a HEALPix dust map")
    parser.add_argument("--field", help="the column to read")
    parser.add_argument("--ordering", choices=("nest", "ring"), help="if the file states none")
    parser.add_argument("--frame", help="galactic, icrs or ecliptic, if the file states none")
    parser.add_argument("--nside", type=int, help="average the map down to this first")
    parser.add_argument("--galactic-cut", type=float, default=20, metavar="DEG")
    parser.add_argument("--cells", type=int, metavar="NSIDE", help="default: cells 64 pixels wide")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    nest = given.ordering and given.ordering == "nest"
    try:
        dust = skyscat.read_map(given.map, field=given.field, nest=nest, frame=given.frame, nside=given.nside)
        values = np.where(skyscat.galactic_cut(dust, given.galactic_cut).values > 0, dust.values, np.nan)
        cells = given.cells or max(dust.nside // 64, 2)
        logarithm = transformed(np.where(values > 0, values, np.nan), "log")
        for name, version in {"the map": values, "its logarithm": logarithm}.items():
            confusion = held_out_confusion(dust.with_values(version), cells, given.seed)
            right, count = confusion.trace(), confusion.sum()
            print(f"{name}: {right / count:.1%} ({right} of {count} held-out cells of nside {cells})")
            for label, row in zip(CLASSES, confusion, strict=True):
                print(f"  {label:>15}" + "".join(f"{number:6}" for number in row))
    except skyscat.InputError as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
