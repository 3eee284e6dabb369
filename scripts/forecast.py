"""From simulations to a Fisher forecast and a posterior, for scattering covariances and for C_l.

    python scripts/forecast.py SIMULATOR.py

The simulator is a Python file of yours, with ``observe(sigma_8, omega_m, seed, nside)``. That gives
noisy convergence maps ``[bin, pixel]`` in RING order, with UNSEEN outside the survey. This needs emcee.
"""

import argparse
import runpy

import emcee
import numpy as np
from scipy.special import softmax
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import skyscat

FIDUCIAL = np.array([0.8, 0.3])
LOW, HIGH = np.array([0.6, 0.2]), np.array([1.0, 0.4])  # the flat prior on sigma_8 and Omega_m
WALKERS, STEPS = 16, 1000
GRID = np.stack(np.meshgrid(*np.linspace(LOW, HIGH, 101).T), axis=-1).reshape(-1, 2)

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("simulator")
parser.add_argument("--nside", type=int, default=64)
parser.add_argument(
    "--count", type=int, default=300, help="Skies for the covariance, and as many for the mean."
)
parser.add_argument("--tests", type=int, default=300, help="Skies for the coverage.")
options = parser.parse_args()
if options.count < 100:
    parser.error("the covariance needs a --count of 100 or more")
observe = runpy.run_path(options.simulator)["observe"]

# Three sets of skies: at the fiducial point, over the prior, and over the prior again as a test.
random = np.random.default_rng(0)
spread = random.uniform(LOW, HIGH, (options.count + options.tests, 2))
points = np.concatenate([np.tile(FIDUCIAL, (options.count, 1)), spread, [FIDUCIAL]])
fiducial, training, test = np.split(np.arange(len(points) - 1), [options.count, 2 * options.count])

scat, spectrum = skyscat.ScatCov(scales=4, nest=False), skyscat.AngularPowerSpectrum(nest=False)
coefficients, spectra = [], []
for seed, point in enumerate(points):
    bins = {f"bin{i + 1}": row for i, row in enumerate(observe(*point, seed, options.nside))}
    coefficients.append(scat(bins))
    spectra.append(spectrum(bins).flatten())
batch = type(coefficients[0]).stack(coefficients)
spectra = np.array(spectra)[:, np.isfinite(spectra).all(axis=0)]


def analyse(name, vectors):
    """Print the forecast, and how often the posterior's credible regions hold the truth."""
    count, size = vectors[fiducial].shape
    covariance = np.cov(vectors[fiducial].T)
    precision = np.linalg.inv(covariance) * (count - size - 2) / (count - 1)  # Hartlap's correction
    emulator = make_pipeline(PolynomialFeatures(2), LinearRegression()).fit(
        points[training], vectors[training]
    )
    steps = 1e-3 * np.eye(2)
    slopes = (emulator.predict(FIDUCIAL + steps) - emulator.predict(FIDUCIAL - steps)) / 2e-3
    forecast = np.sqrt(np.diag(np.linalg.inv(slopes @ precision @ slopes.T)))
    # The noise of an estimated covariance scatters the best fit (Dodelson and Schneider 2013).
    widening = 1 + (size - 2) * (count - size - 2) / ((count - size - 1) * (count - size - 4))

    def log_likelihood(means, data):
        residuals = data - means
        return -((residuals @ precision) * residuals).sum(axis=1) / 2 / widening

    def log_posterior(walkers, data):
        inside = ((walkers > LOW) & (walkers < HIGH)).all(axis=1)
        return np.where(inside, log_likelihood(emulator.predict(walkers), data), -np.inf)

    # The last sky, at the fiducial point, stands in for the observed one.
    np.random.seed(0)  # emcee's generator starts from NumPy's own
    sampler = emcee.EnsembleSampler(WALKERS, 2, log_posterior, args=[vectors[-1]], vectorize=True)
    best = np.argsort(log_posterior(points[training], vectors[-1]))[-WALKERS:]
    sampler.run_mcmc(points[training][best], STEPS)
    widths = sampler.get_chain(discard=STEPS // 3, flat=True).std(axis=0)

    # For hundreds of test skies, a grid of two parameters is quicker than a chain.
    levels, on_grid = [], emulator.predict(GRID)
    for truth, data in zip(points[test], vectors[test], strict=True):
        logs = log_likelihood(on_grid, data)
        levels.append(softmax(logs)[logs > log_posterior(truth[None], data)].sum())
    errors = [f"{s8:.3f}, {om:.3f}" for s8, om in (forecast, widths)]
    coverage = [f"{np.mean(np.less(levels, level)):.0%}" for level in (0.68, 0.95)]
    print(f"| {name}", size, *errors, *coverage, sep=" | ", end=" |\n", flush=True)


# S1 follows the root of S2 closely, along a curve that one covariance fits only near the fiducial point.
# Normalising leaves S1 / sqrt(S2), whose scatter is the same all over the prior.
power = batch.iso_mean().vector(orders=2)
sparsities = [batch[name].normalized().iso_mean().vector(orders=1) for name in batch.channels]
print("| vector | entries | Fisher errors | posterior errors | truth in 68% | in 95% |")
analyse("C_l", spectra)
analyse("S2", power)
analyse("S2 and normalised S1", np.hstack([power, *sparsities]))
analyse("S2 and raw S1", batch.iso_mean().vector(orders=(1, 2)))
