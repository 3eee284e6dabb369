"""How partial skies and shared maps agree with whole ones, and how a wrong ordering is caught."""

import contextlib
import itertools
import subprocess
import sys
import tempfile
from unittest import mock

import healpy as hp
import numpy as np
from common import DATA

import skyscat
from skyscat.scattering import cropping
from skyscat.sphere import healpix, ordering, resampling, smoothing
from skyscat.sphere.resampling import Pixels

PLACES = {
    "across longitude 0": [(0, 10, 12)],
    "a pole": [(0, -90, 12)],
    "a corner": [(90, 41.8, 12)],
    "three patches": [(45, 60, 8), (200, -30, 8), (300, -70, 8)],
}


def disc(nside: int, longitude: float, latitude: float, radius: float) -> np.ndarray:
    runs = healpix.disc(nside, *np.radians([90 - latitude, longitude, radius]))
    return np.concatenate([np.arange(*run) for run in runs])


def difference(c: skyscat.Coefficients, reference: skyscat.Coefficients) -> float:
    """Give the largest of the relative differences of S1 and S2, and those of S3 and S4 once normalised."""
    mine, theirs = c.normalized(), reference.normalized()
    gaps = c.S1 / reference.S1 - 1, c.S2 / reference.S2 - 1, mine.S3 - theirs.S3, mine.S4 - theirs.S4
    return max(np.nanmax(abs(gap)) for gap in gaps)


def agreement(nside: int = 1024) -> None:
    """Compare discs that are measured as footprints with the same under a mask on the whole sphere."""
    values = skyscat.simulate.lognormal_sky(nside, slope=3, contrast=1, seed=0).values
    print(f"largest difference from the masked whole sphere, at nside {nside}")
    for name, discs in PLACES.items():
        pixels = np.unique(np.concatenate([disc(nside, *place) for place in discs]))
        sky, found = skyscat.SkyMap(values[pixels], pixels=pixels, nside=nside, nest=True), []
        for least in (nside, 2 * nside):
            with mock.patch.object(cropping, "LEAST_NSIDE", least):
                found.append(skyscat.ScatCov()(sky))
        print(f"  {name}: {difference(*found):.0e}")


