"""Measure how far the models can be trusted. Every figure is from skies that the model was not trained on."""

import math

import numpy as np
from common import cut
from sklearn.model_selection import GroupKFold, cross_val_score

import skyscat
from skyscat import SkyClassifier, SkyRegressor
from skyscat.learn.places import Departures, offsets_at
from skyscat.simulate import lognormal_sky
from skyscat.simulate.catalog import SkyClass
from skyscat.sphere import healpix
from skyscat.sphere.smoothing import smoothed
from skyscat.work.ranks import ALONE

NSIDE = 64
SLOPES = [SkyClass(2.0, 1.0), SkyClass(2.5, 1.0), SkyClass(3.0, 1.0)]
CLOSE = [SkyClass(2.45, 1.0), SkyClass(2.55, 1.0)]
KINDS = {"whole maps": None, "nside-2 cells": 2}


def skies(classes, count, seed, nside=NSIDE):
    maps = [kind.sky(nside, seed, index) for kind in classes for index in range(count)]
    return maps, np.repeat([kind.label for kind in classes], count)


def holes(nside):
    random = np.random.default_rng(0)
    longitudes, latitudes = random.uniform(0, 360, 300), np.degrees(np.arcsin(random.uniform(-1, 1, 300)))
    return skyscat.disc_mask(nside, [(*centre, 2.0) for centre in zip(longitudes, latitudes, strict=True)])


def hits(prediction, labels):
    return np.transpose(np.transpose(prediction.labels) == labels)


def chance():
    """Accuracy on two classes drawn from one population; 50% is honest."""
    maps, _ = skies(SLOPES[1:2], 200, seed=0)
    random = np.random.default_rng(0)
    labels = random.permutation(200) % 2
    two_masks = skyscat.galactic_cut(maps[0], 30), holes(NSIDE)
    masks = [two_masks[label] for label in labels]
    for name, cells in KINDS.items():
        shuffled = SkyClassifier(cells=cells).fit(maps, labels)
        print(f"  {name}, shuffled labels: {shuffled.held_out_}")
        masked = SkyClassifier(cells=cells).fit(maps, labels, masks=masks)
        print(f"  {name}, a mask for each class: {masked.held_out_}")
    features = skyscat.ScatCov().fit_transform(maps, mask=masks)
    print(f"  whole maps, the same without evening the masks: {_cross_validated(features, labels):.1%}")


def _cross_validated(features, labels, groups=None):
    groups = np.arange(len(labels)) if groups is None else groups
    return cross_val_score(skyscat.LDA(), features, labels, groups=groups, cv=GroupKFold(5)).mean()


def calibration():
    """Stated confidence against accuracy, for cells of two close classes."""
    model = SkyClassifier(cells=2, neighbours=False).fit(*skies(CLOSE, 30, seed=0))
    maps, labels = skies(CLOSE, 100, seed=2)
    prediction = model.classify(maps)
    stated, right = prediction.probabilities.max(axis=-1), hits(prediction, labels)
    print(f"  {model.held_out_}; on new skies {right.mean():.1%}")
    for low in (0.5, 0.6, 0.7, 0.8, 0.9):
        chosen = (stated > low) & (stated <= low + 0.1)
        print(f"  stated {stated[chosen].mean():.1%}, right {right[chosen].mean():.1%} of {chosen.sum()}")


