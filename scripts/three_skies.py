"""Draw a Gaussian, a lognormal and a filamentary sky, and what S1 to S4 show of each.

python scripts/three_skies.py docs/images/three-skies.png docs/images/three-statistics.png
"""

import sys

import healpy as hp
import numpy as np
from matplotlib.figure import Figure

import skyscat
from skyscat.report.figures import deliver
from skyscat.report.sky import mollweide
from skyscat.simulate import gaussian_like, lognormal_sky

NSIDE = 128
MESH = 12  # degrees between filaments, roughly
WIDTH = 0.12  # of a filament, in deviations of the field along whose zeros it runs


def three_skies() -> dict[str, skyscat.SkyMap]:
    lognormal = lognormal_sky(NSIDE, slope=2, contrast=1, seed=0)
    noise = np.random.default_rng(1).normal(size=12 * NSIDE**2)
    smooth = hp.reorder(hp.smoothing(noise, np.radians(MESH)), r2n=True)
    filaments = np.exp(-abs(smooth - smooth.mean()) / (WIDTH * smooth.std()))
    return {
        "Gaussian": gaussian_like(lognormal, seed=0)[0],
        "lognormal": lognormal,
        "filamentary": lognormal.with_values(filaments / filaments.std()),
    }


def main(skies_path: str, statistics_path: str) -> None:
    skies = three_skies()

    def draw(figure: Figure) -> None:
        figure.set_size_inches(12, 2.4)
        for axes, (name, sky) in zip(figure.subplots(1, 3), skies.items(), strict=True):
            low, high = np.percentile(sky.values, [1, 99])
            mollweide(axes, sky, name, bar=False, coordinates=False, vmin=low, vmax=high)

    deliver(draw, skies_path, overwrite=True)
    results = {name: skyscat.ScatCov(scales=5)(sky) for name, sky in skies.items()}
    results.pop("Gaussian").plot(statistics_path, label="Gaussian", others=results, overwrite=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
