"""Measure class maps on skies that are stitched from several classes.

The shells are those of `instrument`. Every region has zero mean and unit deviation, and a sky is
scored by its area.
"""

import numpy as np
from common import directions
from instrument import on_shells

from skyscat import SkyClassifier, SkyMap
from skyscat.simulate.catalog import SkyClass
from skyscat.sphere import healpix

STITCHED = 300  # skies
SOFT = 0.08  # the width of a gradual border, in the cosines to the regions' centres: about 10 degrees
LOGNORMAL = {
    "slopes 2 and 3": [SkyClass(2.0, 1.0), SkyClass(3.0, 1.0)],
    "slopes 2.3, 2.5 and 2.7": [SkyClass(slope, 1.0) for slope in (2.3, 2.5, 2.7)],
    "lognormal and Gaussian": [SkyClass(2.5, 1.0), SkyClass(2.5, 1.0, gaussian=True)],
}


def mixed(skies, labels, count, layout):
    """Give mixtures of `skies`, by the weights ``[region, pixel]`` of a `layout`, and their labels."""
    random, labels = np.random.default_rng(1), np.asarray(labels)
    vectors = directions(skies[0].nside)
    maps, truths = [], []
    for _ in range(count):
        centres = random.normal(size=(3, 3))
        weights = layout(centres / np.linalg.norm(centres, axis=1, keepdims=True) @ vectors.T)
        chosen = random.choice(len(skies), len(weights))
        parts = np.array([skies[index].values for index in chosen])
        parts = (parts - parts.mean(axis=1, keepdims=True)) / parts.std(axis=1, keepdims=True)
        maps.append(SkyMap((parts * weights).sum(axis=0) / np.linalg.norm(weights, axis=0), nest=True))
        truths.append(labels[chosen][weights.argmax(axis=0)])
    return maps, np.array(truths)


def sharp(cosines):
    return 1.0 * (cosines == cosines.max(axis=0))


def gradual(cosines):
    return np.exp(cosines / SOFT)


def patch(cosines):
    """Lay out a disc of five nside-2 cells' area, on a background."""
    inside = cosines[0] > 1 - 2 * 5 / 48
    return 1.0 * np.array([~inside, inside])


def shares(model, truths):
    """Give ``[map, cell, class]``: the share of each cell that each class has."""
    by_cell = truths.reshape(len(truths), healpix.count(model.cells), -1)
    return np.stack([(by_cell == label).mean(axis=2) for label in model.classes_], axis=2)


def report(name, model, maps, truths):
    """Print how right the cells are alone and together, and how honest their probabilities are together."""
    true = shares(model, truths)
    alone, verdict = (model.set_params(neighbours=choice).classify(maps) for choice in (False, True))
    right_alone, right = (
        np.take_along_axis(true, v.probabilities.argmax(axis=2)[..., None], 2)[..., 0]
        for v in (alone, verdict)
    )
    stated, is_cut = verdict.probabilities.max(axis=2), true.max(axis=2) < 0.8
    print(
        f"  {name}: {right_alone.mean():.1%} alone, {right.mean():.1%} together, {stated.mean():.1%} stated"
    )
    bins = [(low < stated) & (stated <= high) for low, high in ((0, 0.5), (0.5, 0.7), (0.7, 0.9), (0.9, 1))]
    pairs = (f"{stated[own].mean():.0%}: {right[own].mean():.0%}" for own in bins if own.mean() > 0.01)
    print(f"    stated: right  {', '.join(pairs)};  {verdict.unlike.mean():.1%} flagged")
    if is_cut.any():
        between, is_whole = verdict.between > 0.5, true.max(axis=2) == 1
        print(
            f"    cut: {between[is_cut].mean():.0%} between, {verdict.unlike[is_cut].mean():.1%} flagged;"
            f"  whole cells: {between[is_whole].mean():.0%} between",
            flush=True,
        )


def report_patches(model, skies, labels):
    """Print what becomes of the cells of a patch, if it is of another class than the sky around it."""
    maps, truths = mixed(skies, labels, STITCHED // 2, patch)
    true = shares(model, truths)
    background = true.sum(axis=1).argmax(axis=1)[:, None]
    found = model.classify(maps).probabilities.argmax(axis=2)
    inside = (true.max(axis=2) > 0.7) & (true.argmax(axis=2) != background)
    right, stands_out = (found == true.argmax(axis=2))[inside], (found != background)[inside]
    print(f"  a patch: {stands_out.mean():.0%} of its cells stand out, {right.mean():.0%} have its class")


def turbulence(shells):
    """Eight kinds of MHD turbulence, at nside 32."""
    skies = shells.seen()
    for cells in (2, 1):
        model = shells.fit(cells=cells)
        print(f"  cells={cells}: {model.held_out_}")
        report("uniform", model, skies, np.repeat(shells.truth, 48).reshape(-1, 48))
        report("stitched", model, *mixed(skies, shells.truth, STITCHED, sharp))
        report("gradual borders", model, *mixed(skies, shells.truth, STITCHED, gradual))
        if cells == 2:
            report_patches(model, skies, shells.truth)


def lognormal():
    """Lognormal skies at nside 64, in cells of nside 2. The training has 25 of each class."""
    for name, classes in LOGNORMAL.items():
        training, test = (
            [kind.sky(64, seed + number, index) for number, kind in enumerate(classes) for index in range(25)]
            for seed in (100, 200)
        )
        labels = np.repeat([kind.label for kind in classes], 25)
        model = SkyClassifier(cells=2).fit(training, labels)
        report(name, model, *mixed(test, labels, STITCHED // 3, sharp))
        report_patches(model, test, labels)


PARTS = on_shells(turbulence), lognormal