def novelty():
    """Share flagged as unlike every class, after training on slopes 2 and 3."""
    known = SLOPES[::2]
    others = {
        "the trained classes": known,
        "slope 2.125": [SkyClass(2.125, 1.0)],
        "slopes 1.75, 2.25, 2.75 and 3.25": [SkyClass(slope, 1.0) for slope in (1.75, 2.25, 2.75, 3.25)],
        "slope 2.5": SLOPES[1:2],
        "slope 4": [SkyClass(4.0, 1.0)],
        "Gaussian twins": [kind._replace(gaussian=True) for kind in known],
    }
    for name, cells in KINDS.items():
        model = SkyClassifier(cells=cells).fit(*skies(known, 40, seed=0))
        for other, classes in others.items():
            maps, _ = skies(classes, 100 // len(classes), seed=2)
            print(f"  {name}, {other}: {model.classify(maps).unlike.mean():.1%}")
        masked = model.classify(skies(known, 50, seed=2)[0], mask=holes(NSIDE))
        print(f"  {name}, the trained classes through 300 new holes: {masked.unlike_shares.mean():.1%}")


def position():
    """Whether a cell's place on the grid shows in its features, or sways its class."""
    print("  how often an LDA tells the cells of a place from the others, without the offsets and with them:")
    maps, _ = skies(SLOPES[1:2], 200, seed=2)
    for cells in (2, 4, 8):
        numbers = np.arange(healpix.count(cells))
        training, new = np.split(
            np.array([skyscat.ScatCov().features(sky, cells=cells)[1] for sky in maps]), 2
        )
        departures = Departures(cells, new.shape[-1])
        for own in training:
            departures.add(own, numbers)
        corrected = new - offsets_at(departures.offsets(ALONE), cells, numbers)
        for name, here in _places(cells).items():
            print(f"    cells={cells}, {name}: {_told(new, here):.1%}, {_told(corrected, here):.1%}")
    print("  the first class's share of the nside-4 cells of a place, less that of the others:")
    for slopes in ((0.5, 0.55), (2.45, 2.55), (3.9, 4.1)):
        classes = [SkyClass(slope, 1.0) for slope in slopes]
        model = SkyClassifier(cells=4, neighbours=False).fit(*skies(classes, 100, seed=0))
        maps, labels = skies(classes, 100, seed=2)
        for name, offsets in {"with": model.offsets_, "without": 0 * model.offsets_}.items():
            model.offsets_ = offsets
            first = model.predict(maps) == labels[0]
            for place, here in _places(4).items():
                lean = first[:, here].mean(axis=1) - first[:, ~here].mean(axis=1)
                error = lean.std() / math.sqrt(len(lean))
                print(f"    slopes {slopes}, {name} offsets, {place}: {lean.mean():+.1%} (+- {error:.1%})")


def _places(cells):
    numbers = np.arange(healpix.count(cells))
    z = abs(healpix.vectors(cells, numbers)[:, 2])
    corners = (healpix.neighbours(cells, numbers) < 0).any(axis=1)
    return {"caps": z > 0.6, "rim": np.isclose(z, 2 / 3), "corners": corners, "poles": np.isclose(z, z.max())}


def _told(features, here):
    """Draw as many cells of each sky from a place as from elsewhere, so that chance is 50%."""
    random, count = np.random.default_rng(0), min(here.sum(), (~here).sum())
    rows = [random.permutation(sky[side])[:count] for sky in features for side in (here, ~here)]
    sides, groups = np.tile([0, 1], len(features)).repeat(count), np.arange(len(features)).repeat(2 * count)
    return _cross_validated(np.concatenate(rows), sides, groups)


REGRESSOR_NSIDE = 32
LEAST, GREATEST = (1.5, 0.2), (3.0, 1.5)  # slope and contrast
TRAINING, FEW, UNSEEN = 200, 20, 300  # maps


def sloped_skies(count, seed):
    random = np.random.default_rng(seed)
    labels = random.uniform(LEAST, GREATEST, (count, 2))
    maps = [
        lognormal_sky(REGRESSOR_NSIDE, slope=slope, contrast=contrast, seed=random)
        for slope, contrast in labels
    ]
    return maps, labels


def report(name, found, truth):
    truth = truth[:, None] if found.cells else truth
    misses, errors = abs(found.values - truth)[found.seen], found.errors[found.seen]
    rms = "{:.3f}, {:.3f}".format(*np.sqrt(np.mean(misses**2, axis=0)))
    one, two = ("{:.0%}, {:.0%}".format(*np.mean(misses <= bars * errors, axis=0)) for bars in (1, 2))
    print(f"{name:36}{rms:>14}{one:>12}{two:>12}{found.unlike[found.seen].mean():>8.1%}", flush=True)


def regressor():
    """Error bars of slope and contrast. "Smoothed" is a beam of one pixel, of which the model is not told."""
    (maps, labels), (unseen, truth) = sloped_skies(TRAINING, seed=0), sloped_skies(UNSEEN, seed=1)
    mask = cut(REGRESSOR_NSIDE)
    pixel = healpix.resolution(REGRESSOR_NSIDE)
    blurred = [sky.with_values(smoothed(sky.values, pixel)) for sky in unseen]
    models = {
        f"{TRAINING} maps": SkyRegressor().fit(maps, labels),
        f"{TRAINING} maps, exact": SkyRegressor(exact=True).fit(maps, labels),
        f"{FEW} maps": SkyRegressor().fit(maps[:FEW], labels[:FEW]),
        f"{TRAINING} maps, cut": SkyRegressor().fit(maps, labels, mask=mask),
        f"{TRAINING} maps, cells=1": SkyRegressor(cells=1).fit(maps, labels),
    }
    print(f"{'training; unseen maps':36}{'rms error':>14}{'in 1 bar':>12}{'in 2 bars':>12}{'unlike':>8}")
    for name, model in models.items():
        if model.mask_ is None:
            report(f"{name}; whole", model.estimate(unseen), truth)
        if name in (f"{TRAINING} maps", f"{TRAINING} maps, exact"):
            report(f"{name}; smoothed", model.estimate(blurred), truth)
        report(f"{name}; cut", model.estimate(unseen, mask=mask), truth)


PARTS = chance, calibration, novelty, position, regressor
