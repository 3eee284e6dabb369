"""Measure classes and estimates on toy lensing skies, whose noise is not known exactly.

TOY.py is a module with `plan`, `kappa`, `noise` and `survey`: shifted-lognormal convergence in three
source bins at nside 128, with shape noise over 12% of the sky. Its 300 maps on a grid of cosmologies
are the training, and 100 at random ones the test.
"""

import functools
import runpy
from pathlib import Path

import numpy as np
from scipy.special import softmax
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from skyscat import AngularPowerSpectrum, ScatCov, SkyClassifier, SkyMap, SkyRegressor

TARGETS = ("sigma_8", "Omega_m", "S_8")
FACTORS = (1.0, 0.9, 1.1)  # of the noise of the test maps
toy = {}  # the names of TOY.py


def load_toy(module):
    toy.update(runpy.run_path(str(module)))


@functools.cache
def simulated(sigma_8, omega_m, seed):
    seen = toy["survey"]()[0]
    signal, noise = toy["kappa"](sigma_8, omega_m, seed), toy["noise"](seed)
    return signal[:, seen].astype("f4"), noise[:, seen].astype("f4")


def maps_of(cosmologies, factor=1.0, *, bins):
    pixels = np.flatnonzero(toy["survey"]()[0])

    def observed(signal, noise):
        skies = {
            f"bin{b + 1}": SkyMap(signal[b] + factor * noise[b], pixels=pixels, nside=128, nest=False)
            for b in bins
        }
        return skies if len(bins) > 1 else skies[f"bin{bins[0] + 1}"]

    return [observed(*simulated(*cosmology)) for cosmology in cosmologies]


def planned(name):
    rows = [row[1:] for row in toy["plan"]() if row[0] == name]
    sigma_8, omega_m, _ = np.transpose(rows)
    return rows, np.c_[sigma_8, omega_m, sigma_8 * np.sqrt(omega_m / 0.3)]


def regress(name, descriptor, bins, **options):
    (training, labels), (test, truth) = planned("grid"), planned("test")
    model = SkyRegressor(descriptor, **options).fit(maps_of(training, bins=bins), labels, names=TARGETS)
    print(f"  {name}: held out {model.held_out_.rms.round(4)}; if exact about {model.held_out_.exact_rms}")
    for factor in FACTORS:
        found = model.estimate(maps_of(test, factor, bins=bins))
        misses = found.values - truth
        rms, covered = np.sqrt(np.mean(misses**2, axis=0)), np.mean(abs(misses) < 2 * found.errors, axis=0)
        print(
            f"    noise x {factor}: rms {rms.round(4)}, bias {misses.mean(axis=0).round(4)},"
            f" within 2 bars {covered}, flagged {found.unlike.mean():.0%};"
            f" correlation {found.correlation[0, 1]:.2f}",
            flush=True,
        )


def one_bin():
    """Estimate sigma_8, Omega_m and S_8 from the third bin."""
    regress("amplitude", ScatCov(amplitude=True), (2,))
    regress("amplitude, exact", ScatCov(amplitude=True), (2,), exact=True)
    regress("no amplitude", ScatCov(), (2,))


def three_bins():
    """Estimate them from all three bins, with amplitude."""
    regress("all pairs", ScatCov(amplitude=True), (0, 1, 2))
    regress("all pairs, exact", ScatCov(amplitude=True), (0, 1, 2), exact=True)
    regress("crosses", ScatCov(amplitude=True, channels="cross"), (0, 1, 2))


def scored(name, samples, truth):
    """Print how samples ``[map, sample, target]`` of the posteriors do."""
    rms = np.sqrt(np.mean((samples.mean(axis=1) - truth) ** 2, axis=0))
    width = np.sqrt(samples.var(axis=1).mean(axis=0))
    off_centre = 2 * abs(np.mean(samples < truth[:, None], axis=1) - 0.5)
    held = [np.mean(off_centre < level, axis=0).round(2) for level in (0.68, 0.95)]
    print(f"  {name}: rms {rms.round(4)}, width {width.round(4)}, truth in 68% and 95%", *held, flush=True)


