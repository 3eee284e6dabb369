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
NODES = np.stack(np.meshgrid(*np.linspace(LOW, HIGH, 3).T), axis=-1).reshape(
    -1, 2
)  # of the model of the mean
SKIES_A_NODE = 24
WALKERS, STEPS = 16, 1000
GRID = np.stack(np.meshgrid(*np.linspace(LOW, HIGH, 101).T), axis=-1).reshape(-1, 2)

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("simulator")
parser.add_argument("--nside", type=int, default=128)
parser.add_argument("--scales", type=int, default=5)
parser.add_argument("--count", type=int, default=500, help="Skies for the covariance.")
parser.add_argument("--tests", type=int, default=500, help="Skies for the coverage.")
options = parser.parse_args()
observe = runpy.run_path(options.simulator)["observe"]

# Three sets of skies: at the fiducial point, at the nodes, and over the prior as a test. The nodes share
# their seeds. Otherwise the model of the mean would have noisy slopes, which pass for information.
spread = np.random.default_rng(0).uniform(LOW, HIGH, (options.tests, 2))
at_nodes = np.repeat(NODES, SKIES_A_NODE, axis=0)
points = np.concatenate([np.tile(FIDUCIAL, (options.count, 1)), at_nodes, spread, [FIDUCIAL]])
seeds = np.arange(len(points))
fiducial, training, test = np.split(np.arange(len(points) - 1), options.count + np.array([0, len(at_nodes)]))
seeds[training] = np.tile(training[:SKIES_A_NODE], len(NODES))

scat, spectrum = skyscat.ScatCov(scales=options.scales, nest=False), skyscat.AngularPowerSpectrum(nest=False)
coefficients, spectra = [], []
for seed, point in zip(seeds, points, strict=True):
    bins = {f"bin{i + 1}": row for i, row in enumerate(observe(*point, seed, options.nside))}
    coefficients.append(scat(bins))
    spectra.append(spectrum(bins))
batch, spectra = coefficients[0].stack(coefficients), spectra[0].stack(spectra)


def analyse(name, vectors):
    """Print the forecast, and how often the posterior's credible regions hold the truth."""
    count, size = vectors[fiducial].shape
    if count < size + 5:
        parser.error(f"the covariance of {size} entries needs a larger --count")
    # The inverse of a sample covariance is too large by this factor (Hartlap, Simon and Schneider 2007).
    precision = np.linalg.inv(np.cov(vectors[fiducial].T)) * (count - size - 2) / (count - 1)
    # The nodes say how the mean changes, and the many fiducial skies say where it lies.
    changes = vectors[training] - vectors[training][np.isclose(at_nodes, FIDUCIAL).all(axis=1)].mean(axis=0)
    emulator = make_pipeline(PolynomialFeatures(2), LinearRegression())
    emulator.fit(at_nodes, vectors[fiducial].mean(axis=0) + changes)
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
    best = np.argsort(log_posterior(GRID, vectors[-1]))[-WALKERS:]
    sampler.run_mcmc(GRID[best], STEPS)
    widths = sampler.get_chain(discard=STEPS // 3, flat=True).std(axis=0)

    # For hundreds of test skies, a grid of two parameters is quicker than a chain.
    levels, on_grid = [], emulator.predict(GRID)
    for truth, data in zip(points[test], vectors[test], strict=True):
        logs = log_likelihood(on_grid, data)
        levels.append(softmax(logs)[logs > log_posterior(truth[None], data)].sum())
    errors = [f"{s8:.3f}, {om:.3f}" for s8, om in (forecast, widths)]
    coverage = [f"{np.mean(np.less(levels, level)):.0%}" for level in (0.68, 0.95)]
    print(f"| {name}", size, *errors, *coverage, sep=" | ", end=" |\n", flush=True)


means = batch.iso_mean()
print("| vector | entries | Fisher errors | posterior errors | truth in 68% | in 95% |")
analyse("C_l", spectra.vector())
analyse("S2", means.vector(orders=2))
analyse("S1 and S2", means.vector(orders=(1, 2)))
analyse("S1 and S2, of each orientation", batch.vector(orders=(1, 2)))
analyse("S1 and S2, with `raw=True`", means.vector(orders=(1, 2), raw=True))
analyse("`short=True`", batch.vector(short=True))
