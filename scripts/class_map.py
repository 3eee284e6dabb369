"""Draw the picture of docs/classification.md: a sky stitched from three kinds of structure, and its classes.

python scripts/class_map.py docs/images/class-map.png
"""

import sys

import healpy as hp
import numpy as np
from matplotlib.figure import Figure

import skyscat
from skyscat.report.figures import deliver
from skyscat.report.regions import add_legend, draw_regions
from skyscat.report.sky import mollweide
from skyscat.simulate import gaussian_sky, lognormal_sky

NSIDE = 128
CELLS = 4
CENTRES = [(100, 25), (-10, -20), (-110, 30)]  # of the three regions, whose borders ignore the cells
TRAINING = 12  # skies of each class
KINDS = {
    "Gaussian": lambda seed: gaussian_sky(NSIDE, slope=2, contrast=0.5, seed=seed),
    "lognormal": lambda seed: lognormal_sky(NSIDE, slope=2, contrast=0.5, seed=seed),
    "lognormal, steeper": lambda seed: lognormal_sky(NSIDE, slope=2.6, contrast=0.5, seed=seed),
}


def main(path: str) -> None:
    labels = list(KINDS) * TRAINING
    skies = [KINDS[label](seed) for seed, label in enumerate(labels)]
    cut = skyscat.galactic_cut(NSIDE, 9, frame="galactic")
    mask = cut.with_values(cut.values * skyscat.disc_mask(cut, [(280, -33, 7), (30, 50, 4)]).values)
    model = skyscat.SkyClassifier(cells=CELLS).fit(skies, labels, mask=mask)

    directions = np.array(hp.pix2vec(NSIDE, np.arange(12 * NSIDE**2), nest=True))
    truth = (hp.ang2vec(*np.transpose(CENTRES), lonlat=True) @ directions).argmax(axis=0)
    unseen = [make(2000 + seed).values for seed, make in enumerate(KINDS.values())]
    sky = mask.with_values(np.choose(truth, unseen))
    verdict = model.classify(sky)
    called = verdict.labels.repeat((NSIDE // CELLS) ** 2)
    right = (called == np.array(list(KINDS))[truth])[mask.values > 0]
    print(f"{right.mean():.0%} of the judged area is right")

    def draw(figure: Figure) -> None:
        figure.set_size_inches(12, 3.3)
        left, right = figure.subplots(1, 2)
        (shown,) = model.measured([sky])
        mollweide(left, shown, "a masked sky, stitched from three simulations", bar=False)
        add_legend(figure, draw_regions(right, verdict, 0, verdict.footprint(), "its classes"))

    deliver(draw, path, overwrite=True)


if __name__ == "__main__":
    main(sys.argv[1])
