"""Measure how far a regressor's error bars can be trusted, on seeded lognormal skies.

    python benchmarks/regressor.py

Every figure comes from skies that the model was not trained on. Each pair is for slope and contrast.
"Smoothed" skies have a beam of one pixel, of which the model is not told.
"""

import numpy as np

import skyscat
from skyscat import SkyRegressor
from skyscat.simulate import lognormal_sky
from skyscat.sphere import healpix, smoothing

NSIDE = 32
LEAST, GREATEST = (1.5, 0.2), (3.0, 1.5)  # slope and contrast
TRAINING, FEW, UNSEEN = 200, 20, 300  # maps
CUT = 20  # degrees from the plane


def skies(count, seed):
    random = np.random.default_rng(seed)
    labels = random.uniform(LEAST, GREATEST, (count, 2))
    maps = [lognormal_sky(NSIDE, slope=slope, contrast=contrast, seed=random) for slope, contrast in labels]
    return maps, labels


def report(name, found, truth):
    truth = truth[:, None] if found.cells else truth
    misses, errors = abs(found.values - truth)[found.seen], found.errors[found.seen]
    rms = "{:.3f}, {:.3f}".format(*np.sqrt(np.mean(misses**2, axis=0)))
    one, two = ("{:.0%}, {:.0%}".format(*np.mean(misses <= bars * errors, axis=0)) for bars in (1, 2))
    print(f"{name:36}{rms:>14}{one:>12}{two:>12}{found.unlike[found.seen].mean():>8.1%}", flush=True)


def main():
    (maps, labels), (unseen, truth) = skies(TRAINING, seed=0), skies(UNSEEN, seed=1)
    cut = skyscat.galactic_cut(NSIDE, CUT, frame="galactic")
    pixel = healpix.resolution(NSIDE)
    smoothed = [sky.with_values(smoothing.smoothed(sky.values, pixel)) for sky in unseen]
    models = {
        f"{TRAINING} maps": SkyRegressor().fit(maps, labels),
        f"{TRAINING} maps, exact": SkyRegressor(exact=True).fit(maps, labels),
        f"{FEW} maps": SkyRegressor().fit(maps[:FEW], labels[:FEW]),
        f"{TRAINING} maps, cut": SkyRegressor().fit(maps, labels, mask=cut),
        f"{TRAINING} maps, cells=1": SkyRegressor(cells=1).fit(maps, labels),
    }
    print(f"{'training; unseen maps':36}{'rms error':>14}{'in 1 bar':>12}{'in 2 bars':>12}{'unlike':>8}")
    for name, model in models.items():
        if model.mask_ is None:
            report(f"{name}; whole", model.estimate(unseen), truth)
        if name in (f"{TRAINING} maps", f"{TRAINING} maps, exact"):
            report(f"{name}; smoothed", model.estimate(smoothed), truth)
        report(f"{name}; cut", model.estimate(unseen, mask=cut), truth)


if __name__ == "__main__":
    main()