def ranks(nside: int = 2048) -> None:
    """Compare one map's coefficients from one rank and from two."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        skyscat.simulate.lognormal_sky(nside, seed=0).save("sky.fits")
        for count in (1, 2):
            line = f"mpiexec -n {count} {sys.executable} -m skyscat stats sky.fits -o {count}.nc"
            subprocess.run(line.split(), check=True, capture_output=True)
        print(f"largest difference: {difference(skyscat.load('2.nc'), skyscat.load('1.nc')):.0e}")


def beams(nside: int = 256) -> None:
    """Compare a beam on flat squares of a footprint with one in harmonics."""
    skies = {
        "l^-3": skyscat.simulate.lognormal_sky(nside, slope=3, contrast=1, seed=0).values,
        "white": np.random.default_rng(0).standard_normal(healpix.count(nside), np.float32).astype(float),
    }
    print(f"rms difference from the beam on the masked sphere, over the map's deviation, at nside {nside}")
    for (name, values), width in itertools.product(skies.items(), (1, 2, 5)):
        gaps = []
        for latitude in (10, 60, 90):
            pixels, found = disc(nside, 0, latitude, 10), []
            fwhm = width * healpix.resolution(nside)
            for cheap in (0, nside):
                with mock.patch.object(resampling, "_CHEAP_NSIDE", cheap):
                    found.append(smoothing.smoothed(values[pixels], fwhm, pixels, nside))
            gaps.append(f"{np.std(found[0] - found[1]) / np.std(found[1]):.0e} at latitude {latitude}")
        print(f"  {name}, FWHM of {width} pixels: {', '.join(gaps)}")


def gaussian(nside, spectrum):
    ell = np.arange(3.0 * nside)
    return hp.reorder(hp.synfast(spectrum(np.maximum(ell, 1)), nside), r2n=True)


def skies(nside, rng):
    """Yield NESTED maps of the kinds that people measure."""
    for slope in (1, 2, 3, 4):
        yield f"slope {slope}", gaussian(nside, lambda ell, slope=slope: ell**-slope)
    steep = gaussian(nside, lambda ell: ell**-3)
    steep /= steep.std()
    for noise in (0.3, 1):
        yield f"slope 3, noise {noise}", steep + noise * rng.normal(size=steep.size)
    yield "a mask of blobs", 1.0 * (steep > 0)
    disc = hp.query_disc(nside, hp.ang2vec(1.2, 1), 0.65, nest=True)
    yield "slope 3 on a tenth of the sky", np.where(np.isin(np.arange(steep.size), disc), steep, np.nan)


def patterns(nside, rng):
    """Yield arrays that are honest in either ordering, and made to look suspect."""
    number = np.arange(12 * nside**2)
    noise = rng.normal(size=number.size)
    yield from (noise, 1.0 * number, 1.0 * rng.poisson(0.1, number.size), noise * (number < number.size // 7))
    yield from (np.sin(number / length) for length in np.geomspace(0.5, 3000, 100))
    for period in (2, 3, 4, 5, 7, 8, 11, 16):
        yield from (
            1.0 * (number % period > 0),
            np.where(number % period, np.nan, noise),
            1.0 * (number % period),
        )


def grid_patterns(nside, rng):
    """Yield NESTED maps with sharp or regular structure."""
    number = np.arange(12 * nside**2)
    colatitude, longitude = hp.pix2ang(nside, number, nest=True)
    ring = np.unique(colatitude, return_inverse=True)[1]
    x, y, _ = hp.pix2xyf(nside, number, nest=True)
    yield from (rng.normal(size=4 * nside)[ring], 1.0 * (ring % 2), (x + y) % 2 + np.cos(colatitude))
    yield from (rng.normal(size=nside)[x], rng.normal(size=nside)[y], np.cos(2 * nside * longitude))
    yield gaussian(nside, lambda ell: 1.0 * (ell > 2.5 * nside))
    yield rng.normal(size=number.size) * np.exp(8 * np.cos(colatitude))
    for side in (2, 4, nside // 2, nside):
        yield rng.normal(size=number.size)[number // side**2]


def doubts(nested, nside):
    """Give the doubt of the true ordering, then of the wrong one, for NESTED and for RING values."""
    both = {True: nested, False: hp.reorder(nested, n2r=True)}
    return [
        [ordering.doubt(Pixels(values, None, nside), nest == honest) for nest, values in both.items()]
        for honest in (True, False)
    ]


def orderings():
    """Find how surely a wrong ordering is caught, and how near honest maps come to being refused."""
    rng, honest = np.random.default_rng(0), []
    np.random.seed(0)
    print(f"doubt of the wrong ordering, for NESTED and RING values; refused above {ordering.CERTAIN}")
    for nside in (8, 16, 32, 64, 128, 256):
        for name, sky in skies(nside, rng):
            true, wrong = doubts(sky, nside)
            honest += true
            print(f"nside {nside:4} {name:32} {wrong[0]:6.1f} {wrong[1]:6.1f}")
        for sky in grid_patterns(nside, rng):
            honest += doubts(sky, nside)[0]
        for values in patterns(nside, rng):
            honest += [ordering.doubt(Pixels(values, None, nside), nest) for nest in (True, False)]
    for path in sorted(DATA.glob("sky/*.fits")):
        sky = hp.ma(hp.read_map(path, nest=True).astype(float)).filled(np.nan)
        true, wrong = doubts(sky, hp.get_nside(sky))
        honest += true
        print(f"{path.name[:43]:43} {wrong[0]:6.1f} {wrong[1]:6.1f}")
    print(f"greatest doubt of {len(honest)} honest maps: {max(honest):.1f}")


PARTS = agreement, beams, orderings, ranks
