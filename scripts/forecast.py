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
NODES = np.stack(np.meshgrid(*np.linspace(LOW, HIGH, 3).T), axis=-1).reshape(-1, 2)
SKIES_A_NODE = 24
FOLDS = 20  # so that a test's covariance has nearly all the skies
WALKERS, STEPS = 16, 1000
GRID = np.stack(np.meshgrid(*np.linspace(LOW, HIGH, 101).T), axis=-1).reshape(-1, 2)

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("simulator")
parser.add_argument("--nside", type=int, default=128)
parser.add_argument("--scales", type=int, default=5)
parser.add_argument("--count", type=int, default=500, help="Skies for the covariance and the coverage.")
parser.add_argument("--seed", type=int, default=500, help="That of the first sky.")
options = parser.parse_args()
observe = runpy.run_path(options.simulator)["observe"]

# Two sets of skies: at the nodes, and spread over the prior. The nodes share their seeds. Otherwise the
# model of the mean would have noisy slopes, which pass for information.
at_nodes = np.repeat(NODES, SKIES_A_NODE, axis=0)
spread = np.random.default_rng(0).uniform(LOW, HIGH, (options.count, 2))
points = np.concatenate([at_nodes, spread, [FIDUCIAL]])
seeds = np.arange(len(points))
seeds[: len(at_nodes)] %= SKIES_A_NODE
seeds += options.seed

scat, spectrum = skyscat.ScatCov(scales=options.scales, nest=False), skyscat.AngularPowerSpectrum(nest=False)
coefficients, spectra = [], []
for seed, point in zip(seeds, points, strict=True):
    bins = {f"bin{i + 1}": row for i, row in enumerate(observe(*point, seed, options.nside))}
    coefficients.append(scat(bins))
    spectra.append(spectrum(bins))
batch, powers = coefficients[0].stack(coefficients), spectra[0].stack(spectra)


def likelihood_of(residuals):
    """Give the log-likelihood and the precision, from skies' residuals about the model of the mean.

    The skies span the prior, since the covariance at one point is too small for the brightest.
    """
    count, size = residuals.shape
    if count < size + 5:
        parser.error(f"the covariance of {size} entries needs a larger --count")
    # The inverse of a sample covariance is too large by this factor (Hartlap, Simon and Schneider 2007).
    precision = np.linalg.inv(np.cov(residuals.T)) * (count - size - 2) / (count - 1)
    # The noise of an estimated covariance scatters the best fit (Dodelson and Schneider 2013).
    widening = 1 + (size - 2) * (count - size - 2) / ((count - size - 1) * (count - size - 4))
    offset = residuals.mean(axis=0)  # the nodes say how the mean changes, and these many skies where it lies

    def log_likelihood(means, data):
        misses = data - means - offset
        return -((misses @ precision) * misses).sum(axis=1) / 2 / widening

    return log_likelihood, precision


def analyse(name, vectors):
    """Print the forecast, and how often the posterior's credible regions hold the truth."""
    training, skies, (observed,) = np.split(vectors.astype(float), [len(at_nodes), -1])
    emulator = make_pipeline(PolynomialFeatures(2), LinearRegression()).fit(at_nodes, training)
    expected, on_grid = emulator.predict(spread), emulator.predict(GRID)
    log_likelihood, precision = likelihood_of(skies - expected)
    steps = 1e-3 * np.eye(2)
    slopes = (emulator.predict(FIDUCIAL + steps) - emulator.predict(FIDUCIAL - steps)) / 2e-3
    forecast = np.sqrt(np.diag(np.linalg.inv(slopes @ precision @ slopes.T)))

    def log_posterior(walkers):
        inside = ((walkers > LOW) & (walkers < HIGH)).all(axis=1)
        return np.where(inside, log_likelihood(emulator.predict(walkers), observed), -np.inf)

    # The last sky, at the fiducial point, stands in for the observed one.
    np.random.seed(0)  # emcee's generator starts from NumPy's own
    sampler = emcee.EnsembleSampler(WALKERS, 2, log_posterior, vectorize=True)
    sampler.run_mcmc(GRID[np.argsort(log_posterior(GRID))[-WALKERS:]], STEPS)
    widths = sampler.get_chain(discard=STEPS // 3, flat=True).std(axis=0)

    # Each sky is tested with a covariance of others. For hundreds, a grid is quicker than a chain.
    levels = []
    for fold in np.array_split(np.arange(len(skies)), FOLDS):
        held_out, _ = likelihood_of(np.delete(skies - expected, fold, axis=0))
        for data, truth in zip(skies[fold], expected[fold], strict=True):
            logs = held_out(on_grid, data)
            levels.append(softmax(logs)[logs > held_out(truth[None], data)].sum())
    errors = [f"{s8:.3f}, {om:.3f}" for s8, om in (forecast, widths)]
    coverage = [f"{np.mean(np.less(levels, level)):.0%}" for level in (0.68, 0.95)]
    print(f"| {name}", len(observed), *errors, *coverage, sep=" | ", end=" |\n", flush=True)


means = batch.iso_mean()
print("| vector | entries | Fisher errors | posterior errors | truth in 68% | in 95% |")
analyse("C_l", powers.vector())
analyse("S2", means.vector(orders=2))
analyse("S1 and S2", means.vector(orders=(1, 2)))
analyse("S1 and S2, of each orientation", batch.vector(orders=(1, 2)))
analyse("S1 and S2, with `raw=True`", means.vector(orders=(1, 2), raw=True))
analyse("`short=True`", batch.vector(short=True))