def posteriors():
    """Derive S_8 from posteriors of sigma_8 and Omega_m: the regressor's, and a likelihood's of C_l."""
    (training, labels), (test, truth), bins = planned("grid"), planned("test"), (0, 1, 2)
    for exact in (False, True):
        model = SkyRegressor(ScatCov(amplitude=True), exact=exact)
        found = model.fit(maps_of(training, bins=bins), labels[:, :2], names=TARGETS[:2]).estimate(
            maps_of(test, bins=bins)
        )
        derived = {"S_8": "sigma_8 * sqrt(Omega_m / 0.3)"}
        scored(f"{exact=}", np.array([found.posterior(i, derived=derived) for i in range(len(test))]), truth)

    # The mean is a cubic through the grid, and the covariance is that of the fiducial skies.
    spectrum = AngularPowerSpectrum()
    sets = planned("fid")[0], training, test
    powers = np.array([spectrum(sky).flatten() for rows in sets for sky in maps_of(rows, bins=bins)])
    fiducial, grid, data = np.split(
        powers[:, np.isfinite(powers).all(axis=0)], np.cumsum([len(sets[0]), len(training)])
    )
    count, size = fiducial.shape
    # Hartlap's correction, and Dodelson and Schneider's for the scatter that a noisy covariance adds.
    widening = (count - 1) / (count - size - 2) * (1 + (size - 2) / (count - size))
    whitening = np.linalg.inv(np.linalg.cholesky(widening * np.cov(fiducial.T))).T
    random = np.random.default_rng(0)
    prior = random.uniform(labels.min(axis=0), labels.max(axis=0), (40_000, 3))
    prior[:, 2] = prior[:, 0] * np.sqrt(prior[:, 1] / 0.3)
    emulator = make_pipeline(PolynomialFeatures(3), LinearRegression()).fit(labels[:, :2], grid @ whitening)
    means = emulator.predict(prior[:, :2])
    weights = (softmax(-np.sum((row - means) ** 2, axis=1) / 2) for row in data @ whitening)
    scored(f"C_l, {size} entries", np.array([random.choice(prior, 4000, p=own) for own in weights]), truth)


def classes():
    """Tell sigma_8 = 0.76 from 0.83 by the third bin. "Misled" is wrong at p > 0.9 and not flagged."""
    training, test = (
        [((0.76, 0.83)[s % 2], 0.3, s) for s in seeds] for seeds in (range(120), range(200, 300))
    )
    labels, truth = ([cosmology[0] for cosmology in rows] for rows in (training, test))
    for amplitude in (False, True):
        for exact in (False, True):
            model = SkyClassifier(ScatCov(amplitude=amplitude), exact=exact)
            print(f"  {amplitude=}, {exact=}: {model.fit(maps_of(training, bins=(2,)), labels).held_out_}")
            for factor in FACTORS:
                found = model.classify(maps_of(test, factor, bins=(2,)))
                right = found.labels == truth
                misled = ~right & (found.probabilities.max(axis=1) > 0.9) & ~found.unlike
                shares = right.mean(), misled.mean(), found.unlike.mean()
                print(
                    f"    noise x {factor}:",
                    "{:.0%} right, {:.0%} misled, {:.0%} flagged".format(*shares),
                    flush=True,
                )


SECTIONS = {f.__name__: f for f in (one_bin, three_bins, posteriors, classes)}


def lensing(module: Path, only: list[str] | None = None):
    """Score one_bin, three_bins, posteriors and classes on toy lensing skies, or --only some."""
    load_toy(module)
    for section in only or SECTIONS:
        print(f"{section}: {SECTIONS[section].__doc__}", flush=True)
        SECTIONS[section]()


PARTS = (lensing,)
