"""Draw the README's picture: a sky stitched from three kinds of structure, and the class of each cell.

python scripts/class_map.py docs/images/class-map.png
"""

import sys

import healpy as hp
import numpy as np
from matplotlib.figure import Figure

import skyscat
from skyscat.report.figures import deliver
from skyscat.report.regions import draw_regions
from skyscat.report.sky import mollweide
from skyscat.simulate import gaussian_sky, lognormal_sky

NSIDE = 128
CELLS = 4
TRAINING = 12  # skies of each class
KINDS = {
    "Gaussian": lambda seed: gaussian_sky(NSIDE, slope=2, contrast=0.5, seed=seed),
    "lognormal": lambda seed: lognormal_sky(NSIDE, slope=2, contrast=0.5, seed=seed),
    "lognormal, steeper": lambda seed: lognormal_sky(NSIDE, slope=2.6, contrast=0.5, seed=seed),
}


def main(path: str) -> None:
    labels = list(KINDS) * TRAINING
    skies = [KINDS[label](seed) for seed, label in enumerate(labels)]
    mask = skyscat.galactic_cut(NSIDE, 10, frame="galactic")
    model = skyscat.SkyClassifier(cells=CELLS).fit(skies, labels, mask=mask)

    longitude = hp.pix2ang(CELLS, np.arange(12 * CELLS**2), nest=True, lonlat=True)[0]
    truth = ((longitude + 180) % 360 // 120).astype(int)
    unseen = [make(1000 + seed).values for seed, make in enumerate(KINDS.values())]
    sky = skies[0].with_values(np.choose(truth.repeat((NSIDE // CELLS) ** 2), unseen))
    verdict = model.classify(sky)
    judged = ~np.isnan(verdict.probabilities[:, 0])
    called = np.where(judged, np.nan_to_num(verdict.probabilities).argmax(axis=1), np.nan)
    print(f"{np.mean(called[judged] == truth[judged]):.0%} of {judged.sum()} cells are right")

    def draw(figure: Figure) -> None:
        figure.set_size_inches(10, 3.5)
        left, right = figure.subplots(1, 2)
        shown = sky.with_values(np.where(mask.values > 0, sky.values, np.nan))
        mollweide(left, shown, "a masked sky, stitched from three simulations", bar=False)
        keys = draw_regions(right, verdict, 0, shown, "the class of each cell")
        figure.legend(handles=keys, loc="outside lower center", ncols=4)

    deliver(draw, path, overwrite=True)


if __name__ == "__main__":
    main(sys.argv[1])
